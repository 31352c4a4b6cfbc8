"""kernsmith index: put wheels in a static package index."""

import os
from argparse import Namespace
from pathlib import Path

from kernsmith.artifacts.publish import index, index_pages
from kernsmith.core.errors import SettingError
from kernsmith.core.runtime import storage
from kernsmith.core.runtime.console import Console

# Folders with one of these hold wheels that are unchecked, other people's, or indexed already.
_NOT_PUBLISHED = {storage.MARKER, index.MARKER, "pyvenv.cfg"}


def _wheels_in(place: Path) -> list[Path]:
    if place.suffix == ".whl" and place.is_file():
        return [place]
    wheels = []
    for folder, subfolders, files in os.walk(place):
        if _NOT_PUBLISHED.intersection(files):
            subfolders.clear()
        else:
            wheels += [Path(folder, name) for name in files if name.endswith(".whl")]
    if not wheels:
        raise SettingError(f"{place} holds no wheel", "Name a folder that a build has filled.")
    return sorted(wheels)


def main(flags: Namespace) -> None:
    """Add the wheels, and write the pages anew."""
    say = Console().say
    wheels = [wheel for place in flags.folders for wheel in _wheels_in(place)]
    output = flags.output_dir.absolute()
    base_url = index_pages.public_url(flags.base_url or "")
    if "@" in (flags.base_url or "") and "@" not in base_url:
        say("The login in --base-url is left out of the pages: each user gives their own.")
    output.mkdir(parents=True, exist_ok=True)
    with storage.locked(output, lambda: say("Waiting for another `kernsmith index`...")):
        manifest = index.IndexManifest.open(output)
        manifest.base_url = base_url or index_pages.public_url(manifest.base_url)
        for wheel in manifest.add(wheels):
            say(f"added {wheel.path}")
        manifest.save()
        for name, commands in index_pages.write_pages(manifest).items():
            say(f"{name}: {' && '.join(commands)}")
