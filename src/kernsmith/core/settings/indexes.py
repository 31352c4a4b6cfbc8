"""Where packages are looked for, and with which logins."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote, urlsplit


@dataclass(frozen=True)
class Index:
    """A package index. Its name, if any, is how uv's variables give it a login."""

    url: str
    name: str = ""

    def __str__(self) -> str:
        return f"{self.name}={self.url}" if self.name else self.url

    @classmethod
    def parse(cls, text: str, base: Path) -> "Index":
        """Read URL or NAME=URL, as uv's variables have them."""
        named = re.fullmatch(r"([\w.-]+)=(.+)", text)
        return cls(as_url(named[2], base), named[1]) if named else cls(as_url(text, base))


@dataclass
class Indexes:
    """Where packages are looked for."""

    default: Index | None = None  # In place of PyPI.
    extra: list[Index] = field(default_factory=list)  # Looked in first.
    find_links: list[str] = field(default_factory=list)
    no_index: bool = False
    pinned: dict[str, Index] = field(default_factory=dict)  # The only index for some packages.
    variables: dict[str, str] = field(default_factory=dict)

    def over(self, weaker: "Indexes") -> "Indexes":
        """Combine two sets of settings. Lists add up, and otherwise these win."""
        return Indexes(
            default=self.default or weaker.default,
            extra=list(dict.fromkeys(self.extra + weaker.extra)),
            find_links=list(dict.fromkeys(self.find_links + weaker.find_links)),
            no_index=self.no_index or weaker.no_index,
            pinned=weaker.pinned | self.pinned,
            variables=weaker.variables | self.variables,
        )

    def env(self) -> dict[str, str]:
        """Return the variables that give uv these settings. `no_index` takes a flag instead."""
        variables = {
            "UV_DEFAULT_INDEX": str(self.default or ""),
            "UV_INDEX": " ".join(map(str, self.extra)),
            "UV_FIND_LINKS": ",".join(self.find_links),
        }
        return self.variables | {name: value for name, value in variables.items() if value}

    def login_for(self, url: str) -> tuple[str, str] | None:
        """Return the user name and password for a download, from wherever uv would take them."""
        wanted = urlsplit(url)
        indexes = [Index(url), *self.pinned.values(), *self.extra, self.default]
        for index in filter(None, [*indexes, *map(Index, self.find_links)]):
            parts = urlsplit(index.url)
            if (parts.scheme, parts.hostname, parts.port) != (
                wanted.scheme,
                wanted.hostname,
                wanted.port,
            ):
                continue
            prefix = f"UV_INDEX_{re.sub(r'[^A-Z0-9]', '_', index.name.upper())}"
            user = os.environ.get(f"{prefix}_USERNAME") or unquote(parts.username or "")
            password = os.environ.get(f"{prefix}_PASSWORD") or unquote(parts.password or "")
            if user or password:
                return user, password
        return _netrc_login(wanted.hostname or "")


def _netrc_login(host: str) -> tuple[str, str] | None:
    import netrc

    try:
        entry = netrc.netrc(os.environ.get("NETRC")).authenticators(host)
    except (OSError, netrc.NetrcParseError):
        return None
    return (entry[0], entry[2]) if entry else None


def as_url(text: str, base: Path) -> str:
    """Return a URL as it is, and a path as a file: URL, which means the same from any folder."""
    if "://" in text:
        return text
    return Path(os.path.abspath(base / os.path.expanduser(text))).as_uri()


def local_path(url: str) -> Path:
    return Path(unquote(urlsplit(url).path))
