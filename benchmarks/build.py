"""Time kernsmith's builds beside the usual ways, in one run, on the same sources and arch."""

import argparse
import compileall
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import ARCH, REPO, Bench, Row, Turns  # It puts the tests' helpers in reach.

# isort: split
import cases
import support
import upstreams

from kernsmith.core.runtime import machine
from kernsmith.toolchain.cuda import toolkits

USUAL = """
    ex extensions headers wheels matrix sccache launcher size scale faults large_tree against
    published install editable cold run
""".split()
ONLY_WHEN_NAMED = ["project", "lean"]


def bench_in(folder: Path, source: Path, toolkit: toolkits.Toolkit, turns: Turns) -> Bench:
    """Return a bench that runs the kernsmith in the folder `source`."""
    folder.mkdir()
    compileall.compile_dir(source, quiet=1)  # As an installed package is.
    env = support.uncached_env() | upstreams.flashinfer_env(folder / "no-cubins")
    env |= {"CCACHE_DIR": f"{folder}/ccache", "TORCH_CUDA_ARCH_LIST": ARCH}
    env |= {"PATH": f"{toolkit.home}/bin:{env['PATH']}", "PYTHONPATH": str(source)}
    return Bench(folder, env, source.parent, turns)


def figure_of(row: Row) -> float:
    numbers = re.findall(r"[\d.]+", row[1].replace(",", ""))
    return float(numbers[0]) if numbers else 0.0


def beside(row: Row, earlier: Row, commit: str) -> Row:
    """Add how a row's figure compares with an earlier release's."""
    case, figure, compared = row
    if not figure:
        return row
    ratio = f"{figure_of(row) / figure_of(earlier):.2f}x {commit}'s {earlier[1]}"
    return case, figure, "; ".join(filter(None, [compared, ratio]))


def one_round(group: str, sources: list[Path], toolkit: toolkits.Toolkit) -> list[tuple[Row, ...]]:
    """Run a group in new folders. Each kernsmith in `sources` takes its turn at each command."""
    turns = Turns()

    def rows_of(bench: Bench) -> list[Row]:
        turns.take()
        try:
            return list(getattr(cases, group)(bench))
        finally:
            turns.give_up()

    with tempfile.TemporaryDirectory() as scratch:
        benches = [
            bench_in(Path(scratch, str(number)), source, toolkit, turns)
            for number, source in enumerate(sources)
        ]
        with ThreadPoolExecutor(len(benches)) as pool:
            return list(zip(*pool.map(rows_of, benches), strict=True))


def best_rows(group: str, flags: argparse.Namespace, toolkit: toolkits.Toolkit) -> Iterator[Row]:
    """Yield each row from its best round. A shared machine's noise only ever adds time."""
    sources = [REPO / "src"]
    if flags.beside:
        sources.append(support.release(flags.beside))
    rounds = [one_round(group, sources, toolkit) for _ in range(flags.rounds)]
    for attempts in zip(*rounds, strict=True):
        ours, *theirs = (min(rows, key=figure_of) for rows in zip(*attempts, strict=True))
        yield beside(ours, theirs[0], flags.beside) if theirs else ours


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=USUAL + ONLY_WHEN_NAMED, default=USUAL)
    parser.add_argument("--beside", metavar="COMMIT", help="Time that release too, in turns")
    parser.add_argument("--rounds", type=int, default=1, help="Give each row's best of so many")
    flags = parser.parse_args()
    toolkit = next(toolkits.installed(), None)
    if not toolkit or not shutil.which("ccache"):
        sys.exit("error: this benchmark needs a CUDA toolkit and ccache")
    print(f"{machine.resources().cores} cores, CUDA {toolkit.release}, arch {ARCH}")
    print("| Case | kernsmith | Compared |\n|---|--:|---|")
    for group in flags.only:
        for row in best_rows(group, flags, toolkit):
            print("|", " | ".join(row), "|", flush=True)


if __name__ == "__main__":
    main()
