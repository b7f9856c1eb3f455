"""The scales of FP8 blocks. The producer's spare warps copy them into the ring, so they may have any strides."""

import math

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
IN_FLIGHT = 8  # loads of one thread, so that one trip to memory serves several steps


class _ScaleTensor(GlobalTensor):
    narrow_axes = 2  # the producer's warps have too few registers for more


class Scales:
    def __init__(self, context: Context, share: Share) -> None:
        self.context, self.code, self.plan, self.share = context, context.code, context.plan, share
        tiles, slots = self.plan.scales, self.plan.signature.scale_slots
        self.tensors = {operand: _ScaleTensor(context, slots[operand]) for operand in tiles}
        self.sides = {tile.side: tile for tile in reversed(tiles.values())}  # of a dual GEMM, the first weight's
        self.words: dict[int, Registers] = {}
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
        each, is_ragged = ceil_div(shape.count, threads), shape.count % threads > 0
        is_cramped = self.plan.persistent and 0 < self.plan.producer_registers < 40
        ahead = max(1, IN_FLIGHT // (1 + is_cramped) // each)
        first_row, rows = (tile.m, tile.n)[shape.side], (context.m, context.n)[shape.side]
        with code.loop("step", steps, 0, ahead) as step:
            words = code.registers("words", "u32", ahead * each)
            with code.unrolled("i", each) as i:
                entry = minimum(i * threads + thread, shape.count - 1) if is_ragged else i * threads + thread
                row = minimum(first_row + entry * shape.granule, rows - 1)
                block = code.let("block", row // self.plan.signature.scaled_rows(shape.side))
                with code.unrolled("later", ahead) as later:
                    code.assign(words[later * each + i], 0)
                    with code.when(step + later < steps):
                        at = tensor.at(block, first_step + step + later, tile.batch)
                        code.emit(memory.load("global", 32)(words[later * each + i], at))
            with code.unrolled("later", ahead) as later, code.when(step + later < steps):
                ring.wait_empty(writer)
                with code.unrolled("i", each) as i:
                    entry = i * threads + thread
                    with code.when(entry < shape.count if is_ragged else lift(True)):
                        at = self._stage(writer.stage) + shape.offset + entry * 4
                        code.emit(memory.store("shared", 32)(at, words[later * each + i]))
                code.emit(sync.sync_warp())
                with code.when(context.lane.equals(0)):
                    code.emit(sync.barrier_arrive(ring.full(writer.stage)))
                ring.advance(writer)

    def enter(self, first_row: Expr, first_column: Expr) -> None:
        """Where a consumer warp starts within the tile's outputs."""
        self.origin = first_row, first_column

    def start(self) -> None:
        """Declares a thread's scales of one step: A's for each macro, and B's across the warp's tile."""
        plan = self.plan
        for side, shape in self.sides.items():
            size = plan.warp_n // max(8, shape.granule) if side else plan.macros_m
            self.words[side] = self.code.registers(f"{'ab'[side]}_scale", "u32", size * self._each(side))

    def read(self, stage: Expr) -> None:
        code, plan, lane = self.code, self.plan, self.context.lane
        if shape := self.sides.get(0):
            each = self._each(0)
            with code.unrolled("r", self.words[0].size) as r:
                row = self.origin[0] + r // each % plan.output_macros * MACRO_M
                entry = row + r % 2 * 8 + lane // 4 if each > 1 else row // shape.granule
                at = self._entry(stage, shape, r // each // plan.output_macros, entry)
                code.emit(memory.load("shared", 32)(self.words[0][r], at))
        if shape := self.sides.get(1):
            each = self._each(1)
            with code.unrolled("r", self.words[1].size // each) as r:
                column = r * max(8, shape.granule)
                entry = (self.origin[1] + column % plan.warp_columns) // shape.granule + lane % 4 * 2 * (each - 1)
                at = self._entry(stage, shape, column // plan.warp_columns, entry)
                code.emit(memory.load("shared", 32 * each)(self.words[1][r * each], at))

    def factors(self, macro_row: Expr, macro_column: Expr) -> Fragment | None:
        """For each register of a macro, A's scale times B's."""
        if not self.sides:
            return None
        down = self._each(0)
        across = self.words[1].size // self.plan.macros_n if 1 in self.words else 1
        factors = self.code.registers("factors", "float", down * across)
        with self.code.unrolled("r", factors.size) as r:
            places = macro_row * down + r % down, macro_column * across + r // down
            first, *others = (as_float(words[places[side]]) for side, words in self.words.items())
            self.code.assign(factors[r], math.prod(others, start=first))
        if self._each(1) > 1:
            return lambda r: factors[r // 4 * 2 + r % 2]
        return lambda r: factors[r // (self.plan.macro_n // 2 // across) * down + r // 2 % down]

    def _each(self, side: int) -> int:
        """The scales of a thread's two neighbouring rows or columns: two of the activations, or one of the weights."""
        return 1 + (side in self.sides and self.sides[side].granule == 1)

    def _entry(self, stage: Expr, first: ScaleTile, weight: Expr, entry: Expr) -> Expr:
        """A second weight's scales follow the first's."""
        return self._stage(stage) + first.offset + weight * first.bytes + entry * 4

    def _stage(self, stage: Expr) -> Expr:
        return self.context.shared["scale_ring"] + stage * self.plan.scale_stride
