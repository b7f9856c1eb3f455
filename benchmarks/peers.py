"""Times plain PyTorch functions under matweld.fuse beside their peers, with memory and host time, and prints JSON.

python benchmarks/peers.py [--only fused,lora] [--mode max-autotune-no-cudagraphs]
"""

import argparse
import functools
import json
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from measuring import ROWS, check, times
from torch.utils._pytree import tree_leaves

import matweld
from matweld.cli.workloads import Workload

GROUPS = "fused,dual,prologue,reduction,lora,batched"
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


def peers(work: Workload, mode: str | None) -> dict[str, Function]:
    torch.compiler.reset()
    found = {"eager": FUNCTIONS[work.op], "torch.compile": torch.compile(FUNCTIONS[work.op], mode=mode, dynamic=False)}
    if work.op == "bias_gelu_tanh" and not work.batch:  # its GELU is the tanh form
        found["cuBLASLt"] = lambda a, b, bias: torch._addmm_activation(bias, a, b, use_gelu=True)
    return found


def scratch_share(function: Function, inputs: Sequence[torch.Tensor]) -> float:
    """The most memory that a call holds beyond its outputs, over the size of its first output."""
    torch.cuda.reset_peak_memory_stats()
    outputs = tree_leaves(function(*inputs))
    return (torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()) / outputs[0].nbytes


def row(work: Workload, mode: str | None) -> dict[str, Any]:
    print(work.label, file=sys.stderr)
    function, inputs, others = FUNCTIONS[work.op], work.inputs("cuda"), peers(work, mode)
    fused = matweld.fuse(function, strict=True)
    check(work.name, fused, function, inputs, work.k)
    scratch = scratch_share(fused, inputs)
    ours, *theirs = times(*((each, inputs) for each in (fused, *others.values())))
    speeds = {name: time / ours for name, time in zip(others, theirs, strict=True)}
    return {"kernels": len(fused.compile(inputs).kernels), "scratch": scratch, "speeds": speeds}


def host_times() -> dict[str, float]:
    """On a product so small that the GPU always waits for the host."""
    work = Workload("host", "matmul", "bf16", "TN", 64, 64, 64)
    (a, b), fd = work.inputs("cuda"), work.definition()
    calls = {
        "torch.matmul": functools.partial(torch.matmul, a, b),
        "matweld.fuse": functools.partial(matweld.fuse(FUNCTIONS["matmul"]), a, b),
        "fd.execute": functools.partial(fd.execute, [a, b]),
        "Program": functools.partial(fd.compile([a, b]), a, b),
    }
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(31):
        for name, call in calls.items():
            torch.cuda.synchronize()
            began = time.perf_counter()
            for _ in range(200):
                call()
            samples[name].append((time.perf_counter() - began) / 200 * 1e6)
    return {name: statistics.median(own) for name, own in samples.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default=GROUPS, help="names or groups of workloads.csv")
    parser.add_argument("--mode", help="of torch.compile; max-autotune takes about 45 seconds a row")
    arguments = parser.parse_args()
    wanted = set(arguments.only.split(","))
    torch.manual_seed(0)
    found = {"card": torch.cuda.get_device_name(), "torch": torch.__version__, "mode": arguments.mode}
    found |= {"host": host_times()}
    rows = {x.label: row(x, arguments.mode) for x in ROWS.values() if wanted & {x.name, x.group}}
    print(json.dumps(found | {"rows": rows}, indent=2))


if __name__ == "__main__":
    main()
