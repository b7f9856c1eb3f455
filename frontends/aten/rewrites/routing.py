"""Rules for the ops that route rows. They turn scatters into gathers, which need no atomics and no zero fill."""

import operator
from typing import Any

import torch
from torch import fx

from matweld.frontends.aten.graphs import example
from matweld.frontends.aten.queries import argument, aten, first, is_zero, same, shape, unreshaped, value
from matweld.frontends.aten.rewrites import indices
from matweld.frontends.aten.rewrites.editor import Editor
from matweld.frontends.aten.rewrites.gathers import RowGather, gather

FEW_KEYS = 4096  # PyTorch sorts up to this many in one CTA
_COMPARISONS = {
    aten.lt.Scalar: operator.lt,
    aten.le.Scalar: operator.le,
    aten.gt.Scalar: operator.gt,
    aten.ge.Scalar: operator.ge,
}


def drop_clamp(editor: Editor, node: fx.Node) -> fx.Node | None:
    """A clamp of integers that lie within its limits is those integers."""
    if node.target not in indices.CLAMPS or not indices.is_integer(node) or not (limits := indices.clamp_limits(node)):
        return None
    low, high = indices.bounds(first(node))
    return first(node) if limits[0] <= low and high <= limits[1] else None


def drop_mask(editor: Editor, node: fx.Node) -> fx.Node | None:
    """A selection whose condition is the same for all integers in their range is one of its arms."""
    arms: Any
    if node.target is aten.where.self:
        condition, *arms = node.args
    elif node.target is aten.masked_fill.Scalar:
        condition, arms = node.args[1], [None, node.args[0]]
    else:
        return None
    test = unreshaped(condition)  # type: ignore[arg-type]
    if test.target not in _COMPARISONS or not isinstance(test.args[1], int) or not indices.is_integer(first(test)):
        return None
    limits = torch.iinfo(value(first(test)).dtype)  # PyTorch casts the number to this dtype
    at_low, at_high = (_COMPARISONS[test.target](x, test.args[1]) for x in indices.bounds(first(test)))
    chosen = arms[0] if at_low else arms[1]
    is_decided = at_low == at_high and limits.min <= test.args[1] <= limits.max
    return chosen if is_decided and chosen and same(shape(chosen), shape(node)) else None


def narrow_keys(editor: Editor, node: fx.Node) -> fx.Node | None:
    """Sorts small integers as int16, since a radix sort makes a pass for each byte of its keys."""
    sort = indices.result_of(node, indices.SORTS, 0) or indices.result_of(node, indices.SORTS, 1)
    if sort is None or value(keys := first(sort)).dtype not in indices.INDEX_TYPES or value(keys).ndim != 1:
        return None
    if example(shape(keys)[0]) <= FEW_KEYS or not indices.fits(keys, torch.int16):
        return None
    narrow = editor.repeat(sort, lambda x: editor.cast(x, torch.int16))
    return editor.call(operator.getitem, narrow, node.args[1])


def invert_by_scatter(editor: Editor, node: fx.Node) -> fx.Node | None:
    """The order that sorts a permutation is its inverse."""
    sort = indices.result_of(node, indices.SORTS, 1)
    if sort is None or value(node).ndim != 1 or argument(sort, 2, "descending"):
        return None
    return indices.inverse(editor, first(sort)) if indices.is_permutation(first(sort)) else None


def scatter_to_gather(editor: Editor, node: fx.Node) -> fx.Node | None:
    """A scatter by a permutation is a gather by its inverse. A scatter-add by `permutation // k` also sums k rows."""
    if not (scattered := indices.as_scatter(node)):
        return None
    (base, index, values, adds), (count, *row) = scattered, shape(node)
    if indices.permutes(index, count):
        inverse = indices.inverse(editor, index)
        is_inverse = not row and indices.is_arange(values)
        total = inverse if is_inverse else gather(editor, editor.reshape(values, [-1, *row]), inverse)
    elif adds and (runs := indices.as_runs(index)) and same([runs.targets], [count]):
        rows = gather(editor, editor.reshape(values, [-1, *row]), indices.inverse(editor, runs.permutation))
        axes, summed = ([-1, count], 0) if runs.is_interleaved else ([count, -1], 1)
        total = editor.call(aten.sum.dim_IntList, editor.reshape(rows, [*axes, *row]), [summed])
    else:
        return None
    return (
        editor.call(aten.add.Tensor, base, editor.reshape(total, shape(node))) if adds and not is_zero(base) else total
    )


def move_gather(editor: Editor, node: fx.Node) -> fx.Node | None:
    """Moves a gather up to where it composes with another, or reads a tensor before it is repeated."""
    if not (gathered := indices.as_gather(node)):
        return None
    rows = RowGather(editor, gathered.rows, value(gathered.source).ndim - 1)
    if (moved := rows.moved(gathered.source)) and not rows.repeats_work(node):
        return moved
    return None if node.target is aten.index.Tensor else gather(editor, *gathered)


RULES = drop_clamp, drop_mask, invert_by_scatter, narrow_keys, scatter_to_gather, move_gather
