"""Build the wheel of one Python project, through that project's own backend.

`job.run` is the way in. It takes an earlier wheel if it can (`reusing`). Otherwise `builder` runs
the backend, and says how often. `provenance` then checks that the GPU code was compiled here, and
the wheel is checked and published.
"""
