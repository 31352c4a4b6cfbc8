"""FlashInfer wheels that hold their prebuilt kernels."""

from __future__ import annotations

import fnmatch
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kernsmith import (
    arch,
    artifact,
    compiling,
    environment,
    payload,
    python,
    source,
    storage,
    toolchain,
)
from kernsmith.arch import Arch
from kernsmith.binary import Binary
from kernsmith.build import Build
from kernsmith.environment import Venv
from kernsmith.errors import CheckError, SettingError, suggestion
from kernsmith.options import Options, git_ref, location, names, option, switch, words
from kernsmith.python import Python
from kernsmith.recipes import flashinfer_tree
from kernsmith.recipes.flashinfer_tree import Tree
from kernsmith.recipes.recipe import Recipe
from kernsmith.toolchain import Toolchain, cuda, overlay

_REPO = "https://github.com/flashinfer-ai/flashinfer.git"
_FIND_OPS = (
    "import sys; from flashinfer.jit import env; folder = env.FLASHINFER_AOT_DIR\n"
    "missing = [op for op in sys.argv[1:] if not (folder / op / f'{op}.so').exists()]\n"
    "sys.exit(f'error: FlashInfer finds no {missing[0]} in {folder}' if missing else 0)"
)


@dataclass(frozen=True)
class FlashInferOptions(Options):
    arch: str | None = option(
        "LIST",
        "GPU targets, in any spelling",
        env=("FLASHINFER_CUDA_ARCH_LIST", "TORCH_CUDA_ARCH_LIST"),
        repeats=True,
    )
    ref: str | None = option("REF", "Branch, tag or commit", git_ref, env=("FLASHINFER_GIT_REF",))
    repo: str | Path = option("URL", "Repository", location, _REPO, env=("FLASHINFER_GIT_REPO",))
    source: Path | None = option("DIR", "Build a copy of this tree instead of cloning", Path)
    ops: tuple[str, ...] = option("NAMES", "Ops, by name or pattern", names, ("*",), repeats=True)
    list_ops: bool = switch("List the ops, and build nothing", in_config=False)
    aot_args: tuple[str, ...] = option("ARGS", "Flags for flashinfer.aot", words, (), repeats=True)
    install: bool = switch(
        "Install into the target Python instead of keeping wheels",
        env=("BUILD_WHEEL",),
        env_negated=True,
    )


def prepare(build: Build, options: FlashInferOptions) -> tuple[Toolchain, Python]:
    # Upstream writes paths into its ninja files unquoted.
    toolchain.check_path(build.work, toolchain.NVCC_UNSAFE + " :;&|()<>#*?[\\", "FlashInfer")
    toolchain.check_disk(build, 10)
    build.require_tool("git")
    target = python.target(build)
    if options.install:
        python.check_installable(build, target)
    toolkit = cuda.choose(build, target.torch.cuda if target.torch else None)
    archs = toolchain.choose_archs(build, toolkit, toolchain.release_archs(arch.RELEASE, toolkit))
    toolchain.require_at_least(build, archs, Arch(75), "FlashInfer")
    if any(each.ptx for each in archs):
        build.warn("FlashInfer builds no PTX: every arch gets a cubin, and nothing more")
    archs = [Arch(each.number, each.suffix) for each in archs]
    if options.install:  # Whatever the version, a torch for another CUDA is known to be wrong.
        environment.check_torch(build, target, toolkit.version)
    return toolchain.with_nvcc(build, toolkit, archs), target


def run(build: Build, options: FlashInferOptions, setup: tuple[Toolchain, Python]) -> None:
    found, target = setup
    assert found.toolkit
    output_dir = build.output_dir(options.root / "flashinfer-dist")
    keeps_wheels = not options.list_ops and (not options.install or options.output_dir is not None)
    if keeps_wheels:
        toolchain.check_writable(build, output_dir)
    tree = _fetch(build, options, found.toolkit.version)
    torch = environment.choose_torch(
        build, target, found.toolkit.version, bound=options.install, below=tree.torch_below
    )
    venv = environment.prepare(build, target, tree.requirements, torch)
    aot = _Aot(build, options, found, tree, venv)
    ops = aot.choose_ops()
    if options.list_ops:
        build.report.results["ops"] = list(ops)
        build.say("\n".join(ops))
        return
    aot.compile(ops)
    wheels = aot.package()
    if not build.dry_run:
        contents = {wheel: artifact.inspect(wheel) for wheel in wheels}
        _check_ops([each for inside in contents.values() for each in inside], ops, found)
        aot.check_found_at_run_time(wheels, ops)
        build.report.results["ops"] = list(ops)
        if keeps_wheels:
            with artifact.Publisher(build, output_dir) as publisher:
                for wheel, inside in contents.items():
                    publisher.publish(wheel, artifact.codes(inside))
    if options.install:
        environment.install(build, target, wheels, torch)


def _fetch(build: Build, options: FlashInferOptions, cuda: arch.Version) -> Tree:
    if options.source and not (options.from_flag("ref") and not options.from_flag("source")):
        if options.from_flag("ref"):
            raise SettingError("--source and --ref name two different trees", "Pass one of them.")
        origin = options.sources["source"]
        source.require_file(options.source, "flashinfer/aot.py", "a FlashInfer tree", origin)
        folder, origin = source.private_copy(build, options.source), str(options.source)
    elif options.ref:
        folder, origin = build.work / "clone", f"FlashInfer at {options.ref}"
        source.checkout(build, "FlashInfer", options.repo, options.ref, folder)
    else:
        raise SettingError(
            "no FlashInfer version is named", "Pass --ref or --source, or set FLASHINFER_GIT_REF."
        )
    if build.dry_run:
        return Tree(folder, "VERSION", ["ninja", "wheel"], bundles_kernels=False)
    return flashinfer_tree.read(folder, cuda, origin)


class _Aot:
    """Upstream's AOT build, in one virtualenv and with one toolkit."""

    def __init__(
        self, build: Build, options: FlashInferOptions, found: Toolchain, tree: Tree, venv: Venv
    ) -> None:
        assert found.toolkit
        self.build, self.options, self.found = build, options, found
        self.tree, self.venv = tree, venv
        self.kernels = tree.folder / "aot-ops" if tree.bundles_kernels else build.work / "kernels"
        self.objects = build.work / "aot"
        cuda_tag = "cu{}{}".format(*found.toolkit.version)
        self.local_version = os.environ.get("FLASHINFER_LOCAL_VERSION") or cuda_tag
        self.torch, sites = environment.torch_in(build, venv)
        home = overlay.complete(build, found.toolkit, found.cc.path, sites)
        self.env = {
            **venv.env(home / "bin"),
            **found.env(home),
            "CC": str(found.cxx.path),  # Upstream passes this to nvcc as its host compiler.
            "FLASHINFER_CUDA_ARCH_LIST": arch.spell(found.archs, "flashinfer"),
            "TORCH_CUDA_ARCH_LIST": arch.spell(found.archs),
            "FLASHINFER_WORKSPACE_BASE": str(build.work),
            "FLASHINFER_BUILD_NO_PIP": "1",
            "BUILD_NVEP": os.environ.get("BUILD_NVEP", "0"),
            "PYTHONHASHSEED": "0",  # Upstream orders its arch flags by a set.
            **({"FLASHINFER_NO_DOWNLOAD": "1"} if options.offline else {}),
        }

    def _command(self, ops: list[str] | None) -> list[str | Path]:
        work = self.build.work
        request: dict[str, Any] = {"ops": ops, "listing": work / "ops.json", "aliases": {}}
        request["launcher"] = " ".join(self.found.cache.launcher)
        if not self.build.dry_run:
            storage.kept_for(self.objects, storage.digest(self.found.identity, self.torch))
            # nox's virtualenv lies in the checkout. Under one name, any checkout hits the cache.
            if self.venv.path != (alias := work / "venv"):
                storage.remove(alias)
                alias.symlink_to(self.venv.path)
                request["aliases"] = {f"{self.venv.path.resolve()}/": f"{alias}/"}
            storage.write_json(work / "request.json", request)
        script = [self.venv.python, payload.path("flashinfer_aot.py"), work / "request.json"]
        folders = ["--build-dir", str(self.objects), "--out-dir", str(self.kernels)]
        return [*script, *self.options.aot_args, *folders]

    def choose_ops(self) -> dict[str, Any]:
        self.build.run("List the ops", self._command(None), self.env, self.tree.folder)
        if self.build.dry_run:
            return {}
        known = storage.read_json(self.build.work / "ops.json")
        chosen: dict[str, Any] = {}
        for pattern in self.options.ops:
            if not (matches := fnmatch.filter(known, pattern)):
                hint = suggestion(pattern, known)
                raise SettingError(
                    f"no op matches {pattern!r}, from {self.options.sources['ops']}",
                    f"{hint if len(hint) < 200 else ''} --list-ops shows them all.".strip(),
                )
            chosen |= {name: known[name] for name in matches}
        return chosen

    def compile(self, ops: dict[str, Any]) -> None:
        command = self._command(list(ops))
        work = compiling.Work(
            f"Compile {len(ops) or 'the'} op(s)",
            lambda jobs: command,
            ninja_dir=self.objects / "cached_ops",
            base=self.build.work,
            gib_each=compiling.TEMPLATE_GIB,
            cuda_files=sum(op["has_cuda"] for op in ops.values()) or compiling.MANY_FILES,
            env=self.env,
            cwd=self.tree.folder,
            torch=self.torch,
        )
        compiling.compile(self.build, self.found, work)

    def package(self) -> list[Path]:
        build, tree, dist = self.build, self.tree, self.build.work / "dist"
        if not build.dry_run:
            storage.emptied(dist)
            for stale in tree.folder.glob("build/lib*"):  # setuptools would pack these too.
                storage.remove(stale)
        command = environment.build_wheel(build, self.venv, tree.folder, dist)
        build.run("Build the FlashInfer wheel", [*command, "--quiet"], self.env)
        if not tree.bundles_kernels:
            staging = build.work / "jit-cache"
            if not build.dry_run:
                version = next(dist.glob("*.whl")).name.split("-")[1]
                version += "" if "+" in version else f"+{self.local_version}"
                flashinfer_tree.stage_jit_cache(staging, self.kernels, version)
            pack = [str(self.venv.python), "-m", "wheel", "pack", "--dest-dir"]
            build.run("Build the flashinfer-jit-cache wheel", [*pack, dist, staging])
        return [dist / "WHEELS.whl"] if build.dry_run else sorted(dist.glob("*.whl"))

    def check_found_at_run_time(self, wheels: list[Path], ops: dict[str, Any]) -> None:
        with self.build.stage("Check that FlashInfer finds the kernels"):
            site = environment.unpack(self.build, self.venv, wheels)
            check = [str(self.venv.python), "-c", _FIND_OPS, *ops]
            self.build.run("Import FlashInfer", check, {**self.env, "PYTHONPATH": str(site)}, site)
            storage.remove(site)


def _check_ops(libraries: list[Binary], ops: dict[str, Any], found: Toolchain) -> None:
    by_op = {Path(library.name).stem: library for library in libraries}
    for name, op in ops.items():
        if name not in by_op:
            raise CheckError(
                f"the wheels hold no kernel for the op {name}",
                "Try another FlashInfer version: this one packages its kernels in an unknown way.",
            )
        library = by_op[name]
        if op["own_codes"]:  # An op for certain GPUs only.
            artifact.require_codes(library.name, [library], op["own_codes"])
        elif library.units:
            # Recent versions add suffixes of their own.
            numbers = {each.number: each.name for each in library.archs if each.cubin}
            wanted = [
                f"sm_{e.name if e.suffix else numbers.get(e.number, e.name)}" for e in found.archs
            ]
            artifact.require_codes(library.name, [library], wanted)


RECIPE = Recipe(
    "flashinfer_wheel",
    "Build FlashInfer wheels with prebuilt kernels.",
    FlashInferOptions,
    prepare,
    run,
    own_work_folder=lambda options: storage.cached_work(options.root) / "flashinfer_wheel",
)
