"""Try kernsmith on real sdists, unaided, and print the table that docs/wheels.md shows."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import support


@dataclass(frozen=True)
class Case:
    requirement: str
    expected: str = "builds"  # Or checks, for a large one; or the words of its refusal.
    env: dict[str, str] = field(default_factory=dict)
    flags: tuple[str, ...] = ()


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
    Case("mamba-ssm==2.3.2.post1", "checks"),
    Case("torch-sparse==0.6.18", "checks"),
    Case("llama-cpp-python==0.3.38", "checks"),
    Case("transformer-engine-torch==2.21.0", "checks"),
    Case("natten==0.21.7", "checks"),
    Case("MinkowskiEngine==0.5.4", "checks"),
    Case("cupy==14.2.0", "checks"),
    Case("mmcv==2.2.0", "checks"),
    Case("flash-attn==2.8.3.post2", "checks"),
    Case("xformers==0.0.36", "pure Python"),
    Case("fast-hadamard-transform==1.1.0", "lacks its sources"),
    Case("autoawq-kernels", "has an sdist"),
]


def attempt(case: Case, folder: Path, *flags: str) -> tuple[dict, float]:
    """Run `kernsmith wheel`, and return its report and how long it took."""
    report = folder / "report.json"
    command = [*support.KERNSMITH, "wheel", case.requirement, "--arch=8.9", f"--report={report}"]
    env = support.clean_env() | case.env
    began = time.monotonic()
    with (folder / "output.txt").open("a") as output:
        subprocess.run(
            [*command, *case.flags, *flags], cwd=folder, env=env, stdout=output, stderr=output
        )
    return json.loads(report.read_text()), time.monotonic() - began


def row(case: Case, folder: Path, *, builds: bool) -> tuple[list[str], bool]:
    """Return a case's cells, and whether it went as expected."""
    report, seconds = attempt(case, folder, "--check")
    checked = f"{seconds:.0f} s" if report["status"] == "checked" else "fails"
    built = ""
    if builds and case.expected == "builds" and not report["error"]:
        report, seconds = attempt(case, folder)
        built = f"{seconds:.0f} s" if report["status"] == "ok" else "fails"
    error = report["error"]["message"] if report["error"] else ""
    is_right = not error if case.expected in ("builds", "checks") else case.expected in error
    remark = error or ", ".join(report["workarounds"])
    return [case.requirement.replace("==", " "), checked, built, remark], is_right


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="Only these projects")
    parser.add_argument("--check-only", action="store_true", help="Compile nothing")
    parser.add_argument("--keep", type=Path, help="Keep the output and the wheels in this folder")
    flags = parser.parse_args()
    by_name = {case.requirement.partition("==")[0]: case for case in CASES}
    wrong = []
    print("| Project | `--check` | Build | Workarounds, or the error |\n|---|--:|--:|---|")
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
