"""The rules of grouped products and of gathers of rows."""

from collections.abc import Sequence
from typing import Any

from matweld.frontends.aten.builder import IrBuilder, OpRule, Traced, examples, rule
from matweld.frontends.aten.grouped_checks import grouped_mm
from matweld.fusion import ir
from matweld.fusion.errors import InputError
from matweld.fusion.grouped import INDEX_TYPES, Gather, GroupedMatmul

RULES: dict[Any, OpRule] = {}


@rule(RULES, "_grouped_mm")
def _grouped_mm(b: IrBuilder, x: Traced, y: Traced, offs: Traced | None = None, *_: Any, **__: Any) -> ir.Node:
    if offs is None:
        return b.graph.add(ir.Matmul(b.dtype, (x.node, y.node)))
    return b.graph.add(GroupedMatmul(b.dtype, (x.node, y.node, offs.node)))


RULES[grouped_mm] = _grouped_mm


def _rows(b: IrBuilder, x: Traced, index: Traced, wraps: bool = False) -> ir.Node | None:
    """Returns `x[index]`, with an index of any rank."""
    if index.node.dtype not in INDEX_TYPES or not x.node.shape or not x.node.shape[0]:
        return None
    flat = b.reshape(index.node, [index.example.numel()])
    return b.reshape(b.graph.add(Gather(b.dtype, (x.node, flat), wraps)), b.result.shape)


@rule(RULES, "index.Tensor _unsafe_index.Tensor")
def _index(b: IrBuilder, x: Traced, indices: Sequence[Traced | None]) -> ir.Node | None:
    first, *others = indices
    return None if first is None or any(others) else _rows(b, x, first, wraps=True)


@rule(RULES, "index_select")
def _index_select(b: IrBuilder, x: Traced, dim: int, index: Traced) -> ir.Node | None:
    if index.example.ndim > 1:
        raise InputError(f"index_select takes an index of rank 0 or 1, not of shape {list(index.node.shape)}")
    return _rows(b, x, index) if examples(dim) in (0, -x.example.ndim) else None


rule(RULES, "embedding")(lambda b, table, index, *_, **__: _rows(b, table, index))
