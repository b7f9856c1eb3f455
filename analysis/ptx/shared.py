"""The shared memory of a cluster's CTAs, as one array."""

import re
from typing import TYPE_CHECKING, Any

import numpy as np

from matweld.analysis.banks.rules import Integers
from matweld.analysis.ptx.memory import require_aligned
from matweld.analysis.ptx.operands import Variable
from matweld.analysis.ptx.ordering import READ, WRITE, Ordering
from matweld.analysis.ptx.races import Access, Races
from matweld.analysis.ptx.values import UNWRITTEN, Taint, simplified
from matweld.analysis.simulator.faults import Fault
from matweld.analysis.simulator.shared import RANK_SHIFT, SMEM_START
from matweld.codegen.expr import round_up

if TYPE_CHECKING:
    from matweld.analysis.ptx.cluster import Cluster


class SharedLayout:
    """ptxas places the variables in turn. Those with no size all start at the dynamic shared memory, which is last."""

    def __init__(self, variables: list[Variable], dynamic_bytes: int, uses_reserved: bool) -> None:
        self.spans: dict[Variable, range] = {}
        end, dynamic = SMEM_START, [variable for variable in variables if not variable.size]
        for variable in variables:
            if variable.size:
                start = round_up(end, variable.alignment)
                self.spans[variable] = range(start, end := start + variable.size)
        self.static_bytes = end - SMEM_START
        start = round_up(end, max([16, *(variable.alignment for variable in dynamic)]))
        self.spans |= dict.fromkeys(dynamic, range(start, start + dynamic_bytes))
        self.whole = range(0 if uses_reserved else SMEM_START, start + dynamic_bytes if dynamic_bytes else end)

    def holding(self, offset: int) -> Variable | None:
        return next((variable for variable, span in self.spans.items() if offset in span), None)


def source_name(variable: Variable | None) -> str:
    """A mangled name ends in the source's own, after its length."""
    if variable is None:
        return "shared memory"
    name = re.sub(r"(?<=\D)_\d$", "", variable.name) if variable.name.startswith("_Z") else variable.name
    for found in re.finditer(r"(?=E(\d{1,3})(\w+)$)", name) if name.startswith("_Z") else ():
        if len(found[2]) == int(found[1]):
            return found[2]
    return variable.name


class SharedMemory:
    """An offset here counts through all CTAs of the cluster, each of which has `pitch` bytes."""

    def __init__(self, cluster: "Cluster") -> None:
        launch = cluster.launch
        self._cluster, self.layout, self._cell = cluster, launch.layout, launch.program.smallest_access
        self.pitch = round_up(self.layout.whole.stop, 1024)
        self.bytes = np.zeros(self.pitch * cluster.ctas, np.uint8)
        self._states = np.zeros(len(self.bytes) // self._cell, np.int32)  # a cell's taint plus 1, or 0 if unwritten
        # Any bits will do in the driver's part.
        self._states.reshape(cluster.ctas, -1)[:, : SMEM_START // self._cell] = 1
        self.races = None
        if isinstance(cluster.ordering, Ordering):
            self.races = Races(len(self._states), cluster.ordering, launch.program.is_strict, cluster)

    def describe(self, cell: int) -> str:
        rank, offset = divmod(cell * self._cell, self.pitch)
        variable = self.layout.holding(offset)
        first = offset - (self.layout.spans[variable] if variable else self.layout.whole).start
        owner = f" in CTA {self._cluster.cta_numbers[rank]}" if self._cluster.ctas > 1 else ""
        span = f"byte {first:,}" if self._cell == 1 else f"bytes {first:,} to {first + self._cell - 1:,}"
        return f"{span} of {source_name(variable)}{owner}"

    def locate(self, addresses: Integers, size: int, alignment: int, variable: Variable | None = None) -> Integers:
        """Turns shared addresses into offsets. A check holds an address to the variable that it was computed from."""
        require_aligned(addresses, alignment, "shared")
        cluster, ranks, offsets = self._cluster, 0, addresses
        if cluster.ctas > 1:
            is_ranked = addresses >> RANK_SHIFT < cluster.ctas
            ranks = np.where(is_ranked, addresses >> RANK_SHIFT, 0)  # type: ignore[assignment]
            offsets = addresses - (ranks << RANK_SHIFT)
        variable = variable if self.races or (variable and not variable.size) else None
        span = self.layout.spans[variable] if variable and self.races else self.layout.whole
        if (first := int(offsets.min())) < span.start or int(offsets.max()) + size > span.stop:
            span = self.layout.spans[variable] if variable else span
            first = ((first if first < span.start else int(offsets.max())) + 2**31) % 2**32 - 2**31 - span.start
            hint = "; its size is the launch's dynamic_smem" if variable and not variable.size else ""
            text = f"bytes {first:,} to {first + size - 1:,} of {source_name(variable)}, which has {len(span):,}{hint}"
            raise Fault("bounds", f"is out of bounds: it takes {text}")
        return offsets if cluster.ctas == 1 else offsets + ranks * self.pitch

    def _cells(self, offsets: Integers, size: int) -> Integers:
        """Returns the cells of each element, along one more axis."""
        cells = (offsets // self._cell)[..., None]
        return cells if size <= self._cell else cells + np.arange(size // self._cell)

    def read(self, threads: Integers, offsets: Integers, dtype: Any, **how: Any) -> tuple[Any, Taint]:
        """`offsets` has a row of elements for each thread. `how` gives further fields of the `Access`."""
        cells, cluster = self._cells(offsets, dtype.itemsize), self._cluster
        if how.pop("is_checked", True) and self.races:
            self.races.read(Access(cluster.position, threads, cells.reshape(len(threads), -1), READ, **how))
        states = self._states.take(cells)
        lowest, highest = int(states.min()), int(states.max())
        if lowest > 1 and highest <= UNWRITTEN:
            return None, highest - 1
        taints: Any = 0 if lowest == highest == 1 else states - 1
        if not lowest:
            rows = np.nonzero(is_unwritten := states == 0)[0]
            taints[is_unwritten] = cluster.taints.unwritten(threads[rows], cells[is_unwritten])
        values = self.bytes.view(dtype).take(offsets // dtype.itemsize)
        return values, taints if type(taints) is int else simplified(taints.max(-1))

    def write(
        self, threads: Integers, offsets: Integers, values: Any, taint: Taint, kind: int = WRITE, **how: Any
    ) -> None:
        size, view = values.dtype.itemsize, self.bytes.view(values.dtype)
        cells, places = self._cells(offsets, size), offsets // size

        def differs() -> Any:
            known = (self._states.take(cells) == 1) & (np.asarray(taint) == 0)[..., None]
            return (known & (view.take(places) != values)[..., None]).reshape(len(threads), -1)

        access = Access(self._cluster.position, threads, cells.reshape(len(threads), -1), kind, differs=differs, **how)
        if self.races:
            self.races.write(access)
            self._cluster.require_no_mbarrier(offsets, size)
        view[places] = values
        self._states[cells] = taint + 1 if type(taint) is int else taint[..., None] + 1
        if self.races and not access.is_atomic:
            self.races.check_overlap(access)

    def is_unknown(self, cells: Integers) -> Any:
        return self._states.take(cells) > 1

    def forget(self, variable: Variable | None, taint: int) -> None:
        """Follows a write to an address that is not known, which may have gone anywhere in the variable."""
        span = self.layout.spans[variable] if variable else self.layout.whole
        states = self._states.reshape(self._cluster.ctas, -1)[:, span.start // self._cell : -(-span.stop // self._cell)]
        np.maximum(states, taint + 1, out=states)
