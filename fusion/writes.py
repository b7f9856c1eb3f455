"""Writes to a graph's inputs.

The graph stays functional: a `Write` is the whole tensor after one write, and an op reads the version that it saw in
eager. The writes to one input form a chain, whose last is an output. A program leaves that value in the input itself.
"""

from typing import NamedTuple

import torch

from matweld.fusion.dtypes import copyable
from matweld.fusion.ir import Graph, Node, Shape


class Part(NamedTuple):
    """Some elements of a tensor, as `as_strided` takes them. The offset counts from the tensor's first element."""

    shape: Shape
    strides: Shape
    offset: int

    def of(self, x: torch.Tensor) -> torch.Tensor:
        return x.as_strided(self.shape, self.strides, int(x.storage_offset()) + self.offset)

    @property
    def may_overlap(self) -> bool:
        """Whether two of its elements may have one address."""
        extent = 1
        for stride, size in sorted(zip(self.strides, self.shape, strict=True)):
            if size > 1 and stride < extent:
                return 0 not in self.shape
            extent += (size - 1) * stride
        return False


class Indexing(NamedTuple):
    """Index tensors pick along `axes` of a part, as in `index_put_`. Without `wraps` it is `index_copy_`."""

    axes: tuple[int, ...]
    wraps: bool = True
    accumulates: bool = False

    @property
    def first(self) -> int:
        """Where the indices' axes begin among the value's. They come first if the indexed axes are not neighbours."""
        return self.axes[0] if self.axes[-1] - self.axes[0] < len(self.axes) else 0

    def spread(self, of_part: Shape, of_indices: Shape) -> Shape:
        """The value's sizes or strides, given those of the part and those of the indices' common axes."""
        others = [number for axis, number in enumerate(of_part) if axis not in self.axes]
        return *others[: self.first], *of_indices, *others[self.first :]


class Write(Node):
    """Its operands are the previous version, the value, and any indices. `strides` are the input's own."""

    strides: Shape
    part: Part
    indexing: Indexing | None = None
    takes_fp4 = True

    @property
    def target(self) -> Node:
        """The input that it writes."""
        node: Node = self
        while isinstance(node, Write):
            node = node.args[0]
        return node

    @property
    def indices(self) -> list[tuple[Node, int]]:
        """Each index, with the size of the axis that it picks along."""
        axes = self.indexing.axes if self.indexing else ()
        return [(index, self.part.shape[axis]) for index, axis in zip(self.args[2:], axes, strict=True)]

    def infer(self, *shapes: Shape) -> Shape:
        return shapes[0]

    def evaluate(self, dtype: torch.dtype, *args: torch.Tensor) -> torch.Tensor:
        old, *others = args
        new = torch.empty_strided(old.shape, self.strides, dtype=dtype, device=old.device)
        copyable(new).copy_(copyable(old))
        self.put(self.part.of(new), *others)
        return new

    def put(self, part: torch.Tensor, value: torch.Tensor, *indices: torch.Tensor) -> None:
        """Does the write in PyTorch."""
        if (how := self.indexing) is None:
            copyable(part).copy_(copyable(value))
        elif not how.wraps:
            copyable(part).index_copy_(how.axes[0], indices[0], copyable(value.to(part.dtype)))
        else:
            by_axis = dict(zip(how.axes, indices, strict=True))
            every = [by_axis.get(axis) for axis in range(how.axes[-1] + 1)]
            torch.ops.aten.index_put_(copyable(part), every, copyable(value.to(part.dtype)), how.accumulates)

    def maths(self) -> str:
        old, value, *indices = (arg.name for arg in self.args)
        if self.part.shape != self.args[0].shape or self.part.offset:
            old += f"[{' x '.join(map(str, self.part.shape)) or 1} from element {self.part.offset}]"
        if not self.indexing:
            return f"write({old}, {value})"
        at = ", ".join(f"axis {axis} at {name}" for axis, name in zip(self.indexing.axes, indices, strict=True))
        return f"{'add_to' if self.indexing.accumulates else 'write'}({old}, {value}, {at})"


def written_inputs(graph: Graph) -> list[int]:
    """The positions of the inputs that the graph writes."""
    return [graph.inputs.index(node.target) for node in graph.outputs if isinstance(node, Write)]
