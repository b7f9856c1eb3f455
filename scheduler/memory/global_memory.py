"""Tensors that move straight between global memory and registers."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from matweld.codegen.expr import Expr, ExprLike, Registers, Var, ceil_div, constant, lift
from matweld.codegen.instructions import memory
from matweld.codegen.instructions.mma import FRAGMENT_COLUMN, FRAGMENT_ROW
from matweld.codegen.launch import PointerParam, StrideParam
from matweld.codegen.primitives import minimum, shuffle, widen
from matweld.scheduler.arguments import Argument
from matweld.scheduler.context import Context, KernelPart
from matweld.scheduler.memory.elements import element, words_of
from matweld.scheduler.memory.fragments import Fragment, Slab, assign_pair, thread_row, words_of_pair
from matweld.scheduler.work import WorkTile

if TYPE_CHECKING:
    from matweld.scheduler.plan.kernel import Plan


class Unflattener:
    """Takes the row and the column of an output's element to the indices of a tensor that may be unflattened."""

    def __init__(self, context: Context, argument: Argument) -> None:
        self.access = argument.access
        self.length = context.size(f"{argument.name}_sequence", argument, 0) if self.access.has_sequences else None

    def split(self, row: Expr, column: Expr, batch: Sequence[Expr]) -> tuple[Expr, Expr, Sequence[Expr]]:
        if not self.access.is_unflattened:
            return row, column, batch
        sequence, row = (lift(0), row) if self.length is None else (row // self.length, row % self.length)
        head, column = (column // period, column % period) if (period := self.access.period) else (lift(0), column)
        return row, column, (*batch, sequence, head)


class GlobalTensor(KernelPart):
    """A matrix with any strides. Every access of a slab is guarded by the output's edges."""

    narrow_axes = 0  # so many of its first axes have strides that fit 32 bits

    def __init__(self, context: Context, argument: Argument) -> None:
        super().__init__(context)
        self.argument, self.position = argument, context.positions[argument]
        self.name, self.access, self.dtype = argument.name, argument.access, argument.dtype
        self.pointer = self.code.param(PointerParam(Var(self.name, "char*"), self.position)).var
        self.row_stride, self.column_stride = self._stride(0, "row"), self._stride(1, "column")
        self.batch_strides = {axis: self._stride(2 + axis, f"z{axis}") for axis in self.access.batch}
        self.unflattener = Unflattener(context, argument)

    def _stride(self, axis: int, name: str) -> Expr:
        if (axis, self.access.kind) in ((0, "row"), (1, "column")):
            return lift(0)
        if axis == self.access.inner:
            return lift(self.dtype.itemsize)
        stride = Var(f"{self.name}_{name}_stride", "u32" if axis < self.narrow_axes else "u64")
        return self.code.param(StrideParam(stride, self.position, axis)).var

    def distance(self, rows: ExprLike, columns: ExprLike) -> Expr:
        return self.row_stride * rows + self.column_stride * columns

    def at(self, row: ExprLike, column: ExprLike, batch: Sequence[Expr]) -> Expr:
        return self._at(*self.unflattener.split(lift(row), lift(column), batch))

    def of_head(self, row: Expr, head: Expr, batch: Sequence[Expr]) -> Expr:
        """Where a head of an unflattened tensor starts."""
        position, _, outer = self.unflattener.split(row, lift(0), batch)
        return self._at(position, lift(0), (*outer[:-1], head))

    def _at(self, row: Expr, column: Expr, batch: Sequence[Expr]) -> Expr:
        matrix = sum((stride * batch[axis] for axis, stride in self.batch_strides.items()), self.pointer)
        pairs = (row, self.row_stride), (column, self.column_stride)
        return matrix + self.distance(
            *(x if 0 in (constant(step), constant(x)) or step.type == "u64" else widen(x) for x, step in pairs)
        )

    def read(self, slab: Slab) -> Fragment:
        code, size = self.code, self.plan.slab_columns // 2
        values = code.registers(f"{self.name}_values", "float", size)
        with self._units(slab) as (unit, address, inside):
            words = code.registers("words", "u32", ceil_div(self._unit_bits, 32))
            code.fill(words, 0)
            with code.when(inside):
                code.emit(memory.load("global", self._unit_bits)(words[0], address))
            if self.access.pairs:
                assign_pair(code, self.dtype, values, unit, words)
            else:
                code.assign(values[unit], element(self.dtype, words[0]))
        return values.__getitem__

    def write(self, slab: Slab, values: Registers) -> None:
        with self._units(slab) as (unit, address, inside):
            words = words_of_pair(self.dtype, values, unit) if self.access.pairs else words_of(self.dtype, values[unit])
            with self.code.when(inside):
                self.code.emit(memory.store("global", self._unit_bits)(address, *words))

    @property
    def _unit_bits(self) -> int:
        return 8 * self.dtype.itemsize * (1 + self.access.pairs)

    @contextmanager
    def _units(self, slab: Slab) -> Iterator[tuple[Expr, Expr, Expr]]:
        """Loops over a thread's pairs or single elements: each one's number, its address and whether it exists."""
        code, context, width = self.code, self.context, 1 + self.access.pairs
        row = code.let("row", slab.m + FRAGMENT_ROW(context.lane, 0))
        column = code.let("column", slab.n + FRAGMENT_COLUMN(context.lane, 0))
        first = code.let("first", self.at(row, column, slab.batch))
        with code.unrolled("i", self.plan.slab_columns // 2 // width) as i:
            down = code.let("down", FRAGMENT_ROW(0, i * width))
            across = code.let("right", FRAGMENT_COLUMN(0, i * width))
            address = first + self.distance(down, across)
            if self.access.is_unflattened:
                address = code.let("address", self.at(row + down, column + across, slab.batch))
            yield i, address, (row + down < slab.m_end) & (column + across < slab.n_end)


class NarrowTensor(GlobalTensor):
    """A tensor that the producer's warps read. They have too few registers for strides of 64 bits."""

    narrow_axes = 2


def _period(plan: "Plan", vector: Argument) -> int:
    """The columns after which a row repeats in every warp tile, or 0."""
    access = vector.access
    repeats = access.period and plan.signature.batch_rank + 1 not in access.batch
    return access.period if repeats and plan.warp_columns % access.period == 0 else 0


def vector_registers(plan: "Plan", vector: Argument) -> int:
    """A thread's registers for a prefetched column, or for a row, which is spread over the warp."""
    width = plan.tile_k if vector.role == "prologue vector" else _period(plan, vector) or plan.warp_columns
    return ceil_div(width, 32) if vector.access.kind == "row" else 2 * plan.strips


class PrefetchedVector(GlobalTensor):
    """A row or column input, loaded well before its use so that nothing waits for it.

    A row is spread over the warp's lanes and shuffled out. The bits stay raw until then: converting them at once
    would stall on the load.
    """

    def declare(self) -> None:
        self.bits = self.code.registers(f"{self.name}_bits", "u32", vector_registers(self.plan, self.argument))

    def prefetch(self, part: WorkTile) -> None:
        code, context, bits = self.code, self.context, self.bits
        with code.unrolled("i", bits.size) as i:
            if self.access.kind == "row":
                address = self.at(0, minimum(part.n + i * 32 + context.lane, part.n_end - 1), part.batch)
            else:
                row = thread_row(self.plan, part, context.lane, i)
                address = self.at(minimum(row, part.m_end - 1), 0, part.batch)
            code.emit(memory.load("global", 8 * self.dtype.itemsize)(bits[i], address))

    def spread(self, strip: Expr, first_column: Expr, columns: int) -> Fragment:
        code, bits = self.code, self.bits
        if self.access.kind == "column":
            return lambda i: element(self.dtype, bits[strip * 2 + i // 2 % 2])
        values = code.registers(f"{self.name}_values", "float", columns // 4)
        with code.unrolled("i", values.size) as i:
            column, period = first_column + i // 2 * 8 + i % 2, _period(self.plan, self.argument)
            column = code.let("column", column % period if period else column)
            holder = column % 32 + FRAGMENT_COLUMN(self.context.lane, 0)
            code.assign(values[i], shuffle(element(self.dtype, bits[column // 32]), holder))
        return lambda i: values[i // 4 * 2 + i % 2]
