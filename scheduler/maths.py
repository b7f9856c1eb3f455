"""A formula as kernel IR, and elements on their way between floats and words of memory."""

import itertools
from collections.abc import Sequence

from matweld.codegen.builder import Builder
from matweld.codegen.expr import Element, Expr, lift
from matweld.codegen.primitives import Maths, apply, as_bits, as_float, choose, pack, permute, unpack
from matweld.fusion.dtypes import DataType
from matweld.fusion.formula import Apply, Argument, Formula, Literal, Read, Round, Total

WHOLE_NUMBERS = 0x4B000000  # the bits of 2^23, from where floats count in steps of one


def compute(
    code: Builder, maths: Formula, totals: Sequence[Expr], reads: Sequence[Expr], scalars: Sequence[Expr]
) -> list[Expr]:
    """The results for one element."""
    values: list[Expr] = []
    uses, names = maths.uses, (f"t{number}" for number in itertools.count())
    for position, term in enumerate(maths.terms):
        match term:
            case Total(index) if len(totals) > 1 or uses[position] > 1 or not isinstance(totals[0], Element):
                value = code.let("total" + str(index) * (len(totals) > 1), totals[index])
            case Total():
                value = totals[0]
            case Read(index):
                value = reads[index]
            case Argument(index):
                value = scalars[index]
            case Literal():
                value = lift(term.value)
            case Apply(op, args):
                value = apply(op, *(values[arg] for arg in args))
            case Round(DataType.Bool, arg):
                value = Maths.select(values[arg].equals(0.0), 0.0, 1.0)
            case Round(dtype, arg):
                value = unpack(dtype, pack(dtype, values[arg]))
        is_only_result = maths.results == (position,)
        values.append(code.let(next(names), value) if isinstance(term, Apply | Round) and not is_only_result else value)
    return [values[result] for result in maths.results]


def element(dtype: DataType, word: Expr, position: int = 0) -> Expr:
    """The float value of the element at `position` in a word."""
    if dtype.itemsize > 1:
        return unpack(dtype, word, position)
    bias = 128 * (dtype is DataType.Char)
    return as_float(permute(word ^ bias * 0x01010101, WHOLE_NUMBERS, 0x7650 + position)) - float(2**23 + bias)


def words_of(dtype: DataType, *values: Expr) -> list[Expr]:
    """Neighbouring elements, rounded to `dtype`. Only floats may fill more than a word."""
    if dtype is DataType.Float:
        return [as_bits(value) for value in values]
    if dtype is DataType.Bool:
        return [sum((choose(value.equals(0.0), 0, 1 << 8 * i) for i, value in enumerate(values)), lift(0))]
    return [pack(dtype, *values)]
