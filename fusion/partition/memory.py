"""Estimates the peak of memory that an order of execution needs, so that no reordering undoes a loop over chunks."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

SLACK_SHARE, SLACK_BYTES = 1 / 16, 16 << 20  # by which a better order may raise the peak


class Footprint(NamedTuple):
    """The values that one step makes, with their bytes, and those that it reads."""

    makes: Mapping[Any, int]
    reads: Iterable[Hashable]


def peak_bytes(steps: Sequence[Footprint]) -> int:
    """A value lives from the first step that makes it to the last that reads it."""
    last = {value: number for number, step in enumerate(steps) for value in (*step.makes, *step.reads)}
    live, total, peak = dict[Hashable, int](), 0, 0
    for number, step in enumerate(steps):
        for value, size in step.makes.items():
            if value not in live:
                live[value] = size
                total += size
        peak = max(peak, total)
        total -= sum(live.pop(value, 0) for value in (*step.makes, *step.reads) if last[value] == number)
    return peak


def allowed_bytes(steps: Sequence[Footprint]) -> float:
    """The highest peak that another order of these steps may have."""
    return peak_bytes(steps) * (1 + SLACK_SHARE) + SLACK_BYTES
