"""Times fusions of int8 and FP8 weights, and prints their table for docs/benchmarks.md."""

import torch
from measuring import checked, schedule, table, times

from matweld.cli.workloads import Workload

FUSIONS = [
    ("int8_weights", "bf16", 16),
    ("int8_swiglu", "bf16", 16),
    ("blockwise_swiglu", "e4m3", 16),
    ("blockwise_swiglu", "e4m3", 4096),
    ("blockwise_swiglu_quantized", "e4m3", 16),
    ("blockwise_swiglu_quantized", "e4m3", 4096),
]


def row(op: str, dtype: str, m: int) -> list[object]:
    work = Workload(op, op, dtype, "TN", m, 14336, 4096)
    ours = checked(work)
    return [f"`{op}`", schedule(vars(ours.function.kernels[0].params)), m, *times(ours, work.bare())]


if __name__ == "__main__":
    torch.manual_seed(0)
    print(torch.cuda.get_device_name(), end="\n\n")
    print(table(["Fusion", "Schedule", "M", "matweld", "The bare GEMM"], (row(*each) for each in FUSIONS), 2))
