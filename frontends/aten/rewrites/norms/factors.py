"""Reads a tensor as a product of factors, so that every spelling of a norm and of its gradient looks the same."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from matweld.frontends.aten.queries import (
    argument,
    aten,
    first,
    is_cast,
    is_one,
    is_reshape,
    is_tensor,
    is_widening,
    same,
    shape,
    value,
)

MAX_TERMS, MAX_VISITS, MAX_DEPTH = 8, 96, 12  # more than any spelling of a norm needs
_MULS, _DIVS = (aten.mul.Tensor, aten.mul.Scalar), (aten.div.Tensor, aten.div.Scalar)
_WIDE_RANGES = torch.bfloat16, torch.float32, torch.float64
_SIGNS = {aten.add.Tensor: 1, aten.sub.Tensor: -1}
Namer = Callable[[fx.Node], fx.Node | None]  # gives the node that stands for a value which is not to be taken apart


@dataclass
class Term:
    """The product of whole `matrices`, of `columns` with a value for each column, and of `rows` to their powers.

    Numbers count as `rows`. `scaled` has the nodes between the first of the `rows` and the result.
    """

    matrices: list[fx.Node] = field(default_factory=list)
    columns: list[fx.Node] = field(default_factory=list)
    rows: list[tuple[Any, int]] = field(default_factory=list)
    scaled: list[fx.Node] = field(default_factory=list)

    def times(self, other: "Term") -> "Term":
        return Term(*(mine + theirs for mine, theirs in zip(vars(self).values(), vars(other).values(), strict=True)))

    @property
    def may_vanish(self) -> bool:
        """Whether its rows' factors may be zero, as a mask or a gate is. A reciprocal is so only after an overflow."""
        return not all(power < 0 or _is_reciprocal(row) for row, power in self.rows)

    def has_columns_of(self, other: "Term") -> bool:
        return Counter(self.columns) == Counter(other.columns)


def _is_reciprocal(x: Any, depth: int = MAX_DEPTH) -> bool:
    """Also true of a constant that is not zero."""
    if not isinstance(x, fx.Node):
        return x != 0
    if is_reshape(x) or keeps_values(x):
        return depth > 0 and _is_reciprocal(first(x), depth - 1)
    if x.target in _MULS:
        return depth > 0 and all(_is_reciprocal(factor, depth - 1) for factor in x.args)
    is_power = x.target is aten.pow.Tensor_Scalar and isinstance(x.args[1], int | float) and x.args[1] < 0
    return is_power or x.target in (aten.rsqrt.default, aten.reciprocal.default)


def keeps_values(node: fx.Node) -> bool:
    """Whether the node is a cast to bfloat16 or a wider float, or a reshape that keeps the last axis."""
    if is_cast(node):
        return value(node).dtype in _WIDE_RANGES and value(first(node)).is_floating_point()
    return is_reshape(node) and same(shape(node)[-1:], shape(first(node))[-1:])


def bare(node: fx.Node) -> fx.Node:
    """The same values before any reshape and any widening cast."""
    while keeps_values(node) and (is_widening(node) or not is_cast(node)):
        node = first(node)
    return node


def is_row_reduction(node: fx.Node, *ops: Any) -> bool:
    dims = list(argument(node, 1, "dim") or ()) if node.target in ops else []
    return bool(dims) and dims in ([-1], [value(first(node)).ndim - 1]) and value(first(node)).ndim > 1


def squared(node: fx.Node) -> fx.Node | None:
    """The tensor of which the node is the square."""
    while keeps_values(node):
        node = first(node)
    if node.target is aten.pow.Tensor_Scalar and node.args[1] == 2:
        return bare(first(node))
    is_product = node.target is aten.mul.Tensor and all(map(is_tensor, node.args))
    is_product = is_product and all(same(shape(x), shape(node)) for x in node.all_input_nodes)
    sides = set(map(bare, node.all_input_nodes))
    return sides.pop() if is_product and len(sides) == 1 else None


def terms(node: fx.Node, name: Namer) -> list[Term]:
    """The node as a sum of terms."""
    return _Expansion(name).terms(node)


class _Expansion:
    """It follows every path, and those of a recurrence double with each step. So it soon leaves all nodes whole."""

    def __init__(self, name: Namer) -> None:
        self.name, self.visits = name, 0

    def terms(self, node: fx.Node) -> list[Term]:
        if known := self.name(node):
            return [Term([known])]
        self.visits += 1
        found = self._expanded(node) if self.visits <= MAX_VISITS else None
        for term in found or ():
            term.scaled += [node] if term.rows else []
        return found if found and len(found) <= MAX_TERMS else [Term([node])]

    def _expanded(self, node: fx.Node) -> list[Term] | None:
        if keeps_values(node) or (node.target is aten.pow.Tensor_Scalar and node.args[1] == 1):
            return self.terms(first(node))
        if node.target is aten.neg.default:
            return [term.times(Term(rows=[(-1, 1)])) for term in self.terms(first(node))]
        if node.target is aten.expand.default:
            return self._operand(first(node), node)
        if node.kwargs or node.target not in (*_MULS, *_DIVS, *_SIGNS):
            return None
        left, right = (self._operand(x, node) for x in node.args[:2])
        if left is None or right is None:
            return None
        if node.target in _MULS:
            return [x.times(y) for x in left for y in right]
        if node.target in _SIGNS:
            return left + [x if _SIGNS[node.target] > 0 else x.times(Term(rows=[(-1, 1)])) for x in right]
        if len(right) > 1 or right[0].matrices or right[0].columns:
            return None
        return [x.times(Term(rows=[(row, -power) for row, power in right[0].rows])) for x in left]

    def _operand(self, x: Any, result: fx.Node) -> list[Term] | None:
        if not is_tensor(x):
            return [Term(rows=[(x, 1)])]
        own, whole = shape(x), shape(result)
        if not value(x).is_floating_point() or value(x).device != value(result).device:
            return None
        if same(own, whole):
            return self.terms(x)
        if all(map(is_one, own)) or same(own, (*whole[:-1], 1)):
            return [Term(rows=[(x, 1)])]
        return [Term(columns=[_column(x)])] if all(map(is_one, own[:-1])) else None


def _column(x: fx.Node) -> fx.Node:
    while is_reshape(x) or is_widening(x):
        x = first(x)
    return x


def addends(node: fx.Node, depth: int = MAX_DEPTH) -> Iterator[fx.Node]:
    """The tensors of the node's own shape that add up to it."""
    while keeps_values(node):
        node = first(node)
    is_sum = node.target is aten.add.Tensor and not node.kwargs and depth > 0
    args = list[Any](node.args)
    if is_sum and all(is_tensor(x) and same(shape(x), shape(node)) for x in args):
        for x in args:
            yield from addends(x, depth - 1)
    else:
        yield node
