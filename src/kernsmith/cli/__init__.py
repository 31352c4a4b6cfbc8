"""The ways in: the `kernsmith` command, nox, invoke, the matrix and the Python API."""
