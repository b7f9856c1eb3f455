"""One variant of a GEMM region, as the kernel's signature and the tensor behind each of its arguments."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from matweld.codegen.launch import ALIGNMENT, TensorLayout
from matweld.fusion.dtypes import FP4, NVFP4_BLOCK_BYTES, SCALE_BLOCK, DataType
from matweld.fusion.errors import InputError, ScheduleError
from matweld.fusion.ir import Node, in_order
from matweld.fusion.partition.products import Product, ProductOperand
from matweld.fusion.partition.regions import ReductionRegion
from matweld.fusion.partition.writer import literal_of
from matweld.fusion.space import RESULT_ROLES, Index, SubAxis, size_of
from matweld.lowering.elementwise import with_one_copy_kernel
from matweld.lowering.finish import PartialResults, Partials, reducer_of
from matweld.lowering.geometry import CACHE_LINE, Strided, access_of, dense, operand_access
from matweld.lowering.operands import Demand, OperandLowering
from matweld.lowering.scatters import scattered_store
from matweld.runtime.kernel import ElementwiseKernel, GemmKernel
from matweld.runtime.steps import CopyStep, GemmStep, KernelStep, Placement, Step
from matweld.scheduler.arguments import OUTPUT_AXES, PER_SLAB, PER_WARP, Access, Argument, ArgumentRole, IndexAxis
from matweld.scheduler.elementwise.tile_table import OFFSETS, TILE_TABLE, TileTableSignature, table_layout
from matweld.scheduler.epilogue.blocks import block_visitor
from matweld.scheduler.epilogue.gather import GatheredLoad
from matweld.scheduler.epilogue.heads import HeadStore, WholeHeads
from matweld.scheduler.epilogue.reducers import FirstExtreme, OnlineSoftmax
from matweld.scheduler.epilogue.reductions import ReduceAlongM, ReduceAlongN
from matweld.scheduler.epilogue.softmax import ArgExtreme, Pick, Softmax
from matweld.scheduler.epilogue.tables import TableLoad
from matweld.scheduler.epilogue.tensors import TensorLoad, TensorStore, VectorLoad
from matweld.scheduler.epilogue.visitor import Visitor
from matweld.scheduler.families import family_of
from matweld.scheduler.plan.kernel import Plan
from matweld.scheduler.problem import (
    MAX_SIZE,
    PREFETCHED_VECTORS,
    MmaOperand,
    MmaOperands,
    Problem,
    PrologueMaths,
    Ragged,
    Rescale,
    Signature,
)
from matweld.scheduler.search.schedule import Schedule

if TYPE_CHECKING:
    from matweld.lowering.gemm import Gemm


class Variant:
    """With `swapped`, the weights are A. With `fused`, A's prologue runs in the main loop."""

    def __init__(self, gemm: "Gemm", swapped: bool, fused: bool, why_apart: str) -> None:
        self.gemm, self.swapped, region = gemm, swapped, gemm.region
        self.sides = (gemm.n, gemm.m) if swapped else (gemm.m, gemm.n)  # the kernel's M and N
        self.operands = OperandLowering(region.space, gemm.gathers.placements, gemm.options)
        self.placements: dict[Argument, Placement] = {}
        self.prologue: PrologueMaths | None = None
        self.interleaved: tuple[int, ...] = ()
        self.reductions: dict[ReductionRegion, Visitor] = {}
        self.scalars, self.fused = list(region.epilogue.scalars), frozenset((*region.fused, *gemm.gathers.fused))
        summed = region.products[:1] if region.is_dual else region.products
        products = tuple(self._product(i if len(summed) > 1 else "", x, fused, why_apart) for i, x in enumerate(summed))
        signature = Signature(
            dtype=(region.products[0].b if swapped else region.products[0].a).use.node.dtype,
            products=products,
            epilogue=region.epilogue.maths,
            loads=tuple(self._loads()),
            stores=(*self._stores(), *self._picks(), *self._reductions(), *self._block_ops(), *self._heads()),
            prologue=self.prologue,
            rescale=self._rescale(),
            batch_rank=len(gemm.batch),
            batch_invariant=gemm.options.batch_invariant,
            ragged=self._ragged(),
            interleaved=self.interleaved,
        )
        last = (self.placements[operand].layout for operand in products[-1].first)
        a, b = (math.gcd(max(x.strides[:2]) * x.dtype.itemsize, CACHE_LINE) for x in last)
        extents = (product.a[0].extent(1) for product in products)
        depths = tuple(self.placements[argument].layout.shape[axis] for argument, axis in extents)
        m, n = map(size_of, self.sides)
        self.problem = Problem(signature.interned(), m, n, depths, (a, b), math.prod(map(size_of, gemm.batch)))
        if gemm.groups:
            count, size = gemm.mean_group
            mean = replace(self.problem, depths=(size,)) if signature.has_ragged_k else self.problem.with_tokens(size)
            self.problem = replace(mean, batches=count)
        self.passes, self.buffered_elements = len(self.operands.steps), self.operands.buffered_elements
        copies = (step.bytes for step in self.operands.steps if isinstance(step, CopyStep))
        self.moved_bytes = self.operands.moved_bytes + sum(copies)

    def _argument(
        self,
        name: str,
        role: ArgumentRole,
        axes: tuple[IndexAxis, ...],
        placement: Placement,
        access: Access | None = None,
    ) -> Argument:
        access = access or access_of(placement.layout)
        is_ragged = role == "gathered" or (self.gemm.cut == "m" and role in ("input", "output", "result"))
        if is_ragged and access.inner == int(self.swapped):  # a group may start at any element of such a line
            access = replace(access, pairs=False, tma=False)
        argument = Argument(name, role, axes, access)
        self.placements[argument] = placement
        return argument

    # The main loop's arguments

    def _product(self, number: int | str, product: Product, fused: bool, why_apart: str) -> MmaOperands:
        region, options, weight_side = self.gemm.region, self.gemm.options, 0 if self.swapped else 1
        operands = [(0, product.b), (1, product.a)] if self.swapped else [(0, product.a), (1, product.b)]
        k = region.space.factors(region.space.whole(product.k_axis))
        packed = None
        if region.is_dual and weight_side and k and family_of(options.params, options.target) == "Hopper":
            packed = self.operands.interleaved([x.b for x in region.products], [self.gemm.n, k, *self.gemm.batch])
        if region.is_dual and not packed:
            operands.append((weight_side, region.products[1].b))
        lowered: tuple[list[MmaOperand], list[MmaOperand]] = [], []
        for side, operand in operands:
            first = lowered[side][0] if lowered[side] else None
            name = f"{'ab'[side]}{len(lowered[side]) if len(operands) > 2 and side == weight_side else number}"
            role: ArgumentRole = "weights" if side == weight_side else "activations"
            axes, modes = (OUTPUT_AXES[side], IndexAxis(f"K{number}")), [self.sides[side], k, *self.gemm.batch]
            vectors: tuple[Argument, ...] = ()
            if not region.space.sizes[product.k_axis]:
                values, scales = self.operands.zeros(operand, self.sides[side], self.gemm.batch)
            else:
                if fused and side == 0:
                    values, vectors = self._fuse_prologue(name, operand, axes, modes, first)
                    demand = self._demand(role, None)
                    if demand and operand_access(values.layout, by_tma=True).inner != demand.inner:
                        raise ScheduleError(demand.reason)
                    why_apart = "the main loop takes the prologue of one operand"
                elif packed and side:
                    values, self.interleaved = packed
                    axes = IndexAxis("interleaved N"), axes[1]
                else:
                    values = self.operands.load(operand, modes, self._demand(role, first), why_apart)
                scales = self.operands.scales(operand, modes, role == "weights")
            is_gathered = operand.use.node in self.gemm.gathers.fused
            access, index = operand_access(values.layout, self.operands.uses_tma and not is_gathered), None
            own = self._argument(name, role, axes, values, access)
            own_scales = self._scales(own, scales) if scales else None
            if is_gathered:
                index, own = self._gathered(own, operand.use.node, int(not access.inner))
            lowered[side].append(MmaOperand(own, own_scales, vectors, index))
        return MmaOperands(tuple(lowered[0]), tuple(lowered[1]))

    def _demand(self, role: ArgumentRole, first: MmaOperand | None) -> Demand | None:
        cut, unaligned = self.gemm.cut, "a group may start at any element, and a load only at a multiple of 16 bytes"
        if cut and (cut == "k" or role == "activations"):
            return Demand(int(cut == "m"), unaligned)
        return first and Demand(first.values.access.inner, "the other weight of the dual GEMM has another layout")

    def _gathered(self, rows: Argument, gather: Node, axis: int) -> tuple[Argument, Argument]:
        """The index and the source that take the place of `rows`, which are gathered along `axis`."""
        gathers, axes = self.gemm.gathers, [*rows.axes]
        column, along = Access(gather.args[1].dtype, "column", None), axes[axis]
        index = self._argument(f"{rows.name}_index", "index", (along, along), gathers.index(gather), column)
        axes[axis] = IndexAxis("source rows")
        source = replace(rows, axes=tuple(axes))
        self.placements[source] = gathers.source(gather, self.placements.pop(rows), axis)
        return index, source

    def _ragged(self) -> Ragged | None:
        """The size of the table of tiles follows from the plan, so `steps` places it."""
        if not (groups := self.gemm.groups):
            return None
        base, layout = self.gemm.placements[groups.offsets]
        size = self.gemm.cut_size
        self.placements[OFFSETS] = Placement(
            base, replace(layout, shape=(*layout.shape, size), strides=(*layout.strides, 0))
        )
        return Ragged(groups.cut == "k", OFFSETS if groups.cut == "k" else TILE_TABLE)

    def _scales(self, operand: Argument, scales: Placement) -> Argument:
        """TMA loads those of NVFP4. Threads load those of FP8, which may therefore have any strides."""
        rows, k = operand.axes
        if operand.dtype is FP4:
            axes, access = (rows, k._replace(block=NVFP4_BLOCK_BYTES)), operand_access(scales.layout, by_tma=True)
        else:
            axes = rows._replace(block=SCALE_BLOCK if operand.role == "weights" else 1), k._replace(block=SCALE_BLOCK)
            access = Access(scales.layout.dtype, inner=None, batch=access_of(scales.layout).batch)
        return self._argument(f"{operand.name}_scales", "scales", axes, scales, access)

    def _fuse_prologue(
        self,
        name: str,
        operand: ProductOperand,
        axes: tuple[IndexAxis, ...],
        modes: list[Index],
        first: MmaOperand | None,
    ) -> tuple[Placement, tuple[Argument, ...]]:
        """The second weight of a dual GEMM passes through the same code as the `first`."""
        unlike = "the main loop takes the prologues of two weights only if they do the same, on tensors that lie alike"
        if operand.prologue is None:
            raise ScheduleError(unlike)
        values, prologue, placements = self.operands.fuse(operand, modes)
        scalars = [*self.gemm.region.epilogue.scalars, *operand.prologue.scalars]
        vectors = tuple(
            self._argument(f"{name}_{access_of(x.layout).kind}{i}", "prologue vector", axes, x)
            for i, x in enumerate(placements)
        )
        own = prologue, scalars, operand_access(values.layout, by_tma=True), [x.access for x in vectors]
        if first and own != (self.prologue, self.scalars, first.values.access, [x.access for x in first.vectors]):
            raise ScheduleError(unlike)
        self.prologue, self.scalars = prologue, scalars
        self.fused |= operand.prologue.ops
        return values, vectors

    def _rescale(self) -> Rescale | None:
        scale, count = self.gemm.region.scale, self.gemm.region.scaled
        if scale is None:
            return None
        if (literal := literal_of(scale)) is None:
            self.scalars.append(scale)
        return Rescale(count, literal)

    # The epilogue's visitors

    def _loads(self) -> Iterator[Visitor]:
        prefetched, heads, modes = 0, self.gemm.heads, [*self.sides, *self.gemm.batch]
        for i, (use, tensor) in enumerate(zip(self.gemm.region.epilogue.reads, self.gemm.reads, strict=True)):
            unflattened = heads.read(i, modes)
            placement = unflattened.placement if unflattened else tensor.placed(modes)
            access = unflattened.access if unflattened else access_of(placement.layout)
            own, table = (
                (unflattened.axes if unflattened else OUTPUT_AXES, placement, access),
                unflattened and heads.table(i),
            )
            name = f"in{i}" if access.kind == "whole" else f"{access.kind}{i}"
            if use.node in self.gemm.gathers.fused:
                yield GatheredLoad(self._gathered(self._argument(name, "gathered", *own), use.node, int(self.swapped)))
            elif access.kind != "whole" and prefetched < PREFETCHED_VECTORS and not use.columns:
                prefetched += 1
                yield VectorLoad((self._argument(name, "vector", *own),))
            elif table:
                per_head = bool(placement.layout.strides[-1])
                yield TableLoad((self._argument(f"table{i}", "table", *own),), table, per_head)
            else:
                yield TensorLoad((self._argument(name, "input", *own),))

    def _stores(self) -> Iterator[Visitor]:
        for i, tensor in enumerate(self.gemm.writes):
            if scattered := scattered_store(self, i):
                yield scattered
                continue
            if unflattened := self.gemm.heads.write(i, [self.gemm.m, self.gemm.n, *self.gemm.batch]):
                own = unflattened.axes, unflattened.placement, unflattened.access
                if self.gemm.heads.is_per_head(i):
                    yield HeadStore((self._argument(f"out{i}", "result", *own),))
                else:
                    yield TensorStore((self._argument(f"out{i}", "output", *own),))
                continue
            placement = self._written(tensor)
            access = access_of(placement.layout)
            if access.inner is not None and placement.layout.shape[access.inner] * tensor.dtype.itemsize % ALIGNMENT:
                access = replace(access, tma=False)  # 16 bytes at the end of a line would reach a Concat's next part
            yield TensorStore((self._argument(f"out{i}", "output", OUTPUT_AXES, placement, access),))

    def _heads(self) -> Iterator[Visitor]:
        if head := self.gemm.region.epilogue.maths.head:
            yield WholeHeads((), head)

    def _reductions(self) -> Iterator[Visitor]:
        """The sizes of a reduction's buffers follow from the plan, so `steps` places them."""
        for i, reduction in enumerate(self.gemm.region.reductions):
            self.reductions[reduction] = self._reduction(i, reduction)
            yield self.reductions[reduction]

    def _reduction(self, number: int, reduction: ReductionRegion) -> Visitor:
        access, reducer = Access(DataType.Float, batch=tuple(range(len(self.gemm.batch)))), reducer_of(reduction)
        kind = ReduceAlongN if ("n" in reduction.roles) != self.swapped else ReduceAlongM
        axes = IndexAxis("MN"[kind.axis], PER_WARP), OUTPUT_AXES[1 - kind.axis]
        partials = tuple(Argument(f"{name}{number}", "partials", axes, access) for name in reducer.names)
        if isinstance(reducer, FirstExtreme):
            return ArgExtreme(partials, reducer)
        if not isinstance(reducer, OnlineSoftmax):
            return kind(partials, reduction.op)
        if stored := self.gemm.exponentials.get(reduction):
            bands = Argument(f"bands{number}", "result", (IndexAxis("N", PER_SLAB), OUTPUT_AXES[0]), access)
            own = access_of((placement := self._written(stored)).layout)
            if not self.operands.uses_tma and size_of(self.gemm.n) * own.dtype.itemsize % ALIGNMENT:
                own = replace(own, tma=False)  # the warps would copy 16 bytes at the end of a line
            partials = self._argument(f"exps{number}", "output", OUTPUT_AXES, placement, own), bands, *partials
        return Softmax(partials, reducer, bool(stored))

    def _picks(self) -> Iterator[Visitor]:
        axes, modes = (IndexAxis("row"), OUTPUT_AXES[0]), [(), self.gemm.m, *self.gemm.batch]
        for i, (node, tensors) in enumerate(zip(self.gemm.region.picks, self.gemm.picks, strict=True)):
            index, result = (x.placed(modes) for x in tensors)
            along = [Access(x.layout.dtype, "row", None, batch=access_of(x.layout).batch) for x in (index, result)]
            target = self._argument(f"target{i}", "index", axes, index, along[0])
            yield Pick((target, self._argument(f"picked{i}", "result", axes, result, along[1])), node.rule)

    def _block_ops(self) -> Iterator[Visitor]:
        gemm, along = self.gemm, 0 if self.swapped else 1
        for i, fused in enumerate(gemm.region.block_ops):
            arguments = []
            for node in fused.results:
                name, block, (tensor, columns) = f"{node.result.name}{i}", node.result.block, gemm.block_results[node]
                if block == 1:
                    arguments.append(self._argument(name, "result", OUTPUT_AXES, self._written(tensor)))
                    continue
                axes = OUTPUT_AXES[1 - along], IndexAxis("MN"[along], block)
                access = Access(node.dtype, inner=None, batch=tuple(range(len(gemm.batch))))
                placement = tensor.placed([gemm.m, columns, *gemm.batch])
                arguments.append(self._argument(name, "result", axes, placement, access))
            yield block_visitor(fused.results[0].op, along)(tuple(arguments))

    def _written(self, tensor: Strided) -> Placement:
        layout = _without_zero_strides(tensor.matrix([self.gemm.m, self.gemm.n, *self.gemm.batch]))
        if self.swapped:
            (m, n, *batch), (down, across, *others) = layout.shape, layout.strides
            layout = replace(layout, shape=(n, m, *batch), strides=(across, down, *others))
        return Placement(tensor.base, layout)

    # The steps

    def steps(self, schedule: Schedule, partials: Partials) -> list[Step]:
        """Adds the region's reductions to `partials`."""
        gemm, plan, problem, signature = self.gemm, schedule.plan, self.problem, self.problem.signature
        if (tiles := problem.tile_count(plan.cluster_extents) * plan.cluster) > MAX_SIZE // (2 if gemm.groups else 1):
            raise InputError(f"the product has {tiles:,} tiles, and the limit is {MAX_SIZE:,}")
        outputs, before = list(gemm.outputs), [*gemm.before, *with_one_copy_kernel(self.operands.steps, gemm.options)]
        if signature.ragged_side is not None:
            before.append(self._tile_table(plan.cluster_extents[signature.ragged_side]))
        for reduction, visitor in self.reductions.items():
            buffers = [x for x in visitor.arguments if x.role != "output"]
            for argument in buffers:
                axis = "MN".index(argument.axes[0].of)
                parts = plan.extent(argument.axes[0], size_of(self.sides[axis]))
                self.placements[argument], count = self._partials(reduction, parts, self.sides[1 - axis])
                outputs.append(self.placements[argument].buffer())
            partials[reduction] = PartialResults([self.placements[x] for x in buffers], count, plan.slab_columns)
        tensors = [self.placements[argument] for argument in signature.arguments if argument.role != "scalar"]
        step = GemmStep(
            kernel=GemmKernel(schedule, [tensor.layout for tensor in tensors], gemm.options.watchdog),
            arguments=[tensor.base for tensor in tensors],
            outputs=outputs,
            scalars=self.scalars,
            fused=in_order(self.fused),
            notes=list(self._notes(plan)),
            m=size_of(gemm.m),
            n=size_of(gemm.n) * signature.weight_count,
            k=gemm.region.depth,
            batches=1 if gemm.groups else problem.batches,
            groups=gemm.region.space.sizes[gemm.groups.axis] if gemm.groups else 0,
        )
        return [*before, step]

    def _tile_table(self, unit: int) -> KernelStep:
        offsets = self.placements[OFFSETS]
        table = self.placements[TILE_TABLE] = Placement(Node(DataType.Int32, ()), table_layout(offsets.layout, unit))
        kernel = ElementwiseKernel(
            TileTableSignature(unit), self.gemm.options.elementwise_target, [offsets.layout, table.layout]
        )
        note = f"It lists the tiles of the grouped product that follows, of {unit} rows each, from its offsets."
        return KernelStep(kernel, [offsets.base, table.base], [table], [], [], [note])

    def _partials(self, reduction: ReductionRegion, parts: int, kept: Index) -> tuple[Placement, int]:
        """The buffer of a reduction's partial results, and their count for each element over the whole batch."""
        space, batch = self.gemm.region.space, self.gemm.batch
        reduced = tuple(factor for factor in itertools.chain(*batch) if space.roles[factor.axis] in reduction.roles)
        part, results = SubAxis(-1, 1, parts), space.factors_of(*(x for x in RESULT_ROLES if x not in reduction.roles))
        tensor = Strided.fresh("partial", DataType.Float, dense((*reduced, part, *results)))
        layout = _without_zero_strides(tensor.matrix([(part,), kept, *batch]))
        return Placement(tensor.base, layout), parts * size_of(reduced)

    def _notes(self, plan: Plan) -> Iterator[str]:
        region = self.gemm.region
        if region.is_dual:
            yield "It is a dual GEMM: N counts both weights, which share each load of the other operand."
        elif len(region.products) > 1:
            depths = " + ".join(str(region.space.sizes[product.k_axis]) for product in region.products)
            yield f"It sums {len(region.products)} products in one accumulator, with K = {depths}."
        if self.prologue:
            yield f"The prologue of {'AB'[self.swapped]} runs in the main loop, between shared memory and the MMA."
        if head := region.epilogue.maths.head:
            yield f"Its epilogue works on heads of {head} columns, so each warp holds whole ones."
        for node, reason in region.left_heads.items():
            yield f"{node.name} is not in its epilogue, because {reason}."
        for use, visitor in zip((*region.epilogue.reads, *region.outputs), plan.signature.visitors, strict=False):
            tensor = visitor.arguments[-1]
            if tensor in plan.copied and tensor.access.whole_units:
                if plan.uses_tma:
                    yield f"TMA's boxes of 16 rows do not fit the sequences of {use.node.name}, so warps copy it out."
            elif tensor in plan.copied and not tensor.access.tma:
                mover = "TMA" if plan.uses_tma else "A 16-byte store"
                yield f"{mover} cannot take the pitch of {use.node.name}, so warps copy it out of shared memory."
            elif tensor in plan.direct:
                cause = "" if tensor.access.tma or not plan.uses_tma else ", since TMA cannot take it"
                yield f"{use.node.name} moves straight between registers and global memory{cause}."


def _without_zero_strides(layout: TensorLayout) -> TensorLayout:
    """Gives an axis of one element the stride that it would have in a row-major matrix."""
    row_stride, column_stride, *batch = layout.strides
    if row_stride and column_stride:
        return layout
    column_stride = column_stride or 1
    return replace(layout, strides=(row_stride or column_stride * layout.shape[1], column_stride, *batch))
