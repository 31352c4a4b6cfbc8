"""The record, inside a wheel, of how kernsmith built it. It names no path of the machine."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any

from kernsmith.artifacts.binaries.wheelfile import Wheel
from kernsmith.core.runtime.redact import HIDDEN, redacted
from kernsmith.toolchain.python.installed import Installed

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
    # The metadata as the project's backend gave it. The version is empty in a record of 0.3.0.
    stated_version: str = ""
    stated_requires: list[str] = field(default_factory=list)

    def dumps(self) -> str:
        """Return the text of its file, with no secret of the settings: a wheel gets passed on."""
        # A patch's text is in the wheel's own code anyway, and must apply again.
        stored = redacted(asdict(self)) | {"patches": self.patches}
        return json.dumps({"format": 1, **stored}, indent=1) + "\n"

    @property
    def hidden_settings(self) -> list[str]:
        """The settings that were saved with stars in place of a secret, and so can't be repeated."""
        settings = [f"{name}={value}" for name, value in self.env.items()]
        settings += [*self.requires, *self.cmake_args, *self.config_settings, *self.setup_args]
        return [setting for setting in settings if HIDDEN in setting]

    def added_to(self, requires: list[str]) -> list[str]:
        """Return those of a wheel's requirements that kernsmith has added to the project's own."""
        if not self.stated_version:
            return []
        return [text for text in requires if text not in self.stated_requires]

    @classmethod
    def loads(cls, text: str | bytes | None) -> "BuildRecord | None":
        """Read the text of its file. Return None if there is none, or it is damaged."""
        try:
            stored = dict(json.loads(text or ""))
        except (ValueError, TypeError, RecursionError):
            return None
        empty = asdict(cls())
        known = {name: stored[name] for name in empty if name in stored}
        if all(_is_text_in(type(empty[name]), value) for name, value in known.items()):
            return cls(**known)
        return None

    @classmethod
    def of(cls, wheel: Wheel) -> "BuildRecord | None":
        """Return a wheel's record, if it has one."""
        return cls.loads(wheel.dist_info_file(FILE_NAME))

    @classmethod
    def of_installed(cls, package: Installed) -> "BuildRecord | None":
        """Return an installed package's record, if it has one."""
        file = package.info / FILE_NAME
        return cls.loads(file.read_bytes()) if file.is_file() else None


def _is_text_in(kind: type, value: Any) -> bool:
    """Tell whether a value is text, or a list or a table of texts, as `kind` says it should be."""
    if not isinstance(value, kind):
        return False
    items: Any = value.values() if isinstance(value, dict) else value
    return all(isinstance(item, str) for item in items)
