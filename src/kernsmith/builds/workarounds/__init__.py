"""Named ways around the kinds of breakage that keep real projects from building.

None changes code that compiles as it is: all but `gpu_answers` wait for the matching failure. Where
a new one goes depends on how much of the build must run again:

- One file only needs more flags. Add an entry to `FIXES` in compile/launcher/source_fixes.py. The
  launcher then compiles that file again, and the build doesn't notice.
- The build needs another requirement, variable, library or toolkit. Write a subclass of
  `base.Workaround` in the module for its subject, and list it in `registry.WORKAROUNDS`. If it
  changes something new, add a field to `base.AttemptSetup`, which wheels/backend_setup.py obeys.
  `attempts.run` is the loop that starts the build again.
- The finished wheel needs a requirement or a RUNPATH. Add a method to `in_the_wheel.WheelFixes`,
  and call it from `publish` in wheels/job.py.

The first kind reaches wheels, `Build.run` and `kernsmith run`. The other two reach only wheels. Declared
targets are the user's own code, so they get only `compile_errors.SuppliedHeaders`.

Then add its row to docs/workarounds.md, and a line of the real error to
tests/unit/test_workaround_matching.py. What holds for only one project is no workaround: it goes in
core/settings/projects.toml.
"""
