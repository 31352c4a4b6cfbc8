"""A wheel of any GPU project: a folder, an sdist, a git URL or a requirement."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from kernsmith import arch
from kernsmith.arch import Arch
from kernsmith.environment import Plan
from kernsmith.errors import SettingError, origin
from kernsmith.lifecycle.build import Build
from kernsmith.lifecycle.execution import recipe
from kernsmith.runtime import storage
from kernsmith.runtime.runner import Runner
from kernsmith.settings.options import Source, absolute, git_ref, location, option, switch
from kernsmith.toolchain.cuda import nvcc
from kernsmith.toolchain.cuda.toolkits import Toolkit
from kernsmith.tools import cmake, git, sdists
from kernsmith.wheels import builder as wheels
from kernsmith.wheels.builder import Tree, WheelOptions

_REQUIREMENT = re.compile(r"[A-Za-z0-9][\w.-]*(\[[\w,]*\])? *([<>=!~]=?[\w.*+!=<>~, ]+)?")


class GitSource(NamedTuple):
    repo: str | Path
    ref: str
    subfolder: str

    @classmethod
    def parse(cls, text: str) -> "GitSource":
        """git+URL, then perhaps @REF, then perhaps #subdirectory=FOLDER, as pip takes it."""
        url, _, fragment = text.removeprefix("git+").partition("#")
        host, path = re.findall(r"(?s)^(\w+://[^/]*|[^/:]*:|)(.*)", url)[0]
        path, has_ref, ref = path.partition("@")
        subfolder = next(iter(re.findall(r"subdirectory=([^&]+)", fragment)), ".")
        if not path or (has_ref and not ref) or {"..", "/"} & {*Path(subfolder).parts}:
            raise SettingError(f"{text!r} is not a git source", "Write git+URL@REF.")
        return cls(location(host + path), git_ref(ref or "HEAD"), subfolder)


@dataclass(frozen=True)
class AnyWheelOptions(WheelOptions):
    source: str | None = option(
        "SOURCE", "A folder, an sdist, git+URL@ref or a requirement", positional=True
    )
    local_version: bool = switch("Add CUDA and torch to the version, as in +cu130torch2.16", True)

    @property
    def path(self) -> Path:
        base = self.root if self.sources["source"].kind == "config" else self.started_in
        return absolute(Path(self.source or ""), base)


def _work_folder(options: AnyWheelOptions) -> Path:
    """One for each project, outside every tree."""
    source = options.path if options.path.exists() else re.split("[@=<>~]", options.source or "")[0]
    return storage.cached_work(options.root) / f"wheel-{storage.digest(source)}"


@recipe(AnyWheelOptions, work_folder=_work_folder, unsafe=cmake.UNSAFE + " &|()<>#")
def wheel(build: Build, options: AnyWheelOptions) -> None:
    """Build a wheel of any GPU project. This runs the project's code."""
    plan = wheels.plan(build, options, lambda _: _visible_or_all)
    with origin(options.sources["source"] if options.source else "SOURCE"):
        tree = _tree(build, options, plan)
    wheels.build_wheel(build, options, plan, tree)


def _visible_or_all(runner: Runner, toolkit: Toolkit) -> tuple[list[Arch], Source]:
    default = nvcc.visible_or_oldest if nvcc.visible_archs() else nvcc.as_far_as_known(arch.RELEASE)
    return default(runner, toolkit)


def _tree(build: Build, options: AnyWheelOptions, plan: Plan) -> Tree:
    runner, source, path, offline = build.runner, options.source, options.path, options.offline
    if not source:
        raise SettingError(
            "no project is named", "Name a folder, an sdist, git+URL@ref or a requirement."
        )
    if source.startswith("git+"):
        (repo, ref, subfolder), clone = GitSource.parse(source), build.work / "clone"

        def fetch() -> Path:
            git.checkout(
                runner, "the project", repo, ref, clone, offline=offline, submodules=subfolder
            )
            return clone / subfolder

        return Tree(runner.do(git.remote_state, repo, ref, offline) or "", fetch, sets_archs=True)
    if path.is_dir():
        return Tree(path, sets_archs=True, is_copied=True)
    if path.is_file() and source.endswith(sdists.SUFFIXES):
        folder = sdists.unpacked(runner, path)
    elif _REQUIREMENT.fullmatch(source) and not source.endswith((*sdists.SUFFIXES, ".whl")):
        assert plan.python
        folder = sdists.fetch(runner, source, plan.python.version, build.work / "sdist", offline)
    else:
        problem = f"{source} is not a folder, an sdist, a git+ URL or a requirement"
        raise SettingError(problem, "Check its path. A repository's URL starts with git+.")
    return Tree(
        folder, None if folder.exists() else lambda: folder, sets_archs=True, is_copied=True
    )
