"""Have uv carry out the user's own request on the stage, with a stub in place of each source.

probes/stub_backend answers for every backend, so no project's code runs. uv keys its cache by a
backend's settings, and each round has a setting of its own, so no answer outlives its round.
"""

import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from kernsmith import probes
from kernsmith.builds.installer.packages import ReleaseMetadata
from kernsmith.builds.installer.request import InstallRequest
from kernsmith.builds.installer.stage import Stage
from kernsmith.core.runtime import process, storage, threads
from kernsmith.core.runtime.diagnose import CommandError, Diagnosis
from kernsmith.core.runtime.process import Command
from kernsmith.core.runtime.runner import Runner
from kernsmith.sources.requirement import warn_of_unreadable_bounds

ROUND_SETTING = "kernsmith-round"
_FROM_PYTORCHS_INDEX = re.compile("torch(vision|audio|codec|rec|ao)?|xformers|fbgemm.gpu|triton")

# uv's log names the file that it takes from an index, and its list of changes names each URL.
_CHOSEN_FILE = re.compile(r"(?m)(?:Selecting: |^ \+ )([\w.-]+)(?:==\S+ \[\w+\] \((\S+)\)| @ (\S+))")


@dataclass(frozen=True)
class Additions:
    """What kernsmith adds to the request, on seeing what uv has chosen."""

    reinstall: frozenset[str] = frozenset()
    build: Mapping[str, str] = field(default_factory=dict)  # The version of each, or "" for any.
    download: frozenset[str] = frozenset()
    origins: Sequence[
        str
    ] = ()  # Requirements for those to reinstall that came from a URL or a folder.


@dataclass
class Resolution:
    """What one run of uv on the request has shown."""

    # As the stub backend has logged them.
    calls: list[dict[str, Any]] = field(default_factory=list)
    named: set[str] = field(default_factory=set)  # The packages that the request itself names.
    needed: set[str] = field(default_factory=set)  # Those, with all that they depend on.
    planned: dict[str, str] = field(default_factory=dict)  # The version of each to install.
    removed: set[str] = field(default_factory=set)  # In a dry run, those that would go.
    unbuilt: set[str] = field(default_factory=set)  # In a dry run, those that come as sources.
    error: CommandError | None = None


class Resolver:
    """Puts one request to uv, as often as need be."""

    def __init__(
        self, runner: Runner, request: InstallRequest, stage: Stage, scratch: Path
    ) -> None:
        """`scratch` is private, since the log of a backend's calls holds its variables."""
        self._runner = runner
        self._request = request
        self._stage = stage
        self._scratch = scratch
        self._uv, self._arguments = request.command(scratch)
        self._holds_torch = False
        self._overrides: list[str] = []
        self._cache: Path | None = None
        self._cache_variables = {}
        if os.environ.get("UV_NO_CACHE"):  # The sources must still be there when uv has ended.
            self._cache_variables = {"UV_NO_CACHE": "0", "UV_CACHE_DIR": str(scratch / "cache")}
        self._uv = self._uv.with_env(**self._cache_variables)

    @property
    def variables(self) -> dict[str, str]:
        """The environment variables that uv is run with."""
        return dict(os.environ) | process.describe(self._uv)[1]

    def cache(self) -> Path:
        """Return uv's cache, in which it keeps the sources that it has fetched."""
        if not self._cache:
            uv = self._stage.uv
            answer = process.capture(
                uv.command["cache", "dir"].with_env(**self._cache_variables, NO_COLOR="1")
            )
            self._cache = (uv.folder / answer.out.strip()).resolve()
        return self._cache

    def resolve(self, answers: Mapping[Path, ReleaseMetadata], additions: Additions) -> Resolution:
        """Run the request on a new stage. Under --dry-run, only plan it."""
        done = self._round(answers, additions)
        if done.error and not self._overrides:
            # No index has the local version that a wheel of ours may have had.
            pins = self._request.files.local_pins.items()
            own = [
                (name, version)
                for name, (version, _) in pins
                if not _FROM_PYTORCHS_INDEX.fullmatch(name)
            ]
            self._overrides = [f"{name}=={version}" for name, version in own]
            if self._overrides:
                return self._round(answers, additions)
        return done

    def allows(self, answers: Mapping[Path, ReleaseMetadata], additions: Additions) -> bool:
        """Tell whether the request can be met with these demands. This empties the stage."""
        self._stage.reset()
        return not self._ask(self._command(self._begin(answers), additions, "--dry-run")).status

    def _begin(self, answers: Mapping[Path, ReleaseMetadata]) -> str:
        known = {str(folder): asdict(answer) for folder, answer in answers.items()}
        storage.write_json(self._scratch / "answers.json", known)
        (self._scratch / "calls").write_bytes(b"")
        return os.urandom(8).hex()

    def _round(self, answers: Mapping[Path, ReleaseMetadata], additions: Additions) -> Resolution:
        stage = self._stage
        stage.reset()
        mark = self._begin(answers)
        done = Resolution()
        self._holds_torch = False
        is_dry = self._request.options.dry_run
        questions = [partial(self._plan, mark, additions, "--no-deps")]
        if stage.kept or is_dry:
            questions.append(partial(self._plan, mark, additions))
        named, *plans = threads.run_all(questions)
        plan = plans[0] if plans else None
        if named:
            done.named = named[0]
        self._holds_torch = "torch" in stage.kept and "torch" not in done.named
        changes_nothing = plan and not plan[1]
        if self._holds_torch and not changes_nothing:
            mark = self._begin(answers)  # Without the hold, uv may have come across other sources.
            plan = self._plan(mark, additions)
        if plan:
            done.needed, done.planned = plan
        has_work = not plan or done.planned or "--exact" in self._arguments
        try:
            if is_dry and not plan:
                self._require(self._ask(self._command(mark, additions, "--dry-run")))
            elif has_work and not is_dry:
                self._run("Resolve and download", self._command(mark, additions))
        except CommandError as error:
            done.error = self._explained(error)
        done.needed |= stage.new.keys()
        if not named and not done.error:
            done.named = done.needed
        if is_dry:
            self._foresee(done, mark, additions)
        done.calls = list(map(json.loads, (self._scratch / "calls").read_bytes().splitlines()))
        return done

    def _plan(
        self, mark: str, additions: Additions, *flags: str
    ) -> tuple[set[str], dict[str, str]] | None:
        """Return the names that the request comes to, and the version of each that it would install.

        uv tells only of changes. Under --exact, what it wouldn't remove is what is asked for.
        """
        command = self._command(
            mark, additions, "--dry-run", "--exact", "--output-format=json", *flags
        )
        answer = self._ask(command.with_env(RUST_LOG="uv_client=debug") if flags else command)
        warn_of_unreadable_bounds(self._runner, answer.err)
        if answer.status:
            return None
        changes = json.loads(answer.out)["changes"]
        removed = {change["name"] for change in changes if change["action"] == "uninstalled"}
        added = {
            change["name"]: change.get("version", "")
            for change in changes
            if change["action"] in ("installed", "reinstalled")
        }
        return (self._stage.kept.keys() - removed) | added.keys(), added

    def _foresee(self, done: Resolution, mark: str, additions: Additions) -> None:
        """Add to a dry run's resolution what a real run would see on the stage."""
        if "--exact" in self._arguments:
            done.removed = self._stage.before.keys() - done.needed
        if not done.planned:
            return
        # A dry run doesn't call the stub backend for a source with static metadata.
        command = self._command(mark, additions, "--dry-run")
        log = self._ask(command.with_env(RUST_LOG="uv_resolver=debug")).err
        chosen = {name: file or url for name, file, url in _CHOSEN_FILE.findall(log)}
        done.unbuilt = {
            name for name, place in chosen.items() if not re.search(r"\.whl($|[#?])", place)
        }

    def _command(self, mark: str, additions: Additions, *flags: str) -> Command:
        arguments = [*self._arguments, *flags, *self._stage.for_uv()]
        arguments += ["--no-build-isolation", f"--config-setting={ROUND_SETTING}={mark}"]
        arguments += [f"--reinstall-package={name}" for name in sorted(additions.reinstall)]
        arguments += [f"--no-binary={name}" for name in additions.build]
        arguments += [f"--only-binary={name}" for name in sorted(additions.download)]
        held = [f"{name}=={version}" for name, version in additions.build.items() if version]
        if self._holds_torch:
            held.append(f"torch=={self._stage.kept['torch'].version}")
        if not self._request.has_lock:
            arguments += self._listing("constraints", held)
            arguments += self._listing("requirements", additions.origins)
            arguments += self._listing("overrides", self._overrides)
        inherited = os.environ.get("PYTHONPATH")
        search = filter(None, [str(probes.path("stub_backend")), inherited])
        command = self._uv[list(dict.fromkeys(arguments))]
        return command.with_env(
            PYTHONPATH=os.pathsep.join(search), KERNSMITH_ANSWERS=str(self._scratch)
        )

    def _listing(self, kind: str, lines: Sequence[str]) -> list[str]:
        file = self._scratch / f"{kind}.txt"
        storage.write(file, "".join(f"{line}\n" for line in lines))
        return [f"--{kind}={file if kind == 'requirements' else file.as_uri()}"] if lines else []

    def _ask(self, command: Command) -> process.CommandResult:
        return process.capture(command.with_env(NO_COLOR="1"))

    def _require(self, answer: process.CommandResult) -> None:
        if answer.status:
            diagnosis = Diagnosis(answer.err)
            raise CommandError("uv failed", diagnosis, answer.status)

    def _run(self, name: str, command: Command) -> None:
        try:
            with self._runner.console.mode(hushed=not self._request.options.verbose):
                self._runner.run(name, command)
        finally:
            self._stage.note_changes()

    def install_wheels(self, wheels: Sequence[Path], place: Sequence[str]) -> None:
        """Install wheels of ours. `place` are uv's arguments for where."""
        uv = self._stage.uv.command["pip", "install", "--no-config", "--no-deps", "--no-cache"]
        command = uv[place, "--reinstall", [wheel.as_uri() for wheel in wheels]]
        unset = {"UV_CONSTRAINT": "", "UV_OVERRIDE": "", "UV_EXCLUDE": "", "UV_REQUIRE_HASHES": "0"}
        with self._runner.console.mode(hushed=not self._request.options.verbose):
            self._runner.run("Stage what was built", command.with_env(**unset, UV_LINK_MODE="copy"))

    def install_more(self, needs: Sequence[str]) -> None:
        """Add what our wheels require beyond what their projects state."""
        command = self._stage.uv.pip("install")[self._stage.for_uv(), "--only-binary=:all:"]
        self._run("Download what the wheels need", command["--", needs])

    def _explained(self, error: CommandError) -> CommandError:
        if error.is_machines_fault:
            return error
        output = error.diagnosis.tail
        start = re.search(r"(?m)^\s*(error:|\u00d7)", output)
        error.message = "uv can't meet the request"
        error.details = output[start.start() if start else 0 :].strip()
        fixes = [error.fix]
        if "Failed to fetch" not in output:
            # Otherwise it is the network, as the usual advice says.
            error.cause = ""
            fixes = ["Correct what uv names."]
        if self._holds_torch and re.search(r"\btorch\b", error.details):
            version = self._stage.kept["torch"].version
            fixes.append(f"Your torch {version} stays, unless the request names torch too.")
        for name, (version, local) in self._request.files.local_pins.items():
            if f"{version}+{local}" in error.details and _FROM_PYTORCHS_INDEX.fullmatch(name):
                error.cause = f"Only PyTorch's own index has {name} {version}+{local}."
                fixes = [
                    f"Pass --torch-backend={local}, or name that index with --extra-index-url."
                ]
        error.fix = " ".join(fixes)
        return error
