"""The command line, whose builds' flags nox's sessions share."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kernsmith import __version__
from kernsmith.builds.execution import EXIT_FAILED, EXIT_INTERRUPTED, execute
from kernsmith.core import arch
from kernsmith.core.errors import KernsmithError, from_os_error
from kernsmith.core.runtime.console import Console
from kernsmith.core.settings.options import Option, Options, dashed, declared
from kernsmith.core.settings.resolving import Request
from kernsmith.recipes import RECIPES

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
    "fastvideo-kernel": ["--source FastVideo --arch 9.0a", "--ref main --no-install"],
    "kernels-wheel": ["--install", "--rocm --arch gfx90a"],
    "pytorch-cccl": ["--quick --arch 9.0", "--quick --bisect v3.0.0..HEAD"],
    "wheel": [
        "causal-conv1d==1.7.0 --arch 8.9 --install",
        "./my-project --check",
        "-r requirements.txt",
    ],
    "build": ["--arch 8.9", "--target attention --dry-run"],
    "doctor": ["", "--json"],
    "inspect": ["any.whl --require-arch 9.0", "any.so --kernels", "--against python3"],
    "index": ["dist --output-dir site"],
    "arch": ["'sm_80, 9.0a' --cuda-version 13.0 --format cmake"],
    "matrix": [""],
    "clean": ["--dry-run", "torchsort", "--unused-days 30"],
}


_GROUPS = ("common options", "options of this build", "tools and speed", "folders and output")
_COMMON = ("arch", "python", "output_dir", "dry_run", "check", "repair", "ref", "target")
_OUTPUT = ("root", "work_dir", "verbose", "report")


def describe(spec: Option) -> str:
    """Return an option's help, with its variables."""
    variables = [f"{name}=false" if spec.env_negated else name for name in spec.env]
    return spec.help + (f" [{', '.join(variables)}]" if variables else "")


def add_options(parser: argparse.ArgumentParser, options: type[Options]) -> None:
    """Add a build's flags, in groups, with the common ones first.

    Every default is None, so that a flag that wasn't typed lets the environment speak.
    """
    groups = {title: parser.add_argument_group(title) for title in _GROUPS}
    specs = declared(options)
    for name in sorted(specs, key=lambda name: (name in declared(Options), name not in _COMMON)):
        spec = specs[name]
        group = groups[_group_of(name, spec)]
        flag = f"--{dashed(name)}"
        if not spec.metavar:
            action: Any = argparse.BooleanOptionalAction if spec.in_config else "store_true"
            group.add_argument(flag, action=action, default=None, help=describe(spec))
            continue
        action = "append" if spec.repeats else "store"
        names = filter(None, [spec.short, flag])
        text = argparse.SUPPRESS if spec.positional else describe(spec)
        group.add_argument(*names, action=action, metavar=spec.metavar, help=text)
    for name, spec in specs.items():
        if spec.positional:
            count = "*" if spec.repeats else "?"
            text = f"{spec.help} (or {f'--{dashed(name)}'})"
            parser.add_argument(name, nargs=count, default=argparse.SUPPRESS, help=text)


def attach_values(arguments: Sequence[str]) -> list[str]:
    """Join `--cmake-args -DX=1` into one word, since argparse would take the value for a flag."""
    joined, words = [], iter(arguments)
    for word in words:
        takes_flags = word.startswith("--") and word.endswith("-args")
        joined.append(f"{word}={next(words, '')}" if takes_flags else word)
    return joined


def _group_of(name: str, spec: Option) -> str:
    common, own, tools, output = _GROUPS
    if name in _COMMON or spec.short in ("-r", "-e"):
        return common
    if name not in declared(Options):
        return own
    return output if name in _OUTPUT else tools


def _positionals(options: type[Options]) -> str:
    specs = [spec for spec in declared(options).values() if spec.positional]
    return "".join(f" [{spec.metavar}{'...' if spec.repeats else ''}]" for spec in specs)


def _layout(command: str) -> dict[str, Any]:
    lines = [" ".join(filter(None, ["  kernsmith", command, words])) for words in EXAMPLES[command]]
    return {
        "epilog": "\n".join(["examples:", *lines]),
        "formatter_class": argparse.RawDescriptionHelpFormatter,
        "allow_abbrev": False,
    }


def _parser(wanted: str) -> argparse.ArgumentParser:
    summary = "Checked, incremental builds of GPU kernels and their wheels."
    parser = argparse.ArgumentParser(prog="kernsmith", description=summary, **_layout(""))
    parser.add_argument("--version", action="version", version=f"kernsmith {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return subparsers.add_parser(name, help=summary, description=summary, **_layout(name))

    for name, recipe in RECIPES.items():
        build = command(dashed(name), recipe.summary)
        if dashed(name) == wanted:
            build.usage = "%(prog)s [options]" + _positionals(recipe.options)
            add_options(build, recipe.options)

    doctor = command("doctor", "Show what this machine has, and which builds can run on it.")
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
    clean = command("clean", "Remove what kernsmith made, and nothing else.")
    clean.add_argument(
        "project", nargs="?", help="Only this project, in any tree and in the local store"
    )
    clean.add_argument(
        "--unused-days", type=float, metavar="N", help="Only what has been unused so long, likewise"
    )
    clean.add_argument("--work-dir", metavar="DIR", help="Where the work folders are")
    clean.add_argument("--keep-artifacts", action="store_true", help="Remove work folders only")
    clean.add_argument(
        "--toolkits", action="store_true", help="Also remove toolkits and other downloads"
    )
    clean.add_argument("--dry-run", action="store_true", help="Only list what would go")
    for each in (doctor, inspect):
        each.add_argument("--json", action="store_true", help="Print JSON")
    for each in (doctor, matrix, clean):
        each.add_argument("--root", metavar="DIR", help="The tree to work in")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    from importlib import import_module

    words = attach_values(sys.argv[1:] if arguments is None else arguments)
    if words:
        words[0] = dashed(words[0])
    flags = _parser(words[0] if words else "").parse_args(words)
    recipe = RECIPES.get(flags.command.replace("-", "_"))
    try:
        if recipe:
            execute(recipe, Request(vars(flags), Path.cwd()))
        else:
            import_module(f"kernsmith.cli.commands.{flags.command}").main(flags)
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
