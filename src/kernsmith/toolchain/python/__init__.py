"""Interpreters, their torch, and virtualenvs. kernsmith never imports torch itself."""
