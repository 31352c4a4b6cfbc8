"""A target environment and small indexes, for the tests of `install`."""

from projects import (
    Index,
)
from support import (
    virtualenv,
)
from upstreams import UV

TORCH = {"torch/__init__.py": "", "torch/version.py": "__version__ = '{0}'\ncuda = '13.0'\n"}


class Target:
    def __init__(self, user, folder):
        self.user = user
        self.python = virtualenv(folder)
        [self.site] = folder.glob("lib/*/site-packages")

    def frozen(self):
        return self.user.run(UV, "pip", "freeze", "--python", self.python).ok().out.splitlines()

    def value(self, expression):
        code = f"import {expression.partition('.')[0]}; print({expression})"
        return self.user.run(self.python, "-IBc", code).ok().out.strip()

    def uv_install(self, *arguments):
        self.user.run(UV, "pip", "install", "--python", self.python, *arguments).ok()


def torch_on(index, version):
    files = {name: text.format(version) for name, text in TORCH.items()}
    return index.wheel("torch", version, files=files)


def links(user, tmp_path):
    """A folder of packages beside PyPI, from which a setup.py gets its setuptools."""
    folder = Index(tmp_path / "links")
    user.env["UV_INDEX"] = folder.url
    return folder
