"""Converts a whole Inductor graph to the fusion IR, at its example sizes, for the partitioner to read.

The result is never run. Whatever no kernel could take is a `Foreign` node that only keeps the dependencies.
"""

import operator
from collections.abc import Container
from typing import Any

import torch
from torch import fx

from matweld.frontends.aten import rules
from matweld.frontends.aten.builder import Derived, Traced
from matweld.frontends.aten.convert import Converter
from matweld.frontends.aten.queries import is_tensor
from matweld.frontends.inductor import nodes
from matweld.fusion import ir
from matweld.fusion.dtypes import READ_TYPES, DataType
from matweld.fusion.grouped import Gather
from matweld.fusion.partition.writer import obstacle

_META = torch.device("meta")
_DTYPES = {dtype.value for dtype in DataType}
_RULE_TABLES = rules.ARITHMETIC, rules.LOGIC, rules.STRUCTURE, rules.FILLS


class Conversion:
    """Of the graph's products, only those in `products` are converted. Each IR node names its FX node as `origin`."""

    def __init__(self, graph: fx.Graph, products: Container[fx.Node]) -> None:
        self._products, self._converter = products, Converter(_META, _META)
        self._converter.graph = self.graph = ir.Graph(is_bounded=False)
        self.results: dict[fx.Node, ir.Node] = {}
        self.errors: dict[fx.Node, str] = {}  # the messages of the rules that raised
        self.pointwise: set[fx.Node] = set()  # the ops that a kernel can compute from their inputs as they are
        self.gathers: set[fx.Node] = set()  # the gathers of rows
        self._values: dict[fx.Node, Any] = {}  # what rules can take as arguments
        self._after_product: set[fx.Node] = set()
        for node in graph.nodes:
            self.graph.origin = node.name
            if node in products or not self._after_product.isdisjoint(node.all_input_nodes):
                self._after_product.add(node)
            if type(node.meta.get("val")) in (int, torch.SymInt) and node not in self._after_product:
                self._values[node] = Derived(nodes.example(node))
            elif not (self._has_rule(node) and self._convert(node)):
                self._add_opaque(node)
            elif not node.users:
                self.graph.effects.append(self.results[node])

    def _has_rule(self, node: fx.Node) -> bool:
        if not all(arg in self._values for arg in node.all_input_nodes):
            return False
        if nodes.is_view(node):
            return True
        if not _fits_the_ir(node) or not any(node.target in table for table in _RULE_TABLES):
            return False
        tensors = (x for x in node.all_input_nodes if is_tensor(x) and not nodes.is_fill(x))
        return all(x.meta["val"].device == node.meta["val"].device for x in tensors)

    def _convert(self, node: fx.Node) -> bool:
        """Applies the op's rule, and returns whether its IR nodes can stand for the op."""
        first, (args, kwargs) = len(self.graph.nodes), fx.map_arg((node.args, node.kwargs), self._values.__getitem__)
        example = None if node.target is operator.getitem else nodes.example(node)
        try:
            value = self._converter.call(node.target, args, kwargs, example)
        except Exception as error:  # no op that a rule fails on may keep the graph from compiling
            self.errors[node] = str(error)
            return False
        if isinstance(value, Traced) and list(value.node.shape) != nodes.shape(node):
            return False  # the examples of sizes that depend on data need not agree with each other
        if not nodes.is_view(node):
            if value.node.position < first:  # a copy, which needs a node of its own to have a place in a region
                value.node = self.graph.add(ir.unsqueezed(value.node, ()))
            own = [x for x in self.graph.nodes[first:] if not x.is_scalar]
            read = {arg for x in own for arg in x.args if not arg.is_scalar}
            inputs = (self._values[x] for x in node.all_input_nodes if is_tensor(x))
            loses_input = any(x.node not in read and not x.fill for x in inputs)  # as `copy` does its destination
            if node not in self._products and (loses_input or any(x.is_product for x in own)):
                return False
            if not any(map(obstacle, own)) and all(x.dtype in READ_TYPES for x in read):
                self.pointwise.add(node)
            if any(isinstance(x, Gather) for x in own):
                self.gathers.add(node)
        self._values[node] = value
        self.results[node] = value.node if isinstance(value, Traced) else self.results[node.all_input_nodes[0]]
        return True

    def _add_opaque(self, node: fx.Node) -> None:
        args = tuple(self.results[arg] for arg in node.all_input_nodes if arg in self.results)
        example = nodes.example(node) if _fits_the_ir(node) else None
        dtype, shape = (DataType.Float, None) if example is None else (DataType(example.dtype), tuple(example.shape))
        self.results[node] = self.graph.add(ir.Foreign(dtype, args, node.name, node.target, shape))  # type: ignore[arg-type]
        self.graph.effects.append(self.results[node])
        if example is not None:
            self._values[node] = Traced(self.results[node], example)


def _fits_the_ir(node: fx.Node) -> bool:
    return is_tensor(node) and node.meta["val"].layout is torch.strided and node.meta["val"].dtype in _DTYPES
