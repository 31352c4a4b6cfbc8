"""Keep credentials out of the console, the log, the report and a wheel's record."""

import re
from typing import Any

# The second form is a password with a slash in it, which a port and a path are not.
_USERINFO = re.compile(r"://(?:[^/\s]+|[^/\s:@]+:(?!\d+/)[^\s@]{1,200})@")
_QUERY_SECRET = re.compile(
    r"([?&][\w-]{0,40}(?:token|key|secret|password|signature)=)[^&\s'\"]+", re.I
)
_SHORTEST_SECRET = 8  # A shorter value is a size or a switch, as in -DPER_TOKEN=1.
_SECRET_NAME = r"(?:token|secret|passw(?:or)?d|(?:api|access|secret|private)[_-]?key|credentials?)"
_ASSIGNED_SECRET = re.compile(
    rf"({_SECRET_NAME}(?::string)?=['\"]?)[^\s'\"()]{{{_SHORTEST_SECRET},}}(?![^\s'\"])", re.I
)
HIDDEN = "***"


def redact(text: str) -> str:
    """Put stars in place of the logins and tokens in URLs, and of what follows a name like TOKEN=."""
    if "://" in text:
        text = _QUERY_SECRET.sub(rf"\1{HIDDEN}", _USERINFO.sub(f"://{HIDDEN}@", text))
    return _ASSIGNED_SECRET.sub(rf"\1{HIDDEN}", text) if "=" in text else text


def redacted(value: Any, key: str = "") -> Any:
    """Redact all the text in lists and dicts. A value counts as assigned to its key."""
    if isinstance(value, dict):
        return {name: redacted(item, str(name)) for name, item in value.items()}
    if type(value) in (list, tuple):  # A named tuple, such as a version, has a text of its own.
        return [redacted(item) for item in value]
    if value is None or isinstance(value, int | float):
        return value
    if len(str(value)) >= _SHORTEST_SECRET and re.search(f"{_SECRET_NAME}$", key, re.I):
        return HIDDEN
    return redact(str(value))
