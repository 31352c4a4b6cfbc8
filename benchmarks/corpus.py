"""Try kernsmith on real sdists, unaided, and print the table behind docs/projects.md."""

import argparse
import json
import re
import shlex
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import support

WHOLE = "whole"
FIRST_FILES = "first files"  # For a project that takes hours.
_COMPILED = re.compile(r"\[[\d/]+ files\] \S+\.(cu|cpp|cc) in ")
_PRINTED_FLAGS = re.compile(r"--torch \S*\d(?: --cuda-version [\d.]*\d)?")


@dataclass(frozen=True)
class Case:
    requirement: str
    builds: str = WHOLE
    refusal: str = ""  # The words of the error, for a project with nothing to build.
    env: dict[str, str] = field(default_factory=dict)


CASES = [
    Case("torchsort==0.1.10"),
    Case("warp-rnnt==0.7.0"),
    Case("spatial-correlation-sampler==0.5.0"),
    Case("torch-linear-assignment==0.1.0"),
    Case("nerfacc==0.5.3"),
    Case("pycuda==2026.1"),
    Case("deepspeed==0.20.3", env={"DS_BUILD_FUSED_ADAM": "1"}),
    Case("megablocks==0.10.0"),
    Case("grouped-gemm==0.3.0"),
    Case("auto-gptq==0.7.1"),
    Case("torch-harmonics==0.8.0"),
    Case("causal-conv1d==1.7.0"),
    Case("torch-scatter==2.1.2"),
    Case("torch-cluster==1.6.3"),
    Case("gsplat==1.5.3"),
    Case("mmcv==2.2.0"),
    Case("transformer-engine-torch==2.21.0"),
    Case("mamba-ssm==2.3.2.post1", FIRST_FILES),
    Case("torch-sparse==0.6.18", FIRST_FILES),
    Case("llama-cpp-python==0.3.38", FIRST_FILES),
    Case("natten==0.21.7", FIRST_FILES),
    Case("MinkowskiEngine==0.5.4", FIRST_FILES),
    Case("cupy==14.2.0", FIRST_FILES),
    Case("flash-attn==2.8.3.post2", FIRST_FILES),
    Case("xformers==0.0.36", refusal="pure Python"),
    Case("fast-hadamard-transform==1.1.0", refusal="lacks its sources"),
    Case("autoawq-kernels", refusal="has an sdist"),
]


@dataclass(frozen=True)
class Attempt:
    seconds: float
    report: dict
    was_cut_short: bool

    @property
    def error(self) -> str:
        error = self.report["error"]
        return error["message"] if error and not self.was_cut_short else ""

    @property
    def advised_flags(self) -> list[str]:
        """The other torch and CUDA that a failed build has named, if it has."""
        said = [self.report["error"]["fix"], *self.report["warnings"]] if self.error else []
        found = _PRINTED_FLAGS.search("\n".join(said))
        return shlex.split(found[0]) if found else []


def attempt(case: Case, folder: Path, *flags: str) -> Attempt:
    """Run `kernsmith wheel`. Stop a large project once its first two files have compiled."""
    report = folder / "report.json"
    command = [*support.KERNSMITH, "wheel", case.requirement, "--arch=8.9", f"--report={report}"]
    began = time.monotonic()
    process = subprocess.Popen(
        [*command, *flags],
        cwd=folder,
        env=support.uncached_env() | case.env,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
    )
    compiled = 0
    was_cut_short = False
    with process, (folder / "output.txt").open("a", buffering=1) as output:
        for line in process.stdout:
            output.write(line)
            if _COMPILED.search(line):
                compiled += 1
            if case.builds == FIRST_FILES and compiled == 2 and not was_cut_short:
                process.terminate()
                was_cut_short = True
    return Attempt(time.monotonic() - began, json.loads(report.read_text()), was_cut_short)


def row(case: Case, folder: Path, *, builds: bool) -> tuple[list[str], bool]:
    """Return a case's cells, and whether it went as expected."""
    last = attempt(case, folder, "--check")
    name = case.requirement.replace("==", " ")
    if case.refusal and case.refusal in last.error:
        return [name, "refused", "", last.error], True
    checked = "fails" if last.error else f"{last.seconds:.0f} s"
    built = ""
    if builds and not last.error:
        last = attempt(case, folder)
        flags = last.advised_flags
        if flags:
            last = attempt(case, folder, *flags)
        built = "fails" if last.error else case.builds
        if flags:
            built += f", with the `{shlex.join(flags)}` that it names"
    is_right = not last.error and not case.refusal
    remark = last.error or ", ".join(last.report["workarounds"])
    return [name, checked, built, remark], is_right


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="Only these projects")
    parser.add_argument("--check-only", action="store_true", help="Compile nothing")
    parser.add_argument("--keep", type=Path, help="Keep the output and the wheels in this folder")
    flags = parser.parse_args()
    by_name = {case.requirement.partition("==")[0]: case for case in CASES}
    wrong = []
    print("| Project | `--check` | Build | Workarounds, or the error |\n|---|--:|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        for name in flags.names or by_name:
            folder = (flags.keep or Path(scratch)).absolute() / name
            folder.mkdir(parents=True, exist_ok=True)
            cells, is_right = row(by_name[name], folder, builds=not flags.check_only)
            print("|", " | ".join(cells), "|", flush=True)
            if not is_right:
                wrong.append(name)
    sys.exit(f"Not as expected: {', '.join(wrong)}" if wrong else 0)


if __name__ == "__main__":
    main()
