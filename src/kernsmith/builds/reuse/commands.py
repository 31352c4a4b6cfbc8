"""Skip a recipe's own commands, which aren't traced, when nothing that they could read has changed.

So every variable counts, and all of the source. Such a record fits only this machine.
"""

import os
import re

from kernsmith.artifacts.publish.publisher import Publisher
from kernsmith.builds.context import BuildContext
from kernsmith.builds.plan import Plan
from kernsmith.builds.reuse.last_build import BuildOutputs, LastBuild
from kernsmith.builds.reuse.record import BuildKey
from kernsmith.core.runtime.report import Artifact
from kernsmith.core.settings.fields import declared
from kernsmith.core.settings.options import Options
from kernsmith.sources.base import Source, SourceContent

# A shell or a terminal changes these by itself.
_VOLATILE = re.compile(r"_$|(OLD)?PWD$|SHLVL$|LINES$|COLUMNS$|TERM|SSH_|TMUX|WINDOWID$")
_SHAPE_NOTHING = ("report", "verbose", "jobs", "nvcc_threads", "cache", "store")


def _all_settings(options: Options) -> dict[str, object]:
    """Return each option and each variable that could change what a command does, by its name."""
    names = [name for name in declared(type(options)) if name not in _SHAPE_NOTHING]
    settings = {f"--{name.replace('_', '-')}": getattr(options, name) for name in names}
    settings["pyproject.toml"] = options.pyproject
    names = sorted(name for name in os.environ if not _VOLATILE.match(name))
    return settings | {f"${name}": os.environ[name] for name in names}


class CommandsReuse:
    """The reuse of all that a recipe does with one source. A dry run or a check has none."""

    def __init__(self, context: BuildContext, plan: Plan, source: Source) -> None:
        self._context = context
        self._plan = plan
        self._last = LastBuild(LastBuild.path_for(context), plan)
        # Taken before the build, so that an edit in the middle of it shows next time.
        builds = not (context.options.dry_run or getattr(context.options, "check", False))
        self._source_state = source.current_state(context.runner, context.work) if builds else None
        self._earlier_artifacts = len(context.report.artifacts)

    @property
    def artifacts(self) -> list[Artifact]:
        """The files of this build, restored or new. A session may have published others before."""
        return self._context.report.artifacts[self._earlier_artifacts :]

    def _key(self) -> BuildKey:
        assert self._source_state
        settings = {
            "the source": self._source_state.state,
            "the archs": self._plan.toolchain.arch_names,
            "the Python": self._plan.python,
            "the session": self._context.workspace.session,
        }
        return BuildKey.of(settings | _all_settings(self._context.options), {})

    def restore(self) -> bool:
        """Put the last build's results in the report, and return True, if they are still right."""
        if not self._source_state:
            return False
        reason = self._last.why_outdated(self._key()) or self._last.why_unchecked()
        if reason:
            self._last.tell_why(reason)
        else:
            self._last.restore()
        return not reason

    def remember(self, publisher: Publisher) -> None:
        """Record the build that has just been published."""
        from kernsmith.builds.reuse import recording

        if not self._source_state:
            return
        content = SourceContent({}, str(self._context.work / "source"))
        observed = recording.Observations(
            plan=self._plan,
            environment=publisher.environment,
            content=content,
            more_files=[*publisher.bundled, *self._source_state.recent.files],
        )
        record = recording.record(observed, self._last.known_files)
        outcome = BuildOutputs(
            artifacts=self.artifacts, warnings=publisher.warnings, consulted=publisher.consulted
        )
        self._last.remember(self._key(), content.top, record, outcome)
