"""What a call that writes to its inputs needs at run time: its checks, and the steps that PyTorch does for it."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided
from torch.autograd.graph import increment_version

from matweld.codegen.launch import ALIGNMENT, TensorLayout
from matweld.fusion.dtypes import moved
from matweld.fusion.errors import InputError
from matweld.fusion.ir import Graph, Node
from matweld.fusion.writes import Part, Write, written_inputs
from matweld.runtime.executor import Inputs, Runner
from matweld.runtime.steps import Placement, TorchStep, Values
from matweld.runtime.tensors import copy_of
from matweld.runtime.torch_private import tree_map_only

MAX_WORK = 10_000  # of NumPy's search for a common address; layouts that need more count as overlapping


def part_layout(whole: TensorLayout, part: Part) -> TensorLayout:
    misalignment = (whole.misalignment + part.offset * whole.dtype.itemsize) % ALIGNMENT
    return TensorLayout(whole.dtype, part.shape, part.strides, part.offset, misalignment)


@functools.lru_cache(maxsize=4096)
def overlap(first: TensorLayout, second: TensorLayout, distance: int = 0) -> bool:
    """Whether the layouts share a byte, if the tensor that holds the second begins `distance` bytes after the other."""
    origin, arrays = np.empty(1, np.uint8), []
    for layout, start in (first, 0), (second, distance):  # nothing reads these arrays
        size = layout.dtype.itemsize
        at = as_strided(origin, (2, 1), (start + layout.offset * size, 1))[1]
        arrays.append(as_strided(at, (*layout.shape, size), (*(x * size for x in layout.strides), 1)))
    return np.may_share_memory(arrays[0], arrays[1], MAX_WORK)  # type: ignore[arg-type]


def guarded(run: Runner, graph: Graph, specs: Sequence[Any], name: Callable[[int], str]) -> Runner:
    """Before anything runs, refuses a call whose writes would reach another input. Then raises the versions."""
    if not (written := written_inputs(graph)):
        return run
    ops = graph.ops()
    read = {*graph.outputs, *(arg for node in ops for arg in node.args)}
    sizes = {
        position: layout.span * layout.dtype.itemsize
        for position, (node, layout) in enumerate(zip(graph.inputs, specs, strict=True))
        if node in read and not node.is_scalar
    }
    parts = {
        i: {part_layout(specs[i], x.part) for x in ops if isinstance(x, Write) and x.target is graph.inputs[i]}
        for i in written
    }
    pairs = [(i, j, sizes[i], -sizes[j]) for i in written for j in sizes if j != i]

    def checked(inputs: Inputs) -> list[torch.Tensor]:
        for i, j, most, least in pairs:
            distance = inputs[j].data_ptr() - inputs[i].data_ptr()
            if least < distance < most and any(overlap(part, specs[j], distance) for part in parts[i]):
                raise InputError(
                    f"{name(i)} is written in place, and its memory overlaps that of {name(j)}; pass a clone of"
                    " one, or pass one tensor and take both views of it inside the function"
                )
        for i in written:
            if inputs[i].is_inference() and not torch.is_inference_mode_enabled():
                raise InputError(f"{name(i)} is an inference tensor, which can be written only in inference mode")
        increment_version([inputs[i] for i in written])
        return run(inputs)

    return checked


def with_spares(graph: Graph, inputs: Inputs) -> list[Any]:
    """The inputs, with a copy in the place of each that the graph writes, for a run that only measures or checks."""
    written = written_inputs(graph)
    return [copy_of(x) if position in written else x for position, x in enumerate(inputs)]


@dataclass
class WriteStep(TorchStep):
    """PyTorch does a write that no kernel has done. `operands` are the part, the value and the indices."""

    node: Write
    operands: list[Placement] = field(kw_only=True)

    @property
    def takes(self) -> Sequence[Node]:
        return [x.base for x in self.operands]

    def run(self, values: Values, device: torch.device) -> None:
        part, *others = (x.view(values) for x in self.operands)
        shares = (x.base is self.operands[0].base for x in self.operands[1:])
        with self.rejections():
            self.node.put(part, *(x.clone() if own else x for x, own in zip(others, shares, strict=True)))


@dataclass(kw_only=True)
class SnapshotStep(TorchStep):
    """Copies the operand of `node` out of the way of a write. If that is the input, `memory` then stands for it."""

    source: Placement
    memory: Node

    @property
    def takes(self) -> Sequence[Node]:
        return (self.source.base,)

    def run(self, values: Values, device: torch.device) -> None:
        values[self.memory] = values[self.source.base]
        copy = functools.partial(torch.clone, memory_format=torch.contiguous_format)
        values[self.node.args[0]] = moved(self.source.view(values), copy)


class UnsharedStep(TorchStep):
    """A view that only PyTorch can take, of memory that is written later. Its result gets memory of its own."""

    def run(self, values: Values, device: torch.device) -> None:
        super().run(values, device)
        values[self.node] = tree_map_only(torch.Tensor, torch.clone, values[self.node])
