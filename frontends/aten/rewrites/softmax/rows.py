"""Builds a head's values in one shape: the product's own, with a size of 1 for the columns where a value has none."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from matweld.frontends.aten.queries import (
    HALVES,
    Size,
    aten,
    first,
    is_cast,
    is_pointwise,
    is_tensor,
    is_widening,
    is_zero,
    shape,
    unreshaped,
    value,
)
from matweld.frontends.aten.rewrites.editor import Editor
from matweld.frontends.aten.rewrites.softmax.head import (
    Head,
    Place,
    Unsupported,
    Window,
    alike,
    count,
    source_of,
    without,
)
from matweld.frontends.aten.rules import softmax as ops
from matweld.fusion.pointwise import overloads
from matweld.fusion.softmax import FLOAT_MAX, IndexRule

_TOTAL = overloads("add.Tensor sub.Tensor mul.Tensor div.Tensor tanh masked_fill.Scalar where.self")
Factor = fx.Node | float  # a float32 tensor, or a number


class Index(NamedTuple):
    """A column for each row."""

    node: fx.Node
    rule: IndexRule


def _is_total(op: fx.Node) -> bool:
    """Whether the op, which follows a shift, is as harmless on the rows that the shift has dropped.

    It would be computed for those too. But they have no operand of their own, and may lie outside its domain.
    """
    matrices = [x for x in op.all_input_nodes if is_tensor(x) and value(x).ndim > 1]
    is_divisor = op.target is aten.div.Tensor and op.args[1] in matrices
    return (is_cast(op) or op.target in _TOTAL) and len(matrices) == 1 and not is_divisor


class Rows:
    """Arithmetic on a head's values, and the reductions that its product's epilogue will do.

    `operands` are the graph's other tensors in the one shape, and `targets` the indices as the graph had them. It notes
    which of its nodes follow from the product, and which from a gradient.
    """

    def __init__(self, editor: Editor, head: Head) -> None:
        self.editor, self.head, self.call = editor, head, editor.call
        self.shape = (*shape(head.product)[:-1], 1)
        self.weights = head.product.all_input_nodes[-1]
        self.operands: set[fx.Node] = set()
        self.targets: set[fx.Node] = set()
        self.has_softmax_or_pick = False
        self.is_affine = False  # a gradient has met a term that is none, as a custom Function may add
        self._constants: dict[float, fx.Node] = {}
        self.locals: dict[fx.Node, fx.Node] = {}  # the head's values that an epilogue computes, in the one shape
        self.of_product, self.of_tangents = {head.product}, set(head.late)

    # Arithmetic

    def tensor(self, x: Factor) -> fx.Node:
        if not isinstance(x, fx.Node) and x not in self._constants:
            self._constants[x] = self.editor.full([], x, torch.float32)
        return x if isinstance(x, fx.Node) else self._constants[x]

    def wide(self, x: fx.Node) -> fx.Node:
        return self.noted(self.editor.cast(x, torch.float32))

    def apply(self, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
        return self.noted(self.call(op, *args, **kwargs))

    def noted(self, node: fx.Node) -> fx.Node:
        if not self.of_product.isdisjoint(node.all_input_nodes):
            self.of_product.add(node)
        if not self.of_tangents.isdisjoint(node.all_input_nodes):
            self.of_tangents.add(node)
        return node

    def times(self, x: Factor, y: Factor) -> Factor:
        if not isinstance(x, fx.Node):
            return self.times(y, x) if isinstance(y, fx.Node) else x * y
        return x if y == 1 else self.apply(aten.mul.Tensor, x, y)

    def plus(self, x: Factor, y: Factor) -> Factor:
        if not isinstance(x, fx.Node):
            return self.plus(y, x) if isinstance(y, fx.Node) else x + y
        self.is_affine |= y != 0 and (x in self.of_tangents) != (y in self.of_tangents)
        return x if y == 0 else self.apply(aten.add.Tensor, x, y)

    def minus(self, x: Factor, y: Factor) -> fx.Node:
        return self.apply(aten.sub.Tensor, self.tensor(x), y)

    def over(self, x: Factor, y: Factor) -> Factor:
        return (
            self.apply(aten.div.Tensor, self.tensor(x), y) if isinstance(y, fx.Node) or not y else self.times(x, 1 / y)
        )

    def gated(self, gate: fx.Node | None, x: Factor) -> Factor:
        return self.apply(aten.where.self, gate, self.tensor(x), self.tensor(0.0)) if gate else x

    def exp(self, x: Factor) -> fx.Node:
        return self.apply(aten.exp.default, self.tensor(x))

    @property
    def columns(self) -> fx.Node | int:
        return self.size(self.head.columns)

    def size(self, size: Size) -> fx.Node | int:
        """It does not follow from the product."""
        return self.editor.size(size, self._following)

    @functools.cached_property
    def _following(self) -> set[fx.Node]:
        return self.head.dependent | self.head.late

    # Between the graph's shapes and the one shape

    def reshape(self, node: fx.Node, sizes: Sequence[Size]) -> fx.Node:
        if alike(shape(node), sizes):
            return node
        return self.apply(aten.reshape.default, node, list(map(self.size, sizes)))

    def expand(self, node: fx.Node, sizes: Sequence[Size]) -> fx.Node:
        if alike([count(shape(node))], [count(sizes)]):
            return node
        return self.apply(aten.expand.default, node, list(map(self.size, sizes)))

    def raised(self, node: fx.Node, rows: Sequence[Size], window: Window | None) -> fx.Node:
        """A tensor that broadcasts to `rows`, which are those of the window. The other rows get zeros."""
        if alike([count(shape(node))], [1]) and not alike([count(rows)], [1]):
            return self.reshape(node, [])
        node = self.expand(node, rows)
        if window:
            padding = [0, 0] * (len(window.rows) - 1 - window.dim) + [window.before, window.after]
            node = self.apply(aten.constant_pad_nd.default, self.reshape(node, window.sizes), padding)
        self.operands.add(node := self.reshape(node, self.shape))
        return node

    def lowered(self, x: Factor, window: Window | None) -> fx.Node:
        """The values of the window's rows, in their order."""
        node = self.expand(self.tensor(x), self.shape)
        if not window:
            return node
        bounds = window.before, -window.after or torch.iinfo(torch.int64).max
        return self.apply(aten.slice.Tensor, self.reshape(node, window.rows), window.dim, *bounds)

    def inside(self, window: Window) -> fx.Node:
        """Whether each row is in the window."""
        return self.raised(self.editor.full(window.sizes, True, torch.bool), window.sizes, window)

    def local(self, node: fx.Node, place: Place, like: Sequence[Size]) -> fx.Node:
        """A value that needs no reduction, in its own dtype. It broadcasts to the shape `like`, which has `place`."""
        if node is self.head.product:
            if place.window or place.axis != len(like) - 1:
                raise Unsupported
            return node
        if node not in self.head.places or node in self.head.late:
            return self._operand(node, place, like)
        if node not in self.locals:
            if source := source_of(node):
                self.locals[node] = self.local(source, self.head.places[source], shape(source))
            elif place.window and not _is_total(node):
                raise Unsupported
            else:
                self.locals[node] = self.noted(self.editor.repeat(node, lambda x: self.local(x, place, like)))
        return self.locals[node]

    def _operand(self, node: fx.Node, place: Place, like: Sequence[Size]) -> fx.Node:
        if node in self.head.dependent and node not in self.head.late:
            raise Unsupported
        rows, axis = [*like[: place.axis], 1, *like[place.axis + 1 :]], place.axis - len(like)
        while node.target is aten.expand.default:
            node = first(node)
        if -axis > value(node).ndim or alike([shape(node)[axis]], [1]):
            return self.raised(node, rows, place.window)
        if alike([count(shape(node))], [self.head.columns]):
            return self.reshape(node, [self.head.columns])
        if place.window:
            raise Unsupported
        order = [*without(range(len(like)), place.axis), place.axis]
        node = self.reshape(self.expand(node, like), like)
        node = node if axis == -1 else self.apply(aten.permute.default, node, order)
        self.operands.add(node := self.reshape(node, shape(self.head.product)))
        return node

    def index(self, node: fx.Node, window: Window | None, wraps: bool = False) -> Index:
        """`where(target != ignored, target, 0)` is `target` under a rule, which needs no pass of its own."""
        if node in self.head.dependent or node in self.head.late:
            raise Unsupported
        node, ignored = unreshaped(node), None
        if node.target is aten.where.self and is_zero(node.args[2]):
            test, target = (unreshaped(x) for x in list[Any](node.args)[:2])
            if test.target is aten.ne.Scalar and unreshaped(first(test)) is target and type(test.args[1]) is int:
                node, ignored = target, test.args[1]
        self.targets.add(node)
        rows = self.raised(node, shape(node), window)
        return Index(
            rows if value(rows).dtype is torch.int64 else self.editor.cast(rows, torch.int64), IndexRule(wraps, ignored)
        )

    # What the epilogue reduces

    def logits(self, local: fx.Node) -> fx.Node:
        """In float32, and the same node however it was widened."""
        while is_widening(local):
            local = first(local)
        if local not in self.of_product or value(local).dtype not in (*HALVES, torch.float32):
            raise Unsupported
        return self.wide(local)

    def maximum(self, z: fx.Node) -> fx.Node:
        return self.apply(ops.row_maximum, z)

    def base(self, z: fx.Node) -> fx.Node:
        """What the exponentials are relative to."""
        at_least = self.apply(aten.clamp_min.default, self.maximum(z), -FLOAT_MAX)
        return self.apply(aten.clamp_max.default, at_least, FLOAT_MAX)

    def exp_sum(self, z: fx.Node, weights: Factor = 1.0, is_moment: bool = False) -> fx.Node:
        self.has_softmax_or_pick = True
        return self.apply(ops.exp_sum, z, self.maximum(z), weights if isinstance(weights, fx.Node) else None, is_moment)

    def sum(self, x: Factor) -> Factor:
        if not isinstance(x, fx.Node) or not self._has_columns(x):
            return self.apply(aten.mul.Tensor, self.tensor(x), self.columns)
        return self.apply(ops.row_sum, x) if x in self.of_product else self._reduced(aten.sum.dim_IntList, x)

    def magnitude(self, x: Factor) -> Factor:
        """The largest in each row."""
        if not isinstance(x, fx.Node):
            return abs(x)
        size = self.apply(aten.abs.default, x)
        if not self._has_columns(x):
            return size
        return self.maximum(size) if x in self.of_product else self._reduced(aten.amax.default, size)

    def any(self, gate: fx.Node) -> fx.Node:
        """Whether it is true anywhere in each row."""
        if not self._has_columns(gate):
            return gate
        if gate in self.of_product:
            return self.apply(aten.ne.Scalar, self.maximum(self.wide(gate)), 0)
        return self.apply(aten.any.dim, gate, -1, value(gate).ndim > 1)

    def _reduced(self, op: Any, x: fx.Node) -> fx.Node:
        return self.apply(op, x, [-1], value(x).ndim > 1)

    def _has_columns(self, x: fx.Node) -> bool:
        return bool(value(x).ndim) and not alike(shape(x)[-1:], [1])

    def safe(self, index: Index) -> fx.Node:
        return self.apply(ops.safe_index, index.node, self.columns, *index.rule)

    def pick(self, x: Factor, index: Index) -> Factor:
        """What does not follow from the product is picked first, and computed for that one column."""
        if not isinstance(x, fx.Node) or not self._has_columns(x):
            return x
        if x in self.of_product:
            self.has_softmax_or_pick = True
            return self.apply(ops.pick, self.wide(x), index.node, *index.rule)
        if is_pointwise(x) and x not in self.operands:
            return self.noted(self.editor.repeat(x, lambda arg: self.tensor(self.pick(arg, index))))
        return self.apply(ops.values_at, x, self.safe(index))

    # What is stored

    @functools.cached_property
    def stored(self) -> list[fx.Node]:
        """The head's values that other ops need in memory."""
        return [x for x in self.head.places if x in self.head.live and x not in self.head.late]

    def share_stored_values(self) -> None:
        """Has the other ops read the values that the reductions take."""
        editor, shared = self.editor, set()
        for old in self.stored:
            new, place = self.locals.get(old, old), self.head.places[old]
            is_plain = place == Place(value(old).ndim - 1) and value(old).is_contiguous() and not source_of(old)
            if new is not old and new not in shared and is_plain:
                shared.add(new)
                editor.move_to(old)
                editor.substitute(old, self.reshape(new, shape(old)))

    def from_memory(self, x: Factor) -> Factor:
        """A copy of the value's float32 ops, which reads 16-bit values. Only those need then be saved."""
        is_kept = x is self.head.product or any(self.locals.get(old) is x for old in self.stored)
        if not isinstance(x, fx.Node) or x not in self.of_product or value(x).dtype in HALVES or is_kept:
            return x
        args, kwargs = fx.map_arg((x.args, x.kwargs), self.from_memory)
        return self.noted(self.editor.add(x.target, *args, **kwargs))
