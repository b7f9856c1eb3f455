"""Lowers the end of a reduction, from the partial results that a GEMM has left or from a tensor in memory."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from matweld.codegen.expr import round_up
from matweld.codegen.launch import TensorLayout
from matweld.fusion.dtypes import DataType
from matweld.fusion.ir import Node
from matweld.fusion.partition.regions import ReductionRegion, Region
from matweld.fusion.softmax import ArgExtreme, Exponentials
from matweld.fusion.space import RESULT_ROLES, Space, Use, size_of
from matweld.lowering.elementwise import ROW, allocate, copied, readable, row_arguments, row_modes
from matweld.lowering.geometry import Placements, Strided, dense
from matweld.lowering.options import Options
from matweld.runtime.kernel import ElementwiseKernel
from matweld.runtime.steps import KernelStep, Placement, Step
from matweld.scheduler.arguments import Access, Argument, IndexAxis
from matweld.scheduler.elementwise.finish import FinishSignature, Sums
from matweld.scheduler.elementwise.kernels import RUN
from matweld.scheduler.elementwise.rebase import RebaseSignature
from matweld.scheduler.epilogue.reducers import FirstExtreme, OnlineSoftmax, Plain, Reducer

FEW_RESULTS = 64  # up to these, a softmax or an argmax gives each result a CTA


class PartialResults(NamedTuple):
    """`buffers` are the bands of any stored exponentials, and then one for each float of the `parts` of an element."""

    buffers: list[Placement]
    parts: int
    slab_columns: int

    def of(self, region: ReductionRegion) -> list[Placement]:
        """The buffers without the bands."""
        return self.buffers[bool(region.exponentials) :]


Partials = dict[ReductionRegion, PartialResults]


def reducer_of(region: ReductionRegion) -> Reducer:
    if isinstance(region.node, ArgExtreme):
        return FirstExtreme(region.node.largest)
    if region.is_softmax:
        return OnlineSoftmax(any(x.is_moment for x in region.sums), sum(len(x.args) > 2 for x in region.sums))
    return Sums(len(region.joined)) if region.joined else Plain(region.op)


def finish_steps(region: ReductionRegion, partials: Partials, placements: Placements, options: Options) -> list[Step]:
    steps: list[Step] = []
    factors, reducer = region.space.factors_of(*RESULT_ROLES), reducer_of(region)
    outputs = allocate(region, placements)
    if region.roles:  # a buffer holds its parts one after another, each in the natural layout
        buffers = [(x, partials[own].parts) for own in region.joined or [region] for x in partials[own].of(own)]
        sources = [(Strided("partial", x.base, dense(factors)), parts, size_of(factors)) for x, parts in buffers]
        what = "partial results for each element"
    else:
        sources, what = [_as_parts(region.node.args[0], placements, steps)], "elements"
    is_few = size_of(factors) <= FEW_RESULTS and not isinstance(reducer, Plain | Sums) and not options.batch_invariant
    kernel, bases = finishing_kernel(region, sources, reducer, is_few or not region.roles, placements, options, steps)
    note = f"It combines {sources[0][1]:,} {what}, always in the same order."
    steps.append(KernelStep(kernel, bases, outputs, list(region.epilogue.scalars), region.fused, [note]))
    if region.exponentials:
        steps.append(_rebase_step(region.exponentials, partials[region], placements, options))
    return steps


def finishing_kernel(
    region: Region,
    sources: Sequence[tuple[Strided, int, int]],
    reducer: Reducer,
    spreads: bool,
    placements: Placements,
    options: Options,
    steps: list[Step],
) -> tuple[ElementwiseKernel, list[Node]]:
    """The kernel and the tensors that it takes. Each source is a first part, with the count and the stride of all."""
    space, firsts = region.space, [first for first, _, _ in sources]
    reads = readable(region.epilogue, space, placements, steps)
    writes = [Strided.of(use, space, placements) for use in region.outputs]
    modes = row_modes(space.factors_of(*RESULT_ROLES), [*firsts, *reads, *writes])
    given, layouts = [], [x.matrix(modes) for x in (*reads, *writes)]
    for first, parts, stride in sources:
        x = first.matrix(modes)
        given.append(replace(x, shape=(parts, *x.shape[1:]), strides=(stride, *x.strides[1:])))
    access, axes = Access(given[0].dtype, inner=None, batch=tuple(range(len(modes) - 2))), (IndexAxis("parts"), ROW[1])
    names = reducer.names if isinstance(reducer, Plain | Sums) else [f"partial_{name}" for name in reducer.names]
    arguments = *(Argument(x, "partials", axes, access) for x in names), *row_arguments(layouts, len(reads), False)
    signature = FinishSignature(region.epilogue.maths, arguments, options.batch_invariant, reducer, spreads)
    kernel = ElementwiseKernel(signature, options.elementwise_target, [*given, *layouts])
    return kernel, [x.base for x in (*firsts, *reads, *writes)]


def _as_parts(node: Node, placements: Placements, steps: list[Step]) -> tuple[Strided, int, int]:
    """A tensor's first element, with the count and the stride of them all."""
    space = Space.elementwise(node.shape)
    tensor = Strided.of(Use(node, space.axes), space, placements)
    if not tensor.fits([factors := space.factors_of("m")]):
        tensor = copied(tensor, [factors], "its strides do not form a vector", steps)
    return replace(tensor, strides={}), math.prod(node.shape), tensor.folded(factors) or 0


def _rebase_step(node: Exponentials, own: PartialResults, placements: Placements, options: Options) -> KernelStep:
    (rows, columns), bands = node.args[0].shape, own.buffers[0]
    matrix = Placement(node, replace(placements[node].layout, shape=(rows, round_up(columns, RUN))))
    tensors, along = [matrix, bands], IndexAxis("rows")
    arguments = [
        Argument("exps", "output", (along, ROW[1]), Access(node.dtype, tma=True)),
        Argument("bands", "input", (IndexAxis("slabs"), along), Access(DataType.Float, inner=None)),
    ]
    for name, vector in zip(("maximum", "target"), (node.args[1], *node.args[3:]), strict=False):
        base, layout = placements[vector]
        tensors.append(Placement(base, TensorLayout(layout.dtype, (1, rows), (0, *layout.strides), layout.offset)))
        arguments.append(Argument(name, "input", (ROW[0], along), Access(layout.dtype, inner=None)))
    signature = RebaseSignature(tuple(arguments), own.slab_columns)
    kernel = ElementwiseKernel(signature, options.elementwise_target, [x.layout for x in tensors])
    note = (
        f"The GEMM before it has stored {node.name}, the exponentials of {node.args[0].name}, each slab relative to a"
        " band of the maximum so far. This scales the few slabs whose band is not that of their whole row."
    )
    return KernelStep(kernel, [x.base for x in tensors], [], [], [], [note])
