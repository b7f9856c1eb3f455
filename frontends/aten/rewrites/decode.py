"""Turns a batched product of single rows with `weights[ids]`, which copies matrices, into a grouped product."""

import math
from typing import Any

import torch
from torch import fx

from matweld.frontends.aten.graphs import example, matmul
from matweld.frontends.aten.grouped_checks import grouped_mm
from matweld.frontends.aten.queries import (
    HALVES,
    PERMUTES,
    Size,
    aten,
    first,
    is_one,
    is_reshape,
    is_view,
    readers,
    same,
    shape,
    value,
)
from matweld.frontends.aten.rewrites import indices
from matweld.frontends.aten.rewrites.editor import Editor
from matweld.frontends.aten.rewrites.gathers import gather
from matweld.frontends.aten.rewrites.offsets import MAX_GROUPS, order_and_offsets

_MAY_COPY = aten.clone.default, aten.reshape.default


def group_batches(editor: Editor, node: fx.Node) -> fx.Node | None:
    """The rows are sorted by their ids before the product, and its results are put back after it."""
    if node.target not in (aten.bmm.default, matmul) or value(node).dtype not in HALVES:
        return None
    (a, b), batch = list[Any](node.args), shape(node)[:-2]
    if min(value(a).ndim, value(b).ndim) < 3:
        return None
    for x, chosen, k_axis in ((a, b, -2), (b, a, -1)):  # at that axis the weights have K, and x has its one row
        found = _chosen_weights(editor, chosen, k_axis, node) if is_one(shape(x)[k_axis]) else None
        if found and same(shape(chosen)[:-2], batch):
            (weights, ids), (groups, k, _) = found, shape(found.source)
            order, offsets = order_and_offsets(editor, editor.reshape(ids, [-1]), groups)
            rows = gather(editor, _row_for_each_id(editor, x, batch, k, ids), order)
            return gather(editor, editor.call(grouped_mm, rows, weights, offsets), indices.inverse(editor, order))
    return None


def _row_for_each_id(editor: Editor, x: fx.Node, batch: tuple[Size, ...], k: Size, ids: fx.Node) -> fx.Node:
    """Repeats a row that is broadcast along the batch, or that meets several matrices which lie side by side."""
    if not same(shape(x)[:-2], batch):
        x = editor.call(aten.expand.default, x, [*map(editor.size, batch), -1, -1])
    x = editor.reshape(x, [-1, 1, k])
    _, matrices = shape(editor.reshape(ids, [shape(x)[0], -1]))
    return editor.reshape(editor.call(aten.expand.default, x, [-1, editor.size(matrices), -1]), [-1, k])


def _chosen_weights(editor: Editor, operand: fx.Node, k_axis: int, product: fx.Node) -> indices.Gathered | None:
    """The weights as `[G, K, N]` and the ids, if the operand is a view of `weights[ids]` that nothing else reads.

    The strides tell which view it is: it must keep the matrices in their order, one or several to a batch.
    """
    base = operand
    while base.target in PERMUTES or (is_reshape(base) and base.target not in _MAY_COPY):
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
