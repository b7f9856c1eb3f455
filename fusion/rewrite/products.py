"""Moves slices of a product's columns to its weights, so that they make a dual GEMM or the parts of one launch."""

import itertools
import math
from collections.abc import Container
from dataclasses import dataclass

from matweld.fusion.block_ops import BlockResult
from matweld.fusion.dtypes import FLOAT_TYPES, SCALE_BLOCK, DataType
from matweld.fusion.grouped import Concat, Gather, GroupedMatmul
from matweld.fusion.ir import (
    DYNAMIC,
    Alias,
    Arrange,
    Cast,
    Foreign,
    Graph,
    Matmul,
    Node,
    Pointwise,
    Reduction,
    Reshape,
    Slice,
    Sum,
    View,
    broadcast_shapes,
    viewed,
)
from matweld.fusion.partition.siblings import MAX_PARTS
from matweld.fusion.pointwise import POINTWISE
from matweld.fusion.rewrite.copier import Copier
from matweld.fusion.scaled import ScaledMatmul, blocks
from matweld.fusion.space import is_transparent
from matweld.fusion.users import users_of

PART_ALIGNMENT = 8  # columns, at multiples of which a slice of a 16-bit weight needs no copy
MAX_CUT_DEPTH = 16  # ops of a weight's prologue, or of an epilogue's other input, that a slice passes


def _has_blocks_along_n(product: Node) -> bool:
    """Whether neighbouring columns of the product's weight share a scale."""
    return isinstance(product, ScaledMatmul) and 1 in product.sides and not product.is_nvfp4


def _columns(part: Slice) -> range:
    return range(part.args[0].shape[-1])[part.part]


def _are_halves(first: range, second: range, size: int) -> bool:
    whole = range(size)
    return (first, second) in ((whole[: size // 2], whole[size // 2 :]), (whole[::2], whole[1::2]))


@dataclass(frozen=True)
class _Split:
    """Slices of N, from the left. `needed` are the nodes before them that are also needed whole."""

    slices: list[Slice]
    needed: set[Node]


class ProductRewriter(Copier):
    """`f(x @ w, bias)[..., part]` becomes `f(x @ w[..., part], bias[part])`. Two of these make a dual GEMM.

    A slice passes the pointwise ops on an epilogue's other inputs in the same way. A multiply-and-sum that follows a
    product becomes a reduction.
    """

    def __init__(self, old: Graph, inputs: list[Node], unsliced: Container[str]) -> None:
        super().__init__(old, inputs)
        self.users = users_of(old)
        self.product: dict[Node, Node] = {}  # the latest product of which a node is an elementwise function
        self.splits: dict[Node, _Split] = {}  # of each node from a product to its slices
        self.sliced: dict[tuple[Node, Slice], Node] = {}
        self.computed: dict[Node, Node] = {}  # the half that pointwise ops take in place of a slice of a `Concat`
        self.after_product: set[Node] = set()  # the values that an epilogue may compute, from slices too
        for node in old.ops():
            is_elementwise = isinstance(node, Pointwise | Cast | Alias)
            if node.is_product or (is_elementwise and self.after_product.intersection(node.args)):
                self.after_product.add(node)
            if node.is_product and not self._is_reduction(node):
                self.product[node] = node
            elif isinstance(node, Pointwise | Cast) or is_transparent(node):
                size = math.prod(node.shape)
                found = (self.product[x] for x in node.args if x in self.product and math.prod(x.shape) == size)
                if latest := max(found, key=lambda product: product.position, default=None):
                    self.product[node] = latest
        for whole, product in self.product.items():
            if isinstance(product, Matmul) and product not in self.splits and product.origin not in unsliced:
                self._plan_split(whole, product)

    def _is_reduction(self, node: Node) -> bool:
        if not isinstance(node, Sum) or not node.is_product or node.dtype not in FLOAT_TYPES:
            return False
        space = broadcast_shapes(*(arg.shape for arg in node.args))
        return any(arg in self.product and arg.shape == space for arg in node.args)

    def _plan_split(self, whole: Node, product: Matmul) -> None:
        found = {x for x in self.users[whole] if isinstance(x, Slice) and x.axis == len(whole.shape) - 1}
        slices = sorted(found, key=lambda part: (_columns(part).start, part.position))
        is_pair = len(slices) <= 2 and len({part.shape for part in slices}) == 1
        if not (is_pair or self._are_parts(slices, product)) or len(product.args[1].shape) < 2:
            return
        if len(slices) > 1 and not any(map(self._has_work, slices)):
            return
        if isinstance(product, GroupedMatmul) and product.cut == "k":
            return
        cuts = list(map(_columns, slices))
        if _has_blocks_along_n(product) and any(cut.start % SCALE_BLOCK or cut.step != 1 for cut in cuts):
            return
        chain, stack = {whole}, [whole]
        while stack:
            earlier = {arg for arg in stack.pop().args if self.product.get(arg) is product} - chain
            chain |= earlier
            stack += earlier
        for node in chain:
            turns = isinstance(node, View) and node.axes[-1:] != (len(node.args[0].shape) - 1,)
            if turns or node.shape[-1:] != whole.shape[-1:]:
                return
        needed = {node for node in chain if not (chain | found).issuperset(self.users[node])}
        bases = set(map(viewed, needed))
        needed = {node for node in chain if viewed(node) in bases}
        if any(isinstance(user, Reduction | BlockResult) for node in needed for user in self.users[node]):
            return  # it fuses only with the whole product
        if needed:
            is_fusable = product.args[0].dtype.itemsize <= 2 and all(node.dtype in FLOAT_TYPES for node in chain)
            if not (is_pair and is_fusable and self._meet(slices) and _are_halves(cuts[0], cuts[1], whole.shape[-1])):
                return
        elif product.offsets and not self._meet(slices) and (len(cuts) > 1 or cuts[0].step > 1):
            return
        self.splits |= dict.fromkeys(chain, _Split(slices, needed))

    def _are_parts(self, slices: list[Slice], product: Matmul) -> bool:
        """Whether the slices lie apart and stay apart, so that each could be a GEMM of one launch."""
        if not 1 < len(slices) <= MAX_PARTS or product.offsets:
            return False
        cuts = list(map(_columns, slices))
        if any(not cut or cut.step != 1 or cut.start % PART_ALIGNMENT for cut in cuts):
            return False
        is_overlapping = any(earlier.stop > later.start for earlier, later in itertools.pairwise(cuts))
        return not is_overlapping and not any(self._meet([*pair]) for pair in itertools.combinations(slices, 2))

    def _has_work(self, part: Node) -> bool:
        """Whether anything but views lies between a slice and the outputs, or the ops that only PyTorch has."""
        users = (user for user in self.users[part] if user and not isinstance(user, Foreign))
        return any(self._has_work(user) if isinstance(user, View | Reshape) else True for user in users)

    def _meet(self, slices: list[Slice]) -> bool:
        """Whether pointwise ops lead from two slices to one value."""
        return len(slices) == 2 and bool(self._followers(slices[0]) & self._followers(slices[1]))

    def _followers(self, part: Node) -> set[Node]:
        found, stack = set[Node](), [part]
        while stack:
            later = {x for x in self.users[stack.pop()] if isinstance(x, Pointwise | Cast | Concat)} - found
            found |= later
            stack += (x for x in later if x.shape == part.shape)
        return found

    def _is_read_in_slices(self, node: Node) -> bool:
        """Whether the node is a pointwise op that follows no product, and of which epilogues take only slices."""
        if not isinstance(node, Pointwise | Cast) or node in self.after_product or node.dtype not in FLOAT_TYPES:
            return False
        return all(
            isinstance(part, Slice)
            and all(isinstance(user, Pointwise | Cast) for user in self.users[part])
            and self.after_product.intersection(self._followers(part))
            for part in self.users[node]
        )

    def _rewrite(self, node: Node) -> Node:
        if split := self.splits.get(node):
            halves = [self._half(node, part) for part in split.slices]
            if node in split.needed and not isinstance(node, Alias):
                is_interleaved = _columns(split.slices[0]).step > 1
                return self._add(Concat(node.dtype, tuple(halves), len(node.shape) - 1, is_interleaved), node.name)
        elif isinstance(node, Slice) and (half := self.sliced.get((node.args[0], node))):
            if node.args[0] not in self.splits[node.args[0]].needed:
                return half
            self.computed[node] = half
        elif isinstance(node, Slice) and self._is_read_in_slices(whole := node.args[0]):
            axis = node.axis - len(whole.shape)
            return self._add(whole.with_args(self._cut(x, axis, node, MAX_CUT_DEPTH) for x in whole.args), node.name)
        args = tuple(self.new[arg] for arg in node.args)
        if not split and isinstance(node, Pointwise | Cast | Concat | Sum):
            args = tuple(self.computed.get(old, new) for old, new in zip(node.args, args, strict=True))
        if self._is_reduction(node):
            args = (self._add(Pointwise(DataType.Float, args, POINTWISE["mul"]), f"{node.name}_terms"),)
        return self._add(node.with_args(args), node.name)

    def _half(self, node: Node, part: Slice) -> Node:
        """The slice of a node on the way from the product to `part`."""
        if isinstance(node, Matmul):
            args = [self.new[arg] for arg in node.args]
            args[1] = self._cut(node.args[1], -1, part, MAX_CUT_DEPTH)
            if isinstance(node, ScaledMatmul) and 1 in node.sides:
                args[2 + node.sides.index(1)] = self._cut_scale(node, part)
        else:
            args = [self.sliced.get((x, part)) or self._cut(x, -1, part, MAX_CUT_DEPTH) for x in node.args]
        twin = node.with_args(args)
        if isinstance(twin, Reshape | Arrange):
            twin = Reshape(node.dtype, twin.args, (*node.shape[:-1], part.shape[-1]))
        elif isinstance(twin, View):
            twin.sizes = (*twin.sizes[:-1], DYNAMIC)
        is_slice = node is part.args[0] and node not in self.splits[node].needed
        self.sliced[node, part] = self._add(twin, part.name if is_slice else f"{node.name}_{part.name}")
        return twin

    def _cut_scale(self, product: ScaledMatmul, part: Slice) -> Node:
        scale = product.scales[1]
        if not _has_blocks_along_n(product):
            return self._cut(scale, -1, part, 0)
        first = _columns(part).start // SCALE_BLOCK
        cut = Slice(scale.dtype, (self.new[scale],), len(scale.shape) - 1, slice(first, first + blocks(part.shape[-1])))
        return self._add(cut, f"{scale.name}_{part.name}")

    def _cut(self, node: Node, axis: int, part: Slice, depth: int) -> Node:
        """Slices `axis`, from the end, as `part` does. A prologue or a gather is sliced at its inputs, and so fuses."""
        shape, name = node.shape, f"{node.name}_{part.name}"
        if len(shape) < -axis or shape[axis] != part.args[0].shape[part.axis]:
            return self.new[node]
        axis += len(shape)
        if isinstance(node, Gather) and axis and len(self.users[node]) == 1:
            table, index = node.args
            return self._add(node.with_args((self._cut(table, axis - len(shape), part, 0), self.new[index])), name)
        if not self._is_prologue(node, depth):
            return self._add(Slice(node.dtype, (self.new[node],), axis, part.part), name)
        source = node.axes[axis] if isinstance(node, View) else axis
        assert source is not None
        args = (self._cut(arg, source - len(shape), part, depth - 1) for arg in node.args)
        return self._add(node.with_args(args), name)

    def _is_prologue(self, node: Node, depth: int) -> bool:
        """Whether the node is a pointwise op, or a permute of one, that has one user and follows no product."""
        if not depth or node in self.after_product or len(self.users[node]) > 1 or node.dtype not in FLOAT_TYPES:
            return False
        if isinstance(node, View):
            return None not in node.axes and set(node.sizes) == {DYNAMIC} and self._is_prologue(node.args[0], depth - 1)
        return isinstance(node, Pointwise | Cast)
