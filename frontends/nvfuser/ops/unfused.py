"""The ops that nvFuser's scripts hold around a matmul and that no kernel takes. PyTorch runs them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from matweld.frontends.nvfuser.ops.arguments import checked_axis, checked_dtype
from matweld.frontends.nvfuser.ops.arithmetic import Arithmetic
from matweld.frontends.nvfuser.ops.eager import Eager, Elementwise
from matweld.frontends.nvfuser.ops.promotion import promoted, require_defined
from matweld.frontends.nvfuser.ops.sizes import known, sized
from matweld.frontends.nvfuser.ops.values import Sizes, Value, source
from matweld.fusion import ir
from matweld.fusion.dtypes import DataType
from matweld.fusion.errors import DefinitionError
from matweld.fusion.grouped import Concat, joined_shape
from matweld.fusion.pointwise import POINTWISE, ResultRule, on_one_device

ELEMENTWISE: dict[str, tuple[int, ResultRule]] = {  # each op's arity and dtype rule
    "lgamma": (1, "float"),
    "bitwise_not": (1, "keep"),
    **dict.fromkeys(("bitwise_and", "bitwise_or", "bitwise_xor"), (2, "widen")),
}
_ON_BOOLS = {
    "bitwise_not": "logical_not",
    "bitwise_and": "logical_and",
    "bitwise_or": "logical_or",
    "bitwise_xor": "ne",
}
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Unfused(Arithmetic):
    def cat(self, tensors: Sequence[Value], dim: int = 0, manual_padding: bool = False) -> Value:
        """With `manual_padding`, each tensor is padded with zeros to the result's shape already."""
        nodes = list(map(self._tensor, tensors)) if isinstance(tensors, Sequence) else []
        if len({(node.dtype, len(node.shape)) for node in nodes}) != 1:
            given = ", ".join(f"{node.dtype.name} of rank {len(node.shape)}" for node in nodes) or repr(tensors)
            raise DefinitionError(f"cat takes a list of tensors of one dtype and rank, not {given}")
        axis = checked_axis("cat's dim", dim, len(nodes[0].shape))

        def overlaid(dtype: torch.dtype, *parts: torch.Tensor) -> torch.Tensor:
            first, *rest = (part.view(_BITS[dtype.itemsize]) for part in parts)  # a sum would lose the sign of a zero
            return functools.reduce(torch.Tensor.bitwise_or_, rest, first.clone()).view(dtype)

        node: ir.Node = Concat(nodes[0].dtype, tuple(nodes), axis)
        if manual_padding:
            node = Eager(node.dtype, node.args, "cat", overlaid, lambda *x: joined_shape(x, None), f"axis={axis}")
        return self._define(node, "cat", nodes, dim=axis, manual_padding=bool(manual_padding))

    def pad(self, arg: Value, pad_widths: Sizes, value: Value | float | None = None) -> Value:
        """The widths are a pair for each axis from the last, as in PyTorch."""
        node, widths = self._tensor(arg), self._sizes("pad_widths", pad_widths)
        fill = self._scalar("pad's value", 0 if value is None else value)
        kept = len(node.shape) - len(widths) // 2
        if len(widths) % 2 or kept < 0:
            raise DefinitionError(
                f"pad_widths must be a pair for each of at most {len(node.shape)} axes, not {source(widths)}"
            )

        def build(widths: list[int], *args: ir.Node) -> ir.Node:
            def shape_of(shape: ir.Shape, _: ir.Shape) -> ir.Shape:
                pairs = list(zip(shape[kept:], widths[-2::-2], widths[::-2], strict=True))
                if any(ir.DYNAMIC != size < -min(left, 0) - min(right, 0) for size, left, right in pairs):
                    raise ir.ShapeMismatch(f"the widths take away more than shape {list(shape)} has")
                return shape[:kept] + tuple(size if size == ir.DYNAMIC else size + sum(both) for size, *both in pairs)

            def function(dtype: torch.dtype, x: torch.Tensor, fill: torch.Tensor) -> torch.Tensor:
                return torch.constant_pad_nd(x, widths, fill.to(dtype).item())

            return Eager(node.dtype, args, "pad", function, shape_of, f"widths={widths}")

        outline = node.shape[:kept] + (ir.DYNAMIC,) * (len(widths) // 2)
        return self._define(sized("pad", build, widths, [node, fill], outline), "pad", node, widths, fill)

    def full(self, shape: Sizes, fill_value: Value | float, dtype: DataType) -> Value:
        def make(sizes: list[int], dtype: torch.dtype, like: torch.Tensor, fill: torch.Tensor) -> torch.Tensor:
            return like.new_full(sizes, fill.to(dtype).item(), dtype=dtype)

        sizes, fill = self._sizes("shape", shape), self._scalar("fill_value", fill_value)
        return self._define(self._factory("full", make, sizes, dtype, fill), "full", sizes, fill, dtype)

    def iota(
        self,
        length: Value | int,
        start: Value | float | None = None,
        step: Value | float | None = None,
        dtype: DataType = DataType.Int,
    ) -> Value:
        def make(sizes: list[int], dtype: torch.dtype, like: torch.Tensor, *numbers: torch.Tensor) -> torch.Tensor:
            wide = torch.float64 if dtype.is_floating_point else torch.int64
            return torch.arange(sizes[0], dtype=wide, device=like.device) * numbers[1].item() + numbers[0].item()

        sizes = self._sizes("iota's length", [length])
        numbers = (
            self._scalar("start", 0 if start is None else start),
            self._scalar("step", 1 if step is None else step),
        )
        if not checked_dtype(dtype).value.is_floating_point and any(x.dtype.value.is_floating_point for x in numbers):
            raise DefinitionError(f"an iota of {dtype.name} needs an integer start and step; or give DataType.Float")
        return self._define(self._factory("iota", make, sizes, dtype, *numbers), "iota", *sizes, *numbers, dtype)

    def triu(self, arg: Value, diagonal: int = 0) -> Value:
        node = self._tensor(arg)
        if len(node.shape) < 2 or type(diagonal) is not int:
            raise DefinitionError(f"triu takes matrices and an integer, not rank {len(node.shape)} and {diagonal!r}")
        upper = Eager(node.dtype, (node,), "triu", lambda _, x: x.triu(diagonal), tuple, f"diagonal={diagonal}")
        return self._define(upper, "triu", node, diagonal=diagonal)

    def _elementwise(self, name: str, *args: Any) -> Value:
        arity, rule = ELEMENTWISE[name]
        nodes = self._operands(name, arity, args)
        dtype, meaning = promoted(name, rule, nodes), getattr(torch, name)
        if name in _ON_BOOLS and dtype.value.is_floating_point:
            raise DefinitionError(f"{name} takes Bool or integer operands, not {dtype.name}; compare or cast them")
        if name in _ON_BOOLS and dtype is DataType.Bool:
            return self._define(ir.Pointwise(dtype, nodes, POINTWISE[_ON_BOOLS[name]]), name, *nodes)
        require_defined(name, meaning, arity, dtype)

        def function(dtype: torch.dtype, *operands: torch.Tensor) -> torch.Tensor:
            return meaning(*on_one_device([x.to(dtype) for x in operands]))

        return self._define(Elementwise(dtype, nodes, name, function, ir.broadcast_shapes), name, *nodes)

    def _factory(
        self, name: str, make: Callable[..., torch.Tensor], sizes: list[Any], dtype: DataType, *scalars: ir.Node
    ) -> ir.Node:
        """Makes the node of a factory op such as `full`, on the device of the first input tensor."""
        like = next((node for node in self._recorder.graph.inputs if not node.is_scalar), None)
        if like is None:
            raise DefinitionError(f"{name} is made on the device of the inputs; define an input tensor before it")

        def build(sizes: list[int], *args: ir.Node) -> ir.Node:
            if min(sizes, default=0) < 0:
                raise DefinitionError(f"{name} needs sizes from 0 up, not {sizes}")
            function = functools.partial(make, sizes)
            return Eager(dtype, args, name, function, lambda *_: tuple(sizes), f"shape={sizes}", unnamed=1)

        return sized(name, build, sizes, [like, *scalars], known(sizes), checked_dtype(dtype))
