"""Times calls on the GPU by interleaved replays of CUDA graphs. docs/benchmarks.md gives the method."""

import functools
import gc
import itertools
import math
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import torch

from matweld.runtime.functions import captured_by
from matweld.runtime.tensors import copy_of

# Calls rotate through this many bytes of inputs, which is three times an H100's L2, or twice the card's own if more.
ROTATED_BYTES = 150_000_000
MAX_SETS, MAX_BYTES = 256, 4 << 30  # the bytes count the whole storage of a view
REPLAYS, TURNS = 9, 3


@functools.cache
def _capture_stream(device: int) -> torch.cuda.Stream:
    """All graphs share one stream, since the allocator reuses memory only within a stream."""
    return torch.cuda.Stream(device)


class Replay:
    """A CUDA graph that calls a function once on each set of inputs.

    A small PyTorch kernel follows each call, as in a model, so that no call overlaps the next. Its time counts.
    """

    def __init__(
        self, function: Callable[..., Any], sets: Sequence[Sequence[Any]], pool: Any = None, back_to_back: bool = False
    ) -> None:
        self.graph, self.calls = torch.cuda.CUDAGraph(), len(sets)
        self.sets, self.other = sets, torch.zeros(32, device="cuda").add_(1)  # the graph holds only their addresses
        torch.cuda.synchronize()
        with torch.cuda.stream(_capture_stream(torch.cuda.current_device())), captured_by(self.graph):
            for inputs in (sets[0], sets[-1]):  # a copy is no view, and may be traced anew
                function(*inputs)
            self.graph.capture_begin(pool, "thread_local")  # a data loader may be at work
            try:
                for inputs in sets:
                    function(*inputs)
                    if not back_to_back:
                        self.other.add_(1)
            finally:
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
    """Returns enough copies of the inputs that no call finds its own still in L2 from the last replay."""
    gc.collect()  # freeing an old graph during a capture would break that
    torch.cuda.empty_cache()  # what earlier graphs held
    rotated = max(ROTATED_BYTES, 2 * torch.cuda.get_device_properties(torch.cuda.current_device()).L2_cache_size)
    copies = range(count_of_sets(inputs, rotated) - 1)
    return [inputs, *([copy_of(x) if isinstance(x, torch.Tensor) else x for x in inputs] for _ in copies)]


def count_of_sets(inputs: Sequence[Any], rotated: int) -> int:
    tensors = [x for x in inputs if isinstance(x, torch.Tensor)]
    read, held = sum(x.nbytes for x in tensors), sum(x.untyped_storage().nbytes() for x in tensors)
    return min(MAX_SETS, max(2, math.ceil(rotated / max(read, 1))), 1 + MAX_BYTES // max(held, 1))


def race(replays: Sequence[Replay]) -> list[float]:
    """Returns median times. The graphs are interleaved in a rotating order, since the clock drops as they run.

    A first round, which is not counted, warms up and fills the queue.
    """
    timers: list[list[Callable[[], float]]] = [[] for _ in replays]
    for first, offset in itertools.product(range(REPLAYS + 1), range(len(replays))):
        turn = (first + offset) % len(replays)
        timers[turn].append(replays[turn].start())
    return [statistics.median(timer() for timer in own[1:]) for own in timers]


def sustained_race(replays: Sequence[Replay], seconds: float) -> list[float]:
    """Returns median times at the power limit. Each graph runs `seconds` in all; each turn's first half is warm-up."""
    samples: list[list[float]] = [[] for _ in replays]
    counts = [math.ceil(1e6 * seconds / TURNS / (replay.start()() * replay.calls)) for replay in replays]
    for _, turn in itertools.product(range(TURNS), range(len(replays))):
        timers = [replays[turn].start() for _ in range(counts[turn])]
        samples[turn].append(statistics.mean(timer() for timer in timers[len(timers) // 2 :]))
    return list(map(statistics.median, samples))
