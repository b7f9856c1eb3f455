"""The builder through which each ATen op's rule adds IR nodes. It reads dtypes and layouts off fake tensors."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx.node import map_aggregate

from matweld.frontends.aten.continuity import is_continuous
from matweld.fusion import ir
from matweld.fusion.dtypes import HALF_TYPES, DataType, data_type, number_type
from matweld.fusion.errors import InputError
from matweld.fusion.pointwise import POINTWISE, overloads
from matweld.fusion.writes import Write
from matweld.runtime.torch_private import is_non_overlapping_and_dense_or_false


@dataclass(eq=False)
class Traced:
    """A tensor, or a number that is given at run time. `fill` is the scalar that every element equals, if known."""

    node: ir.Node
    example: Any
    fill: ir.Node | None = None


@dataclass(frozen=True)
class Derived:
    """A number that follows from the geometry."""

    example: ir.Number


OpInput = Traced | Derived | ir.Node | ir.Number
OpRule = Callable[..., Any]


def rule(table: dict[Any, OpRule], names: str) -> Callable[[OpRule], OpRule]:
    """Enters a function as the rule of these ATen ops."""

    def register(function: OpRule) -> OpRule:
        table.update(dict.fromkeys(overloads(names), function))
        return function

    return register


def examples(args: Any) -> Any:
    return map_aggregate(args, lambda arg: arg.example if isinstance(arg, Traced | Derived) else arg)


def memory_order(tensor: torch.Tensor) -> tuple[int, ...]:
    """Returns the tensor's axes in their order in memory, from the outermost."""
    every, strides = range(tensor.ndim), tensor.stride()
    return tuple(every if tensor.is_contiguous() else sorted(every, key=lambda axis: -strides[axis]))


def _is_dense(x: torch.Tensor) -> bool:
    return (x.layout is torch.strided and x.is_contiguous()) or is_non_overlapping_and_dense_or_false(x)


def _dense_order(x: Any) -> tuple[int, ...]:
    if not isinstance(x, torch.Tensor):
        return ()
    return memory_order(x) if _is_dense(x) else tuple(range(x.ndim))


def _permuted(part: Any, order: tuple[int, ...]) -> Any:
    """An op may give None for a part that it was told not to compute."""
    return part if part is None or list(order) == sorted(order) else part.permute(order)


def _require_fit(number: ir.Number, dtype: DataType) -> None:
    if dtype.value.is_floating_point and torch.finfo(dtype.value).max < abs(number) < math.inf:
        raise InputError(f"PyTorch rejects {number}, which cannot be converted to {dtype.value} without overflow")


class _Fitted(ir.Cast):
    """A cast that checks on each call that its number fits the dtype."""

    def evaluate(self, dtype: torch.dtype, *args: torch.Tensor) -> torch.Tensor:
        _require_fit(args[0].item(), self.dtype)
        return super().evaluate(dtype, *args)


class IrBuilder:
    """Adds nodes to `graph`. `result` is the fake result of the ATen op that is being converted."""

    def __init__(self) -> None:
        self.graph = ir.Graph()
        self.result: Any = None
        self._viewed: dict[ir.Node, ir.Node] = {}

    @property
    def dtype(self) -> DataType:
        return data_type(self.result.dtype)

    @property
    def inner_dtype(self) -> DataType:
        """The dtype of the intermediate values within one op, which eager keeps in fp32."""
        return DataType.Float if self.dtype in HALF_TYPES else self.dtype

    def node(self, x: OpInput) -> ir.Node:
        if isinstance(x, Traced):
            return x.node
        if isinstance(x, Derived):
            return self.graph.add(ir.SizeConstant(number_type(x.example), (), x.example))
        return x if isinstance(x, ir.Node) else self.graph.add(ir.Constant(number_type(x), (), x))

    def operand(self, x: OpInput) -> ir.Node:
        return (x.fill or x.node) if isinstance(x, Traced) else self.node(x)

    def op(self, name: str, *args: OpInput, dtype: DataType | None = None) -> ir.Node:
        """Adds the last pointwise op of a rule, which has the dtype of the result."""
        op = POINTWISE[name]
        dtype = DataType.Bool if op.result == "bool" else dtype or self.dtype
        return self.graph.add(ir.Pointwise(dtype, tuple(map(self.operand, args)), op))

    def inner_op(self, name: str, *args: OpInput) -> ir.Node:
        """Adds a pointwise op whose result is an intermediate value of the rule."""
        return self.op(name, *args, dtype=self.inner_dtype)

    def scaled(self, x: OpInput, factor: OpInput) -> OpInput:
        return x if factor == 1 else self.inner_op("mul", x, factor)

    def rounded(self, x: OpInput, dtype: DataType) -> ir.Node:
        """Returns the operand with the value that it has in `dtype`."""
        if isinstance(x, bool | int | float):
            return self.graph.add(ir.Constant(dtype, (), dtype.rounded(x)))
        if isinstance(x, Derived):
            return self.graph.add(ir.SizeConstant(dtype, (), dtype.rounded(x.example)))
        node = self.operand(x)
        if type(node) is ir.Constant and dtype.value.is_floating_point:
            return self.rounded(node.value, dtype)
        if node.dtype in (dtype, DataType.Bool) or (node.dtype in HALF_TYPES and dtype is DataType.Float):
            return node
        return self.graph.add(ir.Cast(dtype, (node,)))

    def fitted(self, x: OpInput) -> ir.Node:
        """Returns the operand in the result's dtype, for an op that refuses a number beyond that dtype's range."""
        if not isinstance(x, Traced):
            _require_fit(examples(x), self.dtype)
        elif isinstance(node := self.operand(x), ir.Constant):
            _require_fit(node.value, self.dtype)
        elif node.is_scalar:
            return self.graph.add(_Fitted(self.dtype, (node,)))
        return self.rounded(x, self.dtype)

    def view(self, x: ir.Node, axes: Sequence[int | None], shape: Sequence[int] | None = None) -> ir.Node:
        kept = [1 if axis is None else x.shape[axis] for axis in axes]
        sizes = tuple(ir.DYNAMIC if new == old else new for old, new in zip(kept, shape or kept, strict=True))
        if list(axes) == list(range(len(x.shape))) and set(sizes) <= {ir.DYNAMIC}:
            return x
        return self.graph.add(ir.View(x.dtype, (x,), tuple(axes), sizes))

    def expand(self, x: ir.Node, shape: Sequence[int]) -> ir.Node:
        return self.view(x, [*[None] * (len(shape) - len(x.shape)), *range(len(x.shape))], shape)

    def reshape(self, x: ir.Node, shape: Sequence[int]) -> ir.Node:
        if isinstance(x, ir.Reshape) and x.args[0].shape == tuple(shape):
            return x.args[0]
        return x if x.shape == tuple(shape) else self.graph.add(ir.Reshape(x.dtype, (x,), tuple(shape)))

    def slice(self, x: ir.Node, axis: int, part: slice) -> ir.Node:
        axis %= len(x.shape)
        start, stop, step = part.indices(x.shape[axis])
        if (start, stop, step) == (0, x.shape[axis], 1):
            return x
        return self.graph.add(ir.Slice(x.dtype, (x,), axis, slice(start, max(start, stop), step)))

    def arrange(self, x: ir.Node, order: tuple[int, ...]) -> ir.Node:
        if isinstance(x, ir.Arrange) and x.order == order:
            return x
        return self.graph.add(ir.Arrange(x.dtype, (x,), order))

    def root(self, node: ir.Node) -> ir.Node:
        """Returns the node whose memory this one may share."""
        while isinstance(node, ir.Alias) or node in self._viewed:
            node = self._viewed.get(node) or node.args[0]
        return node

    def as_in_eager(self, value: Traced) -> ir.Node:
        """Returns the tensor in eager's layout. Views of inputs and of PyTorch's own results have it already."""
        is_ours = not isinstance(self.root(value.node), ir.TensorInput | Write | ir.Foreign | ir.Pick)
        if is_ours and value.example.ndim and _is_dense(value.example):
            return self.arrange(value.node, memory_order(value.example))
        return value.node

    def foreign(self, op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Adds an op that PyTorch runs, and returns its node, or a list of nodes for several results."""
        values: list[Traced] = []
        is_single = isinstance(self.result, torch.Tensor)
        is_collective = getattr(op, "namespace", None) == "_c10d_functional"
        # The program makes the result contiguous, so the op gives its axes in memory order and a view undoes that.
        orders = [_dense_order(part) for part in ([self.result] if is_single else self.result)]

        def marked(arg: Any) -> Any:
            if not isinstance(arg, Traced):
                return examples(arg)
            values.append(arg)
            return _Placeholder(len(values) - 1, not isinstance(arg.example, torch.Tensor))

        template: Any = map_aggregate((args, kwargs), marked)

        def function(*given: torch.Tensor) -> Any:
            filled: Any = map_aggregate(template, lambda arg: arg.take(given) if isinstance(arg, _Placeholder) else arg)
            result = op(*filled[0], **filled[1])
            if is_collective:  # the program may read the result, to lay it out
                result = map_aggregate(result, torch.ops._c10d_functional.wait_tensor)
            return _permuted(result, orders[0]) if is_single else list(map(_permuted, result, orders))

        label = getattr(op, "overloadpacket", op).__name__
        nodes = tuple(x.node if x.node.is_scalar else self.as_in_eager(x) for x in values)
        dtype = self.dtype if is_single else DataType.Float
        shape = tuple(self.result.shape[axis] for axis in orders[0]) if is_single else None
        kind = {"is_continuous": is_continuous(op, self.result), "is_view": getattr(op, "is_view", False)}
        node = self.graph.add(ir.Foreign(dtype, nodes, label, function, shape, **kind))
        if kind["is_view"]:
            self._viewed[node] = nodes[0]
        if is_single:
            return self._unpermuted(node, orders[0])
        return [self._pick(node, index, part, orders[index]) for index, part in enumerate(self.result)]

    def _unpermuted(self, node: ir.Node, order: tuple[int, ...]) -> ir.Node:
        return self.view(node, [order.index(axis) for axis in range(len(order))])

    def _pick(self, node: ir.Node, index: int, part: Any, order: tuple[int, ...]) -> ir.Node | None:
        """Some ops return more than a fusion can hold, such as a random state. Using such a part is an error."""
        if not isinstance(part, torch.Tensor) or part.dtype not in [dtype.value for dtype in DataType]:
            return None
        shape = tuple(part.shape[axis] for axis in order)
        return self._unpermuted(self.graph.add(ir.Pick(data_type(part.dtype), (node,), index, shape)), order)


@dataclass(frozen=True)
class _Placeholder:
    """Stands in an op's arguments for the operand at `index`."""

    index: int
    is_number: bool

    def take(self, given: Sequence[torch.Tensor]) -> Any:
        return given[self.index].item() if self.is_number else given[self.index]
