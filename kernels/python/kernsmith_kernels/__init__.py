"""kernsmith's kernels as torch custom ops, under `torch.ops.kernsmith` and as functions here."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

_C = importlib.import_module("._C", __name__)

__all__ = ["fused_qk_norm_rope", "moe_experts", "moe_topk_softmax"]


def _routing_outputs(logits: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
    shape = (*logits.shape[:1], top_k)
    return logits.new_empty(shape, dtype=torch.float32), logits.new_empty(shape, dtype=torch.int32)


def _route(logits: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
    is_here = logits.is_cuda and logits.get_device() == torch._C._cuda_getDevice()
    if is_here and top_k > 0 and logits.ndim:
        # torch.compile's allocator takes half the time of new_empty.
        allocate = torch._C._dynamo.guards._empty_strided_cuda
        shape, strides = (logits.size(0), top_k), (top_k, 1)
        weights, ids = (
            allocate(shape, strides, torch.float32),
            allocate(shape, strides, torch.int32),
        )
    else:
        weights, ids = _routing_outputs(logits, max(top_k, 0))
    _C.moe_topk_softmax(logits, weights, ids)
    return weights, ids


def _experts_output(x: Tensor, *others: Tensor) -> Tensor:
    return x.new_empty(x.shape)


def _run_experts(x: Tensor, w13: Tensor, w2: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
    out = _experts_output(x)
    _C.moe_experts(x, w13, w2, weights, ids, out)
    return out


class _Op(torch._ops.OpOverload):  # type: ignore[misc]
    """Goes around the dispatcher, which is slower than a launch, where that has nothing to do."""

    kernel: Callable[..., Any]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        is_watched = (
            torch._C._len_torch_dispatch_stack()
            or torch._C._is_torch_function_mode_enabled()
            or torch._C._are_functorch_transforms_active()
            or torch._C._is_tracing()
        )
        first = args[0] if args else None
        if (
            is_watched
            or kwargs
            or not _PLAIN.issuperset(map(type, args))
            or not getattr(first, "is_cuda", 0)
        ):
            return super().__call__(*args, **kwargs)
        return self.kernel(*args)


class _NoBackward(torch.autograd.Function):  # type: ignore[misc]
    """A zero that depends on its input. Its backward can be traced, and fails only if it runs."""

    @staticmethod
    def forward(context: Any, tensor: Tensor) -> Tensor:
        context.shape = tensor.shape
        return tensor.new_zeros(())

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return torch.ops.kernsmith._refuse_backward(gradient).expand(context.shape)


def _refuse_backward(gradient: Tensor) -> Tensor:
    raise RuntimeError("kernsmith's kernels have no backward pass")


def _with_autograd(op: Any, *args: Any) -> Any:
    tensors = [each for each in args if isinstance(each, Tensor)]
    if any(forward_ad.unpack_dual(each).tangent is not None for each in tensors):
        raise RuntimeError("kernsmith's kernels have no forward-mode derivative")
    with torch.no_grad(), torch._C._AutoDispatchBelowAutograd():
        result = op._op(*args)
    out = args[0] if result is None else result[0] if isinstance(result, tuple) else result
    if result is None:  # The kernel does this too, but no kernel runs while torch.compile traces.
        torch.autograd.graph.increment_version(out)
    for each in tensors if torch.is_grad_enabled() else ():
        if each.requires_grad:
            out.add_(_NoBackward.apply(each))
    return result


_PLAIN = {Tensor, torch.nn.Parameter, int, float, bool}
_library = torch.library.Library("kernsmith", "DEF")
_library.define("_refuse_backward(Tensor gradient) -> Tensor")
_library.impl("_refuse_backward", _refuse_backward, "CompositeExplicitAutograd")
torch.library.register_fake("kernsmith::_refuse_backward", torch.empty_like, lib=_library)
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
    _op = getattr(torch.ops.kernsmith, _name).default
    _library.impl(_name, partial(_with_autograd, _op), "Autograd")
    _op.__class__, _op.kernel = _Op, _real

moe_topk_softmax = torch.ops.kernsmith.moe_topk_softmax.default
moe_experts = torch.ops.kernsmith.moe_experts.default
fused_qk_norm_rope = torch.ops.kernsmith.fused_qk_norm_rope.default
