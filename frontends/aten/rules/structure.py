"""The rules of products, reductions, views and copies."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch

from matweld.frontends.aten.builder import Derived, IrBuilder, OpInput, OpRule, Traced, examples, memory_order, rule
from matweld.frontends.aten.graphs import biased_matmul, matmul
from matweld.frontends.aten.rules import concats, grouped, scaled, softmax, subgraph
from matweld.fusion import ir
from matweld.fusion.dtypes import FLOAT_TYPES, HALF_TYPES, DataType
from matweld.fusion.errors import InputError
from matweld.fusion.heads import MAX_ROW
from matweld.fusion.softmax import ArgExtreme

prims = torch.ops.prims

STRUCTURE: dict[Any, OpRule] = scaled.RULES | grouped.RULES | concats.RULES | softmax.RULES | subgraph.RULES


# Products


def _product(b: IrBuilder, x: Traced, y: Traced) -> ir.Node:
    if x.node.dtype is not y.node.dtype:
        raise InputError(f"a product's operands must have one dtype, not {x.example.dtype} and {y.example.dtype}")
    if b.dtype is not x.node.dtype and (b.dtype is not DataType.Float or x.node.dtype not in HALF_TYPES):
        raise InputError(f"a product of {x.example.dtype} operands cannot have a result of {b.result.dtype}")
    return b.graph.add(ir.Matmul(b.dtype, (x.node, y.node)))


def _require_addend(c: Traced, shape: ir.Shape, dtypes: Sequence[DataType] = ()) -> None:
    """Fake tensors would broadcast the product to what is added, and promote its dtype."""
    sizes = itertools.zip_longest(c.node.shape[::-1], shape[::-1], fillvalue=1)
    if len(c.node.shape) > len(shape) or any(size not in (1, wanted) for size, wanted in sizes):
        raise InputError(f"a bias of shape {list(c.node.shape)} does not expand to the product's, {list(shape)}")
    if dtypes and c.node.dtype not in dtypes:
        raise InputError(f"a bias of {c.example.dtype} cannot be added within a product of {dtypes[0].value}")


STRUCTURE[matmul] = rule(STRUCTURE, "mm bmm mv dot")(_product)
rule(STRUCTURE, "mm.dtype bmm.dtype")(lambda b, x, y, out_dtype: _product(b, x, y))


@rule(STRUCTURE, "addmm baddbmm addmv")
def _addmm(b: IrBuilder, c: Traced, x: Traced, y: Traced, beta: OpInput = 1, alpha: OpInput = 1) -> ir.Node | None:
    _require_addend(c, x.node.shape[:-1] + y.node.shape[len(x.node.shape) - 1 :], [x.node.dtype])
    return _added(b, c, x, y, beta, alpha)


@rule(STRUCTURE, "addmm.dtype baddbmm.dtype")
def _addmm_to(
    b: IrBuilder, c: Traced, x: Traced, y: Traced, _: torch.dtype, beta: OpInput = 1, alpha: OpInput = 1
) -> Any:
    _require_addend(c, x.node.shape[:-1] + y.node.shape[-1:], [x.node.dtype, b.dtype])
    return _added(b, c, x, y, beta, alpha)


def _added(b: IrBuilder, c: Traced, x: Traced, y: Traced, beta: OpInput, alpha: OpInput) -> ir.Node | None:
    """With a beta of 0, `c` is not read, so its NaNs do not spread."""
    if not b.result.is_floating_point():
        return None
    product = _product(b, x, y)
    if beta == 0:
        return product if alpha == 1 else b.op("mul", ir.inner(product), alpha)
    product, added = ir.inner(product), b.scaled(c, beta)
    if isinstance(beta, Traced | Derived):
        added = b.inner_op("where", b.op("ne", beta, 0.0), added, 0.0)
    return b.op("add", b.scaled(product, alpha), added)


def _linear(b: IrBuilder, x: Traced, y: Traced, bias: Traced) -> ir.Node:
    """Eager takes `x` as one matrix where it can, and calls addmm. Otherwise it adds to the rounded product."""
    product, rows, added = _product(b, x, y), x.node.shape[:-1], bias.node
    is_vector = 1 in (len(added.shape), sum(size != 1 for size in added.shape)) and bias.example.is_contiguous()
    if len(rows) != 1 and not (is_vector and x.example.is_contiguous()):
        _require_addend(bias, product.shape)
        return b.op("add", product, bias)
    if y.example.ndim != 2:
        raise InputError(f"with this bias, linear's weight must be a matrix, not of shape {list(y.node.shape)}")
    _require_addend(bias, (math.prod(rows), y.node.shape[1]), [b.dtype])
    if len(rows) != 1 and len(added.shape) == 2:
        return b.op("add", ir.inner(product), b.reshape(added, added.shape[1:] if added.shape[0] == 1 else (*rows, 1)))
    return b.op("add", ir.inner(product), bias)


STRUCTURE[biased_matmul] = _linear


# Reductions


def _axes(x: Traced, dims: Sequence[int] | None) -> tuple[int, ...]:
    rank = x.example.ndim
    return tuple(sorted(dim % rank for dim in examples(dims)) if dims and rank else range(rank))


def _kept(b: IrBuilder, node: ir.Node, axes: tuple[int, ...], keepdim: bool) -> ir.Node:
    return b.graph.add(ir.unsqueezed(node, axes)) if keepdim and axes else node


def _is_matmul(node: ir.Node, axes: tuple[int, ...]) -> bool:
    """Whether this is `a[:, None] * b`, about to be summed along the axis that both have."""
    if not (isinstance(node, ir.Pointwise) and node.op.name == "mul" and len(axes) == 1):
        return False
    a, b = ((1,) * (len(node.shape) - len(arg.shape)) + arg.shape for arg in node.args)
    is_outer = any(p == 1 < q for p, q in zip(a, b, strict=True)) and any(q == 1 < p for p, q in zip(a, b, strict=True))
    return is_outer and a[axes[0]] == b[axes[0]] and all(arg.dtype is node.dtype for arg in node.args)


@rule(STRUCTURE, "sum sum.dim_IntList")
def _sum(b: IrBuilder, x: Traced, dims: Sequence[int] | None = None, keepdim: bool = False, **_: Any) -> ir.Node | None:
    if not b.result.is_floating_point():
        return None
    axes, node = _axes(x, dims), b.rounded(x.node, b.dtype)
    return _kept(b, b.graph.add(ir.Sum(b.dtype, node.args if _is_matmul(node, axes) else (node,), axes)), axes, keepdim)


@rule(STRUCTURE, "mean mean.dim")
def _mean(
    b: IrBuilder, x: Traced, dims: Sequence[int] | None = None, keepdim: bool = False, **_: Any
) -> ir.Node | None:
    axes = _axes(x, dims)
    count = math.prod(x.node.shape[axis] for axis in axes)
    if not count or not b.result.is_floating_point():
        return None
    total = b.graph.add(ir.Sum(b.inner_dtype, (b.rounded(x.node, b.dtype),), axes))
    return _kept(b, b.op("mul", total, Derived(1 / count)), axes, keepdim)


@rule(STRUCTURE, "var_mean.correction")
def _var_mean(
    b: IrBuilder, x: Traced, dims: Sequence[int] | None = None, correction: Any = None, keepdim: bool = False
) -> list[ir.Node] | None:
    """Along a row that a kernel holds. The mean is subtracted before anything is squared, so nothing cancels."""
    axes, dtype, wide = _axes(x, dims), x.node.dtype, DataType.Float
    if axes != (x.example.ndim - 1,) or dtype not in FLOAT_TYPES or isinstance(correction, Traced):
        return None
    count = x.node.shape[-1]
    freedom = count - (1 if correction is None else examples(correction))
    if freedom <= 0 or not 1 < count <= MAX_ROW:
        return None
    mean = b.op("mul", b.graph.add(ir.Sum(wide, (x.node,), axes)), Derived(1 / count), dtype=wide)
    centred = b.op("sub", x.node, _kept(b, mean, axes, True), dtype=wide)
    squares = b.graph.add(ir.Sum(wide, (b.op("square", centred, dtype=wide),), axes))
    results = b.op("mul", squares, Derived(1 / freedom), dtype=dtype), b.rounded(mean, dtype)
    return [_kept(b, node, axes, keepdim) for node in results]


@rule(STRUCTURE, "var.correction")
def _var(b: IrBuilder, *args: Any, **kwargs: Any) -> ir.Node | None:
    results = _var_mean(b, *args, **kwargs)
    return results[0] if results else None


@rule(STRUCTURE, "linalg_vector_norm")
def _norm(
    b: IrBuilder, x: Traced, order: OpInput = 2, dims: Sequence[int] | None = None, keepdim: bool = False, **_: Any
) -> ir.Node | None:
    axes, node = _axes(x, dims), b.rounded(x.node, b.dtype)
    if order == 2:
        squares = b.inner_op("square", node)
        return _kept(b, b.op("sqrt", b.graph.add(ir.Sum(squares.dtype, (squares,), axes))), axes, keepdim)
    if order == 1:
        return _kept(b, b.graph.add(ir.Sum(b.dtype, (b.inner_op("abs", node),), axes)), axes, keepdim)
    return None


def _extreme(largest: bool) -> OpRule:
    def extreme(b: IrBuilder, x: Traced, dims: Sequence[int] = (), keepdim: bool = False) -> ir.Node:
        axes = _axes(x, dims)
        return _kept(b, b.graph.add(ir.Extreme(x.node.dtype, (x.node,), axes, largest)), axes, keepdim)

    return extreme


def _arg_extreme(largest: bool) -> OpRule:
    def position(b: IrBuilder, x: Traced, dim: int | None = None, keepdim: bool = False) -> ir.Node | None:
        if dim is None or not x.example.ndim or x.node.dtype not in FLOAT_TYPES:
            return None
        axes = _axes(x, [dim])
        return _kept(b, b.graph.add(ArgExtreme(DataType.Int, (x.node,), axes, largest)), axes, keepdim)

    return position


def _extreme_with_indices(largest: bool) -> OpRule:
    def extreme(b: IrBuilder, x: Traced, dim: int, keepdim: bool = False) -> list[ir.Node]:
        """The indices are computed only if they are used."""
        indices = _arg_extreme(largest)(b, x, dim, keepdim)
        indices = indices or b.foreign(torch.max if largest else torch.min, x, dim, keepdim)[1]
        return [_extreme(largest)(b, x, [dim], keepdim), indices]

    return extreme


for _name, _largest in (("max", True), ("min", False)):
    rule(STRUCTURE, f"{_name} a{_name}")(_extreme(_largest))
    rule(STRUCTURE, f"{_name}.dim")(_extreme_with_indices(_largest))
    rule(STRUCTURE, f"arg{_name}")(_arg_extreme(_largest))


# Views and copies

rule(STRUCTURE, "alias detach lift_fresh_copy")(lambda b, x: x.node)
rule(STRUCTURE, "t")(lambda b, x: b.view(x.node, range(x.example.ndim)[::-1]))
rule(STRUCTURE, "permute")(lambda b, x, dims: b.view(x.node, [dim % len(dims) for dim in dims]))
rule(STRUCTURE, "expand")(lambda b, x, *_, **__: b.expand(x.node, b.result.shape))
rule(STRUCTURE, "view _unsafe_view reshape squeeze squeeze.dim squeeze.dims")(
    lambda b, x, *_: b.reshape(x.node, b.result.shape)
)


@rule(STRUCTURE, "transpose.int")
def _transpose(b: IrBuilder, x: Traced, first: int, second: int) -> ir.Node:
    axes = list(range(x.example.ndim))
    if axes:
        axes[first], axes[second] = axes[second], axes[first]
    return b.view(x.node, axes)


@rule(STRUCTURE, "unsqueeze")
def _unsqueeze(b: IrBuilder, x: Traced, dim: int) -> ir.Node:
    return _kept(b, x.node, (dim % b.result.ndim,), True)


@rule(STRUCTURE, "slice.Tensor")
def _slice(b: IrBuilder, x: Traced, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1) -> ir.Node:
    return b.slice(x.node, dim, slice(*examples((start, end, step))))


@rule(STRUCTURE, "select.int")
def _select(b: IrBuilder, x: Traced, dim: int, index: Any) -> ir.Node:
    start = examples(index) % x.node.shape[dim]
    shape = [size for axis, size in enumerate(x.node.shape) if axis != dim % x.example.ndim]
    return b.reshape(b.slice(x.node, dim, slice(start, start + 1)), shape)


@rule(STRUCTURE, "unbind.int")
def _unbind(b: IrBuilder, x: Traced, dim: int = 0) -> list[ir.Node]:
    return [_select(b, x, dim, index) for index in range(len(b.result))]


@rule(STRUCTURE, "split.Tensor split_with_sizes unsafe_split.Tensor")
def _split(b: IrBuilder, x: Traced, sizes: Any, dim: int = 0) -> list[ir.Node]:
    bounds = itertools.accumulate((part.shape[dim] for part in b.result), initial=0)
    return [b.slice(x.node, dim, slice(*pair)) for pair in itertools.pairwise(bounds)]


@rule(STRUCTURE, "glu")
def _glu(b: IrBuilder, x: Traced, dim: int = -1) -> ir.Node:
    half = b.result.shape[dim]
    first, second = b.slice(x.node, dim, slice(half)), b.slice(x.node, dim, slice(half, None))
    return b.op("mul", first, b.inner_op("sigmoid", second))


@rule(STRUCTURE, "clone _to_copy")
def _copy(b: IrBuilder, x: Traced, memory_format: torch.memory_format | None = None, **_: Any) -> ir.Node:
    """Nothing is written in place, so only an output needs memory of its own. `convert` sees to that."""
    node = x.node if x.node.dtype is b.dtype else b.graph.add(ir.Cast(b.dtype, (x.node,)))
    return node if memory_format in (None, torch.preserve_format) else b.arrange(node, memory_order(b.result))


STRUCTURE[prims.convert_element_type.default] = lambda b, x, dtype: _copy(b, x)


@rule(STRUCTURE, "copy")
def _overwrite(b: IrBuilder, old: Traced, new: Traced, non_blocking: bool = False) -> ir.Node | None:
    return _copy(b, new) if new.node.shape == old.node.shape else None
