"""The loads of a row pass. A thread starts all of them, for several heads, before it computes with any."""

from collections.abc import Callable, Sequence

from matweld.codegen.builder import Builder
from matweld.codegen.expr import Expr, Registers, lift
from matweld.codegen.instructions import memory
from matweld.codegen.primitives import minimum
from matweld.scheduler.elementwise.kernels import RUN, RowTensor
from matweld.scheduler.elementwise.row_formula import Columns, RowFormula, Table, Window, window
from matweld.scheduler.elementwise.row_shape import Section
from matweld.scheduler.memory.elements import element
from matweld.scheduler.memory.lookup import lookup


def own_axes(tensor: RowTensor, outer: Sequence[Expr]) -> list[Expr]:
    return [outer[axis] for axis in tensor.access.batch]


class HeadLoads:
    """A tensor `varies` if it differs from one of a team's heads to the next. The others are loaded once.

    `width` is that of a head that is narrower than the team.
    """

    def __init__(
        self,
        code: Builder,
        section: Section,
        formula: RowFormula,
        inputs: list[RowTensor],
        runs: list[Columns],
        lane: Expr,
        width: Expr | None,
    ) -> None:
        self.code, self.section, self.inputs = code, section, inputs
        self.places: dict[tuple[int, Columns | None], tuple[Window, Table]] = {
            (read, None): (Window(read, ((0,),), 1), ()) for read, x in enumerate(inputs) if x.access.kind == "column"
        }
        for read, columns in (pair for run in runs for pair in formula.reads(run)):
            access = inputs[read].access
            self.places[read, columns] = window(read, columns, bool(access.inner), max(2, 4 // access.dtype.itemsize))
        self.windows = list(dict.fromkeys(own for own, _ in self.places.values()))
        self.words: dict[Window, Registers] = {}
        self.starts: dict[tuple[Table, int], Expr] = {}
        for table, count in dict.fromkeys((table, x.width) for x in self.windows for table in x.starts):
            start = lookup(table, lane)
            if width is not None and not section.maths.head and any(table):
                start = minimum(start, width - count)
            self.starts[table, count] = code.let("from", start)

    def start(self, outer: Sequence[Expr], varies: bool) -> None:
        self.declare(varies)
        self.load(outer, lift(0), varies)

    def declare(self, varies: bool) -> None:
        for own in self._windows(varies):
            count = len(own.starts) * self._words(own) * (self.section.rows if varies else 1)
            self.words[own] = self.code.registers(f"{self.inputs[own.read].name}_words", "u32", count)

    def load(self, outer: Sequence[Expr], u: Expr, varies: bool) -> None:
        for own in self._windows(varies):
            tensor, count = self.inputs[own.read], self._words(own)
            bits = min(128, 8 * own.width * tensor.dtype.itemsize)
            for number, table in enumerate(own.starts):
                address = tensor.at(self.starts[table, own.width], own_axes(tensor, outer))
                for word in range(0, count, 4):
                    target = self.words[own][(u * len(own.starts) + number) * count + word]
                    self.code.emit(memory.load("global", bits)(target, address + 4 * word))

    def prefetch(self, outer: Sequence[Expr]) -> None:
        """Has L2 fetch a later head of the tensors that no other team reads, which takes no registers."""
        for own in self._windows(varies=True):
            tensor = self.inputs[own.read]
            if len(tensor.access.batch) == self.section.rank and own.width == RUN:
                address = tensor.at(self.starts[own.starts[0], RUN], own_axes(tensor, outer))
                self.code.emit(memory.prefetch_to_l2(address))

    def unpacked(self, u: Expr) -> Callable[[int, Columns | None, Expr], Expr]:
        """Converts what was loaded for head `u`, and returns what gives a read's element of a run."""
        code, values = self.code, dict[Window, Registers]()
        for own in self.windows:
            tensor, words = self.inputs[own.read], self.words[own]
            values[own] = array = code.registers(f"{tensor.name}_values", "float", len(own.starts) * own.width)
            per_word = 4 // tensor.dtype.itemsize if own.width > 1 else 1
            first = u * (array.size // per_word) if self._varies(own) else lift(0)
            with code.unrolled("i", array.size // per_word) as i:
                for position in range(per_word):
                    code.assign(array[i * per_word + position], element(tensor.dtype, words[first + i], position))

        def read(index: int, columns: Columns | None, i: Expr) -> Expr:
            own, places = self.places[index, columns]
            return values[own][lookup(places, i) if places else 0]

        return read

    def _varies(self, own: Window) -> bool:
        return self.section.walked in self.inputs[own.read].access.batch

    def _windows(self, varies: bool) -> list[Window]:
        return [own for own in self.windows if self._varies(own) is varies]

    def _words(self, own: Window) -> int:
        return max(1, own.width * self.inputs[own.read].dtype.itemsize // 4)
