"""Whole environments: uv resolves and installs, and kernsmith builds what has to be built."""
