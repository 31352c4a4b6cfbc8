"""Spell paths so that they mean the same on a colleague's machine, as in {site}/torch/include."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from kernsmith.sources.tree_listing import is_within
from kernsmith.toolchain.base import Toolchain
from kernsmith.toolchain.cuda.nvcc import Nvcc
from kernsmith.toolchain.python.installed import packages_in
from kernsmith.toolchain.python.interpreter import Python

TREE = "{tree}"
SITE = "{site}"
TOOLKIT = "{toolkit"  # The start of several.
_SYSTEMS_OWN = ("", "/", "/usr", "/usr/local", "/usr/include")


@dataclass(frozen=True)
class PortablePaths:
    """The folders that lie elsewhere on each machine, as real paths. A name may have several."""

    folders: Mapping[str, Sequence[str]]

    @classmethod
    def of(cls, tree: str, python: Python, tools: Toolchain) -> "PortablePaths":
        """Return those of a build of the source in `tree`."""
        torch_site = [python.torch.folder.resolve().parent] if python.torch else []
        infos = (package.info for package in packages_in(python.sites[:1]).values())
        linked_sites = {info.readlink().parent for info in infos if info.is_symlink()}  # A stage's.
        named: dict[str, Sequence[object]] = {
            TREE: [tree],
            SITE: [*python.sites, *torch_site, *linked_sites],
            "{python}": [python.include.parents[1]],
            "{conda}": [os.environ.get("CONDA_PREFIX", "")],
            "{home}": [os.path.expanduser("~")],
        }
        if isinstance(tools, Nvcc):
            named["{toolkit-include}"] = [tools.toolkit.include]
            named["{toolkit-lib}"] = [tools.toolkit.lib]
        folders = {}
        for name, paths in named.items():
            real = (os.path.realpath(str(path)) for path in paths if os.path.isabs(str(path)))
            folders[name] = [path for path in dict.fromkeys(real) if path not in _SYSTEMS_OWN]
        return cls(folders)

    @cached_property
    def names(self) -> dict[str, str]:
        """The name of each folder, the deepest folder first."""
        names: dict[str, str] = {}
        for name, folders in self.folders.items():
            for folder in folders:
                names.setdefault(folder, name)
        return dict(sorted(names.items(), key=lambda item: -len(item[0])))

    def spell(self, path: str) -> str:
        """Return an absolute path, with a name in place of its start if it has one."""
        for folder, name in self.names.items():
            if is_within(path, folder):
                return name + path.removeprefix(folder)
        return path

    def spell_in(self, text: str) -> str:
        """Do the same for each path in a variable's value."""
        text += ":"
        for folder, name in self.names.items():
            for end in "/: ;":
                text = text.replace(folder + end, name + end)
        return text[:-1]

    def locate(self, spelled: str) -> str:
        """Undo `spell`. Return "" if this machine has no such place."""
        if not spelled.startswith("{"):
            return spelled
        name, slash, rest = spelled.partition("/")
        folders = self.folders.get(name)
        if not folders:
            return ""
        top = rest.partition("/")[0]
        holders = (folder for folder in folders if os.path.lexists(f"{folder}/{top}"))
        folder = next(holders, folders[0]) if len(folders) > 1 else folders[0]
        return folder + slash + rest
