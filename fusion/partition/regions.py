"""The parts that a graph is cut into: regions, each the work of one kernel, and the ops that are left over."""

from dataclasses import dataclass, field

from matweld.fusion.block_ops import BlockResult
from matweld.fusion.dtypes import FP4
from matweld.fusion.grouped import Concat, Gather
from matweld.fusion.ir import Cast, Extreme, Node, Reduction, in_order
from matweld.fusion.partition.products import Product
from matweld.fusion.partition.writer import Computation
from matweld.fusion.pointwise import POINTWISE, PointwiseOp
from matweld.fusion.softmax import ArgExtreme, ColumnPick, Exponentials, ExpSum
from matweld.fusion.space import Axes, Index, Role, Space, Use

MAX_SUMMED = 4  # products in one accumulator
MAX_TENSORS = 192  # of an epilogue: each may need a tensor map of 128 bytes, and a launch takes 32 KB of arguments
MAX_BATCH_AXES = 3  # a tensor map has five dimensions


class StoredPart(Cast):
    """An output of a region that is stored as part `number` of the tensor `whole`."""

    whole: Concat
    number: int


@dataclass(eq=False)
class Region:
    """The work of one kernel. A plain `Region`, of no subclass, has only pointwise ops."""

    space: Space
    members: dict[Node, Axes]  # the kernel's accumulators and the values computed from them
    outputs: list[Use] = field(default_factory=list, init=False)
    concats: list[Concat] = field(default_factory=list, init=False)  # of members; it stores their parts in place
    fused: list[Node] = field(default_factory=list, init=False)  # every op that the kernel computes
    inputs: list[Node] = field(default_factory=list, init=False)  # what it takes, once for each way that it reads it
    epilogue: Computation = field(init=False)


@dataclass(frozen=True)
class FusedBlockOp:
    """A block op on the member `source`, whose last axis is all of N."""

    source: Use
    results: tuple[BlockResult, ...]


@dataclass(eq=False)
class GemmRegion(Region):
    """A GEMM kernel, whose products add up in one accumulator. If `is_dual`, two products share A and stay apart.

    The first `scaled` products are multiplied by the scalar `scale` before the others are added. The epilogue has a
    result for each output, then for each of `picks`, for what each reduction takes and for each of `block_ops`.

    All the products have the same `groups`. `gathers` are those among the operands, their scales and the epilogue's
    reads that are not in memory; the source and the index of each are.
    """

    products: list[Product]
    is_dual: bool = False
    scale: Node | None = None
    scaled: int = 0
    reductions: list["ReductionRegion"] = field(default_factory=list)
    picks: list[ColumnPick] = field(default_factory=list)
    block_ops: list[FusedBlockOp] = field(default_factory=list)
    gathers: list[Gather] = field(default_factory=list)
    left_heads: dict[Node, str] = field(default_factory=dict)  # ops on its heads that it cannot take, and why

    @property
    def depth(self) -> int:
        """The K of one accumulator, counted in values; the space counts FP4's K in bytes."""
        stored = sum(self.space.sizes[axis] for axis in {product.k_axis for product in self.products})
        return stored * (2 if self.products[0].a.use.node.dtype is FP4 else 1)


@dataclass(eq=False)
class ReductionRegion(Region):
    """Combines the partial results that a GEMM's warps leave, and computes what follows from the result.

    With no `roles` there is no such GEMM, and it reduces all of a tensor in memory. A maximum along N may be that of
    an online softmax, which has `sums` too and may store its `exponentials`. Plain sums of one GEMM may be
    finished together, and `joined` then has the region of each.
    """

    node: Reduction
    roles: tuple[Role, ...]
    sums: list[ExpSum] = field(default_factory=list)
    exponentials: Exponentials | None = None
    joined: list["ReductionRegion"] = field(default_factory=list)

    @property
    def is_softmax(self) -> bool:
        return bool(self.sums or self.exponentials)

    @property
    def takes(self) -> list[Node]:
        """The values that the GEMM's epilogue computes for it: its operand, the sums' weights, and a factor."""
        factor = self.exponentials.args[2:3] if self.exponentials else ()
        return [self.node.args[0], *(weights for x in self.sums for weights in x.args[2:]), *factor]

    @property
    def accumulators(self) -> dict[Node, int]:
        """The place of each reduced value among the floats of a partial result."""
        if self.joined:
            return {x.node: place for place, x in enumerate(self.joined)}
        weighted = [x for x in self.sums if len(x.args) > 2]
        places: dict[Node, int] = {x: 1 + x.is_moment for x in self.sums if x not in weighted}
        places |= {x: i for i, x in enumerate(weighted, 2 + any(x.is_moment for x in self.sums))}
        return places | {self.node: int(isinstance(self.node, ArgExtreme))}

    @property
    def op(self) -> PointwiseOp:
        return POINTWISE[("maximum" if self.node.largest else "minimum") if isinstance(self.node, Extreme) else "add"]


@dataclass(eq=False)
class CombineRegion(Region):
    """Sums `term` along the axis with the role "k", which gives `node`, and computes what follows from that.

    A tensor that `term` reads may lie along an axis of `indices`, whose index then picks its row.
    """

    node: Node
    term: Computation
    indices: dict[int, Use]

    @property
    def gathers(self) -> list[Gather]:
        return [node for node in in_order(self.term.ops) if isinstance(node, Gather)]


@dataclass(frozen=True)
class PartialSum:
    """A sum over several heads: along a row, or with `keeps_columns` down the rows."""

    result: Use
    operand: Use
    keeps_columns: bool


@dataclass(eq=False)
class RowRegion(Region):
    """A formula over whole heads, with no product. Its epilogue has a result for each output, then for each of `sums`.

    `orders` are the outputs' layouts, from the outermost sub-axis.
    """

    sums: list[PartialSum]
    orders: list[Index]


@dataclass(eq=False)
class RowPass(Region):
    """Row regions of which none needs another, so that they can share a launch. Its members are what those compute."""

    sections: list[RowRegion]


@dataclass(eq=False)
class SumsRegion(Region):
    """Adds up the partial results that row passes leave for each of `sums`, and computes what follows from them."""

    sums: list[Use]


@dataclass(frozen=True)
class Leftover:
    """An op that no kernel computes: a view, or one that PyTorch runs."""

    node: Node
    reason: str


Work = Region | Leftover
