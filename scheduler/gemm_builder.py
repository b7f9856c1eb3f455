"""What the kernels of every family are built around: the tile scheduler, the epilogue, and TMA's producer."""

from collections.abc import Iterator
from dataclasses import replace

from matweld.codegen.constants import prefix_constants
from matweld.codegen.expr import Expr, lift, named
from matweld.codegen.instructions import sync, tma
from matweld.codegen.ir import KernelIR, Statement, shared_bytes
from matweld.codegen.launch import Launch, MapParam, Param, SizeParam
from matweld.codegen.primitives import elect_one
from matweld.scheduler.context import ALWAYS, PRODUCER_WARPS, Context, KernelPart
from matweld.scheduler.epilogue.loop import Epilogue
from matweld.scheduler.header import header
from matweld.scheduler.joined import prefix_of
from matweld.scheduler.mainloop.accumulators import Accumulators
from matweld.scheduler.mainloop.gather_loader import GatherLoader
from matweld.scheduler.mainloop.pipeline import Arrivals, Pipeline, PipelineState
from matweld.scheduler.mainloop.scales import StagedScales
from matweld.scheduler.mainloop.tma_loader import TmaLoader
from matweld.scheduler.marks import Activity
from matweld.scheduler.work import WorkTile


def _is_size(param: Param) -> bool:
    return type(param) in (SizeParam, Param)


class GemmBuilder(KernelPart):
    """Composes a kernel from its parts. Each family has a subclass that adds its MMA loop.

    In a launch of several GEMMs, each has its own loader and epilogue, and its own branch of the loop over tiles.
    """

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.scheduler = self.plan.tile_scheduler(context)
        self.current = 0  # the part of the launch whose branch is being written
        self._branches: dict[str, list[Statement]] = {}

    @property
    def epilogue(self) -> Epilogue:
        return self.epilogues[self.current]

    def build(self) -> KernelIR:
        self.epilogues = list(map(Epilogue, self.context.parts))
        code, plan = self.code, self.plan
        self.marks.begin(self.context.warp, plan.threads // 32, PRODUCER_WARPS if plan.warp_specialized else 0)
        self._body()
        self.marks.end()
        prefix_constants(self._branches)
        params = sorted(code.params, key=lambda param: (not isinstance(param, MapParam), _is_size(param)))
        buffers = self.context.buffers
        launch = Launch(
            tuple(params),
            self.scheduler.ctas,
            plan.threads,
            shared_bytes(buffers),
            plan.cluster,
            plan.dependent_launch,
            registers=plan.launch_registers if plan.producer_registers else 0,
            derived=tuple(code.derived),
        )
        name = f"matweld_gemm_{'x'.join(map(str, plan.choices['cta_tile']))}"
        return KernelIR(name, header(plan, params), launch, buffers, code.body, not plan.signature.batch_invariant)

    def _body(self) -> None:
        raise NotImplementedError

    def _by_part(self, tile: WorkTile) -> Iterator[WorkTile]:
        for number, own in self.scheduler.by_part(tile):
            self.current = number
            yield own
            if self.plan.parts:
                self._branches.setdefault(prefix_of(self.current).upper(), []).extend(self.code.block)

    def _for_consumer(self, tile: WorkTile) -> Iterator[WorkTile]:
        """A part's epilogue orders its own uses of the staging buffer. This orders them with those of the others."""
        code, others = self.code, [x.staging for x in self.epilogues]
        for own in self._by_part(tile):
            staging, is_shared = self.epilogue.staging, len(others) > 1 and self.plan.has_tile_loop
            waits = staging.tma_outputs or staging.plan.staged_inputs
            if is_shared and staging.copied and not waits and any(x.tma_outputs for x in others):
                code.remark("until TMA has read another part's slabs")
                with code.when(elect_one()):
                    code.emit(tma.wait_until_read(0)())
                code.emit(sync.sync_warp())
            yield own
            if is_shared and staging.copied and any(x.plan.staged_inputs for x in others if x is not staging):
                code.remark("TMA may load another part's inputs over these slabs")
                code.emit(sync.fence_async_proxy(), sync.sync_warp())

    def _wait_for_previous_kernel(self) -> None:
        if self.plan.dependent_launch:
            with self.marks.waiting(Activity.WAIT_PREVIOUS):
                self.code.emit(sync.wait_for_previous_kernel())
            self.code.emit(sync.allow_next_kernel())

    def _position(self, group: Expr) -> tuple[Expr, Expr]:
        """Which warp tile a group computes, counted along M and along N."""
        plan = self.plan
        group_m = group % plan.groups_m if plan.groups_n > 1 or plan.pingpong else group
        return group_m, group // plan.groups_m if plan.groups_n > 1 else lift(0)

    def _warp_part(self, tile: WorkTile, warp: Expr, group_m: Expr, group_n: Expr) -> WorkTile:
        code, plan = self.code, self.plan
        m = code.let("warp_m", tile.m + group_m * plan.warp_rows + plan.first_row(warp))
        return replace(tile, m=m, n=code.let("warp_n", tile.n + group_n * plan.warp_columns))

    def _enter_consumer(self, warp: Expr) -> None:
        self.context.consumer_warp = warp
        for epilogue in self.epilogues:
            epilogue.context.consumer_warp = warp
            epilogue.staging.enter()
        self.scheduler.prepare()

    def _leave_consumer(self) -> None:
        """One wait covers the stores of every part."""
        max((epilogue.staging for epilogue in self.epilogues), key=lambda x: len(x.tma_outputs)).leave()

    def _finish(self, part: WorkTile, accumulators: Accumulators) -> None:
        """Completes the sum, if other CTAs have parts of it, and runs the epilogue."""
        if self.scheduler.splits_k:
            self.marks.enter(Activity.FIXUP)
        with self.scheduler.fixup(accumulators.accumulators):
            self.marks.enter(Activity.EPILOGUE)
            if self.scheduler.shares_tiles:
                self.epilogue.staging.fetch_inputs(part, part.is_whole.equals(False))
            self.epilogue.run(part, accumulators.read)
        self.marks.enter(Activity.NEXT_TILE)

    def _factor(self, product: int) -> Expr | None:
        """What multiplies the sum of the products before this one."""
        rescale = self.epilogue.plan.signature.rescale
        if rescale is None or rescale.products != product:
            return None
        return lift(rescale.constant.value) if rescale.constant else self.epilogue.context.scalars[-1]


class TmaGemmBuilder(GemmBuilder):
    """Its first warpgroup is the producer, and the other warps consume. The `readers` free a stage."""

    def __init__(self, context: Context, readers: Arrivals, loader: type[TmaLoader] = TmaLoader) -> None:
        super().__init__(context)
        self.loaders, self.part_scales = list(map(loader, context.parts)), list(map(StagedScales, context.parts))
        self.scales = self.part_scales[0]  # all parts' scales lie alike in a stage
        side, gathering = self.plan.signature.gathered_side, 32 * self.plan.gather_warps
        self.gather = None if side is None else GatherLoader(context, side)
        who = "the thread that starts TMA" + (", each thread that gathers" if gathering else "")
        who += ", and each warp that loads scales" if self.scales.warps else ""
        writers = Arrivals(1 + self.scales.warps + gathering, who)
        self.pipeline = Pipeline(context, self.plan.stages, writers, readers)
        self.pipeline.is_written_by_threads = gathering > 0 and self.plan.macro.family != "Ampere"

    def _body(self) -> None:
        code, warp = self.code, self.context.warp
        producers = named("PRODUCER_WARPS", PRODUCER_WARPS, "the first warpgroup, which the consumers follow")
        self._set_up()
        with code.when(warp < producers):
            self._produce()
        with code.otherwise():
            self._consume(warp - producers)

    def _consume(self, number: Expr) -> None:
        """The whole work of a consumer warp. `number` counts those from 0."""
        raise NotImplementedError

    def _set_up(self) -> None:
        code, warp = self.code, self.context.warp
        code.comment("Set-up: fetch the tensor maps and initialise the barriers.")
        with code.when(warp.equals(0) & elect_one()):
            code.emit(*(tma.prefetch_map(param.var) for param in code.params if isinstance(param, MapParam)))
        with code.when(warp.equals(1) & elect_one()):
            self._initialise()
            code.emit(sync.fence_async_proxy())
        self._sync_after_set_up()
        if self._waits_late:
            code.remark("warp 0 waits later, and finds its first tile while the previous kernel runs")
        with code.when(warp > 0 if self._waits_late else ALWAYS):
            self._wait_for_previous_kernel()

    @property
    def _waits_late(self) -> bool:
        """Whether the producer finds its first tile, which takes divisions, while the previous kernel still runs."""
        return False

    def _initialise(self) -> None:
        self.pipeline.initialise()
        for epilogue in self.epilogues:
            epilogue.staging.initialise()
        self.scheduler.initialise()

    def _sync_after_set_up(self) -> None:
        if self.plan.cluster > 1:
            self.code.emit(sync.fence_barrier_init(), sync.sync_cluster())
        else:
            self.code.emit(sync.sync_cta())

    def _produce(self) -> None:
        code, plan = self.code, self.plan
        if plan.producer_registers:
            code.remark("the consumers get the rest")
            code.emit(sync.set_registers("dec", plan.producer_registers)())
        self.scales.load(self.scheduler, self.pipeline, self.part_scales)
        if self.gather:
            self.gather.load(self.scheduler, self.pipeline, 1 + self.scales.warps)
        code.comment("Producer: one thread keeps the pipeline full.")
        with code.when(self.context.warp.equals(0) & elect_one()):
            writer = self.pipeline.producer_state()
            self.scheduler.prepare()
            with self.scheduler.work_tiles("producer") as tile:
                self.marks.enter(Activity.LOADS)
                for own in self._by_part(tile):
                    self._load_tile(own, writer)
            self._drain(writer)

    def _load_tile(self, tile: WorkTile, writer: PipelineState) -> None:
        inputs = self.epilogue.staging.pipelined
        prefetch = inputs.prefetcher(tile) if inputs else None
        with self.code.loop("step", tile.steps) as step:
            self._load(tile, step, writer, ALWAYS)
            if prefetch:
                prefetch(step)
            if self.scheduler.queue:
                self.scheduler.queue.take_ticket(step, tile.steps)
        if inputs:
            inputs.load(tile, self.pipeline, writer)

    def _drain(self, writer: PipelineState) -> None:
        if self.plan.multicast_ctas > 1:
            self.pipeline.drain(writer)

    def _load(self, tile: WorkTile, step: Expr, writer: PipelineState, is_issuer: Expr) -> None:
        self.pipeline.wait_empty(writer)
        if self._waits_late:
            self.code.remark("if this stood before the loop, ptxas would move it above the divisions")
            with self.code.when(step.equals(0)):
                self._wait_for_previous_kernel()
        with self.code.when(is_issuer):
            self.loaders[self.current].load(tile, step, writer.stage, self.pipeline.full(writer.stage))
        self.pipeline.advance(writer)

    def _take_registers(self) -> None:
        if self.plan.producer_registers:
            self.code.emit(sync.set_registers("inc", self.plan.registers)())
