"""Times a fusion beside its peers. docs/benchmarks.md gives the method."""

import functools
import gc
import itertools
import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from matweld import accuracy
from matweld.definition import FusionDefinition
from matweld.fusion.errors import MatweldError
from matweld.scheduler.params import MatmulParams

# Of inputs, three times an H100's L2. A card with a larger one rotates at least twice its own.
ROTATED_BYTES = 150_000_000
MAX_SETS = 256
REPLAYS = 9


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


@functools.cache
def _capture_stream() -> torch.cuda.Stream:
    """One for all graphs, since the allocator reuses memory only within a stream."""
    return torch.cuda.Stream()


class Replay:
    """One call on each input set, captured in a CUDA graph."""

    def __init__(self, function: Callable[..., Any], sets: Sequence[Sequence[Any]], pool: Any = None) -> None:
        self.graph, self.calls = torch.cuda.CUDAGraph(), len(sets)
        self.sets = sets  # the graph holds only their addresses
        torch.cuda.synchronize()
        with torch.cuda.stream(_capture_stream()):
            for inputs in (sets[0], sets[-1]):  # a copy is no view, and may be traced anew
                function(*inputs)
            self.graph.capture_begin(pool)
            for inputs in sets:
                function(*inputs)
            self.graph.capture_end()
        torch.cuda.synchronize()

    def start(self) -> Callable[[], float]:
        """Queues one replay. The result waits for it, and gives the microseconds of one call."""
        began, ended = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        began.record()
        self.graph.replay()
        ended.record()

        def microseconds() -> float:
            ended.synchronize()
            return 1000 * began.elapsed_time(ended) / self.calls

        return microseconds


def rotation(inputs: Sequence[Any]) -> list[Sequence[Any]]:
    """Copies of the inputs, enough that no call finds its own in L2 from the last replay."""
    size = sum(x.nbytes for x in inputs if isinstance(x, torch.Tensor))
    gc.collect()  # freeing an old graph during a capture would break that
    torch.cuda.empty_cache()  # what earlier graphs held
    rotated = max(ROTATED_BYTES, 2 * torch.cuda.get_device_properties(torch.cuda.current_device()).L2_cache_size)
    count = min(MAX_SETS, max(2, math.ceil(rotated / max(size, 1))))
    return [inputs, *([_copy(x) for x in inputs] for _ in range(count - 1))]


def _copy(x: Any) -> Any:
    """With the same strides and alignment, so that the same kernel runs."""
    if not isinstance(x, torch.Tensor):
        return x
    return x.new_empty(0).set_(x.untyped_storage().clone(), x.storage_offset(), x.shape, x.stride())


def race(replays: Sequence[Replay]) -> list[float]:
    """Median times. The contenders take turns, each round starting one further on, since the clock sags as they run.

    A first round, which is not counted, warms up and fills the queue.
    """
    timers: list[list[Callable[[], float]]] = [[] for _ in replays]
    for first, step in itertools.product(range(REPLAYS + 1), range(len(replays))):
        turn = (first + step) % len(replays)
        timers[turn].append(replays[turn].start())
    return [statistics.median(timer() for timer in own[1:]) for own in timers]


def measure(
    name: str,
    group: str,
    fd: FusionDefinition,
    inputs: Sequence[Any],
    params: MatmulParams,
    peer: Callable[..., Any],
    peer_inputs: Sequence[Any],
    batch_invariant: bool = False,
) -> Measurement:
    program = fd.compile(inputs, params=params, batch_invariant=batch_invariant)
    checks = accuracy.compare(fd, inputs, program(*inputs))
    for check in checks:
        if not check.ok:
            raise MatweldError(f"{name} was not timed, because its result {check}")
    sets, peer_sets = rotation(inputs), rotation(peer_inputs)
    ours, theirs = race([Replay(program, sets), Replay(peer, peer_sets)])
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
