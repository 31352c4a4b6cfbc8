"""Find what a finished compile or link read, and where else it looked.

A depfile lists only the files that were found. A file that appears later, earlier on the search
path, changes the result too. So each name that the step may have looked up is watched as well.
"""

import os
import re
from collections.abc import Iterator, Sequence

from kernsmith.compile.launcher import computed_includes
from kernsmith.compile.launcher.command import CompilerCommand, read_response_file
from kernsmith.core import fingerprint
from kernsmith.core.fingerprint import DiskSnapshot, Inputs

_LIBRARY_FOLDERS = ["/usr/local/lib", f"/usr/lib/{os.uname().machine}-linux-gnu"]
_LIBRARY_FOLDERS += ["/usr/lib64", "/usr/lib"]
# #include, #include_next, __has_include and the assembler's .incbin.
_INCLUDE = rb'inc(?:lude(?:_next)?\s*\(?|(bin))\s*\\?([<"])([^>"\\\n]{1,200})\\?[>"]'
_NAMES_NO_INPUT = ("-o", "-MF", "-MT", "-MQ", "-D", "-U", "-x", "-ccbin", "-gencode")
_PATH_FLAG = r"^(@|-[ILBT]|-i(system|quote|dirafter|nclude|macros))"


def scan_command(
    command: CompilerCommand, read: Sequence[str], more_words: Sequence[str]
) -> "InputScan":
    """Survey a command that ran in this folder. `more_words` may name other search folders."""
    words = _words(command, more_words)
    named = _paths_in(words)
    cwd = os.getcwd()
    read = [os.path.join(cwd, path) for path in read]
    if command.compiles:
        return InputScan(read, named, defines=command.values("-D"))
    libraries = set()
    for name in (word[2:] for word in words if word.startswith("-l")):
        libraries |= {name[1:]} if name.startswith(":") else {f"lib{name}.so", f"lib{name}.a"}
    return InputScan(read, named + _LIBRARY_FOLDERS, libraries)


def _words(command: CompilerCommand, more_words: Sequence[str]) -> list[str]:
    return list(_pieces([*command.without(*_NAMES_NO_INPUT)[1:], *more_words], set()))


def _paths_in(words: Sequence[str]) -> list[str]:
    paths = (re.sub(_PATH_FLAG, "", word) for word in words)
    cwd = os.getcwd()
    return [os.path.join(cwd, path) for path in paths if path and not path.startswith("-")]


def _pieces(words: Sequence[str], opened: set[str]) -> Iterator[str]:
    """Yield each word that may name an input, however it is wrapped, those in `@` files too."""
    for previous, word in zip(["", *words], words, strict=False):
        if word.startswith("-D"):
            continue
        for piece in dict.fromkeys([word, word.partition("=")[2], *re.split(r"[,=:\s]", word)]):
            yield piece
            path = piece.removeprefix("@")
            is_listing = piece != path or previous in ("--options-file", "-optf")
            if is_listing and path not in opened and os.path.isfile(path):
                opened.add(path)
                yield from _pieces(read_response_file(path), opened)


class InputScan:
    """The inputs of a step that `read` some files by its own account, and `named` other paths.

    A link also gives the file names of the `libraries` that it looks for, and a compile its
    `defines`.
    """

    def __init__(
        self,
        read: list[str],
        named: list[str],
        libraries: set[str] | None = None,
        defines: Sequence[str] = (),
    ) -> None:
        self.inputs = Inputs()
        self.read = read
        self.shadowed: list[str] = []  # Files that have a sought name, but were not read.
        self._shadowed_places: set[tuple[int, str]] = set()
        self._disk = DiskSnapshot()
        self._sought = set(libraries or ())
        self._sought_beside: dict[str, set[str]] = {}  # By the folder of an #include "name".
        self._unlisted = [path for path in named if not os.path.isdir(path)]

        contents = {path: self._add(path) for path in dict.fromkeys(read)}
        if libraries is None:
            for path, content in contents.items():
                self._note_includes(path, content)
            self._note_computed_includes(contents, defines)
        self._search([os.path.abspath(path) for path in named if os.path.isdir(path)])
        if not read:
            # An old linker gives no account, so any library that it may have taken counts.
            self._unlisted += self.shadowed
        for path in self._unlisted:
            self._add(path)

    @property
    def unseen_by_cache(self) -> str:
        """A digest of what shapes the result but is in no depfile. It holds no path."""
        unlisted = {self.inputs.files[path][1] for path in self._unlisted} - {fingerprint.MISSING}
        return fingerprint.digest(sorted(self._shadowed_places), sorted(unlisted))

    def _add(self, path: str) -> bytes:
        if path in self.inputs.files:
            return b""
        signature = self._disk.settled_signature(path)
        content, digest = fingerprint.read_and_digest(path)
        self.inputs.files[path] = signature, digest
        return content

    def _note_includes(self, path: str, content: bytes) -> None:
        for is_incbin, quote, spelled in re.findall(_INCLUDE, content):
            name = os.fsdecode(spelled)
            self._sought.add(name)
            if is_incbin:
                self._unlisted.append(os.path.abspath(name))
            elif quote == b'"':
                self._sought_beside.setdefault(os.path.dirname(path), set()).add(name)

    def _note_computed_includes(self, contents: dict[str, bytes], defines: Sequence[str]) -> None:
        asking = [path for path, text in contents.items() if computed_includes.is_used_in(text)]
        names = computed_includes.sought(list(contents.values()), defines) if asking else set()
        self._sought |= names
        # A name in quotes is sought beside the file that asks, which may have a macro do that.
        for path in [*asking, *self.read[:1]] if names else ():
            self._sought_beside.setdefault(os.path.dirname(path), set()).update(names)

    def _search(self, folders: list[str]) -> None:
        """Look for each sought name in each folder, and note the files that were not read."""
        folders = list(dict.fromkeys(folders))
        read = {os.path.abspath(path) for path in self.read}
        for folder in folders:  # This covers `#include MACRO`, and the libraries that gcc adds.
            prefix = f"{folder}/"
            self._sought |= {path[len(prefix) :] for path in read if path.startswith(prefix)}
        searches = [(index, folder, self._sought) for index, folder in enumerate(folders)]
        searches += [(-1, folder, names) for folder, names in self._sought_beside.items()]
        read_by_inode = {self._inode(path): self.inputs.files[path] for path in self.read}
        for index, folder, names in searches:
            for name in self._look(folder, names):
                path = f"{folder}/{name}"
                same_file = read_by_inode.get(self._inode(path))
                if not same_file:
                    self.shadowed.append(path)
                    self._shadowed_places.add((index, name))
                elif os.path.abspath(path) not in read:
                    # gcc lists where a link leads, and the link may come to lead elsewhere.
                    self.inputs.files[path] = same_file

    def _inode(self, path: str) -> fingerprint.Signature:
        return self._disk.signature(path)[3:]

    def _look(self, folder: str, names: set[str]) -> list[str]:
        """Return those of `names` that exist in `folder`, and watch each folder on the way."""
        by_first_part: dict[str, set[str]] = {}
        for name in names:
            first, _, rest = name.partition("/")
            by_first_part.setdefault(first, set()).add(rest)
        present = self._disk.listing(folder) & by_first_part.keys()
        self.inputs.watch(folder, set(by_first_part), present)
        found = []
        for first in present:
            if "" in by_first_part[first]:
                found.append(first)
            deeper = by_first_part[first] - {""}
            if deeper:
                found += [f"{first}/{rest}" for rest in self._look(f"{folder}/{first}", deeper)]
        return found
