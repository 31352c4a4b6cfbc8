"""vLLM's three kernels, from its sdist, with just enough glue to run without the rest of vLLM."""

from __future__ import annotations

import ast
import importlib
import json
import sys
from pathlib import Path
from typing import Any

import torch
from torch.utils import cpp_extension

VERSION = "0.35.0"
OPS = {
    "fused_qknorm_rope_kernel.cu": [
        "fused_qk_norm_rope(Tensor! qkv, int q, int k, int v, int size, float eps, Tensor q_weight,"
        " Tensor k_weight, Tensor cache, bool neox, Tensor positions, int forced) -> ()"
    ],
    "activation_kernels.cu": ["silu_and_mul(Tensor! out, Tensor input) -> ()"],
    "moe/topk_softmax_kernels.cu": [
        "topk_softmax(Tensor! weights, Tensor! ids, Tensor! rows, Tensor logits, bool rescale,"
        " Tensor? bias, Tensor? padding) -> ()"
    ],
    "moe/moe_align_sum_kernels.cu": [
        "moe_sum(Tensor input, Tensor! out, Tensor? ids, Tensor? map) -> ()",
        "moe_align_block_size(Tensor ids, int experts, int block, Tensor! order, Tensor! owners,"
        " Tensor! padded, Tensor? map, Tensor? scatter) -> ()",
    ],
}
TRITON = {"write_zeros_to_output", "fused_moe_kernel"}
TRITON |= {"invoke_fused_moe_triton_kernel", "get_default_config"}
# What those four functions ask of the rest of vLLM, as it answers by default on an NVIDIA GPU.
SURROUNDINGS = """
from types import SimpleNamespace
from typing import Any
import torch, triton, triton.language as tl
envs = SimpleNamespace(VLLM_BATCH_INVARIANT=False)
current_platform = SimpleNamespace(is_rocm=lambda: False)
resolve_moe_use_td = warn_if_moe_use_td_ineffective = lambda *args, **keywords: False
"""


def compile_ops(tree: Path, folder: Path) -> Any:
    sources = []
    for file, schemas in OPS.items():
        named = {schema.partition("(")[0]: schema for schema in schemas}
        defined = "".join(f'm.def("{schema}");' for schema in schemas)
        boxed = "".join(f'm.impl("{name}", TORCH_BOX(&{name}));' for name in named)
        sources.append(folder / f"glue_{Path(file).name}")
        sources[-1].write_text(
            f'#include "{file}"\n#include <torch/csrc/stable/library.h>\n'
            f"STABLE_TORCH_LIBRARY_FRAGMENT(vllm_peer, m) {{ {defined} }}\n"
            f"STABLE_TORCH_LIBRARY_IMPL(vllm_peer, CUDA, m) {{ {boxed} }}\n"
        )
    flags = ["-O3", "-std=c++20", "-DUSE_CUDA", "-DTORCH_TARGET_VERSION=0x020B000000000000ULL"]
    flags += [f"-U{flag[2:]}" for flag in cpp_extension.COMMON_NVCC_FLAGS if flag[:2] == "-D"]
    cpp_extension.load(
        "vllm_peer",
        list(map(str, sources)),
        extra_cuda_cflags=[*flags, "-DENABLE_FP8"],
        extra_include_paths=[str(tree / "csrc")],
        build_directory=str(folder),
        is_python_module=False,
    )
    return torch.ops.vllm_peer


class Peer:
    def __init__(self, tree: Path, folder: Path) -> None:
        self.ops = compile_ops(tree, folder)
        self.layer = tree / "vllm/model_executor/layers/fused_moe"
        whole = ast.parse((self.layer / "fused_moe.py").read_text())
        kept = [ast.unparse(node) for node in whole.body if getattr(node, "name", "") in TRITON]
        (folder / "vllm_triton.py").write_text("\n".join([SURROUNDINGS, *kept]))
        sys.path.append(str(folder))
        self.triton = importlib.import_module("vllm_triton")

    def rope(self, given: dict[str, Any]) -> None:
        self.ops.fused_qk_norm_rope(
            *{**given, "interleaved": not given["interleaved"]}.values(), -1
        )

    def routing(self, logits: torch.Tensor, top_k: int) -> Any:
        weights = logits.new_empty(len(logits), top_k)
        ids, rows = (torch.empty_like(weights, dtype=torch.int32) for _ in range(2))
        self.ops.topk_softmax(weights, ids, rows, logits, True, None, None)
        return weights, ids

    def settings(self, tokens: int, experts: int, hidden: int, inner: int, top_k: int) -> Any:
        """The tuned settings for the nearest batch size, where vLLM has them for this card."""
        card = torch.cuda.get_device_name().replace(" ", "_")
        file = self.layer / f"configs/E={experts},N={inner},device_name={card}.json"
        if not file.exists():
            return self.triton.get_default_config(tokens, experts, inner, hidden, top_k, None)
        tuned = json.loads(file.read_text())
        return tuned[min(filter(str.isdigit, tuned), key=lambda size: abs(int(size) - tokens))]

    def experts(self, x: Any, w13: Any, w2: Any, weights: Any, ids: Any) -> Any:
        (tokens, top_k), (experts, hidden, inner) = ids.shape, w2.shape
        settings = self.settings(tokens, experts, hidden, inner, top_k)
        block, pairs = settings["BLOCK_SIZE_M"], ids.numel()
        if pairs * 4 <= experts:  # vLLM then skips its sort.
            order, owners, padded = None, ids.view(-1), ids.new_full((1,), pairs * block)
        else:
            room = min(pairs + experts * (block - 1), pairs * block)
            order, owners, padded = (ids.new_empty(size) for size in (room, -(-room // block), 1))
            self.ops.moe_align_block_size(ids, experts, block, order, owners, padded, None, None)
        dtype = getattr(self.triton.tl, str(x.dtype).removeprefix("torch."))

        def product(rows: Any, matrices: Any, is_last: bool) -> Any:
            out = x.new_empty(tokens, top_k, matrices.shape[1])
            routes = (weights, order, owners, padded, is_last, 1 if is_last else top_k)
            self.triton.invoke_fused_moe_triton_kernel(
                rows, matrices, out, None, None, *routes, settings, dtype, *[False] * 5
            )
            return out

        activations, out = x.new_empty(pairs, inner), torch.empty_like(x)
        self.ops.silu_and_mul(activations, product(x, w13, False).view(pairs, -1))
        self.ops.moe_sum(product(activations, w2, True), out, None, None)
        return out
