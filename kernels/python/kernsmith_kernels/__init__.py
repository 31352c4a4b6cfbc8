"""kernsmith's kernels as torch custom ops, under `torch.ops.kernsmith` and as functions here."""

from __future__ import annotations

import importlib

import torch
from torch import Tensor

_C = importlib.import_module("._C", __name__)

__all__ = ["fused_qk_norm_rope", "moe_experts", "moe_topk_softmax"]


def _routing_outputs(logits: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
    shape = (*logits.shape[:1], top_k)
    return logits.new_empty(shape), logits.new_empty(shape, dtype=torch.int32)


def _route(logits: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
    weights, ids = _routing_outputs(logits, max(top_k, 0))
    _C.moe_topk_softmax(logits, weights, ids)
    return weights, ids


def _experts_output(x: Tensor, *others: Tensor) -> Tensor:
    return x.new_empty(x.shape)


def _run_experts(x: Tensor, w13: Tensor, w2: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
    out = _experts_output(x)
    _C.moe_experts(x, w13, w2, weights, ids, out)
    return out


_library = torch.library.Library("kernsmith", "DEF")
for _schema, _real, _fake in (
    ("moe_topk_softmax(Tensor logits, int top_k) -> (Tensor, Tensor)", _route, _routing_outputs),
    (
        "moe_experts(Tensor x, Tensor w13, Tensor w2, Tensor weights, Tensor ids) -> Tensor",
        _run_experts,
        _experts_output,
    ),
    (
        "fused_qk_norm_rope(Tensor(a!) qkv, int num_heads_q, int num_heads_k, int num_heads_v, "
        "int head_dim, float eps, Tensor q_weight, Tensor k_weight, Tensor cos_sin_cache, "
        "bool interleaved, Tensor position_ids) -> ()",
        _C.fused_qk_norm_rope,
        lambda *arguments: None,
    ),
):
    # The tag keeps torch.compile from handing the kernels another memory layout.
    _name = _library.define(_schema, tags=[torch.Tag.needs_fixed_stride_order])
    # For every device, so that a CPU tensor gets an error that names it.
    _library.impl(_name, _real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"kernsmith::{_name}", _fake, lib=_library)

moe_topk_softmax = torch.ops.kernsmith.moe_topk_softmax.default
moe_experts = torch.ops.kernsmith.moe_experts.default
fused_qk_norm_rope = torch.ops.kernsmith.fused_qk_norm_rope.default
