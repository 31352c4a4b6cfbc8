"""The program that stands in front of every compiler and linker that a build runs.

It parses the command, rewrites it, runs it unless its last result is still valid, and records what
it read. It starts once for each file, so it imports little of Python and, of kernsmith, only
`core.fingerprint` and `core.compilers`. Outside `compile/`, only `command` and `protocol` are used.
"""
