"""Checked, incremental builds of GPU kernels, torch extensions and their wheels."""

__version__ = "0.4.0"
__all__ = [
    "Build",
    "KernsmithError",
    "Options",
    "Report",
    "TargetOptions",
    "build",
    "building",
    "matrix_sessions",
    "option",
    "switch",
    "task",
]

TYPE_CHECKING = False  # Not typing's: the launcher imports this file once for each compile.
if TYPE_CHECKING:
    from kernsmith.cli.api import (
        Build,
        KernsmithError,
        Options,
        Report,
        TargetOptions,
        build,
        building,
        matrix_sessions,
        option,
        switch,
        task,
    )
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'kernsmith' has no attribute {name!r}")
        import kernsmith.cli.api

        return getattr(kernsmith.cli.api, name)
