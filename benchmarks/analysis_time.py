"""Seconds that the bank report and the simulator take. Needs no GPU."""

import time
import warnings
from collections.abc import Callable
from functools import partial

from matweld import BankConflictWarning, MatmulParams
from matweld.cli.workloads import OPS, ROUTED, SCALED, Workload


def seconds(function: Callable[[], object]) -> float:
    began = time.perf_counter()
    function()
    return time.perf_counter() - began


def main() -> None:
    warnings.simplefilter("ignore", BankConflictWarning)
    reports, simulations = [], []
    for size in (2**10, 2**16, 2**22):
        for swizzle in (128, 0):
            work = Workload("banks", "matmul", "bf16", "TN", size, size, size)
            params = MatmulParams(cta_tile=(128, 256, 64), stmatrix="x4", epilogue_swizzle=swizzle)
            (kernel,) = work.definition().compile(work.inputs("meta"), params=params).kernels
            reports.append(seconds(kernel.bank_conflicts))
    for op in OPS:
        dtype, groups = "e4m3" if op in SCALED else "bf16", 4 if op in ROUTED else None
        work = Workload("simulator", op, dtype, "TN", 256, 256, 256, groups=groups)
        simulations.append(seconds(partial(work.definition().execute, work.inputs("cpu"))))
        print(f"Simulating {op}: {simulations[-1]:.3f}")
    for name, times in (("Bank report of a 128x256 kernel", reports), ("Simulating 256x256x256", simulations)):
        print(f"{name}: {min(times):.3f} to {max(times):.3f}")


if __name__ == "__main__":
    main()
