"""A kernel that copies tensors, bit for bit, into buffers whose rows start at multiples of 16 bytes."""

from collections.abc import Sequence
from typing import NamedTuple

from matweld.codegen.builder import Builder
from matweld.codegen.expr import BLOCK, THREAD, Expr, ceil_div, lift, product
from matweld.codegen.instructions import memory
from matweld.codegen.ir import KernelIR
from matweld.codegen.launch import ALIGNMENT
from matweld.codegen.primitives import minimum
from matweld.codegen.target import Target
from matweld.scheduler.arguments import Argument
from matweld.scheduler.elementwise.kernels import THREADS, ElementwiseBuilder, RowTensor
from matweld.scheduler.memory.indices import unravel


class CopySignature(NamedTuple):
    """The `arguments` are pairs of a source and its buffer. Each is [1, contiguous columns, outer axes]."""

    arguments: tuple[Argument, ...]

    def build(self, target: Target) -> KernelIR:
        builder, threads, end = ElementwiseBuilder(target), lift(0), lift(0)
        code = builder.code
        index = code.let("index", BLOCK * THREADS + THREAD)
        for number in range(len(self.arguments) // 2):
            source, copy = (RowTensor(code, self.arguments[i], i) for i in (2 * number, 2 * number + 1))
            dtype, columns = source.dtype, builder.size(f"columns{number}", source.position, 1)
            sizes = [builder.size(f"Z{number}_{axis}", source.position, 2 + axis) for axis in source.access.batch]
            sizes.append(ceil_div(columns, ALIGNMENT // dtype.itemsize))
            count = product(sizes)
            threads += count
            code.comment(f"Each thread gathers {ALIGNMENT} bytes of {source.name}. Its last column fills the padding.")
            first, end = end, code.let(f"end{number}", end + count)
            with code.when((first < index + 1) & (index < end) if number else index < end):
                *outer, unit = unravel(code, code.let("unit", index - first), sizes)
                _copy_unit(code, source, copy, code.let("column", unit * (ALIGNMENT // dtype.itemsize)), outer, columns)
        return builder.kernel("copy", ["copies with an aligned pitch"], THREADS, ceil_div(threads, THREADS))


def _copy_unit(
    code: Builder, source: RowTensor, copy: RowTensor, column: Expr, outer: Sequence[Expr], columns: Expr
) -> None:
    size = source.dtype.itemsize
    elements, each = code.registers("elements", "u32", ALIGNMENT // size), 4 // size
    with code.unrolled("i", elements.size) as i:
        code.emit(memory.load("global", 8 * size)(elements[i], source.at(minimum(column + i, columns - 1), outer)))
    words = (sum((elements[i * each + j] << 8 * size * j for j in range(each)), lift(0)) for i in range(4))
    code.emit(memory.store("global", 8 * ALIGNMENT)(copy.at(column, outer), *words))
