"""A real sccache-dist scheduler and server, both on 127.0.0.1."""

import http.client
import json
import os
import shutil
import socket
import subprocess
import threading

import pytest
from support import declare, needs, wait_until, write

pytestmark = [
    pytest.mark.cluster,
    needs("sccache", "sccache-dist", "bwrap"),
    pytest.mark.skipif(os.geteuid() != 0, reason="sccache-dist's server must run as root"),
]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.fixture
def server(user, tmp_path):
    address, token = (
        f"127.0.0.1:{free_port()}",
        f'{{ type = "token", token = "{os.urandom(8).hex()}" }}',
    )
    configs = {
        "scheduler": f'public_addr = "{address}"\nclient_auth = {token}\nserver_auth = {token}',
        "server": f"""
            cache_dir = "{tmp_path}/server-cache"
            public_addr = "127.0.0.1:{free_port()}"
            scheduler_url = "http://{address}"
            scheduler_auth = {token}
            [builder]
            type = "overlay"
            build_dir = "{tmp_path}/server-build"
            bwrap_path = "{shutil.which("bwrap")}"
        """,
        "client": f"""
            [dist]
            scheduler_url = "http://{address}"
            cache_dir = "{tmp_path}/client-toolchains"
            auth = {token}
        """,
    }
    write(tmp_path, configs)
    user.env |= {"SCCACHE_CONF": tmp_path / "client", "SCCACHE_DIR": tmp_path / "objects"}
    user.env |= {"SCCACHE_SERVER_PORT": free_port(), "SCCACHE_CACHED_CONF": tmp_path / "cached"}
    env, daemons = {**os.environ, "SCCACHE_NO_DAEMON": "1"}, []

    def servers():
        # Asked directly: a client that starts before the scheduler stays disconnected.
        scheduler = http.client.HTTPConnection(address)
        try:
            scheduler.request(
                "GET", "/api/v1/scheduler/status", None, {"Accept": "application/json"}
            )
            return json.load(scheduler.getresponse())["num_servers"]
        except OSError:
            return None

    try:
        for role, ready in (("scheduler", 0), ("server", 1)):
            daemons.append(
                subprocess.Popen(["sccache-dist", role, "--config", tmp_path / role], env=env)
            )
            wait_until(lambda ready=ready: servers() == ready)
        yield daemons[1]
    finally:
        user.run("sccache", "--stop-server")
        for daemon in daemons:
            daemon.kill()
            daemon.wait()


def project(folder, first, count):
    numbers = range(first, first + count)
    return declare(
        folder, {f"{n}.cu": f"__global__ void k{n}(int* x) {{ *x = {n}; }}" for n in numbers}
    )


def test_compiles_run_remotely_and_survive_a_lost_server(user, server):
    flags = ["build-ex", "--cache=sccache", "--arch=8.0,9.0"]
    remote = user(*flags, "--nvcc-threads=2", cwd=project(user.cwd / "a", 0, 2)).ok()
    print(remote.text)
    assert remote.report["cache"]["remote"] >= 2 and remote.report["cache"]["misses"] == 2
    assert remote.report["settings"]["jobs"]["source"] == "detected: sccache-dist"
    assert remote.step("Compile")["env"]["NVCC_APPEND_FLAGS"] == "--threads=2"
    assert "compiled remotely" in remote.out and "fell back" not in remote.err

    second = project(user.cwd / "b", 2, 5)

    def stop_midway():
        wait_until(lambda: any(second.glob(".kernsmith/build_ex/out/one/*.o")), seconds=120)
        server.kill()

    stopper = threading.Thread(target=stop_midway)
    stopper.start()
    survived = user(*flags, "--jobs=1", cwd=second).ok()
    stopper.join()
    print(survived.text)
    assert survived.archs == {"one.so": ["sm_80", "sm_90"]}
    assert survived.report["cache"]["remote"] >= 1 and "fell back to local" in survived.err
