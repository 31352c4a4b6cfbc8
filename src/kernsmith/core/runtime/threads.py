"""Run parts of one command side by side. They stop together, and share what they ask the machine."""

import threading
import time
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

Key = TypeVar("Key")
Result = TypeVar("Result")

_SECONDS_TO_STOP = 10  # A thread that waits for another command's lock can't be told to.
_catching = threading.RLock()
_stop_signals: ContextVar[tuple[threading.Event, ...]] = ContextVar("stop_signals", default=())
_shared: ContextVar[dict[Hashable, "_CachedCall"] | None] = ContextVar("shared", default=None)


class Pool(Generic[Key, Result]):
    """Tasks that each have a thread. An error in the `with` block, or Ctrl-C, stops them all.

    Unlike concurrent.futures, it reaches the tasks that have started: see `check_stopped`.
    """

    def __init__(self) -> None:
        self.running: dict[Key, threading.Thread] = {}
        self._ended: SimpleQueue[tuple[Key, Any, BaseException | None]] = SimpleQueue()
        self._stop = threading.Event()

    def __enter__(self) -> "Pool[Key, Result]":
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        deadline = time.monotonic() + _SECONDS_TO_STOP
        for thread in self.running.values():
            thread.join(max(0, deadline - time.monotonic()))

    def start(self, key: Key, task: Callable[[], Result]) -> None:
        """Start a task, under a key that no running one has."""

        def run() -> None:
            _stop_signals.set((*_stop_signals.get(), self._stop))
            try:
                self._ended.put((key, task(), None))
            except BaseException as error:
                self._ended.put((key, None, error))

        self.running[key] = threading.Thread(target=copy_context().run, args=[run], daemon=True)
        self.running[key].start()

    def next_ended(self) -> tuple[Key, Result]:
        """Wait for any task to end. Return its key and its result, or raise its error."""
        key, result, error = self._ended.get()
        self.running.pop(key).join()
        if error:
            raise error
        return key, result


def run_all(tasks: Sequence[Callable[[], Result]], most: int = 16) -> list[Result]:
    """Run tasks, at `most` so many at once, and return their results in order."""
    results: dict[int, Result] = {}
    with Pool[int, Result]() as pool:
        for number, task in enumerate(tasks):
            if len(pool.running) == most:
                results.update([pool.next_ended()])
            pool.start(number, task)
        while pool.running:
            results.update([pool.next_ended()])
    return [results[number] for number in range(len(tasks))]


def check_stopped() -> None:
    """Raise KeyboardInterrupt in a task whose pool is being left. A long wait calls this."""
    if any(signal.is_set() for signal in _stop_signals.get()):
        raise KeyboardInterrupt


class _CachedCall:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.values: list[Any] = []  # One, once it is known.


@contextmanager
def caching_calls() -> Iterator[None]:
    """Have `once` remember for the length of the block, in every task that it starts too."""
    token = _shared.set({})
    try:
        yield
    finally:
        _shared.reset(token)


def once(key: Hashable, ask: Callable[[], Result]) -> Result:
    """Return what `ask` does. Under `caching_calls`, it is called once for each key."""
    answers = _shared.get()
    if answers is None:
        return ask()
    answer = answers.setdefault(key, _CachedCall())
    with answer.lock:
        if not answer.values:
            answer.values.append(ask())
    result: Result = answer.values[0]
    return result


@contextmanager
def catching_warnings() -> Iterator[list[warnings.WarningMessage]]:
    """Collect the warnings of a short block. Threads take turns, as Python has one filter for all."""
    with _catching, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield caught
