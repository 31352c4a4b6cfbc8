"""Keep credentials out of the console, the log and the report."""

import re

# The second form is a password with a slash in it, which a port and a path are not.
_USERINFO = re.compile(r"://(?:[^/\s]+|[^/\s:@]+:(?!\d+/)[^\s@]{1,200})@")
_QUERY_SECRET = re.compile(
    r"([?&][\w-]{0,40}(?:token|key|secret|password|signature)=)[^&\s'\"]+", re.I
)


def redact(text: str) -> str:
    """Replace the logins and tokens in any URLs with stars."""
    if "://" not in text:
        return text
    return _QUERY_SECRET.sub(r"\1***", _USERINFO.sub("://***@", text))
