"""What the benchmark's scripts share: the rows, the workers, checked contenders, their times, and Markdown tables."""

import gc
import json
import multiprocessing
import multiprocessing.pool
import os
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves

from matweld.accuracy import judge
from matweld.cli.accuracy import checked_error
from matweld.cli.workload_csv import read_workloads
from matweld.cli.workloads import Workload
from matweld.tuning.timer import Replay, race, rotation

HERE = Path(__file__).parent
ROWS = {row.label: row for row in read_workloads(HERE / "workloads.csv")}
RACES, REST = 3, 0.1  # the rest is in seconds
GPU = multiprocessing.Lock()  # every worker of the pool compiles, and one at a time measures


class Contender(NamedTuple):
    function: Any
    inputs: Sequence[torch.Tensor]


def worker_pool() -> multiprocessing.pool.Pool:
    """Forks a worker for each CPU but one, so call it before CUDA starts."""
    gc.freeze()  # a collection, which each rotation of inputs starts with, then takes no time
    return multiprocessing.get_context("fork").Pool(max(1, os.cpu_count() - 1))


def checked(work: Workload, inputs: Sequence[torch.Tensor] | None = None, **options: Any) -> Contender:
    """Its function is a `Program`, whose result has met the accuracy rule."""
    fd, inputs = work.definition(), inputs or work.inputs("cuda")
    program = fd.compile(inputs, strict=True, **options)
    checked_error(fd, inputs, program)
    return Contender(program, inputs)


def check(name: str, ours: Any, eager: Any, inputs: Sequence[torch.Tensor], k: int) -> None:
    """Stops the script unless the results keep the accuracy rule."""
    results = ours(*inputs), eager(*(x.double() for x in inputs)), eager(*inputs)
    for own in zip(*map(tree_leaves, results), strict=True):
        if not (verdict := judge(*own, k)).ok:
            raise SystemExit(f"{name} {verdict}")


def times(*contenders: tuple[Callable[..., Any], Sequence[torch.Tensor]], races: int = RACES) -> list[float]:
    """Microseconds, as the median of a few races."""
    replays, results = [Replay(function, rotation(inputs)) for function, inputs in contenders], []
    for _ in range(races):
        time.sleep(REST)
        results.append(race(replays))
    return list(map(statistics.median, zip(*results, strict=True)))


def read(name: str) -> Any:
    return json.loads((HERE / "results" / f"{name}.json").read_text())


def schedule(params: dict[str, Any]) -> str:
    tile = "x".join(map(str, params["cta_tile"][:2]))
    notes = {
        "ping-pong": params["pingpong"],
        "swapped": params["swap_ab"],
        "stream-K": params.get("stream_k"),
        f"split-K {params['split_k']}": params["split_k"] > 1,
    }
    return ", ".join([tile, *(note for note, holds in notes.items() if holds)])


def table(headings: Sequence[str], rows: Iterable[Sequence[object]], texts: int = 1) -> str:
    """The first `texts` columns are aligned left. A float is a time, and gets three digits or more."""

    def cell(x: object) -> str:
        return f"{x:.{1 + (x < 100)}f}" if isinstance(x, float) else str(x)

    def line(cells: Sequence[object]) -> str:
        return "|" + "".join(f" {cell(x)} |".replace("  ", " ") for x in cells)

    rule = "|" + "---|" * texts + "--:|" * (len(headings) - texts)
    return "\n".join([line(headings), rule, *map(line, rows)]) + "\n"
