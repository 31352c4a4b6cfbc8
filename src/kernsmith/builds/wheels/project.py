"""What a Python project states about itself in standard files. Its backend is asked for the rest."""

import ast
import functools
import re
from dataclasses import dataclass, replace
from pathlib import Path

from kernsmith.artifacts.verify.python_code import PythonCode
from kernsmith.core import limits
from kernsmith.core.errors import SettingError, origin
from kernsmith.core.settings import config
from kernsmith.core.settings.projects import normal_name
from kernsmith.toolchain.python import requirements
from kernsmith.toolchain.python.metadata import Metadata

_DEFAULT_BACKEND = "setuptools.build_meta:__legacy__"
_TAKEN_FOR_GRANTED = ("setuptools", "wheel", "packaging", "numpy")  # By many a setup.py.


@dataclass(frozen=True)
class Project:
    """A project in a folder."""

    folder: Path
    backend: str
    backend_path: tuple[str, ...] = ()
    build_requires: tuple[str, ...] = ()
    name: str = ""  # Empty until it is known.
    requires_python: str = ""
    dependencies: tuple[str, ...] | None = None  # None until they are known.

    @classmethod
    def unfetched(cls, folder: Path) -> "Project":
        """Stand in for a project that a dry run leaves unfetched, as most GPU projects are built."""
        return cls(folder, "scikit_build_core.build", build_requires=("scikit-build-core", "torch"))

    @classmethod
    def read(cls, folder: Path) -> "Project":
        """Read pyproject.toml and an sdist's PKG-INFO."""
        path = folder / "pyproject.toml"
        has_script = (folder / "setup.py").is_file()
        if not has_script and not path.is_file():
            problem = f"{folder} is not a Python project: it has no pyproject.toml and no setup.py"
            raise SettingError(problem, "Name the folder that holds one.")
        document = config.read_toml(path) if path.is_file() else {}
        with origin(folder):
            system = config.table(document.get("build-system", {}), "build-system")
            stated = config.table(document.get("project", {}), "project")
            needs = config.strings(system, "requires", "build-system")
            for need in needs:
                requirements.parse(need)
            is_dynamic = not stated or "dependencies" in config.strings(
                stated, "dynamic", "project"
            )
            project = cls(
                folder=folder,
                backend=_text(system, "build-backend", "build-system") or _DEFAULT_BACKEND,
                backend_path=config.strings(system, "backend-path", "build-system"),
                build_requires=needs if "build-backend" in system else (*needs, "setuptools"),
                name=normal_name(_text(stated, "name", "project")),
                requires_python=_text(stated, "requires-python", "project"),
                dependencies=None
                if is_dynamic
                else config.strings(stated, "dependencies", "project"),
            )
        return project.described_by(Metadata.of_sdist(folder))

    def described_by(self, metadata: Metadata) -> "Project":
        """Return it with what its metadata says of the things that aren't known yet."""
        dependencies = self.dependencies
        if dependencies is None and metadata.get("Name"):
            dependencies = tuple(metadata.requires)
        return replace(
            self,
            name=self.name or normal_name(metadata.get("Name")),
            requires_python=self.requires_python or metadata.get("Requires-Python"),
            dependencies=dependencies,
        )

    @property
    def likely_name(self) -> str:
        """Its name or, until that is known, the one that its setup.py or setup.cfg spells out."""
        if self.name:
            return self.name
        path = self.folder / "setup.cfg"
        settings = limits.read_metadata(path).decode(errors="replace") if path.is_file() else ""
        names = [*_names_given_to_setup(self.script), *re.findall(r"(?m)^name *= *(\S+)", settings)]
        return normal_name(names[0]) if names else ""

    @property
    def uses_scikit_build(self) -> bool:
        """Whether its backend is scikit-build-core, which runs CMake in a folder of our choice."""
        return self.backend.startswith("scikit_build_core.build")

    @property
    def sdist_version(self) -> str:
        """The version that it was published as, or "" if it is no sdist."""
        return Metadata.of_sdist(self.folder).get("Version")

    @property
    def script(self) -> str:
        """The text of its setup.py, or ""."""
        path = self.folder / "setup.py"
        return limits.read_metadata(path).decode(errors="replace") if path.is_file() else ""

    def check_python(self, version: str) -> None:
        """Refuse a Python that it doesn't support."""
        if not requirements.allows_python(self.requires_python, version):
            problem = f"{self.name} needs Python {self.requires_python}, not {version}"
            raise SettingError(problem, "Name another with --python.")

    def check_has_sources(self) -> None:
        """Refuse an sdist that has been packed without the CUDA files that its setup.py names."""
        info = self.folder / "PKG-INFO"
        named = re.findall(r"""["']([\w./-]+\.cu)["']""", self.script) if info.is_file() else []
        if named and not any(self.folder.rglob("*.cu")):
            repository = Metadata.of_sdist(self.folder).repository or "URL"
            raise SettingError(
                f"the sdist of {self.name} lacks its sources, such as {named[0]}",
                f"Build its repository instead: kernsmith wheel git+{repository}@REF",
            )

    @property
    def undeclared_requirements(self) -> list[str]:
        """What builds like this one use without declaring it. An index may lack these."""
        needs = ["ninja"]
        cmake_files = [*self.folder.glob("CMakeLists.txt"), *self.folder.glob("*/CMakeLists.txt")]
        if self.uses_scikit_build or cmake_files:
            needs.append("cmake")
        if (self.folder / "setup.py").is_file():
            needs += _TAKEN_FOR_GRANTED
        if re.search(r"""["']pip3?["' ]|-m pip\b""", self.script):
            needs.append("pip")
        return needs


def _text(table: config.Table, key: str, where: str) -> str:
    return " ".join(config.strings(table, key, where))


@functools.lru_cache(maxsize=8)
def _names_given_to_setup(script: str) -> list[str]:
    """Return the `name` of each call of setup(), where that is a text or a variable that holds one."""
    tree = PythonCode(["setup.py"], lambda _: script.encode()).syntax_of("setup")
    constants = {
        target.id: statement.value
        for statement in tree.body
        if isinstance(statement, ast.Assign)
        for target in statement.targets
        if isinstance(target, ast.Name)
    }
    calls = (node for node in ast.walk(tree) if isinstance(node, ast.Call))
    given = [
        keyword.value
        for call in calls
        if ast.unparse(call.func).endswith("setup")
        for keyword in call.keywords
        if keyword.arg == "name"
    ]
    values = (constants.get(node.id) if isinstance(node, ast.Name) else node for node in given)
    return [str(value.value) for value in values if isinstance(value, ast.Constant)]
