"""The command that puts schedules of one fusion side by side."""

import re
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Any

import torch
import typer

from matweld.cli.accuracy import checked_error
from matweld.cli.job import Job, subject
from matweld.cli.options import gpu_target, param_value, with_job
from matweld.cli.output import Json, print_json, print_result
from matweld.fusion.errors import BankConflictWarning, InputError, ScheduleError, shortened
from matweld.runtime.steps import GemmStep
from matweld.scheduler.params import FIELDS, MatmulParams
from matweld.scheduler.search.reasons import account_of
from matweld.tuning.timer import Replay, race, rotation
from matweld.tuning.trial import stderr

Report = dict[str, Any]
_WITH = 'A schedule to compare, such as "cta_tile=128x128x64 pingpong=true". Give it once for each.'
_ROWS = {
    "ctas": "CTAs",
    "threads": "threads",
    "smem_bytes": "shared memory, bytes",
    "registers": "registers",
    "spill_bytes": "spills, bytes",
    "wavefronts": "wavefronts",
    "ideal_wavefronts": "ideal wavefronts",
    "predicted_microseconds": "predicted microseconds",
}


@with_job
def compare(
    job: Job,
    others: Annotated[list[str], typer.Option("--with", help=_WITH, show_default=False)],
    as_json: Json = False,
) -> None:
    """Put schedules side by side. The first is that of the flags, and each --with changes some of those."""
    schedules = [MatmulParams(), *map(parsed_params, others)]
    jobs, gpu = job.each(), gpu_target()
    torch.manual_seed(0)
    with stderr.status("Compiling"), warnings.catch_warnings(action="ignore", category=BankConflictWarning):
        compared = [(own, reports) for own in jobs if (reports := _compared(own, schedules, own.target == gpu))]
    if not compared:
        raise InputError("this fusion has no GEMM kernel, and so no schedule; `matweld explain` says why")
    card = torch.cuda.get_device_name() if any(own.target == gpu for own in jobs) else None
    if as_json:
        print_json(True, **subject(jobs), card=card, schedules=[x for own, each in compared for x in own.tagged(each)])
    else:
        print_result("\n\n".join(own.headed(_table(reports, card)) for own, reports in compared))


def parsed_params(text: str) -> MatmulParams:
    """Takes values as the flags do, and also as `MatmulParams` prints them."""
    first, *parts = re.split(r"([A-Za-z][\w-]*)\s*=", text.strip().removeprefix("MatmulParams("))
    if first.strip() or not parts:
        raise InputError(f'--with takes params such as "stages=3 cluster=2x1", not {shortened(text)!r}')
    given: dict[str, Any] = {}
    for spelled, value in zip(parts[::2], parts[1::2], strict=True):
        name, value = spelled.lower().replace("-", "_"), value.strip("()[]'\",; \t")
        if name not in FIELDS:
            raise InputError(f"--with names {shortened(spelled)!r}, which is not one of {', '.join(FIELDS)}")
        if FIELDS[name].type == bool | None:
            given[name] = {"true": True, "false": False}.get(value.lower(), value)
        elif FIELDS[name].type == int | None:
            given[name] = int(value) if re.fullmatch(r"[0-9]{1,12}", value) else value
        else:
            given[name] = param_value(name, value)
    return MatmulParams(**given)


def _compared(job: Job, schedules: Sequence[MatmulParams], is_timed: bool) -> list[Report]:
    fd, inputs = job.load("cuda" if is_timed else "meta")
    first = job.program(fd, inputs)
    if not first._gemms:
        return []
    programs, request = [first], first._compiler.request
    for params in schedules[1:]:
        try:
            merged = replace(request.params or MatmulParams(), **params.given())
            programs.append(fd._program(fd._inputs(inputs), replace(request, params=merged)))
        except ScheduleError as error:
            raise ScheduleError(f"with {params}, {error}") from None
    times: Sequence[float | None] = [None] * len(programs)
    if is_timed:
        for program in programs:
            checked_error(fd, inputs, program)
        sets = rotation(fd._inputs(inputs))
        times = race([Replay(lambda *given, x=program: x._run(given), sets) for program in programs])
    return [
        {"with": params.given(), "microseconds": time, "kernels": list(map(_kernel, program._gemms))}
        for params, program, time in zip(schedules, programs, times, strict=True)
    ]


def _kernel(step: GemmStep) -> Report:
    kernel = step.kernel
    resources, banks = kernel.resources, kernel.bank_conflicts()
    return {
        "kernel": kernel.name,
        "params": kernel.params.given(),
        "ctas": kernel.ir.launch.ctas(kernel._layouts),
        **{name: getattr(resources, name) for name in ("threads", "smem_bytes", "registers", "spill_bytes")},
        **{name: getattr(banks, name) for name in ("wavefronts", "ideal_wavefronts")},
        "predicted_microseconds": account_of(kernel._schedule, step.m).microseconds,
    }


def _rows(reports: Sequence[Report]) -> Iterator[tuple[str, list[Any]]]:
    products = list(zip(*(report["kernels"] for report in reports), strict=True))
    for number, kernels in enumerate(products, start=1):
        yield f"GEMM {number}" if products[1:] else "", [chr(ord("A") + i % 26) for i in range(len(reports))]
        params = ((name, [kernel["params"].get(name) for kernel in kernels]) for name in FIELDS)
        yield from ((name, values) for name, values in params if len(set(values)) > 1)
        yield from ((label, [kernel[name] for kernel in kernels]) for name, label in _ROWS.items())
    if (times := [report["microseconds"] for report in reports])[0] is not None:
        yield "measured microseconds", times
        yield "speed against A", [f"{times[0] / time:.3f}" for time in times]


def _cell(value: Any) -> str:
    if isinstance(value, tuple):
        return "x".join(map(str, value))
    return {int: "{:,}", float: "{:.2f}", type(None): "-"}.get(type(value), "{}").format(value)


def _table(reports: Sequence[Report], card: str | None) -> str:
    rows = [[label, *map(_cell, values)] for label, values in _rows(reports)]
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = [
        label.ljust(first) + "".join(x.rjust(n + 2) for x, n in zip(cells, widths, strict=True))
        for label, *cells in rows
    ]
    lines.append("")
    for letter, report in zip(rows[0][1:], reports, strict=True):
        given = " ".join(f"{name}={_cell(value)}" for name, value in report["with"].items())
        lines.append(f"{letter}: {given or 'as given'}; {', '.join(kernel['kernel'] for kernel in report['kernels'])}")
    is_timed = reports[0]["microseconds"] is not None
    lines.append(
        f"Measured on {card}, over the whole program." if is_timed else "Not measured: that needs a GPU of this target."
    )
    return "\n".join(lines)
