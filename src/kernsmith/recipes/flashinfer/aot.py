"""FlashInfer's ahead-of-time build: choose ops, compile and pack them, and see them found."""

import fnmatch
import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kernsmith import arch, probes
from kernsmith.binaries import binary, wheelfile
from kernsmith.binaries.wheelfile import steady_time
from kernsmith.compile import compiling
from kernsmith.compile.launching import Launcher
from kernsmith.environment import Environment
from kernsmith.errors import CheckError, SettingError, suggestion
from kernsmith.launcher.launch import INSIDE
from kernsmith.recipes.flashinfer import tree as flashinfer_tree
from kernsmith.recipes.flashinfer.tree import Tree
from kernsmith.runtime import process, storage
from kernsmith.runtime.process import Command
from kernsmith.settings.options import Source
from kernsmith.verify import checks
from kernsmith.wheels import builder as wheels

_SHARED_FIELDS = ("Author", "License-Expression", "Project-URL", "Requires-Python")
_SHAPES_PYTHON_WHEEL = re.compile("FLASHINFER_|BUILD_N|SOURCE_DATE")  # Variables.
Ops = dict[str, Any]


class Aot:
    def __init__(self, environment: Environment, tree: Tree) -> None:
        self.environment, self.runner, self.work = environment, environment.runner, environment.work
        self.tree, self.archs = tree, environment.toolchain.archs
        self.folder, self.objects = self.work / "aot", self.work / "aot/cached_ops"
        env = Launcher(environment).wrap_compilers()
        self.env = env | {
            "CC": env["CXX"],  # Upstream passes this to nvcc as its host compiler.
            "FLASHINFER_CUDA_ARCH_LIST": arch.spell(self.archs, "flashinfer"),
            "FLASHINFER_WORKSPACE_BASE": str(self.work),
            "FLASHINFER_BUILD_NO_PIP": "1",
            "BUILD_NVEP": os.environ.get("BUILD_NVEP", "0"),
            "PYTHONDONTWRITEBYTECODE": "",  # Or the checks would compile torch's Python again.
            "PYTHONHASHSEED": "0",  # Upstream orders its arch flags by a set.
            **({"FLASHINFER_NO_DOWNLOAD": "1"} if environment.options.offline else {}),
        }

    def _ask(self, request: dict[str, Any], *flags: str) -> Command:
        self.runner.do(storage.write_json, self.work / "request.json", request)
        python = process.program(self.environment.venv.python).with_env(**self.env)
        return python[flags, probes.path("flashinfer_aot.py"), self.work / "request.json"]

    def choose_ops(
        self, patterns: Sequence[str], source: Source, flags: Sequence[str], only_list: bool
    ) -> Ops:
        """Also has FlashInfer write their ninja files, and look for a kernel in a trial package."""
        self.runner.do(storage.emptied, self.folder)
        self.runner.do(Launcher(self.environment).clear_journal)
        self.runner.do(Launcher(self.environment).configure, self.work)
        probe = {} if self.tree.bundles_kernels or only_list else {"probe": [*map(str, self.archs)]}
        self.runner.do(self._stage_probe)
        request = {"patterns": patterns, "probe": probe, "answer": self.folder / "answer.json"}
        command = self._ask(request | {"ninja": None if only_list else self.folder / "build.ninja"})
        command = command[flags, "--build-dir", self.folder, "--out-dir", self.work / "kernels"]
        env = {"PYTHONPATH": str(self.folder / "probe"), "FLASHINFER_DISABLE_VERSION_CHECK": "1"}
        self.runner.run("List the ops", command.with_env(**env).with_cwd(self.tree.folder))
        if (answer := self.runner.do(storage.read_json, self.folder / "answer.json")) is None:
            return {}
        if not answer or answer["unfound"]:
            raise SettingError(
                "this FlashInfer keeps its kernels in a layout that kernsmith doesn't know",
                "Build a version from 0.2.6 to 0.7.8, or update kernsmith.",
            )
        for pattern in (each for each in patterns if not fnmatch.filter(answer["known"], each)):
            hint = suggestion(pattern, answer["known"])
            raise SettingError(
                f"no op matches {pattern!r}, from {source}",
                f"{hint if len(hint) < 200 else ''} --list-ops shows them all.".strip(),
            )
        return dict(answer["ops"])

    def _stage_probe(self) -> None:
        names = [f"sm{each.name}" for each in self.archs]
        kernels = flashinfer_tree.stage_jit_cache(self.folder / "probe", "0", {"probe": names})
        storage.write(kernels / "probe/probe.so", "")

    def compile(self, ops: Ops) -> None:
        ninja = self.environment.venv.program("ninja").with_env(**self.env)
        job = compiling.Compilation(
            f"Compile {len(ops) or 'the'} op(s)",
            lambda jobs: ninja["-C", self.objects, "-f", self.folder / "build.ninja", "-j", jobs],
            base=self.work,
            gib_each=compiling.TEMPLATE_GIB,
            cuda_files=sum(name.endswith(".cu") for op in ops.values() for name in op["sources"]),
            objects=self.objects,
        )
        compiling.compile(self.environment, job)

    def _checked_archs(self, name: str, op: dict[str, Any]) -> list[arch.Arch]:
        """The archs that an op's library holds, which must be all that it was compiled for."""
        if not (path := self.objects / name / f"{name}.so").exists():
            raise CheckError(
                f"FlashInfer's build made no kernel for the op {name}",
                "Try another FlashInfer version: this one builds its kernels in an unknown way.",
            )
        library = binary.read(path)
        # Recent versions add suffixes of their own. An op for certain GPUs has its own list.
        names = {each.number: each.name for each in library.archs if each.cubin}
        usual = [f"sm_{e.name if e.suffix else names.get(e.number, e.name)}" for e in self.archs]
        if library.archs:
            checks.require_codes(library.name, library.codes, op["own_codes"] or usual)
        return [each for each in library.archs if each.cubin] or list(self.archs)

    def package(self, ops: Ops, content: str) -> list[Path]:
        """`content` stands for the tree, as in Shortcut."""
        runner, dist = self.runner, self.work / "dist"
        for name, op in ops.items():
            op["archs"] = self._checked_archs(name, op)
        runner.do(storage.emptied, dist)
        if self.tree.bundles_kernels:
            self._copy_kernels(ops, self.tree.folder / "aot-ops")
            self._build_python_wheel()
        else:
            self._python_wheel_once(content)
            runner.do(self._stage, ops)
            pack = process.program(self.environment.venv.python)["-m", "wheel", "pack"]
            command = pack["--dest-dir", dist, self.work / "jit-cache"].with_env(**steady_time())
            runner.run("Build the flashinfer-jit-cache wheel", command)
        return runner.do(sorted, dist.glob("*.whl")) or []

    def _build_python_wheel(self) -> None:
        command = wheels.backend_command(self.environment, self.tree.folder)["--quiet"]
        self.runner.run("Build the FlashInfer wheel", command.with_env(**self.env, **{INSIDE: "1"}))

    def _python_wheel_once(self, content: str) -> None:
        """It takes minutes and holds no kernel, so every work folder shares it."""
        variables = {k: v for k, v in os.environ.items() if _SHAPES_PYTHON_WHEEL.match(k)}
        backend = sorted(n for n in self.environment.venv.installed() if n.startswith("setuptools"))
        key = storage.digest(content, variables, backend)
        kept = storage.user_cache() / "wheels" / key
        if self.runner.do(storage.is_stamped, kept, key):
            shutil.copy(next(kept.glob("*.whl")), self.work / "dist")
        else:
            self._build_python_wheel()
            if content:
                self.runner.do(self._keep, kept, key)

    def _keep(self, folder: Path, key: str) -> None:
        storage.claim(folder.parent)
        with self.runner.lock(folder.parent, "another build"):
            if not storage.is_stamped(folder, key):
                shutil.copy(next(self.work.glob("dist/*.whl")), storage.emptied(folder))
                storage.stamp(folder, key)

    def _stage(self, ops: Ops) -> None:
        python = wheelfile.read(next(self.work.glob("dist/*.whl")))
        version = python.version
        if "+" not in version:
            version += "+cu" + "".join(self.environment.toolchain.version.split(".")[:2])
        archs = {name: [f"sm{each.name}" for each in op["archs"]] for name, op in ops.items()}
        fields = {name: value for name in _SHARED_FIELDS for value in python.field(name)[:1]}
        staging, licence = self.work / "jit-cache", self.tree.folder / "LICENSE"
        self._copy_kernels(
            ops, flashinfer_tree.stage_jit_cache(staging, version, archs, fields, licence)
        )

    def _copy_kernels(self, ops: Ops, folder: Path) -> None:
        for name in ops:
            shutil.copy(self.objects / name / f"{name}.so", storage.emptied(folder / name))

    def check_found_at_run_time(self, ops: Ops, site: Path) -> list[str]:
        def served(op: dict[str, Any]) -> list[str]:
            return [str(a) for a in self.archs if any(h.runs_on(a.number) for h in op["archs"])]

        command = self._ask({"find": {name: served(op) for name, op in ops.items()}}, "-IS")
        self.runner.run("Ask FlashInfer for each op", command.with_cwd(site))
        return ["FlashInfer finds each op, for each arch"]
