"""The base of every rewrite: a pass that copies a graph node by node."""

from collections import Counter

from matweld.fusion.ir import Alias, Graph, Node, Slice, is_copy, viewed


def _needed_copies(graph: Graph) -> set[Node]:
    """The copies without which an output would share its memory with an input or with another output."""

    def root(node: Node) -> Node:
        while isinstance(node, Alias) or is_copy(node):
            node = node.args[0]
        return node

    owners = Counter(map(root, (*graph.inputs, *graph.outputs)))
    return {viewed(node) for node in graph.outputs if owners[root(node)] > 1}


class Copier:
    """Copies a graph without needless copies, and without the whole slices that `fd.ops.slice` makes of uncut axes."""

    def __init__(self, old: Graph, inputs: list[Node]) -> None:
        self.old, self.graph = old, Graph()
        self.graph.inputs, self.graph.nodes = inputs, list(inputs)
        self.graph.rounded_outputs = old.rounded_outputs
        self.new = dict(zip(old.inputs, inputs, strict=True))
        self.needed_copies = _needed_copies(old)

    def copy(self) -> Graph:
        for node in self.old.ops():
            first = len(self.graph.nodes)
            self.new[node] = self._rewrite(node)
            for added in self.graph.nodes[first:]:
                added.origin, added.source_line = added.origin or node.origin, added.source_line or node.source_line
        self.graph.outputs = [self.new[node] for node in self.old.outputs]
        self.graph.effects = [self.new[node] for node in self.old.effects]
        return self.graph

    def _rewrite(self, node: Node) -> Node:
        args = tuple(self.new[arg] for arg in node.args)
        is_whole = isinstance(node, Slice) and node.infer(args[0].shape) == args[0].shape
        is_needless = is_copy(node) and node not in self.needed_copies
        return args[0] if is_whole or is_needless else self._add(node.with_args(args), node.name)

    def _add(self, node: Node, name: str) -> Node:
        node.name, node.position = name, len(self.graph.nodes)
        node.shape = node.infer(*(arg.shape for arg in node.args))
        self.graph.nodes.append(node)
        return node
