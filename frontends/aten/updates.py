"""Finds a functional graph's writes to its inputs: each is a `copy_`, often of the input with a part scattered in."""

from typing import Any

import torch
from torch import fx

aten = torch.ops.aten
SLICE_SCATTERS = aten.slice_scatter.default, aten.select_scatter.default
INDEX_SCATTERS = aten.index_put.default, aten.index_copy.default


def input_copies(graph: fx.Graph) -> list[fx.Node]:
    """The nodes that give an input its final value."""
    copies = graph.find_nodes(op="call_function", target=aten.copy_.default)
    return [node for node in copies if node.all_input_nodes[0].op == "placeholder"]


def input_scatters(graph: fx.Graph) -> dict[fx.Node, fx.Node]:
    """The scatters that lead to an input's final value, each with that input."""
    found: dict[fx.Node, fx.Node] = {}
    pending: list[Any] = [node.args[:2] for node in input_copies(graph)]
    while pending:
        given, node = pending.pop()
        while getattr(node.target, "is_view", False) or node.target is aten._unsafe_view.default:
            node = node.args[0]
        if node not in found and node.target in (*SLICE_SCATTERS, *INDEX_SCATTERS):
            found[node] = given
            pending += [(given, x) for x in node.args[: 1 + (node.target in SLICE_SCATTERS)]]
    return found
