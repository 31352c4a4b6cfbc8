"""Print one JSON line about this Python and its torch.

torch is imported only where its files don't tell, since that takes seconds.
"""

from __future__ import annotations

import importlib.machinery
import importlib.util
import json
import os
import re
import runpy
import site
import sys
import sysconfig
from pathlib import Path
from typing import Any


def builder_of(torch: Path) -> str:
    """Return the source of torch's extension builder."""
    path = torch / "utils/cpp_extension.py"
    return path.read_text(encoding="utf-8") if path.exists() else ""


def describe_torch() -> dict[str, Any] | None:
    """Describe this Python's torch, from its files alone."""
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        return None
    folder = Path(spec.origin).parent
    facts = runpy.run_path(str(folder / "version.py"))
    mentions = re.findall(r"-std=c\+\+(\d\d)", builder_of(folder))  # A docstring may show another.
    return {
        "folder": str(folder),
        "version": facts["__version__"],
        "commit": facts.get("git_version"),
        "cuda": facts.get("cuda"),
        "hip": facts.get("hip"),
        "standard": max(sorted(set(mentions)), key=mentions.count, default="17"),
    }


def describe_python() -> dict[str, Any]:
    in_venv = sys.prefix != sys.base_prefix
    managed = not in_venv and Path(sysconfig.get_path("stdlib"), "EXTERNALLY-MANAGED").exists()
    packages = sysconfig.get_path("purelib")
    sites = [*site.getsitepackages(), site.getusersitepackages()]
    return {
        "executable": sys.executable,
        "version": sys.version_info[:2],
        "full_version": ".".join(map(str, sys.version_info[:3])),
        "suffixes": importlib.machinery.EXTENSION_SUFFIXES,
        "compile_flags": (sysconfig.get_config_var("CFLAGS") or "").split(),
        "include": sysconfig.get_path("include"),
        "packages": packages,
        "sites": [path for path in sys.path if path in sites or path.endswith("-packages")],
        "managed": managed,
        "writable": os.access(packages, os.W_OK) or not os.path.exists(packages),
        "free_threaded": bool(sysconfig.get_config_var("Py_GIL_DISABLED")),
        "torch": describe_torch(),
    }


def describe_abi() -> dict[str, Any]:
    """Return the defines that torch.utils.cpp_extension would use."""
    folder = Path((describe_torch() or {})["folder"])
    core = folder / "lib/libc10.so"
    if "_PYBIND11_" not in builder_of(folder) and core.exists():
        has_new_abi = bool(re.search(rb"_ZN3c10\w*__cxx11", core.read_bytes()))
        return {"defines": [f"_GLIBCXX_USE_CXX11_ABI={int(has_new_abi)}"]}

    import torch

    defines = [f"_GLIBCXX_USE_CXX11_ABI={int(torch._C._GLIBCXX_USE_CXX11_ABI)}"]
    for name in ("PYBIND11_COMPILER_TYPE", "PYBIND11_STDLIB", "PYBIND11_BUILD_ABI"):
        if (value := getattr(torch._C, f"_{name}", None)) is not None:
            defines.append(f'{name}="{value}"')
    return {"defines": defines}


def describe_gpus() -> dict[str, Any]:
    """Return the compute capability of each GPU that torch can use."""
    import torch

    devices = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    return {"capabilities": [torch.cuda.get_device_capability(index) for index in devices]}


if __name__ == "__main__":
    del sys.path[0]
    questions = {"--python": describe_python, "--abi": describe_abi, "--gpus": describe_gpus}
    print("\nkernsmith-answer " + json.dumps(questions[sys.argv[1]]()))
