"""Races today's schedule of each row of workloads.csv against the one that an earlier `matweld bench --json` recorded.

python benchmarks/regressions.py [results/rows.json]     # needs a GPU; run it before that file is written again

Both are compiled by today's code. A row with two GEMMs is left out, since one set of params would go to both.
"""

import argparse
import gc
import json
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import torch
from measuring import GPU, HERE, ROWS, checked, schedule, table, times, worker_pool

from matweld import MatmulParams
from matweld.tuning.store import LATER_PARAMS


def recorded_params(path: Path) -> dict[str, dict[str, Any]]:
    gemms = {
        f"{row['group']}/{row['name']}": [
            kernel["params"] for kernel in row["kernels"] if "cta_tile" in kernel["params"]
        ]
        for row in json.loads(path.read_text())["rows"]
    }
    return {label: LATER_PARAMS | own[0] for label, own in gemms.items() if len(own) == 1}


def speed(label: str, recorded: dict[str, Any]) -> float:
    work, params = ROWS[label], MatmulParams(**recorded)
    torch.zeros(1, device="cuda")
    today, before = (work.definition().compile(work.inputs("meta"), params=x).kernels for x in (None, params))
    assert all(kernel.cubin for kernel in (*today, *before))
    with GPU:
        ours = checked(work)
        now, then = times(ours, checked(work, ours.inputs, params=params))
        del ours
        gc.collect()
        torch.cuda.empty_cache()
    chosen = next(kernel.params.given() for kernel in today if kernel.params.cta_tile)
    print(f"{label}: {then / now:.3f}, by {schedule(chosen)} for {schedule(recorded)}", flush=True)
    return then / now


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("record", type=Path, nargs="?", default=HERE / "results/rows.json")
    recorded, groups = recorded_params(parser.parse_args().record), defaultdict(list)
    with worker_pool() as workers:
        for label, own in zip(recorded, workers.starmap(speed, recorded.items(), 1), strict=True):
            groups[ROWS[label].group].append(own)
    lines = (
        [name, *(f"{of(x):.3f}" for x in groups.values())] for name, of in (("Mean", geometric_mean), ("Worst", min))
    )
    print(torch.cuda.get_device_name(), table(["Rows of `workloads.csv`", *groups], lines), sep="\n")


if __name__ == "__main__":
    main()
