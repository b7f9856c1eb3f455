"""Compares the bank reports of the fuzzer's kernels with ncu's counts: `count_drawn.py CASES`.

ncu's source view miscounts cp.async, so both sides leave that out. A grouped product's report cannot know the offsets,
so only its excess over the ideal is compared. It fails on a count that differs, and on a case that fails.
"""

import argparse
import json
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

sys.path.append(str(Path(__file__).parents[1] / "tests"))

import fuzz
import ncu
import torch

from matweld.runtime.kernel import Kernel

WORKERS = 4  # they compile side by side, and ncu profiles one kernel at a time
Row = dict[str, Any]


def launch(seeds: list[int], reports: Path) -> None:
    """The profiler is on for the first launch of each kernel that uses shared memory."""
    options = argparse.Namespace(only=None, device="cuda", small=False, no_guards=True)
    seen, launcher = dict[str, Row](), Kernel._launcher

    def counted(kernel: Kernel, device: int) -> Callable[..., None]:
        run, report = launcher(kernel, device), kernel.bank_conflicts()
        accesses = [(x.instruction, x.wavefronts, x.ideal_wavefronts) for x in report.accesses]

        def once(*arguments: Any) -> None:
            if kernel.name in seen or not accesses:
                return run(*arguments)
            seen[kernel.name] = dict(name=kernel.name, seed=seed, report=accesses, unanalysed=len(report.unanalysed))
            with torch.cuda.profiler.profile():
                run(*arguments)

        return once

    torch.set_num_threads(1)
    with mock.patch.object(Kernel, "_launcher", counted):
        for seed in seeds:
            if failure := fuzz.attempt(options, seed)[-1]:
                sys.exit(failure)
    reports.write_text(json.dumps(list(seen.values())))


def compared(seeds: range) -> Iterator[Row]:
    with tempfile.NamedTemporaryFile() as reports:
        script = [__file__, ncu.PROFILED, reports.name, *map(str, seeds)]
        launches = ncu.profile(script, options="--profile-from-start off")
        for row, counts in zip(json.load(reports), launches, strict=True):
            yield row | {"ncu": [count for count in counts if count.wavefronts]}


def verdict(row: Row) -> str:
    ours, theirs = (
        [sum(x[column] for x in row[side] if "cp.async" not in x[0] and "LDGSTS" not in x[0]) for column in (1, 2)]
        for side in ("report", "ncu")
    )
    if row["unanalysed"]:
        return "not analysed"
    if "_grouped_" in row["name"]:
        return "grouped, with the same excess" if ours[0] - ours[1] == theirs[0] - theirs[1] else "different"
    return "equal" if ours == theirs else "different"


def main() -> None:
    if sys.argv[1] == ncu.PROFILED:
        return launch(list(map(int, sys.argv[3:])), Path(sys.argv[2]))
    cases = int(sys.argv[1])
    with ThreadPoolExecutor(WORKERS) as pool:
        shares = pool.map(lambda first: list(compared(range(first, cases, WORKERS))), range(min(cases, WORKERS)))
        rows = [row for share in shares for row in share]
    different = [row for row in rows if verdict(row) == "different"]
    print(*map(json.dumps, different), torch.cuda.get_device_name(), sep="\n")
    print(dict(Counter(row["name"].split("_")[1] for row in rows)), dict(Counter(map(verdict, rows))))
    sys.exit(bool(different))


if __name__ == "__main__":
    main()
