"""What the workarounds that are in force change about a build."""

from dataclasses import dataclass, field

from kernsmith.core.runtime.runner import Runner


@dataclass
class Adjustments:
    """The changes so far. They are plain values, so that the next build can start from them."""

    reasons: dict[str, str] = field(default_factory=dict)  # By the workaround's name.
    requires: list[str] = field(default_factory=list)  # More build requirements.
    drops_tool_caps: bool = False
    lends_target_packages: bool = False
    cuda_libraries: list[str] = field(default_factory=list)
    header_packages: list[str] = field(default_factory=list)
    links_driver_stub: bool = False
    nvcc_flags: list[str] = field(default_factory=list)
    uses_older_cccl: bool = False


def announce(runner: Runner, name: str, reason: str) -> None:
    """Print and report a workaround, once."""
    earlier = runner.report.workarounds.get(name, "")
    if reason not in earlier:
        runner.report.workarounds[name] = f"{earlier} {reason}".lstrip()
        runner.say(f"Workaround ({name}): {reason}")
