"""What a FlashInfer source tree needs, and the package in which it looks for prebuilt kernels."""

import ast
import re
import shutil
import sysconfig
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from kernsmith import probes
from kernsmith.builds.build import Build
from kernsmith.builds.wheels import job
from kernsmith.builds.wheels.project import Project
from kernsmith.core.errors import SettingError
from kernsmith.core.runtime import storage
from kernsmith.core.settings import config
from kernsmith.recipes.options import FlashInferOptions
from kernsmith.sources.archive import ArchiveSource
from kernsmith.sources.base import Source
from kernsmith.sources.folder import FolderSource
from kernsmith.sources.repository import GitSource
from kernsmith.toolchain.python import requirements, torch_releases
from kernsmith.toolchain.python.metadata import Metadata
from kernsmith.toolchain.tools.uv import Uv


@dataclass(frozen=True)
class FlashInferTree:
    """A FlashInfer source. The defaults are those of one that a dry run leaves unfetched."""

    folder: Path
    needs: Sequence[str] = ("ninja", "wheel")
    runtime_needs: Sequence[str] = ()
    bundles_kernels: bool = False  # In its own wheel. From 0.4.0 they go in flashinfer-jit-cache.

    @property
    def torch_below(self) -> str | None:
        """The first torch that it can't use: up to 0.4.0, it compiles torch's headers as C++17."""
        return str(torch_releases.FIRST_CXX20) if self.bundles_kernels else None

    def imports(self, build: Build[FlashInferOptions]) -> list[str]:
        """Return the packages that its build may import, as it imports FlashInfer itself."""
        major = build.toolbox.plan.toolchain.version.partition(".")[0]
        # It includes cuRAND's headers, which torch 2.16 no longer brings.
        curand = "nvidia-curand-cu12" if major == "12" else "nvidia-curand"
        undeclared = [f"nvidia-nvshmem-cu{major}", curand]
        if self.bundles_kernels:
            undeclared.append(f"cuda-python=={major}.*")
        return [*self.runtime_needs, *undeclared]


def source_of(build: Build[FlashInferOptions]) -> Source:
    """Return the ref, the tree or the sdist that the options name. Nothing is fetched yet."""
    options = build.options
    if options.from_flag("source") and options.from_flag("ref"):
        raise SettingError("--source and --ref name two different trees", "Pass one of them.")
    if options.ref and (not options.source or options.from_flag("ref")):
        # Its version is in a file, so it needs no tags.
        return GitSource(options.repo, options.ref, offline=options.offline, has_history=False)
    if not options.source:
        fix = "Pass --ref or --source, or set FLASHINFER_GIT_REF."
        raise SettingError("no FlashInfer version is named", fix)
    if options.source.is_file():
        return ArchiveSource(options.source.as_uri(), Uv.of(options))
    folder = options.source
    storage.require_file(
        folder, "flashinfer/aot.py", "a FlashInfer tree", options.origins["source"]
    )
    skipped = [*job.own_files(build.context), *_leftovers(folder)]
    return FolderSource(folder, skipped, options.offline)


def _leftovers(folder: Path) -> list[Path]:
    """Return what an earlier build or an editable install leaves in a checkout."""
    names = ["build", "aot-ops", "flashinfer/data"]
    if (folder / "version.txt").exists():
        names.append("flashinfer/_build_meta.py")
    return [folder / name for name in names]


def read(build: Build[FlashInferOptions], folder: Path) -> FlashInferTree:
    """Read our copy of a FlashInfer source, which a dry run hasn't made."""
    if build.options.dry_run:
        return FlashInferTree(folder)
    if not (folder / "flashinfer/aot.py").exists():
        fix = "Name a FlashInfer source of 0.2.6 or later."
        raise SettingError("this source has no flashinfer/aot.py", fix)
    _state_version(folder)
    setuptools = config.read_toml(folder / "pyproject.toml").get("tool", {}).get("setuptools")
    return FlashInferTree(
        folder=folder,
        needs=requirements.without_torch(
            [*Project.read(folder).build_requires, *FlashInferTree.needs]
        ),
        runtime_needs=requirements.without_torch(_runtime_needs(folder)),
        bundles_kernels="flashinfer.data.aot" in str(setuptools),
    )


def _runtime_needs(folder: Path) -> list[str]:
    if (listing := folder / "requirements.txt").exists():
        return requirements.read(listing)
    setup = (folder / "setup.py").read_text() if (folder / "setup.py").exists() else ""
    listed = re.search(r"^install_requires = (\[.*?\])$", setup, re.M | re.S)
    return list(ast.literal_eval(listed[1])) if listed else []


def _state_version(folder: Path) -> None:
    """Write the version.txt that an sdist lacks. Without it, the version would be 0.0.0+unknown."""
    if (folder / "version.txt").exists():
        return
    version = Metadata.of_sdist(folder).get("Version")
    if not version:
        raise SettingError("this FlashInfer source states no version", "Add a version.txt to it.")
    (folder / "version.txt").write_text(version + "\n")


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
