"""Decide whether a library or a wheel is what was asked for, and whether it will load."""
