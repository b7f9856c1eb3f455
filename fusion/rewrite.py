"""Rewrites that bring a graph, at known shapes, into the forms that regions are made of. The graph itself stays."""

import math
from collections import Counter, defaultdict

import torch
import torch.nn.functional as F

from matweld.fusion.dtypes import FLOAT_TYPES, SCALE_BLOCK, DataType
from matweld.fusion.grouped import Gather, GroupedMatmul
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
    Reshape,
    Slice,
    Sum,
    View,
    in_order,
    is_copy,
    viewed,
)
from matweld.fusion.pointwise import POINTWISE
from matweld.fusion.scaled import ScaledMatmul, blocks, is_blockwise, scale_shapes
from matweld.fusion.space import Shapes, is_transparent

MAX_CUT_DEPTH = 16  # ops of a weight's prologue that a slice passes


def rewritten(graph: Graph, shapes: Shapes) -> Graph:
    """Returns a new graph, whose nodes have the shapes that follow from the inputs' `shapes`.

    A node that stands in for another keeps that one's name.
    """
    inputs = [node.with_args(()) for node in graph.inputs]
    for twin, node in zip(inputs, graph.inputs, strict=True):
        twin.shape = shapes[node]
    return _ProductRewriter(_ScaleMover(graph, inputs).copy(), inputs).copy()


def users_of(graph: Graph) -> dict[Node, list[Node | None]]:
    """Each node's users, once for each time that it is an operand, and None for each time that it is an output."""
    users: dict[Node, list[Node | None]] = defaultdict(list)
    for node in graph.ops():
        for arg in node.args:
            users[arg].append(node)
    for node in graph.outputs:
        users[node].append(None)
    return users


def _has_blocks_along_n(product: Node) -> bool:
    """Whether neighbouring columns of the product's weight share a scale."""
    return isinstance(product, ScaledMatmul) and 1 in product.sides and not product.is_nvfp4


def _needed_copies(graph: Graph) -> set[Node]:
    """The copies without which an output would share its memory with an input or with another output."""

    def root(node: Node) -> Node:
        while isinstance(node, Alias) or is_copy(node):
            node = node.args[0]
        return node

    owners = Counter(map(root, (*graph.inputs, *graph.outputs)))
    return {viewed(node) for node in graph.outputs if owners[root(node)] > 1}


class _Copier:
    """Copies a graph without needless copies, and without the whole slices that `fd.ops.slice` makes of uncut axes."""

    def __init__(self, old: Graph, inputs: list[Node]) -> None:
        self.old, self.graph = old, Graph()
        self.graph.inputs, self.graph.nodes = inputs, list(inputs)
        self.graph.rounded_outputs = old.rounded_outputs
        self.new = dict(zip(old.inputs, inputs, strict=True))
        self.needed_copies = _needed_copies(old)

    def copy(self) -> Graph:
        for node in self.old.ops():
            first = len(self.graph.nodes)
            self.new[node] = self._rewrite(node)
            for added in self.graph.nodes[first:]:
                added.origin, added.source_line = added.origin or node.origin, added.source_line or node.source_line
        self.graph.outputs = [self.new[node] for node in self.old.outputs]
        self.graph.effects = [self.new[node] for node in self.old.effects]
        return self.graph

    def _rewrite(self, node: Node) -> Node:
        args = tuple(self.new[arg] for arg in node.args)
        is_whole = isinstance(node, Slice) and node.infer(args[0].shape) == args[0].shape
        is_needless = is_copy(node) and node not in self.needed_copies
        return args[0] if is_whole or is_needless else self._add(node.with_args(args), node.name)

    def _add(self, node: Node, name: str) -> Node:
        node.name, node.position = name, len(self.graph.nodes)
        node.shape = node.infer(*(arg.shape for arg in node.args))
        self.graph.nodes.append(node)
        return node


class _ScaleMover(_Copier):
    """Moves every scale but a block scale from a product's operands to its result, where it joins the epilogue.

    It also transposes a grouped product whose columns are cut, so that its rows are.
    """

    def _rewrite(self, node: Node) -> Node:
        if isinstance(node, GroupedMatmul) and node.cut == "n":
            a, b = (self._transposed(self.new[x], f"{x.name}_{node.name}") for x in node.args[:2])
            product = self._add(node.with_args((b, a, self.new[node.offsets])), f"{node.name}_product")
            return self._transposed(product, node.name)
        if not isinstance(node, ScaledMatmul):
            return super()._rewrite(node)
        if node.offsets:
            return super()._rewrite(node) if node.is_nvfp4 else self._grouped(node)
        operands = [self.new[arg] for arg in node.args[:2]]
        scales = {side: self.new[scale] for side, scale in node.scales.items() if operands[0].shape[-1]}
        kept = {
            side: x for side, x in scales.items() if node.is_nvfp4 or is_blockwise(side, operands[side].shape, x.shape)
        }
        factors = [scale for side, scale in scales.items() if side not in kept]
        result: Node = ScaledMatmul(DataType.Float, (*operands, *kept.values()), tuple(kept))
        for factor, part in zip(factors, ("product", "rows"), strict=False):
            unscaled = self._add(result, f"{node.name}_{part}")
            result = Pointwise(DataType.Float, (unscaled, factor), POINTWISE["mul"])
        result.dtype, result.is_inner = node.dtype, node.is_inner
        return self._add(result, node.name)

    def _transposed(self, node: Node, name: str) -> Node:
        *batch, rows, columns = range(len(node.shape))
        return self._add(View(node.dtype, (node,), (*batch, columns, rows), (DYNAMIC,) * len(node.shape)), name)

    def _grouped(self, node: ScaledMatmul) -> Node:
        """A scale that is the same in a whole block is broadcast to block scales, and so reaches only its own group.

        One for each column of a weight is gathered for each row, and is zero past the last offset.
        """
        a, b, *scales, offsets = (self.new[arg] for arg in node.args)
        kept: dict[int, Node] = {}
        columns = None
        for side, scale in zip(node.sides, scales, strict=True):
            shape = (a, b)[side].shape
            if side and math.prod(scale.shape) != 1 and not is_blockwise(side, shape, scale.shape):
                columns = scale
                continue
            kept[side], wanted = scale, scale_shapes(side, shape)[1]
            if scale.shape != wanted:
                axes = (None,) * (len(wanted) - len(scale.shape)) + tuple(range(len(scale.shape)))
                kept[side] = self._add(View(scale.dtype, (scale,), axes, wanted), f"{scale.name}_{node.name}")
        result: Node = ScaledMatmul(node.dtype, (a, b, *kept.values(), offsets), tuple(kept))
        if columns:
            (m, _), (groups, _, n) = a.shape, b.shape

            def group_of_row(ends: torch.Tensor) -> torch.Tensor:
                rows = torch.arange(m, dtype=ends.dtype, device=ends.device)
                return torch.searchsorted(ends.contiguous(), rows, right=True)

            def padded(x: torch.Tensor) -> torch.Tensor:
                return F.pad(x.expand(groups, 1, n)[:, 0], (0, 0, 0, 1))

            table = Foreign(columns.dtype, (columns,), "pad", padded, (groups + 1, n), is_continuous=True)
            index = Foreign(DataType.Int, (offsets,), "group_of_row", group_of_row, (m,))
            parts = self._add(table, f"{node.name}_scales"), self._add(index, f"{node.name}_groups")
            result.dtype = DataType.Float
            factor = self._add(Gather(columns.dtype, parts), f"{node.name}_columns")
            result = Pointwise(node.dtype, (self._add(result, f"{node.name}_product"), factor), POINTWISE["mul"])
        result.is_inner = node.is_inner
        return self._add(result, node.name)


class _ProductRewriter(_Copier):
    """Moves slices of N to the weights, and makes a reduction of a multiply-and-sum that follows a product."""

    def __init__(self, old: Graph, inputs: list[Node]) -> None:
        super().__init__(old, inputs)
        self.users = users_of(old)
        self.product: dict[Node, Node] = {}  # the latest product of which a node is an elementwise function

    def _rewrite(self, node: Node) -> Node:
        if isinstance(node, Sum) and node.is_product:
            terms = Pointwise(DataType.Float, tuple(self.new[arg] for arg in node.args), POINTWISE["mul"])
            space = terms.infer(*(arg.shape for arg in node.args))
            if node.dtype in FLOAT_TYPES and any(arg in self.product and arg.shape == space for arg in node.args):
                return self._add(node.with_args([self._add(terms, f"{node.name}_terms")]), node.name)
        if node.is_product:
            self.product[node] = node
        elif isinstance(node, Pointwise | Cast) or is_transparent(node):
            size = math.prod(node.shape)
            found = (self.product[arg] for arg in node.args if arg in self.product and math.prod(arg.shape) == size)
            if latest := max(found, key=lambda product: product.position, default=None):
                self.product[node] = latest
        elif isinstance(node, Slice) and (chain := self._sliced_chain(node)):
            return self._slice_weights(node, chain)
        return self._add(node.with_args(self.new[arg] for arg in node.args), node.name)

    def _sliced_chain(self, part: Slice) -> list[Node]:
        """The nodes from a matmul to a slice of its N, if they serve only this slice and one more of its shape."""
        (whole,) = part.args
        product, slices = self.product.get(whole), set(self.users[whole])
        fits = (isinstance(x, Slice) and x.axis == len(whole.shape) - 1 and x.shape == part.shape for x in slices)
        if not isinstance(product, Matmul) or len(product.args[1].shape) < 2 or len(slices) > 2 or not all(fits):
            return []
        if product.offsets:
            return []
        cuts = (range(whole.shape[-1])[x.part] for x in slices if isinstance(x, Slice))
        if _has_blocks_along_n(product) and any(cut.start % SCALE_BLOCK or cut.step != 1 for cut in cuts):
            return []
        chain, stack = {whole}, [whole]
        while stack:
            found = {arg for arg in stack.pop().args if self.product.get(arg) is product} - chain
            chain |= found
            stack += found
        for node in chain:
            turns = isinstance(node, View) and node.axes[-1:] != (len(node.args[0].shape) - 1,)
            escapes = node is not whole and not chain.issuperset(self.users[node])
            if turns or escapes or node.shape[-1:] != whole.shape[-1:]:
                return []
        return in_order(chain)

    def _slice_weights(self, part: Slice, chain: list[Node]) -> Node:
        """`f(x @ w, bias)[..., part]` becomes `f(x @ w[..., part], bias[part])`. Two of these make a dual GEMM."""
        width = part.shape[-1]
        sliced: dict[Node, Node] = {}

        def of_blocks(scale: Node) -> Node:
            if not _has_blocks_along_n(chain[0]):
                return self._cut(scale, -1, part)
            first = range(chain[0].shape[-1])[part.part].start // SCALE_BLOCK
            cut = Slice(scale.dtype, (self.new[scale],), len(scale.shape) - 1, slice(first, first + blocks(width)))
            return self._add(cut, f"{scale.name}_{part.name}")

        for node in chain:
            if isinstance(node, Matmul):
                scales = node.scales.items() if isinstance(node, ScaledMatmul) else ()
                args: tuple[Node, ...] = self.new[node.args[0]], self._cut(node.args[1], -1, part, MAX_CUT_DEPTH)
                args += tuple(of_blocks(scale) if is_b else self.new[scale] for is_b, scale in scales)
            else:
                args = tuple(sliced.get(arg) or self._cut(arg, -1, part) for arg in node.args)
            twin = node.with_args(args)
            if isinstance(twin, Reshape | Arrange):
                twin = Reshape(node.dtype, args, (*node.shape[:-1], width))
            elif isinstance(twin, View):
                twin.sizes = (*twin.sizes[:-1], DYNAMIC)
            sliced[node] = self._add(twin, part.name if node is chain[-1] else f"{node.name}_{part.name}")
        return sliced[chain[-1]]

    def _cut(self, node: Node, axis: int, part: Slice, depth: int = 0) -> Node:
        """Slices N, which is `axis` from the end. A weight's prologue is sliced at its inputs, and so stays one."""
        shape, name = node.shape, f"{node.name}_{part.name}"
        if len(shape) < -axis or shape[axis] != part.args[0].shape[-1]:
            return self.new[node]
        axis += len(shape)
        if not self._is_prologue(node, depth):
            return self._add(Slice(node.dtype, (self.new[node],), axis, part.part), name)
        source = node.axes[axis] if isinstance(node, View) else axis
        assert source is not None
        args = (self._cut(arg, source - len(shape), part, depth - 1) for arg in node.args)
        return self._add(node.with_args(args), name)

    def _is_prologue(self, node: Node, depth: int) -> bool:
        """Whether the node is a pointwise op, or a permute of one, that serves only one weight."""
        if not depth or node in self.product or len(self.users[node]) > 1 or node.dtype not in FLOAT_TYPES:
            return False
        if isinstance(node, View):
            return None not in node.axes and set(node.sizes) == {DYNAMIC} and self._is_prologue(node.args[0], depth - 1)
        return isinstance(node, Pointwise | Cast)
