"""The `kernsmith` command."""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kernsmith import __version__
from kernsmith.builds.caller import Caller
from kernsmith.builds.execution import EXIT_FAILED, EXIT_INTERRUPTED, running
from kernsmith.cli import flags
from kernsmith.compile.launcher.protocol import RUN_FOLDER
from kernsmith.core import arch
from kernsmith.core.errors import KernsmithError, from_os_error
from kernsmith.core.runtime.console import Console
from kernsmith.core.settings.options import Option, dashed
from kernsmith.core.settings.resolving import Invocation
from kernsmith.recipes import OPTIONS_BY_NAME, RECIPES, Recipe

_ROOT = Option("The tree to work in", "DIR", str)
_RUN_SUMMARY = "Run any command with a toolkit, so that it can compile at run time."
# The commands that are invoke tasks too, each with its summary and its flags.
TASK_COMMANDS = {
    "doctor": (
        "Show what this machine has, and which builds can run on it.",
        {"json": Option("Print JSON", "", None, in_config=False), "root": _ROOT},
    ),
    "clean": (
        "Remove what kernsmith made, and nothing else.",
        {
            "project": Option(
                "Only this project, in any tree and in the local store",
                "NAME",
                str,
                positional=True,
            ),
            "unused_days": Option("Only what has been unused so long, likewise", "N", float),
            "work_dir": Option("Where the work folders are", "DIR", str),
            "keep_artifacts": Option("Remove work folders only", "", None, in_config=False),
            "toolkits": Option(
                "Also remove toolkits and other downloads", "", None, in_config=False
            ),
            "dry_run": Option("Only list what would go", "", None, in_config=False),
            "root": _ROOT,
        },
    ),
}
EXAMPLES = {
    "": ["doctor", "install -r requirements.txt", "wheel causal-conv1d==1.7.0 --arch 8.9"],
    "install": [
        "torch torchsort --arch 8.9",
        "-r requirements.txt --store /shared/wheels",
        "-e .",
        "--repair",
    ],
    "build-ex": ["--nvcc --arch '8.0;9.0a'", "--cuda-version 12.8 --dry-run"],
    "xllm-kernels": ["--python .venv", "prebuilt/ --corex"],
    "flashinfer-wheel": ["--ref v0.7.8 --arch 9.0a --list-ops", "--ref v0.7.8 --ops 'norm,rope'"],
    "fastvideo-kernel": ["--source FastVideo --arch 9.0a", "--ref main --no-install", "--check"],
    "kernels-wheel": ["--install", "--rocm --arch gfx90a"],
    "pytorch-cccl": ["--quick --arch 9.0", "--quick --bisect v3.0.0..HEAD"],
    "wheel": [
        "causal-conv1d==1.7.0 --arch 8.9 --install",
        "./my-project --check",
        "-r requirements.txt",
    ],
    "build": ["--arch 8.9", "--target attention --dry-run"],
    "run": ["-- python train.py", "--arch 8.9 -- make"],
    "doctor": ["", "--json"],
    "inspect": ["any.whl --require-arch 9.0", "any.so --kernels", "--against python3"],
    "index": ["dist --output-dir site"],
    "arch": ["'sm_80, 9.0a' --cuda-version 13.0 --format cmake"],
    "matrix": [""],
    "clean": ["--dry-run", "torchsort", "--unused-days 30"],
}


def _layout(command: str) -> dict[str, Any]:
    examples = EXAMPLES.get(command, [""])
    lines = [" ".join(filter(None, ["  kernsmith", command, words])) for words in examples]
    return {
        "epilog": "\n".join(["examples:", *lines]),
        "formatter_class": argparse.RawDescriptionHelpFormatter,
    }


def _parser() -> argparse.ArgumentParser:
    summary = "Checked, incremental builds of GPU kernels and their wheels."
    parser = argparse.ArgumentParser(
        prog="kernsmith", description=summary, allow_abbrev=False, **_layout("")
    )
    parser.add_argument("--version", action="version", version=f"kernsmith {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return subparsers.add_parser(
            name, help=summary, description=summary, allow_abbrev=False, **_layout(name)
        )

    for name, recipe in RECIPES.items():  # Only for --help: each has a parser of its own.
        command(dashed(name), recipe.summary)
    command("run", _RUN_SUMMARY)  # Likewise.
    for name, (text, specs) in TASK_COMMANDS.items():
        _add_plain_flags(command(name, text), specs)

    inspect = command("inspect", "Show a library's or a wheel's GPU code, and where it will run.")
    inspect.add_argument("file", type=Path, nargs="?", help="A binary, a wheel or a folder")
    inspect.add_argument(
        "--against",
        metavar="PYTHON",
        help="Fail unless it will load there; with no file, check every package",
    )
    inspect.add_argument(
        "--kernels", action="store_true", help="List each kernel's registers and memory"
    )
    inspect.add_argument("--require-arch", metavar="LIST", help="Fail unless it runs on these")
    inspect.add_argument(
        "--allow-partial", action="store_true", help="One library that runs there is enough"
    )
    index = command("index", "Put wheels in a static package index, one for each CUDA and torch.")
    index.add_argument("folders", nargs="+", type=Path, metavar="FOLDER", help="Where wheels lie")
    index.add_argument("--output-dir", required=True, type=Path, metavar="DIR", help="The index")
    index.add_argument(
        "--base-url", metavar="URL", help="Where it will be served, for its install lines"
    )
    spell = command("arch", "Check an arch list, and spell it for another tool.")
    spell.add_argument("list", nargs="+", help="GPU targets, in any spelling")
    spell.add_argument("--cuda-version", metavar="X.Y", help="Check the list against this CUDA")
    spell.add_argument("--format", choices=list(arch.SPELLINGS), default="torch")
    matrix = command("matrix", "Print the build matrix as JSON for GitHub Actions.")
    inspect.add_argument("--json", action="store_true", help="Print JSON")
    matrix.add_argument("--root", metavar="DIR", help=_ROOT.help)
    return parser


def _add_plain_flags(parser: argparse.ArgumentParser, specs: dict[str, Option]) -> None:
    for name, spec in specs.items():
        flag = f"--{dashed(name)}"
        if spec.positional:
            parser.add_argument(name, nargs="?", default=argparse.SUPPRESS, help=spec.help)
            parser.add_argument(flag, help=argparse.SUPPRESS)
        elif spec.parse:
            parser.add_argument(flag, type=spec.parse, metavar=spec.metavar, help=spec.help)
        else:
            parser.add_argument(flag, action="store_true", help=spec.help)


def _build(recipe: Recipe, words: Sequence[str]) -> None:
    command = dashed(recipe.name)
    layout = {"description": recipe.summary, **_layout(command)}
    given = flags.parse(f"kernsmith {command}", recipe.options, words, **layout)
    request = Invocation(given, Path.cwd())
    with running(recipe.name, recipe.options, request, Caller(), OPTIONS_BY_NAME) as build:
        recipe.run(build)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    from importlib import import_module

    words = list(sys.argv[1:] if arguments is None else arguments)
    recipe = RECIPES.get(words[0].replace("-", "_")) if words else None
    if RUN_FOLDER in os.environ:
        from kernsmith.builds import running_program

        running_program.leave_outer_run()
    try:
        if recipe:
            _build(recipe, words[1:])
        elif words[:1] == ["run"]:
            from kernsmith.cli.commands import run

            return run.main(words[1:], description=_RUN_SUMMARY, **_layout("run"))
        else:
            given = _parser().parse_args(words)
            import_module(f"kernsmith.cli.commands.{given.command}").main(given)
    except KernsmithError as error:
        if not recipe:  # A build has shown its own.
            Console().error(error)
        return EXIT_FAILED
    except BrokenPipeError:
        return EXIT_FAILED
    except OSError as error:
        Console().error(from_os_error(error))
        return EXIT_FAILED
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED
    return 0
