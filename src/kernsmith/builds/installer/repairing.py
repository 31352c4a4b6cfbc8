"""How to build an installed package again as it was built, and what `install` saves for that."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from kernsmith.artifacts.record import BuildRecord
from kernsmith.builds.installer.packages import SourcePackage
from kernsmith.builds.reuse.record import InputKind, InputRecord
from kernsmith.core import fingerprint
from kernsmith.core.errors import CheckError, SettingError
from kernsmith.core.runtime import machine, storage
from kernsmith.core.runtime.redact import without_login
from kernsmith.core.runtime.report import Artifact
from kernsmith.core.settings.indexes import Index, Indexes, local_path
from kernsmith.core.settings.options import Options
from kernsmith.core.settings.projects import ProjectConfig
from kernsmith.toolchain.python import direct_url
from kernsmith.toolchain.python.installed import Installed, record_hash
from kernsmith.toolchain.python.metadata import Metadata

_CODE = (".py", ".toml", ".pyx", ".c", ".cc", ".cpp", ".cu", ".hip", ".h", ".hpp", ".cuh")
# A new shell or a new machine changes these, and no project means them as a setting.
_OF_THE_MACHINE = ("PYTHONPATH", "CONDA_PREFIX", "LD_LIBRARY_PATH", "LIBRARY_PATH", "USER", "CI")


def origin_of(
    package: SourcePackage, artifact: Artifact, record: InputRecord | None, indexes: Indexes
) -> dict[str, object]:
    """Return the content of a package's ORIGIN_FILE. It holds no login, and no variable's value."""
    inputs = record.answers if record and not package.is_editable else {}
    read = [each.subject for each in inputs if each.kind == InputKind.VARIABLE]
    prefixes = tuple(
        each.subject for each in inputs if each.kind == InputKind.VARIABLE_PREFIX and each.subject
    )
    names = [name for name in os.environ if name in read or name.startswith(prefixes)]
    default = indexes.default
    return {
        "format": 1,
        "folder": str(package.folder),
        "wheel": artifact.path,
        "sha256": artifact.sha256,
        "source": _digest_of(package.folder) if _is_an_archive(package) else "",
        "variables": {
            name: _variable(name) for name in sorted(names) if name not in _OF_THE_MACHINE
        },
        "index": without_login(str(default)) if default else "",
        "extra_indexes": [
            without_login(str(index)) for index in (*indexes.pinned.values(), *indexes.extra)
        ],
        "find_links": list(map(without_login, indexes.find_links)),
        "no_index": indexes.no_index,
        "unchecked": artifact.unchecked,
    }


def _variable(name: str) -> str:
    return fingerprint.digest(name, os.environ.get(name))


def _is_an_archive(package: SourcePackage) -> bool:
    is_folder = package.url.startswith("file:") and local_path(package.url).is_dir()
    return not is_folder and not package.url.startswith("git+")


def _digest_of(folder: Path) -> str:
    """Digest an unpacked archive's code, without what uv's own build may have left beside that."""
    paths = (path for path in folder.rglob("*") if path.suffix in _CODE and path.is_file())
    names = sorted(str(path.relative_to(folder)) for path in paths)
    names = [name for name in names if not name.startswith("build/")]
    return fingerprint.digest([(name, storage.sha256(folder / name)) for name in names])


@dataclass(frozen=True)
class Repair:
    """One package to build again."""

    package: Installed
    line: str  # What asks for it, in a requirements file.
    project_config: ProjectConfig | None = None
    arch: str = ""
    indexes: Indexes | None = None
    origin: Mapping[str, object] = field(default_factory=dict)

    @classmethod
    def of(cls, package: Installed, options: Options, patches: Path) -> "Repair":
        """Plan it, with its patches in that folder. Raise an error that names what is lacking."""
        record = BuildRecord.of_installed(package)
        origin = package.origin
        if record and record.hidden_settings:
            raise SettingError(
                f"it was built with {record.hidden_settings[0]}, whose secret isn't recorded",
                "Install it again, with that setting.",
            )
        for name, digest in origin.get("variables", {}).items():
            if _variable(name) != digest:
                state = "has another value" if name in os.environ else "isn't set"
                raise SettingError(
                    f"its build read ${name}, which {state} now",
                    f"Set it as it was, or run `kernsmith install --reinstall-package {package.name}` "
                    "with its source.",
                )
        has_no_gpu = not options.arch and not machine.gpus()
        return cls(
            package,
            _line_for(package, record),
            _config_of(record, patches) if record else None,
            ";".join(record.archs) if record and has_no_gpu else "",
            _indexes_of(origin) if origin else None,
            origin,
        )

    def require_same_source(self, found: SourcePackage) -> None:
        """Refuse, before any of its code runs, an sdist that isn't the one that was installed."""
        if recorded := self.origin.get("source"):
            is_same = _digest_of(found.folder) == recorded
        else:  # A URL says where it is from. A name doesn't.
            is_same = "://" in self.line or self._resembles(found.folder)
        if is_same:
            return
        raise CheckError(
            f"the {found.name} {found.version} that is found now isn't the one that was installed",
            "Name the index that it came from with --index-url, or install it from its source.",
        )

    def _resembles(self, sdist: Path) -> bool:
        """Compare what can be without a record: the Python files, or failing that, the metadata."""
        empty = record_hash(b"")
        own = {digest for path, digest in self.package.hashes().items() if path.endswith(".py")} - {
            empty
        }
        if own:
            files = filter(Path.is_file, sdist.rglob("*.py"))
            shared = own.intersection(record_hash(file.read_bytes()) for file in files)
            return 2 * len(shared) >= len(own)
        stated = Metadata.of_sdist(sdist)
        fields = ("Summary", "Author", "Author-email", "Home-page")
        ours = [self.package.metadata.get(name) for name in fields]
        return any(ours) and ours == [stated.get(name) for name in fields]


def _line_for(package: Installed, record: BuildRecord | None) -> str:
    url, is_editable = direct_url.read(package.info)
    if url.endswith(".whl") and record and not record.source:
        fix = "Install it from its source."
        raise SettingError(f"it came as {url}, which doesn't say where its source is", fix)
    if url.endswith(".whl"):
        url = record.source if record and "://" in record.source else ""
    if url.startswith("file:") and not local_path(url).exists():
        raise SettingError(
            f"its source, {local_path(url)}, is gone", "Install it from where that is now."
        )
    if is_editable:
        return f"-e {url}"
    version = package.version.partition("+")[0]
    return f"{package.name} @ {without_login(url)}" if url else f"{package.name}=={version}"


def _indexes_of(origin: Mapping[str, object]) -> Indexes:
    def listed(key: str) -> list[str]:
        values = origin.get(key)
        return list(map(str, values)) if isinstance(values, list) else []

    default = [Index.parse(str(origin["index"]), Path())] if origin.get("index") else []
    return Indexes(
        default=default[0] if default else None,
        # uv takes a name from the first index that has it, so these come before any that is new.
        extra=[*(Index.parse(text, Path()) for text in listed("extra_indexes")), *default],
        find_links=[
            url
            for url in listed("find_links")
            if not url.startswith("file:") or local_path(url).exists()
        ],
        no_index=bool(origin.get("no_index")),
    )


def _config_of(record: BuildRecord, folder: Path) -> ProjectConfig:
    patches = [folder / str(number) / Path(name).name for number, name in enumerate(record.patches)]
    for path, text in zip(patches, record.patches.values(), strict=True):
        storage.write(path, text)
    return ProjectConfig(
        env=record.env,
        requires=tuple(record.requires),
        patches=tuple(patches),
        cmake_args=tuple(record.cmake_args),
        config_settings=tuple(record.config_settings),
        setup_args=tuple(record.setup_args),
    )
