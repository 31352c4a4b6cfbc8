"""Call the EX engine's factors on torch tensors.

This module is for the program that uses the libraries. No build imports it.
"""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from ctypes import c_char_p, c_float, c_int, c_int64, c_void_p
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

ROUTING = 0
EXPERTS = 2
FACTOR_COUNT = 9
_LOGITS = ("torch.float32", "torch.float16", "torch.bfloat16")
_FAILURES = {
    -1: "it doesn't take these sizes, or a tensor doesn't start on 16 bytes",
    -2: "it didn't launch; `kernsmith inspect` shows whether it was built for this GPU",
    -3: "it is not loaded",
}


class _Factor(ctypes.Structure):
    _fields_ = (("factor_id", c_int), ("name", c_char_p), ("version", c_char_p))


class _Registry(ctypes.Structure):
    _fields_ = (
        ("factors", ctypes.POINTER(_Factor) * FACTOR_COUNT),
        ("handles", c_void_p * FACTOR_COUNT),
        ("hardware_counts", c_int * 7),
        ("memory_bandwidth", c_float),
        ("loaded_count", c_int),
    )


def _check(name: str, tensor: Tensor, dtype: str, shape: Sequence[int], first: Tensor) -> None:
    if str(tensor.dtype) not in dtype.split(" or "):
        raise TypeError(f"{name} must be {dtype}, not {tensor.dtype}")
    if tuple(tensor.shape) != tuple(shape):
        raise ValueError(f"{name} must have shape {tuple(shape)}, not {tuple(tensor.shape)}")
    if not tensor.is_contiguous():
        raise ValueError(f"{name} must be contiguous")
    if not tensor.is_cuda or tensor.device != first.device:
        raise ValueError(f"{name} must be on one GPU with the other tensors, not {tensor.device}")


def _refuse_backward(gradient: Tensor) -> None:
    raise RuntimeError("kernsmith's kernels have no backward pass")


def _without_backward(out: Tensor, *inputs: Tensor) -> Tensor:
    """Make `out` depend on an empty piece of each input, which refuses its gradient."""
    for piece in (tensor[:0].sum() for tensor in inputs if tensor.requires_grad):
        if piece.requires_grad:
            piece.register_hook(_refuse_backward)
            out[:0].add_(piece)
    return out


def _sizes(name: str, tensor: Tensor, dimensions: int) -> Sequence[int]:
    if tensor.dim() != dimensions:
        raise ValueError(f"{name} must have {dimensions} dimensions, not {tensor.dim()}")
    return tuple(tensor.shape)


class Engine:
    """The registry, with every factor in `folder` loaded."""

    def __init__(self, folder: str | Path = "ex_engine/build") -> None:
        folder = Path(folder).absolute()
        self._library = ctypes.CDLL(str(folder / "libex_registry.so"))
        self._registry = _Registry()
        self._library.ex_registry_init(ctypes.byref(self._registry), None)
        self._library.ex_registry_load_dir(ctypes.byref(self._registry), bytes(folder))

    @property
    def factors(self) -> dict[int, str]:
        """The name of each loaded factor, by id."""
        loaded = (factor.contents for factor in self._registry.factors if factor)
        return {factor.factor_id: factor.name.decode() for factor in loaded}

    def close(self) -> None:
        """Unload the factors. Their kernels must have finished."""
        self._library.ex_registry_destroy(ctypes.byref(self._registry))

    def dispatch(
        self,
        factor: int,
        output: Tensor,
        input: Tensor,
        aux: Sequence[Tensor | None],
        dims: Sequence[int],
    ) -> None:
        """Call `ex_dispatch` on torch's current stream. The tensors are not checked."""
        import torch

        pointers = [None if tensor is None else tensor.data_ptr() for tensor in aux]
        with torch.cuda.device(input.device):
            status = self._library.ex_dispatch(
                ctypes.byref(self._registry),
                factor,
                c_void_p(output.data_ptr()),
                c_void_p(input.data_ptr()),
                (c_void_p * len(aux))(*pointers),
                len(aux),
                (c_int64 * len(dims))(*dims),
                len(dims),
                c_void_p(torch.cuda.current_stream().cuda_stream),
            )
        if status:
            raise RuntimeError(f"factor {factor} failed: {_FAILURES.get(status, status)}")

    def moe_topk_softmax(self, logits: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
        """Return the weights and the ids of each token's `top_k` experts."""
        import torch

        tokens, experts = _sizes("logits", logits, 2)
        _check("logits", logits, " or ".join(_LOGITS), (tokens, experts), logits)
        weights = logits.new_empty((tokens, top_k), dtype=torch.float32)
        ids = logits.new_empty((tokens, top_k), dtype=torch.int32)
        dims = [tokens, experts, top_k, _LOGITS.index(str(logits.dtype))]
        self.dispatch(ROUTING, weights, logits, [ids], dims)
        return _without_backward(weights, logits), ids

    def moe_experts(
        self, x: Tensor, w13: Tensor, w2: Tensor, weights: Tensor, ids: Tensor
    ) -> Tensor:
        """Return each token's weighted sum over its experts."""
        experts, hidden, inner = _sizes("w2", w2, 3)
        tokens, top_k = _sizes("ids", ids, 2)
        _check("x", x, "torch.float16 or torch.bfloat16", (tokens, hidden), x)
        _check("w13", w13, str(x.dtype), (experts, 2 * inner, hidden), x)
        _check("w2", w2, str(x.dtype), w2.shape, x)
        _check("weights", weights, "torch.float32", ids.shape, x)
        _check("ids", ids, "torch.int32 or torch.int64", ids.shape, x)
        out = x.new_empty(x.shape)
        dims = [tokens, hidden, experts, inner, top_k, int(str(x.dtype) == "torch.bfloat16")]
        self.dispatch(
            EXPERTS, out, x, [None, w13, w2, weights, ids], [*dims, ids.element_size() // 8]
        )
        return _without_backward(out, x, w13, w2, weights)
