"""The ready-made builds. Each is a function that takes a `Build`, and a class of its options.

Five of them replace the shell scripts of other projects, and keep those scripts' variables and output
folders. docs/migrating.md lists them.

Every command needs all the builds' names and options, but the code of one at most. So this table
imports a function only when its build runs, which keeps a build with nothing to do quick.

To add a build:

1. Write its function in a module here. `ex_engine.xllm_kernels` is an example that compiles, and
   `fastvideo.fastvideo_kernel` one that builds a wheel. `doctor` calls it as a dry run, so it must write
   files only through the methods of `Build`.
2. Add a class to options.py, whose `command_name` is that function's name. Derive it from
   `TargetOptions` if it records targets, from `WheelOptions` if it builds a wheel, or else from `Options`.
3. List both below. That gives it a command, a row in `doctor` and a place in a matrix.
4. Name it in noxfile.py and tasks.py, for a session and a task, and in `EXAMPLES` in cli/parser.py.
5. Run `python tests/unit/test_docs.py`, which puts its flags in docs/options.md.

A build for one's own project needs none of this: see docs/sessions.md.
"""

from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING, Any

from kernsmith.core.errors import SettingError, suggestion
from kernsmith.core.settings.options import Options
from kernsmith.recipes import options
from kernsmith.recipes.cccl.options import CcclOptions

if TYPE_CHECKING:
    from kernsmith.builds.build import Build


@dataclass(frozen=True, eq=False, repr=False)
class Recipe:
    """A build that is also a command. Its function has the command's name."""

    options: type[Options]
    module: str
    summary: str  # Its line in --help.

    @property
    def name(self) -> str:
        """Its name, with underscores."""
        return self.options.command_name

    def run(self, build: "Build[Any]") -> None:
        """Import its function, and call it."""
        getattr(import_module(f"{__name__}.{self.module}"), self.name)(build)


_IN_ORDER_OF_HELP = [
    Recipe(
        options.InstallOptions,
        "install",
        "Install packages, and build those that need it. This runs their code.",
    ),
    Recipe(
        options.AnyWheelOptions,
        "wheel",
        "Build a wheel of any GPU project. This runs the project's code.",
    ),
    Recipe(
        options.AllTargetsOptions,
        "ex_engine",
        "Build all the targets that pyproject.toml declares.",
    ),
    Recipe(options.ExOptions, "ex_engine", "Build the EX engine and declared libraries."),
    Recipe(options.XllmOptions, "ex_engine", "Build xllm's module and declared torch extensions."),
    Recipe(
        options.FlashInferOptions,
        "flashinfer.recipe",
        "Build FlashInfer wheels with prebuilt kernels.",
    ),
    Recipe(options.FastVideoOptions, "fastvideo", "Build and install FastVideo's kernels."),
    Recipe(options.KernelsWheelOptions, "kernels_wheel", "Build a wheel of torch ops with CMake."),
    Recipe(CcclOptions, "cccl.recipe", "Check whether a CCCL change breaks PyTorch."),
]
RECIPES = {recipe.name: recipe for recipe in _IN_ORDER_OF_HELP}
OPTIONS_BY_NAME = {name: recipe.options for name, recipe in RECIPES.items()}


def named(name: str) -> Recipe:
    """Return a ready-made build, by its name with dashes or with underscores."""
    if not (recipe := RECIPES.get(name.replace("-", "_"))):
        raise SettingError(f"there is no build {name!r}", suggestion(name, RECIPES))
    return recipe
