"""Turns a graph and its inputs' geometry into steps: kernels with their buffers, views, copies and PyTorch ops."""

import torch

from matweld.codegen.launch import ALIGNMENT, TensorLayout
from matweld.fusion.dtypes import DataType
from matweld.fusion.ir import Alias, Arrange, Graph, contiguous_strides
from matweld.fusion.partition.epilogue_heads import WIDEST_HEAD, WIDEST_MMA_SYNC_HEAD
from matweld.fusion.partition.regions import CombineRegion, GemmRegion, Leftover, ReductionRegion, RowPass, SumsRegion
from matweld.fusion.partition.segment import segment
from matweld.fusion.partition.siblings import with_siblings_together
from matweld.lowering.checks import gather_checks, gemm_checks
from matweld.lowering.combine import combine_steps
from matweld.lowering.elementwise import pointwise_steps
from matweld.lowering.finish import Partials, finish_steps
from matweld.lowering.gemm import Gemm
from matweld.lowering.geometry import Placements
from matweld.lowering.in_place import store_columns_in_place, store_in_place, without_idle_views
from matweld.lowering.joined import JoinedGemm, merged
from matweld.lowering.options import Options
from matweld.lowering.rows import RowPartials, row_steps, sums_steps
from matweld.lowering.tuned import Tuner, gemm_steps
from matweld.lowering.writes import with_writes
from matweld.runtime.steps import EmptyStep, GemmStep, Placement, Step, TorchStep, ViewStep


def lower(graph: Graph, inputs: Placements, options: Options, tuner: Tuner | None) -> list[Step]:
    placements = dict(inputs)
    steps: list[Step] = []
    partials: Partials = {}
    row_partials: RowPartials = {}
    widest_head = WIDEST_MMA_SYNC_HEAD if options.family == "Ampere" else WIDEST_HEAD
    segments = segment(graph, options.tf32, options.is_training, bool(options.params.swap_ab), widest_head)
    for work, *siblings in with_writes(with_siblings_together(segments, graph), graph, placements, steps):
        if isinstance(work, Leftover):
            steps.append(_leftover(work, placements, options.tf32))
        elif isinstance(work, GemmRegion):
            regions = [work, *(x for x in siblings if isinstance(x, GemmRegion))]
            steps += [step for region in regions for step in gemm_checks(region, placements)]
            gemms = [Gemm(region, placements, options) for region in regions]
            steps += gemm_steps(JoinedGemm(gemms) if siblings else gemms[0], partials, tuner)
        elif isinstance(work, CombineRegion):
            steps += gather_checks(work.gathers, placements) + combine_steps(work, placements, options)
        elif isinstance(work, ReductionRegion):
            steps += finish_steps(work, partials, placements, options)
        elif isinstance(work, RowPass):
            steps += row_steps(work, row_partials, placements, options)
        elif isinstance(work, SumsRegion):
            steps += sums_steps(work, row_partials, placements, options)
        else:
            steps += pointwise_steps(work, placements, options)
    steps = without_idle_views(store_in_place(steps, placements, graph), graph.outputs)
    steps = merged(store_columns_in_place(steps, graph.outputs))
    for step in steps:
        if isinstance(step, GemmStep):
            step.kernel._warn_of_conflicts()
    return steps


def _leftover(leftover: Leftover, placements: Placements, tf32: bool) -> Step:
    node, shape = leftover.node, leftover.node.shape
    placements[node] = Placement.contiguous(node)
    if 0 in shape:
        return EmptyStep(node, shape)
    if not isinstance(node, Alias) or node.args[0].is_scalar:
        return TorchStep(node, shape, leftover.reason, node.is_product and node.dtype is DataType.Float and not tf32)
    base, layout = placements[node.args[0]]
    is_row_major = isinstance(node, Arrange) and list(node.order) == sorted(node.order)
    if is_row_major and layout.strides == contiguous_strides(shape):
        placements[node] = placements[node.args[0]]
        return ViewStep(node, placements[node])
    operand = torch.empty_strided(layout.shape, layout.strides, dtype=node.dtype.value, device="meta")
    result = node.evaluate(node.dtype.value, operand)
    if result.untyped_storage() is not operand.untyped_storage():
        placements[node] = Placement(node, TensorLayout(node.dtype, shape, result.stride()))
        return TorchStep(node, shape, "it needs a copy of its operand")
    moved = int(result.storage_offset())
    misalignment = (layout.misalignment + moved * node.dtype.itemsize) % ALIGNMENT
    view = TensorLayout(node.dtype, shape, result.stride(), layout.offset + moved, misalignment)
    placements[node] = Placement(base, view)
    return ViewStep(node, placements[node])
