"""A matrix product's index space, and its operands traced back to memory."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, fields, replace
from typing import Literal, NamedTuple

from matweld.fusion.dtypes import FLOAT_TYPES, FP8_TYPES, HALF_TYPES, DataType
from matweld.fusion.ir import Alias, Cast, Matmul, Node, Sum, broadcast_shapes
from matweld.fusion.partition.writer import Computation, Writer, obstacle
from matweld.fusion.scaled import ScaledMatmul
from matweld.fusion.space import Axes, Role, Space, Use, aligned, arguments, is_transparent

TF32_IS_OFF = "the operands are Float, and TF32 is off; pass tf32=True, or leave it unset and allow TF32 in PyTorch"


class Unfusable(Exception):
    """An op cannot be fused. The text completes the sentence "not fused, because"."""


@dataclass(frozen=True)
class ProductOperand:
    """A tensor in memory, or with a `prologue` the value of `use` as computed from such tensors.

    An operand of `scaled_mm` may have a `scale` for each block. Its axes that count blocks have no sub-axes: the one
    along K, and for B in FP8 the one along N too.
    """

    use: Use
    prologue: Computation | None = None
    scale: Use | None = None

    @property
    def uses(self) -> tuple[Use, ...]:
        return self.prologue.reads if self.prologue else (self.use,)

    def equals(self, other: "ProductOperand") -> bool:
        """Whether both operands have the same values, even if the graph computes them twice."""
        mine, theirs = (
            (x.use.node.dtype, x.uses, x.prologue and (x.prologue.maths, x.prologue.scalars)) for x in (self, other)
        )
        if not self.scale or not other.scale:
            return mine == theirs and self.scale is other.scale
        return mine == theirs and self.scale.axes == other.scale.axes and are_same(self.scale.node, other.scale.node)

    def moved(self, old_axis: int, new_axis: int) -> "ProductOperand":
        def move(use: Use) -> Use:
            axes = (tuple(d._replace(axis=new_axis) if d.axis == old_axis else d for d in index) for index in use.axes)
            return Use(use.node, tuple(axes))

        prologue = self.prologue and replace(self.prologue, reads=tuple(map(move, self.prologue.reads)))
        return ProductOperand(move(self.use), prologue, self.scale)


def are_same(first: Node, second: Node) -> bool:
    """Whether two nodes are one tensor, or the same view of one."""
    while first is not second and isinstance(first, Alias) and type(first) is type(second):
        if any(getattr(first, own.name) != getattr(second, own.name) for own in fields(first)[len(fields(Alias)) :]):
            return False
        first, second = first.args[0], second.args[0]
    return first is second


class Groups(NamedTuple):
    """How the offsets of a grouped product cut it. `axis` is the axis of the space that counts the groups.

    If the rows are cut, that axis has the role "group", and only B and its scales vary along it. If K is cut, it is a
    batch axis along which neither operand varies.
    """

    offsets: Node
    cut: Literal["m", "k"]
    axis: int


@dataclass(frozen=True)
class Product:
    node: Node
    a: ProductOperand
    b: ProductOperand
    k_axis: int
    groups: Groups | None = None

    def moved(self, k_axis: int) -> "Product":
        return replace(self, a=self.a.moved(self.k_axis, k_axis), b=self.b.moved(self.k_axis, k_axis), k_axis=k_axis)

    def is_cut_like(self, other: "Product") -> bool:
        if not self.groups or not other.groups:
            return self.groups is other.groups
        return self.groups.cut == other.groups.cut and are_same(self.groups.offsets, other.groups.offsets)


def place_product(
    node: Node, stored: Callable[[Node], bool], tf32: bool, rounded: Collection[Node]
) -> tuple[Space, Product, Axes]:
    """The product in a space of its own, and where its result lies. A prologue stops at a node that is `stored`."""
    left, right = (arg.shape for arg in node.args[:2])
    placed: list[tuple[int, ...]]
    groups = _groups_of(node)
    if groups and groups.cut == "m":
        sizes, k, placed = (*node.shape, left[1], right[0]), 2, [(0, 2), (groups.axis, 2, 1)]
    elif groups:
        sizes, k, placed = (*node.shape, left[1]), 3, [(1, 3), (3, 2)]
    elif isinstance(node, Sum):
        sizes, k = broadcast_shapes(left, right), node.axes[0]
        placed = [tuple(range(len(sizes)))] * 2
    else:
        sizes, k = (*node.shape, left[-1]), len(node.shape)
        every = tuple(range(k))
        of_matrix = [(*every[:-1], k), (*every[: -min(len(left), 2)], k, k - 1)]
        placed = [(*every, k), (k,)] if len(right) == 1 else of_matrix
    space = Space(sizes, ["k"] * len(sizes))
    indices = [tuple(map(space.whole, own)) for own in placed]
    uses = [aligned(arg, own) for arg, own in zip(node.args[:2], indices, strict=True)]
    scales: list[Use | None] = [None, None]
    if isinstance(node, ScaledMatmul):
        for side, scale in node.scales.items():
            from_end = enumerate(indices[side], start=-len(indices[side]))
            scales[side] = aligned(scale, tuple(() if i in node.blocked_axes(side) else x for i, x in from_end))

    def behind(use: Use, casts: bool) -> Use:
        while is_transparent(use.node) or (casts and isinstance(use.node, Cast) and use.node.is_exact):
            if not sizes[k] or not (found := arguments(use, space)):
                break
            (use,) = found
        return use

    a, b = (behind(use, casts=True) for use in uses)
    if a.node.dtype is not b.node.dtype:
        a, b = (behind(use, casts=False) for use in uses)
    if not isinstance(node, ScaledMatmul):
        _check_dtypes(a.node.dtype, b.node.dtype, node.dtype, tf32)
    if groups and groups.cut == "k" and a.node.dtype is DataType.Float:
        raise Unfusable("its offsets cut K, which the kernels take only with Half or BFloat16 operands")

    kept = list(range(k)) if groups else [axis for axis in range(len(sizes)) if axis != k]
    sides = zip((a, b), scales, strict=True)
    in_a, in_b = ({sub_axis.axis for use in side if use for sub_axis in use.sub_axes} - {k} for side in sides)
    if isinstance(node, Sum) and kept and kept[-1] in in_a - in_b and in_b - in_a:
        a, b, in_a, in_b = b, a, in_b, in_a  # keeps the result row-major
    for axis in kept:
        role: Role = "m" if axis not in in_b else "batch" if axis in in_a else "n"
        if not isinstance(node, Sum):  # whatever leads up to the last of B's batch axes is batch
            is_n = len(right) > 1 and axis == k - 1
            role = "n" if is_n else "batch" if any(axis <= other < k - 1 for other in in_b) else "m"
        space.roles[axis] = role
    if groups:
        space.roles = ["m", "n", "k", "group"] if groups.cut == "m" else ["batch", "m", "n", "k"]

    if isinstance(node, Sum) and space.size_of("m", "n") == 1 < space.size_of("batch"):
        raise Unfusable("no two of its dot products share an operand, so the tensor cores would gain nothing")

    def operand(use: Use, scale: Use | None) -> ProductOperand:
        if isinstance(node, ScaledMatmul):
            return ProductOperand(use, scale=scale)
        if not sizes[k] or is_transparent(use.node) or stored(use.node) or obstacle(use.node):
            return ProductOperand(use)
        return ProductOperand(use, Writer(space, {}, {}, stored, rounded=rounded).write([use]))

    return space, Product(node, operand(a, scales[0]), operand(b, scales[1]), k, groups), tuple(map(space.whole, kept))


def _groups_of(node: Node) -> Groups | None:
    """A rewrite has turned every product whose columns are cut into one whose rows are."""
    if not isinstance(node, Matmul) or not node.offsets:
        return None
    if 0 in node.args[1].shape:
        raise Unfusable("it is a grouped product of an empty operand")
    return Groups(node.offsets, "m", 3) if len(node.args[1].shape) == 3 else Groups(node.offsets, "k", 0)


def _check_dtypes(a: DataType, b: DataType, result: DataType, tf32: bool) -> None:
    if a is not b or a not in FLOAT_TYPES or result not in FLOAT_TYPES:
        hint = "; FP8 takes scaled_mm" if a in FP8_TYPES else ""
        raise Unfusable(
            f"it takes {a.name} and {b.name} to {result.name}, and the kernels multiply two Half, two BFloat16 or two"
            f" Float tensors{hint}"
        )
    if a not in HALF_TYPES and not tf32:
        raise Unfusable(TF32_IS_OFF)
