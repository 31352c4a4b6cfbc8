"""One build in progress, as a recipe or a user's own session sees it.

Each kind of step is imported with its first use, so that a build pays only for its own.
"""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar, cast

from kernsmith.artifacts.verify.checks import Check
from kernsmith.builds.caller import Caller
from kernsmith.builds.context import BuildContext
from kernsmith.core import arch
from kernsmith.core.arch import Arch, Version
from kernsmith.core.errors import SettingError
from kernsmith.core.runtime import process
from kernsmith.core.runtime.process import Command
from kernsmith.core.runtime.report import Report
from kernsmith.core.settings.fields import declared
from kernsmith.core.settings.options import Options, dashed
from kernsmith.core.settings.values import absolute, as_list

if TYPE_CHECKING:
    from kernsmith.builds.target_step import RecordedTargets
    from kernsmith.builds.toolbox import Toolbox
    from kernsmith.builds.wheel_step import MadeWheel
    from kernsmith.sources.base import Source

AnyOptions = TypeVar("AnyOptions", bound=Options, covariant=True)
Method = TypeVar("Method", bound=Callable[..., Any])
Paths = str | Path | Iterable[str | Path]
AdjustArchs = Callable[[list[str], tuple[int, int]], Sequence[str]]


def _as_the_caller(method: Method) -> Method:
    """Run a method with the caller's variables, and in its folder, as they are at that moment."""

    @wraps(method)
    def wrapped(build: "Build[Any]", /, *args: Any, **kwargs: Any) -> Any:
        caller = build._caller
        caller.variables.apply()
        if warning := caller.ignored_setting_warning():
            build.warn(warning)
        folder = caller.folder()
        if not folder:
            return method(build, *args, **kwargs)
        earlier = Path.cwd()
        os.chdir(folder)
        try:
            return method(build, *args, **kwargs)
        finally:
            os.chdir(earlier)

    return cast(Method, wrapped)


class Build(Generic[AnyOptions]):
    """A running build. docs/api.md describes each method, with examples.

    Relative paths start in the current folder. In a dry run, each step only prints its commands.
    """

    def __init__(self, context: BuildContext, caller: Caller) -> None:
        self.context = context
        self.options: AnyOptions = context.options  # type: ignore[assignment]
        self.work = context.work
        self.output_dir = context.output_dir
        self._caller = caller
        self._first_variables = dict(os.environ)
        self._fetched: dict[str, Source] = {}
        self._wheels: dict[Path, MadeWheel] = {}
        self._has_run_steps = False

    @property
    def report(self) -> Report:
        """What has been done so far."""
        return self.context.report

    def say(self, text: str) -> None:
        """Print a line, and log it."""
        self.context.runner.say(text)

    def warn(self, text: str) -> None:
        """Print a warning, and put it in the report."""
        self.context.runner.warn(text)

    # The tools. Each is a plumbum command that is found, or downloaded, only when it runs.

    @property
    def nvcc(self) -> Command:
        """The toolkit's nvcc, with the host compiler that fits it."""

        def find() -> Command:
            self._refuse_late_variables(["cuda_home", "cuda_version"])
            toolchain = self.toolbox.with_device_compiler("nvcc").toolchain
            return process.program(toolchain.program)["-ccbin", toolchain.cxx.path]

        return self._tool("nvcc", find)

    @property
    def corex(self) -> Command:
        """CoreX's clang++, from COREX_ROOT."""
        return self._tool(
            "corex",
            lambda: process.program(self.toolbox.with_device_compiler("corex").toolchain.program),
        )

    @property
    def gcc(self) -> Command:
        """The host's C compiler."""
        return self._tool("gcc", lambda: process.program(self.toolbox.host_compilers[0].path))

    @property
    def gxx(self) -> Command:
        """The host's C++ compiler."""
        return self._tool("gxx", lambda: process.program(self.toolbox.host_compilers[1].path))

    @property
    def git(self) -> Command:
        """The machine's git."""

        def find() -> Command:
            self.context.runner.require_program("git")
            return process.program("git")

        return self._tool("git", find)

    @property
    def ninja(self) -> Command:
        """The virtualenv's ninja, or else kernsmith's."""
        return self._tool("ninja", lambda: self.toolbox.installed_program("ninja"))

    @property
    def cmake(self) -> Command:
        """The virtualenv's or the machine's CMake, or else one from PyPI."""
        return self._tool("cmake", lambda: self.toolbox.installed_program("cmake"))

    @property
    def python(self) -> Command:
        """The Python that the build is for. Under nox, that is the session's."""
        return self._tool("python", lambda: process.program(self.toolbox.python()))

    def command(self, name: str) -> Command:
        """Return any program by name. `run` looks for it on the build's PATH, not on kernsmith's."""
        return process.program(name)

    def _tool(self, name: str, find: Callable[[], Command]) -> Command:
        from kernsmith.builds.tool import Tool

        def find_now() -> Command:
            self._caller.variables.apply()
            return find()

        return Tool(name, find_now)

    @cached_property
    def toolbox(self) -> "Toolbox":
        """What lies behind the tools. Like `context`, it is no part of the documented interface."""
        from kernsmith.builds.toolbox import Toolbox

        return Toolbox(self.context)

    @_as_the_caller
    def choose_tools(
        self,
        *,
        default_arch: str = "",
        adjust_archs: AdjustArchs | None = None,
        min_arch: str = "",
        torch: bool = False,
        disk_gib: float = 2,
    ) -> None:
        """Choose the toolkit, the archs and perhaps a torch, and refuse now what would fail later.

        It downloads nothing, and holds for the steps that follow it. `default_arch` is for
        a user who names none: a list, cut down to what the toolkit has, or "native".
        `adjust_archs` takes the list and the toolkit's version, and returns the list to build.
        """
        from kernsmith.toolchain.cuda import archs

        def adjust(chosen: list[Arch], cuda: Version) -> list[Arch]:
            by_name = {str(target): target for target in chosen}
            names = adjust_archs(list(by_name), cuda) if adjust_archs else by_name
            return arch.merge(by_name.get(name) or arch.parse(name)[0] for name in names)

        self._refuse_late_variables()
        policy = archs.ArchPolicy(archs.default_from(default_arch), adjust)
        tools = self.toolbox.choose(policy, torch=torch, disk_gib=disk_gib).toolchain
        if min_arch:
            oldest = min(arch.parse(min_arch))
            archs.require_at_least(tools.archs, tools.arch_source, oldest, self.report.command)

    @property
    def archs(self) -> list[str]:
        """The GPUs that the build is for, as in ["8.0", "9.0a", "12.0+PTX"]."""
        self._note_archs_read()
        return list(self.toolbox.gpu_plan.toolchain.arch_names)

    @property
    def arch_flags(self) -> list[str]:
        """The flags that make nvcc compile for the build's archs."""
        self._note_archs_read()
        toolchain = self.toolbox.with_device_compiler("nvcc").toolchain
        return [*arch.nvcc_flags(toolchain.archs), *toolchain.own_flags()]

    @_as_the_caller
    def require(
        self, *packages: str, optional: Sequence[str] = (), torch_below: str | None = None
    ) -> None:
        """Install Python packages in the build's virtualenv, and those `optional` that can be had.

        From here on, `python` and other commands use that virtualenv. `torch_below` is for a source
        that doesn't compile from some release of torch on.
        """
        self._refuse_late_variables()
        below = Version.parse(torch_below) if torch_below else None
        self.toolbox.require(packages, as_list(optional), below)

    # The steps.

    @_as_the_caller
    def fetch(
        self,
        source: "str | Path | Source",
        ref: str | None = None,
        *,
        name: str = "",
        submodules: str = ".",
        shallow: bool = False,
    ) -> Path:
        """Bring a private copy of a source up to date in the work folder, and return its folder.

        The source is a git URL, a repository with a `ref`, a folder with its edits, or an archive.
        Whatever an earlier run has written in the copy is removed. Only the submodules in the folder
        `submodules` are fetched. A `shallow` clone has no tags to take a version from.
        """
        from kernsmith.builds import fetching

        self._has_run_steps = True
        if isinstance(source, str | Path):
            source = fetching.source_at(
                self.context, source, ref or "", submodules, shallow=shallow
            )
        name = fetching.folder_name(source, name, self._fetched)
        self._fetched[name] = source
        return fetching.fetch(self.context, source, name)

    @_as_the_caller
    def run(self, command: Command, name: str = "") -> None:
        """Run any plumbum command as a step, with the build's toolkit, archs, jobs and Python."""
        from kernsmith.builds import command_step

        self._has_run_steps = True
        command_step.run(self.context, self.toolbox, command, name, self._changed_variables())

    @_as_the_caller
    def library(self, output: str, command: Command, sources: Paths, **keys: Any) -> None:
        """Record a shared library for `make`. `command` is a compiler of the build's, with flags.

        The keywords are the keys of a declared target. The target's name, for --target and
        `depends`, is `output` without its "lib" and its ".so", unless `name` gives another. With
        `by_default=False`, it is built only if a target depends on it, or --target names it.
        """
        self._targets.record("", output, command, sources, keys)

    @_as_the_caller
    def extension(self, module: str, command: Command, sources: Paths, **keys: Any) -> None:
        """Record a torch extension that Python imports as `module`, as `library` does a library."""
        self._targets.record("torch-extension", module, command, sources, keys)

    @_as_the_caller
    def executable(self, output: str, command: Command, sources: Paths, **keys: Any) -> None:
        """Record a program, as `library` does a library."""
        self._targets.record("executable", output, command, sources, keys)

    def declared_targets(self, kinds: Iterable[str] = ()) -> None:
        """Record the targets in pyproject.toml. Each replaces any earlier one of the same name.

        With `kinds`, the others are built only if a target depends on them, or --target names them.
        """
        self._targets.record_declared(as_list(kinds))

    @_as_the_caller
    def make(self, *, check: Check | None = None) -> list[Path]:
        """Compile what has changed of the targets recorded since the last call, and publish them.

        Return their files. `check` gets each before it is published, as that of `publish` does.
        """
        self._refuse_late_variables()
        policy = self.toolbox.arch_policy if "toolbox" in vars(self) else None
        return self._targets.make(check, policy, follows_other_steps=self._has_run_steps)

    @property
    def sources(self) -> set[Path]:
        """The sources of all the targets that `make` has known of, built or not."""
        return set(self._targets.sources)

    @cached_property
    def _targets(self) -> "RecordedTargets":
        from kernsmith.builds.target_step import RecordedTargets

        return RecordedTargets(self.context)

    @_as_the_caller
    def wheel(
        self,
        source: "str | Path | Source",
        *,
        defines: Mapping[str, str] | None = None,
        undeclared_imports: Sequence[str] = (),
        as_is: bool = False,
        **keywords: Any,
    ) -> Path:
        """Build, check and publish a project's wheel as `kernsmith wheel` does, and return it.

        `defines` go to CMake, unless the user's CMAKE_ARGS sets them. The wheel is made to require
        those `undeclared_imports` that it imports. A project built `as_is` follows the arch list by
        itself, so its compiles keep their archs, and it gets no local version and no store.
        """
        from kernsmith.builds import wheel_step

        self._refuse_late_variables()
        request = wheel_step.WheelRequest(
            source=source,
            defines=defines or {},
            undeclared_imports=as_list(undeclared_imports),
            as_is=as_is,
            keywords=keywords,
            fetched=list(self._fetched.values()),
        )
        made = wheel_step.build_wheel(self.context, self.toolbox, request)
        self._wheels[made.path] = made
        return made.path

    @_as_the_caller
    def install(self, *wheels: str | Path) -> None:
        """Install wheels and their dependencies into the target Python, and leave its torch alone."""
        from kernsmith.builds.wheels import job

        self._refuse_late_variables()
        if self.context.runner.outcome == "checked":  # --check has built none.
            return
        paths = [absolute(Path(wheel), Path.cwd()) for wheel in wheels]
        made = [self._wheels[path] for path in paths if path in self._wheels]
        plan = made[0].plan if made else self.toolbox.plan
        urls = dict.fromkeys(paths, "") | {wheel.path: wheel.url for wheel in made}
        job.install(self.context, plan, urls)

    @_as_the_caller
    def publish(
        self,
        file: str | Path,
        *,
        name: str = "",
        exports: Sequence[str] = (),
        provided: Sequence[str] = (),
        codes: Sequence[str] | None = None,
        check: Check | None = None,
        beside: Sequence[Path] = (),
        local_version: str | bool = "",
        manylinux: bool = False,
    ) -> Path:
        """Check a library, a program or a wheel, and return its copy in the output folder.

        docs/api.md describes the keywords.
        """
        from kernsmith.builds import publish_step

        request = publish_step.PublishRequest(
            files=[absolute(Path(path), Path.cwd()) for path in (file, *as_list(beside))],
            name=name,
            exports=as_list(exports),
            provided=as_list(provided),
            codes=None if codes is None else as_list(codes),
            check=check,
            local_version=local_version,
            manylinux=manylinux,
        )
        return publish_step.publish(self.context, self.toolbox, request)

    @_as_the_caller
    def copy(self, file: str | Path, name: str = "") -> Path:
        """Put a file with nothing to check, such as a header, in the output folder. Return the copy."""
        from kernsmith.builds import publish_step

        return publish_step.copy(self.context, absolute(Path(file), Path.cwd()), name)

    def finish(self) -> None:
        """End the block: make the targets that it has recorded and not made. kernsmith calls this."""
        if "_targets" in vars(self):
            if self._targets.are_pending:
                self.make()
            self._targets.warn_of_orphans()

    def _changed_variables(self) -> set[str]:
        """Name the variables that the session has set or changed since the build began."""
        first = self._first_variables
        return {name for name, value in os.environ.items() if first.get(name) != value}

    def _note_archs_read(self) -> None:
        self._caller.variables.apply()
        self._refuse_late_variables(["arch", "cuda_home", "cuda_version"])
        self.toolbox.were_archs_read = True

    def _refuse_late_variables(self, names: Iterable[str] = ()) -> None:
        """Refuse a variable that is set too late to settle one of these options, or any."""
        changed = self._changed_variables()
        specs = declared(type(self.options))
        for name in names or specs:
            for variable in changed.intersection(specs[name].env):
                if not self.options.from_flag(name):
                    raise SettingError(
                        f"{variable} is set inside the block, after --{dashed(name)} was settled",
                        f"Set it before the `with`, or pass {name}= to building().",
                    )
