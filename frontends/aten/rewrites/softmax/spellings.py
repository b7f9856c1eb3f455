"""Brings the spellings of a loss or a search after a product into the few ops that a head is read in."""

import operator
from collections.abc import Collection
from typing import Any

import torch
from torch import fx

from matweld.frontends.aten.queries import aten, dependents, first, shape, unreshaped, value
from matweld.frontends.aten.rewrites.editor import Editor
from matweld.frontends.aten.rewrites.softmax.head import Head, alike, axes_of, product_before
from matweld.frontends.aten.rules.softmax import EXACT_COLUMNS

_NLL = aten.nll_loss_forward.default, aten.nll_loss2d_forward.default
_NLL_GRADIENTS = aten.nll_loss_backward.default, aten.nll_loss2d_backward.default
_EXTREMES = {
    aten.max.dim: (aten.amax.default, aten.argmax.default),
    aten.min.dim: (aten.amin.default, aten.argmin.default),
}
SPELLED = *_NLL, *_EXTREMES
_NONE, _MEAN = 0, 1  # ATen's reductions


def split_extreme(editor: Editor, node: fx.Node) -> fx.Node | None:
    """`max` with indices is `amax` and `argmax`."""
    if node.target is not operator.getitem or (both := first(node)).target not in _EXTREMES:
        return None
    x, dim, *keepdim = both.args
    if not product_before(first(both)) or not value(x).is_floating_point():
        return None
    values, indices = _EXTREMES[both.target]
    return editor.call(indices, x, dim, *keepdim) if node.args[1] else editor.call(values, x, [dim], *keepdim)


class _Nll:
    """The parts of a negative log-likelihood. Each has the shape of the log-probabilities, with one class."""

    def __init__(self, editor: Editor, x: fx.Node, target: fx.Node, weight: fx.Node | None, ignored: Any) -> None:
        self.editor, call, ignored = (
            editor,
            editor.call,
            int(value(ignored) if isinstance(ignored, fx.Node) else ignored),
        )
        self.axis = min(1, value(x).ndim - 1)
        target = call(aten.unsqueeze.default, target, self.axis)
        self.index = call(
            aten.where.self, call(aten.ne.Scalar, target, ignored), target, editor.full([], 0, torch.int64)
        )
        compared = (
            editor.cast(target, torch.float32) if abs(ignored) < EXACT_COLUMNS else target
        )  # which a kernel reads
        self.counts = call(aten.ne.Scalar, compared, ignored)
        self.weight = weight and editor.cast(
            editor.reshape(call(aten.gather.default, weight, 0, editor.reshape(self.index, [-1])), shape(target)),
            torch.float32,
        )

    def weighted(self, x: fx.Node) -> fx.Node:
        """`-x` times the weight of each row's class, and zero for an ignored row."""
        x = self.editor.call(aten.neg.default, self.editor.cast(x, torch.float32))
        return self.editor.masked(self.counts, self.editor.call(aten.mul.Tensor, x, self.weight) if self.weight else x)

    def total_weight(self) -> fx.Node:
        each = (
            self.editor.masked(self.counts, self.weight)
            if self.weight
            else self.editor.cast(self.counts, torch.float32)
        )
        return self.editor.call(aten.sum.default, each)


def _is_in_head(x: fx.Node, target: fx.Node) -> bool:
    return product_before(x) is not None and value(target).dtype is torch.int64


def expand_nll(editor: Editor, node: fx.Node) -> fx.Node | None:
    if node.target is not operator.getitem or first(node).target not in _NLL:
        return None
    x, target, weight, reduction, ignored = list[Any](first(node).args)
    if not _is_in_head(x, target):
        return None
    own = _Nll(editor, x, target, weight, ignored)
    if node.args[1]:
        return own.total_weight()
    each = own.weighted(editor.call(aten.gather.default, x, own.axis, own.index))
    if reduction == _NONE:
        return each
    total = editor.call(aten.sum.default, each)
    return editor.call(aten.div.Tensor, total, own.total_weight()) if reduction == _MEAN else total


def expand_nll_gradient(editor: Editor, node: fx.Node) -> fx.Node | None:
    if node.target not in _NLL_GRADIENTS:
        return None
    gradient, x, target, weight, reduction, ignored, _ = list[Any](node.args)
    if not _is_in_head(x, target):
        return None
    own, gradient = _Nll(editor, x, target, weight, ignored), editor.cast(gradient, torch.float32)
    if reduction == _NONE:
        gradient = editor.reshape(gradient, shape(own.index))
    elif reduction == _MEAN:
        gradient = editor.call(aten.div.Tensor, gradient, own.total_weight())
    each = editor.cast(own.weighted(gradient), value(x).dtype)
    return editor.call(aten.scatter.src, editor.full(shape(x), 0, value(x).dtype), own.axis, own.index, each)


RULES = split_extreme, expand_nll, expand_nll_gradient


def detach_sizes(editor: Editor, product: fx.Node) -> None:
    """Reads sizes off other tensors than the product's, which may never exist."""
    graph = editor.graph
    for size in graph.find_nodes(op="call_function", target=aten.sym_size.int):
        if size in (following := dependents(graph, [product])) and isinstance(value(size), torch.SymInt):
            editor.move_to(first(size))
            if isinstance(new := editor.size(value(size), following), fx.Node):
                editor.substitute(size, new)


def guard_lookups(editor: Editor, targets: Collection[fx.Node], head: Head) -> None:
    """Clamps the index where a target looks up its class's weight. A wrong one then gives a NaN, and no assertion."""
    of_targets = dependents(editor.graph, targets)
    for node in editor.graph.find_nodes(op="call_function", target=aten.gather.default):
        table, _, index = list[Any](node.args)[:3]
        while table.target is aten.expand.default:
            table = first(table)
        is_of_classes = alike(shape(unreshaped(table)), [head.columns]) and alike(
            [shape(first(node))[axes_of(node)[0]]], [head.columns]
        )
        if is_of_classes and (index in of_targets or unreshaped(index) in of_targets) and node.users:
            editor.move_to(node)
            columns = editor.size(head.columns, head.dependent)
            last = columns - 1 if isinstance(columns, int) else editor.call(operator.sub, columns, 1)
            node.update_arg(2, editor.call(aten.clamp_max.default, editor.call(aten.clamp_min.default, index, 0), last))
