"""A CTA's tensor memory: its allocations, each of which checks an access against the earlier ones that it overlaps."""

import functools
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from matweld.analysis.simulator.faults import Fault, Site
from matweld.analysis.simulator.ordering import Events, contains

TMEM_LANES, TMEM_COLUMNS = 128, 512
BAND = 16  # lanes; every access takes whole bands


@functools.lru_cache(maxsize=4096)
def cells(bands: range, first: int, columns: int) -> int:
    """A bit for each of these columns in each band."""
    return sum((1 << columns) - 1 << band * TMEM_COLUMNS + first for band in bands)


class Order(NamedTuple):
    """What the threads that run an instruction know to be complete: now, and at their last fence::after_thread_sync."""

    site: Site
    known: Events
    acquired: Events


@dataclass(slots=True)
class Use:
    """An MMA's write or a load's read."""

    site: Site
    cells: int  # those that no later write has covered
    event: int  # its completion; for a load, the next bit says that fence::before_thread_sync has followed
    pipeline: tuple[object, ...] | None = None  # MMAs that agree in it run in the order of their issue
    is_waited_for: bool = False  # a load, by its own warp


class Allocation:
    def __init__(self, first: int, columns: int, made: Site, event: int) -> None:
        self.first, self.columns, self.made, self.event = first, columns, made, event
        self.values = np.full((TMEM_LANES, columns), np.nan, np.float32)
        self._writes: list[Use] = []
        self._reads: list[Use] = []

    def __str__(self) -> str:
        return f"columns {self.first} to {self.first + self.columns - 1}"

    def holds(self, first: int, columns: int) -> bool:
        return self.first <= first and first + columns <= self.first + self.columns

    def read(self, new: Use, order: Order) -> None:
        self._require_written(new, "reads")
        for old in self._writes:
            if shared := old.cells & new.cells:
                _require_after(old, order, "reads", shared)
        self._reads.append(new)

    def write(self, new: Use, order: Order, adds: bool) -> None:
        if adds:
            self._require_written(new, "adds to")
        for old in self._writes + self._reads:
            if shared := old.cells & new.cells:
                if old.pipeline != new.pipeline:
                    _require_after(old, order, "writes", shared)
                old.cells ^= shared
        self._writes = [old for old in self._writes if old.cells] + [new]
        self._reads = [old for old in self._reads if old.cells]

    def require_idle(self, order: Order) -> None:
        for old in self._writes + self._reads:
            _require_after(old, order, "frees", old.cells)

    def _require_written(self, new: Use, does: str) -> None:
        unwritten = new.cells
        for old in self._writes:
            unwritten &= ~old.cells
        if unwritten:
            raise Fault("unwritten", f"{does} {_place(unwritten)}, which nothing has written")


def _place(bits: int) -> str:
    """The lowest band among these cells."""
    band, first = divmod((bits & -bits).bit_length() - 1, TMEM_COLUMNS)
    last = (bits >> band * TMEM_COLUMNS & (1 << TMEM_COLUMNS) - 1).bit_length() - 1
    return f"columns {first} to {last} in lanes {band * BAND} to {band * BAND + BAND - 1} of tensor memory"


def _require_after(old: Use, order: Order, does: str, shared: int) -> None:
    is_load = old.pipeline is None
    if contains(order.acquired, old.event + is_load) or (old.is_waited_for and old.site.warp == order.site.warp):
        return
    does = f"{does} {_place(shared)}"
    if not contains(order.known, old.event):
        text = f"{does} while {old.site} may still be {'reading' if is_load else 'writing'} them"
        if not is_load and does.startswith("writes"):
            text += "; MMAs keep their order only with one thread, shape, kind and accumulator"
        raise Fault("race", text, old.site)
    side = "after" if contains(order.known, old.event + is_load) else "before"
    text = f"{does}, which {old.site} {'read' if is_load else 'wrote'}"
    raise Fault("fence", f"{text}, with no tcgen05.fence::{side}_thread_sync {side} the barrier between them", old.site)


@dataclass
class TensorMemory:
    allocations: list[Allocation] = field(default_factory=list)
    latest: Allocation | None = None  # whether freed or not
    closed: Site | None = None  # no allocation may follow it

    def room_for(self, columns: int) -> int | None:
        """The highest free place, so that a kernel which takes its address to be 0 goes out of bounds."""
        for first in range(TMEM_COLUMNS - columns, -1, -columns):
            if all(first + columns <= old.first or old.first + old.columns <= first for old in self.allocations):
                return first
        return None

    def close(self, site: Site, known: Events) -> None:
        if (last := self.latest) and last.made.warp != site.warp and not contains(known, last.event):
            raise Fault("allocation", f"could as well come before {last.made}, since nothing orders them", last.made)
        self.closed = site

    def holding(self, first: int, columns: int, known: Events) -> Allocation:
        for allocation in self.allocations:
            if allocation.holds(first, columns):
                if not contains(known, allocation.event):
                    made = allocation.made
                    raise Fault("race", f"takes {allocation}, and nothing orders {made} before it", made)
                return allocation
        held = " and ".join(map(str, self.allocations)) or "none"
        text = f"is out of bounds: it takes columns {first} to {first + columns - 1} of tensor memory"
        raise Fault("bounds", f"{text}, and the CTA holds {held}", *(each.made for each in self.allocations))
