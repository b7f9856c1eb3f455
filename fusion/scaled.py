"""The nodes of FP8: a product of scaled operands, and the quantisation that makes such an operand."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from matweld.fusion.dtypes import E4M3_MAX, FLOAT_TYPES, FP8_TYPES, LEAST_AMAX, SCALE_BLOCK, DataType
from matweld.fusion.ir import DYNAMIC, Matmul, Node, Shape, ShapeMismatch

NAMES = "a", "b"
BLOCKED_AXES = (-1,), (-2, -1)  # of a and of b
_UNITS = ("row", f"1x{SCALE_BLOCK} block"), ("column", f"{SCALE_BLOCK}x{SCALE_BLOCK} block")


def blocks(size: int) -> int:
    return DYNAMIC if size == DYNAMIC else -(-size // SCALE_BLOCK)


def block_scales(x: torch.Tensor, axes: tuple[int, ...]) -> torch.Tensor:
    """What takes each block into e4m3's range. `axes` count from the end."""
    largest = x.abs()
    for axis in axes:
        padded = F.pad(largest, (0, 0) * (-1 - axis) + (0, -x.shape[axis] % SCALE_BLOCK))
        largest = padded.unflatten(axis, (blocks(x.shape[axis]), SCALE_BLOCK)).amax(axis)
    return largest.clamp_min(LEAST_AMAX) / E4M3_MAX


def spread(scales: torch.Tensor, shape: Shape, axes: tuple[int, ...]) -> torch.Tensor:
    """The scale of each element of a tensor of this shape."""
    for axis in axes:
        scales = scales.repeat_interleave(SCALE_BLOCK, axis).narrow(axis, 0, shape[axis])
    return scales


def quantized(x: torch.Tensor, scales: torch.Tensor, axes: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    return (x / spread(scales, x.shape, axes)).clamp(-E4M3_MAX, E4M3_MAX).to(dtype)


def unquantizable(dtype: torch.dtype) -> str | None:
    is_wide = dtype.is_floating_point and dtype.itemsize > 1
    return None if is_wide else f"takes a floating-point tensor of 16 bits or more, not {dtype}"


def wrong_dtypes(given: Sequence[torch.dtype], out: object) -> str | None:
    """`given` are those of a, b and their scales."""
    for name, operand, scale in zip(NAMES, given[:2], given[2:], strict=True):
        if operand not in [dtype.value for dtype in FP8_TYPES]:
            helper = "quantize_activations" if name == "a" else "quantize_weights"
            return f"{name} must be torch.float8_e4m3fn or torch.float8_e5m2, not {operand}; {helper} gives the first"
        if scale is not torch.float32:
            return f"{name}_scale must be torch.float32, not {scale}"
    if out not in [dtype.value for dtype in FLOAT_TYPES]:
        return f"out_dtype must be bfloat16, float16 or float32, not {out}; for FP8, call quantize_activations on it"
    return None


def scale_shapes(side: int, operand: Shape) -> tuple[Shape, Shape]:
    """For each row of a or column of b, and for each block."""
    *batch, rows, columns = operand
    if side:
        return (*batch, 1, columns), (*batch, blocks(rows), blocks(columns))
    return (*batch, rows, 1), (*batch, rows, blocks(columns))


def _fits(scale: Shape, wanted: Shape) -> bool:
    """Its batch axes may broadcast."""
    pairs = enumerate(zip(reversed(scale), reversed(wanted), strict=False))
    fitting = (own in (size, DYNAMIC) or size == DYNAMIC or (own == 1 and axis > 1) for axis, (own, size) in pairs)
    return 2 <= len(scale) <= len(wanted) and all(fitting)


def is_blockwise(side: int, operand: Shape, scale: Shape) -> bool:
    return math.prod(scale) != 1 and not _fits(scale, scale_shapes(side, operand)[0])


def _check_scale(side: int, operand: Shape, scale: Shape) -> None:
    wanted = scale_shapes(side, operand)
    if (len(scale) <= len(operand) and set(scale) <= {1, DYNAMIC}) or any(_fits(scale, shape) for shape in wanted):
        return
    name, turned = NAMES[side], (*scale[:-2], *scale[-2:][::-1])
    units = dict(zip(wanted[::-1], _UNITS[side][::-1], strict=True))  # with one block of K, a's two are the same
    choices = " or ".join(f"{list(shape)} for each {units[shape]}" for shape in dict.fromkeys(wanted))
    hint = ""
    if any(_fits(turned, shape) for shape in wanted):
        hint = f"; {name}_scale.{'T' if len(scale) == 2 else 'mT'} would fit"
    elif scale[-2:] == (1, 1):
        hint = f"; for a scale on each matrix, expand it to {list(wanted[0])}"
    elif len(scale) == 1 and scale[0] == operand[side - 2]:
        hint = f"; {name}_scale[{'None' if side else ':, None'}] would fit"
    raise ShapeMismatch(
        f"{name} is {list(operand)}, so {name}_scale must be one element, {choices}, not {list(scale)}{hint}"
    )


@dataclass(eq=False, repr=False)
class ScaledMatmul(Matmul):
    """The product of the dequantised operands. `args` ends with a scale for each of `sides`: 0 is a, 1 is b."""

    sides: tuple[int, ...] = (0, 1)

    @property
    def scales(self) -> dict[int, Node]:
        return dict(zip(self.sides, self.args[2:], strict=True))

    def infer(self, *shapes: Shape) -> Shape:
        a, b, *scales = shapes
        if min(len(a), len(b)) < 2:
            raise ShapeMismatch(f"a must be [..., M, K] and b [..., K, N], not {list(a)} and {list(b)}")
        result = super().infer(a, b)
        for side, scale in zip(self.sides, scales, strict=True):
            _check_scale(side, shapes[side], scale)
        return result

    def evaluate(self, dtype: torch.dtype, *args: torch.Tensor) -> torch.Tensor:
        operands = [x.to(_working(dtype)) for x in args[:2]]
        for side, scale in zip(self.sides, args[2:], strict=True):
            shape = operands[side].shape
            axes = BLOCKED_AXES[side] if is_blockwise(side, shape, scale.shape) else ()
            operands[side] = operands[side] * spread(scale, shape, axes)
        return torch.matmul(*operands).to(dtype)

    def maths(self) -> str:
        return f"scaled_mm({self._names()})"


@dataclass(eq=False, repr=False)
class BlockScales(Node):
    """A scale for each block of the last axis."""

    def infer(self, *shapes: Shape) -> Shape:
        if not shapes[0]:
            raise ShapeMismatch("blocks lie along the last axis, and this tensor has none")
        return (*shapes[0][:-1], blocks(shapes[0][-1]))

    def evaluate(self, dtype: torch.dtype, *args: torch.Tensor) -> torch.Tensor:
        return block_scales(args[0].to(dtype), BLOCKED_AXES[0])

    def maths(self) -> str:
        return f"block_scales({self._names()})"


@dataclass(eq=False, repr=False)
class Quantize(Node):
    """Its first operand over its second, which is the first's `BlockScales`."""

    def infer(self, *shapes: Shape) -> Shape:
        return shapes[0]

    def evaluate(self, dtype: torch.dtype, *args: torch.Tensor) -> torch.Tensor:
        return quantized(args[0].to(_working(dtype)), args[1], BLOCKED_AXES[0], dtype)

    def maths(self) -> str:
        return f"quantize({self._names()})"


def _working(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype is DataType.Double.value else torch.float32
