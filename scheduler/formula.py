"""A fusion's formula as kernel IR, for one element."""

import itertools
from collections.abc import Sequence

from matweld.codegen.builder import Builder
from matweld.codegen.expr import Element, Expr, lift
from matweld.codegen.primitives import Maths, apply, pack, unpack
from matweld.fusion.dtypes import DataType
from matweld.fusion.formula import Accumulator, Apply, Formula, Literal, Read, Round, Scalar, Term, operands_of


def compute(
    code: Builder, maths: Formula, totals: Sequence[Expr], reads: Sequence[Expr], scalars: Sequence[Expr]
) -> list[Expr]:
    """Gives the formula's results. `totals` are its accumulators."""
    values: list[Expr] = []
    uses, names = maths.uses, (f"t{number}" for number in itertools.count())
    for position, term in enumerate(maths.terms):
        match term:
            case Accumulator(index) if len(totals) > 1 or uses[position] > 1 or not isinstance(totals[0], Element):
                value = code.let(f"total{index}" if len(totals) > 1 else "total", totals[index])
            case Accumulator():
                value = totals[0]
            case Read(index):
                value = reads[index]
            case Scalar(index):
                value = scalars[index]
            case _:
                value = term_value(term, [values[arg] for arg in operands_of(term)])
        is_only_result = maths.results == (position,)
        values.append(code.let(next(names), value) if isinstance(term, Apply | Round) and not is_only_result else value)
    return [values[result] for result in maths.results]


def term_value(term: Term, operands: Sequence[Expr]) -> Expr:
    """The value of a literal, an op or a rounding."""
    match term:
        case Literal():
            return lift(term.value)
        case Apply(op):
            return apply(op, *operands)
        case Round(DataType.Bool):
            return Maths.select(operands[0].equals(0.0), 0.0, 1.0)
        case Round(dtype):
            return unpack(dtype, pack(dtype, operands[0]))
    raise TypeError(f"{term} depends on more than its operands' values in one element")
