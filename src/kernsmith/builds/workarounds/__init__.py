"""Named ways around the kinds of breakage that keep real projects from building.

Each says when it applies, what it changes, and why in one sentence. None changes code that compiles
as it is: all but the answers about the GPU wait for the matching failure.
"""
