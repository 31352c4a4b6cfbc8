"""The fixtures that the tests of `install` share."""

import base64
import http.server

import pytest
from install_support import Target
from projects import (
    Index,
)
from support import (
    serving,
)


@pytest.fixture
def index(user, tmp_path):
    """The only index that the user's settings lead to."""
    made = Index(tmp_path / "index")
    user.env["UV_DEFAULT_INDEX"] = made.url
    return made


@pytest.fixture
def target(user, tmp_path):
    user.env |= {"VIRTUAL_ENV": tmp_path / "venv", "TORCH_CUDA_ARCH_LIST": "8.0"}
    return Target(user, tmp_path / "venv")


@pytest.fixture
def trap(tmp_path):
    """Code for a backend, and the file that it leaves if it runs."""
    return f"open({str(tmp_path / 'ran')!r}, 'w')", tmp_path / "ran"


@pytest.fixture
def guarded(tmp_path):
    """The address of a server for `tmp_path`, which wants the login me:hunter2hunter2."""

    class Guarded(http.server.SimpleHTTPRequestHandler):
        def send_head(self):
            self.directory = str(tmp_path)
            wanted = f"Basic {base64.b64encode(b'me:hunter2hunter2').decode()}"
            return (
                super().send_head()
                if self.headers["Authorization"] == wanted
                else self.send_error(401)
            )

        def log_message(self, *_):
            pass

    with serving(Guarded) as address:
        yield address
