"""List what a preprocessed header declares at namespace scope, without a C++ parser.

Only the head of each declaration is read. That is enough, because the list may err on one side: a
name too many keeps a header that wasn't needed. So a head that isn't understood declares all of
its words.
"""

import re
from collections.abc import Iterator

TYPE = "type"  # The definition of a class, an enum or an alias.
FUNCTION = "function"
USING = "using"  # Brings a type or a set of overloads into a namespace.
OBJECT = "object"
# These take effect without being named: a specialization, or a member defined out of its class.
EXTENSION = "extension"
OPERATOR = "operator"
USING_NAMESPACE = "using namespace"  # Or an alias for one.
SIDE_EFFECT = "side effect"  # A variable whose initializer runs when the library loads.

WORD = re.compile(r"[A-Za-z_]\w*")
_LITERAL = re.compile(r"""R"(\w*)\((?s:.*?)\)\1"|"(?:\\.|[^"\\\n])*"|'(?:\\.\w*|[^'\\\n])'""")
_COMMENT_OR_LITERAL = re.compile(rf"#\s*include.*|//.*|/\*(?s:.*?)\*/|{_LITERAL.pattern}")
_PUNCTUATION = re.compile(r"[{}();]")
_BRACE = re.compile(r"[{}]")
_ATTRIBUTE = re.compile(
    r"(__attribute__|alignas|decltype|noexcept)\s*\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)"
    r"|\[\[.*?\]\]|^#.*",
    re.M,
)
_INNERMOST_ANGLES = re.compile(r"\s*<[^<>]*>")
_NAMESPACE = re.compile(r'\s*(?:(inline)\s+)?namespace\b\s*([\w:\s]*)$|\s*extern\s*""\s*$')
# In these, @ stands for a list of template arguments.
_NAME = r"((?:::)?~?\w+@?(?:\s*::\s*~?\w+@?)*)"
_CLASS = re.compile(
    rf"(?:template@\s*)*(?:class|struct|union|enum)\s+(?:class\s+|struct\s+)?{_NAME}"
)
_ALIAS = re.compile(r"(?:template@\s*)?(?:using|concept)\s+(\w+)\s*=")
_FUNCTION = re.compile(rf"[^=(]*?\b{_NAME}\s*\(")
_VARIABLE = re.compile(rf"[^=(]*?\b{_NAME}\s*(?:\[[^\]]*\]\s*)*(?:=|$)")


class Declaration:
    """One declaration at namespace scope."""

    __slots__ = ("has_body", "head", "kind", "name", "namespace")

    def __init__(
        self, kind: str, name: str, namespace: tuple[str, ...], head: str, *, has_body: bool = False
    ) -> None:
        self.kind = kind
        self.name = name  # For an extension, that of the template or the class that it extends.
        self.namespace = namespace
        self.head = head
        self.has_body = has_body


def bare(text: str) -> str:
    """Return C++ text without its comments, strings and #include lines."""
    return _COMMENT_OR_LITERAL.sub(" ", text)


def words_in_source(text: str) -> set[str]:
    """Return the identifiers in the `bare` text."""
    return set(WORD.findall(bare(text)))


def scan(code: str) -> Iterator[Declaration]:
    """Yield the declarations in preprocessed code."""
    code = _LITERAL.sub('""', code)
    scopes: list[tuple[str, ...]] = [()]
    start = position = parentheses = 0
    while match := _PUNCTUATION.search(code, position):
        mark = match[0]
        position = match.end()
        if mark in "()":
            parentheses += 1 if mark == "(" else -1
        if mark in "()" or parentheses:
            continue
        head = code[start : match.start()]
        if mark == "}":
            scopes = scopes[:-1] or [()]
        elif mark == ";":
            yield from _classify(head, None, scopes[-1])
        elif opened := _opened_namespace(head):
            scopes.append(scopes[-1] + opened[1:])
        else:
            position = _end_of_block(code, position)
            yield from _classify(head, code[match.end() : position], scopes[-1])
        start = position


def _opened_namespace(head: str) -> tuple[str, ...]:
    """Return "" and then the names that a head adds to the scope, or () if it opens none."""
    if "namespace" not in head and "extern" not in head:
        return ()
    match = _NAMESPACE.match(_ATTRIBUTE.sub("", head))
    if not match:
        return ()
    return ("",) if match[1] else ("", *WORD.findall(match[2] or ""))


def _end_of_block(code: str, position: int) -> int:
    depth = 1
    for brace in _BRACE.finditer(code, position):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return brace.end()
    return len(code)


def _classify(head: str, body: str | None, scope: tuple[str, ...]) -> Iterator[Declaration]:
    plain = _ATTRIBUTE.sub("", head).strip()
    if not plain or plain.startswith("static_assert"):
        return
    if re.search(r"\boperator\b", plain):
        yield Declaration(OPERATOR, "operator", scope, head)
        return
    count = 1
    while count:
        plain, count = _INNERMOST_ANGLES.subn("@", plain)
    kind, name = _kind_and_name(plain, has_body=body is not None)
    if kind in (TYPE, FUNCTION, OBJECT, SIDE_EFFECT) and ("@" in name or "::" in name):
        # Tensor::size extends Tensor. Of std::hash@, either part may be what is extended.
        parts = WORD.findall(name)
        for part in parts if name.endswith("@") or kind == TYPE else parts[:-1]:
            yield Declaration(EXTENSION, part, scope, head)
    elif name:
        yield Declaration(kind, name, scope, head, has_body=body is not None)
    elif kind:
        yield from (Declaration(FUNCTION, word, scope, head) for word in WORD.findall(plain))
    if body and re.match(r"(typedef\s+)?enum\b(?!\s+(class|struct))", plain):
        yield from (Declaration(OBJECT, word, scope, "") for word in WORD.findall(body))


def _kind_and_name(plain: str, *, has_body: bool) -> tuple[str, str]:
    """Return ("", "") for a head that changes nothing, and a kind with no name when in doubt."""
    if plain.startswith(("using namespace", "namespace")):
        return USING_NAMESPACE, WORD.findall(plain)[1]
    if match := _ALIAS.match(plain):
        return TYPE, match[1]
    if plain.startswith("using"):
        return USING, WORD.findall(plain)[-1]
    match = _CLASS.match(plain.removeprefix("typedef").lstrip())
    if match and has_body and "(" not in plain:
        return TYPE, match[1]
    if match and match.end() == len(plain):
        # Without a forward declaration, a source can only fail to compile.
        return (TYPE, match[1]) if "@" in match[1] else ("", "")
    if plain.startswith("typedef"):
        pointer = re.search(r"\(\s*\*\s*(\w+)", plain)
        return TYPE, pointer[1] if pointer else WORD.findall(plain.partition("(")[0])[-1]
    if match := _FUNCTION.match(plain):
        return FUNCTION, match[1]
    if match := _VARIABLE.match(plain):
        is_constant = re.search(r"\b(const|constexpr|extern)\b", plain)
        return SIDE_EFFECT if "(" in plain and not is_constant else OBJECT, match[1]
    return FUNCTION, ""
