"""Lead each path that a build has used back to the input that it stands for, if any."""

import os
import re
from collections.abc import Iterable
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from kernsmith.builds.reuse.portable_paths import SITE, TREE, PortablePaths
from kernsmith.compile.tracing import Program
from kernsmith.core.runtime import storage
from kernsmith.toolchain import downloads
from kernsmith.toolchain.environment import BuildEnvironment

VIRTUALENV = "{virtualenv}"  # No input by itself: it tells which requirement has been used.
_NO_INPUT = ""
_OF_THE_RUNNING_SYSTEM = (
    *("/proc", "/sys", "/dev", "/etc/localtime", "/usr/share/zoneinfo", "/etc/ssl", "/usr/lib/ssl"),
    *("/usr/lib/locale", "/usr/share/locale", "/usr/share/terminfo", "/lib/terminfo"),
)
# The version of Python stands for its library, and for the files by which it finds that.
_OF_PYTHON = re.compile(
    r"/lib(64)?/python3(\.\d+t?(/(?!site-packages/|dist-packages/).*)?|\d+\.zip.*)$"
    r"|/(pyvenv\.cfg|pybuilddir\.txt|Modules/Setup(\.local)?|entry_points\.txt|[^/]*\._?pth|python[\d.]*)$"
    r"|/(site|user)customize(\.py)?$"
)


class PathClassifier:
    """Knows which folders of one build are copies, links, kernsmith's own, or the machine's."""

    def __init__(
        self, environment: BuildEnvironment, places: PortablePaths, own: Iterable[Path]
    ) -> None:
        """`own` are more folders that hold no input."""
        self._places = places
        self._work = os.path.realpath(environment.work)
        self._real_folder = cache(os.path.realpath)
        ours = [environment.work, environment.venv.path, storage.user_cache(), downloads.folder()]
        ours += [_folder_of("kernsmith"), _folder_of("pyproject_hooks"), *own]
        if environment.toolchain.cuda and environment.toolchain.home != Path("/usr"):
            ours.append(environment.toolchain.home)  # Its programs count as the compiler.
        self._names = dict(places.names)
        for folder in (*_OF_THE_RUNNING_SYSTEM, *map(str, ours)):
            self._names[os.path.realpath(folder)] = _NO_INPUT
        self.add(environment.venv.packages, VIRTUALENV)
        for folder in places.folders[SITE]:
            self._names[folder] = SITE
        if private := environment.toolchain.private:
            self.add(private / "include", "{toolkit-include}")
        self._above = {str(parent) for folder in self._names for parent in Path(folder).parents}

    def add(self, folder: Path, name: str) -> None:
        """Take a folder for a copy of the place with that name."""
        self._names[os.path.realpath(folder)] = name

    def real(self, path: str) -> str:
        """Resolve the links in a path's folder and, in the work folder, the path's own."""
        folder, name = os.path.split(path)
        real = os.path.normpath(os.path.join(self._real_folder(folder), name))
        is_our_link = real.startswith(f"{self._work}/") and os.path.islink(real)
        return os.path.realpath(real) if is_our_link else real

    def spell(self, path: str) -> str:
        """Return a path as a record has it, or "" if it is no input."""
        real = self.real(path)
        folder = real
        while folder not in self._names and folder != "/":
            folder = os.path.dirname(folder)
        name = self._names.get(folder)
        if name == _NO_INPUT or (name != TREE and _OF_PYTHON.search(real)):
            return ""
        if name and name != "{home}":
            return name + real.removeprefix(folder)
        # A link on the way is kept, since it may come to lead elsewhere.
        is_plain = ".." not in path.split("/") and not path.startswith(f"{self._work}/")
        return self._places.spell(os.path.normpath(path) if is_plain else real)

    def is_in_work(self, path: str) -> bool:
        """Tell whether a path really lies in the work folder."""
        return self.real(path).startswith(f"{self._work}/")

    def is_on_the_way(self, path: str) -> bool:
        """Tell whether a path is one of the known folders, or lies above one."""
        real = self.real(path)
        return real in self._above or real in self._names


def is_ours(program: Program) -> bool:
    """Tell whether a program is one of kernsmith's own scripts, such as that in front of ninja."""
    scripts = program.arguments[2:3] if program.arguments[1:2] == ["-IS"] else []
    return any(Path(script).is_relative_to(_folder_of("kernsmith")) for script in scripts)


@cache
def _folder_of(package: str) -> Path:
    spec = find_spec(package)
    assert spec and spec.origin
    return Path(spec.origin).parent
