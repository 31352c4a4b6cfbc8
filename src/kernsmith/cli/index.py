"""kernsmith index: put wheels in a static package index."""

from argparse import Namespace

from kernsmith.errors import SettingError
from kernsmith.publish import index
from kernsmith.runtime import storage
from kernsmith.runtime.console import Console


def main(flags: Namespace) -> None:
    output, say, wheels = flags.output_dir.absolute(), Console().say, []
    for folder in flags.folders:
        found = (
            [folder]
            if folder.suffix == ".whl" and folder.is_file()
            else sorted(folder.rglob("*.whl"))
        )
        if not (found := [each for each in found if not each.absolute().is_relative_to(output)]):
            raise SettingError(f"{folder} holds no wheel", "Name a folder that a build has filled.")
        wheels += found
    output.mkdir(parents=True, exist_ok=True)
    with storage.locked(output, lambda: say("Waiting for another `kernsmith index`...")):
        for path in index.add(output, wheels):
            say(f"added {path.relative_to(output)}")
        for name, command in index.write_pages(output, flags.base_url or "URL").items():
            say(f"{name}: {command}")
