"""The visitors that store an output as e4m3, with a scale for each 128 features of a row.

A warp holds its values until every slab is computed, finds each block's largest magnitude, and then stores them.
"""

from typing import TYPE_CHECKING, ClassVar

from matweld.codegen.expr import Expr, ExprLike, Registers, ceil_div, round_up
from matweld.codegen.instructions import memory, sync
from matweld.codegen.instructions.mma import FRAGMENT_COLUMN, FRAGMENT_ROW
from matweld.codegen.primitives import Maths, as_bits, as_float, choose, permute, shuffle
from matweld.fusion.dtypes import E4M3_MAX, LEAST_AMAX, SCALE_BLOCK
from matweld.fusion.scaled import QUANTIZE
from matweld.scheduler.context import ALWAYS, FIRST_EPILOGUE_BARRIER, WARPGROUP
from matweld.scheduler.epilogue.blocks import BlockVisitor
from matweld.scheduler.legality import BrokenRule
from matweld.scheduler.memory.fragments import Slab, slabs, words_of_pair
from matweld.scheduler.memory.global_memory import GlobalTensor
from matweld.scheduler.memory.tiles import WARP_ROWS, Reservation
from matweld.scheduler.work import WorkTile

if TYPE_CHECKING:
    from matweld.scheduler.plan.kernel import Plan


LOW_HALVES, HIGH_HALVES, OTHER_WORD = 0x5410, 0x7632, 0x4444  # picks of `permute`; the last swaps its two words


class _Quantize(BlockVisitor):
    feature, issue_slots = ("FP8", "an output that is quantised in the epilogue"), 4
    slab_unit = 1
    neighbours: ClassVar[tuple[int, ...]]  # the distances to the lanes that hold the same blocks

    def shared_memory(self, plan: "Plan") -> list[Reservation]:
        size = round_up(plan.warps * self._shared_blocks(plan) * 4, 128)
        purpose = "where warps share their blocks' largest magnitudes"
        return [Reservation(f"{self.name}_largest", size, purpose)] if size else []

    def retained_registers(self, plan: "Plan") -> int:
        return plan.accumulators // plan.signature.weight_count

    def global_accesses(self, plan: "Plan") -> float:
        access = self.arguments[-1].access
        return 1 / 8 if access.tma and access.inner else 1 / 2 if access.pairs else 1

    def before_slabs(self) -> None:
        code, self.size, self.blocks = self.code, self.plan.slab_columns // 2, self._thread_blocks()
        self.held = code.registers(f"{self.name}_held", "float", self.plan.slabs * self.size)
        self.largest = code.registers(f"{self.name}_amax", "float", self.blocks)
        code.fill(self.largest, LEAST_AMAX)

    def visit(self, slab: Slab, values: Registers) -> None:
        with self.code.unrolled("i", self.size) as i:
            self.code.assign(self.held[slab.number * self.size + i], values[i])
            self._include(self._block(slab, i), Maths.select(self._exists(slab, i), Maths.abs(values[i]), 0.0))

    def after_slabs(self, part: WorkTile) -> None:
        code, warp = self.code, self.context.consumer_warp
        self.values, self.scales = (GlobalTensor(self.context, argument) for argument in reversed(self.arguments))
        code.comment("Quantise: each block's largest magnitude gives its scale.")
        with code.unrolled("i", self.blocks) as i:
            for distance in self.neighbours:
                self._include(i, shuffle(self.largest[i], self.context.lane ^ distance))
        self._meet(warp)
        inverses = code.registers("inverses", "float", self.blocks)
        with code.unrolled("i", self.blocks) as i:
            scale = code.let("scale", Maths.divide(self.largest[i], E4M3_MAX))
            code.assign(inverses[i], Maths.divide(1.0, scale))
            row, feature, is_writer = self._place(part, warp, i)
            with code.when(is_writer & (row < part.end[1 - self.axis]) & (feature < part.end[self.axis])):
                at = self.scales.at(row, feature // SCALE_BLOCK, part.batch)
                code.emit(memory.store("global", 32)(at, as_bits(scale)))
        with slabs(code, self.plan, part) as slab:
            values = code.registers("scaled", "float", self.size)
            with code.unrolled("i", self.size) as i:
                code.assign(values[i], self.held[slab.number * self.size + i] * inverses[self._block(slab, i)])
            self._write(slab, values)

    def _write(self, slab: Slab, values: Registers) -> None:
        self.values.write(slab, values)

    def _include(self, block: ExprLike, magnitude: Expr) -> None:
        self.code.assign(self.largest[block], Maths.max(self.largest[block], magnitude))

    def _shared_blocks(self, plan: "Plan") -> int:
        """The blocks of a warp that other warps hold parts of."""
        raise NotImplementedError

    def _thread_blocks(self) -> int:
        """The blocks of which a thread holds values."""
        raise NotImplementedError

    def _block(self, slab: Slab, i: Expr) -> Expr:
        """The block of a slab's value number `i`."""
        raise NotImplementedError

    def _exists(self, slab: Slab, i: Expr) -> Expr:
        """Whether that value's feature exists. Past the last one, the epilogue's maths may give anything."""
        raise NotImplementedError

    def _place(self, part: WorkTile, warp: Expr, block: Expr) -> tuple[Expr, Expr, Expr]:
        """A block's row in the fusion's output, one of its features, and whether this thread stores its scale."""
        raise NotImplementedError

    def _meet(self, warp: Expr) -> None:
        """Takes in what other warps hold of the blocks."""


class QuantizeAlongN(_Quantize):
    """A block lies in four lanes, of one warp or of several side by side."""

    op, neighbours = QUANTIZE, (1, 2)

    def groups(self, plan: "Plan") -> int:
        fits = plan.groups_can_meet and plan.tile_columns % SCALE_BLOCK == 0 == SCALE_BLOCK % plan.warp_columns
        return SCALE_BLOCK // plan.warp_columns if fits else 1

    def _shared_blocks(self, plan: "Plan") -> int:
        return plan.strips * WARP_ROWS if self.groups(plan) > 1 else 0

    @property
    def across(self) -> int:
        return ceil_div(self.plan.warp_columns, SCALE_BLOCK)

    def _thread_blocks(self) -> int:
        return self.plan.strips * self.across * 2

    def _block(self, slab: Slab, i: Expr) -> Expr:
        return (slab.strip * self.across + (slab.first_column + i // 4 * 8) // SCALE_BLOCK) * 2 + i // 2 % 2

    def _exists(self, slab: Slab, i: Expr) -> Expr:
        return slab.n + FRAGMENT_COLUMN(self.context.lane, i) < slab.n_end

    def _place(self, part: WorkTile, warp: Expr, block: Expr) -> tuple[Expr, Expr, Expr]:
        lane = self.context.lane
        down = self.plan.strip_row(block // 2 // self.across)
        row = self.code.let("row", part.m + down + FRAGMENT_ROW(lane, block % 2 * 2))
        feature = self.code.let("feature", part.n + block // 2 % self.across * SCALE_BLOCK)
        is_first = (feature % SCALE_BLOCK).equals(0) if self.groups(self.plan) > 1 else ALWAYS
        return row, feature, (lane % 4).equals(0) & is_first

    def _meet(self, warp: Expr) -> None:
        """Each warp has a word in shared memory for each of its rows."""
        code, plan, lane = self.code, self.plan, self.context.lane
        if (groups := self.groups(plan)) == 1:
            return
        own, apart = self.context.shared[f"{self.name}_largest"] + lane // 4 * 4, plan.warps // plan.groups_n
        with code.when((lane % 4).equals(0)), code.unrolled("i", self.blocks) as i:
            code.emit(memory.store("shared", 32)(own + (warp * self.blocks + i) * 32, as_bits(self.largest[i])))
        code.emit(sync.named_barrier_sync(FIRST_EPILOGUE_BARRIER, 32 * plan.warps))
        first = code.let("first_warp", warp - warp // apart % groups * apart)
        with code.unrolled("other", groups) as other, code.unrolled("i", self.blocks) as i:
            word = code.registers("word", "u32", 1)[0]
            code.emit(memory.load("shared", 32)(word, own + ((first + other * apart) * self.blocks + i) * 32))
            self._include(i, as_float(word))
        if plan.has_tile_loop:  # before the next tile writes them again
            code.emit(sync.named_barrier_sync(FIRST_EPILOGUE_BARRIER, 32 * plan.warps))

    def _write(self, slab: Slab, values: Registers) -> None:
        """The four lanes of a row trade their pairs, so that each stores 8 neighbouring bytes of every 32."""
        code, tensor, lane = self.code, self.values, self.context.lane
        if not tensor.access.tma or self.plan.slab_columns % 32:
            return super()._write(slab, values)

        def traded(word: Expr, distance: int) -> Expr:
            return code.let("traded", as_bits(shuffle(as_float(word), lane ^ distance)))

        is_upper, is_odd = (lane & 2) > 0, (lane & 1) > 0
        halves = code.let("halves", choose(is_odd, HIGH_HALVES, LOW_HALVES) ^ choose(is_upper, OTHER_WORD, 0))
        with code.unrolled("run", self.plan.slab_columns // 32) as run, code.unrolled("half", 2) as half:
            pairs = [words_of_pair(tensor.dtype, values, run * 8 + half + 2 * group)[0] for group in range(4)]
            low, high = (code.let("pairs", permute(*pairs[i : i + 2], LOW_HALVES)) for i in (0, 2))
            both = code.let("kept", choose(is_upper, high, low)), traded(choose(is_upper, low, high), 2)
            both = code.let("own", permute(*both, halves)), traded(permute(*both, halves ^ HIGH_HALVES ^ LOW_HALVES), 1)
            words = (permute(*both, choose(is_odd, picks ^ OTHER_WORD, picks)) for picks in (LOW_HALVES, HIGH_HALVES))
            row = code.let("row", slab.m + lane // 4 + half * 8)
            column = code.let("column", slab.n + run * 32 + lane % 4 * 8)
            with code.when((row < slab.m_end) & (column < slab.n_end)):
                code.emit(memory.store("global", 64)(tensor.at(row, column, slab.batch), *words))


class QuantizeAlongM(_Quantize):
    """With A and B swapped, a block is one column of two strips. It lies in eight lanes of each of four warps."""

    op, axis, neighbours, cooperating_warps = QUANTIZE, 0, (4, 8, 16), 4

    def check(self, plan: "Plan") -> None:
        if plan.group_warps != self.cooperating_warps:
            raise BrokenRule(
                "swap_ab with a quantised output needs a Hopper macro or a Blackwell one, on sm_90a or sm_100a;"
                " use swap_ab=False"
            )
        super().check(plan)

    def _shared_blocks(self, plan: "Plan") -> int:
        return plan.warp_rows // SCALE_BLOCK * plan.warp_columns

    @property
    def columns(self) -> int:
        """The columns of which a thread holds values."""
        return self.plan.warp_columns // 4

    def _thread_blocks(self) -> int:
        return self.plan.warp_rows // SCALE_BLOCK * self.columns

    def _block(self, slab: Slab, i: Expr) -> Expr:
        return slab.strip // 2 * self.columns + slab.first_column // 4 + i // 4 * 2 + i % 2

    def _exists(self, slab: Slab, i: Expr) -> Expr:
        return slab.m + FRAGMENT_ROW(self.context.lane, i) < slab.m_end

    def _place(self, part: WorkTile, warp: Expr, block: Expr) -> tuple[Expr, Expr, Expr]:
        lane, column = self.context.lane, block % self.columns
        row = self.code.let("row", part.n + column // 2 * 8 + lane % 4 * 2 + column % 2)
        feature = self.code.let("feature", part.m + block // self.columns * SCALE_BLOCK)
        return row, feature, (warp % 4).equals(0) & (lane < 4)

    def _meet(self, warp: Expr) -> None:
        """Each block has four words in shared memory, one from each warp."""
        code, lane, group = self.code, self.context.lane, warp // 4
        buffer = self.context.shared[f"{self.name}_largest"]
        first = code.let("first", buffer + group * (self.blocks * 64) + lane % 4 * 16)
        with code.when(lane < 4), code.unrolled("i", self.blocks) as i:
            code.emit(memory.store("shared", 32)(first + i * 64 + warp % 4 * 4, as_bits(self.largest[i])))
        code.emit(sync.named_barrier_sync(FIRST_EPILOGUE_BARRIER + group, WARPGROUP))
        with code.unrolled("i", self.blocks) as i:
            words = code.registers("words", "u32", 4)
            code.emit(memory.load("shared", 128)(words[0], first + i * 64))
            with code.unrolled("j", words.size) as j:
                self._include(i, as_float(words[j]))
        if self.plan.has_tile_loop:  # before the next tile writes them again
            code.emit(sync.named_barrier_sync(FIRST_EPILOGUE_BARRIER + group, WARPGROUP))
