import http.server
from pathlib import Path

import pytest
import upstreams
from support import User, clean_env, ex_tree, script, serving

from kernsmith.toolchain.cuda import toolkits


@pytest.fixture(scope="session")
def toolkit_of(tmp_path_factory):
    """A real toolkit of any version: the machine's, or one that kernsmith downloads."""
    known = {}

    def find(version):
        if version not in known:
            folder = ex_tree(tmp_path_factory.mktemp("toolkit") / "tree")
            built = User(folder, clean_env(folder.parent))(
                "build-ex", "--nvcc", f"--cuda-version={version}"
            ).ok()
            known[version] = toolkits.probe(Path(built.setting("cuda_home"), "bin/nvcc"))
        return known[version]

    return find


@pytest.fixture(scope="session")
def toolkit(toolkit_of):
    return toolkit_of("13.0")


@pytest.fixture
def user(toolkit, tmp_path):
    (tmp_path / "work").mkdir()
    own = {"CUDA_HOME": toolkit.home, "COREX_ROOT": tmp_path / "no-corex"}
    return User(tmp_path / "work", clean_env(tmp_path) | own)


@pytest.fixture
def tree(user):
    return ex_tree(user.cwd)


@pytest.fixture
def wrap_nvcc(user, toolkit):
    """Wrap the real nvcc. `before` is shell code that runs ahead of each compile."""

    def wrap(before):
        user.env["CUDA_HOME"] = None
        body = f'case " $* " in *" -c "*)\n{before}\n;; esac\nexec {toolkit.nvcc} "$@"'
        return user.put_on_path("nvcc", body)

    return wrap


@pytest.fixture
def corex(user, toolkit_of):
    """A stand-in for CoreX: clang 16 on CUDA 12.1, taking sm_70 for ivcore10, and logging calls."""
    root, real = user.cwd.parent / "corex", toolkit_of("12.1").home
    body = f"""
        echo "$*" >> {root}/calls
        for word; do
            shift
            case $word in
                --cuda-gpu-arch=ivcore10) word=--cuda-gpu-arch=sm_70 ;;
                --cuda-path=*) word=--cuda-path={real} ;;
            esac
            set -- "$@" "$word"
        done
        exec clang++-16 -Wno-unknown-cuda-version "$@"
    """
    script(root / "bin/clang++", body)
    for name in ("include", "lib64"):
        (root / name).symlink_to(real / name)
    user.env["COREX_ROOT"] = root
    return root


@pytest.fixture
def sccache(user, tmp_path):
    """The real one, with a server and a cache of this test's own."""
    program = upstreams.conda("sccache") / "sccache"
    user.env |= {"SCCACHE_DIR": tmp_path / "sccache", "SCCACHE_SERVER_UDS": tmp_path / "socket"}
    yield program
    user.run(program, "--stop-server")


@pytest.fixture
def server(tmp_path):
    """The URL of `tmp_path`."""

    class Quiet(http.server.SimpleHTTPRequestHandler):
        def __init__(self, *arguments):
            super().__init__(*arguments, directory=tmp_path)

        def log_message(self, *_):
            pass

    with serving(Quiet) as address:
        yield f"http://{address}"
