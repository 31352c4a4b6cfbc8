"""Read a binary, check it, publish it."""
