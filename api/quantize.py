"""FP8 and NVFP4 from PyTorch: the scaled product, and helpers that quantise its operands. A tracer sees custom ops."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from matweld.fusion import ir
from matweld.fusion.dtypes import NVFP4_BLOCK, SCALE_BLOCK, DataType, data_type
from matweld.fusion.errors import InputError
from matweld.fusion.scaled import (
    BLOCKED_AXES,
    ScaledMatmul,
    block_scales,
    nvfp4_quantized,
    quantized,
    unquantizable,
    wrong_dtypes,
)
from matweld.library import define_op
from matweld.program import Compiler
from matweld.request import Request
from matweld.runtime.torch_private import is_jit_tracing, len_torch_dispatch_stack

MAX_WEIGHTS = 1024  # the most shapes of b that keep a compiler of their own
NVFP4_ARCH = "sm_120a"  # what scaled_mm simulates for FP4 tensors that are on no GPU


def scaled_mm(
    a: torch.Tensor,
    b: torch.Tensor,
    a_scale: torch.Tensor,
    b_scale: torch.Tensor,
    *,
    offs: torch.Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    batch_invariant: bool = False,
) -> torch.Tensor:
    """Multiplies `a [..., M, K]` by `b [..., K, N]`, each e4m3 or e5m2 and dequantised by its fp32 scales.

    `a_scale` is one element, `[..., M, 1]` or `[..., M, ceil(K / 128)]`. `b_scale` is one element, `[..., 1, N]` or
    `[..., ceil(K / 128), ceil(N / 128)]`. With `batch_invariant`, a row's result does not depend on M.

    For NVFP4, `a [..., M, K / 2]` and `b [..., K / 2, N]` are float4_e2m1fn_x2. Their scales are e4m3 and not negative,
    `[..., M, K / 16]` and `[..., K / 16, N]`, in plain order.

    With `offs`, the int32 ends of G groups of rows, `a [M, K]` meets `b [G, K, N]` as in `F.grouped_mm`. Rows past the
    last offset are zero.
    """
    if not isinstance(out_dtype, torch.dtype):
        raise InputError(f"scaled_mm: out_dtype must be a torch.dtype, not {out_dtype!r}")
    run = torch.ops.matweld.scaled_mm if _is_traced() else _scaled_mm
    return run(a, b, a_scale, b_scale, out_dtype, batch_invariant, offs)


def quantize_activations(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Quantises `x [..., K]` to e4m3, with scales `[..., ceil(K / 128)]` that have the rows contiguous."""
    return torch.ops.matweld.quantize_activations(x) if _is_traced() else _quantize_activations(x)


def quantize_weights(w: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Quantises a matrix or a batch of them to e4m3, with a scale for each 128x128 block. Both keep its layout."""
    _check_source("quantize_weights", w, 2)
    if w.stride(-2) < w.stride(-1):
        values, scales = quantize_weights(w.mT)
        return values.mT, scales.mT
    wide = w.float()
    scales = block_scales(wide, BLOCKED_AXES[1])
    return quantized(wide, scales, BLOCKED_AXES[1], torch.float8_e4m3fn), scales


def quantize_nvfp4(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Quantises `x [..., K]` to pairs of e2m1 `[..., K / 2]`, with e4m3 scales `[..., K / 16]`.

    For a weight `[N, K]`, `scaled_mm` takes the transposes of both.
    """
    _check_source("quantize_nvfp4", x, 1)
    if x.shape[-1] % NVFP4_BLOCK:
        raise InputError(
            f"quantize_nvfp4 takes a last axis that is a multiple of {NVFP4_BLOCK}, not the shape {list(x.shape)};"
            " pad it with zeros"
        )
    return nvfp4_quantized(x.float().contiguous())


def add_product(graph: ir.Graph, args: Sequence[ir.Node], out_dtype: torch.dtype) -> ir.Node:
    """Adds a scaled matmul to a graph. `args` are a, b, their scales and any offsets, at known shapes."""
    if problem := wrong_dtypes([arg.dtype.value for arg in args[:4]], out_dtype):
        raise InputError(f"scaled_mm: {problem}")
    try:
        return graph.add(ScaledMatmul(DataType(out_dtype), tuple(args)))
    except ir.ShapeMismatch as mismatch:
        raise InputError(f"scaled_mm: {mismatch}") from None


def _is_traced() -> bool:
    return is_dynamo_compiling() or len_torch_dispatch_stack() > 0 or is_jit_tracing()


def _scaled_mm(
    a: Any, b: Any, a_scale: Any, b_scale: Any, out_dtype: torch.dtype, invariant: bool, offs: Any = None
) -> torch.Tensor:
    inputs = (a, b, a_scale, b_scale) if offs is None else (a, b, a_scale, b_scale, offs)
    arch = NVFP4_ARCH if getattr(b, "dtype", None) is torch.float4_e2m1fn_x2 and not b.is_cuda else None
    return _compiler(getattr(b, "shape", None), out_dtype, invariant, arch).program(inputs)._run(inputs)[0]


@functools.lru_cache(MAX_WEIGHTS)
def _compiler(weight: torch.Size | None, out_dtype: torch.dtype, batch_invariant: bool, arch: str | None) -> Compiler:
    """A compiler's fast path covers only its latest programs, so each weight shape gets its own compiler."""

    def graph_for(inputs: Sequence[Any]) -> ir.Graph:
        for name, x in zip(("a", "b", "a_scale", "b_scale", "offs"), inputs, strict=False):
            if not isinstance(x, torch.Tensor):
                raise InputError(f"scaled_mm: {name} must be a tensor, not {type(x).__name__}")
        if problem := wrong_dtypes([x.dtype for x in inputs[:4]], out_dtype):  # also those that are no DataType
            raise InputError(f"scaled_mm: {problem}")
        graph = ir.Graph()
        args = [graph.add(ir.TensorInput(data_type(x.dtype), (), tuple(x.shape))) for x in inputs]
        graph.outputs.append(add_product(graph, args, out_dtype))
        return graph

    return Compiler(graph_for, Request(arch, batch_invariant=bool(batch_invariant)))


def _check_source(name: str, x: object, rank: int) -> None:
    if not isinstance(x, torch.Tensor):
        raise InputError(f"{name} takes a tensor, not {type(x).__name__}")
    if problem := unquantizable(x.dtype):
        raise InputError(f"{name} {problem}")
    if x.ndim < rank:
        raise InputError(f"{name} takes a tensor of rank {rank} or more, not one of shape {list(x.shape)}")
    if x.requires_grad and torch.is_grad_enabled():
        raise InputError(
            f"{name} has no gradient, and its tensor requires one; pass x.detach(), or use torch.no_grad()"
        )


def _empty_activations(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    _check_source("quantize_activations", x, 1)
    scales = x.new_empty((x.shape[-1] + SCALE_BLOCK - 1) // SCALE_BLOCK, *x.shape[:-1], dtype=torch.float32)
    return x.new_empty(x.shape, dtype=torch.float8_e4m3fn), scales.movedim(0, -1)


def _quantize_activations(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    values, scales = _empty_activations(x)
    wide = x.float()
    scales.copy_(block_scales(wide, BLOCKED_AXES[0]))
    return values.copy_(quantized(wide, scales, BLOCKED_AXES[0], torch.float32)), scales


def _empty_product(
    a: Any, b: Any, a_scale: Any, b_scale: Any, out_dtype: torch.dtype, invariant: bool, offs: Any = None
) -> torch.Tensor:
    """Leaves K and the scales to `add_product`, so that a trace has no guard on them."""
    if min(a.ndim, b.ndim) < 2:
        raise InputError(f"scaled_mm: a must be [..., M, K] and b [..., K, N], not of rank {a.ndim} and {b.ndim}")
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]) if offs is None else ()
    return a.new_empty(*batch, a.shape[-2], b.shape[-1], dtype=out_dtype)


define_op(
    "scaled_mm",
    "(Tensor a, Tensor b, Tensor a_scale, Tensor b_scale, ScalarType out_dtype, bool batch_invariant,"
    " Tensor? offs=None) -> Tensor",
    _scaled_mm,
    _empty_product,
)
define_op("quantize_activations", "(Tensor x) -> (Tensor, Tensor)", _quantize_activations, _empty_activations)
