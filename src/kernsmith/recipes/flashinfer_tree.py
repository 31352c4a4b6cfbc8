"""What a FlashInfer source tree needs, and where its generation keeps prebuilt kernels."""

from __future__ import annotations

import ast
import re
import shutil
import sysconfig
from dataclasses import dataclass
from pathlib import Path

from kernsmith import config, environment, storage
from kernsmith.arch import Version
from kernsmith.errors import SettingError

# Up to 0.4.0 it compiles against torch's headers as C++17, which they stop being here.
_FIRST_CXX20_TORCH = Version(2, 12)


@dataclass(frozen=True)
class Tree:
    folder: Path
    version: str
    requirements: list[str]
    bundles_kernels: bool  # In its own wheel. From 0.4.0 they go in flashinfer-jit-cache.

    @property
    def torch_below(self) -> Version | None:
        return _FIRST_CXX20_TORCH if self.bundles_kernels else None


def read(folder: Path, cuda: Version, origin: str) -> Tree:
    if not (folder / "flashinfer/aot.py").exists():
        raise SettingError(
            f"{origin} has no flashinfer/aot.py", "Name a FlashInfer source of 0.2.6 or later."
        )
    project = config.read_toml(folder / "pyproject.toml")
    bundles = "flashinfer.data.aot" in str(project.get("tool", {}).get("setuptools"))
    needs = [*project["build-system"]["requires"], *_runtime_requirements(folder)]
    needs += ["ninja", "wheel", f"nvidia-nvshmem-cu{cuda.major}"]
    if bundles:
        needs.append(f"cuda-python=={cuda.major}.*")  # Imported, but not declared.
    needs = [need for need in needs if not environment.is_torch(need)]
    return Tree(folder, _version(folder, origin), needs, bundles)


def _runtime_requirements(folder: Path) -> list[str]:
    if (listing := folder / "requirements.txt").exists():
        return environment.read_requirements(listing)
    setup = (folder / "setup.py").read_text() if (folder / "setup.py").exists() else ""
    found = re.search(r"^install_requires = (\[.*?\])$", setup, re.M | re.S)
    return list(ast.literal_eval(found[1])) if found else []


def _version(folder: Path, origin: str) -> str:
    """From version.txt. An sdist lacks that file, and would build as 0.0.0+unknown without it."""
    if not (record := folder / "version.txt").exists():
        metadata = (folder / "PKG-INFO").read_text() if (folder / "PKG-INFO").exists() else ""
        if not (found := re.search(r"^Version: (\S+)", metadata, re.M)):
            raise SettingError(f"{origin} states no version", "Add a version.txt to it.")
        record.write_text(found[1] + "\n")
    return record.read_text().strip()


def stage_jit_cache(staging: Path, kernels: Path, version: str) -> None:
    """Lay out the flashinfer-jit-cache wheel that FlashInfer looks for at run time.

    Upstream's own backend for it always compiles every op, and its sdists don't have it.
    """
    package = storage.emptied(staging) / "flashinfer_jit_cache"
    shutil.copytree(kernels, package / "jit_cache", copy_function=shutil.copy)
    storage.write(
        package / "__init__.py",
        '"""Prebuilt FlashInfer kernels."""\n\nimport os\n\n'
        f"__version__ = {version!r}\n\n\n"
        "def get_jit_cache_dir():\n"
        '    return os.path.join(os.path.dirname(__file__), "jit_cache")\n',
    )
    info = staging / f"flashinfer_jit_cache-{version}.dist-info"
    platform = sysconfig.get_platform().replace("-", "_")
    metadata = {"Metadata-Version": "2.1", "Name": "flashinfer-jit-cache", "Version": version}
    wheel = {"Wheel-Version": "1.0", "Generator": "kernsmith", "Root-Is-Purelib": "false"}
    wheel["Tag"] = f"cp39-abi3-{platform}"
    for name, fields in (("METADATA", metadata), ("WHEEL", wheel)):
        storage.write(info / name, "".join(f"{key}: {value}\n" for key, value in fields.items()))
