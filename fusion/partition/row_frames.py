"""Finds the ops that a row pass can compute together: those around a shuffle or a sum that no GEMM has taken."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field

from matweld.fusion.dtypes import FLOAT_TYPES
from matweld.fusion.heads import MAX_ROW, Choose, Shuffle
from matweld.fusion.ir import Accumulate, Arrange, Node, Reshape, Stored, Sum, View
from matweld.fusion.partition.writer import MAX_FUSED, obstacle
from matweld.fusion.space import Axes, Index, Space, SubAxis, Use, arguments, memory_order, regrouped
from matweld.fusion.users import Users

MAX_HEADS = 1 << 29  # of a pass, whose threads count them in 32 bits
LEAST_PIECE = 32  # columns of the pieces into which a row is cut, where only sums run along it
MAX_PIECE = 1024  # and those of a piece of a row that is too long to hold
FEW_SUMS = 1 << 16  # results that a second kernel finishes quickly, however few elements each has
MANY_TERMS = 256  # elements in each result that make a second kernel worth while, however many results there are


def size(node: Node) -> int:
    return math.prod(node.shape)


def is_sum(node: Node) -> bool:
    """Whether the node is a sum of floats that leaves at least one axis."""
    is_plain = isinstance(node, Sum) and len(node.args) == 1 and bool(node.shape) and size(node.args[0]) > 1
    return is_plain and node.dtype in FLOAT_TYPES and node.args[0].dtype in FLOAT_TYPES


def is_along_rows(node: Node) -> bool:
    return isinstance(node, Sum) and len(node.args[0].shape) - 1 in node.axes


def is_move(node: Node) -> bool:
    return isinstance(node, Shuffle | Choose) and node.dtype in FLOAT_TYPES


def is_transposing_copy(node: Node) -> bool:
    """Whether the node is a permute made contiguous."""
    if not isinstance(node, Arrange) or not isinstance(view := node.args[0], View):
        return False
    order = [axis for own in node.order if (axis := view.axes[own]) is not None and node.shape[own] > 1]
    return order != sorted(order)


def is_elementwise(node: Node) -> bool:
    return not (node.is_scalar or obstacle(node) or isinstance(node, Stored | Accumulate))


@dataclass(eq=False)
class Frame:
    """An index space with a head, and where in it the values lie that have an element for each column or each head.

    It computes the `members`. Of the `sums`, which run over several heads, it can leave partial results; each is given
    with its operand.
    """

    space: Space
    members: dict[Node, Axes] = field(default_factory=dict)
    sums: dict[Node, Use] = field(default_factory=dict)

    @property
    def head(self) -> Index:
        return self.space.factors(self.space.head)

    @property
    def outer(self) -> Index:
        """The factors that count the heads."""
        return tuple(factor for factor in self.space.factors_of("m") if factor not in self.head)

    def reduced(self, node: Node, operand: Use) -> set[SubAxis]:
        assert isinstance(node, Sum)
        return set(self.space.factors(sub_axis for axis in node.axes for sub_axis in operand.axes[axis]))

    def spans(self, index: Index) -> bool:
        """Whether the sub-axes count all the heads, and have the columns of a head side by side or not at all."""
        factors, head = self.space.factors(index), self.head
        if not head or head[0] not in factors:
            return sorted(factors) == sorted(self.outer)
        return len(factors) == len(self.outer) + len(head) and factors[factors.index(head[0]) :][: len(head)] == head


def frame_of(seed: Node, users: Users, is_free: Callable[[Node], bool], is_norm: bool) -> Frame | None:
    """The frame around a shuffle, a choice or a sum, of the nodes that are free. A norm's head is its whole row."""
    value = seed.args[0] if isinstance(seed, Sum) else seed
    axis = max((axis for axis, own in enumerate(value.shape) if own > 1), default=None)
    if axis is None or not size(value):
        return None
    width = value.shape[axis]
    if isinstance(seed, Sum) and not (is_norm and width <= MAX_ROW):
        points = _Flood(value, axis, 1, users, is_free).frame.space.split_points[axis]
        width = _piece(min(x for x in points if x >= min(LEAST_PIECE, width)))
    if width == 1 or size(value) // width > MAX_HEADS:
        return None
    frame = _Flood(value, axis, width, users, is_free).frame
    return frame if seed in frame.members or seed in frame.sums else None


def _piece(width: int) -> int:
    """The width itself if a pass holds it, or else a divisor, which keeps loads aligned if it can."""
    if width <= MAX_ROW:
        return width
    divisors = (x for x in range(LEAST_PIECE, MAX_PIECE + 1) if width % x == 0)
    return max(divisors, key=lambda x: (x % 8 == 0, x), default=1)


class _Flood:
    """Spreads from a value to its operands and its users. The head is the first `width` elements of its `axis`.

    Each node takes the first place that it is reached at. A formula may still read or compute it at any other.
    """

    def __init__(self, value: Node, axis: int, width: int, users: Users, is_free: Callable[[Node], bool]) -> None:
        self.space = space = Space.elementwise(value.shape)
        space.head = (SubAxis(axis, 1, width),) if width > 1 else ()
        space.admit(space.head)
        self.frame, self.is_free = Frame(space), is_free
        reached, pending = {value}, [Use(value, space.axes)]
        for use in pending:
            found = []
            if self._computes(use):
                self.frame.members[use.node] = use.axes
                found += self._operands(use)
            for user in dict.fromkeys(users[use.node]):
                if user and user not in reached and is_free(user) and (axes := self._axes(user, use)) is not None:
                    found += filter(self._computes, [Use(user, axes)])
            for other in found:
                if other.node not in reached and not other.node.is_scalar and self.frame.spans(other.sub_axes):
                    reached.add(other.node)
                    pending.append(other)

    def _computes(self, use: Use) -> bool:
        node, space = use.node, self.space
        if not self.is_free(node) or len(self.frame.members) >= 2 * MAX_FUSED:
            return False
        if is_move(node):
            return space.is_head(use.axes[-1])
        if is_sum(node):
            is_per_head = not set(space.factors(use.sub_axes)) & set(self.frame.head)
            return is_per_head and self._is_over_head(node)
        return is_elementwise(node) and (not isinstance(node, Arrange) or self.frame.spans(memory_order(use)))

    def _is_over_head(self, node: Node) -> bool:
        assert isinstance(node, Sum)
        head, shape = self.space.head, node.args[0].shape
        return bool(head) and node.axes == (len(shape) - 1,) and shape[-1] == head[0].size

    def _operands(self, use: Use) -> list[Use]:
        if isinstance(use.node, Shuffle):
            return [Use(arg, use.axes) for arg in use.node.args if arg.shape == use.node.shape]
        return arguments(use, self.space) or []

    def _axes(self, user: Node, operand: Use) -> Axes | None:
        """Where a user lies that has as many elements as its operand, or one for each head."""
        if is_sum(user):
            if self._is_over_head(user) and self.space.is_head(operand.axes[-1]):
                return operand.axes[:-1]
            if self._can_sum(user, operand):
                self.frame.sums.setdefault(user, operand)
            return None
        if size(user) != size(operand.node) or not (is_elementwise(user) or is_move(user)):
            return None
        if isinstance(user, Reshape):
            axes = regrouped(operand.axes, user.shape)
            return axes if axes is not None and self.space.admit(itertools.chain(*axes)) else None
        if isinstance(user, View):
            return tuple(() if axis is None else operand.axes[axis] for axis in user.axes)
        return ((),) * (len(user.shape) - len(operand.axes)) + operand.axes

    def _can_sum(self, node: Node, operand: Use) -> bool:
        """A thread adds up columns along one axis, so all the sums that keep the columns must have one in common."""
        frame, head = self.frame, set(self.frame.head)
        if size(node) > FEW_SUMS and size(operand.node) < MANY_TERMS * size(node):
            return False
        reduced = frame.reduced(node, operand)
        if head <= reduced or head.isdisjoint(self.space.factors(operand.sub_axes)):
            return True
        others = (frame.reduced(*pair) for pair in frame.sums.items() if keeps_columns(frame, *pair))
        return head.isdisjoint(reduced) and bool(reduced.intersection(*others))


def keeps_columns(frame: Frame, node: Node, operand: Use) -> bool:
    """Whether a sum runs down the rows, with a result for each column of a head."""
    return bool(set(frame.head) & set(frame.space.factors(operand.sub_axes)) - frame.reduced(node, operand))
