"""The names that the user's code mentions, and whether a mention could mean one of torch's."""

import re
from collections.abc import Iterable, Sequence

from kernsmith.compile.launcher import spawn
from kernsmith.compile.launcher.lean.declarations import (
    FUNCTION,
    USING,
    WORD,
    Declaration,
    bare,
    words_in_source,
)
from kernsmith.compile.launcher.lean.preprocessed import File

_QUALIFIED = re.compile(r"(?<=\w)\s*::\s*(?:template\s+)?(\w+)|(?=\b(\w+)\s*::)")
_CALLED_WITH_ARGUMENTS = re.compile(r"(?<![.\w])(?<!->)(\w+)\b\s*(?:<|\((?!\s*\)))")
_NAMESPACE = re.compile(r"\bnamespace\s+(?:\w+\s*=\s*)?([\w:\s]+)")
# The scanner of declarations takes one of these for the name of an anonymous or a nested one.
_KEYWORDS = {"int", "void", "char", "long", "enum", "struct", "union", "unsigned", "const"}


class Mentions:
    """The words of the user's files: as written, as preprocessed, and in every branch of an #if."""

    def __init__(self, users: Sequence[File], every_file: Iterable[File]) -> None:
        written = bare("\n".join(spawn.read(file.path).decode(errors="replace") for file in users))
        preprocessed = bare("\n".join(file.code for file in users))
        self.written = set(WORD.findall(written))
        self.words = self.written | set(WORD.findall(preprocessed))
        text = "\n".join([written, preprocessed, *self._expand_macros(every_file)])
        self.words -= _KEYWORDS
        self._qualified = {word for pair in _QUALIFIED.findall(text) for word in pair}
        self._called = set(_CALLED_WITH_ARGUMENTS.findall(text))
        # Those that it opens, uses or renames. It sees their members without qualification.
        self._namespaces = words_in_source(" ".join(_NAMESPACE.findall(text)))

    def _expand_macros(self, files: Iterable[File]) -> list[str]:
        """Add the words of each macro that is mentioned, since a branch not taken has it unexpanded."""
        bodies: dict[str, str] = {}
        for file in files:
            for name, body in file.macros:
                bodies[name] = f"{bodies.get(name, '')}\n{body}"
        macros = list(self.words & bodies.keys())
        for name in macros:
            new = words_in_source(bodies[name]) - self.words
            self.words |= new
            macros += new & bodies.keys()
        return [bodies[name] for name in macros]

    def may_mean(self, declaration: Declaration, torch_namespaces: set[str]) -> bool:
        """Tell whether a mention of its name could find it. A variable called `tensor` can't."""
        if not declaration.namespace or declaration.name in self._qualified:
            return True
        if not self._namespaces.isdisjoint(torch_namespaces):
            return True
        return declaration.kind in (FUNCTION, USING) and declaration.name in self._called
