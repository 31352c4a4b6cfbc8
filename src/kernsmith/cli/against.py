"""kernsmith inspect --against: will it load in that Python?"""

import json
import shlex
from argparse import Namespace
from pathlib import Path
from typing import Any

from kernsmith.errors import CheckError
from kernsmith.python import interpreter
from kernsmith.python.interpreter import Python
from kernsmith.runtime.console import Console
from kernsmith.runtime.report import Report
from kernsmith.runtime.runner import Runner
from kernsmith.settings.options import Options, Source, absolute, program
from kernsmith.verify.compatibility import Judge, Package

_SHOWN_FAULTS = 5


def _fix(package: Package, python: Python) -> str:
    if not python.torch and any(fault.kind == "torch" for _, fault in package.faults):
        return f"Install torch into {python.executable} first."
    source = f"{package.name}=={package.version.partition('+')[0]}" if package.version else "SOURCE"
    cuda = ["--cuda-version", str(python.torch.cuda)] if python.torch and python.torch.cuda else []
    return shlex.join(
        ["kernsmith", "wheel", source, "--python", str(python.executable), *cuda, "--install"]
    )


def judge(flags: Namespace) -> dict[str, Any]:
    wanted = program(flags.against)
    wanted = absolute(wanted, Path.cwd()) if isinstance(wanted, Path) else wanted
    options = Options(
        python=wanted, sources={"python": Source("flag", "--against")}, started_in=Path.cwd()
    )
    python = interpreter.find(Runner(Console(quiet=True), Report("inspect")), options)
    packages = Judge(python).file(flags.file) if flags.file else list(Judge(python).installed())
    return {
        "python": str(python),
        "torch": python.torch and str(python.torch),
        "loads": not any(each.faults for each in packages),
        "packages": [
            {
                "name": each.name,
                "version": each.version,
                "faults": [
                    {"file": file, **fault._asdict()} for file, fault in dict.fromkeys(each.faults)
                ],
                "fix": _fix(each, python) if each.faults else None,
                "optional_files": each.unused,
            }
            for each in packages
        ],
    }


def conclude(facts: dict[str, Any], is_json: bool) -> None:
    where = facts["python"] + (f", with {facts['torch']}" if facts["torch"] else "")
    if broken := [each for each in facts["packages"] if each["faults"]]:
        lines = [
            f"{f['file']}: {f['problem']}"
            for each in broken
            for f in each["faults"][:_SHOWN_FAULTS]
        ]
        fixes = "\n       ".join(dict.fromkeys(each["fix"] for each in broken))
        names = ", ".join(each["name"] for each in broken)
        raise CheckError(f"{names} won't load in {where}", fixes, details="\n".join(lines))
    if not is_json:
        sound = [each["name"] for each in facts["packages"]]
        what = sound[0] if len(sound) == 1 else f"All {len(sound)} packages with native code"
        Console().success(f"{what} will load in {where}.")


def main(flags: Namespace) -> None:
    facts = judge(flags)
    if flags.json:
        print(json.dumps(facts, indent=2))
    conclude(facts, flags.json)
