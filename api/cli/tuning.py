"""The command that fills the tuning file."""

import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from matweld import accuracy
from matweld.cli.options import Job, require_gpu, with_job
from matweld.cli.output import Json, print_json
from matweld.cli.timing import Only, workloads_of
from matweld.fusion.errors import InputError, MatweldError, ScheduleError
from matweld.tuning import store


@with_job
def tune(job: Job, only: Only = "", as_json: Json = False) -> None:
    """Time a fusion's best schedules, and keep the winner. FILE may also be a CSV file of workloads. Needs a GPU."""
    job, rows = replace(job, autotune=True), workloads_of(job, only)
    store.read()
    require_gpu("tune", job.target, "leave the choice to the heuristic")
    results: list[dict[str, Any]] = []
    skipped = {}
    for name, own in [(row.label, replace(job, workload=row)) for row in rows] or [(str(job.file), job)]:
        try:
            if own.workload and own.workload.unsupported:
                raise ScheduleError(own.workload.unsupported)
            found = list(_tuned(name, own))
        except ScheduleError as error:
            if len(rows) < 2:
                raise
            skipped[name], found = str(error), []
        results += found
        if not as_json:
            print(*map(_line, found) if found else [f"Skipped {name}: {skipped[name]}"], sep="\n", flush=True)
    if as_json:
        print_json({"file": str(store.path()), "rows": results, "skipped": skipped})
    if not results:
        raise InputError("every row was skipped, so nothing was tuned")


def _tuned(name: str, job: Job) -> Iterator[dict[str, Any]]:
    """One result for each GEMM kernel."""
    (fd, inputs), began = job.load("cuda"), time.perf_counter()
    program = job.program(fd, inputs)
    seconds = round(time.perf_counter() - began, 1)
    if not program._gemms:
        raise InputError("this fusion has no generated product to tune; `matweld explain` says why")
    for check in accuracy.compare(fd, inputs, program(*inputs)):
        if not check.ok:
            lines = " and ".join(step.tuned.source for step in program._gemms if step.tuned)
            raise MatweldError(f"the tuned result of {name} {check}; delete {lines}, and please report this")
    for step in program._gemms:
        if step.tuned is None:
            raise ScheduleError(f"the stored schedule of {name} breaks a rule; delete its line to tune it again")
        yield {"name": name, "seconds": seconds, **step.tuned._asdict(), "params": step.kernel.params.given()}


def _line(result: dict[str, Any]) -> str:
    gain = result["untuned_microseconds"] / result["microseconds"] if result["microseconds"] else float("nan")
    return (
        "{name}: {microseconds:.2f} microseconds, {gain:.3f} times the heuristic's speed, with the tile"
        " {params[cta_tile]}; {source}; took {seconds} s"
    ).format(gain=gain, **result)
