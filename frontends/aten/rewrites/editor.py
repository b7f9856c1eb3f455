"""Adds and replaces nodes in an ATen graph whose nodes hold fake values.

The ops that it adds are valid both for `fuse` and after Inductor's decompositions.
"""

import contextlib
import functools
import operator
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true

from matweld.frontends.aten.graphs import example
from matweld.runtime.torch_private import DisableAutocast, enable_python_dispatcher

aten, prims = torch.ops.aten, torch.ops.prims

Size = int | torch.SymInt
Rule = Callable[["Editor", fx.Node], fx.Node | None]  # gives the node's replacement, or None if it does not apply

CAST = prims.convert_element_type.default
MAX_PASSES = 16  # over the graph; a rule's result needs another only if a further rule applies to it
HALVES = torch.float16, torch.bfloat16
PERMUTES = aten.t.default, aten.transpose.int, aten.permute.default
# These keep every element, in its order.
_RESHAPES = {
    *(aten.view.default, aten._unsafe_view.default, aten.reshape.default, aten.unsqueeze.default, aten.clone.default),
    *(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims, aten.alias.default, aten.detach.default),
}
_SIZE_OPS = {"Add": operator.add, "Mul": operator.mul, "FloorDiv": operator.floordiv}  # by SymPy's names
_INHERITED = (  # the keys of `meta` that say where a node comes from
    "stack_trace",
    "nn_module_stack",
    "fwd_nn_module_stack",
    "seq_nr",
    "partitioner_tag",
    "custom",
    "recompute",
    "ac_graph_id",
)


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


def _is_transpose(node: fx.Node) -> bool:
    if node.target not in PERMUTES or value(node).ndim < 2:
        return False
    rank, dims = value(node).ndim, list[Any](node.args[1:])
    if node.target is aten.permute.default:
        return [dim % rank for dim in dims[0]] == [*range(rank - 2), rank - 1, rank - 2]
    return node.target is aten.t.default or {dim % rank for dim in dims} == {rank - 2, rank - 1}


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


class Editor:
    """A rule may add nodes that it does not use in the end. They are erased after it."""

    def __init__(self, graph: fx.Graph) -> None:
        self.graph = graph
        self._anchor: fx.Node  # the node that a rule is applied to
        self._unused: list[fx.Node] = []  # the nodes that may have no user
        self._replacements = 0
        # These inputs may be written before a copy's last reader has run, so none stands in for its copy.
        inputs = graph.find_nodes(op="placeholder")
        self._volatile = {x for x in inputs if not is_tangent(x)} if any(map(is_tangent, inputs)) else written(graph)

    def apply(self, *rules: Rule) -> None:
        """Applies the rules until none changes anything."""
        for _ in range(MAX_PASSES):
            before = self._replacements
            for node in self.graph.nodes:
                if node.op == "call_function" and node.users and _has_elements(node):
                    self._apply_first(rules, node)
            if self._replacements == before:
                return
            self._sort()

    @property
    def has_changed(self) -> bool:
        return self._replacements > 0

    @contextlib.contextmanager
    def editing(self, anchor: fx.Node) -> Iterator[None]:
        """For a change that is no rule."""
        self._anchor = anchor
        yield
        self._erase_unused()
        self._sort()

    def _apply_first(self, rules: Sequence[Rule], node: fx.Node) -> None:
        self._anchor = node
        new = next(filter(None, (rule(self, node) for rule in rules)), None)
        if new and viewed(new) not in self._volatile:
            self.replace(node, new)
        self._erase_unused()

    def _erase_unused(self) -> None:
        erased: set[fx.Node] = set()
        while self._unused:
            unused = self._unused.pop()
            if not unused.users and unused not in erased and not unused.is_impure():
                erased.add(unused)
                self._unused += unused.all_input_nodes
                self.graph.erase_node(unused)

    def replace(self, old: fx.Node, new: fx.Node) -> None:
        """The new value takes the old one's shape, dtype and strides. An output gets memory of its own."""
        new = self.reshape(self.cast(new, value(old).dtype), shape(old))
        if new is old:
            return
        is_shared = is_view(new) or new not in self._unused
        is_output = any(reader.op == "output" for reader in readers(old, is_view))
        if (is_shared and is_output) or not same(value(new).stride(), value(old).stride()):
            order = sorted(range(value(old).ndim), key=lambda axis: -example(value(old).stride(axis)))
            copy = self.add(aten.clone.default, self._permute(new, order), memory_format=torch.contiguous_format)
            if is_output:  # Inductor drops a copy unless its fake has the storage of an output's fake
                with value(old).fake_mode, enable_python_dispatcher():
                    copy.meta["val"] = value(old).permute(order).contiguous()
            new = self._permute(copy, [order.index(axis) for axis in range(len(order))])
        self.substitute(old, new)

    def substitute(self, old: fx.Node, new: fx.Node) -> None:
        """Replaces a node by another as that is."""
        if new is not old:
            old.replace_all_uses_with(new)
            self._unused.append(old)
            self._replacements += 1

    def call(self, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
        """The node that calls the op with these arguments, which is added unless the graph has it."""
        operands: list[fx.Node] = []
        fx.map_arg(args, operands.append)
        known = operands[0].users if operands else self.graph.find_nodes(op="call_function", target=op)
        found = (x for x in known if x.target is op and repr((x.args, x.kwargs)) == repr((args, kwargs)))  # 1 == 1.0
        return next(found, None) or self.add(op, *args, **kwargs)

    def add(self, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
        with value(self._anchor).fake_mode, enable_python_dispatcher(), DisableAutocast(), torch.no_grad():
            result = op(*fx.map_arg(args, value), **fx.map_arg(kwargs, value))
        with self.graph.inserting_before(self._anchor):
            node = self.graph.call_function(op, args, kwargs)
        node.meta = {key: self._anchor.meta[key] for key in _INHERITED if key in self._anchor.meta} | {"val": result}
        self._unused.append(node)
        return node

    def repeat(self, node: fx.Node, replaced: Callable[[fx.Node], fx.Node]) -> fx.Node:
        """The node's op on other tensors."""
        args, kwargs = fx.map_arg((node.args, node.kwargs), lambda x: replaced(x) if is_tensor(x) else x)
        new = self.call(node.target, *args, **kwargs)
        new.meta |= {key: node.meta[key] for key in ("original_aten", "stack_trace") if key in node.meta}
        return new

    def move_to(self, node: fx.Node) -> None:
        """Until the rule returns, new nodes go before this one, and come from where it does."""
        self._anchor = node

    def size(self, size: Size, avoided: Container[fx.Node] = ()) -> fx.Node | int:
        """An argument that stands for the size of some tensor's axis. It is read as early in the graph as it can be.

        Where only `avoided` nodes have that size, it is computed from other sizes if it can be.
        """
        if isinstance(size, int):
            return size
        found = self._size(size.node.expr, avoided)
        found = self._size(size.node.expr, ()) if found is None else found
        assert found is not None, f"no tensor of the graph has the size {size}"
        return found

    def _size(self, expr: Any, avoided: Container[fx.Node]) -> fx.Node | int | None:
        if expr.is_Integer:
            return int(expr)
        for node in self.graph.nodes:
            # An input whose size is no plain symbol stands for an output, and is never passed.
            if not is_tangent(node) and node not in avoided and (node.op != "placeholder" or expr.is_Symbol):
                for axis, other in enumerate(shape(node) if is_tensor(node) else [value(node)]):
                    if isinstance(other, torch.SymInt) and other.node.expr == expr:
                        return self.call(aten.sym_size.int, node, axis) if is_tensor(node) else node
        if (op := _SIZE_OPS.get(type(expr).__name__)) is None:
            return None
        parts = [self._size(part, avoided) for part in expr.args]
        return None if None in parts else functools.reduce(functools.partial(self.call, op), parts)

    def reshape(self, node: fx.Node, sizes: Sequence[Size]) -> fx.Node:
        """One of the sizes may be -1."""
        for candidate in (node, base := unreshaped(node)):
            given = shape(candidate)
            if len(given) == len(sizes):
                pairs = [
                    pair for pair in zip(given, sizes, strict=True) if not isinstance(pair[1], int) or pair[1] >= 0
                ]
                if all(guard_or_false(a == b) for a, b in pairs):
                    return candidate
        return self.call(aten.reshape.default, base, list(map(self.size, sizes)))

    def cast(self, node: fx.Node, dtype: torch.dtype) -> fx.Node:
        return node if value(node).dtype is dtype else self.call(CAST, node, dtype)

    def transpose(self, node: fx.Node) -> fx.Node:
        rank = value(node).ndim
        return self._permute(node, [*range(rank - 2), rank - 1, rank - 2])

    def _permute(self, node: fx.Node, order: list[int]) -> fx.Node:
        return node if order == sorted(order) else self.call(aten.permute.default, node, order)

    def arange(self, size: Size, dtype: torch.dtype = torch.int64) -> fx.Node:
        options = {"start": 0, "step": 1, "dtype": dtype, "device": value(self._anchor).device, "requires_grad": False}
        return self.call(prims.iota.default, self.size(size), **options)

    def full(self, sizes: Sequence[Size], number: float, dtype: torch.dtype) -> fx.Node:
        device = value(self._anchor).device
        return self.add(aten.full.default, list(map(self.size, sizes)), number, dtype=dtype, device=device)

    def masked(self, keeps: fx.Node, node: fx.Node) -> fx.Node:
        """The node where `keeps` holds, and zero elsewhere."""
        return self.call(aten.where.self, keeps, node, self.full([], 0, value(node).dtype))

    def beside(self, node: fx.Node, other: fx.Node) -> fx.Node:
        """The node's value, as a function of `other` too. So the kernel that computes `other` can store it."""
        return self.call(aten.where.self, self.full([], True, torch.bool), node, other)

    def _sort(self) -> None:
        """Moves each node that is read before its place up to its first reader."""
        for node in list(self.graph.nodes):
            pending = [node]
            while pending:
                reader = pending.pop()
                for late in [x for x in reader.all_input_nodes if x > reader]:
                    assert late is not node, f"{node} depends on itself"
                    reader.prepend(late)
                    pending.append(late)


def _has_elements(node: fx.Node) -> bool:
    is_dense = is_tensor(node) and value(node).layout is torch.strided
    return is_dense and not any(isinstance(size, int) and size == 0 for size in shape(node))
