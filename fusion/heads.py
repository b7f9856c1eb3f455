"""Nodes that move values within a head, which is a tensor's last axis. Rotary positions are made of these."""

import torch

from matweld.fusion.ir import Node, Shape, broadcast_shapes


class Shuffle(Node):
    """Column `c` of the result is the operand's column `columns[c]`. The two may differ in width."""

    columns: tuple[int, ...]

    def infer(self, *shapes: Shape) -> Shape:
        return (*shapes[0][:-1], len(self.columns))

    def evaluate(self, dtype: torch.dtype, *args: torch.Tensor) -> torch.Tensor:
        return args[0][..., list(self.columns)]

    def maths(self) -> str:
        return f"shuffle({self._names()}, columns={list(self.columns)})"


class Choose(Node):
    """Column `c` of the result is that of operand `which[c]`. The operands broadcast."""

    which: tuple[int, ...]

    def infer(self, *shapes: Shape) -> Shape:
        return broadcast_shapes(*shapes, (len(self.which),))

    def evaluate(self, dtype: torch.dtype, *args: torch.Tensor) -> torch.Tensor:
        parts = [x.to(dtype).expand(self.infer(*(tuple(arg.shape) for arg in args))) for x in args]
        return torch.stack([parts[number][..., column] for column, number in enumerate(self.which)], -1)

    def maths(self) -> str:
        return f"choose({self._names()}, which={list(self.which)})"
