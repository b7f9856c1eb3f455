"""Times the autotuner's candidates and cuBLAS on 120 drawn problems, and judges the heuristic by the unfitted half.

python benchmarks/drawn.py time benchmarks/timings_drawn.csv     # needs a Hopper GPU
python benchmarks/drawn.py report benchmarks/timings_drawn.csv
"""

import argparse
import csv
import dataclasses
import gc
import itertools
import math
import multiprocessing
import operator
import os
import random
import statistics
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

from matweld import accuracy
from matweld.lowering.sites import Site
from matweld.program import Compiler
from matweld.request import Request
from matweld.scheduler.params import FIELDS
from matweld.timer import Replay, rested_race, rotation
from matweld.tuning import trial
from matweld.workloads import COLUMNS, LAYOUTS, Workload, read_workloads

PROBLEMS, LEAST, MOST = 120, 8, 16384
OPS = {
    "plain": ["matmul"],
    "fused": ["bias", "bias_gelu", "bias_gelu_tanh_aux", "bias_residual", "dgelu_tanh", "relu_squared"],
    "dual": ["swiglu"],
    "fp8": ["blockwise", "blockwise", "rowwise", "blockwise_swiglu"],
}
KINDS = "plain", "fused", "plain", "dual", "plain", "fp8"
LAYERS, LAYER_OPS = 32, [*OPS["fused"][1:], "bias_gate_residual", "bias_gelu_tanh", "matmul"]
DEVICE, GPU = torch.device("cuda", 0), multiprocessing.Lock()  # every worker compiles, and one at a time measures
Row = dict[str, Any]


def problems(seed: int) -> list[Workload]:
    """The first half is for the fit. Each half has the same mix of kinds, and every fifth problem has odd sizes."""
    draw, found = random.Random(seed), []
    for number in range(PROBLEMS):
        kind, is_odd = KINDS[number % len(KINDS)], number % 5 == 4
        unit = 16 if kind == "fp8" else 8
        sizes = [math.exp(draw.uniform(math.log(LEAST), math.log(MOST))) for _ in "mnk"]
        m, n, k = (int(size) | 1 if is_odd else unit * max(1, round(size / unit)) for size in sizes)
        dtype, layout = (
            ("e4m3", "TN") if kind == "fp8" else (draw.choice(["bfloat16", "float16"]), draw.choice(LAYOUTS))
        )
        group = f"{'fitted' if number < PROBLEMS // 2 else 'unfitted'} {'odd' if is_odd else 'aligned'} {kind}"
        found.append(Workload(f"{m}x{n}x{k}", draw.choice(OPS[kind]), dtype, layout, m, n, k, group))
    return found


def layers(seed: int) -> list[Workload]:
    """Problems for the fit that are like a model's: large, in round sizes, and mostly fused."""
    draw, found = random.Random(seed), []
    for number in range(LAYERS):
        m, n, k = (
            128 * round(least * spread ** draw.random() / 128) for least, spread in ((4096, 4), (768, 8), (512, 8))
        )
        op, layout = (LAYER_OPS)[number % len(LAYER_OPS)], draw.choice(["TN", "TN", "TT"])
        found.append(Workload(f"{m}x{n}x{k}", op, "bfloat16", layout, m, n, k, "fitted layer"))
    return found


def nearby(work: Workload, count: int) -> list[Workload]:
    """Each size is within a factor of 1.7, and keeps its alignment."""
    draw, found = random.Random(work.name), []
    for _ in range(count):
        units = ((size, math.gcd(size, 128 if "layer" in work.group else 16)) for size in (work.m, work.n, work.k))
        m, n, k = (unit * max(1, round(size * 1.7 ** draw.uniform(-1, 1) / unit)) for size, unit in units)
        found.append(dataclasses.replace(work, name=f"{m}x{n}x{k}", m=m, n=n, k=k, group="fitted nearby"))
    return found


def site_of(work: Workload) -> Site:
    graph, sites = work.definition()._graph, list[Site]()
    Compiler(lambda _: graph, Request(tuner=lambda _, site: sites.append(site))).program(work.inputs("meta"))
    return sites[0]


def time_problem(work: Workload, near: int) -> list[Row]:
    """The heuristic's choice comes first. Sizes nearby reuse the candidates, since compiling takes longest."""
    schedules = trial.compiled(site := site_of(work), DEVICE, lambda: None)
    (static,) = dataclasses.replace(site, options=dataclasses.replace(site.options, static_sizes=True)).candidates(1)
    if static not in (x.params for x in schedules):
        schedules.append(trial.Schedule(site, static, DEVICE))
        schedules[-1].compile()
    rows = timed(work, site, schedules)
    for row, schedule in zip(rows, schedules, strict=True):
        row["static"] = "chosen" * (schedule.params == static)
    for other in nearby(work, near * ("odd" not in work.group)):
        site = site_of(other)
        rows += timed(other, site, [trial.Schedule(site, x.params, DEVICE) for x in schedules])
    return rows


def timed(work: Workload, site: Site, schedules: list[trial.Schedule]) -> list[Row]:
    """A time includes the copies that odd sizes need."""
    fd = work.definition()
    torch.zeros(1, device=DEVICE)
    with GPU:
        inputs = work.inputs("cuda")
        if not all(check.ok for check in accuracy.compare(fd, inputs, fd.execute(inputs, params=schedules[0].params))):
            raise SystemExit(f"{work} disagrees with PyTorch")
        given = trial.telling_inputs(site, schedules[0])
        if trial.checked(schedules, given, lambda: None) != schedules:
            raise SystemExit(f"a candidate for {work} is wrong")
        peers = [] if work.dtype == "e4m3" else [Replay(torch.matmul, rotation(work.bare_inputs("cuda")))]
        times = trial.timed(schedules, given, *peers, race=rested_race)
        del inputs, given, peers
        torch.cuda.empty_cache()
    cublas = f"{times[-1]:.2f}" * (len(times) > len(schedules))
    shared = {"card": torch.cuda.get_device_name().split()[1], "cublas": cublas, **vars(work)}
    return [shared | vars(x.params) | {"microseconds": f"{us:.2f}"} for x, us in zip(schedules, times, strict=False)]


def time_all(works: list[Workload], near: int, output: Path) -> None:
    gc.freeze()  # a collection, which each rotation starts with, then takes no time
    # The workers fork before CUDA starts.
    workers = ProcessPoolExecutor(max(1, os.cpu_count() - 1), multiprocessing.get_context("fork"))
    with workers, output.open("w", newline="") as file:
        columns = ["card", "group", *COLUMNS, "microseconds", "cublas", *FIELDS, "static"]
        writer = csv.DictWriter(file, columns, extrasaction="ignore", lineterminator="\n")
        writer.writeheader()
        for rows in workers.map(time_problem, works, itertools.repeat(near)):
            writer.writerows(rows)
            file.flush()


def report(timings: Path) -> None:
    """Means are geometric."""
    of_best, of_cublas = defaultdict(list), defaultdict(list)
    for key, own in itertools.groupby(
        csv.DictReader(timings.read_text().splitlines()), lambda row: [*row.values()][1:6]
    ):
        rows = list(own)
        chosen, best = float(rows[0]["microseconds"]), min(float(row["microseconds"]) for row in rows)
        speed = float(rows[0]["cublas"] or "nan") / chosen
        print(
            f"{' '.join(key):72}{chosen:9.2f} us, {best / chosen:.3f} of the best of {len(rows)}, {speed:.3f} of cuBLAS"
        )
        of_best[key[0].split()[0]].append(best / chosen)
        static = (float(row["microseconds"]) for row in rows if row.get("static"))
        of_best[f"{key[0].split()[0]} with static_sizes"] += [best / time for time in static]
        of_cublas[key[0]] += [speed] * math.isfinite(speed)
    for half, speeds in filter(operator.itemgetter(1), of_best.items()):
        print(f"{half}, over the best candidate: mean {statistics.geometric_mean(speeds):.3f}, least {min(speeds):.3f}")
    for group, speeds in sorted(of_cublas.items()):
        if speeds:
            mean, near = statistics.geometric_mean(speeds), sum(speed >= 0.9 for speed in speeds)
            print(f"{group}, over the bare cuBLAS GEMM: mean {mean:.3f}, {near} of {len(speeds)} at 0.90 or more")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["time", "report"])
    parser.add_argument("timings", type=Path)
    parser.add_argument("--seeds", default="0", help="one for each 120 problems, separated by commas")
    parser.add_argument("--only", default="", choices=["fitted", "unfitted"], help="one half")
    parser.add_argument("--layers", action="store_true", help="add large problems in round sizes, for the fit")
    parser.add_argument("--near", type=int, default=0, help="also time each problem's candidates at so many sizes")
    parser.add_argument("--rows", help="groups of workloads.csv, to time in the place of the drawn problems")
    arguments = parser.parse_args()
    if arguments.action == "time":
        draws = [layers] * arguments.layers + [problems]
        drawn = (x for seed in arguments.seeds.split(",") for draw in draws for x in draw(int(seed)))
        works = [x for x in drawn if x.group.startswith(arguments.only)]
        if arguments.rows:
            rows = read_workloads(Path(__file__).with_name("workloads.csv"))
            works = [x for x in rows if x.group in arguments.rows.split(",")]
        time_all(works, arguments.near, arguments.timings)
    report(arguments.timings)


if __name__ == "__main__":
    main()
