"""Builds kernel IR by running Python, with context managers for loops and branches."""

import copy
from collections.abc import Container, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import TypeVar

from matweld.codegen.expr import SMEM, Const, Element, Expr, ExprLike, Registers, Type, Var, constant, lift
from matweld.codegen.ir import Assign, Comment, Declare, For, If, InstructionCall, Let, Remark, SharedBuffer, Statement
from matweld.codegen.launch import ArgumentParam, Param
from matweld.codegen.primitives import is_called
from matweld.codegen.target import Target
from matweld.fusion.pointwise import POINTWISE

P = TypeVar("P", bound=Param)


class Builder:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.body: list[Statement] = []
        self.params: list[Param] = []
        self.derived: list[tuple[Var, Expr]] = []
        self._scopes: list[tuple[list[Statement], set[str]]] = [(self.body, set())]
        self.prefix = ""
        self._common: Container[int] = ()

    def prefixed(self, prefix: str, common: Container[int]) -> "Builder":
        """Writes the same kernel, and prefixes its parameters' names, unless their argument is among the `common`.

        A parameter that exists already is not made again.
        """
        twin = copy.copy(self)
        twin.prefix, twin._common = prefix, common
        return twin

    def param(self, param: P) -> P:
        if self.prefix and isinstance(param, ArgumentParam):
            for old in self.params:
                if old.var.type == param.var.type and replace(old, var=param.var) == param:
                    return replace(param, var=old.var)
            if param.argument not in self._common or param.var.name in self._scopes[0][1]:
                param.var.name = self.prefix + param.var.name
        self._scopes[0][1].add(param.var.name)
        self.params.append(param)
        return param

    def on_host(self, name: str, value: Expr) -> Var:
        """Names a value of the sizes that the host computes before a launch."""
        self.derived.append((Var(self.prefix + name), value))
        return self.derived[-1][0]

    def from_host(self, var: Var) -> Var:
        """Passes a value from `on_host` to the kernel."""
        return self.param(Param(var)).var

    @property
    def block(self) -> list[Statement]:
        """The statements so far of the innermost loop or branch."""
        return self._scopes[-1][0]

    def shared(self, buffer: SharedBuffer) -> Expr:
        return self.let(buffer.name, SMEM + buffer.offset, buffer.purpose, always=True)

    def emit(self, *calls: InstructionCall) -> None:
        for call in calls:
            if call.instruction.feature is not None:
                self.target.require(call.instruction.feature, call.instruction.name)
            self._append(call)

    def comment(self, text: str) -> None:
        self._append(Comment(text))

    def remark(self, text: str) -> None:
        if text:
            self._append(Remark(text))

    def let(
        self, name: str, value: ExprLike, remark: str = "", always: bool = False, counted_as: Expr | None = None
    ) -> Expr:
        """Names a value, unless it is a constant or has a name already."""
        value = lift(value)
        if isinstance(value, Const | Var) and not always:
            return value
        var = Var(self._fresh(name), value.type, value.bound)
        self.remark(remark)
        self._append(Let(var, value, counted_as=counted_as))
        return var

    def variable(self, name: str, value: ExprLike, below: int, remark: str = "") -> Var:
        """Declares a mutable integer. The bank analyzer tries every value below `below`."""
        var = Var(self._fresh(name), "u32", below)
        self.remark(remark)
        self._append(Let(var, lift(value), mutable=True))
        return var

    def registers(self, name: str, kind: Type, size: int) -> Registers:
        array = Registers(self._fresh(name), kind, size=size)
        self._append(Declare(array))
        return array

    def assign(self, target: Var | Element, value: ExprLike) -> None:
        self._append(Assign(target, lift(value, target.type)))

    def fill(self, array: Registers, value: ExprLike, index: str = "i") -> None:
        with self.unrolled(index, array.size) as i:
            self.assign(array[i], value)

    def loop(
        self, name: str, stop: ExprLike, start: ExprLike = 0, step: ExprLike = 1, following: Expr | None = None
    ) -> AbstractContextManager[Expr]:
        return self._for(For(Var(name), lift(start), lift(stop), lift(step), unrolled=False, following=following))

    def unrolled(self, name: str, count: int | Const) -> AbstractContextManager[Expr]:
        stop = lift(count)
        if constant(stop) == 1:
            return nullcontext(lift(0))
        return self._for(For(Var(name, bound=constant(stop)), lift(0), stop, lift(1), unrolled=True))

    @contextmanager
    def when(self, condition: Expr) -> Iterator[None]:
        known = constant(condition)
        branch = If(condition)
        if known is None:
            self._append(branch)
        with self._inside(self._scopes[-1] if known else (branch.body, set())):
            yield

    @contextmanager
    def otherwise(self) -> Iterator[None]:
        branch = self._scopes[-1][0][-1]
        assert isinstance(branch, If), "otherwise() follows a when() whose condition is not constant"
        with self._inside((branch.otherwise, set())):
            yield

    @contextmanager
    def _for(self, loop: For) -> Iterator[Var]:
        self._append(loop)
        with self._inside((loop.body, set())):
            loop.var.name = self._fresh(loop.var.name)
            yield loop.var

    @contextmanager
    def _inside(self, scope: tuple[list[Statement], set[str]]) -> Iterator[None]:
        self._scopes.append(scope)
        yield
        self._scopes.pop()

    def _append(self, statement: Statement) -> None:
        self._scopes[-1][0].append(statement)

    def _fresh(self, wanted: str) -> str:
        """A name that hides neither a variable nor an op's function."""
        name, count = wanted, 1
        while any(name in names for _, names in self._scopes) or (name in POINTWISE and is_called(POINTWISE[name])):
            count += 1
            name = f"{wanted}_{count}"
        self._scopes[-1][1].add(name)
        return name
