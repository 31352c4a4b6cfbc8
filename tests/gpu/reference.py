"""Random inputs for the three kernels, and what they should compute, in any precision."""

import torch


def relative_error(got, want):
    return ((got.double() - want).norm() / want.norm().clamp_min(1e-30)).item()


def tolerance(dtype):
    """For the relative error of a whole result: a few roundings to `dtype`."""
    return {torch.float32: 1e-6, torch.float16: 1e-3, torch.bfloat16: 8e-3}[dtype]


def routing(logits, top_k):
    shares = logits.double().softmax(-1)
    ids = logits.sort(dim=-1, descending=True, stable=True).indices[:, :top_k]
    weights = shares.gather(-1, ids)
    return weights / weights.sum(-1, keepdim=True), ids.int()


def random_routing(tokens, experts, top_k, skew=0.0):
    """With `skew`, an expert's popularity falls as that power of its rank."""
    bias = -skew * torch.arange(1, experts + 1, device="cuda").log()
    gumbel = -torch.empty(tokens, experts, device="cuda").exponential_().log()
    ids = (gumbel + bias).topk(top_k).indices.int()
    return torch.randn(tokens, top_k, device="cuda").softmax(-1), ids


def expert_weights(hidden, experts, inner, dtype):
    w13 = torch.randn(experts, 2 * inner, hidden, device="cuda", dtype=dtype).mul_(hidden**-0.5)
    w2 = torch.randn(experts, hidden, inner, device="cuda", dtype=dtype).mul_(inner**-0.5)
    return w13, w2


def experts_inputs(tokens, hidden, experts, inner, top_k, dtype, skew=0.0):
    x = torch.randn(tokens, hidden, device="cuda", dtype=dtype)
    matrices = expert_weights(hidden, experts, inner, dtype)
    return x, *matrices, *random_routing(tokens, experts, top_k, skew)


def experts(x, w13, w2, weights, ids, dtype=torch.float64):
    out = torch.zeros_like(x, dtype=dtype)
    for expert in range(len(w13)):
        tokens, slots = (ids == expert).nonzero(as_tuple=True)
        if len(tokens):
            gate, up = (x[tokens].to(dtype) @ w13[expert].to(dtype).T).chunk(2, -1)
            result = (torch.nn.functional.silu(gate) * up) @ w2[expert].to(dtype).T
            out.index_add_(0, tokens, result * weights[tokens, slots, None].to(dtype))
    return out


def rope_inputs(tokens, heads, head_dim, rotary, interleaved, dtype, cache_dtype, positions=4096):
    angles = torch.rand(positions, rotary // 2, device="cuda") * 6.283
    return {
        "qkv": torch.randn(tokens, sum(heads) * head_dim, device="cuda", dtype=dtype),
        "num_heads_q": heads[0],
        "num_heads_k": heads[1],
        "num_heads_v": heads[2],
        "head_dim": head_dim,
        "eps": 1e-6,
        "q_weight": (torch.rand(head_dim, device="cuda") + 0.5).to(dtype),
        "k_weight": (torch.rand(head_dim, device="cuda") + 0.5).to(dtype),
        "cos_sin_cache": torch.cat([angles.cos(), angles.sin()], -1).to(cache_dtype),
        "interleaved": interleaved,
        "position_ids": torch.randint(positions, (tokens,), device="cuda"),
    }


def rotated_heads(given, dtype=torch.float64):
    """The new Q and K heads, flat as in qkv."""
    q, k, size = given["num_heads_q"], given["num_heads_k"], given["head_dim"]
    x = given["qkv"][:, : (q + k) * size].unflatten(1, (q + k, size)).to(dtype)
    weight = torch.cat([given["q_weight"].expand(q, size), given["k_weight"].expand(k, size)])
    x = x * (x.square().mean(-1, keepdim=True) + given["eps"]).rsqrt() * weight.to(dtype)
    half = given["cos_sin_cache"].shape[1] // 2
    angles = given["cos_sin_cache"][given["position_ids"], None].to(dtype)
    cos, sin = angles[..., :half], angles[..., half:]
    if given["interleaved"]:
        a, b = x[..., 0 : 2 * half : 2], x[..., 1 : 2 * half : 2]
        turned = torch.stack([a * cos - b * sin, b * cos + a * sin], -1).flatten(-2)
    else:
        a, b = x[..., :half], x[..., half : 2 * half]
        turned = torch.cat([a * cos - b * sin, b * cos + a * sin], -1)
    return torch.cat([turned, x[..., 2 * half :]], -1).flatten(1)
