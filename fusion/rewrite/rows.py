"""Moves a mask or a scale of rows across a gathered or grouped product, where as a prologue it would cost a pass."""

import functools

import torch

from matweld.fusion.dtypes import HALF_TYPES, DataType
from matweld.fusion.grouped import Gather
from matweld.fusion.ir import Cast, Constant, Foreign, Graph, Matmul, Node, Pointwise, SizeConstant, Slice, View, viewed
from matweld.fusion.pointwise import POINTWISE
from matweld.fusion.rewrite.copier import Copier
from matweld.fusion.rounding import rounded_values
from matweld.fusion.users import users_of


def _is_zero(node: Node) -> bool:
    while isinstance(node, Cast | View):
        node = node.args[0]
    return isinstance(node, Constant) and not isinstance(node, SizeConstant) and node.value == 0


def _is_column(node: Node) -> bool:
    """Whether the node is the same all along its last axis."""
    if node.shape[-1:] in ((), (1,)):
        return True
    return isinstance(node, View) and (node.axes[-1] is None or node.args[0].shape[node.axes[-1]] == 1)


class RowMover(Copier):
    """`(a * s[:, None]) @ b` becomes `(a @ b) * s[:, None]`, and a `where` that zeroes rows moves in the same way."""

    def __init__(self, old: Graph, inputs: list[Node]) -> None:
        super().__init__(old, inputs)
        self.users = users_of(old)

    @functools.cached_property
    def rounded(self) -> set[Node]:
        return rounded_values(self.old)

    def _rewrite(self, node: Node) -> Node:
        if not isinstance(node, Matmul) or not (moved := self._row_ops(node)):
            return super()._rewrite(node)
        rows, ops = moved
        result: Node = node.with_args(self.new[arg] for arg in (rows, *node.args[1:]))
        is_scaled = any(op.op.name != "where" for op, _ in ops)
        if is_scaled:
            result.dtype = DataType.Float
        for op, position in ops:
            inner = self._add(result, f"{node.name}_before_{op.name}")
            args = (inner if i == position else self._column(arg, node) for i, arg in enumerate(op.args))
            result = Pointwise(inner.dtype, tuple(args), op.op)
        if is_scaled and node.offsets:
            result = self._zero_past_groups(self._add(result, f"{node.name}_scaled"), self.new[node.offsets])
        result.dtype, result.is_inner = node.dtype, node.is_inner
        return self._add(result, node.name)

    def _row_ops(self, product: Matmul) -> tuple[Node, list[tuple[Pointwise, int]]] | None:
        """The left operand without its row ops, and those ops in order, each with the position of the rows in it."""
        a, b = product.args[:2]
        if a.dtype not in HALF_TYPES or min(len(a.shape), len(b.shape)) < 2 or (product.offsets and len(b.shape) == 2):
            return None
        if not all(isinstance(user, Matmul) and a not in user.args[1:] for user in self.users[a]):
            return None
        rows, ops = a, list[tuple[Pointwise, int]]()
        while rows.dtype in (a.dtype, DataType.Float) and (rows is a or len(self.users[rows]) == 1):
            if isinstance(rows, Cast):
                rows = rows.args[0]
            elif isinstance(rows, Pointwise) and (position := self._position_of_rows(rows, a.dtype)) is not None:
                ops.insert(0, (rows, position))
                rows = rows.args[position]
            else:
                break
        # An epilogue that computes the rows can scale them at no cost.
        is_loaded = not isinstance(viewed(rows), Pointwise | Cast | Matmul)
        pays = isinstance(viewed(rows), Gather) or (product.offsets and is_loaded)
        return (rows, ops) if ops and pays and rows.dtype is a.dtype else None

    def _position_of_rows(self, op: Pointwise, dtype: DataType) -> int | None:
        """A scale moves only in BFloat16, which has the accumulator's range, and not on a path to a discontinuity."""
        for position in {"where": (1, 2), "mul": (0, 1), "div": (0,), "truediv": (0,)}.get(op.op.name, ()):
            others = op.args[:position] + op.args[position + 1 :]
            if op.args[position].shape != op.shape or not all(map(_is_column, others)):
                continue
            if _is_zero(others[1]) if op.op.name == "where" else dtype is DataType.BFloat16 and op not in self.rounded:
                return position
        return None

    def _column(self, node: Node, product: Node) -> Node:
        if node.shape[-1:] in ((), (1,)):
            return self.new[node]
        first = Slice(node.dtype, (self.new[node],), len(node.shape) - 1, slice(1))
        return self._add(first, f"{node.name}_{product.name}")

    def _zero_past_groups(self, scaled: Node, offsets: Node) -> Node:
        """The scale of a row past the last offset may be anything, and zero times NaN is NaN."""
        count = scaled.shape[0]

        def in_a_group(ends: torch.Tensor) -> torch.Tensor:
            return (torch.arange(count, device=ends.device) < (ends[-1] if len(ends) else 0))[:, None]

        mask = Foreign(DataType.Bool, (offsets,), "in_a_group", in_a_group, (count, 1))
        mask.is_inner = True
        zero = self._add(Constant(DataType.Double, (), 0.0), f"{scaled.name}_zero")
        return Pointwise(scaled.dtype, (self._add(mask, f"{scaled.name}_mask"), scaled, zero), POINTWISE["where"])
