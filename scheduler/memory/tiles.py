"""Where operand tiles, scales and staged slabs lie in shared memory."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from matweld.codegen.expr import ceil_div, round_up
from matweld.codegen.layout import Layout

MAX_BOX = 256  # TMA's limit on a box's side
WARP_ROWS = 16  # the rows of a strip: those that one warp holds of an MMA's result
MBARRIER_BYTES = 8


@dataclass(frozen=True)
class OperandTile:
    """One stage of A or B: `rows` of M or N by `depth` of K, as chunks whose lines are one swizzle wide.

    A K-major chunk holds every row for a part of K. Otherwise a chunk holds all of K for some rows, and each macro
    starts a chunk of its own, because a descriptor cannot start inside a line and carry over into the next chunk.
    """

    rows: int
    depth: int
    macro_rows: int
    k_major: bool
    swizzle: int
    itemsize: int = 2
    parts: int = 1  # equal runs of rows, of which a box may cover only one

    @property
    def line(self) -> int:
        """The elements in one line of the swizzle."""
        return self.swizzle // self.itemsize

    @property
    def lines(self) -> int:
        """The lines in one chunk."""
        return self.rows if self.k_major else self.depth

    @property
    def chunks_per_macro(self) -> int:
        return ceil_div(self.macro_rows, self.line)

    @property
    def chunks(self) -> int:
        return self.depth // self.line if self.k_major else self.rows // self.macro_rows * self.chunks_per_macro

    @property
    def chunk_bytes(self) -> int:
        return self.lines * self.swizzle

    @property
    def bytes(self) -> int:
        return self.chunks * self.chunk_bytes

    def macro_offset(self, macro: Any, k_step: Any) -> Any:
        """Where a macro finds the 32 bytes of K numbered `k_step`, in a descriptor's 16-byte units."""
        chunk, line = self.chunk_bytes // 16, self.swizzle // 16
        if self.k_major:
            layout = Layout(
                (self.rows // self.macro_rows, (line // 2, self.chunks)), (self.macro_rows * line, (2, chunk))
            )
            return layout(macro, k_step) if self.chunks > 1 else layout(macro, 0) + k_step * 2
        shape = self.rows // self.macro_rows, self.depth // 16
        return Layout(shape, (self.chunks_per_macro * chunk, 16 * line))(macro, k_step)

    def offset(self, row: Any, k: Any) -> Any:
        """An element's offset in bytes, before the swizzle, in a tile whose macros fill whole lines."""
        line, along = (row, k) if self.k_major else (k, row)
        shape = self.lines, (self.line, self.chunks)
        return Layout(shape, (self.swizzle, (self.itemsize, self.chunk_bytes)))(line, along)

    def pieces(self, multicast_ctas: int) -> int:
        """The boxes in a chunk: the fewest that TMA takes and, if possible, that the CTAs can divide evenly."""
        units, step = self.lines // 8, self.parts if self.k_major else 1
        legal = [
            count for count in range(step, units + 1, step) if units % count == 0 and self.lines // count <= MAX_BOX
        ]
        return next((count for count in legal if count * self.chunks % multicast_ctas == 0), legal[0])

    def origin(self, chunk: Any, line: Any) -> tuple[Any, Any]:
        """The (row, k) at which a line starts."""
        if self.k_major:
            return line, chunk * self.line
        if self.macro_rows % self.line == 0:
            return chunk * self.line, line
        first_rows = Layout(((self.chunks_per_macro, self.rows // self.macro_rows),), ((self.line, self.macro_rows),))
        return first_rows(chunk), line


@dataclass(frozen=True)
class ScaleTile:
    """One stage of an operand's scales: a float for each `granule` of the tile's `rows`, from `offset` on."""

    side: int  # 0 for A and 1 for B
    rows: int
    granule: int
    offset: int

    @property
    def count(self) -> int:
        return self.rows // self.granule

    @property
    def bytes(self) -> int:
        return round_up(4 * self.count, 16)


@dataclass(frozen=True)
class StagedSlab:
    """A warp's 16 rows by `columns` of one tensor, as one or two TMA boxes. If `transposed`, a line is a column."""

    columns: int
    itemsize: int
    swizzle: int
    transposed: bool = False

    @property
    def box_columns(self) -> int:
        return self.columns if self.transposed or not self.swizzle else self.swizzle // self.itemsize

    @property
    def box(self) -> tuple[int, int]:
        return (WARP_ROWS, self.columns) if self.transposed else (self.box_columns, WARP_ROWS)

    @property
    def boxes(self) -> int:
        return self.columns // self.box_columns

    @property
    def bytes(self) -> int:
        return WARP_ROWS * self.columns * self.itemsize

    @cached_property
    def _layout(self) -> Layout:
        pitch = self.box[0] * self.itemsize
        if self.transposed:
            return Layout((WARP_ROWS, self.columns), (self.itemsize, pitch))
        if self.boxes == 1:
            return Layout((WARP_ROWS, self.columns), (pitch, self.itemsize))
        return Layout((WARP_ROWS, (self.box_columns, self.boxes)), (pitch, (self.itemsize, WARP_ROWS * pitch)))

    def offset(self, row: Any, column: Any) -> Any:
        return self._layout(row, column)


class Reservation(NamedTuple):
    """Shared memory that a part of a kernel asks for. `purpose` is its comment in the printed kernel."""

    name: str
    size: int
    purpose: str = ""
    alignment: int = 16


def mbarriers(name: str, count: int, purpose: str) -> Reservation:
    return Reservation(name, MBARRIER_BYTES * count, purpose, MBARRIER_BYTES)
