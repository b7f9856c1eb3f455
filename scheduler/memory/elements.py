"""Elements on their way between floats and words of memory."""

from collections.abc import Sequence

from matweld.codegen.builder import Builder
from matweld.codegen.expr import Expr, Function, Var, lift
from matweld.codegen.primitives import as_bits, as_float, choose, e4m3_to_halves, pack, permute, unpack
from matweld.fusion.dtypes import FP8_TYPES, DataType

WHOLE_NUMBERS = 0x4B000000  # the bits of 2^23, from where floats count in steps of one


def _e4m3_to_float() -> Function:
    """It needs no FP8 instruction, so every target has it."""
    bits, size = Var("bits", "u32"), Var("size", "u32")
    half = bits & 0x8000 | size | (size + 0x80) & 0x4000
    note = "The e4m3 value in bits 8 to 15 becomes a Half of 1/256 its size. Only a NaN carries into bit 14."
    value = unpack(DataType.Half, half) * 256.0
    return Function("e4m3_to_float", (bits,), "float", ((size, bits >> 1 & 0x3F80),), value, note)


E4M3_TO_FLOAT = _e4m3_to_float()


def pair_of(code: Builder, dtype: DataType, words: Sequence[Expr]) -> list[Expr]:
    """The float values of two neighbouring elements. Each has its word in `words`, which is the same unless Float."""
    if dtype is DataType.Float8_e4m3fn and "FP8" in code.target.features:
        dtype, words = DataType.Half, [code.let("halves", e4m3_to_halves(words[0]))] * 2
    return [element(dtype, word, position) for position, word in enumerate(words)]


def element(dtype: DataType, word: Expr, position: int = 0) -> Expr:
    """The float value of the element at `position` in a word."""
    if dtype.itemsize > 1:
        return unpack(dtype, word, position)
    if dtype in FP8_TYPES:
        high_byte = permute(word, 0, 0x4404 + 0x10 * position)  # e5m2 is the high byte of a Half
        return unpack(DataType.Half, high_byte) if dtype is DataType.Float8_e5m2 else E4M3_TO_FLOAT(high_byte)
    bias = 128 * (dtype is DataType.Char)
    return as_float(permute(word ^ bias * 0x01010101, WHOLE_NUMBERS, 0x7650 + position)) - float(2**23 + bias)


def words_of(dtype: DataType, *values: Expr) -> list[Expr]:
    """Neighbouring elements, rounded to `dtype`. Only floats may fill more than a word.

    An Int is a position, which a formula holds in a float's bits.
    """
    if dtype is DataType.Int:
        return [word for value in values for word in (as_bits(value), lift(0))]
    if dtype is DataType.Float:
        return [as_bits(value) for value in values]
    if dtype is DataType.Bool:
        return [sum((choose(value.equals(0.0), 0, 1 << 8 * i) for i, value in enumerate(values)), lift(0))]
    return [pack(dtype, *values)]
