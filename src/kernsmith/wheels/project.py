"""What a Python project needs to be built for a GPU, read without running any of it."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from kernsmith.arch import Arch, Version
from kernsmith.errors import SettingError
from kernsmith.python import requirements
from kernsmith.settings import config

_NAME_IN_SCRIPT = re.compile(
    r"""(?im)(?:^\s*|setup\(\s*)(?:package_)?name\s*=\s*["']([\w.-]+)["']"""
)
_LEGACY = ("setuptools", "wheel", "packaging", "numpy")  # What a setup.py takes for granted.


@dataclass(frozen=True)
class Project:
    """The defaults are those of one that a dry run leaves unfetched."""

    folder: Path
    name: str = ""
    uses_cmake_backend: bool = True
    needs: Sequence[str] = ("cmake", "ninja", "scikit-build-core")
    needs_torch: bool = True
    pythons: str = ""
    known_variables: Mapping[str, str] = field(default_factory=dict)
    script: str = ""  # Its setup.py.

    def variables(self, archs: Sequence[Arch]) -> dict[str, str]:
        """Those that make it compile for these archs. The user's own stay as they are."""
        usual = {"FORCE_CUDA": "1"} | dict.fromkeys(
            re.findall(r"\b\w+_FORCE_BUILD\b", self.script), "TRUE"
        )
        dotted = ";".join(Arch(each.number).dotted for each in archs)
        return {
            name: value.replace("{archs}", dotted).replace("{numbers}", dotted.replace(".", ""))
            for name, value in {**usual, **self.known_variables}.items()
            if name not in os.environ
        }

    @property
    def switches(self) -> list[str]:
        """The variables that its setup.py reads, and that may turn its GPU code on."""
        read = re.findall(r"""(?:getenv\(|environ(?:\.get\(|\[))\s*["'](\w+)""", self.script)
        return sorted({name for name in read if re.search("CUDA|GPU|FORCE|BUILD|EXT|ARCH", name)})

    def check_python(self, python: Version) -> None:
        if self.pythons:
            from packaging.specifiers import SpecifierSet

            if f"{python}.99" not in SpecifierSet(self.pythons):
                problem = f"{self.name} needs Python {self.pythons}, not {python}"
                raise SettingError(problem, "Name another with --python.")


def _text(path: Path) -> str:
    return path.read_text(errors="replace") if path.is_file() else ""


def normal(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def known(users: object) -> dict[str, config.Table]:
    """kernsmith's table of projects, with the user's on top."""
    projects = dict(config.read_toml(Path(config.__file__).with_name("projects.toml")))
    for name, value in config.table(users, "tool.kernsmith.projects").items():
        where = f"tool.kernsmith.projects.{name}"
        table = config.table(value, where, ("env", "requires"))
        ours = projects.get(normal(name), {})
        env = config.table(table.get("env", {}), f"{where}.env")
        env = {key: " ".join(config.strings(env, key, f"{where}.env")) for key in env}
        needs = [*ours.get("requires", []), *config.strings(table, "requires", where)]
        projects[normal(name)] = {"env": ours.get("env", {}) | env, "requires": needs}
    return projects


def read(folder: Path, projects: Mapping[str, config.Table]) -> Project:
    script, described = _text(folder / "setup.py"), folder / "pyproject.toml"
    if not script and not described.is_file():
        problem = f"{folder} is not a Python project: it has no pyproject.toml and no setup.py"
        raise SettingError(problem, "Name the folder that holds one.")
    document = config.read_toml(described) if described.is_file() else {}
    system, stated = document.get("build-system", {}), document.get("project", {})
    fields = re.findall(r"^(Name|Requires-Python): (.+)$", _text(folder / "PKG-INFO"), re.M)
    info = dict(reversed(fields))
    said = [stated.get("name"), info.get("Name"), *_NAME_IN_SCRIPT.findall(script), folder.name]
    names = [normal(each) for each in said if each]
    name = next((each for each in names if each in projects), names[0])
    facts, cmake_lists = projects.get(name, {}), _text(folder / "CMakeLists.txt")
    uses_cmake_backend = "scikit_build_core" in system.get("build-backend", "")

    needs = [*system.get("requires", []), *facts.get("requires", []), "ninja"]
    needs += ["cmake"] * (uses_cmake_backend or "cmake" in script.lower())
    needs += _LEGACY if script or not system else ()
    for listing in re.findall(r"setup_requires\s*=\s*\[([^\]]*)\]", script):
        needs += re.findall(r"""["']([\w.-]+(?:[<>=~!][^"']*)?)["']""", listing)
    uses_torch = re.search(
        r"^\s*(import|from) torch\b|find_package\(\s*Torch\b", script + "\n" + cmake_lists, re.M
    )
    _check_sources(folder, name, script, is_sdist=bool(info))
    return Project(
        folder,
        name,
        uses_cmake_backend,
        requirements.without_torch(needs),
        bool(uses_torch) or any(map(requirements.is_torch, needs)),
        stated.get("requires-python") or info.get("Requires-Python", ""),
        facts.get("env", {}),
        script,
    )


def _check_sources(folder: Path, name: str, script: str, is_sdist: bool) -> None:
    named = re.findall(r"""["']([\w./-]+\.cu)["']""", script)
    if is_sdist and named and not any(folder.rglob("*.cu")):
        raise SettingError(
            f"the sdist of {name} lacks its sources, such as {named[0]}",
            "Build from its repository instead, as git+URL@ref.",
        )


def leftovers(folder: Path) -> list[Path]:
    """What an earlier build left in a tree. setuptools and CMake would take it on trust."""
    made = "build/temp.* build/lib build/lib.* build/bdist.* _skbuild dist/*.whl".split()
    caches = [*folder.glob("*/CMakeCache.txt"), *folder.glob("*/*/CMakeCache.txt")]
    return [*(each.parent for each in caches), *(p for each in made for p in folder.glob(each))]
