"""Build the libraries, extensions and programs that a pyproject.toml declares."""
