"""The kernel of a row pass, whose heads have a width that is part of its code."""

from dataclasses import replace

import torch

from matweld.analysis.simulator.launch import simulate
from matweld.codegen.expr import round_up
from matweld.codegen.launch import ALIGNMENT, TensorLayout
from matweld.fusion.ir import contiguous_strides
from matweld.runtime.kernel import ElementwiseKernel

CHECKED_SIZE = 3  # of each outer axis


class RowKernel(ElementwiseKernel):
    def check(self) -> None:
        layouts = list(map(_small, self._layouts))
        tensors = [torch.zeros(x.span * x.dtype.itemsize, dtype=torch.uint8).view(x.dtype.value) for x in layouts]
        numbers = [1.0] * (len(self._signature.arguments) - len(tensors))
        simulate(self.ir, self._code.source, layouts, [*tensors, *numbers])


def _small(layout: TensorLayout) -> TensorLayout:
    """A layout with the same columns and few heads. It has a part for each of those, which is enough."""
    _, width, *outer = layout.shape
    sizes = CHECKED_SIZE ** len(outer), *[CHECKED_SIZE] * len(outer)
    part, *strides = (x * round_up(width, ALIGNMENT) for x in contiguous_strides(sizes))
    return replace(layout, shape=(sizes[0], width, *sizes[1:]), strides=(part, 1, *strides), offset=0, misalignment=0)
