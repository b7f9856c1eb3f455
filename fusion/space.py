"""The index space of a region, and where a tensor lies in it.

A reshape splits and merges axes, so an axis of a tensor is a sequence of sub-axes, each a part of one axis of the
space. `y.view(B, S, N)` of a product `[B * S, N]` has two sub-axes of M and one of N.
"""

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from matweld.fusion.heads import Shuffle
from matweld.fusion.ir import Arrange, Node, Reshape, Shape, Sum, View, contiguous_strides

# "group" counts the weights of a product whose rows are cut, and "gathered" the rows that a combine picks from.
Role = Literal["batch", "m", "n", "k", "group", "gathered"]
Shapes = dict[Node, Shape]
RESULT_ROLES: tuple[Role, ...] = ("batch", "m", "n")


class SubAxis(NamedTuple):
    """The value `index // stride % size` of the index along one axis of the space."""

    axis: int
    stride: int
    size: int


Index = tuple[SubAxis, ...]  # the most significant first; none for an axis of size 1
Axes = tuple[Index, ...]


@functools.lru_cache(maxsize=256)
def size_of(index: Index) -> int:
    return math.prod(sub_axis.size for sub_axis in index)


@dataclass(frozen=True)
class Use:
    """A node, with the sub-axes of the space that index each of its axes.

    With `columns`, the last of `axes` is the space's head, whose column `c` takes `columns[c]` of the node's last axis.
    """

    node: Node
    axes: Axes
    columns: tuple[int, ...] = ()

    @property
    def sub_axes(self) -> Index:
        return tuple(itertools.chain(*self.axes))


class Space:
    """The index space of a region: a size and a role for each axis.

    An axis has a split point wherever some tensor's sub-axis begins or ends. Its factors are the sub-axes between
    neighbouring split points. `head` is the index within which the region's formula may move and sum values, if any.
    """

    def __init__(self, sizes: Shape, roles: Sequence[Role]) -> None:
        self.sizes, self.roles = list(sizes), list(roles)
        self.split_points = [{1, size or 1} for size in sizes]
        self.head: Index = ()

    @classmethod
    def elementwise(cls, shape: Shape) -> "Space":
        """The space of a region with no product, in which every axis counts as M."""
        return cls(shape, ["m"] * len(shape))

    @property
    def axes(self) -> Axes:
        """Where a tensor of the space's own shape lies."""
        return tuple(map(self.whole, range(len(self.sizes))))

    def is_head(self, index: Index) -> bool:
        return bool(self.head) and self.factors(index) == self.factors(self.head)

    def extend(self, size: int, role: Role) -> int:
        self.sizes.append(size)
        self.roles.append(role)
        self.split_points.append({1, size or 1})
        return len(self.sizes) - 1

    def whole(self, axis: int) -> Index:
        return (SubAxis(axis, 1, self.sizes[axis]),) if self.sizes[axis] > 1 else ()

    def axes_of(self, *roles: Role) -> list[int]:
        return [axis for role in roles for axis, own in enumerate(self.roles) if own == role]

    def size_of(self, *roles: Role) -> int:
        return math.prod(self.sizes[axis] for axis in self.axes_of(*roles))

    def admit(self, sub_axes: Iterable[SubAxis]) -> bool:
        """Adds split points for the sub-axes, or returns False if they conflict: 6 is not both 2 x 3 and 3 x 2."""
        points = [set(own) for own in self.split_points]
        for sub_axis in sub_axes:
            points[sub_axis.axis] |= {sub_axis.stride, sub_axis.stride * sub_axis.size}
        if any(high % low for own in points for low, high in itertools.pairwise(sorted(own))):
            return False
        self.split_points = points
        return True

    def factors(self, sub_axes: Iterable[SubAxis]) -> Index:
        found: list[SubAxis] = []
        for sub_axis in sub_axes:
            axis, stride, size = sub_axis
            if stride == 1 < size and self.split_points[axis] == {1, size}:
                found.append(sub_axis)
                continue
            pairs = itertools.pairwise(sorted(self.split_points[axis], reverse=True))
            found += (SubAxis(axis, low, high // low) for high, low in pairs if stride <= low < stride * size)
        return tuple(found)

    def factors_of(self, *roles: Role) -> Index:
        return self.factors(sub_axis for axis in self.axes_of(*roles) for sub_axis in self.whole(axis))

    def natural_stride(self, sub_axis: SubAxis) -> int:
        """The sub-axis's stride in the natural layout, a dense [batch, M, N], which results get by default."""
        axes = self.axes_of(*RESULT_ROLES)
        return contiguous_strides(tuple(self.sizes[axis] for axis in axes))[axes.index(sub_axis.axis)] * sub_axis.stride

    def is_run(self, sub_axes: Index) -> bool:
        """Whether the sub-axes can be merged into one strided axis in the natural layout."""
        pairs = itertools.pairwise(sub_axes)
        return all(self.natural_stride(outer) == self.natural_stride(inner) * inner.size for outer, inner in pairs)

    def without(self, roles: Iterable[Role]) -> "Space":
        """The space that a reduction over these roles leaves."""
        gone = self.axes_of(*roles, "k", "group")
        space = Space(tuple(1 if axis in gone else size for axis, size in enumerate(self.sizes)), self.roles)
        space.split_points = [{1} if axis in gone else set(own) for axis, own in enumerate(self.split_points)]
        return space


def regrouped(axes: Axes, shape: Shape) -> Axes | None:
    """The sub-axes of a reshape to `shape`, or None if its axes cannot be written as sub-axes."""
    sub_axes: list[SubAxis] = []
    for sub_axis in itertools.chain(*axes):
        if sub_axes and sub_axes[-1].axis == sub_axis.axis and sub_axes[-1].stride == sub_axis.stride * sub_axis.size:
            sub_axis = sub_axis._replace(size=sub_axis.size * sub_axes.pop().size)
        sub_axes.append(sub_axis)
    result = []
    for size in reversed(shape):
        index: list[SubAxis] = []
        while size > 1:
            sub_axis = sub_axes.pop()
            if sub_axis.size > size and sub_axis.size % size == 0:
                sub_axes.append(SubAxis(sub_axis.axis, sub_axis.stride * size, sub_axis.size // size))
                sub_axis = sub_axis._replace(size=size)
            if size % sub_axis.size:
                return None
            index.insert(0, sub_axis)
            size //= sub_axis.size
        result.append(tuple(index))
    return tuple(reversed(result))


def aligned(node: Node, axes: Axes) -> Use:
    """Aligns the node with the last of `axes`, as broadcasting does."""
    own = axes[len(axes) - len(node.shape) :]
    return Use(node, tuple(index if size > 1 else () for size, index in zip(node.shape, own, strict=True)))


def arguments(use: Use, space: Space) -> list[Use] | None:
    """Where the operands of an op of a formula lie, or None if sub-axes cannot express it."""
    node = use.node
    if isinstance(node, Sum):
        return [aligned(arg, (*use.axes, space.head)) for arg in node.args]
    if use.columns or isinstance(node, Shuffle):
        return _shuffled_arguments(use, space)
    if isinstance(node, View):
        (arg,) = node.args
        return [aligned(arg, tuple(use.axes[node.axes.index(i)] for i in range(len(arg.shape))))]
    if isinstance(node, Reshape):
        axes = regrouped(use.axes, node.args[0].shape)
        return [Use(node.args[0], axes)] if axes is not None and space.admit(itertools.chain(*axes)) else None
    return [aligned(arg, use.axes) for arg in node.args]


def _shuffled_arguments(use: Use, space: Space) -> list[Use] | None:
    """Hands a map of columns on to the operands, which stops at a view that changes the last axis."""
    node, columns = use.node, use.columns
    if isinstance(node, Shuffle):
        columns = tuple(node.columns[c] for c in columns) if columns else node.columns
    found = [aligned(arg, use.axes) for arg in node.args] if not isinstance(node, View | Reshape) else None
    if isinstance(node, View) and node.axes[-1] in (None, len(node.args[0].shape) - 1):
        found = arguments(Use(node, use.axes), space)
        columns = columns if node.axes[-1] is not None else ()
    elif isinstance(node, Reshape) and node.args[0].shape[-1:] == node.shape[-1:]:
        axes = regrouped(use.axes[:-1], node.args[0].shape[:-1])
        if axes is not None and space.admit(itertools.chain(*axes)):
            found = [Use(node.args[0], (*axes, use.axes[-1]))]

    def mapped(arg: Use) -> Use:
        is_plain = not arg.axes or not arg.axes[-1] or columns == tuple(range(arg.node.shape[-1]))
        return arg if is_plain else replace(arg, columns=columns)

    return found and list(map(mapped, found))


def is_transparent(node: Node) -> bool:
    """Whether the node is an alias of all of its operand's elements."""
    return isinstance(node, View | Reshape | Arrange)


def memory_order(use: Use) -> Index:
    """The sub-axes of an `Arrange`, from the outermost in memory."""
    assert isinstance(use.node, Arrange)
    return tuple(sub_axis for axis in use.node.order for sub_axis in use.axes[axis])
