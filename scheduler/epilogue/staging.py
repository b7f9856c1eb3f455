"""Epilogue tensors that pass through shared memory.

Each warp stages and stores its own slabs, so the epilogue needs no barrier wider than a warp.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

from matweld.codegen.expr import Expr, Registers, ceil_div, named
from matweld.codegen.instructions import memory, sync, tma
from matweld.codegen.layout import swizzled
from matweld.codegen.primitives import elect_one
from matweld.scheduler.arguments import Argument
from matweld.scheduler.context import ALWAYS, Context, KernelPart
from matweld.scheduler.epilogue.pipelined import PipelinedInputs
from matweld.scheduler.memory.fragments import Fragment, SharedSlab, Slab, slabs
from matweld.scheduler.memory.global_memory import GlobalTensor, Unflattener
from matweld.scheduler.memory.tensor_maps import map_coordinates, ragged_coordinates, tensor_map
from matweld.scheduler.memory.tiles import WARP_ROWS
from matweld.scheduler.work import WorkTile


class Staging(KernelPart):
    """The staging buffers of all tensors, which share their barriers, fences and commits.

    A consumer warp calls `enter`, for each tile `fetch_inputs` ahead of the epilogue, and at last `leave`.
    """

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        plan = self.plan
        self.by_tma = {x: TmaTensor(context, x) for x in plan.staged if x not in plan.copied + plan.pipelined_inputs}
        self.pipelined = PipelinedInputs(context) if plan.pipelined_inputs else None
        self.copied = {x: CopiedTensor(context, x) for x in plan.copied}
        self.tensors: dict[Argument, StagedTensor] = {**self.by_tma, **self.copied}
        self.tma_outputs = [x for x in plan.staged_outputs if x in self.by_tma]

    def initialise(self) -> None:
        if self.plan.staged_inputs:
            with self.code.unrolled("i", self.plan.warps) as i:
                self.code.emit(sync.barrier_init(self.context.shared["inputs_loaded"] + i * 8, 1))

    def enter(self) -> None:
        if self.plan.staged_inputs:
            self.loaded = self.code.let("loaded", self.context.shared["inputs_loaded"] + self.context.consumer_warp * 8)
            self.phase = self.code.variable("inputs_phase", 0, 2)

    def fetch_inputs(self, part: WorkTile, condition: Expr = ALWAYS) -> None:
        code, inputs = self.code, [self.by_tma[x] for x in self.plan.staged_inputs]
        if not inputs:
            return
        code.comment("Fetch the epilogue's inputs, once the last tile's stores have left the staging buffers.")
        with code.when(condition):
            with code.when(elect_one()):
                total = self.plan.slabs * sum(tensor.shape.bytes for tensor in inputs)
                size = named("INPUT_BYTES", total, "of the epilogue's inputs, for one warp's part of a tile")
                code.emit(tma.wait_until_read(0)(), sync.barrier_expect(self.loaded, size))
                with slabs(code, self.plan, part) as slab:
                    for tensor in inputs:
                        tensor.fetch(tensor.slab_address(slab), slab, self.loaded)
            code.emit(sync.sync_warp())

    def before_slabs(self) -> None:
        if self.plan.staged_inputs:
            self.code.emit(self.context.wait(self.loaded, self.phase))
            self.code.assign(self.phase, self.phase ^ 1)
        elif self.tma_outputs and self.plan.has_tile_loop:
            self._wait_for_stores(0)

    def begin_slab(self, slab: Slab) -> None:
        self.addresses = {x: self.code.let(f"{x.name}_slab", own.slab_address(slab)) for x, own in self.tensors.items()}
        self.from_stages = self.pipelined.read(slab) if self.pipelined else {}

    def read(self, argument: Argument) -> Fragment:
        if argument in self.from_stages:
            return self.from_stages[argument]
        return self.tensors[argument].moves.read(argument.name, self.addresses[argument])

    def store(self, slab: Slab, results: Mapping[Argument, Registers]) -> None:
        """Stores those of the `results` that are staged.

        Passes over a head may each store some. Their commits then come more often, which only makes a wait safer.
        """
        code, plan = self.code, self.plan
        outputs = [x for x in plan.staged_outputs if x in results]
        by_tma, copied = ([x for x in outputs if x in own] for own in (self.by_tma, self.copied))
        if not outputs and not plan.staged_inputs:
            return
        if set(plan.buffered_outputs).intersection(by_tma) and plan.staging_depth < plan.slabs:
            with code.when(slab.number > plan.staging_depth - 1):
                self._wait_for_stores(plan.staging_depth - 1)
        for output in outputs:
            self.tensors[output].moves.write(self.addresses[output], results[output])
        if self.by_tma:
            code.remark("orders this thread's use of shared memory before TMA's")
            code.emit(sync.fence_async_proxy())
        code.emit(sync.sync_warp())
        if by_tma:
            places = {x: self.by_tma[x].place(slab) for x in by_tma}
            with code.when(elect_one()):
                for output in by_tma:
                    self.by_tma[output].send(self.addresses[output], places[output])
                code.emit(tma.commit())
        for output in copied:
            self.copied[output].send(self.addresses[output], slab)
        if copied:
            code.emit(sync.sync_warp())

    def leave(self) -> None:
        if self.tma_outputs:
            self.code.comment("Shared memory must outlive the stores that read it.")
            with self.code.when(elect_one()):
                self.code.emit(tma.wait_until_read(0)())

    def _wait_for_stores(self, pending: int) -> None:
        self.code.remark(f"until TMA has read {'what this slab replaces' if pending else 'the staged slabs'}")
        with self.code.when(elect_one()):
            self.code.emit(tma.wait_until_read(pending)())
        self.code.emit(sync.sync_warp())


class StagedTensor(KernelPart):
    def __init__(self, context: Context, argument: Argument) -> None:
        super().__init__(context)
        plan, dtype = self.plan, argument.dtype
        self.argument, self.shape = argument, (shape := plan.staged[argument])
        self.buffer = context.shared[f"{plan.in_place.get(argument, argument).name}_staging"]
        self.depth = plan.staging_depth if argument in plan.buffered_outputs else plan.slabs
        matrices = plan.stmatrix_count if dtype.itemsize == 2 else 0
        self.moves = SharedSlab(
            self.code, context.lane, dtype, shape.columns, shape.offset, shape.swizzle, matrices, shape.transposed
        )

    def slab_address(self, slab: Slab) -> Expr:
        size = named(f"{self.argument.name.upper()}_SLAB_BYTES", self.shape.bytes, "of one staged slab")
        return self.buffer + (self.context.consumer_warp * self.depth + slab.number % self.depth) * size


class TmaTensor(StagedTensor):
    """One thread moves a slab to or from global memory. A store stops where its group's rows end."""

    def __init__(self, context: Context, argument: Argument) -> None:
        super().__init__(context, argument)
        self.ragged_side = self.plan.signature.ragged_side if argument.role == "output" else None
        is_ragged = self.ragged_side is not None
        self.map = tensor_map(context, argument, self.shape.box, self.shape.swizzle, is_ragged=is_ragged)
        self.unflattener = Unflattener(context, argument)

    def place(self, slab: Slab) -> Slab:
        """The slab in the tensor's own indices. In an unflattened tensor only the columns remain to be divided."""
        if not self.argument.access.is_unflattened:
            return slab
        row, _, (*batch, sequence, _) = self.unflattener.split(slab.m, slab.n, slab.batch)
        return replace(slab, m=self.code.let("position", row), batch=(*batch, self.code.let("sequence", sequence)))

    def fetch(self, address: Expr, slab: Slab, barrier: Expr) -> None:
        with self._boxes(address, self.place(slab)) as (box, at):
            self.code.emit(tma.load(len(at), scope=self.plan.tma_scope)(box, self.map, *at, barrier))

    def send(self, address: Expr, slab: Slab) -> None:
        with self._boxes(address, slab) as (box, at):
            self.code.emit(tma.store(len(at), self.plan.evict_outputs)(self.map, *at, box))

    @contextmanager
    def _boxes(self, address: Expr, slab: Slab) -> Iterator[tuple[Expr, list[Expr]]]:
        with self.code.unrolled("box", self.shape.boxes) as box:
            column, batch = slab.n + box * self.shape.box_columns, slab.batch
            if period := self.argument.access.period:
                column, batch = column % period, (*batch, column // period)
            at = map_coordinates(self.argument, slab.m, column, batch)
            if self.ragged_side is not None:
                at = ragged_coordinates(at, slab.end[self.ragged_side])
            yield address + box * (self.shape.bytes // self.shape.boxes), at


class CopiedTensor(StagedTensor):
    """An output that TMA does not store. The warp copies a slab out, each lane 16 aligned bytes or one element."""

    def __init__(self, context: Context, argument: Argument) -> None:
        super().__init__(context, argument)
        self.tensor = GlobalTensor(context, argument)

    def send(self, address: Expr, slab: Slab) -> None:
        code, context, shape = self.code, self.context, self.shape
        unit = 16 // shape.itemsize if self.tensor.access.tma or self.tensor.access.whole_units else 1
        lane, width, size = context.lane, shape.box_columns // unit, unit * shape.itemsize
        units, each = shape.bytes // size, ceil_div(size, 4)
        count = ceil_div(units, 32)

        def exists(i: Expr) -> Expr:
            return i * 32 + lane < units if units % 32 else ALWAYS

        words = code.registers("words", "u32", count * each)
        with code.unrolled("i", count) as i, code.when(exists(i)):
            offset = swizzled((i * 32 + lane) * size, shape.swizzle)
            code.emit(memory.load("shared", 8 * size)(words[i * each], address + offset))
        first = code.let("first", self.tensor.at(slab.m, slab.n, slab.batch))
        with code.unrolled("i", count) as i:
            if width % 32:
                line, column = (i * 32 + lane) // width, (i * 32 + lane) % width
            else:
                line, column = i // (width // 32), i % (width // 32) * 32 + lane
            down = code.let("down", line % WARP_ROWS)
            right = code.let("right", (column + (line // WARP_ROWS * width if shape.boxes > 1 else 0)) * unit)
            with code.when(exists(i) & (slab.m + down < slab.m_end) & (slab.n + right < slab.n_end)):
                values = (words[i * each + j] for j in range(each))
                to = first + self.tensor.distance(down, right)
                if self.tensor.access.is_unflattened:
                    to = self.tensor.at(slab.m + down, slab.n + right, slab.batch)
                code.emit(memory.store("global", 8 * size)(to, *values))
