"""Tries swizzles and paddings on all the addresses that a launch has had in a variable."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from matweld.analysis.banks.layouts import (
    padded,
    padding_text,
    paddings,
    pitches_between,
    swizzle_text,
    swizzles_within,
)
from matweld.analysis.banks.report import Fix
from matweld.analysis.banks.rules import WAVEFRONT, WORD, Integers, Unanalysed
from matweld.analysis.ptx.counting import Priced, costs, report_of
from matweld.analysis.ptx.launch import Launch
from matweld.analysis.ptx.operands import Variable, bits_of
from matweld.analysis.ptx.shared import source_name


class _Change(NamedTuple):
    description: str
    numbers: dict[str, int]
    move: Callable[[Integers], Integers]  # of offsets in the variable


class _Variable:
    def __init__(self, launch: Launch, variable: Variable, accesses: list[Priced]) -> None:
        self.span, self.accesses = launch.layout.spans[variable], accesses
        self.instructions = [launch.program.code[each.position] for each in accesses]
        self.unit = max(WORD, *(each.rule.width for each in accesses))
        self.element = min(
            (max(1, bits_of(each.types[0]) // 8) for each in self.instructions if each.types), default=WORD
        )
        ways = [costs(each)[2] for each in accesses]
        worst = max(range(len(ways)), key=lambda index: ways[index].max())
        row, executions = int(ways[worst].argmax()), accesses[worst].executions
        self.ways = int(ways[worst][row])
        self.worst = accesses[worst]._replace(executions=executions.only([row]))

    def moved(self, priced: Priced, change: _Change) -> Priced:
        addresses = self.span.start + change.move(priced.executions.addresses - self.span.start)
        return priced._replace(executions=priced.executions.moved(addresses))

    def is_cured_by(self, change: _Change) -> bool:
        try:
            return all(costs(self.moved(each, change))[2].max() == 1 for each in (self.worst, *self.accesses))
        except Unanalysed:
            return False

    def paddings(self) -> Iterator[_Change]:
        """A wmma takes one pitch, and its rows stay on multiples of 16 bytes."""
        unit = 16 if any(each.opcode == "wmma" for each in self.instructions) else self.unit
        pitches = pitches_between(self.worst.executions.addresses[0], self.worst.executions.active[0])
        pitches = pitches[:1] if unit > self.unit else [*pitches, WAVEFRONT]
        for pitch, pad in paddings(pitches, unit, len(self.span)):
            yield _Change(*padding_text(pitch, pad, self.element), functools.partial(padded, pitch, pad))

    def swizzles(self) -> Iterator[_Change]:
        if not any(each.opcode == "wmma" for each in self.instructions):
            for swizzle in swizzles_within(len(self.span) - 1, self.unit):
                if len(self.span) % (1 << swizzle.base + swizzle.bits) == 0:  # or it would move bytes past the end
                    yield _Change(*swizzle_text(swizzle, self.element), swizzle)


def fixes(launch: Launch, accesses: list[Priced]) -> tuple[Fix, ...]:
    """A variable is left alone if TMA or an MMA dictates its layout, or if any access of it is not known."""
    program, code = launch.program, launch.program.code
    fixed = {program.origin(operand) for each in code if each.has("bulk") for operand in each.operands[:2]}
    fixed |= {each.variable for each in accesses if code[each.position].opcode in ("wgmma", "tcgen05")}
    fixed |= {program.origin(code[position].address) for position in launch.notes}
    named = dict.fromkeys(each.variable for each in accesses if each.variable and each.variable not in fixed)
    every = {
        name: _Variable(launch, name, [each for each in accesses if each.variable is name]) for name in named if name
    }
    found = []
    for candidates in _Variable.paddings, _Variable.swizzles:
        trials = {name: filter(own.is_cured_by, candidates(own)) for name, own in every.items() if own.ways > 1}
        changes: dict[Any, _Change] = {
            name: change for name, trial in trials.items() for change in itertools.islice(trial, 1)
        }
        if changes:
            moved = [every[x.variable].moved(x, changes[x.variable]) if x.variable in changes else x for x in accesses]  # type: ignore[index]
            numbers = {source_name(name): change.numbers for name, change in changes.items()}
            text = "; ".join(f"in {source_name(name)}, {change.description}" for name, change in changes.items())
            found.append(Fix(text, numbers, report_of(launch, moved)))
    return tuple(found)
