"""How a nox session and an invoke task give a build its arguments, and take its failure."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kernsmith.builds import execution
from kernsmith.builds.build import Build
from kernsmith.builds.caller import Caller
from kernsmith.cli import flags
from kernsmith.core.errors import KernsmithError, SettingError
from kernsmith.core.runtime.console import Console
from kernsmith.core.runtime.report import Artifact
from kernsmith.core.runtime.variables import Overrides
from kernsmith.core.settings.fields import declared
from kernsmith.core.settings.options import Options, dashed
from kernsmith.core.settings.resolving import Invocation, from_keywords
from kernsmith.recipes import OPTIONS_BY_NAME

if TYPE_CHECKING:
    import nox
    from invoke.context import Context

# nox sets these for its virtualenv, which a build is told of in another way.
_OF_THE_VIRTUALENV = ("VIRTUAL_ENV", "CONDA_PREFIX", "UV_PYTHON", "UV_PROJECT_ENVIRONMENT")


class ScriptCaller(Caller):
    """Plain Python, which has no arguments for the build."""

    def flags(self, name: str, options: type[Options]) -> dict[str, Any]:
        """Return the options that the caller's command line gives."""
        return {}

    def own_python(self, options: type[Options]) -> Path | None:
        """Return the Python that the build is for, unless a flag or a keyword names another."""
        return None


class NoxCaller(ScriptCaller):
    """A nox session, whose arguments follow `--`."""

    def __init__(self, session: "nox.Session", preset: Sequence[str] = ()) -> None:
        """`preset` has flags that come before the user's, and so give way to them."""
        super().__init__()
        self.session = session
        self.preset = preset
        self.started_in = Path(session.invoked_from)
        self._run = session._runner.global_config  # nox has no public way to its own settings.
        if session.venv_backend != "none":
            self.venv = Path(session.virtualenv.location)

    def flags(self, name: str, options: type[Options]) -> dict[str, Any]:
        """Parse the arguments, and add what the session itself says."""
        words = [*self.preset, *self.session.posargs]
        try:
            given = flags.parse(f"nox -s {name} --", options, words)
        except SystemExit as stop:  # Left alone, this would end the later sessions too.
            if stop.code:
                self.session.error("nothing was built")
            self.session.skip("nothing was built")
        if self._run.install_only and options.command_name:
            self.only_prepares = True
        elif self._run.install_only:  # Nothing tells which steps of a user's block only prepare.
            given["dry_run"] = True
        return given

    def own_python(self, options: type[Options]) -> Path | None:
        """Return the session's virtualenv. A command's build takes it only if it names a Python."""
        return self.venv if self.session.python or not options.command_name else None

    def overrides(self) -> Overrides:
        """Return `session.env`."""
        env = self.session.env
        return {name: value for name, value in env.items() if name not in _OF_THE_VIRTUALENV}

    def is_clean_exit(self, error: BaseException) -> bool:
        """Count `session.skip()` too."""
        return type(error).__name__ == "_SessionSkip" or super().is_clean_exit(error)

    def is_failed_command(self, error: BaseException) -> bool:
        """Count a failure of `session.run` too."""
        from nox.command import CommandFailed

        return isinstance(error, CommandFailed) or super().is_failed_command(error)

    def published_by_others(self) -> Mapping[str, tuple[str, str]]:
        """Return the files of the earlier builds in this run of nox."""
        return dict(_PUBLISHED)

    def note_published(self, artifacts: Sequence[Artifact]) -> None:
        """Keep the session's files in mind until nox exits."""
        _PUBLISHED.update({file.path: (self.session.name, file.sha256) for file in artifacts})

    @contextmanager
    def ending(self, name: str) -> Iterator[None]:
        """Fail the session, and let the later ones run."""
        try:
            yield
        except KernsmithError:
            self.session.error(f"{name} failed")


_PUBLISHED: dict[str, tuple[str, str]] = {}  # By path: the session's name, and the file's hash.


class InvokeCaller(ScriptCaller):
    """An invoke task, whose arguments follow `--`."""

    def __init__(self, context: "Context", preset: Sequence[str] = ()) -> None:
        """`preset` has the task's own flags, which come before those."""
        super().__init__()
        self.context = context
        self.preset = preset

    def flags(self, name: str, options: type[Options]) -> dict[str, Any]:
        """Parse the arguments, and honour invoke's own --dry."""
        words = [*self.preset, *words_after_dashes()]
        if self.context.config.run.dry:
            words.append("--dry-run")
        return flags.parse(f"invoke {dashed(name)} --", options, words)

    def overrides(self) -> Overrides:
        """Return `run.env` of invoke's configuration."""
        return dict(self.context.config.run.env)

    def folder(self) -> Path | None:
        """Return the folder of `with c.cd(...)`."""
        escaped = self.context.cwd
        return Path(escaped.replace("\\ ", " ")).expanduser().absolute() if escaped else None

    def ignored_setting_warning(self) -> str:
        """Tell of `with c.prefix(...)`, which is shell code."""
        if prefixes := self.context.command_prefixes:
            return (
                f"c.prefix({prefixes[0]!r}) is for c.run alone. Set variables in c.config.run.env"
            )
        return ""

    def is_failed_command(self, error: BaseException) -> bool:
        """Count a failure of `c.run` too."""
        from invoke.exceptions import UnexpectedExit

        return isinstance(error, UnexpectedExit) or super().is_failed_command(error)

    def is_clean_exit(self, error: BaseException) -> bool:
        """Count invoke's `Exit` with a status of 0 too."""
        from invoke.exceptions import Exit

        return (isinstance(error, Exit) and not error.code) or super().is_clean_exit(error)

    @contextmanager
    def ending(self, name: str) -> Iterator[None]:
        """Exit with kernsmith's status, and without a traceback."""
        from invoke.exceptions import Exit

        try:
            yield
        except KernsmithError:
            raise Exit(code=execution.EXIT_FAILED) from None
        except KeyboardInterrupt:
            raise Exit(code=execution.EXIT_INTERRUPTED) from None


def words_after_dashes() -> list[str]:
    """Return what follows `--` on the command line. invoke's own copy has lost its quoting."""
    return sys.argv[sys.argv.index("--") + 1 :] if "--" in sys.argv else []


def caller_of(given: Any) -> ScriptCaller:
    """Return the caller for a nox session, an invoke context, or None."""
    if given is None or isinstance(given, ScriptCaller):
        return given or ScriptCaller()
    if hasattr(given, "posargs"):
        return NoxCaller(given)
    if hasattr(given, "config"):
        return InvokeCaller(given)
    raise SettingError(
        f"{given!r} is neither a nox session nor an invoke context",
        "Pass one of those, or nothing. A build's name is given as name=.",
    )


def refuse_ignored_flags(options: type[Options], keywords: Mapping[str, Any]) -> None:
    """Refuse a build that nox or invoke runs without its session, if flags were typed for it."""
    script = Path(sys.argv[0])
    tool = script.parent.name if script.name == "__main__.py" else script.name
    if tool not in ("nox", "invoke", "inv"):
        return
    typed = {word.partition("=")[0] for word in words_after_dashes()}
    if tool != "nox" and {"--dry", "-R"}.intersection(sys.argv):
        typed.add("--dry-run")
    for name in declared(options).keys() - {"verbose", *keywords}:
        if {f"--{dashed(name)}", f"--no-{dashed(name)}"} & typed:
            problem = f"--{dashed(name)} is on {tool}'s command line, but this build can't see it"
            fix = (
                'Pass it the session or the context, as in kernsmith.build("build_ex", session) '
                "or kernsmith.building(session). If that flag is for something else, pass None."
            )
            Console().error(SettingError(problem, fix))
            raise _quiet_failure(tool)


def _quiet_failure(tool: str) -> Exception:
    """Return the exception for which nox or invoke fails its session or task with no traceback."""
    if tool == "nox":
        from nox.command import CommandFailed

        return CommandFailed("nothing was built")
    from invoke.exceptions import Exit

    return Exit(code=execution.EXIT_FAILED)


@contextmanager
def showing_errors() -> Iterator[None]:
    """Print an error that arises before a build has its own console."""
    try:
        yield
    except KernsmithError as error:
        Console().error(error)
        raise


@contextmanager
def started(
    caller: ScriptCaller,
    name: str,
    options: type[Options],
    *,
    as_flags: Mapping[str, Any] = {},
    as_defaults: Mapping[str, Any] = {},
) -> Iterator[Build[Any]]:
    """Run the block as a build of the caller's.

    What the user has typed wins over both kinds of keywords. Those `as_flags` win over variables.
    """
    with caller.ending(name):
        with showing_errors():
            given = from_keywords(options, as_flags)
            typed = caller.flags(name, options)
            defaults = from_keywords(options, as_defaults)
        given |= {option: value for option, value in typed.items() if value is not None}
        if not given.get("python") and (python := caller.own_python(options)):
            given["python"] = defaults.get("python") or str(python)
        # nox runs a session in its noxfile's folder, which is the tree of a session of one's own.
        project = None if options.command_name else Path.cwd()
        request = Invocation(given, caller.started_in, project, defaults)
        with execution.running(name, options, request, caller, OPTIONS_BY_NAME) as build:
            yield build
