import torch

from saxpy import _C


def saxpy(a: float, x: torch.Tensor, y: torch.Tensor) -> None:
    """y += a * x."""
    if not all(t.is_cuda and t.dtype == torch.float32 and t.is_contiguous() for t in (x, y)):
        raise ValueError("x and y must be contiguous float32 tensors on a GPU")
    _C.launch(a, x.data_ptr(), y.data_ptr(), min(x.numel(), y.numel()))
