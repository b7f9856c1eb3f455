"""The visitor that loads gathered rows, such as a bias for each row's expert."""

import functools
from typing import TYPE_CHECKING

from matweld.codegen.expr import Expr, ceil_div, lift
from matweld.codegen.instructions import memory
from matweld.codegen.instructions.mma import FRAGMENT_COLUMN, FRAGMENT_ROW
from matweld.scheduler.epilogue.visitor import Visitor
from matweld.scheduler.memory.elements import element
from matweld.scheduler.memory.fragments import Fragment, Slab, assign_pair
from matweld.scheduler.memory.indices import RowIndex

if TYPE_CHECKING:
    from matweld.scheduler.plan.kernel import Plan


class GatheredLoad(Visitor):
    """Its arguments are an index along the activations' rows, and the tensor. A row out of range reads as zeros."""

    def describe_read(self) -> str:
        return f"{self.name}[{self.arguments[0].name}]"

    def registers(self, plan: "Plan") -> int:
        return plan.slab_columns // 2 + (12 if plan.signature.weight_side else plan.slab_columns // 2)

    def global_accesses(self, plan: "Plan") -> float:
        return 0.25 if self.arguments[1].access.pairs else 0.5  # most hit L1

    @functools.cached_property
    def index(self) -> RowIndex:
        return RowIndex(self.context, self.arguments[0], self.arguments[1], 1 - self.plan.signature.weight_side)

    def load(self, slab: Slab) -> Fragment:
        code, lane, source, size = self.code, self.context.lane, self.arguments[1], self.plan.slab_columns // 2
        axis, width = 1 - self.plan.signature.weight_side, 1 + source.access.pairs
        tensor, index = self.in_memory, self.index

        def place(i: Expr) -> list[Expr]:
            return [slab.m + FRAGMENT_ROW(lane, i), slab.n + FRAGMENT_COLUMN(lane, i)]

        count = size // 2 if axis else 2  # a thread's columns, or its rows
        words, rows = index.declare(count), code.registers("rows", "u32", count)
        with code.unrolled("i", count) as i:
            index.fetch(words, i, place(i // 2 * 4 + i % 2 if axis else i * 2)[axis])
        with code.unrolled("i", count) as i:
            code.assign(rows[i], index.row(words, i))
        values = code.registers(f"{self.name}_values", "float", size)
        own = code.let("own", place(lift(0))[1 - axis])
        with code.unrolled("i", size // width) as i:
            row, bits = rows[i // 4 * 2 + i % 2 if axis else i * width // 2 % 2], 8 * width * source.dtype.itemsize
            further = (FRAGMENT_ROW if axis else FRAGMENT_COLUMN)(0, i * width)  # a constant, for the load's offset
            at, by = ((own, row), (further, 0)) if axis else ((row, own), (0, further))
            loaded = code.registers("words", "u32", ceil_div(bits, 32))
            code.fill(loaded, 0)
            with code.when((row < index.rows) & (own + further < slab.end[1 - axis])):
                code.emit(
                    memory.load("global", bits)(loaded[0], tensor.at(at[0], at[1], slab.batch) + tensor.distance(*by))
                )
            if source.access.pairs:
                assign_pair(code, source.dtype, values, i, loaded)
            else:
                code.assign(values[i], element(source.dtype, loaded[0]))
        return values.__getitem__
