"""What is known of other people's projects: kernsmith's own table, with the user's on top."""

import difflib
import re
from dataclasses import dataclass, field
from pathlib import Path

from kernsmith.core import arch
from kernsmith.core.arch import Arch
from kernsmith.core.errors import origin
from kernsmith.core.settings import config
from kernsmith.core.settings.values import absolute, boolean, config_setting

_KEYS = (
    *("env", "requires", "source", "patches", "cmake-args", "config-settings", "setup-args"),
    *("min-arch", "gpu-code", "local-version", "sdist-patches"),
)
PLACEHOLDERS = ("archs", "numbers")


@dataclass(frozen=True)
class ProjectConfig:
    """The settings that one project needs, and that no rule can find out. docs/wheels.md has the keys."""

    env: dict[str, str] = field(default_factory=dict)
    requires: tuple[str, ...] = ()
    source: str = ""
    patches: tuple[Path, ...] = ()
    # For the published sdist of one version, and not for a checkout.
    sdist_patches: dict[str, tuple[Path, ...]] = field(default_factory=dict)
    cmake_args: tuple[str, ...] = ()
    config_settings: tuple[str, ...] = ()
    setup_args: tuple[str, ...] = ()
    min_arch: Arch | None = None
    gpu_code: bool | None = None  # False for one that has .cu files, but rightly compiles none.
    local_version: bool | None = None  # False for one that a local version would break.

    @property
    def all_patches(self) -> list[Path]:
        """The patches for any source of the project."""
        return [*self.patches, *(path for paths in self.sdist_patches.values() for path in paths)]

    def over(self, weaker: "ProjectConfig") -> "ProjectConfig":
        """Combine two sets of settings. Lists add up, and otherwise these win."""
        return ProjectConfig(
            env=weaker.env | self.env,
            requires=weaker.requires + self.requires,
            source=self.source or weaker.source,
            patches=weaker.patches + self.patches,
            sdist_patches=weaker.sdist_patches | self.sdist_patches,
            cmake_args=weaker.cmake_args + self.cmake_args,
            config_settings=weaker.config_settings + self.config_settings,
            setup_args=weaker.setup_args + self.setup_args,
            min_arch=self.min_arch or weaker.min_arch,
            gpu_code=weaker.gpu_code if self.gpu_code is None else self.gpu_code,
            local_version=weaker.local_version
            if self.local_version is None
            else self.local_version,
        )


def normal_name(name: str) -> str:
    """Spell a project's name as indexes do."""
    return re.sub(r"[-_.]+", "-", name).lower()


def _read(value: object, where: str, base: Path) -> ProjectConfig:
    table = config.table(value, where, _KEYS)
    env = config.table(table.get("env", {}), f"{where}.env")
    by_version = config.table(table.get("sdist-patches", {}), f"{where}.sdist-patches")
    settings = table.get("config-settings", [])
    if isinstance(settings, dict):
        settings = [f"{key}={item}" for key in settings for item in config.as_list(settings[key])]

    def strings(key: str) -> tuple[str, ...]:
        return config.strings(table, key, where)

    def paths(holder: config.Table, key: str) -> tuple[Path, ...]:
        return tuple(absolute(Path(path), base) for path in config.strings(holder, key, where))

    def switch(key: str) -> bool | None:
        return boolean(str(table[key])) if key in table else None

    with origin(f"[{where}] in pyproject.toml"):
        return ProjectConfig(
            env={name: " ".join(config.strings(env, name, f"{where}.env")) for name in env},
            requires=strings("requires"),
            source=" ".join(strings("source")),
            patches=paths(table, "patches"),
            sdist_patches={version: paths(by_version, version) for version in by_version},
            cmake_args=strings("cmake-args"),
            config_settings=tuple(config_setting(str(text)) for text in config.as_list(settings)),
            setup_args=strings("setup-args"),
            min_arch=min(arch.parse(" ".join(strings("min-arch"))))
            if "min-arch" in table
            else None,
            gpu_code=switch("gpu-code"),
            local_version=switch("local-version"),
        )


class ProjectTable:
    """The settings for every known project: kernsmith's own from projects.toml, and the user's."""

    def __init__(self, users: object, root: Path) -> None:
        """Read `[tool.kernsmith.projects]`, whose paths start in `root`."""
        own = Path(__file__).with_suffix(".toml")
        self.ours = {
            name: _read(table, name, own.parent) for name, table in config.read_toml(own).items()
        }
        self.users = {
            normal_name(name): _read(table, f"tool.kernsmith.projects.{name}", root)
            for name, table in config.table(users, "tool.kernsmith.projects").items()
        }

    def config_for(self, *names: str) -> ProjectConfig:
        """Return the user's settings over ours, each under the first of these names that has any."""
        known = list(map(normal_name, names))
        users, ours = (
            next((table[name] for name in known if name in table), ProjectConfig())
            for table in (self.users, self.ours)
        )
        return users.over(ours)

    def mistakes(self, name: str) -> list[str]:
        """Return a warning for each thing in the user's table that seems misspelt for this project."""
        name = normal_name(name)
        warnings = []
        if name not in self.users:
            for near in difflib.get_close_matches(
                name, self.users.keys() - self.ours.keys(), 1, 0.75
            ):
                warnings.append(
                    f"[tool.kernsmith.projects.{near}] doesn't apply: this project is named {name}"
                )
        for variable, value in self.config_for(name).env.items():
            for word in set(re.findall(r"(?<!\$)\{(\w+)\}", value)).difference(PLACEHOLDERS):
                warnings.append(
                    f"{{{word}}} in {variable} of [tool.kernsmith.projects.{name}] stays as it is. "
                    "kernsmith fills in only {archs} and {numbers}"
                )
        return warnings
