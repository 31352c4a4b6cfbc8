"""The program that stands in front of every compiler and linker that a build runs.

It starts once for each file, so it imports nothing else of kernsmith, and little of Python.
"""
