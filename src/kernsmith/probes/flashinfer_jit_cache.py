"""Prebuilt FlashInfer kernels."""

import json
from pathlib import Path
from types import SimpleNamespace

_CONTENTS = json.loads(Path(__file__).with_name("contents.json").read_text())
__version__ = _CONTENTS["version"]


def get_jit_cache_dir() -> str:
    """Return the kernels' folder. FlashInfer asks this up to 0.6."""
    return str(Path(__file__).with_name("jit_cache"))


def get_jit_cache_providers() -> "list[SimpleNamespace]":
    """Return one provider for each list of archs. FlashInfer asks this from 0.7."""
    ops = _CONTENTS["ops"]
    return [
        SimpleNamespace(
            provider_id="-".join(archs),
            distribution="flashinfer-jit-cache",
            version=__version__,
            jit_cache_dir=Path(get_jit_cache_dir()),
            cuda_architectures=frozenset(archs),
            modules=frozenset(op for op in ops if tuple(ops[op]) == archs),
        )
        for archs in sorted(set(map(tuple, ops.values())))
    ]
