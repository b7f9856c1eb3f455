"""A kernel's launch as data: its grid, its attributes, and how each parameter follows from the arguments.

An argument is a tensor or a number, and the tensors come first. Sizes stay symbolic, so a launch serves any tensors
with the layouts that it assumes. `runtime.launcher` and the simulator both read it, and neither decides anything.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from matweld.codegen.expr import Expr, Var, round_up
from matweld.codegen.primitives import select
from matweld.fusion.dtypes import DataType

ALIGNMENT = 16  # in bytes, as TMA and the widest loads need
CACHE_LINE = 128  # a pitch of whole lines loads fastest
RAGGED_WINDOW = 1 << 30  # the most lines that a ragged tensor map serves


def padded_pitch(size: Any, itemsize: int) -> Any:
    """The pitch, in elements, that a copy gives rows of this size, so that TMA loads them well."""
    lines, units = (round_up(size, unit // itemsize) for unit in (CACHE_LINE, ALIGNMENT))
    return select(size > CACHE_LINE // itemsize, lines, units)


@dataclass(frozen=True)
class TensorLayout:
    """Where a tensor's elements lie, counted in elements. A kernel's argument is [rows, columns, batch axes]."""

    dtype: DataType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0  # from the first element of the tensor that holds it
    misalignment: int = 0  # the first element's address modulo ALIGNMENT

    @property
    def span(self) -> int:
        """Counts the elements from the first to the last, including any padding."""
        return 1 + sum(max(size - 1, 0) * stride for size, stride in zip(self.shape, self.strides, strict=True))

    @property
    def buffer_size(self) -> int:
        """Rounds the span up to 16 bytes, since compute-sanitizer's memcheck counts all 16 of a partial cp.async."""
        return round_up(self.span, ALIGNMENT // self.dtype.itemsize)


@dataclass(frozen=True)
class Param:
    """A kernel parameter. One of this class itself is an integer that the host computes: see `Launch.derived`."""

    var: Var


@dataclass(frozen=True)
class ScratchParam(Param):
    """It points to memory for this launch alone, which may hold anything."""

    bytes: Expr


@dataclass(frozen=True)
class CountersParam(Param):
    """It points to zeros, which no other launch uses meanwhile, and which the kernel leaves as zeros."""

    bytes: Expr


@dataclass(frozen=True)
class ArgumentParam(Param):
    """It is made from the launch's argument at position `argument`."""

    argument: int


class PointerParam(ArgumentParam):
    pass


class ScalarParam(ArgumentParam):
    pass


@dataclass(frozen=True)
class SizeParam(ArgumentParam):
    axis: int


@dataclass(frozen=True)
class StrideParam(ArgumentParam):
    """The stride is in bytes."""

    axis: int


@dataclass(frozen=True)
class TensorMap:
    """The arguments of cuTensorMapEncodeTiled, less the address. The contiguous axis comes first."""

    itemsize: int
    sizes: tuple[int, ...]
    pitches: tuple[int, ...]  # in bytes, for all but the first axis
    box: tuple[int, int]  # a box is one element deep along any further axis
    swizzle: int
    rounds_to_tf32: bool
    l2_promotion: int = 128  # the bytes that L2 fetches at a time

    @property
    def data_type(self) -> str:
        """Returns the suffix of the element type's name in CUtensorMapDataType."""
        return "TFLOAT32" if self.rounds_to_tf32 else f"UINT{8 * self.itemsize}"


@dataclass(frozen=True)
class MapParam(ArgumentParam):
    """A map that `is_ragged` lets a box end at any line, though a map's sizes are fixed.

    Its second axis is a window of `RAGGED_WINDOW` lines. A third moves the window's start to the line at which the box
    should end, and a fourth moves it back by its length, since addresses wrap at 64 bits. The map's own address cannot
    lie further back instead: a load that is out of bounds faults unless that address is mapped.
    """

    inner_axis: int
    box: tuple[int, int]
    swizzle: int
    batch: tuple[int, ...] = ()  # the batch axes along which the tensor varies
    rounds_to_tf32: bool = False
    is_streamed: bool = False  # the tensor is read once, from DRAM
    is_ragged: bool = False

    def describe(self, layout: TensorLayout) -> TensorMap:
        """The layout's numbers may be expressions, as in an export. The map's are then expressions too."""
        inner, outer, itemsize = self.inner_axis, 1 - self.inner_axis, layout.dtype.itemsize
        sizes = layout.shape[inner], layout.shape[outer], *(layout.shape[2 + axis] for axis in self.batch)
        # A single row may have any stride, but the map still needs a legal one.
        pitch = select(sizes[1] > 1, layout.strides[outer] * itemsize, round_up(sizes[0] * itemsize, ALIGNMENT))
        pitches = pitch, *(layout.strides[2 + axis] * itemsize for axis in self.batch)
        promotion = select(pitch % 256 > 0, 128, 256) if self.is_streamed else 128  # 256 is slower on other pitches
        if self.is_ragged:
            sizes = sizes[0], RAGGED_WINDOW, sizes[1] + 1, RAGGED_WINDOW + 1
            wrap = 2**64 // RAGGED_WINDOW
            pitches = pitch, pitch, (wrap - pitch % wrap) % wrap
        return TensorMap(itemsize, sizes, pitches, self.box, self.swizzle, self.rounds_to_tf32, promotion)


@dataclass(frozen=True)
class LaunchAttribute:
    """A CUlaunchAttribute: the suffix of its ID's name, the member of its value union, and that member's value."""

    name: str
    member: str
    value: int


DEPENDENT_LAUNCH = LaunchAttribute("PROGRAMMATIC_STREAM_SERIALIZATION", "programmaticStreamSerializationAllowed", 1)
# By default, small CTAs in clusters of three or more crowd onto some SMs and leave others idle.
LOAD_BALANCING = LaunchAttribute("CLUSTER_SCHEDULING_POLICY_PREFERENCE", "clusterSchedulingPolicyPreference", 2)


@dataclass(frozen=True, eq=False)
class Launch:
    params: tuple[Param, ...]
    grid: Expr  # the count of CTAs, in terms of the size parameters
    threads: int
    smem_bytes: int = 0
    cluster: int = 1
    dependent_launch: bool = False
    registers: int = 0  # what setmaxnreg assumes that each thread starts with; 0 in a kernel without it
    derived: tuple[tuple[Var, Expr], ...] = ()  # what the host computes from the sizes, in order
    least_resident: int = 1  # the CTAs that an SM must have registers for

    @property
    def attributes(self) -> list[LaunchAttribute]:
        """The cluster's size is no attribute, since the kernel's source states it."""
        wanted = {DEPENDENT_LAUNCH: self.dependent_launch, LOAD_BALANCING: self.cluster > 1}
        return [attribute for attribute, is_wanted in wanted.items() if is_wanted]

    def integers(self, layouts: Sequence[TensorLayout]) -> dict[Var, int]:
        """Returns the sizes, the strides and what is derived from them, for tensors with these layouts."""
        values = {}
        for param in self.params:
            if isinstance(param, SizeParam):
                values[param.var] = layouts[param.argument].shape[param.axis]
            elif isinstance(param, StrideParam):
                layout = layouts[param.argument]
                values[param.var] = layout.strides[param.axis] * layout.dtype.itemsize
        for var, value in self.derived:
            values[var] = int(value.evaluator(values))
        return values

    def ctas(self, layouts: Sequence[TensorLayout]) -> int:
        return int(self.grid.evaluator(self.integers(layouts)))
