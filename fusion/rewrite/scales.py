"""Brings scaled and grouped products into the forms that the kernels take."""

import math

import torch
import torch.nn.functional as F

from matweld.fusion.dtypes import DataType
from matweld.fusion.grouped import Gather, GroupedMatmul
from matweld.fusion.ir import DYNAMIC, Foreign, Node, Pointwise, View, inner
from matweld.fusion.pointwise import POINTWISE
from matweld.fusion.rewrite.copier import Copier
from matweld.fusion.scaled import ScaledMatmul, is_blockwise, scale_shapes


class ScaleMover(Copier):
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
            parts = self._add(inner(table), f"{node.name}_scales"), self._add(inner(index), f"{node.name}_groups")
            result.dtype = DataType.Float
            factor = self._add(Gather(columns.dtype, parts), f"{node.name}_columns")
            result = Pointwise(node.dtype, (self._add(result, f"{node.name}_product"), factor), POINTWISE["mul"])
        result.is_inner = node.is_inner
        return self._add(result, node.name)
