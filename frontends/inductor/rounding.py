"""Marks the values of Inductor's graphs that lead to a discontinuity. The 16-bit ones are rounded as in eager.

This is `fusion.rounding` for a whole graph. The marks are made before the partition, so that those of the forward
graph know of the discontinuities in the backward graph.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import fx
from torch.types import py_sym_types

from matweld.frontends.aten.continuity import discontinuous_operands, is_continuous
from matweld.frontends.aten.queries import CAST
from matweld.frontends.aten.rewrites.editor import IS_EXACT, IS_ROUNDED
from matweld.frontends.inductor import nodes
from matweld.fusion.pointwise import POINTWISE
from matweld.runtime.torch_private import OpOverload

aten, prims = torch.ops.aten, torch.ops.prims

_MARK = "matweld_rounds"  # a key of a node's `meta`
_HIDDEN_CAST = aten._to_copy.default  # none of Inductor's patterns holds this
_WITH_AN_EDGE = {overload for op in POINTWISE.values() if op.has_edge for overload in op.overloads}
_CONTINUOUS = aten.copy_.default, prims.fma.default, prims.inductor_force_stride_order.default, prims.rev.default


def operands(node: fx.Node) -> list[fx.Node]:
    """The operands in which the node is discontinuous, with Inductor's own ops and decompositions in mind."""
    is_collective = getattr(node.target, "namespace", None) == "_c10d_functional"
    if node.target in _CONTINUOUS or is_collective or _is_inner(node) or _is_continuous_foreach(node.target):
        return []
    return discontinuous_operands(node)


def mark(graph: fx.Graph, rounds_all: bool) -> None:
    """Marks the values, and hides the casts that Inductor's patterns would move or drop, until `restore_casts`."""
    first = _first_spellings(graph)
    discontinuities = [node for node in graph.nodes if operands(node)]
    found = _upstream(first, (x for node in discontinuities for x in operands(node)))
    found |= _upstream(first, (node for node in graph.nodes if IS_EXACT in node.meta), _is_elementwise)
    at_edges = (x for node in graph.nodes if _has_edge(node) for x in node.all_input_nodes)
    to_edge = _upstream(first, at_edges, _is_elementwise)
    in_forward = (node for node in discontinuities if node.meta.get("partitioner_tag") != "is_backward")
    to_forward_discontinuity = _upstream(first, (x for node in in_forward for x in operands(node)))
    for node in graph.nodes:
        is_from_half = nodes.is_half(node) or any(map(is_marked, node.all_input_nodes))
        if rounds_all or node in found or (node in to_edge and is_from_half):
            _mark(node)
    for cast in graph.find_nodes(op="call_function", target=CAST):
        source = cast.all_input_nodes[0]
        is_round_trip = is_rounded(cast) and any(user.target in (CAST, _HIDDEN_CAST) for user in cast.users)
        if is_round_trip or (cast in to_forward_discontinuity and nodes.is_half(source)):
            cast.target, cast.args, cast.kwargs = _HIDDEN_CAST, (source,), {"dtype": cast.meta["val"].dtype}


def restore_casts(graph: fx.Graph) -> None:
    for cast in graph.find_nodes(op="call_function", target=_HIDDEN_CAST):
        if cast.kwargs.keys() == {"dtype"}:
            cast.target, cast.args, cast.kwargs = CAST, (cast.args[0], cast.kwargs["dtype"]), {}


def is_marked(node: fx.Node) -> bool:
    return _MARK in node.meta


def is_rounded(node: fx.Node) -> bool:
    """Whether each reader must see the node's 16-bit value, for a discontinuity or because a rewrite relies on it."""
    return (is_marked(node) or IS_ROUNDED in node.meta) and nodes.is_half(node)


def unmark(node: fx.Node) -> None:
    node.meta.pop(_MARK, None)


def _mark(node: fx.Node) -> None:
    if node.op == "call_function":
        node.meta[_MARK] = True
    for part in nodes.subgraphs(node):
        for inner in part.nodes:
            _mark(inner)


def _is_inner(node: fx.Node) -> bool:
    """Whether the node is part of a continuous op that Inductor has decomposed, such as the test for zero in `elu`."""
    whole = nodes.original(node)
    return whole is not node.target and node.target not in (CAST, _HIDDEN_CAST) and is_continuous(whole, None)


def _is_continuous_foreach(op: Any) -> bool:
    name = op.overloadpacket.__name__ if isinstance(op, OpOverload) else ""
    each = getattr(aten, name.removeprefix("_foreach_"), None) if name.startswith("_foreach_") else None
    return each is not None and any(is_continuous(getattr(each, overload), None) for overload in each.overloads())


def _has_edge(node: fx.Node) -> bool:
    exponent: Any = node.args[1] if node.target is aten.pow.Tensor_Scalar else 1
    is_root = isinstance(exponent, fx.Node) or exponent.real % 1 != 0
    return (is_root or node.target in _WITH_AN_EDGE) and not _is_inner(node)


def _is_elementwise(node: fx.Node) -> bool:
    return nodes.is_view(node) or node.target is CAST or torch.Tag.pointwise in getattr(node.target, "tags", ())


def _first_spellings(graph: fx.Graph) -> dict[fx.Node, fx.Node]:
    """For each node, in the graph's order, the first one with the same expression."""
    first: dict[fx.Node, fx.Node] = {}
    by_expression: dict[object, fx.Node] = {}
    for node in graph.nodes:
        expression = node.op, node.target, repr(fx.map_arg((node.args, node.kwargs), first.__getitem__))
        first[node] = by_expression.setdefault(expression, node)
    return first


def _upstream(
    first: dict[fx.Node, fx.Node], roots: Iterable[fx.Node], passes: Callable[[fx.Node], bool] = lambda _: True
) -> set[fx.Node]:
    """The roots and the values that lead to them, with every other spelling of the same expressions."""
    found = {first[root] for root in roots}
    for node in reversed(first):
        if node in found and passes(node):
            found.update(first[x] for x in node.all_input_nodes if not isinstance(x.meta.get("val"), py_sym_types))
    return {node for node in first if first[node] in found}
