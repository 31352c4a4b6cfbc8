"""Launch every kernel in the folder given, on awkward shapes. compute-sanitizer runs this."""

import sys

import built
import reference
import torch

from kernsmith.ex import Engine

engine, rope = Engine(sys.argv[1]), built.load_rope(sys.argv[1])
for tokens, experts, top_k in (
    (3, 17, 5),
    (2051, 60, 9),
    (2051, 100, 4),
    (5, 1000, 32),
    (0, 8, 2),
    (9001, 8, 2),
    (9001, 64, 8),
    (9001, 256, 6),
):
    engine.moe_topk_softmax(torch.randn(tokens, experts, device="cuda"), top_k)
for dtype in (torch.float16, torch.bfloat16):
    for shape in (
        (1, 264, 5, 72, 3),
        (33, 392, 5, 136, 3),
        (170, 72, 2, 8, 2),
        (90, 136, 4, 72, 2),
        (0, 8, 1, 8, 1),
    ):
        engine.moe_experts(*reference.experts_inputs(*shape, dtype))
    for head_dim, rotary in ((64, 64), (128, 48), (256, 22)):
        for interleaved in (False, True):
            rope(**reference.rope_inputs(5, (7, 1, 3), head_dim, rotary, interleaved, dtype, dtype))
torch.cuda.synchronize()
print("all launched")
