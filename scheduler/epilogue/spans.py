"""Runs a formula that moves or sums values within heads, as several passes over a head's registers.

A sum or a move needs its operand in all columns of a head, so a pass ends there. What a later pass needs again is kept
in registers, but for the accumulators and the reads, which every pass takes anew. A span is the fewest slabs that hold
whole heads.
"""

import itertools
from collections.abc import Callable, Container, Mapping, Sequence

from matweld.codegen.expr import Expr, Registers
from matweld.codegen.primitives import Maths, as_float, pack, shuffle
from matweld.fusion.dtypes import DataType
from matweld.fusion.errors import counted
from matweld.fusion.formula import (
    Accumulator,
    Apply,
    Formula,
    HeadSum,
    Permute,
    Read,
    Round,
    Scalar,
    Select,
    operands_of,
)
from matweld.scheduler.context import Context, KernelPart
from matweld.scheduler.formula import term_value
from matweld.scheduler.memory.fragments import Fragment
from matweld.scheduler.memory.lookup import lookup, lookup_by_lane


class Passes:
    """Says in which pass each term is computed. `results` has those of each visitor, and `late` ones wait for the end.

    A result leaves as early as it can and any other term is computed as late, so that few registers are held.
    """

    def __init__(self, maths: Formula, results: Sequence[Sequence[int]], late: Container[int]) -> None:
        self.terms, uniform = maths.terms, maths.per_head(())
        ready: list[int] = []
        for position, term in enumerate(self.terms):
            ends = isinstance(term, HeadSum) or (isinstance(term, Permute) and position not in uniform)
            ready.append(max((ready[arg] for arg in operands_of(term)), default=0) + ends)
        self.count = 1 + max(ready)
        self.of_visitor = [
            self.count - 1 if number in late else max((ready[x] for x in own), default=0)
            for number, own in enumerate(results)
        ]
        self.constants = {x for x in uniform if not ready[x]}
        self.per_head = {x: ready[x] - 1 for x in sorted(uniform - self.constants)}  # with the pass that they follow
        self.needs: list[set[int]] = [set() for _ in self.terms]
        self.kept: set[int] = set()
        for own, number in zip(results, self.of_visitor, strict=True):
            for position in own:
                self.needs[position].add(number)
        for position, term in reversed(list(enumerate(self.terms))):
            needs, args = self.needs[position], operands_of(term)
            if isinstance(term, HeadSum) or (isinstance(term, Permute) and needs and position not in uniform):
                self.needs[term.arg].add(self.per_head.get(position, min(needs, default=0) - 1))
                self.kept.add(term.arg)
            elif args and needs and position not in uniform:
                self.kept |= {position} if len(needs) > 1 else set()
                for arg in args:
                    self.needs[arg].add(min(needs))

    def taken(self, number: int) -> list[Accumulator | Read]:
        """The accumulators and the reads that a pass takes."""
        own = (term for term, needs in zip(self.terms, self.needs, strict=True) if number in needs)
        return [term for term in own if isinstance(term, Accumulator | Read)]


class Span(KernelPart):
    """Writes the passes over one span. A thread's elements of it are numbered as those of a slab."""

    def __init__(self, context: Context, passes: Passes) -> None:
        super().__init__(context)
        self.passes, self.head = passes, self.plan.signature.epilogue.head
        self.size, self.heads = self.plan.span_columns // 2, self.plan.span_columns // self.head
        self.kept: dict[int, Registers] = {}
        self.per_head: dict[int, Registers] = {}  # each has a value for both of a thread's rows in each head
        self.names = (f"t{number}" for number in itertools.count())

    def begin(self, number: int) -> None:
        self.code.comment(f"Pass {number + 1} of {self.passes.count} over {counted(self.heads, 'head')}.")
        for position in sorted(self.passes.kept):
            if min(self.passes.needs[position]) == number:
                self.kept[position] = self.code.registers(f"kept{len(self.kept)}", "float", self.size)

    def compute(
        self, number: int, i: Expr, first: Expr, taken: Mapping[Accumulator | Read, Fragment]
    ) -> dict[int, Expr]:
        """The terms that a pass needs, for element `i` of the slab that starts at element `first`."""
        code, passes, element = self.code, self.passes, first + i
        values: dict[int, Expr] = {}
        for position, term in enumerate(passes.terms):
            if number not in (needs := passes.needs[position]):
                continue
            if position in passes.constants or position in passes.per_head:
                value = self._uniform(position, self._row_of_head(element))
            elif isinstance(term, Accumulator | Read):
                value = taken[term](i)
                value = code.let("total", value) if isinstance(term, Accumulator) else value
            elif isinstance(term, Permute):
                value = self._permuted(term, element)
            elif number > min(needs):
                value = self.kept[position][element]
            elif isinstance(term, Select):
                value = code.let(next(self.names), self._selected(term, element, values.__getitem__))
            elif isinstance(term, Round) and term.dtype is DataType.BFloat16:  # in a word's high half it is a float
                value = code.let(next(self.names), as_float(pack(term.dtype, 0.0, values[term.arg])))
            else:
                value = code.let(next(self.names), term_value(term, [values[arg] for arg in operands_of(term)]))
            if position in passes.kept and number == min(needs):
                code.assign(self.kept[position][element], value)
            values[position] = value
        return values

    def end(self, number: int) -> None:
        """Computes what a head's columns share, once a pass has left the operands of its sums."""
        code, terms = self.code, self.passes.terms
        own = [position for position, after in self.passes.per_head.items() if after == number]
        for position in own:
            name = "sums" if isinstance(terms[position], HeadSum) else "of_head"
            self.per_head[position] = code.registers(f"{name}{len(self.per_head)}", "float", 2 * self.heads)
        if own:
            code.comment("Sum over each head: a thread adds up its own columns, and the four lanes of a row meet.")
        with code.unrolled("i", 2 * self.heads if own else 1) as i:
            for position in own:
                term, target = terms[position], self.per_head[position][i]
                if isinstance(term, HeadSum):
                    self._sum(self.kept[term.arg], self.per_head[position], i)
                else:
                    args = [self._uniform(arg, i) for arg in operands_of(term)]
                    code.assign(target, term_value(term, args) if isinstance(term, Apply | Round) else args[0])

    def _sum(self, values: Registers, sums: Registers, i: Expr) -> None:
        code, first = self.code, i // 2 * (self.head // 2) + i % 2 * 2
        code.assign(sums[i], -0.0)
        with code.unrolled("j", self.head // 4) as j:
            code.assign(sums[i], sums[i] + values[first + j // 2 * 4 + j % 2])
        for distance in (1, 2):
            code.assign(sums[i], sums[i] + shuffle(sums[i], self.context.lane ^ distance))

    def _row_of_head(self, element: Expr) -> Expr:
        return (element // (self.head // 2) * 2 if self.heads > 1 else 0) + element // 2 % 2

    def _uniform(self, position: int, row: Expr) -> Expr:
        term = self.passes.terms[position]
        if position in self.per_head:
            return self.per_head[position][row]
        if isinstance(term, Scalar):
            return self.context.scalars[term.index]
        args = [self._uniform(arg, row) for arg in operands_of(term)]
        return args[0] if isinstance(term, Permute) else term_value(term, args)

    def _permuted(self, term: Permute, element: Expr) -> Expr:
        """A map that differs between the lanes of a row takes a choice among their registers."""

        def register(lane: int) -> tuple[int, ...]:
            sources = (term.columns[i // 4 * 8 + lane * 2 + i % 2] for i in range(self.head // 2))
            return tuple(c // 8 * 4 + (i & 2) + c % 2 for i, c in enumerate(sources))

        def value(table: tuple[int, ...]) -> Expr:
            spanned = [head * len(table) + x for head in range(self.heads) for x in table]
            return self.kept[term.arg][lookup(spanned, element)]

        tables = [register(lane) for lane in range(4)]
        result = value(tables[0])
        for lane in range(1, 4):
            if tables[lane] != tables[lane - 1]:
                result = Maths.select(self.context.lane % 4 < lane, result, value(tables[lane]))
        return self.code.let(next(self.names), result)

    def _selected(self, term: Select, element: Expr, value: Callable[[int], Expr]) -> Expr:
        table = [term.which[i // 4 * 8 + i % 2 :: 2][:4] for i in range(self.head // 2)] * self.heads
        of_lane, of_element = lookup_by_lane(table, element, self.context.lane)
        which, result = self.code.let("which", of_lane + of_element), value(term.args[0])
        for number, arg in enumerate(term.args[1:], start=1):
            result = Maths.select(which.equals(number), value(arg), result)
        return result
