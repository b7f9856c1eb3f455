"""Nodes that move values within a head, which is a tensor's last axis. Rotary positions are made of these."""

import itertools

import torch

from matweld.fusion.formula import choice_text, map_text
from matweld.fusion.ir import Node, Shape, broadcast_shapes

MAX_HEAD = 512  # columns among which values are moved
MAX_ROW = 16384  # columns that a row pass holds in registers, and so the longest row that it can normalise


class Shuffle(Node):
    """Column `c` of the result is the operand's column `columns[c]`. The two may differ in width."""

    columns: tuple[int, ...]

    def infer(self, *shapes: Shape) -> Shape:
        return (*shapes[0][:-1], len(self.columns))

    def evaluate(self, dtype: torch.dtype, *args: torch.Tensor) -> torch.Tensor:
        """It takes slices, since an index would be copied to the device, which a CUDA graph cannot capture."""
        runs = (list(run) for _, run in itertools.groupby(enumerate(self.columns), lambda pair: pair[1] - pair[0]))
        return torch.cat([args[0][..., run[0][1] : run[-1][1] + 1] for run in runs], -1)

    def maths(self) -> str:
        return f"shuffle({self._names()}, columns=[{map_text(self.columns)}])"


class Choose(Node):
    """Column `c` of the result is that of operand `which[c]`. The operands broadcast, and some may be scalars."""

    which: tuple[int, ...]

    def infer(self, *shapes: Shape) -> Shape:
        return broadcast_shapes(*shapes, (len(self.which),))

    def evaluate(self, dtype: torch.dtype, *args: torch.Tensor) -> torch.Tensor:
        like = max(args, key=torch.Tensor.dim)
        result = like.new_empty(self.infer(*(tuple(arg.shape) for arg in args)), dtype=dtype)
        start = 0
        for number, run in itertools.groupby(self.which):
            part, x = slice(start, start := start + len(list(run))), args[number]
            result[..., part] = x.expand(result.shape)[..., part] if x.ndim else x
        return result

    def maths(self) -> str:
        return f"choose({choice_text(self.which, [arg.name for arg in self.args])})"


class SliceScatter(Node):
    """`torch.slice_scatter`: the second operand, with the first in `part` of `axis`. One of them may be a scalar."""

    axis: int
    part: slice
    size: int  # of the result along `axis`

    def infer(self, *shapes: Shape) -> Shape:
        return tuple(self.size if axis == self.axis else size for axis, size in enumerate(shapes[0] or shapes[1]))

    def evaluate(self, dtype: torch.dtype, *args: torch.Tensor) -> torch.Tensor:
        source, rest = args
        result = max(args, key=torch.Tensor.dim).new_empty(self.infer(source.shape, rest.shape), dtype=dtype)
        result[...] = rest
        result[(slice(None),) * self.axis + (self.part,)] = source
        return result

    def maths(self) -> str:
        return f"slice_scatter({self._names()}, axis={self.axis}, start={self.part.start}, step={self.part.step})"
