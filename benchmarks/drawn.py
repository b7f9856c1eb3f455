"""Times many schedules of drawn problems, as data for fit.py, and judges the heuristic by them.

python benchmarks/drawn.py time benchmarks/timings.csv --count 300     # needs a Hopper GPU
python benchmarks/drawn.py report benchmarks/timings.csv
"""

import argparse
import contextlib
import csv
import itertools
import math
import random
import statistics
import time
import warnings
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from measuring import GPU, ROWS, worker_pool

from matweld import BankConflictWarning, MatmulParams, ScheduleError
from matweld.cli.workloads import LAYOUTS, SCALED, Workload
from matweld.lowering.gemm import Gemm
from matweld.program import Compiler
from matweld.request import Request
from matweld.scheduler.params import DIRECT_STORE, FIELDS
from matweld.scheduler.search.candidates import CLUSTERS
from matweld.tuning import trial
from matweld.tuning.timer import Replay, rotation

FUSED = ["matmul", "matmul", "bias", "bias_gelu", "bias_gelu_tanh_aux", "bias_residual", "dgelu_tanh", "swiglu"]
FP8 = ["blockwise", "blockwise", "blockwise", "rowwise", "blockwise_swiglu"]
ROUTED = ["matmul", "gather", "gather_swiglu", "dgelu_tanh", "dgelu_tanh", "blockwise", "gather_weight_gradient"]
# Each kind has its ops, its layouts, and for M, N and K the least size, the greatest and a divisor.
KINDS = {
    "any": (["matmul"], LAYOUTS, (16, 16384, 8), (16, 16384, 8), (128, 262144, 8)),
    "deep": (["matmul"], LAYOUTS, (64, 4096, 8), (64, 4096, 8), (2048, 262144, 8)),
    "middle": (["matmul"], LAYOUTS, (256, 6144, 8), (256, 6144, 8), (512, 32768, 8)),
    "decode": ([*FUSED, "int8_weights"], ["TN", "TN", "TT"], (1, 512, 1), (1024, 32768, 128), (1024, 16384, 128)),
    "training": (
        [*FUSED, "scale_a"],
        ["TN", "TN", "TT", "NT"],
        (512, 16384, 256),
        (512, 16384, 128),
        (512, 16384, 128),
    ),
    "fp8": (FP8, ["TN"], (4, 8192, 4), (512, 32768, 64), (512, 16384, 128)),
    "experts": (ROUTED, ["TN", "TN", "TT"], (256, 262144, 64), (256, 4096, 128), (256, 4096, 128)),
    "small": (FUSED, LAYOUTS, (8, 8192, 8), (8, 8192, 8), (16, 2048, 8)),
}
MIX = "any,deep,decode,training,fp8,small,deep"
MAX_PRODUCTS, MAX_ELEMENTS = 6e11, 5e8
UNFITTED = 5  # one problem in so many
SHORTLISTED, VARIED, ROUNDS = 22, 14, 3
REPLAY_MICROSECONDS, MAX_CALLS = 300, 24
CHANGES = [
    *(dict(tile_group=group) for group in (1, 4, 16)),
    *(dict(cluster=cluster) for cluster in (*CLUSTERS, *CLUSTERS[:3])),
    *(dict(stages=stages, persistent=False) for stages in (3, 4, 6)),
    *(dict(split_k=count, persistent=False, pingpong=False, cluster=(1, 1), stream_k=False) for count in (2, 4)),
    *[dict(stream_k=True, split_k=1, persistent=True, stages=None)] * 3,
    *(dict(tile_k=k) for k in (32, 128, 128)),
    DIRECT_STORE,
    dict(stages=3),
    dict(stages=12),
    dict(persistent=False),
    dict(warp_specialized=False),
    dict(epilogue_swizzle=64, stages=None),
]
Row = dict[str, Any]


def problems(seed: int, count: int, mix: list[str]) -> list[Workload]:
    """Sizes are uniform in their logarithm."""
    draw, found = random.Random(seed), list[Workload]()
    while len(found) < count:
        ops, layouts, *ranges = KINDS[kind := mix[len(found) % len(mix)]]
        m, n, k = (unit * round(low * (high / low) ** draw.random() / unit) for low, high, unit in ranges)
        op, group = draw.choice(ops), f"{'fitted' if len(found) % UNFITTED else 'unfitted'} {kind}"
        groups = 8 << draw.randrange(5) if kind == "experts" else None
        if m * n * k < MAX_PRODUCTS and m * n + n * k * (groups or 1) + m * k < MAX_ELEMENTS:
            dtype, layout = "e4m3" if op in SCALED else "bfloat16", draw.choice(layouts)
            if op.endswith("weight_gradient"):
                m, k, layout = k, m, "NT"
            layout = "TN" if op in SCALED else layout
            found.append(Workload(f"{m}x{n}x{k}", op, dtype, layout, m, n, k, group, groups=groups))
    return found


def changed(params: MatmulParams, change: dict[str, Any]) -> MatmulParams:
    choices = vars(params) | change
    if k := choices.pop("tile_k", None):
        choices |= {name: (*choices[name][:2], k) for name in ("cta_tile", "warp_tile")}
        choices |= dict(stages=None, operand_swizzle=None)
    return MatmulParams(**choices | dict(dynamic_tiles=None))


def lowered(work: Workload) -> Gemm:
    """The workload's first GEMM. A tuner that finds nothing gets to see it, and forced params keep the search short."""
    graph, gemms, params = work.definition()._graph, list[Gemm](), MatmulParams(cta_tile=(64, 64, 128))
    Compiler(lambda _: graph, Request(params=params, tuner=lambda _, gemm: gemms.append(gemm))).program(
        work.inputs("meta")
    )
    return gemms[0].under(MatmulParams())


def contenders(gemm: Gemm, work: Workload, device: torch.device) -> list[trial.Contender]:
    """The heuristic's choice, its choice without stream-K, the autotuner's shortlist, and drawn changes of those."""
    draw, search = random.Random(work.name), gemm.search()
    best = search.shortlist(SHORTLISTED, search.m)
    wanted = [best[0], MatmulParams(stream_k=False), *best[1:]]
    wanted += [changed(draw.choice(best[:12]), draw.choice(CHANGES)) for _ in range(VARIED)]
    found: dict[MatmulParams, trial.Contender] = {}
    for params in wanted:
        with contextlib.suppress(ScheduleError):
            contender = trial.Contender(gemm, params, device)
            contender.params = contender._gemm.kernel.params
            if contender.params not in found and (contender.compile() or not found):
                found[contender.params] = contender
    return list(found.values())


def race(functions: list[Any], sets: list[Any]) -> list[float]:
    """Each graph takes the next few sets of inputs, so that it finds none in L2 and is quick to capture."""
    pool, cycle = torch.cuda.graph_pool_handle(), itertools.cycle(sets)
    probe = Replay(functions[0], sets[:2], pool)  # a pool is of no use once its last graph is gone
    microseconds = probe.start()()
    calls = min(MAX_CALLS, math.ceil(REPLAY_MICROSECONDS / microseconds) * 2)
    replays = [Replay(function, list(itertools.islice(cycle, calls)), pool) for function in functions]
    samples = defaultdict(list)
    for turn in range(ROUNDS + 1):  # the first only uploads the graphs
        order = random.Random(turn).sample(replays, len(replays))
        for first in range(0, len(order), batch := max(1, int(4000 / (calls * microseconds)))):
            torch.cuda._sleep(200_000)  # the queue fills meanwhile
            timers = [(replay, replay.start()) for replay in order[first : first + batch]]
            for replay, timer in timers:
                samples[replay].append(timer())
            time.sleep(1e-6 * microseconds * calls * len(timers))  # which keeps the card below its power limit
    return [statistics.median(samples[replay][1:]) for replay in replays]


def time_problem(work: Workload) -> list[Row]:
    warnings.simplefilter("ignore", BankConflictWarning)
    device = torch.device("cuda", 0)
    found = contenders(gemm := lowered(work), work, device)
    torch.zeros(1, device=device)
    with GPU:
        given = trial.telling_inputs(gemm, found[0])
        found, nodes = trial.checked(found, given, lambda: None), list(given)  # it warns of a wrong result
        functions = [lambda *inputs, x=x: x.run(dict(zip(nodes, inputs, strict=True))) for x in found]
        if has_peer := work.op == "matmul" and not work.groups:
            functions.append(lambda a, b: a @ b)
        times = race(functions, rotation(list(given.values())))
        del given, functions
        torch.cuda.empty_cache()
    shared = {"card": torch.cuda.get_device_name().split()[1], "cublas": f"{times[-1]:.2f}" * has_peer, **vars(work)}
    return [shared | vars(x.params) | {"microseconds": f"{us:.2f}"} for x, us in zip(found, times, strict=False)]


def time_all(works: list[Workload], output: Path) -> None:
    with worker_pool() as workers, output.open("w", newline="") as file:
        columns = [
            "card",
            "group",
            "name",
            "op",
            "dtype",
            "layout",
            "m",
            "n",
            "k",
            "groups",
            "microseconds",
            "cublas",
            *FIELDS,
        ]
        writer = csv.DictWriter(file, columns, extrasaction="ignore", lineterminator="\n")
        writer.writeheader()
        for rows in workers.imap_unordered(time_problem, works):
            writer.writerows(rows)
            file.flush()


def report(timings: Path) -> None:
    """The first row of a problem is what the heuristic chose when it was timed. Means are geometric."""
    speeds = defaultdict(list)
    rows = csv.DictReader(timings.read_text().splitlines())
    for (group, *_), own in itertools.groupby(rows, lambda row: [*row.values()][1:6]):
        times = [float(row["microseconds"]) for row in own]
        for name in ("all", group.split()[-1]):
            speeds[name].append(min(times) / times[0])
    for name, own in sorted(speeds.items()):
        mean = statistics.geometric_mean(own)
        print(f"{name:20}{len(own):4} problems, over the best candidate: mean {mean:.3f}, least {min(own):.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["time", "report"])
    parser.add_argument("timings", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=300, help="of drawn problems")
    parser.add_argument("--kinds", default=MIX, help="of drawn problems, which take turns")
    parser.add_argument("--rows", default="", help="groups of workloads.csv to time too, which no fit takes")
    arguments = parser.parse_args()
    if arguments.action == "time":
        rows = [x for x in ROWS.values() if x.group in arguments.rows.split(",")]
        time_all(rows + problems(arguments.seed, arguments.count, arguments.kinds.split(",")), arguments.timings)
    report(arguments.timings)


if __name__ == "__main__":
    main()
