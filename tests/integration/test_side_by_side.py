"""Several projects in one install, the imports of torch that a build takes, and edits."""

import signal
import sys
from contextlib import suppress

import psutil
import pytest
from projects import KERNEL, cmake_project, noted, pure_project, setup_project
from support import KERNSMITH, append, virtualenv, wait_until, write

from kernsmith.core.runtime import process as processes
from kernsmith.core.runtime.runner import quiet_runner
from kernsmith.toolchain.python import fork_server

COMPILERS = ("cc1", "cc1plus", "cudafe++", "cicc", "ptxas")
# Each project's build waits until all have started.
MEET = """
import sys, time
if "bdist_wheel" in sys.argv:
    meeting = pathlib.Path(os.environ["MEETING"])
    (meeting / more["name"]).touch()
    while len(os.listdir(meeting)) < 2:
        time.sleep(0.02)
"""


@pytest.fixture
def python(user, tmp_path):
    (tmp_path / "meeting").mkdir()
    user.env |= {"TORCH_CUDA_ARCH_LIST": "8.0;9.0", "MEETING": tmp_path / "meeting"}
    user.env["VIRTUAL_ENV"] = tmp_path / "venv"
    return virtualenv(tmp_path / "venv")


def start(user, *arguments):
    log = user.cwd.parent / "install.log"
    with log.open("w") as output:
        command = [*KERNSMITH, "install", *arguments]
        streams = {"stdout": output, "stderr": output}
        return psutil.Popen(command, cwd=user.cwd, env=user.environment(), **streams), log


def compilers_under(process):
    """Those that compile a project's source, and all ran at one moment."""
    found = []
    with suppress(psutil.Error):
        for child in process.children(recursive=True):
            with suppress(psutil.Error):
                if child.name() in COMPILERS and "KERNSMITH_TICKET" in child.environ():
                    found.append(child)
        return [child for child in found if child.status() != psutil.STATUS_ZOMBIE]
    return []


def test_projects_build_at_once_and_never_pass_the_jobs_together(user, python):
    for name in ("one", "two"):
        setup_project(
            user.cwd / name, {"k2.cu": f"// {name}\n__global__ void {name}() {{}}"}, before=MEET
        )
    setup_project(user.cwd / "bad", {"k.cu": "not C++"})
    process, log = start(user, "--jobs=2", "./one", "./two", "./bad")
    counts = []
    wait_until(
        lambda: counts.append(len(compilers_under(process))) or process.poll() is not None, 300
    )
    assert max(counts) == 2
    text = log.read_text()
    assert "[one] ==> Build the wheel" in text
    assert "error: bad can't be built" in text
    assert [
        line.split()[2]
        for line in text.splitlines()
        if line.startswith(("  one 1.0  ", "  two 1.0  "))
    ] == ["built"] * 2


def test_an_interrupt_stops_every_project(user, python):
    for name in ("one", "two"):
        setup_project(user.cwd / name, before=MEET + "    time.sleep(600)\n")
    process, log = start(user, "--jobs=2", "./one", "./two")
    wait_until(lambda: len([*user.env["MEETING"].iterdir()]) == 2, 120)
    children = process.children(recursive=True)
    process.send_signal(signal.SIGTERM)
    assert process.wait(30) == 130
    assert psutil.wait_procs(children, 10)[1] == []
    assert "Traceback" not in log.read_text()


@pytest.mark.slow
def test_all_hooks_share_one_import_of_torch_and_none_sees_what_another_did(user, tmp_path):
    before = f"""
import torch
assert not hasattr(torch, "touched")
torch.touched = True
with open({str(tmp_path / "imports")!r}, "a") as log:
    print(id(torch), os.getppid(), file=log)
note("variable", os.environ.get("SHAPES_IT"))
"""
    files = {"mine/__init__.py": "import torch\nfrom torch.nn import Gone\n"}
    setup_project(user.cwd / "mine", files, before=before, requires=["torch"])
    flags = ["mine", "--arch=8.0", f"--python={sys.executable}"]
    assert "uses torch.nn.Gone at import" in user("wheel", *flags).fails("Gone").err
    hooks = (tmp_path / "imports").read_text().splitlines()
    assert len(hooks) == 3
    assert len(set(hooks)) == 1

    write(user.cwd, {"mine/mine/__init__.py": ""})
    for value in ("a", "b"):
        assert noted(user("wheel", *flags, SHAPES_IT=value).wheel, "variable") == value


@pytest.mark.parametrize(
    ("first", "installed", "printed"),
    [
        ("assert 'torch' not in sys.modules", "", "False old"),
        ("import helper", "", "False old"),
        ("", "VALUE = 'newer'", "True newer"),
        ("os.environ['THREADS'] = '1'", "", "True old1"),
        ("sys.path.insert(0, 'vendored')", "", "True vendored"),
        ("sys.path.insert(0, 'vendored'); import helper", "", "True vendored"),
    ],
)
def test_a_script_gets_a_new_python_if_it_could_tell(tmp_path, first, installed, printed):
    python = virtualenv(tmp_path / "venv")
    site = next(tmp_path.glob("venv/lib/*/site-packages"))
    torch = "import os, helper\nPID, VALUE = os.getpid(), helper.VALUE + os.getenv('THREADS', '')"
    write(site, {"torch.py": torch, "helper.py": "VALUE = 'old'"})
    script = f"import os, sys\n{first}\nimport torch\nprint(torch.PID == os.getpid(), torch.VALUE)\nexit(3)"
    write(tmp_path, {"ask.py": script, "vendored/helper.py": "VALUE = 'vendored'"})
    with fork_server.serving(quiet_runner(), python, ["-IB"], {}, tmp_path) as server:
        server.wait_until_ready()
        write(site, {"helper.py": installed} if installed else {})
        answer = processes.capture(server.python[tmp_path / "ask.py"].with_cwd(tmp_path))
    assert answer[:2] == (3, f"{printed}\n")


def test_sources_that_import_each_other_are_checked_together(user, python):
    pure_project(user.cwd / "ks_a", "ks_a", requires=["ks_b"], code="import ks_b")
    pure_project(user.cwd / "ks_b", "ks_b", requires=["ks_a"], code="import ks_a")
    user("install", "./ks_a", "./ks_b").ok()
    user.run(python, "-Ic", "import ks_a").ok()


@pytest.mark.slow
def test_a_project_follows_the_source_that_its_build_requires(user, python):
    def lower(before):
        setup_project(user.cwd / "ks_lower", before=before)

    lower("note('value', 1)")
    copied = "import ks_lower\nnote('copy', pathlib.Path(ks_lower.__path__[0], 'note_value.py').read_text())"
    table = '[build-system]\nrequires = ["setuptools", "ks_lower"]\n'
    setup_project(user.cwd / "ks_upper", {"pyproject.toml": table}, before=copied)
    request = ["install", "./ks_upper", "./ks_lower", "--arch=8.0"]
    user(*request).ok()
    lower("note('value', 2)")
    user(*request).ok()
    assert next(python.parents[1].rglob("ks_upper/note_copy.py")).read_text() == "'2'"
    lower("raise ValueError")
    user(*request).fails("the build of ks-upper requires ks-lower")


@pytest.mark.slow
def test_an_editable_project_is_configured_again_only_if_that_could_differ(user, python):
    cmake = """
file(GLOB sources *.c)
file(READ value.txt value)
message("configured: ${value} $ENV{FLAVOUR}")
library(plain ${sources})
gpu_library(gpu 80)
install(FILES value.txt DESTINATION ${SKBUILD_PLATLIB_DIR}/small)
"""
    files = {"a.c": "int a;", "value.txt": "1", "k.cu": KERNEL}
    write(user.cwd, cmake_project(cmake, files))
    # Another test's hard link to uv's copy of CMake would move its ctime, which counts as a change.
    user.env["UV_LINK_MODE"] = "copy"

    def install(**variables):
        done = user("install", "-e", ".", "--arch=8.0", **variables).ok()
        return "configured: " in done.out, done.compiled

    assert install() == (True, ["a.c", "gpu"])
    assert install() == (False, [])
    append(user.cwd / "a.c", "int edited;")
    assert install() == (False, ["a.c"])
    write(user.cwd, {"b.c": "int b;"})
    assert install() == (True, ["b.c"])
    write(user.cwd, {"value.txt": "2"})
    assert install() == (True, [])
    assert install(FLAVOUR="mint") == (True, [])
    assert next(python.parents[1].rglob("small/value.txt")).read_text() == "2"


@pytest.mark.slow
def test_an_editable_project_is_configured_as_a_clean_one_is(user, python):
    cmake = """
option(FANCY "" OFF)
find_program(TOOL tool PATHS ${CMAKE_SOURCE_DIR} NO_DEFAULT_PATH)
file(WRITE ${CMAKE_BINARY_DIR}/found.txt "${FANCY} ${TOOL}")
install(FILES ${CMAKE_BINARY_DIR}/found.txt DESTINATION small)
gpu_library(gpu 80)
"""
    write(user.cwd, cmake_project(cmake, {"tool": ""}))

    def found(*flags, name="found.txt"):
        user("install", "-e", ".", "--arch=8.0", *flags).ok()
        return next(python.parents[1].rglob(f"small/{name}")).read_text()

    assert found("-C", "cmake.define.FANCY=ON") == "ON TOOL-NOTFOUND"
    assert found() == "OFF TOOL-NOTFOUND"
    (user.cwd / "tool").chmod(0o755)
    assert found() == f"OFF {user.cwd}/tool"
    append(user.cwd / "CMakeLists.txt", "file(WRITE ${SKBUILD_PLATLIB_DIR}/small/direct.txt x)")
    assert [found(name="direct.txt") for _ in range(2)] == ["x", "x"]
