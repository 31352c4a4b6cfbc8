"""Call the EX engine's factors on torch tensors.

This module is for the program that uses the libraries. No build imports it.
"""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable, Sequence
from ctypes import c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor

ROUTING = 0
EXPERTS = 2
FACTOR_COUNT = 9
_LOGITS = ("torch.float32", "torch.float16", "torch.bfloat16")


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


def _without_derivatives(out: Tensor, *inputs: Tensor) -> Tensor:
    """Make `out` depend on an empty piece of each input, which refuses its gradient."""
    from torch.autograd import forward_ad

    if any(forward_ad.unpack_dual(tensor).tangent is not None for tensor in inputs):
        raise RuntimeError("kernsmith's kernels have no forward-mode derivative")
    for piece in (tensor.unsqueeze(0)[:0].sum() for tensor in inputs if tensor.requires_grad):
        if piece.requires_grad:
            piece.register_hook(_refuse_backward)
            out.unsqueeze(0)[:0].add_(piece)
    return out


def _mark_written(tensor: Tensor) -> None:
    """Tell autograd that a tensor is about to change, so that a backward pass which saved it fails."""
    import torch

    if not tensor.is_inference():
        torch.autograd.graph.increment_version(tensor)
    elif not torch.is_inference_mode_enabled():
        raise RuntimeError("only inference mode may change an inference tensor")


def _refuse_tracing() -> None:
    """A tracer sees only torch's own ops, so its graph would lack the kernel."""
    import torch

    state = torch._C
    has_modes = state._len_torch_dispatch_stack()
    has_proxies = has_modes and state._get_dispatch_mode(state._TorchDispatchModeKey.PROXY)
    if has_proxies or state._is_tracing() or state._are_functorch_transforms_active():
        raise RuntimeError(
            "Engine can't be traced or transformed. The ops of kernsmith_kernels can"
        )


def _address(tensor: Tensor) -> int:
    address: int = tensor.data_ptr()
    if not address and tensor.numel():
        raise RuntimeError("a tensor has no memory of its own, as a fake one hasn't")
    return address


def _sizes(name: str, tensor: Tensor, dimensions: int) -> Sequence[int]:
    if tensor.dim() != dimensions:
        raise ValueError(f"{name} must have {dimensions} dimensions, not {tensor.dim()}")
    return tuple(tensor.shape)


class Engine:
    """The registry, with every factor in `folder` loaded.

    Raises OSError if the folder has no registry or no factor, or if one of its factors doesn't load.
    """

    def __init__(self, folder: str | Path = "ex_engine/build") -> None:
        folder = Path(folder).absolute()
        paths = (folder / f"ex_factor_{number}.so" for number in range(FACTOR_COUNT))
        present = {number: path for number, path in enumerate(paths) if os.path.lexists(path)}
        if not present:
            raise OSError(f"{folder} holds no ex_factor_<id>.so. Run `kernsmith build-ex`")
        self._library = ctypes.CDLL(str(folder / "libex_registry.so"))
        # A tree may have a registry of its own, with only the first five functions.
        self._last_error = self._optional("ex_last_error", c_char_p)
        self._scratch_bytes = self._optional("ex_scratch_bytes", c_size_t)
        self._registry = _Registry()
        self._library.ex_registry_init(ctypes.byref(self._registry), None)
        for number, path in present.items():
            status = self._library.ex_registry_load(
                ctypes.byref(self._registry), number, bytes(path)
            )
            if status:
                problem = f"factor {number} in {folder} doesn't load: {self._reason(status)}"
                self.close()
                raise OSError(problem)

    def _optional(self, name: str, result: type) -> Callable[..., Any] | None:
        function = getattr(self._library, name, None)
        if function:
            function.restype = result
        return function

    def _reason(self, status: int) -> str:
        return os.fsdecode(self._last_error()) if self._last_error else f"status {status}"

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
        """Call `ex_dispatch` on torch's current stream. The tensors' types and shapes are not checked.

        Autograd is told that `output` has changed, and so has the routing's `aux`.
        """
        given = [tensor for tensor in aux if tensor is not None]
        _without_derivatives(output, output, input, *given)
        for tensor in (output, *(given if factor == ROUTING else ())):
            _mark_written(tensor)
        self._launch(factor, output, input, aux, dims)

    def _launch(
        self,
        factor: int,
        output: Tensor,
        input: Tensor,
        aux: Sequence[Tensor | None],
        dims: Sequence[int],
    ) -> None:
        import torch

        _refuse_tracing()
        if factor == EXPERTS and len(aux) == 5 and 5 <= len(dims) <= 7 and self._scratch_bytes:
            sizes = (c_int64 * len(dims))(*dims)
            size = self._scratch_bytes(ctypes.byref(self._registry), factor, sizes, len(dims))
            # A server's memory all belongs to torch's allocator, so the factor would find none.
            aux = [*aux, input.new_empty(size, dtype=torch.uint8)]
            dims = [*[*dims, 0, 0][:7], size]
        pointers = [None if tensor is None else _address(tensor) for tensor in aux]
        with torch.cuda.device(input.device):
            status = self._library.ex_dispatch(
                ctypes.byref(self._registry),
                factor,
                c_void_p(_address(output)),
                c_void_p(_address(input)),
                (c_void_p * len(aux))(*pointers),
                len(aux),
                (c_int64 * len(dims))(*dims),
                len(dims),
                c_void_p(torch._C._cuda_getCurrentRawStream(input.get_device())),
            )
        if status:
            raise RuntimeError(f"factor {factor} failed: {self._reason(status)}")

    def moe_topk_softmax(self, logits: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
        """Return the weights and the ids of each token's `top_k` experts."""
        import torch

        tokens, experts = _sizes("logits", logits, 2)
        _check("logits", logits, " or ".join(_LOGITS), (tokens, experts), logits)
        weights = logits.new_empty((tokens, top_k), dtype=torch.float32)
        ids = logits.new_empty((tokens, top_k), dtype=torch.int32)
        dims = [tokens, experts, top_k, _LOGITS.index(str(logits.dtype))]
        self._launch(ROUTING, weights, logits, [ids], dims)
        return _without_derivatives(weights, logits), ids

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
        self._launch(
            EXPERTS, out, x, [None, w13, w2, weights, ids], [*dims, ids.element_size() // 8]
        )
        return _without_derivatives(out, x, w13, w2, weights)
