"""The rules of concatenations, and of the ops that move or overwrite some columns of a head."""

import math
from collections.abc import Sequence
from typing import Any

from matweld.frontends.aten.builder import IrBuilder, OpRule, Traced, examples, rule
from matweld.fusion import ir
from matweld.fusion.dtypes import FLOAT_TYPES, FP4
from matweld.fusion.grouped import Concat
from matweld.fusion.heads import MAX_HEAD, SliceScatter

RULES: dict[Any, OpRule] = {}


def _joined(b: IrBuilder, parts: Sequence[ir.Node], axis: int) -> ir.Node | None:
    """Parts of one column each are interleaved, as they are once the result's last two axes are flattened."""
    shape = parts[0].shape
    is_equal = all(x.shape == shape and x.dtype is b.dtype for x in parts)
    is_head = axis == b.result.ndim - 1 and b.result.shape[axis] <= MAX_HEAD and b.dtype in FLOAT_TYPES
    are_blocks = all(x.is_product or isinstance(ir.viewed(x), ir.Sum) for x in parts)  # which are stored in place
    if len(parts) < 2 or any(0 in x.shape for x in parts) or b.dtype is FP4 or not (is_equal or is_head or are_blocks):
        return None
    parts = [x if x.dtype is b.dtype else b.graph.add(ir.Cast(b.dtype, (x,))) for x in parts]
    if 0 < axis == len(shape) - 1 and all(x.shape[axis] == 1 for x in parts):
        columns = tuple(b.reshape(x, shape[:-1]) for x in parts)
        return b.reshape(b.graph.add(Concat(b.dtype, columns, axis - 1, True)), b.result.shape)
    return b.graph.add(Concat(b.dtype, tuple(parts), axis))


@rule(RULES, "cat")
def _cat(b: IrBuilder, parts: Sequence[Traced], dim: int = 0) -> ir.Node | None:
    return _joined(b, [x.node for x in parts], examples(dim) % b.result.ndim)


@rule(RULES, "stack")
def _stack(b: IrBuilder, parts: Sequence[Traced], dim: int = 0) -> ir.Node | None:
    axis = examples(dim) % b.result.ndim
    return _joined(b, [b.reshape(x.node, (*x.node.shape[:axis], 1, *x.node.shape[axis:])) for x in parts], axis)


@rule(RULES, "roll")
def _roll(b: IrBuilder, x: Traced, shifts: Sequence[Any], dims: Sequence[int] = ()) -> ir.Node | None:
    """Along a head it is a concatenation of two slices."""
    rank, width = x.example.ndim, math.prod(x.node.shape[-1:])
    if list(dims) not in ([-1], [rank - 1]) or not 1 < width <= MAX_HEAD or isinstance(shifts[0], Traced):
        return None
    cut = -examples(shifts[0]) % width
    return _joined(b, [b.slice(x.node, -1, part) for part in (slice(cut, None), slice(cut))], rank - 1)


@rule(RULES, "flip")
def _flip(b: IrBuilder, x: Traced, dims: Sequence[int]) -> ir.Node | None:
    """An exchange within a head's pairs, or of its halves, where those have an axis of their own."""
    shape = x.node.shape
    axis = dims[0] % len(shape) if len(dims) == 1 and len(shape) > 1 else 0
    if not axis or axis < len(shape) - 2 or shape[axis] != 2 or math.prod(shape[-2:]) > MAX_HEAD:
        return None
    return _joined(b, [b.slice(x.node, axis, slice(start, start + 1)) for start in (1, 0)], axis)


def _scattered(b: IrBuilder, part: Traced, rest: Traced | float, dim: int, where: slice) -> ir.Node | None:
    """A write into some columns of a head, or into one of its halves if those have an axis of their own."""
    shape, axis = tuple(b.result.shape), examples(dim) % b.result.ndim
    start, stop, step = where.indices(shape[axis])
    count = len(range(start, stop, step))
    is_head = math.prod(shape[axis:]) <= MAX_HEAD and axis >= len(shape) - 1 - (count == 1)
    if not is_head or b.dtype not in FLOAT_TYPES or part.node.dtype is not b.dtype or 0 in (count, *shape):
        return None
    source = b.reshape(part.node, (*shape[:axis], count, *shape[axis + 1 :]))
    others = b.operand(rest)
    source = part.fill if part.fill and not others.is_scalar else source
    return b.graph.add(SliceScatter(b.dtype, (source, others), axis, slice(start, stop, step), shape[axis]))


def _one(index: Any) -> slice:
    return slice(examples(index), examples(index) + 1 or None)


@rule(RULES, "slice_scatter")
def _slice_scatter(
    b: IrBuilder, x: Traced, part: Traced, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1
) -> ir.Node | None:
    return _scattered(b, part, x, dim, slice(*examples((start, end, step))))


@rule(RULES, "slice_backward")
def _slice_backward(b: IrBuilder, part: Traced, _: Any, dim: int, *bounds: Any) -> ir.Node | None:
    """The gradient of indexing with `:` is the gradient itself."""
    return part.node if part.node.shape == b.result.shape else _scattered(b, part, 0.0, dim, slice(*examples(bounds)))


rule(RULES, "select_scatter")(lambda b, x, part, dim, index: _scattered(b, part, x, dim, _one(index)))
rule(RULES, "select_backward")(lambda b, part, _, dim, index: _scattered(b, part, 0.0, dim, _one(index)))
