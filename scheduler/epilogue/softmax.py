"""The visitors of a loss or a search along N: an online softmax, an argmax, and the pick of one column in each row."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from matweld.codegen.expr import Expr, ExprLike, Registers
from matweld.codegen.instructions import memory
from matweld.codegen.instructions.mma import FRAGMENT_COLUMN, FRAGMENT_ROW
from matweld.codegen.primitives import Maths, apply, as_bits, as_float, choose, minimum, shuffle
from matweld.fusion.softmax import BAND, IndexRule
from matweld.scheduler.arguments import Argument
from matweld.scheduler.epilogue.reducers import FirstExtreme, OnlineSoftmax, Reducer, exp, finite
from matweld.scheduler.epilogue.reductions import check_row_order
from matweld.scheduler.epilogue.tensors import accesses_of
from matweld.scheduler.epilogue.visitor import Visitor
from matweld.scheduler.memory.fragments import Slab, thread_row
from matweld.scheduler.memory.global_memory import GlobalTensor
from matweld.scheduler.memory.indices import ALL_BITS, picked_row
from matweld.scheduler.work import WorkTile

if TYPE_CHECKING:
    from matweld.scheduler.plan.kernel import Plan


def _place(half: ExprLike, number: Expr) -> Expr:
    """Among a thread's values of a slab, the place of the one with this number in its upper or lower row."""
    return number // 2 * 4 + half * 2 + number % 2


class _RowVisitor(Visitor):
    """It finds a value or a few for each row. Four neighbouring lanes share a row."""

    def _store(self, argument: Argument, line: ExprLike, row: Expr, part: WorkTile, value: Expr) -> None:
        address = self.tensors[argument].at(line, row, part.batch)
        self.code.emit(memory.store("global", 32)(address, as_bits(value)))

    def before_main_loop(self, part: WorkTile) -> None:
        self.tensors = {x: GlobalTensor(self.context, x) for x in self.arguments if x.role != "output"}


class _RowReduction(_RowVisitor):
    """Its last arguments hold the partial results, each with a row for each warp along N."""

    reducer: Reducer

    def retained_registers(self, plan: "Plan") -> int:
        return 2 * plan.strips * len(self.reducer.names)

    def before_slabs(self) -> None:
        self.totals = [self.code.registers(name, "float", 2 * self.plan.strips) for name in self.reducer.names]
        for total, neutral in zip(self.totals, self.reducer.neutral, strict=True):
            self.code.fill(total, neutral)

    def _is_inside(self, slab: Slab) -> Callable[[Expr], Expr]:
        column = self.code.let("column", slab.n + FRAGMENT_COLUMN(self.context.lane, 0))
        room = self.code.let("room", slab.n_end - minimum(column, slab.n_end))
        return lambda i: room > FRAGMENT_COLUMN(0, i)

    def _pad(self, slab: Slab, *arrays: tuple[Registers, float]) -> None:
        """Sets each array to its number in the columns past the edge."""
        code = self.code
        code.remark("columns past the edge must not count")
        with code.when(slab.n + self.plan.slab_columns > slab.n_end):
            is_inside = self._is_inside(slab)
            with code.unrolled("i", arrays[0][0].size) as i:
                for values, number in arrays:
                    code.assign(values[i], Maths.select(is_inside(i), values[i], number))

    def after_slabs(self, part: WorkTile) -> None:
        code, lane = self.code, self.context.lane
        code.comment("This warp's part of a reduction, which a second kernel finishes.")
        number = code.let("part", part.n // self.plan.warp_columns)
        with code.unrolled("i", 2 * self.plan.strips) as i:
            self.reducer.merge_lanes(code, self.totals, i, lane, 4)
            row = code.let("row", thread_row(self.plan, part, self.context.lane, i))
            with code.when((lane % 4).equals(0) & (row < part.m_end) & (part.n < part.n_end)):
                for argument, total in zip(self.arguments[-len(self.totals) :], self.totals, strict=True):
                    self._store(argument, number, row, part, total[i])


@dataclass(unsafe_hash=True)
class Softmax(_RowReduction):
    """Takes the logits, each weighted sum's weights, and if it `stores` the exponentials their factor.

    Those are then its first argument. They are relative to the band of the row's maximum so far, which goes into its
    second argument for each slab.
    """

    reducer: OnlineSoftmax
    stores: bool

    slab_issue_slots = 60

    @property
    def issue_slots(self) -> float:  # type: ignore[override]
        return 12 + 3 * self.reducer.has_moment + self.reducer.weighted + 3 * self.stores

    @property
    def takes(self) -> dict[str, str]:
        names = [x.name for x in self.arguments[-len(self.reducer.names) :]]
        plain, weighted = names[: 2 + self.reducer.has_moment], names[2 + self.reducer.has_moment :]
        lines = {"logits": f"{', '.join(plain)} = online_softmax({{}}) over each warp's part of N"}
        lines |= {f"weights{i}": f"{x} = the same sum, weighted by {{}}" for i, x in enumerate(weighted)}
        if self.stores:
            lines["factors"] = f"{self.arguments[0].name} = exp(its logits - {self.arguments[1].name}) * {{}}"
        return lines

    def check(self, plan: "Plan") -> None:
        check_row_order(plan, 1)

    def registers(self, plan: "Plan") -> int:
        return plan.slab_columns // 2 * self.reducer.weighted + 16 * self.reducer.has_moment + 4 * self.stores

    def global_accesses(self, plan: "Plan") -> float:
        return accesses_of(plan, self.arguments[0]) + 1 / plan.slab_columns if self.stores else 0

    def stage(self, slab: Slab, values: Sequence[Registers]) -> dict[Argument, Registers]:
        code, reducer, (logits, *weights) = self.code, self.reducer, values
        factors = weights.pop() if self.stores else None
        self._pad(slab, (logits, -math.inf), *((x, 0.0) for x in weights))
        code.comment("Online softmax: a row's sums so far are scaled to its new maximum, and this slab's are added.")
        with code.unrolled("half", 2) as half:
            maximum, *sums = own = [total[slab.strip * 2 + half] for total in self.totals]
            top = self._maximum(logits, half, maximum)
            base = code.let("base", finite(top))
            for total, value in zip(own, [top, *reducer.rebased(code, own, base)], strict=True):
                code.assign(total, value)
            to_band = self._to_band(slab, half, top, base) if factors is not None else None
            is_inside = self._is_inside(slab) if reducer.has_moment else None
            with code.unrolled("j", logits.size // 2) as j:
                i = _place(half, j)
                centred = code.let("centred", logits[i] - base)
                term = code.let("term", exp(centred))
                moment = [Maths.select(is_inside(i), centred, 0.0)] if is_inside else []
                code.assign(sums[0], sums[0] + term)
                for total, weight in zip(sums[1:], [*moment, *(x[i] for x in weights)], strict=True):
                    code.assign(total, total + term * weight)
                if factors is not None and to_band is not None:
                    code.assign(factors[i], term * to_band * factors[i])
        if factors is not None and self.arguments[0] in self.plan.direct:
            GlobalTensor(self.context, self.arguments[0]).write(slab, factors)
        return {self.arguments[0]: factors} if factors is not None else {}

    def _maximum(self, logits: Registers, half: Expr, so_far: Expr) -> Expr:
        """A row's lanes agree on it only if they store, since they then share a band."""
        code = self.code
        top = code.registers("top", "float", 1)[0]
        code.assign(top, so_far)
        with code.unrolled("j", logits.size // 2) as j:
            code.assign(top, Maths.max(top, logits[_place(half, j)]))
        for distance in (1, 2) if self.stores else ():
            code.assign(top, Maths.max(top, shuffle(top, self.context.lane ^ distance)))
        return top

    def _to_band(self, slab: Slab, half: Expr, top: Expr, base: Expr) -> Expr:
        """Stores the row's band in this slab, and gives what takes an exponential from `base` to that."""
        code, lane = self.code, self.context.lane
        band, row = code.let("band_centre", apply(BAND, top)), code.let("row", slab.m + FRAGMENT_ROW(lane, half * 2))
        with code.when((lane % 4).equals(0) & (row < slab.m_end) & (slab.n < slab.n_end)):
            self._store(self.arguments[1], slab.n // self.plan.slab_columns, row, slab, band)
        return code.let("to_band", exp(base - band))


@dataclass(unsafe_hash=True)
class ArgExtreme(_RowReduction):
    reducer: FirstExtreme

    issue_slots = 5

    def registers(self, plan: "Plan") -> int:
        return 4 * plan.strips

    def describe(self) -> str:
        kind = "argmax" if self.reducer.largest else "argmin"
        return f"{', '.join(x.name for x in self.arguments)} = {kind}({{}}) over each warp's part of N"

    def before_slabs(self) -> None:
        super().before_slabs()
        self.code.remark("each row's best column so far, counted from this thread's first")
        self.columns = self.code.registers("best_column", "u32", 2 * self.plan.strips)
        self.code.fill(self.columns, 0)

    def visit(self, slab: Slab, values: Registers) -> None:
        code = self.code
        self._pad(slab, (values, self.reducer.neutral[0]))
        with code.unrolled("i", values.size) as i:
            best, column = (x[slab.strip * 2 + i // 2 % 2] for x in (self.totals[0], self.columns))
            wins = code.let("wins", self.reducer.beats(values[i], best))
            code.assign(best, Maths.select(wins, values[i], best))
            code.assign(column, choose(wins, slab.first_column + FRAGMENT_COLUMN(0, i), column))

    def after_slabs(self, part: WorkTile) -> None:
        with self.code.unrolled("i", self.columns.size) as i:
            first = part.n + FRAGMENT_COLUMN(self.context.lane, 0)
            self.code.assign(self.totals[1][i], as_float(first + self.columns[i]))
        super().after_slabs(part)


@dataclass(unsafe_hash=True)
class Pick(_RowVisitor):
    """Its arguments are an index and the result, each with a column for each row of the product.

    The one thread that holds a row's element stores it. For an index out of range, the first tile stores a NaN.
    """

    rule: IndexRule

    slab_issue_slots = 12

    def describe(self) -> str:
        return f"{self.name} = ({{}})[row, {self.arguments[0].name}[row]]"

    @property
    def _words(self) -> int:
        return self.arguments[0].dtype.itemsize // 4

    def main_loop_registers(self, plan: "Plan") -> int:
        return 2 * plan.strips * (1 if plan.pingpong else self._words)

    def before_main_loop(self, part: WorkTile) -> None:
        super().before_main_loop(part)
        code, index = self.code, self.tensors[self.arguments[0]]
        code.comment(f"Load {index.name} now, so that it arrives during the main loop.")
        self.words = code.registers(f"{index.name}_words", "u32", 2 * self.plan.strips * self._words)
        self.part = part
        with code.unrolled("i", 2 * self.plan.strips) as i:
            address = index.at(
                0, minimum(thread_row(self.plan, part, self.context.lane, i), part.m_end - 1), part.batch
            )
            code.emit(memory.load("global", 32 * self._words)(self.words[i * self._words], address))
        if self.plan.pingpong:  # it waits for its turn anyway, and a column takes one register
            self._resolve()

    def before_slabs(self) -> None:
        if not self.plan.pingpong:
            self._resolve()

    def _resolve(self) -> None:
        code, columns = self.code, self.part.n_end
        self.columns = code.registers("picked_column", "u32", 2 * self.plan.strips)
        with code.unrolled("i", self.columns.size) as i:
            at = i * self._words
            column = code.let("column", picked_row(code, self.words, at, self._words, columns, self.rule.wraps))
            code.assign(self.columns[i], choose(column < columns, column, ALL_BITS))
            if (ignored := self.rule.ignored) is not None:
                low, high = (self.words[at + k].equals(ignored >> 32 * k & ALL_BITS) for k in range(2))
                code.remark("the ignore_index")
                code.assign(self.columns[i], choose(low & high, 0, self.columns[i]))

    def stage(self, slab: Slab, values: Sequence[Registers]) -> dict[Argument, Registers]:
        """It comes before a softmax, which can then overwrite the values."""
        code, lane, (own,) = self.code, self.context.lane, values
        with code.unrolled("half", 2) as half:
            within = code.let("within", (self.columns[slab.strip * 2 + half] - slab.n) & ALL_BITS)
            code.remark("few slabs hold a row's column")
            with code.when((within < self.plan.slab_columns) & (within // 2 % 4).equals(lane % 4)):
                found, row = code.registers("found", "float", 1)[0], slab.m + FRAGMENT_ROW(lane, half * 2)
                number = code.let("number", within // 8 * 2 + within % 2, "among this thread's values of the row")
                code.assign(found, 0.0)
                with code.unrolled("j", own.size // 2) as j:
                    code.assign(found, Maths.select(number.equals(j), own[_place(half, j)], found))
                with code.when(row < slab.m_end):
                    self._store(self.arguments[1], 0, row, slab, found)
        return {}

    def after_slabs(self, part: WorkTile) -> None:
        code = self.code
        with (
            code.when(part.n.equals(0) & (self.context.lane % 4).equals(0)),
            code.unrolled("i", self.columns.size) as i,
        ):
            row = code.let("row", thread_row(self.plan, part, self.context.lane, i))
            with code.when(self.columns[i].equals(ALL_BITS) & (row < part.m_end)):
                self._store(self.arguments[1], 0, row, part, as_float(0x7FFFFFFF))
