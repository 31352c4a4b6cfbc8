"""Each kernel against a float64 reference."""

import pytest
import reference
import torch
from reference import relative_error, tolerance

pytestmark = pytest.mark.gpu
HALVES = [torch.float16, torch.bfloat16]


@pytest.mark.parametrize("tokens", [0, 1, 37, 2051])
@pytest.mark.parametrize(
    ("experts", "top_k"),
    [(1, 1), (8, 2), (17, 17), (60, 4), (64, 32), (128, 9), (256, 8), (384, 8), (1024, 32)],
)
def test_routing_agrees_with_the_reference(kernels, tokens, experts, top_k):
    logits = torch.randn(tokens, experts, device="cuda") * 3
    logits[::2] = logits[::2].round()  # Ties, among them 0 against -0.
    weights, ids = kernels.moe_topk_softmax(logits, top_k)
    want_weights, want_ids = reference.routing(logits + 0.0, top_k)
    assert torch.equal(ids, want_ids)
    assert relative_error(weights, want_weights) < tolerance(torch.float32)


@pytest.mark.parametrize("dtype", [*HALVES, torch.float32])
@pytest.mark.parametrize("tokens", [3, 9001])
@pytest.mark.parametrize(
    ("experts", "top_k"), [(8, 2), (16, 1), (60, 4), (64, 8), (128, 6), (256, 8), (512, 10)]
)
def test_routing_tells_apart_logits_that_differ_in_one_bit(kernels, tokens, experts, top_k, dtype):
    logits = torch.randn(tokens, experts, device="cuda").to(dtype)
    steps = torch.randint_like(logits[::3], -20, 20)
    logits[::3] = (1 + steps * torch.finfo(dtype).eps) * logits[::3, :1].sign()
    weights, ids = kernels.moe_topk_softmax(logits, top_k)
    want_weights, want_ids = reference.routing(logits.float() + 0.0, top_k)
    assert torch.equal(ids, want_ids)
    assert relative_error(weights, want_weights) < tolerance(torch.float32)


@pytest.mark.parametrize("tokens", [8, 9000])
@pytest.mark.parametrize("top_k", [4, 12])
@pytest.mark.parametrize("experts", [50, 64])
@pytest.mark.parametrize("poison", [float("nan"), float("-inf"), float("inf")])
def test_routing_ids_stay_distinct_and_in_range(kernels, tokens, experts, top_k, poison):
    logits = torch.randn(tokens, experts, device="cuda")
    logits[torch.rand_like(logits) < 0.9] = poison
    logits[0] = poison
    weights, ids = kernels.moe_topk_softmax(logits, top_k)
    assert ids.min() >= 0 and ids.max() < experts
    assert (ids.sort().values.diff() > 0).all()
    assert torch.allclose(weights.sum(-1), torch.ones(tokens, device="cuda"))


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(
    "shape",  # T, H, E, I, K
    [
        (0, 64, 4, 32, 2),
        (1, 8, 1, 8, 1),
        (5, 8, 1, 8, 1),
        (1, 2048, 16, 768, 8),
        (3, 264, 64, 136, 3),
        (33, 72, 5, 200, 3),
        (129, 520, 7, 328, 2),
        (150, 256, 2, 128, 2),
        (140, 128, 1, 64, 1),
        (777, 392, 9, 264, 4),
        (3000, 256, 300, 128, 6),
        (7, 8200, 3, 2056, 2),
    ],
)
def test_experts_agree_with_the_reference(kernels, shape, dtype):
    inputs = reference.experts_inputs(*shape, dtype, skew=1.0)
    torch.full_like(inputs[0], float("nan"))  # The allocator hands this memory to the output.
    out = kernels.moe_experts(*inputs)
    assert out.shape == inputs[0].shape
    assert relative_error(out, reference.experts(*inputs)) < tolerance(dtype)
    assert torch.equal(out, kernels.moe_experts(*inputs))
    assert torch.equal(out, kernels.moe_experts(*inputs[:4], inputs[4].long()))


@pytest.mark.parametrize("tokens", [1, 90])
def test_experts_skip_ids_out_of_range(kernels, tokens):
    inputs = reference.experts_inputs(tokens, 128, 6, 64, 4, torch.float16)
    inputs[4][:, 0], inputs[4][:, 2] = -1, 6
    out = kernels.moe_experts(*inputs)
    assert relative_error(out, reference.experts(*inputs)) < 1e-3
    wide = inputs[4].long()
    wide[:, 2] = 2**32 + 1  # Not expert 1.
    assert torch.equal(out, kernels.moe_experts(*inputs[:4], wide))


def check_rope(kernels, given, rows=slice(None)):
    qkv = given["qkv"]
    part = {**given, "qkv": qkv[rows].clone(), "position_ids": given["position_ids"][rows]}
    want = reference.rotated_heads(part)
    kernels.fused_qk_norm_rope(**given)
    assert relative_error(qkv[rows, : want.shape[1]], want) < tolerance(qkv.dtype) / 2
    assert torch.equal(qkv[rows, want.shape[1] :], part["qkv"][:, want.shape[1] :])


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("cache_dtype", [*HALVES, torch.float32])
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("head_dim", [64, 128, 256])
def test_rope_agrees_with_the_reference(kernels, head_dim, interleaved, cache_dtype, dtype):
    for rotary in (head_dim, head_dim // 2, 48, 22, 2, 0):
        for tokens, heads in ((0, (4, 2, 2)), (1, (32, 8, 8)), (37, (7, 1, 3)), (5, (0, 3, 0))):
            shape = (tokens, heads, head_dim, rotary, interleaved, dtype, cache_dtype)
            check_rope(kernels, reference.rope_inputs(*shape))


@pytest.mark.parametrize("offset", [0, 1])
def test_rope_on_a_slice_of_wider_rows_is_right(kernels, offset):
    given = reference.rope_inputs(9, (4, 2, 2), 64, 64, False, torch.float16, torch.float32)
    wide = torch.randn(9, 600, device="cuda", dtype=torch.float16)
    before = wide.clone()
    check_rope(kernels, {**given, "qkv": wide[:, offset : offset + 512]})
    assert torch.equal(wide[:, offset + 512 :], before[:, offset + 512 :])


def test_rope_leaves_a_token_whose_position_is_outside_the_cache(kernels):
    given = reference.rope_inputs(4, (4, 2, 2), 64, 64, False, torch.float16, torch.float32)
    given["position_ids"][1:3] = torch.tensor([-1, 4096])
    before = given["qkv"].clone()
    check_rope(kernels, given, rows=[0, 3])
    assert torch.equal(given["qkv"][1:3], before[1:3])


def test_indices_past_two_to_the_31_are_right(kernels):
    tail = slice(-3, None)
    shape = (360_000, (32, 8, 8), 128, 128, False, torch.bfloat16, torch.float32)
    check_rope(kernels, reference.rope_inputs(*shape), tail)

    logits = torch.randn(2_100_000, 1024, device="cuda")
    _, ids = kernels.moe_topk_softmax(logits, 2)
    assert torch.equal(ids[tail], reference.routing(logits[tail], 2)[1])

    for tokens, hidden, experts, inner in (
        (530_000, 4096, 2, 8),
        (1, 4096, 530, 1024),
        (9, 4096, 530, 1024),
    ):
        x, w13, w2, weights, ids = reference.experts_inputs(
            tokens, hidden, experts, inner, 2, torch.bfloat16
        )
        ids[-1, 0] = experts - 1
        want = reference.experts(x[tail], w13, w2, weights[tail], ids[tail])
        assert relative_error(kernels.moe_experts(x, w13, w2, weights, ids)[tail], want) < 8e-3


@pytest.mark.parametrize("tokens", [1, 200])
def test_graphs_replay_side_by_side_on_two_streams(kernels, tokens):
    def layer(given, x, w13, w2, logits):
        kernels.fused_qk_norm_rope(**given)
        return kernels.moe_experts(x, w13, w2, *kernels.moe_topk_softmax(logits, 4))

    cases = []
    for _ in range(2):
        x, w13, w2, *_ = reference.experts_inputs(tokens, 512, 16, 256, 4, torch.bfloat16)
        given = reference.rope_inputs(tokens, (4, 2, 2), 64, 64, True, x.dtype, x.dtype)
        inputs = (given, x, w13, w2, torch.randn(tokens, 16, device="cuda"))
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):  # Capture fails if a kernel waits for the GPU.
            out = layer(*inputs)
        x.normal_()
        cases.append((torch.cuda.Stream(), graph, inputs, out))
    torch.cuda.synchronize()
    eager = []
    for _ in range(10):
        for stream, graph, inputs, out in cases:
            with torch.cuda.stream(stream):
                graph.replay()
                eager.append((layer(*inputs), out))
    torch.cuda.synchronize()
    assert all(torch.equal(direct, replayed) for direct, replayed in eager)
    for _, _, (_, x, w13, w2, logits), out in cases:
        want = reference.experts(x, w13, w2, *reference.routing(logits, 4))
        assert relative_error(out, want) < tolerance(x.dtype)
