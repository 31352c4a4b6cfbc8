"""Split the output of `gcc -E -dD -dI` into the files that it came from."""

import os
import re
from functools import cache, cached_property

from kernsmith.core import fingerprint

# Each starts with a newline, which is many times quicker to find than ^.
_LINE_MARKER = re.compile(r'\n# (\d+) "(.*)"((?: \d)*)$', re.M)
_INCLUDE = re.compile(r'\n#(include(?:_next)?) ([<"])(.*)[>"]$', re.M)
_MACRO = re.compile(r"\n#(?:define|undef) (\w+)(.*)")
_DIRECTIVE = re.compile(r"\n#(?!pragma (?!once|GCC system_header)).*")


class Include:
    """One #include line that the preprocessor has obeyed."""

    def __init__(self, directive: str, quote: str, name: str) -> None:
        self.name = name
        # Only this form means the same file from anywhere.
        self.is_portable = directive == "include" and quote == "<"


class File:
    """One source or header of a translation unit."""

    def __init__(self, spelled: str, parent: "File | None", entered_by: Include | None) -> None:
        self.spelled = spelled  # As the compiler names it.
        self.path = real_path(spelled)
        self.parent = parent  # The file that included it first.
        self.entered_by = entered_by
        self.is_system_header = False
        self.chunks: list[str] = []
        self.first_lines: list[str] = []  # The number of each chunk's.
        self.includes: list[File] = []  # Also those that an include guard then skipped.

    @cached_property
    def code(self) -> str:
        """Its preprocessed text, without the directives that -dD and -dI add."""
        return _DIRECTIVE.sub("\n", "".join(self.chunks))

    @cached_property
    def macros(self) -> list[tuple[str, str]]:
        """The name and the body of each macro that it defines or undefines."""
        return _MACRO.findall("".join(self.chunks))

    @cached_property
    def digest(self) -> str:
        return fingerprint.digest_of(self.code.encode(errors="surrogateescape"))


@cache
def _real_folder(folder: str) -> str:
    return os.path.realpath(folder)


@cache
def real_path(spelled: str) -> str:
    """Resolve the links in a file's folder. Thousands of headers share a few dozen of those."""
    folder, name = os.path.split(spelled)
    return f"{_real_folder(folder)}/{name}"


class TranslationUnit:
    """The files of one preprocessed source, in the order in which they were first entered."""

    def __init__(self, output: str) -> None:
        self.text = output
        self.files: dict[str, File] = {}
        self.by_name: dict[str, File] = {}  # What each #include <name> has led to.
        self._mentioned: list[tuple[File, Include]] = []
        pieces = _LINE_MARKER.split(f"\n{output}")
        current = None
        last_include = None
        markers = zip(pieces[1::4], pieces[2::4], pieces[3::4], pieces[4::4], strict=True)
        for line, spelled, flags, text in markers:
            is_entered = "1" in flags
            file = self.files.get(real_path(spelled))
            if not file:
                file = File(spelled, current, last_include if is_entered else None)
                self.files[file.path] = file
            if is_entered and current:
                current.includes.append(file)
                file.is_system_header = "3" in flags
                if last_include and last_include.is_portable:
                    self.by_name.setdefault(last_include.name, file)
                last_include = None
            current = file
            file.chunks.append(text)
            file.first_lines.append(line)
            for match in _INCLUDE.findall(text) if "#include" in text else ():
                last_include = Include(*match)
                self._mentioned.append((file, last_include))
        self._resolve_skipped_includes()

    def _resolve_skipped_includes(self) -> None:
        """Find the file behind each #include that a guard made the preprocessor pass over."""
        by_base_name: dict[str, list[File]] = {}
        for file in self.files.values():
            by_base_name.setdefault(os.path.basename(file.path), []).append(file)
        for file, include in self._mentioned:
            target = self.by_name.get(include.name)
            if not include.is_portable:
                beside = os.path.normpath(f"{os.path.dirname(file.path)}/{include.name}")
                target = self.files.get(beside, target)
            if not target:
                namesakes = by_base_name.get(os.path.basename(include.name), [])
                fitting = [other for other in namesakes if other.path.endswith(f"/{include.name}")]
                target = min(fitting, key=lambda other: len(other.path), default=None)
                if target and include.is_portable:
                    self.by_name[include.name] = target
            if target:
                file.includes.append(target)
