"""Compile setuptools' extensions side by side, before it builds them one after another.

Each compile runs for real in a forked child, which ends where it would link. setuptools then goes
its usual way, and the launcher hands it the objects that it has kept. The names of the variables
and the answers are those of compile/launcher/protocol.py, which this Python can't import.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import select
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Generator, Iterator
from typing import Any, NamedTuple

_PREVIEW = "KERNSMITH_PREVIEW"
_PREVIEWED = "KERNSMITH_PREVIEWED"
_BATCH_STARTED = "KERNSMITH_BATCH_STARTED"
_PLAIN_SOURCES = (".c", ".cc", ".cpp", ".cxx", ".cu", ".hip")
_WRAPPERS = os.path.dirname(os.environ.get("CC", ""))  # Before setup.py can change it.


class Job(NamedTuple):
    """The sources of one extension that one child compiles."""

    extension: Any
    sources: list[str]


def build(command: Any) -> None:
    """Do what `build_ext._build_extensions_serial` does, with the compiles done ahead."""
    suited = _suited_extensions(command)
    jobs = [job for extension in suited for job in _jobs_of(command, extension)]
    goes_ahead = len(jobs) > 1
    if goes_ahead:
        _compile_ahead(command, jobs)
    with _previewed() if goes_ahead else contextlib.nullcontext():
        for extension in command.extensions:
            with command._filter_build_errors(extension):
                _build_one(command, extension, suited)


def check(command: Any) -> None:
    """Start every compile, though each fails under `--check`, and then fail as the first did."""
    required = [extension for extension in command.extensions if not extension.optional]
    suited = [extension for extension in _suited_extensions(command) if extension in required]
    jobs = [job for extension in suited for job in _jobs_of(command, extension)]
    errors = [error for _, error in _run_together(command, jobs) if error]
    for extension in required:
        if extension not in suited or not errors:
            try:
                _build_one(command, extension, suited)
            except (Exception, SystemExit) as error:
                errors.append(error)
    if len(suited) == len(command.extensions):
        with open(os.path.join(os.environ["KERNSMITH_NOTES"], "started-every-compile"), "w"):
            pass
    if errors:
        raise errors[0]


def _suited_extensions(command: Any) -> list[Any]:
    """Return those whose build is known to do nothing but compile, through the launcher, and link."""
    module = getattr(command.build_extension, "__module__", "")
    compiler = shutil.which(getattr(command.compiler, "compiler_so", [""])[0]) or ""
    if module != "setuptools.command.build_ext" or os.path.dirname(compiler) != _WRAPPERS:
        return []
    names = [extension.name for extension in command.extensions]
    return [
        extension
        for extension in command.extensions
        if names.count(extension.name) == 1
        and extension not in getattr(command, "shlibs", ())
        and extension.sources
        and all(str(source).endswith(_PLAIN_SOURCES) for source in extension.sources)
    ]


def _jobs_of(command: Any, extension: Any) -> list[Job]:
    """Give each source a job, unless torch's ninja runs them together, or two share an object."""
    sources = list(extension.sources)
    stems = {os.path.splitext(source)[0] for source in sources}
    if getattr(command, "use_ninja", False) or len(stems) < len(sources):
        return [Job(extension, sources)]
    return [Job(extension, [source]) for source in sources]


def _own_folder(command: Any, extension: Any) -> str:
    """Return a `build_temp` that no other extension writes to, though they may share a source."""
    if len(command.extensions) == 1:
        return str(command.build_temp)
    # The object of ../../x.cpp lands two folders up.
    depth = max(str(source).split("/").count("..") for source in extension.sources)
    return os.path.join(f"{command.build_temp}.{extension.name}", *["deeper"] * depth)


def _compile_ahead(command: Any, jobs: list[Job]) -> None:
    """Preview every job. Run those with a fault first, so that it shows in seconds."""
    if sum(len(job.sources) for job in jobs) <= _most_jobs():  # No file will wait for its turn.
        _compile(command, jobs)
        return
    with tempfile.TemporaryDirectory() as folder:
        list(_run_together(command, jobs, answers_folder=folder))
        answers = [_answers(os.path.join(folder, str(number))) for number in range(len(jobs))]
    faulty = [job for number, job in enumerate(jobs) if b"fault" in answers[number]]
    needed = [job for number, job in enumerate(jobs) if answers[number] == {b"needed"}]
    _compile(command, faulty)
    if len(needed) > 1:
        os.environ[_BATCH_STARTED] = str(time.monotonic())
    with _previewed():
        _compile(command, sorted(needed, key=_likely_cost, reverse=True))


def _most_jobs() -> int:
    return int(os.environ.get("MAX_JOBS") or 1)


def _answers(path: str) -> set[bytes]:
    if not os.path.exists(path):
        return set()
    with open(path, "rb") as file:
        return {line.split()[0] for line in file}


def _likely_cost(job: Job) -> tuple[bool, int]:
    sources = list(filter(os.path.isfile, job.sources))
    has_kernels = any(str(source).endswith((".cu", ".hip")) for source in sources)
    return has_kernels, sum(map(os.path.getsize, sources))


def _compile(command: Any, jobs: list[Job]) -> None:
    with contextlib.closing(_run_together(command, jobs)) as results:
        for number, error in results:
            if error and not jobs[number].extension.optional:
                raise error


def _build_one(command: Any, extension: Any, suited: list[Any]) -> None:
    """Build a suited extension in its own folder, and put its objects where a project expects them."""
    if extension not in suited:
        command.build_extension(extension)
        return
    usual = command.build_temp
    own = command.build_temp = _own_folder(command, extension)
    command._built_objects = []
    try:
        command.build_extension(extension)
    finally:
        command.build_temp = usual
    for made in command._built_objects if own != usual else ():
        expected = os.path.normpath(os.path.join(usual, os.path.relpath(made, own)))
        os.makedirs(os.path.dirname(expected) or ".", exist_ok=True)
        shutil.copyfile(made, expected)


@contextlib.contextmanager
def _previewed() -> Iterator[None]:
    os.environ[_PREVIEWED] = "1"
    try:
        yield
    finally:
        del os.environ[_PREVIEWED]


def _run_together(
    command: Any, jobs: list[Job], *, answers_folder: str = ""
) -> Generator[tuple[int, BaseException | None], None, None]:
    """Yield each job's number and its error as it ends. Closing this stops those that still run.

    With an `answers_folder`, the jobs are only previewed, and each answers there under its number.
    """
    # The launcher holds the compilers to the budget. This only keeps enough of them waiting.
    most = 2 * _most_jobs()
    waiting = list(enumerate(jobs))
    running: dict[int, tuple[int, int]] = {}  # Each child's job and process, by its pipe.
    try:
        while waiting or running:
            while waiting and len(running) < most:
                number, job = waiting.pop(0)
                answers = answers_folder and os.path.join(answers_folder, str(number))
                pipe, child = _start(command, job, answers)
                running[pipe] = number, child
            pipe = select.select(list(running), [], [])[0][0]
            number, child = running.pop(pipe)
            with open(pipe, "rb") as file:
                pickled = file.read()
            os.waitpid(child, 0)
            yield number, pickle.loads(pickled) if pickled else None
    finally:
        for pipe, (_, child) in running.items():
            os.killpg(child, signal.SIGTERM)
            os.waitpid(child, 0)
            os.close(pipe)


def _start(command: Any, job: Job, answers: str) -> tuple[int, int]:
    """Fork a child for a job. Return the pipe on which it sends any error, and its process."""
    sys.stdout.flush()
    sys.stderr.flush()
    reading, writing = os.pipe()
    child = os.fork()
    if child:
        os.close(writing)
        with contextlib.suppress(OSError):  # Both set it, since either may run first.
            os.setpgid(child, child)
        return reading, child
    try:
        os.setpgid(0, 0)
        if answers:
            os.environ[_PREVIEW] = answers
            for stream in (1, 2):
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
        command.build_temp = _own_folder(command, job.extension)
        command.compiler.link_shared_object = lambda *_, **__: os._exit(0)
        job.extension.sources = job.sources
        command.build_extension(job.extension)
    except Exception as error:
        with open(writing, "wb") as file:
            file.write(pickle.dumps(error))
    finally:
        os._exit(0)  # Nothing of setup.py's may run twice.
