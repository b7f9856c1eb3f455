"""Checks each access of a cluster's shared memory against the earlier ones.

Memory is cut into cells of the kernel's smallest access. A cell remembers its last write. Reads are kept in a list, and
a write takes its own cells out of it.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from matweld.analysis.banks.rules import Flags, Integers
from matweld.analysis.ptx.ordering import COPY, FENCED, READ, WRITE, Ordering
from matweld.analysis.simulator.faults import Fault, Kind, Site

if TYPE_CHECKING:
    from matweld.analysis.ptx.cluster import Cluster


class Access(NamedTuple):
    """One instruction's access, with a row of cells for each of its threads."""

    position: int  # of the instruction
    threads: Integers
    cells: Integers
    kind: int  # READ, WRITE or COPY
    event: int | None = None  # the completion of an asynchronous access, other than cp.async
    is_async_proxy: bool = False
    is_atomic: bool = False
    differs: Callable[[], Flags] | None = None  # for a store, the cells where it is known to change the value


@dataclass
class _Read:
    position: int
    threads: Integers  # these two are flat
    cells: Integers
    time: int  # or its event
    is_event: bool
    is_atomic: bool
    first: int
    last: int


class Races:
    def __init__(self, cells: int, ordering: Ordering, is_strict: bool, cluster: "Cluster") -> None:
        """`is_strict` asks for the rules of generated kernels."""
        self._ordering, self._is_strict, self._cluster = ordering, is_strict, cluster
        self._time, self._clock, self._writer, self._position = (np.zeros(cells, np.int32) for _ in range(4))
        self._is_atomic, self._has_atomics = np.zeros(cells, bool), False
        self._rows = np.zeros(cells, np.int32)  # during a write, one more than the row that writes each cell
        self._reads: dict[Hashable, _Read] = {}

    def read(self, access: Access) -> None:
        self._after_writes(access)
        key = access.position, access.cells.tobytes(), access.threads.tobytes()
        time = access.event or self._ordering.tick()
        if (old := self._reads.get(key)) and len(old.cells) == access.cells.size:
            old.time = time  # the later of two equal reads stands for both
            return
        threads, cells = access.threads.repeat(access.cells.shape[1]), access.cells.ravel()
        span = int(cells.min()), int(cells.max())
        self._reads[key] = _Read(
            access.position, threads, cells, time, access.event is not None, access.is_atomic, *span
        )

    def write(self, access: Access) -> None:
        cells, rows = access.cells, np.arange(1, len(access.threads) + 1, dtype=np.int32)[:, None]
        self._after_writes(access)
        self._rows[cells] = rows
        if self._reads:
            self._after_reads(access)
        self._rows[cells] = 0
        self._time[cells] = access.event or self._ordering.tick()
        self._clock[cells] = -1 if access.event else access.kind * self._ordering.size + access.threads[:, None]
        self._writer[cells], self._position[cells] = access.threads[:, None], access.position
        self._has_atomics |= access.is_atomic
        if self._has_atomics:
            self._is_atomic[cells] = access.is_atomic

    def check_overlap(self, access: Access) -> None:
        """Follows a store. Where several of its threads wrote one cell, only one has been recorded."""
        if (lost := self._writer.take(access.cells) != access.threads[:, None]).any():
            if not self._is_strict:
                if (lost & self._cluster.shared.is_unknown(access.cells)).any():
                    self._cluster.launch.assumed_equal.add(access.position)
                lost &= access.differs() if access.differs else False
            if lost.any():
                row, column = np.argwhere(lost)[0]
                cell, values = int(access.cells[row, column]), "" if self._is_strict else "different values to "
                other = self._cluster.site(int(self._writer[cell]), access.position)
                text = f"writes {values}{self._cluster.shared.describe(cell)} from several threads, as does {other}"
                raise self._fault("race", access, row, text, other)

    def forget_reads(self) -> None:
        """Follows a barrier of the whole cluster, which orders every ordinary read before all that is to come."""
        if not self._is_strict:
            self._reads = {key: read for key, read in self._reads.items() if read.is_event}

    def _after_writes(self, access: Access) -> None:
        cells, size = access.cells, self._ordering.size
        clocks, times = self._clock.take(cells), self._time.take(cells)
        known = self._ordering.knows(access.threads, clocks, times)
        if not known.all():
            if access.is_atomic:
                known |= self._is_atomic.take(cells)
            elif access.kind != READ and not self._is_strict and not access.event:
                by_another = self._writer.take(cells) != access.threads[:, None]
                is_twin = by_another & (self._position.take(cells) == access.position)
                if (is_twin & ~known & self._cluster.shared.is_unknown(cells)).any():
                    self._cluster.launch.assumed_equal.add(access.position)
                known |= is_twin & ~access.differs() if access.differs else is_twin
            self._require(known, "race", access)
        if access.is_async_proxy and (self._is_strict or access.kind == READ):
            is_generic = (clocks >= 0) & (times > 0)
            if not self._is_strict and self._cluster.code[access.position].opcode == "wgmma":
                is_generic &= clocks < COPY * size  # Triton goes from cp.async to wgmma with no fence
            if is_generic.any():
                fenced = self._ordering.knows(access.threads, np.maximum(clocks, 0) + FENCED * size, times)
                self._require(fenced | ~is_generic, "fence", access)

    def _require(self, known: Flags, kind: Kind, access: Access) -> None:
        if not known.all():
            row, column = np.argwhere(~known)[0]
            cell = int(access.cells[row, column])
            old = self._cluster.site(int(self._writer[cell]), int(self._position[cell]))
            raise self._conflict(kind, access, row, cell, old, wrote=True)

    def _after_reads(self, access: Access) -> None:
        first, last, size = int(access.cells.min()), int(access.cells.max()), self._ordering.size
        for key, read in list(self._reads.items()):
            if read.first > last or read.last < first or (read.is_atomic and access.is_atomic):
                continue
            if not (is_hit := (rows := self._rows.take(read.cells)) > 0).any():
                continue
            rows, readers = rows[is_hit] - 1, read.threads[is_hit][:, None]
            clocks, times = np.full_like(readers, -1) if read.is_event else readers, np.full_like(readers, read.time)
            checks: list[tuple[Kind, Integers]] = [("race", clocks)]
            if self._is_strict and access.is_async_proxy and not read.is_event:
                checks.append(("fence", clocks + FENCED * size))
            for kind, needed in checks:
                if not (known := self._ordering.knows(access.threads[rows], needed, times)).all():
                    at = int(known.argmin())
                    old = self._cluster.site(int(readers[at, 0]), read.position)
                    raise self._conflict(kind, access, rows[at], int(read.cells[is_hit][at]), old, wrote=False)
            if is_hit.all():
                del self._reads[key]
            else:
                read.threads, read.cells = read.threads[~is_hit], read.cells[~is_hit]

    def _conflict(self, kind: Kind, access: Access, row: int, cell: int, old: Site, wrote: bool) -> Fault:
        does = f"{'writes' if access.kind in (WRITE, COPY) else 'reads'} {self._cluster.shared.describe(cell)}"
        if kind == "fence":
            text = f"{does}, which {old} {'wrote' if wrote else 'read'}, with no fence.proxy.async between them"
        else:
            text = f"{does} while {old} may still be {'writing' if wrote else 'reading'} them"
        return self._fault(kind, access, row, text, old)

    def _fault(self, kind: Kind, access: Access, row: int, text: str, old: Site) -> Fault:
        self._cluster.thread = int(access.threads[row])
        return Fault(kind, text, old)
