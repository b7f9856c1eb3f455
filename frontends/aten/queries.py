"""What the front ends ask of the nodes of an ATen graph, which hold fake values."""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true

aten, prims = torch.ops.aten, torch.ops.prims

Size = int | torch.SymInt

CAST = prims.convert_element_type.default
HALVES = torch.float16, torch.bfloat16
PERMUTES = aten.t.default, aten.transpose.int, aten.permute.default
# These keep every element, in its order.
_RESHAPES = {
    *(aten.view.default, aten._unsafe_view.default, aten.reshape.default, aten.unsqueeze.default, aten.clone.default),
    *(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims, aten.alias.default, aten.detach.default),
}


def value(x: Any) -> Any:
    return x.meta.get("val") if isinstance(x, fx.Node) else x


def is_tensor(x: Any) -> bool:
    return isinstance(value(x), torch.Tensor)


def shape(node: fx.Node) -> tuple[Size, ...]:
    return tuple(value(node).shape)


def same(first: Sequence[Size], second: Sequence[Size]) -> bool:
    """Whether two shapes are equal. The answer becomes a guard, and is no for sizes that depend on data."""
    return len(first) == len(second) and all(guard_or_false(a == b) for a, b in zip(first, second, strict=True))


def is_one(size: Size) -> bool:
    return isinstance(size, int) and size == 1


def argument(node: fx.Node, position: int, name: str, default: Any = None) -> Any:
    return node.args[position] if position < len(node.args) else node.kwargs.get(name, default)


def first(node: fx.Node) -> fx.Node:
    return node.all_input_nodes[0]


def is_reshape(node: fx.Node) -> bool:
    if node.target is aten.expand.default or node.target is aten.slice.Tensor:
        return statically_known_true(value(node).numel() == value(first(node)).numel())
    return node.target in _RESHAPES


def is_cast(node: fx.Node) -> bool:
    return node.target is CAST or (
        node.target is aten._to_copy.default and value(node).device == value(first(node)).device
    )


def is_widening(node: fx.Node) -> bool:
    """Whether the node is a cast from 16 bits to float32."""
    is_from_half = is_cast(node) and value(first(node)).dtype in HALVES
    return is_from_half and value(node).dtype is torch.float32


def is_pointwise(node: fx.Node) -> bool:
    """Whether each element of the result is a function of the operands' elements at its own index."""
    tags = getattr(node.target, "tags", ())
    is_function = torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags
    is_untagged = node.target in (aten.masked_fill.Scalar, aten.floor_divide.default) or is_cast(node)
    return is_tensor(node) and (is_function or is_untagged) and node.target not in _RESHAPES


def is_zero(x: Any) -> bool:
    """Whether the argument is the number 0, or a tensor that is filled with it."""
    if not isinstance(x, fx.Node):
        return x == 0
    if x.target is aten.full.default or x.target is aten.full_like.default:
        return is_zero(x.args[1])
    if x.target is aten.scalar_tensor.default or is_reshape(x):
        return is_zero(x.args[0])
    return x.target in (aten.zeros.default, aten.zeros_like.default, aten.new_zeros.default)


def unreshaped(node: fx.Node, trailing: int = 0) -> fx.Node:
    """The earliest tensor of which the node is a reshape that keeps its last `trailing` axes."""
    found, kept = node, shape(node)[value(node).ndim - trailing :]
    while is_reshape(node):
        node = first(node)
        if not trailing or same(shape(node)[-trailing:], kept):
            found = node
    return found


def untransposed(node: fx.Node) -> tuple[fx.Node, bool]:
    """The tensor behind any transposes of the last two axes, and whether their number is odd."""
    is_transposed = False
    while True:
        if _is_transpose(node):
            node, is_transposed = first(node), not is_transposed
        elif (
            is_reshape(node)
            and len(shape(base := unreshaped(node))) == len(shape(node))
            and same(shape(base), shape(node))
        ):
            node = base
        else:
            return node, is_transposed


def axis_order(permute: fx.Node) -> list[int]:
    """The operand's axis for each of the result's, for one of `PERMUTES`."""
    rank = value(permute).ndim
    if permute.target is aten.permute.default:
        return [axis % rank for axis in argument(permute, 1, "dims")]
    one, other = (axis % max(rank, 1) for axis in list[Any](permute.args[1:]) or (0, -1))
    return [other if axis == one else one if axis == other else axis for axis in range(rank)]


def _is_transpose(node: fx.Node) -> bool:
    rank = value(node).ndim if node.target in PERMUTES else 0
    return rank > 1 and axis_order(node) == [*range(rank - 2), rank - 1, rank - 2]


def readers(node: fx.Node, passes: Callable[[fx.Node], bool] = is_reshape) -> list[fx.Node]:
    """The ops that read the node's elements, behind the ops that `passes`, and the graph's output if it holds them."""
    users = (user for user in node.users if not isinstance(value(user), int | torch.SymInt))
    return [reader for user in users for reader in (readers(user, passes) if passes(user) else [user])]


def is_view(node: fx.Node) -> bool:
    """Whether the node may share its operand's memory, as each part of a split does."""
    op = first(node) if node.target is operator.getitem else node
    return getattr(op.target, "is_view", False) or is_reshape(op)


def viewed(node: fx.Node) -> fx.Node:
    """The tensor behind any views."""
    while is_view(node):
        node = first(node)
    return node


def is_tangent(node: fx.Node) -> bool:
    return node.op == "placeholder" and "tangents" in str(node.target)


def gradients(graph: fx.Graph) -> set[fx.Node]:
    """The nodes of a joint graph that depend on a tangent."""
    return dependents(graph, filter(is_tangent, graph.nodes))


def forward_pass(graph: fx.Graph) -> set[fx.Node]:
    """The nodes that an output needs which depends on no tangent, and those that write an input."""
    of_tangents, found = gradients(graph), set[fx.Node]()
    for node in reversed(graph.nodes):
        is_root = node.target is aten.copy_.default or any(user.op == "output" for user in node.users)
        if node not in of_tangents and (is_root or not found.isdisjoint(node.users)):
            found.add(node)
    return found


def exact_values(graph: fx.Graph, operands_of: Callable[[fx.Node], list[fx.Node]]) -> set[fx.Node]:
    """The nodes that lead to a discontinuous op, and so must be rounded as in eager.

    A foreign op that takes gradients, such as a custom attention's backward pass, is taken to be linear in them.
    """
    of_tangents, exact = gradients(graph), set[fx.Node]()
    for node in reversed(graph.nodes):
        if node in exact and not isinstance(value(node), int | torch.SymInt):
            exact.update(node.all_input_nodes)
        elif node not in of_tangents or getattr(node.target, "namespace", None) in ("aten", "prims"):
            exact.update(operands_of(node))
    return exact


def is_beside(node: fx.Node) -> bool:
    """Whether `Editor.beside` has made the node."""
    return node.target is aten.where.self and first(node).target is aten.full.default and first(node).args[1] is True


def written(graph: fx.Graph) -> set[fx.Node]:
    """The inputs that the graph writes at its end."""
    return {viewed(first(node)) for node in graph.find_nodes(op="call_function", target=aten.copy_.default)}


def dependents(graph: fx.Graph, roots: Iterable[fx.Node]) -> set[fx.Node]:
    """The roots, and the nodes that depend on one."""
    found = set(roots)
    for node in graph.nodes:
        if not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found
