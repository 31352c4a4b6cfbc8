"""The virtualenv of a build. What a user has put in it stays: it is never wiped."""

import os
import re
import shlex
import shutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from kernsmith.core.arch import Version
from kernsmith.core.fingerprint import Inputs, Memo
from kernsmith.core.runtime import process, storage
from kernsmith.core.runtime.process import Command
from kernsmith.core.runtime.runner import Runner
from kernsmith.core.settings.projects import normal_name
from kernsmith.toolchain.python import clean_site, releases, requirements
from kernsmith.toolchain.python.interpreter import Python
from kernsmith.toolchain.tools.uv import Uv

_OWN_VERSION = Version(*sys.version_info[:2])
# Under these arguments, no dependency brings or replaces a torch. uv splits a plain path at spaces.
LEAVE_TORCH = ("--excludes", Path(__file__).with_name("leave-torch.txt").as_uri())


@dataclass(frozen=True)
class VenvContents:
    """What a virtualenv is to hold."""

    needs: Sequence[str] = ()
    optional: Sequence[str] = ()  # Installed if they can be had.
    borrowed_sites: Sequence[str] = ()  # Another Python's folders, used whole and where they lie.
    borrows_torch: bool = False  # Only the base Python's torch and what that needs, by links.
    leaves_torch: bool = False  # No requirement may bring a torch.
    pins: Sequence[str] = ()  # These too, and they say which release of the others to take.
    # What `Venv.resolve` has found. Without it, the releases of the first day stay for good.
    releases: Mapping[str, str] = field(default_factory=dict)


@dataclass
class _Additions:
    """The packages that kernsmith has installed in a virtualenv, and so may remove."""

    added: list[str] = field(default_factory=list)
    releases: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Venv:
    """A virtualenv, which may have yet to be made."""

    path: Path
    version: Version
    uv: Uv
    base: Python | None = None  # The Python that it is made from, if not kernsmith's own.
    is_ours: bool = True  # A session's is not: nothing is ever taken out of that.

    @classmethod
    def choose(cls, work: Path, uv: Uv, base: Python | None, session: Path | None = None) -> "Venv":
        """Return the session's virtualenv if it has the right Python, else one in `work`."""
        session_version = session and _version_of(session)
        if session and session_version and (not base or base.version == session_version):
            return cls(session, session_version, uv, base, is_ours=False)
        existing = _version_of(work / "venv")
        version = base.version if base else existing or _OWN_VERSION
        name = "venv" if existing in (None, version) else f"venv{version}"
        return cls(work / name, version, uv, base)

    @property
    def python(self) -> Path:
        return self.path / "bin/python"

    @property
    def packages(self) -> Path:
        usual = self.path / f"lib/python{self.version}/site-packages"
        return next(self.path.glob("lib/python*/site-packages"), usual)

    @property
    def is_base(self) -> bool:
        """Whether the Python that the build is for is this virtualenv's own."""
        return bool(self.base and self.base.executable.is_relative_to(self.path))

    def program(self, name: str) -> Command:
        """Return a program from this virtualenv or, offline, from the machine."""
        own = self.path / "bin" / name
        return process.program(own) if own.exists() else process.own_program(name)

    def installed(self) -> set[str]:
        """Return NAME-VERSION for each package in it."""
        return {info.stem for info in self.packages.glob("*.dist-info")}

    def create(self, runner: Runner) -> None:
        """Make it, with no packages."""
        create = self.uv.command["venv", "--quiet", "--no-project", "--allow-existing", "--python"]
        interpreter = self.base.executable if self.base else sys.executable
        runner.run("Create the virtualenv", create[interpreter, self.path])

    def resolve(self, contents: VenvContents) -> dict[str, str]:
        """Return the release of each package that it would hold, if it were made and filled today.

        What a user has put in it stays. If uv can't tell, the answer is what it holds now.
        """
        needs = list(contents.needs)
        optional = list(contents.optional)
        borrowed = {}
        if self.uv.offline:
            for need in map(requirements.parse, [*needs, *optional]):
                if package := requirements.find_installed(need, contents.borrowed_sites):
                    borrowed[normal_name(need.name)] = package.version
            needs = _absent(needs, contents.borrowed_sites)
            optional = _absent(optional, contents.borrowed_sites)
        # Which ninja runs a command makes no difference, and asking would slow every no-op.
        if {*needs, *optional} <= {"ninja"}:
            return borrowed
        python = self.base.executable if self.base else sys.executable
        compile = self.uv.pip("compile")["--python", python]
        if contents.leaves_torch:
            compile = compile[LEAVE_TORCH]
        pins = _absent(contents.pins, contents.borrowed_sites) if self.uv.offline else contents.pins
        tried = dict.fromkeys([(*optional, *pins), (*pins,), (*optional,), ()])
        answers = (releases.resolve(compile, [*needs, *more], self.version) for more in tried)
        found = next((answer for answer in answers if answer is not None), None)
        if found is None:
            return self._additions().releases
        users = dict(package.rsplit("-", 1) for package in self.installed() - self._added())
        kept = {normal_name(name): version for name, version in users.items()}
        found = {name: kept.get(name, found[name]) for name in found if name != "ninja"}
        return borrowed | found

    def fill(self, runner: Runner, contents: VenvContents) -> list[str]:
        """Make it hold these contents in place of the last ones. Return the optional that fail."""
        torch = self.base.torch if self.base and contents.borrows_torch else None
        memo = Memo(
            self.path / ".kernsmith-contents", contents, torch, self.uv.offline, self.uv.own_indexes
        )
        remembered = memo.recall()
        if remembered and self.python.exists() and self._added() <= self.installed():
            return list(remembered.result["unmet"])

        with runner.section("Prepare the virtualenv"):
            runner.do(memo.forget)
            runner.do(storage.remove, self.path / ".kernsmith-more")
            if self.is_ours and not self.is_base:
                self._create_or_empty(runner)
            runner.do(self._borrow, contents)
            unmet = self._install(runner, contents)
            inputs = Inputs([torch.folder / "version.py"] if torch else [])
            runner.do(memo.remember, inputs, unmet=unmet)
        return unmet

    def add(self, runner: Runner, contents: VenvContents) -> None:
        """Install more, beside what `fill` has put in, until the next change of that."""
        memo = Memo(self.path / ".kernsmith-more" / storage.digest(contents.needs), contents)
        if not memo.recall():
            self._install(runner, contents)
            runner.do(memo.remember)

    @contextmanager
    def noting_additions(self, runner: Runner) -> Iterator[None]:
        """Count what a build's own pip installs in the block as ours, so that the next build lacks it."""
        before = self.installed()
        try:
            yield
        finally:
            after = self.installed()
            if self.is_ours and (theirs := after - before - self._added()):
                additions = replace(self._additions(), added=sorted(self._added() | theirs))
                runner.do(storage.write_json, self.path / storage.COMPLETE, asdict(additions))
                runner.do(storage.remove, self.path / ".kernsmith-contents")

    def _additions(self) -> _Additions:
        stored = storage.read_json(self.path / storage.COMPLETE)
        return _Additions(stored.get("added", []), stored.get("releases", {}))

    def _added(self) -> set[str]:
        return set(self._additions().added)

    def _has_added(self, name: str) -> bool:
        return any(normal_name(package.rpartition("-")[0]) == name for package in self._added())

    def _create_or_empty(self, runner: Runner) -> None:
        if not self.python.exists():
            self.create(runner)
        names = sorted(package.rpartition("-")[0] for package in self._added() & self.installed())
        if names:
            uninstall = self.uv.command["pip", "uninstall", "--python", self.python]
            runner.run("Remove the earlier requirements", uninstall[names])

    def _borrow(self, contents: VenvContents) -> None:
        """Make other Pythons' packages importable, after this one's own."""
        sites = list(contents.borrowed_sites)
        if contents.borrows_torch and self.base and self.base.torch:
            links = storage.emptied(self.path / "borrowed")
            own = [self.base.torch.folder.parent, *map(Path, self.base.sites)]
            clean_site.link_requirements(["torch"], self.base, own, links)
            clean_site.link(self.base.torch.folder, links / "torch")
            sites.insert(0, str(links))
        write_path_file(self.packages / "kernsmith-borrowed.pth", [] if self.is_base else sites)

    def _install(self, runner: Runner, contents: VenvContents) -> list[str]:
        needs = sorted(set(contents.needs))
        optional = [*contents.pins, *contents.optional]
        if self.uv.offline:
            needs = _absent(needs, contents.borrowed_sites)
            optional = _absent(optional, contents.borrowed_sites)
        install = self.uv.pip("install")["--python", self.python]
        if contents.leaves_torch:
            install = install[LEAVE_TORCH]
        # What only our own wheel meets can't be resolved without that.
        ours = [pin for pin in optional if "@" in pin]
        granted = runner.do(_those_that_resolve, install["--dry-run", "--", needs, ours], optional)
        granted = optional if granted is None else granted

        earlier = self._additions().releases
        for name, release in contents.releases.items():
            if earlier.get(name, release) != release and self._has_added(name):
                install = install["--upgrade-package", name, "--reinstall-package", name]
        before = self.installed()
        if needs or granted:
            runner.run("Install the build requirements", install["--", needs, granted])
        after = self.installed()
        additions = _Additions(
            sorted((self._added() & after) | (after - before)), earlier | dict(contents.releases)
        )
        runner.do(storage.write_json, self.path / storage.COMPLETE, asdict(additions))
        return [text for text in optional if text not in (*granted, *contents.pins)]


def write_path_file(path: Path, sites: Sequence[str]) -> None:
    """Write a .pth file that has a Python import from these folders, and read their own .pth files."""
    lines = [f"import site; site.addsitedir({site!a})\n" for site in sites]
    storage.write(path, "".join(lines))


def activated(folders: Sequence[Path], *first: Path) -> dict[str, str]:
    """Return the variables that put folders of programs on PATH, after those in `first`.

    The first of `folders` holds the Python. If that is a virtualenv's, it becomes the active one.
    """
    path = [*first, *folders, os.environ.get("PATH", os.defpath), Path(sys.executable).parent]
    home = folders[0].parent
    is_virtual = folders[0].name == "bin"
    return {"VIRTUAL_ENV": str(home) if is_virtual else "", "PATH": os.pathsep.join(map(str, path))}


def programs_of(runner: Runner, python: Python, scripts: Path) -> Path:
    """Return a folder in which `python` and `python3` run this Python.

    For one outside a virtualenv that is `scripts`: its own folder may hold any program, and another
    `python3`.
    """
    folder = python.executable.parent
    if (folder.parent / "pyvenv.cfg").exists():
        return folder
    text = f'#!/bin/sh\nexec {shlex.quote(str(python.executable))} "$@"\n'
    for name in ("python", "python3"):
        runner.do(storage.write, scripts / name, text, 0o755)
    return scripts


def _version_of(venv: Path) -> Version | None:
    config = venv / "pyvenv.cfg"
    text = config.read_text(errors="replace") if config.exists() else ""
    stated = re.search(r"^version\w* *= *(\d+\.\d+)", text, re.M)
    return Version.parse(stated[1]) if stated else None


def _those_that_resolve(dry_install: Command, optional: list[str]) -> list[str]:
    if not optional or not process.capture(dry_install[optional]).status:
        return optional
    granted: list[str] = []
    for text in optional:
        if not process.capture(dry_install[granted, text]).status:
            granted.append(text)
    return granted


def _absent(needs: Sequence[str], sites: Sequence[str]) -> list[str]:
    """Return the requirements that neither these folders nor the machine's programs meet."""
    programs = [name for name in ("ninja", "cmake") if shutil.which(str(process.own_program(name)))]
    return [
        text
        for text in needs
        if requirements.name_of(text) not in programs
        and not requirements.find_installed(requirements.parse(text), sites)
    ]
