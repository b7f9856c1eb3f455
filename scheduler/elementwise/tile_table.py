"""The kernel that turns a grouped product's offsets into its table of tiles."""

from typing import NamedTuple

from matweld.codegen.expr import BLOCK, THREAD, Expr, Var, ceil_div
from matweld.codegen.instructions import memory
from matweld.codegen.ir import KernelIR
from matweld.codegen.launch import PointerParam, StrideParam, TensorLayout
from matweld.codegen.primitives import maximum, minimum, shuffle_word, widen
from matweld.codegen.target import Target
from matweld.fusion.dtypes import DataType
from matweld.scheduler.arguments import Access, Argument, IndexAxis
from matweld.scheduler.elementwise.kernels import ElementwiseBuilder
from matweld.scheduler.mainloop.grouped import TABLE_WORDS
from matweld.scheduler.memory.indices import clamped_offset

THREADS = 128
OFFSETS = Argument(
    "offsets", "offsets", (IndexAxis("groups"), IndexAxis("cut")), Access(DataType.Int32, "column", None)
)
TILE_TABLE = Argument("tiles", "tile table", (IndexAxis("tiles"), IndexAxis("words")), Access(DataType.Int32))


class TileTableSignature(NamedTuple):
    """A group's rows are cut into tiles of `unit` rows, and so are the rows past the last offset.

    Row 0 of the table has the count of the groups' rows of tiles, and then of all. Row `i + 1` is for row `i` of tiles:
    its group, that group's first row and end, and the rows of tiles before that group. The offsets are [groups, rows to
    cut], with no stride along the latter.
    """

    unit: int

    @property
    def arguments(self) -> tuple[Argument, ...]:
        return OFFSETS, TILE_TABLE

    def build(self, target: Target) -> KernelIR:
        builder, unit = ElementwiseBuilder(target), self.unit
        code = builder.code
        offsets, table = (code.param(PointerParam(Var(x.name, "char*"), i)).var for i, x in enumerate(self.arguments))
        stride = code.param(StrideParam(Var("offsets_stride", "u64"), 0, 0)).var
        groups, rows, length = builder.size("groups", 0, 0), builder.size("rows", 0, 1), builder.size("length", 1, 0)
        tile, lane = code.let("tile", BLOCK * THREADS + THREAD), code.let("lane", THREAD % 32)
        entry, passed = code.registers("entry", "u32", TABLE_WORDS), code.registers("passed", "u32", 2)
        start, tiles = passed[0], passed[1]
        code.fill(entry, 0)
        code.fill(passed, 0)

        def add(group: Expr, end: Expr) -> None:
            with code.when(tiles < tile + 1):
                for i, value in enumerate((group, start, end, tiles)):
                    code.assign(entry[i], value)
            code.assign(tiles, tiles + ceil_div(end - start, unit))
            code.assign(start, end)

        code.comment("Each thread finds one tile. It passes over all groups, and counts their rows and their tiles.")
        with code.loop("first", groups, 0, 32) as first:
            word = code.registers("word", "u32", 1)[0]
            code.emit(memory.load("global", 32)(word, offsets + stride * minimum(first + lane, groups - 1)))
            ends = code.let("ends", clamped_offset(word, rows))
            with code.unrolled("i", 32) as i:
                add(
                    first + i,
                    code.let("end", maximum(shuffle_word(ends, i), start), "offsets that fall count as equal"),
                )
        live = code.let("live", tiles)
        add(groups - 1, rows)
        with code.when(tile.equals(0)):
            code.emit(memory.store("global", 64)(table, live, tiles))
        with code.when(tile + 1 < length):
            at = table + widen(tile + 1) * (4 * TABLE_WORDS)
            code.emit(memory.store("global", 32 * TABLE_WORDS)(at, *(entry[i] for i in range(TABLE_WORDS))))
        summary = [f"the tiles of a grouped product, of {unit} rows each"]
        return builder.kernel("tile_table", summary, THREADS, ceil_div(length, THREADS))


def table_layout(offsets: TensorLayout, unit: int) -> TensorLayout:
    groups, rows = offsets.shape
    return TensorLayout(DataType.Int32, (1 + min(rows, ceil_div(rows, unit) + groups), TABLE_WORDS), (TABLE_WORDS, 1))
