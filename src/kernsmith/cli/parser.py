"""The command line, whose builds' flags nox's sessions share."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kernsmith import __version__, arch
from kernsmith.errors import KernsmithError, from_os_error
from kernsmith.lifecycle.execution import EXIT_FAILED, EXIT_INTERRUPTED, execute
from kernsmith.recipes import RECIPES
from kernsmith.runtime.console import Console
from kernsmith.settings.options import Option, Options, Request, dashed, declared

EXAMPLES = {
    "": ["doctor", "wheel causal-conv1d==1.7.0 --arch 8.9"],
    "build-ex": ["--nvcc --arch '8.0;9.0a'", "--cuda-version 12.8 --dry-run"],
    "xllm-kernels": ["--python .venv", "prebuilt/ --corex"],
    "flashinfer-wheel": ["--ref v0.7.8 --arch 9.0a --list-ops", "--ref v0.7.8 --ops 'norm,rope'"],
    "fastvideo-kernel": ["--source FastVideo --arch 9.0a", "--ref main --no-install"],
    "kernels-wheel": ["--install", "--rocm --arch gfx90a"],
    "pytorch-cccl": ["--quick --arch 9.0", "--quick --bisect v3.0.0..HEAD"],
    "wheel": ["causal-conv1d==1.7.0 --arch 8.9 --install", "./my-project --manylinux"],
    "build": ["--arch 8.9", "--target attention --dry-run"],
    "doctor": ["", "--json"],
    "inspect": ["any.whl --require-arch 9.0", "any.whl --against .venv", "--against python3"],
    "index": ["dist --output-dir site"],
    "arch": ["'sm_80, 9.0a' --cuda-version 13.0 --format cmake"],
    "matrix": [""],
    "clean": ["--dry-run", "--keep-artifacts"],
}


def describe(spec: Option) -> str:
    """Return an option's help, with its variables."""
    variables = [f"{name}=false" if spec.env_negated else name for name in spec.env]
    return spec.help + (f" [{', '.join(variables)}]" if variables else "")


def add_options(parser: argparse.ArgumentParser, options: type[Options]) -> None:
    """Add a build's flags. Every default is None, so that a flag that wasn't typed lets the
    environment speak.
    """
    for name, spec in declared(options).items():
        flag, text = f"--{dashed(name)}", describe(spec)
        if not spec.metavar:
            action: Any = argparse.BooleanOptionalAction if spec.in_config else "store_true"
            parser.add_argument(flag, action=action, default=None, help=text)
            continue
        action = "append" if spec.repeats else "store"
        names = filter(None, [spec.short, flag])
        parser.add_argument(*names, action=action, metavar=spec.metavar, help=text)
        if spec.positional:
            unless_given = argparse.SUPPRESS
            parser.add_argument(name, nargs="?", default=unless_given, help=f"The same as {flag}")


def attach_values(arguments: Sequence[str]) -> list[str]:
    """Join `--cmake-args -DX=1` into one word, since argparse would take the value for a flag."""
    joined, words = [], iter(arguments)
    for word in words:
        takes_flags = word.startswith("--") and word.endswith("-args")
        joined.append(f"{word}={next(words, '')}" if takes_flags else word)
    return joined


def _layout(command: str) -> dict[str, Any]:
    lines = (
        f"  kernsmith {command} {each}".replace("h  ", "h ").rstrip() for each in EXAMPLES[command]
    )
    epilog = "\n".join(["examples:", *lines])
    return {
        "epilog": epilog,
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
            add_options(build, recipe.options)

    doctor = command("doctor", "Show what this machine has, and which builds can run on it.")
    inspect = command("inspect", "Show a library's or a wheel's GPU code, and where it will run.")
    inspect.add_argument("file", type=Path, nargs="?", help="A binary, a wheel or a folder")
    inspect.add_argument(
        "--against",
        metavar="PYTHON",
        help="Fail unless it will load there; with no file, check every package",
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
    clean = command("clean", "Remove what kernsmith made in this tree, and nothing else.")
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
            import_module(f"kernsmith.cli.{flags.command}").main(flags)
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
