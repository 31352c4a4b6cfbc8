"""What a FlashInfer source tree needs, and the package in which it looks for prebuilt kernels."""

import ast
import re
import shutil
import sysconfig
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from kernsmith import probes
from kernsmith.arch import Version
from kernsmith.errors import SettingError
from kernsmith.python import requirements, torches
from kernsmith.runtime import storage
from kernsmith.settings import config
from kernsmith.toolchain.base import Toolchain


@dataclass(frozen=True)
class Tree:
    folder: Path
    needs: Sequence[str] = ("ninja", "wheel")
    runtime_needs: Sequence[str] = ()
    bundles_kernels: bool = False  # In its own wheel. From 0.4.0 they go in flashinfer-jit-cache.

    @property
    def torch_below(self) -> Version | None:
        """Up to 0.4.0 it compiles against torch's headers as C++17."""
        return torches.FIRST_CXX20 if self.bundles_kernels else None

    def imports(self, toolchain: Toolchain) -> list[str]:
        """Its build imports the package, which imports some of these."""
        major = toolchain.version.partition(".")[0]
        undeclared = [
            f"nvidia-nvshmem-cu{major}",
            "nvidia-curand" + "-cu12" * (major == "12"),  # Its headers, which torch 2.16 lacks.
            *[f"cuda-python=={major}.*"] * self.bundles_kernels,
        ]
        return [*self.runtime_needs, *undeclared]


def leftovers(folder: Path) -> list[Path]:
    """What an earlier build or an editable install leaves in a checkout."""
    stale_version = ["flashinfer/_build_meta.py"] * (folder / "version.txt").exists()
    return [folder / name for name in ("build", "aot-ops", "flashinfer/data", *stale_version)]


def read(folder: Path, name: str) -> Tree:
    if not (folder / "flashinfer/aot.py").exists():
        fix = "Name a FlashInfer source of 0.2.6 or later."
        raise SettingError(f"{name} has no flashinfer/aot.py", fix)
    _state_version(folder, name)
    project = config.read_toml(folder / "pyproject.toml")
    bundles = "flashinfer.data.aot" in str(project.get("tool", {}).get("setuptools"))
    needs = requirements.without_torch([*project["build-system"]["requires"], *Tree.needs])
    return Tree(folder, needs, requirements.without_torch(_runtime_needs(folder)), bundles)


def _runtime_needs(folder: Path) -> list[str]:
    if (listing := folder / "requirements.txt").exists():
        return requirements.read(listing)
    setup = (folder / "setup.py").read_text() if (folder / "setup.py").exists() else ""
    listed = re.search(r"^install_requires = (\[.*?\])$", setup, re.M | re.S)
    return list(ast.literal_eval(listed[1])) if listed else []


def _state_version(folder: Path, name: str) -> None:
    """An sdist lacks version.txt, and would build as 0.0.0+unknown without it."""
    if not (record := folder / "version.txt").exists():
        metadata = (folder / "PKG-INFO").read_text() if (folder / "PKG-INFO").exists() else ""
        if not (stated := re.search(r"^Version: (\S+)", metadata, re.M)):
            raise SettingError(f"{name} states no version", "Add a version.txt to it.")
        record.write_text(stated[1] + "\n")


def stage_jit_cache(
    staging: Path,
    version: str,
    archs_by_op: Mapping[str, list[str]],
    fields: Mapping[str, str] | None = None,
    licence: Path | None = None,
) -> Path:
    """Lay out the flashinfer-jit-cache wheel, and return the folder for its kernels.

    Upstream's own backend for it always compiles every op, and its sdists don't have it.
    """
    package = storage.emptied(staging) / "flashinfer_jit_cache"
    storage.write_json(package / "contents.json", {"version": version, "ops": archs_by_op})
    shutil.copy(probes.path("flashinfer_jit_cache.py"), package / "__init__.py")
    info = staging / f"flashinfer_jit_cache-{version}.dist-info"
    platform = sysconfig.get_platform().replace("-", "_")
    metadata = {"Metadata-Version": "2.4", "Name": "flashinfer-jit-cache", "Version": version}
    metadata |= {"Summary": "Prebuilt kernels for FlashInfer", **(fields or {})}
    if licence and licence.is_file():
        storage.write(info / "licenses/LICENSE", licence.read_text())
        metadata["License-File"] = "LICENSE"
    wheel = {"Wheel-Version": "1.0", "Generator": "kernsmith", "Root-Is-Purelib": "false"}
    for name, lines in (
        ("METADATA", metadata),
        ("WHEEL", wheel | {"Tag": f"cp39-abi3-{platform}"}),
    ):
        storage.write(info / name, "".join(f"{key}: {value}\n" for key, value in lines.items()))
    return package / "jit_cache"
