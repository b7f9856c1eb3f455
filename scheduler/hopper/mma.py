"""One warpgroup's accumulators, and the wgmmas that consume one stage."""

from collections.abc import Callable

from matweld.codegen.expr import Expr, Registers, lift
from matweld.codegen.instructions import mma, wgmma
from matweld.codegen.ir import Instruction
from matweld.scheduler.context import Context
from matweld.scheduler.mainloop.accumulators import Accumulators
from matweld.scheduler.mainloop.descriptors import describe


class WarpgroupMma(Accumulators):
    def __init__(self, context: Context, group_m: Expr, group_n: Expr) -> None:
        super().__init__(context)
        plan = self.plan
        self.first_macros = group_m * plan.macros_m, group_n * plan.macros_n
        self.starts_at_zero = plan.tile_scheduler.has_empty_ranges or plan.signature.promotes
        is_cramped = plan.accumulators + (96 if plan.signature.is_bare else 160) > plan.registers
        if self.starts_at_zero:
            self.clear()
        elif is_cramped or plan.is_part:  # each part of a launch has its own
            self.code.remark("only so that ptxas knows these hold nothing yet, and lends them to the epilogue")
            self.clear()
        elif plan.target.nvrtc < (12, 9) or plan.tile_scheduler.shares_tiles:
            self.code.remark("only because this ptxas may serialize the wgmmas of uninitialised accumulators (C7515)")
            self.clear()

    def issue(self, product: int, stage: Expr, adds: Expr, words: Callable[[Expr, Expr], Expr] | None) -> None:
        """Starts the wgmmas of one step as one group. Unless it `adds`, the first overwrites the accumulators.

        With `words`, A comes from those registers.
        """
        code, plan, (a_tile, b_tile) = self.code, self.plan, self.plan.tiles[product]
        first_a = lift(0) if words else self._descriptor(product, 0, stage)
        first_b = self._descriptor(product, 1, stage)
        macro, adds = self._macro(product, words is not None), adds | lift(self.starts_at_zero)
        code.emit(wgmma.fence())
        with (
            code.unrolled("k", plan.k_steps) as k,
            code.unrolled("i", plan.macros_m) as i,
            code.unrolled("j", plan.macros_n) as j,
        ):
            a, b = words(i, k) if words else first_a + a_tile.macro_offset(i, k), first_b + b_tile.macro_offset(j, k)
            code.emit(macro(self.at(i, j * (plan.macro_n // 2)), a, b, adds | (k > 0)))
        code.emit(wgmma.commit())

    def descriptors(self, stage: Expr) -> tuple[Expr, Expr]:
        return self._descriptor(0, 0, stage), self._descriptor(0, 1, stage)

    def issue_apart(self, descriptors: tuple[Expr, Expr], i: Expr, j: Expr) -> Registers:
        """Starts one macro's wgmmas over a stage, into registers of their own."""
        code, plan, (first_a, first_b) = self.code, self.plan, descriptors
        partial = code.registers("partial", "float", plan.macro_n // 2)
        code.emit(wgmma.fence())
        with code.unrolled("k", plan.k_steps) as k:
            a, b = first_a + plan.a.macro_offset(i, k), first_b + plan.b.macro_offset(j, k)
            code.emit(self._macro(0, False)(partial[0], a, b, k > 0))
        code.emit(wgmma.commit())
        return partial

    def wait(self, pending: int) -> None:
        self.code.emit(wgmma.wait(pending)())

    def finish(self, registers: Registers) -> None:
        self.wait(0)
        self.code.remark("no instruction: it keeps the compiler from reading these above the wait")
        with self.code.unrolled("i", registers.size) as i:
            self.code.emit(mma.pin(registers[i]))

    def settle(self) -> None:
        self.finish(self.accumulators)

    def _macro(self, product: int, from_registers: bool) -> Instruction:
        signature, (a, b) = self.plan.signature, self.plan.tiles[product]
        dtypes = signature.dtype, signature.products[product].b[0].values.dtype
        return wgmma.mma(self.plan.macro_n, *dtypes, None if from_registers else a.k_major, b.k_major)

    def _descriptor(self, product: int, side: int, stage: Expr) -> Expr:
        return describe(self.context, mma.descriptor, product, side, stage, self.first_macros[side])
