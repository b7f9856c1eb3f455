"""Turns writes of equal parts that fill a tensor into one `cat`, which a kernel can store part by part.

The gradient of `y[..., ::2]` and `y[..., 1::2]` is the sum of two tensors that are half zeros. It is also those two
gradients interleaved, and that needs neither the zeros nor the sum.
"""

from typing import Any, NamedTuple

from torch import fx
from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true

from matweld.frontends.aten.queries import aten, is_tensor, is_zero, same, shape, value
from matweld.frontends.aten.updates import SLICE_SCATTERS, input_scatters

_SLICES = aten.slice_scatter.default, aten.slice_backward.default
_SELECTS = aten.select_scatter.default, aten.select_backward.default
_OF_ASSIGNMENTS = aten.copy.default, aten.slice.Tensor, aten.select.int
_ZEROS = aten.zeros.default, aten.zeros_like.default, aten.new_zeros.default
# Indexing with `:` leaves these. Each gives this operand, if that has the result's shape.
_WHOLE = {aten.slice.Tensor: 0, aten.alias.default: 0, aten.slice_backward.default: 0, aten.slice_scatter.default: 1}
MAX_DEPTH = 12  # of the ops that are followed back from a tensor


class _Write(NamedTuple):
    """`source` goes to every `step`-th place of `axis` from `start`. It lacks that axis if one place was selected."""

    source: fx.Node
    axis: int
    start: Any
    step: Any


def merge_scatters(graph: fx.Graph) -> None:
    """The graph is functional and its nodes have fake values. A symbolic size that is compared gains a guard."""
    in_place = input_scatters(graph)
    for node in graph.nodes:
        if node.target in SLICE_SCATTERS and node not in in_place:
            _skip_copy(node)
        elif node.target is aten.add.Tensor and not node.kwargs:
            _skip_empty_write(node)
    for node in reversed(graph.nodes):
        if node.users and node not in in_place and node.target in (*_SLICES, *_SELECTS, aten.add.Tensor):
            writes = last_writes(node)
            with graph.inserting_before(node):
                joined = _joined(node, writes) if len(writes) > 1 else None
            if joined:
                joined.meta = node.meta | {"val": joined.meta["val"]}
                node.replace_all_uses_with(joined)
                _erase_unused(node)


def _skip_copy(scatter: fx.Node) -> None:
    """An assignment to a slice copies the value over that slice, and then scatters the copy."""
    copy: Any = scatter.args[1]
    if copy.target is aten.copy.default:
        old, new = map(value, copy.args[:2])
        if is_tensor(new) and (old.dtype, old.device) == (new.dtype, new.device) and same(old.shape, new.shape):
            scatter.update_arg(1, copy.args[1])
            _erase_unused(copy)


def _skip_empty_write(total: fx.Node) -> None:
    """The gradient of an empty slice, such as the part of a head that is not rotated, adds zeros."""
    for term in total.all_input_nodes:
        is_empty = term.target is aten.slice_scatter.default and statically_known_true(value(term.args[1]).numel() == 0)
        if is_empty and is_zero(zeros := term.all_input_nodes[0]):
            total.replace_input_with(term, zeros)
            _erase_unused(term)


def last_writes(node: fx.Node) -> list[_Write]:
    return _writes(node, MAX_DEPTH)[0]


def _writes(node: Any, depth: int) -> tuple[list[_Write], bool]:
    """Returns the last writes that made the node's value, and whether it is zero outside of them."""
    op = getattr(node, "target", None)
    if op is aten.add.Tensor and depth and not node.kwargs and len(node.args) == 2:
        terms = [_writes(x, depth - 1) for x in node.args]
        if all(writes and on_zeros for writes, on_zeros in terms):
            is_alike = all(same(shape(x), shape(node)) for x in node.args)
            return (terms[0][0] + terms[1][0], True) if is_alike else ([], False)
    if op in _WHOLE and depth and same(shape(source := node.args[_WHOLE[op]]), shape(node)):
        return _writes(source, depth - 1) if value(source).dtype is value(node).dtype else ([], False)
    if op not in (*_SLICES, *_SELECTS) or not depth or node.kwargs:
        return [], op in _ZEROS or (op is aten.full.default and node.args[1] == 0)
    defaults: list[Any] = [0, None, None, 1]
    dim, start, _, step = [*map(value, node.args[2:]), *defaults[len(node.args) - 2 :]]
    axis, start = dim % value(node).ndim, 0 if start is None else start
    if guard_or_false(start < 0):
        start = start + value(node).shape[axis]
    if op in (aten.slice_backward.default, aten.select_backward.default):
        return [_Write(node.args[0], axis, start, step)], True
    earlier, on_zeros = _writes(node.args[0], depth - 1)
    return [*earlier, _Write(node.args[1], axis, start, step)], on_zeros


def _joined(node: fx.Node, writes: list[_Write]) -> fx.Node | None:
    """Returns the node's value as a concatenation, if the writes are equal parts that fill it."""
    whole, (first, axis, _, step), count = value(node), writes[0], len(writes)
    is_selected, is_interleaved = value(first).ndim < whole.ndim, guard_or_false(step == count)
    size = 1 if is_selected else value(first).shape[axis]
    part = (*whole.shape[:axis], *(() if is_selected else (size,)), *whole.shape[axis + 1 :])
    if any(x.axis != axis or value(x.source).dtype is not whole.dtype for x in writes) or not whole.is_contiguous():
        return None
    parts = []
    for number in range(count):
        start, step = (number, count) if is_interleaved else (number * size, 1)
        parts += [x.source for x in writes if guard_or_false(x.step == step) and guard_or_false(x.start == start)][:1]
    is_filled = len(parts) == count and guard_or_false(size * count == whole.shape[axis])
    if not is_filled or not guard_or_false(whole.numel() > 0) or not all(same(shape(x), part) for x in parts):
        return None
    if not is_selected and not is_interleaved:
        return _call(aten.cat.default, node, parts, axis)
    new_axis = axis + 1 if is_interleaved else axis
    stacked = _call(aten.cat.default, node, [_call(aten.unsqueeze.default, node, x, new_axis) for x in parts], new_axis)
    if is_selected:
        return stacked
    sizes = [n if isinstance(n, int) else _call(aten.sym_size.int, node, first, i) for i, n in enumerate(part)]
    return _call(aten.reshape.default, node, stacked, [-1 if i == axis else n for i, n in enumerate(sizes)])


def _call(op: Any, like: fx.Node, *args: Any) -> fx.Node:
    """Adds a node with its fake value. It belongs to the same pass and source line as `like`."""
    node = like.graph.call_function(op, args)
    with value(like).fake_mode:
        result = op(*fx.map_arg(args, value))
    node.meta = {name: x for name, x in like.meta.items() if name != "tensor_meta"} | {"val": result}
    return node


def _erase_unused(node: fx.Node) -> None:
    """Erases a chain of writes, with their copies and sums. Other dead nodes stay, since a random draw must."""
    pending = {node}
    while pending:
        pending.remove(node := max(pending))  # FX nodes compare by their order in the graph
        if not node.users and node.target in (*_SLICES, *_SELECTS, *_OF_ASSIGNMENTS, aten.add.Tensor):
            pending.update(node.all_input_nodes)
            node.graph.erase_node(node)
