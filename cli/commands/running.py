"""The commands that run a fusion, on the GPU or in the simulator."""

import dataclasses
from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

import torch
import typer

from matweld.analysis import LoadedKernel
from matweld.analysis.ptx.kernel import Coverage
from matweld.cli import accuracy
from matweld.cli.commands.conflicts import INCOMPLETE
from matweld.cli.foreign import Foreign, or_foreign
from matweld.cli.job import Job, subject
from matweld.cli.options import gpu_target, with_job
from matweld.cli.output import Json, Simulate, kernels_of, print_json, print_result, require_kernels
from matweld.cli.workloads import Workload
from matweld.frontends.nvfuser.definition import FusionDefinition
from matweld.fusion.errors import SimulationError, counted
from matweld.program import Program
from matweld.runtime.device import is_available
from matweld.tuning.trial import stderr


class _Outcome(NamedTuple):
    text: str
    unfused: list[str]
    outputs: list[dict[str, Any]]


@with_job
def run(job: Job, simulate: Simulate = False, as_json: Json = False) -> None:
    """Run a fusion, on the GPU or else in the simulator, and compare it with PyTorch. Exits with 1 if they differ."""
    jobs, gpu = job.each(), None if simulate else gpu_target()
    simulated = [own for own in jobs if own.target != gpu]
    if gpu and simulated:
        stderr.print(f"The GPU is an {gpu.arch}, so {simulated[0].target.arch} runs in the simulator.", highlight=False)
    skipped, outcomes = _too_large(simulated, len(jobs)), []
    for own in jobs:
        if own.label not in skipped:
            device = "cuda" if own.target == gpu else "cpu"
            text, unfused, outputs = _run_and_compare(*_prepared(own, device), device)
            outcomes.append(_Outcome(own.headed(text), unfused, own.tagged(outputs)))
    card = torch.cuda.get_device_name() if len(simulated) < len(jobs) else None
    _report(jobs, outcomes, skipped, as_json, card=card)


def _checked(kernel: LoadedKernel) -> Coverage | SimulationError:
    try:
        return kernel._check()
    except SimulationError as error:
        if error.kind == "limit":
            raise
        return error


def _foreign_check(foreign: Foreign, as_json: bool) -> None:
    launches, missed = foreign.analysed(_checked)
    kernels, sections = [], []
    for each in launches:
        result = each.result
        fault, coverage = (result, Coverage((), None)) if isinstance(result, SimulationError) else (None, result)
        kernels.append(each.launch | {"fault": fault and _described(fault)} | _covered(coverage))
        verdict = "The check is incomplete; the rest has no fault." if coverage.unanalysed else "No fault."
        sections.append("\n".join(filter(None, [each.heading, str(coverage), str(fault or verdict)])))
    first = next((kernel["fault"] for kernel in kernels if kernel["fault"]), None)
    status = 1 if first else INCOMPLETE if missed or any(kernel["unanalysed"] for kernel in kernels) else 0
    if as_json:
        print_json(not status, arch=launches[0].kernel.arch, fault=first, kernels=kernels, missed=missed)
    else:
        print_result(
            "\n\n".join([*sections, *(f"NOT ANALYSED: later launches, because {reason}." for reason in missed)])
        )
    raise typer.Exit(status)


def _covered(coverage: Coverage) -> dict[str, Any]:
    return {
        "unanalysed": list(map(dataclasses.asdict, coverage.unanalysed)),
        "assumed": list(map(dataclasses.asdict, coverage.assumed)),
        "sampled": coverage.sampled and dataclasses.asdict(coverage.sampled),
    }


def _described(error: SimulationError) -> dict[str, Any]:
    return {"kind": error.kind, "lines": error.lines, "message": str(error)}


@or_foreign(_foreign_check)
@with_job
def check(
    job: Job,
    protocol: Annotated[
        bool, typer.Option("--protocol", help="Check only the synchronization, for a fusion of any size.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Simulate for deadlocks, races, missing fences, stray accesses and wrong results. Exits with 1 if it finds one."""
    jobs = job.each()
    skipped = {} if protocol else _too_large(jobs, len(jobs))
    prepared = [_prepared(own, "meta" if protocol or own.label in skipped else "cpu") for own in jobs]
    require_kernels([program for _, program, _ in prepared])
    outcomes, faults = [], []
    for own, (fd, program, inputs) in zip(jobs, prepared, strict=True):
        has_data, checks = not protocol and own.label not in skipped, []
        full_size = ", nor in the launch at these sizes" if has_data else ""
        lines = [f"No fault in small launches that exercise the protocol{full_size}."]
        try:
            with stderr.status("Simulating"):
                checks = accuracy.checked(fd, inputs, program)[1] if has_data else []
                for kernel in kernels_of(program):
                    kernel.check()
        except SimulationError as error:
            faults += own.tagged([_described(error)])
            lines = [str(error)]
        lines += [f"Not checked, since it runs in PyTorch: {op}" for op in program.unfused]
        lines += [f"Output {index} {result}" for index, result in enumerate(checks)]
        outcomes.append(_Outcome(own.headed("\n".join(lines)), program.unfused, own.tagged(_results(checks))))
    _report(jobs, outcomes, skipped, as_json, fault=faults[0] if faults else None)


def _too_large(simulated: Sequence[Job], total: int) -> dict[str, str]:
    """Says why programs are too large to simulate. That is an error, except for some of a script's meta programs."""
    skipped = {}
    for job in simulated:
        try:
            for step in job.compile()[1]._gemms:  # before the inputs are allocated
                step.check_work()
        except SimulationError as error:
            skipped[job.label] = str(error)
            if not job.recorded or job.recorded.device.type != "meta" or len(skipped) == total:
                raise
    return skipped


def _prepared(job: Job, device: str) -> tuple[FusionDefinition, Program, list[Any]]:
    torch.manual_seed(0)
    fd, inputs = job.load(device)
    with stderr.status("Compiling"):
        return fd, job.program(fd, inputs), inputs


def _results(checks: list[accuracy.Accuracy]) -> list[dict[str, Any]]:
    return [dataclasses.asdict(check) | {"ok": check.ok} for check in checks]


def _run_and_compare(fd: FusionDefinition, program: Program, inputs: list[Any], device: str) -> _Outcome:
    where = torch.cuda.get_device_name() if device == "cuda" else "the simulator"
    with stderr.status(f"Running on {where}"):
        outputs, checks = accuracy.checked(fd, inputs, program)
    lines = [f"Ran {counted(len(kernels_of(program)), 'kernel')} for {program._target.arch} on {where}."]
    lines += [f"Left to PyTorch: {op}" for op in program.unfused]
    for index, (output, check) in enumerate(zip(outputs, checks, strict=True)):
        lines.append(f"Output {index}, {output.dtype} {list(output.shape)}, {check}")
    return _Outcome("\n".join(lines), program.unfused, _results(checks))


def _report(
    jobs: Sequence[Job], outcomes: Sequence[_Outcome], skipped: dict[str, str], as_json: bool, **more: Any
) -> None:
    unfused = [op for outcome in outcomes for op in outcome.unfused]
    outputs = [output for outcome in outcomes for output in outcome.outputs]
    ok = not more.get("fault") and all(output["ok"] for output in outputs)
    if as_json:
        if jobs[0].recorded:
            more["skipped"] = skipped
        print_json(ok, **subject(jobs), **more, unfused=unfused, outputs=outputs)
    else:
        left = [f"Skipped the result of {label}: {reason}" for label, reason in skipped.items()]
        print("\n\n".join([*(outcome.text for outcome in outcomes), *left]))
    if not ok:
        raise typer.Exit(1)


def demo() -> None:
    """Define a fusion, show its schedule and bank report, compile it, run it and compare it with PyTorch."""
    device = "cuda" if is_available() else "cpu"
    sizes = (4096, 3072, 768) if device == "cuda" else (256, 384, 256)
    workload = Workload("demo", "bias_gelu", "bf16", "TN", *sizes)
    torch.manual_seed(0)
    fd, inputs = workload.definition(), workload.inputs(device)
    program = fd.compile(inputs)
    (kernel,) = program.kernels
    print(f"== The fusion\n{fd}\n\n== Its schedule\n{program.explain(verbose=True)}\n")
    print(f"== Bank report\n{kernel.bank_conflicts()}")
    with stderr.status("Compiling"):
        size, resources = len(kernel.cubin), kernel.resources
    print(f"\n== Compiled\n{kernel.cuda.count(chr(10))} lines of CUDA gave a cubin of {size:,} bytes: {resources}")
    print("\n== Result")
    outcome = _run_and_compare(fd, program, inputs, device)
    print(outcome.text)
    if not all(output["ok"] for output in outcome.outputs):
        raise typer.Exit(1)
