"""Finds the values that a kernel must round as eager does.

A kernel keeps its values in fp32, which a continuous function hardly notices. A discontinuity, such as a comparison
or `floor`, turns the last bit into a different result, and the edge of a domain turns it into NaN.
"""

from collections.abc import Sequence

from matweld.fusion.dtypes import FP8_TYPES
from matweld.fusion.grouped import Concat, Gather
from matweld.fusion.heads import Choose, Shuffle
from matweld.fusion.ir import Alias, Cast, Constant, Foreign, Graph, Matmul, Node, Pointwise, Reduction

_MOVES = Alias, Gather, Concat, Shuffle, Choose
_ELEMENTWISE = Pointwise, Cast, *_MOVES


def rounded_values(graph: Graph) -> set[Node]:
    """The values on any path to a discontinuity, and those on an elementwise path to the edge of a domain."""
    ops = graph.ops()
    if not graph.rounded_outputs and not any(_discontinuous_operands(node) or _has_edge(node) for node in ops):
        return set()
    first = _first_spellings(graph)
    to_discontinuity = {first[graph.outputs[position]] for position in graph.rounded_outputs}
    to_edge: set[Node] = set()
    for node in reversed(ops):
        operands = node.args if first[node] in to_discontinuity else _discontinuous_operands(node)
        to_discontinuity.update(map(first.__getitem__, operands))
        if _has_edge(node) or (first[node] in to_edge and isinstance(node, _ELEMENTWISE)):
            to_edge.update(map(first.__getitem__, node.args))
    found = to_discontinuity | to_edge
    return {node for node in ops if first[node] in found and is_roundable(node)}


def is_roundable(node: Node) -> bool:
    """Whether eager rounds the node's value to its dtype, where a kernel could keep it in fp32."""
    return isinstance(node, Pointwise | Matmul | Reduction) and not node.is_inner


def _has_edge(node: Node) -> bool:
    if not isinstance(node, Pointwise) or node.is_inner:
        return False
    exponent = node.args[-1] if node.op.name == "pow" else None
    return node.op.has_edge and not (isinstance(exponent, Constant) and exponent.value % 1 == 0)


def _discontinuous_operands(node: Node) -> Sequence[Node]:
    if node.is_inner or isinstance(node, _MOVES):
        return ()
    if isinstance(node, Foreign):
        return () if node.is_continuous else node.args
    if not node.dtype.value.is_floating_point or (isinstance(node, Cast) and node.dtype in FP8_TYPES):
        return node.args
    return node.args[node.op.continuous :] if isinstance(node, Pointwise) else ()


def _first_spellings(graph: Graph) -> dict[Node, Node]:
    """For each node, the first one with the same expression, so that an expression written twice has one value."""
    first = {node: node for node in graph.inputs}
    by_expression: dict[object, Node] = {}
    for node in graph.ops():
        twin = node.with_args(first[arg] for arg in node.args)
        first[node] = by_expression.setdefault((node.dtype, twin.args, twin.maths()), node)
    return first
