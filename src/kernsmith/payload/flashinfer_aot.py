"""Drive FlashInfer's own AOT build for a chosen set of ops, from the root of its source tree.

Usage: flashinfer_aot.py REQUEST.json [upstream's flags]. With no "ops" in the request, it only
lists them.
"""

from __future__ import annotations

import json
import os
import re
import sys
from pathlib import Path
from typing import Any


def adapt(spec: Any, request: dict[str, Any]) -> None:
    """Write the op's ninja file afresh, since upstream keeps a stale one, and make it cacheable."""
    spec.write_ninja()
    text = spec.ninja_path.read_text()
    for real, alias in request["aliases"].items():
        text = text.replace(real, alias)
    text = text.replace("--generate-dependencies-with-compile --dependency-output", "-MD -MF")
    # kernsmith sets the thread count from outside, where a change rebuilds nothing.
    text = re.sub(r"--threads=\d+", "", text)
    if launcher := request["launcher"]:
        text = re.sub(r"(?m)^(  command = )(\$(nvcc|cxx) .* -c )", rf"\1{launcher} \2", text)
    spec.ninja_path.write_text(text)


def main() -> None:
    request = json.loads(Path(sys.argv.pop(1)).read_text())
    sys.path[0] = os.getcwd()
    from flashinfer import aot

    build, copy = aot.build_jit_specs, aot.copy_built_kernels

    def chosen(specs: list[Any]) -> list[Any]:
        return [spec for spec in specs if spec.name in request["ops"]]

    def describe(spec: Any) -> dict[str, Any]:
        flags = " ".join(spec.extra_cuda_cflags or [])
        return {
            "has_cuda": any(str(source).endswith(".cu") for source in spec.sources),
            "own_codes": re.findall(r"code=(sm_\w+)", flags),
        }

    def build_chosen(specs: list[Any], *args: Any, **kwargs: Any) -> None:
        if request["ops"] is None:
            listing = {spec.name: describe(spec) for spec in specs}
            Path(request["listing"]).write_text(json.dumps(listing))
            sys.exit(0)
        for spec in chosen(specs):
            adapt(spec, request)
            spec.write_ninja = lambda: None  # Later versions would write it again.
        build(chosen(specs), *args, **kwargs)

    aot.build_jit_specs = build_chosen
    aot.copy_built_kernels = lambda specs, folder: copy(chosen(specs), folder)
    aot.main()


if __name__ == "__main__":
    main()
