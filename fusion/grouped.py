"""The nodes of a mixture of experts: a gather of rows, a grouped product, and a concatenation.

Indices and offsets are checked where they are on the CPU. On a card nothing waits for them.
"""

import itertools
from collections.abc import Sequence
from typing import Literal

import torch
import torch.nn.functional as F

from matweld.fusion.dtypes import DataType, moved
from matweld.fusion.errors import InputError
from matweld.fusion.ir import DYNAMIC, Matmul, Node, Shape, ShapeMismatch

Cut = Literal["m", "n", "k"]
INDEX_TYPES = (DataType.Int, DataType.Int32)
CUTS: dict[tuple[int, int], Cut] = {(2, 3): "m", (3, 2): "n", (2, 2): "k"}  # by the operands' ranks


def check_index(index: torch.Tensor, rows: int, wraps: bool = True) -> None:
    if not index.is_cpu:
        return
    index, least = index.flatten(), -rows if wraps else 0
    if (wrong := ((index < least) | (index >= rows)).nonzero()).numel():
        position = int(wrong[0])
        raise InputError(
            f"index {int(index[position])}, at position {position}, is out of range for a tensor of {rows} rows;"
            f" an index must be at least {least} and less than {rows}"
        )


def check_offsets(offsets: torch.Tensor, size: int) -> None:
    """`size` is that of the axis that the offsets cut."""
    if not offsets.is_cpu:
        return
    for group, (start, end) in enumerate(itertools.pairwise([0, *offsets.tolist()])):
        if end < start:
            raise InputError(
                f"offsets are the groups' ends and must not fall, but group {group} starts at {start} and ends at"
                f" {end}; pass the cumulative sum of the groups' sizes"
            )
        if end > size:
            raise InputError(f"offsets must not overrun the axis of {size} that they cut, but offset {group} is {end}")


class Gather(Node):
    """`source[index]`, with an index of rank 1. A negative index counts from the end.

    Without `wraps` a negative index is an error where indices are checked, as it is in `index_select` and `embedding`.
    """

    wraps: bool = True
    takes_fp4 = True

    def infer(self, *shapes: Shape) -> Shape:
        source, index = shapes
        if not source or len(index) != 1:
            raise ShapeMismatch(f"a gather takes rows by an index of rank 1, not {list(source)} by {list(index)}")
        if self.args[1].dtype not in INDEX_TYPES:
            raise ShapeMismatch(f"an index must be torch.int64 or torch.int32, not {self.args[1].dtype.value}")
        if source[0] == 0 < index[0]:
            raise ShapeMismatch(f"shape {list(source)} has no row to gather")
        return *index, *source[1:]

    def evaluate(self, dtype: torch.dtype, *args: torch.Tensor) -> torch.Tensor:
        source, index = args
        check_index(index, len(source), self.wraps)
        return moved(source, lambda rows: rows[index])

    def maths(self) -> str:
        return f"gather({self._names()})"


class GroupedMatmul(Matmul):
    """`F.grouped_mm(a, b, offs=offsets)`, which is zero past the last offset. `CUTS` says which axis is cut."""

    @property
    def offsets(self) -> Node:
        return self.args[2]

    @property
    def cut(self) -> Cut:
        return CUTS[len(self.args[0].shape), len(self.args[1].shape)]

    def infer(self, *shapes: Shape) -> Shape:
        a, b, offsets = shapes
        return grouped_shape(a, b, offsets, self.offsets.dtype)

    def evaluate(self, dtype: torch.dtype, *args: torch.Tensor) -> torch.Tensor:
        return grouped_product(args[0].to(dtype), args[1].to(dtype), args[2])

    def maths(self) -> str:
        return f"grouped_mm({self._names()})"


class Concat(Node):
    """Parts side by side along `axis`, or with `interleaved` an element of each of several equal parts in turn."""

    axis: int
    interleaved: bool = False

    def infer(self, *shapes: Shape) -> Shape:
        return joined_shape(shapes, self.axis)

    @property
    def has_equal_parts(self) -> bool:
        return len({part.shape for part in self.args}) == 1

    def part(self, number: int) -> slice:
        """Where one of equal parts lies along `axis`."""
        size = self.args[0].shape[self.axis]
        return slice(number, None, len(self.args)) if self.interleaved else slice(number * size, (number + 1) * size)

    def evaluate(self, dtype: torch.dtype, *args: torch.Tensor) -> torch.Tensor:
        if self.interleaved:
            return torch.stack(args, self.axis + 1).flatten(self.axis, self.axis + 1)
        return torch.cat(args, self.axis)

    def maths(self) -> str:
        return f"{'interleave' if self.interleaved else 'concat'}({self._names()}, axis={self.axis})"


def joined_shape(shapes: Sequence[Shape], axis: int | None) -> Shape:
    """The sizes along `axis` add up, and all others must agree."""
    result = []
    for i, sizes in enumerate(zip(*shapes, strict=True)):
        if i == axis:
            result.append(DYNAMIC if DYNAMIC in sizes else sum(sizes))
        elif len(set(sizes) - {DYNAMIC}) > 1:
            raise ShapeMismatch(f"shapes {' and '.join(str(list(x)) for x in shapes)} differ in axis {i}")
        else:
            result.append(max(sizes))
    return tuple(result)


def grouped_shape(a: Shape, b: Shape, offsets: Shape, offsets_dtype: DataType) -> Shape:
    cut = CUTS.get((len(a), len(b)))
    if cut is None:
        raise ShapeMismatch(
            "a grouped product takes [M, K] and [G, K, N], [M, K] and [K, N], or [G, M, K] and [K, N], not"
            f" {list(a)} and {list(b)}"
        )
    if len(offsets) != 1 or offsets_dtype is not DataType.Int32:
        raise ShapeMismatch(f"offsets must be torch.int32 of rank 1, not {offsets_dtype.value} {list(offsets)}")
    if DYNAMIC not in (a[-1], b[-2]) and a[-1] != b[-2]:
        raise ShapeMismatch(f"K is {a[-1]} in the first operand {list(a)} but {b[-2]} in the second")
    if cut == "k":
        return offsets[0], a[0], b[1]
    matrices = b[0] if cut == "m" else a[0]
    if DYNAMIC not in (matrices, offsets[0]) and matrices != offsets[0]:
        raise ShapeMismatch(f"each group needs one offset, but there are {matrices} matrices and {offsets[0]} offsets")
    return a[-2], b[-1]


def grouped_product(a: torch.Tensor, b: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    """What `GroupedMatmul` means, for any dtype and device."""
    if a.ndim == 3:
        return grouped_product(b.mT, a.mT, offsets).mT
    cuts_rows = b.ndim == 3
    size = len(a) if cuts_rows else len(b)
    check_offsets(offsets, size)
    if not size or not len(offsets):
        return a.new_zeros((len(a), b.shape[-1]) if cuts_rows else (len(offsets), len(a), b.shape[-1]))
    if not offsets.is_cpu:
        return padded_product(a, b, offsets)
    parts = [slice(*bounds) for bounds in itertools.pairwise([0, *offsets.tolist()])]
    if not cuts_rows:
        return torch.stack([a[:, part] @ b[part] for part in parts])
    rows = torch.cat([a[part] @ matrix for part, matrix in zip(parts, b, strict=True)])
    return F.pad(rows, (0, 0, 0, size - len(rows)))


def padded_product(a: torch.Tensor, b: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    """A product with cut rows or cut K as one `bmm`, whose sizes do not depend on the offsets' values.

    Each group is padded to whole tiles of the mean group's size, so there are at most two tiles for each group.
    """
    size, groups = len(a) if b.ndim == 3 else len(b), len(offsets)
    tile, steps = -(-size // groups), torch.arange(max(size, 2 * groups), device=a.device)
    bounds = F.pad(offsets.long().clamp(0, size).cummax(0).values, (1, 0))
    first_tiles = F.pad(((bounds.diff() + tile - 1) // tile).cumsum(0), (1, 0))
    group = torch.searchsorted(first_tiles[1:], steps[: 2 * groups], right=True).clamp_max(groups - 1)
    rows = (bounds[group] + (steps[: 2 * groups] - first_tiles[group]) * tile)[:, None] + steps[:tile]

    def tiles(x: torch.Tensor) -> torch.Tensor:
        return x[rows.clamp_max(size - 1)].where((rows < bounds[group + 1, None])[..., None], 0)

    if b.ndim == 2:
        wide = torch.promote_types(a.dtype, torch.float32)
        parts = tiles(a.mT).mT.to(wide) @ tiles(b).to(wide)
        lengths = F.pad(first_tiles[:-1], (0, 1), value=2 * groups).diff()  # the last group takes the empty tiles
        if parts.is_meta:
            return parts[:groups].to(a.dtype)
        return torch.segment_reduce(parts, "sum", lengths=lengths, unsafe=True).to(a.dtype)
    own = torch.searchsorted(bounds[1:], steps[:size], right=True)
    places = (first_tiles[own] * tile + steps[:size] - bounds[own]).clamp_max(2 * groups * tile - 1)
    return (tiles(a) @ b[group]).flatten(0, 1)[places].where((own < groups)[:, None], 0)
