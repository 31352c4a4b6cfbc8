"""Whole environments: uv resolves and installs, and kernsmith builds what has to be built.

`installing.install` is the way in, and goes through these steps:

1. `request` turns the user's words and files into a command for uv.
2. `resolving` runs that on the `stage`, a scratch folder that looks to uv like the target. A stub
   backend answers for each source, so uv compiles nothing.
3. `preparing` asks each source's real backend for its metadata, and then has it built. `schedule`
   orders those runs, and `building` makes each one through builds/wheels/.
4. `checking` loads and imports what is on the stage.
5. `changing` moves that into the target, whole or not at all.
"""
