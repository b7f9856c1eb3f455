"""A prologue: A passes from its stage through the fusion's maths into registers, where wgmma takes it."""

from dataclasses import replace

from matweld.codegen.expr import Expr, Registers, lift
from matweld.codegen.instructions.wgmma import FRAGMENT_COLUMN, MACRO_M
from matweld.codegen.primitives import choose, minimum, pack
from matweld.scheduler.context import Context
from matweld.scheduler.direct import PrefetchedVector
from matweld.scheduler.fragments import SharedSlab
from matweld.scheduler.maths import compute
from matweld.scheduler.order import Tile

DEPTH = 16  # of K, in one wgmma


class Prologue:
    """For each tile a warp calls `prefetch`, and for each step `begin` and then `fill` for each macro."""

    def __init__(self, context: Context) -> None:
        self.context, self.code, self.plan = context, context.code, context.plan
        signature = self.plan.signature
        assert signature.prologue is not None
        self.maths, self.whole = signature.prologue.maths, signature.prologue.whole
        self.scalars = context.scalars[signature.epilogue.arguments :]
        self.vectors = [PrefetchedVector(context, slot) for slot in signature.vector_slots]
        (self.k,) = context.depths

    def prefetch(self, part: Tile, first_row: Expr) -> None:
        """`first_row` is the warp's, within a stage."""
        self.part, self.first_row = part, self.code.let("a_row", first_row)
        self.ahead = [vector.declare("next" if vector.access.kind == "row" else "bits") for vector in self.vectors]
        for vector, bits in zip(self.vectors, self.ahead, strict=True):
            vector.prefetch(bits, replace(part, n=lift(0)), self.k)

    def begin(self, stage: Expr, step: Expr) -> None:
        code, plan = self.code, self.plan
        self.stage = code.let("a_stage", self.context.shared["a_ring"] + stage * plan.a_stride)
        first = step * plan.tile_k
        self.left = code.let("k_left", self.k - minimum(first + FRAGMENT_COLUMN(self.context.lane, 0), self.k))
        self.bits = list(self.ahead)
        for index, (vector, ahead) in enumerate(zip(self.vectors, self.ahead, strict=True)):
            if vector.access.kind == "row":
                self.bits[index] = bits = vector.declare()
                with code.unrolled("i", bits.size) as i:
                    code.assign(bits[i], ahead[i])
                vector.prefetch(ahead, replace(self.part, n=first + plan.tile_k), self.k)

    def fill(self, words: Registers, at: Expr, macro_row: Expr, k_step: Expr) -> None:
        """Writes the four words of one macro. Past the end of K they are zero, whatever the maths makes of zeros."""
        code, plan, tile = self.code, self.plan, self.plan.a
        dtype, row, k = plan.signature.slots[0].dtype, self.first_row + macro_row * MACRO_M, k_step * DEPTH
        slab = SharedSlab(
            code,
            self.context.lane,
            dtype,
            DEPTH,
            lambda down, right: tile.offset(row + down, k + right),
            tile.swizzle,
            4 * (dtype.itemsize == 2),
            not tile.k_major,
        )
        reads = [vector.spread(bits, macro_row, k, DEPTH) for vector, bits in zip(self.vectors, self.bits, strict=True)]
        reads.insert(self.whole, slab.read("a", self.stage))
        values = code.registers("a_results", "float", DEPTH // 2)
        with code.unrolled("i", values.size) as i:
            code.assign(values[i], *compute(code, self.maths, (), [read(i) for read in reads], self.scalars))
        with code.unrolled("i", 4) as i:
            column = k + i // 2 * 8
            mask = choose(self.left > column + 1, 0xFFFFFFFF, choose(self.left > column, 0xFFFF, 0))
            code.assign(words[at + i], pack(plan.signature.dtype, values[i * 2], values[i * 2 + 1]) & mask)
