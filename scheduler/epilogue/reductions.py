"""The visitors that reduce. Each warp stores what it alone has combined, so the order never depends on timing."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from matweld.codegen.expr import Expr, ExprLike, Registers, ceil_div, round_up
from matweld.codegen.instructions import memory
from matweld.codegen.instructions.mma import FRAGMENT_COLUMN, FRAGMENT_ROW
from matweld.codegen.primitives import Maths, apply, as_bits, shuffle
from matweld.fusion.pointwise import PointwiseOp
from matweld.scheduler.context import ALWAYS
from matweld.scheduler.epilogue.reducers import NEUTRAL
from matweld.scheduler.epilogue.visitor import Visitor
from matweld.scheduler.legality import BrokenRule
from matweld.scheduler.memory.fragments import Slab, thread_row
from matweld.scheduler.memory.global_memory import GlobalTensor
from matweld.scheduler.work import WorkTile

if TYPE_CHECKING:
    from matweld.scheduler.plan.kernel import Plan


def check_row_order(plan: "Plan", axis: int) -> None:
    """The rule for a visitor that sums along this axis."""
    signature, size = plan.signature, (plan.warp_m, plan.warp_n)[axis]
    fixed = round_up(plan.ordered_features, signature.epilogue.head or 1) * signature.weight_count
    if signature.batch_invariant and axis == signature.weight_side and size != fixed:
        raise BrokenRule(
            f"batch_invariant fixes the order of a row's sum, so warp_tile's {'mn'[axis]} must be {fixed}, not {size}"
        )


@dataclass(unsafe_hash=True)
class _ReductionVisitor(Visitor):
    """Its argument holds the partial results: a row for each warp along the reduced axis."""

    op: PointwiseOp
    axis: ClassVar[int]  # the one that it reduces

    def describe(self) -> str:
        return f"{self.name} = reduce({self.op.name}, {{}}) over each warp's part of {'MN'[self.axis]}"

    def check(self, plan: "Plan") -> None:
        if self.op.name == "add":
            check_row_order(plan, self.axis)

    def registers(self, plan: "Plan") -> int:
        return self._total_count(plan) + plan.slab_columns // 4

    def _total_count(self, plan: "Plan") -> int:
        raise NotImplementedError

    def before_slabs(self) -> None:
        self.neutral = NEUTRAL[self.op.name]
        self.totals = self.code.registers(f"{self.name}_totals", "float", self._total_count(self.plan))
        self.code.fill(self.totals, self.neutral)

    def after_slabs(self, part: WorkTile) -> None:
        self.code.comment("This warp's part of a reduction, which a second kernel finishes.")
        self.tensor = GlobalTensor(self.context, self.arguments[0])
        self.parts = self.context.size(f"{self.name}_parts", self.arguments[0], 0)

    def _add(self, index: ExprLike, value: Expr) -> None:
        self.code.assign(self.totals[index], apply(self.op, self.totals[index], value))

    def _store(self, condition: Expr, number: Expr, position: Expr, part: WorkTile, index: Expr) -> None:
        with self.code.when(condition & (number < self.parts)):
            address = self.tensor.at(number, position, part.batch)
            self.code.emit(memory.store("global", 32)(address, as_bits(self.totals[index])))


class ReduceAlongN(_ReductionVisitor):
    """A thread combines its own columns, and at the end the four lanes of a row meet."""

    axis, issue_slots = 1, 2

    def _total_count(self, plan: "Plan") -> int:
        return 2 * plan.strips

    def visit(self, slab: Slab, values: Registers) -> None:
        column = self.code.let("column", slab.n + FRAGMENT_COLUMN(self.context.lane, 0))
        with self.code.unrolled("i", values.size) as i:
            inside = column + FRAGMENT_COLUMN(0, i) < slab.n_end
            self._add(slab.strip * 2 + i // 2 % 2, Maths.select(inside, values[i], self.neutral))

    def after_slabs(self, part: WorkTile) -> None:
        super().after_slabs(part)
        code, lane = self.code, self.context.lane
        number = code.let("part", part.n // self.plan.warp_columns)
        with code.unrolled("i", self.totals.size) as i:
            for distance in (1, 2):
                self._add(i, shuffle(self.totals[i], lane ^ distance))
            row = code.let("row", thread_row(self.plan, part, lane, i))
            self._store((lane % 4).equals(0) & (row < part.m_end), number, row, part, i)


class ReduceAlongM(_ReductionVisitor):
    """Eight lanes share each column. They halve eight columns between them three times, and end with one each."""

    axis, issue_slots = 0, 3.5

    def _total_count(self, plan: "Plan") -> int:
        return plan.warp_columns // plan.slab_columns * ceil_div(plan.slab_columns, 32)

    def visit(self, slab: Slab, values: Registers) -> None:
        code, lane, groups = self.code, self.context.lane, self._groups
        row = code.let("row", slab.m + FRAGMENT_ROW(lane, 0))
        columns = code.registers("columns", "float", 8 * groups)
        with code.unrolled("i", values.size // 2) as i:
            both = [(row + 8 * half < slab.m_end, values[i // 2 * 4 + i % 2 + 2 * half]) for half in range(2)]
            code.assign(columns[i], apply(self.op, *(Maths.select(*pair, self.neutral) for pair in both)))
        for unused in range(values.size // 2, columns.size):
            code.assign(columns[unused], self.neutral)
        with code.unrolled("group", groups) as group:
            for width in (4, 2, 1):
                with code.unrolled("i", width) as i:
                    low, high = columns[group * 8 + i], columns[group * 8 + i + width]
                    upper = (lane & 4 * width) > 0
                    received = code.let("received", shuffle(Maths.select(upper, low, high), lane ^ 4 * width))
                    code.assign(low, apply(self.op, Maths.select(upper, high, low), received))
            self._add(slab.first_column // self.plan.slab_columns * groups + group, columns[group * 8])

    def after_slabs(self, part: WorkTile) -> None:
        super().after_slabs(part)
        code, plan, lane, groups = self.code, self.plan, self.context.lane, self._groups
        number = code.let("part", plan.warp_at(part.m))
        own = code.let("own_column", lane // 8 * 8 + FRAGMENT_COLUMN(lane, 0) + lane // 4 % 2)
        with code.unrolled("i", self.totals.size) as i:
            within = i % groups * 32 + own
            column = code.let("column", part.n + i // groups * plan.slab_columns + within)
            inside = (column < part.n_end) & (within < plan.slab_columns if plan.slab_columns % 32 else ALWAYS)
            self._store(inside, number, column, part, i)

    @property
    def _groups(self) -> int:
        return ceil_div(self.plan.slab_columns, 32)
