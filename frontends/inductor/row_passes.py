"""Finds the work between kernels that one row pass does, and that Inductor would do in several.

That is a set of pointwise ops with sums along rows, and with sums down the rows or moves within a head too. The pass
after attention's backward kernel is one, and so is the gradient of a norm that is not folded.
"""

import operator
from collections import defaultdict
from collections.abc import Collection, Iterator

import networkx
import torch
from torch import fx

from matweld.frontends.aten.queries import CAST, argument, is_tensor
from matweld.frontends.inductor import nodes

aten = torch.ops.aten
_AXES = {aten.sum.dim_IntList: 1, aten.cat.default: 1, aten.slice_scatter.default: 2}  # the position of that argument


def row_passes(graph: fx.Graph, pointwise: Collection[fx.Node]) -> Iterator[tuple[list[fx.Node], set[fx.Node]]]:
    """Yields the ops of each pass, and those that it computes for them. Every kernel's op is in the graph already."""
    writes = list(filter(nodes.is_write, graph.nodes))
    for ops in _connected(graph, pointwise):
        kinds = set(filter(None, map(_kind, ops)))
        if "along" in kinds and len(kinds) > 1:
            size = min(nodes.elements(x.all_input_nodes[0]) for x in ops if _kind(x) == "along")
            for op in ops[:]:  # tables, which only some of the whole ops read
                if (
                    not any(x in ops or nodes.elements(x) >= size for x in nodes.sources(op))
                    and nodes.elements(op) < size
                ):
                    ops.remove(op)
            for op in ops[::-1]:  # Inductor widens a result for its own code at no cost
                is_wide = op in pointwise and nodes.elements(op) >= size and not nodes.is_half(op)
                if is_wide and all(x not in ops and nodes.is_generated(x) for x in nodes.readers(op)):
                    ops.remove(op)
            feeders = _feeders(ops, pointwise, size)
            if not any(min([*ops, *feeders]) < write < ops[-1] for write in writes):
                yield ops, feeders


def _connected(graph: fx.Graph, pointwise: Collection[fx.Node]) -> Iterator[list[fx.Node]]:
    """The sets of ops that wait for the same other op, and that read each other's results or one of that op's."""
    turns: dict[fx.Node, fx.Node | None] = {}
    joins: dict[fx.Node | None, networkx.Graph] = defaultdict(networkx.Graph)
    members = {node for node in graph.nodes if node in pointwise or _kind(node)}
    for node in graph.nodes:
        is_op = is_tensor(node) or isinstance(node.meta.get("val"), tuple | list)
        waits = node in members or nodes.is_view(node) or nodes.is_fill(node) or node.target is operator.getitem
        latest = max(filter(None, map(turns.get, node.all_input_nodes)), default=None)
        turns[node] = turn = node if is_op and not waits else latest
        if node in members:
            joins[turn].add_node(node)
            joins[turn].add_edges_from((x, node) for x in nodes.sources(node) if turns[x] is turn)
    return (sorted(members & part) for own in joins.values() for part in networkx.connected_components(own))


def _kind(node: fx.Node) -> str | None:
    if node.target not in _AXES or not node.meta["val"].is_floating_point():
        return None
    rank, axes = node.all_input_nodes[0].meta["val"].ndim, argument(node, _AXES[node.target], "dim", 0)
    if node.target is not aten.sum.dim_IntList:
        return "move" if axes in (-1, rank - 1) else None
    summed = sorted(axis % rank for axis in axes or ()) if rank > 1 else []
    if summed == [rank - 1]:
        return "along"
    return "down" if 0 < len(summed) < rank and summed[-1] == len(summed) - 1 else None


def _feeders(ops: list[fx.Node], pointwise: Collection[fx.Node], size: int) -> set[fx.Node]:
    """The pointwise ops before these that nothing else needs. A table that many rows share is computed ahead."""

    def may_move(op: fx.Node) -> bool:
        if op not in pointwise:
            return False
        is_table = nodes.elements(op) < min(size, *map(nodes.elements, nodes.readers(op)))
        return not is_table or (op.target is CAST and not nodes.is_generated(nodes.sources(op)[0]))

    return nodes.feeders((x for op in ops for x in nodes.sources(op)), set(ops), may_move)
