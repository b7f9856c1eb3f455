"""Small simulated launches that take a kernel through its whole protocol, whatever sizes it was compiled for."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from matweld.analysis.simulator.launch import simulate
from matweld.codegen.cuda import Source
from matweld.codegen.expr import ceil_div, lift, round_up
from matweld.codegen.ir import KernelIR
from matweld.codegen.launch import ALIGNMENT, TensorLayout
from matweld.fusion.ir import contiguous_strides
from matweld.scheduler.arguments import OUTPUT_AXES, Access, Argument, IndexAxis
from matweld.scheduler.elementwise.finish import FINISHING_WARPS
from matweld.scheduler.mainloop.grouped import TABLE_WORDS
from matweld.scheduler.mainloop.stream_k import fan_in
from matweld.scheduler.mainloop.tile_queue import queue_length
from matweld.scheduler.plan.kernel import Plan

RAGGED = 8  # elements short of whole tiles, which keeps every pitch aligned
RAGGED_BYTES = 16  # the same for 8-bit elements
FEW_HEADS = 3  # along each outer axis of a row pass


def check_protocol(plan: Plan, kernel: KernelIR, source: Source) -> None:
    """One cluster of a persistent kernel takes all the tiles, so each warp role comes round again."""
    one = kernel
    if plan.tile_scheduler.loops_over_tiles:
        one = replace(kernel, launch=replace(kernel.launch, grid=lift(kernel.launch.cluster)))
    signature = plan.signature
    owners = {
        signature.arguments[x]: part for part, own in zip(plan.parts, signature.positions, strict=True) for x in own
    }

    def run(kernel: KernelIR, sizes: dict[str, int], **order: Any) -> None:
        bounds = _bounds(plan, sizes)
        others = {"row": 1, "source rows": 8, "interleaved N": 2 * sizes["N"], "groups": 1, "cut": 1}
        others |= {"tiles": len(bounds), "words": TABLE_WORDS, "S": sizes["M"]}

        def extent(argument: Argument, axis: IndexAxis) -> int:
            if axis.of.isdigit():
                return int(axis.of)
            return others.get(axis.of) or owners.get(argument, plan).extent(axis, sizes[axis.of[0]])

        _simulate(kernel, source, signature.arguments, extent, signature.batch_rank, bounds, **order)

    for sizes in _sizes(plan):
        run(_cut(one, parts=1), sizes)
    if plan.tile_scheduler.shares_tiles:
        for ir, sizes, order in _shared_tiles(plan, kernel):
            run(ir, sizes, **order)
    if plan.has_tile_queue:
        # The second cluster starts when the first has taken all other tiles, and has gone round its queue.
        two = replace(kernel, launch=replace(kernel.launch, grid=lift(2 * plan.cluster)))
        *_, sizes = _sizes(plan)
        rows = (queue_length(plan) + 3) * plan.tile_rows * plan.cluster_m
        run(_cut(two, parts=1), sizes | {"M": rows}, resident=1)


def _bounds(plan: Plan, sizes: dict[str, int]) -> list[list[int]]:
    """The offsets or the table of tiles of one group. If rows are cut, those of the last tile lie past its end."""
    if (side := plan.signature.ragged_side) is None:
        return [[sizes["K"] - 1]]
    size, unit = sizes["MN"[side]], plan.cluster_extents[side]
    live = max(1, ceil_div(size, unit) - 1)
    end = min(size, live * unit)
    tiles = [[0, 0, end, 0] if first < end else [0, end, size, live] for first in range(0, size, unit)]
    return [[live, len(tiles), 0, 0], *tiles]


def _cut(kernel: KernelIR, **numbers: int) -> KernelIR:
    """The kernel with these numbers in the place of those that the host derives."""
    derived = tuple((var, lift(numbers.get(var.name, value))) for var, value in kernel.launch.derived)
    return replace(kernel, launch=replace(kernel.launch, derived=derived))


def _shared_tiles(plan: Plan, kernel: KernelIR) -> Iterator[tuple[KernelIR, dict[str, int], dict[str, Any]]]:
    """First three clusters run together, over a whole tile and one whose parts take two levels of the tree. Then two
    clusters share a tile, and each starts only when the other has ended, in either order."""
    sizes = next(_sizes(plan))
    for tiles, parts, clusters, order in (
        (2, fan_in(plan) + 2, 3, {"resident": 3}),
        (1, 2, 2, {"resident": 1}),
        (1, 3, 2, {"resident": 1, "backwards": True}),
    ):
        launch = replace(kernel.launch, grid=lift(clusters * plan.cluster))
        own = {"M": tiles * plan.tile_rows * plan.cluster_m, "K": (parts + 1) * plan.tile_k}
        yield _cut(replace(kernel, launch=launch), cut_tiles=1, parts=parts), sizes | own, order


def check_elementwise(arguments: Sequence[Argument], kernel: KernelIR, source: Source) -> None:
    """The columns end inside a warp, and a reduction's parts go round the warps more than once."""
    sizes = {"row": 1, "parts": FINISHING_WARPS + 1, "columns": 32 + RAGGED, "padded columns": 32 + RAGGED_BYTES}
    sizes |= {"slabs": 32 + RAGGED, "rows": 3, "groups": 33, "cut": 1, "tiles": 2, "words": TABLE_WORDS}
    _simulate(kernel, source, arguments, lambda _, x: sizes[x.of], max(len(x.access.batch) for x in arguments))


def check_row_pass(
    arguments: Sequence[Argument], kernel: KernelIR, source: Source, layouts: Sequence[TensorLayout]
) -> None:
    """The width of its heads is a part of its code, so only their number shrinks."""
    layouts = list(map(_with_few_heads, layouts))
    simulate(kernel, source, layouts, _blank_inputs(arguments, layouts))


def _with_few_heads(layout: TensorLayout) -> TensorLayout:
    """It has a partial result for each head, which is enough."""
    _, width, *outer = layout.shape
    sizes = FEW_HEADS ** len(outer), *[FEW_HEADS] * len(outer)
    part, *strides = (x * round_up(width, ALIGNMENT) for x in contiguous_strides(sizes))
    return replace(layout, shape=(sizes[0], width, *sizes[1:]), strides=(part, 1, *strides), offset=0, misalignment=0)


def _blank_inputs(arguments: Sequence[Argument], layouts: Sequence[TensorLayout]) -> list[Any]:
    """Zeros for each tensor, and then 1.0 for each scalar."""
    tensors = [torch.zeros(x.span * x.dtype.itemsize, dtype=torch.uint8).view(x.dtype.value) for x in layouts]
    return [*tensors, *[1.0] * (len(arguments) - len(tensors))]


def _sizes(plan: Plan) -> Iterator[dict[str, int]]:
    """First K wraps the pipeline within a tile. Then it is one step, so that the loads run whole tiles ahead."""
    tiles = 3 if plan.has_tile_loop else 1  # odd, so that ping-pong's warpgroups end unevenly
    n = max(RAGGED, plan.tile_columns * plan.cluster_n - RAGGED)
    short = RAGGED_BYTES if plan.a.itemsize == 1 else RAGGED
    for count, steps in ((tiles, plan.split_k * (plan.stages + 1)), (tiles + plan.pingpong, 1)):
        m = count * plan.tile_rows * plan.cluster_m - short
        yield {
            "M": m,
            "N": n if plan.signature.ragged_side != 1 else n + plan.cluster_extents[1],
            "K": max(short, steps * plan.tile_k - short),
        }


def _simulate(
    kernel: KernelIR,
    source: Source,
    arguments: Sequence[Argument],
    extent: Callable[[Argument, IndexAxis], int],
    batch_rank: int,
    bounds: Sequence[Sequence[int]] = (),
    **order: Any,
) -> None:
    """The tensors are zeros but for a grouped product's `bounds`, with one matrix along each batch axis."""
    shapes = {x: [extent(x, axis) for axis in x.axes] for x in arguments if x.role != "scalar"}
    heads = {x: ceil_div(extent(x, OUTPUT_AXES[1]), x.access.period) for x in shapes if x.access.period}
    layouts = [_layout(x.access, *shape, batch_rank=batch_rank, heads=heads.get(x, 1)) for x, shape in shapes.items()]
    inputs = _blank_inputs(arguments, layouts)
    for argument, tensor in zip(arguments, inputs, strict=True):
        if bounds and argument.role in ("offsets", "tile table"):
            tensor[:] = torch.tensor(bounds).flatten()
    simulate(kernel, source, layouts, inputs, **order)


def _layout(access: Access, *shape: int, batch_rank: int, heads: int) -> TensorLayout:
    """An unflattened tensor has room for its `heads` along every outer axis, since those all have one stride."""
    unit = ALIGNMENT // access.dtype.itemsize if access.tma or access.whole_units or access.is_unflattened else 1
    rows, columns = (round_up(size, unit) for size in shape)
    rank = max([batch_rank, *(axis + 1 for axis in access.batch)])  # a scattered store has more axes than the batch
    outer = [heads] * (batch_rank + 2) if access.is_unflattened else [1] * rank
    strides = {"row": (0, 1), "column": (1, 0), "whole": (1, rows) if access.inner == 0 else (columns, 1)}[access.kind]
    return TensorLayout(access.dtype, (*shape, *outer), (*strides, *[rows * columns] * len(outer)))
