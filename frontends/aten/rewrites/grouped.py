"""Rules that make grouped products, and that leave a plain gather as a product's operand."""

import math
import operator
from typing import Any

import torch
from torch import fx

from matweld.frontends.aten.graphs import example, matmul
from matweld.frontends.aten.grouped_checks import grouped_mm
from matweld.frontends.aten.rewrites import indices
from matweld.frontends.aten.rewrites.editor import (
    HALVES,
    Editor,
    Size,
    argument,
    aten,
    first,
    is_cast,
    is_one,
    is_pointwise,
    is_tensor,
    is_view,
    is_zero,
    readers,
    same,
    shape,
    unreshaped,
    untransposed,
    value,
)
from matweld.frontends.aten.rewrites.gathers import gather

GROUPED = aten._grouped_mm.default, grouped_mm
_MAY_COPY = aten.clone.default, aten.reshape.default
ONES = 8  # the columns of ones that add up a group's rows: the 16 bytes that TMA needs of a pitch
MAX_GROUPS = 1024  # a larger table has more rows than a batch reads, and a grouped product visits every group


def offsets_of(node: fx.Node) -> fx.Node | None:
    """The offsets of a grouped product whose first operand is one matrix."""
    is_grouped = node.target in GROUPED and value(first(node)).ndim == 2
    return argument(node, 2, "offs") if is_grouped and value(node).dtype is value(first(node)).dtype else None


def row_operands(product: fx.Node) -> list[fx.Node]:
    """The matrices whose rows a grouped product cuts into groups, behind their transposes."""
    if offsets_of(product) is None:
        return []
    (a, a_is_transposed), (b, b_is_transposed) = map(untransposed, list[Any](product.args[:2]))
    if value(b).ndim == 3:
        return [] if a_is_transposed else [a]
    return [a, b] if a_is_transposed and not b_is_transposed else []


def with_row_operands(editor: Editor, product: fx.Node, operands: list[fx.Node]) -> fx.Node:
    pair = (operands[0], product.args[1]) if len(operands) == 1 else (editor.transpose(operands[0]), operands[1])
    return editor.call(grouped_mm, *pair, offsets_of(product))


def _grouping(editor: Editor, ids: fx.Node, groups: Size) -> tuple[fx.Node, fx.Node]:
    """The order that sorts the rows by their ids, and the groups' offsets. A negative id counts from the end."""
    if not indices.is_within(ids, groups):
        ids = gather(editor, editor.arange(groups), ids)  # which also checks them
    if indices.ascending_sort(ids):
        keys, order = ids, editor.arange(shape(ids)[0])
    else:
        sort = editor.call(aten.sort.stable, editor.cast(ids, torch.int32), stable=True)
        keys, order = (editor.call(operator.getitem, sort, position) for position in (0, 1))
    return order, _at_most(editor, keys, groups)


def _at_most(editor: Editor, keys: fx.Node, count: Size) -> fx.Node:
    """For each number from 0 below `count`, how many of the sorted keys are no greater."""
    keys = indices.original(keys)
    numbers = editor.arange(count, value(keys).dtype)
    return editor.call(aten.searchsorted.Tensor, keys, numbers, out_int32=True, right=True)


def _as_running_count(offsets: fx.Node) -> tuple[fx.Node, int] | None:
    """For the cumulative sum of a histogram of sorted integers, with a bin for each from 0: those, and the bins."""
    if offsets.target is not aten.cumsum.default or (histogram := first(offsets)).target is not aten.histc.default:
        return None
    keys, bins = first(histogram), argument(histogram, 1, "bins")
    limits = argument(histogram, 2, "min"), argument(histogram, 3, "max")
    if is_cast(keys) and value(keys).dtype in (torch.float32, torch.float64):
        keys = first(keys)
    # With no more bins than this, the histogram's arithmetic in float32 puts every integer into its own.
    is_exact = isinstance(bins, int) and 1 < bins <= MAX_GROUPS and limits == (0, bins - 1)
    return (keys, bins) if is_exact and indices.is_integer(keys) and indices.ascending_sort(keys) else None


def search_offsets(editor: Editor, node: fx.Node) -> fx.Node | None:
    """Sorted keys are counted by binary search. In a histogram, all threads of a CTA would contend for one bin."""
    if not (counted := _as_running_count(node)) or value(node).dtype not in indices.INDEX_TYPES:
        return None
    keys, bins = indices.original(counted[0]), counted[1]
    ends = _at_most(editor, keys, bins)
    if indices.bounds(keys)[0] >= 0:
        return ends
    negative = editor.call(aten.searchsorted.Tensor, keys, editor.full([bins], 0, value(keys).dtype), out_int32=True)
    return editor.call(aten.sub.Tensor, ends, negative)


def group_batches(editor: Editor, node: fx.Node) -> fx.Node | None:
    """A batched product of single rows with `weights[ids]` is a grouped product of the rows, sorted by their ids."""
    if node.target not in (aten.bmm.default, matmul) or value(node).dtype not in HALVES:
        return None
    a, b = list[Any](node.args)
    for x, chosen, k_axis in ((a, b, -2), (b, a, -1)):  # K of the weights, and the one row or column of x
        if min(value(a).ndim, value(b).ndim) < 3 or not is_one(shape(x)[k_axis]):
            continue
        if not same(shape(chosen)[:-2], shape(node)[:-2]) or not (
            found := _chosen_weights(editor, chosen, k_axis, node)
        ):
            continue
        (weights, ids), (groups, k, _) = found, shape(found.source)
        order, offsets = _grouping(editor, editor.reshape(ids, [-1]), groups)
        if not same(shape(x)[:-2], shape(node)[:-2]):
            x = editor.call(aten.expand.default, x, [*map(editor.size, shape(node)[:-2]), -1, -1])
        rows = editor.reshape(x, [-1, k])
        if not same(shape(rows)[:1], shape(order)):  # each row meets several matrices, which lie side by side
            each = editor.size(shape(order)[0] // shape(rows)[0])
            rows = editor.reshape(
                editor.call(aten.expand.default, editor.reshape(rows, [-1, 1, k]), [-1, each, -1]), [-1, k]
            )
        product = editor.call(grouped_mm, gather(editor, rows, order), weights, offsets)
        return gather(editor, product, indices.inverse(editor, order))
    return None


def _chosen_weights(editor: Editor, operand: fx.Node, k_axis: int, product: fx.Node) -> indices.Gathered | None:
    """The weights as `[G, K, N]` and the ids, if the operand is a view of `weights[ids]` that nothing else reads.

    The strides tell which view it is: it must keep the matrices in their order, one or several to a batch.
    """
    base = operand
    while is_view(base) and base.target not in _MAY_COPY and same([value(base).numel()], [value(first(base)).numel()]):
        base = first(base)
    gathered = indices.as_gather(base)
    if not gathered or value(gathered.source).ndim != 3 or readers(base, is_view) != [product]:
        return None
    if example(shape(gathered.source)[0]) > MAX_GROUPS or any(map(is_one, shape(base)[-2:])):
        return None
    own, whole = value(operand), value(base)
    if not _is_batch_dense(own) or not _is_batch_dense(whole):
        return None
    for axis in (-2, -1):
        has_k = same([own.shape[k_axis], own.stride(k_axis)], [whole.shape[axis], whole.stride(axis)])
        if has_k and same([own.stride(-3 - k_axis)], [whole.stride(-3 - axis)]):
            is_whole = same([own.shape[-3 - k_axis] % whole.shape[-3 - axis]], [0])
            weights = gathered.source if axis == -2 else editor.transpose(gathered.source)
            return gathered._replace(source=weights) if is_whole else None
    return None


def _is_batch_dense(x: torch.Tensor) -> bool:
    """Whether the matrices lie one after another in the order of their batch axes."""
    strides = (math.prod(x.shape[axis + 1 :]) for axis in range(x.ndim - 2))
    return all(is_one(x.shape[axis]) or same([x.stride(axis)], [stride]) for axis, stride in enumerate(strides))


def sum_by_groups(editor: Editor, node: fx.Node) -> fx.Node | None:
    """A scatter-add by sorted ids, such as the gradient of `bias[expert_of_row]`, is ones times each group's rows."""
    scattered = indices.as_scatter(node)
    if not scattered or not scattered.adds or not is_zero(scattered.base) or value(scattered.values).ndim != 2:
        return None
    ids = unclamped = scattered.rows
    while unclamped.target in indices.CLAMPS:
        unclamped = first(unclamped)
    if value(node).ndim != 2 or not indices.ascending_sort(unclamped):
        return None
    if value(node).dtype not in HALVES or example(shape(node)[0]) > MAX_GROUPS:
        return None
    order, offsets = _grouping(editor, ids, shape(node)[0])
    rows, ones = gather(editor, scattered.values, order), editor.full([shape(ids)[0], ONES], 1, value(node).dtype)
    return editor.call(aten.select.int, editor.call(grouped_mm, editor.transpose(ones), rows, offsets), 1, 0)


def as_row_mask(node: fx.Node) -> tuple[fx.Node, fx.Node] | None:
    """For a matrix some of whose rows are set to zero: the column that is true for those, and the matrix before."""
    parts: Any
    if node.target is aten.where.self:
        parts = node.args
    elif node.target is aten.masked_fill.Scalar:
        parts = node.args[1], node.args[2], node.args[0]
    else:
        return None
    mask, fill, matrix = parts
    is_of_rows = value(node).ndim == 2 and same(shape(mask), (shape(node)[0], 1)) and same(shape(matrix), shape(node))
    return (mask, matrix) if is_of_rows and is_zero(fill) and value(matrix).dtype is value(node).dtype else None


def _is_past_offsets(mask: fx.Node, offsets: fx.Node) -> bool:
    """Whether the mask is `keys >= n` of sorted keys, and the offsets add up a histogram of only smaller keys."""
    test, counted = unreshaped(mask), _as_running_count(first(offsets) if is_cast(offsets) else offsets)
    if (
        test.target is not aten.ge.Scalar
        or not counted
        or indices.original(first(test)) is not indices.original(counted[0])
    ):
        return False
    limit = test.args[1]
    return isinstance(limit, int) and counted[1] <= limit <= torch.iinfo(value(first(test)).dtype).max


def unmask_operands(editor: Editor, node: fx.Node) -> fx.Node | None:
    """A grouped product reads no row past its last offset, so a mask of those rows does nothing."""
    operands, offsets = row_operands(node), offsets_of(node)
    masks = map(as_row_mask, operands)
    plain = [
        mask[1] if offsets and mask and _is_past_offsets(mask[0], offsets) else operand
        for operand, mask in zip(operands, masks, strict=True)
    ]
    return None if plain == operands else with_row_operands(editor, node, plain)


def gather_last(editor: Editor, node: fx.Node) -> fx.Node | None:
    """A pointwise op between a gather and a grouped product goes before the gather, if that has fewer rows."""
    if not is_pointwise(node) or not any(node in row_operands(reader) for reader in readers(node, is_view)):
        return None
    varying = [x for x in node.all_input_nodes if is_tensor(x) and value(x).ndim == 2 and not is_one(shape(x)[0])]
    found = {x: gathered for x in varying if (gathered := indices.as_gather(x))}
    if not varying or len(found) < len(varying):
        return None
    source, index = found[varying[0]]
    if value(index).ndim != 1 or example(shape(source)[0] > shape(index)[0]):
        return None
    if any(x.rows is not index or not same(shape(x.source)[:1], shape(source)[:1]) for x in found.values()):
        return None
    return gather(editor, editor.repeat(node, lambda x: found[x].source if x in found else x), index)


RULES = group_batches, sum_by_groups, unmask_operands, gather_last
