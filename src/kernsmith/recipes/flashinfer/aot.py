"""Drive FlashInfer's ahead-of-time build: choose ops, compile them, and see that it finds them."""

import fnmatch
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kernsmith import probes
from kernsmith.artifacts.binaries import binary
from kernsmith.artifacts.verify import checks
from kernsmith.builds.build import Build
from kernsmith.compile import jobs, previews
from kernsmith.compile.launcher.protocol import LauncherSettings
from kernsmith.compile.launcher_setup import Launcher
from kernsmith.compile.run import Compilation, run_compilation
from kernsmith.core import arch
from kernsmith.core.arch import Arch
from kernsmith.core.errors import CheckError, SettingError, suggestion
from kernsmith.core.runtime import process, storage
from kernsmith.core.runtime.process import Command
from kernsmith.recipes.flashinfer.tree import FlashInferTree, stage_jit_cache
from kernsmith.recipes.options import FlashInferOptions


@dataclass
class Op:
    """One of FlashInfer's kernel libraries."""

    name: str
    sources: list[str]
    own_codes: list[str]  # Those of an op that is only for certain GPUs.
    archs: list[Arch] = field(default_factory=list)  # What its library holds, once compiled.


class Aot:
    """FlashInfer's AOT build in one tree."""

    def __init__(self, build: Build[FlashInferOptions], tree: FlashInferTree) -> None:
        self.options = build.options
        self.environment = environment = build.toolbox.as_it_is()
        self.tree = tree
        self.runner = environment.runner
        self.work = environment.work
        self.archs = environment.toolchain.archs
        self.folder = self.work / "aot"
        self.objects = self.folder / "cached_ops"
        self.ninja_file = self.folder / "build.ninja"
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
        self.listing_env = self.env | {
            "PYTHONPATH": str(self.folder / "probe"),
            "FLASHINFER_DISABLE_VERSION_CHECK": "1",
        }

    def library_of(self, op: Op) -> Path:
        """Return where the build puts an op's library."""
        return self.objects / op.name / f"{op.name}.so"

    def _probe(self, request: dict[str, Any]) -> list[Path]:
        """Return the arguments with which Python puts a request to FlashInfer."""
        self.runner.do(storage.write_json, self.work / "request.json", request)
        return [probes.path("flashinfer_aot.py"), self.work / "request.json"]

    def prepare_listing(self) -> list[str | Path]:
        """Return the arguments with which Python lists the ops, and writes their ninja files.

        FlashInfer must also find a stand-in kernel, so that an unknown layout shows before any compile.
        """
        only_lists = self.options.list_ops
        self.runner.do(storage.emptied, self.folder)
        self.runner.do(self._stage_stand_in)
        seeks_stand_in = not (self.tree.bundles_kernels or only_lists)
        request = {
            "patterns": self.options.ops,
            "probe": {"probe": [*map(str, self.archs)]} if seeks_stand_in else {},
            "answer": self.folder / "answer.json",
            "ninja": None if only_lists else self.ninja_file,
        }
        folders = ["--build-dir", self.folder, "--out-dir", self.work / "kernels"]
        return [*self._probe(request), *map(str, folders)]

    def chosen_ops(self) -> list[Op]:
        """Return the ops that the listing has found for --ops, and put their names in the report."""
        ops = self._listed_ops()
        self.runner.report.results["ops"] = [op.name for op in ops]
        return ops

    def _listed_ops(self) -> list[Op]:
        answer = self.runner.do(storage.read_json, self.folder / "answer.json")
        if answer is None:
            return []
        if not answer or answer["unfound"]:
            raise SettingError(
                "this FlashInfer keeps its kernels in a layout that kernsmith doesn't know",
                "Build a version from 0.2.6 to 0.7.8, or update kernsmith.",
            )
        for pattern in self.options.ops:
            if not fnmatch.filter(answer["known"], pattern):
                hint = suggestion(pattern, answer["known"])
                fix = f"{hint if len(hint) < 200 else ''} --list-ops shows them all.".strip()
                source = self.options.origins["ops"]
                raise SettingError(f"no op matches {pattern!r}, from {source}", fix)
        return [Op(name, **facts) for name, facts in answer["ops"].items()]

    def _stage_stand_in(self) -> None:
        names = [f"sm{target.name}" for target in self.archs]
        kernels = stage_jit_cache(self.folder / "probe", "0", {"probe": names})
        storage.write(kernels / "probe/probe.so", "")

    def compile(self, ninja: Command, ops: list[Op]) -> None:
        """Compile the ops, and check that each library holds the archs that it should."""
        settings = self.launcher.settings(self.work)
        self._run(f"Compile {len(ops) or 'the'} op(s)", ninja, settings)
        for op in ops:
            op.archs = self._checked_archs(op)

    def preprocess(self, ninja: Command, ops: list[Op]) -> None:
        """Find each missing header of the ops, and compile nothing."""
        settings = self.launcher.settings(self.work)
        self.runner.do(
            previews.set_up, self.environment, settings, self.tree.folder, checks_only=True
        )
        with previews.checking(self.environment):
            self._run(f"Preprocess {len(ops) or 'the'} op(s)", ninja["-k", "0"], settings)
        if not self.options.dry_run:
            self.runner.outcome = "checked"

    def _run(self, name: str, ninja: Command, settings: LauncherSettings) -> None:
        job = Compilation(
            name=name,
            command=lambda count: ninja["-j", count],
            settings=settings,
            gib_each=jobs.TEMPLATE_GIB,
            objects=self.objects,
            is_quiet=settings.checks_only,
        )
        run_compilation(self.environment, job)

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
        python = process.program(self.environment.venv.python).with_env(**self.env)
        command = python["-IS", self._probe({"find": served})]
        self.runner.run("Ask FlashInfer for each op", command.with_cwd(site))
        return ["FlashInfer finds each op, for each arch"]
