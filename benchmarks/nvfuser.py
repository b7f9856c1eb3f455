"""Times drawn rows of nvFuser's matmul benchmark beside cuBLAS, in bf16, with a PyTorch kernel between calls.

python benchmarks/nvfuser.py matmul_problems.csv results/nvfuser.json     # the file is in NVIDIA/Fuser; needs a GPU
"""

import argparse
import csv
import gc
import json
import random
import statistics
from pathlib import Path
from typing import Any

import torch
from measuring import GPU, Contender, checked, schedule, times, worker_pool

from matweld.cli.workloads import Workload

MAX_PRODUCTS, MAX_ELEMENTS = 1.5e12, 1.5e9


def timed(work: Workload) -> dict[str, Any]:
    torch.zeros(1, device="cuda")
    (kernel,) = work.definition().compile(work.inputs("meta")).kernels
    assert kernel.cubin
    with GPU:
        ours = checked(work)
        microseconds, cublas = times(ours, Contender(torch.matmul, ours.inputs), races=1)
        del ours
        gc.collect()
        torch.cuda.empty_cache()
    row = {"name": work.name, "card": torch.cuda.get_device_name(), "microseconds": microseconds, "cublas": cublas}
    return row | {"schedule": schedule(kernel.params.given())}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problems", type=Path, help="a CSV file with the columns M, N, K and layout")
    parser.add_argument("output", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=150)
    arguments, works = parser.parse_args(), []
    for row in csv.DictReader(arguments.problems.read_text().splitlines()):
        m, n, k = (int(row[size]) for size in "MNK")
        if m * n * k < MAX_PRODUCTS and m * n + n * k + m * k < MAX_ELEMENTS:
            works.append(Workload(f"{m}x{n}x{k} {row['layout']}", "matmul", "bf16", row["layout"], m, n, k))
    with worker_pool() as workers:
        rows = workers.map(timed, random.Random(arguments.seed).sample(works, arguments.count), 1)
    rows.sort(key=lambda row: row["cublas"] / row["microseconds"])
    arguments.output.write_text("[\n" + ",\n".join(map(json.dumps, rows)) + "\n]\n")
    speeds = [row["cublas"] / row["microseconds"] for row in rows]
    for row, speed in zip(rows[:15], speeds, strict=False):
        print(f"{row['name']:24}{row['microseconds']:9.1f} us, {speed:.2f} of cuBLAS: {row['schedule']}")
    near = sum(speed >= 0.95 for speed in speeds) / len(speeds)
    print(f"Geometric mean {statistics.geometric_mean(speeds):.3f}; {near:.0%} at 0.95 or more; worst {speeds[0]:.2f}")


if __name__ == "__main__":
    main()
