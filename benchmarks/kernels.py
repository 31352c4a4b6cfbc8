"""Check each kernel against float64, then time it beside torch and this card's floor.

Each time is the median over replays of a CUDA graph that calls the function once on each of
several input sets, with L2 emptied before every replay.
"""

from __future__ import annotations

import argparse
import json
import logging
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from kernsmith.ex import Engine

sys.path.append(str(Path(__file__).parents[1] / "tests/gpu"))
import built
import reference

BF16, FP16 = torch.bfloat16, torch.float16
# Heads, head size, rotary size, interleaved, dtype, and the token counts.
ROPE = {
    "Qwen3-8B": ((32, 8, 8), 128, 128, False, BF16, (1, 256, 32768)),
    "Gemma-3-12B": ((16, 8, 8), 256, 256, False, BF16, (1, 32768)),
    "GLM-4.5 fp16": ((96, 8, 8), 128, 64, False, FP16, (256, 8192)),
    "14/2/2 of 64, interleaved": ((14, 2, 2), 64, 64, True, FP16, (32768,)),
}
# E, K, and the token counts.
ROUTING = {
    "OLMoE": (64, 8, (1, 32768)),
    "E 256": (256, 8, (1, 32768)),
    "Qwen3-30B-A3B": (128, 8, (256, 32768)),
    "Mixtral-8x7B": (8, 2, (32768,)),
    "Qwen3-Next": (512, 10, (32768,)),
}
# H, E, I, K, dtype, skew, and the token counts.
EXPERTS = {
    "Qwen3-30B-A3B": (2048, 128, 768, 8, BF16, 0, (1, 4, 16, 256, 4096)),
    "Qwen3-30B-A3B skewed": (2048, 128, 768, 8, BF16, 1, (256, 4096)),
    "Mixtral-8x7B": (4096, 8, 14336, 2, BF16, 0, (1, 16, 256, 4096)),
    "DeepSeek-V2-Lite": (2048, 64, 1408, 6, BF16, 0, (1, 4, 256, 4096)),
    "OLMoE fp16": (2048, 64, 1024, 8, FP16, 0, (1, 256, 4096)),
}


@dataclass
class Case:
    kernel: str
    model: str
    tokens: int
    inputs: list[tuple[Any, ...]]
    ours: Callable[..., Any]
    eager: Callable[..., Any]
    best: Callable[..., Any]  # Timed as it is and under torch.compile.
    error: float
    bytes: float
    operations: float = 0


def microseconds(
    function: Callable[..., Any], inputs: Sequence[tuple[Any, ...]], graph: bool = True
) -> float:
    def call_all() -> None:
        for arguments in inputs:
            function(*arguments)

    call_all()
    replay = call_all
    if graph:
        captured = torch.cuda.CUDAGraph()
        with torch.cuda.graph(captured):
            call_all()
        replay = captured.replay
        time.sleep(0.15)  # Capture frees torch's cache, and for a moment after, memory is slower.
    evict = torch.ones(1 << 26, device="cuda")
    times = []
    for _ in range(15 if graph else 3):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        evict.sum()
        start.record()
        replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1000 / len(inputs))
    return statistics.median(times)


def waits_for_gpu(function: Callable[..., Any], arguments: tuple[Any, ...]) -> bool:
    """Such a function can't be captured, and is timed as it runs."""
    function(*arguments)
    torch.cuda.set_sync_debug_mode("error")
    try:
        function(*arguments)
    except RuntimeError:
        return True
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return False


def ceilings() -> tuple[float, float]:
    """Bytes and operations in a microsecond: the best streaming kernel, and a large product."""
    data = torch.randn(1 << 29, device="cuda")
    square = torch.randn(8192, 8192, device="cuda", dtype=BF16)
    copy = 2 * data.nbytes / microseconds(torch.clone, [(data,)])
    read = data.nbytes / microseconds(torch.sum, [(data,)])
    return max(copy, read), 2 * 8192**3 / microseconds(torch.mm, [(square, square)] * 4)


def input_sets(tokens: int) -> range:
    return range(32 if tokens <= 16 else 8 if tokens <= 256 else 4)


def rope_cases(rope: Callable[..., None]) -> Iterator[Case]:
    def in_torch(given: dict[str, Any]) -> None:
        heads = reference.rotated_heads(given, torch.float32)
        given["qkv"][:, : heads.shape[1]] = heads

    for model, (heads, size, rotary, interleaved, dtype, counts) in ROPE.items():
        for tokens in counts:
            shape = (tokens, heads, size, rotary, interleaved, dtype, dtype)
            sets = [(reference.rope_inputs(*shape),) for _ in input_sets(tokens)]
            want = reference.rotated_heads(first := sets[0][0])
            rope(**first)
            error = reference.relative_error(first["qkv"][:, : want.shape[1]], want)
            assert error < reference.tolerance(dtype), (model, tokens, error)
            moved = want.numel() * 2 * 2
            yield Case(
                "QK-norm + RoPE",
                model,
                tokens,
                sets,
                lambda given: rope(**given),
                in_torch,
                in_torch,
                error,
                moved,
            )


def routing_cases(engine: Engine) -> Iterator[Case]:
    def plain(logits: torch.Tensor, top_k: int) -> Any:
        weights, ids = logits.softmax(-1).topk(top_k)
        return weights / weights.sum(-1, keepdim=True), ids.int()

    def top_first(logits: torch.Tensor, top_k: int) -> Any:
        largest, ids = logits.topk(top_k)
        return largest.softmax(-1), ids.int()

    for model, (experts, top_k, counts) in ROUTING.items():
        for tokens in counts:
            sets = [(torch.randn(tokens, experts, device="cuda"), top_k) for _ in range(32)]
            (weights, ids), want = engine.moe_topk_softmax(*sets[0]), reference.routing(*sets[0])
            error = reference.relative_error(weights, want[0])
            assert torch.equal(ids, want[1]) and error < 1e-6, (model, tokens, error)
            moved = tokens * (experts + 2 * top_k) * 4
            yield Case(
                "Routing",
                model,
                tokens,
                sets,
                engine.moe_topk_softmax,
                plain,
                top_first,
                error,
                moved,
            )


def grouped_experts(x: Any, w13: Any, w2: Any, weights: Any, ids: Any) -> Any:
    sorted_ids, order = ids.flatten().sort()
    experts = torch.arange(len(w13), device="cuda", dtype=torch.int32)
    ends = torch.searchsorted(sorted_ids, experts, right=True, out_int32=True)
    gate, up = torch._grouped_mm(x[order // ids.shape[1]], w13.mT, ends).chunk(2, -1)
    results = torch._grouped_mm(torch.nn.functional.silu(gate) * up, w2.mT, ends)
    back = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device="cuda"))
    return (results[back].unflatten(0, ids.shape) * weights[..., None].to(x.dtype)).sum(1)


def experts_cases(engine: Engine) -> Iterator[Case]:
    def loop(*inputs: Any) -> Any:
        return reference.experts(*inputs, dtype=inputs[0].dtype)

    for model, (hidden, experts, inner, top_k, dtype, skew, counts) in EXPERTS.items():
        matrices = reference.expert_weights(hidden, experts, inner, dtype)
        for tokens in counts:
            sets = [
                (
                    torch.randn(tokens, hidden, device="cuda", dtype=dtype),
                    *matrices,
                    *reference.random_routing(tokens, experts, top_k, skew),
                )
                for _ in input_sets(tokens)
            ]
            want = reference.experts(*sets[0])
            error = reference.relative_error(engine.moe_experts(*sets[0]), want)
            assert error < reference.tolerance(dtype), (model, tokens, error)
            used = statistics.mean(len(each[4].unique()) for each in sets)
            moved = (used * 3 * inner + 2 * tokens) * hidden * 2
            operations = tokens * top_k * 6 * inner * hidden
            yield Case(
                "Experts",
                model,
                tokens,
                sets,
                engine.moe_experts,
                loop,
                grouped_experts,
                error,
                moved,
                operations,
            )


def time_torch(case: Case) -> tuple[float, float]:
    """torch eager, and the fastest of torch's versions."""

    def timed(function: Callable[..., Any]) -> float:
        if waits_for_gpu(function, case.inputs[0]):
            return microseconds(function, case.inputs[:2], graph=False)
        return microseconds(function, case.inputs)

    times = [timed(case.eager), timed(case.best)]
    torch.compiler.reset()
    try:
        times.append(timed(torch.compile(case.best, dynamic=False, fullgraph=True)))
    except torch._dynamo.exc.TorchDynamoException as error:
        print(f"{case.model}: torch.compile refuses it: {str(error)[:80]!r}", file=sys.stderr)
    return times[0], min(times)


def profile(case: Case) -> str:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as recorded:
        for arguments in case.inputs:
            case.ours(*arguments)
        torch.cuda.synchronize()
    # Launches overlap, so these add up to more than the whole.
    kernels = [event for event in recorded.events() if "kernsmith::" in event.name]
    kernels.sort(key=lambda event: event.time_range.start)
    last_call = kernels[-(len(kernels) // len(case.inputs)) :]
    return " + ".join(f"{event.device_time:.1f}" for event in last_call)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="Only the cases whose name holds this")
    parser.add_argument("--no-torch", action="store_true", help="Time only kernsmith's kernels")
    parser.add_argument("--profile", action="store_true", help="Also time each launch")
    parser.add_argument("--json", type=Path, help="Write the rows here too")
    flags = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("error: this benchmark needs a GPU that torch can use")
    logging.getLogger("torch._subclasses.fake_tensor").disabled = True  # We report refusals.
    with tempfile.TemporaryDirectory() as folder:
        engine, rope = Engine(built.build(folder)), built.load_rope(folder)
    bandwidth, rate = ceilings()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}:", end=" ")
    print(f"{bandwidth / 1e6:.2f} TB/s, {rate / 1e6:.0f} TFLOP/s. Times in microseconds.")
    print(
        "| Kernel | Shape | T | Ours | Eager | Best torch | Floor | Torch / ours | Ours / floor |"
    )
    print("|---|---|" + "--:|" * 7)
    rows = []
    for cases in (rope_cases(rope), routing_cases(engine), experts_cases(engine)):
        for case in cases:
            if flags.only not in f"{case.kernel} {case.model}":
                continue
            ours = microseconds(case.ours, case.inputs)
            eager, best = (float("nan"),) * 2 if flags.no_torch else time_torch(case)
            floor = max(case.bytes / bandwidth, case.operations / rate)
            over_floor = f"{ours / floor:.2f}" if floor > 1 else "launch"
            print(
                f"| {case.kernel} | {case.model} | {case.tokens} | {ours:.1f} | {eager:.0f} | "
                f"{best:.1f} | {floor:.1f} | {best / ours:.2f} | {over_floor} |",
                *([profile(case)] if flags.profile else []),
                flush=True,
            )
            names = {"kernel": case.kernel, "model": case.model, "tokens": case.tokens}
            rows.append(
                {
                    **names,
                    "ours": ours,
                    "eager": eager,
                    "best": best,
                    "floor": floor,
                    "error": case.error,
                }
            )
    if flags.json:
        flags.json.write_text(json.dumps(rows, indent=1))


if __name__ == "__main__":
    main()
