"""Each op beside an equal one made of torch's own. The outcome is the same, or ours is an error."""

import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import reference
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

from kernsmith.ex import EXPERTS, ROUTING, Engine

pytestmark = pytest.mark.gpu
HALF = torch.float16


def torch_rope(qkv, *, given):
    heads = reference.rotated_heads({**given, "qkv": qkv.clone()}, torch.float32)
    qkv[:, : heads.shape[1]] = heads.to(qkv.dtype)
    return qkv


def torch_routing(logits):
    return logits.topk(2).values.softmax(-1)


def torch_experts(x, *, rest):
    w13, w2, weights, ids = rest
    gate, up = (w13[ids].float() * x[:, None, None].float()).sum(-1).chunk(2, -1)
    results = (w2[ids].float() * (torch.nn.functional.silu(gate) * up)[:, :, None]).sum(-1)
    return (results * weights[..., None]).sum(1).to(x.dtype)


@pytest.fixture(params=["rope", "routing", "experts"])
def pair(request, kernels):
    """Ours and torch's, as functions of one tensor, and a value for that."""
    if request.param == "routing":
        logits = torch.randn(6, 16, device="cuda")
        return (lambda x: kernels.moe_topk_softmax(x, 2)[0]), torch_routing, logits
    if request.param == "experts":
        x, *rest = reference.experts_inputs(6, 64, 4, 32, 2, HALF)
        return (lambda x: kernels.moe_experts(x, *rest)), partial(torch_experts, rest=rest), x
    given = reference.rope_inputs(6, (2, 1, 1), 64, 32, False, HALF, torch.float32)
    qkv, *rest = given.values()

    def ours(qkv):
        kernels.fused_qk_norm_rope(qkv, *rest)
        return qkv

    return ours, partial(torch_rope, given=given), qkv


def saved_before(op, x, *, saved=lambda x: x, written=lambda x: x):
    weight = torch.ones_like(saved(x), requires_grad=True)
    loss = (saved(x) * weight).sum()
    op(written(x))
    return torch.autograd.grad(loss, weight)[0]


def saved_after(op, x):
    out = op(x)
    weight = torch.ones_like(out, requires_grad=True)
    return torch.autograd.grad((out * weight).sum(), weight)[0]


def result_saved_and_made_again(op, x):
    out = op(x)
    weight = torch.ones_like(out, requires_grad=True)
    loss = (out * weight).sum()
    op(x)
    return torch.autograd.grad(loss, weight)[0]


def on_a_view(op, x):
    whole = torch.cat([x, x])
    return torch.cat([op(whole[len(x) :]).flatten().float(), whole.flatten().float()])


def leaf_under_no_grad(op, x):
    with torch.no_grad():
        out = op(x.requires_grad_())
    assert out.grad_fn is None
    return out


def saved_and_then_no_grad(op, x):
    return saved_before(torch.no_grad()(op), x)


def gradient(op, x):
    return torch.autograd.grad(op(x.requires_grad_() * 1).float().square().sum(), x)[0]


def gradient_of_a_views_base(op, x):
    whole = torch.cat([x.requires_grad_(), x])
    op(whole[: len(x)])
    return torch.autograd.grad(whole.float().square().sum(), x)[0]


def tangent(op, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(op(forward_ad.make_dual(x, torch.randn_like(x)))).tangent


def inference_tensor_outside_the_mode(op, x):
    with torch.inference_mode():
        x = x.clone()
    return op(x)


def on_another_stream(op, x):
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    late = torch.zeros_like(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(20_000_000)
        out = op(late.copy_(x))
    stream.synchronize()
    return out


def in_a_graph(op, x):
    given = torch.ones_like(x)
    op(given)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = op(given)
    given.copy_(x)
    graph.replay()
    return out.clone()


def counted(op, x):
    with FlopCounterMode(display=False):
        return op(x)


def compiled(op):
    torch.compiler.reset()
    return torch.compile(op)


def saved_within_compiled(op, x):
    def both(x, weight):
        loss = (x * weight).sum()
        op(x)
        return loss

    weight = torch.ones_like(x, requires_grad=True)
    return torch.autograd.grad(compiled(both)(x, weight), weight)[0]


# Inference is what the kernels are for, so ours may not fail in these where torch's works.
MUST_WORK = {
    "saved after": saved_after,
    "a view": on_a_view,
    "no_grad": leaf_under_no_grad,
    "inference_mode": lambda op, x: torch.inference_mode()(lambda: op(x.clone()))(),
    "a normal tensor in inference_mode": lambda op, x: torch.inference_mode()(op)(x),
    "an inference tensor outside": inference_tensor_outside_the_mode,
    "another stream": on_another_stream,
    "a graph": in_a_graph,
    "compiled": lambda op, x: compiled(lambda x: op(x * 2) * 3)(x),
    "compiled, on its input": lambda op, x: compiled(op)(x),
    "saved before": saved_before,
    "a view saved before": partial(saved_before, saved=lambda x: x[:2]),
    "saved before a view": partial(saved_before, written=lambda x: x.view(x.shape)),
    "saved before a detached one": partial(saved_before, written=torch.Tensor.detach),
    "saved before no_grad": saved_and_then_no_grad,
    "saved before inference_mode": lambda op, x: saved_before(torch.inference_mode()(op), x),
    "saved before a compiled call": lambda op, x: saved_before(compiled(op), x),
    "saved, and made again": result_saved_and_made_again,
    "a mode that only counts": counted,
    "a leaf": lambda op, x: op(x.requires_grad_()),
}
MAY_FAIL = {
    "a gradient": gradient,
    "a gradient through a view": gradient_of_a_views_base,
    "a compiled gradient": lambda op, x: gradient(compiled(op), x),
    "saved within a compiled call": saved_within_compiled,
    "a tangent": tangent,
    "jit.trace": lambda op, x: torch.jit.trace(lambda x: op(x * 1), x, check_trace=False)(-x),
    "make_fx": lambda op, x: make_fx(lambda x: op(x * 1))(x)(-x),
    "functionalize": lambda op, x: torch.func.functionalize(lambda x: op(x * 1))(x),
}


def outcome(situation, op, x):
    """The result and the input afterwards, or else the error."""
    x = x.clone()
    torch.manual_seed(1)
    try:
        return situation(op, x), x
    except RuntimeError as error:
        return error


@pytest.mark.parametrize("name", [*MUST_WORK, *MAY_FAIL])
def test_an_op_does_what_torchs_would(pair, name):
    *ops, x = pair
    ours, torchs = (outcome({**MUST_WORK, **MAY_FAIL}[name], op, x) for op in ops)
    if isinstance(ours, RuntimeError):
        assert isinstance(torchs, RuntimeError) or name in MAY_FAIL, ours
        return
    assert not isinstance(torchs, RuntimeError), torchs
    for got, want in zip(ours, torchs, strict=True):
        assert got.requires_grad == want.requires_grad
        assert reference.relative_error(got.detach(), want.detach().double()) < 4e-3


def test_engines_dispatch_tells_autograd_what_it_writes(folders):
    engine = Engine(folders["tuned"])
    logits = torch.randn(4, 8, device="cuda")
    ids = torch.zeros(4, 2, device="cuda", dtype=torch.int32)
    weights = torch.ones(4, 2, device="cuda")
    for saved in (weights, ids):
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            scale = torch.ones(4, 2, device="cuda", requires_grad=True)
            loss = (saved * scale).sum()
            engine.dispatch(ROUTING, weights, logits, [ids], [4, 8, 2])
            loss.backward()


def kernel_names(call):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        result = call()
        torch.cuda.synchronize()
    return result, [event.name for event in profile.events() if "kernsmith::" in event.name]


LARGE = (16384, 2048, 16, 256, 8, torch.bfloat16)  # Its scratch is 576 MiB.


@pytest.fixture
def leaving_free():
    """Have torch's allocator hold all of the GPU's memory but so many MiB, as in a server."""

    def hold(mib):
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        torch.empty(torch.cuda.mem_get_info()[0] - (mib << 20), dtype=torch.uint8, device="cuda")

    yield hold
    torch.cuda.empty_cache()


def test_the_experts_stay_fast_when_torchs_allocator_holds_the_memory(folders, leaving_free):
    engine = Engine(folders["tuned"])
    inputs = reference.experts_inputs(*LARGE)
    want, usual = kernel_names(lambda: engine.moe_experts(*inputs))
    leaving_free(200)
    got, names = kernel_names(lambda: engine.moe_experts(*inputs))
    assert names == usual and len(names) == 4 and torch.equal(got, want)


def as_an_old_program(engine, out, inputs, more=(), scratch_size=()):
    """Call factor 2 as C does. A sixth entry of `aux` keeps Engine from adding a scratch."""
    x, *rest = inputs
    dims = [*x.shape, *rest[1].shape[::2], rest[3].shape[1], 1]
    engine.dispatch(EXPERTS, out, x, [None, *rest, *(more or [None])], [*dims, *scratch_size])
    return out


def test_the_factors_own_scratch_gives_way_to_batches_and_then_to_an_error(folders, leaving_free):
    engine = Engine(folders["tuned"])
    inputs = reference.experts_inputs(*LARGE)
    want = engine.moe_experts(*inputs)
    out = torch.zeros_like(want)
    kernel_names(lambda: None)
    leaving_free(16)
    with pytest.raises(RuntimeError, match=r"out of memory: it needs at least \d+ bytes"):
        as_an_old_program(engine, out, inputs)
    assert not out.any()
    leaving_free(300)
    _, names = kernel_names(lambda: as_an_old_program(engine, out, inputs))
    assert len(names) > 4 and not any("whole_token" in name for name in names)
    assert reference.relative_error(out, want.double()) < 4e-3


@pytest.mark.parametrize("size", [1 << 24, 1 << 18, 5000, 64])
@pytest.mark.parametrize("wide_ids", [0, 1])
def test_a_callers_scratch_of_any_size_gives_the_result_or_an_error(folders, size, wide_ids):
    engine = Engine(folders["tuned"])
    *inputs, ids = reference.experts_inputs(777, 264, 9, 136, 3, torch.bfloat16)
    inputs.append(ids.long() if wide_ids else ids)
    memory = torch.full((size + 4096,), 7, dtype=torch.uint8, device="cuda")
    call = partial(
        as_an_old_program, engine, torch.zeros_like(inputs[0]), inputs, [memory], [wide_ids, size]
    )
    if size == 64:
        with pytest.raises(RuntimeError, match="scratch is too small"):
            call()
    else:
        assert reference.relative_error(call(), reference.experts(*inputs)) < 8e-3
    assert (memory[size:] == 7).all()


AFTER_AN_ILLEGAL_ACCESS = """
import sys, torch, built, reference
from kernsmith.ex import ROUTING, Engine
engine, rope = Engine(sys.argv[1]), built.load_rope(sys.argv[1])
given = reference.rope_inputs(4, (2, 1, 1), 64, 64, False, torch.float16, torch.float32)
logits = torch.randn(4, 8, device="cuda")
weights, ids = engine.moe_topk_softmax(logits, 2)
engine.dispatch(ROUTING, weights, logits, [ids], [2_000_000_000, 8, 2])
for call in (torch.cuda.synchronize, lambda: rope(**given),
             lambda: engine.dispatch(ROUTING, weights, logits, [ids], [4, 8, 2])):
    try:
        call()
    except RuntimeError as error:
        print(str(error).splitlines()[0])
"""


def test_an_earlier_illegal_access_is_reported_in_cudas_words(folders):
    command = [sys.executable, "-c", AFTER_AN_ILLEGAL_ACCESS, folders["tuned"]]
    said = subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, text=True)
    assert said.stdout.count("illegal memory access") == 3, said.stdout + said.stderr
    assert "arch" not in said.stdout


def test_the_c_example_gives_right_results(folders, tmp_path):
    source = Path(__file__).parents[2] / "examples/ex-from-c/moe.c"
    for out in folders.values():
        flags = [f"-I{out}", f"-L{out}", f"-Wl,-rpath,{out}", "-lex_registry", "-ldl", "-lm"]
        subprocess.run(["cc", source, *flags, "-o", tmp_path / "moe"], check=True)
        assert "relative error is 0.00" in subprocess.check_output(
            [tmp_path / "moe", out], text=True
        )
