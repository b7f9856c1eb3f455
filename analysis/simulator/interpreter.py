"""Turns statements into Python functions of one warp, with NumPy across its lanes.

A value that all lanes share stays a Python number. A function returns None, or an iterator of what the warp waits for.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from matweld.analysis.simulator.evaluation import Evaluator, evaluator
from matweld.analysis.simulator.faults import Fault
from matweld.analysis.simulator.registers import RegisterFile, Span
from matweld.analysis.simulator.semantics import HANDLERS
from matweld.analysis.simulator.state import Wait, Warp
from matweld.codegen.expr import Binary, Element, Expr, Registers, Values, Var, constant
from matweld.codegen.ir import Assign, Comment, Declare, For, If, Issue, Let, Operand, Statement

Step = Callable[[Warp], Iterable[Wait] | None]


def prepare(body: Sequence[Statement]) -> Callable[[Warp], Iterator[Wait]]:
    steps = [(statement, _step(statement)) for statement in body if not isinstance(statement, Comment)]

    def block(warp: Warp) -> Iterator[Wait]:
        for warp.statement, step in steps:
            if waits := step(warp):
                yield from waits

    return block


def _step(statement: Statement) -> Step:
    match statement:
        case Let(var, value):
            return _let(var, evaluator(value))
        case Assign(Element(array, index), value):
            at, of = evaluator(index), evaluator(value)
            return lambda warp: warp.values[array].assign(at(warp.values), of(warp.values), warp.mask)
        case Assign(Var() as var, value):
            # Mutable variables are uniform over the lanes that use them, so one number serves.
            return lambda warp: warp.values.__setitem__(var, warp.same(value.evaluator(warp.values)))
        case Declare(array):
            return lambda warp: warp.values.__setitem__(array, RegisterFile(array))
        case Issue():
            return _issue(statement)
        case For() if pinned := _pinned(statement):
            return _pin_all(statement, *pinned)
        case For():
            return _all_at_once(statement) if _is_elementwise(statement) else _loop(statement)
        case If():
            return _branch(statement)
    raise TypeError(f"{statement} does nothing")


def _let(var: Var, evaluate: Evaluator) -> Step:
    may_be_number = var.type != "float"

    def let(warp: Warp) -> None:
        result = evaluate(warp.values)
        warp.values[var] = result.item() if may_be_number and getattr(result, "size", 0) == 1 else result

    return let


def _issue(issue: Issue) -> Step:
    handler, facts = HANDLERS[issue.instruction.family], issue.instruction.facts
    operands = [_operand(*pair) for pair in zip(issue.instruction.operands, issue.args, strict=True)]

    def run(warp: Warp) -> list[Wait] | None:
        wait = handler(warp, *facts, *[operand(warp.values) for operand in operands])
        return None if wait is None else [wait]

    return run


def _operand(operand: Operand, arg: Expr) -> Evaluator:
    if not operand.count and operand.mode == "in":
        return evaluator(arg)
    assert isinstance(arg, Element)
    array, index, count = arg.array, arg.index.evaluator, max(1, operand.count)

    def span(values: Values) -> Span:
        first = index(values)
        if first + count > array.size:
            raise Fault("bounds", f"is out of bounds: it takes {count} registers from {array.name}[{first}]")
        return Span(values[array], slice(first, first + count))

    return span


def _loop(loop: For) -> Step:
    body, bounds = prepare(loop.body), [bound.evaluator for bound in (loop.start, loop.stop, loop.step)]

    def run(warp: Warp) -> Iterator[Wait]:
        for warp.values[loop.var] in range(*[warp.same(bound(warp.values)) for bound in bounds]):
            yield from body(warp)

    return run


def _is_elementwise(loop: For) -> bool:
    """Whether it is maths on registers in which no iteration reads or overwrites what another wrote."""
    maths = [s for s in loop.body if isinstance(s, Let | Assign)]
    if not loop.unrolled or len(maths) < len(loop.body):
        return False
    indices: dict[Expr, list[Expr]] = {}
    for target in (s.target for s in maths if isinstance(s, Assign)):
        if not isinstance(target, Element):
            return False
        indices.setdefault(target.array, []).append(target.index)
    read = (node for statement in maths for node in statement.value.walk() if isinstance(node, Element))
    reads_its_own = all(node.index in indices[node.array] for node in read if node.array in indices)
    return reads_its_own and all(_are_distinct(own, loop) for own in indices.values())


def _are_distinct(indices: list[Expr], loop: For) -> bool:
    """Whether they never repeat over the loop's iterations."""
    match indices:
        case [Binary("+", base, offset)] if offset is loop.var:
            return {loop.var, *(s.var for s in loop.body if isinstance(s, Let))}.isdisjoint(base.walk())
    if any({node for node in index.walk() if isinstance(node, Var)} != {loop.var} for index in indices):
        return False
    taken = [index.evaluator({loop.var: i}) for index in indices for i in range(constant(loop.stop))]
    return len(set(taken)) == len(taken)


def _all_at_once(loop: For) -> Step:
    body, iterations = prepare(loop.body), np.arange(constant(loop.stop))[:, None]

    def run(warp: Warp) -> Iterator[Wait]:
        warp.values[loop.var] = iterations
        return body(warp)

    return run


def _pinned(loop: For) -> tuple[Registers, range] | None:
    """The registers in a row that a loop pins, if it does nothing else and they all exist."""
    match loop.body:
        case [Issue(instruction, [Element(array, index)])] if loop.unrolled and instruction.family == "pin":
            if {node for node in index.walk() if isinstance(node, Var)} == {loop.var}:
                taken = [index.evaluator({loop.var: i}) for i in range(constant(loop.stop))]
                if taken and taken == list(row := range(taken[0], min(taken[-1] + 1, array.size))):
                    return array, row
    return None


def _pin_all(loop: For, array: Registers, row: range) -> Step:
    def run(warp: Warp) -> None:
        warp.statement = loop.body[0]
        HANDLERS["pin"](warp, Span(warp.values[array], slice(row.start, row.stop)))

    return run


def _branch(branch: If) -> Step:
    evaluate, then, otherwise = evaluator(branch.condition), prepare(branch.body), prepare(branch.otherwise)

    def diverge(warp: Warp, condition: Any) -> Iterator[Wait]:
        outer = warp.mask
        for body, taken in ((then, condition), (otherwise, ~condition)) if branch.otherwise else ((then, condition),):
            if warp.activate(taken if outer is None else taken & outer):
                yield from body(warp)
        warp.activate(outer)

    def run(warp: Warp) -> Iterator[Wait]:
        condition = evaluate(warp.values)
        if isinstance(condition, np.ndarray):
            return diverge(warp, condition)
        return then(warp) if condition else otherwise(warp)

    return run
