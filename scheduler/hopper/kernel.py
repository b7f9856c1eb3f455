"""Composes a Hopper kernel from its parts: tile scheduler, loader, pipeline, MMA and epilogue."""

from collections.abc import Callable

from matweld.codegen.expr import Expr, lift
from matweld.codegen.instructions import sync
from matweld.codegen.primitives import choose, elect_one, minimum, uniform
from matweld.fusion.errors import counted
from matweld.scheduler.context import ALWAYS, FIRST_TURN_BARRIER, WARPGROUP, Context
from matweld.scheduler.gemm_builder import TmaGemmBuilder
from matweld.scheduler.hopper.mainloops import DrainedLoop, MainLoop, OverlappedLoop, PromotedLoop
from matweld.scheduler.hopper.mma import WarpgroupMma
from matweld.scheduler.hopper.plan import HopperPlan
from matweld.scheduler.hopper.prologue import Prologue
from matweld.scheduler.mainloop.pipeline import Arrivals, PipelineState
from matweld.scheduler.marks import Activity
from matweld.scheduler.work import WorkTile


class HopperKernel(TmaGemmBuilder):
    plan: HopperPlan

    def __init__(self, context: Context) -> None:
        warps, ctas = 4 * context.plan.groups_per_tile, context.plan.multicast_ctas
        who = f"the {warps} warps that read it" + (f", in each of {ctas} CTAs" if ctas > 1 else "")
        super().__init__(context, Arrivals(warps * ctas, who))
        self.prologues = [Prologue(own) if own.plan.signature.prologue else None for own in context.parts]

    @property
    def prologue(self) -> Prologue | None:
        return self.prologues[self.current]

    def _body(self) -> None:
        if self.plan.warp_specialized:
            return super()._body()
        self._set_up()
        self._consume(self.context.warp)

    @property
    def _waits_late(self) -> bool:
        return self.plan.warp_specialized and self.plan.dependent_launch and not self.scheduler.reads_bounds

    def _consume(self, number: Expr) -> None:
        code, plan = self.code, self.plan
        code.comment(f"Consumers: each warpgroup computes {plan.warp_rows}x{plan.warp_columns} outputs at a time.")
        self._take_registers()
        warp = code.let("consumer_warp", number)
        group = code.let("group", warp // 4 if plan.groups > 1 else 0)
        group_m, group_n = self._position(group)
        reader = self.pipeline.consumer_state()
        writer = None if plan.warp_specialized else self.pipeline.producer_state()
        self._enter_consumer(warp)
        for inputs in filter(None, (epilogue.staging.pipelined for epilogue in self.epilogues)):
            inputs.enter(self.pipeline, reader)
        self.scales.enter(group_m * plan.warp_rows + plan.first_row(warp), group_n * plan.warp_columns)
        self.runs_epilogue = self.scheduler.enter()
        if plan.pingpong:
            code.comment(
                "Ping-pong: warpgroup 0 has the first turn, and warpgroup 1 starts one tile into the pipeline."
            )
            with code.when(group.equals(1)):
                self._pass_turn(group)
                self.pipeline.skip(reader, self.scheduler.steps_at(self.scheduler.own))
        with self.scheduler.work_tiles("warp", *((group, 2) if plan.pingpong else ())) as tile:
            for own in self._for_consumer(tile):
                self._compute(own, group, (group_m, group_n), reader, writer)
        self._leave_consumer()
        if writer is not None and plan.multicast_ctas > 1:
            with code.when(warp.equals(0)):
                self.pipeline.drain(writer)

    def _compute(
        self,
        tile: WorkTile,
        group: Expr,
        position: tuple[Expr, Expr],
        reader: PipelineState,
        writer: PipelineState | None,
    ) -> None:
        """A consumer warp's work on one tile."""
        code, plan, warp, (group_m, group_n) = self.code, self.plan, self.context.consumer_warp, position
        part = self._warp_part(tile, warp, group_m, group_n)
        code.remark("no instruction: it keeps the divisions here, where the wait for a stage hides them")
        code.emit(sync.compute_now(part.m, part.n))
        has_rows = ALWAYS
        if plan.skips_empty_rows:
            rows = uniform(choose(tile.m + group_m * plan.warp_rows < tile.m_end, 1, 0))
            remark = "a group's last tile may have none for this warpgroup"
            has_rows = code.let("has_rows", rows > 0, remark, counted_as=ALWAYS)
        with code.when(has_rows):
            self.epilogue.before_main_loop(part)
            if self.prologue:
                self.prologue.start(part, group_m * plan.warp_m + plan.first_row(warp))
            refill = None if writer is None else self._start_loads(tile, writer)
            mma = WarpgroupMma(self.epilogue.context, group_m, group_n)
            self._main_loop(mma, reader, part, group, refill)
            self._finish(part, mma)
        if plan.skips_empty_rows:
            with code.otherwise(), code.loop("step", tile.steps):
                self.pipeline.wait_full(reader)
                code.emit(sync.sync_warp())
                self.pipeline.release(reader.stage, ALWAYS)
                self.pipeline.advance(reader)

    def _start_loads(self, tile: WorkTile, writer: PipelineState) -> Callable[[Expr], None]:
        """With no producer, warp 0 loads. The result refills the pipeline from inside the main loop."""
        code, first_warp, ahead = self.code, self.context.warp.equals(0), self.plan.stages - 1
        code.comment(f"Warp 0 keeps the loads {counted(ahead, 'step')} ahead of the MMAs.")
        with code.when(first_warp), code.loop("step", minimum(tile.steps, ahead)) as step:
            self._load(tile, step, writer, elect_one())

        def refill(step: Expr) -> None:
            with code.when(first_warp & (step + ahead < tile.steps)):
                self._load(tile, step + ahead, writer, elect_one())

        return refill

    def _main_loop(
        self,
        mma: WarpgroupMma,
        reader: PipelineState,
        part: WorkTile,
        group: Expr,
        refill: Callable[[Expr], None] | None,
    ) -> None:
        code, plan, pipeline = self.code, self.plan, self.pipeline
        may_be_empty = self.scheduler.has_empty_ranges
        if may_be_empty:
            self.epilogue.staging.fetch_inputs(part, self.runs_epilogue)
        if plan.pingpong:
            with self.marks.waiting(Activity.WAIT_TURN, is_bar_sync=True):
                code.remark("wait for this warpgroup's turn on the tensor cores")
                code.emit(sync.named_barrier_sync(FIRST_TURN_BARRIER + group, 2 * WARPGROUP))
        self.marks.enter(Activity.MMA)
        main_loop: MainLoop
        if self.prologue or (plan.hides_waits and not plan.signature.promotes):
            main_loop = DrainedLoop(mma, pipeline, reader, part.steps, self.prologue)
        elif plan.signature.promotes:
            main_loop = PromotedLoop(mma, pipeline, reader, part.steps, self.scales)
        else:
            main_loop = OverlappedLoop(mma, pipeline, reader, part.steps)
        before = lift(0)
        for product, k_range in enumerate(part.k_ranges):
            if (factor := self._factor(product)) is not None:
                mma.rescale(factor)
            with code.loop("step", k_range.steps) as step:
                if not may_be_empty and k_range is part.k_ranges[-1]:
                    self.epilogue.staging.fetch_inputs(
                        part, part.is_whole & step.equals(self._fetch_step(k_range.steps))
                    )
                main_loop.run(product, step, ALWAYS if product and not may_be_empty else step + before > 0)
                if refill is not None:
                    refill(step + before)
            before = k_range.steps + before
        if plan.pingpong:
            self._pass_turn(group)
        main_loop.finish()
        if plan.pingpong:
            pipeline.skip(reader, self.scheduler.steps_at(self.scheduler.following(part)))

    def _fetch_step(self, steps: Expr) -> Expr:
        """Each warp fetches its epilogue inputs at a step of its own, since one burst would starve the pipeline."""
        groups = self.plan.groups_per_tile
        return steps * (self.context.consumer_warp % (4 * groups)) // (5 * groups)

    def _pass_turn(self, group: Expr) -> None:
        self.code.remark("the other warpgroup's turn")
        self.code.emit(sync.named_barrier_arrive(FIRST_TURN_BARRIER + 1 - group, 2 * WARPGROUP))
