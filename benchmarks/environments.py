"""Time `kernsmith install` beside uv where it has nothing to compile. Then try a repair."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import buckets
import projects
import support
from upstreams import UV

Row = tuple[str, str, str]
REQUIREMENTS = "torch==2.16.*\nsix\nidna\ntorchsort==0.1.10\nwarp-rnnt==0.7.0\n./upper\n./lower\n"
MODULES = ["torch", "six", "idna", "torchsort", "warp_rnnt", "upper", "lower"]
PUBLISHED = "torch==2.16.*\nnumpy\nscipy\npillow\npyyaml\ntqdm\nrequests\n"
NATIVE = ["torch", "numpy", "scipy", "PIL.Image", "yaml", "markupsafe", "charset_normalizer"]
PATCH = "--- /dev/null\n+++ b/warp_rnnt/patched.py\n@@ -0,0 +1 @@\n+pass\n"


def seconds(cwd: Path, *command: object, **variables: object) -> float:
    env = support.uncached_env() | {"TORCH_CUDA_ARCH_LIST": "8.9"}
    env |= {name: str(value) for name, value in variables.items()}
    began = time.monotonic()
    done = subprocess.run([*map(str, command)], cwd=cwd, env=env, capture_output=True, text=True)
    assert not done.returncode, (done.stdout + done.stderr)[-5000:]
    return time.monotonic() - began


def import_each(cwd: Path, python: Path) -> float:
    return sum(seconds(cwd, python, "-Ic", f"import {name}") for name in MODULES)


def requirements_in(scratch: Path) -> None:
    projects.setup_project(scratch / "lower")
    projects.setup_project(scratch / "upper", before="import lower")
    config = '[tool.kernsmith.projects.warp-rnnt]\npatches = ["fix.patch"]\n'
    support.write(scratch, {"r.txt": REQUIREMENTS, "fix.patch": PATCH, "pyproject.toml": config})


def bucket(scratch: Path) -> Iterator[Row]:
    """The same environment from an S3 server on this machine, in a new home folder each time."""
    requirements_in(scratch)
    command = [*support.KERNSMITH, "install", "-r", "r.txt", "--store=s3://wheels"]
    with buckets.s3_server(scratch / "s3") as port:

        def install_into(name: str, *flags: str) -> float:
            python = f"--python={support.virtualenv(scratch / name)}"
            variables = buckets.variables(port) | {"KERNSMITH_HOME": scratch / f"{name}-home"}
            return seconds(scratch, *command, python, *flags, **variables)

        install_into("first", "--output-dir=finished")
        ours = install_into("second", "--report=r.json")
    steps = json.loads((scratch / "r.json").read_text())["steps"]
    compiles = sum(step["name"].startswith("compile ") for step in steps)
    third = support.virtualenv(scratch / "third")
    packages = ["torch==2.16.*", "six", "idna", *scratch.glob("finished/*.whl")]
    theirs = seconds(scratch, UV, "pip", "install", "--python", third, *packages)
    theirs += import_each(scratch, third)
    compared = (
        f"{ours / theirs:.2f}x the time of uv and the imports ({theirs:.1f} s), {compiles} compiles"
    )
    yield "install, from a bucket", f"{ours:.1f} s", compared


def install(scratch: Path) -> Iterator[Row]:
    requirements_in(scratch)
    command = [*support.KERNSMITH, "install", "-r", "r.txt", "--store=store", "--report=r.json"]

    first = support.virtualenv(scratch / "first")
    cold = seconds(scratch, *command, f"--python={first}", KERNSMITH_HOME=scratch / "home")
    import_each(scratch, first)
    yield "install, with an empty store", f"{cold:.0f} s", "everything imports"

    second = support.virtualenv(scratch / "second")
    command.append(f"--python={second}")
    home = {"KERNSMITH_HOME": scratch / "other-home"}
    ours = seconds(scratch, *command, **home)
    steps = json.loads((scratch / "r.json").read_text())["steps"]
    compiles = sum(step["name"].startswith("compile ") for step in steps)
    third = support.virtualenv(scratch / "third")
    wheels = scratch.glob("store/v2/*/*/*.whl")
    theirs = seconds(
        scratch, UV, "pip", "install", "--python", third, "torch==2.16.*", "six", "idna", *wheels
    )
    theirs += import_each(scratch, third)
    compared = (
        f"{ours / theirs:.2f}x the time of uv and the imports ({theirs:.1f} s), {compiles} compiles"
    )
    yield "install, from the store", f"{ours:.1f} s", compared
    yield "install, with nothing to do", f"{seconds(scratch, *command, **home):.2f} s", ""

    (scratch / "pyproject.toml").write_text("")
    seconds(scratch, UV, "pip", "install", "--python", second, "torch==2.14.*")
    repair = [*support.KERNSMITH, "install", "--repair", f"--python={second}"]
    repaired = seconds(scratch, *repair, **home)
    import_each(scratch, second)
    seconds(scratch, second, "-Ic", "import warp_rnnt.patched")
    yield (
        "install --repair, for torch 2.14",
        f"{repaired:.0f} s",
        "everything imports, patch included",
    )


def published(scratch: Path) -> Iterator[Row]:
    """A file of published wheels alone, with uv's cache warm."""
    support.write(scratch, {"r.txt": PUBLISHED})
    by_uv = [UV, "pip", "install", "-r", "r.txt", "--python"]
    seconds(scratch, *by_uv, support.virtualenv(scratch / "warm"))
    theirs, ours = (support.virtualenv(scratch / name) for name in ("theirs", "ours"))
    peer = seconds(scratch, *by_uv, theirs)
    peer += sum(seconds(scratch, theirs, "-Ic", f"import {name}") for name in NATIVE)
    command = [*support.KERNSMITH, "install", "-r", "r.txt", f"--python={ours}"]
    home = {"KERNSMITH_HOME": scratch / "home"}  # So that no earlier check is remembered.
    taken = seconds(scratch, *command, **home)
    compared = (
        f"{taken / peer:.2f}x the time of uv and one import of each native package ({peer:.1f} s)"
    )
    yield "install, of published wheels", f"{taken:.1f} s", compared
    again = min(seconds(scratch, *command, **home) for _ in range(3))
    yield "the same, with nothing to do", f"{again:.2f} s", ""


def main() -> None:
    groups = {"published": published, "install": install, "bucket": bucket}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", default=list(groups))
    for name in parser.parse_args().groups:
        with tempfile.TemporaryDirectory() as scratch:
            for row in groups[name](Path(scratch)):
                print("|", " | ".join(row), "|", flush=True)


if __name__ == "__main__":
    main()
