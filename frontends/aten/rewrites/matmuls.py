"""The dense products of an ATen graph, and their arguments."""

from typing import Any

from torch import fx

from matweld.frontends.aten.graphs import biased_matmul, matmul
from matweld.frontends.aten.queries import aten

_BIAS_FIRST = aten.addmm.default, aten.addmm.dtype, aten.baddbmm.default
MATMULS = aten.mm.default, aten.mm.dtype, aten.addmm.default, aten.addmm.dtype, matmul, biased_matmul
BATCHED = aten.bmm.default, aten.baddbmm.default


def first_operand(product: fx.Node) -> int:
    """Its position among the arguments."""
    return int(product.target in _BIAS_FIRST)


def operands(product: fx.Node) -> list[fx.Node]:
    return list[Any](product.args)[first_operand(product) :][:2]


def bias_of(product: fx.Node) -> fx.Node | None:
    position = 0 if product.target in _BIAS_FIRST else 2 if product.target is biased_matmul else None
    return None if position is None else list[Any](product.args)[position]
