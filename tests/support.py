"""Run kernsmith as a user does, in a clean environment, on small trees."""

import http.server
import json
import os
import re
import shutil
import subprocess
import sys
import textwrap
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest
import upstreams
from upstreams import UV

from kernsmith.recipes import RECIPES

REPO = Path(__file__).parents[1]
KERNSMITH = [sys.executable, "-m", "kernsmith"]
LIBRARIES = ["ex_factor_0.so", "ex_factor_2.so", "libex_registry.so"]
_AMBIENT = re.compile(
    r"CI$|GITHUB_|CUDA|NVCC|TORCH_|PYTORCH_|FLASHINFER_|CCCL_|CMAKE_|S?CCACHE_|KERNSMITH_|COREX_"
    r"|(CC|CXX|C(XX)?FLAGS|LDFLAGS|MAX_JOBS|PARALLEL_LEVEL|BUILD_WHEEL|GPU_BACKEND|VIRTUAL_ENV)$"
    r"|PYTHONDONTWRITEBYTECODE$"
    # nox sets these for the tests' own virtualenv, which `install` would then take for its target.
    r"|(UV_PYTHON|UV_PROJECT_ENVIRONMENT|CONDA_PREFIX)$"
)


def needs(*tools):
    missing = [tool for tool in tools if not shutil.which(tool)]
    return pytest.mark.skipif(bool(missing), reason=f"{', '.join(missing)} is not installed")


def release(commit):
    """The package as it was in a release, for PYTHONPATH."""

    def make(folder):
        archive = subprocess.run(["git", "-C", REPO, "archive", commit], capture_output=True)
        if archive.returncode:
            pytest.skip(f"this checkout lacks the release {commit}")
        folder.mkdir()
        subprocess.run(["tar", "-xC", folder], input=archive.stdout, check=True)

    return upstreams.cached(f"kernsmith-{commit}", make) / "src"


def release_under_test():
    """With KERNSMITH_TEST_RELEASE set to a commit, commands run that: a new test should fail."""
    commit = os.environ.get("KERNSMITH_TEST_RELEASE")
    return {"PYTHONPATH": str(release(commit))} if commit else {}


def clean_env(folder):
    """The settings of a new user, whose caches lie in `folder`. Only downloads are shared."""
    home = folder / "kernsmith-home"
    home.mkdir(parents=True, exist_ok=True)
    for name in ("toolkits", "proofs", "wheels"):
        shared = upstreams.CACHE / "home" / name
        shared.mkdir(parents=True, exist_ok=True)
        if not (home / name).is_symlink():
            (home / name).symlink_to(shared)
    env = {name: value for name, value in os.environ.items() if not _AMBIENT.match(name)}
    env |= release_under_test()
    return env | {
        "KERNSMITH_HOME": str(home),
        "CCACHE_DIR": str(folder / "ccache"),
        "CUDA_VISIBLE_DEVICES": "",
        "UV_PYTHON_DOWNLOADS": "never",
        "PATH": f"{Path(sys.executable).parent}:{env['PATH']}",
    }


def uncached_env():
    """For the benchmarks, which name each cache that they mean to measure."""
    caches = {"KERNSMITH_CACHE": "none", "KERNSMITH_STORE": "none"}
    return clean_env(upstreams.CACHE / "benchmarks") | caches


def _without_test_name(text):
    """pytest names a test's folder after it, so a path in any error could hold the expected words."""
    return re.sub(r"/test_\w+", "/TEST", text)


@dataclass
class Outcome:
    status: int
    out: str
    err: str
    report: dict

    @property
    def text(self):
        return self.out + self.err

    def ok(self):
        assert self.status == 0, self.text[-6000:]
        return self

    def fails(self, *words):
        """Exit 1, with each of `words` in the last screen."""
        assert self.status == 1, self.text[-6000:]
        screen = self.err[self.err.index("error: ") :]
        for word in ("fix: ", *words):
            assert _without_test_name(str(word)) in _without_test_name(screen), screen
        return self

    @property
    def compiled(self):
        """The sources that ninja compiled, by file name."""
        names = (step["name"] for step in self.report["steps"])
        objects = (re.fullmatch(r"compile (.*\.o)", name) for name in names)
        return sorted(Path(found[1]).stem for found in objects if found)

    @property
    def wheel(self):
        """The first file that a successful build has published."""
        return Path(self.ok().report["artifacts"][0]["path"])

    @property
    def archs(self):
        return {Path(each["path"]).name: each["archs"] for each in self.report["artifacts"]}

    def setting(self, name):
        return self.report["settings"][name]["value"]

    def step(self, start):
        return next(step for step in self.report["steps"] if step["name"].startswith(start))


class User:
    """Someone in a folder, with an environment."""

    def __init__(self, cwd, env):
        self.cwd, self.env = cwd, env
        self.report = cwd.parent / "report.json"

    def environment(self, **variables):
        """With `variables` on top. None unsets one."""
        return {name: str(v) for name, v in (self.env | variables).items() if v is not None}

    def run(self, *command, cwd=None, **variables):
        self.report.unlink(missing_ok=True)
        done = subprocess.run(
            [*map(str, command)],
            cwd=cwd or self.cwd,
            env=self.environment(**variables),
            capture_output=True,
            text=True,
            errors="replace",
        )
        report = json.loads(self.report.read_text()) if self.report.exists() else {}
        return Outcome(done.returncode, done.stdout, done.stderr, report)

    def __call__(self, command, *arguments, **more):
        """Run a kernsmith command. A build also writes its report."""
        report = [f"--report={self.report}"] if command.replace("-", "_") in RECIPES else []
        outcome = self.run(*KERNSMITH, command, *arguments, *report, **more)
        assert not re.search(r"^Traceback", outcome.err, re.M), outcome.err
        return outcome

    def put_on_path(self, name, body):
        path = script(self.cwd.parent / "bin" / name, body)
        self.env["PATH"] = f"{path.parent}:{self.env['PATH']}"
        return path

    def pretend_gpu(self, capability, driver="580.65"):
        self.put_on_path("nvidia-smi", f"echo '0, GPU-1, {capability}, {driver}, Test GPU'")
        self.env["CUDA_VISIBLE_DEVICES"] = None

    def hide(self, *programs):
        """Take programs off PATH, and leave all the others."""
        links = self.cwd.parent / "path"
        links.mkdir()
        for folder in map(Path, self.env["PATH"].split(":")):
            for program in folder.glob("*"):
                if program.name not in programs and not os.path.lexists(links / program.name):
                    (links / program.name).symlink_to(program)
        self.env["PATH"] = str(links)


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(textwrap.dedent(text))
    return root


def script(path, body):
    write(path.parent, {path.name: f"#!/bin/sh\n{textwrap.dedent(body)}\n"})
    path.chmod(0o755)
    return path


def append(path, text):
    path.write_text(path.read_text() + text)


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def snapshot(folder):
    """Every file's bytes and every link's target, but for what editors are told."""
    return {
        str(path.relative_to(folder)): path.readlink() if path.is_symlink() else path.read_bytes()
        for path in folder.rglob("*")
        if (path.is_symlink() or path.is_file()) and path.name != "compile_commands.json"
    }


FACTOR = """
    #include "ex_engine.h"
    __global__ void scale(float* x) { x[threadIdx.x] *= SCALE; }
    extern "C" void* ex_get_factor(void*) { return (void*)scale; }
"""


def ex_tree(root):
    """The original layout, with sources that compile in a second."""
    files = {
        "include/ex_engine.h": "#define SCALE 2\n",
        "csrc/ex_registry.c": "int ex_registry_init(void) { return 0; }\n"
        "int ex_dispatch(void) { return 0; }\n",
        "csrc/factor_moe_topk_softmax.cu": FACTOR,
        "csrc/factor_moe_fused_gemm.cu": FACTOR.replace(
            '#include "ex_engine.h"', "#define SCALE 3"
        ),
    }
    write(root / "ex_engine", files)
    return root


def our_sources(root):
    """A checkout of the real kernels."""
    for name in ("ex_engine", "kernels"):
        shutil.copytree(REPO / name, root / name, ignore=shutil.ignore_patterns("build"))
    return root


def nox_session(name, envdir):
    """The command for one of our sessions, up to the build's own arguments."""
    session = ["-f", REPO / "noxfile.py", "--envdir", envdir, "-s", name]
    return [sys.executable, "-m", "nox", *session, "--"]


def run_session(user, body, *flags, **variables):
    """Run a nox session of the user's own, whose block has this body."""
    noxfile = """
        import os, shutil, nox, kernsmith
        from plumbum import local

        @nox.session(venv_backend="none")
        def mine(session):
            with kernsmith.building(session, options=kernsmith.TargetOptions) as build:
    """
    block = textwrap.indent(textwrap.dedent(body), " " * 8)
    (user.cwd / "noxfile.py").write_text(textwrap.dedent(noxfile) + block + "\n")
    nox = [sys.executable, "-B", "-m", "nox", "--", f"--report={user.report}"]
    outcome = user.run(*nox, *flags, **variables)
    assert "Traceback" not in outcome.err, outcome.err
    return outcome


def declare(root, files, name="one", kind="cuda-library", more=""):
    """A project with one target made of `files`."""
    sources = json.dumps([path for path in files if not path.endswith(".h")])
    table = f'[tool.kernsmith.targets.{name}]\nkind = "{kind}"\nsources = {sources}\n'
    return write(root, {**files, "pyproject.toml": table + textwrap.dedent(more)})


def virtualenv(path, *packages):
    subprocess.run([UV, "venv", "-q", "--python", sys.executable, path], check=True)
    if packages:
        install = [UV, "pip", "install", "-q", "--python", path, *packages]
        subprocess.run(install, check=True)
    return path / "bin/python"


def python_with_torch(path, version, cuda, body=""):
    """A Python whose torch only states its version: enough for the checks before a build."""
    python = virtualenv(path)
    packages = next(path.glob("lib/*/site-packages"))
    facts = f"__version__ = {version!r}\ncuda = {cuda!r}\n"
    write(packages, {"torch/version.py": facts, "torch/__init__.py": body})
    return python


def other_python():
    """A Python of another version than the tests', with its minor version."""
    folders = [*os.environ["PATH"].split(":"), *Path.home().glob(".pyenv/versions/*/bin")]
    for minor in (number for number in (12, 13, 11, 10) if number != sys.version_info.minor):
        for python in (Path(folder, f"python3.{minor}") for folder in folders):
            if (
                python.exists()
                and not subprocess.run([python, "-V"], capture_output=True).returncode
            ):
                return str(python), minor
    pytest.skip("only one Python is installed")


@contextmanager
def serving(handler):
    """Run an HTTP server on this machine, and yield its host and port."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()
