"""Name the headers that `__has_include` may have sought through a macro. No depfile lists those."""

import os
import re
from collections.abc import Sequence

_NAME = rb"[A-Za-z_]\w*"
_ARGUMENT = rb"\s*\(((?:[^()\n]|\((?:[^()\n]|\([^()\n]*\))*\))*)\)"
_DEFINE = rb"#[ \t]*define[ \t]+(\w+)(\([^)]*\))?((?:\\\n|.)*)"
_MOST_SPELLINGS = 200


def is_used_in(content: bytes) -> bool:
    """Tell whether a file asks for a header that it doesn't name outright."""
    return bool(re.search(rb'__has_include(?:_next)?\s*\(\s*[^\s<"]', content))


def sought(contents: Sequence[bytes], defines: Sequence[str]) -> set[str]:
    """Return each name that a macro in these files, or in these -D values, may spell.

    This isn't the preprocessor: it takes every definition of a macro, and so gives too many.
    """
    asking = [content for content in contents if b"__has_include" in content]
    wrappers = {b"__has_include", b"__has_include_next"}
    for content in asking:
        definitions = re.findall(_DEFINE, content)
        wrappers |= {
            name for name, takes, body in definitions if takes and b"__has_include" in body
        }
    arguments = set()
    for wrapper in wrappers:
        for content in (content for content in contents if wrapper in content):
            for found in re.finditer(wrapper + _ARGUMENT, content):
                line = content[content.rfind(b"\n", 0, found.start()) + 1 : found.start()]
                defined = re.match(rb"\s*" + _DEFINE, line + found[0])
                if not defined or not defined[2] or found[1].strip() not in defined[2]:
                    arguments.add(found[1].strip())
    literal = {word for word in arguments if word[:1] in b'<"'}
    spellings = literal | _expanded(arguments - literal, contents, defines)
    return {os.fsdecode(name) for spelling in spellings for name in _names_in(spelling)}


def _expanded(texts: set[bytes], contents: Sequence[bytes], defines: Sequence[str]) -> set[bytes]:
    """Return the texts, and what they become as each macro in them is replaced."""
    of_flags = [b"#define " + os.fsencode(define).replace(b"=", b" ", 1) for define in defines]
    bodies: dict[bytes, list[bytes]] = {}
    spellings = list(texts)
    for text in spellings:
        for name in re.findall(_NAME, re.sub(rb'"[^"]*"', b"", text)):
            if name not in bodies:
                holders = (content for content in (*of_flags, *contents) if name in content)
                found = (each for content in holders for each in re.findall(_DEFINE, content))
                bodies[name] = [body.strip() for defined, _, body in found if defined == name]
            for body in bodies[name]:
                spelling = re.sub(rb"\b%s\b" % name, body.replace(b"\\", b""), text)
                if spelling not in spellings and len(spellings) < _MOST_SPELLINGS:
                    spellings.append(spelling)
    return set(spellings)


def _names_in(spelling: bytes) -> list[bytes]:
    return [name for name in re.findall(rb"[\w./+-]+", spelling) if not name.startswith(b"/")]
