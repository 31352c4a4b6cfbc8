"""Run someone else's build first with its slow compiles put off, and then those all together.

launcher/rehearsal.py has the launcher's side, and says why.
"""

import os
from collections.abc import Sequence
from pathlib import Path

from kernsmith.compile.history import History
from kernsmith.compile.launcher.protocol import UMBRELLAS, JournalEntry, Settings
from kernsmith.compile.launcher_setup import Launcher
from kernsmith.compile.postponed import PostponedCompile, restored_folders
from kernsmith.compile.run import Compilation, run_compilation
from kernsmith.core.fingerprint import Memo
from kernsmith.core.runtime import machine, process, storage
from kernsmith.toolchain.environment import BuildEnvironment
from kernsmith.toolchain.tools import ninja


class Rehearsal:
    """The rehearsal of one build."""

    def __init__(self, environment: BuildEnvironment) -> None:
        self.environment = environment
        self.launcher = Launcher(environment)
        tools = environment.toolchain
        self._has_built = Memo(
            self.launcher.path / "built.memo", environment.identity, tools.arch_names
        )

    def set_up(self, settings: Settings, project: Path, *, checks_only: bool) -> None:
        """Change the launcher's settings so that it puts off the project's slow compiles."""
        environment = self.environment
        placeholder = self.launcher.path / "placeholder.o"
        storage.emptied(Path(self.launcher.folder.postponed))
        if not placeholder.exists():
            compiler = process.program(environment.toolchain.cc.path)
            process.ask(compiler["-c", "-fPIC", "-x", "c", os.devnull, "-o", placeholder])
        if environment.torch:
            self._write_empty_umbrellas()
        settings.placeholder = str(placeholder)
        settings.project_folders = [f"{path.resolve()}/" for path in (environment.work, project)]
        settings.checks_only = checks_only
        if self._has_built.recall():
            settings.unrehearsed = environment.options.jobs or machine.resources().cores

    def _write_empty_umbrellas(self) -> None:
        """Write umbrellas that give a source only the macros which it is likely to test."""
        for name in UMBRELLAS:
            text = "#include <c10/macros/Macros.h>\n#include <torch/version.h>\n"
            if name in ("torch/extension.h", "torch/python.h"):
                text += "#include <Python.h>\n"
            storage.write(Path(self.launcher.folder.empty_umbrellas, name), text)

    def postponed(self) -> list[JournalEntry]:
        """Return the compiles that the launcher has put off."""
        entries = {
            entry.stem: entry for entry in self.launcher.journal() if entry.verb == "compile"
        }
        return [
            entry for entry in entries.values() if entry.how == "postponed" and not entry.status
        ]

    def found_a_fault(self) -> bool:
        """Tell whether a failed rehearsal failed as the real build would, and not on a placeholder."""
        journal = self.launcher.journal()
        return not self.postponed() or any(
            entry.status for entry in journal[-machine.resources().cores :]
        )

    def compile_postponed(self, settings: Settings, gib_each: float, *, is_quiet: bool) -> None:
        """Compile what was put off, and remove whatever was made from placeholders.

        A compile whose files the build has since deleted or rewritten is left to the real run.
        """
        journal = self.launcher.journal()
        postponed = self.postponed()
        saved = {entry.stem: PostponedCompile(self._saved_command(entry)) for entry in postponed}
        # The real run may take another temporary folder, and then only a cache has the objects.
        may_restore = settings.cache_kind != "none"
        entries = [
            entry for entry in postponed if saved[entry.stem].can_resume(may_restore=may_restore)
        ]
        if entries:
            with restored_folders([saved[entry.stem] for entry in entries]):
                self._compile(entries, settings, gib_each, is_quiet=is_quiet)
        for entry in journal:
            if entry.how == "postponed":
                Path(entry.cwd, entry.output).unlink(missing_ok=True)

    def _saved_command(self, entry: JournalEntry) -> str:
        return f"{self.launcher.folder.postponed}/{os.path.basename(entry.stem)}"

    def _compile(
        self,
        entries: Sequence[JournalEntry],
        settings: Settings,
        gib_each: float,
        *,
        is_quiet: bool,
    ) -> None:
        environment = self.environment
        ninja_file = self.launcher.path / "postponed/build.ninja"
        ninja.write(ninja_file, self._edges(entries))
        command = environment.venv.program("ninja")["-f", ninja_file].with_cwd(ninja_file.parent)
        job = Compilation(
            name=f"Compile {len(entries)} file(s)",
            command=lambda count: command["-j", count],
            settings=settings,
            gib_each=gib_each,
            cuda_files=sum(entry.sources[0].endswith(".cu") for entry in entries),
            outputs=[entry.output for entry in entries],
            is_quiet=is_quiet,
        )
        run_compilation(environment, job)

    def _edges(self, entries: Sequence[JournalEntry]) -> list[ninja.Edge]:
        """Return the longest compiles first. Two that write one object take turns."""
        history = History(self.launcher.path)

        def expected_cost(entry: JournalEntry) -> tuple[float, bool, int]:
            source = Path(entry.cwd, entry.sources[0])
            return history.seconds(entry.output), source.suffix == ".cu", source.stat().st_size

        edges = []
        last_writer: dict[Path, str] = {}
        for entry in sorted(entries, key=expected_cost, reverse=True):
            name = os.path.basename(entry.stem)
            command = self.launcher.command(target="postponed")
            command = command["--postponed", self._saved_command(entry)]
            output = Path(entry.cwd, entry.output)
            after = [last_writer[output]] if output in last_writer else []
            last_writer[output] = f"{name}.done"
            edges.append(ninja.Edge(entry.sources[0], command, f"{name}.done", after))
        return edges

    def add_to_journal(self, rehearsed: Sequence[JournalEntry]) -> None:
        """Journal again what the rehearsal made for real, and the second run had no need to."""
        made_again = {entry.stem for entry in self.launcher.journal()}
        for entry in rehearsed:
            is_real = entry.how != "postponed" and not entry.status
            if is_real and entry.stem not in made_again and Path(entry.cwd, entry.output).exists():
                self.launcher.folder.append_to_journal(entry)

    def succeeded(self) -> None:
        """Note that these tools have built the project, so that a small edit needs no rehearsal."""
        self._has_built.remember()
