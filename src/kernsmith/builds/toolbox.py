"""The tools that a build's own commands run with: chosen at first need, downloaded at first use."""

import os
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from kernsmith.artifacts.publish.publisher import Publisher
from kernsmith.builds.context import BuildContext
from kernsmith.builds.plan import Needs, Plan
from kernsmith.builds.wheels.options import UNSAFE_FOR_BACKENDS, PackageOptions, WheelOptions
from kernsmith.core.arch import Version
from kernsmith.core.errors import MachineError, SettingError
from kernsmith.core.runtime import process, storage
from kernsmith.core.runtime.process import Command
from kernsmith.core.settings.options import Options
from kernsmith.toolchain import base, corex, host, rocm
from kernsmith.toolchain.base import Toolchain
from kernsmith.toolchain.cuda import nvcc, toolkits
from kernsmith.toolchain.cuda.archs import ArchPolicy
from kernsmith.toolchain.environment import BuildEnvironment
from kernsmith.toolchain.python import interpreter
from kernsmith.toolchain.python.interpreter import Python
from kernsmith.toolchain.python.virtualenv import Venv, VenvContents
from kernsmith.toolchain.tools.uv import Uv


@dataclass(frozen=True)
class _Requirements:
    """What `Build.require` has asked for so far."""

    needs: Sequence[str] = ()
    optional: Sequence[str] = ()


class Toolbox:
    """The compilers, the Python and the torch behind `Build.nvcc`, `Build.run` and their kin.

    A session never says beforehand what it needs, so each choice waits until a step depends on it. A
    `Plan` is such a choice, and downloads nothing. A `BuildEnvironment` is a plan whose tools are
    there.
    """

    def __init__(self, context: BuildContext) -> None:
        self._whole = context
        self._runner = context.runner
        self._options = context.options
        self.arch_policy: ArchPolicy | None = None  # Set by `choose`.
        self.were_archs_read = False  # The session has read them, presumably to compile for them.
        self._gpu_plan: Plan | None = None
        self._wants = ""  # The device compiler that the session has used by name.
        self._requirements: _Requirements | None = None
        self._environment: BuildEnvironment | None = None
        self._publisher: Publisher | None = None

    @cached_property
    def _context(self) -> BuildContext:
        return self._whole.part("commands", self._options, UNSAFE_FOR_BACKENDS)

    def choose(self, policy: ArchPolicy, *, torch: bool, disk_gib: float) -> Plan:
        """Choose nvcc and its archs for the rest of the build. Nothing is downloaded yet."""
        self._environment = None
        options = self._options
        self.arch_policy = policy
        self._wants = "nvcc"
        if isinstance(options, WheelOptions):
            # These may also ask for ROCm, or tell CMake of archs.
            from kernsmith.builds.wheels import job

            self._gpu_plan = job.plan(self._context, options, policy, with_torch=torch)
            return self._gpu_plan
        installs = isinstance(options, PackageOptions) and options.install
        needs = Needs(
            toolchain=self._device_toolchain,
            disk_gib=disk_gib,
            torch=torch,
            install=installs,
            cache=True,
        )
        self._gpu_plan = self._with_usual_torch(self._context.plan(needs))
        return self._gpu_plan

    def require(self, needs: Sequence[str], optional: Sequence[str], below: Version | None) -> None:
        """Install packages in the build's virtualenv, whose Python the commands then run."""
        earlier = self._requirements or _Requirements()
        self._requirements = _Requirements([*earlier.needs, *needs], [*earlier.optional, *optional])
        if below:
            self._gpu_plan = self.gpu_plan.with_torch(below=below)
        self._environment = None
        self.for_commands()

    @property
    def gpu_plan(self) -> Plan:
        """The plan with a device compiler."""
        if not self._gpu_plan:
            needs = Needs(toolchain=self._device_toolchain, torch_in_place=True)
            self._gpu_plan = self._with_usual_torch(self._context.plan(needs))
            self._environment = None
        return self._gpu_plan

    @property
    def plan(self) -> Plan:
        """The plan that is in use, or else one with the host's compilers alone."""
        return self._gpu_plan or self._host_plan

    @property
    def expects_archs(self) -> bool:
        """Whether the user or the session has asked for the build's archs, so that files need them."""
        return bool(self._options.arch or self.arch_policy or self.were_archs_read)

    def with_device_compiler(self, name: str = "") -> BuildEnvironment:
        """Return the environment with nvcc, with CoreX, or with whichever the settings mean."""
        if name and self._gpu_plan and self._gpu_plan.toolchain.kind != name:
            self._gpu_plan = None
        self._wants = name or self._wants
        return self._prepared(self.gpu_plan)

    def as_it_is(self) -> BuildEnvironment:
        """Return the environment that is in use, or else one with the host's compilers alone."""
        return self._prepared(self.plan)

    def publisher(self) -> Publisher:
        """Return the publisher for the environment as it is. It notes what its checks have read."""
        environment = self.as_it_is()
        if not self._publisher or self._publisher.environment is not environment:
            self._publisher = self._whole.publisher(environment)
        return self._publisher

    def for_commands(self) -> BuildEnvironment | None:
        """Return the environment for any command, which may or may not compile for a GPU.

        A toolkit is downloaded only if one is asked for. Without that, what this machine lacks
        stops no command: None stands for a machine with no compiler at all.
        """
        if self._gpu_plan or self._asks_for_gpu():
            return self.with_device_compiler()
        if self._environment:
            return self._environment
        try:
            if self._options.cuda_home or _has_corex() or next(toolkits.installed(), None):
                return self.with_device_compiler()
        except (MachineError, SettingError) as error:
            self._gpu_plan = None
            self._runner.warn(f"commands get no CUDA toolkit: {error.message}. {error.fix}")
        has_compiler = host.preferred(self._runner, self._options)[0]
        return self.as_it_is() if has_compiler or self._requirements else None

    def for_program(self) -> BuildEnvironment:
        """Return the environment for a program that may compile at any time, beside others like it.

        Its folder is named after the tools, so that a path changes exactly when they do.
        """
        needs = Needs(toolchain=self._device_toolchain, torch_in_place=True, cache=True)
        plan = self._with_usual_torch(self._context.plan(needs).with_toolkit_for_torch(""))
        python = plan.target_python
        tools = plan.toolchain.provide(self._runner, Uv.of(plan.options))
        if python.torch and python.torch.cuda and tools.cuda and not plan.torch:
            self._runner.warn(f"{python.torch} can't load what CUDA {tools.cuda} compiles")
        options = plan.options
        torch = python.torch and python.torch.identity
        # A JIT knows nothing of the archs that the launcher puts in.
        archs = tools.arch_names if options.arch else None
        key = storage.digest(
            tools.identity, python.executable, torch, archs, options.workarounds, sys.executable
        )
        work = plan.workspace.folder
        self._runner.do((work / key).mkdir, exist_ok=True)
        workspace = replace(
            plan.workspace, folder=work / key, slots=work / f"slots-{os.uname().nodename}"
        )
        return self._prepared(replace(plan, toolchain=tools, workspace=workspace))

    def _asks_for_gpu(self) -> bool:
        """Tell whether the settings do. An image presets the arch list and CUDA_HOME for anyone."""
        options = self._options
        is_named = [
            options.origins[name].kind in ("flag", "config") for name in ("arch", "cuda_home")
        ]
        return any(is_named) or bool(options.cuda_version or options.torch)

    def _device_toolchain(self, settled: Options, python: Python | None) -> Toolchain:
        archs = (settled.arch or "").lower()
        names_cuda = settled.from_flag("cuda_version") or settled.from_flag("cuda_home")
        is_corex = "ivcore" in archs or (_has_corex() and not names_cuda)
        if self._wants == "corex" or (is_corex and not self._wants):
            return corex.choose(
                self._runner, settled, getattr(settled, "corex_root", _corex_root())
            )
        if "gfx" in archs and not self._wants:
            return rocm.choose(self._runner, settled, {})
        return nvcc.choose(self._runner, settled, python, self.arch_policy)

    def _with_usual_torch(self, plan: Plan) -> Plan:
        """Add the torch that --torch names, or else the Python's own if it suits the toolkit."""
        if plan.torch:
            return plan
        if plan.options.torch:
            return plan.with_torch()
        own = plan.target_python.torch
        cuda = plan.toolchain.cuda
        if own and own.cuda and cuda and own.cuda.major == cuda.major and plan.needs.torch_in_place:
            return replace(plan, torch=own)
        return plan

    @cached_property
    def _host_plan(self) -> Plan:
        toolchain = base.host_only(*self.host_compilers)
        return self._context.plan(Needs(toolchain=lambda *_: toolchain))

    def _prepared(self, plan: Plan) -> BuildEnvironment:
        if not self._environment:
            wanted = self._requirements
            if wanted or isinstance(plan.torch, Version):
                wanted = wanted or _Requirements()
                lends = not self._options.command_name  # A session's scripts expect its packages.
                environment = plan.prepare(wanted.needs, wanted.optional, lends_packages=lends)
            else:
                # NVIDIA's wheels in the user's Python supply libraries, with or without a torch.
                sites = [Path(site) for site in plan.target_python.sites]
                environment = replace(plan.prepare_in_place(), library_sites=sites)
            tools = environment.toolchain
            can_be_copied = not isinstance(tools, nvcc.Nvcc) or tools.toolkit.has_own_folder
            self._environment = environment.completed() if can_be_copied else environment
        return self._environment

    @cached_property
    def host_compilers(self) -> tuple[host.Compiler, host.Compiler]:
        """The C and the C++ compiler, whatever the toolkit."""
        return host.choose(self._runner, self._options)

    def python(self) -> Path:
        """Return the Python that commands run: the target, or the virtualenv's once that is filled."""
        if self._requirements or self._options.torch or (self._gpu_plan and self._gpu_plan.torch):
            environment = self.for_commands()
            if environment and not environment.program_folders:
                return environment.venv.python
        return interpreter.find(self._runner, self._options).executable

    def installed_program(self, name: str) -> Command:
        """Return ninja or CMake: the virtualenv's, kernsmith's, the machine's, or one from PyPI."""
        homes = [self._context.workspace.session]
        if self._requirements and self._environment:
            homes.insert(0, self._environment.venv.path)
        for home in filter(None, homes):
            if (home / "bin" / name).exists():
                return process.program(home / "bin" / name)
        if shutil.which(str(process.own_program(name))):
            return process.own_program(name)
        venv = Venv.choose(self._context.work / name, Uv.of(self._options), None)
        venv.fill(self._runner, VenvContents([name]))
        return process.program(venv.path / "bin" / name)


def _corex_root() -> Path:
    return Path(os.environ.get("COREX_ROOT") or corex.ROOT)


def _has_corex() -> bool:
    return bool(corex.find(_corex_root()))
