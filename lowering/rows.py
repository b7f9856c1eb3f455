"""Lowers a row pass to one kernel, and the end of its sums to another."""

import itertools
from dataclasses import replace

from matweld.codegen.launch import TensorLayout
from matweld.fusion.dtypes import DataType
from matweld.fusion.formula import Formula, HeadSum, Permute, Read, Select
from matweld.fusion.ir import Node, contiguous_strides, in_order
from matweld.fusion.partition.regions import PartialSum, RowPass, RowRegion, SumsRegion
from matweld.fusion.space import Index, size_of
from matweld.lowering.destinations import destined
from matweld.lowering.elementwise import ROW, allocate, copied, place, readable, row_access
from matweld.lowering.finish import finishing_kernel
from matweld.lowering.geometry import Placements, Strided, dense, runs
from matweld.lowering.options import Options
from matweld.runtime.kernel import RowKernel
from matweld.runtime.steps import KernelStep, Placement, RowStep, Step
from matweld.scheduler.arguments import Argument, ArgumentRole
from matweld.scheduler.elementwise.finish import Sums
from matweld.scheduler.elementwise.row_shape import Section, Team, rows_in_flight
from matweld.scheduler.elementwise.rows import RowSignature

MAX_SECTIONS = 4  # of one kernel
MANY_PARTS, FEW_COLUMNS = 256, 512  # between these, the kernel that finishes a sum gives each result a CTA

RowPartials = dict[Node, Placement]  # each sum's buffer, which is [parts, the sum's elements]


def row_steps(part: RowPass, partials: RowPartials, placements: Placements, options: Options) -> list[Step]:
    steps: list[Step] = []
    by_threads: dict[int, list[_Section]] = {}
    for region in part.sections:
        section = _Section(region, partials, placements, options, steps)
        by_threads.setdefault(section.plan.team.threads, []).append(section)
    for own in by_threads.values():
        own.sort(key=lambda section: (not section.plan.summed, -section.heads))  # the CTAs that run longest start first
        steps += (_step(own[first : first + MAX_SECTIONS], options) for first in range(0, len(own), MAX_SECTIONS))
    return steps


def _step(sections: list["_Section"], options: Options) -> RowStep:
    counts = {name: itertools.count() for name in ("in", "out", "partial")}
    plans = tuple(
        replace(
            x.plan, tensors=tuple(replace(own, name=f"{own.name}{next(counts[own.name])}") for own in x.plan.tensors)
        )
        for x in sections
    )
    arguments = tuple(argument for plan in plans for argument in plan.tensors)
    signature = RowSignature(plans[0].maths, arguments, options.batch_invariant, plans)
    tensors, regions = [tensor for x in sections for tensor in x.tensors], [x.region for x in sections]
    kernel = RowKernel(signature, options.elementwise_target, [tensor.layout for tensor in tensors])
    work = " and ".join(f"{x.heads:,} x {size_of(x.head):,}" for x in sections)
    sums = [own.result.node for region in regions for own in region.sums]
    notes = [f"It is a row pass, which has no product and holds whole heads or rows in registers: {work}."]
    notes += (f"It leaves partial results for {node}." for node in sums)
    return RowStep(
        kernel,
        [tensor.base for tensor in tensors],
        [output for x in sections for output in x.outputs],
        [scalar for region in regions for scalar in region.epilogue.scalars],
        in_order({node for region in regions for node in region.fused}),
        notes,
        sums,
    )


class _Section:
    """One region of a pass, with its tensors as the kernel takes them."""

    def __init__(
        self, region: RowRegion, partials: RowPartials, placements: Placements, options: Options, steps: list[Step]
    ) -> None:
        self.region, space = region, region.space
        self.head = head = space.factors(space.head)
        self.outer = outer = tuple(x for x in space.factors_of("m") if x not in head)
        self.heads, width = size_of(outer), size_of(head)
        self.outputs = [
            destined(use.node, placements)
            or place(use.node, tuple(map(space.factors, use.axes)), space.factors(order), placements)
            for use, order in zip(region.outputs, region.orders, strict=True)
        ]
        reads = [self._fitted(x, steps) for x in readable(region.epilogue, space, placements, steps)]
        writes = [Strided.of(use, space, placements) for use in region.outputs]
        kept = [Strided.fresh("", DataType.Float, dense(space.factors(x.result.sub_axes))) for x in region.sums]
        # Neighbouring teams take neighbouring heads of the largest tensor.
        largest = max([*reads, *writes, *kept], key=lambda tensor: size_of(tuple(tensor.strides)))
        order = tuple(sorted(outer, key=lambda factor: -largest.strides.get(factor, 0)))
        self.modes = modes = runs(order, [*reads, *writes, *kept]) or [()]
        down = [tensor for tensor, own in zip(kept, region.sums, strict=True) if own.keeps_columns]
        common = (axis for axis, mode in enumerate(modes) if not any(x.varies(mode) for x in down))
        walked = max(common, key=lambda axis: size_of(modes[axis]))
        self.tensors = [x.placed([(), head, *modes]) for x in (*reads, *writes)]
        for i, use in enumerate(region.epilogue.reads):
            base, layout = self.tensors[i]
            own = use.node.shape[-1] if use.columns else width
            self.tensors[i] = Placement(base, replace(layout, shape=(1, own, *layout.shape[2:])))
        arguments = [_argument("in", "input", x) for x in self.tensors[: len(reads)]]
        team = Team.of(width)
        rows = rows_in_flight(team, arguments, walked)
        self.plan = Section(self._maths(), (), team, width < team.columns, len(modes), walked, rows)
        if down:
            self.plan = self.plan.summing(not any(x.varies(outer) for x in down), options.target)
        arguments += (_argument("out", "output", x) for x in self.tensors[len(reads) :])
        for own_sum, tensor in zip(region.sums, kept, strict=True):
            self.tensors.append(self._partial(own_sum, tensor, partials))
            self.outputs.append(partials[own_sum.result.node])
            arguments.append(_argument("partial", "partials" if own_sum.keeps_columns else "output", self.tensors[-1]))
        self.plan = replace(self.plan, tensors=tuple(arguments))

    def _fitted(self, tensor: Strided, steps: list[Step]) -> Strided:
        if tensor.fits([self.head]):
            return tensor
        outer: Index = tuple(factor for factor in self.outer if factor in tensor.strides)
        return copied(tensor, [outer, self.head], "the columns of its heads are not evenly spaced", steps)

    def _maths(self) -> Formula:
        """The formula, in which a sum along the rows is one over each head. It has a `head` only if it maps columns."""
        maths, space = self.region.epilogue.maths, self.region.space
        terms, results = list(maths.terms), list(maths.results)
        for position, own in enumerate(self.region.sums, start=len(self.region.outputs)):
            if not own.keeps_columns and self.head[0] in space.factors(own.operand.sub_axes):
                terms.append(HeadSum(results[position]))
                results[position] = len(terms) - 1
        has_maps = any(isinstance(x, Permute | Select) or (isinstance(x, Read) and x.columns) for x in terms)
        return Formula(tuple(terms), tuple(results), size_of(self.head) if has_maps else 0)

    def _partial(self, own: PartialSum, kept: Strided, partials: RowPartials) -> Placement:
        """Each head is a part of a sum along the rows. A sum down the rows has one for each team or for each CTA."""
        sizes, count = list(map(size_of, self.modes)), size_of(tuple(kept.strides))
        teams, ctas = self.plan.grid(sizes)
        layout, walked = kept.matrix([(), self.head, *self.modes]), self.plan.walked
        strides, chunks = list(layout.strides), 1
        if own.keeps_columns:
            chunks = teams[walked] if kept.varies(self.outer) else ctas
            strides[0] = count
        parts = chunks
        if not own.keeps_columns or kept.varies(self.outer):
            for axis, mode in enumerate(self.modes):
                if mode and not kept.varies(mode) and not (own.keeps_columns and axis == walked):
                    strides[2 + axis], parts = parts * count, parts * sizes[axis]
        partials[own.result.node] = Placement(kept.base, TensorLayout(DataType.Float, (parts, count), (count, 1)))
        return Placement(kept.base, replace(layout, shape=(chunks, *layout.shape[1:]), strides=tuple(strides)))


def _argument(name: str, role: ArgumentRole, tensor: Placement) -> Argument:
    layout = tensor.layout
    access = row_access(layout, role == "input")
    varying = tuple(axis for axis, stride in enumerate(layout.strides[2:]) if stride)
    return Argument(
        name, role, ROW, replace(access, batch=varying, kind=access.kind if layout.strides[1] else "column")
    )


def sums_steps(region: SumsRegion, partials: RowPartials, placements: Placements, options: Options) -> list[Step]:
    steps: list[Step] = []
    outputs, sources = allocate(region, placements), []
    for use in region.sums:
        base, layout = partials[use.node]
        first = Placement(base, TensorLayout(layout.dtype, use.node.shape, contiguous_strides(use.node.shape)))
        sources.append((Strided.of(use, region.space, {use.node: first}), layout.shape[0], layout.strides[0]))
    parts = [count for _, count, _ in sources]
    spreads = max(parts) > MANY_PARTS and sources[0][2] <= FEW_COLUMNS and not options.batch_invariant
    kernel, bases = finishing_kernel(region, sources, Sums(len(sources)), spreads, placements, options, steps)
    counts = " and ".join(f"{count:,}" for count in parts)
    note = f"It adds up each element's partial results, always in the same order. Their count is {counts}."
    return [*steps, KernelStep(kernel, bases, outputs, list(region.epilogue.scalars), region.fused, [note])]
