"""Write an index's pages from its manifest, as PEP 503 and PEP 658 lay them out.

An installer can't tell CUDA versions, torch releases or GPU archs apart. So each stack has an index
of its own and, where two wheels differ only in their archs, so has each list of archs.
"""

import shlex
from collections import Counter
from collections.abc import Iterable, Iterator
from html import escape
from pathlib import Path
from urllib.parse import quote

from kernsmith.artifacts.publish.index import IndexedWheel, IndexManifest, Variant
from kernsmith.core.arch import Version
from kernsmith.core.errors import SettingError
from kernsmith.core.runtime import storage
from kernsmith.core.runtime.redact import without_login
from kernsmith.toolchain.python import torch_releases

_HEAD = '<meta charset="utf-8"><meta name="pypi:repository-version" content="1.0">'
Projects = dict[str, dict[str, IndexedWheel]]  # Each project's wheels, by their file names.


def public_url(url: str) -> str:
    """Return a base URL as the pages show it: with no login, and nothing that would end a string."""
    if "?" in url or "#" in url:
        problem = f"the base URL {url} has a query or a fragment, so no path can follow it"
        raise SettingError(problem, "Pass a --base-url without that.")
    return quote(without_login(url), safe="%/:@[]!$&'()*+,;=")


def write_pages(manifest: IndexManifest) -> dict[str, list[str]]:
    """Write every page. Return the commands that install from each index, by its name."""
    commands = {}
    front = ["<h1>Wheels</h1>"]
    current = set()
    for name, stack, projects in _indexes(manifest.wheels):
        current |= {name, *(f"{name}/{project}" for project in projects)}
        for project, wheels in projects.items():
            _write_page(
                manifest.folder / name / project, project, map(_wheel_link, wheels.values())
            )
        links = (_link(f"{quote(project)}/", project) for project in projects)
        _write_page(manifest.folder / name, name, links)

        url = f"{(manifest.base_url or 'URL').rstrip('/')}/{name}/"
        commands[name] = [*_torch_first(stack), _pip_line(url, projects)]
        front.append(f"<h2>{_link(f'{name}/', name)}</h2>")
        for text in ("\n".join(commands[name]), _uv_settings(name, url, projects)):
            front.append(f"<pre>{escape(text)}</pre>")
    _write_page(manifest.folder, "Wheels", front)
    _remove_other_pages(manifest.folder, current)
    return commands


def _remove_other_pages(folder: Path, current: set[str]) -> None:
    """Delete kernsmith's pages for the projects and the stacks whose last wheel has gone."""
    for page in [*folder.glob("*/*/index.html"), *folder.glob("*/index.html")]:
        is_current = str(page.parent.relative_to(folder)) in current
        if not is_current and _HEAD.encode() in page.read_bytes():
            page.unlink()
            if not any(page.parent.iterdir()):
                page.parent.rmdir()


def _indexes(wheels: list[IndexedWheel]) -> Iterator[tuple[str, Variant, Projects]]:
    for stack in sorted({Variant.parse(wheel.stack) for wheel in wheels}):
        fitting = [wheel for wheel in wheels if stack.takes(Variant.parse(wheel.stack))]
        yield str(stack), stack, _projects(fitting)
        counts = Counter((wheel.stack, wheel.file_name) for wheel in fitting)
        rivals = [wheel for wheel in fitting if counts[wheel.stack, wheel.file_name] > 1]
        for archs in sorted({wheel.archs for wheel in rivals}):
            kept = [wheel for wheel in fitting if wheel.archs == archs or wheel not in rivals]
            yield f"{stack}-{archs}", stack, _projects(kept)


def _projects(wheels: list[IndexedWheel]) -> Projects:
    """Of wheels with one name, keep the one that says most of its stack, and then the first."""
    projects: Projects = {}
    for wheel in sorted(wheels, key=lambda wheel: (wheel.project, -len(wheel.stack))):
        projects.setdefault(wheel.project, {}).setdefault(wheel.file_name, wheel)
    return projects


def _torch_first(stack: Variant) -> list[str]:
    """Return the command that installs torch, if PyPI's would be for another CUDA."""
    release = torch_releases.RELEASES.get(Version.parse(stack.torch)) if stack.torch else None
    if release and stack.gpu and not stack.gpu.startswith(f"cu{release.cuda.major}"):
        return [f"uv pip install --torch-backend {stack.gpu} 'torch=={stack.torch}.*'"]
    return []


def _pip_line(url: str, projects: Projects) -> str:
    from packaging.version import Version as PackageVersion

    pins = []
    for project, wheels in projects.items():
        pins.append(f"{project}=={max(PackageVersion(wheel.version) for wheel in wheels.values())}")
    return shlex.join(["pip", "install", "--extra-index-url", url, *pins])


def _uv_settings(name: str, url: str, projects: Projects) -> str:
    lines = ["[[tool.uv.index]]", f'name = "{name}"', f'url = "{url}"', "explicit = true"]
    lines += ["", "[tool.uv.sources]"]
    lines += [f'{project} = {{ index = "{name}" }}' for project in projects]
    return "\n".join(lines)


def _write_page(folder: Path, title: str, lines: Iterable[str]) -> None:
    head = f"{_HEAD}<title>{escape(title)}</title>"
    page = ["<!DOCTYPE html>", f"<html><head>{head}</head><body>", *lines, "</body></html>\n"]
    storage.write(folder / "index.html", "\n".join(page))


def _link(href: str, text: str, attributes: dict[str, str] | None = None) -> str:
    more = "".join(f' {name}="{escape(value)}"' for name, value in (attributes or {}).items())
    return f'<a href="{escape(href)}"{more}>{escape(text)}</a><br>'


def _wheel_link(wheel: IndexedWheel) -> str:
    digest = f"sha256={wheel.metadata_sha256}"
    attributes = {"data-core-metadata": digest, "data-dist-info-metadata": digest}
    if wheel.requires_python:
        attributes["data-requires-python"] = wheel.requires_python
    return _link(f"../../{quote(wheel.path)}#sha256={wheel.sha256}", wheel.file_name, attributes)
