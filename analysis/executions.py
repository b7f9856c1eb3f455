"""Every execution of one statement in a launch, as axes of an array, at a cost that does not grow with the sizes.

Warps and lanes are the last two axes. A loop, a mutable variable, a CTA's index or its rank in the cluster gets an
axis only if something that is asked for depends on it. Any other loop multiplies the counts by its trip count.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from matweld.analysis.banks.rules import Flags, Integers, Unanalysed
from matweld.codegen.expr import BLOCK, GRID, SMEM, THREAD, Binary, Call, Expr, Var, constant, lift
from matweld.codegen.ir import For, KernelIR, Let, SharedBuffer, walk
from matweld.codegen.launch import PointerParam, TensorLayout
from matweld.codegen.primitives import minimum, widen

MAX_WARP_EXECUTIONS = 1 << 15  # the most distinct executions of one statement that are enumerated
Scope = tuple[For | tuple[Expr, bool], ...]  # the loops and branches around a statement


class LaunchValues:
    """The definitions of a kernel's variables, and the values that one launch fixes."""

    def __init__(self, kernel: KernelIR, layouts: Sequence[TensorLayout]) -> None:
        self.definitions = {s.var: s for s in walk(kernel.body) if isinstance(s, Let | For)}
        self.known: dict[Var, Any] = {SMEM: 0, GRID: kernel.launch.ctas(layouts), **kernel.launch.integers(layouts)}
        self.known[THREAD] = np.arange(kernel.launch.threads).reshape(-1, 32)
        # Tensors are taken to start on a 128-byte line, which matters only to cp.async.cg.
        self.known |= {param.var: 0 for param in kernel.launch.params if isinstance(param, PointerParam)}
        self.cluster = kernel.launch.cluster
        ranks = (var for var, s in self.definitions.items() if isinstance(s, Let) and self._is_rank(s))
        self.rank = next(ranks, Var("rank"))
        self.inputs = functools.cache(self._inputs)
        self._buffers = kernel.buffers

    def _is_rank(self, let: Let) -> bool:
        match let.value:
            case Binary("%", left, right):
                return left is BLOCK and constant(right) == self.cluster and not let.mutable
        return False

    def buffers_of(self, address: Expr) -> list[SharedBuffer]:
        """Returns the shared buffers from whose base the address is computed."""
        names = {var.name for var in self.inputs(address)}
        return [buffer for buffer in self._buffers if buffer.name in names]

    def value_of(self, expr: Expr) -> Expr | None:
        """Returns an immutable variable's value. The cluster rank is not expanded, since all clusters share it."""
        definition = self.definitions.get(expr) if isinstance(expr, Var) and expr is not self.rank else None
        if not isinstance(definition, Let) or definition.mutable:
            return None
        return definition.value if definition.counted_as is None else definition.counted_as

    def _inputs(self, expr: Expr) -> frozenset[Var]:
        """Returns the variables that an expression reads, directly or through immutable ones."""
        if not isinstance(expr, Var):
            return frozenset().union(*map(self.inputs, expr.children))
        value = self.value_of(expr)
        return frozenset({expr}) | (frozenset() if value is None else self.inputs(value))

    def without_shifts(self, expr: Expr, unit: int) -> Expr:
        """Drops the terms of a sum that move all lanes alike by a multiple of `unit`."""
        if THREAD not in self.inputs(expr) and self._divisor(expr) % unit == 0:
            return lift(0)
        if (value := self.value_of(expr)) is not None:
            return self.without_shifts(value, unit)
        if isinstance(expr, Binary) and expr.op == "+":
            return self.without_shifts(expr.left, unit) + self.without_shifts(expr.right, unit)
        return expr

    def _divisor(self, expr: Expr) -> int:
        """Returns a common divisor of all values that an expression takes."""
        if (value := self.value_of(expr)) is not None:
            return self._divisor(value)
        match expr:
            case Binary("+" | "*" as op, left, right):
                return (math.gcd if op == "+" else operator.mul)(self._divisor(left), self._divisor(right))
            case Call(callee, [value]) if callee is widen:
                return self._divisor(value)
            case Var() if isinstance(known := self.known.get(expr), int):
                return known
        return 1 if constant(expr) is None else constant(expr)

    def rises_with_cta(self, expr: Expr) -> bool:
        """Says whether an expression provably never decreases from one CTA to the next."""
        if expr is BLOCK or self.inputs(expr).isdisjoint((BLOCK, self.rank)):
            return True
        if (value := self.value_of(expr)) is not None:
            return self.rises_with_cta(value)
        if isinstance(expr, Binary) and (expr.op in "+*" or (expr.op == "/" and BLOCK not in self.inputs(expr.right))):
            return all(map(self.rises_with_cta, expr.children))
        return False


class _LazyBindings(dict[Var, Any]):
    """Evaluates a variable when it is first asked for."""

    def __init__(self, launch: LaunchValues, given: dict[Var, Any]) -> None:
        super().__init__(given)
        self.launch, self.size = launch, len(given[THREAD])
        self.axes: list[Var] = []

    def __missing__(self, var: Var) -> Any:
        definition, value = self.launch.definitions.get(var), self.launch.value_of(var)
        if value is not None:
            self[var] = value.evaluator(self)
        elif isinstance(definition, For):
            start, step = definition.start.evaluator(self), definition.step.evaluator(self)
            self[var] = start + step * self._axis(var, max(1, int(np.max(self.trips(definition)))))
        elif var is BLOCK and self.launch.rank in self:
            size = self.launch.cluster
            self[var] = self._axis(var, self[GRID] // size) * size + self[self.launch.rank]
        elif var is self.launch.rank and BLOCK in self:
            self[var] = self[BLOCK] % self.launch.cluster
        elif var is BLOCK or (definition is not None and var.bound is not None):
            self[var] = self._axis(var, var.bound or self[GRID])
        else:
            raise Unanalysed(f"it depends on {var.name}, which is known only at run time")
        return self[var]

    def trips(self, loop: For) -> Integers:
        start, stop, step = (bound.evaluator(self) for bound in (loop.start, loop.stop, loop.step))
        return np.maximum(0, -((start - stop) // step))

    def _axis(self, var: Var, count: int) -> Integers:
        self.axes.append(var)
        self.size *= count
        if self.size > MAX_WARP_EXECUTIONS:
            names = ", ".join(axis.name for axis in self.axes)
            raise Unanalysed(
                f"it depends on {names}, which take more than {MAX_WARP_EXECUTIONS:,} values over the warps"
            )
        return np.arange(count).reshape(-1, *[1] * (len(self.axes) + 1))


def _tightened(launch: LaunchValues, scope: Scope) -> Scope:
    """A guard `i + ahead < end` becomes part of the bound of the loop over `i`, whose trips can then be counted."""
    entries = list(scope)
    for guard in scope:
        match guard:
            case Binary("<", Binary("+", var, ahead), end), True:
                fixed = launch.inputs(ahead) | launch.inputs(end)
                for place, loop in enumerate(entries):
                    if isinstance(loop, For) and loop.var is var and not loop.unrolled and var not in fixed:
                        entries[place] = replace(loop, stop=minimum(loop.stop, end - minimum(ahead, end)))
                        entries = [entry for entry in entries if entry is not guard]
                        break
            case Var() as condition, True if (own := _share(launch, condition, entries)) is not None:
                entries = own
    return tuple(entries)


def _share(launch: LaunchValues, condition: Var, entries: list[Any]) -> list[Any] | None:
    """A branch that is counted as `tile < count` takes so many of a launch's tiles, whichever loop deals them out."""
    definition = launch.definitions.get(condition)
    counted = definition.counted_as if isinstance(definition, Let) else None
    if not isinstance(counted, Binary) or counted.op != "<":
        return None
    count, inputs = counted.right, launch.inputs(counted.left)
    own = [entry for entry in entries if isinstance(entry, For) or entry[0] is not condition]
    for place, loop in enumerate(own):
        if isinstance(loop, For) and loop.var in inputs:
            own[place] = replace(loop, stop=count)
            return own
    return [For(Var("tile"), counted.left, count, count, unrolled=False), *own]


class Executions:
    """All executions of one statement. `results` holds the values of `exprs`, and `active` the lanes that run."""

    def __init__(self, launch: LaunchValues, scope: Scope, exprs: Sequence[Expr]) -> None:
        self._launch, self._values = launch, _LazyBindings(launch, launch.known)
        values, scope = self._values, _tightened(launch, scope)
        results = [expr.evaluator(values) for expr in exprs]
        active = np.ones(values[THREAD].shape, bool)
        for entry in scope:
            if isinstance(entry, tuple):
                active = active & (entry[0].evaluator(values) == entry[1])
        self._counted: list[For] = []
        loops = [entry for entry in scope if isinstance(entry, For)]
        bounds = frozenset().union(*(launch.inputs(loop.stop) for loop in loops))
        for loop in reversed(loops):
            # A tightened bound may depend on an inner loop, which then needs an axis and must not be counted too.
            if loop.var not in values and loop.var not in bounds and self._can_count(loop):
                self._counted.append(loop)
            else:
                active = active & (values[loop.var] < loop.stop.evaluator(values))
        active = active & (self._repeats(0) > 0)  # no cluster has more trips than the first
        self.active: Flags
        *self.results, self.active = np.broadcast_arrays(*results, active)

    def total(self, cost: Integers) -> int:
        """Sums a cost over the launch. It has the shape of `active` without the lane axis."""
        values = self._values
        cost = cost.reshape((1,) * (len(values.axes) + 1 - cost.ndim) + cost.shape + (1,))
        for axis, var in enumerate(reversed(values.axes)):
            if isinstance(self._launch.definitions.get(var), Let) and var is not self._launch.rank:
                if np.ptp(cost, axis).any():
                    raise Unanalysed(f"its cost changes with {var.name}, whose values are known only at run time")
                cost = cost.max(axis, keepdims=True)
        exact = cost.astype(object)  # totals can pass 2^63
        if BLOCK in values:
            return int((exact * self._repeats(0)).sum())
        size = self._launch.cluster if self._launch.rank in values else 1
        in_cluster = functools.cache(lambda number: int((exact * self._repeats(number * size)).sum()))
        return _sum_of_decreasing(in_cluster, 0, values[GRID] // size - 1)

    def _can_count(self, loop: For) -> bool:
        """Says whether a loop's trip count is warp-uniform, and gives an axis to whatever else it varies with."""
        launch, values = self._launch, self._values
        limits = launch.inputs(loop.stop) | launch.inputs(loop.step)
        for var in sorted(limits | launch.inputs(loop.start), key=lambda var: var.name):
            definition = launch.definitions.get(var)
            if isinstance(definition, Let) and definition.mutable:
                raise Unanalysed(f"the trips of its loop over {loop.var.name} depend on {var.name}")
            if (
                isinstance(definition, For)
                or var is launch.rank
                or (var is BLOCK and (var in limits or not launch.rises_with_cta(loop.start)))
            ):
                values.__getitem__(var)
        return np.shape(self._in_cta(0).trips(loop))[-1:] != (32,)

    def _in_cta(self, cta: int) -> _LazyBindings:
        """Returns the values in one CTA. If the rank has an axis, `cta` is the first of a cluster."""
        return _LazyBindings(self._launch, {BLOCK: cta + self._values.get(self._launch.rank, 0), **self._values})

    def _repeats(self, cta: int) -> Any:
        values = self._in_cta(cta)
        trips = (np.atleast_2d(values.trips(loop)).astype(object) for loop in self._counted)
        return functools.reduce(np.multiply, trips, np.ones((1, 1), object))


def _sum_of_decreasing(term: Callable[[int], int], first: int, last: int) -> int:
    """Sums a non-increasing term by bisection, since it is constant between two equal values."""
    if term(first) == term(last):
        return term(first) * (last - first + 1)
    middle = (first + last) // 2
    return _sum_of_decreasing(term, first, middle) + _sum_of_decreasing(term, middle + 1, last)
