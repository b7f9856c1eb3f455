"""What the host does around a fusion that writes to its inputs.

A result that is a written input, or a view of one, is taken from the argument itself. An input of which only one slice
is used is passed as that slice, so that every position in a KV cache has the same geometry and the same program.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import fx

from matweld.frontends.aten import graphs
from matweld.frontends.torch.aliases import aliased, refuse_writes, root
from matweld.frontends.torch.runner import Host, is_number
from matweld.fusion.errors import DefinitionError
from matweld.runtime.torch_private import version_of

aten = torch.ops.aten
_SLICES = aten.slice.Tensor, aten.select.int, aten.alias.default

Compile = Callable[[fx.GraphModule, Sequence[Any]], Callable[..., Any]]


def written_examples(module: fx.GraphModule) -> Iterator[fx.Node]:
    """Yields the inputs of Dynamo's graph that it wrote while it traced."""
    for node in module.graph.find_nodes(op="placeholder"):
        if any(not x.is_inference() and version_of(x) for x in graphs.example_tensors(node)):
            yield node


def refuse_gradients(module: fx.GraphModule) -> None:
    for node in written_examples(module):
        x, given = node.meta["example_value"], node.meta["grapharg"].example
        if x.grad_fn is not None and (torch.is_grad_enabled() or not given.requires_grad):
            raise DefinitionError(
                "the function writes in place to an argument or a captured tensor that then needs a gradient, which a"
                " fusion cannot give it; write under torch.no_grad(), write a detached value, or return the new value"
            )


def with_writes(
    traced: fx.GraphModule, inputs: Sequence[Any], names: list[tuple[float, str]], compile_graph: Compile
) -> Callable[..., Any]:
    """Returns a function like `traced`, an ATen graph that may write. `compile_graph` gets what is left of it.

    The inputs' `names` gain one for each slice that becomes an input.
    """
    refuse_writes(graph := traced.graph)
    placeholders = graph.find_nodes(op="placeholder")
    written = {root(x) for node in graph.nodes for x in graphs.written(node)}.intersection(placeholders)
    if not written:
        return compile_graph(traced, inputs)
    host = Host(placeholders)
    outputs: Any = graph.output_node().args[0]
    arguments, inputs = list(map(host.value, placeholders)), list(inputs)
    views = {x: _view(host, x, host.value) for x in outputs if isinstance(x, fx.Node) and root(x) in written}
    computed = [x for x in outputs if not isinstance(x, fx.Node) or x not in views]
    graph.output_node().args = (computed,)
    for given in filter(written.__contains__, placeholders):
        if slices := _only_slice(given):
            arguments.append(_view(host, slices[0], host.argument))
            inputs.append(_as_input(slices, given))
            place, name = names[placeholders.index(given)]
            names.append((place, f"{name}_slice"))
    results = host.graph.call_function(operator.call, (host.graph.get_attr("rest"), *arguments))
    numbered = (host.graph.call_function(operator.getitem, (results, i)) for i in range(len(computed)))
    host.graph.output(tuple([views[x] if isinstance(x, fx.Node) and x in views else next(numbered) for x in outputs]))
    return fx.GraphModule({"rest": compile_graph(traced, inputs)}, host.graph).forward


def _view(host: Host, node: fx.Node, of_input: Callable[[fx.Node], Any]) -> Any:
    """Takes the same view on the host. An op in place gives the tensor that it wrote."""
    if (base := aliased(node)) is None:
        return of_input(node)
    own = _view(host, base, of_input)
    if any(graphs.written(node.all_input_nodes[0] if node.target is operator.getitem else node)):
        return own
    return host.graph.node_copy(node, lambda arg: own if arg is base else host.value(arg))


def _only_slice(given: fx.Node) -> list[fx.Node]:
    """The spellings of the one slice through which the input is used, if its place may change between calls."""
    found: dict[fx.Node, tuple[object, ...]] = {}
    pending: list[tuple[fx.Node, tuple[object, ...]]] = [(given, ())]
    is_varying = False
    while pending:
        node, path = pending.pop()
        for user in node.users:
            if user.target in _SLICES:
                is_varying |= len(user.all_input_nodes) > 1
                pending.append((user, (*path, user.target, str(fx.map_arg(user.args[1:], lambda x: x.meta["val"])))))
            elif not is_number(user):
                found[node] = path
    return sorted(found) if is_varying and len(set(found.values())) == 1 and given not in found else []


def _as_input(slices: list[fx.Node], given: fx.Node) -> torch.Tensor:
    """Puts a new last input in the place of the slices, and returns its fake tensor."""
    graph, part = given.graph, slices[0].meta["val"]
    with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
        new = graph.placeholder(f"{given.name}_part")
    for node in slices:
        node.replace_all_uses_with(new)
    for node in reversed(graph.nodes):
        if not node.users and node.op == "call_function" and (node.target in _SLICES or is_number(node)):
            graph.erase_node(node)
    with part.fake_mode:
        new.meta["val"] = torch.empty_strided(part.shape, part.stride(), dtype=part.dtype, device=part.device)
    return new.meta["val"]
