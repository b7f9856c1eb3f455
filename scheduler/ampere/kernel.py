"""Composes the kernels on mma.sync: one whose warps copy their own operands, and one with a TMA producer."""

from collections.abc import Sequence

from matweld.codegen.expr import Expr, lift
from matweld.codegen.instructions import sync
from matweld.scheduler.ampere.copies import CopyPipeline
from matweld.scheduler.ampere.mma import Feed, WarpMma
from matweld.scheduler.ampere.nvfp4 import ScaleLoader
from matweld.scheduler.context import ALWAYS, Context
from matweld.scheduler.gemm_builder import GemmBuilder, TmaGemmBuilder
from matweld.scheduler.mainloop.pipeline import Arrivals, Pipeline
from matweld.scheduler.mainloop.scales import DirectScales, Scales
from matweld.scheduler.mainloop.tma_loader import TmaLoader
from matweld.scheduler.marks import Activity
from matweld.scheduler.work import WorkTile


class _MmaSyncBuilder(GemmBuilder):
    def _compute(self, warp: Expr, feeds: Sequence[Feed], scales: Sequence[Scales]) -> None:
        """There is a feed, and there are scales, for each part of the launch."""
        code, plan = self.code, self.plan
        code.comment(f"Each of {plan.warps} warps computes {plan.warp_rows}x{plan.warp_columns} of a tile's outputs.")
        position = self._position(warp if plan.warps > 1 else lift(0))
        first_row = code.let("first_row", position[0] * plan.warp_rows)
        origin = first_row, code.let("first_column", position[1] * plan.warp_columns)
        self._enter_consumer(warp)
        for own in scales:
            own.enter(*origin)
        with self.scheduler.work_tiles() as taken:
            for tile in self._for_consumer(taken):
                part = self._warp_part(tile, warp, *position)
                self.epilogue.before_main_loop(part)
                self.epilogue.staging.fetch_inputs(part, part.is_whole)
                self.marks.enter(Activity.MMA)
                mma = WarpMma(self.epilogue.context, feeds[self.current], origin)
                if plan.signature.promotes:
                    scales[self.current].start()
                    self._add_in_blocks(mma, tile, tile.steps)
                else:
                    for product, k_range in enumerate(tile.k_ranges):
                        if (factor := self._factor(product)) is not None:
                            mma.rescale(factor)
                        mma.add(product, tile, k_range.steps)
                self._finish(part, mma)
        self._leave_consumer()

    def _add_in_blocks(self, mma: WarpMma, tile: WorkTile, steps: Expr) -> None:
        raise NotImplementedError


class CopyingKernel(_MmaSyncBuilder):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.pipelines = list(map(CopyPipeline, context.parts))
        self.part_scales = list(map(DirectScales, context.parts))

    def _body(self) -> None:
        self._wait_for_previous_kernel()
        self._compute(self.context.warp, self.pipelines, self.part_scales)

    def _add_in_blocks(self, mma: WarpMma, tile: WorkTile, steps: Expr) -> None:
        scales = self.part_scales[self.current]

        def take_scales(step: Expr) -> None:
            scales.take()
            if self.plan.scales:
                with self.code.when(step + 1 < steps):
                    scales.fetch(tile, step + 1)

        scales.fetch(tile, lift(0))
        mma.add_in_blocks(tile, steps, scales, take_scales)


class _TmaFeed(Feed):
    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline, self.code, self.reader = pipeline, pipeline.code, pipeline.consumer_state()
        self.stage = self.reader.stage

    def begin(self, product: int, tile: WorkTile) -> None:
        self.steps = tile.k_ranges[product].steps
        self.pipeline.wait_full(self.reader)

    def advance(self, step: Expr) -> None:
        self.code.emit(sync.fence_async_proxy(), sync.sync_warp())
        self.pipeline.release(self.stage, ALWAYS)
        self.pipeline.advance(self.reader)
        with self.code.when(step + 1 < self.steps):
            self.pipeline.wait_full(self.reader)


class SpecializedKernel(_MmaSyncBuilder, TmaGemmBuilder):
    def __init__(self, context: Context) -> None:
        readers = Arrivals(context.plan.warps, "each consumer warp")
        super().__init__(context, readers, ScaleLoader if context.plan.signature.is_nvfp4 else TmaLoader)

    def _consume(self, number: Expr) -> None:
        self._take_registers()
        warp, parts = self.code.let("consumer_warp", number), len(self.context.parts)
        self._compute(warp, [_TmaFeed(self.pipeline)] * parts, [self.scales] * parts)

    def _add_in_blocks(self, mma: WarpMma, tile: WorkTile, steps: Expr) -> None:
        mma.add_in_blocks(tile, steps, self.scales, lambda step: self.scales.read(mma.feed.stage))
