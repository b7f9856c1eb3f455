"""The epilogue's inputs as further steps of the pipeline, so that they take no shared memory of their own.

The producer loads them after a tile's last step of K. All CTAs get there at about the same time, so it has first had L2
prefetch them, a few boxes in each of the steps before. The consumers free each stage as soon as they have read it.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

from matweld.codegen.expr import Expr, ExprLike, Registers, lift, named
from matweld.codegen.instructions import sync, tma
from matweld.codegen.primitives import choose, maximum, minimum
from matweld.scheduler.arguments import Argument
from matweld.scheduler.context import ALWAYS, Context, KernelPart
from matweld.scheduler.mainloop.pipeline import Pipeline, PipelineState
from matweld.scheduler.memory.fragments import Fragment, SharedSlab, Slab
from matweld.scheduler.memory.tensor_maps import map_coordinates, tensor_map
from matweld.scheduler.memory.tiles import WARP_ROWS
from matweld.scheduler.work import WorkTile

PREFETCH_GAP = 4  # the most steps of K between two prefetches; what comes much earlier may leave L2 again


class PipelinedInputs(KernelPart):
    """The producer calls `prefetcher` and `load` for each tile. A consumer calls `enter`, and `read` for each slab."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        plan = self.plan
        self.cells = plan.input_cells
        self.shapes = {x: plan.staged[x] for x in plan.pipelined_inputs}
        self.maps = {
            x: tensor_map(context, x, (own.box_columns, plan.macro_m), own.swizzle) for x, own in self.shapes.items()
        }
        self.cell_bytes = named("CELL_BYTES", self.cells.bytes, "of one box of an input's slab, for all warps")
        self.per_stage = named("STAGE_CELLS", self.cells.per_stage, "that one stage of the pipeline holds")

    def _boxes(self) -> Iterator[tuple[Argument, int]]:
        """Those of one slab, in the order of their cells."""
        return ((x, box) for x, shape in self.shapes.items() for box in range(shape.boxes))

    def _cell(self, slab: Expr, number: int) -> tuple[Expr, Expr, Expr]:
        """A cell's number in the tile, its place in a stage, and whether it is the last there."""
        cell = self.code.let("cell", slab * self.cells.per_slab + number)
        place = self.code.let("place", cell % self.per_stage)
        return cell, place, place.equals(self.cells.per_stage - 1) | cell.equals(self.cells.per_tile - 1)

    def _address(self, stage: Expr, place: Expr) -> Expr:
        in_a, (a, b) = self.cells.in_a, (self.context.stage(side, stage) for side in "ab")
        if in_a in (0, self.cells.per_stage):
            return (a if in_a else b) + place * self.cell_bytes
        return choose(place < in_a, a, b - in_a * self.cells.bytes) + place * self.cell_bytes

    # The producer

    def _coordinates(self, x: Argument, box: int, tile: WorkTile, slab: Expr, group: Expr) -> list[Expr]:
        plan, across = self.plan, self.plan.warp_columns // self.plan.slab_columns
        row = tile.m + group % plan.groups_m * plan.warp_rows + plan.strip_row(slab // across)
        column = tile.n + group // plan.groups_m * plan.warp_columns + slab % across * plan.slab_columns
        return map_coordinates(x, row, column + box * self.shapes[x].box_columns, tile.batch)

    def prefetcher(self, tile: WorkTile) -> Callable[[Expr], None]:
        """The result runs in each step of K. It takes one warpgroup's slab of each input, whenever that is due."""
        code, groups = self.code, self.plan.groups
        count = self.plan.slabs * groups
        gap = code.let("prefetch_gap", minimum(maximum(tile.steps // count, 1), PREFETCH_GAP))
        due = code.variable("prefetch_step", tile.steps - minimum(tile.steps, gap * count), 2**32)
        done = code.variable("prefetched", 0, count + 1)

        def prefetch(step: Expr) -> None:
            code.remark("L2 fetches the epilogue's inputs, a few at a time")
            with code.when(step.equals(due)):
                for x, box in self._boxes():
                    at = self._coordinates(x, box, tile, done // groups, done % groups)
                    code.emit(tma.prefetch(len(at))(self.maps[x], *at))
                code.assign(done, done + 1)
                code.assign(due, due + gap)

        return prefetch

    def load(self, tile: WorkTile, pipeline: Pipeline, writer: PipelineState) -> None:
        code, plan, cells = self.code, self.plan, self.cells
        code.comment(f"The epilogue's inputs follow, in {cells.steps} more of the pipeline's steps.")
        with code.loop("slab", plan.slabs) as slab:
            for number, (x, box) in enumerate(self._boxes()):
                cell, place, is_last = self._cell(slab, number)
                with code.when(place.equals(0)):
                    pipeline.wait_empty(writer)
                    size = minimum(lift(cells.per_tile) - cell, self.per_stage) * self.cell_bytes
                    code.emit(sync.barrier_expect(pipeline.full(writer.stage), size))
                with code.unrolled("group", plan.groups) as group:
                    to = self._address(writer.stage, place) + group * (cells.bytes // plan.groups)
                    at = self._coordinates(x, box, tile, slab, group)
                    code.emit(
                        tma.load(len(at), scope=plan.tma_scope)(to, self.maps[x], *at, pipeline.full(writer.stage))
                    )
                with code.when(is_last):
                    pipeline.advance(writer)

    # The consumers

    def enter(self, pipeline: Pipeline, reader: PipelineState) -> None:
        self.pipeline, self.reader = pipeline, reader

    def read(self, slab: Slab) -> dict[Argument, Fragment]:
        code, pipeline, reader = self.code, self.pipeline, self.reader
        size = self.plan.slab_columns // 2
        values = {x: code.registers(f"{x.name}_slab", "float", size) for x in self.shapes}
        for number, (x, box) in enumerate(self._boxes()):
            _, place, is_last = self._cell(slab.number, number)
            with code.when(place.equals(0)):
                pipeline.wait_full(reader)
            own = self.context.consumer_warp * (WARP_ROWS * self.shapes[x].swizzle)
            address = code.let(f"{x.name}_box", self._address(reader.stage, place) + own)
            self._read_box(x, address, values[x], box * size // self.shapes[x].boxes)
            with code.when(is_last):
                code.remark("orders this thread's reads before TMA's next load into the stage")
                code.emit(sync.fence_async_proxy(), sync.sync_warp())
                pipeline.release(reader.stage, ALWAYS)
                pipeline.advance(reader)
        return {x: own.__getitem__ for x, own in values.items()}

    def _read_box(self, x: Argument, address: Expr, values: Registers, first: ExprLike) -> None:
        code, box = self.code, replace(self.shapes[x], columns=self.shapes[x].box_columns)
        matrices = self.plan.stmatrix_count if box.itemsize == 2 else 0
        moves = SharedSlab(code, self.context.lane, x.dtype, box.columns, box.offset, box.swizzle, matrices, False)
        fragment = moves.read(x.name, address)
        with code.unrolled("i", box.columns // 2) as i:
            code.assign(values[i + first], fragment(i))
