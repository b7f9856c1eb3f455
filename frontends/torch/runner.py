"""Splits an ATen graph into a fusion and the Python around it.

Arithmetic on numbers, such as `1 - alpha`, stays in Python, where it is exact and takes nanoseconds. The fusion gets
its results as inputs. A sparse gradient, which a fusion cannot hold, is made in Python from the fusion's outputs.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.types import py_sym_types

from matweld.frontends.aten.convert import to_graph
from matweld.frontends.aten.graphs import arguments, is_sparse
from matweld.frontends.aten.layouts import SymbolicLayouts
from matweld.frontends.aten.queries import is_tensor
from matweld.frontends.aten.updates import input_copies
from matweld.fusion import ir
from matweld.runtime.torch_private import PythonReferenceAnalysis, spellings_of, sympy_interp, tree_leaves

GraphCall = Callable[[Sequence[Any]], Sequence[torch.Tensor]]

_NUMBERS = (*py_sym_types, bool, int, float)
# The types, in an op's schema, of a number that stands for elements.
_ELEMENTS = "number", "Optional[number]", "List[number]", "Tensor"


@dataclass(frozen=True, eq=False)
class TensorGraph:
    """The ops on tensors of one trace. The values of the numbers at the positions `static` count as geometry."""

    module: fx.GraphModule
    static: tuple[int, ...]
    layouts: SymbolicLayouts | None

    @property
    def traced_inputs(self) -> list[Any]:
        return [node.meta["val"] for node in self.module.graph.find_nodes(op="placeholder")]

    def graph(self, inputs: Sequence[Any]) -> ir.Graph:
        return to_graph(self.module, inputs, self.static, traced_layouts=self.layouts)


def split(
    module: fx.GraphModule, launcher: Callable[[TensorGraph], GraphCall], is_as_traced: bool = False
) -> Callable[..., Any]:
    """Returns a function like `module`, in which `launcher(fusion)` takes the fusion's inputs to its outputs.

    With `is_as_traced`, no pass has changed the module since its trace, so the layouts that its nodes hold are valid.
    """
    nodes, inputs = list(module.graph.nodes), module.graph.find_nodes(op="placeholder")
    outputs = nodes[-1].args[0]
    host, inner = Host(inputs), fx.Graph()
    varying = set(filter(is_number, inputs))
    for node in filter(is_number, nodes):
        if varying.intersection(node.all_input_nodes):
            varying.add(node)
    after: list[fx.Node] = []
    for node in nodes[:-1]:
        if is_sparse(node) or any(arg in after for arg in node.all_input_nodes):
            after.append(node)
    # What is neither a tensor nor a number, such as a DTensor's mesh, only passes from the inputs to the outputs.
    given = list(filter(is_tensor, inputs))
    given += [node for node in nodes if node in varying and set(_tensor_users(node)).difference(after)]

    copies = {node: inner.placeholder(node.name) for node in given}
    for node, copy in copies.items():
        copy.meta["val"] = node.meta["val"]
    for node in nodes[:-1]:
        if node not in copies and node not in varying and node not in after and node.op != "placeholder":
            copies[node] = inner.node_copy(node, copies.__getitem__)
    wanted = [*outputs, *dict.fromkeys(arg for node in after for arg in node.all_input_nodes)]
    tensors = [node for node in wanted if isinstance(node, fx.Node) and is_tensor(node) and node not in after]
    inner.output([copies[node] for node in tensors])

    static = tuple(position for position, node in enumerate(given) if is_number(node) and _shapes_a_tensor(node))
    layouts = SymbolicLayouts(inner) if is_as_traced else None
    launch = launcher(TensorGraph(fx.GraphModule(module, inner), static, layouts))
    runs = tensors or input_copies(inner)
    results = host.graph.call_function(launch, (tuple(map(host.argument, given)),)) if runs else None

    def output(node: fx.Node) -> Any:
        if node in tensors:
            return host.graph.call_function(operator.getitem, (results, tensors.index(node)))
        return made[node] if node in after else host.value(node)

    made: dict[fx.Node, fx.Node] = {}
    for node in after:
        made[node] = host.graph.node_copy(node, output)
    host.graph.output(fx.map_arg(tuple(outputs), output))
    return fx.GraphModule({}, host.graph).forward


def is_number(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), _NUMBERS)


def _tensor_users(node: fx.Node) -> list[fx.Node]:
    return [user for user in node.users if user.op != "output" and not is_number(user)]


def _shapes_a_tensor(number: fx.Node) -> bool:
    """Whether a new value may change more than the elements of a result."""
    for user in _tensor_users(number):
        op: Any = user.target
        if op.overloadpacket in (torch.ops.aten.arange, torch.ops.aten.range):
            return True
        for formal, given in arguments(user):
            if number in tree_leaves(given) and str(formal.type) not in _ELEMENTS:
                return True
    return False


class Host:
    """The graph that runs in Python on each call."""

    def __init__(self, inputs: Sequence[fx.Node]) -> None:
        self.graph = fx.Graph()
        self._values: dict[fx.Node, Any] = {node: self.graph.placeholder(node.name) for node in inputs}
        self._tensors = {node: node.meta["val"] for node in inputs if is_tensor(node)}
        self._numbers = [node for node in inputs if is_number(node)]

    def argument(self, node: fx.Node) -> Any:
        value, example = self.value(node), self._tensors.get(node)
        if example is None:
            return value
        if example.is_cpu and not example.ndim and not all(x.is_cpu for x in self._tensors.values()):
            return self.graph.call_method("item", (value,))  # PyTorch, too, takes such a tensor as a number
        # Whether the call needs a gradient is known from its outputs.
        learns = node.meta.get("requires_grad", example.requires_grad) and torch.is_grad_enabled()
        return self.graph.call_method("detach", (value,)) if learns else value

    def value(self, node: fx.Node) -> Any:
        if node not in self._values:
            if all(map(is_number, node.all_input_nodes)):
                self._values[node] = self.graph.node_copy(node, self.value)
            else:
                self._values[node] = self._size(node.meta["val"])
        return self._values[node]

    def _size(self, size: torch.SymInt | int) -> Any:
        """The tensor that has this size may exist only inside a kernel, so it is computed from the inputs' sizes."""
        if isinstance(size, int):
            return size
        tracer, symbols = fx.proxy.GraphAppendingTracer(self.graph), {}
        places: list[tuple[Any, fx.Node, str | None, int]] = [(x.meta["val"], x, None, 0) for x in self._numbers]
        for node, x in self._tensors.items():
            places += [(n, node, "size", axis) for axis, n in enumerate(x.shape)]
            places += [(n, node, "stride", axis) for axis, n in enumerate(x.stride())]
        for number, node, method, axis in places:
            if not isinstance(number, py_sym_types):
                continue
            # A symbol that was found equal to another has two spellings, and `size` may have either.
            for symbol in spellings_of(number):
                if symbol in size.node.expr.free_symbols and symbol not in symbols:
                    proxy = fx.Proxy(self._values[node], tracer)
                    symbols[symbol] = getattr(proxy, method)(axis) if method else proxy
        result = sympy_interp(PythonReferenceAnalysis, symbols, size.node.expr)
        return result.node if isinstance(result, fx.Proxy) else result
