"""Really compile one source: with lean headers where that is safe, and with a fix if it needs one."""

import os
import re

from kernsmith.compile.launcher import slots, source_fixes, spawn
from kernsmith.compile.launcher.command import OBJECT, CompilerCommand
from kernsmith.compile.launcher.protocol import FULL, LEAN, Settings
from kernsmith.compile.launcher.step import Step
from kernsmith.core import fingerprint
from kernsmith.core.compilers import parse_depfile

TYPE_CHECKING = False
if TYPE_CHECKING:
    from kernsmith.compile.launcher.lean.shims import LeanHeaders

_ANY_INCLUDE = re.compile(rb'^[ \t]*#[ \t]*include[ \t]*[<"]([^>"\n]+)', re.M)


class Compile:
    """One source's compile, whose output goes to `log`. Only the last attempt's is left there."""

    def __init__(self, step: Step, settings: Settings, log: str, stop_file: str = "") -> None:
        self.step = step
        self.settings = settings
        self.log = log
        self.stop_file = stop_file
        self.prefix: list[str] = []  # A cache that takes the final command, as sccache does.
        self.env: dict[str, str] = {}
        self.peak = 0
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
            lean = self._lean_headers(fixed) if may_be_lean else None
            status = self._compile_lean(lean, fixed) if lean else self._spawn(fixed)
            if not status and lean and not self._complete_depfile(lean):
                may_be_lean = False
                continue
            if not status or not self._is_sources_fault(status):
                break
            found = (
                source_fixes.for_errors(spawn.excerpt(self.log))
                if self.settings.fixes_sources
                else {}
            )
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
        return status < 128 and not is_stopped and b"Killed" not in spawn.excerpt(self.log)

    def _spawn(self, argv: list[str]) -> int:
        status, self.peak = spawn.spawn([*self.prefix, *argv], self.env, self.log, self.stop_file)
        return status

    def _compile_lean(self, lean: "LeanHeaders", argv: list[str]) -> int:
        """Compile, unless this run has made the same object already.

        A project that builds a module for the CPU and one for the GPU compiles many files twice,
        with defines that those files never read.
        """
        command = CompilerCommand(argv)
        # A define can shape these objects and leave the preprocessed text as it is.
        hides_defines = command.is_cuda or lean.is_for_clang or command.has("-g3", "-ggdb3")
        if hides_defines or command.has_side_outputs:
            return self._spawn(lean.applied_to(argv))
        flags = command.without("-D", "-U", "-I", "-o", "-MF", "-MT")
        # Extensions that compile together each have a folder of their own.
        reads_cwd = lean.embeds_files or any(re.match("-g|-fprofile|@", word) for word in flags)
        key = fingerprint.digest(lean.digest, flags, reads_cwd and self.step.cwd)
        twin = f"{self.step.folder.twins}/{key}"
        lock = slots.wait_for_lock(f"{twin}.lock")
        try:
            return self._compile_once(lean, command, twin)
        finally:
            os.close(lock)

    def _compile_once(self, lean: "LeanHeaders", command: CompilerCommand, twin: str) -> int:
        if made := fingerprint.load(twin):
            spawn.write(command.output, made["object"])
            spawn.write(self.log, made["log"])
            self._write_depfile(command.value("-MT") or command.output, made["read"])
            return 0
        status = self._spawn(lean.applied_to(command.argv))
        if not status:
            read = parse_depfile(os.fsdecode(spawn.read(self.step.depfile)))
            made = {"object": spawn.read(command.output), "log": spawn.excerpt(self.log)}
            fingerprint.save(twin, {**made, "read": lean.without_shims(read)})
        return status

    def _lean_headers(self, argv: list[str]) -> "LeanHeaders | None":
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
        from kernsmith.compile.launcher.lean import shims
        from kernsmith.compile.launcher.lean.selection import Roots

        roots = Roots(torch, _holder(folders, "Python.h"), self.step.search_path)
        headers = shims.prepare(command, roots, f"{self.step.stem}.lean")
        if isinstance(headers, str):
            spawn.write(f"{self.step.stem}.why-full", os.fsencode(headers))
            self.tags = [FULL] if headers else []
            return None
        self.tags = [LEAN]
        return headers

    def _complete_depfile(self, lean: "LeanHeaders") -> bool:
        """Make the depfile name the real headers, and not the shims. Return False if in doubt."""
        text = os.fsdecode(spawn.read(self.step.depfile))
        inputs = lean.inputs(parse_depfile(text))
        if inputs is None:
            return False
        self._write_depfile(re.split(r"\s*:\s", text, maxsplit=1)[0], inputs)
        return True

    def _write_depfile(self, target: str, inputs: list[str]) -> None:
        escaped = (re.sub(r"([ #])", r"\\\1", path).replace("$", "$$") for path in inputs)
        spawn.write(self.step.depfile, os.fsencode(f"{target}: " + " \\\n ".join(escaped) + "\n"))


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
