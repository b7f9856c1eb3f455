"""An operand's way from its stage into the registers that mma.sync takes."""

from collections.abc import Iterator
from contextlib import contextmanager

from matweld.codegen.expr import Expr, ExprLike, Registers, lift
from matweld.codegen.instructions import memory
from matweld.codegen.layout import swizzled
from matweld.codegen.primitives import to_tf32
from matweld.scheduler.context import Context


class OperandReader:
    """Reads `rows` of A or B at a time, as matrices of 8 rows by 16 bytes of K, which are one word each in a lane.

    ldmatrix cannot transpose TF32 that has M or N contiguous, so lanes load its words themselves. Its stage has K in
    the order 0, 4, 1, 5 and so on, which puts the four lines of one load on different banks.
    """

    def __init__(self, context: Context, product: int, side: int, first_row: Expr) -> None:
        self.context, self.code, plan = context, context.code, context.plan
        self.side, self.name, self.tile = side, "ab"[side], plan.tiles[product][side]
        self.first_row = first_row
        self.share = (plan.warp_rows, plan.warp_columns)[side]  # of each weight
        self.rows = 8 if self.share % 16 else 16
        self.words, self.count = self.rows // 4, self.share * self.tile.parts // self.rows  # of a read, and the reads
        self.is_scalar = self.tile.itemsize == 4 and not self.tile.k_major
        lane, tile = context.lane, self.tile
        if self.is_scalar:
            places = [(lane // 4, lane % 4 * 2 + half) for half in range(2)]
        else:
            eight, half = self._matrix(lane // 8 % self.words)
            along_k = half * (16 // tile.itemsize)
            places = [(eight * 8 + lane % 8, along_k) if tile.k_major else (eight * 8, along_k + lane % 8)]
        remark = f"what this lane reads of a stage's first {self.rows} rows"
        self.lanes = [
            self.code.let(f"{self.name}_lane", swizzled(tile.offset(*at), tile.swizzle), remark) for at in places
        ]

    @contextmanager
    def reads(self) -> Iterator[Expr]:
        with self.code.unrolled("ij"[self.side], self.count) as number:
            yield number

    def row(self, number: Expr, rows: int) -> Expr:
        """The row in the stage at which the warp's run `number` of so many rows begins."""
        tile, each = self.tile, self.share // rows
        return self.first_row + (number // each * (tile.rows // tile.parts) + number % each * rows)

    def read(self, words: Registers, first: ExprLike, stage: Expr, number: Expr, k_step: ExprLike) -> None:
        code, row = self.code, self.row(number, self.rows)
        k = lift(k_step) * (32 // self.tile.itemsize)
        if self.is_scalar:
            for word in range(self.words):
                eight, half = self._matrix(lift(word))
                address = self._address(stage, self.lanes[half.evaluator({})], row + eight * 8, k)
                code.emit(memory.load("shared", 32)(words[first + word], address))
        else:
            load = memory.ldmatrix(self.words, not self.tile.k_major)
            code.emit(load(words[first], self._address(stage, self.lanes[0], row, k)))

    def round(self, words: Registers, first: ExprLike) -> None:
        """Rounds one macro's words to TF32. Just before their MMAs, ptxas needs only two instructions for each."""
        if self.tile.itemsize == 4 and not self.context.plan.uses_tma:  # TMA rounds as it loads
            with self.code.unrolled("r", self.count * self.words) as r:
                word = words[first + r]
                self.code.assign(word, to_tf32(word))

    def _matrix(self, word: Expr) -> tuple[Expr, Expr]:
        """Which 8 rows and which half of K a word has. A's go down first, and B's along K."""
        return (word // 2, word % 2) if self.side else (word % 2, word // 2)

    def _address(self, stage: Expr, lane: Expr, row: Expr, k: Expr) -> Expr:
        """The swizzle repeats every 8 lines, and a step along a line only flips bits of the lane's place in it."""
        tile = self.tile
        line, along = (row, k) if tile.k_major else (k, row)
        within = along % tile.line * tile.itemsize if tile.chunks > 1 else along * tile.itemsize
        start = line * tile.swizzle + (along // tile.line * tile.chunk_bytes if tile.chunks > 1 else 0)
        return self.context.stage(self.name, stage) + (lane ^ within) + start
