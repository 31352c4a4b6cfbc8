"""Put the launcher in front of a build's compilers, and tell it what to do."""

import os
import shlex
import shutil
import sys
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from kernsmith.compile.launcher import protocol
from kernsmith.compile.launcher.protocol import (
    INSIDE,
    JournalEntry,
    LauncherSettings,
    RequestedArch,
)
from kernsmith.compile.launcher.step import StepResult
from kernsmith.core import arch
from kernsmith.core.fingerprint import DiskSnapshot, Inputs, MemoEntry
from kernsmith.core.runtime import process, storage
from kernsmith.core.runtime.process import Command
from kernsmith.toolchain.environment import BuildEnvironment
from kernsmith.toolchain.python.interpreter import Torch

_MAIN = Path(protocol.__file__).with_name("__main__.py")


@dataclass(frozen=True)
class Launcher:
    """kernsmith's side of the launcher, which itself runs as a process in front of each compiler.

    A build takes `settings`, changes them, and hands them to `configure`. It then runs a command with
    the variables from `wrap_compilers`, and reads what happened from `journal`.
    """

    environment: BuildEnvironment
    run: Path | None = None  # As for `protocol.LauncherFolder`.

    @property
    def path(self) -> Path:
        return self.environment.work / "launcher"

    @cached_property
    def folder(self) -> protocol.LauncherFolder:
        return protocol.LauncherFolder(self.path, self.run or "")

    def command(self, identity: str = "", target: str = "") -> Command:
        """Return what goes before a compiler's command. One with no `target` is someone else's."""
        identity = identity or self.environment.identity
        return process.program(sys.executable)["-IS", _MAIN, self.path, identity, target]

    def wrap_compilers(self) -> dict[str, str]:
        """Write the wrappers, and return the variables under which any build runs them."""
        for script, compiler in self._wrappers.items():
            self._write_script(script, compiler)
        variables = self.environment.variables()
        scripts = self.path / "bin"
        return variables | {
            "CC": str(scripts / "cc"),
            "CXX": str(scripts / "c++"),
            "PATH": f"{scripts}:{variables['PATH']}",
        }

    def cmake_defines(self) -> dict[str, str]:
        """Return the defines that catch the compilers which a CMake project names for itself."""
        script = self.path / "launch"
        self._write_script(script)
        languages = ("C", "CXX", "CUDA", "HIP")
        return {f"CMAKE_{language}_COMPILER_LAUNCHER": str(script) for language in languages}

    def wrap_ninja(self, search_path: str) -> dict[str, str]:
        """Write a script in front of the ninja on this PATH, and return the variables to run it."""
        ninja = shutil.which("ninja", path=search_path)
        if not ninja:
            return {}
        front = shlex.join([sys.executable, "-IS", str(_MAIN), "--ninja", str(self.path), ninja])
        folder = self.path / "ninja"
        storage.write(folder / "ninja", f'#!/bin/sh\nexec {front} "$@"\n', 0o755)
        return {"PATH": f"{folder}:{search_path}", protocol.NINJA_WRAPPER: str(folder)}

    @property
    def _wrappers(self) -> dict[Path, Path]:
        return self.environment.toolchain.compilers_to_wrap(self.path / "bin")

    def _write_script(self, path: Path, *compiler: Path) -> None:
        launched = shlex.join(process.argv_of(self.command()[compiler]))
        direct = shlex.join(map(str, compiler))
        text = f'#!/bin/sh\n[ -z "${INSIDE}" ] || exec {direct} "$@"\n'
        text += f'{protocol.UNTRACED}=1 exec {launched} "$@"\n'
        self.environment.runner.do(storage.write, path, text, 0o755)

    @cached_property
    def _links(self) -> dict[Path, Path]:
        """Links to the folders of this Python. Under their names, a compile is the same for any.

        Of a link and its folder, ccache puts the shorter path in its key. So each link must be the
        shorter, and the virtualenv's can't lie with the others.
        """
        environment = self.environment
        folders = {"links/site": environment.sites[0], "links/packages": environment.venv.packages}
        if environment.python:
            folders["links/python"] = environment.python.include
        folders["env"] = environment.venv.path
        return {environment.work / name: folder for name, folder in folders.items()}

    def aliased(self, path: Path) -> Path:
        """Spell a path through the link to its folder, if there is one."""
        for link, folder in self._links.items():
            if path.is_relative_to(folder):
                return link / path.relative_to(folder)
        return path

    def unaliased(self, path: str) -> str:
        """Undo `aliased`, for a record that must stay true when the links lead to another Python."""
        if "/links/" not in path and "/env/" not in path:
            return path
        normal = os.path.normpath(path)
        for link, folder in self._links.items():
            if f"{normal}/".startswith(f"{link}/"):
                return f"{folder}{normal.removeprefix(str(link))}"
        return path

    def link_folders(self) -> None:
        """Make the links that `aliased` spells paths through."""
        for link, folder in self._links.items():
            if not link.is_symlink() or link.readlink() != folder:
                self.wait_for_background()
                link.parent.mkdir(exist_ok=True)
                link.unlink(missing_ok=True)
                link.symlink_to(folder)

    def wait_for_background(self) -> None:
        """Wait for a header that an earlier build left being precompiled."""
        self.path.mkdir(exist_ok=True)
        with self.environment.runner.lock(self.path, "a precompiled header"):
            pass

    def settings(self, base: Path, *, sets_archs: bool = False) -> LauncherSettings:
        """Return settings for one compile at a time. A copy of the tree `base` hits the cache."""
        environment = self.environment
        tools = environment.toolchain
        aliases = {str(script): str(compiler) for script, compiler in self._wrappers.items()}
        for link, folder in self._links.items():
            for spelling in (folder, folder.resolve()):
                aliases.setdefault(str(spelling), str(link))
        return LauncherSettings(
            aliases=aliases,
            wrappers=[*map(str, self._wrappers), str(self.path / "launch")],
            cxx=str(tools.cxx.path),
            torch_standard=environment.torch.standard if environment.torch else "",
            archs=[requested_arch(target) for target in tools.archs] if sets_archs else [],
            nvcc_flags=tools.own_flags(),
            cache_kind=environment.cache.kind,
            cache_program=environment.cache.path,
            cache_env=environment.cache.env(base),
            slots=str(environment.slots or self.path / "slots"),
            jobs=1,
            threads=1,
            memory=0,
            peaks={},
            seconds={},
            usual_peak=0,
            lean_headers=environment.options.headers == "lean",
            python_flags=environment.python.compile_flags if environment.python else [],
        )

    def configure(self, settings: LauncherSettings) -> None:
        """Get the launcher's folder ready for a run, and write the settings there.

        This fills in `settings.header_index`, whose folder a dry run mustn't make.
        """
        for name in (self.folder.failed, self.folder.search_paths, self.folder.shared_objects):
            storage.emptied(Path(name))
        for name in (self.folder.steps, settings.compile_slots, settings.preview_slots):
            Path(name).mkdir(parents=True, exist_ok=True)
        if settings.lean_headers and self.environment.torch:
            settings.header_index = str(self._header_index(self.environment.torch))
        self.link_folders()
        self.folder.write_settings(settings)

    def _header_index(self, torch: Torch) -> Path:
        """Return the file that every build with this torch shares, or else one of this build's."""
        folder = storage.user_cache() / "header-index"
        try:
            storage.claim(folder)
        except OSError:
            folder = self.path
        if not os.access(folder, os.W_OK):
            folder = self.path
        return folder / f"torch-{storage.digest(torch.identity)}"

    def clear_journal(self) -> None:
        storage.write(Path(self.folder.journal), "")

    def journal(self, start: int = 0) -> list[JournalEntry]:
        """Return each compile and link since the journal was cleared."""
        return self.folder.read_journal(start)

    def inputs(self) -> tuple[Inputs, list[JournalEntry]]:
        """Return what the journal's commands have read, and those commands that can't tell."""
        read = Inputs()
        unscanned = []
        for entry in {entry.stem: entry for entry in self.journal()}.values():
            if remembered := MemoEntry.read(f"{entry.stem}.memo"):
                read.update(remembered.inputs)
            elif not entry.status:
                unscanned.append(entry)
        return read, unscanned

    def drop_superseded(self, journal: list[JournalEntry]) -> None:
        """Delete what is kept of earlier commands for the outputs that these have made."""
        current = {os.path.basename(entry.stem) for entry in journal}
        outputs = {stem.partition("-")[0] for stem in current}
        for path in Path(self.folder.steps).iterdir():
            stem = path.name.partition(".")[0]
            if stem not in current and stem.partition("-")[0] in outputs:
                storage.remove(path)

    def drop_stale_outputs(self) -> None:
        """Delete the outputs whose inputs have changed: ninja goes by time stamps alone."""
        disk = DiskSnapshot()
        is_valid: dict[str, bool] = {}
        for path in Path(self.folder.steps).glob("*.memo"):
            if remembered := MemoEntry.read(path):
                output = StepResult(**remembered.result).output
                is_valid[output] = is_valid.get(output, True) and remembered.inputs.are_unchanged(
                    disk
                )
        for output in is_valid:
            if not is_valid[output] and Path(output).is_relative_to(self.environment.work):
                Path(output).unlink(missing_ok=True)


def requested_arch(target: arch.Arch) -> RequestedArch:
    """Describe an arch to the launcher, which is too light to import the arch table."""
    served_by = arch.names_that_run_on(target.number)
    return RequestedArch(name=target.name, cubin=target.cubin, ptx=target.ptx, served_by=served_by)
