"""Keep credentials out of the console, the log, the report and a wheel's record."""

import os
import re
from functools import cache
from typing import Any

# The second form is a password with a slash in it, which a port and a path are not.
_USERINFO = re.compile(r"://(?:[^/\s]+|[^/\s:@]+:(?!\d+/)[^\s@]{1,200})@")
_QUERY_SECRET = re.compile(
    r"([?&][\w-]{0,40}(?:token|key|secret|password|signature|sig)=)[^&\s'\"]+", re.I
)
_SHORTEST_SECRET = 8  # A shorter value is a size or a switch, as in -DPER_TOKEN=1.
_SECRET_KEY = r"(?:api|access|secret|private|account|sas|master)[_-]?key"
_SECRET_NAME = rf"(?:token|secret|passw(?:or)?d|{_SECRET_KEY}|credentials?)"
_ASSIGNED_SECRET = re.compile(
    rf"({_SECRET_NAME}(?::string)?=['\"]?)[^\s'\"()]{{{_SHORTEST_SECRET},}}(?![^\s'\"])", re.I
)
HIDDEN = "***"


@cache
def _names_a_secret(name: str) -> bool:
    return bool(re.search(f"{_SECRET_NAME}$", name, re.I))


def redact(text: str) -> str:
    """Put stars in place of the logins and tokens in URLs, and of the value of a name like TOKEN.

    A variable with such a name has its value hidden wherever that occurs.
    """
    for name in filter(_names_a_secret, os.environ) if len(text) >= _SHORTEST_SECRET else ():
        if len(os.environ[name]) >= _SHORTEST_SECRET:
            text = text.replace(os.environ[name], HIDDEN)
    if "://" in text:
        text = _QUERY_SECRET.sub(rf"\1{HIDDEN}", _USERINFO.sub(f"://{HIDDEN}@", text))
    return _ASSIGNED_SECRET.sub(rf"\1{HIDDEN}", text) if "=" in text else text


def without_login(url: str) -> str:
    """Return a URL that still works where a netrc file or a variable has its login. ssh keeps its user."""
    return url if "ssh://" in url else redact(re.sub(r"://[^/]*@", "://", url))


def redacted(value: Any, key: str = "") -> Any:
    """Redact all the text in lists and dicts. A value counts as assigned to its key."""
    if isinstance(value, dict):
        return {name: redacted(item, str(name)) for name, item in value.items()}
    if type(value) in (list, tuple):  # A named tuple, such as a version, has a text of its own.
        return [redacted(item) for item in value]
    if value is None or isinstance(value, int | float):
        return value
    if len(str(value)) >= _SHORTEST_SECRET and _names_a_secret(key):
        return HIDDEN
    return redact(str(value))


def secrets_in(value: Any, key: str = "") -> set[str]:
    """Return what `redacted` would hide."""
    if isinstance(value, dict):
        return set().union(*(secrets_in(item, str(name)) for name, item in value.items()))
    if isinstance(value, list | tuple):
        return set().union(*map(secrets_in, value))
    text = str(value)
    if len(text) >= _SHORTEST_SECRET and _names_a_secret(key):
        return {text}
    logins = _USERINFO.findall(text) if "://" in text else []
    hidden = [login.removeprefix("://").removesuffix("@").rpartition(":")[2] for login in logins]
    for pattern in (_QUERY_SECRET, _ASSIGNED_SECRET) if "=" in text else ():
        hidden += [match[0].removeprefix(match[1]) for match in pattern.finditer(text)]
    return {secret for secret in hidden if len(secret) >= _SHORTEST_SECRET}
