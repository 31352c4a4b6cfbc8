"""A real S3 server on 127.0.0.1, and a relay in front of it that counts requests or breaks off."""

import socket
import socketserver
import subprocess
import threading
import urllib.request
from contextlib import contextmanager, suppress

import upstreams
from obstore.store import S3Store
from support import wait_until

KEY_ID, SECRET = "test-key-id", "test-secret-5f1c9e7a"


def variables(port, secret=SECRET):
    """Keys and a local endpoint, so that no client asks a cloud's metadata address."""
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": KEY_ID,
        "AWS_SECRET_ACCESS_KEY": secret,
        "AWS_REGION": "us-east-1",
    }


def client(port, prefix=None):
    options = {"allow_http": True}
    return S3Store("wheels", prefix=prefix, config=variables(port), client_options=options)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def _is_ready(port):
    with suppress(OSError):
        return urllib.request.urlopen(f"http://127.0.0.1:{port}/minio/health/cluster").status == 200


@contextmanager
def s3_server(folder):
    """Yield the port of a server with an empty bucket, `wheels`."""
    (folder / "data/wheels").mkdir(parents=True)
    port = free_port()
    env = {"MINIO_ROOT_USER": KEY_ID, "MINIO_ROOT_PASSWORD": SECRET, "HOME": str(folder)}
    env |= {"MINIO_BROWSER": "off", "MINIO_UPDATE": "off", "MINIO_CI_CD": "on"}
    program = upstreams.conda("minio-server") / "minio"
    command = [program, "server", "--quiet", f"--address=127.0.0.1:{port}", folder / "data"]
    with subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL) as server:
        try:
            wait_until(lambda: _is_ready(port), 60)
            yield port
        finally:
            server.kill()


class Relay(socketserver.ThreadingTCPServer):
    """Passes bytes on. At the first request that has `dies_at`, it sends part of the answer and is gone."""

    daemon_threads = True

    def __init__(self, port, dies_at=None):
        super().__init__(("127.0.0.1", 0), None)
        self.port, self.behind, self.dies_at = self.server_address[1], port, dies_at
        self.requests = 0
        self.is_dead = False
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def finish_request(self, front, _):
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.behind)) as back:
            threading.Thread(target=self._answer, args=[back, front], daemon=True).start()
            while not self.is_dead and (data := front.recv(1 << 16)):
                self.requests += data.count(b" HTTP/1.1\r\n")
                if self.dies_at and self.dies_at.search(data):
                    self.is_dead = True
                    back.sendall(data[:2000])
                    threading.Event().wait(0.3)
                else:
                    back.sendall(data)

    def _answer(self, back, front):
        with suppress(OSError):
            while data := back.recv(2000):
                front.sendall(data)
                if self.is_dead:
                    return
