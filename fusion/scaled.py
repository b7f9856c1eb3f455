"""The nodes of FP8 and NVFP4: a product of scaled operands, and the quantisation that makes such an operand."""

import itertools
import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F

from matweld.fusion.block_ops import BlockOp, BlockOutput
from matweld.fusion.dtypes import (
    E2M1_VALUES,
    E4M3_MAX,
    FLOAT_TYPES,
    FP4,
    FP8_TYPES,
    LEAST_AMAX,
    NVFP4_BLOCK,
    NVFP4_BLOCK_BYTES,
    SCALE_BLOCK,
    DataType,
)
from matweld.fusion.grouped import grouped_product, grouped_shape
from matweld.fusion.ir import DYNAMIC, Matmul, Node, Shape, ShapeMismatch

NAMES = "a", "b"
BLOCKED_AXES = (-1,), (-2, -1)  # of a and of b, in FP8
K_AXES = -1, -2
_UNITS = ("row", f"1x{SCALE_BLOCK} block"), ("column", f"{SCALE_BLOCK}x{SCALE_BLOCK} block")
_PER_TENSOR = "for a scale on a whole tensor, multiply the result"


def blocks(size: int) -> int:
    return DYNAMIC if size == DYNAMIC else -(-size // SCALE_BLOCK)


def block_scales(x: torch.Tensor, axes: tuple[int, ...]) -> torch.Tensor:
    """The scales that take each block into e4m3's range. `axes` count from the end."""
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


def nvfp4_quantized(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The packed values and the scales of a contiguous tensor, whose last axis is whole blocks."""
    x = x.unflatten(-1, (x.shape[-1] // NVFP4_BLOCK, NVFP4_BLOCK))
    sizes = x.abs()
    largest = sizes.amax(-1)
    wanted = largest / largest.new_full((), E2M1_VALUES[-1])  # CUDA would multiply by a number's rounded reciprocal
    scales = wanted.clamp_max(E4M3_MAX).where(largest < math.inf, math.nan).to(torch.float8_e4m3fn)
    divisors = scales.to(x.dtype).unsqueeze(-1)
    sizes = sizes / divisors.where(divisors > 0, math.inf)
    codes = x.signbit().to(torch.uint8) * len(E2M1_VALUES)
    for code, (low, high) in enumerate(itertools.pairwise(E2M1_VALUES)):
        codes = codes + (sizes >= (low + high) / 2 if code % 2 else sizes > (low + high) / 2)  # a tie goes to even
    codes = codes.flatten(-2)
    return (codes[..., ::2] | codes[..., 1::2] << 4).view(FP4.value), scales


def _unpacked(x: torch.Tensor, axis: int, dtype: torch.dtype) -> torch.Tensor:
    """Unpacks FP4's values. `axis` counts from the end, and doubles."""
    table = torch.tensor([*E2M1_VALUES, *(-value for value in E2M1_VALUES)], dtype=dtype, device=x.device)
    pairs = x.view(torch.uint8)
    return table[torch.stack([pairs & 15, pairs >> 4], axis).flatten(axis - 1, axis).int()]


def unquantizable(dtype: torch.dtype) -> str | None:
    is_wide = dtype.is_floating_point and dtype.itemsize > 1
    return None if is_wide else f"takes a floating-point tensor of 16 bits or more, not {dtype}"


def wrong_dtypes(given: Sequence[torch.dtype], out: object) -> str | None:
    """Why scaled_mm refuses these dtypes, or None. `given` has the dtypes of a, b and their scales."""
    is_nvfp4, fp8 = FP4.value in given[:2], [dtype.value for dtype in FP8_TYPES]
    for name, operand in zip(NAMES, given[:2], strict=True):
        if operand is torch.uint8:
            return f"{name} is torch.uint8; if its bytes are pairs of FP4 values, pass {name}.view({FP4.value})"
        if is_nvfp4 and operand is not FP4.value:
            cause = "FP4 does not mix with FP8" if operand in fp8 else "the other operand is FP4"
            return f"{name} must be {FP4.value}, not {operand}, since {cause}; quantize_nvfp4 gives it"
        if not is_nvfp4 and operand not in fp8:
            helper = "quantize_activations" if name == "a" else "quantize_weights"
            return (
                f"{name} must be torch.float8_e4m3fn or torch.float8_e5m2, not {operand}; {helper} gives the first,"
                " and quantize_nvfp4 gives FP4 for both operands"
            )
    for name, scale in zip(NAMES, given[2:], strict=True):
        if is_nvfp4 and scale is not torch.float8_e4m3fn:
            hint = f"if its bytes are e4m3, pass {name}_scale.view(torch.float8_e4m3fn)"
            hint = hint if scale is torch.uint8 else _PER_TENSOR
            return f"{name}_scale must be torch.float8_e4m3fn for FP4 operands, not {scale}; {hint}"
        if not is_nvfp4 and scale is not torch.float32:
            return f"{name}_scale must be torch.float32, not {scale}"
    if out not in [dtype.value for dtype in FLOAT_TYPES]:
        return f"out_dtype must be bfloat16, float16 or float32, not {out}; for FP8, call quantize_activations on it"
    return None


def scale_shapes(side: int, operand: Shape) -> tuple[Shape, Shape]:
    """The shape of a scale for each row of a or column of b, and the shape of a scale for each block."""
    *batch, rows, columns = operand
    if side:
        return (*batch, 1, columns), (*batch, blocks(rows), blocks(columns))
    return (*batch, rows, 1), (*batch, rows, blocks(columns))


def _fits(scale: Shape, wanted: Shape) -> bool:
    """Whether a scale has the wanted shape. Its batch axes may broadcast."""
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


def _check_nvfp4_scale(side: int, operand: Shape, scale: Shape) -> None:
    name, depth, rows = NAMES[side], operand[K_AXES[side]], operand[K_AXES[1 - side]]
    if depth != DYNAMIC and depth % NVFP4_BLOCK_BYTES:
        raise ShapeMismatch(
            f"K must be a multiple of {NVFP4_BLOCK} for FP4 operands, but {name} is {list(operand)} with two values in"
            f" each element, so K is {2 * depth}"
        )
    count = DYNAMIC if depth == DYNAMIC else depth // NVFP4_BLOCK_BYTES
    wanted = (*operand[:-2], *((count, rows) if side else (rows, count)))
    if _fits(scale, wanted):
        return
    row_tiles, groups, turn, hint = -(-rows // 128), -(-count // 4), ".T" if len(scale) <= 2 else ".mT", ""
    if _fits((*scale[:-2], *scale[-2:][::-1]), wanted):
        hint = f"; {name}_scale{turn} would fit, unless it is in cuBLAS's blocked order"
    elif set(scale) <= {1}:
        hint = f"; {_PER_TENSOR}"
    elif DYNAMIC not in (rows, count, *scale) and math.prod(scale) == 512 * row_tiles * groups:
        hint = (
            "; if it is in cuBLAS's 128x4 blocked order, the plain order is"
            f" {name}_scale.view({row_tiles}, {groups}, 32, 4, 4).permute(0, 3, 2, 1, 4)"
            f".reshape({128 * row_tiles}, {4 * groups})[:{rows}, :{count}]{'.T' if side else ''}"
        )
    elif len(scale) == 1:
        hint = "; docs/fp8.md shows how to get the plain order from cuBLAS's flat 128x4 blocked order"
    raise ShapeMismatch(
        f"{name} is {list(operand)} with two values in each element, so {name}_scale must be {list(wanted)}, for each"
        f" {NVFP4_BLOCK} of K, not {list(scale)}{hint}"
    )


class ScaledMatmul(Matmul):
    """The product of the dequantised operands. `args` goes on with a scale for each of `sides`: 0 is a, 1 is b.

    One more argument, if there is one, is the offsets that cut the rows of a.
    The shapes of FP4 operands count K in bytes.
    """

    sides: tuple[int, ...] = (0, 1)
    takes_fp4 = True

    @property
    def is_nvfp4(self) -> bool:
        return self.args[0].dtype is FP4

    def blocked_axes(self, side: int) -> tuple[int, ...]:
        """The axes of a block scale that count blocks, from the end."""
        return (K_AXES[side],) if self.is_nvfp4 else BLOCKED_AXES[side]

    @property
    def scales(self) -> dict[int, Node]:
        return dict(zip(self.sides, self.args[2:], strict=False))

    @property
    def offsets(self) -> Node | None:
        return self.args[-1] if len(self.args) > 2 + len(self.sides) else None

    def infer(self, *shapes: Shape) -> Shape:
        a, b, *scales = shapes
        if min(len(a), len(b)) < 2:
            raise ShapeMismatch(f"a must be [..., M, K] and b [..., K, N], not {list(a)} and {list(b)}")
        if self.offsets and (len(a), len(b)) != (2, 3):
            raise ShapeMismatch(f"with offsets, a must be [M, K] and b [G, K, N], not {list(a)} and {list(b)}")
        result = grouped_shape(a, b, scales.pop(), self.offsets.dtype) if self.offsets else super().infer(a, b)
        for side, scale in zip(self.sides, scales, strict=True):
            (_check_nvfp4_scale if self.is_nvfp4 else _check_scale)(side, shapes[side], scale)
        return result

    def evaluate(self, dtype: torch.dtype, *args: torch.Tensor) -> torch.Tensor:
        working, pairs = torch.promote_types(dtype, torch.float32), zip(args[:2], K_AXES, strict=True)
        operands = [_unpacked(x, axis, working) if self.is_nvfp4 else x.to(working) for x, axis in pairs]
        for side, scale in zip(self.sides, args[2:], strict=False):
            shape = operands[side].shape
            if self.is_nvfp4:
                scale = scale.to(working).repeat_interleave(NVFP4_BLOCK, K_AXES[side])
            elif is_blockwise(side, shape, scale.shape):
                scale = spread(scale, shape, BLOCKED_AXES[side])
            operands[side] = operands[side] * scale
        a, b = operands
        return (grouped_product(a, b, args[-1]) if self.offsets else torch.matmul(a, b)).to(dtype)

    def maths(self) -> str:
        return f"scaled_mm({self._names()})"


QUANTIZE = BlockOp(
    "quantize_activations",
    (
        BlockOutput("block_scales", DataType.Float, SCALE_BLOCK, lambda x: block_scales(x, BLOCKED_AXES[0])),
        BlockOutput(
            "quantize", DataType.Float8_e4m3fn, 1, lambda x, scales: quantized(x, scales, BLOCKED_AXES[0], x.dtype)
        ),
    ),
)
