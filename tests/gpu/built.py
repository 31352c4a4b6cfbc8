"""Build the kernels for this machine's GPU, as a user would, and load them."""

import importlib.util
import os
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
PATHS = {
    "tuned": {},
    "8.0+PTX": {"TORCH_CUDA_ARCH_LIST": "8.0+PTX"},
    "portable": {"CUDAFLAGS": "-DKERNSMITH_PORTABLE"},
}


def build(folder, path="tuned", root=ROOT):
    env = {**os.environ, "TORCH_CUDA_ARCH_LIST": "", **PATHS[path]}
    flags = ["--nvcc", "--offline", f"--python={sys.executable}", f"--output-dir={folder}"]
    flags += [f"--work-dir={folder}/work", f"--root={root}"]
    tasks = ["build-ex", *flags, "xllm-kernels", *flags]
    subprocess.run([sys.executable, "-m", "invoke", *tasks], cwd=ROOT, env=env, check=True)
    return folder


def load_rope(folder):
    name = "xllm_fused_qknorm_rope"
    spec = importlib.util.spec_from_file_location(name, Path(folder, f"{name}.so"))
    return importlib.util.module_from_spec(spec).fused_qk_norm_rope


def package(folder):
    """The wheel that KERNSMITH_TEST_WHEEL names, as built elsewhere; else one built here."""
    if not (wheel := os.environ.get("KERNSMITH_TEST_WHEEL")):
        flags = ["--arch=native", f"--output-dir={folder}", f"--work-dir={folder}/work"]
        command = [sys.executable, "-m", "kernsmith", "kernels-wheel", *flags]
        subprocess.run(command, cwd=ROOT, check=True)
        wheel = next(folder.glob("*.whl"))
    zipfile.ZipFile(wheel).extractall(folder / "site")
    sys.path.append(str(folder / "site"))
    return importlib.import_module("kernsmith_kernels")
