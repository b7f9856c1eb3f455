"""ATen ops that are written here in terms of others."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_or_false

from matweld.frontends.aten.grouped_checks import fake_grouped_mm
from matweld.fusion.heads import MAX_ROW
from matweld.runtime.torch_private import global_decomposition_table

aten = torch.ops.aten


def _plain_norm(op: Any, x: torch.Tensor, shape: Any, *args: Any) -> Any:
    """PyTorch's own decomposition, with statistics in fp32, for a norm that a row pass can compute."""
    if not _fits_a_pass(x, shape):
        return NotImplemented
    result, *statistics = global_decomposition_table["post_autograd"][op](x.float(), shape, *args)
    return result.to(x.dtype), *statistics


def _plain_gradient(op: Any, grad: torch.Tensor, x: torch.Tensor, shape: Any, *args: Any) -> Any:
    decomposition = global_decomposition_table["post_autograd"][op]
    return decomposition(grad, x, shape, *args) if _fits_a_pass(x, shape) else NotImplemented


def _fits_a_pass(x: torch.Tensor, shape: Any) -> bool:
    is_float = x.dtype in (torch.half, torch.bfloat16, torch.float32)
    return is_float and len(shape) == 1 and guard_or_false(shape[0] <= MAX_ROW) and guard_or_false(x.numel() > 0)


def _widened_norm(op: Any, x: torch.Tensor, *args: Any) -> Any:
    """With fp32 weights the CPU keeps a norm's statistics in fp32, but its fake gives them the dtype of `x`."""
    if op in NORMS and _fits_a_pass(x, args[0]):
        return NORMS[op](x, *args)
    if not x.is_cpu or all(weight.dtype is x.dtype for weight in args if isinstance(weight, torch.Tensor)):
        return NotImplemented
    result, *statistics = op(x.float(), *args)
    return result.to(x.dtype), *statistics


NORMS: dict[Any, Callable[..., Any]] = {
    op: functools.partial(_plain_norm, op) for op in (aten.native_layer_norm.default, aten._fused_rms_norm.default)
}
_GRADIENTS = aten.native_layer_norm_backward.default, aten._fused_rms_norm_backward.default
_WIDENED = aten.native_layer_norm.default, aten.native_group_norm.default

# Norms, and pointwise ops with two results. They are taken apart before the backward pass says what it needs.
IN_TRAINING: dict[Any, Callable[..., Any]] = {
    **NORMS,
    **{op: functools.partial(_plain_gradient, op) for op in _GRADIENTS},
    **{op: functools.partial(_widened_norm, op) for op in _WIDENED},
    aten.log_sigmoid_forward.default: lambda x: (-aten.softplus(-x), x),
    aten.log_sigmoid_backward.default: lambda grad, x, _: aten.softplus_backward(grad, -x, 1, 20),
    aten._prelu_kernel_backward.default: lambda grad, x, slope: (
        grad.where(x > 0, grad * slope),
        torch.where(x > 0, 0, grad * x),
    ),
}


_WIDENING_PRODUCTS = {aten.addmm.dtype: aten.mm.dtype, aten.baddbmm.dtype: aten.bmm.dtype}


def mended_dispatch(dispatch: Any, mode: Any, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    """Stands in for a fake mode's `dispatch`, whose `addmm` and `baddbmm` may take `out_dtype` for `beta`.

    Its `_grouped_mm` takes fewer dtypes than eager's, and in a build without CUDA gives other strides.
    """
    if op is aten._grouped_mm.default:
        with mode:
            return fake_grouped_mm(*args, **kwargs or {})
    if op not in _WIDENING_PRODUCTS:
        return dispatch(mode, op, types, args, kwargs or {})
    (c, x, y, out_dtype), factors = args, {"alpha": 1, "beta": 1} | (kwargs or {})
    with mode:
        scaled = _WIDENING_PRODUCTS[op](x, y, out_dtype) * factors["alpha"]
        return scaled if factors["beta"] == 0 else scaled + c.to(out_dtype) * factors["beta"]
