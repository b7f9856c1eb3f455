"""Finds a functional graph's writes to its inputs: each is a `copy_`, often of the input with a part scattered in."""

import operator
from typing import Any

import torch
from torch import fx

aten = torch.ops.aten
SLICE_SCATTERS = aten.slice_scatter.default, aten.select_scatter.default
INDEX_SCATTERS = aten.index_put.default, aten.index_copy.default
SCATTERS = *SLICE_SCATTERS, *INDEX_SCATTERS


def input_copies(graph: fx.Graph) -> dict[fx.Node, fx.Node]:
    """The nodes that give an input its final value, each with that input. In a custom op, one may fill only a view."""
    found = {}
    for copy in graph.find_nodes(op="call_function", target=aten.copy_.default):
        node = _viewed(copy.args[0])
        while node.target in SCATTERS:
            node = _viewed(node.args[0])
        if node.op == "placeholder":
            found[copy] = node
    return found


def scattered_value(scatter: fx.Node) -> int:
    """The position of the argument that a scatter or a copy writes."""
    return 2 if scatter.target is aten.index_put.default else 3 if scatter.target is aten.index_copy.default else 1


def _viewed(node: Any) -> Any:
    while getattr(node.target, "is_view", False) or node.target in (aten._unsafe_view.default, operator.getitem):
        node = node.args[0]
    return node


def input_scatters(graph: fx.Graph) -> dict[fx.Node, fx.Node]:
    """The scatters that lead to an input's final value, each with that input."""
    found: dict[fx.Node, fx.Node] = {}
    pending: list[Any] = [(given, copy.args[1]) for copy, given in input_copies(graph).items()]
    while pending:
        given, node = pending.pop()
        if (node := _viewed(node)) not in found and node.target in SCATTERS:
            found[node] = given
            pending += [(given, x) for x in node.args[: 1 + (node.target in SLICE_SCATTERS)]]
    return found
