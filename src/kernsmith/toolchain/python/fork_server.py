"""A Python that imports torch once for several scripts, or ahead of the one that will need it."""

import json
import os
import select
import socket
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from plumbum.machines.local import LocalCommand

from kernsmith import probes
from kernsmith.core.runtime import process
from kernsmith.core.runtime.process import Command
from kernsmith.core.runtime.runner import Runner

_LOST = 1  # The exit status of a script whose server has died.


@contextmanager
def serving(
    runner: Runner, python: Path, flags: Sequence[str], variables: Mapping[str, str], cwd: Path
) -> Iterator["ForkServer"]:
    """Start a server, which imports torch while the block goes on."""
    ours, theirs = socket.socketpair()
    command = process.program(python)[flags, probes.path("fork_server.py"), theirs.fileno()]
    with ours, theirs:
        server = runner.start(command.with_env(**variables).with_cwd(cwd), [theirs.fileno()])
        theirs.close()
        try:
            yield ForkServer(python, flags, variables, ours, server)
        finally:
            server.kill()
            server.wait()


class ForkServer:
    """Runs one script at a time."""

    def __init__(
        self,
        python: Path,
        flags: Sequence[str],
        variables: Mapping[str, str],
        channel: socket.socket,
        server: "subprocess.Popen[bytes]",
    ) -> None:
        self._flags = list(flags)
        self._variables = dict(variables)
        self._channel = channel
        self._server = server
        self._is_ready = False
        # Takes a script and its arguments, as the Python with those flags would.
        self.python: Command = _ServedPython(python, self)[flags]

    def wait_until_ready(self) -> None:
        """Wait until it has imported torch, or has died of that."""
        if not self._is_ready:
            self._read_line()
            self._is_ready = True

    def _read_line(self) -> bytes:
        line = b""
        with suppress(ConnectionError):
            while (byte := self._channel.recv(1)) not in (b"", b"\n"):
                line += byte
        return line

    def send(self, words: list[str], cwd: str, variables: Mapping[str, str], output: int) -> None:
        """Have a script started."""
        changes = {name: os.environ.get(name) for name in self._variables.keys() - variables.keys()}
        changes |= {name: str(value) for name, value in variables.items()}
        argv = words[len(self._flags) :]
        request = {"flags": self._flags, "argv": argv, "cwd": cwd, "variables": changes}
        with suppress(ConnectionError):  # Its status will tell.
            socket.send_fds(self._channel, [b" "], [output])
            self._channel.sendall(json.dumps(request).encode() + b"\n")

    def status(self, *, waits: bool) -> int | None:
        """Return the exit status of the last script, once."""
        while waits or select.select([self._channel], [], [], 0)[0]:
            if self._is_ready:
                line = self._read_line()
                return int(line) if line else self._server.wait() or _LOST
            self.wait_until_ready()
        return None


class _ServedPython(LocalCommand):
    """To plumbum and in the report, it is the Python itself."""

    def __init__(self, python: Path, server: ForkServer) -> None:
        super().__init__(str(python))
        self._server = server

    def popen(self, args: Any = (), cwd: Any = None, env: Any = None, **streams: Any) -> Any:
        """Start a script, with both its streams on `stdout`."""
        words = [str(word) for word in self.formulate(0, args)[1:]]
        reader, output = (None, streams["stdout"]) if "stdout" in streams else os.pipe()
        self._server.send(words, str(cwd or os.getcwd()), env or {}, output)
        if reader is not None:
            os.close(output)
        return _Fork(self._server, reader)


class _Fork:
    """As much of subprocess.Popen as core/runtime/process.py uses."""

    def __init__(self, server: ForkServer, reader: int | None) -> None:
        self._server = server
        self._reader = reader
        self.returncode: int | None = None

    def poll(self, *, waits: bool = False) -> int | None:
        if self.returncode is None:
            self.returncode = self._server.status(waits=waits)
        return self.returncode

    def wait(self) -> int | None:
        return self.poll(waits=True)

    def communicate(self) -> tuple[bytes, bytes]:
        assert self._reader is not None
        with open(self._reader, "rb") as pipe:
            output = pipe.read()
        self.wait()
        return output, b""
