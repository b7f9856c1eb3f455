"""Indices of tensors. Those that a kernel reads from memory lead nowhere outside a tensor, whatever they hold."""

from collections.abc import Sequence

from matweld.codegen.builder import Builder
from matweld.codegen.expr import Expr, ExprLike, Registers
from matweld.codegen.instructions import memory
from matweld.codegen.primitives import choose, minimum
from matweld.scheduler.arguments import Argument
from matweld.scheduler.context import Context
from matweld.scheduler.memory.global_memory import GlobalTensor

ALL_BITS = 0xFFFFFFFF


def unravel(code: Builder, index: Expr, sizes: Sequence[Expr]) -> tuple[Expr, ...]:
    """Splits a flat index into a coordinate for each size, of which the last varies fastest."""
    coordinates = []
    for axis in reversed(range(1, len(sizes))):
        coordinates.append(code.let(f"z{axis}", index % sizes[axis]))
        index = code.let("outer", index // sizes[axis])
    return (code.let("z0", index), *coordinates[::-1]) if sizes else ()


def clamped_offset(word: Expr, size: Expr) -> Expr:
    """A signed offset, brought into the range from 0 to `size`."""
    return choose((word >> 31) > 0, 0, minimum(word, size))


def picked_row(code: Builder, words: Registers, at: ExprLike, width: int, rows: Expr, wraps: bool = True) -> Expr:
    """The row that a signed index of `width` words picks. One that is out of range gives `rows` or more."""
    sign = code.let("sign_bits", (words[at] >> 31) * ALL_BITS if wraps else 0)
    row = (words[at] + (sign & rows)) & ALL_BITS if wraps else words[at]
    return choose(words[at + 1].equals(sign), row, rows) if width == 2 else row


class RowIndex(GlobalTensor):
    """The index of a gather, whose source has so many `rows`. Its loads are apart from their use, to hide them."""

    def __init__(self, context: Context, index: Argument, source: Argument, axis: int) -> None:
        super().__init__(context, index)
        self.length = context.size(f"{index.name}_length", index, 0)
        self.rows, self.width = context.size(f"{source.name}_rows", source, axis), index.dtype.itemsize // 4

    def declare(self, count: int) -> Registers:
        return self.code.registers(f"{self.name}_words", "u32", count * self.width)

    def fetch(self, words: Registers, number: ExprLike, position: Expr) -> None:
        self.code.emit(memory.load("global", 32 * self.width)(words[number * self.width], self.address(position)))

    def address(self, position: Expr) -> Expr:
        return self.at(minimum(position, self.length - 1), 0, ())

    def row(self, words: Registers, number: ExprLike) -> Expr:
        return picked_row(self.code, words, number * self.width, self.width, self.rows)
