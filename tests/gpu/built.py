"""Build the kernels for this machine's GPU, as a user would, and load them."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
PATHS = {"tuned": "", "portable": "-DKERNSMITH_PORTABLE"}


def build(folder, path="tuned"):
    env = {**os.environ, "CUDAFLAGS": PATHS[path]}
    env.pop("TORCH_CUDA_ARCH_LIST", None)
    flags = ["--nvcc", "--offline", f"--python={sys.executable}", f"--output-dir={folder}"]
    flags.append(f"--work-dir={folder}/work")
    tasks = ["build-ex", *flags, "xllm-kernels", *flags]
    subprocess.run([sys.executable, "-m", "invoke", *tasks], cwd=ROOT, env=env, check=True)
    return folder


def load_rope(folder):
    name = "xllm_fused_qknorm_rope"
    spec = importlib.util.spec_from_file_location(name, Path(folder, f"{name}.so"))
    return importlib.util.module_from_spec(spec).fused_qk_norm_rope
