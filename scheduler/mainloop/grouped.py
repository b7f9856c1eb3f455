"""Tile schedulers of a grouped product, whose rows or whose K are cut at offsets that only the device knows.

A tile with nothing to multiply takes one step past the end of K, in which both operands arrive as zeros. So no main
loop has a case for it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

from matweld.codegen.expr import Expr, ExprLike, ceil_div, lift, product
from matweld.codegen.instructions import memory
from matweld.codegen.primitives import choose, maximum, minimum
from matweld.scheduler.context import ALWAYS, Context
from matweld.scheduler.legality import BrokenRule
from matweld.scheduler.mainloop.tile_grid import TileGrid
from matweld.scheduler.mainloop.tile_queue import Reader
from matweld.scheduler.mainloop.tile_scheduler import TileScheduler
from matweld.scheduler.memory.global_memory import GlobalTensor
from matweld.scheduler.memory.indices import clamped_offset
from matweld.scheduler.work import KRange, WorkTile

if TYPE_CHECKING:
    from matweld.scheduler.plan.kernel import Plan
    from matweld.scheduler.plan.mainloop import MainLoopPlan

TABLE_WORDS = 4  # in a row of the table of tiles, which is one load


class _GroupedScheduler(TileScheduler):
    loops_over_tiles = reads_bounds = True

    @staticmethod
    def check(plan: "Plan") -> None:
        if plan.split_k > 1 or plan.stream_k:
            raise BrokenRule("a grouped product's K is never divided among CTAs; use split_k=1 and stream_k=False")

    def __init__(self, context: Context) -> None:
        assert context.plan.signature.ragged is not None
        self.bounds = GlobalTensor(context, context.plan.signature.ragged.bounds)
        super().__init__(context)
        (self.grid,) = self.grids

    def clusters(self, tiles: Expr) -> Expr:
        return minimum(tiles, self.plan.resident_clusters) if self.plan.persistent else super().clusters(tiles)


class GroupedRowsScheduler(_GroupedScheduler):
    """It reads each tile's group and rows from the table that `TileTableSignature` describes.

    Each group is rasterized alone, so that a wave shares few weights. The bank analyzer counts a launch as if all
    its rows were one group.
    """

    @staticmethod
    def applies(plan: "MainLoopPlan") -> bool:
        return plan.signature.ragged_side is not None

    def __init__(self, context: Context) -> None:
        self.side = side = 1 - context.plan.signature.weight_side
        super().__init__(context)
        self.unit = self.plan.cluster_extents[side]
        self.dense, self.across = (self.grid.rows, self.grid.columns)[:: -1 if side else 1]

    def most_tiles(self, grid: TileGrid) -> Expr:
        """Each group, and the rows past the last, may end inside a tile."""
        along, across = grid.shape_on_host[:: -1 if self.side else 1]
        return minimum(along + grid.batch_sizes[0], (grid.m, grid.n)[self.side]) * across

    def prepare(self) -> None:
        code, words = self.code, self.code.registers("table_head", "u32", 2)
        code.emit(memory.load("global", 64)(words[0], self.bounds.pointer))
        self.live = code.let("live_tiles", words[0], "rows of tiles that lie in a group", counted_as=self.dense)
        self.tile_count = code.let("every_tile", words[1], counted_as=self.dense) * self.across

    def steps_at(self, number: Expr) -> Expr:
        return choose(number < self.live * self.across, self.steps, len(self.k_ranges))

    def tile_at(self, number: Expr) -> WorkTile:
        code, grid, side = self.code, self.grid, self.side
        is_live = code.let("is_live", number < self.live * self.across, counted_as=ALWAYS)
        index, words = code.let("table_row", number // self.across), code.registers("entry", "u32", TABLE_WORDS)
        code.emit(memory.load("global", 32 * TABLE_WORDS)(words[0], self.bounds.at(index + 1, 0, ())))
        group = code.let("matrix", words[0], counted_as=lift(0))
        start = code.let("start_row", words[1], counted_as=lift(0))
        end = code.let("end_row", words[2], counted_as=(grid.m, grid.n)[side])
        before = code.let("rows_before", words[3], "of tiles, in earlier groups", counted_as=lift(0))
        height = code.let("own_rows", ceil_div(end - start, self.unit))
        row, column = self.rasterize(code.let("in_matrix", number - before * self.across), height, self.across)
        first = start + row * grid.extent(side)
        other = column * grid.extent(1 - side)
        m, n = grid.origin(other, first) if side else grid.origin(first, other)
        k_ranges = tuple(
            KRange(
                code.let("first_step", choose(is_live, 0, x.steps), counted_as=lift(0)),
                code.let("own_steps", choose(is_live, x.steps, 1), counted_as=x.steps),
                x.end,
            )
            for x in self.k_ranges
        )
        steps = code.let("tile_steps", sum((x.steps for x in k_ranges), lift(0)))
        m_end, n_end = (grid.m, end) if side else (end, grid.n)
        return WorkTile(m, n, (group,), m_end, n_end, k_ranges, steps, number, ALWAYS)


class GroupedDepthScheduler(_GroupedScheduler):
    """Each matrix of the batch sums over its own range of K. The bank analyzer counts groups of equal size."""

    @staticmethod
    def applies(plan: "MainLoopPlan") -> bool:
        return plan.signature.has_ragged_k

    @contextmanager
    def work_tiles(self, reader: Reader = "warp", first_turn: ExprLike = 0, turns: int = 1) -> Iterator[WorkTile]:
        with super().work_tiles(reader, first_turn, turns) as tile:
            k_range = self._k_range(tile.index)
            yield replace(tile, k_ranges=(k_range,), steps=k_range.steps)

    def steps_at(self, number: Expr) -> Expr:
        return self._k_range(minimum(number, self.tile_count - 1)).steps

    def _k_range(self, number: Expr) -> KRange:
        code, grid, (k,), tile_k = self.code, self.grid, self.depths, self.plan.tile_k
        group, words = code.let("k_group", number // (grid.rows * grid.columns)), code.registers("ends", "u32", 2)
        code.assign(words[0], 0)
        with code.when(group > 0):
            code.emit(memory.load("global", 32)(words[0], self.bounds.at(group - 1, 0, ())))
        code.emit(memory.load("global", 32)(words[1], self.bounds.at(group, 0, ())))
        start = code.let("k_start", clamped_offset(words[0], k), counted_as=lift(0))
        end = code.let(
            "k_end",
            maximum(clamped_offset(words[1], k), start),
            counted_as=k // product(grid.batch_sizes),
        )
        return KRange(lift(0), code.let("own_steps", maximum(ceil_div(end - start, tile_k), 1)), end, start)
