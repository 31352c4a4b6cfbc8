"""Move the stage's packages into the target, so that all of them arrive or none does.

The new files are first brought into a folder inside the target, which is all that can fill its disk.
The change itself is only renames, from a plan on disk. So it can be undone, even after a kill.
"""

import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from kernsmith.builds.installer.stage import Stage, own_sites
from kernsmith.core.errors import CheckError, MachineError, from_os_error
from kernsmith.core.runtime import storage
from kernsmith.core.runtime.runner import Runner
from kernsmith.toolchain.python.installed import Installed, packages_in, record_hash
from kernsmith.toolchain.python.interpreter import Python

_FOLDER = ".kernsmith-change"
_PLAN = "plan.json"


@contextmanager
def _locked(runner: Runner, target: Python) -> Iterator[None]:
    """Keep other commands of ours out, and uv where the environment has its lock."""
    target.packages.mkdir(parents=True, exist_ok=True)
    with ExitStack() as held:
        for lock in filter(Path.exists, (target.packages, target.packages.parents[2] / ".lock")):
            held.enter_context(runner.lock(lock, "another installer"))
        yield


def recover(runner: Runner, target: Python) -> bool:
    """Undo a change that was killed midway, and tell whether there was one."""
    folder = target.packages / _FOLDER
    if not folder.exists():
        return False
    with _locked(runner, target):
        if (folder / _PLAN).exists():
            runner.warn(
                f"an install into {target} was cut short, so what it had changed is put back"
            )
        _undo(folder)
    return True


def apply(runner: Runner, stage: Stage) -> bool:
    """Change the target, and tell whether there was anything to change."""
    target = stage.target
    stage.unlink()
    new = stage.new
    old = stage.removed
    for package in new.values():
        _retarget_scripts(stage, package)
    for name in [name for name in new if name in old and _is_the_same(new[name], old[name])]:
        del new[name], old[name]
    if not new and not old:
        return False
    folder = target.packages / _FOLDER
    with runner.section(f"Install into {target.executable}"), _locked(runner, target):
        if packages_in(own_sites(target)) != stage.before:
            raise CheckError(f"{target} has been changed meanwhile", "Run the command again.")
        arriving = _units(stage, list(new.values()))
        places = [os.path.normpath(target.packages / path) for path in arriving]
        staying = [package for name, package in stage.before.items() if name not in old]
        leaving = _paths_of(old.values()) - _paths_of(staying) if old else set()
        leaving_now = sorted(filter(os.path.lexists, leaving.union(places)))
        try:
            for kind in ("old", "new"):
                storage.emptied(folder / kind)
            for number, path in enumerate(arriving):
                shutil.move(os.path.normpath(stage.site / path), folder / f"new/{number}")
            storage.write_json(folder / _PLAN, {"old": leaving_now, "new": places})
            _carry_out(folder, leaving_now, places)
            (folder / _PLAN).unlink()  # From here on, the change stands.
        except BaseException as error:
            _undo(folder)
            if isinstance(error, OSError):
                raise _as_error(error, target) from None
            raise
        _prune(leaving_now, target)
        storage.remove(folder)
    return True


def _as_error(error: OSError, target: Python) -> MachineError:
    # shutil's error for a folder has no number, and lists each file that failed.
    is_full = "No space left" in str(error)
    reason = "No space left on device" if is_full else from_os_error(error).message
    fix = (
        "Free some space on its disk, and run again."
        if is_full
        else "Check its permissions, and run again."
    )
    return MachineError(f"can't install into {target}: {reason}. It is unchanged", fix)


def _retarget_scripts(stage: Stage, package: Installed) -> None:
    """In a relocatable virtualenv, a script finds Python from where it lies, which was the stage."""
    python = stage.target.executable
    from_stage = os.fsencode(f"/'{os.path.relpath(python, stage.folder / 'bin')}'")
    record = package.info / "RECORD"
    for path, digest in package.hashes().items():
        script = stage.site / path
        content = (
            script.read_bytes() if path.startswith("../../../bin/") and script.is_file() else b""
        )
        if from_stage in content[:4096]:
            mended = content.replace(from_stage, os.fsencode(f"/'{python.name}'"), 1)
            script.write_bytes(mended)
            row = f"{record_hash(mended)},{len(mended)}"
            record.write_text(record.read_text().replace(f"{digest},{len(content)}", row))


def _is_the_same(new: Installed, old: Installed) -> bool:
    return bool(new.origin) and new.hashes() == old.hashes() and old.is_intact()


def _paths_of(packages: Iterable[Installed]) -> set[str]:
    return {
        os.path.normpath(os.path.join(package.info.parent, path))
        for package in packages
        for path in package.hashes()
    }


def _units(stage: Stage, packages: Sequence[Installed]) -> list[str]:
    """Return what to move, from site-packages: whole folders where the target has none of the name."""
    taken = {"..", *os.listdir(stage.target.packages)}
    tag = f"cpython-{stage.target.version.major}{stage.target.version.minor}"
    units = set()
    for path in (path for package in packages for path in package.hashes()):
        top = path.partition("/")[0]
        units.add(path if top in taken else top)
        if (top in taken or top == path) and path.endswith(".py"):
            # Its bytecode, which no RECORD lists.
            folder, name = os.path.split(path.removesuffix(".py"))
            units.add(os.path.join(folder, f"__pycache__/{name}.{tag}.pyc"))
    return sorted(unit for unit in units if os.path.lexists(stage.site / unit))


def _carry_out(folder: Path, leaving: Sequence[str], places: Sequence[str]) -> None:
    for number, path in enumerate(leaving):
        if os.path.lexists(path):  # Its folder may have gone before it.
            shutil.move(path, folder / f"old/{number}")
    for number, place in enumerate(places):
        os.makedirs(os.path.dirname(place), exist_ok=True)
        shutil.move(folder / f"new/{number}", place)


def _undo(folder: Path) -> None:
    """Each step can be told from what is where, so this too may be cut short and run again."""
    plan = storage.read_json(folder / _PLAN)
    for number, place in enumerate(plan.get("new", ())):
        if not os.path.lexists(folder / f"new/{number}") and os.path.lexists(place):
            shutil.move(place, folder / f"new/{number}")
            with suppress(OSError):
                os.removedirs(os.path.dirname(place))
    for number, path in enumerate(plan.get("old", ())):
        if os.path.lexists(folder / f"old/{number}"):
            os.makedirs(os.path.dirname(path), exist_ok=True)
            shutil.move(folder / f"old/{number}", path)
    storage.remove(folder / _PLAN)
    storage.remove(folder)


def _prune(removed: Sequence[str], target: Python) -> None:
    """Remove the folders that now hold only bytecode, which would pass for namespace packages."""
    sites = own_sites(target)
    folders = {
        parent
        for folder in {*map(os.path.dirname, removed)}
        for parent in (Path(folder), *Path(folder).parents)
    }
    for folder in sorted(folders, key=lambda folder: -len(folder.parts)):
        is_inside = any(site in folder.parents for site in sites)
        if is_inside and folder.is_dir() and set(os.listdir(folder)) <= {"__pycache__"}:
            storage.remove(folder)
