"""What the rest of kernsmith may use of the launcher."""

from kernsmith.launcher.command import CompilerCommand, raise_standard
from kernsmith.launcher.protocol import (
    FULL,
    INSIDE,
    LEAN,
    UMBRELLAS,
    Folder,
    JournalEntry,
    Settings,
    WantedArch,
)
from kernsmith.launcher.rehearsal import stamp
from kernsmith.launcher.search_paths import parse as parse_search_path
from kernsmith.launcher.slots import running_sources
from kernsmith.launcher.source_fixes import OWN_LERP, STANDARD_HEADERS, TYPE_DISPATCH
from kernsmith.launcher.spawn import SHOWN_BYTES
from kernsmith.launcher.step import PARTIAL, Step, StepResult, compiler_variables
from kernsmith.launcher.survey import parse_depfile

__all__ = [
    "FULL",
    "INSIDE",
    "LEAN",
    "OWN_LERP",
    "PARTIAL",
    "SHOWN_BYTES",
    "STANDARD_HEADERS",
    "TYPE_DISPATCH",
    "UMBRELLAS",
    "CompilerCommand",
    "Folder",
    "JournalEntry",
    "Settings",
    "Step",
    "StepResult",
    "WantedArch",
    "compiler_variables",
    "parse_depfile",
    "parse_search_path",
    "raise_standard",
    "running_sources",
    "stamp",
]
