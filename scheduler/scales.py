"""The scales of FP8 blocks. The producer's spare warps copy them into the ring, so they may have any strides."""

from matweld.codegen.expr import Expr, Registers, ceil_div, lift
from matweld.codegen.instructions import memory, sync
from matweld.codegen.instructions.wgmma import MACRO_M
from matweld.codegen.primitives import as_float, minimum
from matweld.scheduler.context import Context
from matweld.scheduler.direct import GlobalTensor
from matweld.scheduler.fragments import Fragment
from matweld.scheduler.order import Tile, TileOrder
from matweld.scheduler.ring import Cursor, Ring
from matweld.scheduler.splits import Share
from matweld.scheduler.tiles import ScaleTile

SPARE_WARPS = 3
# Loads that a thread has in flight: enough steps that one trip to memory serves them all. It has fewer registers once
# it has handed some over.
IN_FLIGHT, IN_FLIGHT_AFTER_HANDOVER = 16, 8


class Scales:
    def __init__(self, context: Context, share: Share) -> None:
        self.context, self.code, self.plan, self.share = context, context.code, context.plan, share
        tiles, slots = self.plan.scales, self.plan.signature.scale_slots
        self.tensors = {operand: GlobalTensor(context, slots[operand]) for operand in tiles}
        spare = SPARE_WARPS - len(tiles)
        self.loaders = {
            operand: 1 + (spare > 0 and tile.count > 32 and tile.granule == 1) for operand, tile in tiles.items()
        }
        self.warps = sum(self.loaders.values())

    def load(self, order: TileOrder, ring: Ring) -> None:
        """The whole work of the producer's warps from 1 on."""
        code, warp, first = self.code, self.context.warp, 1
        for operand, warps in self.loaders.items():
            code.comment(f"{self.tensors[operand].name}: each load fetches several steps, which then enter the ring.")
            with code.when((warp > first - 1) & (warp < first + warps)):
                thread = code.let("loader", (warp - first) * 32 + self.context.lane if warps > 1 else self.context.lane)
                writer = ring.writer()
                with order.tiles() as tile:
                    self._load_tile(operand, thread, tile, ring, writer)
            first += warps

    def _load_tile(self, operand: int, thread: Expr, tile: Tile, ring: Ring, writer: Cursor) -> None:
        code, context, (first_step, steps) = self.code, self.context, self.share
        shape, tensor, threads = self.plan.scales[operand], self.tensors[operand], 32 * self.loaders[operand]
        each = ceil_div(shape.count, threads)
        ahead = max(1, (IN_FLIGHT_AFTER_HANDOVER if self.plan.producer_registers else IN_FLIGHT) // each)
        first_row, rows = (tile.m, tile.n)[shape.side], (context.m, context.n)[shape.side]
        with code.loop("step", steps, 0, ahead) as step:
            words = code.registers("words", "u32", ahead * each)
            with code.unrolled("i", each) as i:
                row = minimum(first_row + minimum(i * threads + thread, shape.count - 1) * shape.granule, rows - 1)
                block = code.let("block", row // self.plan.signature.scaled_rows(shape.side))
                with code.unrolled("later", ahead) as later:
                    at = tensor.at(block, first_step + minimum(step + later, steps - 1), tile.batch)
                    code.emit(memory.load("global", 32)(words[later * each + i], at))
            with code.unrolled("later", ahead) as later, code.when(step + later < steps):
                ring.wait_empty(writer)
                with code.unrolled("i", each) as i:
                    entry = i * threads + thread
                    with code.when(entry < shape.count if shape.count % threads else lift(True)):
                        at = self._stage(writer.stage) + shape.offset + entry * 4
                        code.emit(memory.store("shared", 32)(at, words[later * each + i]))
                code.emit(sync.sync_warp())
                with code.when(context.lane.equals(0)):
                    code.emit(sync.barrier_arrive(ring.full(writer.stage)))
                ring.advance(writer)

    def enter(self, first_row: Expr, first_column: Expr) -> None:
        """Where a consumer warp starts within the tile's outputs."""
        self.origin = first_row, first_column

    def factors(self, stage: Expr, macro_row: Expr, macro_column: Expr) -> Fragment:
        """For each register of a macro, A's scale times B's."""
        code = self.code
        (rows, down), (columns, across) = self._rows(stage, macro_row), self._columns(stage, macro_column)
        factors = code.registers("factors", "float", down * across)
        with code.unrolled("r", factors.size) as r:
            both = [
                as_float(words[index]) for words, index in ((rows, r % down), (columns, r // down)) if words is not None
            ]
            code.assign(factors[r], both[0] * both[1] if len(both) > 1 else both[0])
        if across == self.plan.macro_n // 4 and self.plan.signature.swapped:  # every column has its own
            return lambda r: factors[r // 4 * 2 + r % 2]
        return lambda r: factors[r // (self.plan.macro_n // 2 // across) * down + r // 2 % down]

    def _rows(self, stage: Expr, macro_row: Expr) -> tuple[Registers | None, int]:
        """One scale for the warp's 16 rows, or one for each of a thread's two."""
        code, plan = self.code, self.plan
        if not (shapes := self._of_side(0)):
            return None, 1
        shape, weight = shapes[0], macro_row // plan.output_macros
        row = self.origin[0] + macro_row % plan.output_macros * MACRO_M
        words = code.registers("a_scale", "u32", 1 + (shape.granule == 1))
        with code.unrolled("r", words.size) as r:
            entry = row + r * 8 + self.context.lane // 4 if shape.granule == 1 else row // shape.granule
            code.emit(memory.load("shared", 32)(words[r], self._entry(stage, shape, weight, entry)))
        return words, words.size

    def _columns(self, stage: Expr, macro_column: Expr) -> tuple[Registers | None, int]:
        """One scale for each granule of the macro's columns, or one for each of a thread's own."""
        code, plan = self.code, self.plan
        if not (shapes := self._of_side(1)):
            return None, 1
        shape, width = shapes[0], max(8, shapes[0].granule)
        each = 1 + (shape.granule == 1)
        words = code.registers("b_scale", "u32", plan.macro_n // width * each)
        with code.unrolled("r", words.size // each) as r:
            column = macro_column * plan.macro_n + r * width
            entry = (self.origin[1] + column % plan.warp_columns) // shape.granule
            entry += self.context.lane % 4 * 2 * (each - 1)
            at = self._entry(stage, shape, column // plan.warp_columns, entry)
            code.emit(memory.load("shared", 32 * each)(words[r * each], at))
        return words, words.size

    def _of_side(self, side: int) -> list[ScaleTile]:
        return [shape for shape in self.plan.scales.values() if shape.side == side]

    def _entry(self, stage: Expr, first: ScaleTile, weight: Expr, entry: Expr) -> Expr:
        """A second weight's scales follow the first's."""
        return self._stage(stage) + first.offset + weight * first.bytes + entry * 4

    def _stage(self, stage: Expr) -> Expr:
        return self.context.shared["scale_ring"] + stage * self.plan.scale_stride
