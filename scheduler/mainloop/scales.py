"""The scales of FP8 blocks, which threads load so that they may have any strides, and the factors that they give."""

import math
from collections.abc import Callable, Sequence

from matweld.codegen.expr import Expr, Registers, ceil_div, lift
from matweld.codegen.instructions import memory, sync
from matweld.codegen.primitives import as_float, minimum
from matweld.scheduler.arguments import Argument
from matweld.scheduler.context import Context, KernelPart
from matweld.scheduler.mainloop.pipeline import Pipeline, PipelineState
from matweld.scheduler.mainloop.tile_scheduler import TileScheduler
from matweld.scheduler.marks import Activity
from matweld.scheduler.memory.fragments import Fragment
from matweld.scheduler.memory.global_memory import NarrowTensor
from matweld.scheduler.work import WorkTile

IN_FLIGHT = 8  # loads of one thread, so that one trip to memory serves several steps


class Scales(KernelPart):
    """A consumer warp calls `enter`, for each tile `start`, and for each step loads scales and asks for `factors`."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        tiles = self.plan.scales
        self.tensors = {scales: NarrowTensor(context, scales) for scales in tiles}
        self.sides = {tile.side: tile for tile in reversed(tiles.values())}  # in a dual GEMM, the first weight's
        self.words: dict[int, Registers] = {}

    def enter(self, first_row: Expr, first_column: Expr) -> None:
        """Where a consumer warp starts within the tile's outputs."""
        self.origin = first_row, first_column

    def start(self) -> None:
        """Declares a thread's scales of one step: A's for each strip, and B's across the warp's tile."""
        plan = self.plan
        for side, shape in self.sides.items():
            size = plan.warp_n // max(8, shape.granule) if side else plan.strips * plan.signature.a_parts
            self.words[side] = self.code.registers(f"{'ab'[side]}_scale", "u32", size * self._each(side))

    def factors(self, strip: Expr, run: Expr, columns: int) -> Fragment | None:
        """Gives A's scale times B's, for each register of a strip's `run` of so many columns."""
        if not self.sides:
            return None
        down, across, first = self._each(0), 1, lift(0)
        if shape := self.sides.get(1):
            granule = max(8, shape.granule)
            across = ceil_div(columns, granule) * self._each(1)
            first = run // ceil_div(granule, columns) * across
        factors = self.code.registers("factors", "float", down * across)
        with self.code.unrolled("r", factors.size) as r:
            places = strip * down + r % down, first + r // down
            one, *others = (as_float(words[places[side]]) for side, words in self.words.items())
            self.code.assign(factors[r], math.prod(others, start=one))
        if self._each(1) > 1:
            return lambda r: factors[r // 4 * 2 + r % 2]
        return lambda r: factors[r // (columns // 2 // across) * down + r // 2 % down]

    def _for_each(self, load: Callable[[int, Expr, Expr, Expr, int], None]) -> None:
        """Calls `load` with a side, a place among its words, a weight, an entry and how many of these follow."""
        code, plan, lane = self.code, self.plan, self.context.lane
        if shape := self.sides.get(0):
            each = self._each(0)
            with code.unrolled("r", self.words[0].size) as r:
                row = self.origin[0] + plan.strip_row(r // each % plan.strips)
                entry = row + r % 2 * 8 + lane // 4 if each > 1 else row // shape.granule
                load(0, r, r // each // plan.strips, entry, 1)
        if shape := self.sides.get(1):
            each = self._each(1)
            with code.unrolled("r", self.words[1].size // each) as r:
                column = r * max(8, shape.granule)
                entry = (self.origin[1] + column % plan.warp_columns) // shape.granule + lane % 4 * 2 * (each - 1)
                load(1, r * each, column // plan.warp_columns, entry, each)

    def _each(self, side: int) -> int:
        """The scales of a thread's two neighbouring rows or columns: two of the activations, or one of the weights."""
        return 1 + (side in self.sides and self.sides[side].granule == 1)

    def _exist(self, tile: WorkTile) -> Expr:
        """A tile past the last group takes a step past the end of K, whose scales count as zero."""
        (k_range,) = tile.k_ranges
        return k_range.at(0, self.plan.tile_k) < k_range.end if self.plan.signature.ragged else lift(True)

    def _of_side(self, side: int) -> tuple[Argument, ...]:
        return tuple(scales for scales, tile in self.plan.scales.items() if tile.side == side)

    def _block(self, scales: Argument, tile: WorkTile, entry: Expr) -> Expr:
        """An entry's row in the matrix of scales. Past the edge it is the last row."""
        shape = self.plan.scales[scales]
        row = minimum(tile.origin[shape.side] + entry * shape.granule, tile.end[shape.side] - 1)
        return self.code.let("block", row // scales.axes[0].block)


class DirectScales(Scales):
    """With no producer, each thread loads its own scales from global memory, one step ahead."""

    def start(self) -> None:
        super().start()
        self.ahead = {side: self.code.registers(f"next_{x.name}", "u32", x.size) for side, x in self.words.items()}

    def fetch(self, tile: WorkTile, step: Expr) -> None:
        first = tile.k_ranges[0].first

        def load(side: int, place: Expr, weight: Expr, entry: Expr, count: int) -> None:
            for number, scales in enumerate(self._of_side(side)):
                with self.code.when(weight.equals(number)), self.code.unrolled("i", count) as i:
                    at = self.tensors[scales].at(self._block(scales, tile, entry + i), first + step, tile.batch)
                    if self.plan.signature.ragged:
                        self.code.assign(self.ahead[side][place + i], 0)
                    with self.code.when(self._exist(tile)):
                        self.code.emit(memory.load("global", 32)(self.ahead[side][place + i], at))

        self._for_each(load)

    def take(self) -> None:
        for side, words in self.words.items():
            with self.code.unrolled("i", words.size) as i:
                self.code.assign(words[i], self.ahead[side][i])


class StagedScales(Scales):
    """The producer's spare warps copy the scales into the stages. If they are too few, one serves both weights."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        tiles, spare = self.plan.scales, self.plan.spare_warps - self.plan.gather_warps - len(self.plan.scales)
        jobs = [(x,) for x in tiles] if spare >= 0 else [self._of_side(0), self._of_side(1)]
        self.loaders = {
            job: 1 + (spare > 0 and tiles[job[0]].count > 32 and tiles[job[0]].granule == 1) for job in jobs
        }
        self.warps = sum(self.loaders.values())

    def load(self, scheduler: TileScheduler, pipeline: Pipeline, parts: Sequence["StagedScales"]) -> None:
        """Writes the whole work of the producer's warps from 1 on. This is the first of the launch's `parts`."""
        code, warp, first = self.code, self.context.warp, 1
        for place, (job, warps) in enumerate(self.loaders.items()):
            names = " and ".join(self.tensors[scales].name for scales in job)
            who = f"Warps {first} and {first + 1} copy" if warps > 1 else f"Warp {first} copies"
            code.comment(f"{who} {names} into the pipeline. Each round of loads fetches several steps.")
            with code.when((warp > first - 1) & (warp < first + warps)):
                thread = code.let("loader", (warp - first) * 32 + self.context.lane if warps > 1 else self.context.lane)
                writer = pipeline.producer_state()
                scheduler.prepare()
                with scheduler.work_tiles() as tile:
                    self.marks.enter(Activity.SCALES)
                    for number, own in scheduler.by_part(tile):
                        parts[number]._load_tile([*parts[number].loaders][place], thread, own, pipeline, writer)
            first += warps

    def _load_tile(
        self, job: tuple[Argument, ...], thread: Expr, tile: WorkTile, pipeline: Pipeline, writer: PipelineState
    ) -> None:
        code, ((first_step, steps, *_),) = self.code, tile.k_ranges
        shape, threads = self.plan.scales[job[0]], 32 * self.loaders[job]
        each, has_remainder = ceil_div(shape.count, threads), shape.count % threads > 0
        is_cramped = self.plan.tile_scheduler.loops_over_tiles and 0 < self.plan.producer_registers < 40
        ahead = max(1, IN_FLIGHT // (1 + is_cramped) // each)
        with code.loop("step", steps, 0, ahead) as step:
            held = {scales: code.registers("words", "u32", ahead * each) for scales in job}
            with code.unrolled("i", each) as i:
                entry = minimum(i * threads + thread, shape.count - 1) if has_remainder else i * threads + thread
                block = self._block(job[0], tile, entry)
                with code.unrolled("later", ahead) as later:
                    for scales, words in held.items():
                        code.assign(words[later * each + i], 0)
                        with code.when((step + later < steps) & self._exist(tile)):
                            at = self.tensors[scales].at(block, first_step + step + later, tile.batch)
                            code.emit(memory.load("global", 32)(words[later * each + i], at))
            with code.unrolled("later", ahead) as later, code.when(step + later < steps):
                pipeline.wait_empty(writer)
                with code.unrolled("i", each) as i:
                    entry = i * threads + thread
                    with code.when(entry < shape.count if has_remainder else lift(True)):
                        for scales, words in held.items():
                            first = self.context.stage("scale", writer.stage) + self.plan.scales[scales].offset
                            code.emit(memory.store("shared", 32)(first + entry * 4, words[later * each + i]))
                code.emit(sync.sync_warp())
                with code.when(self.context.lane.equals(0)):
                    code.emit(sync.barrier_arrive(pipeline.full(writer.stage)))
                pipeline.advance(writer)

    def read(self, stage: Expr) -> None:
        def load(side: int, place: Expr, weight: Expr, entry: Expr, count: int) -> None:
            first = self.sides[side]  # a second weight's scales follow the first's
            at = self.context.stage("scale", stage) + first.offset + weight * first.bytes + entry * 4
            self.code.emit(memory.load("shared", 32 * count)(self.words[side][place], at))

        self._for_each(load)
