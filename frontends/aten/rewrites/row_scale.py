"""Moves a scale of the rows across the gradients of a grouped product.

For `y = (a @ W) * s` and its gradient `g`, autograd computes `(g * s) @ W.T`, `a.T @ (g * s)` and
`(g * (a @ W)).sum(1)`. With `d = g @ W.T` these are `d * s`, `(a * s).T @ g` and `(d * a).sum(1)`. So `g`, which is
often a gather, goes into both products as it is, `a @ W` need not be saved, and the rest is the epilogue of `d`.
"""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from matweld.frontends.aten.graphs import example
from matweld.frontends.aten.queries import (
    argument,
    aten,
    exact_values,
    first,
    gradients,
    is_cast,
    is_reshape,
    is_tensor,
    is_view,
    is_widening,
    readers,
    same,
    shape,
    unreshaped,
    untransposed,
    value,
)
from matweld.frontends.aten.rewrites import indices
from matweld.frontends.aten.rewrites.editor import Editor
from matweld.frontends.aten.rewrites.gathers import RowGather, gather
from matweld.frontends.aten.rewrites.grouped import as_row_mask, offsets_of, row_operands, with_row_operands


class RowScaleMover:
    """Only bfloat16 is moved, since `a * s` and `d` could leave float16's range where autograd's values do not."""

    def __init__(self, graph: fx.Graph, operands_of: Callable[[fx.Node], list[fx.Node]]) -> None:
        self.graph, self.operands_of = graph, operands_of
        self._is_free: dict[fx.Node, bool] = {}  # whether a node may be rounded otherwise than in eager

    def move(self, editor: Editor, node: fx.Node) -> fx.Node | None:
        """Rewrites the grouped products that read the node, if that is `g * s`. The node itself is not replaced."""
        if node.target is not aten.mul.Tensor and not is_cast(node):
            return None
        products = [x for x in dict.fromkeys(readers(node, is_view)) if row_operands(x).count(node) == 1]
        of_data = [x for x in products if value(x).ndim == 2]
        if not products or len(of_data) > 1 or not (factors := _factors(node)):
            return None
        g, scale = factors
        if not self._may_round_otherwise(products):
            return None
        data = _DataGradient(editor, of_data[0], g, scale) if of_data else None
        dots = data.row_dots() if data else {}
        if not (dots or indices.as_gather(g)) or not self._may_round_otherwise([*dots]):
            return None
        for old, new in dots.items():
            editor.replace(old, new)
        for product in products:
            operands = row_operands(product)
            if data and product in of_data:
                editor.replace(product, _scaled(editor, data.unscaled, data.scale))
                continue
            (a,) = (x for x in operands if x is not node)
            if data and offsets_of(product) is data.offsets and same(shape(a), shape(data.unscaled)):
                scaled = data.in_epilogue(_scaled(editor, a, data.scale))
            elif example(shape(a)[1] <= shape(g)[1]):
                scaled = _scaled(editor, a, scale)
            else:
                continue
            editor.replace(product, with_row_operands(editor, product, [g if x is node else scaled for x in operands]))
        return None

    def _may_round_otherwise(self, nodes: list[fx.Node]) -> bool:
        """Whether the nodes are gradients that lead to no discontinuous op."""
        if not all(node in self._is_free for node in nodes):
            exact = exact_values(self.graph, self.operands_of)
            self._is_free = dict.fromkeys(self.graph.nodes, False) | dict.fromkeys(gradients(self.graph) - exact, True)
        return all(self._is_free[node] for node in nodes)


class _DataGradient:
    """The product `(g * s) @ W.T`, and what can be had from `unscaled`, which is `g @ W.T`.

    That is zero past the last offset, where `s` and `a` may hold anything. So whatever multiplies it there is masked.
    """

    def __init__(self, editor: Editor, product: fx.Node, g: fx.Node, scale: fx.Node) -> None:
        self.editor, self.g = editor, g
        self.offsets: fx.Node = argument(product, 2, "offs")
        self.unscaled = with_row_operands(editor, product, [g])
        self.weights, self.is_transposed = untransposed(list[Any](product.args)[1])
        last = editor.call(aten.slice.Tensor, self.offsets, 0, -1)
        rows = editor.reshape(editor.arange(shape(g)[0], torch.int32), [-1, 1])
        self.in_a_group = editor.call(aten.lt.Tensor, rows, last)
        self.scale = editor.masked(self.in_a_group, scale)

    def in_epilogue(self, x: fx.Node) -> fx.Node:
        """`x`, with zeros past the last offset. They are taken from the product, whose kernel then stores this too."""
        return self.editor.call(aten.where.self, self.in_a_group, x, self.unscaled)

    def row_dots(self) -> dict[fx.Node, fx.Node]:
        """Each sum that is the dot products of the rows of `g` and `a @ W`, with what can replace it."""
        forward = [x for x in self.offsets.users if self._is_forward(x)]
        derived, pending = set(forward), forward
        while pending:
            found = [x for x in pending.pop().users if x not in derived and _keeps_rows(x)]
            derived.update(found)
            pending += found
        dots: dict[fx.Node, fx.Node] = {}
        for y in sorted(derived):
            for terms in [x for x in y.users if x.target is aten.mul.Tensor and len(x.all_input_nodes) == 2]:
                (other,) = (x for x in terms.all_input_nodes if x is not y)
                sums = [x for x in readers(terms, is_cast) if _is_row_sum(x)]
                if sums and is_tensor(other) and same(shape(other), shape(y)) and (dot := self._dot(other, y, derived)):
                    dots |= dict.fromkeys(sums, dot)
        return dots

    def _is_forward(self, node: fx.Node) -> bool:
        is_alike = offsets_of(node) is self.offsets and len(row_operands(node)) == 1
        return is_alike and untransposed(list[Any](node.args)[1]) == (self.weights, not self.is_transposed)

    def _dot(self, other: fx.Node, y: fx.Node, derived: set[fx.Node]) -> fx.Node | None:
        """The dot products of the rows of two tensors as a column of float32, if they come down to `g` and `a @ W`."""
        editor, other, y = self.editor, _unwidened(other), _unwidened(y)
        if y not in derived or not same(shape(other)[-1:], shape(y)[-1:]):
            return None
        if self._is_forward(y):
            if other is not _unwidened(self.g):
                return None
            return editor.masked(self.in_a_group, self._row_sum(self.unscaled, *row_operands(y)))
        if (gathered := indices.as_gather(y)) and value(gathered.source).ndim == 2:
            if not indices.permutes(gathered.rows, shape(gathered.source)[0]):
                return None
            unpermuted = RowGather(editor, indices.inverse(editor, gathered.rows), 1).of(other)
            dot = self._dot(unpermuted, gathered.source, derived)
            return dot and gather(editor, dot, gathered.rows)
        if mask := as_row_mask(y):
            dot = self._dot(other, mask[1], derived)
            return dot and editor.call(aten.where.self, mask[0], editor.full([], 0, torch.float32), dot)
        if y.target is aten.add.Tensor and not y.kwargs and value(y).ndim == 2 and all(map(is_tensor, y.args)):
            for term, bias in itertools.permutations(y.all_input_nodes, 2):
                if same(shape(term), shape(y)) and (dot := self._dot(other, term, derived)):
                    return editor.call(aten.add.Tensor, dot, self._row_sum(editor.reshape(other, shape(y)), bias))
        return None

    def _row_sum(self, x: fx.Node, y: fx.Node) -> fx.Node:
        terms = self.editor.call(aten.mul.Tensor, self.editor.cast(x, torch.float32), y)
        return self.editor.call(aten.sum.dim_IntList, terms, [1], True)


def _scaled(editor: Editor, x: fx.Node, scale: fx.Node) -> fx.Node:
    return editor.cast(editor.call(aten.mul.Tensor, x, scale), value(x).dtype)


def _factors(node: fx.Node) -> tuple[fx.Node, fx.Node] | None:
    """`g` and `s`, if the node is a bfloat16 matrix times a column, maybe computed in float32."""
    product: Any = first(node) if is_cast(node) else node
    if product.target is not aten.mul.Tensor or value(node).dtype is not torch.bfloat16 or value(node).ndim != 2:
        return None
    for g, scale in (product.args, product.args[::-1]):
        if is_tensor(g) and is_tensor(scale) and same(shape(g), shape(node)) and same(shape(scale), (shape(g)[0], 1)):
            g = first(g) if is_widening(g) else g
            is_operand = value(g).dtype is torch.bfloat16  # a gradient of float32 is rounded only after its scale
            return (g, scale) if is_operand and value(scale).dtype in (torch.bfloat16, torch.float32) else None
    return None


def _unwidened(node: fx.Node) -> fx.Node:
    """The same rows before any reshape and any widening cast."""
    node = unreshaped(node, 1)
    return _unwidened(first(node)) if is_widening(node) else node


def _keeps_rows(node: fx.Node) -> bool:
    is_known = is_reshape(node) or is_widening(node) or node.target is aten.add.Tensor
    return is_tensor(node) and bool(is_known or indices.as_gather(node) or as_row_mask(node))


def _is_row_sum(node: fx.Node) -> bool:
    if node.target is not aten.sum.dim_IntList or not value(node).is_floating_point():
        return False
    return list(argument(node, 1, "dim") or ()) in ([-1], [value(first(node)).ndim - 1])
