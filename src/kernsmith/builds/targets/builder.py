"""Compile declared targets in one graph, and then check and publish each one that built."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from kernsmith.artifacts.verify.checks import Check
from kernsmith.builds.context import BuildContext
from kernsmith.builds.plan import Needs, Plan
from kernsmith.builds.targets import checks, declarations, selection, stack_growth
from kernsmith.builds.targets.commands import TargetCommands, TorchUse, built_file, relative_to_root
from kernsmith.builds.targets.options import TargetOptions
from kernsmith.builds.targets.precompiling import Precompiler
from kernsmith.builds.targets.relations import with_dependencies
from kernsmith.builds.targets.target import TORCH_EXTENSION, Target
from kernsmith.builds.targets.workarounds import TargetWorkarounds
from kernsmith.builds.workarounds import attempts
from kernsmith.builds.workarounds.attempts import AttemptFailed
from kernsmith.builds.workarounds.compile_errors import SuppliedHeaders
from kernsmith.builds.workarounds.header_packages import SuppliedPackage
from kernsmith.compile import database, jobs
from kernsmith.compile.graph import Graph
from kernsmith.compile.launcher_setup import Launcher
from kernsmith.compile.run import Compilation, run_compilation
from kernsmith.core.errors import CheckError, KernsmithError
from kernsmith.core.runtime import process, storage
from kernsmith.core.runtime.diagnose import CommandError
from kernsmith.core.settings.options import Options
from kernsmith.toolchain.base import Toolchain
from kernsmith.toolchain.cuda.archs import ArchPolicy
from kernsmith.toolchain.environment import BuildEnvironment
from kernsmith.toolchain.python import interpreter, requirements
from kernsmith.toolchain.python.interpreter import Python

ErrorsByTarget = dict[str, KernsmithError]  # By the target's name.


@dataclass(frozen=True, kw_only=True)
class MakeRequest:
    """What one call of `make` is to build, and how."""

    known: dict[str, Target]
    candidates: Collection[str]  # The names of those to build, unless --target names others.
    arch_policy: ArchPolicy | None  # The session's own.
    check: Check | None  # The caller's own, for each file.
    follows_other_steps: bool  # Which a dry run has skipped, and which may make the sources.


def build_targets(context: BuildContext, options: TargetOptions, wanted: MakeRequest) -> list[Path]:
    """Build all of the wanted targets that can be built, and return their published files.

    If any fails, the error names each.
    """
    targets = selection.select(options, wanted.known, wanted.candidates)
    plan = _plan(context, targets, wanted.arch_policy or selection.arch_policy(targets))
    targets = selection.within_archs(
        context.runner, targets, plan.toolchain, options.target, context.output_dir
    )
    environment = plan.prepare(["ninja", *(need for target in targets for need in target.requires)])
    if any(map(_needs_whole_toolkit, targets)):
        environment = environment.completed()

    checks_inputs = not (options.dry_run and wanted.follows_other_steps)
    builder = _compile(
        environment, options, targets, context.output_dir, checks_inputs=checks_inputs
    )
    failures = builder.failures
    context.runner.do(context.write_compile_commands, environment, options.root, builder.compiles)
    publisher = context.publisher(environment)
    for commands in builder.commands:
        name = commands.target.name
        try:
            if broken := _failed_dependency(commands, failures):
                raise KernsmithError(f"it depends on {broken}, which failed")
            if name not in failures:
                context.runner.do(checks.publish, publisher, commands, wanted.check)
                context.runner.do(stack_growth.mention, environment, commands.built)
        except KernsmithError as error:
            failures[name] = error
    if failures:
        raise _summary(targets, failures, context.output_dir)
    context.runner.do(builder.precompiler.start_in_background)
    return [context.output_dir / target.output for target in targets]


def _compile(
    environment: BuildEnvironment,
    options: TargetOptions,
    targets: list[Target],
    output_dir: Path,
    *,
    checks_inputs: bool,
) -> "_GraphBuilder":
    """Compile the targets, and again if they have missed a header that kernsmith can supply."""
    workarounds = TargetWorkarounds(environment, targets)
    builders: list[_GraphBuilder] = []

    def attempt() -> None:
        builder = _GraphBuilder(environment, options, targets, output_dir, workarounds.packages())
        builders.append(builder)
        builder.compile(checks_inputs=checks_inputs)
        if builder.failures:
            raise AttemptFailed(workarounds.failures_in(builder.graph))

    kinds = [SuppliedHeaders] if options.workarounds else []
    with suppress(AttemptFailed):  # The targets that have built are still published.
        attempts.run(environment.runner, attempt, kinds, workarounds.in_force)
    environment.runner.do(workarounds.remember, builders[-1].graph)
    return builders[-1]


def _plan(context: BuildContext, targets: list[Target], policy: ArchPolicy) -> Plan:
    for target in targets:
        for need in target.requires:
            requirements.parse(need)
    uses_torch = any(target.uses_torch for target in targets)
    uses_packages = any(target.requires or target.mentions("package:") for target in targets)

    def toolchain(options: Options, python: Python | None) -> Toolchain:
        # The plan passes the build's own options back, perhaps with another CUDA in them.
        assert isinstance(options, TargetOptions)
        return selection.toolchain_for(context.runner, options, targets, policy, python)

    needs = Needs(
        toolchain=toolchain,
        disk_gib=2 if uses_torch else 0.05,
        uses_python=uses_torch or uses_packages,
        torch=uses_torch,
        torch_in_place=True,
    )
    plan = context.plan(needs)
    has_module = any(target.kind == TORCH_EXTENSION for target in targets)
    if has_module and not (plan.target_python.include / "Python.h").exists():
        context.runner.missing(
            f"{plan.python} has no Python.h", "Install its headers (python3-dev)."
        )
    return plan


def _needs_whole_toolkit(target: Target) -> bool:
    return target.uses_torch or "cuda" in target.libraries


def _failed_dependency(commands: TargetCommands, failures: ErrorsByTarget) -> str:
    return next((other.name for other in commands.dependencies if other.name in failures), "")


class _GraphBuilder:
    """The compiles and links of some targets."""

    def __init__(
        self,
        environment: BuildEnvironment,
        options: TargetOptions,
        targets: list[Target],
        output_dir: Path,
        supplied: dict[str, list[SuppliedPackage]],
    ) -> None:
        self.environment = environment
        self.graph = Graph(Launcher(environment), options.root)
        self.precompiler = Precompiler(self.graph, options.pch)
        self.commands: list[TargetCommands] = []
        self.compiles: list[database.CompileCall] = []  # As editors should see them.
        self.failures: ErrorsByTarget = {}
        torch = self._torch_use()
        folder_of = partial(selection.folder_of, environment, options)
        located = {target.name: declarations.located(target, folder_of) for target in targets}
        for target in located.values():
            tools = environment.toolchain
            tools = tools.restricted_to(target.archs_within(tools))
            dependencies = with_dependencies(target.depends, located)[::-1]
            packages = {
                package.include: package
                for user in (target, *dependencies)
                for package in supplied.get(user.name, ())
            }
            commands = TargetCommands(
                target=target,
                dependencies=dependencies,
                toolchain=tools if _needs_whole_toolkit(target) else replace(tools, private=None),
                torch=torch if target.uses_torch else None,
                root=options.root,
                work=environment.work,
                output_dir=output_dir,
                supplied=list(packages.values()),
            )
            self.commands.append(commands)

    def _torch_use(self) -> TorchUse | None:
        environment = self.environment
        python = environment.python
        torch = environment.torch
        if not (python and torch):
            return None
        launcher = self.graph.launcher
        environment.runner.do(launcher.link_folders)
        includes = [launcher.aliased(folder) for folder in (*torch.includes, python.include)]
        defines = interpreter.abi_defines(environment.runner, python, torch, environment.work)
        return TorchUse(torch, defines, includes)

    def compile(self, *, checks_inputs: bool) -> None:
        """Bring each target's file up to date, and put the error of any other in `failures`."""
        failures = self.failures
        for commands in self.commands:
            name = commands.target.name
            broken = _failed_dependency(commands, failures)
            missing = _missing_input(commands) if checks_inputs else ""
            problem = missing or (broken and f"{broken} can't be")
            if problem:
                failures[name] = KernsmithError(problem, "Restore it, or correct the target.")
                self.environment.runner.warn(f"{name} can't be built: {problem}")
            else:
                self._add(commands)
        failures |= self._run()

    def _identity(self, commands: TargetCommands) -> str:
        """Return the identity of only those tools that a target uses."""
        if commands.torch:
            return self.environment.identity
        tools = self.environment.toolchain
        return tools.identity if commands.target.uses_gpu_toolchain else tools.host_identity

    def _add(self, commands: TargetCommands) -> None:
        target = commands.target
        identity = self._identity(commands)
        objects: list[str] = []
        for source in target.sources:
            output = commands.spell(commands.built.with_name(f"{source.name}.o"))
            if output in objects:
                output = f"{output.removesuffix('.o')}.{storage.digest(commands.spell(source))}.o"
            objects.append(output)
            self._add_compile(commands, identity, source, output)
        if target.rdc:
            joined = commands.spell(commands.built.with_name("device-link.o"))
            command = commands.device_link(objects)
            self.graph.add_step(
                target.name, "link device code", identity, command, joined, objects[:]
            )
            objects.append(joined)
        libraries = [built_file(commands.work, other) for other in commands.dependencies]
        inputs = [*objects, *map(commands.spell, libraries)]
        link = commands.link(objects, self.environment.options.provided)
        self.graph.add_step(
            target.name, "link", identity, link, commands.spell(commands.built), inputs
        )

    def _add_compile(
        self, commands: TargetCommands, identity: str, source: Path, output: str
    ) -> None:
        tools = commands.toolchain
        language = commands.target.sources[source]
        command = commands.compile(source)
        if language == "cuda":
            tools.check_path(str(source), is_absolute=True)
            for path in (source, commands.built, *commands.includes):
                tools.check_path(commands.spell(path))
        self.compiles.append((process.argv_of(command["-c", source]), str(self.graph.cwd)))
        if language == "cxx" and commands.torch and tools.cxx.gcc:
            command = self.precompiler.with_header(commands, identity, command, source, output)
        self.graph.add_compile(
            commands.target.name, identity, command, commands.spell(source), output
        )

    def _run(self) -> ErrorsByTarget:
        environment = self.environment
        root = self.graph.cwd
        outdated = environment.runner.do(self.precompiler.outdated)
        if outdated == {}:
            environment.runner.say("Nothing to compile.")
            return {}
        outdated = outdated or self.graph.nodes
        ninja_file = environment.work / "build.ninja"
        self.graph.write(ninja_file, outdated)
        ninja = environment.venv.program("ninja")["-f", relative_to_root(ninja_file, root)]
        job = Compilation(
            name="Compile",
            command=lambda count: ninja["-k", "0", "-j", count].with_cwd(root),
            settings=self.graph.launcher.settings(root),
            gib_each=jobs.TORCH_GIB if environment.torch else jobs.PLAIN_GIB,
            outputs=list(outdated),
        )
        try:
            run_compilation(environment, job)
        except CommandError as error:
            unbuilt = {
                node.target for node in outdated.values() if not Path(node.step.output).exists()
            }
            if not unbuilt:
                raise
            return dict.fromkeys(unbuilt, error)
        return {}


def _missing_input(commands: TargetCommands) -> str:
    target = commands.target
    if target.mentions("package:") and not commands.work.exists():
        return ""  # A dry run hasn't installed that package.
    for what, paths in (("source", target.sources), ("library", target.library_files)):
        for path in paths:
            if not path.is_file():
                return f"its {what} {commands.spell(path)} is missing"
    return ""


def _summary(targets: list[Target], failures: ErrorsByTarget, output_dir: Path) -> CheckError:
    failed = [target for target in targets if target.name in failures]
    lines = []
    for target in failed:
        line = f"{target.name}: {failures[target.name].message}"
        if (output_dir / target.output).exists():
            line += f"; the {target.output} from an earlier build is unchanged, and stale"
        lines.append(line)
    if len(lines) > 1:
        lines.insert(0, f"{len(lines)} targets failed")
    first = max((failures[target.name] for target in failed), key=lambda error: bool(error.details))
    return CheckError("\n  ".join(lines), first.fix, cause=first.cause, details=first.details)
