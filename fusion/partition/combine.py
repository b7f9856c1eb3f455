"""Finds a combine: a sum, over a short axis, of a pointwise function of gathered rows.

That is how each token of a mixture of experts adds up its experts' rows. The short axis counts its slots.
"""

from collections.abc import Callable, Container
from dataclasses import replace

from matweld.fusion import formula
from matweld.fusion.dtypes import FLOAT_TYPES, READ_TYPES
from matweld.fusion.grouped import Gather
from matweld.fusion.ir import Matmul, Node, Sum, broadcast_shapes
from matweld.fusion.partition.regions import CombineRegion
from matweld.fusion.partition.writer import Writer
from matweld.fusion.pointwise import POINTWISE
from matweld.fusion.space import Space, Use, aligned

MAX_SLOTS = 64
MAX_READS = 16  # tensors of one term, all of which wait in registers


class _GatheringWriter(Writer):
    """Walks on through a gather to its source, whose rows get an axis of their own with the role "gathered"."""

    def __init__(self, space: Space, stored: Callable[[Node], bool], rounded: Container[Node]) -> None:
        super().__init__(space, {}, {}, stored, rounded=rounded)
        self.axes: dict[tuple[Use, int], int] = {}  # by the index and the number of rows

    def _operands(self, use: Use) -> list[Use]:
        node, space = use.node, self.space
        if isinstance(node, Gather) and use not in self.operands and node.dtype in READ_TYPES and not self.stored(node):
            (source, index), (rows, *others) = node.args, use.axes
            if not any(space.roles[sub_axis.axis] == "gathered" for sub_axis in use.sub_axes):
                key = Use(index, (rows,)), source.shape[0]
                if key not in self.axes:
                    self.axes[key] = space.extend(source.shape[0], "gathered")
                self.operands[use] = [Use(source, (space.whole(self.axes[key]), *others))]
        return super()._operands(use)


def place_combine(node: Node, stored: Callable[[Node], bool], rounded: Container[Node]) -> CombineRegion | None:
    """The region of a sum that is a combine. A `bmm` of one row of weights with each token's rows is one too."""
    shapes = [arg.shape for arg in node.args]
    if isinstance(node, Sum) and len(node.axes) == 1:
        sizes, slots = broadcast_shapes(*shapes), node.axes[0]
        placed = [tuple(range(len(sizes)))] * len(shapes)
        if sizes not in shapes:
            return None  # it is an outer product, which the tensor cores take
    elif type(node) is Matmul and len(shapes[1]) == 3 and shapes[0] == (shapes[1][0], 1, shapes[1][1]):
        sizes, slots, placed = (*node.shape, shapes[1][1]), 3, [(0, 1, 3), (0, 3, 2)]
    else:
        return None
    if node.dtype not in FLOAT_TYPES or 0 in sizes or sizes[slots] > MAX_SLOTS:
        return None
    space = Space(sizes, ["k" if axis == slots else "m" for axis in range(len(sizes))])
    factors = [aligned(arg, tuple(map(space.whole, own))) for arg, own in zip(node.args, placed, strict=True)]
    writer = _GatheringWriter(space, stored, rounded)
    term = writer.write([], factors)
    indexed = {factor for index, _ in writer.axes for factor in space.factors(index.sub_axes)}
    is_combine = writer.axes and indexed.issuperset(space.factors_of("k"))
    if not is_combine or indexed.intersection(space.factors_of("m")[-1:]) or len(term.reads) > MAX_READS:
        return None
    if len(factors) == 2:
        terms = *term.maths.terms, formula.Apply(POINTWISE["mul"], term.maths.results)
        term = replace(term, maths=formula.Formula(terms, (len(terms) - 1,)))
    kept = tuple(space.whole(axis) for axis in range(len(sizes)) if axis != slots)
    return CombineRegion(space, {node: kept}, node, term, {axis: index for (index, _), axis in writer.axes.items()})
