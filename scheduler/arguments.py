"""A kernel's arguments. Each has a name, a role, index axes and the layout that the kernel is specialised on."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from matweld.fusion.dtypes import DataType

ArgumentRole = Literal[
    "activations",  # an operand of the MMA that is the fusion's left operand
    "weights",  # an operand of the MMA that is the fusion's right operand
    "scales",  # the block scales of an operand
    "gathered",  # a tensor of which the epilogue reads the rows that an index picks
    "offsets",  # where the groups of a grouped product end
    "tile table",  # the tiles of a product whose rows are grouped, which a kernel before it lists
    "prologue vector",  # a row or column that a prologue reads
    "vector",  # a row or column that the epilogue reads, and that waits in registers during the main loop
    "input",  # any other tensor that the epilogue reads; the plan may stage it in shared memory
    "table",  # an input that repeats for every head, or whose columns a map picks; it goes straight to registers
    "output",  # a tensor that the epilogue stores as it is; the plan may stage it too
    "partials",  # the partial results of a reduction, which a second kernel combines
    "term",  # a tensor that a combine reads for each of the rows that it sums
    "index",  # the integers that pick the rows of a gather
    "result",  # a tensor that its visitor stores in a way of its own
    "scalar",
]


@dataclass(frozen=True)
class Access:
    """How a matrix lies in memory, without its sizes. A `row` is the same in every row, and a `column` likewise."""

    dtype: DataType
    kind: Literal["row", "column", "whole"] = "whole"
    inner: int | None = 1  # the contiguous axis
    pairs: bool = False  # two neighbouring columns can move as one aligned unit
    tma: bool = False  # its address and strides are multiples of 16 bytes
    batch: tuple[int, ...] = ()  # the batch axes along which it varies
    whole_units: bool = False  # for cp.async: its contiguous extent is a multiple of 16 bytes
    whole_lines: bool = False  # for cp.async: besides, its pitches are multiples of 128 bytes
    # An unflattened tensor has two more axes after the batch's, which count sequences and heads.
    has_sequences: bool = False  # a row is a sequence and a position in it
    period: int = 0  # with it, a column is a head and one of so many columns in it

    @property
    def is_unflattened(self) -> bool:
        return self.has_sequences or self.period > 0


class IndexAxis(NamedTuple):
    """An axis with one index for each `block` elements of the size `of`: a name such as "M", or a number."""

    of: str
    block: int = 1

    def __str__(self) -> str:
        if self.block == PER_WARP:
            return f"warps along {self.of}"
        if self.block == PER_SLAB:
            return f"slabs along {self.of}"
        return self.of if self.block == 1 else f"{self.of} / {self.block}"


PER_WARP = 0  # as a block, it stands for one warp's part of the size, which the plan decides
PER_SLAB = -1  # and this for the columns that the epilogue takes at a time
OUTPUT_AXES = IndexAxis("M"), IndexAxis("N")


@dataclass(frozen=True)
class Argument:
    """`axes` are a matrix's rows and columns. The batch's axes follow them."""

    name: str  # unique within a kernel
    role: ArgumentRole
    axes: tuple[IndexAxis, ...]
    access: Access

    def __hash__(self) -> int:
        """Plans keep tables by argument, and a search makes hundreds of plans."""
        return hash(self.name)

    @property
    def dtype(self) -> DataType:
        return self.access.dtype


def scalars(count: int) -> tuple[Argument, ...]:
    return tuple(Argument(f"scalar{i}", "scalar", (), Access(DataType.Float)) for i in range(count))
