"""Expressions as C."""

import math
from string import Template

import numpy as np

from matweld.codegen.expr import COMPARISONS, Binary, Call, Const, Element, Expr, Named, Primitive, Var

_LEVELS = (("||",), ("&&",), ("|", "^", "&", "<<", ">>"), COMPARISONS, ("+", "-"), ("*", "/", "%"))
_PRECEDENCE = {op: level for level, ops in enumerate(_LEVELS) for op in ops}
_BITWISE, _COMPARISON = _PRECEDENCE["&"], _PRECEDENCE["<"]


def c_text(expr: Expr) -> str:
    match expr:
        case Var(name) | Named(name=name):
            return name
        case Const():
            return _literal(expr)
        case Element(array, index):
            return f"{array.name}[{c_text(index)}]"
        case Call(Primitive() as primitive, args) if primitive.c:
            return Template(primitive.c).substitute(
                {p.name: c_text(x) for p, x in zip(primitive.params, args, strict=True)}
            )
        case Call(callee, args):
            return f"{callee.name}({', '.join(map(c_text, args))})"
        case Binary("+", left, Const(value, "float")) if value < 0:
            return c_text(left - float(-value))
        case Binary(op, left, right):
            return f"{_operand(left, expr, False)} {op} {_operand(right, expr, True)}"
    raise TypeError(f"{type(expr).__name__} is not an expression")


def _operand(operand: Expr, parent: Binary, on_right: bool) -> str:
    text = c_text(operand)
    if not isinstance(operand, Binary):
        return text
    inner, outer = _PRECEDENCE[operand.op], _PRECEDENCE[parent.op]
    same_sum = operand.op == parent.op == "+" and operand.type == parent.type != "float"
    bare = inner > outer or (inner == outer != _COMPARISON and (not on_right or same_sum))
    return text if bare and _BITWISE not in (inner, outer) else f"({text})"


def _literal(const: Const) -> str:
    value = const.value
    if const.type == "float":
        return f"{value!s}f" if math.isfinite(value) else f"__uint_as_float({int(value.view(np.uint32)):#x})"
    if const.type == "bool":
        return str(value).lower()
    if const.type == "u64":
        return f"{value:#018x}ull"
    return f"{value:#x}" if value >> 31 or (value > 0xFF and value & value + 1 == 0) else str(value)
