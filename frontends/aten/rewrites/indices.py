"""Recognises gathers and scatters of rows, and proves ranges and permutations of the integers that index them."""

import math
import operator
from typing import Any, NamedTuple

import torch
from torch import fx

from matweld.frontends.aten.queries import (
    Size,
    argument,
    aten,
    first,
    is_cast,
    is_one,
    is_reshape,
    is_tensor,
    is_zero,
    prims,
    same,
    shape,
    unreshaped,
    value,
)
from matweld.frontends.aten.rewrites.editor import Editor

INDEX_TYPES = torch.int64, torch.int32
SORTS = aten.sort.default, aten.sort.stable
CLAMPS = aten.clamp.default, aten.clamp_min.default, aten.clamp_max.default
_UNBOUNDED = -math.inf, math.inf


class Gathered(NamedTuple):
    """`source[rows]`, with an index of any rank."""

    source: fx.Node
    rows: fx.Node


class Scattered(NamedTuple):
    """`base[rows] = values`, or `+=` if it `adds`. `values` has a whole row for each index."""

    base: fx.Node
    rows: fx.Node
    values: fx.Node
    adds: bool


def as_gather(node: fx.Node) -> Gathered | None:
    """Only indexing counts a negative index from the end. The other ops are taken where there is none."""
    if node.target is aten.index.Tensor:
        index = _leading_index(node)
    elif node.target is aten.index_select.default or node.target is aten.gather.default:
        index = _index_along_rows(node, node.target is aten.gather.default)
    else:
        return None
    return Gathered(first(node), index) if index else None


def as_scatter(node: fx.Node) -> Scattered | None:
    values: Any
    if node.target is aten.index_put.default:
        index, values, adds = _leading_index(node), node.args[2], argument(node, 3, "accumulate", False)
    elif node.target in (aten.index_add.default, aten.index_copy.default) and node.kwargs.get("alpha", 1) == 1:
        index, values, adds = _index_along_rows(node, False), node.args[3], node.target is aten.index_add.default
    elif node.target in (aten.scatter_add.default, aten.scatter.src):
        index, values, adds = _index_along_rows(node, True), node.args[3], node.target is aten.scatter_add.default
    else:
        return None
    if index is None or value(values).dtype is not value(node).dtype or value(values).device != value(node).device:
        return None
    is_whole = same(shape(values), shape(index) + shape(node)[1:])
    return Scattered(first(node), index, values, adds) if is_whole else None


def _is_index(x: Any, of: fx.Node) -> bool:
    return is_tensor(x) and value(x).dtype in INDEX_TYPES and value(x).device == value(of).device and value(x).ndim > 0


def _leading_index(node: fx.Node) -> fx.Node | None:
    indices: Any = node.args[1]
    return indices[0] if _is_index(indices[0], node) and not any(indices[1:]) else None


def _index_along_rows(node: fx.Node, is_elementwise: bool) -> fx.Node | None:
    """The index of an op that takes `(tensor, dim, index)`. An elementwise one must repeat it along each row."""
    source, dim, index = list[Any](node.args[:3])
    rank = value(source).ndim
    if not rank or dim not in (0, -rank):
        return None
    if is_elementwise and rank > 1:
        if index.target is not aten.expand.default or not same(shape(index)[1:], shape(source)[1:]):
            return None
        column = first(index)
        if not same(shape(column), shape(index)[:1] + (1,) * (rank - 1)):
            return None
        while value(column).ndim > 1 and is_reshape(column):
            column = first(column)
        index = column
    return index if _is_index(index, node) and value(index).ndim == 1 and bounds(index)[0] >= 0 else None


def original(index: fx.Node) -> fx.Node:
    """The same integers in the same order, before any reshape, and any cast that loses none of them."""
    index = unreshaped(index)
    if is_cast(index) and value(index).dtype in INDEX_TYPES and is_integer(first(index)):
        is_wider = value(index).dtype.itemsize >= value(first(index)).dtype.itemsize
        if is_wider or is_permutation(first(index)) or fits(first(index), value(index).dtype):
            return original(first(index))
    return index


def is_integer(node: fx.Node) -> bool:
    return is_tensor(node) and value(node).dtype in (*INDEX_TYPES, torch.int16)


def fits(node: fx.Node, dtype: torch.dtype) -> bool:
    low, high = bounds(node)
    return torch.iinfo(dtype).min <= low and high <= torch.iinfo(dtype).max


def result_of(node: fx.Node, ops: tuple[Any, ...], position: int) -> fx.Node | None:
    """The call of one of these ops whose result at `position` the node is."""
    is_result = node.target is operator.getitem and node.args[1] == position and first(node).target in ops
    return first(node) if is_result else None


def ascending_sort(keys: fx.Node) -> fx.Node | None:
    """The sort of a vector into ascending order whose values these are."""
    sort = result_of(original(keys), SORTS, 0)
    return sort if sort and value(first(sort)).ndim == 1 and not argument(sort, 2, "descending") else None


def is_arange(node: fx.Node) -> bool:
    """Whether the node's elements are 0, 1, 2 and so on."""
    node = original(node)
    if node.target is prims.iota.default:
        counts = (node.kwargs["start"], node.kwargs["step"]) == (0, 1)
    elif node.target in (aten.arange.start, aten.arange.start_step):
        counts = (node.args[0], argument(node, 2, "step", 1)) == (0, 1)
    else:
        counts = node.target is aten.arange.default
    return counts and value(node).dtype in INDEX_TYPES


def as_division(node: fx.Node) -> tuple[fx.Node, Size, bool] | None:
    """For `x // n` or `x % n` of integers: `x`, `n`, and whether the node is the remainder."""
    is_floored = node.target is aten.div.Tensor_mode and node.kwargs.get("rounding_mode") == "floor"
    is_remainder = node.target is aten.remainder.Scalar
    if not (is_floored or is_remainder or node.target is aten.floor_divide.default):
        return None
    divisor = value(node.args[1])
    is_size = isinstance(divisor, torch.SymInt | int) and divisor > 0
    return (first(node), divisor, is_remainder) if is_size and is_integer(first(node)) else None


def bounds(node: fx.Node) -> tuple[float, float]:
    """No element of an integer tensor lies below the first or above the second."""
    if not is_integer(node):
        return _UNBOUNDED
    if is_reshape(node) or node.target is aten.expand.default or as_gather(node):
        return bounds(first(node))
    if is_cast(node):
        return bounds(first(node)) if fits(first(node), value(node).dtype) else _UNBOUNDED
    if sort := result_of(node, SORTS, 0):
        return bounds(first(sort))
    if call := result_of(node, (*SORTS, aten.topk.default), 1):
        dim = argument(call, 2 if call.target is aten.topk.default else 1, "dim", -1)
        return _below((shape(first(call)) or (1,))[dim])
    if is_arange(node) or _inverted(node):
        return _below(value(node).numel())
    if node.target in CLAMPS and (limits := clamp_limits(node)):
        low, high = (min(max(x, limits[0]), limits[1]) for x in bounds(first(node)))
        return low, high
    if (division := as_division(node)) and (division[2] or bounds(division[0])[0] >= 0):
        return 0, math.inf
    return _UNBOUNDED


def _below(size: Size) -> tuple[float, float]:
    return 0, size - 1 if isinstance(size, int) else math.inf


def clamp_limits(node: fx.Node) -> tuple[float, float] | None:
    """A clamp's limits, unless one is symbolic."""
    if node.target is aten.clamp_max.default:
        low, high = None, argument(node, 1, "max")
    else:
        low, high = argument(node, 1, "min"), argument(node, 2, "max")
    if isinstance(low, fx.Node) or isinstance(high, fx.Node):
        return None
    return -math.inf if low is None else low, math.inf if high is None else high


def is_within(index: fx.Node, size: Size) -> bool:
    """Whether every element is at least 0 and less than `size`."""
    low, high = bounds(index)
    if isinstance(size, int) and low >= 0 and high < size:
        return True
    if runs := as_runs(index):
        return same([runs.targets], [size])
    return is_permutation(index) and same([value(index).numel()], [size])


def is_permutation(node: fx.Node) -> bool:
    """Whether the node holds each number below its own count of elements once."""
    node = original(node)
    if sort := result_of(node, SORTS, 1):
        return value(first(sort)).ndim == 1
    if (gathered := as_gather(node)) and value(gathered.source).ndim == 1:
        return all(map(is_permutation, gathered)) and same(shape(gathered.source), [value(node).numel()])
    return is_arange(node) or _inverted(node) is not None


def permutes(index: fx.Node, rows: Size) -> bool:
    return is_permutation(index) and same([value(index).numel()], [rows])


class Runs(NamedTuple):
    """`permutation // length`, or if `is_interleaved`, `permutation % targets`. Each target comes `length` times."""

    permutation: fx.Node
    targets: Size
    length: Size
    is_interleaved: bool


def as_runs(index: fx.Node) -> Runs | None:
    if not (division := as_division(original(index))) or not is_permutation(division[0]):
        return None
    (permutation, divisor, is_remainder), total = division, value(index).numel()
    if not same([total % divisor], [0]):
        return None
    targets, length = (divisor, total // divisor) if is_remainder else (total // divisor, divisor)
    return Runs(permutation, targets, length, is_remainder)


def _inverted(node: fx.Node) -> fx.Node | None:
    """The permutation `p`, if the node is `inverse[p] = arange(n)`."""
    scattered = as_scatter(node) if is_tensor(node) and value(node).ndim == 1 else None
    if scattered is None or not is_arange(scattered.values) or (scattered.adds and not is_zero(scattered.base)):
        return None
    return original(scattered.rows) if permutes(scattered.rows, shape(node)[0]) else None


def are_inverses(one: fx.Node, other: fx.Node) -> bool:
    one, other = original(one), original(other)
    return _inverted(one) is other or _inverted(other) is one


def inverse(editor: Editor, permutation: fx.Node) -> fx.Node:
    """The inverse of a permutation, as a vector."""
    permutation = editor.reshape(base := original(permutation), [-1])
    if is_arange(base):
        return permutation
    if known := _inverted(base) or next((x for x in permutation.users if _inverted(x) is base), None):
        return editor.reshape(known, [-1])
    (size,), options = shape(permutation), {"dtype": torch.int64, "device": value(permutation).device}
    empty = editor.add(aten.empty.memory_format, [editor.size(size)], **options)
    return editor.call(aten.index_put.default, empty, [permutation], editor.arange(size))


def quotient(editor: Editor, index: fx.Node, divisor: Size) -> fx.Node:
    """`index // divisor`."""
    if is_one(divisor):
        return index
    for user in index.users:
        if (division := as_division(user)) and not division[2] and same([division[1]], [divisor]):
            return user
    return editor.call(aten.div.Tensor_mode, index, editor.size(divisor), rounding_mode="floor")
