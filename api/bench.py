"""Times a fusion beside its peers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from matweld import accuracy
from matweld.definition import FusionDefinition
from matweld.fusion.errors import MatweldError
from matweld.program import Program
from matweld.timer import Replay, race, rotation, sustained_race


@dataclass(frozen=True)
class Measurement:
    """Times are in microseconds. `peer` is the bare cuBLAS GEMM, or eager PyTorch for a fusion from a file."""

    name: str
    group: str
    microseconds: float
    peer_microseconds: float
    tflops: float
    error: float
    spill_bytes: int
    ptxas_warnings: int
    max_ways: int
    params: str

    @property
    def speedup(self) -> float:
        return self.peer_microseconds / self.microseconds


def measure(
    name: str,
    group: str,
    fd: FusionDefinition,
    inputs: Sequence[Any],
    program: Program,
    peer: Callable[..., Any],
    peer_inputs: Sequence[Any],
    seconds: float = 0,
) -> Measurement:
    """With `seconds`, each side runs for that long, and so at the power limit."""
    checks = accuracy.compare(fd, inputs, program(*inputs))
    for check in checks:
        if not check.ok:
            raise MatweldError(f"{name} was not timed, because its result {check}")
    sets, peer_sets = rotation(inputs), rotation(peer_inputs)
    replays = Replay(program, sets), Replay(peer, peer_sets)
    ours, theirs = sustained_race(replays, seconds) if seconds else race(replays)
    kernels = program.kernels
    return Measurement(
        name=name,
        group=group,
        microseconds=ours,
        peer_microseconds=theirs,
        tflops=sum(2 * step.batches * step.m * step.n * step.k for step in program._gemms) / ours / 1e6,
        error=max(check.error for check in checks),
        spill_bytes=sum(kernel.resources.spill_bytes for kernel in kernels),
        ptxas_warnings=sum(len(kernel.resources.warnings) for kernel in kernels),
        max_ways=max((kernel.bank_conflicts().max_ways for kernel in kernels), default=1),
        params="; ".join(repr(kernel.params) for kernel in kernels if kernel.params.given()),
    )


def bare_gemm(a: torch.Tensor, b: torch.Tensor, *_: Any) -> torch.Tensor:
    return a @ b
