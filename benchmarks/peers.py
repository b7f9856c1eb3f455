"""Times plain PyTorch functions under matweld.fuse beside their peers, and measures memory and host time.

python benchmarks/peers.py [--only fused,lora] [--no-autotune]
"""

import argparse
import functools
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves

import matweld
from matweld.accuracy import judge
from matweld.bench import bare_gemm
from matweld.timer import Replay, race, rotation
from matweld.workload_csv import read_workloads
from matweld.workloads import Workload

GROUPS = "fused,dual,gpt2-head,prologue,reduction,lora,batched"
RACES = 3
Function = Callable[..., Any]


def linear(a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    """With cuBLAS's own bias epilogue, where there is one."""
    return (torch.addmm if a.ndim == 2 else torch.baddbmm)(bias, a, b)


def dgelu(a: torch.Tensor, b: torch.Tensor, r: torch.Tensor) -> torch.Tensor:
    return torch.ops.aten.gelu_backward(a @ b, r, approximate="tanh")


FUNCTIONS: dict[str, Function] = {
    "matmul": lambda a, b: a @ b,
    "bias_gelu": lambda a, b, bias: F.gelu(linear(a, b, bias)),
    "bias_gelu_tanh": lambda a, b, bias: F.gelu(linear(a, b, bias), approximate="tanh"),
    "bias_gelu_tanh_aux": lambda a, b, bias: (F.gelu(y := linear(a, b, bias), approximate="tanh"), y),
    "dgelu_tanh": dgelu,
    "dgelu_tanh_dbias": lambda a, b, r: (y := dgelu(a, b, r), y.sum(0)),
    "bias_residual": lambda a, b, bias, r: linear(a, b, bias) + r,
    "bias_gate_residual": lambda a, b, bias, gate, r: linear(a, b, bias) * gate + r,
    "residual_squares": lambda a, b, r: (y := a @ b + r, (y * y).sum(-1)),
    "relu_squared": lambda a, b: F.relu(a @ b) ** 2,
    "swiglu": lambda a, b, b1: F.silu(a @ b) * (a @ b1),
    "scale_a": lambda a, b, weight, scale: (a * scale * weight) @ b,
    "gelu_a": lambda a, b: F.gelu(a) @ b,
    "lora": lambda a, b, down, up: a @ b + 2.0 * F.linear(F.linear(a, down), up),
}


def peers(work: Workload, autotune: bool) -> dict[str, Function]:
    function = FUNCTIONS[work.op]
    found = {"eager": function}
    torch.compiler.reset()
    if work.group == "fused" and autotune:
        found["max-autotune"] = torch.compile(function, mode="max-autotune-no-cudagraphs", dynamic=False)
    if work.group not in ("plain", "fused", "dual"):
        found["torch.compile"] = torch.compile(function, dynamic=False)
    if work.op == "bias_gelu_tanh" and not work.batch:  # its GELU is the tanh form
        found["cuBLASLt"] = lambda a, b, bias: torch._addmm_activation(bias, a, b, use_gelu=True)
    return found


def scratch_share(function: Function, inputs: Sequence[torch.Tensor]) -> float:
    """The most memory that a call holds beyond its outputs, over the size of its first output."""
    torch.cuda.reset_peak_memory_stats()
    outputs = tree_leaves(function(*inputs))
    return (torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()) / outputs[0].nbytes


def row(work: Workload, autotune: bool) -> float:
    """Prints a row, and returns the best peer's time over ours."""
    function, inputs, others = FUNCTIONS[work.op], work.inputs("cuda"), peers(work, autotune)
    fused = matweld.fuse(function)
    program = fused.compile(inputs)
    results = fused(*inputs), function(*(x.double() for x in inputs)), function(*inputs)
    for output, exact, eager in zip(*map(tree_leaves, results), strict=True):
        if not (verdict := judge(output, exact, eager, work.k)).ok:
            raise SystemExit(f"{work.name} {verdict}")
    del results, output, exact, eager
    scratch, sets = scratch_share(fused, inputs), rotation(inputs)
    bare_sets = rotation(work.bare_inputs("cuda"))
    replays = [*(Replay(each, sets) for each in (fused, *others.values())), Replay(bare_gemm, bare_sets)]
    races = []
    for _ in range(RACES):
        time.sleep(0.2)
        races.append(race(replays))
    ours, *theirs, bare = map(statistics.median, zip(*races, strict=True))
    times = ", ".join(f"{name} {each:.1f}" for name, each in zip(others, theirs, strict=True))
    print(
        f"{work.group} {work.name}: matweld {ours:.1f}, {times}, bare {bare:.1f}; {min(theirs) / ours:.3f} of the best"
        f" peer's speed, {bare / ours:.3f} of the bare GEMM's; {len(program.kernels)} kernels,"
        f" {len(program.unfused)} unfused, scratch {scratch:.1%} of the output",
        flush=True,
    )
    return min(theirs) / ours


def host_times() -> None:
    """On a product so small that the GPU always waits for the host."""
    work = Workload("host", "matmul", "bf16", "TN", 64, 64, 64)
    (a, b), fd = work.inputs("cuda"), work.definition()
    calls = {
        "torch.matmul": functools.partial(torch.matmul, a, b),
        "matweld.fuse": functools.partial(matweld.fuse(FUNCTIONS["matmul"]), a, b),
        "fd.execute": functools.partial(fd.execute, [a, b]),
        "program": functools.partial(fd.compile([a, b]), a, b),
    }
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(31):
        for name, call in calls.items():
            torch.cuda.synchronize()
            began = time.perf_counter()
            for _ in range(200):
                call()
            samples[name].append((time.perf_counter() - began) / 200 * 1e6)
    print("Host time of a call:", ", ".join(f"{name} {statistics.median(own):.1f}" for name, own in samples.items()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default=GROUPS, help="names or groups of workloads.csv")
    parser.add_argument("--autotune", action=argparse.BooleanOptionalAction, default=True, help="takes minutes")
    arguments = parser.parse_args()
    wanted = set(arguments.only.split(","))
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}; microseconds")
    torch.manual_seed(0)
    host_times()
    rows = [x for x in read_workloads(Path(__file__).with_name("workloads.csv")) if wanted & {x.name, x.group}]
    speeds = {work: row(work, arguments.autotune) for work in rows}
    if fused := [speed for work, speed in speeds.items() if work.group == "fused"]:
        print(f"Geometric mean over the best peer, on {len(fused)} fused rows: {statistics.geometric_mean(fused):.3f}")


if __name__ == "__main__":
    main()
