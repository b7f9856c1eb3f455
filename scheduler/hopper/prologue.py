"""A prologue: A passes from its stage through the fusion's maths into registers, where wgmma takes it."""

from collections.abc import Callable
from dataclasses import replace

from matweld.codegen.expr import Expr, Registers
from matweld.codegen.instructions import sync
from matweld.codegen.instructions.mma import FRAGMENT_COLUMN
from matweld.codegen.instructions.wgmma import MACRO_M
from matweld.codegen.primitives import choose, pack
from matweld.scheduler.context import Context, KernelPart
from matweld.scheduler.formula import compute
from matweld.scheduler.memory.fragments import SharedSlab
from matweld.scheduler.memory.global_memory import PrefetchedVector
from matweld.scheduler.work import WorkTile

DEPTH = 16  # of K, in one wgmma
WORDS = 4  # of A, for one wgmma in one thread


class Prologue(KernelPart):
    """For each tile a warp calls `start`, and for each step `compute` and then `look_ahead`."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        signature = self.plan.signature
        assert signature.prologue is not None
        self.maths, self.operands = signature.prologue, signature.products[0].a
        self.scalars = context.scalars[signature.epilogue.arguments :]
        self.vectors = {x: PrefetchedVector(context, x) for x in signature.having("prologue vector")}

    def start(self, part: WorkTile, first_row: Expr) -> None:
        """`first_row` is the warp's, within a stage."""
        ((self.first_step, _, self.k, _),) = part.k_ranges
        self.part, self.first_row = part, self.code.let("a_row", first_row)
        for vector in self.vectors.values():
            vector.declare()
        for vector in self.vectors.values():
            vector.prefetch(self._part_of_a(self.first_step))

    def _part_of_a(self, step: Expr) -> WorkTile:
        return replace(self.part, n=step * self.plan.tile_k, n_end=self.k)

    def compute(self, stage: Expr, step: Expr) -> Callable[[Expr, Expr], Expr]:
        """Runs on the warp's rows of a stage. The result gives the first word of A for a macro row and 16 of K."""
        code, plan, step = self.code, self.plan, self.first_step + step
        code.comment("The prologue, on this warp's rows of the stage.")
        address = code.let("a_stage", self.context.stage("a", stage))
        words = code.registers("a_words", "u32", WORDS * plan.macros_m * plan.k_steps)
        for weight in range(plan.signature.a_parts):
            with code.unrolled("k", plan.k_steps) as k, code.unrolled("macro_row", plan.strips) as macro_row:
                values = self._macro(address, weight, macro_row, k * DEPTH)
                with code.unrolled("i", WORDS) as i:
                    word = pack(plan.signature.dtype, values[i * 2], values[i * 2 + 1])
                    code.assign(words[(k * plan.macros_m + macro_row + weight * plan.strips) * WORDS + i], word)
        with code.when((step + 1) * plan.tile_k > self.k):
            code.comment("Past the end of K the operand is zero, whatever the maths makes of zeros.")
            first = code.let("first", step * plan.tile_k + FRAGMENT_COLUMN(self.context.lane, 0))
            with code.unrolled("i", words.size) as i:
                k = code.let("k", first + i // (WORDS * plan.macros_m) * DEPTH + i % WORDS // 2 * 8)
                code.assign(words[i], words[i] & choose(k + 1 < self.k, 0xFFFFFFFF, choose(k < self.k, 0xFFFF, 0)))
        return lambda macro_row, k_step: words[(k_step * plan.macros_m + macro_row) * WORDS]

    def look_ahead(self, step: Expr) -> None:
        """Runs under the MMAs. The fence, which the stage's release needs, would wait for loads made before it."""
        self.code.emit(sync.fence_async_proxy(), sync.sync_warp())
        for vector in self.vectors.values():
            if vector.access.kind == "row":
                vector.prefetch(self._part_of_a(self.first_step + step + 1))

    def _macro(self, stage: Expr, weight: int, macro_row: Expr, k: Expr) -> Registers:
        code, tile, operand = self.code, self.plan.a, self.operands[weight]
        dtype = operand.values.dtype
        row = self.first_row + macro_row * MACRO_M + weight * self.plan.warp_rows
        slab = SharedSlab(
            code,
            self.context.lane,
            dtype,
            DEPTH,
            lambda down, right: tile.offset(row + down, k + right),
            tile.swizzle,
            4 if dtype.itemsize == 2 else 0,
            not tile.k_major,
        )
        reads = [self.vectors[vector].spread(macro_row, k, DEPTH) for vector in operand.vectors]
        reads.insert(self.maths.position, slab.read("a", stage))
        values = code.registers("a_results", "float", DEPTH // 2)
        with code.unrolled("i", values.size) as i:
            code.assign(values[i], *compute(code, self.maths.formula, (), [read(i) for read in reads], self.scalars))
        return values
