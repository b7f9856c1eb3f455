"""Kernels with no MMA: what they share, and the one that computes pointwise ops, such as an operand's prologue."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from matweld.codegen.builder import Builder
from matweld.codegen.expr import BLOCK, THREAD, Expr, ExprLike, Registers, Var, ceil_div, lift, product
from matweld.codegen.instructions import memory, sync
from matweld.codegen.ir import KernelIR, SharedBuffer, shared_bytes
from matweld.codegen.launch import Launch, PointerParam, ScalarParam, SizeParam, StrideParam
from matweld.codegen.primitives import minimum, widen
from matweld.codegen.target import Target
from matweld.fusion.formula import Formula
from matweld.scheduler.arguments import Access, Argument, scalars
from matweld.scheduler.formula import compute
from matweld.scheduler.memory.elements import element, words_of
from matweld.scheduler.memory.indices import unravel

RUN = 8  # columns that one thread of a pointwise kernel computes
THREADS = 256
LOADS_IN_FLIGHT = 8
WORDS_IN_FLIGHT = 48  # a thread's registers for loads that have not arrived


@dataclass(frozen=True)
class ElementwiseSignature:
    """Each of the `tensors` is [1 or parts, columns, outer axes]."""

    maths: Formula
    tensors: tuple[Argument, ...]
    batch_invariant: bool

    @property
    def arguments(self) -> tuple[Argument, ...]:
        return *self.tensors, *scalars(self.maths.arguments)

    def build(self, target: Target) -> KernelIR:
        return FormulaBuilder(self.maths, self.arguments, self.batch_invariant, target).pointwise()


def words_in_run(access: Access, count: int) -> int:
    """The registers that a load of `count` neighbouring columns fills."""
    if access.inner:
        return count * access.dtype.itemsize // 4
    return 1 if access.kind == "column" else count


class RowTensor:
    """A tensor of which a thread takes neighbouring columns. If those are contiguous, it moves 16 bytes at a time."""

    def __init__(self, code: Builder, argument: Argument, position: int) -> None:
        self.code, self.position = code, position
        self.name, self.role, self.dtype, self.access = argument.name, argument.role, argument.dtype, argument.access
        self.pointer = code.param(PointerParam(Var(self.name, "char*"), position)).var
        if self.access.kind == "column":
            self.step = lift(0)
        else:
            self.step = lift(self.dtype.itemsize) if self.access.inner else self.stride(1, "column")
        self.outer = [self.stride(2 + axis, f"z{axis}") for axis in self.access.batch]

    def stride(self, axis: int, letter: str) -> Expr:
        return self.code.param(StrideParam(Var(f"{self.name}_{letter}_stride", "u64"), self.position, axis)).var

    def at(self, column: Expr, outer: Sequence[Expr]) -> Expr:
        steps = (stride * index for stride, index in zip(self.outer, outer, strict=True))
        return sum(steps, self.pointer) + self.step * widen(column)

    def read(self, count: int, column: Expr, outer: Sequence[Expr], columns: Expr) -> Registers:
        """Loads `count` columns. One past the end gets the value of the last."""
        words = self.code.registers("words", "u32", words_in_run(self.access, count))
        self.load(words, 0, count, column, outer, columns)
        return self.unpack(words, 0, count)

    def load(
        self,
        words: Registers,
        first: ExprLike,
        count: int,
        column: Expr,
        outer: Sequence[Expr],
        columns: Expr,
        offset: ExprLike = 0,
    ) -> None:
        """Starts the loads of `read`, into `words` from `first` on. `offset` is that of the row, in bytes."""
        code, own = self.code, words_in_run(self.access, count)
        if self.access.inner:
            address = self.at(column, outer) + offset
            for word in range(0, own, 4):
                code.emit(memory.load("global", 32 * min(4, own))(words[first + word], address + 4 * word))
            return
        with code.unrolled("i", own) as i:
            address = self.at(minimum(column + i, columns - 1), outer) + offset
            code.emit(memory.load("global", 8 * self.dtype.itemsize)(words[first + i], address))

    def unpack(self, words: Registers, first: ExprLike, count: int) -> Registers:
        code, size = self.code, self.dtype.itemsize
        values = code.registers(f"{self.name}_values", "float", count)
        if self.access.inner:
            for i in range(count):
                code.assign(values[i], element(self.dtype, words[first + i * size // 4], i % (4 // size)))
            return values
        with code.unrolled("i", count) as j:
            code.assign(values[j], element(self.dtype, words[first + j % words_in_run(self.access, count)]))
        return values

    def write(
        self, values: Registers, column: Expr, outer: Sequence[Expr], columns: Expr, offset: ExprLike = 0
    ) -> None:
        code = self.code
        if self.access.inner:
            first = code.let("first", self.at(column, outer) + offset)
            words = [word for i in range(0, values.size, 2) for word in words_of(self.dtype, values[i], values[i + 1])]
            code.emit(*(memory.store("global", 128)(first + 4 * i, *words[i : i + 4]) for i in range(0, len(words), 4)))
            return
        with code.unrolled("i", values.size) as i, code.when(column + i < columns):
            store = memory.store("global", 8 * self.dtype.itemsize)
            code.emit(store(self.at(column + i, outer) + offset, *words_of(self.dtype, values[i])))


class ElementwiseBuilder:
    def __init__(self, target: Target, fmad: bool = True) -> None:
        self.code, self.fmad = Builder(target), fmad
        self.dependent_launch = "dependent_launch" in target.features
        if self.dependent_launch:
            self.code.emit(sync.wait_for_previous_kernel(), sync.allow_next_kernel())

    def declare(self, arguments: Sequence[Argument]) -> tuple[list[RowTensor], list[Var]]:
        """Makes the kernel's parameters, for its tensors and then for its scalars."""
        code, numbered = self.code, list(enumerate(arguments))
        tensors = [RowTensor(code, x, i) for i, x in numbered if x.role != "scalar"]
        return tensors, [
            code.param(ScalarParam(Var(x.name, "float"), i)).var for i, x in numbered if x.role == "scalar"
        ]

    def size(self, name: str, position: int, axis: int) -> Expr:
        return self.code.param(SizeParam(Var(name), position, axis)).var

    def kernel(self, name: str, summary: Sequence[str], threads: int, grid: Expr, *buffers: SharedBuffer) -> KernelIR:
        launch = Launch(
            tuple(self.code.params), grid, threads, shared_bytes(buffers), dependent_launch=self.dependent_launch
        )
        title = f"Generated by matweld for {self.code.target.arch}: {summary[0]}."
        return KernelIR(f"matweld_{name}", (title, *summary[1:]), launch, buffers, self.code.body, self.fmad)


class FormulaBuilder(ElementwiseBuilder):
    def __init__(self, maths: Formula, arguments: Sequence[Argument], batch_invariant: bool, target: Target) -> None:
        super().__init__(target, not batch_invariant)
        self.maths = maths
        self.tensors, self.scalars = self.declare(arguments)
        self.inputs, self.outputs = ([x for x in self.tensors if x.role == role] for role in ("input", "output"))
        self.columns = self.size("columns", 0, 1)
        self.outer = [self.size(f"Z{axis}", 0, 2 + axis) for axis in self.tensors[0].access.batch]

    def pointwise(self) -> KernelIR:
        with self.own_run() as (column, outer):
            self.compute(RUN, (), column, outer)
        summary = f"pointwise ops, on {RUN} columns in each thread"
        return self.kernel("pointwise", self.summary(summary, ()), THREADS, ceil_div(self.runs, THREADS))

    @property
    def runs(self) -> Expr:
        """The runs of `RUN` columns in the whole tensor."""
        return product([*self.outer, ceil_div(self.columns, RUN)])

    @contextmanager
    def own_run(self) -> Iterator[tuple[Expr, list[Expr]]]:
        """Surrounds a thread's work on its one run, and gives that run's first column and its outer indices."""
        code = self.code
        index = code.let("index", BLOCK * THREADS + THREAD)
        with code.when(index < self.runs):
            *outer, run = unravel(code, index, [*self.outer, ceil_div(self.columns, RUN)])
            yield code.let("column", run * RUN), outer

    def summary(self, title: str, totals: Sequence[str]) -> list[str]:
        results, inputs = [f"{x.name} = {{}}" for x in self.outputs], [x.name for x in self.inputs]
        maths = self.maths.written(results, totals, inputs, [x.name for x in self.scalars])
        return [title, "", *(f"  {line}" for line in maths), ""]

    def compute(self, count: int, totals: Sequence[Registers], column: Expr, outer: Sequence[Expr]) -> None:
        """Computes and stores `count` columns. `totals` are the formula's accumulators, with an element for each."""
        code, writes = self.code, self.outputs
        reads = [x.read(count, column, outer, self.columns) for x in self.inputs]
        results = [code.registers(f"{tensor.name}_values", "float", count) for tensor in writes]
        with code.unrolled("i", count) as i:
            values = compute(code, self.maths, [x[i] for x in totals], [read[i] for read in reads], self.scalars)
            for array, value in zip(results, values, strict=True):
                code.assign(array[i], value)
        for tensor, array in zip(writes, results, strict=True):
            tensor.write(array, column, outer, self.columns)
