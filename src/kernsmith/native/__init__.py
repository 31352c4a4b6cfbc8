"""Declared targets into one ninja graph; then check and publish each library that built."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from kernsmith import artifact, binary, compiling, run, storage
from kernsmith.build import Build
from kernsmith.diagnose import CommandError
from kernsmith.errors import CheckError, KernsmithError
from kernsmith.native.flags import Flags
from kernsmith.native.graph import SHOWN_BYTES, Graph
from kernsmith.native.importing import Importer
from kernsmith.report import Step
from kernsmith.targets import LANGUAGES, TORCH_EXTENSION, Target
from kernsmith.toolchain import check_path

_STARTS_WITH_TORCH = re.compile(
    rb"(?:\s|//[^\n]*\n|/\*(?:[^*]|\*(?!/))*\*/)*#\s*include\s*<torch/extension\.h>"
)


@dataclass
class NativeBuild:
    build: Build
    flags: Flags
    ninja: str
    output_dir: Path
    precompile: bool
    importer: Importer | None  # For torch extensions.

    def run(self, targets: Sequence[Target]) -> None:
        """Build all that can be built. If any target fails, raise an error that names each."""
        failures: dict[str, KernsmithError] = {}
        graph = Graph(self.flags.near(self.build.work))
        for target in targets:
            if missing := [source for source in target.sources if not source.is_file()]:
                problem = f"its source {self.flags.near(missing[0])} is missing"
                failures[target.name] = KernsmithError(
                    problem, "Restore it, or correct the target."
                )
                self.build.warn(f"{target.name} can't be built: {problem}")
            else:
                self._add(graph, target)
        if graph.commands:
            failures |= self._compile(graph, targets)
        if not self.build.dry_run:
            with artifact.Publisher(self.build, self.output_dir) as publisher:
                for target in targets:
                    try:
                        if target.name not in failures:
                            self._publish(publisher, target)
                    except KernsmithError as error:
                        failures[target.name] = error
        if failures:
            raise self._summary([target for target in targets if target.name in failures], failures)

    def _library(self, target: Target) -> Path:
        return self.build.work / "out" / target.name / target.output

    def _stamp(self, name: str, identity: str) -> str:
        """A file that changes with something that no command line shows."""
        path = self.build.work / f"{name}.id"
        if not self.build.dry_run:
            storage.write(path, identity)
        return self.flags.near(path)

    def _add(self, graph: Graph, target: Target) -> None:
        near, toolchain = self.flags.near, self.flags.toolchain
        folder = self._library(target).parent
        stamps = [self._stamp("toolchain", toolchain.identity)]
        if self.flags.torch and target.kind == TORCH_EXTENSION:
            stamps.append(self._stamp("torch", self.flags.torch.identity))
        objects: list[str] = []
        for source in target.sources:
            output = near(folder / f"{source.name}.o")
            if output in objects:
                output = near(folder / f"{source.name}.{storage.digest(near(source))}.o")
            objects.append(output)
            command = self.flags.compile(target, source)
            if source.suffix == ".cu" and toolchain.kind == "nvcc":
                check_path(source, "`")  # This one reaches nvcc's shell in the absolute path.
                for path in (near(source), output, *map(near, target.includes)):
                    check_path(path)
            if LANGUAGES[source.suffix] == "cxx" and self._can_precompile(target, source):
                command = self._with_precompiled_header(graph, target, command)
            argv = [*toolchain.cache.launcher, *command, "-c", near(source)]
            what = f"{target.name}: compile {source.name}"
            graph.add(what, output, argv, [near(source), *stamps], compiles=True)
        library = near(self._library(target))
        linked = [*objects, *map(near, target.library_files())]
        graph.add(f"{target.name}: link", library, self.flags.link(target, objects), linked)

    def _can_precompile(self, target: Target, source: Path) -> bool:
        is_gcc = self.flags.toolchain.cxx.gcc is not None
        is_extension = target.kind == TORCH_EXTENSION
        return is_gcc and is_extension and bool(_STARTS_WITH_TORCH.match(source.read_bytes()))

    def _with_precompiled_header(
        self, graph: Graph, target: Target, command: list[str]
    ) -> list[str]:
        """Have gcc use a precompiled torch/extension.h whenever one is ready.

        Nothing waits for it: it is made beside the first compile, and serves the later ones.
        """
        folder = self._library(target).parent / "pch"
        header = folder / "torch/extension.h"
        if not self.build.dry_run:
            assert self.flags.torch
            identities = (self.flags.toolchain.identity, self.flags.torch.identity)
            storage.kept_for(folder, storage.digest(command, identities))
            storage.write(header, "#include_next <torch/extension.h>\n")
        output = self.flags.near(header) + ".gch"
        if self.precompile and output not in graph.commands:
            argv = [*command, "-x", "c++-header", "-w", self.flags.near(header)]
            graph.add(f"{target.name}: precompile torch/extension.h", output, argv, [])
        return [command[0], f"-I{self.flags.near(folder)}", *command[1:]]

    def _ask_ninja(self, *arguments: str) -> str:
        argv = [self.ninja, "-f", str(self.build.work / "build.ninja"), *arguments]
        result = run.capture(argv, {"NINJA_STATUS": "> "}, self.flags.root)
        if result.status != 0:
            fix = "Run `kernsmith clean --keep-artifacts`, and build again."
            raise KernsmithError("ninja can't read the build graph", fix, details=result.err)
        return result.out

    def _pending(self) -> list[tuple[str, str]]:
        """The target and the action of each edge that is out of date."""
        return re.findall(r"^> (\S+): (.+)$", self._ask_ninja("-n"), re.M)

    def _compile(self, graph: Graph, targets: Sequence[Target]) -> dict[str, KernsmithError]:
        build, torch = self.build, self.flags.torch
        if build.dry_run:
            with build.stage("The ninja graph"):
                for output, argv in graph.commands.items():
                    build.record(Step(f"make {output}", argv))
            files = sum(output.endswith(".cu.o") for output in graph.commands)
        else:
            graph.write(build.work / "build.ninja")
            self._drop_objects_of_replaced_inputs()
            if not (pending := self._pending()):
                build.say("Nothing to compile.")
                return {}
            files = sum(action.endswith(".cu") for _, action in pending)
            outdated = {name for name, _ in pending}
            modules = (t for t in targets if t.kind == TORCH_EXTENSION and t.name in outdated)
            if self.importer and (first := next(modules, None)):
                self.importer.expect(self._library(first))
        ninja = [self.ninja, "-f", self.flags.near(build.work / "build.ninja"), "-k", "0"]
        work = compiling.Work(
            "Compile",
            lambda jobs: [*ninja, "-j", str(jobs)],
            ninja_dir=build.work,
            base=self.flags.root,
            gib_each=compiling.TORCH_GIB if torch else compiling.PLAIN_GIB,
            cuda_files=files,
            cwd=self.flags.root,
            torch=torch.identity if torch else "",
            commands=graph.commands,
        )
        try:
            compiling.compile(build, self.flags.toolchain, work)
        except CommandError as error:
            if not (unbuilt := {name for name, _ in self._pending()}):
                raise
            return dict.fromkeys(unbuilt, error)
        finally:
            if not build.dry_run:
                self._remember_inputs()
                self._log_long_output(graph)
        return {}

    def _remember_inputs(self) -> None:
        users: dict[str, list[str]] = {}
        for output, block in re.findall(
            r"^(.+): #deps.*\n((?:    .+\n)*)", self._ask_ninja("-t", "deps"), re.M
        ):
            for path in block.splitlines():
                if not re.search(r"^    /usr/|/site-packages/(torch|nvidia)/", path):
                    users.setdefault(path[4:], []).append(output)
        root = self.flags.root
        record = {
            path: [storage.signature(root / path), objects] for path, objects in users.items()
        }
        storage.write_json(self.build.work / "inputs.json", record)

    def _drop_objects_of_replaced_inputs(self) -> None:
        """ninja misses a file replaced by an older one, as mv, tar and rsync can leave it."""
        root, record = self.flags.root, storage.read_json(self.build.work / "inputs.json")
        for path, (signature, objects) in record.items():
            if storage.signature(os.path.join(root, path)) != signature:
                for stale in (root / output for output in objects):
                    if stale.is_relative_to(self.build.work):
                        stale.unlink(missing_ok=True)

    def _log_long_output(self, graph: Graph) -> None:
        """Move to the log what ninja wasn't shown."""
        for log in (self.flags.root / f"{output}.log" for output in graph.commands):
            if log.exists() and log.stat().st_size > SHOWN_BYTES:
                self.build.say(f"The rest of the output for {log.stem} is in the log.")
                with log.open("rb") as file:
                    file.seek(SHOWN_BYTES)
                    while block := file.read(SHOWN_BYTES) + file.readline(SHOWN_BYTES):
                        self.build.console.log(block.decode(errors="replace"))
                log.unlink()

    def _publish(self, publisher: artifact.Publisher, target: Target) -> None:
        toolchain, built = self.flags.toolchain, self._library(target)
        archs = target.archs_within(toolchain.archs) if "cuda" in target.languages else []
        wanted = [code for each in archs for code in each.codes()]
        checks = storage.digest(wanted, target.exports)
        if publisher.keep(built, checks):
            return
        library = binary.read(built)
        artifact.require_exports(library, target.exports)
        artifact.require_codes(target.output, [library], wanted)
        if toolchain.kind == "corex" and "cuda" in target.languages:
            self.build.warn("CoreX's device code format is undocumented, so its arch is unchecked")
        if target.kind == TORCH_EXTENSION:
            assert self.importer
            self.importer.check(built)
        publisher.publish(built, library.codes, checks)

    def _summary(self, failed: Sequence[Target], errors: dict[str, KernsmithError]) -> CheckError:
        lines = []
        for target in failed:
            error = errors[target.name]
            is_stale = (self.output_dir / target.output).exists()
            note = f"; the {target.output} from an earlier build is unchanged, and stale"
            lines.append(f"{target.name}: {error.message}{note if is_stale else ''}")
        first = next((errors[each.name] for each in failed if errors[each.name].details), None)
        first = first or errors[failed[0].name]
        message = (
            lines[0] if len(lines) == 1 else "\n  ".join([f"{len(lines)} targets failed", *lines])
        )
        return CheckError(message, first.fix, cause=first.cause, details=first.details)
