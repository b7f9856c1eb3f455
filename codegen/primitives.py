"""The pure functions that expressions may call, each with its device spelling and its meaning in NumPy."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from matweld.codegen.expr import THREAD, Binary, Call, Expr, ExprLike, Function, Primitive, Type, Var
from matweld.fusion.dtypes import E4M3_MAX, DataType
from matweld.fusion.pointwise import PointwiseOp


def _primitive(name: str, result: Type, meaning: Callable[..., Any], params: str, **spelling: Any) -> Primitive:
    declared = (param.split() for param in params.split(", ") if param)
    return Primitive(name, tuple(Var(var, kind) for kind, var in declared), result, meaning, **spelling)  # type: ignore[arg-type]


def _math(name: str, meaning: Callable[..., Any], params: str = "float x", **spelling: Any) -> Primitive:
    return _primitive(name, "float", meaning, params, **spelling)


def float_bits(x: Any) -> Any:
    return np.asarray(x, np.float32).view(np.uint32).astype(np.int64)


def bits_float(bits: Any) -> Any:
    return np.asarray(bits).astype(np.uint32).view(np.float32)


def _bf16_bits(x: Any) -> Any:
    bits = float_bits(x)
    return np.where(np.isnan(x), 0x7FFF, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)


def _f16_bits(x: Any) -> Any:
    return np.asarray(x).astype(np.float16).view(np.uint16).astype(np.int64)


def _bits_f16(bits: Any) -> Any:
    return np.asarray(bits).astype(np.uint16).view(np.float16).astype(np.float32)


def _e4m3_bits(x: Any) -> Any:
    """The conversion saturates."""
    clamped = torch.tensor(np.clip(x, -E4M3_MAX, E4M3_MAX))
    return clamped.to(torch.float8_e4m3fn).view(torch.uint8).numpy().astype(np.int64)


def _e4m3_halves(pair: Any) -> Any:
    table = _f16_bits(torch.arange(256, device="cpu").byte().view(torch.float8_e4m3fn).float().numpy())
    return table[pair & 0xFF] | table[pair >> 8 & 0xFF] << 16


def _permuted(a: Any, b: Any, picks: Any) -> Any:
    """Each hexadecimal digit of `picks` names a byte: 0 to 3 of `a`, or 4 to 7 of `b`."""
    digits = (picks >> 4 * place for place in range(4))
    return sum((np.where(pick & 4, b, a) >> pick % 4 * 8 & 0xFF) << 8 * place for place, pick in enumerate(digits))


def _fused(x: Any, y: Any, z: Any) -> Any:
    return (np.float64(x) * y + z).astype(np.float32)


def _tf32_bits(bits: Any) -> Any:
    """Rounds to nearest, with ties away from zero."""
    return np.where(np.isnan(bits_float(bits)), 0x7FFFFFFF, bits + 0x1000) & 0xFFFFE000


def _flushed(x: Any) -> Any:
    return np.where(np.abs(x) < np.finfo(np.float32).tiny, x * np.float32(0), x)


def _word(x: Any) -> Any:
    return x & 0xFFFFFFFF


def _funnel(high: Any, low: Any, by: Any) -> Any:
    return _word(high << by % 32 | low >> 32 - by % 32)


def _in_torch(function: Callable[[torch.Tensor], torch.Tensor]) -> Callable[[Any], Any]:
    """Wraps a PyTorch function that NumPy lacks."""
    return lambda x: function(torch.tensor(x, device="cpu")).numpy()


def _shuffled(x: Any, at: Any) -> Any:
    values, lanes = np.broadcast_arrays(x, at)
    return np.take_along_axis(values, lanes, -1)


minimum = _primitive("min", "u32", np.minimum, "u32 a, u32 b", c="min($a, $b)")
maximum = _primitive("max", "u32", np.maximum, "u32 a, u32 b", c="max($a, $b)")
widen = _primitive("widen", "u64", lambda x: x, "u32 x", c="u64($x)")
choose = _primitive("choose", "u32", np.where, "bool p, u32 a, u32 b", c="($p ? $a : $b)")
uniform = _primitive("uniform", "u32", lambda x: x[..., :1], "u32 x", c="__shfl_sync(~0u, $x, 0)")
shuffle = _primitive("shuffle", "float", _shuffled, "float x, u32 at", c="__shfl_sync(~0u, $x, $at)")
shuffle_word = _primitive("shuffle_word", "u32", _shuffled, "u32 x, u32 at", c="__shfl_sync(~0u, $x, $at)")
elect_one = _primitive(
    "elect_one",
    "bool",
    lambda thread: thread % 32 == 0,
    "",
    ptx="{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 $result, 1, 0, p; }",
    implicit=(THREAD,),
)
in_cta = _primitive(
    "in_cta",
    "u32",
    lambda address, rank: address & 0xFFFFFF | rank << 24,
    "u32 address, u32 rank",
    ptx="mapa.shared::cluster.u32 $result, $address, $rank;",
)
as_bits = _primitive("as_bits", "u32", float_bits, "float x", c="__float_as_uint($x)")
as_float = _math("as_float", bits_float, "u32 bits", c="__uint_as_float($bits)")
permute = _primitive("permute", "u32", _permuted, "u32 a, u32 b, u32 picks", c="__byte_perm($a, $b, $picks)")
fma = _math("fma", _fused, "float x, float y, float z", c="__fmaf_rn($x, $y, $z)")
to_tf32 = _primitive(
    "to_tf32", "u32", _tf32_bits, "u32 bits", ptx="{ .reg .f32 x; mov.b32 x, $bits; cvt.rna.tf32.f32 $result, x; }"
)

_PACK = {
    dtype: _primitive(
        f"pack_{kind}",
        "u32",
        lambda low, high, bits=bits: bits(low) | bits(high) << 16,
        "float low, float high",
        ptx=f"cvt.rn.{kind}x2.f32 $result, $high, $low;",
    )
    for dtype, kind, bits in ((DataType.Half, "f16", _f16_bits), (DataType.BFloat16, "bf16", _bf16_bits))
}
_PACK[DataType.Float8_e4m3fn] = _primitive(
    "pack_e4m3",
    "u32",
    lambda low, high: _e4m3_bits(low) | _e4m3_bits(high) << 8,
    "float low, float high",
    ptx="{ .reg .b16 pair; cvt.rn.satfinite.e4m3x2.f32 pair, $high, $low; cvt.u32.u16 $result, pair; }",
)
e4m3_to_halves = _primitive(
    "e4m3_to_halves", "u32", _e4m3_halves, "u16 pair", ptx="cvt.rn.f16x2.e4m3x2 $result, $pair;"
)
_f16_to_float = _math("f16_to_float", _bits_f16, "u16 bits", ptx="cvt.f32.f16 $result, $bits;")
# ptxas 13.0 joins lone conversions to Half into pairs, and may then read an accumulator before the wait for its wgmma.
# Adding -0 changes no value, and ptxas does keep that behind the wait.
_float_to_f16 = _primitive(
    "float_to_f16",
    "u32",
    _f16_bits,
    "float x",
    ptx="{ .reg .f32 same; add.rn.f32 same, $x, 0f80000000; cvt.rn.f16x2.f32 $result, 0f00000000, same; }",
)


def select(condition: Any, one: Any, other: Any) -> Any:
    """Like `least`, it takes numbers or expressions, and so serves both a plan and its launch."""
    return choose(condition, one, other) if isinstance(condition, Expr) else one if condition else other


def least(one: Any, other: Any) -> Any:
    return minimum(one, other) if isinstance(one, Expr) or isinstance(other, Expr) else min(one, other)


def pack(dtype: DataType, low: ExprLike, high: ExprLike | None = None) -> Expr:
    """Rounds one or two floats to `dtype`, and packs them into one word from its low end."""
    if high is None and dtype is DataType.Half:
        return _float_to_f16(low)
    return _PACK[dtype](low, 0.0 if high is None else high)


def unpack(dtype: DataType, word: Expr, position: int = 0) -> Expr:
    """Returns the element at `position` in a word as a float."""
    if dtype is DataType.Float:
        return as_float(word)
    if dtype is DataType.Half:
        return _f16_to_float(word >> 16 * position)
    return as_float(word & 0xFFFF0000 if position else word << 16)


class Maths:
    """The device functions that a pointwise op may use. None compiles to a call, which would serialize wgmma."""

    abs = _math("abs", np.abs, c="fabsf($x)", cost=0)
    select = _math("select", np.where, "bool p, float a, float b", c="($p ? $a : $b)")
    max = _math("max_nan", np.maximum, "float x, float y", ptx="max.NaN.f32 $result, $x, $y;")
    min = _math("min_nan", np.minimum, "float x, float y", ptx="min.NaN.f32 $result, $x, $y;")
    floor = _math("round_down", np.floor, c="floorf($x)", cost=4)
    ceil = _math("round_up", np.ceil, c="ceilf($x)", cost=4)
    round = _math("round_even", np.rint, c="rintf($x)", cost=4)
    trunc = _math("round_to_zero", np.trunc, c="truncf($x)", cost=4)
    ex2 = _math("ex2", lambda x: _flushed(np.exp2(x)), ptx="ex2.approx.ftz.f32 $result, $x;", cost=4)
    rcp = _math("rcp", lambda x: _flushed(1 / _flushed(x)), ptx="rcp.approx.ftz.f32 $result, $x;", cost=4)
    divide = _math("divide", np.divide, "float x, float y", ptx="div.full.f32 $result, $x, $y;", cost=12)
    sqrt = _math("square_root", np.sqrt, ptx="sqrt.approx.f32 $result, $x;", cost=7)
    rsqrt = _math("inverse_root", lambda x: 1 / np.sqrt(x), ptx="rsqrt.approx.f32 $result, $x;", cost=7)
    exp = _math("exp", np.exp, c="expf($x)", cost=12)
    log = _math("log", np.log, c="logf($x)", cost=25)
    log1p = _math("log1p", np.log1p, c="log1pf($x)", cost=30)
    log10 = _math("log10", np.log10, c="log10f($x)", cost=26)
    erf = _math("erf", _in_torch(torch.erf), c="erff($x)", cost=30)
    erfinv = _math("erfinv", _in_torch(torch.erfinv), c="erfinvf($x)", cost=30)
    pow = _math("pow", np.power, "float x, float y", c="powf($x, $y)", cost=80)
    acos = _math("acos", np.arccos, c="acosf($x)", cost=27)
    atan = _math("atan", np.arctan, c="atanf($x)", cost=20)
    sinh = _math("sinh", np.sinh, c="sinhf($x)", cost=28)
    cosh = _math("cosh", np.cosh, c="coshf($x)", cost=20)
    asinh = _math("asinh", np.arcsinh, c="asinhf($x)", cost=45)
    acosh = _math("acosh", np.arccosh, c="acoshf($x)", cost=45)
    atanh = _math("atanh", np.arctanh, c="atanhf($x)", cost=40)
    fmod = _math("fmod", np.fmod, "float x, float y", c="fmodf($x, $y)", cost=50)
    fmax = _math("fmax", np.fmax, "float x, float y", c="fmaxf($x, $y)")
    fmin = _math("fmin", np.fmin, "float x, float y", c="fminf($x, $y)")
    copysign = _math("copysign", np.copysign, "float x, float y", c="copysignf($x, $y)")
    mul_rn = _math("mul_rn", np.multiply, "float x, float y", c="__fmul_rn($x, $y)")  # never contracted into an FMA
    fma = fma

    # These take 32-bit words. The simulator's words do not wrap, so an expression must ignore bits 32 and up.
    as_bits, as_float, choose, widen = as_bits, as_float, choose, widen
    narrow = _primitive("narrow", "u32", _word, "u64 x", c="u32($x)", cost=0)
    funnel = _primitive("funnel", "u32", _funnel, "u32 high, u32 low, u32 by", c="__funnelshift_l($low, $high, $by)")
    signed = _math("signed", lambda x: np.float32(_word(x + 2**31) - 2**31), "u32 x", c="float(int($x))", cost=2)

    def __init__(self) -> None:
        self.lets: list[tuple[Var, Expr]] = []

    def let(self, name: str, value: Expr) -> Var:
        self.lets.append((Var(name, value.type), value))
        return self.lets[-1][0]


@functools.cache
def device_function(op: PointwiseOp) -> Function:
    maths, params = Maths(), tuple(Var(name, "float") for name in "xyz"[: op.arity])
    result = op.device(maths, *params)
    is_taken = hasattr(math, op.name) or op.name == "signbit"  # by C's maths library
    return Function(f"{op.name}_f32" if is_taken else op.name, params, "float", tuple(maths.lets), result)


def apply(op: PointwiseOp, *args: Expr) -> Expr:
    return device_function(op)(*args) if is_called(op) else op.device(Maths(), *args)


def is_called(op: PointwiseOp) -> bool:
    """Whether a kernel applies the op through its device function. One operator or primitive is written inline."""
    function = device_function(op)
    return bool(function.lets) or any(child.children for child in function.result.children)


@functools.cache
def issue_slots(op: PointwiseOp) -> float:
    """Estimates the issue slots that an op takes per element. An operator counts 0.6, as most pairs become one FMA."""
    nodes = device_function(op).walk()
    calls = sum(node.callee.cost for node in nodes if isinstance(node, Call) and isinstance(node.callee, Primitive))
    return calls + 0.6 * sum(isinstance(node, Binary) for node in nodes)
