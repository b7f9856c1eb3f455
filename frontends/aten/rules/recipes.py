"""The scaling recipes of PyTorch's scaled products, and what eager on CUDA refuses of their arguments.

The rules are those of ATen's cuda/ScaledBlas.cpp, without cuBLASLt's demands on sizes and strides.
"""

from collections.abc import Callable, Sequence

import torch
from torch.nn.functional import ScalingType

from matweld.fusion.dtypes import FP4, FP8_TYPES, HALF_TYPES
from matweld.fusion.errors import InputError
from matweld.fusion.scaled import BLOCKED_AXES, NAMES, blocks, spread, wrong_dtypes

Pair = tuple[ScalingType, ScalingType]  # the recipes of a and of b
Tensors = Sequence[torch.Tensor]

TENSOR, ROW = ScalingType.TensorWise, ScalingType.RowWise
BLOCK_1X128, BLOCK_128X128 = ScalingType.BlockWise1x128, ScalingType.BlockWise128x128
FUSED = (TENSOR, TENSOR), (ROW, ROW), (BLOCK_1X128, BLOCK_128X128)
PAIRS = *FUSED, (BLOCK_128X128, BLOCK_1X128), (BLOCK_1X128, BLOCK_1X128)

_MIXED = "matweld.scaled_mm lets each operand have its own kind of scale"


def check_product(out: torch.dtype, operands: Tensors, scales: Tensors, bias: torch.Tensor | None) -> None:
    """Checks what eager requires under every recipe."""
    if problem := _wrong_types(operands, scales, out) or _wrong_bias(bias, operands[1].shape[1], out):
        raise InputError(f"scaled_mm: {problem}")


def _wrong_types(operands: Tensors, scales: Tensors, out: torch.dtype) -> str | None:
    dtypes = [x.dtype for x in operands]
    if FP4.value in dtypes:  # a blocked scale may have the shape of a plain one
        return (
            "PyTorch's scaled products take the scales of FP4 in cuBLAS's 128x4 blocked order, which a fusion does not;"
            " call matweld.scaled_mm with scales in plain order, as docs/fp8.md shows"
        )
    if set(dtypes) == {torch.float8_e5m2}:
        return "PyTorch does not multiply two torch.float8_e5m2 matrices; matweld.scaled_mm does"
    if len(scales) != len(operands):
        return f"FP8 operands take one scale each, and these two have {len(scales)}"
    is_fp8 = out in [dtype.value for dtype in FP8_TYPES]
    return wrong_dtypes([*dtypes, *(x.dtype for x in scales)], torch.float32 if is_fp8 else out)


def _wrong_bias(bias: torch.Tensor | None, n: int, out: torch.dtype) -> str | None:
    if bias is None:
        return None
    if bias.numel() != n:
        return f"the bias must have {n} elements, not the shape {list(bias.shape)}"
    if out is torch.float32:
        return "PyTorch takes no bias for a result of torch.float32; add it to the result"
    halves = [dtype.value for dtype in HALF_TYPES]
    allowed = [out] if out in halves else halves
    if bias.dtype not in allowed:
        return f"for a result of {out}, the bias must be {' or '.join(map(str, allowed))}, not {bias.dtype}"
    return None


def inferred(operands: Tensors, scales: Tensors) -> Pair:
    """Returns the recipes of `torch._scaled_mm`. Where the shapes fit several pairs, those mean the same."""
    (m, k), n = operands[0].shape, operands[1].shape[1]
    a, b = (list(x.shape) for x in scales)
    if scales[0].numel() == scales[1].numel() == 1 and len(b) <= 2:
        return TENSOR, TENSOR

    def shape(recipe: ScalingType, lines: int) -> list[int]:
        return [blocks(lines) if recipe == BLOCK_128X128 else lines, 1 if recipe == ROW else blocks(k)]

    wanted = {pair: (shape(pair[0], m), shape(pair[1], n)[::-1]) for pair in PAIRS[1:]}
    for pair, shapes in wanted.items():
        if shapes == (a, b):
            return pair
    choices = "; ".join(f"{x} and {y} for {_named(pair)}" for pair, (x, y) in wanted.items())
    turned = {"a_scale.T": (a[::-1], b), "b_scale.T": (a, b[::-1])}
    hint = next((f"{name} would fit" for name, shapes in turned.items() if shapes in wanted.values()), _MIXED)
    raise InputError(
        f"scaled_mm: a is {[m, k]} and b {list(operands[1].shape)}, so PyTorch takes scales of one element each;"
        f" {choices}. These are {a} and {b}; {hint}"
    )


def stated(operands: Tensors, scales: Sequence[Tensors], recipes: Sequence[Sequence[int]]) -> Pair:
    """Returns the recipes of `F.scaled_mm`, once each scale is known to fit its own."""
    given = [list(own) for own in recipes]
    pair = next((pair for pair in PAIRS if given == [[recipe.value] for recipe in pair]), None)
    if pair is None or any(len(own) != 1 for own in scales):
        raise InputError(
            "scaled_mm: PyTorch takes one float32 scale for each operand, with one of these pairs of recipes:"
            f" {'; '.join(map(_named, PAIRS))}. {_MIXED}"
        )
    if BLOCK_1X128 in pair and any(x.dtype is not torch.float8_e4m3fn for x in operands):
        raise InputError(f"scaled_mm: PyTorch takes {_named(pair)} only for two torch.float8_e4m3fn matrices")
    for side, (name, x, (scale,), recipe) in enumerate(zip(NAMES, operands, scales, pair, strict=True)):
        if wanted := _unmet(side, recipe, x.shape[side], x.shape[1 - side], scale):
            raise InputError(
                f"scaled_mm: {name} is {list(x.shape)}, so its {recipe.name} scale must be {wanted},"
                f" not {list(scale.shape)}"
            )
    return pair


def _unmet(side: int, recipe: ScalingType, lines: int, k: int, scale: torch.Tensor) -> str | None:
    """Returns the shape that a scale should have, if it has another. `lines` are the rows of a or the columns of b."""
    if recipe == TENSOR:
        return None if scale.numel() == 1 else "one element"
    if recipe == ROW:
        fits = scale.numel() == lines and (scale.ndim > 1 if side else scale.shape[:2] == (lines, 1))
        return None if fits else str([1, lines] if side else [lines, 1])
    count = blocks(k)
    shapes = [[lines, count]]
    if recipe == BLOCK_128X128:  # cuBLASLt pads the blocks of K to a multiple of 4
        shapes = [[rows, blocks(lines)] for rows in dict.fromkeys((count + -count % 4, count))]
    return None if list(scale.shape) in shapes else " or ".join(map(str, shapes))


def grouped(result: torch.Tensor, operands: Tensors, scales: Tensors, recipes: Sequence[Sequence[int]] = ()) -> Pair:
    """Returns the recipes of a scaled grouped product: those that are stated, or else those that the scales fit.

    Eager has a kernel only for `RowWise`. The other pairs that fuse are taken too, if the rows are cut.
    """
    (a, b), dtypes = operands, [x.dtype for x in operands]
    if set(dtypes) != {torch.float8_e4m3fn} or result.dtype is not torch.bfloat16:
        raise InputError(
            "scaled_grouped_mm: the operands must be torch.float8_e4m3fn and the result torch.bfloat16, not"
            f" {dtypes[0]}, {dtypes[1]} and {result.dtype}; matweld.scaled_mm takes others"
        )
    if problem := _wrong_types(operands, scales, result.dtype):
        raise InputError(f"scaled_grouped_mm: {problem}")
    (m, k), n = a.shape[-2:], b.shape[-1]
    copies = len(result) if a.ndim == b.ndim == 2 else 1  # each group of K has its own scales
    wanted = {(ROW, ROW): [([*a.shape[:-2], copies * m], [*b.shape[:-2], copies * n])]}
    if (a.ndim, b.ndim) == (2, 3):
        count = blocks(k)
        wanted[FUSED[2]] = [([m, count], [len(b), rows, blocks(n)]) for rows in (count, count + -count % 4)]
        wanted[FUSED[0]] = [([], []), ([1], [1]), ([1, 1], [1, 1])]
    shapes, named = tuple(list(x.shape) for x in scales), [list(own) for own in recipes]
    for pair, choices in wanted.items():
        if shapes in choices and named in ([], [[recipe.value] for recipe in pair]):
            return pair
    listed = "; ".join(f"{own[0][0]} and {own[0][1]} for {_named(pair)}" for pair, own in wanted.items())
    given = " with ".join("+".join(ScalingType(x).name for x in own) for own in named) or "no stated recipe"
    raise InputError(
        f"scaled_grouped_mm: a is {list(a.shape)} and b {list(b.shape)}, so the scales must be {listed}."
        f" These are {shapes[0]} and {shapes[1]}, for {given}"
    )


def dequantizing(pair: Pair, k_axes: Sequence[int], out: torch.dtype) -> Callable[..., torch.Tensor]:
    """Returns the product with a pair of block recipes, for the CPU, where PyTorch has no kernel for them."""

    def _scaled_mm(
        a: torch.Tensor, b: torch.Tensor, a_scale: torch.Tensor, b_scale: torch.Tensor, bias: torch.Tensor | None
    ) -> torch.Tensor:
        rows, columns = (
            x.float() * spread(scale.movedim(axis, -1), x.shape, BLOCKED_AXES[recipe == BLOCK_128X128])
            for x, scale, recipe, axis in zip((a, b.T), (a_scale, b_scale), pair, k_axes, strict=True)
        )
        return torch.nn.functional.linear(rows, columns, None if bias is None else bias.flatten().float()).to(out)

    return _scaled_mm


def _named(pair: Pair) -> str:
    return f"{pair[0].name} with {pair[1].name}"
