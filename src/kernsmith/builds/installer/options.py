"""The flags of `uv pip install` that choose packages. Each reaches uv as it was typed."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kernsmith.builds.wheels.options import ThirdPartyOptions
from kernsmith.core.settings.fields import declared
from kernsmith.core.settings.options import dashed, option, switch


def _one(metavar: str, help: str, **more: Any) -> Any:
    return option(metavar, help, str, **more)


def _many(metavar: str, help: str, parse: Any = str, **more: Any) -> Any:
    return option(metavar, help, parse, (), repeats=True, is_list=True, **more)


def _flag(help: str, **more: Any) -> Any:
    return switch(help, in_config=False, **more)


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class UvOptions(ThirdPartyOptions):
    """Each field that this class adds is a flag of uv's, under the same name."""

    no_deps: bool = _flag("Install only what is named")
    upgrade: bool = _flag("Take the newest versions", short="-U")
    upgrade_package: tuple[str, ...] = _many("NAME", "Take its newest version", short="-P")
    reinstall: bool = _flag("Install each package again")
    reinstall_package: tuple[str, ...] = _many("NAME", "Install it again")
    exact: bool = _flag("Remove the packages that aren't asked for")
    extra: tuple[str, ...] = _many("NAME", "An extra of the pyproject.toml that -r names")
    all_extras: bool = _flag("All of its extras")
    group: tuple[str, ...] = _many("NAME", "A dependency group")
    overrides: tuple[Path, ...] = _many("FILE", "Versions to take, whatever is required", Path)
    excludes: tuple[Path, ...] = _many("FILE", "Packages to leave out", Path)
    build_constraints: tuple[Path, ...] = _many("FILE", "Constraints on build requirements", Path)
    no_sources: bool = _flag("Ignore [tool.uv.sources]")
    no_editable: bool = _flag("Install editable projects as plain ones")
    require_hashes: bool = _flag("Refuse a package that has no hash")
    no_build: bool = _flag("Build nothing")
    no_binary: tuple[str, ...] = _many("NAME", "Build it, or :all:, from its source")
    only_binary: tuple[str, ...] = _many("NAME", "Take only a published wheel of it, or of :all:")
    index_url: str | None = _one("URL", "The index to use in place of PyPI", short="-i")
    default_index: str | None = _one("URL", "The same")
    extra_index_url: tuple[str, ...] = _many("URL", "Another index")
    index: tuple[str, ...] = _many("URL", "The same, or NAME=URL")
    find_links: tuple[str, ...] = _many("PLACE", "A folder or a page of packages", short="-f")
    no_index: bool = _flag("Look on no index")
    index_strategy: str | None = _one("KIND", "How to choose among indexes")
    keyring_provider: str | None = _one("KIND", "Where logins come from")
    torch_backend: str | None = _one("NAME", "PyTorch's index for one kind of GPU, such as cu130")
    resolution: str | None = _one("KIND", "highest, lowest or lowest-direct")
    prerelease: str | None = _one("KIND", "When to take a prerelease")
    pre: bool = _flag("Allow prereleases")
    exclude_newer: str | None = _one("DATE", "Take nothing that was published later")
    exclude_newer_package: tuple[str, ...] = _many("NAME=DATE", "The same, for one package")
    refresh: bool = _flag("Ask the indexes again, whatever uv's cache holds")


def flags_of(options: ThirdPartyOptions) -> list[str]:
    """Return the flags for uv that these options hold."""
    flags = []
    for name in declared(UvOptions).keys() - declared(ThirdPartyOptions).keys():
        value = getattr(options, name, None)
        if value is True:
            flags.append(f"--{dashed(name)}")
        elif value:
            values = value if isinstance(value, tuple) else [value]
            flags += [f"--{dashed(name)}={for_uv(each)}" for each in values]
    return sorted(flags, key=lambda flag: flag.partition("=")[0])


def for_uv(value: object) -> str:
    """Spell a file as a URL, since uv splits a plain path at spaces."""
    return value.as_uri() if isinstance(value, Path) else str(value)
