"""Take a project's wheel from the last build or from the store, or else put the new one there."""

import platform
from dataclasses import asdict
from pathlib import Path

from kernsmith import __version__
from kernsmith.artifacts.publish.publisher import Publisher, warn_if_other_archs
from kernsmith.artifacts.publish.store import Store, StoreEntry
from kernsmith.artifacts.verify.checks import CheckResult
from kernsmith.artifacts.verify.packages import PackageChecker
from kernsmith.builds.context import BuildContext
from kernsmith.builds.plan import Plan
from kernsmith.builds.reuse.input_reader import InputReader, described
from kernsmith.builds.reuse.last_build import BuildOutputs, LastBuild
from kernsmith.builds.reuse.record import BuildKey, Input, InputKind, InputRecord
from kernsmith.builds.wheels.options import ThirdPartyOptions, WheelOptions
from kernsmith.builds.wheels.spec import BuiltWheel, WheelSpec
from kernsmith.core.fingerprint import Memo
from kernsmith.core.runtime import storage, threads
from kernsmith.sources.base import Source, SourceContent

_SWITCHES = ("headers", "workarounds", "compress", "manylinux", "local_version", "provided")
_FLAG_FOR_KEY = {
    "patches": "--patch",
    "cmake_args": "--cmake-args",
    "config_settings": "--config-setting",
    "setup_args": "--setup-args",
}


class WheelReuse:
    """The reuse of one project's wheel. Making one reads the source, as it is before the build."""

    def __init__(
        self,
        context: BuildContext,
        options: WheelOptions,
        plan: Plan,
        source: Source,
        spec: WheelSpec,
    ) -> None:
        self._context = context
        self._runner = context.runner
        self._plan = plan
        self._source = source
        self._spec = spec
        self._store: Store | None = None
        self._is_shared = False
        if (
            isinstance(options, ThirdPartyOptions)
            and spec.is_third_party
            and (place := options.store_place)
        ):
            self._store = threads.once(("store", place), lambda: Store(place))
            self._is_shared = place == options.store
        self._last = LastBuild(LastBuild.path_for(context), plan)
        self._content = self._read_source()
        settings = _settings(options, plan, spec) | {"the project's folder": self._content.folder}
        self._key = BuildKey.of(settings, self._content.files)

    def _read_source(self) -> SourceContent:
        """Return the source's content, which is read again only if the source may have changed."""
        work = self._context.work
        identity = self._source.current_state(self._runner, work)
        memo = Memo(work / "content.memo", identity and identity.state)
        remembered = memo.recall() if identity else None
        if remembered and Path(remembered.result["top"]).is_dir():
            return SourceContent(**remembered.result)
        content = self._source.content(self._runner, work)
        memo.remember(identity.recent if identity else None, **asdict(content))
        return content

    def is_as_last_built(self, sha256: str) -> bool:
        """Tell whether a new build would give the wheel with this hash."""
        if self._last.why_outdated(self._key):
            return False
        return self._last.outcome.artifacts[0].sha256 == sha256

    def restore(self, *, tells_why: bool = True) -> bool:
        """Publish an earlier wheel, and return True, if a new build would give the same."""
        reason = self._last.why_outdated(self._key) or self._last.why_unchecked()
        if not reason:
            self._last.restore()
            self._share_last_build()
            return True
        downloads = self._context.work / "from-the-store"
        try:
            if self._restore_from_store(downloads):
                return True
        finally:
            storage.remove(downloads)
        if tells_why:
            self._last.tell_why(reason)
        return False

    def remember(self, built: BuiltWheel, publisher: Publisher) -> None:
        """Record the wheel that has just been published, and store it if all its inputs are known."""
        from kernsmith.builds.reuse import recording

        table_entry = Input(InputKind.TABLE, built.project.name, (self._source.name,))
        observed = recording.Observations(
            plan=built.plan,
            environment=built.environment,
            content=self._content,
            copy=built.copy,
            wheel=built.path,
            trace=built.trace,
            more_files=publisher.bundled,
            more_inputs=[] if self._spec.project_config else [table_entry],
        )
        record = recording.record(observed, self._last.known_files)
        if self._read_source().files != self._content.files:
            record.unknown.append("read its source while that changed")
        outcome = BuildOutputs(
            artifacts=self._context.report.artifacts[-1:],
            warnings=publisher.warnings,
            consulted=publisher.consulted,
        )
        self._last.remember(self._key, self._content.top, record, outcome)
        if record.unknown:
            self._runner.say(f"The wheel won't be reused: its build {record.unknown[0]}.")
        else:
            self._add_to_store(record, outcome)

    def _share_last_build(self) -> None:
        """A shared store must get the wheel, even if this machine has built it before."""
        record = self._last.record
        if self._store and self._is_shared and record:
            stored = map(
                _record_in, filter(None, self._store.entries(self._key.digest, self._runner.warn))
            )
            if all(not other or other.answers != record.answers for other in stored):
                self._add_to_store(record, self._last.outcome)

    def _add_to_store(self, record: InputRecord, outcome: BuildOutputs) -> None:
        if not self._store:
            return
        [artifact] = outcome.artifacts
        report = self._runner.report
        entry = StoreEntry(
            file_name=Path(artifact.path).name,
            sha256=artifact.sha256,
            record=record.as_plain(),
            torch=report.toolchain.get("torch", "")
            if Input(InputKind.TORCH) in record.answers
            else "",
            codes=artifact.archs,
            checks=artifact.checks,
            unchecked=artifact.unchecked,
            warnings=list(outcome.warnings),
            workarounds=report.workarounds,
        )
        self._store.add(self._key.digest, entry, Path(artifact.path), self._runner.warn)

    def _restore_from_store(self, downloads: Path) -> bool:
        if not self._store:
            return False
        damaged = f"an entry of {self._store.place} is damaged, so the wheel is built again"
        nearest = ""
        has_damage = False
        for entry in self._store.entries(self._key.digest, self._runner.warn):
            record = entry and _record_in(entry)
            if not entry or not record:
                has_damage = True
                continue
            answers = InputReader(self._plan, self._content.top, record, self._last.known_files)
            if change := next(answers.changes(), ""):
                nearest = nearest or change
            elif not (
                wheel := self._store.wheel_of(self._key.digest, entry, downloads, self._runner.warn)
            ):
                has_damage |= not self._store.is_down
            elif problem := self._problem(wheel, entry):
                self._runner.warn(f"the stored {entry.file_name} won't load here: {problem}")
            else:
                self._publish(wheel, entry, record)
                return True
        if has_damage:
            self._runner.warn(damaged)
        elif nearest and not self._last.record:
            self._runner.say(f"The store has a wheel of this source, but {nearest} differs here.")
        return False

    def _problem(self, wheel: Path, entry: StoreEntry) -> str:
        python = self._plan.target_python
        kinds = {"python", "platform"}
        # Otherwise the wheel has yet to bring the libraries that it needs.
        has_its_torch = not entry.torch or (python.torch and python.torch.version == entry.torch)
        if has_its_torch and "runtime-libraries" not in entry.workarounds:
            kinds |= {"torch", "symbol", "library"}
        verdict = PackageChecker(python, gpus=()).check_wheel(wheel)
        return next((fault.problem for _, fault in verdict.faults if fault.kind in kinds), "")

    def _publish(self, wheel: Path, entry: StoreEntry, record: InputRecord) -> None:
        assert self._store
        report = self._runner.report
        verdict = CheckResult(codes=entry.codes, checks=entry.checks, unchecked=entry.unchecked)
        place = self._context.output_dir / entry.file_name
        warn_if_other_archs(self._runner, place, entry.codes)
        artifact = self._context.ledger.publish(wheel, place, verdict)
        report.artifacts.append(artifact)
        report.workarounds |= entry.workarounds
        report.results["reused"] = "store"
        if entry.torch:
            report.toolchain["torch"] = entry.torch
        self._runner.say(f"Nothing to build: {entry.file_name} is in {self._store.place}.")
        for warning in entry.warnings:
            self._runner.warn(warning)
        outcome = BuildOutputs(artifacts=[artifact], warnings=entry.warnings)
        self._last.remember(self._key, self._content.top, record, outcome)


def _record_in(entry: StoreEntry) -> InputRecord | None:
    try:
        return InputRecord.from_plain(entry.record)
    except (KeyError, TypeError, ValueError):
        return None


def _settings(options: WheelOptions, plan: Plan, spec: WheelSpec) -> dict[str, object]:
    """Return what shapes the wheel and is known beforehand, by its name. None of it is a path."""
    python = plan.target_python
    tools = plan.toolchain
    project_config = described(spec.own_config(options))
    return {
        "kernsmith's version": __version__,
        "the Python": (python.full_version, python.suffixes[0], python.compile_flags),
        "the C library": platform.libc_ver(),
        "the toolkit": (tools.kind, tools.cuda),
        "the list of archs": (tools.arch_names, tools.codes),
        **{f"--{name.replace('_', '-')}": getattr(options, name) for name in _SWITCHES},
        **{
            _FLAG_FOR_KEY.get(name, f"the project's {name}"): project_config[name]
            for name in project_config
        },
        "--no-build-isolation": spec.lends_packages,
        "the session's call": (dict(spec.defines), spec.undeclared_imports, spec.is_third_party),
    }
