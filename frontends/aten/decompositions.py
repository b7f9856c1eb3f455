"""ATen ops that are written here in terms of others."""

from collections.abc import Callable
from typing import Any

import torch

from matweld.frontends.aten.grouped_checks import fake_grouped_mm

aten = torch.ops.aten

# Pointwise ops with two results. They are taken apart before the backward pass says what it needs.
IN_TRAINING: dict[Any, Callable[..., Any]] = {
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
