"""A formula as kernel IR, and elements on their way between floats and words of memory."""

from collections.abc import Sequence

from matweld.codegen.builder import Builder
from matweld.codegen.expr import Expr, lift
from matweld.codegen.primitives import Maths, apply, as_bits, as_float, choose, pack, permute, unpack
from matweld.fusion.dtypes import DataType
from matweld.fusion.formula import Apply, Argument, Formula, Literal, Read, Round, Total

WHOLE_NUMBERS = 0x4B000000  # the bits of 2^23, from where floats count in steps of one


def compute(
    code: Builder, maths: Formula, totals: Sequence[Expr], reads: Sequence[Expr], scalars: Sequence[Expr]
) -> list[Expr]:
    """The results for one element."""
    values: list[Expr] = []
    for term in maths.terms:
        match term:
            case Total(index):
                values.append(code.let("total" + str(index) * (len(totals) > 1), totals[index]))
            case Read(index):
                values.append(reads[index])
            case Argument(index):
                values.append(scalars[index])
            case Literal():
                values.append(lift(term.value))
            case Apply(op, args):
                values.append(code.let(f"t{len(values)}", apply(op, *(values[arg] for arg in args))))
            case Round(DataType.Bool, arg):
                values.append(code.let(f"t{len(values)}", Maths.select(values[arg].equals(0.0), 0.0, 1.0)))
            case Round(dtype, arg):
                values.append(code.let(f"t{len(values)}", unpack(dtype, pack(dtype, values[arg]))))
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
