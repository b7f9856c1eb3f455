"""Where tensors lie in memory, in terms of a region's factors, and how a kernel sees them as matrices.

A mode, as in CuTe, is the factors that make up one axis of such a matrix.
"""

import itertools
from collections.abc import MutableMapping, Sequence
from dataclasses import dataclass, replace

from matweld.codegen.launch import ALIGNMENT, CACHE_LINE, TensorLayout, padded_pitch
from matweld.fusion.dtypes import FP8_TYPES, DataType
from matweld.fusion.ir import Node, contiguous_strides
from matweld.fusion.space import Index, Space, SubAxis, Use, size_of
from matweld.runtime.steps import Placement
from matweld.scheduler.arguments import Access
from matweld.scheduler.problem import MAX_SIZE

MAX_PITCH = 1 << 40


Placements = MutableMapping[Node, Placement]


@dataclass(frozen=True)
class Strided:
    """A placement with a stride for each factor along which the tensor varies."""

    name: str
    base: Node
    strides: dict[SubAxis, int]
    offset: int = 0
    misalignment: int = 0

    @classmethod
    def of(cls, use: Use, space: Space, placements: Placements) -> "Strided":
        base, layout = placements[use.node]
        strides: dict[SubAxis, int] = {}
        for index, stride in zip(use.axes, layout.strides, strict=True):
            if stride:
                strides |= dense(space.factors(index), stride)
        return cls(use.node.name, base, strides, layout.offset, layout.misalignment)

    @classmethod
    def fresh(cls, name: str, dtype: DataType, strides: dict[SubAxis, int]) -> "Strided":
        """A tensor in a new buffer, which is no value of the graph."""
        return cls(name, Node(dtype, ()), strides)

    @property
    def dtype(self) -> DataType:
        return self.base.dtype

    def placed(self, modes: Sequence[Index]) -> Placement:
        return Placement(self.base, self.matrix(modes))

    def buffer(self) -> Placement:
        """The flat tensor to allocate for it."""
        return self.placed([(factor,) for factor in self.strides]).buffer()

    def varies(self, factors: Index) -> bool:
        return any(factor in self.strides for factor in factors)

    def folded(self, factors: Index) -> int | None:
        """The one stride that steps through all of `factors`, if there is one. It is 0 for a single element."""
        if len(factors) < 2:
            return self.strides.get(factors[0], 0) if factors else 0
        steps = [(factor.size, self.strides.get(factor, 0)) for factor in factors]
        if any(outer != size * inner for (_, outer), (size, inner) in itertools.pairwise(steps)):
            return None
        return steps[-1][1]

    def fits(self, modes: Sequence[Index]) -> bool:
        return all(self.folded(mode) is not None for mode in modes)

    def matrix(self, modes: Sequence[Index]) -> TensorLayout:
        """Its layout with an axis for each mode. It must fit the modes."""
        strides = tuple(self.folded(mode) or 0 for mode in modes)
        return TensorLayout(self.dtype, tuple(map(size_of, modes)), strides, self.offset, self.misalignment)


def dense(order: Index, unit: int = 1) -> dict[SubAxis, int]:
    if len(order) == 1:
        return {order[0]: unit}
    strides = contiguous_strides(tuple(factor.size for factor in order))
    return {factor: unit * stride for factor, stride in zip(order, strides, strict=True)}


def padded(modes: Sequence[Index], dtype: DataType) -> dict[SubAxis, int]:
    """Strides that are dense from the outermost mode to the innermost, but with a pitch that TMA loads well."""
    *outer, inner = modes or [()]
    return dense(tuple(itertools.chain(*outer)), padded_pitch(size_of(inner), dtype.itemsize)) | dense(inner)


def runs(factors: Index, tensors: Sequence[Strided]) -> list[Index]:
    """The fewest modes of neighbouring factors that every tensor fits."""
    modes: list[Index] = []
    for factor in factors:
        joined = (*modes[-1], factor) if modes else ()
        if joined and size_of(joined) <= MAX_SIZE and all(tensor.fits([joined]) for tensor in tensors):
            modes[-1] = joined
        else:
            modes.append((factor,))
    return modes


def tma_obstacle(matrix: TensorLayout, inner: int) -> str | None:
    """Why TMA cannot move a matrix whose axis `inner` is contiguous."""
    size, pitch = matrix.dtype.itemsize, matrix.strides[1 - inner]
    if matrix.misalignment:
        return "its address is not a multiple of 16 bytes"
    if not matrix.shape[inner] <= pitch < MAX_PITCH // size or pitch * size % ALIGNMENT:
        return f"TMA cannot take its pitch, {pitch}"
    odd = [stride for stride in matrix.strides[2:] if stride * size % ALIGNMENT or stride * size >= MAX_PITCH]
    return f"TMA cannot take the stride of its batch, {odd[0]}" if odd else None


def _batch_axes(matrix: TensorLayout) -> tuple[int, ...]:
    return tuple(axis for axis, stride in enumerate(matrix.strides[2:]) if stride)


def access_of(matrix: TensorLayout) -> Access:
    (row_stride, column_stride, *batch_strides), dtype, batch = matrix.strides, matrix.dtype, _batch_axes(matrix)
    if not row_stride or not column_stride:
        return Access(dtype, "row" if column_stride else "column", None, batch=batch)
    inner = 1 if column_stride == 1 else 0 if row_stride == 1 else None
    even = not any(number % 2 for number in (matrix.shape[1], row_stride, *batch_strides))
    pairs = inner == 1 and even and matrix.misalignment % (2 * dtype.itemsize) == 0
    tma = inner is not None and (dtype.itemsize > 1 or dtype in FP8_TYPES) and not tma_obstacle(matrix, inner)
    return Access(dtype, "whole", inner, pairs, tma, batch)


def operand_access(matrix: TensorLayout, by_tma: bool) -> Access:
    """The access of an MMA operand, which has a contiguous axis and aligned strides. Without TMA, cp.async loads it."""
    inner, size = int(matrix.strides[1] == 1), matrix.dtype.itemsize
    access = Access(matrix.dtype, inner=inner, tma=True, batch=_batch_axes(matrix))
    if by_tma:
        return access
    units = matrix.shape[inner] * size % ALIGNMENT == 0
    lines = all(stride == 1 or stride * size % CACHE_LINE == 0 for stride in matrix.strides)
    return replace(access, whole_units=units, whole_lines=units and lines)
