"""A formula with a head, for threads that each hold a few runs of that head's columns.

Nothing moves between lanes. A permuted term is computed for the columns that it comes from, and so reads those. Where
the same thread holds them anyway, as it does for both kinds of rotary positions, that takes no further load.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from matweld.codegen.builder import Builder
from matweld.codegen.expr import Expr, lift
from matweld.codegen.primitives import Maths
from matweld.fusion.formula import Formula, HeadSum, Permute, Read, Scalar, Select, operands_of
from matweld.scheduler.elementwise.kernels import RUN
from matweld.scheduler.formula import term_value

Table = tuple[int, ...]


@dataclass(frozen=True)
class Columns:
    """The column of a head that each element of a run stands for, in each lane."""

    packed: bytes

    @classmethod
    def of(cls, table: np.ndarray) -> "Columns":
        return cls(table.astype(np.int64).tobytes())

    @property
    def table(self) -> np.ndarray:
        return np.frombuffer(self.packed, np.int64).reshape(-1, RUN)

    def mapped(self, columns: Sequence[int]) -> "Columns":
        return Columns.of(np.array(columns)[self.table]) if columns else self


class Window(NamedTuple):
    """What a thread loads of a `read`: `width` neighbouring columns from each of `starts`, a table by lane."""

    read: int
    starts: tuple[Table, ...]
    width: int


def window(read: int, columns: Columns, is_aligned: bool, least: int) -> tuple[Window, Table]:
    """The narrowest aligned load that has the columns, or else a load for each. Also the place of each in it."""
    table = columns.table
    for count in (x for x in (least, 4, RUN) if is_aligned and x >= least):
        starts = table[:, :1] // count * count
        places = table - starts
        if (places == places[0]).all() and places.min() >= 0 and places.max() < count:
            return Window(read, (tuple(starts[:, 0].tolist()),), count), tuple(places[0].tolist())
    singles = list(map(tuple, table.T.tolist()))
    distinct = list(dict.fromkeys(singles))
    return Window(read, tuple(distinct), 1), tuple(map(distinct.index, singles))


def _holds(mask: Sequence[bool], index: Expr) -> Expr:
    if all(mask):
        return lift(True)
    return (lift(sum(bool(bit) << number for number, bit in enumerate(mask))) >> index & 1).equals(1)


class RowFormula:
    """`per_head` are the terms with one value for a whole head. A term's stage is the most sums on a path to it."""

    def __init__(self, maths: Formula, uniform_reads: Sequence[int]) -> None:
        self.maths, self.per_head = maths, maths.per_head(uniform_reads)
        self.stages: list[int] = []
        for term in maths.terms:
            self.stages.append(max((self.stages[x] for x in operands_of(term)), default=0) + isinstance(term, HeadSum))

    def operands(self, position: int, columns: Columns) -> list[tuple[int, Columns]]:
        """The values that a term takes in these columns."""
        term = self.maths.terms[position]
        if isinstance(term, Permute):
            return [(term.arg, columns.mapped(term.columns))]
        if isinstance(term, Select):
            return [(term.args[number], columns) for number in np.unique(columns.mapped(term.which).table)]
        return [(arg, columns) for arg in operands_of(term)]

    def reached(self, roots: Sequence[int], columns: Columns) -> list[tuple[int, Columns]]:
        """What the roots take in these columns, in order, but for the terms that are the same in all."""
        found: dict[tuple[int, Columns], None] = {}
        pending = [(root, columns) for root in roots]
        for value in pending:
            if value not in found and value[0] not in self.per_head:
                found[value] = None
                pending += self.operands(*value)
        return sorted(found, key=lambda value: value[0])

    def reads(self, columns: Columns) -> Iterator[tuple[int, Columns]]:
        """Each read that varies along a head, with the tensor's columns that a run needs."""
        summed = (term.arg for term in self.maths.terms if isinstance(term, HeadSum))
        for position, own in self.reached([*summed, *self.maths.results], columns):
            if isinstance(term := self.maths.terms[position], Read):
                yield term.index, own.mapped(term.columns)


class HeadValues:
    """The values of a formula for one head. `read` gives an element of a run, or with no columns the head's value."""

    def __init__(
        self,
        code: Builder,
        formula: RowFormula,
        lane: Expr,
        scalars: Sequence[Expr],
        read: Callable[[int, Columns | None, Expr], Expr],
    ) -> None:
        self.code, self.formula, self.lane, self.scalars, self.read = code, formula, lane, scalars, read
        self.per_head: dict[int, Expr] = {}  # the caller adds each sum

    def reach_stage(self, stage: int) -> None:
        """Computes the terms for the whole head that the sums up to this stage allow."""
        for position, term in enumerate(self.formula.maths.terms):
            is_due = position in self.formula.per_head and self.formula.stages[position] == stage
            if is_due and not isinstance(term, HeadSum):
                args = [self.per_head[arg] for arg in operands_of(term)]
                self.per_head[position] = self._value(position, None, lift(0), args)

    def of_element(self, roots: Sequence[int], columns: Columns, i: Expr) -> list[Expr]:
        values: dict[tuple[int, Columns], Expr] = {}

        def known(position: int, own: Columns) -> Expr:
            return self.per_head[position] if position in self.per_head else values[position, own]

        for position, own in self.formula.reached(roots, columns):
            args = list(itertools.starmap(known, self.formula.operands(position, own)))
            values[position, own] = self._value(position, own, i, args)
        return [known(root, columns) for root in roots]

    def _value(self, position: int, columns: Columns | None, i: Expr, args: list[Expr]) -> Expr:
        match term := self.formula.maths.terms[position]:
            case Read(index, own):
                return self.read(index, columns and columns.mapped(own), i)
            case Scalar(index):
                return self.scalars[index]
            case Permute():
                return args[0]
            case Select(which):
                assert columns is not None
                value = self._selected(columns.mapped(which).table, i, args)
                return value if len(args) == 1 else self.code.let(f"t{position}", value)
        return self.code.let(f"t{position}", term_value(term, args))

    def _selected(self, which: np.ndarray, i: Expr, args: list[Expr]) -> Expr:
        value = args[-1]
        for number, arg in zip(np.unique(which), args[:-1], strict=False):
            rows = list(map(tuple, (which == number).tolist()))
            patterns = filter(any, dict.fromkeys(rows))
            cases = (_holds([row == own for row in rows], self.lane) & _holds(own, i) for own in patterns)
            value = Maths.select(functools.reduce(operator.or_, cases), arg, value)
        return value
