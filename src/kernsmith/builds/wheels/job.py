"""The steps that every build of one project's wheel shares: plan, build, check, publish, install."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from kernsmith.artifacts.binaries import contents, wheelfile
from kernsmith.artifacts.binaries.binary import Binary
from kernsmith.artifacts.publish import metadata
from kernsmith.artifacts.publish.metadata import Amendments
from kernsmith.artifacts.publish.publisher import Publisher
from kernsmith.artifacts.record import BuildRecord
from kernsmith.artifacts.verify.checks import Expectations
from kernsmith.artifacts.verify.python_code import PythonCode
from kernsmith.builds.context import BuildContext
from kernsmith.builds.plan import Needs, Plan
from kernsmith.builds.wheels import advice, provenance
from kernsmith.builds.wheels.builder import building
from kernsmith.builds.wheels.options import WheelOptions
from kernsmith.builds.wheels.reusing import WheelReuse
from kernsmith.builds.wheels.spec import BuiltWheel, WheelSpec
from kernsmith.builds.workarounds.build_tools import missing_module
from kernsmith.builds.workarounds.in_the_wheel import WheelFixes
from kernsmith.compile.launcher_setup import Launcher
from kernsmith.core import arch
from kernsmith.core.runtime.diagnose import CommandError
from kernsmith.core.settings.options import DEFAULT, Options, agreed, variable
from kernsmith.core.settings.projects import normal_name
from kernsmith.core.settings.values import one_of
from kernsmith.sources.base import Source
from kernsmith.toolchain import rocm
from kernsmith.toolchain.base import Toolchain
from kernsmith.toolchain.cuda import archs, nvcc
from kernsmith.toolchain.cuda.archs import ArchPolicy
from kernsmith.toolchain.python import direct_url, installed, installing
from kernsmith.toolchain.python.interpreter import Python
from kernsmith.toolchain.python.metadata import Metadata
from kernsmith.toolchain.tools.uv import Uv


def plan(
    context: BuildContext,
    options: WheelOptions,
    policy: ArchPolicy,
    *,
    with_torch: bool = False,
    python: Python | None = None,
) -> Plan:
    """Choose the tools. Unless the project is known to be built `with_torch`, that comes later."""
    uses_rocm = _uses_rocm(context, options)

    def toolchain(settled: Options, python: Python | None) -> Toolchain:
        if uses_rocm:
            return rocm.choose(context.runner, settled, options.stated_to_cmake(rocm.CMAKE_LISTS))
        stated = options.stated_to_cmake(archs.CMAKE_LISTS)
        return nvcc.choose(context.runner, settled, python, replace(policy, stated=stated))

    needs = Needs(
        toolchain=toolchain,
        disk_gib=2,
        python=python,
        torch=with_torch,
        install=options.install,
        cache=True,
    )
    return context.plan(needs)


def _uses_rocm(context: BuildContext, options: WheelOptions) -> bool:
    said = {options.origins["rocm"]: "rocm"} if options.rocm else {}
    said |= options.stated_to_cmake(["GPU_BACKEND"])
    if not said and os.environ.get("GPU_BACKEND"):
        said[variable("GPU_BACKEND")] = os.environ["GPU_BACKEND"]
    backends = {source: one_of("cuda", "rocm")(text) for source, text in said.items()}
    backend, source = agreed(backends, str.upper) or ("cuda", DEFAULT)
    context.runner.note_setting("rocm", backend == "rocm", source)
    return backend == "rocm"


def own_files(context: BuildContext) -> list[Path]:
    """Return what this build writes, which is no part of a source even if it lies inside one."""
    paths = [context.output_dir, context.options.report, *map(Path, context.ledger.entries)]
    return [path for path in paths if path]


def run(
    context: BuildContext,
    options: WheelOptions,
    plan: Plan,
    source: Source,
    spec: WheelSpec,
) -> Plan:
    """Bring a source's wheel in the output folder up to date, or check the source if that is all.

    Return the plan with the torch that the project has turned out to need.
    """
    if options.dry_run or spec.checks_only:
        with building(source, plan, options, spec) as built:
            if not options.dry_run:
                context.runner.outcome = "checked"
            return built.plan
    reuse = WheelReuse(context, options, plan, source, spec)
    if reuse.restore():
        return plan
    with building(source, plan, options, spec) as built:
        publisher = context.publisher(built.environment)
        publish(publisher, options, source, built, spec)
        reuse.remember(built, publisher)
    return built.plan


def describe(
    context: BuildContext, options: WheelOptions, plan: Plan, source: Source, spec: WheelSpec
) -> Metadata | None:
    """Return a project's metadata, from its backend. Return None if only its wheel can tell.

    That is so if the backend must build for it, or if an earlier wheel has just been published again.
    """
    if not spec.is_editable and WheelReuse(context, options, plan, source, spec).restore(
        tells_why=False
    ):
        return None
    with building(source, plan, options, replace(spec, describes_only=True)):
        assert spec.discovered
        metadata = Metadata(spec.discovered.metadata)
    return metadata if metadata.get("Name") else None


def publish(
    publisher: Publisher, options: WheelOptions, source: Source, built: BuiltWheel, spec: WheelSpec
) -> Path:
    """Check a wheel that has just been built, and return its copy in the output folder."""
    assert built.path
    environment = built.environment
    libraries = contents.inspect(built.path)
    provenance.check_swallowed(built, libraries, publisher.warn)
    wanted = _required_codes(options, source, built, spec, libraries)
    if warning := provenance.native_code_warning(built.path, Launcher(environment).journal()):
        publisher.warn(warning)

    fixes = WheelFixes(environment, edited=built.edited)
    if spec.is_third_party and options.workarounds:
        wheel = wheelfile.read(built.path)
        fixes.require_pkg_resources(PythonCode.of_wheel(wheel))
        fixes.require_cuda_libraries(wheel, libraries)
    if built.supplied:
        fixes.bundle_supplied(wheelfile.read(built.path), libraries, built.supplied)
    if spec.undeclared_imports:
        fixes.require_if_imported(wheelfile.read(built.path), spec.undeclared_imports)
    is_pure = spec.may_be_pure and not libraries
    has_local_version = (
        options.local_version and not is_pure and built.project_config.local_version is not False
    )
    expected = Expectations(wanted, needs_code=bool(wanted), provided=options.provided)
    adds_packages = spec.is_third_party and options.workarounds and bool(libraries)
    while True:
        amendments = Amendments(
            local_version=metadata.local_version(environment) if has_local_version else "",
            requires=fixes.requires,
            record=record_of(source, built) if spec.is_third_party else None,
            edit=fixes.apply if fixes.runpaths or fixes.edited else None,
        )
        try:
            return publisher.publish_wheels(
                [built.path], expected, amendments, manylinux=options.manylinux
            )
        except CommandError as error:
            module = missing_module(error.details)
            if adds_packages and fixes.require_known_packages(wheelfile.read(built.path), module):
                continue
            advice.for_removed_torch_name(error, built.plan, source, options)
            raise provenance.blamed_on_swallowed(built, error) from None


def _required_codes(
    options: WheelOptions,
    source: Source,
    built: BuiltWheel,
    spec: WheelSpec,
    libraries: list[Binary],
) -> list[str]:
    """Return the device code that the wheel must hold, once it is known to have been made here."""
    assert built.path
    environment = built.environment
    journal = Launcher(environment).journal()
    held = contents.codes(libraries)
    wanted = environment.toolchain.codes
    if not spec.is_third_party and held:
        return wanted
    if any(library.codes or library.has_unread_device_code for library in libraries):
        original = source.original_folder(environment.runner, environment.work)
        provenance.require_compiled_here(
            built.path, libraries, journal, built.project, original, options.provided
        )
        return [_serving_code(code, held) for code in wanted]
    files = wheelfile.read(built.path).files
    if (
        spec.may_be_pure
        and not libraries
        and provenance.compiles_at_run_time(built.project, built.project_config, files)
    ):
        provenance.note_run_time_compiles(environment.runner, built.project)
        return []
    if not spec.is_third_party or provenance.should_have_gpu_code(
        built.project, built.project_config
    ):
        raise provenance.no_gpu_code(built.path.name, built.project, journal)
    if not libraries and not spec.may_be_pure:
        raise built.swallowed or provenance.pure_python(built.project)
    if libraries:
        environment.runner.say(f"Note: {built.project.name} has no GPU code of its own to compile.")
    return []


def _serving_code(code: str, held: list[str]) -> str:
    """Return the code that serves in place of a wanted one, where the project's own arch was kept."""
    kind, _, name = code.partition("_")
    if code in held or not name.isdigit():
        return code
    if kind == "compute":
        serving = [f"compute_{number}" for number in range(int(name), 0, -1)]
    else:
        suffixed = [other for other in arch.names_that_run_on(int(name)) if not other.isdigit()]
        serving = [f"sm_{other}" for other in suffixed]
    return next((other for other in serving if other in held), code)


def record_of(source: Source, built: BuiltWheel) -> BuildRecord:
    """Return the record to put in a wheel."""
    environment = built.environment
    project_config = built.project_config
    assert built.path
    stated = wheelfile.read(built.path)
    return BuildRecord(
        source=source.portable_origin,
        gpu=metadata.gpu_label(environment.toolchain),
        torch=str(environment.torch.release) if environment.torch else "",
        archs=list(environment.toolchain.arch_names),
        patches={patch.name: os.fsdecode(patch.read_bytes()) for patch in project_config.patches},
        env=project_config.env,
        requires=list(project_config.requires),
        cmake_args=list(project_config.cmake_args),
        config_settings=list(project_config.config_settings),
        setup_args=list(project_config.setup_args),
        workarounds=dict(sorted(environment.runner.report.workarounds.items())),
        stated_version=stated.version,
        stated_requires=stated.metadata.all("Requires-Dist"),
    )


def install(context: BuildContext, plan: Plan, wheels: Mapping[Path, str]) -> None:
    """Install wheels into the target Python, with their torch if that has none.

    Each comes with its source's URL, for pip freeze to show, or with "".
    """
    torch = plan.torch_requirement
    if not torch and "torch" in context.report.toolchain:
        torch = f"torch=={context.report.toolchain['torch'].partition('+')[0]}"
    python = plan.target_python
    installing.install(context.runner, Uv.of(context.options), python, list(wheels), torch)
    if context.options.dry_run:
        return
    for wheel, url in wheels.items():
        name = normal_name(wheel.name.partition("-")[0])
        direct_url.write(installed.packages_in([python.packages])[name].info, url)
