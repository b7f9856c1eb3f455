"""Turns statements into Python functions of one warp, with NumPy across its lanes.

A value that all lanes share stays a Python number. A function returns None, or an iterator of what the warp waits for.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from matweld.analysis.simulator.evaluation import Evaluator, evaluator
from matweld.analysis.simulator.faults import Fault
from matweld.analysis.simulator.loops import is_vectorizable, pinned
from matweld.analysis.simulator.registers import RegisterFile, RegisterSpan
from matweld.analysis.simulator.semantics.handlers import handler_of
from matweld.analysis.simulator.state import Wait, Warp
from matweld.codegen.expr import Bindings, Element, Expr, Registers, Var, constant
from matweld.codegen.ir import Assign, Comment, Declare, For, If, InstructionCall, Let, Operand, Statement

WarpFunction = Callable[[Warp], Iterable[Wait] | None]
TripCounts = tuple[int, ...]  # the trip counts of the enclosing vectorized loops, the innermost first


def prepare(body: Sequence[Statement], shape: TripCounts = ()) -> Callable[[Warp], Iterator[Wait]]:
    functions = [(statement, _compile(statement, shape)) for statement in body if not isinstance(statement, Comment)]

    def block(warp: Warp) -> Iterator[Wait]:
        for warp.statement, function in functions:
            if waits := function(warp):
                yield from waits

    return block


def _compile(statement: Statement, shape: TripCounts) -> WarpFunction:
    match statement:
        case Let(var, Element() as element):
            read = evaluator(element)
            return _let(var, lambda values: read(values).copy())  # the register may change afterwards
        case Let(var, value):
            return _let(var, evaluator(value))
        case Assign(Element(array, index), value):
            at, of = evaluator(index), evaluator(value)
            return lambda warp: warp.values[array].assign(at(warp.values), of(warp.values), warp.mask)
        case Assign(Var() as var, value):
            # Mutable variables are uniform over the lanes that use them, so one number serves.
            return lambda warp: warp.values.__setitem__(var, warp.same(value.evaluator(warp.values)))
        case Declare(array):
            return lambda warp: warp.values.__setitem__(array, RegisterFile(array, shape))
        case InstructionCall():
            return _vectorized_load(statement, shape) if shape else _call(statement)
        case For(following=Expr() as following):
            return _loop_by_value(statement, following)
        case For() if registers := pinned(statement):
            return _pin_all(statement.body[0], *registers)
        case For():
            return _vectorized(statement, shape) if shape or is_vectorizable(statement) else _loop(statement)
        case If():
            return _branch(statement)
    raise TypeError(f"{statement} does nothing")


def _let(var: Var, evaluate: Evaluator) -> WarpFunction:
    may_be_number = var.type != "float"

    def let(warp: Warp) -> None:
        result = evaluate(warp.values)
        warp.values[var] = result.item() if may_be_number and getattr(result, "size", 0) == 1 else result

    return let


def _call(call: InstructionCall) -> WarpFunction:
    handler = handler_of(call.instruction)
    operands = [_operand(*pair) for pair in zip(call.instruction.operands, call.args, strict=True)]

    def run(warp: Warp) -> list[Wait] | None:
        wait = handler(warp, *[operand(warp.values) for operand in operands])
        return None if wait is None else [wait]

    return run


def _operand(operand: Operand, arg: Expr) -> Evaluator:
    if not operand.count and operand.mode == "in":
        return evaluator(arg)
    assert isinstance(arg, Element)
    array, index, count = arg.array, arg.index.evaluator, max(1, operand.count)

    def span(values: Bindings) -> RegisterSpan:
        first = index(values)
        if first + count > array.size:
            raise Fault("bounds", f"is out of bounds: it takes {count} registers from {array.name}[{first}]")
        return RegisterSpan(values[array], slice(first, first + count))

    return span


def _loop(loop: For) -> WarpFunction:
    body, bounds = prepare(loop.body), [bound.evaluator for bound in (loop.start, loop.stop, loop.step)]

    def run(warp: Warp) -> Iterator[Wait]:
        for warp.values[loop.var] in range(*[warp.same(bound(warp.values)) for bound in bounds]):
            yield from body(warp)

    return run


def _loop_by_value(loop: For, following: Expr) -> WarpFunction:
    body = prepare(loop.body)

    def run(warp: Warp) -> Iterator[Wait]:
        value, stop = (warp.same(bound.evaluator(warp.values)) for bound in (loop.start, loop.stop))
        while value < stop:
            warp.values[loop.var] = value
            yield from body(warp)
            value = warp.same(following.evaluator(warp.values))

    return run


def _vectorized(loop: For, outer: TripCounts) -> WarpFunction:
    count = constant(loop.stop)
    body, iterations = prepare(loop.body, (count, *outer)), np.arange(count).reshape(count, *[1] * len(outer), 1)

    def run(warp: Warp) -> Iterator[Wait]:
        warp.values[loop.var] = iterations
        return body(warp)

    return run


def _vectorized_load(load: InstructionCall, shape: TripCounts) -> WarpFunction:
    """Runs a load in a vectorized loop. Each iteration's load is still an access of its own, in program order."""
    handler = handler_of(load.instruction)
    span, address = (_operand(*pair) for pair in zip(load.instruction.operands, load.args, strict=True))
    iterations = [iteration[::-1] for iteration in np.ndindex(shape[::-1])]

    def run(warp: Warp) -> None:
        (file, registers), addresses = span(warp.values), np.broadcast_to(address(warp.values), (*shape, 32))
        for iteration in iterations:
            handler(warp, RegisterSpan(file, (registers, *iteration)), addresses[iteration])

    return run


def _pin_all(pin: Statement, array: Registers, registers: slice) -> WarpFunction:
    def run(warp: Warp) -> None:
        warp.statement = pin
        warp.values[array].pin(registers)

    return run


def _branch(branch: If) -> WarpFunction:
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
