"""Turn the command of someone else's build into the one that kernsmith wants run."""

import os
from typing import Any

_SAME_AS = {
    "-MMD": "-MD",  # It leaves out system headers, and torch's and CUDA's count as such.
    "--generate-dependencies-with-compile": "-MD",  # ccache knows only the short forms.
    "--generate-nonsystem-dependencies-with-compile": "-MD",
    "--dependency-output": "-MF",
    "--output-file": "-o",
}


def rewrite(argv: list[str], settings: dict[str, Any]) -> list[str]:
    for path, alias in settings["aliases"].items():
        argv = [word.replace(path, alias) for word in argv]
    argv = [_SAME_AS.get(word, word) for word in argv]
    if os.path.basename(argv[0]) != "nvcc":
        return argv
    # The thread count comes from outside, where a change rebuilds nothing.
    argv = [word for word in argv if not word.startswith("--threads=")]
    if not any(word.startswith(("-ccbin", "--compiler-bindir")) for word in argv):
        argv += ["-ccbin", settings["cxx"]]
    return argv
