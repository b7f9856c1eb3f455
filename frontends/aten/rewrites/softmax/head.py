"""Finds a product's head: the values that have its columns as an axis, and the ops that end them."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true

from matweld.frontends.aten.queries import (
    HALVES,
    PERMUTES,
    Size,
    argument,
    aten,
    axis_order,
    dependents,
    first,
    gradients,
    is_cast,
    is_pointwise,
    is_reshape,
    is_tensor,
    is_zero,
    same,
    shape,
    value,
)
from matweld.frontends.aten.rewrites.matmuls import BATCHED, MATMULS, operands
from matweld.runtime.steps import allows_tf32

MATRIX_PRODUCTS = aten.mm.default, aten.mm.dtype, aten.addmm.default
PRODUCTS = {*MATMULS, *BATCHED} - {aten.addmm.dtype}
SOFTMAXES = aten._softmax.default, aten._log_softmax.default
SOFTMAX_GRADIENTS = aten._softmax_backward_data.default, aten._log_softmax_backward_data.default
SUMS = aten.sum.dim_IntList, aten.sum.default, aten.mean.dim, aten.mean.default
PICKS = aten.gather.default, aten.index.Tensor
_PADS = aten.slice_scatter.default, aten.slice_backward.default
_OPEN_END = 2**62


class Unsupported(Exception):
    """The head has an op that cannot do without the logits in memory."""


class Window(NamedTuple):
    """Of the product's rows in the shape `rows`, all but so many at either end of one axis, as a causal shift takes."""

    rows: tuple[Size, ...]
    dim: int
    before: int
    after: int

    @property
    def sizes(self) -> list[Size]:
        return [x - (self.before + self.after) * (i == self.dim) for i, x in enumerate(self.rows)]

    def equals(self, other: "Window | None") -> bool:
        return other is not None and self[1:] == other[1:] and alike(self.rows, other.rows)


class Place(NamedTuple):
    """A tensor has the product's columns along `axis`, and its other axes hold the rows of `window` in their order."""

    axis: int
    window: Window | None = None


def alike(one: Sequence[Size], other: Sequence[Size]) -> bool:
    """Whether two shapes are equal at all sizes. It adds no guard."""
    return len(one) == len(other) and all(statically_known_true(a == b) for a, b in zip(one, other, strict=True))


def count(sizes: Iterable[Size]) -> Size:
    return math.prod(sizes)


def without(sizes: Sequence[Size], axis: int) -> tuple[Size, ...]:
    return *sizes[:axis], *sizes[axis + 1 :]


def source_of(node: fx.Node) -> fx.Node | None:
    """The tensor whose elements the node holds, if it is a view, a copy, or that tensor with zeros around it."""
    if node.target is aten.slice_scatter.default:
        base, source = list[Any](node.args)[:2]
        return source if is_zero(base) or alike(shape(source), shape(node)) else None
    is_move = is_reshape(node) or node.target in (*PERMUTES, *_PADS, aten.slice.Tensor)
    return first(node) if is_move else None


def moved(node: fx.Node, place: Place, is_upward: bool) -> Place | None:
    """The place in a node that has a `source_of`, given that in the source, or with `is_upward` the reverse."""
    source = source_of(node)
    assert source is not None
    old, new = (shape(node), shape(source)) if is_upward else (shape(source), shape(node))
    if node.target in PERMUTES:
        order = axis_order(node)
        axis = order[place.axis] if is_upward else order.index(place.axis)
        rows = [x for i, x in enumerate(order) if i != (place.axis if is_upward else axis)]
        return place._replace(axis=axis) if rows == sorted(rows) else None
    if alike([count(old)], [count(new)]):
        fits = (
            i for i in range(len(new)) if alike([new[i], count(new[:i])], [old[place.axis], count(old[: place.axis])])
        )
        return next((place._replace(axis=axis) for axis in fits), None)
    is_pad = node.target in _PADS
    dim, start, end, step = (argument(node, 1 + is_pad + i, *x) for i, x in enumerate(_SLICE_ARGUMENTS))
    start, end, dim = start or 0, _OPEN_END if end is None else end, dim % len(old)
    if not all(isinstance(x, int) for x in (start, end)) or step != 1 or dim == place.axis:
        return None
    is_empty = guard_or_false(shape(source if is_pad else node)[dim] == 0)
    if start < 0 or 0 <= end < _OPEN_END or is_empty:
        return None
    window = Window(
        without(shape(node if is_pad else source), place.axis), dim - (dim > place.axis), start, max(-end, 0)
    )
    if is_pad == is_upward:
        return None if place.window else place._replace(window=window)
    return place._replace(window=None) if window.equals(place.window) else None


_SLICE_ARGUMENTS = ("dim", 0), ("start", None), ("end", None), ("step", 1)


def axes_of(node: fx.Node) -> list[int]:
    """The axes of its first operand that a reduction, a softmax, a gather or a scatter runs along."""
    rank = value(first(node)).ndim
    dims = argument(node, 2 if node.target in SOFTMAX_GRADIENTS else 1, "dim")
    return [dim % rank for dim in ([dims] if isinstance(dims, int) else dims or range(rank))] if rank else []


def product_before(node: fx.Node) -> fx.Node | None:
    """The last product that leads to the node through views, pointwise ops and softmaxes, if a kernel would take it."""
    pending = {node}
    while pending:
        pending.remove(node := max(pending))  # FX nodes compare by their order in the graph
        if node.target in PRODUCTS:
            weights = value(operands(node)[1])
            is_taken = weights.dtype in HALVES or (weights.dtype is torch.float32 and allows_tf32())
            return node if is_taken and weights.ndim > 1 and not alike(shape(node)[-1:], [1]) else None
        if source := source_of(node):
            pending.add(source)
        elif is_pointwise(node) or node.target in SOFTMAXES:
            pending.update(x for x in node.all_input_nodes if is_tensor(x) and alike(shape(x), shape(node)))
    return None


def candidates(graph: fx.Graph, *others: Any) -> list[fx.Node]:
    """The products that lead to a softmax or a pick, or to one of the `others`."""
    ops = *SOFTMAXES, *PICKS, aten.logsumexp.default, aten.amax.default, *others
    found = (product_before(first(node)) for op in ops for node in graph.find_nodes(op="call_function", target=op))
    return sorted({product for product in found if product})


class Head:
    """`places` has the values that follow from the product and keep its columns. Those in `normalized` also follow
    from a reduction along the columns, and the others an epilogue can compute, unless they are gradients.

    `reductions` take the columns away, and `consumers` are the other ops that read a normalized gradient.
    """

    def __init__(self, product: fx.Node, operands_of: Callable[[fx.Node], list[fx.Node]]) -> None:
        graph, self.product, self.columns = product.graph, product, shape(product)[-1]
        self.late, self.dependent = gradients(graph), dependents(graph, [product])
        if product in self.late:
            raise Unsupported
        self.places = {product: Place(value(product).ndim - 1)}
        self.reductions: list[fx.Node] = []
        self.normalized: set[fx.Node] = set()
        self.consumers: list[fx.Node] = []
        reduced: set[fx.Node] = set()  # all that follows from a reduction
        for node in graph.nodes:
            if not isinstance(value(node), int | torch.SymInt) and not is_zero(node):
                self._visit(node, reduced)
        self.live = self._needed([graph.output_node(), *filter(fx.Node.is_impure, graph.nodes)], self._ends)
        windows = [place.window for place in self.places.values() if place.window]
        if self.live & self.normalized or not all(windows[0].equals(x) for x in windows):
            raise Unsupported
        self._refuse_lost_roundings(operands_of)

    @property
    def _ends(self) -> set[fx.Node]:
        ends = {*self.reductions, *(x for x in self.consumers if is_tensor(x))}
        return ends | {x for node in self.consumers if not is_tensor(node) for x in self.gradients_of(node)}

    def gradients_of(self, node: fx.Node) -> list[fx.Node]:
        return [x for x in node.all_input_nodes if x in self.normalized and x in self.late]

    def _visit(self, node: fx.Node, reduced: set[fx.Node]) -> None:
        inside = [x for x in node.all_input_nodes if x in self.places]
        if (inside and node.target in SOFTMAXES) or not reduced.isdisjoint(node.all_input_nodes):
            reduced.add(node)
        if not inside:
            return
        if place := self._place(node, inside):
            self.places[node] = place
            self.normalized.update({node} & reduced)
        elif self._is_reduction(node):
            self.reductions.append(node)
            reduced.add(node)
        elif self.gradients_of(node):
            self.consumers.append(node)

    def _place(self, node: fx.Node, inside: list[fx.Node]) -> Place | None:
        place = self.places[inside[0]]
        if source := source_of(node):
            return moved(node, self.places[source], False) if source in self.places else None
        if node.target in (*SOFTMAXES, *SOFTMAX_GRADIENTS):
            return place if axes_of(node) == [place.axis] else None
        if not is_pointwise(node) or not all(alike(shape(x), shape(node)) for x in inside):
            return None
        others = (self.places[x] for x in inside)
        agree = all(
            x.axis == place.axis and (x.window.equals(place.window) if x.window else not place.window) for x in others
        )
        return place if agree else None

    def _is_reduction(self, node: fx.Node) -> bool:
        if not is_tensor(node) or not value(node).is_floating_point() or (x := first(node)) not in self.places:
            return False
        axis = self.places[x].axis
        if x in self.late and x not in self.normalized:
            return False
        if node.target in SUMS:
            return axis in axes_of(node)
        if node.target is aten.gather.default:
            return axes_of(node) == [axis] and same(shape(node), [*shape(x)[:axis], 1, *shape(x)[axis + 1 :]])
        if node.target is aten.index.Tensor:
            return axis == 1 and index_of_each_row(node) is not None
        return node.target in (aten.amax.default, aten.logsumexp.default) and axes_of(node) == [axis]

    def _needed(self, roots: Iterable[fx.Node], ends: set[fx.Node]) -> set[fx.Node]:
        """The nodes whose elements the roots need. What the `ends` read among the head's values is not needed."""
        found = set(roots)
        for node in reversed(self.product.graph.nodes):
            if node in found and not isinstance(value(node), int | torch.SymInt) and not is_zero(node):
                found.update(x for x in node.all_input_nodes if node not in ends or x not in self.places)
        return found - ends

    def _refuse_lost_roundings(self, operands_of: Callable[[fx.Node], list[fx.Node]]) -> None:
        """The rewrite computes in float32, where eager's 16-bit values may be due before a discontinuity."""
        halves = (x for x in self.normalized - self.late if value(x).dtype in HALVES)
        lost = {x for x in halves if any(self._computes(user) for user in x.users)}
        if lost:
            exact = (x for node in self.product.graph.nodes if node not in self.normalized for x in operands_of(node))
            if lost & self._needed(set(exact) - self.late, set()):
                raise Unsupported

    def _computes(self, node: fx.Node) -> bool:
        is_arithmetic = (is_pointwise(node) and not is_cast(node)) or node.target in SUMS
        return is_arithmetic and node not in self.late


def index_of_each_row(node: fx.Node) -> fx.Node | None:
    """`index`, if the node is `x[arange(len(x)), index]` or writes those elements."""
    x, indices = list[Any](node.args)[:2]
    if len(indices) != 2 or None in indices or value(x).ndim != 2:
        return None
    rows, index = indices
    counts_from_zero = rows.target is aten.arange.default or (
        rows.target is torch.ops.prims.iota.default and (rows.kwargs["start"], rows.kwargs["step"]) == (0, 1)
    )
    is_each = all(same(shape(own), shape(x)[:1]) for own in indices) and value(index).dtype is torch.int64
    return index if counts_from_zero and is_each else None
