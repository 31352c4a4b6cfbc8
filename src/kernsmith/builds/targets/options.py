"""The options of the builds of declared targets."""

from dataclasses import dataclass
from pathlib import Path

from kernsmith.core.errors import SettingError
from kernsmith.core.settings.options import Options, option, switch
from kernsmith.core.settings.values import names
from kernsmith.toolchain.corex import ROOT as COREX_ROOT
from kernsmith.toolchain.corex import find as find_corex


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class TargetOptions(Options):
    """Which targets to build, and with which device compiler."""

    nvcc: bool = switch("Use nvcc, even where CoreX is installed")
    corex: bool = switch("Use CoreX clang++, or fail")
    corex_root: Path = option(
        "DIR", "Where CoreX is installed", Path, COREX_ROOT, env=("COREX_ROOT",)
    )
    target: tuple[str, ...] = option("NAMES", "Build only these targets", names, (), repeats=True)
    pch: bool | None = switch(
        "Precompile torch/extension.h (default: after the build, not in CI)", default=None
    )

    @property
    def uses_corex(self) -> bool:
        """Whether CoreX is asked for, or is installed and nvcc isn't asked for."""
        if self.nvcc and self.corex:
            if self.from_flag("nvcc") == self.from_flag("corex"):
                raise SettingError("both nvcc and corex are asked for", "Choose one.")
            return self.from_flag("corex")
        return self.corex or (not self.nvcc and bool(find_corex(self.corex_root)))
