"""A kernel of anyone's, with its launch."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from matweld.analysis.banks.report import BankReport, Sampling, Skipped
from matweld.analysis.ptx import counting, machine_code, remedies
from matweld.analysis.ptx.launch import Launch
from matweld.analysis.ptx.program import Program
from matweld.analysis.ptx.special import Shape
from matweld.analysis.ptx.tally import Tally
from matweld.codegen.target import TARGETS
from matweld.codegen.toolchain import sass
from matweld.fusion.caller import warn
from matweld.fusion.errors import InputError, SimulationError


class Coverage(NamedTuple):
    """What a check that found no fault has left out."""

    unanalysed: Sequence[Skipped]
    sampled: Sampling | None
    assumed: Sequence[Skipped] = ()

    def __str__(self) -> str:
        lines = [f"NOT ANALYSED: {entry.label}, because {entry.reason}." for entry in self.unanalysed]
        lines += [f"ASSUMED: {entry.label} is no race, though {entry.reason}." for entry in self.assumed]
        if self.sampled:
            lines.append(f"{self.sampled}, so a fault in another would be missed.")
        return "\n".join(lines)


class LoadedKernel:
    """`load` makes one. Each method runs the launch anew, on the CPU."""

    def __init__(
        self,
        name: str,
        arch: str,
        program: Program,
        shape: Shape,
        args: list[Any],
        machine: Callable[[], list[sass.Instruction]],
    ) -> None:
        self.name, self.arch, self.args = name, arch, args
        self._program, self._shape, self._machine = program, shape, machine
        self.grid, self.block, self.cluster = shape.grid, shape.block, shape.cluster
        self.dynamic_smem = shape.dynamic_smem
        used = Launch(program, shape, args, "check").layout.static_bytes + shape.dynamic_smem
        limit = (TARGETS.get(arch) or TARGETS.get(f"{arch}a") or TARGETS["sm_90a"]).smem_bytes
        if used > limit:
            raise InputError(
                f"{name} would have {used:,} bytes of shared memory, and a CTA of {arch} has at most {limit:,}"
            )

    @property
    def ptx(self) -> str:
        return self._program.module.text

    @functools.cached_property
    def _machine_code(self) -> machine_code.MachineCode:
        return machine_code.match(self._program, self._machine())

    def bank_conflicts(self) -> BankReport:
        """Every shared-memory access of the launch. A conflict comes with changes that were checked to remove it."""
        tally = Tally(self._machine_code.unrolled, self._machine_code.sunk)
        launch = Launch(self._program, self._shape, self.args, "count", tally)
        launch.run()
        accesses = counting.priced_accesses(launch, self._machine_code)
        report = counting.report_of(launch, accesses)
        return replace(report, fixes=remedies.fixes(launch, accesses)) if report.conflicts else report

    def check(self) -> None:
        """Raises `SimulationError` at a fault, or with the kind `unanalysed` if a part was not checked."""
        coverage = self._check()
        _require_whole(coverage, "no fault was found, but the check is incomplete")
        if coverage.sampled or coverage.assumed:
            warn(str(coverage), UserWarning)

    def _check(self) -> Coverage:
        launch = Launch(self._program, self._shape, self.args, "check")
        launch.run()
        is_triton = any(variable.name == "global_smem" for variable in launch.layout.spans)  # which does so by design
        reason = "several threads store values that are not known to one address; pass tensors to compare them"
        assumed = counting.skipped(launch, {} if is_triton else dict.fromkeys(launch.assumed_equal, reason))
        return Coverage(counting.skipped(launch, launch.notes), counting.sampling(launch), assumed)

    def simulate(self) -> None:
        """Runs the whole grid, with no check for races, and writes the results into the tensors of `args`."""
        given = (getattr(x, "tensor", x) for x in self.args)
        if any(isinstance(each, torch.Tensor) and each.is_cuda for each in given):
            raise InputError("simulate writes its results in place, so it takes tensors on the CPU")
        launch = Launch(self._program, self._shape, self.args, "run")
        launch.run()
        for _, buffer in launch.tensors:
            if buffer.taints is not None and (worst := int(buffer.taints.max())):
                launch.note(min(worst, len(launch.steps)) - 1, f"what {buffer.name} gets {launch.dependence(worst)}")
        _require_whole(Coverage(counting.skipped(launch, launch.notes), None), "the results are incomplete")

    def __repr__(self) -> str:
        return f"<LoadedKernel {self.name} for {self.arch}, grid {self.grid}, block {self.block}>"


def _require_whole(coverage: Coverage, text: str) -> None:
    if coverage.unanalysed:
        lines = tuple(dict.fromkeys(entry.line or 0 for entry in coverage.unanalysed))
        raise SimulationError(f"unanalysed: {text}.\n{coverage}", "unanalysed", lines)
