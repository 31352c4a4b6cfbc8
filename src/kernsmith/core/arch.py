"""GPU targets: parse any spelling, check them against a CUDA version, and spell them for each tool."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from kernsmith.core.errors import SettingError


class Version(NamedTuple):
    """A release of CUDA, torch or Python, without its patch number."""

    major: int
    minor: int

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}"

    @classmethod
    def parse(cls, text: str) -> Version:
        """Read MAJOR.MINOR, and ignore any further parts."""
        match = re.fullmatch(r"(\d{1,3})\.(\d{1,3})(\.\d+)*", text.strip(), re.ASCII)
        if not match:
            raise SettingError(f"{text!r} is not a version", "Write MAJOR.MINOR, such as 13.0.")
        return cls(int(match[1]), int(match[2]))


class NamedVersion(Version):
    """A version as a user has written it. It compares as its minor release, and prints in full."""

    written: str

    def __str__(self) -> str:
        return self.written

    __repr__ = __str__

    @classmethod
    def parse(cls, text: str) -> NamedVersion:
        """Read MAJOR.MINOR, with or without a patch number."""
        version = cls(*Version.parse(text))
        version.written = text.strip()
        return version


@dataclass(frozen=True, order=True)
class Arch:
    """A compute capability (90 is 9.0), and the kinds of code wanted or found for it."""

    number: int
    suffix: str = ""
    cubin: bool = True
    ptx: bool = False

    @property
    def name(self) -> str:
        """The name in nvcc's flags, such as 90a."""
        return f"{self.number}{self.suffix}"

    @property
    def dotted(self) -> str:
        """The name as torch writes it, such as 9.0a."""
        return f"{self.number // 10}.{self.number % 10}{self.suffix}"

    def __str__(self) -> str:
        return f"{self.dotted}+PTX" if self.ptx else self.dotted

    def codes(self) -> list[str]:
        """Return nvcc's names for the images that this target puts in a binary."""
        codes = []
        if self.cubin:
            codes.append(f"sm_{self.name}")
        if self.ptx:
            codes.append(f"compute_{self.name}")
        return codes

    def runs_on(self, gpu: int) -> bool:
        """Tell whether this target's code runs on a GPU of that compute capability."""
        if self.suffix == "a":
            return gpu == self.number
        if self.ptx and not self.suffix:
            return gpu >= self.number
        if self.number in _EMBEDDED:
            return gpu == self.number
        return _family(gpu) == _family(self.number) and gpu >= self.number

    def cubin_runs_on(self, gpu: int) -> bool:
        """Tell whether that GPU runs this target without compiling PTX."""
        return self.cubin and Arch(self.number, self.suffix).runs_on(gpu)


# Jetson's cubins run on no other GPU of their family.
_EMBEDDED = (53, 62, 72, 87)


def _family(number: int) -> int:
    return 11 if number == 101 else number // 10  # 10.1 is the old name of 11.0.


_SUPPORT_ROWS = [
    ("50 52 53 60 61 62 70 72", "9.0", "12.9"),
    ("75", "10.0", None),
    ("80", "11.0", None),
    ("86", "11.1", None),
    ("87", "11.4", None),
    ("89 90", "11.8", None),
    ("90a", "12.0", None),
    ("100 100a 120 120a", "12.8", None),
    ("101 101a", "12.8", "12.9"),
    ("101f", "12.9", "12.9"),
    ("100f 103 103a 103f 120f 121 121a 121f", "12.9", None),
    ("88 110 110a 110f", "13.0", None),
    ("107 107a 107f", "13.4", None),
]
# For each arch, the first and the last CUDA version that compiles for it.
SUPPORT = {
    name: (Version.parse(first), Version.parse(last) if last else None)
    for names, first, last in _SUPPORT_ROWS
    for name in names.split()
}
RELEASE = "7.5 8.0 8.9 9.0a 10.0a 12.0"
# The names that torch accepts, as torch expands them.
_GENERATIONS = {
    "kepler": "3.5+ptx",
    "kepler+tesla": "3.7",
    "maxwell": "5.0 5.2+ptx",
    "maxwell+tegra": "5.3",
    "pascal": "6.0 6.1+ptx",
    "volta": "7.0+ptx",
    "volta+tegra": "7.2",
    "turing": "7.5+ptx",
    "ampere": "8.0 8.6+ptx",
    "ampere+tegra": "8.7",
    "ada": "8.9+ptx",
    "hopper": "9.0+ptx",
    "blackwell": "10.0 10.3 12.0 12.1+ptx",
    "blackwell+tegra": "11.0",
    "rubin": "10.7+ptx",
}
_COMMON = "5.0 6.0 7.0 7.5 8.0 8.6 8.9 9.0 10.0 12.0"
_ENTRY = re.compile(
    r"(?:sm_?|compute_?)?(?:(?P<major>\d{1,2})\.(?P<minor>\d)|(?P<number>\d{2,3}))"
    r"(?P<suffix>[af]?)(?P<kind>\+ptx|-real|-virtual)?",
    re.ASCII,
)


def entries(text: str) -> list[str]:
    """Split a list as people type it, with any separators, quotes and brackets."""
    if odd := re.search(r"[^\x00-\x7f\s]", text):
        import unicodedata

        name = unicodedata.name(odd[0], "unnamed").lower()
        raise SettingError(
            f"the arch list holds {odd[0]!r}, the character U+{ord(odd[0]):04X} ({name})",
            "Type it again with plain characters, as in 8.0;9.0a.",
        )
    found = re.findall(r"[^\s,;'\"\[\]]+", re.sub(r"\s*\+\s*", "+", text.lower()))
    if not found:
        raise SettingError("the arch list is empty", "Name a GPU target, such as 9.0a.")
    return found


def parse(
    text: str,
    available: Collection[str] | None = None,
    *,
    native: Callable[[], Sequence[Arch]] = list,
    cmake: bool = False,
) -> list[Arch]:
    """Read an arch list.

    `all`, `all-major` and `common` choose among the `available` names. With `cmake`, a bare
    number means cubin and PTX, as it does in CMAKE_CUDA_ARCHITECTURES.
    """
    archs: list[Arch] = []
    for entry in entries(text):
        if entry in ("native", "auto"):
            if not (visible := native()):
                raise SettingError(f"{entry!r} needs a visible GPU", "Name the arch, as in 9.0a.")
            archs += visible
        elif entry in ("all", "all-major", "common"):
            archs += _group(entry, available)
        elif generation := _GENERATIONS.get(entry.removesuffix("+ptx")):
            *older, newest = parse(generation)
            archs += [*older, replace(newest, ptx=newest.ptx or entry.endswith("+ptx"))]
        else:
            archs.append(_parse_entry(entry, cmake=cmake))
    return merge(archs)


def _parse_entry(entry: str, *, cmake: bool) -> Arch:
    match = _ENTRY.fullmatch(entry)
    number = int(match["number"] or match["major"] + match["minor"]) if match else 0
    if not match or number < 30:
        raise SettingError(f"{entry!r} is not a GPU arch", "Write it like 8.0, 9.0a or 12.0+PTX.")
    suffix = match["suffix"]
    if number < {"": 0, "a": 90, "f": 100}[suffix]:
        raise SettingError(
            f"{entry!r} doesn't exist", "Drop the suffix: 'a' starts at 9.0, and 'f' at 10.0."
        )
    kind = match["kind"]
    has_ptx = kind in ("+ptx", "-virtual") or (cmake and not kind)
    return Arch(number, suffix, cubin=kind != "-virtual", ptx=has_ptx)


def _group(word: str, available: Collection[str] | None) -> list[Arch]:
    if not available:
        raise SettingError(f"{word!r} depends on the toolkit", "Pass --cuda-version.")
    archs = sorted(Arch(int(name)) for name in available if name.isdigit())
    if word == "common":
        archs = defaults(_COMMON, available)
    elif word == "all-major":
        archs = [archs[0], *(arch for arch in archs[1:] if arch.number % 10 == 0)]
    return [*archs[:-1], replace(archs[-1], ptx=True)]


def merge(archs: Iterable[Arch]) -> list[Arch]:
    """Return the archs sorted, with one entry for each name."""
    merged: dict[str, Arch] = {}
    for arch in archs:
        seen = merged.get(arch.name, arch)
        merged[arch.name] = replace(arch, cubin=arch.cubin or seen.cubin, ptx=arch.ptx or seen.ptx)
    return sorted(merged.values())


def available_in(cuda: Version) -> frozenset[str]:
    """Return the arch names that a CUDA version compiles for. An installed nvcc is asked instead."""
    return frozenset(
        name for name, (first, last) in SUPPORT.items() if first <= cuda <= (last or cuda)
    )


def defaults(text: str, available: Collection[str]) -> list[Arch]:
    """Parse a default list, and keep the archs that the toolkit compiles for."""
    return [arch for arch in parse(text) if arch.name in available]


def for_gpu(number: int) -> Arch:
    """Return the best target for a card. Hopper's own instructions need 9.0a."""
    return Arch(number, "a" if number == 90 else "")


def check(
    archs: Sequence[Arch], cuda: Version | None, available: Collection[str], source: object
) -> None:
    """Refuse what nvcc would refuse."""
    for arch in archs:
        if arch.name not in available:
            toolkit = f"CUDA {cuda}" if cuda else "CUDA"
            raise SettingError(
                f"{toolkit} can't compile for {arch.dotted} (sm_{arch.name}), from {source}",
                _unsupported_fix(arch, available),
            )
        has_plain_twin = any(other.name == str(arch.number) and other.cubin for other in archs)
        if arch.suffix == "f" and arch.cubin and has_plain_twin:
            raise SettingError(
                f"nvcc can't combine {arch.dotted[:-1]} with {arch.dotted}, from {source}",
                f"Keep {arch.dotted} alone: it runs on the same GPUs.",
            )


def _unsupported_fix(arch: Arch, available: Collection[str]) -> str:
    other_name = replace(arch, number={101: 110, 110: 101}.get(arch.number, arch.number))
    if other_name.name in available:
        return f"CUDA 13.0 renamed 10.1 to 11.0. With this toolkit, write {other_name.dotted}."
    if arch.name not in SUPPORT:
        return "No CUDA version that kernsmith knows has it. Remove it from the list."
    first, last = SUPPORT[arch.name]
    span = f"{first} to {last}" if last else f"{first} and later"
    return f"CUDA {span} can. Pass --cuda-version {last or first}, or remove it from the list."


def _cmake_entry(arch: Arch) -> str:
    if arch.cubin and arch.ptx:
        return arch.name
    return f"{arch.name}-real" if arch.cubin else f"{arch.name}-virtual"


def names_that_run_on(gpu: int) -> list[str]:
    """Return the name of each known target whose cubin runs on that GPU."""
    return [name for name in SUPPORT if parse(name)[0].runs_on(gpu)]


def nvcc_flags(archs: Iterable[Arch]) -> list[str]:
    """Return the flags that make nvcc produce exactly the code of these archs."""
    # Not -arch=, which adds plain PTX to 9.0a, nor -gencode, which ccache takes for a debug flag.
    return [
        f"--generate-code=arch=compute_{arch.name},code={code}"
        for arch in archs
        for code in arch.codes()
    ]


SPELLINGS: dict[str, Callable[[Sequence[Arch]], str]] = {
    "torch": lambda archs: ";".join(map(str, archs)),
    "cmake": lambda archs: ";".join(map(_cmake_entry, archs)),
    "nvcc": lambda archs: " ".join(nvcc_flags(archs)),
    "flashinfer": lambda archs: " ".join(arch.dotted for arch in archs),
}


def spell(archs: Sequence[Arch], consumer: str = "torch") -> str:
    """Write an arch list in the grammar of torch, CMake, nvcc or FlashInfer."""
    return SPELLINGS[consumer](archs)


def _vendor_list(text: str, pattern: str, vendor: str, example: str) -> list[str]:
    names = entries(text)
    for name in names:
        if not re.fullmatch(pattern, name, re.ASCII):
            raise SettingError(f"{name!r} is not a {vendor} arch", f"Write it like {example}.")
    return sorted(set(names))


def parse_rocm(text: str) -> list[str]:
    """Read a list of AMD targets, such as gfx90a;gfx942:xnack+."""
    text = re.sub(r"\+(?=\s)", "+;", text)  # Here a plus ends a feature; it joins nothing.
    return _vendor_list(text, r"gfx[0-9a-f]{3,4}(:[a-z]+[+-])*", "ROCm", "gfx90a or gfx942:xnack+")


def parse_corex(text: str) -> list[str]:
    """Read a list of CoreX targets, such as ivcore10."""
    return _vendor_list(text, r"ivcore\d+", "CoreX", "ivcore10")
