"""Follows one axis of a tensor through views and pointwise ops, and computes those ops on a part of that axis.

It judges by the sizes of the call that is being traced. Only a chain that is taken apart adds guards on those.
"""

import math
from collections.abc import Callable, Container
from fractions import Fraction

from torch import fx
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from matweld.frontends.aten.graphs import example
from matweld.frontends.aten.queries import (
    PERMUTES,
    aten,
    axis_order,
    dependents,
    first,
    is_pointwise,
    is_reshape,
    is_tensor,
    same,
    shape,
    value,
)
from matweld.frontends.aten.rewrites.editor import Editor

Cut = tuple[Fraction, Fraction]  # where a part begins and ends, as shares of the axis, which a reshape does not change
ALIGNED = 8  # elements, at multiples of which a part of a 16-bit operand can start without a copy


def sizes_of(node: fx.Node) -> list[int]:
    return list(map(example, shape(node)))


def is_sized(node: fx.Node) -> bool:
    """Whether the node is a tensor that has elements, and no size that depends on data."""
    return is_tensor(node) and not has_free_unbacked_symbols(value(node)) and 0 not in sizes_of(node)


def axis_after(node: fx.Node, operand: fx.Node, axis: int) -> int | None:
    """The node's axis that begins with this one of its operand, if the node only moves or maps the elements."""
    if not is_sized(node):
        return None
    if node.target in PERMUTES:
        return axis_order(node).index(axis)
    sizes, own = sizes_of(operand), sizes_of(node)
    if is_pointwise(node):
        return axis + len(own) - len(sizes) if math.prod(own) == math.prod(sizes) else None
    if not is_reshape(node) or first(node) is not operand:
        return None
    return next((i for i, size in enumerate(own) if size > 1 and math.prod(own[i:]) == math.prod(sizes[axis:])), None)


class Chain:
    """The nodes that `root` passes into, each with the place of its `axis`. `ends` are the other readers of those.

    There are no `ends` if one of them is not among the `wanted` ops.
    """

    def __init__(self, editor: Editor, root: fx.Node, axis: int, wanted: Container[object]) -> None:
        self.editor, self.root, self.axes = editor, root, {root: axis}
        self.ends: list[tuple[fx.Node, fx.Node]] = []  # a reader, and the node that it reads
        self.sizes: list[fx.Node] = []  # the readers of only a size
        self._parts: dict[tuple[fx.Node, Cut], fx.Node] = {}
        pending = set(root.users)
        while pending:
            pending.remove(node := min(pending))  # FX nodes compare by their order in the graph
            operands = [x for x in node.all_input_nodes if x in self.axes]
            places = {axis_after(node, x, self.axes[x]) for x in operands}
            if node.target is aten.sym_size.int:
                self.sizes.append(node)
            elif len(places) == 1 and (place := places.pop()) is not None:
                self.axes[node] = place
                pending.update(node.users)
            elif node.target in wanted:
                self.ends += [(node, x) for x in operands]
            elif node.users or node.op == "output" or node.is_impure():
                self.ends = []
                return

    def allows(self, cuts: list[Cut]) -> bool:
        """Whether each cut falls between two indices in every node."""
        return all((end * self.width(node)).denominator == 1 for node in self.axes for cut in cuts for end in cut)

    def width(self, node: fx.Node) -> int:
        return sizes_of(node)[self.axes[node]]

    def guard(self) -> None:
        """Fixes the size of the axis, and what lies inside it on both sides of a reshape."""
        for node, axis in self.axes.items():
            same([shape(node)[axis]], [self.width(node)])
            if node is not self.root and is_reshape(node):
                same(*([math.prod(shape(x)[self.axes[x] :])] for x in (node, first(node))))

    def part(self, node: fx.Node, cut: Cut, of_root: Callable[[Cut], fx.Node]) -> fx.Node:
        """The part of a node of the chain. It stands where the node does, and so belongs to the same pass."""
        if (node, cut) not in self._parts:
            axis = self.axes[node]
            parts = {x: self.part(x, cut, of_root) for x in node.all_input_nodes if x in self.axes}
            self.editor.move_to(node)
            self._parts[node, cut] = (
                of_root(cut) if node is self.root else _repeated(self.editor, node, axis, cut, parts)
            )
        return self._parts[node, cut]

    def release_sizes(self) -> None:
        """Reads the sizes elsewhere, so that nothing keeps the whole tensors."""
        editor = self.editor
        later = dependents(editor.graph, [self.root]) if self.sizes else set()
        for node in self.sizes:
            editor.move_to(first(node))
            if isinstance(other := editor.size(value(node), later), fx.Node):
                editor.substitute(node, other)
                continue
            for user in list(node.users):
                user.args, user.kwargs = fx.map_arg((user.args, user.kwargs), lambda x: other if x is node else x)  # noqa: B023
            editor.substitute(node, first(node))  # which has it erased


def _repeated(editor: Editor, node: fx.Node, axis: int, cut: Cut, parts: dict[fx.Node, fx.Node]) -> fx.Node:
    """A part of the node, from the `parts` of some operands and slices of the others."""
    if is_pointwise(node):
        from_end = axis - value(node).ndim
        return editor.repeat(node, lambda x: parts.get(x) or sliced(editor, x, from_end, cut))
    operand = parts.get(first(node)) or sliced(editor, first(node), axis_order(node)[axis] - value(node).ndim, cut)
    if node.target in PERMUTES or node.target is aten.clone.default:
        return editor.repeat(node, lambda _: operand)
    sizes = [*shape(node)[:axis], int((cut[1] - cut[0]) * sizes_of(node)[axis]), *shape(node)[axis + 1 :]]
    return editor.call(aten.reshape.default, operand, list(map(editor.size, sizes)))


def sliced(editor: Editor, node: fx.Node, axis: int, cut: Cut) -> fx.Node:
    """A part of a tensor along an axis from its end, unless it is broadcast there. A prologue is cut at its inputs."""
    size = shape(node)[axis] if value(node).ndim >= -axis else 1
    if example(size) == 1:
        return node
    axis += value(node).ndim
    if len(node.users) == 1 and (is_pointwise(node) or node.target in PERMUTES):
        return _repeated(editor, node, axis, cut, {})
    return editor.call(aten.slice.Tensor, node, axis, *(int(int(size) * end) for end in cut))
