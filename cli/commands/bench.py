"""The command that times a fusion beside its peer, which is the baseline: cuBLAS or eager PyTorch."""

import functools
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Any, NamedTuple

import torch
import typer
from rich.markup import escape
from rich.progress import track

from matweld.cli.accuracy import checked_error
from matweld.cli.job import Job
from matweld.cli.options import require_gpu, with_job
from matweld.cli.output import Json
from matweld.cli.rows import Only, Row, RowRunner
from matweld.cli.workloads import FP8, Workload
from matweld.frontends.nvfuser.definition import FusionDefinition
from matweld.tuning.timer import Replay, race, rotation, sustained_race
from matweld.tuning.trial import stderr


class Peer(NamedTuple):
    name: str
    function: Callable[..., Any]
    inputs: Sequence[Any]


@with_job
def bench(
    job: Job,
    only: Only = "",
    seconds: Annotated[float, typer.Option(min=0, max=600, help="Run each side this long, at the power limit.")] = 0,
    back_to_back: Annotated[bool, typer.Option("--back-to-back", help="Put no PyTorch kernel between calls.")] = False,
    as_json: Json = False,
) -> None:
    """Check and time a fusion beside cuBLAS. FILE may also be a CSV file of workloads. Needs a GPU."""
    rows = RowRunner(job, only)
    require_gpu("bench", job.target, "use `matweld run`, which can simulate")
    torch.manual_seed(0)
    for own in track(rows.each(), "Timing", console=stderr, transient=True):
        if not stderr.is_terminal:
            stderr.print(f"Timing {escape(own.label)}", highlight=False)
        rows.attempt(own, functools.partial(_measured, seconds=seconds, back_to_back=back_to_back))
    if rows.done and not as_json:
        print(_table(rows.done, torch.cuda.get_device_name()))
    rows.finish(as_json)


def _measured(job: Job, seconds: float, back_to_back: bool) -> Iterator[Row]:
    """With `seconds`, each side runs for that long, and so at the power limit."""
    fd, inputs = job.load("cuda")
    program = job.program(fd, inputs)
    peer = bare_peer(job.workload) if job.workload else eager_peer(fd, inputs)
    error = checked_error(fd, inputs, program)
    sets, peer_sets = rotation(inputs), rotation(peer.inputs)
    replays = Replay(program, sets, None, back_to_back), Replay(peer.function, peer_sets, None, back_to_back)
    ours, theirs = sustained_race(replays, seconds) if seconds else race(replays)
    kernels = program.kernels
    yield {
        "peer": peer.name,
        "microseconds": ours,
        "peer_microseconds": theirs,
        "speedup": theirs / ours,
        "tflops": sum(step.flops for step in program._gemms) / ours / 1e6,
        "error": error,
        "spill_bytes": sum(kernel.resources.spill_bytes for kernel in kernels),
        "ptxas_warnings": sum(len(kernel.resources.warnings) for kernel in kernels),
        "max_ways": max((kernel.bank_conflicts().max_ways for kernel in kernels), default=1),
        "kernels": [{"kernel": kernel.name, "params": kernel.params.given()} for kernel in kernels],
    }


def bare_peer(work: Workload) -> Peer:
    """Which scales PyTorch's FP8 GEMM takes depends on the card. Where it refuses these, the bf16 GEMM stands in."""
    (function, inputs), name = work.bare(), "cuBLAS on equal groups" if work.groups else "cuBLAS"
    try:
        if work.dtype in FP8:
            function(*inputs)
    except (RuntimeError, ValueError):
        halves = replace(work, op="swiglu" if "swiglu" in work.op else "matmul", dtype="bf16")
        return Peer(f"{name} in bf16", *halves.bare())
    return Peer(f"{name} in bf16" if work.dtype == "nvfp4" else name, function, inputs)


def eager_peer(fd: FusionDefinition, inputs: Sequence[Any]) -> Peer:
    inputs = fd._inputs(inputs)
    graph = fd._graph_for(inputs)
    return Peer("eager", lambda *xs: graph.evaluate(xs), inputs)


def _table(rows: Sequence[Row], card: str) -> str:
    width = max(4, *(len(row["name"]) for row in rows))
    line = (
        "{group:10}{name:{width}}  {microseconds:9.2f}  {peer_microseconds:9.2f}  {speedup:5.3f}  {tflops:7.1f}"
        "  {error:7.1e}  {spill_bytes:6}  {ptxas_warnings:5}  {max_ways:4}  {peer}"
    )
    lines = [
        f"{card}; microseconds; speed is the peer's time over ours",
        f"{'group':10}{'name':{width}}    matweld       peer  speed  TFLOP/s    error  spills  C75xx  ways  peer",
        *(line.format(width=width, **row) for row in rows),
    ]
    if len(rows) > 1:
        lines.append(f"Geometric mean of the speeds: {statistics.geometric_mean(row['speedup'] for row in rows):.3f}")
    return "\n".join(lines)
