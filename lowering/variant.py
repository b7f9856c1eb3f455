"""One variant of a GEMM region, as the kernel's signature and the tensor behind each of its arguments."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from matweld.codegen.launch import CACHE_LINE
from matweld.fusion.dtypes import FP4, NVFP4_BLOCK_BYTES, SCALE_BLOCK, DataType
from matweld.fusion.errors import InputError, ScheduleError
from matweld.fusion.ir import Node, in_order
from matweld.fusion.partition.products import Product, ProductOperand
from matweld.fusion.partition.writer import literal_of
from matweld.fusion.space import Index, size_of
from matweld.lowering.arguments import Arguments
from matweld.lowering.elementwise import with_one_copy_kernel
from matweld.lowering.epilogue import EpilogueLowering
from matweld.lowering.finish import Partials
from matweld.lowering.geometry import access_of, operand_access
from matweld.lowering.operands import Demand, OperandLowering
from matweld.runtime.kernel import ElementwiseKernel, GemmKernel
from matweld.runtime.steps import CopyStep, GemmStep, KernelStep, Placement, Step
from matweld.scheduler.arguments import OUTPUT_AXES, Access, Argument, ArgumentRole, IndexAxis
from matweld.scheduler.elementwise.tile_table import OFFSETS, TILE_TABLE, TileTableSignature, table_layout
from matweld.scheduler.plan.kernel import Plan
from matweld.scheduler.problem import (
    MAX_SIZE,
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
        self.arguments = Arguments(gemm, swapped)
        self.epilogue = EpilogueLowering(gemm, self.sides, self.arguments)
        self.prologue: PrologueMaths | None = None
        self.interleaved: tuple[int, ...] = ()
        self.scalars, self.fused = list(region.epilogue.scalars), frozenset((*region.fused, *gemm.gathers.fused))
        summed = region.products[:1] if region.is_dual else region.products
        products = tuple(self._product(i if len(summed) > 1 else "", x, fused, why_apart) for i, x in enumerate(summed))
        signature = Signature(
            dtype=(region.products[0].b if swapped else region.products[0].a).use.node.dtype,
            products=products,
            epilogue=region.epilogue.maths,
            loads=tuple(self.epilogue.loads()),
            stores=self.epilogue.stores(),
            prologue=self.prologue,
            rescale=self._rescale(),
            batch_rank=len(gemm.batch),
            batch_invariant=gemm.options.batch_invariant,
            ragged=self._ragged(),
            interleaved=self.interleaved,
        )
        last = (self.arguments[operand].layout for operand in products[-1].first)
        a, b = (math.gcd(max(x.strides[:2]) * x.dtype.itemsize, CACHE_LINE) for x in last)
        extents = (product.a[0].extent(1) for product in products)
        depths = tuple(self.arguments[argument].layout.shape[axis] for argument, axis in extents)
        m, n = map(size_of, self.sides)
        self.problem = Problem(signature.interned(), m, n, depths, (a, b), math.prod(map(size_of, gemm.batch)))
        if gemm.groups:
            count, size = gemm.mean_group
            mean = replace(self.problem, depths=(size,)) if signature.has_ragged_k else self.problem.with_tokens(size)
            self.problem = replace(mean, batches=count)
        self.passes, self.buffered_elements = len(self.operands.steps), self.operands.buffered_elements
        copies = (step.bytes for step in self.operands.steps if isinstance(step, CopyStep))
        self.moved_bytes = self.operands.moved_bytes + sum(copies)

    def _product(self, number: int | str, product: Product, fused: bool, why_apart: str) -> MmaOperands:
        region, options, weight_side = self.gemm.region, self.gemm.options, 0 if self.swapped else 1
        operands = [(0, product.b), (1, product.a)] if self.swapped else [(0, product.a), (1, product.b)]
        k = region.space.factors(region.space.whole(product.k_axis))
        packed = None
        if region.is_dual and weight_side and k and options.family == "Hopper":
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
            access, index = operand_access(values.layout, options.uses_tma and not is_gathered), None
            own = self.arguments.add(name, role, axes, values, access)
            own_scales = self._scales(own, scales) if scales else None
            if is_gathered:
                index, own = self.arguments.gather(own, operand.use.node, int(not access.inner))
            lowered[side].append(MmaOperand(own, own_scales, vectors, index))
        return MmaOperands(tuple(lowered[0]), tuple(lowered[1]))

    def _demand(self, role: ArgumentRole, first: MmaOperand | None) -> Demand | None:
        cut, unaligned = self.gemm.cut, "a group may start at any element, and a load only at a multiple of 16 bytes"
        if cut and (cut == "k" or role == "activations"):
            return Demand(int(cut == "m"), unaligned)
        return first and Demand(first.values.access.inner, "the other weight of the dual GEMM has another layout")

    def _ragged(self) -> Ragged | None:
        """The size of the table of tiles follows from the plan, so `steps` places it."""
        if not (groups := self.gemm.groups):
            return None
        base, layout = self.gemm.placements[groups.offsets]
        size = self.gemm.cut_size
        self.arguments[OFFSETS] = Placement(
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
        return self.arguments.add(f"{operand.name}_scales", "scales", axes, scales, access)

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
            self.arguments.add(f"{name}_{access_of(x.layout).kind}{i}", "prologue vector", axes, x)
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

    def steps(self, schedule: Schedule, partials: Partials) -> list[Step]:
        """Adds the region's reductions to `partials`."""
        gemm, plan, problem, signature = self.gemm, schedule.plan, self.problem, self.problem.signature
        if (tiles := problem.tile_count(plan.cluster_extents) * plan.cluster) > MAX_SIZE // (2 if gemm.groups else 1):
            raise InputError(f"the product has {tiles:,} tiles, and the limit is {MAX_SIZE:,}")
        before = [*gemm.before, *with_one_copy_kernel(self.operands.steps, gemm.options)]
        if signature.ragged_side is not None:
            before.append(self._tile_table(plan.cluster_extents[signature.ragged_side]))
        outputs = [*gemm.outputs, *self.epilogue.place_partials(plan, partials)]
        tensors = [self.arguments[argument] for argument in signature.arguments if argument.role != "scalar"]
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
        offsets = self.arguments[OFFSETS]
        table = self.arguments[TILE_TABLE] = Placement(Node(DataType.Int32, ()), table_layout(offsets.layout, unit))
        kernel = ElementwiseKernel(
            TileTableSignature(unit), self.gemm.options.elementwise_target, [offsets.layout, table.layout]
        )
        note = f"It lists the tiles of the grouped product that follows, of {unit} rows each, from its offsets."
        return KernelStep(kernel, [offsets.base, table.base], [table], [], [], [note])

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
