"""One warp's accumulators, and the main loop of mma.sync over the stages that a `Feed` brings."""

from collections.abc import Callable

from matweld.codegen.expr import Expr, ExprLike, Var, lift
from matweld.codegen.instructions import mma_sync
from matweld.codegen.instructions.mma_sync import A_WORDS, B_WORDS, SUMS
from matweld.codegen.ir import Instruction
from matweld.scheduler.ampere.nvfp4 import ScaleWords
from matweld.scheduler.ampere.operands import OperandReader
from matweld.scheduler.context import Context
from matweld.scheduler.mainloop.accumulators import Accumulators
from matweld.scheduler.mainloop.scales import Scales
from matweld.scheduler.work import WorkTile


class Feed:
    """Brings the stages that the main loop reads."""

    stage: Var  # the one that may be read

    def begin(self, product: int, tile: WorkTile) -> None:
        """Waits for the product's first step."""
        raise NotImplementedError

    def advance(self, step: Expr) -> None:
        """Gives this step's stage up, and waits for the next step if there is one."""
        raise NotImplementedError

    def refill(self, step: Expr) -> None:
        """Follows each `advance`, where it holds up no MMA."""


class WarpMma(Accumulators):
    def __init__(self, context: Context, feed: Feed, origin: tuple[Expr, Expr]) -> None:
        """`origin` is where the warp starts within the tile's outputs."""
        super().__init__(context)
        self.feed, self.origin = feed, origin
        self.clear()

    def add(self, product: int, tile: WorkTile, steps: Expr) -> None:
        code, plan, feed = self.code, self.plan, self.feed
        readers = self._begin(product, tile)
        held = [code.registers(f"{x.name}_words", "u32", 2 * x.count * x.words) for x in readers]
        scales = ScaleWords(self.context, readers, tile.k_ranges[product].first) if plan.signature.is_nvfp4 else None

        def read(k: ExprLike) -> None:
            for reader, words in zip(readers, held, strict=True):
                with reader.reads() as i:
                    reader.read(words, (k % 2 * reader.count + i) * reader.words, feed.stage, i, k)
            if scales:
                scales.read(feed.stage, lift(k))

        def multiply(k: ExprLike) -> None:
            for reader, words in zip(readers, held, strict=True):
                reader.round(words, k % 2 * reader.count * reader.words)
            with code.unrolled("i", plan.macros_m) as i, code.unrolled("j", plan.macros_n) as j:
                places = k % 2 * plan.macros_m + i, k % 2 * plan.macros_n + j
                operands = self.at(i, j * SUMS), held[0][places[0] * A_WORDS], held[1][places[1] * B_WORDS]
                code.emit(
                    mma_sync.nvfp4_mma(*operands, *scales.at(places)) if scales else self._mma(product)(*operands)
                )

        read(0)
        code.comment(f"Main loop: the operands of the next {plan.macro.k} of K load under the MMAs of these.")
        with code.loop("step", steps) as step:
            with code.unrolled("k", plan.k_steps - 1) as k:
                read(k + 1)
                multiply(k)
            feed.advance(step)
            if scales:
                scales.advance()
            with code.when(step + 1 < steps):
                read(0)
            multiply(plan.k_steps - 1)
            feed.refill(step)

    def add_in_blocks(self, tile: WorkTile, steps: Expr, scales: Scales, take_scales: Callable[[Expr], None]) -> None:
        """The main loop of FP8, which promotes each block of K."""
        code, plan, feed = self.code, self.plan, self.feed
        a, b = self._begin(0, tile)
        code.comment("Main loop: each macro sums 128 of K on the tensor cores, and that is promoted to fp32.")
        with code.loop("step", steps) as step:
            take_scales(step)
            a_words = code.registers("a_words", "u32", a.count * plan.k_steps * a.words)
            with a.reads() as i, code.unrolled("k", plan.k_steps) as k:
                a.read(a_words, (i * plan.k_steps + k) * a.words, feed.stage, i, k)
            with b.reads() as j:
                b_words = code.registers("b_words", "u32", plan.k_steps * b.words)
                with code.unrolled("k", plan.k_steps) as k:
                    b.read(b_words, k * b.words, feed.stage, j, k)
                with code.unrolled("i", plan.macros_m) as i:
                    partial = code.registers("partial", "float", b.rows // 2)
                    code.fill(partial, 0.0, "r")
                    with code.unrolled("k", plan.k_steps) as k, code.unrolled("half", b.rows // 8) as half:
                        words = a_words[(i * plan.k_steps + k) * A_WORDS], b_words[k * b.words + half * B_WORDS]
                        code.emit(self._mma(0)(partial[half * SUMS], *words))
                    self.promote(partial, i, j, scales.factors(i, j, b.rows))
            feed.advance(step)
            feed.refill(step)

    def _begin(self, product: int, tile: WorkTile) -> list[OperandReader]:
        self.feed.begin(product, tile)
        return [OperandReader(self.context, product, side, first) for side, first in enumerate(self.origin)]

    def _mma(self, product: int) -> Instruction:
        a, b = self.plan.signature.products[product].first
        return mma_sync.mma(a.dtype, b.dtype)
