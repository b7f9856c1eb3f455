"""The commands that run a fusion, on the GPU or in the simulator."""

import dataclasses
from typing import Annotated, Any

import torch
import typer

from matweld import accuracy
from matweld.analysis.simulator import check_work
from matweld.cli.options import Job, gpu_target, with_job
from matweld.cli.output import Json, Simulate, kernels_of, print_json, stderr
from matweld.definition import FusionDefinition
from matweld.fusion.errors import SimulationError, counted
from matweld.program import Program
from matweld.runtime.device import is_available
from matweld.workloads import Workload


@with_job
def run(job: Job, simulate: Simulate = False, as_json: Json = False) -> None:
    """Run a fusion, on the GPU or else in the simulator, and compare it with PyTorch. Exits with 1 if they differ."""
    own = None if simulate else gpu_target()
    if own and own != job.target:
        stderr.print(f"The GPU is an {own.arch}, so {job.target.arch} runs in the simulator.", highlight=False)
    device = "cuda" if own == job.target else "cpu"
    _run_and_compare(*_prepared(job, device), device, as_json)


@with_job
def check(
    job: Job,
    protocol: Annotated[
        bool, typer.Option("--protocol", help="Check only the protocol, which works for a fusion of any size.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Simulate for deadlocks, races, missing fences, stray accesses and wrong results. Exits with 1 if it finds one."""
    fd, program, inputs = _prepared(job, "meta" if protocol else "cpu")
    kernels, checks, fault = kernels_of(program), [], None
    try:
        with stderr.status("Simulating"):
            checks = [] if protocol else accuracy.compare(fd, inputs, program(*inputs))
            for kernel in kernels:
                kernel.check()
    except SimulationError as error:
        fault = {"kind": error.kind, "lines": error.lines, "message": str(error)}
    ok = fault is None and all(check.ok for check in checks)
    if as_json:
        print_json(ok, arch=job.target.arch, fault=fault, unfused=program.unfused, outputs=_results(checks))
    else:
        launches = "small launches that exercise the protocol" + ", nor in the launch at these sizes" * (not protocol)
        print(fault["message"] if fault else f"No fault in {launches}.")
        for op in program.unfused:
            print(f"Not checked, since it runs in PyTorch: {op}")
        for index, result in enumerate(checks):
            print(f"Output {index} {result}")
    if not ok:
        raise typer.Exit(1)


def _prepared(job: Job, device: str) -> tuple[FusionDefinition, Program, list[Any]]:
    torch.manual_seed(0)
    if device == "cpu":  # before the inputs are allocated
        for step in job.compile()[1]._gemms:
            check_work(step.m, step.n, step.k, step.batches)
    fd, inputs = job.load(device)
    with stderr.status("Compiling"):
        return fd, job.program(fd, inputs), inputs


def _results(checks: list[accuracy.Accuracy]) -> list[dict[str, Any]]:
    return [dataclasses.asdict(check) | {"ok": check.ok} for check in checks]


def _run_and_compare(fd: FusionDefinition, program: Program, inputs: list[Any], device: str, as_json: bool) -> None:
    card = torch.cuda.get_device_name() if device == "cuda" else None
    arch, where = program._target.arch, card or "the simulator"
    with stderr.status(f"Running on {where}"):
        outputs = program(*inputs)
        checks = accuracy.compare(fd, inputs, outputs)
    ok = all(check.ok for check in checks)
    if as_json:
        print_json(ok, arch=arch, card=card, unfused=program.unfused, outputs=_results(checks))
    else:
        print(f"Ran {counted(len(program.kernels + program.copy_kernels), 'kernel')} for {arch} on {where}.")
        for op in program.unfused:
            print(f"Left to PyTorch: {op}")
        for index, (output, check) in enumerate(zip(outputs, checks, strict=True)):
            print(f"Output {index}, {output.dtype} {list(output.shape)}, {check}")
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
    print(f"== The fusion\n{fd}\n\n== Its schedule\n{program.explain()}\n\n== Bank report\n{kernel.bank_conflicts()}")
    with stderr.status("Compiling"):
        size, resources = len(kernel.cubin), kernel.resources
    print(f"\n== Compiled\n{kernel.cuda.count(chr(10))} lines of CUDA gave a cubin of {size:,} bytes: {resources}")
    print("\n== Result")
    _run_and_compare(fd, program, inputs, device, as_json=False)
