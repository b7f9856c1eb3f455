"""Global memory: a launch's tensors, as pointers and as tensor maps."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from matweld.analysis.banks.rules import Integers
from matweld.analysis.simulator.faults import Fault
from matweld.codegen.launch import TensorLayout, TensorMap

Bytes = NDArray[np.uint8]
POINTER_SHIFT = 48  # a global address is its argument's number above this bit, and a byte offset below


def window_of(addresses: Any) -> Any:
    """Returns the number above POINTER_SHIFT. It is rounded, since an offset may be negative."""
    return addresses + (1 << POINTER_SHIFT - 1) >> POINTER_SHIFT


class GlobalMemory:
    """The bytes from a tensor's first element to its last."""

    def __init__(self, tensor: torch.Tensor, matrix: TensorLayout) -> None:
        elements = tensor.detach().as_strided((matrix.span,), (1,), int(tensor.storage_offset()) + matrix.offset)
        # numpy() makes a storage unresizable for good, so it gets another one over the same memory.
        self.bytes: Bytes = torch.from_dlpack(elements.view(torch.uint8)).numpy()
        self.misalignment, self._itemsize = elements.data_ptr() % 16, matrix.dtype.itemsize
        self._levels: list[tuple[int, int]] = []  # a pitch and how much of it holds elements, the largest first
        extent = 1
        for stride, size in sorted(zip(matrix.strides, matrix.shape, strict=True)):
            if size > 1 and stride:
                # Where rows overlap, there is no padding.
                self._levels = [(stride, extent), *self._levels] if stride >= extent else []
                extent += (size - 1) * stride

    def indices(self, offsets: Integers, size: int, alignment: int) -> Integers:
        """Returns the indices of `size` bytes at each offset. The padding between rows is out of bounds too."""
        if ((offsets + self.misalignment) % alignment).any():
            raise Fault("alignment", f"is misaligned: it moves {alignment} bytes of global memory")
        last = offsets + (size - 1)
        outside, element = offsets.min() < 0 or last.max() >= len(self.bytes), last // self._itemsize
        for pitch, extent in self._levels:
            element = element % pitch
            outside = outside or element.max() >= extent
        if outside:
            raise Fault("bounds", "is out of bounds: it leaves its tensor in global memory")
        return offsets[:, None] + np.arange(size)


@dataclass
class BoundMap:
    map: TensorMap
    memory: GlobalMemory

    def window(self, x: int, y: int, *batch: int) -> Bytes:
        """Returns the part of a box that lies inside the tensor."""
        spec, (width, height) = self.map, self.map.box
        size, line = spec.itemsize, width * spec.itemsize
        if self.memory.misalignment or any(pitch % 16 for pitch in spec.pitches) or line % 16 or max(spec.box) > 256:
            raise Fault("alignment", f"uses a tensor map that the driver would refuse: {spec}")
        assert spec.swizzle in (0, line), "only boxes exactly one swizzle wide are simulated"
        if x * size % 16:
            raise Fault("alignment", f"is misaligned: a box starts on a multiple of 16 bytes, not at element {x}")
        lines = min(height, spec.sizes[1] - y)
        if lines <= 0 or any(index >= count for index, count in zip(batch, spec.sizes[2:], strict=True)):
            return np.zeros((0, 0), np.uint8)
        first = sum(index * pitch for index, pitch in zip((y, *batch), spec.pitches, strict=True)) % 2**64
        if first + (lines - 1) * spec.pitches[0] + spec.sizes[0] * size > len(self.memory.bytes):
            raise Fault("bounds", "is out of bounds: its tensor map reaches outside the tensor")
        rows = np.ndarray((lines, spec.sizes[0] * size), np.uint8, self.memory.bytes, first, (spec.pitches[0], 1))
        return rows[:, x * size : (x + width) * size]
