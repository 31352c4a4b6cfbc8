"""Install conda-forge's packages with py-rattler. Usage: conda_create.py RATTLER PREFIX SPEC..."""

import asyncio
import importlib
import os
import sys


async def create(prefix: str, specs: list[str]) -> None:
    """Solve the specs, and install them in `prefix`."""
    rattler = importlib.import_module("rattler")
    channel = os.environ.get("KERNSMITH_CONDA_CHANNEL") or "conda-forge"
    records = await rattler.solve(
        [channel], specs, virtual_packages=rattler.VirtualPackage.detect()
    )
    await rattler.install(records, prefix, show_progress=False)


sys.path[0] = sys.argv[1]
try:
    asyncio.run(create(sys.argv[2], sys.argv[3:]))
except Exception as error:
    print(f"error: {error}", flush=True)
    os._exit(1)
os._exit(0)  # rattler's threads can crash an interpreter that is shutting down.
