"""Install requirements into a Python, and build those that have to be built."""

import os
import tempfile
from dataclasses import replace
from pathlib import Path

from kernsmith.builds.build import Build
from kernsmith.builds.context import BuildContext
from kernsmith.builds.installer import changing, installing
from kernsmith.builds.installer.checking import EnvironmentChecker
from kernsmith.builds.installer.repairing import Repair
from kernsmith.builds.installer.request import InstallRequest, line_for
from kernsmith.builds.installer.stage import own_sites
from kernsmith.core.errors import CheckError, KernsmithError, SettingError
from kernsmith.core.runtime import process
from kernsmith.core.settings.options import detected
from kernsmith.recipes.options import InstallOptions
from kernsmith.toolchain.python import interpreter
from kernsmith.toolchain.python.installed import packages_in
from kernsmith.toolchain.python.installing import check_installable
from kernsmith.toolchain.python.interpreter import Python
from kernsmith.toolchain.tools.uv import Uv


def install(build: Build[InstallOptions]) -> None:
    """Install packages, and build those that need it. This runs their code."""
    options = build.options
    context = build.context
    is_asked = options.source or options.editable or options.requirement or options.group
    if not is_asked and not options.repair:
        fix = "Name a package, or pass -r FILE, -e FOLDER or --repair."
        raise SettingError("nothing to install is named", fix)
    python = _target(context, options)
    check_installable(context.runner, python)
    if context.runner.do(changing.recover, context.runner, python):
        python = interpreter.describe(python.executable)
    if is_asked:
        lines = [line_for(text, options.base_of("source")) for text in options.source]
        lines += [
            line_for(text, options.base_of("editable"), is_editable=True)
            for text in options.editable
        ]
        if options.torch:
            lines.append(f"torch=={options.torch}.*")
        installing.install(context, InstallRequest(options, python, lines, options.prefer_binary))
    if options.repair:
        _repair(context, options, interpreter.describe(python.executable) if is_asked else python)


def _target(context: BuildContext, options: InstallOptions) -> Python:
    """Find the Python as uv does. Where uv would refuse for want of a virtualenv, take PATH's."""
    is_named = options.origins["python"].kind in ("flag", "config")
    wanted = os.environ.get("UV_PYTHON", "")
    if not is_named and (wanted or options.system or not options.python):
        find = Uv.of(options).command[
            "python", "find", "--no-project", "--no-config", "--no-python-downloads"
        ]
        find = find[["--system"] if options.system else [], [wanted] if wanted else []]
        found = Path(process.capture(find).out.strip())
        if found.is_absolute() and (
            wanted or options.system or (found.parents[1] / "pyvenv.cfg").exists()
        ):
            origins = {**options.origins, "python": detected("as uv finds it")}
            options = replace(options, python=found, origins=origins)
        elif wanted:
            raise SettingError(
                f"no Python {wanted} was found, from $UV_PYTHON", "Correct it, or unset it."
            )
    return interpreter.find(context.runner, options)


def _repair(context: BuildContext, options: InstallOptions, python: Python) -> None:
    """Build again each package that won't load. Each is a change of its own, so a failure stops no other."""
    own = packages_in(own_sites(python))
    faults = EnvironmentChecker(context, options).faults(python, packages_in(python.sites))
    if not faults:
        context.runner.say(f"Nothing to do: every package of {python} will load.")
    hopeless = {name: f"it lies outside {python.packages}" for name in faults if name not in own}
    # A package comes after those that it needs, as far as one pass over their requirements tells.
    waiting = sorted(faults.keys() - hopeless.keys())
    waiting.sort(
        key=lambda name: sum(other in " ".join(own[name].metadata.requires) for other in faults)
    )
    for name in waiting:
        context.runner.say(f"Repairing {name}: {faults[name].problem}.")
        try:
            with tempfile.TemporaryDirectory() as patches:
                repair = Repair.of(own[name], options, Path(patches))
                installing.install(context, _request_for(repair, options, python), repair)
        except KernsmithError as error:
            hopeless[name] = (
                f"{faults[name].problem}; and {error.details or error.message}. {error.fix}"
            )
    if hopeless:
        details = "\n".join(f"{name}: {why}" for name, why in hopeless.items())
        fix = "Install a release of each that is made for this torch, or name its source."
        raise CheckError(f"{', '.join(hopeless)} can't be repaired", fix, details=details)


def _request_for(repair: Repair, options: InstallOptions, python: Python) -> InstallRequest:
    name = repair.package.name
    alone = replace(
        options,
        requirement=(),
        group=(),
        patch=(),
        no_deps=True,
        reinstall_package=(name,),
        no_binary=(name,),
    )
    return InstallRequest(alone, python, [repair.line], earlier_indexes=repair.indexes)
