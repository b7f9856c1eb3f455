"""Expressions of the kernel IR. Python's operators build them, folding what is known.

Integers are unsigned. `evaluator` gives an expression's value on Python integers or NumPy arrays.
"""

import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

Type = Literal["u16", "u32", "u64", "float", "bool", "char*", "TensorMap"]
Bindings = Mapping["Var", Any]

OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.floordiv,
    "%": operator.mod,
    "&": operator.and_,
    "|": operator.or_,
    "^": operator.xor,
    "<<": operator.lshift,
    ">>": operator.rshift,
    "<": operator.lt,
    ">": operator.gt,
    "==": operator.eq,
    "!=": operator.ne,
    "&&": operator.and_,
    "||": operator.or_,
}
COMPARISONS = ("<", ">", "==", "!=")
_RANKED_TYPES: tuple[Type, ...] = ("char*", "float", "u64", "u32")


def _forward(op: str) -> Callable[["Expr", "ExprLike"], "Expr"]:
    return lambda self, other: binary(op, self, other)


def _reflected(op: str) -> Callable[["Expr", "ExprLike"], "Expr"]:
    return lambda self, other: binary(op, other, self)


class Expr:
    type: Type
    bound: int | None = None  # an exclusive upper bound on an integer's value, if one is known

    __add__, __radd__ = _forward("+"), _reflected("+")
    __sub__, __rsub__ = _forward("-"), _reflected("-")
    __mul__, __rmul__ = _forward("*"), _reflected("*")
    __lshift__, __rlshift__ = _forward("<<"), _reflected("<<")
    __floordiv__, __rfloordiv__ = _forward("/"), _reflected("/")
    __mod__, __rshift__ = _forward("%"), _forward(">>")
    __and__, __or__, __xor__ = _forward("&"), _forward("|"), _forward("^")
    __lt__, __gt__, equals, differs = _forward("<"), _forward(">"), _forward("=="), _forward("!=")

    def __bool__(self) -> bool:
        raise TypeError("an IR expression has no truth value while the kernel is being built")

    @property
    def children(self) -> tuple["Expr", ...]:
        return ()

    def walk(self) -> Iterator["Expr"]:
        for child in self.children:
            yield from child.walk()
        yield self

    @cached_property
    def evaluator(self) -> Callable[[Bindings], Any]:
        return self._evaluator()

    def _evaluator(self) -> Callable[[Bindings], Any]:
        raise NotImplementedError


ExprLike = Expr | int | float


@dataclass(eq=False)
class Const(Expr):
    value: Any
    type: Type

    def __post_init__(self) -> None:
        if self.type == "float":
            with np.errstate(over="ignore"):
                self.value = np.float32(self.value)
        elif self.type == "u32":
            self.bound = self.value + 1

    def _evaluator(self) -> Callable[[Bindings], Any]:
        # NumPy carries integers as int64, so the top bit of a u64 is kept as the sign.
        value = self.value - (1 << 64) if self.type == "u64" and self.value >> 63 else self.value
        return lambda values: value


@dataclass(eq=False)
class Named(Const):
    """A named constant is an integer that is printed by its name, and folds like any other."""

    name: str
    note: str


@dataclass(eq=False)
class Var(Expr):
    name: str
    type: Type = "u32"
    bound: int | None = None

    def _evaluator(self) -> Callable[[Bindings], Any]:
        return operator.itemgetter(self)


@dataclass(eq=False)
class Registers(Var):
    """A per-thread register array. Every index must be constant once the loops are unrolled."""

    size: int = 1

    def __getitem__(self, index: ExprLike) -> "Element":
        return Element(self, lift(index), self.type)


@dataclass(eq=False)
class Element(Expr):
    array: Registers
    index: Expr
    type: Type

    @property
    def children(self) -> tuple[Expr, ...]:
        return self.array, self.index

    def _evaluator(self) -> Callable[[Bindings], Any]:
        array, index = self.array, self.index.evaluator
        return lambda values: values[array][index(values)]


@dataclass(eq=False)
class Binary(Expr):
    op: str
    left: Expr
    right: Expr
    type: Type
    bound: int | None = None

    @property
    def children(self) -> tuple[Expr, ...]:
        return self.left, self.right

    def _evaluator(self) -> Callable[[Bindings], Any]:
        function, left, right = OPERATORS[self.op], self.left.evaluator, self.right.evaluator
        if isinstance(self.right, Const):
            number = right({})
            return lambda values: function(left(values), number)
        return lambda values: function(left(values), right(values))


@dataclass(eq=False)
class Callee:
    name: str
    params: tuple[Var, ...]
    type: Type

    def __call__(self, *args: ExprLike) -> Expr:
        lifted = (lift(arg, param.type) for arg, param in zip(args, self.params, strict=True))
        return Call(self, tuple(lifted), self.type)


@dataclass(eq=False)
class Primitive(Callee):
    """A pure function of the hardware, spelled as a C expression or as PTX over `$result` and its params' names."""

    meaning: Callable[..., Any]  # the same function in NumPy, with lanes along the last axis
    c: str = ""
    ptx: str = ""
    cost: int = 1  # in instruction issue slots
    implicit: tuple[Var, ...] = ()  # special registers that `meaning` takes after the arguments


@dataclass(eq=False)
class Function(Callee):
    """A pure function written in the IR."""

    lets: tuple[tuple[Var, Expr], ...]
    result: Expr
    note: str = ""  # a comment that is printed above the function

    def meaning(self, *args: Any) -> Any:
        values = dict(zip(self.params, args, strict=True))
        for var, value in self.lets:
            values[var] = value.evaluator(values)
        return self.result.evaluator(values)

    def walk(self) -> list[Expr]:
        return [node for value in (*(value for _, value in self.lets), self.result) for node in value.walk()]


@dataclass(eq=False)
class Call(Expr):
    callee: Callee
    args: tuple[Expr, ...]
    type: Type

    @property
    def children(self) -> tuple[Expr, ...]:
        return self.args + (self.callee.implicit if isinstance(self.callee, Primitive) else ())

    def _evaluator(self) -> Callable[[Bindings], Any]:
        assert isinstance(self.callee, Primitive | Function)
        meaning, args = self.callee.meaning, [child.evaluator for child in self.children]
        return lambda values: meaning(*[arg(values) for arg in args])


THREAD = Var("threadIdx.x")
BLOCK = Var("blockIdx.x")
GRID = Var("gridDim.x")
SMEM = Var("smem")  # the address of the CTA's shared memory, a multiple of 1024


def lift(value: ExprLike, like: Type = "u32") -> Expr:
    if isinstance(value, Expr):
        return value
    if isinstance(value, float) or like == "float":
        return Const(value, "float")
    return Const(value, "bool" if isinstance(value, bool) else "u64" if value >> 32 else "u32")


def named(name: str, value: int, note: str) -> Named:
    """It is for a kernel's body. What the host computes is printed without these names."""
    return Named(value, "u32", name, note)


def constant(value: Expr) -> Any:
    """Returns the value of an integer or boolean constant, and None for any other expression."""
    return value.value if isinstance(value, Const) and value.type != "float" else None


def binary(op: str, first: ExprLike, second: ExprLike) -> Expr:
    left = lift(first, second.type if isinstance(second, Expr) else "u32")
    right = lift(second, left.type)
    if left.type == right.type == "bool" and op in "&|":
        for known, other in ((left, right), (right, left)):
            if constant(known) is not None:
                return other if constant(known) == (op == "&") else known
        return Binary(op * 2, left, right, "bool")
    result: Type = "bool" if op in COMPARISONS else next(t for t in _RANKED_TYPES if t in (left.type, right.type))
    if "float" in (left.type, right.type):
        return Binary(op, left, right, result)
    folded = _fold(op, left, right)
    return Binary(op, left, right, result, _bound(op, left, right)) if folded is None else folded


def _fold(op: str, left: Expr, right: Expr) -> Expr | None:
    a, b = constant(left), constant(right)
    if a is not None and b is not None:
        return lift(OPERATORS[op](a, b))
    if a is not None and op in "+*":
        return binary(op, right, left)
    if (b == 0 and op in ("+", "-", "|", "^", "<<", ">>")) or (b == 1 and op in "*/"):
        return left
    if (b == 0 and op in "*&") or (b == 1 and op == "%") or (a == 0 and op in "/%"):
        return lift(0)
    if b is not None and left.bound is not None and left.bound <= b and op in ("/", "%", "<"):
        return {"/": lift(0), "%": left, "<": lift(True)}[op]
    if b is not None and isinstance(left, Binary) and (inner := constant(left.right)) is not None:
        if op == left.op and op in "+*/":
            return binary(op, left.left, inner + b if op == "+" else inner * b)
        if (op, left.op) == ("*", "+"):
            return left.left * b + inner * b
        if (op, left.op) == ("-", "+") and inner >= b:
            return left.left + (inner - b)
        if left.op == "*" and op in "/%" and inner % b == 0:
            return left.left * (inner // b) if op == "/" else lift(0)
        if left.op == "*" and op in "/%" and b % inner == 0:
            return left.left // (b // inner) if op == "/" else left.left % (b // inner) * inner
    return None


def _bound(op: str, left: Expr, right: Expr) -> int | None:
    if op == "%" and right.bound is not None:
        return right.bound - 1
    if left.bound is None or right.bound is None:
        return None
    if op in "+*" or (op == "/" and constant(right) is not None):
        return OPERATORS[op](left.bound - 1, right.bound - 1) + 1
    return None


def product(factors: Iterable[ExprLike]) -> Expr:
    return lift(math.prod(factors))


def ceil_div(value: Any, divisor: int) -> Any:
    """Divides and rounds up. `value` may be an integer or an expression."""
    return (value + (divisor - 1)) // divisor


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple
