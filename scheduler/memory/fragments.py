"""Slabs: 16 rows by a few dozen columns, held by one warp in the accumulator's layout, and their way through shared
memory."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from matweld.codegen.builder import Builder
from matweld.codegen.expr import Expr, ExprLike, Registers, ceil_div
from matweld.codegen.instructions import memory
from matweld.codegen.instructions.mma import FRAGMENT_COLUMN, FRAGMENT_ROW
from matweld.codegen.layout import swizzled
from matweld.codegen.primitives import as_bits, as_float, choose
from matweld.fusion.dtypes import DataType
from matweld.scheduler.memory.elements import element, pair_of, words_of
from matweld.scheduler.work import WorkTile

if TYPE_CHECKING:
    from matweld.scheduler.plan.kernel import Plan


Fragment = Callable[[Expr], Expr]  # a thread's float value number `i` of a slab


@dataclass(frozen=True)
class Slab(WorkTile):
    """Its `m` and `n` are in the whole output. The other three say where it lies in the warp's part of the tile."""

    number: Expr
    strip: Expr
    first_column: Expr


@contextmanager
def slabs(code: Builder, plan: "Plan", part: WorkTile) -> Iterator[Slab]:
    """Loops over a warp's part of the tile."""
    across = plan.warp_columns // plan.slab_columns
    with code.unrolled("macro_row", plan.strips) as strip, code.unrolled("slab", across) as slab:
        yield slab_at(plan, part, strip, slab)


def slab_at(plan: "Plan", part: WorkTile, strip: Expr, slab: Expr) -> Slab:
    """The slab with this number along a strip."""
    first, across = slab * plan.slab_columns, plan.warp_columns // plan.slab_columns
    place: dict[str, Any] = vars(part) | {"m": part.m + plan.strip_row(strip), "n": part.n + first}
    return Slab(**place, number=strip * across + slab, strip=strip, first_column=first)


def thread_row(plan: "Plan", part: WorkTile, lane: Expr, number: Expr) -> Expr:
    """A thread has values of two rows in each strip of its warp's part. This is the row with that `number`."""
    return part.m + plan.strip_row(number // 2) + FRAGMENT_ROW(lane, number % 2 * 2)


def words_of_pair(dtype: DataType, values: Registers, pair: ExprLike) -> list[Expr]:
    """Two neighbouring columns, rounded to `dtype`: one word or two."""
    return words_of(dtype, values[pair * 2], values[pair * 2 + 1])


def assign_pair(
    code: Builder, dtype: DataType, values: Registers, pair: ExprLike, words: Registers, at: ExprLike = 0
) -> None:
    """The inverse of `words_of_pair`, from `words[at]` on."""
    own = [words[at + half * dtype.itemsize // 4] for half in range(2)]
    for half, value in enumerate(pair_of(code, dtype, own)):
        code.assign(values[pair * 2 + half], value)


@dataclass(frozen=True)
class SharedSlab:
    """Moves a slab between a warp's registers and shared memory. A `transposed` one has its columns contiguous."""

    code: Builder
    lane: Expr
    dtype: DataType
    columns: int
    offset: Callable[[ExprLike, ExprLike], ExprLike]  # of a row and a column, before the swizzle
    swizzle: int
    matrices: int  # for each ldmatrix or stmatrix; 0 takes plain loads and stores
    transposed: bool

    def read(self, name: str, address: Expr) -> Fragment:
        code = self.code
        values = code.registers(f"{name}_values", "float", self.columns // 2)
        if self.transposed and not self.matrices:  # neighbouring columns lie apart
            with code.unrolled("i", values.size) as i:
                at = self._address(address, FRAGMENT_ROW(self.lane, i), FRAGMENT_COLUMN(self.lane, i))
                word = code.registers("word", "u32", 1)[0]
                code.emit(memory.load("shared", 8 * self.dtype.itemsize)(word, at))
                code.assign(values[i], element(self.dtype, word))
            return values.__getitem__
        with self._accesses(address) as (pair, at):
            words = code.registers("words", "u32", self.matrices or ceil_div(self.dtype.itemsize, 2))
            if self.matrices:
                code.emit(memory.ldmatrix(self.matrices, self.transposed)(words[0], at))
                with code.unrolled("j", self.matrices) as j:
                    assign_pair(code, self.dtype, values, pair + j, words, j)
            elif self._is_crossed:
                swapped, both = self._crossed(at)
                code.emit(*(memory.load("shared", 32)(words[half], both[half]) for half in range(2)))
                for half in range(2):
                    code.assign(values[pair * 2 + half], as_float(choose(swapped, words[1 - half], words[half])))
            else:
                code.emit(memory.load("shared", 16 * self.dtype.itemsize)(words[0], at))
                assign_pair(code, self.dtype, values, pair, words)
        return values.__getitem__

    def write(self, address: Expr, values: Registers) -> None:
        code = self.code
        with self._accesses(address) as (pair, at):
            if self.matrices:
                words = code.registers("words", "u32", self.matrices)
                with code.unrolled("j", self.matrices) as j:
                    code.assign(words[j], *words_of_pair(self.dtype, values, pair + j))
                store = memory.stmatrix(self.matrices, self.transposed)
                code.emit(store(at, *(words[j] for j in range(self.matrices))))
            elif self._is_crossed:
                swapped, both = self._crossed(at)
                for half in range(2):
                    word = choose(swapped, as_bits(values[pair * 2 + (1 - half)]), as_bits(values[pair * 2 + half]))
                    code.emit(memory.store("shared", 32)(both[half], word))
            else:
                store = memory.store("shared", 16 * self.dtype.itemsize)
                code.emit(store(at, *words_of_pair(self.dtype, values, pair)))

    @property
    def _is_crossed(self) -> bool:
        """Under these swizzles the four rows of a 64-bit access share banks. Two 32-bit accesses do not, if every
        other 128-byte line takes its two columns in the opposite order."""
        return self.dtype is DataType.Float and self.swizzle > 32

    def _crossed(self, at: Expr) -> tuple[Expr, list[Expr]]:
        """Whether a lane takes its pair's columns in the opposite order, and the addresses in its order."""
        line = self.code.let("line", FRAGMENT_ROW(self.lane, 0) // (128 // self.swizzle) % 2)
        return line.equals(1), [at + (line ^ half) * 4 for half in range(2)]

    @contextmanager
    def _accesses(self, address: Expr) -> Iterator[tuple[Expr, Expr]]:
        """Loops over a warp's instructions on a slab: the first pair that each moves, and a lane's address."""
        lane, pairs = self.lane, self.matrices or 1
        with self.code.unrolled("i", self.columns // 4 // pairs) as i:
            row: ExprLike = FRAGMENT_ROW(lane, i * 2)
            column: ExprLike = FRAGMENT_COLUMN(lane, i * 2)
            if self.matrices:  # a lane gives the address of one row, or one column, of an 8x8 matrix
                row, column = lane % 16, i * 4 * pairs + (lane // 16 * 8 if pairs == 4 else 0)
            if self.transposed:
                row, column = lane // 8 % 2 * 8, column + lane % 8
            yield i * pairs, self._address(address, row, column)

    def _address(self, slab: Expr, row: ExprLike, column: ExprLike) -> Expr:
        return self.code.let("address", slab + swizzled(self.offset(row, column), self.swizzle))
