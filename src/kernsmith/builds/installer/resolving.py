"""Ask uv what the target lacks, without letting it run any setup.py.

A setup.py that imports torch can't run under uv. So each build that uv tries fails at once, and
kernsmith states that project's metadata instead: nothing at first, and its wheel's once it is built.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from kernsmith.artifacts.binaries.wheelfile import Wheel
from kernsmith.builds.installer.wanted import Wanted
from kernsmith.core.runtime import process, storage
from kernsmith.core.runtime.diagnose import CommandError, Findings
from kernsmith.core.runtime.process import Command
from kernsmith.toolchain.python import installing, requirements
from kernsmith.toolchain.python.interpreter import Python
from kernsmith.toolchain.python.virtualenv import LEAVE_TORCH
from kernsmith.toolchain.tools import pylock
from kernsmith.toolchain.tools.pylock import LockedPackage
from kernsmith.toolchain.tools.uv import Uv

_UNBUILDABLE = re.compile(r"Failed to (?:download and )?build `([\w.-]+)==([^`]+)`")
_ADDITION = re.compile(r"^ \+ ([\w.-]+)(?:==(\S+))?(?: (?:\(from |@ )([^\s)]+))?", re.M)


@dataclass
class Resolver:
    """Resolves one request against one Python."""

    uv: Uv
    python: Python
    wanted: Wanted
    scratch: Path  # For the files through which uv is asked.
    reinstalled: Sequence[str] = ()  # To be resolved as if they weren't installed.
    _stated: dict[tuple[str, str], list[str]] = field(default_factory=dict)

    def learn(self, name: str, version: str, wheel: Wheel) -> None:
        """Take a release's dependencies from the wheel that has been built of it."""
        self._stated[name, version] = wheel.metadata.all("Requires-Dist")

    def lacking(self, more: Sequence[str]) -> list[LockedPackage]:
        """Return what has to be installed, for the request and for `more` requirements."""
        locked = [package for package in self.wanted.locked if not self._has(package)]
        if self.wanted.locked and not self.wanted.requirements:
            return locked  # A lock file is complete.
        pins = [f"{package.name}=={package.version}" for package in self.wanted.locked]
        additions = self._additions([*self.wanted.requirements, *pins, *more])
        direct = [
            LockedPackage(name, version, "", None, (), url, is_editable=False)
            for name, version, url in additions
            if url
        ]
        known = {package.name for package in (*locked, *direct)}
        unknown = [f"{name}=={version}" for name, version, _ in additions if name not in known]
        return [*locked, *direct, *self._files_of(unknown)]

    def _has(self, package: LockedPackage) -> bool:
        need = requirements.parse(f"{package.name}=={package.version}")
        is_installed = requirements.find_installed(need, self.python.sites)
        return bool(is_installed) and package.name not in self.reinstalled

    def _additions(self, needs: Sequence[str]) -> list[tuple[str, str, str]]:
        if not needs:
            return []
        command = installing.install_command(self.uv, self.python)["--dry-run"]
        command = command["-c", self._file("constraints.txt", self.wanted.constraints)]
        if self.python.torch and "torch" not in self.wanted.names:
            command = command[LEAVE_TORCH]
        for name in self.reinstalled:
            command = command["--reinstall-package", name]
        for name in self.wanted.only_binary:
            command = command["--only-binary", name]
        return _ADDITION.findall(self._ask(command["-r", self._file("wanted.txt", needs)]))

    def _files_of(self, pins: Sequence[str]) -> list[LockedPackage]:
        if not pins:
            return []
        command = self.uv.pip("compile")["--no-deps", "--python", self.python.executable]
        storage.remove(self.scratch / "pylock.toml")  # uv would prefer what an earlier one holds.
        self._ask(command[self._file("pins.txt", pins), "-o", self.scratch / "pylock.toml"])
        return pylock.read(self.scratch / "pylock.toml")

    def _file(self, name: str, lines: Sequence[str]) -> str:
        """Write a file for uv, and return its URL: uv splits a plain path at spaces."""
        storage.write(self.scratch / name, "".join(f"{line}\n" for line in lines))
        return (self.scratch / name).as_uri()

    def _ask(self, command: Command) -> str:
        command = command["--build-constraints", self._file("no-builds.txt", ["setuptools<0"])]
        command = command["--color=never", "--config-file", self.scratch / "uv.toml"]
        while True:
            storage.write(self.scratch / "uv.toml", self._stated_metadata())
            answer = process.ask(command.with_env(UV_NO_CONFIG="0", UV_NO_WRAP="1"))
            if not answer.status:
                return answer.err
            release = _UNBUILDABLE.search(answer.err)
            if not release or (release[1], release[2]) in self._stated:
                raise _unresolvable(answer.err)
            self._stated[release[1], release[2]] = []

    def _stated_metadata(self) -> str:
        return "".join(
            f"[[dependency-metadata]]\nname = {json.dumps(name)}\nversion = {json.dumps(version)}\n"
            f"requires-dist = {json.dumps(needs)}\n"
            for (name, version), needs in self._stated.items()
        )


def _unresolvable(output: str) -> CommandError:
    findings = Findings()
    findings.feed(output)
    error = CommandError("the requirements can't be resolved", findings)
    error.details = output.strip()
    error.fix = error.fix or "Correct or loosen the requirements that uv names."
    return error
