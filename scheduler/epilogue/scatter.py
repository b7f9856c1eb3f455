"""The visitor that stores rows where indices say, or with a stride for each factor of M and N, as a KV cache needs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from matweld.codegen.expr import Expr, ExprLike, Registers, ceil_div, lift
from matweld.codegen.instructions import memory
from matweld.codegen.instructions.mma import FRAGMENT_COLUMN, FRAGMENT_ROW
from matweld.codegen.primitives import Maths, choose, minimum, shuffle_word, widen
from matweld.scheduler.arguments import Argument
from matweld.scheduler.context import Context
from matweld.scheduler.epilogue.staging import Staging
from matweld.scheduler.epilogue.visitor import Visitor
from matweld.scheduler.memory.elements import words_of
from matweld.scheduler.memory.fragments import Slab, words_of_pair
from matweld.scheduler.memory.global_memory import GlobalTensor
from matweld.scheduler.memory.indices import ALL_BITS, picked_row
from matweld.scheduler.memory.tiles import WARP_ROWS
from matweld.scheduler.work import WorkTile

if TYPE_CHECKING:
    from matweld.scheduler.plan.kernel import Plan

GROUP = 8  # the columns of one 8x8 matrix of accumulators
QUAD = 4  # the lanes that share a row of it
NOWHERE = ALL_BITS  # the high word of the offset of a line that is not stored


@dataclass(unsafe_hash=True)
class ScatteredStore(Visitor):
    """Its arguments are any indices, and the tensor. A line whose index is out of range is not stored.

    M, N and each batch axis are numbers of mixed radix, and `digits` has the tensor's axis for each digit, from the
    most significant. The tensor's last axes are those that the indices pick along. An element's address is the sum of
    an offset for its row and one for its column. The lanes share out the work of finding those, and shuffle them.
    """

    digits: tuple[tuple[int, ...], ...]
    in_groups: bool  # the columns of a group lie one stride apart, and need one offset
    wraps: bool  # a negative index counts from the end

    def describe(self) -> str:
        indices = ", ".join(x.name for x in self.arguments[:-1])
        return f"{self.name}[{indices}] = {{}}" if indices else super().describe()

    def _side(self, index: Argument) -> int:
        return int(index.access.kind == "row")

    def _count(self, plan: "Plan", side: int) -> int:
        """The offsets that each lane finds, along M or N. Columns that form one run need none."""
        if not side:
            return ceil_div(plan.strips * WARP_ROWS, 32)
        if self.in_groups and len(self.digits[1]) == 1:
            return 0
        return ceil_div(plan.warp_columns, 32 * self._unit)

    @property
    def _unit(self) -> int:
        return GROUP if self.in_groups else 1

    def main_loop_registers(self, plan: "Plan") -> int:
        return sum(self._count(plan, self._side(x)) * x.dtype.itemsize // 4 for x in self.arguments[:-1])

    def registers(self, plan: "Plan") -> int:
        return 2 * (self._count(plan, 0) + self._count(plan, 1)) + 8

    def global_accesses(self, plan: "Plan") -> float:
        return 0.25 if self._stores_groups(plan) else 0.5 if self.arguments[-1].access.pairs else 1

    def _stores_groups(self, plan: "Plan") -> bool:
        """Whether a lane stores the 16 bytes of a group at once."""
        return self.arguments[-1].access.whole_units and plan.slab_columns % (QUAD * GROUP) == 0

    def _attach(self, context: Context, staging: Staging) -> None:
        super()._attach(context, staging)
        *self.indices, self.tensor = (GlobalTensor(context, x) for x in self.arguments)
        self.rank = sum(map(len, self.digits))
        sized = [*(axis for axes in self.digits for axis in axes[1:]), *range(self.rank, self.rank + len(self.indices))]
        self.sizes = {axis: context.size(f"{self.name}_size{axis}", self.arguments[-1], axis) for axis in sized}

    def before_main_loop(self, part: WorkTile) -> None:
        code, self.part, self.words = self.code, part, []
        for index in self.indices:
            side, width = self._side(index.argument), index.dtype.itemsize // 4
            count = self._count(self.plan, side)
            code.comment(f"Load {index.name} now, so that it arrives during the main loop.")
            self.words.append(words := code.registers(f"{index.name}_words", "u32", count * width))
            with code.unrolled("i", count) as i:
                at = self._coordinates(side, self._line(side, i), part.batch)
                code.emit(memory.load("global", 32 * width)(words[i * width], index.at(at[0], at[1], at[2:])))

    def before_slabs(self) -> None:
        self.offsets = [self._offsets(side) for side in (0, 1) if self._count(self.plan, side)]

    def _line(self, side: int, number: Expr) -> Expr:
        """The row or column whose offset this lane finds. It may lie past the end."""
        own = number * 32 + self.context.lane
        if side:
            return self.code.let("column", self.part.n + own * self._unit)
        return self.code.let("row", self.part.m + self.plan.strip_row(own // WARP_ROWS) + own % WARP_ROWS)

    def _coordinates(self, side: int, line: Expr, batch: Sequence[Expr]) -> list[Expr]:
        """The digits of a line and of the batch, by the tensor's axes."""
        at = [lift(0)] * (self.rank + len(self.indices))
        numbers = {side: minimum(line, self.part.end[side] - 1), **dict(enumerate(batch, start=2))}
        for coordinate, number in numbers.items():
            first, *others = self.digits[coordinate]
            for axis in reversed(others):
                number = self.code.let("rest", number)
                at[axis], number = number % self.sizes[axis], number // self.sizes[axis]
            at[first] = number
        return at

    def _offsets(self, side: int) -> Registers:
        """Two words for each line of this lane. The rows' offsets hold that of the batch."""
        code, tensor, count = self.code, self.tensor, self._count(self.plan, side)
        name = ("row", "column")[side]
        code.comment(f"Each lane finds where some {name}s of {self.name} lie.")
        offsets = code.registers(f"{self.name}_{name}_offsets", "u32", 2 * count)
        with code.unrolled("i", count) as i:
            line = self._line(side, i)
            at, exists = self._coordinates(side, line, () if side else self.part.batch), line < self.part.end[side]
            for axis, (index, words) in enumerate(zip(self.indices, self.words, strict=True), start=self.rank):
                if self._side(index.argument) == side:
                    width, size = index.dtype.itemsize // 4, self.sizes[axis]
                    picked = code.let("picked", picked_row(code, words, i * width, width, size, self.wraps))
                    at[axis], exists = minimum(picked, size - 1), exists & (picked < size)
            steps = (stride * at[2 + axis] for axis, stride in tensor.batch_strides.items())
            offset = code.let("offset", sum(steps, tensor.distance(widen(at[0]), widen(at[1]))))
            code.assign(offsets[i * 2], Maths.narrow(offset))
            code.assign(offsets[i * 2 + 1], choose(exists, Maths.narrow(offset >> 32), NOWHERE))
        return offsets

    def _shuffled(self, side: int, line: Expr, further: ExprLike) -> tuple[Expr, Expr]:
        """The offset of a line of the warp's part, and whether it exists. `further` is this lane's own addend."""
        words = (shuffle_word(self.offsets[side][line // 32 * 2 + half], line % 32 + further) for half in range(2))
        low, high = map(self.code.let, ("low", "high"), words)
        return (widen(high) << 32) + low, high.differs(NOWHERE)

    def _column(self, slab: Slab, within: Expr, own: Expr, own_group: ExprLike = 0) -> tuple[Expr, Expr]:
        """The same for a column that lies `within` the slab, and then a lane's `own` columns and groups further."""
        if not self.in_groups:
            return self._shuffled(1, slab.first_column + within, own)
        first, stride = self.code.let("first", slab.n + own + own_group * GROUP), self.tensor.column_stride
        if len(self.offsets) == 1:
            return stride * widen(first) + stride * within, first + within < slab.n_end
        offset, _ = self._shuffled(1, (slab.first_column + within) // GROUP, own_group)
        return offset + stride * (own + within % GROUP), first + within < slab.n_end

    def visit(self, slab: Slab, values: Registers) -> None:
        code, tensor, lane, rows = self.code, self.tensor, self.context.lane, []
        for half in range(2):
            offset, exists = self._shuffled(0, slab.strip * WARP_ROWS + half * 8, FRAGMENT_ROW(lane, 0))
            rows.append((code.let("line", tensor.pointer + offset), exists))

        def store(column: tuple[Expr, Expr], width: int, words: Callable[[int], list[Expr]]) -> None:
            offset = code.let("offset", column[0])
            instruction = memory.store("global", 8 * width * tensor.dtype.itemsize)
            for half, (line, exists) in enumerate(rows):
                own = words(half)
                with code.when(exists & column[1]):
                    code.emit(instruction(line + offset, *own))

        def pair(group: Expr, half: int) -> list[Expr]:
            return words_of_pair(tensor.dtype, values, group * 2 + half)

        groups, own = self.plan.slab_columns // GROUP, FRAGMENT_COLUMN(lane, 0)
        if self._stores_groups(self.plan):
            with code.unrolled("i", groups // QUAD) as i:
                column = self._column(slab, i * QUAD * GROUP, lift(0), lane % QUAD)
                store(column, GROUP, lambda half: self._transposed([pair(i * QUAD + j, half)[0] for j in range(QUAD)]))
        elif tensor.access.pairs:
            with code.unrolled("i", groups) as i:
                store(self._column(slab, i * GROUP, own), 2, lambda half: pair(i, half))
        else:
            with code.unrolled("i", groups) as i, code.unrolled("j", 2) as j:
                column = self._column(slab, i * GROUP + j, own)
                store(column, 1, lambda half: words_of(tensor.dtype, values[i * 4 + half * 2 + j]))

    def _transposed(self, words: list[Expr]) -> list[Expr]:
        """A lane has a pair of columns of each of four groups. A transpose within its quad gives it one whole group."""
        code, lane = self.code, self.context.lane
        words = [code.let("word", word) for word in words]
        for bit in 1, 2:
            is_upper = (lane & bit) > 0
            for low in (x for x in range(QUAD) if not x & bit):
                got = code.let("got", shuffle_word(choose(is_upper, words[low], words[low + bit]), lane ^ bit))
                words[low] = code.let("word", choose(is_upper, got, words[low]))
                words[low + bit] = code.let("word", choose(is_upper, words[low + bit], got))
        return words
