"""Check each kernel against float64, then time it beside torch, vLLM and this card's floor.

Each time is the median over replays of a CUDA graph that calls the function once on each of
several input sets, with L2 emptied before every replay. The replays follow one another without a
pause, and those of the first 0.2 s are left out: by then the card runs as it does in a server.
"""

from __future__ import annotations

import argparse
import importlib.util
import json
import logging
import statistics
import sys
import tempfile
import time
import timeit
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch

from kernsmith.ex import Engine

sys.path += [str(Path(__file__).parents[1] / folder) for folder in ("tests", "tests/gpu")]
import built
import reference
import support
import upstreams
import vllm_peer

WARM_UP = 0.2
BF16, FP16 = torch.bfloat16, torch.float16
# Heads, head size, rotary size, interleaved, dtype, and the token counts.
ROPE = {
    "Qwen3-8B": ((32, 8, 8), 128, 128, False, BF16, (1, 16, 256, 4096, 32768)),
    "Gemma-3-12B": ((16, 8, 8), 256, 256, False, BF16, (32768,)),
    "GLM-4.5 fp16": ((96, 8, 8), 128, 64, False, FP16, (8192,)),
    "14/2/2 of 64, interleaved": ((14, 2, 2), 64, 64, True, FP16, (32768,)),
}
# E, K, and the token counts.
ROUTING = {
    "OLMoE": (64, 8, (32768,)),
    "E 256": (256, 8, (1, 32768)),
    "Qwen3-30B-A3B": (128, 8, (1, 256, 4096, 32768)),
    "Mixtral-8x7B": (8, 2, (32768,)),
    "Qwen3-Next": (512, 10, (32768,)),
}
# H, E, I, K, dtype, skew, and the token counts.
EXPERTS = {
    "Qwen3-30B-A3B": (2048, 128, 768, 8, BF16, 0, (1, 16, 256, 4096, 16384)),
    "Qwen3-30B-A3B skewed": (2048, 128, 768, 8, BF16, 1, (4096,)),
    "Mixtral-8x7B": (4096, 8, 14336, 2, BF16, 0, (1, 16, 256, 4096, 16384)),
    "DeepSeek-V2-Lite": (2048, 64, 1408, 6, BF16, 0, (4, 64, 4096)),
    "OLMoE fp16": (2048, 64, 1024, 8, FP16, 0, (256,)),
}


@dataclass
class Case:
    kernel: str
    model: str
    tokens: int
    inputs: list[tuple[Any, ...]]
    ours: Callable[..., Any]
    peer: Callable[..., Any]
    eager: Callable[..., Any]
    best: Callable[..., Any]  # Timed as it is and under torch.compile.
    error: float
    bytes: float
    operations: float = 0
    other_gpus: Callable[..., Any] | None = None  # As built for 8.0+PTX.


class Release:
    """An earlier kernsmith's kernels, with the interface of the other peer."""

    def __init__(self, tree: Path, folder: Path) -> None:
        built.build(folder, root=tree)
        spec = importlib.util.spec_from_file_location("released_ex", tree / "src/kernsmith/ex.py")
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        engine = module.Engine(folder)
        rope = built.load_rope(folder)
        self.rope = lambda given: rope(**given)
        self.routing = engine.moe_topk_softmax
        self.experts = engine.moe_experts


Peer = vllm_peer.Peer | Release


def replayer(
    function: Callable[..., Any], inputs: Sequence[tuple[Any, ...]], graph: bool = True
) -> Callable[[], None]:
    """Return what calls the function once on each set of inputs."""

    def call_all() -> None:
        for arguments in inputs:
            function(*arguments)

    call_all()
    if not graph:
        return call_all
    captured = torch.cuda.CUDAGraph()
    with torch.cuda.graph(captured):
        call_all()
    return captured.replay


def in_turns(replays: Sequence[Callable[[], None]], rounds: int, warm_up: float) -> list[float]:
    """Return the median time of each, in microseconds."""
    evict = torch.ones(1 << 26, device="cuda")
    began = time.monotonic()
    spans: list[list[Any]] = [[] for _ in replays]
    while len(spans[0]) < rounds:
        is_warm = time.monotonic() - began >= warm_up
        for replay, own in zip(replays, spans, strict=True):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            evict.sum()
            start.record()
            replay()
            end.record()
            start.synchronize()  # The next replay is queued while this one runs.
            if is_warm:
                own.append((start, end))
    torch.cuda.synchronize()
    return [
        statistics.median(start.elapsed_time(end) for start, end in own) * 1000 for own in spans
    ]


def microseconds(
    function: Callable[..., Any], inputs: Sequence[tuple[Any, ...]], graph: bool = True
) -> float:
    [total] = in_turns(
        [replayer(function, inputs, graph)], 9 if graph else 3, WARM_UP if graph else 0
    )
    return total / len(inputs)


def call_costs(engine: Engine, rope: Callable[..., None], package: Any) -> None:
    """What Python pays for a call outside a graph, on inputs so small that the GPU keeps up."""
    logits = torch.randn(1, 64, device="cuda")
    given = tuple(reference.rope_inputs(1, (32, 8, 8), 128, 128, False, BF16, BF16).values())
    calls = {
        "torch.neg": (torch.neg, (logits,)),
        "xllm's RoPE": (rope, given),
        "The wheel's RoPE": (package.fused_qk_norm_rope, given),
        "The wheel's routing": (package.moe_topk_softmax, (logits, 8)),
        "Engine's routing": (engine.moe_topk_softmax, (logits, 8)),
    }
    seconds: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(15):
        for name, (function, arguments) in calls.items():
            torch.cuda.synchronize()
            seconds[name].append(timeit.timeit(partial(function, *arguments), number=500) / 500)
    for name, each in seconds.items():
        cost, unit = statistics.median(each), statistics.median(seconds["torch.neg"])
        print(f"{name}: {cost * 1e6:.1f} us, {cost / unit:.2f}x")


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


def rope_cases(rope: Callable[..., None], peer: Peer) -> Iterator[Case]:
    def in_torch(given: dict[str, Any]) -> None:
        heads = reference.rotated_heads(given, torch.float32)
        given["qkv"][:, : heads.shape[1]] = heads

    for model, (heads, size, rotary, interleaved, dtype, counts) in ROPE.items():
        for tokens in counts:
            shape = (tokens, heads, size, rotary, interleaved, dtype, dtype)
            sets = [(reference.rope_inputs(*shape),) for _ in input_sets(tokens)]
            want = reference.rotated_heads(first := sets[0][0])
            rope(**first)
            peers = reference.rotated_heads(second := sets[1][0])
            peer.rope(second)
            assert reference.relative_error(second["qkv"][:, : want.shape[1]], peers) < 0.02
            error = reference.relative_error(first["qkv"][:, : want.shape[1]], want)
            assert error < reference.tolerance(dtype), (model, tokens, error)
            moved = want.numel() * 2 * 2
            yield Case(
                "QK-norm + RoPE",
                model,
                tokens,
                sets,
                lambda given: rope(**given),
                peer.rope,
                in_torch,
                in_torch,
                error,
                moved,
            )


def routing_cases(engine: Engine, peer: Peer) -> Iterator[Case]:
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
            assert reference.relative_error(peer.routing(*sets[0])[0], want[0]) < 1e-5
            moved = tokens * (experts + 2 * top_k) * 4
            yield Case(
                "Routing",
                model,
                tokens,
                sets,
                engine.moe_topk_softmax,
                peer.routing,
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


def experts_cases(engine: Engine, other_gpus: Engine, peer: Peer) -> Iterator[Case]:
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
            for each in (other_gpus.moe_experts, peer.experts):
                assert reference.relative_error(each(*sets[0]), want) < 0.02, each
            used = statistics.mean(len(each[4].unique()) for each in sets)
            moved = (used * 3 * inner + 2 * tokens) * hidden * 2
            operations = tokens * top_k * 6 * inner * hidden
            yield Case(
                "Experts",
                model,
                tokens,
                sets,
                engine.moe_experts,
                peer.experts,
                loop,
                grouped_experts,
                error,
                moved,
                operations,
                other_gpus.moe_experts,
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
    parser.add_argument("--no-torch", action="store_true", help="Don't time torch's versions")
    parser.add_argument("--profile", action="store_true", help="Also time each launch")
    parser.add_argument("--vllm", type=Path, help="vLLM's unpacked sdist, instead of a download")
    parser.add_argument("--beside", help="Compare with this commit or checkout of ours, not vLLM")
    parser.add_argument("--json", type=Path, help="Write the rows here too")
    flags = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("error: this benchmark needs a GPU that torch can use")
    logging.getLogger("torch._subclasses.fake_tensor").disabled = True  # We report refusals.
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor() as pool:
        folder = Path(scratch)
        package = pool.submit(built.package, folder / "wheel")
        folders = [pool.submit(built.build, folder / path, path) for path in ("tuned", "8.0+PTX")]
        peer = choose_peer(flags, folder)
        engine, other_gpus = (Engine(each.result()) for each in folders)
        rope = built.load_rope(folder / "tuned")
        call_costs(engine, rope, package.result())
        cases = chain(
            rope_cases(rope, peer),
            routing_cases(engine, peer),
            experts_cases(engine, other_gpus, peer),
        )
        chosen = (case for case in cases if flags.only in f"{case.kernel} {case.model}")
        rows = beside(chosen) if flags.beside else table(chosen, not flags.no_torch, flags.profile)
    if flags.json:
        flags.json.write_text(json.dumps(rows, indent=1))


def choose_peer(flags: argparse.Namespace, folder: Path) -> Peer:
    if not flags.beside:
        tree = flags.vllm or upstreams.sdist("vllm", vllm_peer.VERSION)
        return vllm_peer.Peer(tree.resolve(), folder)
    tree = (
        Path(flags.beside) if Path(flags.beside).is_dir() else support.release(flags.beside).parent
    )
    return Release(tree.resolve(), folder / "release")


def beside(cases: Iterator[Case]) -> list[dict[str, Any]]:
    """Replay ours and the release's in turns: the card's speed drifts, most of all after a capture."""
    print(f"{torch.cuda.get_device_name()}. Times in microseconds.")
    print("| Kernel | Shape | T | Ours | Release | Ours / release |\n|---|---|--:|--:|--:|--:|")
    rows = []
    for case in cases:
        # Two captures of the very same launches differ by up to a tenth of a microsecond each.
        captures = 7 if case.tokens <= 16 else 1
        replays = [replayer(each, case.inputs) for each in (case.ours, case.peer) * captures]
        times = [
            each / len(case.inputs)
            for each in in_turns(replays, 31 if captures == 1 else 9, WARM_UP)
        ]
        ours, release = statistics.median(times[::2]), statistics.median(times[1::2])
        names = {"kernel": case.kernel, "model": case.model, "tokens": case.tokens}
        cells = [*names.values(), f"{ours:.1f}", f"{release:.1f}", f"{ours / release:.3f}"]
        print("|", " | ".join(map(str, cells)), "|", flush=True)
        rows.append({**names, "ours": ours, "release": release})
    print(f"Ours / release, at most: {max(row['ours'] / row['release'] for row in rows):.3f}")
    return rows


def table(cases: Iterator[Case], with_torch: bool, with_profile: bool) -> list[dict[str, Any]]:
    bandwidth, rate = ceilings()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}:", end=" ")
    print(f"{bandwidth / 1e6:.2f} TB/s, {rate / 1e6:.0f} TFLOP/s. Times in microseconds.")
    print("| Kernel | Shape | T | Ours | As 8.0+PTX | vLLM | Best torch | Floor | vLLM / ours |")
    print("|---|---|" + "--:|" * 7)
    rows = []
    for case in cases:
        eager, best = time_torch(case) if with_torch else (None, None)
        times = {
            "ours": microseconds(case.ours, case.inputs),
            "other_gpus": case.other_gpus and microseconds(case.other_gpus, case.inputs),
            "vllm": microseconds(case.peer, case.inputs),
            "best": best,
            "floor": max(case.bytes / bandwidth, case.operations / rate),
        }
        names = {"kernel": case.kernel, "model": case.model, "tokens": case.tokens}
        cells = [*names.values(), *(f"{each:.1f}" if each else "" for each in times.values())]
        cells.append(f"{times['vllm'] / times['ours']:.2f}")
        print(
            "|", " | ".join(map(str, cells)), "|", profile(case) if with_profile else "", flush=True
        )
        rows.append({**names, **times, "eager": eager, "error": case.error})
    mean = statistics.geometric_mean(row["vllm"] / row["ours"] for row in rows)
    print(f"vLLM / ours, geometric mean: {mean:.2f}")
    return rows


if __name__ == "__main__":
    main()
