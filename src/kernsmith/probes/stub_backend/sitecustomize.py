"""Stand in for every build backend that uv calls, so that no project's code runs under uv.

A hook is answered from KERNSMITH_ANSWERS/answers.json, or else with a guess, and is logged there.
Its wheel is a stub: metadata, and the key of the source.
"""

from __future__ import annotations

import builtins
import json
import os
import re
import sys

TYPE_CHECKING = False  # This starts for each source in each run of uv, so it imports little.
if TYPE_CHECKING:
    from typing import Any

_FOLDER = os.environ.get("KERNSMITH_ANSWERS", "")
_STANDARD = getattr(sys, "stdlib_module_names", ("sys", "os", "json"))
_REPEATED = {"requires": "Requires-Dist", "extras": "Provides-Extra"}


def _text(name: str) -> str:
    if not os.path.isfile(name):
        return ""
    with open(name, encoding="utf-8", errors="replace") as file:
        return file.read()


def _stated(key: str) -> str:
    """Return what a build file seems to say of the name or the version, without running it."""
    patterns = {
        "pyproject.toml": rf"""(?ms)^\[(?:project|tool\.poetry)\].*?^{key}\s*=\s*["']([\w.+!-]+)["']""",
        "setup.cfg": rf"(?ms)^\[metadata\].*?^{key}\s*=\s*([\w.+!-]+)\s*$",
        "setup.py": rf"""(?s)\bsetup\(.*?\b{key}\s*=\s*["']([\w.+!-]+)["']""",
    }
    found = (re.search(pattern, _text(name)) for name, pattern in patterns.items())
    return next((match[1] for match in found if match), "")


def _guess() -> dict[str, Any]:
    head = _text("PKG-INFO").partition("\n\n")[0]

    def field(name: str) -> list[str]:
        return re.findall(rf"(?m)^{name}: *(.*?)\s*$", head)

    names = [*field("Name"), _stated("name"), re.sub(r"\W", "", os.path.basename(os.getcwd())), "a"]
    versions = [*field("Version"), *re.findall(r"^\d[\w.+!-]*$", _stated("version")), "0"]
    return {
        "name": next(filter(None, names)),
        "version": versions[0],
        "python": "".join(field("Requires-Python")),
        **{key: field(name) for key, name in _REPEATED.items()},
    }


def _key() -> str:
    """Return the source's folder, less the random name that uv gives to each download of an archive.

    uv downloads it again in every run if the server allows no caching.
    """
    return re.sub(r"(/sdists-v\d+/.+?)/[\w-]{16,}(/src(/|$))", r"\1\2", os.getcwd(), count=1)


def _answer(hook: str, settings: Any) -> tuple[str, str]:
    """Log a call, and return the name of the .dist-info folder with its METADATA."""
    folder = os.getcwd()
    answers = json.loads(_text(f"{_FOLDER}/answers.json"))
    answer = answers.get(_key()) or answers.get(folder) or _guess()
    call = {
        "key": _key(),
        "folder": folder,
        "hook": hook,
        "answer": answer,
        "settings": settings or {},
    }
    with open(f"{_FOLDER}/calls", "ab", buffering=0) as log:
        log.write(json.dumps({**call, "variables": dict(os.environ)}).encode() + b"\n")
    lines = ["Metadata-Version: 2.1", f"Name: {answer['name']}", f"Version: {answer['version']}"]
    if answer["python"]:
        lines.append(f"Requires-Python: {answer['python']}")
    lines += [f"{name}: {value}" for key, name in _REPEATED.items() for value in answer[key]]
    name = re.sub(r"[-_.]+", "_", answer["name"])
    return f"{name}-{answer['version'].replace('-', '_')}.dist-info", "\n".join(lines) + "\n"


def _prepare_metadata(hook: str, folder: str, settings: Any) -> str:
    info, metadata = _answer(hook, settings)
    os.makedirs(os.path.join(folder, info))
    with open(os.path.join(folder, info, "METADATA"), "w", encoding="utf-8") as file:
        file.write(metadata)
    return info


def _build(hook: str, folder: str, settings: Any) -> str:
    import zipfile

    info, metadata = _answer(hook, settings)
    files = {
        "METADATA": metadata,
        "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "kernsmith-stub.json": json.dumps({"key": _key()}),
    }
    files["RECORD"] = "".join(f"{info}/{name},,\n" for name in [*files, "RECORD"])
    name = f"{os.path.splitext(info)[0]}-py3-none-any.whl"
    with zipfile.ZipFile(os.path.join(folder, name), "w") as wheel:
        for member, text in files.items():
            wheel.writestr(f"{info}/{member}", text)
    return name


class _Backend:
    """Passes for any module, and for any object in it."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("get_requires_for_build"):
            return lambda settings=None: []
        if name.startswith("prepare_metadata_for_build"):
            return lambda folder, settings=None: _prepare_metadata(name, folder, settings)
        if name in ("build_wheel", "build_editable"):
            return lambda folder, settings=None, _=None: _build(name, folder, settings)
        return self


_real_import = builtins.__import__


def _import(name: str, scope: Any = None, *more: Any, **keywords: Any) -> Any:
    is_uvs_script = bool(scope) and scope.get("__name__") == "__main__"
    if is_uvs_script and name.partition(".")[0] not in _STANDARD:
        return _Backend()
    return _real_import(name, scope, *more, **keywords)


if _FOLDER and sys.argv[:1] == ["-c"]:
    builtins.__import__ = _import  # type: ignore[assignment]
