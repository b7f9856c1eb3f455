"""The rules of the pointwise ATen ops."""

import math
from typing import Any

import torch

from matweld.frontends.aten.builder import Derived, IrBuilder, OpInput, OpRule, Traced, examples, rule
from matweld.fusion import ir
from matweld.fusion.dtypes import HALF_TYPES, DataType, data_type
from matweld.fusion.pointwise import POINTWISE, gelu_named

ARITHMETIC: dict[Any, OpRule] = {}  # for floating-point results
LOGIC: dict[Any, OpRule] = {}  # for floating-point or Bool results


def _same(name: str) -> OpRule:
    return lambda b, *args: b.op(name, *args)


for _op in POINTWISE.values():  # a rule below takes the place of one of these
    rule(LOGIC if _op.result == "bool" else ARITHMETIC, _op.aten)(_same(_op.name))


# Arithmetic


@rule(ARITHMETIC, "add.Tensor add.Scalar")
def _add(b: IrBuilder, x: OpInput, y: OpInput, alpha: OpInput = 1) -> ir.Node:
    return b.op("add", x, b.scaled(y, alpha))


@rule(ARITHMETIC, "sub.Tensor sub.Scalar")
def _sub(b: IrBuilder, x: OpInput, y: OpInput, alpha: OpInput = 1) -> ir.Node:
    return b.op("sub", x, b.scaled(y, alpha))


@rule(ARITHMETIC, "rsub.Tensor rsub.Scalar")
def _rsub(b: IrBuilder, x: OpInput, y: OpInput, alpha: OpInput = 1) -> ir.Node:
    return _sub(b, y, x, alpha)


@rule(ARITHMETIC, "div.Tensor div.Scalar")
def _div(b: IrBuilder, x: OpInput, y: OpInput) -> ir.Node:
    # PyTorch's CUDA kernel, too, multiplies by the reciprocal of a number.
    if not isinstance(y, Traced) and b.dtype is not DataType.Double and 1e-30 < abs(divisor := examples(y)) < 1e30:
        return b.op("mul", x, Derived(1 / divisor) if isinstance(y, Derived) else 1 / divisor)
    return b.op("truediv", x, y)


@rule(ARITHMETIC, "pow.Tensor_Scalar")
def _pow(b: IrBuilder, x: Traced, exponent: OpInput) -> ir.Node:
    if name := {2: "square", 0.5: "sqrt", -0.5: "rsqrt", -1: "reciprocal"}.get(exponent):  # type: ignore[arg-type]
        return b.op(name, x)
    if exponent == 1:  # as in the gradient of a square
        return b.op("mul", x, 1.0)
    if exponent == 3:
        return b.op("mul", b.inner_op("square", x), x)
    return b.op("reciprocal", b.inner_op("square", x)) if exponent == -2 else b.op("pow", x, exponent)


@rule(ARITHMETIC, "addcmul")
def _addcmul(b: IrBuilder, x: Traced, y: Traced, z: Traced, value: OpInput = 1) -> ir.Node:
    return _add(b, x, b.inner_op("mul", y, z), value)


@rule(ARITHMETIC, "addcdiv")
def _addcdiv(b: IrBuilder, x: Traced, y: Traced, z: Traced, value: OpInput = 1) -> ir.Node:
    return _add(b, x, b.inner_op("truediv", y, z), value)


@rule(ARITHMETIC, "lerp.Scalar lerp.Tensor")
def _lerp(b: IrBuilder, start: Traced, end: Traced, weight: OpInput) -> ir.Node:
    """Interpolates from the nearer end, as eager does, so that weights of 0 and 1 are exact."""
    gap = b.inner_op("sub", end, start)
    if isinstance(weight, int | float):
        return _add(b, start, gap, weight) if abs(weight) < 0.5 else _sub(b, end, gap, 1 - weight)
    early = ir.inner(b.op("lt", b.inner_op("abs", weight), 0.5))
    offset = b.inner_op("where", early, weight, b.inner_op("sub", weight, 1))
    return _add(b, b.inner_op("where", early, start, end), gap, offset)


@rule(ARITHMETIC, "clamp clamp.Tensor")
def _clamp(b: IrBuilder, x: Traced, min: OpInput | None = None, max: OpInput | None = None) -> ir.Node | None:
    if min is None:
        return None if max is None else b.op("minimum", x, max)
    return b.op("maximum", x, min) if max is None else b.op("clamp", x, min, max)


rule(ARITHMETIC, "deg2rad")(lambda b, x: b.op("mul", x, math.pi / 180))
rule(ARITHMETIC, "rad2deg")(lambda b, x: b.op("mul", x, 180 / math.pi))


@rule(ARITHMETIC, "ldexp.Tensor")
def _ldexp(b: IrBuilder, x: Traced, exponent: Traced) -> ir.Node | None:
    """With an integer exponent, eager's result may be finite where the power is not."""
    return b.op("mul", x, b.inner_op("pow", 2.0, exponent)) if exponent.example.is_floating_point() else None


# Logarithms


@rule(ARITHMETIC, "logit")
def _logit(b: IrBuilder, x: Traced, eps: OpInput | None = None) -> ir.Node:
    if eps is None or examples(eps) < 0:
        return b.op("logit", x)
    return b.op("logit", b.inner_op("where", _beyond(b, eps, x), eps, b.inner_op("minimum", x, _complement(eps))))


@rule(ARITHMETIC, "logit_backward")
def _logit_backward(b: IrBuilder, grad: Traced, x: Traced, eps: OpInput | None = None) -> ir.Node:
    low, beyond = (0.0, math.nan) if eps is None or examples(eps) < 0 else (eps, 0.0)
    is_outside = b.op("logical_or", b.op("lt", x, low), b.op("gt", x, _complement(low)))
    return b.op(
        "where", is_outside, beyond, b.inner_op("truediv", grad, b.inner_op("mul", x, b.inner_op("sub", 1.0, x)))
    )


def _complement(eps: OpInput) -> OpInput:
    return Derived(1 - eps.example) if isinstance(eps, Derived) else 1 - examples(eps)


@rule(ARITHMETIC, "special_xlog1py special_xlog1py.other_scalar special_xlog1py.self_scalar")
def _xlog1py(b: IrBuilder, x: OpInput, y: OpInput) -> ir.Node:
    y = b.rounded(y, b.dtype)
    is_zero = b.op("logical_and", b.op("eq", x, 0.0), b.op("eq", y, y))
    return b.op("where", is_zero, 0.0, b.inner_op("mul", x, b.inner_op("log1p", y)))


@rule(ARITHMETIC, "special_entr")
def _entr(b: IrBuilder, x: Traced) -> ir.Node:
    return b.op("where", b.op("lt", x, 0.0), -math.inf, b.inner_op("xlogy", b.inner_op("neg", x), x))


# Discontinuous ops


def _in_result_dtype(name: str) -> OpRule:
    """Eager gives both operands the result's dtype first, a number too."""
    return lambda b, x, y: b.op(name, b.rounded(x, b.dtype), b.rounded(y, b.dtype))


rule(ARITHMETIC, "fmod.Tensor fmod.Scalar")(_in_result_dtype("fmod"))
rule(ARITHMETIC, "remainder.Tensor remainder.Scalar remainder.Scalar_Tensor")(_in_result_dtype("remainder"))
rule(ARITHMETIC, "copysign.Tensor copysign.Scalar")(_in_result_dtype("copysign"))
rule(ARITHMETIC, "atan2")(_in_result_dtype("atan2"))
rule(ARITHMETIC, "pow.Tensor_Tensor")(_in_result_dtype("pow"))  # a negative base needs a whole exponent


@rule(ARITHMETIC, "floor_divide floor_divide.Scalar div.Tensor_mode div.Scalar_mode")
def _rounded_div(b: IrBuilder, x: OpInput, y: OpInput, rounding_mode: str | None = "floor") -> ir.Node:
    """On CUDA a divisor that is a number stays in fp32, and "trunc" multiplies by its reciprocal."""
    if rounding_mode is None:
        return _div(b, x, y)
    is_number = not torch.is_tensor(given := examples(y)) or (given.is_cpu and not given.ndim)
    dividend, divisor = b.rounded(x, b.dtype), b.rounded(y, b.inner_dtype if is_number else b.dtype)
    if rounding_mode == "floor":
        return b.op("floor_divide", dividend, divisor)
    if is_number:
        return b.op("trunc", b.inner_op("mul", dividend, b.inner_op("div_rn", 1.0, divisor)))
    return b.op("trunc", b.op("truediv" if b.dtype in HALF_TYPES else "div_rn", dividend, divisor))


@rule(ARITHMETIC, "round.decimals")
def _round(b: IrBuilder, x: Traced, decimals: OpInput) -> ir.Node:
    """On CUDA the power of ten and the scaled value are in the tensor's dtype."""
    places = examples(decimals)
    power = b.rounded(10.0 ** abs(places) if abs(places) < 309 else math.inf, b.dtype)
    there, back = ("div_rn", "mul") if places < 0 else ("mul", "div_rn")
    return b.op(back, b.inner_op("round", b.op(there, x, power)), power)


@rule(ARITHMETIC, "nan_to_num")
def _nan_to_num(b: IrBuilder, x: Traced, nan: Any = None, posinf: Any = None, neginf: Any = None) -> ir.Node:
    largest, result = torch.finfo(b.dtype.value).max, b.operand(x)
    tests = b.op("ne", x, x), b.op("isposinf", x), b.op("isneginf", x)
    for test, given, usual in zip(tests, (nan, posinf, neginf), (0.0, largest, -largest), strict=True):
        result = b.op("where", test, b.rounded(usual if given is None else given, b.dtype), result)
    return result


@rule(ARITHMETIC, "angle")
def _angle(b: IrBuilder, x: Traced) -> ir.Node:
    return b.op("where", b.op("lt", x, 0.0), math.pi, b.inner_op("where", b.op("eq", x, x), 0.0, x))


# Activations and their gradients


@rule(ARITHMETIC, "gelu")
def _gelu(b: IrBuilder, x: Traced, approximate: str = "none") -> ir.Node | None:
    name = gelu_named("gelu", approximate)
    return b.op(name, x) if name else None


@rule(ARITHMETIC, "gelu_backward")
def _gelu_backward(b: IrBuilder, grad: Traced, x: Traced, approximate: str = "none") -> ir.Node | None:
    name = gelu_named("gelu_backward", approximate)
    return b.op(name, grad, x) if name else None


@rule(ARITHMETIC, "threshold")
def _threshold(b: IrBuilder, x: Traced, limit: OpInput, value: OpInput) -> ir.Node:
    return b.op("where", b.op("le", x, b.fitted(limit)), b.fitted(value), x)


@rule(ARITHMETIC, "threshold_backward")
def _threshold_backward(b: IrBuilder, grad: Traced, x: Traced, limit: OpInput) -> ir.Node:
    return b.op("threshold_backward", grad, x, b.rounded(limit, b.dtype))


@rule(ARITHMETIC, "leaky_relu _prelu_kernel")
def _leaky_relu(b: IrBuilder, x: Traced, slope: OpInput = 0.01) -> ir.Node:
    return b.op("leaky_relu", x, slope)


@rule(ARITHMETIC, "leaky_relu_backward")
def _leaky_relu_backward(b: IrBuilder, grad: Traced, x: Traced, slope: OpInput, is_result: bool) -> ir.Node:
    return b.op("where", b.op("gt", x, 0.0), grad, b.inner_op("mul", grad, slope))


@rule(ARITHMETIC, "hardtanh")
def _hardtanh(b: IrBuilder, x: Traced, low: OpInput = -1.0, high: OpInput = 1.0) -> ir.Node:
    return b.op("clamp", x, low, high)


@rule(ARITHMETIC, "hardtanh_backward")
def _hardtanh_backward(b: IrBuilder, grad: Traced, x: Traced, low: OpInput, high: OpInput) -> ir.Node:
    return b.op("where", b.op("logical_or", b.op("le", x, low), b.op("ge", x, high)), 0.0, grad)


@rule(ARITHMETIC, "hardswish_backward")
def _hardswish_backward(b: IrBuilder, grad: Traced, x: Traced) -> ir.Node:
    bent = b.inner_op("mul", grad, b.inner_op("add", b.inner_op("mul", x, 1 / 3), 0.5))
    return b.op("where", b.op("le", x, -3.0), 0.0, b.inner_op("where", b.op("lt", x, 3.0), bent, grad))


@rule(ARITHMETIC, "hardsigmoid_backward")
def _hardsigmoid_backward(b: IrBuilder, grad: Traced, x: Traced) -> ir.Node:
    return b.op("where", b.op("lt", b.inner_op("abs", x), 3.0), b.inner_op("mul", grad, 1 / 6), 0.0)


@rule(ARITHMETIC, "hardsigmoid")
def _hardsigmoid(b: IrBuilder, x: Traced) -> ir.Node:
    return b.op("mul", b.inner_op("clamp", b.inner_op("add", x, 3.0), 0.0, 6.0), 1 / 6)


@rule(ARITHMETIC, "softshrink")
def _softshrink(b: IrBuilder, x: Traced, limit: OpInput = 0.5) -> ir.Node:
    high = b.fitted(limit)
    return b.op("sub", x, b.inner_op("clamp", x, b.inner_op("neg", high), high))


@rule(ARITHMETIC, "hardshrink_backward softshrink_backward")
def _shrink_backward(b: IrBuilder, grad: Traced, x: Traced, limit: OpInput) -> ir.Node:
    return b.op("where", b.op("le", b.inner_op("abs", x), b.fitted(limit)), 0.0, grad)


rule(ARITHMETIC, "hardshrink")(lambda b, x, limit=0.5: _shrink_backward(b, x, x, limit))


def _beyond(b: IrBuilder, x: OpInput, limit: OpInput) -> ir.Node:
    """Adds a test between two branches that meet at `limit`, so that it is no discontinuity."""
    return ir.inner(b.op("gt", x, limit))


def _is_linear(b: IrBuilder, x: OpInput, limit: OpInput) -> ir.Node:
    """From a limit of 8 up, the branches of softplus are closer than 16 bits can tell."""
    return _beyond(b, x, limit) if examples(limit) >= 8 else b.op("gt", x, limit)


@rule(ARITHMETIC, "softplus")
def _softplus(b: IrBuilder, x: Traced, beta: OpInput = 1, limit: OpInput = 20) -> ir.Node:
    scaled = b.scaled(x, beta)
    soft = ir.inner(b.inner_op("log1p", b.inner_op("exp", scaled)))
    return b.op("where", _is_linear(b, scaled, limit), x, soft if beta == 1 else b.inner_op("truediv", soft, beta))


@rule(ARITHMETIC, "softplus_backward")
def _softplus_backward(b: IrBuilder, grad: Traced, x: Traced, beta: OpInput, limit: OpInput) -> ir.Node:
    scaled = b.scaled(x, beta)
    return b.op("where", _is_linear(b, scaled, limit), grad, b.inner_op("mul", grad, b.inner_op("sigmoid", scaled)))


@rule(ARITHMETIC, "elu")
def _elu(b: IrBuilder, x: Traced, alpha: OpInput = 1, scale: OpInput = 1, input_scale: OpInput = 1) -> ir.Node:
    negative = b.scaled(b.inner_op("expm1", b.scaled(x, input_scale)), alpha)
    return b.op("where", _beyond(b, x, 0.0), b.scaled(x, scale), b.scaled(negative, scale))


@rule(ARITHMETIC, "celu")
def _celu(b: IrBuilder, x: Traced, alpha: OpInput = 1) -> ir.Node:
    negative = b.scaled(b.inner_op("expm1", x if alpha == 1 else b.inner_op("truediv", x, alpha)), alpha)
    return b.op("where", _beyond(b, x, 0.0), x, negative)


@rule(ARITHMETIC, "elu_backward")
def _elu_backward(
    b: IrBuilder, grad: Traced, alpha: OpInput, scale: OpInput, input_scale: OpInput, is_result: bool, x: Traced
) -> ir.Node:
    if is_result:
        slope: OpInput = b.inner_op("add", x, b.scaled(alpha, scale))
    else:
        slope = b.scaled(b.scaled(b.inner_op("exp", b.scaled(x, input_scale)), alpha), scale)
    return b.op(
        "where", b.op("le", x, 0.0), b.inner_op("mul", b.scaled(grad, input_scale), slope), b.scaled(grad, scale)
    )


# Comparisons and choices


def _comparison(name: str) -> OpRule:
    def compare(b: IrBuilder, x: Traced, y: OpInput) -> ir.Node | None:
        """Eager compares in the operands' common dtype. Integers stay with it, since fp32 does not hold them all."""
        common = data_type(torch.result_type(*examples((x, y))))
        if not common.value.is_floating_point and common is not DataType.Bool:
            return None
        return b.op(name, b.rounded(x, common), b.rounded(y, common))

    return compare


def _bitwise(name: str) -> OpRule:
    return lambda b, *args: b.op(name, *args) if b.dtype is DataType.Bool else None


for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    rule(LOGIC, f"{_name}.Tensor {_name}.Scalar")(_comparison(_name))
rule(LOGIC, "logical_and bitwise_and.Tensor bitwise_and.Scalar mul.Tensor")(_bitwise("logical_and"))
rule(LOGIC, "logical_or bitwise_or.Tensor bitwise_or.Scalar")(_bitwise("logical_or"))
rule(LOGIC, "bitwise_not")(_bitwise("logical_not"))
rule(LOGIC, "isnan")(lambda b, x: b.op("ne", x, x))


@rule(LOGIC, "logical_xor bitwise_xor.Tensor bitwise_xor.Scalar")
def _xor(b: IrBuilder, x: Traced, y: Traced) -> ir.Node:
    return b.op("ne", b.op("logical_not", x), b.op("logical_not", y))


@rule(LOGIC, "where.self")
def _where(b: IrBuilder, condition: Traced, x: Traced, y: Traced) -> ir.Node:
    return b.op("where", condition, x, y)


@rule(LOGIC, "masked_fill.Scalar masked_fill.Tensor")
def _masked_fill(b: IrBuilder, x: Traced, mask: Traced, value: OpInput) -> ir.Node:
    return b.op("where", mask, b.fitted(value), x)
