"""Decides which of a region's gathers its kernel does, and runs the others ahead of it."""

from collections import ChainMap
from dataclasses import replace

from matweld.codegen.launch import TensorLayout
from matweld.fusion.dtypes import FP8_TYPES, HALF_TYPES, READ_TYPES
from matweld.fusion.grouped import Gather
from matweld.fusion.ir import Node
from matweld.fusion.partition.products import Product
from matweld.fusion.partition.regions import GemmRegion
from matweld.fusion.space import RESULT_ROLES, Role, Use
from matweld.lowering.geometry import Placements, Strided, tma_obstacle
from matweld.lowering.options import Options
from matweld.runtime.steps import Placement, Step, TorchStep
from matweld.scheduler.problem import MAX_SIZE


class Gathers:
    """`placements` has the gathers too. One that is `fused` has its source's strides there, as if it were a view."""

    def __init__(self, region: GemmRegion, placements: Placements, options: Options) -> None:
        self.region, self.options = region, options
        self.placements: Placements = ChainMap({}, placements) if region.gathers else placements
        self.steps: list[Step] = []
        self.fused: list[Node] = []
        self.is_in_operand = False
        for node in sorted(region.gathers, key=lambda node: -node.shape[0] * node.shape[1]):
            base, source = placements[node.args[0]]
            self.placements[node] = Placement(base, replace(source, shape=node.shape))
            if reason := self._obstacle(node, source):
                self.placements[node] = Placement.contiguous(node)
                self.steps.append(TorchStep(node, node.shape, reason))
            else:
                self.fused.append(node)
                self.is_in_operand |= all(use.node is not node for use in region.epilogue.reads)

    def index(self, node: Node) -> Placement:
        """The index of a fused gather, as a column."""
        base, layout = self.placements[node.args[1]]
        return Placement(base, replace(layout, shape=(*layout.shape, 1), strides=(*layout.strides, 0)))

    def source(self, node: Node, rows: Placement, axis: int) -> Placement:
        """The matrix that the kernel reads in the place of the gathered `rows`, which lie along `axis`."""
        shape = [*rows.layout.shape]
        shape[axis] = node.args[0].shape[0]
        return Placement(rows.base, replace(rows.layout, shape=tuple(shape)))

    def _obstacle(self, node: Gather, source: TensorLayout) -> str | None:
        products = self.region.products
        operands = [(x, side) for x in products for side in (0, 1) if (x.a, x.b)[side].use.node is node]
        reads = [use for use in self.region.epilogue.reads if use.node is node]
        if any(x.scale and x.scale.node is node for product in products for x in (product.a, product.b)):
            return "the scales of gathered rows are few, and are gathered ahead of the product"
        if operands and reads:
            return "it is both an operand and an input of the epilogue"
        if not all(source.strides) or max(source.shape[0], source.strides[0] * node.dtype.itemsize) > MAX_SIZE:
            return f"its source is broadcast, or its rows or their pitch in bytes pass {MAX_SIZE:,}"
        if reads:
            is_plain = node.dtype in READ_TYPES and all(self._is_matrix(use, "m", "n") for use in reads)
            return None if is_plain else "its columns are not the product's N"
        if self.is_in_operand or (len(products) > 1 and not (self.region.is_dual and operands[0][1] == 0)):
            return "a kernel gathers one operand, and none in a sum of products or among a dual GEMM's weights"
        if len({side for _, side in operands}) > 1:
            return "it is both operands of its product"
        return self._operand_obstacle(source, *operands[0])

    def _operand_obstacle(self, source: TensorLayout, product: Product, side: int) -> str | None:
        use, own, family = (product.a, product.b)[side].use, RESULT_ROLES[1 + side], self.options.family
        takes_rows, takes_k = self._is_matrix(use, own, "k"), self._is_matrix(use, "k", own)
        cut = product.groups and product.groups.cut
        if source.dtype in FP8_TYPES and family != "Blackwell":
            takes_k = False
        elif source.dtype not in HALF_TYPES:
            return f"cp.async does not gather {source.dtype.name} for {family}'s MMA"
        if not (takes_rows and cut != "k") and not (takes_k and cut != own):
            return "its rows are no lines of the operand as the kernel must load it"
        if family != "Ampere" and self.options.params.warp_specialized is False:
            return "the producer's warps gather, and warp_specialized is False"
        return tma_obstacle(source, 1) if source.strides[1] == 1 else "its rows are not contiguous"

    def _is_matrix(self, use: Use, rows: Role, columns: Role) -> bool:
        space = self.region.space
        factors = [space.factors_of(role) for role in (rows, columns)]
        return list(map(space.factors, use.axes)) == factors and Strided.of(use, space, self.placements).fits(factors)
