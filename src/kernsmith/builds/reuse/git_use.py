"""What a build's use of git makes it depend on."""

import os
import re
from collections.abc import Sequence

from kernsmith.builds.reuse.record import Input, InputKind
from kernsmith.compile.tracing import Program
from kernsmith.sources.tree_listing import is_within

HISTORY = Input(InputKind.GIT, "history")
_OPTIONS_WITH_A_VALUE = ("-C", "-c", "--git-dir", "--work-tree")
# The last two are the serving side of a clone from a folder.
_ASK_NOTHING = ("version", "upload-pack", "pack-objects")
_FETCHES = {"clone", "fetch", "pull", "ls-remote"}
_ASKS_OF_REMOTES = re.compile(r"remote\b|.*\borigin\b|--all$|for-each-ref$|show-ref$|.*@\{")


def is_git(program: Program) -> bool:
    """Tell whether a program is git, or one of the helpers that it runs."""
    is_script = any("/git-core/" in word for word in program.arguments[:2])
    return program.name == "git" or program.name.startswith("git-") or is_script


def inputs_of(programs: Sequence[Program], own: Sequence[str]) -> tuple[set[Input], list[str]]:
    """Return what the runs of git have asked, and why that may not be all.

    `own` are the folders of the source and of its build.
    """
    inputs = set()
    unknown = []
    commands = [_parse(program) for program in programs if program.name == "git"]
    commands = [
        (folder, words) for folder, words in commands if words and words[0] not in _ASK_NOTHING
    ]
    for folder, words in commands:
        if not any(is_within(os.path.realpath(folder), place) for place in own):
            unknown.append(f"ran git in {folder}")
        inputs.add(HISTORY)
        if words[0] == "config":
            keys = (word for word in words if re.fullmatch(r"\w+\.[\w./-]+", word))
            inputs.update(Input(InputKind.GIT_SETTING, key) for key in keys)
        elif any(map(_ASKS_OF_REMOTES.match, words)) and words[0] not in _FETCHES:
            inputs.add(Input(InputKind.GIT, "remotes"))
    verbs = [words[0] for _, words in commands]
    # A submodule is fetched at a commit that the history names.
    if _FETCHES.intersection(verbs) and not any(verb.startswith("submodule") for verb in verbs):
        pins = [words for _, words in commands if words[0] == "checkout" and _names_commit(words)]
        if len(pins) < max(verbs.count("clone"), 1):
            unknown.append("fetched a branch or a tag with git, and not a commit")
    return inputs, unknown


def _names_commit(words: Sequence[str]) -> bool:
    return any(re.fullmatch(r"[0-9a-f]{40,64}", word) for word in words)


def _parse(program: Program) -> tuple[str, list[str]]:
    """Return the folder that a git command is about, and its words from the subcommand on."""
    folder = program.cwd
    words = program.arguments[1:]
    while words and words[0].startswith("-"):
        name, has_value, value = words.pop(0).partition("=")
        if name in _OPTIONS_WITH_A_VALUE and not has_value and words:
            value = words.pop(0)
        if name in ("-C", "--git-dir"):
            folder = os.path.join(folder, value)
    return folder, words
