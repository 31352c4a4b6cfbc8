"""First builds and edits by the clock, beside pip and uv under --no-build-isolation.

One command runs at a time, for one arch, with no cache, no store and an empty home folder. Each gets
a new virtualenv with this Python's torch, so nothing is downloaded but the sdists.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from kernsmith.toolchain.cuda import toolkits
from kernsmith.toolchain.python import clean_site, interpreter

sys.path.append(str(Path(__file__).parents[1] / "tests"))

import support
import upstreams

Row = tuple[str, str, str]
VERSIONS = {
    "torchsort": "0.1.10",
    "spatial-correlation-sampler": "0.5.0",
    "torch-linear-assignment": "0.1.0",
    "warp-rnnt": "0.7.0",
    "torch-spline-conv": "1.2.2",
    "torch-scatter": "2.1.2",
    "torch-cluster": "1.6.3",
    "nerfacc": "0.5.3",
}
WHEELS = ["torchsort", "spatial-correlation-sampler", "torch-scatter"]
ENVIRONMENT = list(VERSIONS)[:4]
LINKED = "torch numpy scipy pybind11 rich setuptools wheel packaging pip ninja".split()
NEVER_REPLACED = ("torch", "nvidia", "triton", "cuda")
EDITED = {
    "setup.py": """
        from setuptools import setup
        from torch.utils.cpp_extension import BuildExtension, CUDAExtension
        setup(name="twice", version="1", py_modules=[], cmdclass={"build_ext": BuildExtension},
              ext_modules=[CUDAExtension("twice", ["bind.cpp", "twice.cu"])])
    """,
    "twice.cu": """
        #include <torch/extension.h>
        __global__ void kernel(float* x) { x[blockIdx.x] *= 2; }
        void twice(torch::Tensor x) { kernel<<<x.numel(), 1>>>(x.data_ptr<float>()); }
    """,
    "bind.cpp": """
        #include <torch/extension.h>
        void twice(torch::Tensor x);
        PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("twice", &twice, "Times 2."); }
    """,
}


@dataclass(frozen=True)
class Taken:
    wall: float
    cpu: float

    def __add__(self, other: "Taken") -> "Taken":
        return Taken(self.wall + other.wall, self.cpu + other.cpu)

    def __str__(self) -> str:
        return f"{self.wall:.1f} s, {self.cpu:.0f} s of CPU"


@dataclass(frozen=True)
class Trial:
    """A folder with a virtualenv, for one tool."""

    folder: Path
    env: dict[str, str]
    offline: Sequence[str]

    @classmethod
    def make(cls, scratch: Path, flags: argparse.Namespace) -> "Trial":
        folder = Path(tempfile.mkdtemp(dir=scratch))
        support.virtualenv(folder / "venv")
        own = interpreter.describe(Path(sys.executable))
        site = next(folder.glob("venv/lib/*/site-packages"))
        clean_site.link_requirements(LINKED, own, list(map(Path, own.sites)), site)
        for link in filter(Path.is_symlink, list(site.iterdir())):
            # An installer that replaced a package would delete this Python's through its link.
            # And uv doesn't see a package whose .dist-info is a link.
            if link.suffix == ".dist-info" or not link.name.startswith(NEVER_REPLACED):
                original = link.resolve()
                link.unlink()
                copy(original, link)
        env = support.uncached_env() | {"TORCH_CUDA_ARCH_LIST": flags.arch, "FORCE_CUDA": "1"}
        env |= {"TLA_BUILD_LEGACY_CUDA": "1", "KERNSMITH_HOME": str(folder / "home")}
        env |= {"UV_CACHE_DIR": str(folder / "uv")} if flags.offline else {}
        del env["CUDA_VISIBLE_DEVICES"]  # warp-rnnt's setup.py insists on a GPU.
        return cls(folder, env, flags.offline)

    @property
    def python(self) -> Path:
        return self.folder / "venv/bin/python"

    def as_peer(self) -> "Trial":
        """Lead it to the toolkit, and to the math libraries' headers that torch's wheels bring."""
        home = next(toolkits.installed()).home
        env = {"CUDA_HOME": str(home), "PATH": f"{home}/bin:{self.env['PATH']}"}
        if not (home / "include/cusparse.h").exists():
            headers = (path for site in sys.path for path in Path(site).glob("nvidia/*/include"))
            env["CPLUS_INCLUDE_PATH"] = ":".join(map(str, headers))
        return replace(self, env=self.env | env)

    def run(self, *command: object) -> Taken:
        log = self.folder / "output.txt"
        began = time.monotonic()
        with log.open("w") as output:
            words = [*map(str, command)]
            process = subprocess.Popen(
                words, cwd=self.folder, env=self.env, stdout=output, stderr=output
            )
            _, status, usage = os.wait4(process.pid, 0)
        assert not status, log.read_text()[-3000:]
        return Taken(time.monotonic() - began, usage.ru_utime + usage.ru_stime)

    def kernsmith(self, *words: object) -> Taken:
        own = [f"--python={self.python}", "--report=report.json", *self.offline]
        return self.run(*support.KERNSMITH, *words, *own)

    def steps(self) -> list[dict]:
        return json.loads((self.folder / "report.json").read_text())["steps"]


def copy(original: Path, place: Path) -> None:
    """Copy a file or a folder, by hard links if it lies on the same disk."""
    is_near = original.stat().st_dev == place.parent.stat().st_dev
    subprocess.run(["cp", "-al" if is_near else "-a", original, place], check=True)


def sdist(name: str, scratch: Path) -> Path:
    """Return a project's sdist, packed again."""
    stem = f"{name.replace('-', '_')}-{VERSIONS[name]}"
    if not (scratch / stem).exists():
        shutil.copytree(upstreams.sdist(name, VERSIONS[name]), scratch / stem)
        shutil.make_archive(str(scratch / stem), "gztar", scratch, stem)
    return scratch / f"{stem}.tar.gz"


def beside_release(trial: Trial, flags: argparse.Namespace, *words: object) -> list[str]:
    if not flags.beside:
        return []
    trial.env["PYTHONPATH"] = str(support.release(flags.beside))
    return [f"{flags.beside}: {trial.kernsmith(*words)}"]


def compared(ours: Taken, theirs: Taken, peer: str) -> str:
    return f"{theirs.wall / ours.wall:.2f}x faster than {peer} ({theirs})"


def wheels(scratch: Path, flags: argparse.Namespace) -> Iterator[Row]:
    ratios = []
    for name in flags.wheels:
        source = sdist(name, scratch)
        trial = Trial.make(scratch, flags)
        trial.run(trial.python, "-c", "import torch")
        one_import = trial.run(trial.python, "-c", "import torch").wall
        ours = trial.kernsmith("wheel", source)
        longest = max(step["seconds"] for step in trial.steps() if step["name"][:8] == "compile ")
        remarks = [f"floor {longest + 2 * one_import:.1f} s"]
        if flags.peers:
            peer = Trial.make(scratch, flags).as_peer()
            pip = [peer.python, "-m", "pip", "wheel", "--no-build-isolation", "--no-deps"]
            theirs = peer.run(*pip, "--no-cache-dir", "--no-index", source)
            ratios.append(theirs.wall / ours.wall)
            remarks.insert(0, compared(ours, theirs, "pip"))
        remarks += beside_release(Trial.make(scratch, flags), flags, "wheel", source)
        yield f"wheel {name}", str(ours), "; ".join(remarks)
    if ratios[1:]:
        yield "Geometric mean", "", f"{statistics.geometric_mean(ratios):.2f}x"


def environment(scratch: Path, flags: argparse.Namespace) -> Iterator[Row]:
    sources = [sdist(name, scratch) for name in flags.environment]
    trial = Trial.make(scratch, flags)
    ours = trial.kernsmith("install", *sources)
    remarks = []
    if flags.peers:
        peer = Trial.make(scratch, flags).as_peer()
        uv = [upstreams.UV, "pip", "install", "--no-build-isolation", "--no-cache", *flags.offline]
        remarks.append(compared(ours, peer.run(*uv, "--python", peer.python, *sources), "uv"))
    remarks += beside_release(Trial.make(scratch, flags), flags, "install", *sources)
    yield f"install {' '.join(flags.environment)}", str(ours), "; ".join(remarks)


def edits(scratch: Path, flags: argparse.Namespace) -> Iterator[Row]:
    """From an edit to a working import. pip keeps nothing of a first build, so it is spared one."""
    trial = Trial.make(scratch, flags)
    peer = Trial.make(scratch, flags).as_peer()
    for each in (trial, peer):
        support.write(each.folder / "twice-project", EDITED)
    trial.kernsmith("install", "-e", "twice-project")
    for name in ("twice.cu", "bind.cpp"):
        for each in (trial, peer):
            path = each.folder / "twice-project" / name
            path.write_text(path.read_text().replace("2", "3"))
        ours = trial.kernsmith("install", "-e", "twice-project")
        ours += trial.run(trial.python, "-Ic", "import torch, twice")
        remark = ""
        if flags.peers:
            pip = [peer.python, "-m", "pip", "install", "--no-build-isolation", "--no-index"]
            theirs = peer.run(*pip, "--use-pep517", "-e", "twice-project")
            theirs += peer.run(peer.python, "-Ic", "import torch, twice")
            remark = compared(ours, theirs, "pip")
        yield f"install -e, after an edit to {name}", str(ours), remark


GROUPS = {"wheel": wheels, "environment": environment, "edit": edits}


def parser() -> argparse.ArgumentParser:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("groups", nargs="*", default=list(GROUPS))
    arguments.add_argument("--wheels", nargs="+", choices=VERSIONS, default=WHEELS)
    arguments.add_argument("--environment", nargs="+", choices=VERSIONS, default=ENVIRONMENT)
    arguments.add_argument("--arch", default="9.0")
    arguments.add_argument("--beside", metavar="COMMIT", help="Time that release too")
    arguments.add_argument("--no-peers", dest="peers", action="store_false")
    arguments.add_argument("--offline", action="append_const", const="--offline", default=[])
    arguments.add_argument("--keep", type=Path, help="Keep the builds in this folder")
    return arguments


def main() -> None:
    flags = parser().parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for name in flags.groups:
            for row in GROUPS[name](flags.keep or Path(scratch), flags):
                print("|", " | ".join(row), "|", flush=True)


if __name__ == "__main__":
    main()
