"""Decide which of torch's headers a translation unit could tell the absence of.

A header is kept if any of these holds:

- The user's code includes it, or a kept header does, other than through an umbrella.
- It declares a name, or defines a macro, that the user's code mentions in any branch of any #if. So
  every overload of a function that is called stays, and so does every macro that is tested.
- It takes effect without being named: it specializes a kept template, as a pybind11 caster does,
  adds an operator or an overload for kept types, or runs code when the library loads.
- It is no part of torch, pybind11 or Python. The standard library stays exactly as it was.
"""

import os
import re
from collections.abc import Iterable, Sequence

from kernsmith.compile.launcher import spawn
from kernsmith.compile.launcher.lean import declarations as kinds
from kernsmith.compile.launcher.lean import index
from kernsmith.compile.launcher.lean.declarations import WORD, Declaration, words_in_source
from kernsmith.compile.launcher.lean.mentions import Mentions
from kernsmith.compile.launcher.lean.preprocessed import File, TranslationUnit
from kernsmith.compile.launcher.protocol import UMBRELLAS

Namespace = tuple[str, ...]

_ALWAYS_IN_SCOPE = {"at", "c10", "torch", "std"}
_CALLED_BY_TEMPLATES = {"swap", "begin", "end", "hash_value", "format_as"}  # Unqualified.
_KNOWS_OF_TORCH = re.compile(
    rb"\b(?:(?:at|c10|torch|caffe2|pybind11)\s*::|(?:PYBIND11|TORCH|C10|Py|PY)_[A-Z]"
    rb"|namespace (?:at|c10|torch)\b)"
)

# Each word of a::b::c in turn, with the one before it.
_QUALIFIED_WORD = r"(?:(\w+)\s*::\s*|(?<![:\w]))(?=(\w+))"


class Roots:
    """The folders whose headers may be dropped, and those of the compiler's own."""

    def __init__(self, torch: str, python: str, system: Sequence[str]) -> None:
        self.torch = f"{os.path.realpath(torch)}/"
        self.python = f"{os.path.realpath(python)}/" if python else "\0"
        self.system = tuple(f"{os.path.realpath(folder)}/" for folder in system)

    def is_pythons(self, file: File) -> bool:
        """Tell whether a header belongs to one version of Python."""
        return file.path.startswith(self.python) or file.path.endswith("/pyconfig.h")

    def is_droppable(self, file: File) -> bool:
        """Tell whether a header is torch's, pybind11's or Python's."""
        return file.path.startswith(self.torch) or self.is_pythons(file)

    def is_umbrella(self, file: File) -> bool:
        """Tell whether a header is one of torch's umbrellas."""
        name = file.path.removeprefix(self.torch).removeprefix("torch/csrc/api/include/")
        return name in UMBRELLAS


class Headers:
    """The files of one translation unit, by whose they are, with what torch's declare."""

    def __init__(self, unit: TranslationUnit, roots: Roots, index_file: str = "") -> None:
        self.unit = unit
        self.roots = roots
        files = list(unit.files.values())
        self.droppable = {file for file in files if roots.is_droppable(file)}
        self.umbrellas = set(filter(roots.is_umbrella, self.droppable))
        self.declarations = index.declarations_of(self.droppable, index_file)
        self.macros = {file: {name for name, _ in file.macros} for file in self.droppable}
        self.mentions = Mentions(list(filter(self._is_users, files)), files)
        self.types: dict[str, set[Namespace]] = {}  # The namespaces that define each.
        for declared in self.declarations.values():
            for declaration in declared:
                if declaration.kind == kinds.TYPE:
                    self.types.setdefault(declaration.name, set()).add(declaration.namespace)
        parts = {part for homes in self.types.values() for home in homes for part in home}
        self.namespaces = parts - {"std"}

    def _is_users(self, file: File) -> bool:
        if file in self.droppable or not os.path.isfile(file.path):
            return False
        if not file.path.startswith(self.roots.system):
            return True
        # A library may be installed among the compiler's own headers, and adapt to torch unasked.
        includes_torch = any(other.path.startswith(self.roots.torch) for other in file.includes)
        return includes_torch or bool(_KNOWS_OF_TORCH.search(spawn.read(file.path)))

    def in_order(self, files: set[File]) -> list[File]:
        """Sort by first inclusion, so that the same source always gets the same headers."""
        return [file for file in self.unit.files.values() if file in files]

    def included_by(self, umbrellas: Iterable[File]) -> set[File]:
        """Return the umbrellas with every droppable header that they lead to."""
        found = set(umbrellas)
        pending = list(found)
        for file in pending:
            new = self.droppable.intersection(file.includes) - found
            found |= new
            pending += new
        return found


class _Symbols:
    """What the headers that are kept so far declare."""

    def __init__(self, users_words: set[str]) -> None:
        self.names: set[str] = set()
        self.functions: set[tuple[Namespace, str]] = set()
        self.signatures: set[tuple[Namespace, str]] = set()
        self.types: set[tuple[Namespace, str]] = set()
        self.namespaces: set[Namespace] = set()  # Those with a kept type.
        self.aliases: set[str] = set()  # Of namespaces.
        self.in_scope = _ALWAYS_IN_SCOPE | users_words  # The words that may name a namespace.

    def add(self, declared: list[Declaration], *, is_c: bool) -> None:
        for declaration in declared:
            if declaration.kind == kinds.USING_NAMESPACE:
                self.in_scope.update(WORD.findall(declaration.head))
                self.aliases.add(declaration.name)
            elif declaration.kind != kinds.EXTENSION:
                self.names.add(declaration.name)
            if declaration.kind == kinds.FUNCTION and not is_c:  # No template calls one of C's.
                self.functions.add((declaration.namespace, declaration.name))
                self.signatures.add((declaration.namespace, _words_of(declaration)))
            elif declaration.kind == kinds.TYPE:
                self.namespaces.add(declaration.namespace)
                self.types.add((declaration.namespace, declaration.name))


def select(headers: Headers, *, is_cuda: bool) -> "Selection":
    """Return the headers to keep, by the rules at the top of this file."""
    selection = Selection(headers)
    for file in headers.unit.files.values():
        # What a header declares only in the device's passes wasn't seen.
        is_unseen = is_cuda and b"__CUDA_ARCH__" in spawn.read(file.path)
        if file not in headers.droppable or is_unseen:
            selection.keep(file)
    kept_before = 0
    while len(selection.kept) > kept_before:  # Each kept header may make others matter.
        kept_before = len(selection.kept)
        selection.keep_what_matters()
    return selection


class Selection:
    """The headers that are kept of one translation unit. `select` fills it."""

    def __init__(self, headers: Headers) -> None:
        self.headers = headers
        self.kept: set[File] = set()  # Their code is compiled.
        self.reached: set[File] = set()  # Those, and the umbrellas that something kept includes.
        self._symbols = _Symbols(headers.mentions.words)
        # For each kept header that includes an umbrella: its words, and where they may lead.
        self._clients: list[tuple[set[str], set[File]]] = []

    def keep_what_matters(self) -> None:
        """Go once through the headers that are still dropped."""
        headers = self.headers
        for file in headers.in_order(headers.droppable - self.kept):
            if self._is_named_by_user(file):
                self.keep(file)
        while self._clients:
            self._keep_named(*self._clients.pop())
        for file in headers.in_order(headers.droppable - self.kept):
            if any(map(self._acts_unnamed, headers.declarations[file])):
                self.keep(file)

    def _keep_named(self, words: set[str], candidates: set[File]) -> None:
        for file in self.headers.in_order(candidates - self.kept):
            if self._is_named(file, words):
                self.keep(file)

    def keep(self, first: File) -> None:
        """Keep a header, with all that it includes other than through an umbrella."""
        pending = [first]
        while pending:
            file = pending.pop()
            if file in self.kept:
                continue
            self.kept.add(file)
            self.reached.add(file)
            self._symbols.add(
                self.headers.declarations.get(file, []), is_c=self.headers.roots.is_pythons(file)
            )
            if file.parent and not (file.entered_by and file.entered_by.is_portable):
                pending.append(file.parent)  # Only its own parent can include it.
            umbrellas = (
                [file]
                if file in self.headers.umbrellas
                else self.headers.umbrellas.intersection(file.includes)
            )
            self.reached.update(umbrellas)
            if umbrellas and file in self.headers.droppable:
                # It relies on an umbrella, as a user does.
                words = words_in_source(file.code)
                words |= words_in_source(spawn.read(file.path).decode(errors="replace"))
                self._clients.append((words, self.headers.included_by(umbrellas)))
            if file not in self.headers.umbrellas:
                pending += [other for other in file.includes if other not in self.headers.umbrellas]

    def _is_named_by_user(self, file: File) -> bool:
        mentions = self.headers.mentions
        if not mentions.words.isdisjoint(self.headers.macros[file]):
            return True
        for declaration in self.headers.declarations[file]:
            name = declaration.name
            if name not in mentions.words and name not in _CALLED_BY_TEMPLATES:
                continue
            if not self._is_new(declaration) or not self._can_be_found(declaration, mentions.words):
                continue
            # Torch's macros and the standard templates pass only the types that they are given.
            is_indirect = declaration.kind == kinds.FUNCTION and name not in mentions.written
            if is_indirect and self._is_about_dropped_type(declaration):
                continue
            if name in _CALLED_BY_TEMPLATES or mentions.may_mean(
                declaration, self.headers.namespaces
            ):
                return True
        return False

    def _is_named(self, file: File, words: set[str]) -> bool:
        if not words.isdisjoint(self.headers.macros[file]):
            return True
        named = (
            declaration
            for declaration in self.headers.declarations[file]
            if declaration.name in words
        )
        return any(self._is_new(found) and self._can_be_found(found, words) for found in named)

    def _is_new(self, declaration: Declaration) -> bool:
        """Tell whether a declaration gives its name a meaning, and doesn't only repeat one."""
        if declaration.kind == kinds.USING_NAMESPACE:
            return declaration.name != "namespace" and declaration.name not in self._symbols.aliases
        if declaration.kind == kinds.USING:
            # Without another name for a type, a source can only fail.
            return declaration.name not in self.headers.types
        return declaration.kind not in (kinds.EXTENSION, kinds.OPERATOR)

    def _can_be_found(self, declaration: Declaration, words: set[str]) -> bool:
        """Tell whether name lookup can reach it: by its namespace's name, or by an argument's type."""
        if all(part in self._symbols.in_scope or part in words for part in declaration.namespace):
            return True
        is_callable = declaration.kind in (kinds.FUNCTION, kinds.USING, kinds.OPERATOR)
        return is_callable and declaration.namespace in self._symbols.namespaces

    def _acts_unnamed(self, declaration: Declaration) -> bool:
        kind = declaration.kind
        if kind == kinds.EXTENSION and declaration.name == "hash":
            # A type without one can't be hashed at all, so only a test for that could differ.
            applies = any("hash" in word.lower() for word in self.headers.mentions.words)
        elif kind == kinds.EXTENSION:
            # What torch doesn't define is the standard library's, and so is kept.
            applies = declaration.name in self._symbols.names or "std" in (
                declaration.name,
                *declaration.namespace,
            )
        elif kind in (kinds.FUNCTION, kinds.USING):
            applies = (declaration.namespace, declaration.name) in self._symbols.functions
            is_repeated = (
                declaration.namespace,
                _words_of(declaration),
            ) in self._symbols.signatures
            applies = applies and (declaration.has_body or not is_repeated)
        elif kind == kinds.USING_NAMESPACE:
            applies = declaration.name == "namespace" and self._can_be_found(declaration, set())
        elif kind == kinds.OPERATOR:
            applies = self._can_be_found(declaration, set())
        else:
            return kind == kinds.SIDE_EFFECT
        return applies and not self._is_about_dropped_type(declaration)

    def _is_about_dropped_type(self, declaration: Declaration) -> bool:
        """Tell whether its head names a type that is dropped, so that nothing kept can match it."""
        own_parameters = set(re.findall(r"\b(?:class|typename)\s+(\w+)\s*[,>=]", declaration.head))
        for qualifier, word in re.findall(_QUALIFIED_WORD, declaration.head):
            homes = self.headers.types.get(word, ()) if word not in own_parameters else ()
            if qualifier:
                meant = [home for home in homes if home[-1:] == (qualifier,)]
            else:  # The innermost of the namespaces around it.
                around = [home for home in homes if declaration.namespace[: len(home)] == home]
                meant = sorted(around, key=len)[-1:]
            if meant and not any((home, word) in self._symbols.types for home in meant):
                return True
        return False


def _words_of(declaration: Declaration) -> str:
    return "".join(declaration.head.split())
