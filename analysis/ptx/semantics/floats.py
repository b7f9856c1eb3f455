"""Floating-point arithmetic and conversions. An approximate instruction gives the nearest value to the exact one."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from matweld.analysis.ptx.operands import bits_of
from matweld.analysis.ptx.semantics.decoding import Decoding, Run, dtype_of, means
from matweld.analysis.ptx.values import STORAGE
from matweld.analysis.simulator.semantics.mma_sync import E2M1
from matweld.analysis.simulator.semantics.operands import float_table

MODIFIERS = "rn rz rm rp approx full ftz sat relu NaN"
_ROUNDINGS: dict[str, Callable[[Any], Any]] = {
    "rn": np.rint,
    "rz": np.trunc,
    "rm": np.floor,
    "rp": np.ceil,
    "rna": lambda x: np.trunc(x + np.copysign(0.5, x)),
}
# The bits after the point, the lowest exponent of a normal number, and the largest number.
_FORMATS = {
    "f32": (23, -126, float(np.finfo(np.float32).max)),
    "tf32": (10, -126, (2 - 2**-10) * 2.0**127),
    "bf16": (7, -126, (2 - 2**-7) * 2.0**127),
    "f16": (10, -14, 65504.0),
    "e4m3": (3, -6, 448.0),
    "e5m2": (2, -14, 57344.0),
    "e2m1": (1, 0, 6.0),
}


def is_float(kind: str) -> bool:
    return kind[0] in "fte" or kind.startswith("bf")


def _table(kind: str) -> Any:
    return E2M1 if kind == "e2m1" else float_table(kind)


def decoded(kind: str, stored: Any) -> Any:
    """Returns the values of a type's NumPy form."""
    if kind == "tf32":
        return (stored.view(np.uint32) & 0xFFFFE000).view(np.float32)
    return stored if stored.dtype.kind == "f" else _table(kind).take(stored)


def encoded(kind: str, values: Any, rounding: str = "rn", saturates: bool = False) -> Any:
    """Rounds values, and returns them in a type's NumPy form."""
    if kind == "f64" or (kind in ("f32", "f16") and rounding == "rn" and not saturates):
        return values.astype(dtype_of(kind))
    (bits, lowest, largest), values = _FORMATS[kind], values.astype(np.float64)
    unit = np.maximum(np.frexp(values)[1] - 1, lowest) - bits
    rounded = np.ldexp(_ROUNDINGS[rounding](np.ldexp(values, -unit)), unit)
    stays_finite = (
        np.isfinite(values) & {"rz": True, "rm": values > 0, "rp": values < 0}.get(rounding, False) | saturates
    )
    rounded = np.where(abs(rounded) > largest, np.copysign(np.where(stays_finite, largest, np.inf), values), rounded)
    if kind[0] == "e":
        table = _table(kind)
        half = len(table) // 2
        codes = np.searchsorted(table[:half], abs(rounded)) + half * np.signbit(rounded)
        return np.where(np.isnan(rounded), half - 1, codes).astype(np.uint8)
    if kind == "bf16":
        return np.where(np.isnan(rounded), 0x7FFF, rounded.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)
    return rounded.astype(np.float16 if kind == "f16" else np.float32).view(dtype_of(kind))


def _halves(kind: str, packed: Any) -> list[Any]:
    """Splits a packed pair, the low half first."""
    bits = bits_of(kind)
    halves = [(packed >> shift & (1 << bits) - 1).astype(STORAGE[max(8, bits)]) for shift in (0, bits)]
    return [half.view(np.float16 if bits == 16 else np.float32) if kind in ("f16", "f32") else half for half in halves]


def _packed(kind: str, low: Any, high: Any) -> Any:
    bits = bits_of(kind)
    low, high = (half.view(STORAGE[max(8, bits)]).astype(STORAGE[2 * bits]) for half in (low, high))
    return high << bits | low


def by_element(kind: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """Lets a function of one element serve a packed pair too."""
    single = kind.removesuffix("x2")
    if single == kind:
        return function
    return lambda *pairs: _packed(single, *map(function, *(_halves(single, pair) for pair in pairs)))


def _finishing(x: Decoding, kind: str) -> Callable[[Any], Any]:
    rounding, relu, sat = x.one_of(*_ROUNDINGS) or "rn", x.has("relu"), x.has("sat")
    flushes, saturates = x.has("ftz") and kind == "f32", x.has("satfinite")

    def finish(values: Any) -> Any:
        values = np.fmin(np.fmax(values, 0), 1) if sat else np.maximum(values, 0) if relu else values
        stored = encoded(kind, values, rounding, saturates)
        return stored * (abs(stored) >= np.float32(2.0**-126)) if flushes else stored

    return finish


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "mad": lambda a, b, c: a * b + c,
    "fma": lambda a, b, c: a * b + c,
    "abs": np.abs,
    "neg": operator.neg,
    "min": lambda *values: functools.reduce(np.fmin, values),
    "max": lambda *values: functools.reduce(np.fmax, values),
    "copysign": lambda sign, size: np.copysign(size, sign),
    "rcp": lambda a: 1 / a,
    "sqrt": np.sqrt,
    "rsqrt": lambda a: 1 / np.sqrt(a),
    "sin": np.sin,
    "cos": np.cos,
    "lg2": np.log2,
    "ex2": np.exp2,
    "tanh": np.tanh,
}


@means("fma", "copysign", "rcp", "sqrt", "rsqrt", "sin", "cos", "lg2", "ex2", "tanh", modifiers=MODIFIERS)
def arithmetic(x: Decoding) -> Run:
    """It computes in a wider type, and rounds once."""
    (kind,), function = x.types, _FUNCTIONS[x.opcode]
    single = kind.removesuffix("x2")
    if single == "f64" and x.has("rz", "rm", "rp"):
        return x.opaque()
    if x.has("NaN"):
        function = np.minimum if x.opcode == "min" else np.maximum
    wide = np.longdouble if single == "f64" and x.opcode in ("fma", "mad") else np.float64
    finish, x.work = _finishing(x, single), 2

    def rounded(*operands: Any) -> Any:
        return finish(function(*(decoded(single, operand).astype(wide) for operand in operands)))

    return x.pure(by_element(kind, rounded), *[kind] * (len(x.operands) - 1))


@means("testp", modifiers="finite infinite number notanumber normal subnormal")
def _classify(x: Decoding) -> Run:
    tiny = np.finfo(dtype_of(x.types[0])).tiny
    tests: dict[str, Callable[[Any], Any]] = {
        "finite": np.isfinite,
        "infinite": np.isinf,
        "number": lambda a: a == a,
        "notanumber": np.isnan,
        "normal": lambda a: np.isfinite(a) & ((abs(a) >= tiny) | (a == 0)),
        "subnormal": lambda a: (abs(a) < tiny) & (a != 0),
    }
    return x.pure(tests[x.one_of(*tests)], *x.types)


def _to_integer(values: Any, dtype: Any) -> Any:
    limits, values = np.iinfo(dtype), np.nan_to_num(values.astype(np.float64))
    inside = np.clip(values, limits.min, np.nextafter(float(limits.max + 1), 0)).astype(dtype)
    return np.where(values >= limits.max + 1.0, dtype.type(limits.max), inside)


@means("cvt", modifiers="rn rz rm rp rna rni rzi rmi rpi ftz sat satfinite relu")
def _convert(x: Decoding) -> Run:
    to, origin = x.types
    whole = _ROUNDINGS.get(x.one_of("rni", "rzi", "rmi", "rpi")[:2], lambda values: values)
    if not is_float(to):
        dtype = dtype_of(to)
        if is_float(origin):
            return x.pure(lambda a: _to_integer(whole(decoded(origin, a)), dtype), origin)
        if x.has("sat"):
            return x.pure(lambda a: _to_integer(a, dtype), origin)
        return x.pure(lambda a: a.astype(dtype), origin)
    single, source = to.removesuffix("x2"), origin.removesuffix("x2")
    finish, x.work = _finishing(x, single), 1 if single in ("f32", "f64") else 8

    def convert(a: Any) -> Any:
        return finish(whole(decoded(source, a) if is_float(source) else a.astype(np.float64)))

    if single == to:
        return x.pure(convert, origin)
    if source == origin:
        return x.pure(lambda high, low: _packed(single, convert(low), convert(high)), origin, origin)
    return x.pure(lambda pair: _packed(single, *map(convert, _halves(source, pair))), origin)
