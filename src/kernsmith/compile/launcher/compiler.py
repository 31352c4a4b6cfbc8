"""Really compile one source: with lean headers where that is safe, and with a fix if it needs one."""

import os
import re
from collections.abc import Callable

from kernsmith.compile.launcher import logs, preview, spawn
from kernsmith.compile.launcher.command import OBJECT, CompilerCommand
from kernsmith.compile.launcher.protocol import FULL, LEAN, LauncherSettings
from kernsmith.compile.launcher.slots import Slots
from kernsmith.compile.launcher.step import Step
from kernsmith.core import fingerprint

TYPE_CHECKING = False
if TYPE_CHECKING:
    from kernsmith.compile.launcher.lean.compiling import LeanCompile

_ANY_INCLUDE = re.compile(rb'^[ \t]*#[ \t]*include[ \t]*[<"]([^>"\n]+)', re.M)


class SourceCompile:
    """One source's compile, whose output goes to `log`. Only the last attempt's is left there."""

    def __init__(
        self, step: Step, settings: LauncherSettings, log: str, stop_file: str = ""
    ) -> None:
        self.step = step
        self.settings = settings
        self.log = log
        self.stop_file = stop_file
        self.prefix: list[str] = []  # A cache that takes the final command, as sccache does.
        self.env: dict[str, str] = {}
        self.peak = 0
        self._slots = Slots(settings.compile_slots, settings.jobs, settings.memory)
        self.tags: list[str] = []  # Which headers it took, and the name of each fix.
        # What earlier compiles of this source have shown, whatever has been edited since.
        source = os.path.abspath(step.command.sources[0]) if step.command.sources else ""
        self._needs_full = f"{step.folder.steps}/{fingerprint.digest(source, step.identity)}.full"

    def run(self, argv: list[str]) -> int:
        """Compile, and return the exit status."""
        fixes: dict[str, list[str]] = {}
        may_be_lean = True
        while True:
            fixed = [*argv, *(flag for flags in fixes.values() for flag in flags)]
            lean, status = self._compile(fixed, may_be_lean=may_be_lean)
            if not status and lean and not lean.complete_depfile():
                may_be_lean = False
                continue
            if not status or not self._is_sources_fault(status):
                break
            found = preview.fixes_for(self.step, self.settings, self.log)
            if not found.keys() <= fixes.keys():
                fixes |= found
            elif lean:
                may_be_lean = False
            else:
                break
        if not status and not may_be_lean:
            spawn.write(self._needs_full, b"it doesn't compile with lean headers")
            self.tags = [FULL]
        self.tags += fixes
        return status

    def _is_sources_fault(self, status: int) -> bool:
        is_stopped = self.stop_file and os.path.exists(self.stop_file)
        return status < 128 and not is_stopped and b"Killed" not in logs.excerpt(self.log)

    def _compile(self, argv: list[str], *, may_be_lean: bool) -> tuple["LeanCompile | None", int]:
        """Return the lean compile, if there has been one, and the exit status."""
        lean = self._lean_compile(argv) if may_be_lean else None
        if lean:
            from kernsmith.compile.launcher.lean.shims import NeedsFullHeaders

            try:
                status = lean.run(self._spawn, self.log)
            except NeedsFullHeaders as reason:
                spawn.write(f"{self.step.stem}.why-full", os.fsencode(str(reason)))
            else:
                self.tags = [] if status is None else [LEAN]
                if status is not None:
                    return lean, status
        return None, self._spawn(argv)

    def _spawn(self, argv: list[str], is_obsolete: Callable[[], bool] | None = None) -> int:
        reasons = list(filter(None, [is_obsolete, spawn.once_there(self.stop_file)]))

        def must_stop() -> bool:
            return any(reason() for reason in reasons)

        ended = None
        if self.step.command.is_nvcc and self.settings.jobs > 1 and not self.prefix:
            from kernsmith.compile.launcher import nvcc_stages

            threads = self.settings.threads
            ended = nvcc_stages.compile(argv, self.log, self._slots, threads, must_stop)
        command = [*self.prefix, *argv]
        ended = ended or spawn.spawn(command, self.env, self.log, must_stop if reasons else None)
        status, self.peak = ended
        return status

    def _lean_compile(self, argv: list[str]) -> "LeanCompile | None":
        command = CompilerCommand(argv)
        self.tags = []
        if not self.settings.lean_headers or self.step.command.mode != OBJECT or command.is_c:
            return None
        folders = command.include_folders()
        torch = _holder(folders, "torch/extension.h", "ATen")
        if not torch or not _mentions_torch(
            command, [f for f in folders if not f.startswith(torch)]
        ):
            return None
        self.tags = [FULL]
        is_clang_cuda = command.is_cuda and not command.is_nvcc  # Its -E prints every pass.
        if os.path.exists(self._needs_full) or is_clang_cuda or _has_precompiled(command, folders):
            return None
        from kernsmith.compile.launcher.lean.compiling import LeanCompile
        from kernsmith.compile.launcher.lean.selection import Roots

        roots = Roots(torch, _holder(folders, "Python.h"), self.step.search_path)
        return LeanCompile(self.step, command, roots, self._slots, self.settings.header_index)


def _holder(folders: list[str], *names: str) -> str:
    """Return the first folder that holds all these names, or ""."""
    for folder in folders:
        if all(os.path.exists(f"{folder}/{name}") for name in names):
            return folder
    return ""


def _mentions_torch(command: CompilerCommand, folders: list[str]) -> bool:
    """Follow the project's own includes, to spare other sources the cost of preprocessing."""
    pending = [*command.sources, *command.values("-include")]
    seen = set(pending)
    for path in pending:
        for name in map(os.fsdecode, _ANY_INCLUDE.findall(spawn.read(path))):
            if name.startswith(("torch/", "ATen/")):
                return True
            holder = _holder([os.path.dirname(path) or ".", *folders], name)
            found = os.path.normpath(f"{holder}/{name}")
            if holder and found not in seen and os.path.isfile(found):
                seen.add(found)
                pending.append(found)
    return False


def _has_precompiled(command: CompilerCommand, folders: list[str]) -> bool:
    """Tell whether the full headers are there precompiled, by the project or by --pch."""
    forced = [f"{path}.gch" for path in command.values("-include")]
    has_own = command.has("-include-pch") or any(map(os.path.exists, forced))
    return has_own or bool(_holder(folders, "torch/extension.h.gch"))
