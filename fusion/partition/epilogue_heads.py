"""The rules for heads in a GEMM's epilogue: which axis may be one, and which ops and layouts it then allows.

A head is the innermost part of N. In the accumulators four lanes share a row, and each has two of every eight columns.
"""

import itertools
import math

from matweld.fusion.heads import Choose, Shuffle
from matweld.fusion.ir import Cast, Node, Pointwise, Sum
from matweld.fusion.partition.regions import MAX_BATCH_AXES, GemmRegion
from matweld.fusion.space import Index, Space, is_transparent, size_of
from matweld.fusion.users import Users, followers

HEAD_UNIT = 8  # the columns that the four lanes of a row share
WIDEST_HEAD = 256  # a warp tile holds no more
WIDEST_MMA_SYNC_HEAD = 128  # there a warp also holds B's part of all its columns


def could_be_head(index: Index, space: Space) -> bool:
    factors, width = space.factors(index), size_of(index)
    return width % HEAD_UNIT == 0 and width <= WIDEST_HEAD and space.factors_of("n")[-len(factors) :] == factors


def is_per_head(sub_axes: Index, space: Space) -> bool:
    """Whether a member with these sub-axes has one value for each head."""
    return bool(space.head) and set(space.factors(sub_axes)).isdisjoint(space.factors(space.head))


def head_obstacle(node: Node, index: Index, gemm: GemmRegion, widest: int) -> str | None:
    """Why the GEMM's epilogue cannot take the node with this axis as its head. `widest` is 0 if A and B must swap."""
    space, width = gemm.space, size_of(index)
    factors = space.factors(index)
    if not factors or space.factors_of("n")[-len(factors) :] != factors:
        return "its last axis is not the innermost part of the product's N"
    if not widest:
        return "it works on whole heads, and swap_ab=True puts those along the kernel's M"
    if space.axes_of("group"):
        return "it works on whole heads, which the epilogue of a grouped product does not hold"
    if space.head and not space.is_head(index):
        return f"its heads have {width} columns, and the kernel's have {size_of(space.head)}"
    if width % HEAD_UNIT:
        return f"its heads have {width} columns, and an epilogue takes multiples of {HEAD_UNIT}"
    if isinstance(node, Shuffle) and (reason := _shuffle_obstacle(node)):
        return reason
    blocks = (result.result.block for fused in gemm.block_ops for result in fused.results)
    return width_obstacle(math.lcm(width, *blocks), gemm.is_dual, widest)


def width_obstacle(columns: int, is_dual: bool, widest: int) -> str | None:
    room = widest // (1 + is_dual)
    return f"a warp would have to hold {columns} columns of a row, and holds at most {room}" if columns > room else None


def _shuffle_obstacle(node: Shuffle) -> str | None:
    if len(node.columns) != node.args[0].shape[-1]:
        return "it changes the width of a head that the epilogue computes"
    for column, source in enumerate(node.columns):
        if column % HEAD_UNIT // 2 != source % HEAD_UNIT // 2:
            return (
                f"it moves column {source} of a head to column {column}, which another thread holds; a thread has a"
                f" pair of neighbours out of every {HEAD_UNIT} columns"
            )
    return None


def keeps_column(node: Node) -> bool:
    """Whether the node is an elementwise op or a view, which needs no other column."""
    return isinstance(node, Pointwise | Cast | Choose) or is_transparent(node)


def is_lone_head(node: Sum, users: Users) -> bool:
    """Whether a sum over all of N is that of a view with one head, whose columns then take the result.

    Any other such sum is a reduction, which leaves the choice of the tile free.
    """
    shape = node.args[0].shape
    return len(shape) > 2 and 1 in shape[:-1] and any(x.shape == shape for x in followers(node, users, keeps_column))


def can_store(order: Index, space: Space, takes_heads: bool) -> bool:
    """Whether a store can lay out the factors in this order, from the outermost.

    M and N each stay one run, and the batch a few. With heads innermost, or one value for each, M and N may be two.
    """

    def runs(factors: Index) -> list[Index]:
        found: list[Index] = [(factor,) for factor in factors[:1]]
        for before, factor in itertools.pairwise(factors):
            if order.index(factor) == order.index(before) + 1:
                found[-1] += (factor,)
            else:
                found.append((factor,))
        return found

    batch, m, n = (runs(tuple(x for x in space.factors_of(role) if x in order)) for role in ("batch", "m", "n"))
    if len(space.factors_of("batch")) > MAX_BATCH_AXES and len(batch) > 1:
        return False
    if len(n) < 2:
        return len(m) <= 1 + is_per_head(tuple(x for x in order if x.axis >= 0), space)
    is_innermost = n[-1][-1] == order[-1] and could_be_head(n[-1], space)
    return takes_heads and not space.axes_of("group") and len(m) <= 2 == len(n) and is_innermost
