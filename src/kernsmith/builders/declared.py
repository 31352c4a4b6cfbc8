"""Declared targets into one graph; then check and publish each library that built."""

import re
from functools import partial
from pathlib import Path

from kernsmith.builders import compiling, selection
from kernsmith.builders.build import Build
from kernsmith.builders.flags import Flags, TorchUse, near
from kernsmith.builders.graph import Graph
from kernsmith.builders.launching import Launcher
from kernsmith.builders.pipeline import Environment, Needs
from kernsmith.builders.selection import DeclaredOptions
from kernsmith.errors import CheckError, KernsmithError
from kernsmith.python import interpreter
from kernsmith.runtime import process, storage
from kernsmith.runtime.console import in_ci
from kernsmith.runtime.diagnose import CommandError
from kernsmith.runtime.process import Command
from kernsmith.settings.targets import C_LIBRARY, LANGUAGES, TORCH_EXTENSION, Target

Failures = dict[str, KernsmithError]
_STARTS_WITH_TORCH = re.compile(
    rb"(?:\s|//[^\n]*\n|/\*(?:[^*]|\*(?!/))*\*/)*#\s*include\s*<torch/extension\.h>"
)


def build_targets(
    build: Build, options: DeclaredOptions, targets: list[Target], output: Path
) -> None:
    """Build all that can be built. If any target fails, raise an error that names each."""
    runner, uses_torch = build.runner, any(target.kind == TORCH_EXTENSION for target in targets)
    choose = partial(selection.toolchain_for, runner, options, targets)
    torch_needs = dict.fromkeys(("python", "torch", "must_import"), uses_torch)
    plan = build.plan(Needs(choose, output, 2 if uses_torch else 0.05, **torch_needs))
    if plan.python and not (plan.python.include / "Python.h").exists():
        runner.missing(f"{plan.python} has no Python.h", "Install its headers (python3-dev).")
    targets = selection.within_archs(runner, targets, plan.toolchain, named=bool(options.target))

    environment, torch = build.prepare(plan, ["ninja"]), None
    if environment.torch and environment.python:
        abi = interpreter.abi(runner, environment.python, environment.torch, build.work)
        torch = TorchUse(environment.torch, abi, environment.python.include)
        environment = environment.completed()

    graph, failures = Graph(Launcher(environment), options.root), Failures()
    for target in targets:
        if missing := [source for source in target.sources if not source.is_file()]:
            problem = f"its source {near(missing[0], options.root)} is missing"
            failures[target.name] = KernsmithError(problem, "Restore it, or correct the target.")
            runner.warn(f"{target.name} can't be built: {problem}")
        else:
            tools = environment.toolchain.restricted_to(target.archs_within(plan.toolchain.archs))
            flags = Flags(
                target, tools, options.root, torch if target.kind == TORCH_EXTENSION else None
            )
            _add(graph, flags, precompile=not in_ci() if options.pch is None else options.pch)
    failures |= _compile(graph)
    for target in (target for target in targets if target.name not in failures):
        try:
            _publish(build, environment, target)
        except KernsmithError as error:
            failures[target.name] = error
    if failures:
        raise _summary([t for t in targets if t.name in failures], failures, build.output_dir)


def _library(work: Path, target: Target) -> Path:
    return work / "out" / target.name / target.output


def _add(graph: Graph, flags: Flags, precompile: bool) -> None:
    environment, target, tools = graph.launcher.environment, flags.target, flags.toolchain
    library, own = _library(environment.work, target), environment.toolchain
    identity = own.host_identity if target.kind == C_LIBRARY else own.identity
    identity = environment.identity if flags.torch else identity
    objects: list[str] = []
    for source in target.sources:
        output = flags.near(library.with_name(f"{source.name}.o"))
        if output in objects:
            output = f"{output[:-2]}.{storage.digest(flags.near(source))}.o"
        objects.append(output)
        command, language = flags.compile(source), LANGUAGES[source.suffix]
        if language == "cuda":
            tools.check_path(str(source), is_absolute=True)
            for path in (source, library, *target.includes, *flags.system_includes):
                tools.check_path(flags.near(path))
        is_binding = (
            language == "cxx" and flags.torch and _STARTS_WITH_TORCH.match(source.read_bytes())
        )
        if is_binding and tools.cxx.gcc:
            command = _with_precompiled_header(graph, flags, identity, command, precompile)
        graph.compile(target.name, identity, command, flags.near(source), output)
    graph.make(target.name, "link", identity, flags.link(objects), flags.near(library), objects)


def _with_precompiled_header(
    graph: Graph, flags: Flags, identity: str, command: Command, precompile: bool
) -> Command:
    """Have gcc use a precompiled torch/extension.h whenever one is ready.

    Nothing waits for it: it is made beside the first compile, and serves the later ones.
    """
    environment, name = graph.launcher.environment, flags.target.name
    folder = _library(environment.work, flags.target).with_name("pch")
    header = folder / "torch/extension.h"
    environment.runner.do(storage.write, header, "#include_next <torch/extension.h>\n")
    make, output = (
        command["-x", "c++-header", "-w", flags.near(header)],
        f"{flags.near(header)}.gch",
    )
    graph.make(name, "precompile torch/extension.h", identity, make, output, ())
    if not precompile and output in graph.due():  # gcc would take a stale one on trust.
        environment.runner.do(Path(graph.nodes.pop(output).step.output).unlink, missing_ok=True)
    compiler, *arguments = process.describe(command)[0]
    return process.program(compiler)[f"-I{flags.near(folder)}", "-fpch-deps", arguments]


def _compile(graph: Graph) -> Failures:
    environment = graph.launcher.environment
    runner, ninja_file = environment.runner, environment.work / "build.ninja"
    due = runner.do(graph.due)
    if due == {}:
        runner.say("Nothing to compile.")
        return {}
    due = due or graph.nodes
    graph.write(ninja_file, due)
    ninja = environment.venv.program("ninja").with_cwd(graph.cwd)
    job = compiling.Compilation(
        "Compile",
        lambda jobs: ninja["-f", near(ninja_file, graph.cwd), "-k", "0", "-j", jobs],
        base=graph.cwd,
        gib_each=compiling.TORCH_GIB if environment.torch else compiling.PLAIN_GIB,
        cuda_files=sum(node.action.endswith(".cu") for node in due.values()),
    )
    try:
        compiling.compile(environment, job)
    except CommandError as error:
        if not (unbuilt := {n.target for n in due.values() if not Path(n.step.output).exists()}):
            raise
        return dict.fromkeys(unbuilt, error)
    return {}


def _publish(build: Build, environment: Environment, target: Target) -> None:
    tools, library = environment.toolchain, _library(build.work, target)
    codes = tools.restricted_to(target.archs_within(tools.archs)).codes * (
        "cuda" in target.languages
    )

    def check() -> None:
        if "cuda" in target.languages and not codes:
            build.runner.warn(
                f"{tools.kind}'s device code is undocumented, so its arch is unchecked"
            )
        if target.kind == TORCH_EXTENSION and environment.python:
            load = interpreter.script(environment.python.executable, "import_module.py")[library]
            build.run(
                load.with_env(**tools.loader_env(target.library_dirs)), f"Import {library.name}"
            )

    build.publish(library, exports=target.exports, codes=codes, check=check)


def _summary(failed: list[Target], errors: Failures, output_dir: Path) -> CheckError:
    lines = []
    for target in failed:
        note = f"; the {target.output} from an earlier build is unchanged, and stale"
        is_stale = (output_dir / target.output).exists()
        lines.append(f"{target.name}: {errors[target.name].message}{note * is_stale}")
    first = max((errors[each.name] for each in failed), key=lambda error: bool(error.details))
    message = lines[0] if len(lines) == 1 else "\n  ".join([f"{len(lines)} targets failed", *lines])
    return CheckError(message, first.fix, cause=first.cause, details=first.details)
