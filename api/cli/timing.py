"""The command that times a fusion."""

import dataclasses
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any

import torch
import typer
from rich.markup import escape
from rich.progress import track

from matweld.bench import Measurement, measure
from matweld.cli.options import Job, require_gpu, with_job
from matweld.cli.output import Json, print_json, stderr
from matweld.fusion.errors import InputError, ScheduleError
from matweld.workload_csv import read_workloads
from matweld.workloads import FP8, Workload

Only = Annotated[str, typer.Option(help="Names or groups of the CSV's rows, separated by commas.")]


@with_job
def bench(
    job: Job,
    only: Only = "",
    seconds: Annotated[float, typer.Option(min=0, max=600, help="Run each side this long, at the power limit.")] = 0,
    as_json: Json = False,
) -> None:
    """Check and time a fusion beside cuBLAS. FILE may also be a CSV file of workloads. Needs a GPU."""
    rows = workloads_of(job, only)
    require_gpu("bench", job.target, "use `matweld run`, which can simulate")
    torch.manual_seed(0)
    skipped = {row.label: row.unsupported for row in rows if row.unsupported}
    beside_bf16: list[str] = []
    if rows:
        results = list(_measure_rows([row for row in rows if not row.unsupported], job, seconds, skipped, beside_bf16))
    else:
        fd, inputs = job.load("cuda")
        with stderr.status("Timing"):
            graph = fd._graph_for(inputs)
            eager = (lambda *xs: graph.evaluate(xs)), inputs
            results = [measure(str(job.file), "", fd, inputs, job.program(fd, inputs), *eager, seconds)]
    card, peer = torch.cuda.get_device_name(), "cuBLAS" if rows else "eager"
    if as_json:
        measured = [dataclasses.asdict(result) | {"speedup": result.speedup} for result in results]
        print_json({"card": card, "peer": peer, "rows": measured, "skipped": skipped, "beside_bf16": beside_bf16})
    else:
        print(_table(results, card, peer))
        if beside_bf16:
            print(f"Timed beside a bf16 GEMM, since torch._scaled_mm refuses them here: {', '.join(beside_bf16)}")
        for reason in dict.fromkeys(skipped.values()):
            print(f"Skipped {', '.join(name for name in skipped if skipped[name] == reason)}: {reason}")


def workloads_of(job: Job, only: str) -> list[Workload]:
    """The rows of a CSV file, or the one that the flags give. A Python file has none."""
    if job.file is not None and job.file.suffix.lower() == ".csv":
        return _selected(read_workloads(job.file), only)
    if job.workload and job.workload.unsupported:
        raise InputError(job.workload.unsupported)
    return [job.workload] if job.workload else []


def _selected(rows: list[Workload], only: str) -> list[Workload]:
    wanted = {name.strip().lower() for name in only.split(",")} - {""}
    if unknown := wanted - {label.lower() for row in rows for label in (row.name, row.group)}:
        raise InputError(f"--only names {min(unknown)!r}, which is neither a name nor a group in the file")
    return [row for row in rows if not wanted or wanted & {row.name.lower(), row.group}]


def _peer(row: Workload) -> tuple[Callable[..., Any], list[torch.Tensor]]:
    """Which scales PyTorch's FP8 GEMM takes depends on the card. Where it refuses these, the bf16 GEMM stands in."""
    function, inputs = row.bare()
    try:
        if row.dtype in FP8:
            function(*inputs)
    except (RuntimeError, ValueError):
        return dataclasses.replace(row, op="swiglu" if "swiglu" in row.op else "matmul", dtype="bf16").bare()
    return function, inputs


def _measure_rows(
    rows: list[Workload], job: Job, seconds: float, skipped: dict[str, Any], beside_bf16: list[str]
) -> Iterator[Measurement]:
    for row in track(rows, "Timing", console=stderr, transient=True):
        if not stderr.is_terminal:
            stderr.print(f"Timing {escape(row.name)}", highlight=False)
        try:
            torch.backends.cuda.matmul.allow_tf32 = row.dtype == "tf32"
            fd, inputs, bare = row.definition(), row.inputs("cuda"), _peer(row)
            yield measure(row.name, row.group, fd, inputs, job.program(fd, inputs), *bare, seconds)
            if row.dtype in FP8 and bare[0] is torch.matmul:
                beside_bf16.append(row.label)
        except ScheduleError as error:
            if len(rows) == 1:
                raise
            skipped[row.label] = str(error)


def _table(results: Sequence[Measurement], card: str, peer: str) -> str:
    width = max((len(result.name) for result in results), default=4)
    lines = [
        f"{card}; microseconds; speed is {peer}'s time over ours",
        f"{'group':10}{'name':{width}}  {'matweld':>9}  {peer:>9}  speed  TFLOP/s    error  spills  C75xx  ways",
    ]
    lines += [
        f"{r.group:10}{r.name:{width}}  {r.microseconds:9.2f}  {r.peer_microseconds:9.2f}  {r.speedup:5.3f}"
        f"  {r.tflops:7.1f}  {r.error:7.1e}  {r.spill_bytes:6}  {r.ptxas_warnings:5}  {r.max_ways:4}"
        for r in results
    ]
    if len(results) > 1:
        lines.append(f"Geometric mean of the speeds: {statistics.geometric_mean(r.speedup for r in results):.3f}")
    return "\n".join(lines)
