"""Straight-line maths on one element: an epilogue or a prologue. It names no tensor or size, so it can key a kernel.

A formula with a `head` may also take values from the other columns of the element's head, and so names its width.
"""

import itertools
from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from matweld.fusion.dtypes import DataType
from matweld.fusion.pointwise import PointwiseOp

_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "truediv": "/"}
_LONG = 60  # characters of a value that is written inside another


@dataclass(frozen=True)
class Accumulator:
    """What the kernel has summed in fp32: a product, the second of a dual GEMM with `index` 1, or a reduction."""

    index: int = 0


@dataclass(frozen=True)
class Read:
    """The element of the formula's tensor input `index`. With `columns`, column `c` of a head reads `columns[c]`."""

    index: int
    columns: tuple[int, ...] = ()


@dataclass(frozen=True)
class Scalar:
    """The run-time scalar `index`."""

    index: int


@dataclass(frozen=True)
class Literal:
    text: str  # `float.hex`: as floats, 0.0 would equal -0.0 and NaN would not equal itself

    @property
    def value(self) -> float:
        return float.fromhex(self.text)

    def __str__(self) -> str:
        return f"{self.value:.7g}"


@dataclass(frozen=True)
class Apply:
    op: PointwiseOp
    args: tuple[int, ...]


@dataclass(frozen=True)
class Round:
    dtype: DataType
    arg: int


@dataclass(frozen=True)
class Permute:
    """In column `c` of a head, the value that `arg` has in column `columns[c]` of the same head."""

    columns: tuple[int, ...]
    arg: int


@dataclass(frozen=True)
class Select:
    """In column `c` of a head, the value of `args[which[c]]`."""

    which: tuple[int, ...]
    args: tuple[int, ...]


@dataclass(frozen=True)
class HeadSum:
    """In each column of a head, the sum of `arg` over that head."""

    arg: int


Term = Accumulator | Read | Scalar | Literal | Apply | Round | Permute | Select | HeadSum


def operands_of(term: Term) -> tuple[int, ...]:
    if isinstance(term, Apply | Select):
        return term.args
    return (term.arg,) if isinstance(term, Round | Permute | HeadSum) else ()


class Text(NamedTuple):
    """A printed expression, with its outermost operator if it has one."""

    text: str
    operator: str = ""

    @property
    def enclosed(self) -> str:
        return f"({self.text})" if self.operator else self.text

    def joined(self, operator: str, right: "Text") -> "Text":
        if operator not in ("+", "-"):
            return Text(f"{self.enclosed} {operator} {right.enclosed}", operator)
        return Text(
            f"{self.text} {operator} {right.enclosed if right.operator in ('+', '-') else right.text}", operator
        )


def applied(op: PointwiseOp, args: Sequence[Text]) -> Text:
    if op.name in _INFIX:
        return args[0].joined(_INFIX[op.name], args[1])
    return Text(f"{op.name}({', '.join(arg.text for arg in args)})")


def slices(columns: Sequence[int]) -> str:
    """Columns as Python's slices, such as "64:128, 0:64"."""
    found, start = [], 0
    while start < len(columns):
        first, end = columns[start], start + 1
        step = columns[end] - first if end < len(columns) else 0
        while step > 0 and end < len(columns) and columns[end] == columns[end - 1] + step:
            end += 1
        run = f"{first}:{columns[end - 1] + 1}" + (f":{step}" if step > 1 else "")
        found.append(run if end > start + 1 else str(first))
        start = end
    return ", ".join(found)


def choice_text(which: Sequence[int], options: Sequence[str]) -> str:
    """Each option with the columns that take it, such as "a at [0:64], b at [64:128]"."""
    places = (slices([c for c, own in enumerate(which) if own == i]) for i in range(len(options)))
    return ", ".join(f"{option} at [{at}]" for option, at in zip(options, places, strict=True))


def map_text(columns: Sequence[int]) -> str:
    """A map of columns as a rule for each range of `c`, if it has such rules, and otherwise as slices."""
    for rule, holds in (("c ^ 1", lambda c: c ^ 1), ("c / 2", lambda c: c // 2)):
        count = len(list(itertools.takewhile(lambda c: columns[c] == holds(c), range(len(columns)))))  # noqa: B023
        if count == len(columns):
            return rule
        if count > 3:
            return f"{rule} if c < {count}, then {map_text(columns[count:])}"
    return f"{columns[0]}" if len(set(columns)) == 1 else slices(columns)


def _outermost_operator(total: str) -> str:
    if " + " in total:
        return "+"
    return "*" if "@" in total else ""


@dataclass(frozen=True)
class Formula:
    """A list of terms, which refer to earlier terms by position. Each result is the term that one output takes."""

    terms: tuple[Term, ...]
    results: tuple[int, ...]
    head: int = 0  # the columns of a head, if a term depends on them

    @property
    def arguments(self) -> int:
        return sum(isinstance(term, Scalar) for term in self.terms)

    @property
    def uses(self) -> Counter[int]:
        """How often each term is an operand or a result."""
        return Counter([*(position for term in self.terms for position in operands_of(term)), *self.results])

    def per_head(self, reads: Container[int]) -> set[int]:
        """The terms that have one value for a whole head, if these of the reads have."""
        found: set[int] = set()
        for position, term in enumerate(self.terms):
            if isinstance(term, Apply | Round | Permute):
                is_uniform = found.issuperset(operands_of(term))
            else:
                is_uniform = (
                    term.index in reads if isinstance(term, Read) else not isinstance(term, Accumulator | Select)
                )
            if is_uniform:
                found.add(position)
        return found

    def live_columns(self) -> list[set[int]]:
        """For each term, the columns of a head in which some result depends on it."""
        every = range(self.head)
        live = [set(every if position in self.results else ()) for position in range(len(self.terms))]
        for term, own in zip(self.terms[::-1], live[::-1], strict=True):
            for number, arg in enumerate(operands_of(term)):
                if isinstance(term, Permute):
                    live[arg].update(term.columns[c] for c in own)
                elif isinstance(term, Select):
                    live[arg].update(c for c in own if term.which[c] == number)
                else:
                    live[arg].update(every if own and isinstance(term, HeadSum) else own)
        return live

    def written(
        self,
        results: Sequence[str],
        totals: Sequence[str],
        reads: Sequence[str],
        scalars: Sequence[str],
        prefix: str = "y",
    ) -> list[str]:
        """The formula as text. Each of `results` has a `{}` for its value. A long or shared term gets a name."""
        lines: list[str] = []
        values: list[Text] = []
        uses = self.uses
        for position, term in enumerate(self.terms):
            match term:
                case Accumulator(index):
                    value = Text(totals[index], _outermost_operator(totals[index]))
                case Read(index, columns) if columns:
                    value = Text(f"{reads[index]}[{map_text(columns)}]")
                case Read(index) | Scalar(index):
                    value = Text((reads if isinstance(term, Read) else scalars)[index])
                case Literal():
                    value = Text(str(term))
                case Apply(op, args):
                    value = applied(op, [values[arg] for arg in args])
                case Round(dtype, arg):
                    value = Text(f"{dtype.name}({values[arg].text})")
                case Permute(columns, arg):
                    value = Text(f"{values[arg].enclosed}[{map_text(columns)}]")
                case Select(which, args):
                    value = Text(f"select({choice_text(which, [values[arg].text for arg in args])})")
                case HeadSum(arg):
                    value = Text(f"sum_over_head({values[arg].text})")
            is_long = len(value.text) > _LONG and position not in self.results
            if (is_long or uses[position] > 1) and not isinstance(term, Read | Scalar | Literal):
                name = f"{prefix}{len(lines)}"
                lines.append(f"{name} = {value.text}")
                value = Text(name)
            values.append(value)
        return lines + [form.format(values[x].text) for form, x in zip(results, self.results, strict=True)]
