"""Find the package indexes and logins that the user has configured, for uv or for pip.

uv reads its own settings, but none of pip's, and it can't hand over an sdist without building it.
So kernsmith reads both, tells uv of pip's, and downloads sdists with the same logins.
"""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from kernsmith.core.errors import SettingError
from kernsmith.core.settings import config
from kernsmith.core.settings.indexes import Index, Indexes, as_url, local_path
from kernsmith.core.settings.projects import normal_name

# uv's settings that shape a lookup, and the variable for each.
_PASSED_ON = {
    "index-strategy": "UV_INDEX_STRATEGY",
    "keyring-provider": "UV_KEYRING_PROVIDER",
    "exclude-newer": "UV_EXCLUDE_NEWER",
    "prerelease": "UV_PRERELEASE",
    "native-tls": "UV_NATIVE_TLS",
}


def discover(folder: Path, prefix: str = "") -> Indexes:
    """Return the settings that hold in a folder, for the Python under `prefix`."""
    for_uv = of_uv(folder)
    return for_uv.over(of_pip(pip_settings(prefix), folder, for_uv))


def of_uv(folder: Path) -> Indexes:
    """Return the index settings that uv reads by itself, from its variables and its files."""
    found = _uv_variables(folder)
    for path, table in _uv_files(folder):
        found = found.over(_uv_table(table, path.parent))
    return found


def of_pip(settings: Mapping[str, str], folder: Path, for_uv: Indexes) -> Indexes:
    """Return what pip's settings add, which is nothing if uv's replace PyPI."""
    if for_uv.default or for_uv.no_index:
        return Indexes()
    found = from_pip_options(settings, folder)
    if found.extra and not for_uv.extra and "UV_INDEX_STRATEGY" not in for_uv.variables:
        found.variables["UV_INDEX_STRATEGY"] = "unsafe-best-match"  # It is what pip does.
    return found


def require_no_other_place(folder: Path) -> None:
    """Refuse settings under which uv installs elsewhere than in a Python's environment."""
    for path, table in _uv_files(folder):
        for key in {"target", "prefix"} & table.get("pip", {}).keys():
            problem = f"{path} sets `{key}` for uv pip, but kernsmith installs only into a Python"
            raise SettingError(
                problem, "Remove that setting, or use `kernsmith wheel` and then uv."
            )


def extra_build_requirements(folder: Path, name: str) -> list[str]:
    """Return what uv's `extra-build-dependencies` adds for a package."""
    found = []
    for _, table in _uv_files(folder):
        for package, needs in (
            (table | table.get("pip", {})).get("extra-build-dependencies", {}).items()
        ):
            if normal_name(package) == name:
                found += [need if isinstance(need, str) else need["requirement"] for need in needs]
    return found


def _uv_variables(base: Path) -> Indexes:
    default = os.environ.get("UV_DEFAULT_INDEX") or os.environ.get("UV_INDEX_URL")
    extra = f"{os.environ.get('UV_INDEX', '')} {os.environ.get('UV_EXTRA_INDEX_URL', '')}"
    links = filter(None, os.environ.get("UV_FIND_LINKS", "").split(","))
    return Indexes(
        default=Index.parse(default, base) if default else None,
        extra=[Index.parse(text, base) for text in extra.split()],
        find_links=[as_url(text, base) for text in links],
        variables={name: os.environ[name] for name in _PASSED_ON.values() if name in os.environ},
    )


def _uv_files(folder: Path) -> Iterator[tuple[Path, config.Table]]:
    """Yield uv's settings files with their tables: the project's, the user's, the system's."""
    if named := os.environ.get("UV_CONFIG_FILE"):
        yield folder / named, config.read_toml(folder / named)
        return
    if os.environ.get("UV_NO_CONFIG", "").lower() in ("1", "true"):
        return
    if project := _uv_project_file(folder):
        yield project
    own = Path(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"))
    system = [Path(place, "uv/uv.toml") for place in (*_system_folders(), "/etc")]
    for candidates in ([own / "uv/uv.toml"], system):
        if path := next((path for path in candidates if os.access(path, os.R_OK)), None):
            yield path, config.read_toml(path)


def _system_folders() -> list[str]:
    return (os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(os.pathsep)


def _uv_project_file(folder: Path) -> tuple[Path, config.Table] | None:
    for parent in (folder, *folder.parents):
        if os.access(parent / "uv.toml", os.R_OK):
            return parent / "uv.toml", config.read_toml(parent / "uv.toml")
        if os.access(parent / "pyproject.toml", os.R_OK):
            try:
                tools = config.read_toml(parent / "pyproject.toml").get("tool", {})
            except SettingError:  # uv passes over such a file too.
                continue
            if "uv" in tools:
                return parent / "pyproject.toml", tools["uv"]
    return None


def _uv_table(table: config.Table, base: Path) -> Indexes:
    table = table | table.get("pip", {})
    found = Indexes(no_index=bool(table.get("no-index")))
    found.find_links = [as_url(text, base) for text in table.get("find-links", [])]
    found.variables = {
        name: str(table[key]).replace("True", "1")
        for key, name in _PASSED_ON.items()
        if key in table
    }
    if "index-url" in table:
        found.default = Index(as_url(table["index-url"], base))
    by_name = {}
    for entry in table.get("index", []):
        index = Index(as_url(entry.get("url", ""), base), entry.get("name", ""))
        by_name[index.name] = index
        if entry.get("format") == "flat":
            found.find_links.append(index.url)
            found.no_index |= bool(entry.get("default"))
        elif entry.get("default"):
            found.default = index
        elif not entry.get("explicit"):
            found.extra.append(index)
    found.extra += [Index(as_url(text, base)) for text in table.get("extra-index-url", [])]
    for package, source in table.get("sources", {}).items():
        if isinstance(source, dict) and source.get("index") in by_name:
            found.pinned[package] = by_name[source["index"]]
    return found


def pip_settings(prefix: str = "") -> dict[str, str]:
    """Return pip's settings by their long names, as the pip of the Python under `prefix` has them."""
    values = _pip_files(prefix or os.environ.get("VIRTUAL_ENV", ""))
    for name, value in os.environ.items():
        if name.startswith("PIP_") and value:
            values[name.removeprefix("PIP_").lower().replace("_", "-")] = value
    return values


def from_pip_options(values: Mapping[str, str], base: Path) -> Indexes:
    """Read pip's options, by their long names. Like pip, pass over folders that don't exist."""

    def urls(key: str) -> list[str]:
        listed = [as_url(text, base) for text in values.get(key, "").split()]
        return [url for url in listed if not url.startswith("file:") or local_path(url).exists()]

    found = Indexes(
        extra=[Index(url) for url in urls("extra-index-url")],
        find_links=urls("find-links"),
        no_index=is_on(values.get("no-index", "")),
    )
    if values.get("index-url"):
        found.default = Index(as_url(values["index-url"], base))
    if values.get("cert") and "SSL_CERT_FILE" not in os.environ:
        found.variables["SSL_CERT_FILE"] = values["cert"]
    if values.get("trusted-host"):
        found.variables["UV_INSECURE_HOST"] = " ".join(values["trusted-host"].split())
    return found


def is_on(value: str) -> bool:
    """Read one of pip's switches."""
    return value.lower() in ("1", "true", "yes", "on")


def _pip_files(prefix: str) -> dict[str, str]:
    import configparser

    named = os.environ.get("PIP_CONFIG_FILE", "")
    if named == os.devnull:
        return {}
    paths = [*(f"{place}/pip/pip.conf" for place in _system_folders()), "/etc/pip.conf"]
    if not os.path.isfile(named):
        own = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
        paths += [os.path.expanduser("~/.pip/pip.conf"), f"{own}/pip/pip.conf"]
    if prefix:
        paths.append(f"{prefix}/pip.conf")
    parser = configparser.RawConfigParser()
    try:
        parser.read([*paths, named])
    except (configparser.Error, UnicodeDecodeError) as error:
        raise SettingError(f"pip's settings can't be read: {error}", "Correct that file.") from None
    sections = [parser[name] for name in ("global", "install") if name in parser]
    return {key.replace("_", "-"): value for part in sections for key, value in part.items()}
