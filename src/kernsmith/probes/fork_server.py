"""Import torch once, and then run each script that is asked for in a fork of this process.

Usage: python fork_server.py DESCRIPTOR. toolchain/python/fork_server.py has the socket's other end.
A script gets a new Python instead wherever it could tell the difference.
"""

from __future__ import annotations

import array
import gc
import importlib.util
import json
import os
import re
import runpy
import site
import socket
import sys
import warnings
from collections.abc import Callable
from importlib.machinery import PathFinder
from typing import Any


def stamp(path: str) -> tuple[int, int] | None:
    """Return what tells one file at a path from another."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns


def path_files() -> set[tuple[str, str]]:
    """Return the folder and the name of each .pth file that Python reads as it starts."""
    folders = filter(os.path.isdir, site.getsitepackages())
    return {(at, name) for at in folders for name in os.listdir(at) if name.endswith(".pth")}


class Preloaded:
    """What the import of torch has rested on."""

    def __init__(self) -> None:
        self.path_files = path_files()
        self.earlier_modules = set(sys.modules)
        try:
            importlib.import_module("torch")
        except Exception:
            self.has_failed = True
        else:
            self.has_failed = False
        # getattr would run the hooks of torch's lazy modules.
        modules = [sys.modules[name] for name in sys.modules.keys() - self.earlier_modules]
        files = [getattr(module, "__dict__", {}).get("__file__") for module in modules]
        self.stamps = {path: stamp(path) for path in files if isinstance(path, str)}

    def is_outdated(self) -> bool:
        """Tell whether a new import of torch might differ, since packages have come or gone."""
        importlib.invalidate_caches()
        if "numpy" not in sys.modules and importlib.util.find_spec("numpy"):
            return True
        return self.has_failed or any(stamp(path) != self.stamps[path] for path in self.stamps)


class Stash:
    """Hides the packages that were imported ahead, until the script imports them itself.

    By then it may have set a variable that they read as they start, or have put another copy on
    sys.path. It then starts again in a new Python.
    """

    def __init__(self, earlier_modules: set[str], start_again: Callable[[], None]) -> None:
        self._start_again = start_again
        self._variables = self._variables_now()
        self._packages: dict[str, dict[str, Any]] = {}  # The modules of each.
        for name in sys.modules.keys() - earlier_modules:
            path = getattr(sys.modules[name], "__dict__", {}).get("__file__") or ""
            if "." not in name and re.search(r"/(\w+-packages|borrowed)/", path):
                self._packages[name] = {}
        for name in list(sys.modules):
            if name.partition(".")[0] in self._packages:
                self._packages[name.partition(".")[0]][name] = sys.modules.pop(name)

    def _variables_now(self) -> dict[bytes, bytes]:
        # A loop over os.environ would tell the tracer that the build reads them all.
        return dict(os.environ._data)  # type: ignore[attr-defined]

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        """Find a hidden package where a new Python would, but have `exec_module` load it."""
        spec: Any = PathFinder.find_spec(name) if name in self._packages else None
        if spec and spec.loader:
            spec.loader.exec_module = self._reveal
        return spec

    def _reveal(self, module: Any) -> None:
        names = list(self._packages) if module.__name__ == "torch" else [module.__name__]
        if self._variables_now() != self._variables:
            self._start_again()
        for name in filter(self._packages.__contains__, names):
            modules = self._packages.pop(name)
            found = PathFinder.find_spec(name)
            if not found or found.origin != modules[name].__file__:
                self._start_again()
            sys.modules.update(modules)
        with open(module.__file__, "rb"):  # So that the tracer sees the package being used.
            pass


def receive(channel: socket.socket) -> tuple[dict[str, Any], int]:
    """Wait for a request, and return it with the descriptor for its output."""
    descriptors = array.array("i")
    line, attached, _, _ = channel.recvmsg(1, socket.CMSG_LEN(descriptors.itemsize))
    if not line:
        os._exit(0)  # Taking torch down would take a second.
    descriptors.frombytes(attached[0][2])
    while not line.endswith(b"\n"):
        line += channel.recv(1 << 16) or os._exit(0)
    return json.loads(line), descriptors[0]


def serve(channel: socket.socket) -> tuple[dict[str, Any], int]:
    """Answer each request with its exit status. This returns only in a fork."""
    channel.sendall(b"ready\n")
    while True:
        request, output = receive(channel)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Of NumPy's idle threads.
            child = os.fork()
        if not child:
            channel.close()
            return request, output
        os.close(output)
        status = os.waitpid(child, 0)[1]
        code = os.WEXITSTATUS(status) if os.WIFEXITED(status) else -os.WTERMSIG(status)
        channel.sendall(b"%d\n" % code)


def main() -> None:
    """Serve, and in each fork become the script."""
    has_script_folder = sys.path[0] == os.path.dirname(os.path.realpath(__file__))
    if has_script_folder:
        del sys.path[0]
    preloaded = Preloaded()
    gc.freeze()  # A fork that collected torch's objects would copy every page of them.
    request, output = serve(socket.socket(fileno=int(sys.argv[1])))

    for stream in (1, 2):
        os.dup2(output, stream)
    os.close(output)
    os.chdir(request["cwd"])
    for name, value in request["variables"].items():
        if value is None:
            del os.environ[name]
        else:
            os.environ[name] = value
    sys.argv = list(request["argv"])
    variables = dict(os.environ._data)  # type: ignore[attr-defined]

    process = os.getpid()

    def start_again() -> None:
        if os.getpid() != process:  # A fork of the script's must not run all of it.
            return
        os.chdir(request["cwd"])
        os.execve(sys.executable, [sys.executable, *request["flags"], *request["argv"]], variables)

    if preloaded.is_outdated():
        start_again()
    sys.meta_path.insert(0, Stash(preloaded.earlier_modules, start_again))
    for folder, name in sorted(path_files() - preloaded.path_files):
        site.addpackage(folder, name, None)
    if has_script_folder:
        sys.path.insert(0, os.path.dirname(os.path.realpath(sys.argv[0])))
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main()
