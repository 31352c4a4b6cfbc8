"""Fit a build's plan to one project: its Python, its oldest arch and its bounds on torch."""

from dataclasses import replace
from pathlib import Path

from kernsmith.artifacts.verify.python_code import PythonCode
from kernsmith.builds.plan import Plan
from kernsmith.builds.wheels.project import Project
from kernsmith.builds.wheels.spec import Discovered
from kernsmith.core.settings.projects import ProjectConfig
from kernsmith.toolchain.cuda import archs
from kernsmith.toolchain.python import requirements, torch_releases
from kernsmith.toolchain.python.interpreter import Torch


def fitted(
    plan: Plan, project: Project, project_config: ProjectConfig, discovered: Discovered, name: str
) -> Plan:
    """Check the project against the plan, and return that with a torch if its build needs one.

    `name` is for errors, in case the project's own isn't known yet.
    """
    project.check_python(plan.target_python.full_version)
    tools = plan.toolchain
    if project_config.min_arch:
        name = project.name or name
        archs.require_at_least(tools.archs, tools.arch_source, project_config.min_arch, name)
    needs = [*project.build_requires, *project_config.requires]
    needs += discovered.extra_requirements or ()
    if discovered.wants_torch or any(map(requirements.is_torch, needs)):
        return plan.with_torch(bounds=_torch_bounds(plan, project, discovered))
    return replace(plan, torch=None)


def warn_of_torch_bounds(
    plan: Plan, project: Project, discovered: Discovered, torch: Torch | None
) -> None:
    """Warn if the user's torch is one that the project rules out. The user's choice wins."""
    bounds = _torch_bounds(plan, project, discovered)
    if torch and not torch_releases.allows(bounds, torch.version):
        plan.runner.warn(
            f"{project.name} asks for torch{bounds}, but is built against {torch}. "
            "The wheel will require that torch"
        )


def _torch_bounds(plan: Plan, project: Project, discovered: Discovered) -> str:
    stated = [*project.build_requires, *(discovered.extra_requirements or ())]
    stated += project.dependencies or ()
    return requirements.torch_bounds(stated, plan.target_python.full_version)


def imports_torch(script: Path) -> bool:
    """Tell whether a setup.py is sure to import torch, which spares the attempt that would show it."""
    if not script.is_file():
        return False
    imported = PythonCode([script.name], lambda _: script.read_bytes()).certain_imports()
    return "torch" in imported
