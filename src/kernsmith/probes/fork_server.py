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
import runpy
import site
import socket
import sys
import warnings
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
        try:
            importlib.import_module("torch")
        except Exception:
            self.has_failed = True
        else:
            self.has_failed = False
        # getattr would run the hooks of torch's lazy modules.
        files = [getattr(module, "__dict__", {}).get("__file__") for module in sys.modules.values()]
        self.stamps = {path: stamp(path) for path in files if isinstance(path, str)}

    def is_outdated(self) -> bool:
        """Tell whether a new import of torch might differ, since packages have come or gone."""
        importlib.invalidate_caches()
        if "numpy" not in sys.modules and importlib.util.find_spec("numpy"):
            return True
        return self.has_failed or any(stamp(path) != self.stamps[path] for path in self.stamps)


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
    sys.argv = request["argv"]
    if preloaded.is_outdated():
        os.execv(sys.executable, [sys.executable, *request["flags"], *sys.argv])
    for folder, name in sorted(path_files() - preloaded.path_files):
        site.addpackage(folder, name, None)
    if has_script_folder:
        sys.path.insert(0, os.path.dirname(os.path.realpath(sys.argv[0])))
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main()
