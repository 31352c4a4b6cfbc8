"""The key of a build, and the record of its inputs. Neither holds a variable's value."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple

from kernsmith.core import fingerprint


@dataclass(frozen=True)
class BuildKey:
    """What is known of a build beforehand: a digest for each setting and each file, by its name."""

    digests: Mapping[str, str]

    @classmethod
    def of(cls, settings: Mapping[str, object], files: Mapping[str, str]) -> "BuildKey":
        """Make a key. Each setting has the name under which a change to it is reported."""
        digests = {name: fingerprint.digest(value) for name, value in settings.items()}
        return cls(digests | {f"./{name}": digest for name, digest in files.items()})

    @property
    def digest(self) -> str:
        """One digest for the whole key, which names its folder in a store."""
        return fingerprint.digest(sorted(self.digests.items()))

    def changes_from(self, earlier: "BuildKey") -> list[str]:
        """Name each setting and each file that differs."""
        names = dict.fromkeys([*self.digests, *earlier.digests])
        changed = [name for name in names if self.digests.get(name) != earlier.digests.get(name)]
        return [name.removeprefix("./") for name in changed]


class InputKind(str, Enum):
    """The kinds of input, the quickest to compare first."""

    VARIABLE = "variable"
    VARIABLE_PREFIX = "variable-prefix"  # All those whose name starts so.
    TORCH = "torch"
    COMPILERS = "compilers"
    TABLE = "table"  # What the table of projects says of a name.
    PROCESSOR = "processor"
    PLACE = "place"  # Where one of `Places` lies, for a wheel that holds that path.
    PRESENCE = "presence"  # Whether a path is a file, a program, a folder or nothing.
    SIZE = "size"
    ON_PATH = "on-path"  # Whether there is a program of that name.
    LISTING = "listing"
    NAMES = "names"  # Which of some names a folder has.
    CMAKE_SEARCH = "cmake-search"  # What find_package and find_library may take from a folder.
    FILE = "file"
    PROGRAM = "program"  # The content of the one that PATH gives.
    LIBRARY = "library"  # Only the symbols of a shared one, which are all that a link takes.
    GIT = "git"  # `history` or `remotes`.
    GIT_SETTING = "git-setting"
    REQUIREMENT = "requirement"  # The release of a package in the build's virtualenv.


class Input(NamedTuple):
    """One thing that a build has read, such as a file or a variable.

    A path in `subject` is spelled by `PortablePaths`, so that any machine can look the input up.
    """

    kind: InputKind
    subject: str = ""
    names: tuple[str, ...] = ()


@dataclass
class InputRecord:
    """The inputs that one build has read beyond its key, each with the value that it had then.

    A value is a digest or another short text from `InputReader.value_of`, never the content itself.
    """

    answers: dict[Input, str] = field(default_factory=dict)
    # Why it may have read more. Each follows the words "its build", and forbids reuse.
    unknown: list[str] = field(default_factory=list)
    cuda: str = ""  # The version of the toolkit, which a project's bounds on torch may have chosen.
    needs: Sequence[str] = ()  # These and the next three give the requirements' releases.
    optional: Sequence[str] = ()
    leaves_torch: bool = False
    borrows: bool = False
    cmake_packages: Sequence[str] = ()  # The names in find_package, in lower case.
    cmake_words: Sequence[str] = ()  # A `word_digest` of each name that find_library may have had.

    def as_plain(self) -> dict[str, Any]:
        """Return it as JSON can hold it."""
        answers = [
            [each.kind.value, each.subject, list(each.names), answer]
            for each, answer in self.answers.items()
        ]
        return {**vars(self), "answers": answers}

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any]) -> "InputRecord":
        """Undo `as_plain`. Raise a KeyError, a TypeError or a ValueError for anything else."""
        answers = {
            Input(InputKind(kind), str(subject), tuple(names)): str(answer)
            for kind, subject, names, answer in plain["answers"]
        }
        return cls(**{**plain, "answers": answers})


def word_digest(word: str) -> str:
    """Return what stands in a record for a word of the project's files, which may be a secret."""
    return fingerprint.digest(word.lower())[:8]
