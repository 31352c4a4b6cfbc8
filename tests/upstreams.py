"""Real upstream sources from the package registries, as local git repositories in a cache."""

import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import urllib.request
from pathlib import Path

import pytest

from kernsmith.core.runtime import process, storage

UV = str(process.own_program("uv"))
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kernsmith-tests"


def git(folder, *arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    command = ["git", "-C", folder, *identity, "-c", "protocol.file.allow=always", *arguments]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


def commit(folder, tag=None, ignored=True):
    """Commit all that is in `folder`, and return the hash."""
    git(folder, "init", "-q", "-b", "main")
    git(folder, "add", "-Af" if ignored else "-A")
    git(folder, "commit", "-qm", "snapshot", "--allow-empty")
    if tag:
        git(folder, "tag", tag)
    return git(folder, "rev-parse", "HEAD")


def cached(name, make):
    """The folder that `make` fills, once for all test processes."""
    folder = CACHE / name
    folder.mkdir(parents=True, exist_ok=True)
    with storage.locked(folder, lambda: None):
        if not (folder / "complete").exists():
            storage.remove(folder / "tree")
            make(folder / "tree")
            (folder / "complete").touch()
    return folder / "tree"


def unpack_sdist(name, version, folder):
    with tempfile.TemporaryDirectory() as scratch:
        # With its metadata stated, uv finds the sdist without running any of it.
        stated = f'[[tool.uv.dependency-metadata]]\nname = "{name}"\nversion = "{version}"\n'
        Path(scratch, "pyproject.toml").write_text(stated)
        command = [UV, "pip", "compile", "--format=pylock.toml", "--no-deps", "-"]
        command += ["--python-version=3.12", "--no-binary=:all:", "--no-python-downloads"]
        lock = subprocess.check_output(command, input=f"{name}=={version}", text=True, cwd=scratch)
        url = re.search(r'sdist = \{ url = "([^"]+)"', lock)[1]
        with urllib.request.urlopen(url) as download, tarfile.open(None, "r|gz", download) as tar:
            tar.extractall(Path(scratch, "sdist"), filter="data")
        shutil.move(next(Path(scratch, "sdist").iterdir()), folder)


def sdist(name, version):
    return cached(f"{name}-{version}", lambda folder: unpack_sdist(name, version, folder))


def wheel(requirement):
    """A published wheel, unpacked."""

    def make(folder):
        command = [UV, "pip", "install", "-q", "--no-deps", "--target", folder]
        subprocess.run([*command, "--python", sys.executable, requirement], check=True)

    return cached(requirement.replace("==", "-"), make)


def conda(*specs):
    """The folder of programs that conda-forge's packages bring."""
    if not shutil.which("micromamba"):
        pytest.skip("micromamba is not installed")
    create = ["micromamba", "create", "-qy", "--override-channels", "--channel=conda-forge"]

    def make(folder):
        subprocess.run([*create, "--prefix", folder, *specs], check=True)

    return cached(re.sub(r"\W+", "-", " ".join(specs)), make) / "bin"


def debian_headers(suite):
    """The C library's headers in another Debian suite, from this machine's own mirror."""
    listing = ["apt-get", "indextargets", "--format=$(REPO_URI)", "Origin: Debian", "Label: Debian"]
    if not (mirrors := shutil.which("apt-get") and subprocess.check_output(listing, text=True)):
        pytest.skip("this machine has no Debian mirror")

    def make(folder):
        (folder / "lists/partial").mkdir(parents=True)
        (folder / "sources.list").write_text(f"deb [trusted=yes] {mirrors.split()[0]} {suite} main")
        places = {
            "Etc::SourceList": "sources.list",
            "Etc::SourceParts": "lists",
            "State::Lists": "lists",
        }
        apt = ["apt-get", "-qq", "-oDir::Cache=" + str(folder)]
        apt += [f"-oDir::{name}={folder}/{path}" for name, path in places.items()]
        for words in (["update"], ["download", f"libc6-dev/{suite}"]):
            subprocess.run([*apt, *words], cwd=folder, check=True)
        subprocess.run(["dpkg-deb", "-x", *folder.glob("*.deb"), folder], check=True)

    return cached(f"libc6-dev-{suite}", make) / "usr/include"


def flashinfer(version):
    def make(folder):
        unpack_sdist("flashinfer-python", version, folder)
        commit(folder, f"v{version}")

    return cached(f"flashinfer-{version}", make)


def flashinfer_env(folder):
    """Keeps FlashInfer's build from downloading anything from NVIDIA."""
    return {"FLASHINFER_CUBINS_REPOSITORY": str(folder), "FLASHINFER_NO_DOWNLOAD": "1"}


def fastvideo():
    """fastvideo-kernel 0.2.6, with the two submodules that its sdist lacks."""

    def make(folder):
        folder.mkdir()
        unpack_sdist("fastvideo-kernel", "0.2.6", folder / "kernel")
        unpack_sdist("vsa", "0.0.3", folder / "vsa")
        shutil.copytree(flashinfer("0.5.3") / "3rdparty/cutlass", folder / "cutlass")
        storage.remove(folder / "vsa/tk/.git")
        commit(folder / "kernel")
        for name, path in (("cutlass", folder / "cutlass"), ("tk", folder / "vsa/tk")):
            commit(path)
            git(folder / "kernel", "submodule", "add", path.as_uri(), f"include/{name}")
        commit(folder / "kernel", "v0.2.6")

    return cached("fastvideo-0.2.6", make) / "kernel"


def cccl_headers(version):
    return wheel(f"nvidia-cuda-cccl=={version}") / "nvidia/cu13/include/cccl"
