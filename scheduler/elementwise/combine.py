"""The combine kernel: each thread gathers its columns of a few rows, and adds them up in a fixed order."""

from dataclasses import dataclass

from matweld.codegen.expr import Expr, Registers, ceil_div, lift
from matweld.codegen.instructions import memory
from matweld.codegen.ir import KernelIR
from matweld.codegen.primitives import minimum, widen
from matweld.codegen.target import Target
from matweld.fusion.formula import Formula
from matweld.scheduler.arguments import Argument, scalars
from matweld.scheduler.elementwise.kernels import (
    LOADS_IN_FLIGHT,
    RUN,
    THREADS,
    WORDS_IN_FLIGHT,
    FormulaBuilder,
    words_in_run,
)
from matweld.scheduler.formula import compute
from matweld.scheduler.memory.indices import picked_row


@dataclass(frozen=True)
class CombineSignature:
    """Each of the `tensors` is [1 or the rows of a gather's source, columns, outer axes, slots].

    `term` is summed over the slots, and that sum is the accumulator of `maths`. The tensors begin with those that
    `term` reads. For each of these, `indices` has the position of the tensor that picks its row, or None.
    """

    term: Formula
    maths: Formula
    tensors: tuple[Argument, ...]
    indices: tuple[int | None, ...]
    slots_in_flight: int
    batch_invariant: bool = False

    @property
    def arguments(self) -> tuple[Argument, ...]:
        return *self.tensors, *scalars(self.maths.arguments + self.term.arguments)

    def build(self, target: Target) -> KernelIR:
        return _CombineBuilder(self, target).combine()


def slots_in_flight(slots: int, reads: tuple[Argument, ...]) -> int:
    """How many slots a thread loads before it adds any. Its passes over the slots are of nearly one length."""
    words = sum(words_in_run(x.access, RUN) for x in reads)
    most = max(1, min(LOADS_IN_FLIGHT, WORDS_IN_FLIGHT // max(words, 1)))
    return ceil_div(slots, ceil_div(slots, most))


class _CombineBuilder(FormulaBuilder):
    def __init__(self, signature: CombineSignature, target: Target) -> None:
        super().__init__(signature.maths, signature.arguments, signature.batch_invariant, target)
        self.signature, self.slots = signature, self.outer.pop()
        self.reads = list(zip(self.tensors, signature.indices, strict=False))
        gathered = [(tensor, index) for tensor, index in self.reads if index is not None]
        self.row_strides = {tensor: tensor.stride(0, "row") for tensor, _ in gathered}
        sources = {index: tensor.position for tensor, index in gathered}
        self.rows = {index: self.size(f"{self.tensors[index].name}_rows", at, 0) for index, at in sources.items()}

    def combine(self) -> KernelIR:
        code, step = self.code, self.signature.slots_in_flight
        with self.own_run() as (column, outer):
            totals = code.registers("totals", "float", RUN)
            code.fill(totals, 0.0)
            with code.loop("first_slot", self.slots, 0, step) as first:
                self._add_slots(totals, first, column, outer)
            self.compute(RUN, [totals], column, [*outer, lift(0)])
        summary = self.summary(f"a sum of gathered rows, on {RUN} columns in each thread", ["sum(term)"])
        summary[2:2] = (f"  {line}" for line in self._term_text())
        return self.kernel("combine", summary, THREADS, ceil_div(self.runs, THREADS))

    def _term_text(self) -> list[str]:
        names = [x.name if index is None else f"{x.name}[{self.tensors[index].name}]" for x, index in self.reads]
        numbers = [x.name for x in self.scalars[self.maths.arguments :]]
        return self.signature.term.written(["term = {}"], (), names, numbers, "x")

    def _add_slots(self, totals: Registers, first: Expr, column: Expr, outer: list[Expr]) -> None:
        code, step = self.code, self.signature.slots_in_flight

        def place(slot: Expr) -> list[Expr]:
            return [*outer, code.let("slot", minimum(first + slot, self.slots - 1))]

        code.comment("Every load of these slots starts before the first sum.")
        indices = {index: code.registers(f"{self.tensors[index].name}_words", "u32", 2 * step) for index in self.rows}
        with code.unrolled("s", step) as slot:
            at = place(slot)
            for index, words in indices.items():
                tensor = self.tensors[index]
                code.emit(memory.load("global", 8 * tensor.dtype.itemsize)(words[2 * slot], tensor.at(column, at)))
        counts = {tensor: words_in_run(tensor.access, RUN) for tensor, _ in self.reads}
        loaded = {tensor: code.registers(f"{tensor.name}_words", "u32", step * own) for tensor, own in counts.items()}
        for tensor in self.row_strides:
            code.fill(loaded[tensor], 0)
        with code.unrolled("s", step) as slot:
            at, rows = place(slot), {index: self._row(index, words, 2 * slot) for index, words in indices.items()}
            for tensor, picker in self.reads:
                if picker is None:
                    tensor.load(loaded[tensor], slot * counts[tensor], RUN, column, at, self.columns)
                    continue
                row, exists = rows[picker]
                with code.when(exists):
                    offset = self.row_strides[tensor] * widen(row)
                    tensor.load(loaded[tensor], slot * counts[tensor], RUN, column, at, self.columns, offset)
        with code.unrolled("s", step) as slot, code.when(first + slot < self.slots):
            values = [tensor.unpack(words, slot * counts[tensor], RUN) for tensor, words in loaded.items()]
            with code.unrolled("i", RUN) as i:
                numbers = self.scalars[self.maths.arguments :]
                (term,) = compute(code, self.signature.term, (), [own[i] for own in values], numbers)
                code.assign(totals[i], totals[i] + term)

    def _row(self, index: int, words: Registers, at: Expr) -> tuple[Expr, Expr]:
        """The row that a signed index picks, and whether there is such a row."""
        rows, width = self.rows[index], self.tensors[index].dtype.itemsize // 4
        row = self.code.let("row", picked_row(self.code, words, at, width, rows))
        return row, row < rows
