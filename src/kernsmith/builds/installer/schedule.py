"""Describe and build sources side by side, each as soon as those that it needs have been built."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from kernsmith.builds.installer.packages import SourcePackage
from kernsmith.core.errors import CheckError
from kernsmith.core.runtime import threads

# A build that ends so may lack only a package that another build of the same command makes.
_LACKS_A_PACKAGE = re.compile(
    r"No module named|No solution found|ImportError|(Package|Distribution)NotFound"
    r"|(?i:please install|pip install)"
)


class RequirementNotBuilt(CheckError):
    """A package that wasn't tried, since a source that its build requires has failed."""


@dataclass
class Task:
    """One run of a package's backend."""

    package: SourcePackage
    builds: bool  # Otherwise it only asks for the metadata.
    beside: list[SourcePackage] = field(default_factory=list)  # Those whose wheels it may use.


@dataclass
class Schedule:
    """The order of the tasks, for one outcome of uv's. A failure stops no other task."""

    sources: Sequence[SourcePackage]
    needs_of: Callable[[Task], Sequence[SourcePackage]]  # Those among the sources that it states.
    # Called in this thread. It returns the task's work, which leaves any error in the package.
    prepare: Callable[[Task], Callable[[], None]]
    show_failure: Callable[[SourcePackage], None]
    most_at_once: int
    built: list[SourcePackage] = field(default_factory=list)
    _waiting: dict[SourcePackage, Task] = field(default_factory=dict)
    _running: dict[SourcePackage, Task] = field(default_factory=dict)
    # Failed for want of a module.
    _lacking: dict[SourcePackage, Task] = field(default_factory=dict)

    def run(self, packages: Iterable[SourcePackage], *, builds: bool) -> None:
        """Carry out a task for each package, after building whatever that needs."""
        for package in packages:
            self._add(Task(package, builds))
        with threads.Pool[SourcePackage, None]() as pool:
            while True:
                for task in self._next_tasks():
                    self._running[task.package] = task
                    pool.start(task.package, self.prepare(task))
                if not self._running:
                    break
                self._conclude(self._running.pop(pool.next_ended()[0]))
        for package in self._lacking:
            self.show_failure(package)
        self._lacking.clear()

    def _add(self, task: Task) -> None:
        package = task.package
        if package in self.built or package.error:
            return
        planned = self._waiting.get(package) or self._running.get(package)
        if planned and (planned.builds or not task.builds):
            return
        self._waiting[package] = task
        for need in self._needs(task):
            self._add(Task(need, builds=True))

    def _needs(self, task: Task) -> list[SourcePackage]:
        """Return the sources that a task needs, and those that these need in their turn."""
        found = [task.package]
        for package in found:
            direct = self.needs_of(task if package is task.package else Task(package, builds=True))
            found += [need for need in direct if need not in found]
        return found[1:]

    def _next_tasks(self) -> list[Task]:
        busy = {*self._waiting, *self._running, *self._lacking}
        tasks = [
            task
            for task in self._waiting.values()
            if task.package not in self._running and busy.isdisjoint(self._needs(task))
        ]
        if not tasks and not self._running:
            if retries := self._retries():
                return retries
            tasks = list(self._waiting.values())[-1:]  # Each needs another, or one that has failed.
        tasks = tasks[: self.most_at_once - len(self._running)]
        for task in tasks:
            del self._waiting[task.package]
            task.beside = [need for need in self._needs(task) if need in self.built]
        return tasks

    def _retries(self) -> list[Task]:
        """Try again, beside all that has been built, those that haven't had all of that."""
        tasks = [
            task
            for task in self._lacking.values()
            if not {*self.built} <= {task.package, *task.beside}
        ][: self.most_at_once]
        for task in tasks:
            del self._lacking[task.package]
            task.beside = list(self.built)
        return tasks

    def _conclude(self, task: Task) -> None:
        package = task.package
        if not package.error:
            package.beside = task.beside
            if task.builds:
                self.built.append(package)
            return
        if self._waiting.pop(package, None):
            task.builds = True
        error = package.error
        if isinstance(error, RequirementNotBuilt) or _LACKS_A_PACKAGE.search(error.details):
            self._lacking[package] = task
            for other in self.sources:
                self._add(Task(other, builds=True))
        else:
            self.show_failure(package)
