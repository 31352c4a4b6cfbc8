"""The commands that build nothing. Each module has a main() that takes the parsed flags."""
