"""The kernel that brings a row's stored exponentials to one band, and zeroes the one that an index picks.

A GEMM stores each slab relative to the band of the maximum that it has seen so far. That is nearly always the band of
the whole row, so this kernel reads the bands and little else.
"""

from dataclasses import dataclass

from matweld.codegen.expr import BLOCK, THREAD, Expr, ceil_div
from matweld.codegen.instructions import memory
from matweld.codegen.ir import KernelIR
from matweld.codegen.primitives import apply, as_float, minimum, widen
from matweld.codegen.target import Target
from matweld.fusion.softmax import BAND
from matweld.scheduler.arguments import Argument
from matweld.scheduler.elementwise.kernels import RUN, THREADS, ElementwiseBuilder, RowTensor
from matweld.scheduler.epilogue.reducers import exp
from matweld.scheduler.memory.indices import picked_row

SLABS = 8  # of one row, which a thread takes


@dataclass(frozen=True)
class RebaseSignature:
    """The `arguments` are the exponentials as [rows, columns] in whole runs, the bands as [slabs, rows], and then as
    one row each the maxima and maybe the index."""

    arguments: tuple[Argument, ...]
    slab_columns: int

    def build(self, target: Target) -> KernelIR:
        return _RebaseBuilder(self, target).rebase()


class _RebaseBuilder(ElementwiseBuilder):
    def __init__(self, signature: RebaseSignature, target: Target) -> None:
        super().__init__(target)
        self.width = signature.slab_columns
        (self.values, self.bands, self.maxima, *self.index), _ = self.declare(signature.arguments)
        self.rows, self.columns = self.size("rows", 0, 0), self.size("columns", 0, 1)
        self.pitch, self.band_pitch = self.values.stride(0, "row"), self.bands.stride(0, "slab")

    def rebase(self) -> KernelIR:
        code, slabs = self.code, ceil_div(self.columns, self.width)
        row_blocks = ceil_div(self.rows, THREADS)
        row = code.let("row", BLOCK % row_blocks * THREADS + THREAD)
        first = code.let("first_slab", BLOCK // row_blocks * SLABS)
        with code.when(row < self.rows):
            words = code.registers("bands_words", "u32", SLABS)
            with code.unrolled("i", SLABS) as i:
                address = self.bands.at(row, ()) + self.band_pitch * widen(minimum(first + i, slabs - 1))
                code.emit(memory.load("global", 32)(words[i], address))
            band = code.let("row_band", apply(BAND, self.maxima.read(1, row, (), self.rows)[0]))
            line = code.let("line", self.pitch * widen(row))
            with code.unrolled("i", SLABS) as i, code.when(as_float(words[i]).differs(band) & (first + i < slabs)):
                self._scale(line, (first + i) * self.width, code.let("scale", exp(as_float(words[i]) - band)))
            for index in self.index:
                self._zero(index, row, line, first)
        zeroed = [f"  {self.values.name}[row, {x.name}[row]] = 0" for x in self.index]
        summary = [
            f"a row's exponentials are brought to one band, {SLABS} slabs of {self.width} in each thread",
            "",
            f"  {self.values.name} *= exp({self.bands.name} - band({self.maxima.name})), where those differ",
            *zeroed,
            "",
        ]
        return self.kernel("rebase", summary, THREADS, row_blocks * ceil_div(slabs, SLABS))

    def _scale(self, line: Expr, first: Expr, scale: Expr) -> None:
        code = self.code
        with code.loop("column", minimum(first + self.width, self.columns), first, RUN) as column:
            words = code.registers("words", "u32", RUN * self.values.dtype.itemsize // 4)
            self.values.load(words, 0, RUN, column, (), self.columns, line)
            values = self.values.unpack(words, 0, RUN)
            with code.unrolled("j", RUN) as j:
                code.assign(values[j], values[j] * scale)
            self.values.write(values, column, (), self.columns, line)

    def _zero(self, index: RowTensor, row: Expr, line: Expr, first: Expr) -> None:
        code, width = self.code, index.dtype.itemsize // 4
        words = code.registers("index_words", "u32", width)
        code.emit(memory.load("global", 32 * width)(words[0], index.at(row, ())))
        column = code.let("column", picked_row(code, words, 0, width, self.columns, wraps=False))
        code.remark("by the thread that may have scaled it")
        with code.when((column < self.columns) & (column // (SLABS * self.width)).equals(first // SLABS)):
            code.emit(memory.store("global", 8 * self.values.dtype.itemsize)(self.values.at(column, ()) + line, 0))
