"""The rules for FP8 and NVFP4, and stand-ins for PyTorch's scaled products.

PyTorch's meta functions refuse the sizes and strides that cuBLASLt does. A stand-in takes any, and its rule decides at
known shapes whether the product is ours or PyTorch's. A call that Dynamo does not see, as inside a tensor subclass,
stays ATen's op and has the same rule.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from matweld.frontends.aten.builder import IrBuilder, Traced, examples
from matweld.frontends.aten.grouped_checks import empty_grouped
from matweld.frontends.aten.rules import recipes
from matweld.fusion import ir
from matweld.fusion.dtypes import FP8_TYPES, DataType
from matweld.fusion.errors import InputError
from matweld.fusion.grouped import GroupedMatmul
from matweld.fusion.scaled import K_AXES, QUANTIZE, blocks, scale_shapes
from matweld.library import define_op
from matweld.quantize import add_product
from matweld.runtime.torch_private import is_traceable_wrapper_subclass, schema_of

aten, own = torch.ops.aten, torch.ops.matweld

_STAND_INS: dict[Any, Any] = {}  # by the function or op that Dynamo meets


def stand_in_for(function: object) -> Any:
    return next((new for old, new in _STAND_INS.items() if old is function), None)


def put_stand_in(node: fx.Node) -> None:
    """A tensor subclass knows ATen's op alone, so a call on one stays as it is."""
    op = stand_in_for(node.target)
    given = (x.meta.get("example_value") for x in node.all_input_nodes)
    if op and "out" not in node.kwargs and not any(map(is_traceable_wrapper_subclass, given)):
        node.target = op
        node.kwargs = {"self" if name == "input" else name: value for name, value in node.kwargs.items()}


def _with_stand_in(name: str) -> tuple[Any, Any]:
    """Returns ATen's op of this name, and the stand-in that is defined for it here."""
    packet = getattr(aten, name)
    schema = schema_of(packet.default)

    def fake(a: torch.Tensor, b: torch.Tensor, *rest: Any) -> torch.Tensor:
        given = dict(zip((argument.name for argument in schema.arguments[2:]), rest, strict=False))
        if "grouped" in name:
            return empty_grouped(a, b, given.get("offs"), given.get("bias"), given.get("out_dtype") or torch.bfloat16)
        if (a.ndim, b.ndim) != (2, 2):
            raise InputError(f"torch.{name} takes two matrices; matweld.scaled_mm takes batches")
        return a.new_empty(a.shape[0], b.shape[1], dtype=given.get("out_dtype"))

    define_op(name, str(schema).removeprefix(schema.name), packet.default, fake)
    op = getattr(own, name).default
    _STAND_INS.update(dict.fromkeys((getattr(torch, name), packet, packet.default), op))
    return packet.default, op


def _product(
    b: IrBuilder,
    x: Traced,
    y: Traced,
    x_scale: Traced,
    y_scale: Traced,
    out: torch.dtype,
    invariant: bool,
    offs: Traced | None = None,
) -> Any:
    b.graph.batch_invariant |= invariant
    return add_product(b.graph, [arg.node for arg in (x, y, x_scale, y_scale, offs) if arg], out)


def _by_recipe(
    b: IrBuilder,
    operands: Sequence[Traced],
    scales: Sequence[Traced],
    bias: Traced | None,
    pair: recipes.Pair,
    k_axes: Sequence[int],
) -> ir.Node | None:
    """`k_axes` has, for each block scale, its axis that counts the blocks of K."""
    if b.dtype in FP8_TYPES:
        return None
    if not operands[0].node.shape[1]:
        bias = None  # with a K of 0, PyTorch gives zeros whatever the bias
    if pair not in recipes.FUSED:
        on_cpu = recipes.dequantizing(pair, k_axes, b.result.dtype)
        return b.foreign(on_cpu, *operands, *scales, bias) if b.result.is_cpu else None
    # Our product tells the kind of a scale by its shape, so each scale gets the shape of its recipe.
    args = [x.node for x in operands]
    for side, (scale, recipe) in enumerate(zip(scales, pair, strict=True)):
        if recipe == recipes.TENSOR:
            args.append(b.reshape(scale.node, ()))
        elif recipe == recipes.ROW:
            args.append(b.reshape(scale.node, scale_shapes(side, args[side].shape)[0]))
        elif recipe == recipes.BLOCK_128X128:
            args.append(b.slice(scale.node, 0, slice(blocks(args[side].shape[0]))))  # without cuBLASLt's padding
        else:
            args.append(scale.node)
    product = add_product(b.graph, args, b.result.dtype)
    return b.op("add", product, b.reshape(bias.node, product.shape[1:])) if bias else product


def _scaled_mm(
    b: IrBuilder,
    x: Traced,
    y: Traced,
    scale_a: Traced,
    scale_b: Traced,
    bias: Traced | None = None,
    scale_result: Traced | None = None,
    *_: Any,
    **__: Any,
) -> ir.Node | None:
    """`scale_result` acts only on an FP8 result."""
    operands, scales = (x, y), (scale_a, scale_b)
    recipes.check_product(b.result.dtype, *examples((operands, scales, bias)))
    if scale_result and (scale_result.example.numel(), scale_result.example.dtype) != (1, torch.float32):
        raise InputError("scaled_mm: scale_result must be one element of torch.float32")
    return _by_recipe(b, operands, scales, bias, recipes.inferred(*examples((operands, scales))), K_AXES)


def _scaled_mm_v2(
    b: IrBuilder,
    x: Traced,
    y: Traced,
    scale_a: list[Traced],
    recipe_a: list[int],
    swizzle_a: list[int],
    scale_b: list[Traced],
    recipe_b: list[int],
    swizzle_b: list[int],
    bias: Traced | None,
    out_dtype: torch.dtype | None,
    contraction_dim: Sequence[int] = (),
    use_fast_accum: bool = False,
) -> ir.Node | None:
    """No recipe with float32 scales looks at a swizzle."""
    operands, scales = (x, y), (*scale_a, *scale_b)
    recipes.check_product(b.result.dtype, *examples((operands, scales, bias)))
    pair = recipes.stated(*examples((operands, (scale_a, scale_b), (recipe_a, recipe_b))))
    if list(examples(contraction_dim)) not in ([], [1, 0], [-1, -2]):
        return None
    return _by_recipe(b, operands, scales, bias, pair, [-2 if x == recipes.BLOCK_128X128 else -1 for x in pair])


def _grouped_by_recipe(
    b: IrBuilder, operands: Sequence[Traced], scales: Sequence[Traced], offs: Traced | None, pair: recipes.Pair
) -> ir.Node:
    """Our scaled product cuts only rows. Cut columns are its transpose, and cut K widens the operands to bf16."""
    (x, y), (x_scale, y_scale) = ([value.node for value in own] for own in (operands, scales))
    offsets, out = [offs.node] if offs else [], b.result.dtype
    if pair[0] == recipes.TENSOR:
        return add_product(b.graph, [x, y, b.reshape(x_scale, ()), b.reshape(y_scale, ()), *offsets], out)
    if pair[0] == recipes.BLOCK_1X128:
        y_scale = b.slice(y_scale, 1, slice(blocks(y.shape[1])))  # without cuBLASLt's padding
        return add_product(b.graph, [x, y, x_scale, y_scale, *offsets], out)
    if len(y.shape) == 3:
        rows, columns = b.view(x_scale, [*range(len(x_scale.shape)), None]), b.view(y_scale, [0, None, 1])
        return add_product(b.graph, [x, y, rows, columns, *offsets], out)
    if len(x.shape) == 3:
        turned = b.view(y, [1, 0]), b.view(x, [0, 2, 1]), b.view(y_scale, [0, None]), b.view(x_scale, [0, None, 1])
        return b.view(add_product(b.graph, [*turned, *offsets], out), [1, 0])
    product = b.graph.add(GroupedMatmul(DataType.Float, (b.rounded(x, b.dtype), b.rounded(y, b.dtype), *offsets)))
    groups, m, n = product.shape
    return b.op(
        "mul", b.inner_op("mul", product, b.reshape(x_scale, (groups, m, 1))), b.reshape(y_scale, (groups, 1, n))
    )


def _scaled_grouped_mm(
    b: IrBuilder,
    x: Traced,
    y: Traced,
    scale_a: Traced,
    scale_b: Traced,
    offs: Traced | None = None,
    bias: Traced | None = None,
    scale_result: Traced | None = None,
    *_: Any,
    **__: Any,
) -> ir.Node:
    if scale_result:
        raise InputError("scaled_grouped_mm: PyTorch takes no scale_result; multiply the result")
    operands, scales = (x, y), (scale_a, scale_b)
    return _grouped_by_recipe(b, operands, scales, offs, recipes.grouped(b.result, *examples((operands, scales))))


def _scaled_grouped_mm_v2(
    b: IrBuilder,
    x: Traced,
    y: Traced,
    scale_a: list[Traced],
    recipe_a: list[int],
    swizzle_a: list[int],
    scale_b: list[Traced],
    recipe_b: list[int],
    swizzle_b: list[int],
    offs: Traced | None = None,
    bias: Traced | None = None,
    out_dtype: torch.dtype | None = None,
    contraction_dim: Sequence[int] = (),
    use_fast_accum: bool = False,
) -> ir.Node:
    if list(examples(contraction_dim)) not in ([], [-1, -2]):
        raise InputError(f"scaled_grouped_mm: contraction_dim must be (-1, -2), not {tuple(examples(contraction_dim))}")
    operands, scales = (x, y), (*scale_a, *scale_b)
    pair = recipes.grouped(b.result, *examples((operands, scales, (recipe_a, recipe_b))))
    return _grouped_by_recipe(b, operands, scales, offs, pair)


RULES: dict[Any, Callable[..., Any]] = {
    own.scaled_mm.default: _product,
    own.quantize_activations.default: lambda b, x: QUANTIZE.nodes(x.node, b.graph.add)[::-1],
    **dict.fromkeys(_with_stand_in("_scaled_mm"), _scaled_mm),
    **dict.fromkeys(_with_stand_in("_scaled_mm_v2"), _scaled_mm_v2),
    **dict.fromkeys(_with_stand_in("_scaled_grouped_mm"), _scaled_grouped_mm),
    **dict.fromkeys(_with_stand_in("_scaled_grouped_mm_v2"), _scaled_grouped_mm_v2),
}
