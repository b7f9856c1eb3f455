"""Lowers the store of an output that lies in an input, where indices pick its rows or its strides form no matrix."""

import itertools
from dataclasses import replace
from typing import TYPE_CHECKING

from matweld.codegen.launch import TensorLayout
from matweld.fusion.space import Index, SubAxis, size_of
from matweld.lowering.arguments import Arguments
from matweld.lowering.destinations import Destination, index_strides
from matweld.lowering.geometry import access_of, runs
from matweld.lowering.heads import unflattened
from matweld.scheduler.arguments import OUTPUT_AXES, Access, IndexAxis
from matweld.scheduler.epilogue.scatter import GROUP, ScatteredStore

if TYPE_CHECKING:
    from matweld.lowering.gemm import Gemm


def scattered_store(gemm: "Gemm", number: int, coordinates: list[Index], arguments: Arguments) -> ScatteredStore | None:
    """The visitor of the output with this number, unless an ordinary store takes it.

    `coordinates` are the kernel's M and N, and then the batch's axes.
    """
    use, tensor = gemm.region.outputs[number], gemm.writes[number]
    own = gemm.placements[use.node].layout
    if not isinstance(own, Destination):
        return None
    is_unflattened = gemm.heads.are_used and unflattened(tensor, coordinates, gemm.options.uses_tma)
    if not own.write.indexing and (tensor.fits(coordinates) or is_unflattened):
        return None
    indices, how = index_strides(own.write, use, gemm.region.space, gemm.placements), own.write.indexing
    picked = {SubAxis(-1 - x, 1, own.part.shape[x]): own.part.strides[x] for x in (how.axes if how else ())}
    tensor = replace(tensor, strides=tensor.strides | picked)
    # The tensors get an axis for each mode of a coordinate, and the innermost modes of M and N come first.
    nested = [runs(factors, [tensor, *indices]) or [()] for factors in coordinates]
    rest = [*nested[0][:-1], *nested[1][:-1], *itertools.chain(*nested[2:])]
    modes: list[Index] = [nested[0][-1], nested[1][-1], *rest, *((x,) for x in picked)]
    numbers = itertools.count(2)
    axes = [(*(next(numbers) for _ in each[:-1]), i if i < 2 else next(numbers)) for i, each in enumerate(nested)]

    taken = []
    for i, index in enumerate(indices):
        placement, is_along_n = index.placed(modes), index.varies(coordinates[1])
        access = replace(_access(placement.layout), kind="row" if is_along_n else "column", inner=None, pairs=False)
        along = (IndexAxis("row"), OUTPUT_AXES[1]) if is_along_n else (OUTPUT_AXES[0], IndexAxis("row"))
        taken.append(arguments.add(f"out{number}_index{i}", "index", along, placement, access))
    is_cut_evenly = len(nested[1]) == 1 or size_of(modes[1]) % GROUP == 0
    in_groups = is_cut_evenly and all(x.access.kind == "column" for x in taken)
    placement = tensor.placed(modes)
    access = _access(placement.layout)
    access = replace(access, pairs=access.pairs and in_groups, batch=tuple(range(len(modes) - 2)))
    rows, _, *others = placement.layout.strides
    is_aligned = not tensor.misalignment and not any(x % GROUP for x in (size_of(modes[1]), rows, *others))
    access = replace(access, whole_units=access.pairs and is_aligned and tensor.dtype.itemsize == 2)
    taken.append(arguments.add(f"out{number}", "result", OUTPUT_AXES, placement, access))
    return ScatteredStore(tuple(taken), tuple(axes), in_groups, not how or how.wraps)


def _access(layout: TensorLayout) -> Access:
    """The rows count as a matrix's even where an index picks them, and so they have no stride."""
    rows, columns, *others = layout.strides
    matrix = replace(layout, strides=(rows or 2, columns or 2, *others))
    return replace(access_of(matrix), tma=False)
