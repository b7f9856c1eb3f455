"""Refuses what eager refuses. Fake tensors check shapes, but leave dtypes and numbers to the kernels that we replace.

So each pointwise op is tried on real tensors of one element. Those are on the CPU, so that tracing launches nothing.
"""

import functools
from typing import Any, NamedTuple

import torch

from matweld.frontends.aten.builder import Derived, IrBuilder, OpRule, Traced
from matweld.fusion.errors import InputError
from matweld.fusion.pointwise import overloads

# On CUDA these keep their numbers in fp32, where the CPU's kernels want them to fit the tensor's 16 bits.
_WIDE_NUMBERS = overloads(
    "add.Tensor add.Scalar sub.Tensor sub.Scalar rsub.Tensor rsub.Scalar clamp clamp_min clamp_max hardtanh"
    " hardtanh_backward"
)


class _Tensor(NamedTuple):
    """All that a trial needs to know of a tensor."""

    dtype: torch.dtype
    rank: int


def checked(op: Any, rule: OpRule) -> OpRule:
    def summary(arg: Any) -> Any:
        x = arg.example if isinstance(arg, Traced | Derived) else arg
        return _Tensor(x.dtype, x.ndim) if isinstance(x, torch.Tensor) else x

    def check_and_apply(b: IrBuilder, *args: Any, **kwargs: Any) -> Any:
        try:
            _try(op, *map(summary, args), **{name: summary(x) for name, x in kwargs.items()})
        except (RuntimeError, ValueError, ArithmeticError) as error:
            raise InputError(f"PyTorch rejects the arguments of {op.__name__}: {error}") from error
        return rule(b, *args, **kwargs)

    return check_and_apply


@functools.lru_cache(maxsize=1024, typed=True)
def _try(op: Any, /, *args: Any, **kwargs: Any) -> None:
    def small(x: Any) -> Any:
        if not isinstance(x, _Tensor):
            return x
        dtype = torch.float32 if op in _WIDE_NUMBERS and x.dtype in (torch.half, torch.bfloat16) else x.dtype
        return torch.ones((1,) * x.rank, dtype=dtype, device="cpu")

    op(*map(small, args), **{name: small(x) for name, x in kwargs.items()})
