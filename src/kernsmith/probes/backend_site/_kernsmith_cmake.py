"""Skip CMake's configure step if kernsmith has found its inputs unchanged, and otherwise trace it.

builds/wheels/configuring.py makes the request in KERNSMITH_CMAKE.
"""

from __future__ import annotations

import hashlib
import json
import os
import subprocess
from pathlib import Path
from typing import Any


def watch() -> None:
    """Look at each command that this Python starts."""
    request = json.loads(os.environ.pop("KERNSMITH_CMAKE"))
    start: Any = subprocess.Popen.__init__

    def start_adjusted(self: Any, args: Any, *more: Any, **keywords: Any) -> None:
        words = list(map(str, args)) if isinstance(args, (list, tuple)) else [""]
        folders = [word[2:] for word in words if word.startswith("-B")]
        if os.path.basename(words[0]).startswith("cmake") and folders:
            keywords["env"] = env = dict(keywords.get("env") or os.environ)
            env.pop("KERNSMITH_CMAKE", None)
            args = _adjust(request, words, Path(folders[-1]), env)
        start(self, args, *more, **keywords)

    subprocess.Popen.__init__ = start_adjusted  # type: ignore[method-assign]


def _adjust(
    request: dict[str, Any], words: list[str], folder: Path, env: dict[str, str]
) -> list[str]:
    """Return the command to run in place of a configure step, and add to its variables."""
    scripts = [Path(word[2:]) for word in words if word.startswith("-C")]
    contents = [script.read_bytes() for script in scripts]
    digest = hashlib.sha256(repr((words, contents)).encode()).hexdigest()
    cache = folder / "CMakeCache.txt"
    if digest == request["unchanged"] and cache.exists():
        # The backend has written them again, which would have ninja run CMake after all.
        for script in (script for script in scripts if script.parent == folder):
            os.utime(script, (0, 1))
        return ["true"]
    Path(request["memo"]).unlink(missing_ok=True)
    cache.unlink(missing_ok=True)  # It would keep a define that is gone, and what was found then.
    Path(os.environ["KERNSMITH_NOTES"], "configured").write_text(digest)
    env.update(request["tracing"])
    return words
