"""The record, inside a wheel, of how kernsmith built it. It names no path of the machine."""

import json
from dataclasses import asdict, dataclass, field, fields

from kernsmith.artifacts.binaries.wheelfile import Wheel

FILE_NAME = "kernsmith.json"  # In the wheel's .dist-info folder.


@dataclass(frozen=True)
class BuildRecord:
    """What a wheel was built from, and for what."""

    source: str = ""  # A requirement or a URL. Empty for a local folder or file.
    gpu: str = ""  # Such as cu130.
    torch: str = ""  # Its minor release.
    archs: list[str] = field(default_factory=list)
    patches: dict[str, str] = field(default_factory=dict)  # The text of each, by its file's name.
    env: dict[str, str] = field(default_factory=dict)
    requires: list[str] = field(default_factory=list)
    cmake_args: list[str] = field(default_factory=list)
    config_settings: list[str] = field(default_factory=list)
    setup_args: list[str] = field(default_factory=list)
    workarounds: dict[str, str] = field(default_factory=dict)  # The reason for each.

    def dumps(self) -> str:
        """Return the text of its file."""
        return json.dumps({"format": 1, **asdict(self)}, indent=1) + "\n"

    @classmethod
    def loads(cls, text: str | bytes | None) -> "BuildRecord | None":
        """Read the text of its file. Return None if there is none, or it is damaged."""
        try:
            stored = json.loads(text or "")
            known = {declared.name for declared in fields(cls)}
            return cls(**{name: value for name, value in dict(stored).items() if name in known})
        except (ValueError, TypeError):
            return None

    @classmethod
    def of(cls, wheel: Wheel) -> "BuildRecord | None":
        """Return a wheel's record, if it has one."""
        return cls.loads(wheel.dist_info_file(FILE_NAME))
