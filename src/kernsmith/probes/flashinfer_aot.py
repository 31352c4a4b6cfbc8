"""Ask a FlashInfer about its ops. Usage: flashinfer_aot.py REQUEST.json [upstream's flags]

With "find" in the request, check that it finds those ops prebuilt. Otherwise run its AOT build up
to the point where it would call ninja, for the ops that match "patterns".
"""

import fnmatch
import importlib
import json
import os
import re
import site
import sys
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock


def unfound(archs_by_op: dict[str, list[str]]) -> list[str]:
    """Return each op and arch for which FlashInfer finds no prebuilt kernel."""
    from flashinfer.jit import env

    def finds(op: str, arch: str) -> bool:
        with mock.patch.dict(os.environ, FLASHINFER_CUDA_ARCH_LIST=arch):
            if hasattr(env, "get_aot_artifacts"):
                return bool(env.get_aot_artifacts(op))
            return bool((env.FLASHINFER_AOT_DIR / op / f"{op}.so").exists())

    return [f"{op} for {a}" for op, archs in archs_by_op.items() for a in archs if not finds(op, a)]


def put_off_downloads(aot: Any, loader: Any) -> None:
    """Give each op that downloads headers merely to be listed a stand-in that does so later."""

    def guarded(name: str, generate: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            download = loader.download_file
            loader.download_file = refuse
            try:
                return generate(*args, **kwargs)
            except (Exception, NeedsDownload) as error:
                if not isinstance(error, NeedsDownload) and "NO_DOWNLOAD" not in str(error):
                    raise
                return SimpleNamespace(name=name, later=lambda: generate(*args, **kwargs))
            finally:
                loader.download_file = download

        return call

    for name, generate in list(vars(aot).items()):
        if op := re.fullmatch(r"_?gen_(\w+)_module", name):
            setattr(aot, name, guarded(op[1], generate))


class NeedsDownload(BaseException):
    """Stops the listing of an op. It is no Exception, so that FlashInfer doesn't catch it."""


def refuse(*args: Any, **kwargs: Any) -> None:
    """Stand in for FlashInfer's download function."""
    raise NeedsDownload


def describe(spec: Any) -> dict[str, Any]:
    """Return an op's sources, and the archs that it names for itself."""
    flags = " ".join(getattr(spec, "extra_cuda_cflags", None) or [])
    sources = [str(source) for source in getattr(spec, "sources", [])]
    return {"sources": sources, "own_codes": re.findall(r"code=(sm_\w+)", flags)}


def leave() -> None:
    """End this process at once."""
    sys.stdout.flush()
    os._exit(0)  # Taking torch down would take a second.


def main() -> None:
    request = json.loads(Path(sys.argv.pop(1)).read_text())
    if "find" in request:
        site.addsitedir(os.getcwd())
        missing = unfound(request["find"])
        if missing:
            sys.exit(f"error: FlashInfer finds no prebuilt {missing[0]}")
        leave()
    sys.path[0] = os.getcwd()
    aot, core = map(importlib.import_module, ("flashinfer.aot", "flashinfer.jit.core"))
    build = aot.build_jit_specs
    answer: dict[str, Any] = {"unfound": unfound(request["probe"])}
    if loader := sys.modules.get("flashinfer.jit.cubin_loader"):
        put_off_downloads(aot, loader)

    def prepare_chosen(specs: list[Any], *args: Any, **kwargs: Any) -> None:
        answer["known"] = [spec.name for spec in specs]
        chosen = [s for s in specs if any(fnmatch.fnmatch(s.name, p) for p in request["patterns"])]
        if request["ninja"]:
            chosen = [spec.later() if hasattr(spec, "later") else spec for spec in chosen]
            Path(request["ninja"]).touch()
            vars(core)["run_ninja"] = lambda _, file, *a, **k: os.replace(file, request["ninja"])
            build(chosen, *args, **kwargs)
        answer["ops"] = {spec.name: describe(spec) for spec in chosen}
        Path(request["answer"]).write_text(json.dumps(answer))
        leave()

    vars(aot)["build_jit_specs"] = prepare_chosen
    aot.main()


if __name__ == "__main__":
    main()
