"""One definition per pointwise op: its dtype rule, its meaning in PyTorch and its device expression.

A device expression is written in fp32 over `m`, the primitives of `codegen.primitives`, with Python's arithmetic
operators. An entry here is all that `fd.ops`, the printer, the simulator and the cost model need.
"""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import torch
import torch.nn.functional as F

LOG2_E = math.log2(math.e)

# log2 of the normal distribution's upper tail at t >= 0, highest power first: a minimax fit on [0, 7] that holds the
# tail within 1.2e-6 of itself or 2e-8, as close as fp32's erf gives it. It falls without bound, so t needs no clamp.
LOG2_NORMAL_TAIL = (
    *(-7.32539126e-07, 3.91467075e-05, -0.000782425893, 0.00806669952),
    *(-0.0533219256, -0.458888467, -1.1511468, -1.0),
)


@dataclass(frozen=True, eq=False)
class PointwiseOp:
    """`result` is nvFuser's dtype rule: `keep` the operand's, `widen` halves to float, `float` for integers too, or
    `bool`. `meaning` gets its operands in the result's dtype, or for a `bool` op as they are."""

    name: str
    result: Literal["keep", "widen", "float", "bool"]
    meaning: Callable[..., torch.Tensor]
    device: Callable[..., Any]

    @cached_property
    def arity(self) -> int:
        return len(inspect.signature(self.device).parameters) - 1


def _sigmoid(m: Any, x: Any) -> Any:
    return m.rcp(1.0 + m.ex2(x * -LOG2_E))


def _gelu(m: Any, x: Any) -> Any:
    t = m.let("t", m.abs(x))
    log2_tail = LOG2_NORMAL_TAIL[0]
    for coefficient in LOG2_NORMAL_TAIL[1:]:
        log2_tail = log2_tail * t + coefficient
    tail = m.let("tail", m.ex2(log2_tail))
    return x * m.select(x > 0.0, 1.0 - tail, tail)


def _tanh_gelu(m: Any, x: Any) -> Any:
    # (1 + tanh(u)) / 2 is sigmoid(2u), which keeps its relative accuracy in the negative tail.
    scale = -2 * LOG2_E * math.sqrt(2 / math.pi)
    return x * m.rcp(1.0 + m.ex2(x * (x * x * (0.044715 * scale) + scale)))


def _tanh(m: Any, x: Any) -> Any:
    # The exponential form cancels near zero, where the series takes over.
    square = m.let("square", x * x)
    near = m.let("near", x + x * square * (square * (square * (-17 / 315) + 2 / 15) - 1 / 3))
    return m.select(square < 0.04, near, 1.0 - 2.0 * m.rcp(1.0 + m.ex2(x * (2 * LOG2_E))))


def _divide(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return torch.div(x, y, rounding_mode=None if x.is_floating_point() else "trunc")


POINTWISE = {
    op.name: op
    for op in (
        PointwiseOp("add", "widen", torch.add, lambda m, x, y: x + y),
        PointwiseOp("sub", "widen", torch.sub, lambda m, x, y: x - y),
        PointwiseOp("mul", "widen", torch.mul, lambda m, x, y: x * y),
        PointwiseOp("div", "widen", _divide, lambda m, x, y: m.divide(x, y)),
        PointwiseOp("truediv", "float", torch.true_divide, lambda m, x, y: m.divide(x, y)),
        PointwiseOp("pow", "widen", torch.pow, lambda m, x, y: m.pow(x, y)),
        PointwiseOp("maximum", "widen", torch.maximum, lambda m, x, y: m.max(x, y)),
        PointwiseOp("minimum", "widen", torch.minimum, lambda m, x, y: m.min(x, y)),
        PointwiseOp("neg", "widen", torch.neg, lambda m, x: x * -1.0),
        PointwiseOp("abs", "keep", torch.abs, lambda m, x: m.abs(x)),
        PointwiseOp("reciprocal", "float", torch.reciprocal, lambda m, x: m.divide(1.0, x)),
        PointwiseOp("sqrt", "float", torch.sqrt, lambda m, x: m.sqrt(x)),
        PointwiseOp("rsqrt", "float", torch.rsqrt, lambda m, x: m.rsqrt(x)),
        PointwiseOp("exp", "float", torch.exp, lambda m, x: m.exp(x)),
        PointwiseOp("log", "float", torch.log, lambda m, x: m.log(x)),
        PointwiseOp("log1p", "float", torch.log1p, lambda m, x: m.log1p(x)),
        PointwiseOp("erf", "float", torch.erf, lambda m, x: m.erf(x)),
        PointwiseOp("tanh", "float", torch.tanh, _tanh),
        PointwiseOp("sigmoid", "float", torch.sigmoid, _sigmoid),
        PointwiseOp("gt", "bool", torch.gt, lambda m, x, y: m.select(x > y, 1.0, 0.0)),
        PointwiseOp("where", "keep", lambda c, x, y: x.where(c != 0, y), lambda m, c, x, y: m.select(c > 0.0, x, y)),
        PointwiseOp("relu", "keep", torch.relu, lambda m, x: m.max(x, 0.0)),
        PointwiseOp("silu", "keep", F.silu, lambda m, x: x * _sigmoid(m, x)),
        PointwiseOp("gelu", "float", F.gelu, _gelu),
        PointwiseOp("tanh_gelu", "float", lambda x: F.gelu(x, approximate="tanh"), _tanh_gelu),
    )
}
