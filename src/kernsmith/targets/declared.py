"""Declared targets into one graph; then check and publish each one that built."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from kernsmith.binaries import binary
from kernsmith.compile import compiling
from kernsmith.compile.graph import Graph
from kernsmith.compile.launching import Launcher
from kernsmith.environment import Environment, Needs
from kernsmith.errors import CheckError, KernsmithError
from kernsmith.lifecycle.build import Build
from kernsmith.python import interpreter
from kernsmith.runtime import storage
from kernsmith.runtime.diagnose import CommandError
from kernsmith.settings.targets import TORCH_EXTENSION, TORCH_LIBRARY, Target, with_dependencies
from kernsmith.targets import selection
from kernsmith.targets.flags import Flags, TorchUse, built_file, near
from kernsmith.targets.precompiling import Precompiler
from kernsmith.targets.selection import DeclaredOptions

Failures = dict[str, KernsmithError]


def build_targets(
    build: Build, options: DeclaredOptions, targets: list[Target], output: Path
) -> None:
    """Build all that can be built. If any target fails, raise an error that names each."""
    runner, uses_torch = build.runner, any(target.uses_torch for target in targets)
    uses_python = uses_torch or any(t.requires or t.mentions("package:") for t in targets)
    choose = partial(selection.toolchain_for, runner, options, targets)
    disk_gib = 2 if uses_torch else 0.05
    plan = build.plan(Needs(choose, output, disk_gib, uses_python, uses_torch, uses_torch))
    has_module = any(target.kind == TORCH_EXTENSION for target in targets)
    if has_module and plan.python and not (plan.python.include / "Python.h").exists():
        runner.missing(f"{plan.python} has no Python.h", "Install its headers (python3-dev).")
    targets = selection.within_archs(runner, targets, plan.toolchain, options.target)

    needs = ["ninja", *(need for target in targets for need in target.requires)]
    environment = build.prepare(plan, needs, complete=any(map(_needs_whole_toolkit, targets)))
    known = {t.name: t.located(partial(selection.folder_of, environment, options)) for t in targets}
    graph, torch = Graph(Launcher(environment), options.root), _torch_use(environment)
    precompiler, failures, all_flags = Precompiler(graph, options.pch), Failures(), []
    for target in known.values():
        tools = environment.toolchain.restricted_to(target.archs_within(plan.toolchain.archs))
        tools = tools if _needs_whole_toolkit(target) else replace(tools, private=None)
        needed = with_dependencies(target.depends, known)[::-1]
        own_torch = torch if target.uses_torch else None
        flags = Flags(target, needed, tools, own_torch, options.root, build.work, build.output_dir)
        all_flags.append(flags)
        if problem := _obstacle(flags, failures):
            failures[target.name] = KernsmithError(problem, "Restore it, or correct the target.")
            runner.warn(f"{target.name} can't be built: {problem}")
        else:
            _add(graph, flags, precompiler)
    failures |= _compile(graph, precompiler)
    for flags in all_flags:
        try:
            if broken := [each.name for each in flags.dependencies if each.name in failures]:
                raise KernsmithError(f"it depends on {broken[0]}, which failed")
            if flags.target.name not in failures:
                _publish(build, flags)
        except KernsmithError as error:
            failures[flags.target.name] = error
    if failures:
        raise _summary([t for t in targets if t.name in failures], failures, build.output_dir)
    _warn_of_orphans(build, options)
    runner.do(precompiler.start_in_background)


def _needs_whole_toolkit(target: Target) -> bool:
    return target.uses_torch or "cuda" in target.libraries


def _torch_use(environment: Environment) -> TorchUse | None:
    python, torch, launcher = environment.python, environment.torch, Launcher(environment)
    if not (python and torch):
        return None
    environment.runner.do(launcher.link_folders)
    includes = [*map(launcher.aliased, [*torch.includes, python.include])]
    defines = interpreter.abi_defines(environment.runner, python, torch, environment.work)
    return TorchUse(torch, defines, includes)


def _obstacle(flags: Flags, failures: Failures) -> str:
    target = flags.target
    is_planned = target.mentions("package:") and not flags.work.exists()
    for what, paths in (("source", target.sources), ("library", target.library_files)):
        for path in paths:
            if not path.is_file() and not is_planned:
                return f"its {what} {flags.near(path)} is missing"
    broken = [each.name for each in flags.dependencies if each.name in failures]
    return f"{broken[0]} can't be" if broken else ""


def _add(graph: Graph, flags: Flags, precompiler: Precompiler) -> None:
    environment, target, tools = graph.launcher.environment, flags.target, flags.toolchain
    built, whole = built_file(flags.work, target), environment.toolchain
    identity = whole.identity if target.uses_gpu_toolchain else whole.host_identity
    identity = environment.identity if flags.torch else identity
    objects: list[str] = []
    for source, language in target.sources.items():
        output = flags.near(built.with_name(f"{source.name}.o"))
        if output in objects:
            output = f"{output[:-2]}.{storage.digest(flags.near(source))}.o"
        objects.append(output)
        command = flags.compile(source)
        if language == "cuda":
            tools.check_path(str(source), is_absolute=True)
            for path in (source, built, *flags.includes):
                tools.check_path(flags.near(path))
        if language == "cxx" and flags.torch and tools.cxx.gcc:
            command = precompiler.serve(flags, identity, command, source, output)
        graph.compile(target.name, identity, command, flags.near(source), output)
    if target.rdc:
        joined = flags.near(built.with_name("device-link.o"))
        command = flags.device_link(objects)
        graph.make(target.name, "link device code", identity, command, joined, [*objects])
        objects.append(joined)
    inputs = [*objects, *(flags.near(built_file(flags.work, each)) for each in flags.dependencies)]
    link = flags.link(objects, environment.options.provided)
    graph.make(target.name, "link", identity, link, flags.near(built), inputs)


def _compile(graph: Graph, precompiler: Precompiler) -> Failures:
    environment = graph.launcher.environment
    runner, ninja_file = environment.runner, environment.work / "build.ninja"
    if (due := runner.do(precompiler.due)) == {}:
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
        due=list(due),
    )
    try:
        compiling.compile(environment, job)
    except CommandError as error:
        if not (unbuilt := {n.target for n in due.values() if not Path(n.step.output).exists()}):
            raise
        return dict.fromkeys(unbuilt, error)
    return {}


def _publish(build: Build, flags: Flags) -> None:
    target, tools, python = flags.target, flags.toolchain, build.environment.python
    codes = tools.codes * ("cuda" in target.languages)

    def check(built: Path) -> Sequence[str]:
        if "cuda" in target.languages and not codes:
            build.runner.warn(
                f"{tools.kind}'s device code is undocumented, so its arch is unchecked"
            )
        if target.kind == TORCH_EXTENSION and not binary.read(built).is_module:
            raise CheckError(
                f"{built.name} doesn't export PyInit_{target.name}",
                "Give it a PYBIND11_MODULE(TORCH_EXTENSION_NAME, m), "
                f'or write kind = "{TORCH_LIBRARY}".',
                cause="It is no Python module. With only TORCH_LIBRARY, it is for "
                "torch.ops.load_library.",
            )
        if target.kind != TORCH_LIBRARY or not python or flags.provided:
            return []
        listing, folders = built.with_name("ops.txt"), [*target.library_dirs]
        folders += [built_file(flags.work, each).parent for each in flags.dependencies]
        folders += [each.parent for each in target.library_files]
        load = interpreter.script(python.executable, "load_library.py")[built, listing]
        build.run(load.with_env(**tools.loader_env(folders)), f"Load {built.name}")
        if not (ops := listing.read_text().split()):
            raise CheckError(f"{built.name} registers no op", "Define its ops with TORCH_LIBRARY.")
        build.runner.say(f"{built.name} registers {', '.join(ops)}.")
        return [f"op {name}" for name in ops]

    built = built_file(flags.work, target)
    build.publish(
        built,
        name=target.output,
        exports=target.exports,
        provided=flags.provided,
        codes=codes,
        check=check,
    )


def _warn_of_orphans(build: Build, options: DeclaredOptions) -> None:
    if not (others := build.ledger.entries.keys() - {each.path for each in build.report.artifacts}):
        return
    outputs = {build.output_dir / each.output for each in selection.declared_in(options).values()}
    for path in map(Path, sorted(others)):
        if path.is_relative_to(build.output_dir) and path not in outputs and path.exists():
            build.runner.warn(
                f"no target builds {path} any more. Delete it, or run `kernsmith clean`"
            )


def _summary(failed: list[Target], errors: Failures, output_dir: Path) -> CheckError:
    lines = []
    for target in failed:
        note = f"; the {target.output} from an earlier build is unchanged, and stale"
        is_stale = (output_dir / target.output).exists()
        lines.append(f"{target.name}: {errors[target.name].message}{note * is_stale}")
    first = max((errors[each.name] for each in failed), key=lambda error: bool(error.details))
    message = lines[0] if len(lines) == 1 else "\n  ".join([f"{len(lines)} targets failed", *lines])
    return CheckError(message, first.fix, cause=first.cause, details=first.details)
