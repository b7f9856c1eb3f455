"""The MMA part: one warpgroup's accumulators, and the wgmmas that consume one stage."""

from collections.abc import Callable

from matweld.codegen.expr import Expr, Value, lift
from matweld.codegen.instructions import wgmma
from matweld.scheduler.context import Context


class WarpgroupMma:
    def __init__(self, context: Context, group_m: Expr, group_n: Expr) -> None:
        self.context, self.code, self.plan = context, context.code, context.plan
        plan = self.plan
        self.first_macros = group_m * plan.macros_m, group_n * plan.macros_n
        self.accumulators = self.code.registers("acc", "float", plan.accumulators)
        if plan.clears_accumulators:
            self.code.comment(
                "Cleared only so that ptxas knows the last tile's are dead, and lends them to the epilogue."
            )
            with self.code.unrolled("i", plan.accumulators) as i:
                self.code.assign(self.accumulators[i], 0.0)

    def issue(self, product: int, stage: Expr, adds: Expr, words: Callable[[Expr, Expr], Expr] | None) -> None:
        """Starts the wgmmas of one step as one group. Unless it `adds`, the first overwrites the accumulators.

        With `words`, A comes from those registers.
        """
        code, plan, (a_tile, b_tile) = self.code, self.plan, self.plan.tiles[product]
        first_a = lift(0) if words else self._descriptor(product, 0, stage)
        first_b = self._descriptor(product, 1, stage)
        macro = wgmma.mma(plan.macro_n, plan.signature.dtype, None if words else a_tile.k_major, b_tile.k_major)
        code.emit(wgmma.fence())
        with (
            code.unrolled("k", plan.k_steps) as k,
            code.unrolled("i", plan.macros_m) as i,
            code.unrolled("j", plan.macros_n) as j,
        ):
            a, b = words(i, k) if words else first_a + a_tile.macro_offset(i, k), first_b + b_tile.macro_offset(j, k)
            code.emit(macro(self.at(i, j * (plan.macro_n // 2)), a, b, adds | (k > 0)))
        code.emit(wgmma.commit())

    def wait(self, pending: int) -> None:
        self.code.emit(wgmma.wait(pending)())

    def finish(self) -> None:
        self.wait(0)
        with self.code.unrolled("i", self.plan.accumulators) as i:
            self.code.emit(wgmma.pin(self.accumulators[i]))

    def rescale(self, factor: Expr) -> None:
        self.code.comment("Scale what has been summed so far.")
        self.finish()
        with self.code.unrolled("i", self.plan.accumulators) as i:
            self.code.assign(self.accumulators[i], self.accumulators[i] * factor)

    def at(self, macro_row: Value, register: Value) -> Expr:
        """Macros along N continue each other's registers, so a row of them is one wide fragment."""
        return self.accumulators[macro_row * (self.plan.warp_n // 2) + register]

    def _descriptor(self, product: int, side: int, stage: Expr) -> Expr:
        plan, name = self.plan, "ab"[side]
        tile, stride = plan.tiles[product][side], (plan.a_stride, plan.b_stride)[side]
        start = (
            self.context.shared[f"{name}_ring"] + stage * stride + tile.macro_offset(self.first_macros[side], 0) * 16
        )
        function = f"describe_{name}" + str(product) * (len(plan.tiles) > 1)
        describe = wgmma.descriptor(function, tile.chunk_bytes, 8 * tile.swizzle, tile.swizzle)
        return self.code.let(f"{name}_descriptor", describe(start))
