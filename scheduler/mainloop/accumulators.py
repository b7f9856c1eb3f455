"""A warp's accumulators, in the registers of its threads."""

from matweld.codegen.expr import Element, Expr, ExprLike, Registers
from matweld.codegen.primitives import Maths, fma, shuffle
from matweld.scheduler.context import Context, KernelPart
from matweld.scheduler.memory.fragments import Fragment, Slab


class Accumulators(KernelPart):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.accumulators = self.code.registers("acc", "float", self.plan.accumulators)

    def clear(self) -> None:
        self.code.fill(self.accumulators, 0.0)

    def at(self, strip: ExprLike, register: ExprLike) -> Element:
        """Macros along N continue each other's registers, so a strip is one wide fragment."""
        return self.accumulators[strip * (self.plan.warp_n // 2) + register]

    def read(self, slab: Slab, down: int, right: int) -> Fragment:
        """The accumulators of a slab, or of what lies so many strips and columns from it."""
        if self.plan.signature.interleaved:
            return self._every_other(slab, self.plan.signature.interleaved[right > 0])
        return lambda i: self.at(slab.strip + down, slab.first_column // 2 + (i + right // 2))

    def _every_other(self, slab: Slab, odd: int) -> Fragment:
        """Gives the even or the odd of twice a slab's columns. The four lanes of a row trade them in two rounds."""
        code, lane = self.code, self.context.lane
        values = code.registers(f"{('even', 'odd')[odd]}_columns", "float", self.plan.slab_columns // 2)
        is_upper = (lane & 2) > 0
        with code.unrolled("pair", values.size // 2) as pair:
            first = slab.first_column + pair // 2 * 8 + pair % 2 * 2 + odd
            low, high = self.at(slab.strip, first), self.at(slab.strip, first + 4)
            source = code.let("source", lane // 4 * 4 + lane % 2 * 2 + lane // 2 % 2)
            one, other = (
                code.let("traded", shuffle(Maths.select((lane % 2).equals(turn), low, high), source ^ turn))
                for turn in range(2)
            )
            code.assign(values[pair * 2], Maths.select(is_upper, other, one))
            code.assign(values[pair * 2 + 1], Maths.select(is_upper, one, other))
        return values.__getitem__

    def promote(self, partial: Registers, strip: Expr, run: Expr, factor: Fragment | None) -> None:
        """Adds the partial sums of one block of K, for one `run` of columns."""
        with self.code.unrolled("r", partial.size) as r:
            total = self.at(strip, run * partial.size + r)
            self.code.assign(total, fma(partial[r], factor(r), total) if factor else total + partial[r])

    def settle(self) -> None:
        """Waits for the MMAs that write them."""

    def rescale(self, factor: Expr) -> None:
        self.code.comment("Scale what has been summed so far.")
        self.settle()
        with self.code.unrolled("i", self.plan.accumulators) as i:
            self.code.assign(self.accumulators[i], self.accumulators[i] * factor)
