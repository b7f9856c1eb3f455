"""Writes products of complex tensors in real numbers, in Dynamo's graph and before a gradient is derived from it.

Meta's Llama spells rotary positions as `view_as_real(view_as_complex(x) * table)`, and no kernel has a complex dtype.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from matweld.frontends.aten.builder import memory_order
from matweld.frontends.aten.graphs import example

Parts = tuple[fx.Node, fx.Node]  # real and imaginary

_PRODUCTS = {operator.mul, torch.mul, "mul"}
# These do the same to the real and to the imaginary part.
_MOVES: set[Any] = {operator.getitem, torch.reshape, torch.unsqueeze, torch.transpose}
_MOVES |= {"view", "reshape", "unsqueeze", "squeeze", "transpose", "permute", "expand", "contiguous", "to"}


def _is_complex(node: Any) -> bool:
    value = node.meta.get("example_value") if isinstance(node, fx.Node) else None
    return isinstance(value, torch.Tensor) and value.is_complex()


def _is_known(node: fx.Node) -> bool:
    """Whether the node, which makes or takes a complex tensor, has a spelling in real numbers."""
    if not _is_complex(node):
        is_result = node.target is torch.view_as_real and getattr(node.args[0], "target", None) in _PRODUCTS
        return not node.kwargs and (is_result or node.target == "size")
    value, operands = node.meta["example_value"], list(map(_is_complex, node.args))
    if value.dtype is not torch.complex64 or value.is_conj():
        return False
    if node.target in _MOVES:
        return operands[:1] == [True] and sum(map(_is_complex, node.all_input_nodes)) == 1 and _names_no_dtype(node)
    is_source = node.op == "placeholder" or node.target in (torch.view_as_complex, torch.polar)
    return not node.kwargs and (is_source or (node.target in _PRODUCTS and _are_factors(node.args)))


def _are_factors(args: Any) -> bool:
    """Whether they are two complex tensors, or one and a real scale that leaves its parts in float32."""
    tensors = [x.meta["example_value"] for x in args if _is_complex(x)]
    return len(tensors) == 2 or (len(tensors) == 1 and tensors[0].ndim > 0 and complex not in map(type, args))


def _names_no_dtype(node: fx.Node) -> bool:
    return not any(isinstance(x, torch.dtype) for x in (*node.args, *node.kwargs.values()))


def write_as_real(module: fx.GraphModule) -> None:
    """It changes nothing unless it knows every op on complex tensors. Only `view_as_real` then takes such an input."""
    graph = module.graph
    nodes = [node for node in graph.nodes if _is_complex(node) or any(map(_is_complex, node.all_input_nodes))]
    if not any(node.target is torch.view_as_real for node in nodes) or not all(map(_is_known, nodes)):
        return
    first, parts = next(node for node in graph.nodes if node.op != "placeholder"), dict[fx.Node, Parts]()
    for node in nodes:
        with graph.inserting_before(first if node.op == "placeholder" else node):
            if _is_complex(node):
                parts[node] = _parts(node, parts)
            elif node.target == "size":
                node.update_arg(0, parts[node.all_input_nodes[0]][0])
            else:
                _stack(node, parts[node.all_input_nodes[0]])
    for node in reversed(parts):
        if node.op != "placeholder":
            graph.erase_node(node)
    module.recompile()


def _stack(node: fx.Node, parts: Parts) -> None:
    """Makes the node its parts side by side, in the layout that it had, which a later `view` may depend on."""
    order = memory_order(example(node.all_input_nodes[0].meta["example_value"]))
    if list(order) == sorted(order):
        node.target, node.args = torch.stack, (list(parts), -1)
        return
    stacked = node.graph.call_function(
        torch.stack, ([node.graph.call_method("permute", (x, order)) for x in parts], -1)
    )
    node.target, node.args = torch.permute, (stacked, (*map(order.index, sorted(order)), len(order)))


def _parts(node: fx.Node, parts: dict[fx.Node, Parts]) -> Parts:
    def call(target: Any, *args: Any, **kwargs: Any) -> fx.Node:
        op = "call_method" if isinstance(target, str) else "call_function"
        added = node.graph.create_node(op, target, args, kwargs)
        added.meta = {name: node.meta[name] for name in ("stack_trace", "nn_module_stack") if name in node.meta}
        return added

    args: Any = node.args
    if node.op == "placeholder" or node.target is torch.view_as_complex:
        pairs = args[0] if node.op != "placeholder" else call(torch.view_as_real, node)
        return call("select", pairs, -1, 0), call("select", pairs, -1, 1)
    if (
        node.target is operator.getitem
        and isinstance(args[1], slice | fx.Node)
        and parts[args[0]][0].target == "select"
    ):
        pairs = call(operator.getitem, parts[args[0]][0].args[0], args[1])  # a kernel can then load whole pairs
        return call("select", pairs, -1, 0), call("select", pairs, -1, 1)
    if node.target is torch.polar:
        return call("mul", args[0], call("cos", args[1])), call("mul", args[0], call("sin", args[1]))
    if node.target in _MOVES:
        real, imaginary = (call(node.target, part, *args[1:], **node.kwargs) for part in parts[args[0]])
        return real, imaginary
    if scales := [x for x in args if not _is_complex(x)]:
        real, imaginary = (call("mul", part, *scales) for part in parts[next(filter(_is_complex, args))])
        return real, imaginary
    (a, b), (c, d) = parts[args[0]], parts[args[1]]
    return call("sub", call("mul", a, c), call("mul", b, d)), call("add", call("mul", a, d), call("mul", b, c))


def with_real_inputs(module: fx.GraphModule, compile_it: Callable[[list[Any]], Callable[..., Any]]) -> Any:
    """Compiles the module for its example inputs. One that only `view_as_real` takes is passed as that view."""
    inputs, viewed = module.graph.find_nodes(op="placeholder"), set[int]()
    for position, node in enumerate(inputs):
        if _is_complex(node) and [user.target for user in node.users] == [torch.view_as_real]:
            (view,), value = node.users, node.meta["example_value"]
            view.replace_all_uses_with(node)
            module.graph.erase_node(view)
            with value.fake_mode:
                node.meta["example_value"] = torch.view_as_real(value)
            viewed.add(position)
    if viewed:
        module.recompile()
    run = compile_it([node.meta["example_value"] for node in inputs])
    return (
        (lambda *args: run(*(torch.view_as_real(x) if i in viewed else x for i, x in enumerate(args))))
        if viewed
        else run
    )
