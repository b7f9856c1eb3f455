"""Composes a kernel on tcgen05 from three roles: the producer, a thread that issues MMAs, and the epilogue's warps."""

from matweld.codegen.expr import Expr, lift, named
from matweld.codegen.instructions import sync, tcgen05
from matweld.codegen.primitives import elect_one, fma
from matweld.scheduler.blackwell.tensor_memory import TmemAccumulators
from matweld.scheduler.context import ALWAYS, Context
from matweld.scheduler.gemm_builder import TmaGemmBuilder
from matweld.scheduler.mainloop.accumulators import Accumulators
from matweld.scheduler.mainloop.pipeline import Arrivals, PipelineState
from matweld.scheduler.marks import Activity
from matweld.scheduler.memory.fragments import Fragment, Slab
from matweld.scheduler.work import WorkTile

MMA_WARP = named("MMA_WARP", 3, "it issues the MMAs, and allocates tensor memory")


class BlackwellKernel(TmaGemmBuilder):
    def __init__(self, context: Context) -> None:
        scalers = context.plan.warps if context.plan.scales else 0
        who = "the MMAs' commit" + (", and each warp that reads scales" if scalers else "")
        super().__init__(context, Arrivals(1 + scalers, who))
        self.tmem = TmemAccumulators(context)
        rescale = self.plan.signature.rescale
        self.scaled = rescale.products if rescale else 0  # so many of the first products have a factor

    def _body(self) -> None:
        super()._body()
        self.tmem.free(self.context.warp.equals(MMA_WARP))

    def _produce(self) -> None:
        super()._produce()
        self.code.comment("One thread issues the MMAs. Its commits free each stage, and publish the accumulators.")
        with self.code.when(self.context.warp.equals(MMA_WARP) & elect_one()):
            self._multiply()

    def _initialise(self) -> None:
        super()._initialise()
        self.tmem.pipeline.initialise()

    def _sync_after_set_up(self) -> None:
        self.tmem.allocate(self.context.warp.equals(MMA_WARP))

    def _drain(self, writer: PipelineState) -> None:
        self.pipeline.drain(writer, "the MMAs'")

    def _multiply(self) -> None:
        code, pipeline, tmem, by_step = self.code, self.pipeline, self.tmem, self.plan.signature.promotes
        reader, writer = pipeline.consumer_state(), tmem.pipeline.producer_state()
        self.scheduler.prepare()
        with self.scheduler.work_tiles("thread") as tile:
            self.marks.enter(Activity.MMA)
            if not by_step:
                tmem.pipeline.wait_empty(writer)
            for product, k_range in enumerate(tile.k_ranges):
                with code.loop("step", k_range.steps) as step:
                    if by_step:
                        tmem.pipeline.wait_empty(writer)
                    pipeline.wait_full(reader)
                    code.emit(tcgen05.fence_after_sync())
                    adds = lift(False) if by_step else step > 0 if product in (0, self.scaled) else ALWAYS
                    tmem.multiply(product, reader.stage, writer, product < self.scaled, adds)
                    code.emit(tcgen05.commit(pipeline.empty(reader.stage)))
                    pipeline.advance(reader)
                    if by_step:
                        tmem.commit(writer)
            if not by_step:
                tmem.commit(writer)

    def _consume(self, number: Expr) -> None:
        code, plan, tmem = self.code, self.plan, self.tmem
        code.comment(f"Each warpgroup takes {plan.warp_rows}x{plan.warp_columns} of a tile's outputs.")
        warp = code.let("epilogue_warp", number)
        group_m, group_n = self._position(code.let("group", warp // 4 if plan.groups > 1 else 0))
        reader = self.pipeline.consumer_state() if plan.scales else None
        tmem.enter(warp, group_m, group_n)
        self._enter_consumer(warp)
        self.scales.enter(group_m * plan.warp_rows + plan.first_row(warp), group_n * plan.warp_columns)
        with self.scheduler.work_tiles() as tile:
            for own in self._for_consumer(tile):
                self._store(self._warp_part(own, warp, group_m, group_n), reader)
        self._leave_consumer()

    def _store(self, part: WorkTile, reader: PipelineState | None) -> None:
        self.epilogue.before_main_loop(part)
        self.epilogue.staging.fetch_inputs(part, part.is_whole)
        if self.plan.signature.promotes:
            self._finish(part, self._add_in_blocks(part, reader))
        elif self.scheduler.shares_tiles:
            self._finish(part, self._in_registers())
        else:
            self.tmem.wait_full()
            self.marks.enter(Activity.EPILOGUE)
            self.epilogue.run(part, self._read_accumulators)
            self.tmem.release()
            self.marks.enter(Activity.NEXT_TILE)

    def _read_accumulators(self, slab: Slab, down: int, right: int) -> Fragment:
        return self._load_accumulators(slab.strip + down, slab.first_column + right)

    def _load_accumulators(self, strip: Expr, first_column: Expr) -> Fragment:
        place = strip, first_column, self.epilogue.plan.slab_columns
        values, factor = self.tmem.load("acc", *place), self._factor(self.scaled)
        if factor is None:
            return values.__getitem__
        scaled = self.tmem.load("scaled_acc", *place, is_scaled=True)
        return lambda i: fma(scaled[i], factor, values[i])

    def _in_registers(self) -> Accumulators:
        code, plan, accumulators = self.code, self.epilogue.plan, Accumulators(self.context)
        self.tmem.wait_full()
        with (
            code.unrolled("strip", plan.strips * plan.signature.a_parts) as strip,
            code.unrolled("run", plan.warp_n // plan.slab_columns) as run,
        ):
            values = self._load_accumulators(strip, run * plan.slab_columns)
            with code.unrolled("i", plan.slab_columns // 2) as i:
                code.assign(accumulators.at(strip, run * (plan.slab_columns // 2) + i), values(i))
        self.tmem.release()
        return accumulators

    def _add_in_blocks(self, tile: WorkTile, reader: PipelineState | None) -> Accumulators:
        """The instruction scales FP8 only by powers of two, so the warps apply each step's scales themselves."""
        code, plan, tmem, columns = self.code, self.plan, self.tmem, self.plan.promoted_columns
        accumulators = Accumulators(self.context)
        accumulators.clear()
        self.scales.start()
        self.marks.enter(Activity.PROMOTION)
        code.comment("Main loop: the tensor cores sum 128 of K into each stage, and that is promoted to fp32.")
        with code.loop("step", tile.steps):
            if reader is not None:
                self.pipeline.wait_full(reader)
                self.scales.read(reader.stage)
                code.emit(sync.sync_warp())
                self.pipeline.release(reader.stage, ALWAYS)
                self.pipeline.advance(reader)
            tmem.wait_full()
            with (
                code.unrolled("strip", plan.strips * plan.signature.a_parts) as strip,
                code.unrolled("run", plan.warp_n // columns) as run,
            ):
                partial = tmem.load("partial", strip, run * columns, columns)
                accumulators.promote(partial, strip, run, self.scales.factors(strip, run, columns))
            tmem.release()
        return accumulators
