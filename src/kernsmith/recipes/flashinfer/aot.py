"""Drive FlashInfer's ahead-of-time build: choose ops, compile them, and see that it finds them."""

import fnmatch
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kernsmith import probes
from kernsmith.artifacts.binaries import binary
from kernsmith.artifacts.verify import checks
from kernsmith.compile import jobs
from kernsmith.compile.launcher_setup import Launcher
from kernsmith.compile.run import Compilation, run_compilation
from kernsmith.core import arch
from kernsmith.core.arch import Arch
from kernsmith.core.errors import CheckError, SettingError, suggestion
from kernsmith.core.runtime import process, storage
from kernsmith.core.runtime.process import Command
from kernsmith.core.settings.options import Source
from kernsmith.recipes.flashinfer.tree import FlashInferTree, stage_jit_cache
from kernsmith.toolchain.environment import BuildEnvironment


@dataclass
class Op:
    """One of FlashInfer's kernel libraries."""

    name: str
    sources: list[str]
    own_codes: list[str]  # Those of an op that is only for certain GPUs.
    archs: list[Arch] = field(default_factory=list)  # What its library holds, once compiled.


class Aot:
    """FlashInfer's AOT build in one tree."""

    def __init__(self, environment: BuildEnvironment, tree: FlashInferTree) -> None:
        self.environment = environment
        self.tree = tree
        self.runner = environment.runner
        self.work = environment.work
        self.archs = environment.toolchain.archs
        self.folder = self.work / "aot"
        self.launcher = Launcher(environment)
        compilers = self.launcher.wrap_compilers()
        self.env = compilers | {
            "CC": compilers["CXX"],  # Upstream passes this to nvcc as its host compiler.
            "FLASHINFER_CUDA_ARCH_LIST": arch.spell(self.archs, "flashinfer"),
            "FLASHINFER_WORKSPACE_BASE": str(self.work),
            "FLASHINFER_BUILD_NO_PIP": "1",
            "BUILD_NVEP": os.environ.get("BUILD_NVEP", "0"),
            "PYTHONDONTWRITEBYTECODE": "",  # Or the checks would compile torch's Python again.
            "PYTHONHASHSEED": "0",  # Upstream orders its arch flags by a set.
        }
        if environment.options.offline:
            self.env["FLASHINFER_NO_DOWNLOAD"] = "1"

    def library_of(self, op: Op) -> Path:
        """Return where the build puts an op's library."""
        return self.folder / "cached_ops" / op.name / f"{op.name}.so"

    def _probe(self, request: dict[str, Any], *python_flags: str) -> Command:
        self.runner.do(storage.write_json, self.work / "request.json", request)
        python = process.program(self.environment.venv.python).with_env(**self.env)
        return python[python_flags, probes.path("flashinfer_aot.py"), self.work / "request.json"]

    def choose_ops(
        self, patterns: Sequence[str], source: Source, flags: Sequence[str], *, only_lists: bool
    ) -> list[Op]:
        """List the ops that match, and have FlashInfer write their ninja files.

        It must also find a stand-in kernel, so that an unknown layout shows before any compile.
        """
        self.runner.do(storage.emptied, self.folder)
        self.runner.do(self.launcher.clear_journal)
        self.runner.do(self.launcher.configure, self.launcher.settings(self.work))
        self.runner.do(self._stage_stand_in)
        seeks_stand_in = not (self.tree.bundles_kernels or only_lists)
        request = {
            "patterns": patterns,
            "probe": {"probe": [*map(str, self.archs)]} if seeks_stand_in else {},
            "answer": self.folder / "answer.json",
            "ninja": None if only_lists else self.folder / "build.ninja",
        }
        command: Command = self._probe(request)[flags, "--build-dir", self.folder]
        command = command["--out-dir", self.work / "kernels"].with_cwd(self.tree.folder)
        env = {"PYTHONPATH": str(self.folder / "probe"), "FLASHINFER_DISABLE_VERSION_CHECK": "1"}
        self.runner.run("List the ops", command.with_env(**env))

        answer = self.runner.do(storage.read_json, self.folder / "answer.json")
        if answer is None:
            return []
        if not answer or answer["unfound"]:
            raise SettingError(
                "this FlashInfer keeps its kernels in a layout that kernsmith doesn't know",
                "Build a version from 0.2.6 to 0.7.8, or update kernsmith.",
            )
        for pattern in patterns:
            if not fnmatch.filter(answer["known"], pattern):
                hint = suggestion(pattern, answer["known"])
                fix = f"{hint if len(hint) < 200 else ''} --list-ops shows them all.".strip()
                raise SettingError(f"no op matches {pattern!r}, from {source}", fix)
        return [Op(name, **facts) for name, facts in answer["ops"].items()]

    def _stage_stand_in(self) -> None:
        names = [f"sm{target.name}" for target in self.archs]
        kernels = stage_jit_cache(self.folder / "probe", "0", {"probe": names})
        storage.write(kernels / "probe/probe.so", "")

    def compile(self, ops: list[Op]) -> None:
        """Compile the ops, and check that each library holds the archs that it should."""
        objects = self.folder / "cached_ops"
        ninja = self.environment.venv.program("ninja").with_env(**self.env)
        ninja = ninja["-C", objects, "-f", self.folder / "build.ninja"]
        job = Compilation(
            name=f"Compile {len(ops) or 'the'} op(s)",
            command=lambda count: ninja["-j", count],
            settings=self.launcher.settings(self.work),
            gib_each=jobs.TEMPLATE_GIB,
            cuda_files=sum(source.endswith(".cu") for op in ops for source in op.sources),
            objects=objects,
        )
        run_compilation(self.environment, job)
        for op in ops:
            op.archs = self._checked_archs(op)

    def _checked_archs(self, op: Op) -> list[Arch]:
        if not self.library_of(op).exists():
            raise CheckError(
                f"FlashInfer's build made no kernel for the op {op.name}",
                "Try another FlashInfer version: this one builds its kernels in an unknown way.",
            )
        library = binary.read(self.library_of(op))
        cubins = [held for held in library.archs if held.cubin]
        # Recent versions add suffixes of their own.
        by_number = {held.number: held for held in cubins}
        usual = [
            wanted if wanted.suffix else by_number.get(wanted.number, wanted)
            for wanted in self.archs
        ]
        if library.archs:
            codes = op.own_codes or [f"sm_{target.name}" for target in usual]
            checks.require_codes(library.name, library.codes, codes)
        return cubins or list(self.archs)

    def check_found_at_run_time(self, ops: list[Op], site: Path) -> list[str]:
        """Ask the FlashInfer that is installed in `site` for each op, on each GPU that it serves."""
        served = {
            op.name: [
                str(gpu) for gpu in self.archs if any(held.runs_on(gpu.number) for held in op.archs)
            ]
            for op in ops
        }
        command = self._probe({"find": served}, "-IS")
        self.runner.run("Ask FlashInfer for each op", command.with_cwd(site))
        return ["FlashInfer finds each op, for each arch"]
