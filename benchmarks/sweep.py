"""Times many schedules of many problems on a Hopper GPU, as data for fit.py.

python benchmarks/sweep.py benchmarks/timings.csv --seed 3
"""

import argparse
import concurrent.futures
import csv
import itertools
import math
import multiprocessing
import os
import random
import time
import warnings
from pathlib import Path
from typing import Any

import torch

from matweld import BankConflictWarning, MatmulParams, ScheduleError
from matweld.bench import Replay, bare_gemm, rotation
from matweld.scheduler.heuristic import CLUSTERS
from matweld.scheduler.params import DIRECT_STORE, FIELDS
from matweld.workloads import COLUMNS, Workload, read_workloads

HERE = Path(__file__).parent
ROUNDS = 5
TIMED = [name for name in FIELDS if name not in ("evict_outputs", "fuse_prologue")]  # those that the fit reads
CHANGES = [
    *(dict(tile_group=group) for group in (1, 4, 8, 16)),
    *(dict(cluster=cluster) for cluster in CLUSTERS),
    *(dict(stages=stages) for stages in (2, 3, 5, 12)),
    *(dict(operand_swizzle=(width, width)) for width in (32, 64)),
    DIRECT_STORE,
    dict(stmatrix=False),
    dict(epilogue_swizzle=64, stages=None),
    dict(persistent=False),
    dict(warp_specialized=False),
    dict(dependent_launch=False),
]


def schedules(work: Workload, draw: random.Random) -> list[dict[str, Any]]:
    """The heuristic's shortlist, each also in two drawn orders, and its two best with one param changed."""
    decision = work.definition().compile(work.inputs("meta")).kernels[0]._decision
    ranked = [candidate.plan.choices for candidate in (decision.best, *decision.runners_up)]
    found = list(ranked)
    for choices in ranked[:10]:
        found += [
            choices | dict(cluster=cluster, tile_group=draw.choice([1, 8])) for cluster in draw.sample(CLUSTERS[:4], 2)
        ]
    found += [ranked[0] | change for change in CHANGES] + [ranked[1] | change for change in draw.sample(CHANGES, 4)]
    for choices, k in itertools.product(ranked[:2], (64, 128)):
        tiles = {name: (*choices[name][:2], k) for name in ("cta_tile", "warp_tile")}
        found.append(choices | tiles | dict(stages=None, operand_swizzle=None))
    return found


def problems(draw: random.Random) -> list[Workload]:
    """The benchmark's rows, and drawn ones so that the fit is not to those alone."""
    rows = [w for w in read_workloads(HERE / "workloads.csv") if w.group in ("plain", "fused") and w.n % 8 == 0]
    for index in range(30):
        unit = 8 if index % 3 == 0 else 64
        m, n, k = (
            unit * math.ceil(math.exp(draw.uniform(math.log(low), math.log(8192))) / unit) for low in (16, 256, 128)
        )
        m = m if index % 2 else unit * draw.randint(512 // unit, 8192 // unit)
        op = draw.choice(["matmul", "matmul", "matmul", "bias_gelu", "bias_residual"])
        rows.append(Workload(f"{m}x{n}x{k}", op, "bfloat16", draw.choice(["TN", "TN", "TT", "NT"]), m, n, k, "drawn"))
    return rows


def build(work: Workload, forced: dict[str, Any]) -> MatmulParams | None:
    warnings.simplefilter("ignore", BankConflictWarning)
    try:
        (kernel,) = work.definition().compile(work.inputs("meta"), params=MatmulParams(**forced)).kernels
    except ScheduleError:
        return None
    if kernel.resources.spill_bytes or kernel.resources.warnings:
        print(f"Left out {work.name} with {kernel.params.cta_tile}: {kernel.resources}")
        return None
    return kernel.params


def time_schedules(work: Workload, candidates: list[MatmulParams]) -> list[float]:
    """The median microseconds of each, and last of cuBLAS. Pauses keep the card below its power limit."""
    fd, sets = work.definition(), rotation(work.inputs("cuda"))[:64]
    programs = [fd.compile(sets[0], params=params) for params in candidates]
    expected = programs[0](*sets[0])[0].float()
    for params, program in zip(candidates, programs, strict=True):
        if not (program(*sets[0])[0] - expected).norm() < 1e-3 * expected.norm():
            raise SystemExit(f"{work.name}: {params} disagrees with {candidates[0]}")
    pool = torch.cuda.graph_pool_handle()
    replays = [Replay(function, sets, pool) for function in (*programs, bare_gemm)]
    samples: list[list[float]] = [[] for _ in replays]
    for _ in range(ROUNDS):
        for replay, own in random.sample(list(zip(replays, samples, strict=True)), len(replays)):
            replay.start()  # untimed: the timed replay is queued while this one runs
            own.append(replay.start()())
            time.sleep(2e-6 * own[-1] * replay.calls)
    return [sorted(own)[ROUNDS // 2] for own in samples]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="a CSV file, to which the timings are added")
    parser.add_argument("--seed", type=int, default=0, help="of the drawn problems and schedules")
    arguments = parser.parse_args()
    # The workers fork before CUDA starts, and compile into the disk cache while earlier problems are timed.
    workers = concurrent.futures.ProcessPoolExecutor(max(1, os.cpu_count() - 2), multiprocessing.get_context("fork"))
    draw = random.Random(arguments.seed)
    built = {work: workers.map(build, itertools.repeat(work), schedules(work, draw)) for work in problems(draw)}
    with workers, arguments.output.open("a", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        if not file.tell():
            writer.writerow(["card", "seed", *COLUMNS, "microseconds", "cublas", *TIMED])
        for work, results in built.items():
            candidates = list(dict.fromkeys(filter(None, results)))
            *times, cublas = time_schedules(work, candidates)
            print(f"{work.name}: chosen {times[0]:.1f} us, best of {len(times)} {min(times):.1f}, cuBLAS {cublas:.1f}")
            problem = [
                torch.cuda.get_device_name().split()[1],
                arguments.seed,
                *(getattr(work, name) for name in COLUMNS),
            ]
            for params, microseconds in zip(candidates, times, strict=True):
                writer.writerow([*problem, f"{microseconds:.2f}", f"{cublas:.2f}", *map(vars(params).get, TIMED)])
            file.flush()


if __name__ == "__main__":
    main()
