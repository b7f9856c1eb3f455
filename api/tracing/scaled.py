"""The rules for FP8 and NVFP4, and stand-ins for PyTorch's scaled products.

PyTorch's meta functions refuse the sizes and strides that cuBLASLt does. A stand-in takes any, and its rule decides at
known shapes whether the product is ours or PyTorch's.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.nn.functional import ScalingType

from matweld.fp8 import add_product
from matweld.fusion import ir
from matweld.fusion.dtypes import FP4, FP8_TYPES
from matweld.fusion.errors import InputError
from matweld.fusion.scaled import blocks, quantization
from matweld.library import define_op
from matweld.tracing.builder import Builder, Value

aten, own = torch.ops.aten, torch.ops.matweld

_STAND_INS: dict[Any, Any] = {}  # by the function or op that Dynamo meets
_RECIPES = [
    [[recipe.value] for recipe in (ScalingType.TensorWise, ScalingType.RowWise, of_blocks)]
    for of_blocks in (ScalingType.BlockWise1x128, ScalingType.BlockWise128x128)
]


def put_stand_in(node: fx.Node) -> None:
    op = next((new for old, new in _STAND_INS.items() if old is node.target), None)
    if op and "out" not in node.kwargs:
        node.target = op
        node.kwargs = {"self" if name == "input" else name: value for name, value in node.kwargs.items()}


def _stand_in(name: str) -> Any:
    packet = getattr(aten, name)
    schema = packet.default._schema
    position = [argument.name for argument in schema.arguments].index("out_dtype") - 2

    def fake(a: torch.Tensor, b: torch.Tensor, *rest: Any) -> torch.Tensor:
        if (a.ndim, b.ndim) != (2, 2):
            raise InputError(f"torch.{name} takes two matrices; matweld.scaled_mm takes batches")
        return a.new_empty(a.shape[0], b.shape[1], dtype=rest[position] if position < len(rest) else None)

    define_op(name, str(schema).removeprefix(schema.name), packet.default, fake)
    torch.compiler.allow_in_graph(getattr(torch, name))  # PyTorch 2.11's Dynamo does not know the second version
    op = getattr(own, name).default
    _STAND_INS.update(dict.fromkeys((getattr(torch, name), packet, packet.default), op))
    return op


def _product(b: Builder, x: Value, y: Value, x_scale: Value, y_scale: Value, out: torch.dtype, invariant: bool) -> Any:
    b.graph.batch_invariant |= invariant
    return add_product(b.graph, [x.node, y.node, x_scale.node, y_scale.node], out)


def _with_bias(b: Builder, args: list[ir.Node], bias: Value | None) -> ir.Node | None:
    if b.dtype in FP8_TYPES:
        return None
    product = add_product(b.graph, args, b.result.dtype)
    if bias is None:
        return product
    if bias.example.numel() != product.shape[1]:
        raise InputError(f"the bias must have {product.shape[1]} elements, not the shape {list(bias.node.shape)}")
    return b.op("add", product, b.reshape(bias.node, product.shape[1:]))


def _refuse_fp4(*operands: Value) -> None:
    """A blocked scale may have the shape of a plain one, so taking it as ours could give a wrong result."""
    if any(x.node.dtype is FP4 for x in operands):
        raise InputError(
            "PyTorch's scaled products take the scales of FP4 in cuBLAS's 128x4 blocked order, which a fusion does not;"
            " call matweld.scaled_mm with scales in plain order, as docs/nvfp4.md shows"
        )


def _by_shapes(b: Builder, x: Value, y: Value, x_scale: Value, y_scale: Value, *rest: Any) -> ir.Node | None:
    _refuse_fp4(x, y)
    bias, result_scale, *_ = *rest, None, None
    (m, k), n = x.node.shape, y.node.shape[1]
    has_tall_blocks = blocks(m) > 1 and x_scale.node.shape == (blocks(m), blocks(k))
    has_thin_blocks = min(blocks(k), n) > 1 and y_scale.node.shape == (blocks(k), n)
    if result_scale or has_tall_blocks or has_thin_blocks:
        return None
    return _with_bias(b, [x.node, y.node, x_scale.node, y_scale.node], bias)


def _by_recipes(b: Builder, x: Value, y: Value, *rest: Any) -> ir.Node | None:
    _refuse_fp4(x, y)
    x_scales, x_recipe, x_swizzle, y_scales, y_recipe, y_swizzle, bias, _, contracted, *_ = *rest, ()
    is_plain = not any((*x_swizzle, *y_swizzle)) and list(contracted) in ([], [1, 0])
    if not is_plain or list(x_recipe) not in _RECIPES[0] or list(y_recipe) not in _RECIPES[1]:
        return None
    y_scale, count = y_scales[0].node, blocks(x.node.shape[1])
    if list(y_recipe) == _RECIPES[1][-1] and y_scale.shape[:1] == (count + -count % 4,):  # as cuBLASLt pads them
        y_scale = b.slice(y_scale, 0, slice(count))
    return _with_bias(b, [x.node, y.node, x_scales[0].node, y_scale], bias)


RULES: dict[Any, Callable[..., Any]] = {
    own.scaled_mm.default: _product,
    own.quantize_activations.default: lambda b, x: quantization(x.node, b.graph.add),
    _stand_in("_scaled_mm"): _by_shapes,
    _stand_in("_scaled_mm_v2"): _by_recipes,
}
