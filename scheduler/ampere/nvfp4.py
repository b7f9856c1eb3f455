"""The scales of NVFP4, from global memory into the pipeline and from there into the MMA's operands.

A stage has 16 of them for each row of A and then of B. That is 256 of K, so a step of 128 uses one half.
"""

from collections.abc import Sequence

from matweld.codegen.expr import Expr, ExprLike, lift
from matweld.codegen.instructions import memory, tma
from matweld.codegen.primitives import choose
from matweld.scheduler.ampere.operands import OperandReader
from matweld.scheduler.ampere.plan import SCALE_LINE
from matweld.scheduler.context import Context, KernelPart
from matweld.scheduler.mainloop.tma_loader import TmaLoader
from matweld.scheduler.memory.tensor_maps import map_coordinates, tensor_map
from matweld.scheduler.work import WorkTile

WORDS = SCALE_LINE // 4  # in a row; a macro takes one


class ScaleLoader(TmaLoader):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        plan, self.boxes, offset = self.plan, [], 0
        for side, rows in enumerate((plan.tile_rows, plan.tile_columns)):
            for scales in filter(None, (operand.scales for operand in plan.signature.products[0][side])):
                self.boxes.append((side, scales, tensor_map(context, scales, (SCALE_LINE, rows), 0), offset))
                offset += rows * SCALE_LINE

    def load(self, tile: WorkTile, step: Expr, stage: Expr, barrier: Expr, product: int = 0) -> None:
        super().load(tile, step, stage, barrier)
        first = self.code.let(
            "first_scale", (tile.k_ranges[0].first + step) // (WORDS // self.plan.k_steps) * SCALE_LINE
        )
        for side, scales, own_map, offset in self.boxes:
            at = map_coordinates(scales, tile.origin[side], first, tile.batch)
            to = self.context.stage("scale", stage) + offset
            self.code.emit(tma.load(len(at), scope=self.plan.tma_scope)(to, own_map, *at, barrier))


class ScaleWords(KernelPart):
    """A thread's scales for two macros along K."""

    def __init__(self, context: Context, readers: Sequence[OperandReader], first_step: Expr) -> None:
        super().__init__(context)
        self.readers = readers
        self.counts = self.plan.macros_m, self.plan.macros_n
        self.words = [self.code.registers(f"{x}_scale", "u32", 2 * n) for x, n in zip("ab", self.counts, strict=True)]
        self.half = self.code.variable("half", first_step % 2, 2) if self.plan.k_steps < WORDS else None

    def advance(self) -> None:
        if self.half is not None:
            self.code.assign(self.half, self.half ^ 1)

    def read(self, stage: Expr, k: Expr) -> None:
        """Even lanes need row g of A, and odd ones row g + 8. Those share their banks, so each is a load of its own."""
        code, lane, (a, b), load = self.code, self.context.lane, self.readers, memory.load("shared", 32)
        word = k + (0 if self.half is None else self.half * self.plan.k_steps)
        first = code.let("scales", self.context.stage("scale", stage) + lane // 4 * SCALE_LINE + word * 4)
        with code.unrolled("i", self.counts[0]) as i:
            both = code.registers("both", "u32", 2)
            code.emit(*(load(both[half], first + (a.row(i, 16) + 8 * half) * SCALE_LINE) for half in range(2)))
            code.assign(self.words[0][k % 2 * self.counts[0] + i], choose((lane % 2).equals(0), both[0], both[1]))
        with code.unrolled("j", self.counts[1]) as j:
            row = b.row(j, 8) + self.plan.tile_m
            code.emit(load(self.words[1][k % 2 * self.counts[1] + j], first + row * SCALE_LINE))

    def at(self, places: Sequence[ExprLike]) -> list[Expr]:
        return [words[lift(place)] for words, place in zip(self.words, places, strict=True)]
