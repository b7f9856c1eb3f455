"""The kernel that finishes a reduction: it combines the partial results, and computes what follows from theirs."""

from collections.abc import Sequence
from dataclasses import dataclass

from matweld.codegen.builder import Builder
from matweld.codegen.expr import BLOCK, THREAD, Expr, Registers, ceil_div, product
from matweld.codegen.instructions import memory, sync
from matweld.codegen.ir import KernelIR, SharedBuffer
from matweld.codegen.primitives import Maths, as_bits, as_float, minimum
from matweld.codegen.target import Target
from matweld.scheduler.context import ALWAYS
from matweld.scheduler.elementwise.kernels import LOADS_IN_FLIGHT, ElementwiseSignature, FormulaBuilder
from matweld.scheduler.epilogue.reducers import Reducer
from matweld.scheduler.memory.elements import element
from matweld.scheduler.memory.indices import unravel

FINISHING_WARPS = 16


@dataclass(frozen=True)
class Sums(Reducer):
    """So many sums that have nothing to do with each other, and so may differ in how many parts they have."""

    count: int

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(f"partial{number}" for number in range(self.count))

    @property
    def neutral(self) -> tuple[float, ...]:
        return (0.0,) * self.count

    @property
    def totals(self) -> list[str]:
        return [f"reduce(add, {name})" for name in self.names]

    @property
    def independent(self) -> list[tuple[int, Reducer]]:
        return [(number, Sums(1)) for number in range(self.count)]

    def merged(self, code: Builder, a: Sequence[Expr], b: Sequence[Expr]) -> list[Expr]:
        return [x + y for x, y in zip(a, b, strict=True)]


@dataclass(frozen=True)
class FinishSignature(ElementwiseSignature):
    """The first `tensors` hold the floats of the partial results, and the formula's accumulators are the final ones.

    A CTA takes 32 columns, one in each lane. With `spreads` it takes one, whose parts are spread over all its threads.
    """

    reducer: Reducer
    spreads: bool

    def build(self, target: Target) -> KernelIR:
        return _FinishBuilder(self, target).finish()


class _FinishBuilder(FormulaBuilder):
    def __init__(self, signature: FinishSignature, target: Target) -> None:
        super().__init__(signature.maths, signature.arguments, signature.batch_invariant, target)
        self.reducer, self.spreads = signature.reducer, signature.spreads
        self.partials = self.tensors[: len(self.reducer.names)]

    def finish(self) -> KernelIR:
        code, threads = self.code, 32 * FINISHING_WARPS
        sizes = [*self.outer, self.columns if self.spreads else ceil_div(self.columns, 32)]
        buffer = SharedBuffer("totals", 0, len(self.partials) * threads * 4)
        shared, warp, lane = code.shared(buffer), code.let("warp", THREAD // 32), code.let("lane", THREAD % 32)
        *outer, block = unravel(code, BLOCK, sizes)
        column = code.let("column", block if self.spreads else block * 32 + lane)
        self.totals = [code.registers(f"{x.name}_total", "float", 1) for x in self.partials]
        for total, neutral in zip(self.totals, self.reducer.neutral, strict=True):
            code.assign(total[0], neutral)
        code.comment(f"Each {'thread' if self.spreads else 'warp'} combines its share of the parts, in a fixed order.")
        own, step = (THREAD, threads) if self.spreads else (warp, FINISHING_WARPS)
        for start, reducer in self.reducer.independent:
            self._add_parts(start, reducer, own, step, column, outer)
        if self.spreads:
            self.reducer.merge_lanes(code, self.totals, 0, lane, 32)
        for number, total in enumerate(self.totals):
            code.emit(memory.store("shared", 32)(shared + (number * threads + THREAD) * 4, as_bits(total[0])))
        code.emit(sync.sync_cta())
        with code.when(warp.equals(0)):
            words = [code.registers("words", "u32", FINISHING_WARPS - 1) for _ in self.totals]
            with code.unrolled("i", FINISHING_WARPS - 1) as i:
                for number, own in enumerate(words):
                    code.emit(memory.load("shared", 32)(own[i], shared + (number * threads + (i + 1) * 32 + lane) * 4))
            with code.unrolled("i", FINISHING_WARPS - 1) as i:
                self.reducer.merge(code, self.totals, 0, [as_float(own[i]) for own in words])
            with code.when(lane.equals(0) if self.spreads else ALWAYS):
                self.compute(1, self.totals, column, outer)
        title = f"the end of a reduction, on {'one column' if self.spreads else '32 columns'} in each CTA"
        return self.kernel("finish", self.summary(title, self.reducer.totals), threads, product(sizes), buffer)

    def _add_parts(self, start: int, reducer: Reducer, own: Expr, step: int, column: Expr, outer: list[Expr]) -> None:
        """Merges part `own`, and each that lies a `step` further on, into the reducer's floats from `start` on."""
        code, parts = self.code, self.size(f"parts{start or ''}", start, 0)
        which = slice(start, start + len(reducer.names))
        partials = self.partials[which]
        firsts = [code.let("first", x.at(minimum(column, self.columns - 1), outer)) for x in partials]
        strides = [x.stride(0, "part") for x in partials]
        with code.loop("first_part", parts, 0, step * LOADS_IN_FLIGHT) as first_part:
            part = code.let("part", first_part + own)
            words: list[Registers] = [code.registers("words", "u32", LOADS_IN_FLIGHT) for _ in partials]
            with code.unrolled("i", LOADS_IN_FLIGHT) as i:
                number = code.let("number", minimum(part + i * step, parts - 1))
                for tensor, first, stride, loaded in zip(partials, firsts, strides, words, strict=True):
                    code.emit(memory.load("global", 8 * tensor.dtype.itemsize)(loaded[i], first + stride * number))
            with code.unrolled("i", LOADS_IN_FLIGHT) as i:
                exists = code.let("exists", part + i * step < parts)
                floats = zip(partials, words, reducer.neutral, strict=True)
                values = [
                    code.let("value", Maths.select(exists, element(x.dtype, w[i]), none)) for x, w, none in floats
                ]
                reducer.merge(code, self.totals[which], 0, values)
