"""The layouts that a trace recorded for its tensors, evaluated at the sizes of one call.

Running an op on fake tensors takes up to a millisecond. The trace has run it on symbolic sizes already, and its guards
hold all that the op checked or assumed.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from matweld.frontends.aten import rules
from matweld.frontends.aten.graphs import storage
from matweld.frontends.aten.rules import scaled
from matweld.fusion.ir import Shape, contiguous_strides

# Any other op may make checks that it skips for symbolic sizes, as the scaled products do.
_GUARDED_OPS = {*rules.ARITHMETIC, *rules.LOGIC, *rules.STRUCTURE} - {*scaled.RULES}


class ResultLayout(NamedTuple):
    dtype: torch.dtype
    device: torch.device
    shape: Shape
    strides: Shape
    base: fx.Node | None  # the operand that it is a view of


# For each node: what its last fake tensor was made for, the fake that it is a view of, and the fake itself.
KeptExamples = dict[fx.Node, tuple[object, torch.Tensor | None, torch.Tensor]]


class SymbolicLayouts:
    """A graph's layouts, in which a size or a stride is an integer or a SymPy expression."""

    def __init__(self, graph: fx.Graph) -> None:
        values = {node: node.meta.get("val") for node in graph.nodes}
        tensors = {node: x for node, x in values.items() if isinstance(x, torch.Tensor)}
        self.tensors: dict[fx.Node, ResultLayout] = {}
        for node, x in tensors.items():
            bases = (arg for arg in node.all_input_nodes if arg in tensors and storage(tensors[arg]) == storage(x))
            shape, strides = (tuple(map(_expression, own)) for own in (x.shape, x.stride()))
            self.tensors[node] = ResultLayout(x.dtype, x.device, shape, strides, next(bases, None))
        self.examples: KeptExamples = {}
        self.inputs = graph.find_nodes(op="placeholder")
        self.integers = {node: _expression(values[node]) for node in self.inputs if type(values[node]) is torch.SymInt}


class CallLayouts:
    """The layouts for `inputs`, which must have passed the trace's guards."""

    def __init__(self, symbolic: SymbolicLayouts, inputs: Sequence[Any]) -> None:
        self._tensors = symbolic.tensors
        self._numbers: dict[Any, int] = {}
        for node, given in zip(symbolic.inputs, inputs, strict=True):
            if node in symbolic.integers:
                self._numbers[symbolic.integers[node]] = given
            elif isinstance(given, torch.Tensor):
                traced = self._tensors[node]
                pairs = zip(traced.shape + traced.strides, (*given.shape, *given.stride()), strict=True)
                for expression, number in pairs:
                    if getattr(expression, "is_Symbol", False):
                        self._numbers.setdefault(expression, number)

    def result(self, node: fx.Node, values: dict[fx.Node, Any]) -> ResultLayout | None:
        """The layout of the op's result, or None where running the op on the examples in `values` may give another.

        That leaves out the cases that PyTorch treats apart when sizes are known: a symbolic size that is 0 or 1, and
        the strides of a new tensor that is not row-major.
        """
        if node.target not in _GUARDED_OPS or (traced := self._tensors.get(node)) is None:
            return None
        try:
            if not all(self._is_as_traced(arg, values[arg]) for arg in node.all_input_nodes if arg in self._tensors):
                return None
            shape, strides = self._evaluated(traced.shape), self._evaluated(traced.strides)
        except _Unknown:
            return None
        if any(size < 2 and type(old) is not int for old, size in zip(traced.shape, shape, strict=True)):
            return None
        if traced.base is None and strides != contiguous_strides(shape):
            return None
        return traced._replace(shape=shape, strides=strides)

    def _is_as_traced(self, node: fx.Node, value: Any) -> bool:
        traced, x = self._tensors[node], value.example
        return (x.dtype, x.shape, x.stride()) == (traced.dtype, *map(self._evaluated, (traced.shape, traced.strides)))

    def _evaluated(self, expressions: Sequence[Any]) -> Shape:
        return tuple(map(self._number, expressions))

    def _number(self, expression: Any) -> int:
        if type(expression) is int:
            return expression
        if expression not in self._numbers:
            if expression.is_Integer:
                return int(expression)
            if (combine := _OPERATORS.get(type(expression).__name__)) is None:
                raise _Unknown
            self._numbers[expression] = combine(self._evaluated(expression.args))
        return self._numbers[expression]


class _Unknown(Exception):
    """An expression has a symbol that no input gives, or a function that `_OPERATORS` lacks."""


_OPERATORS: dict[str, Any] = {
    "Add": sum,
    "Mul": math.prod,
    "Max": max,
    "Min": min,
    "FloorDiv": functools.partial(functools.reduce, int.__floordiv__),
}


def _expression(size: int | torch.SymInt) -> Any:
    if isinstance(size, int):
        return size
    return int(size.node.expr) if size.node.expr.is_Integer else size.node.expr
