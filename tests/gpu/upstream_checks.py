"""Run real projects' kernels beside a reference. Each is run as a script, with its wheel importable."""

import sys

import torch
from torch.testing import assert_close


def torch_scatter():
    import torch_scatter

    source = torch.randn(1000, 8, device="cuda")
    index = torch.randint(0, 20, (1000,), device="cuda").sort().values
    spread = index[:, None].expand_as(source)
    expected = torch.zeros(20, 8, device="cuda").scatter_reduce(
        0, spread, source, "amax", include_self=False
    )
    assert_close(torch_scatter.scatter_max(source, index, 0)[0], expected)
    assert_close(torch_scatter.segment_coo(source, index, reduce="max"), expected)


def gsplat():
    from gsplat.cuda import _torch_impl, _wrapper

    quats = torch.randn(1000, 4, device="cuda")
    scales = torch.rand(1000, 3, device="cuda") + 0.5
    ours = _wrapper.quat_scale_to_covar_preci(quats, scales)
    assert_close(ours, _torch_impl._quat_scale_to_covar_preci(quats, scales), atol=1e-4, rtol=1e-3)
    directions = torch.randn(1000, 3, device="cuda")
    coefficients = torch.randn(1000, 16, 3, device="cuda")
    expected = _torch_impl._spherical_harmonics(3, directions, coefficients)
    assert_close(
        _wrapper.spherical_harmonics(3, directions, coefficients), expected, atol=1e-4, rtol=1e-3
    )
    assert "gsplat.csrc" in sys.modules  # And not a copy that it has compiled at run time.


def warp_rnnt():
    from warp_rnnt import _C

    logs = torch.randn(1, 2, 2, 5, device="cuda").log_softmax(-1)
    whole = {"device": "cuda", "dtype": torch.int32}
    costs, _ = _C.rnnt_loss(
        logs, torch.tensor([[3]], **whole), torch.tensor([2], **whole), torch.tensor([1], **whole)
    )
    [step] = logs
    paths = torch.stack([step[0, 0, 3] + step[0, 1, 0], step[0, 0, 0] + step[1, 0, 3]])
    assert_close(costs[0], -(paths.logsumexp(0) + step[1, 1, 0]), atol=1e-4, rtol=1e-4)


def nerfacc():
    import nerfacc

    values = torch.rand(100, device="cuda")
    packed = torch.tensor([[0, 40], [40, 60]], device="cuda")
    expected = torch.cat([values[:40].cumsum(0), values[40:].cumsum(0)])
    assert_close(nerfacc.inclusive_sum(values, packed), expected)
    assert "nerfacc.csrc" in sys.modules


def auto_gptq():
    import autogptq_cuda_64

    size = 128
    weights = torch.randint(0, 16, (size, size), device="cuda")
    shifts = 4 * torch.arange(8, device="cuda")[None, :, None]
    packed = (weights.view(-1, 8, size) << shifts).sum(1).to(torch.int32)
    vector = torch.randn(1, size, device="cuda")
    scales = torch.rand(1, size, device="cuda")
    zeros = torch.zeros(1, size // 8, device="cuda", dtype=torch.int32)  # Each is stored less one.
    groups = torch.zeros(size, device="cuda", dtype=torch.int32)
    result = torch.zeros(1, size, device="cuda")
    autogptq_cuda_64.vecquant4matmul(vector, packed, result, scales, zeros, groups)
    assert_close(result, vector @ (scales * (weights - 1)), atol=1e-2, rtol=1e-3)


def fastvideo():
    from fastvideo_kernel._C import fastvideo_kernel_ops as ops

    rows = torch.randn(64, 1024, device="cuda")
    weight = torch.rand(1024, device="cuda")
    expected = torch.nn.functional.rms_norm(rows.double(), (1024,), weight.double(), 1e-5)
    assert_close(
        ops.rms_norm_cuda(rows, 1e-5, weight, None), expected.float(), atol=1e-4, rtol=1e-4
    )

    # ThunderKittens' attention, in which each block of 64 queries sees every block of keys.
    blocks = 4
    q, k, v = torch.randn(3, 1, 2, 64 * blocks, 128, device="cuda", dtype=torch.bfloat16)
    whole = {"device": "cuda", "dtype": torch.int32}
    seen = torch.arange(blocks, **whole).expand(1, 2, blocks, blocks).contiguous()
    counts = torch.full((1, 2, blocks), blocks, **whole)
    attended, _ = ops.block_sparse_fwd(q, k, v, seen, counts, torch.full((blocks,), 64, **whole))
    expected = torch.nn.functional.scaled_dot_product_attention(q.double(), k.double(), v.double())
    assert (attended - expected).norm() / expected.norm() < 1e-2


if __name__ == "__main__":
    torch.manual_seed(0)
    globals()[sys.argv[1].replace("-", "_")]()
    print(sys.argv[1], "agrees with its reference")
