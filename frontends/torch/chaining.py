"""Gives the outputs of one traced call the edges that they have in eager's autograd graph.

An autograd node has an edge to each of its inputs, and the engine visits all that it can reach. So the traced function
is applied once for each group of outputs that depend on the same inputs, with the other inputs detached. Each
application makes an autograd node, and only the first runs the program.

When one output feeds another, its hooks, `retain_grad` and `autograd.grad` must see all of its gradient. The ops that
read it do so through a tap, which sends their gradient to an extra input, a sink. A later application gets the output
as that input.
"""

import functools
import operator
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import fx
from torch.autograd.function import BackwardCFunction

from matweld.frontends.aten.graphs import empty_on, example, example_tensors, storages, symbol_values
from matweld.frontends.torch.launcher import refuse_duals
from matweld.frontends.torch.tangents import sharing_backward, tie_to_tangents
from matweld.frontends.torch.views import viewed_outputs, with_view_edges
from matweld.runtime.torch_private import mark_sourceless, tag_activation_checkpoint, tree_leaves, version_of


class _Tap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: torch.Tensor, sink: torch.Tensor) -> torch.Tensor:
        return value.detach()

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[None, torch.Tensor]:
        return None, grads[0]


def _tap(value: torch.Tensor, sink: torch.Tensor) -> torch.Tensor:
    return _Tap.apply(value.detach(), sink)


def _returns_nothing(node: fx.Node) -> bool:
    return node.meta.get("example_value") is None


class _Taps:
    """Puts the taps into Dynamo's graph, or into the body of a checkpoint in it.

    `outputs` gives the position among the call's outputs for some of its nodes. `sinks` are the inputs that it has
    added at the end, by that position.
    """

    def __init__(self, module: fx.GraphModule, outputs: dict[fx.Node, int]) -> None:
        self._module, self._graph = module, module.graph
        self._position = {node: index for index, node in enumerate(module.graph.nodes)}
        self._finished = self._last_writes()
        given = {id(x) for node in module.graph.find_nodes(op="placeholder") for x in example_tensors(node)}
        self._output_of = {
            id(y): index
            for x, index in outputs.items()
            for y in example_tensors(x)
            if y.requires_grad and id(y) not in given
        }
        self._taps: dict[int, fx.Node] = {}
        self.sinks: dict[int, fx.Node] = {}
        for node in list(module.graph.nodes)[:-1]:
            if _returns_nothing(node) or any(x.requires_grad for x in example_tensors(node)):
                for arg in node.all_input_nodes:
                    if self._is_final(arg, node) and not storages(arg) & storages(node):
                        node.replace_input_with(arg, self._tapped(arg, node))
            if node.target is tag_activation_checkpoint:
                self._tap_body(node)
        module.recompile()

    def remove(self) -> None:
        for tap in self._taps.values():
            tap.replace_all_uses_with(tap.all_input_nodes[0])
            self._graph.erase_node(tap)
        for sink in self.sinks.values():
            for checkpoint in list(sink.users):
                checkpoint.args = tuple(arg for arg in checkpoint.args if arg is not sink)
            self._graph.erase_node(sink)

    def _tap_body(self, checkpoint: fx.Node) -> None:
        body = self._module.get_submodule(str(checkpoint.all_input_nodes[0].target))
        assert isinstance(body, fx.GraphModule)
        results, outputs = tree_leaves(body.graph.output_node().args), {}
        for part in checkpoint.users:
            index = self._output_of.get(id(part.meta.get("example_value")))
            if index is not None and part.target is operator.getitem and self._is_final(part, part):
                outputs[results[part.args[1]]] = index
        checkpoint.args += tuple(map(self._sink, _Taps(body, outputs).sinks))

    def _last_writes(self) -> dict[object, int]:
        """Returns, for each storage, the position of the last node that may make it or write to it."""
        last: dict[object, int] = {}
        for node, position in self._position.items():
            last |= {memory: position for memory in storages(node) if memory not in last}
            if node.op == "output":
                continue
            results = set(map(id, example_tensors(node)))
            for arg in node.all_input_nodes:
                # An op in place returns its operand, or nothing.
                may_write = results.intersection(map(id, example_tensors(arg))) or _returns_nothing(node)
                if may_write and any(version_of(x) for x in example_tensors(arg) if not x.is_inference()):
                    last |= dict.fromkeys(storages(arg), position)
        return last

    def _is_final(self, value: fx.Node, reader: fx.Node) -> bool:
        return all(self._finished[memory] < self._position[reader] for memory in storages(value))

    def _sink(self, index: int) -> fx.Node:
        if index not in self.sinks:
            with self._graph.inserting_after(self._graph.find_nodes(op="placeholder")[-1]):
                self.sinks[index] = self._graph.placeholder(f"sink_{index}")
            mark_sourceless(self.sinks[index])
        return self.sinks[index]

    def _tapped(self, value: fx.Node, reader: fx.Node) -> fx.Node:
        """Returns an output's tap, for a view of an output that view of its tap, and anything else as it is."""
        if (index := self._output_of.get(id(value.meta.get("example_value")))) is not None:
            if index not in self._taps:
                sink = self._sink(index)
                with self._graph.inserting_before(reader):
                    self._taps[index] = self._graph.call_function(_tap, (value, sink))
            return self._taps[index]
        if not self._is_final(value, value):
            return value
        bases = {arg: self._tapped(arg, reader) for arg in value.all_input_nodes if storages(arg) & storages(value)}
        if all(old is new for old, new in bases.items()):
            return value
        with self._graph.inserting_before(reader):
            return self._graph.node_copy(value, lambda arg: bases.get(arg, arg))


def _upstream(y: Any, ends: dict[Any, int]) -> Iterator[Any]:
    """Yields the autograd nodes that a gradient of `y` passes, up to `ends`. A leaf stands for its own node."""
    pending, seen = [y.grad_fn or y] if _learns(y) else [], set()
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            yield node
            edges = () if node in ends else getattr(node, "next_functions", ())
            pending += [getattr(edge, "variable", edge) for edge, _ in edges if edge is not None]


def _learns(x: object) -> bool:
    return isinstance(x, torch.Tensor) and x.requires_grad


class Chain:
    """Prepares Dynamo's graph for AOTAutograd. `sinks` are fake tensors for the inputs that it has added at the end."""

    def __init__(self, module: fx.GraphModule) -> None:
        self._graph = graph = module.graph
        outputs = tree_leaves(graph.output_node().args)
        self._viewed = viewed_outputs(graph)
        self._taps = _Taps(module, {x: index for index, x in enumerate(outputs) if isinstance(x, fx.Node)})
        tapped = (example_tensors(outputs[index])[0] for index in self._taps.sinks)
        self.sinks = [empty_on(y, y.device).requires_grad_() for y in tapped]
        self._results = threading.local()
        with graph.inserting_before(graph.output_node()):
            self._probe = graph.call_function(self._read_edges, (graph.find_nodes(op="placeholder"), outputs))
        module.recompile()

    def _read_edges(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        """Runs at the end of each of AOTAutograd's traces, where autograd's graph is eager's but for the taps."""
        ends = {x.grad_fn or x: position for position, x in enumerate(inputs) if _learns(x)}
        reached = [list(_upstream(y, ends)) for y in outputs]
        self._learning = frozenset(ends.values())
        self._edges = [frozenset(ends[node] for node in nodes if node in ends) for nodes in reached]
        if sum(map(_learns, outputs)) > 1:
            for node in {node for nodes in reached for node in nodes if isinstance(node, BackwardCFunction)}:
                tie_to_tangents(node)

    def _is_one_node(self) -> bool:
        return all(edges == self._learning for edges in self._edges if edges)

    def forward(self, part: fx.GraphModule, compile_part: Callable[..., Callable[..., Any]]) -> Callable[..., Any]:
        """Returns the forward graph's function, which within one call gives its first results again.

        The sinks are still fake when it runs. A wrapper passes their symbolic sizes as numbers, which are replaced.
        """
        if self._is_one_node() and not self.sinks:
            return compile_part(part)
        placeholders = part.graph.find_nodes(op="placeholder")
        traced = [node.meta.get("val") for node in placeholders]
        for node in placeholders:
            if self.sinks and not node.users:
                node.meta["val"] = None
        function, results = compile_part(part), self._results

        def run(*inputs: Any) -> Any:
            if results.first is not None:
                return [x.detach() if isinstance(x, torch.Tensor) else x for x in results.first]
            if any(isinstance(x, torch.SymInt) for x in inputs):
                symbols = symbol_values(traced, inputs)
                inputs = tuple(example(x, symbols) if isinstance(x, torch.SymInt) else x for x in inputs)
            results.first = function(*inputs)
            return results.first

        return run

    def applied(self, function: Callable[..., Sequence[Any]]) -> Callable[..., Sequence[Any]]:
        """Turns a function that takes the sinks too into one of Dynamo's inputs alone, and restores Dynamo's graph."""
        self._graph.erase_node(self._probe)
        self._taps.remove()
        if self._is_one_node() and not self.sinks:
            return with_view_edges(function, self._viewed)
        # For the position of each sink among the inputs, that of its output.
        feeds = dict(enumerate(self._taps.sinks, len(self._graph.find_nodes(op="placeholder"))))
        unset = dict(zip(feeds, (empty_on(sink, sink.device) for sink in self.sinks), strict=True))
        levels, results = self._levels(feeds), self._results

        def run(*inputs: Any) -> Sequence[Any]:
            refuse_duals(inputs)  # before a detach hides one
            outputs: dict[int, Any] = {}
            results.first = None
            try:
                for groups in levels:
                    with sharing_backward():
                        for edges, members in groups.items():
                            given = (x.detach() if _learns(x) and i not in edges else x for i, x in enumerate(inputs))
                            every = function(*given, *(outputs[feeds[i]] if i in edges else unset[i] for i in feeds))
                            outputs |= {index: every[index] for index in members}
            finally:
                results.first = None
            return [outputs[index] for index in sorted(outputs)]

        return with_view_edges(run, self._viewed)

    def _levels(self, feeds: dict[int, int]) -> list[dict[frozenset[int], list[int]]]:
        """Groups the outputs' positions by their edges. The groups of one level read sinks of earlier levels only."""

        @functools.cache
        def level(index: int) -> int:
            return max((1 + level(feeds[edge]) for edge in self._edges[index] if edge in feeds), default=0)

        every = range(len(self._edges))
        levels: list[dict[frozenset[int], list[int]]] = [{} for _ in range(1 + max(map(level, every)))]
        for index in sorted(every, key=lambda index: not self._edges[index]):  # one with no edge joins the first group
            edges = self._edges[index] or next(iter(levels[0]), frozenset())
            levels[level(index)].setdefault(edges, []).append(index)
        return levels
