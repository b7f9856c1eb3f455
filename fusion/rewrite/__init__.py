"""Rewrites that bring a graph, at known shapes, into the forms that regions are made of. The graph itself stays."""

from collections.abc import Container

from matweld.fusion.grouped import Concat, Gather
from matweld.fusion.heads import SliceScatter
from matweld.fusion.ir import Graph, Matmul, Slice, Sum
from matweld.fusion.rewrite.columns import ColumnRewriter
from matweld.fusion.rewrite.products import ProductRewriter
from matweld.fusion.rewrite.rows import RowMover
from matweld.fusion.rewrite.scales import ScaleMover
from matweld.fusion.space import Shapes


def rewritten(graph: Graph, shapes: Shapes, unsliced: Container[str] = ()) -> Graph:
    """Returns a new graph, whose nodes have the shapes that follow from the inputs' `shapes`.

    A node that stands in for another keeps that one's name. A product whose origin is in `unsliced` stays one product.
    """
    inputs = [node.with_args(()) for node in graph.inputs]
    for twin, node in zip(inputs, graph.inputs, strict=True):
        twin.shape = shapes[node]
    graph = ScaleMover(graph, inputs).copy()
    # Each new geometry waits for this, so a pass runs only if the graph has a node of the kind that it starts from.
    if any(isinstance(node, Gather) or (isinstance(node, Matmul) and node.offsets) for node in graph.nodes):
        graph = RowMover(graph, inputs).copy()
    if any(isinstance(node, Concat | SliceScatter) or node.shape[-1:] == (2,) for node in graph.nodes):
        graph = ColumnRewriter(graph, inputs).copy()
    if any(isinstance(node, Slice | Sum) for node in graph.nodes):
        graph = ProductRewriter(graph, inputs, unsliced).copy()
    return graph
