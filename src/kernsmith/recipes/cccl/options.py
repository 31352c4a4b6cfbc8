"""The options of `kernsmith pytorch-cccl`, and the kinds of value that they take."""

import re
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from kernsmith.core.errors import SettingError
from kernsmith.core.settings.options import Options, option, switch
from kernsmith.core.settings.values import count, git_ref, location, names, words
from kernsmith.toolchain.tools import cmake

_REPO = "https://github.com/pytorch/pytorch.git"


class Shard(NamedTuple):
    """One of `total` disjoint shares of the targets, counted from 1."""

    number: int
    total: int

    @classmethod
    def parse(cls, text: str) -> "Shard":
        """Read I/N."""
        match = re.fullmatch(r"(\d{1,9})/(\d{1,9})", text.strip(), re.ASCII)
        if not match or not 1 <= int(match[1]) <= int(match[2]):
            raise SettingError(f"{text!r} is not a shard", "Write I/N, with I from 1 to N.")
        return cls(int(match[1]), int(match[2]))

    def holds(self, target: str) -> bool:
        """Go by the name alone, so that jobs agree even if PyTorch gains a file between their clones."""
        return zlib.crc32(target.encode()) % self.total == self.number - 1

    def __str__(self) -> str:
        return f"{self.number}/{self.total}"


class Span(NamedTuple):
    """A range of commits."""

    good: str
    bad: str

    @classmethod
    def parse(cls, text: str) -> "Span":
        """Read GOOD..BAD."""
        ref = r"([^\s:.-](?:[^\s:.]|\.(?!\.))*)"
        if not (ends := re.fullmatch(rf"{ref}\.\.{ref}", text.strip())):
            raise SettingError(f"{text!r} is not a range of commits", "Write GOOD..BAD.")
        return cls(ends[1], ends[2])

    def __str__(self) -> str:
        return f"{self.good}..{self.bad}"


def infix(text: str) -> str:
    """Check the name of a folder under build/."""
    if Path(text).is_absolute() or ".." in Path(text).parts:
        raise SettingError(f"{text!r} leads out of build/", "Use a plain folder name.")
    return text


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class CcclOptions(Options):
    """The options of `kernsmith pytorch-cccl`."""

    command_name = "pytorch_cccl"
    unsafe_characters = cmake.UNSAFE

    cccl: str | Path | None = option(
        "PLACE", "A CCCL checkout, git URL or include tree (default: the root)", location
    )
    cccl_tag: str | None = option("REF", "The CCCL to test, not HEAD", git_ref, env=("CCCL_TAG",))
    build_infix: str = option(
        "NAME", "Work in build/NAME/pytorch", infix, "", env=("CCCL_BUILD_INFIX",)
    )
    pytorch_repo: str | Path = option("URL", "PyTorch's repository", location, _REPO)
    pytorch_ref: str = option("REF", "Its branch, tag or commit", git_ref, "main")
    cmake_args: tuple[str, ...] = option(
        "ARGS", "More arguments for CMake", words, (), repeats=True
    )
    min_targets: int = option("N", "Fail if fewer CUDA targets are found", count, 100)
    shard: Shard = option("I/N", "Compile only this share of them", Shard.parse, Shard(1, 1))
    target: tuple[str, ...] = option(
        "PATTERN", "Compile only the targets that match", names, (), repeats=True
    )
    bisect: Span | None = option(
        "GOOD..BAD", "Find the first commit that breaks PyTorch", Span.parse
    )
    quick: bool = switch("The narrower check: torch's headers only, with no PyTorch clone")

    def __post_init__(self) -> None:
        # The check is of every header that PyTorch includes, so none may be left out.
        if self.headers == "lean" and self.from_flag("headers"):
            raise SettingError("this check always compiles with full headers", "Drop --headers.")
        object.__setattr__(self, "headers", "full")

    def usual_work_folder(self) -> Path:
        """Return the folder that CCCL's own script works in."""
        return self.root / "build" / self.build_infix / "pytorch"

    def output_folder(self, work: Path) -> Path:
        """Return where the list of targets goes. It stays there if the work folder has to move."""
        return self.output_dir or (work if self.work_dir else self.usual_work_folder()) / "build"
