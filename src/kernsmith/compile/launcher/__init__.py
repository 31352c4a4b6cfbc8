"""The program that stands in front of every compiler and linker that a build runs.

It parses the command, rewrites it, runs it unless its last result is still valid, and records what
it read. It starts once for each file, so it imports little of Python and, of kernsmith, only
`core.fingerprint` and `core.compilers`. Outside `compile/`, only `command`, `logs` and `protocol` are used.

`launch.main` is the way in. kernsmith's own side is compile/launcher_setup.py.
"""
