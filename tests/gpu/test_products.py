"""What the builds give, as a GPU sees it."""

import ctypes
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import built
import pytest
import reference
import torch

from kernsmith.artifacts.binaries import binary
from kernsmith.ex import ROUTING, Engine

pytestmark = pytest.mark.gpu
IS_HOPPER = torch.cuda.get_device_capability() == (9, 0)


@pytest.mark.parametrize("path", built.PATHS)
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_compute_sanitizer_is_clean(folders, path, tool):
    sanitizer = shutil.which("compute-sanitizer")
    if not sanitizer:
        pytest.skip("compute-sanitizer is not on PATH")
    command = [sanitizer, f"--tool={tool}", "--error-exitcode=9", "--kernel-name", "kns=kernsmith"]
    command += [sys.executable, Path(__file__).with_name("exercise.py"), folders[path]]
    env = {**os.environ, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}  # Each tensor has its own bounds.
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert result.returncode == 0 and "all launched" in result.stdout, result.stdout[:4000]
    assert " 0 errors" in result.stdout or "(0 errors, 0 warnings)" in result.stdout


@pytest.mark.skipif(not IS_HOPPER, reason="needs a Hopper GPU")
@pytest.mark.parametrize(
    ("path", "kernel"),
    [("tuned", "experts_hopper"), ("8.0+PTX", "experts_mma"), ("portable", "whole_token")],
)
def test_a_hopper_host_gets_the_path_that_was_asked_for(folders, path, kernel):
    assert binary.read(folders[path] / "ex_factor_2.so").codes == (
        ["sm_80", "compute_80"] if path == "8.0+PTX" else ["sm_90a"]
    )
    inputs = reference.experts_inputs(640, 128, 4, 64, 2, torch.float16)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        Engine(folders[path]).moe_experts(*inputs)
        torch.cuda.synchronize()
    assert any(kernel in event.name for event in profile.events())


def test_source_rows_and_the_direct_routing_entry(folders):
    logits = torch.randn(11, 20, device="cuda")
    weights = torch.empty(11, 3, device="cuda")
    ids, rows = (torch.full((11, 3), -1, device="cuda", dtype=torch.int32) for _ in range(2))
    Engine(folders["tuned"]).dispatch(ROUTING, weights, logits, [ids, rows], [11, 20, 3])
    assert rows.T.flatten().tolist() == list(range(33))
    ids.fill_(-1)
    direct = ctypes.CDLL(folders["tuned"] / "ex_factor_0.so").ex_dispatch_moe_topk_softmax
    pointers = [ctypes.c_void_p(tensor.data_ptr()) for tensor in (weights, ids, logits)]
    assert direct(*pointers, 11, 20, 3, None) == 0
    assert torch.equal(ids, reference.routing(logits, 3)[1])


def op_cases(package):
    given = reference.rope_inputs(5, (4, 2, 2), 64, 32, False, torch.bfloat16, torch.float32)
    return [
        (package.moe_topk_softmax, (torch.randn(5, 16, device="cuda"), 4)),
        (package.moe_experts, reference.experts_inputs(5, 64, 4, 32, 2, torch.bfloat16)),
        (package.fused_qk_norm_rope, tuple(given.values())),
    ]


def test_the_wheels_ops_pass_opcheck(package):
    for op, arguments in op_cases(package):
        assert set(torch.library.opcheck(op, arguments).values()) == {"SUCCESS"}


def test_a_backward_pass_is_a_clear_error(package, folders):
    for op, (first, *rest) in op_cases(package):
        out = first.requires_grad_() * 1
        result = op(out, *rest)
        out = out if result is None else result[0]
        with pytest.raises(RuntimeError, match="no backward pass"):
            out.sum().backward()
    built.load_rope(folders["tuned"])(qkv := first * 1, *rest)
    logits = torch.randn(2, 8, device="cuda", requires_grad=True)
    for out in (qkv, Engine(folders["tuned"]).moe_topk_softmax(logits, 2)[0]):
        with pytest.raises(RuntimeError, match="no backward pass"):
            out.sum().backward()


def test_the_wheels_ops_compile_into_one_graph(package):
    (_, (logits, _)), (_, (x, w13, w2, *_)), (_, (qkv, *rest)) = op_cases(package)

    def layer(qkv, x, logits):
        package.fused_qk_norm_rope(qkv, *rest)
        return package.moe_experts(x * 2, w13, w2, *package.moe_topk_softmax(logits[:, :4] * 2, 2))

    eager_qkv = qkv.clone()
    assert torch.equal(
        torch.compile(layer, fullgraph=True)(qkv, x, logits), layer(eager_qkv, x, logits)
    )
    assert torch.equal(qkv, eager_qkv)


@pytest.mark.parametrize("arch", ["8.0", "8.0+PTX", "9.0", "9.0a", "10.0", "10.0+PTX"])
def test_inspect_knows_what_will_run(tmp_path, arch):
    kernsmith = [sys.executable, "-m", "kernsmith"]
    build = [*kernsmith, "build-ex", "--offline", f"--arch={arch}"]
    subprocess.run(build, cwd=tmp_path, check=True)
    folder = tmp_path / "ex_engine/build"
    facts = json.loads(subprocess.check_output([*kernsmith, "inspect", "--json", folder]))
    predicted = facts["runs_on"]["{}.{}".format(*torch.cuda.get_device_capability())]
    inputs = reference.experts_inputs(40, 128, 4, 64, 2, torch.float16)
    try:
        out = Engine(folder).moe_experts(*inputs)
    except RuntimeError as error:
        assert predicted == "no"
        assert "no kernel image" in str(error) and "this GPU's arch" in str(error)
    else:
        assert predicted == "yes"
        assert reference.relative_error(out, reference.experts(*inputs)) < 1e-3
