"""Flags, variables and pyproject.toml into frozen dataclasses."""
