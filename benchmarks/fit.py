"""Fits the cost model's rates to the timings of drawn.py, with no GPU, and rewrites rates.py. Needs SciPy.

python benchmarks/fit.py
"""

import argparse
import ast
import csv
import dataclasses
import functools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from drawn import lowered
from scipy.optimize import least_squares

from matweld.cli.workloads import Workload
from matweld.codegen.target import SM_90A
from matweld.lowering.variant import Variant
from matweld.scheduler.hopper.plan import HopperPlan
from matweld.scheduler.params import FIELDS
from matweld.scheduler.search.cost import predict
from matweld.scheduler.search.counts import Counts, count
from matweld.scheduler.search.rates import RATES, Rates

HERE = Path(__file__).parent
TARGETS = {"H100": SM_90A, "H200": dataclasses.replace(SM_90A, l2_bytes=60 << 20, dram_gb_per_s=4330)}
PULL = 0.03  # of a rate towards its present value, from which the fit starts
GROUPED_RATES = "idle", "gathered", "index_load"  # the grouped problems determine these, and no others


class Timings(NamedTuple):
    counts: Counts  # of arrays
    times: np.ndarray
    problems: np.ndarray  # each timing's problem, as a number

    @property
    def best(self) -> np.ndarray:
        """For each timing, the least time of its problem."""
        return self.least(self.times)

    def least(self, values: np.ndarray) -> np.ndarray:
        lowest = np.full(self.problems.max() + 1, np.inf)
        np.minimum.at(lowest, self.problems, values)
        return lowest[self.problems]


@functools.cache
def variant(work: Workload, swapped: bool, fused: bool) -> Variant:
    return lowered(work).variant(swapped, fused, "")


def load(path: Path, half: str, grouped: bool) -> Timings:
    """It leaves out the times that include a copy, a gather or a prologue's own kernel."""
    counts, times, labels = [], [], []
    for row in csv.DictReader(path.read_text().splitlines()):
        work = Workload(row["name"], row["op"], row["dtype"], row["layout"], *(int(row[size]) for size in "mnk"))
        work = dataclasses.replace(work, groups=int(row["groups"]) if row["groups"] else None)
        row.setdefault("pipelined_inputs", "False")
        choices = {name: row[name] if row[name][0] in "Hx" else ast.literal_eval(row[name]) for name in FIELDS}
        is_wanted = row["group"].startswith(half) and bool(work.groups) == grouped
        own = is_wanted and variant(work, choices["swap_ab"], choices["fuse_prologue"])
        if own and not own.passes and (choices["warp_specialized"] or not own.gemm.gathers.is_in_operand):
            counts.append(count(own.problem, HopperPlan(own.problem.signature, choices, TARGETS[row["card"]])))
            times.append(float(row["microseconds"]))
            labels.append(f"{row['card']} {work}")
    return Timings(Counts(*np.array(counts, float).T), np.array(times), np.unique(labels, return_inverse=True)[1])


def fit(data: Timings, start: Rates, names: Sequence[str]) -> Rates:
    """What matters is the order of a problem's fastest schedules, so those weigh most and a shared error little."""
    (counts, times, problems), best = data, data.best
    weights = np.maximum((best / times) ** 6, 0.1)

    def mean(values: np.ndarray, shares: np.ndarray) -> np.ndarray:
        return np.bincount(problems, values * shares) / np.bincount(problems, shares)

    def rates(logs: np.ndarray) -> dict[str, float]:
        return {name: getattr(start, name) * factor for name, factor in zip(names, np.exp(logs), strict=True)}

    def residuals(logs: np.ndarray, care: float) -> np.ndarray:
        predicted = predict(counts, start._replace(**rates(logs))).microseconds
        errors = np.log(predicted / times)
        regret = mean(np.log(times / best), (data.least(predicted) / predicted) ** 60)  # of a soft choice of the lowest
        own = errors - 0.8 * mean(errors, weights)[problems]
        return np.concatenate([own * weights * 0.5, PULL * logs, np.sqrt(regret + 1e-6) * care])

    logs = np.zeros(len(names))
    for care in (0, 0.3):  # for the choice, which is too rough a measure to start with
        logs = least_squares(residuals, logs, max_nfev=50, args=(care,)).x
    return start._replace(**{name: float(f"{rate:.3g}") for name, rate in rates(logs).items()})


def judged(data: Timings, rates: Rates) -> str:
    predicted = predict(data.counts, rates).microseconds
    _, first = np.unique(data.problems[is_pick := predicted == data.least(predicted)], return_index=True)
    speed = np.exp(np.log(data.best / data.times)[is_pick][first].mean())
    error = np.median(np.abs(np.log(predicted / data.times)))
    return f"{len(data.times):,} timings of {len(first)} problems, median error {error:.1%}, choice {speed:.3f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("timings", type=Path, nargs="?", default=HERE / "timings.csv")
    path, source = parser.parse_args().timings, HERE.parent / "scheduler/search/rates.py"
    halves = {(half, x): load(path, half, x) for x in (False, True) for half in ("fitted", "unfitted")}
    rates = fit(halves["fitted", False], RATES, [name for name in Rates._fields if name not in GROUPED_RATES])
    rates = fit(halves["fitted", True], rates, GROUPED_RATES)
    source.write_text(
        re.sub(r"(\w+): float = \S+", lambda x: f"{x[1]}: float = {getattr(rates, x[1])}", source.read_text())
    )
    for (half, grouped), data in halves.items():
        print(f"{'grouped' if grouped else 'dense'}, {half}: {judged(data, rates)}")


if __name__ == "__main__":
    main()
