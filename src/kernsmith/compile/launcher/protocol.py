"""The files through which kernsmith instructs the launcher, and the launcher answers."""

import marshal
import os
from collections.abc import Sequence

from kernsmith.compile.launcher import spawn
from kernsmith.core import fingerprint

__all__ = ["light_dataclass"]  # For mypy, which takes an import for private.

TYPE_CHECKING = False
if TYPE_CHECKING:
    from dataclasses import dataclass as light_dataclass
else:

    def light_dataclass(cls: type) -> type:
        """Give a class a dataclass's keyword constructor, without that module's slow import."""
        cls.__init__ = lambda self, **fields: vars(self).update(fields)
        return cls


INSIDE = "KERNSMITH_INSIDE"  # Set for a compiler, which may call a wrapped one in its turn.
RUN_FOLDER = "KERNSMITH_RUN"
UNTRACED = "KERNSMITH_UNTRACED"  # Pauses the tracer. Each wrapper sets it for the launcher.
TRACED = {UNTRACED: ""}  # For a command whose inputs only the tracer can tell.
# The tags of a compile that includes torch's umbrella headers.
LEAN = "lean"
FULL = "full"
CHECKED = "checked"  # How a compile ended that --check has only preprocessed.
# Where CMake and Meson try the compiler out. What is made there is no part of the build.
PROBE_FOLDER = r"CMakeFiles/(CMakeScratch|CMakeTmp|[^/]+/CompilerId)|/meson-private/"
CMAKES_OWN_FILE = r"/share/cmake[\d.-]*/Modules/"
# A usual place for a CUDA toolkit, or any that ends in a toolkit's version.
TOOLKIT_FOLDER = r"(?:/usr/local|/usr/lib|/opt)/cuda|(?:/[\w.+-]+){1,8}/cuda[-_/]?\d+(?:\.\d+)*"
# With this variable, a compile is only previewed. It fails, and answers in the file that is named.
PREVIEW = "KERNSMITH_PREVIEW"
PREVIEWED = "KERNSMITH_PREVIEWED"  # Set where that has been done for all that follows.
# The time.monotonic() at which more compiles were started than may run at once.
BATCH_STARTED = "KERNSMITH_BATCH_STARTED"
# Names a file. A compile that lacks a header makes it, and the others then stop.
STOP_FILE = "KERNSMITH_STOP_FILE"
NINJA_WRAPPER = "KERNSMITH_NINJA"  # The folder of the script in front of a backend's ninja.
PARTIAL = ".partial"  # An output with this ending loses it once it is whole.
# The headers whose purpose is to include others. Only their includes are ever dropped.
UMBRELLAS = (
    *("torch/extension.h", "torch/script.h", "torch/all.h", "torch/torch.h", "torch/python.h"),
    *("torch/types.h", "ATen/ATen.h", "ATen/Functions.h", "ATen/NativeFunctions.h"),
    "ATen/Operators.h",
)


@light_dataclass
class RequestedArch:
    """One of the build's archs."""

    name: str  # Such as 90a.
    cubin: bool
    ptx: bool
    served_by: list[str]  # The name of each arch whose cubin runs on this GPU.


@light_dataclass
class LauncherSettings:
    """What the launcher does to the commands of one build."""

    aliases: dict[str, str]  # Paths to spell another way, so that other Pythons hit the cache.
    cxx: str
    torch_standard: str  # The C++ standard that torch's headers need; empty without torch.
    archs: list[RequestedArch]  # In place of the project's own. Empty if those stay.
    nvcc_flags: list[str]
    cache_kind: str
    cache_program: str
    cache_env: dict[str, str]
    slots: str  # A folder that all the builds of one command share.
    jobs: int
    threads: int  # The compilers that each job of nvcc's stands for.
    memory: int  # For all compiles together, in bytes.
    peaks: dict[str, int]  # The memory that each object took last time.
    seconds: dict[str, float]  # And its time.
    usual_peak: int
    header_index: str = ""  # The file that keeps what this torch's headers declare.
    lean_headers: bool = False
    python_flags: Sequence[str] = ()  # The CFLAGS that this Python gives each extension.
    fixes_sources: bool = False
    announces_fixes: bool = False  # Nobody will read the journal.
    flags_first: Sequence[str] = ()  # Put before the project's own, in each compile of C++ or CUDA.
    flags_last: Sequence[str] = ()  # After them, in C too.
    c_flags: Sequence[str] = ()
    toolkit: str = ""  # It goes before any other toolkit that a command's flags name.
    wrappers: Sequence[str] = ()  # The scripts that run a compiler through the launcher.
    # For previews: where the project's sources lie, and when its build began.
    project_folders: Sequence[str] = ()
    started_ns: int = 0
    checks_only: bool = False

    @property
    def compile_slots(self) -> str:
        """The folder with a ticket for each compile that runs or waits."""
        return f"{self.slots}/compiles"

    @property
    def preview_slots(self) -> str:
        """Previews have their own queue, so that none waits for a long compile."""
        return f"{self.slots}/previews"


@light_dataclass
class JournalEntry:
    """One command that the launcher has finished."""

    verb: str  # compile, link, or run for a form whose inputs can't be told.
    argv: list[str]
    cwd: str
    sources: list[str]
    output: str
    stem: str  # The start of the names of its memo and its log.
    notes: list[str]  # How the command was rewritten.
    is_own: bool = True  # It has sources of the project's own, and so is no probe.
    how: str = "ran"  # Or reused, hit, miss, checked, or stopped after another file's error.
    status: int = 0
    seconds: float = 0.0
    peak: int = 0
    edited: Sequence[str] = ()  # Inputs that changed while it ran.
    tags: Sequence[str] = ()  # Which headers it took, and which fixes.
    uncached: str = ""  # Why the cache refused it.

    @property
    def subject(self) -> str:
        """The file that a message names it by: its first source or, for a link, its output."""
        return self.sources[0] if self.sources else self.output


class LauncherFolder:
    """The launcher's folder in one work folder.

    Programs that run at once share its wrappers. Each then keeps all else in a `run` folder of its own.
    """

    def __init__(self, path: fingerprint.AnyPath, run: fingerprint.AnyPath = "") -> None:
        self.path = str(path)
        self.run = str(run or path)
        self.settings = f"{self.run}/settings"
        self.journal = f"{self.run}/journal"
        self.steps = f"{self.run}/steps"  # Each step's memo, log and kept object.
        self.failed = f"{self.run}/failed"  # A file for each target that has had an error.
        self.empty_umbrellas = f"{path}/empty-umbrellas"  # For previews.
        self.shared_objects = (
            f"{self.run}/twins"  # This run's objects, by their preprocessed source.
        )
        self.search_paths = f"{self.run}/search-paths"  # The compilers' answers, for this run only.

    @classmethod
    def of_this_process(cls, path: str) -> "LauncherFolder":
        """Return it with the run that this process belongs to, if that is still there.

        That may be a run of the launcher beside this one: CMake keeps the compilers of its first run.
        """
        run = os.environ.get(RUN_FOLDER, "")  # HOME/TOOLS/launcher/runs/NAME
        has_same_home = run.rsplit("/", 4)[0] == path.rsplit("/", 2)[0]
        return cls(path, run if has_same_home and os.path.isdir(run) else "")

    def write_settings(self, settings: LauncherSettings) -> None:
        """Set what the launcher does from now on."""
        archs = [vars(arch) for arch in settings.archs]
        fingerprint.save(self.settings, {**vars(settings), "archs": archs})

    def read_settings(self) -> LauncherSettings:
        fields = fingerprint.load(self.settings)
        fields["archs"] = [RequestedArch(**arch) for arch in fields["archs"]]
        return LauncherSettings(**fields)

    def append_to_journal(self, entry: JournalEntry) -> None:
        """Add one line in one write, so that launchers which run together don't mix theirs."""
        with open(self.journal, "ab", buffering=0) as journal:
            journal.write(marshal.dumps(vars(entry)).hex().encode() + b"\n")

    def read_journal(self, start: int = 0) -> list[JournalEntry]:
        """Return the commands that have finished, without the first `start` of them."""
        lines = spawn.read(self.journal).split(b"\n")[start:-1]
        return [JournalEntry(**marshal.loads(bytes.fromhex(line.decode()))) for line in lines]


def answer_preview(answers: str, output: str, fault: str | None) -> None:
    """Tell whoever asked for a preview that this object must be compiled.

    If its source didn't preprocess, `fault` is the header that it lacks, or "".
    """
    line = "needed" if fault is None else f"fault {fault or '-'} {output}"
    with open(answers, "ab", buffering=0) as file:
        file.write(os.fsencode(line) + b"\n")


def read_preview_faults(answers: str) -> dict[str, str]:
    """Return each object whose source didn't preprocess, with the header that it lacks, or "-"."""
    lines = os.fsdecode(spawn.read(answers)).splitlines()
    faults = (line.split(" ", 2) for line in lines if line.startswith("fault "))
    return {output: header for _, header, output in faults}
