"""Flags, environment and pyproject.toml into frozen dataclasses that remember each source."""

import dataclasses
import os
import re
import shlex
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

from kernsmith.arch import Version
from kernsmith.errors import SettingError, origin, suggestion
from kernsmith.settings import config

T = TypeVar("T")


class Source(NamedTuple):
    """Where a setting came from, such as a flag or a variable."""

    kind: Literal["flag", "variable", "config", "detected", "default"]
    label: str

    def __str__(self) -> str:
        return self.label


DEFAULT = Source("default", "default")


def detected(how: str = "") -> Source:
    """Return the source of a setting that kernsmith worked out by itself."""
    return Source("detected", f"detected: {how}" if how else "detected")


def variable(name: str) -> Source:
    """Return the source of a setting that an environment variable gave."""
    return Source("variable", f"${name}")


def agreed(said: Mapping[Source, T], show: Callable[[T], str]) -> tuple[T, Source] | None:
    """Return the first of several settings of one thing, which must agree but for their PTX."""
    if not said:
        return None
    first_source, first_value = next(iter(said.items()))
    for source, value in said.items():
        if show(value).replace("+PTX", "") != show(first_value).replace("+PTX", ""):
            raise SettingError(
                f"{first_source} says {show(first_value)}, but {source} says {show(value)}",
                "Keep one of them, or make them agree.",
            )
    return first_value, first_source


@dataclass(frozen=True)
class Option:
    """One option's declaration, from which its flag, its variables, its key and its docs come."""

    help: str
    metavar: str  # Empty for an on/off switch.
    parse: Callable[[str], Any]
    env: tuple[str, ...] = ()
    repeats: bool = False  # Several flags, or a TOML list, add up.
    is_list: bool = False  # Each flag is parsed by itself, and the value is a tuple of those.
    short: str = ""  # Such as -r.
    in_config: bool = True
    env_negated: bool = False
    positional: bool = False


def option(
    metavar: str, help: str, parse: Callable[[str], Any] = str, default: Any = None, **more: Any
) -> Any:
    """Declare a field of an options class as a flag that takes a value."""
    return field(default=default, metadata={"option": Option(help, metavar, parse, **more)})


def switch(help: str, *, default: bool | None = False, **more: Any) -> Any:
    """Declare a field of an options class as an on/off flag."""
    return option("", help, boolean, default, **more)


def boolean(text: str) -> bool:
    """Parse true or false, in their usual spellings."""
    word = text.strip().lower()
    if word not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise SettingError(f"{text!r} is neither true nor false", "Write true or false.")
    return word in ("true", "yes", "on", "1")


def count(text: str) -> int:
    """Parse a positive whole number."""
    if not re.fullmatch(r"0*[1-9]\d{0,8}", text.strip(), re.ASCII):
        raise SettingError(f"{text!r} is not a positive whole number", "Write one, such as 8.")
    return int(text)


def names(text: str) -> tuple[str, ...]:
    """Parse names that are separated by spaces, commas or semicolons."""
    if not (found := tuple(re.findall(r"[^\s,;]+", text))):
        raise SettingError("no name is given", "Name at least one.")
    return found


def words(text: str) -> tuple[str, ...]:
    """Split arguments as a shell would."""
    try:
        return tuple(shlex.split(text))
    except ValueError as error:
        raise SettingError(f"can't split {text!r}: {error}", "Quote it as in a shell.") from None


def config_setting(text: str) -> str:
    """Check a setting for a build backend, which is written KEY=VALUE."""
    if "=" not in text.lstrip("="):
        raise SettingError(f"{text!r} is not a config setting", "Write KEY=VALUE.")
    return text


def git_ref(text: str) -> str:
    """Check the name of a branch, a tag or a commit."""
    if re.search(r"^[-+]|[\s\x00-\x1f~^:?*\[\\]|\.\.|@\{", text):
        raise SettingError(f"{text!r} is not a git ref", "Name a branch, a tag or a commit.")
    return text


def location(text: str) -> str | Path:
    """Parse a git URL, which stays text, or a local path."""
    if text.startswith("-"):
        raise SettingError(f"{text!r} is not a repository", "Give a git URL or a folder.")
    return text if re.match(r"\w[\w+.-]*://|[\w.-]+@[\w.-]+:", text) else Path(text)


def program(text: str) -> str | Path:
    """Parse a path, or a name to look up, which stays text."""
    return Path(text) if "/" in text else text


def one_of(*choices: str) -> Callable[[str], str]:
    """Return a parser that takes one of these words."""

    def parse(text: str) -> str:
        if text.strip().lower() not in choices:
            raise SettingError(f"{text!r} is not a choice", suggestion(text, choices))
        return text.strip().lower()

    return parse


@dataclass(frozen=True)
class Options:
    """The options of every build."""

    root: Path = option(
        "DIR",
        "The tree to work in (default: the project that holds this folder)",
        Path,
        in_config=False,
    )
    output_dir: Path | None = option("DIR", "Where artifacts go", Path)
    work_dir: Path | None = option(
        "DIR", "Where work folders go", Path, env=("KERNSMITH_WORK_DIR",)
    )
    arch: str | None = option(
        "LIST",
        "GPU targets, in any spelling",
        env=("TORCH_CUDA_ARCH_LIST", "CUDAARCHS"),
        repeats=True,
    )
    cuda_home: Path | None = option(
        "DIR", "The CUDA toolkit to use", Path, env=("CUDA_HOME", "CUDA_PATH")
    )
    cuda_version: Version | None = option(
        "X.Y",
        "The CUDA version required: found, else downloaded",
        Version.parse,
        env=("CUDA_VERSION",),
    )
    python: str | Path | None = option(
        "PATH",
        "The Python that will import the result: a path, a virtualenv or a version",
        program,
        env=("VIRTUAL_ENV",),
    )
    torch: Version | None = option(
        "X.Y", "Build against this torch from PyPI, not the target Python's", Version.parse
    )
    jobs: int | None = option(
        "N",
        "Compilers at once (default: what cores and memory allow)",
        count,
        env=("MAX_JOBS", "PARALLEL_LEVEL", "CMAKE_BUILD_PARALLEL_LEVEL"),
    )
    nvcc_threads: int | None = option(
        "N",
        "Archs that one nvcc compiles at once (default: sized with the jobs)",
        count,
        env=("NVCC_THREADS", "FLASHINFER_NVCC_THREADS"),
    )
    cache: str = option(
        "KIND",
        "Compiler cache: auto, ccache, sccache or none",
        one_of("auto", "ccache", "sccache", "none"),
        "auto",
        env=("KERNSMITH_CACHE",),
    )
    headers: str = option(
        "KIND",
        "lean compiles only the parts of torch's umbrella headers that a file uses; full, all",
        one_of("lean", "full"),
        "lean",
        env=("KERNSMITH_HEADERS",),
    )
    workarounds: bool = switch("Work around known kinds of breakage, and say so", default=True)
    compress: bool = switch("Compress GPU code harder; takes CUDA 12.8, and driver 550 to load")
    provided: tuple[str, ...] = option(
        "NAMES", "Symbols, libraries and modules that the host supplies", names, (), repeats=True
    )
    offline: bool = switch("Download nothing", env=("KERNSMITH_OFFLINE",))
    verbose: bool = switch("Show the tools' output on a terminal too")
    dry_run: bool = switch("Print the settings and commands; change nothing", in_config=False)
    report: Path | None = option("FILE", "Write a JSON report, after a failure too", Path)

    sources: Mapping[str, Source] = field(default_factory=dict)
    config: Mapping[str, Any] = field(default_factory=dict)
    started_in: Path = Path()
    indexes: Any = None  # The package indexes that a requirements file names.

    def from_flag(self, name: str) -> bool:
        """Tell whether an option was given on the command line."""
        return self.sources[name].kind == "flag"

    def is_given(self, name: str) -> bool:
        """Tell whether an option was given at all."""
        return self.sources[name].kind != "default"


AnyOptions = TypeVar("AnyOptions", bound=Options)


def declared(options: type[Options]) -> dict[str, Option]:
    """Return the declaration of each option of a build, by its name."""
    fields = dataclasses.fields(options)
    return {field.name: field.metadata["option"] for field in fields if field.metadata}


def dashed(name: str) -> str:
    """Spell an option's name as its flag and its key do."""
    return name.replace("_", "-")


def config_keys(options: type[Options]) -> set[str]:
    """Return the keys that a build's table in pyproject.toml may hold."""
    return {dashed(name) for name, spec in declared(options).items() if spec.in_config}


def read_config(root: Path, builds: Mapping[str, type[Options]]) -> config.Table:
    """Read `[tool.kernsmith]`, and check every key, those of the other builds too."""
    known = {*config_keys(Options), "targets", "matrix", "projects", *map(dashed, builds)}
    settings = config.table(config.load(root), "tool.kernsmith", known)
    for build, options in builds.items():
        own = settings.get(dashed(build), {})
        settings[dashed(build)] = config.table(own, f"tool.kernsmith.{build}", config_keys(options))
    return settings


def find_root(flag: str | Path | None, cwd: Path) -> Path:
    """Return the tree to work in: the one that --root names, or the project that holds `cwd`."""
    if flag is None:
        return config.find_root(cwd)
    if not (root := absolute(Path(flag), cwd)).is_dir():
        raise SettingError(f"--root {root} is not a folder", "Name the tree to build.")
    return root


def absolute(path: Path, base: Path) -> Path:
    """Make a path absolute, with ~ expanded."""
    # Links stay unresolved: a virtualenv's python is one.
    return Path(os.path.abspath(base / os.path.expanduser(path)))


@dataclass(frozen=True)
class Request:
    """What a front door was asked for."""

    flags: Mapping[str, Any]
    cwd: Path  # Where the user stands. Paths in flags and variables start here.
    project: Path | None = None  # Where to look for the root, if not there.
    defaults: Mapping[str, Any] = field(default_factory=dict)
    session: Path | None = None  # The virtualenv of the nox session, if there is one.
    only_prepares: bool = False  # As under nox's --install-only.

    @property
    def root(self) -> Path:
        """The tree to work in."""
        if self.flags.get("root") is None and self.project:
            return find_root(self.defaults.get("root"), self.project)
        return find_root(self.flags.get("root"), self.cwd)


class Offer(NamedTuple):
    """One value for a setting, before it is parsed."""

    raw: Any
    source: Source
    base: Path  # Where its relative paths start.


def resolve(
    build: str, options: type[AnyOptions], request: Request, builds: Mapping[str, type[Options]]
) -> AnyOptions:
    """Settle each option: a flag beats a variable, then comes pyproject.toml, then the default."""
    root = request.root
    settings = read_config(root, builds)
    values: dict[str, Any] = {}
    sources = dict.fromkeys(declared(options), DEFAULT)
    for name, spec in declared(options).items():
        if offer := next(_offers(build, name, spec, request, settings, root), None):
            sources[name] = offer.source
            values[name] = _parse(spec, offer)
    values["root"] = root
    return options(**values, sources=sources, config=settings, started_in=request.cwd)


def report_path(build: str, request: Request) -> Path | None:
    """Settle --report alone, so that a run with other wrong settings still replaces the report."""
    spec = declared(Options)["report"]
    root = request.cwd
    settings = {}
    with suppress(SettingError):
        root = request.root
        settings = {dashed(key): value for key, value in config.load(root).items()}
    with suppress(SettingError, AttributeError):
        for offer in _offers(build, "report", spec, request, settings, root):
            return Path(_parse(spec, offer))
    return None


def _offers(
    build: str, name: str, spec: Option, request: Request, settings: config.Table, root: Path
) -> Iterator[Offer]:
    """Yield each value that is given for one setting, the strongest first."""
    key = dashed(name)
    flag = request.flags.get(name)
    if flag not in (None, []):
        typed = f"--no-{key}" if flag is False else f"--{key}"
        yield Offer(flag, Source("flag", typed), request.cwd)
    for variable_name in spec.env:
        if os.environ.get(variable_name, "").strip():
            yield Offer(os.environ[variable_name], variable(variable_name), request.cwd)
    tables = {f"tool.kernsmith.{build}": settings.get(dashed(build), {})}
    if name in declared(Options):  # Another key there may be a build's table, as `install` is.
        tables["tool.kernsmith"] = settings
    for where, table in tables.items():
        value = table.get(key)
        if value is None:
            continue
        if spec.metavar or not isinstance(value, bool):
            items = config.strings(table, key, where)
            value = as_typed(spec, items if isinstance(value, list) else items[0])
        yield Offer(value, Source("config", f"{key} in [{where}]"), root)
    if request.defaults.get(name) is not None:
        yield Offer(request.defaults[name], Source("config", f"the keyword {name}"), root)


def as_typed(spec: Option, value: Any) -> Any:
    """Return a value from TOML or Python as its flag would have it. A list's item is one argument."""
    if not isinstance(value, list | tuple):
        return value
    return [shlex.join(map(str, value))] if spec.parse is words else [*map(str, value)]


def from_keywords(options: type[Options], keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Turn the API's keywords into flags."""
    known = declared(options)
    for name in keywords.keys() - known.keys():
        raise SettingError(f"there is no option {name!r}", suggestion(name, known))
    return {name: as_typed(known[name], value) for name, value in keywords.items()}


def _parse(spec: Option, offer: Offer) -> Any:
    items = offer.raw if isinstance(offer.raw, list) else [str(offer.raw)]
    with origin(offer.source):
        if len(items) != 1 and not spec.repeats:
            raise SettingError(f"{len(items)} values are given", "Give one.")
        if not "".join(items).strip() and spec.parse is not words:
            raise SettingError("the value is empty", "Give a value, or leave the setting out.")
        if spec.is_list:
            return tuple(_located(spec.parse(item), offer.base) for item in items)
        value = spec.parse(" ".join(items))
    if spec.env_negated and offer.source.kind == "variable":
        return not value
    return _located(value, offer.base)


def _located(value: Any, base: Path) -> Any:
    return absolute(value, base) if isinstance(value, Path) else value
