"""Accumulators in tensor memory: where each lies, the MMAs that write them, and a warp's loads of them."""

import math

from matweld.codegen.expr import Expr, ExprLike, Registers, named
from matweld.codegen.instructions import memory, sync, tcgen05
from matweld.codegen.instructions.mma import pin
from matweld.scheduler.blackwell.plan import BlackwellPlan
from matweld.scheduler.context import ALWAYS, Context, KernelPart
from matweld.scheduler.mainloop.descriptors import describe
from matweld.scheduler.mainloop.pipeline import Arrivals, Pipeline, PipelineState
from matweld.scheduler.marks import Activity
from matweld.scheduler.memory.tiles import WARP_ROWS

LANE = 1 << 16  # of an address, whose low half is the column


class TmemAccumulators(KernelPart):
    """In a stage each macro along M has the tile's columns to itself. A warp's rows of it start at its first lane."""

    plan: BlackwellPlan

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        writer, readers = Arrivals(1, "the MMAs' commit"), Arrivals(self.plan.warps, "each warp of the epilogue")
        self.pipeline = Pipeline(context, self.plan.tmem_stages, writer, readers, "acc_", "tensor memory")
        self.pipeline.waits = Activity.WAIT_ACC_FULL, Activity.WAIT_ACC_EMPTY

    def allocate(self, is_owner: Expr) -> None:
        """The whole CTA synchronizes here."""
        code, address = self.code, self.context.shared["tmem_address"]
        code.comment("One warp allocates tensor memory. An address in it is `lane << 16 | column`.")
        with code.when(is_owner):
            code.emit(tcgen05.allocate(self.plan.allocated_columns)(address), tcgen05.relinquish())
        self._sync_cta()
        words = code.registers("allocated", "u32", 1)
        code.emit(memory.load("shared", 32)(words[0], address))
        self.first = code.let("tmem", words[0])

    def free(self, is_owner: Expr) -> None:
        self.code.comment("Tensor memory is freed once every warp is done with it.")
        self._sync_cta()
        with self.code.when(is_owner):
            self.code.emit(tcgen05.deallocate(self.plan.allocated_columns)(self.first))

    def _sync_cta(self) -> None:
        self.code.emit(sync.sync_warp(), tcgen05.fence_before_sync(), sync.sync_cta(), tcgen05.fence_after_sync())

    def multiply(self, product: int, stage: Expr, writer: PipelineState, is_scaled: bool, adds: Expr) -> None:
        """One thread issues a stage's MMAs. Unless it `adds`, the first of each macro overwrites its accumulators."""
        code, plan, (a_tile, b_tile) = self.code, self.plan, self.plan.tiles[product]
        a, b = plan.signature.products[product].first
        shape = plan.macro_m, plan.macro_n, a.dtype, b.dtype, a_tile.k_major, b_tile.k_major
        first_a, first_b = (describe(self.context, tcgen05.descriptor, product, side, stage) for side in range(2))
        operands_are = (
            f"{'K' if own.k_major else side}-major {x.dtype.name}"
            for x, own, side in zip((a, b), (a_tile, b_tile), "MN", strict=True)
        )
        name = f"MMA_FORM_{product}" if len(plan.tiles) > 1 else "MMA_FORM"
        note = "The instruction descriptor: {}x{} sums in fp32, of {} times {}.".format(*shape[:2], *operands_are)
        form = named(name, tcgen05.instruction_descriptor(*shape), note)
        acc_stage = code.let("acc", self._stage_address(writer, is_scaled))
        with (
            code.unrolled("k", plan.k_steps) as k,
            code.unrolled("i", plan.tile_m // plan.macro_m) as i,
            code.unrolled("j", plan.tile_n // plan.macro_n) as j,
        ):
            operands = first_a + a_tile.macro_offset(i, k), first_b + b_tile.macro_offset(j, k)
            to = acc_stage + (i * plan.tile_n + j * plan.macro_n)
            code.emit(tcgen05.mma(*shape)(to, *operands, form, adds | (k > 0)))

    def commit(self, writer: PipelineState) -> None:
        self.code.emit(tcgen05.commit(self.pipeline.full(writer.stage)))
        self.pipeline.advance(writer)

    def enter(self, warp: Expr, group_m: Expr, group_n: Expr) -> None:
        plan = self.plan
        columns = group_m * (plan.macros_m * plan.tile_n) + group_n * plan.warp_n
        quarter = named("WARP_LANES", 32 * LANE, "32 << 16: a warp reads only its own quarter of tensor memory's lanes")
        self.own = self.code.let("own_acc", warp % 4 * quarter + columns, "within a stage of tensor memory")
        self.reader = self.pipeline.consumer_state()

    def wait_full(self) -> None:
        self.pipeline.wait_full(self.reader)
        self.code.emit(tcgen05.fence_after_sync())

    def load(self, name: str, strip: Expr, first_column: ExprLike, columns: int, is_scaled: bool = False) -> Registers:
        """Part of a strip, laid out as an accumulator of mma.sync."""
        code, each, piece = self.code, self.plan.macro_share // WARP_ROWS, math.gcd(columns, 128)
        lanes = named("STRIP_LANES", WARP_ROWS * LANE, "16 << 16: one load takes 16 lanes, which are rows of outputs")
        place = strip % each * lanes + strip // each * self.plan.tile_n + first_column
        values = code.registers(name, "float", columns // 2)
        first = self._stage_address(self.reader, is_scaled) + self.own
        with code.unrolled("i", columns // piece) as i:
            code.emit(tcgen05.load(piece)(values[i * (piece // 2)], first + (place + i * piece)))
        code.emit(tcgen05.wait_for_loads())
        with code.unrolled("i", values.size) as i:
            code.emit(pin(values[i]))
        return values

    def release(self) -> None:
        self.code.emit(tcgen05.fence_before_sync(), sync.sync_warp())
        self.pipeline.release(self.reader.stage, ALWAYS)
        self.pipeline.advance(self.reader)

    def _stage_address(self, state: PipelineState, is_scaled: bool) -> Expr:
        """The products that a factor multiplies have the second half of it."""
        columns = named("ACC_COLUMNS", self.plan.tmem_stage_columns, "of one stage in tensor memory")
        return self.first + state.stage * columns + is_scaled * self.plan.accumulator_columns
