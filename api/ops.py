"""`fd.ops`: nvFuser's vocabulary and its dtype promotion, over the nodes of the fusion IR."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from matweld.fusion import ir, scaled
from matweld.fusion.dtypes import FP8_TYPES, HALF_TYPES, DataType
from matweld.fusion.errors import DefinitionError, counted
from matweld.fusion.pointwise import POINTWISE, PointwiseOp


def _operator(name: str, reflected: bool = False) -> Callable[..., "Value"]:
    return lambda *args: getattr(args[0]._ops, name)(*(args[::-1] if reflected else args))


def _on_bools(symbol: str, name: str) -> Callable[..., "Value"]:
    """On integers, Python's operator would be bitwise."""

    def method(*args: Any) -> "Value":
        if not all(arg.dtype is DataType.Bool if isinstance(arg, Value) else isinstance(arg, bool) for arg in args):
            raise DefinitionError(f"{symbol} takes Bool operands; compare them first, or call fd.ops.{name}")
        return _operator(name)(*args)

    return method


class Value:
    """A tensor or scalar of a definition."""

    def __init__(self, ops: "Ops", node: ir.Node) -> None:
        self._ops, self._node = ops, node

    @property
    def dtype(self) -> DataType:
        return self._node.dtype

    @property
    def ndim(self) -> int:
        return len(self._node.shape)

    def __repr__(self) -> str:
        return self._node.name

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", reflected=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", reflected=True)
    __truediv__, __rtruediv__ = _operator("truediv"), _operator("truediv", reflected=True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", reflected=True)
    __neg__, __abs__, __matmul__ = _operator("neg"), _operator("abs"), _operator("matmul")
    __lt__, __le__, __gt__, __ge__ = _operator("lt"), _operator("le"), _operator("gt"), _operator("ge")
    __eq__, __ne__ = _operator("eq"), _operator("ne")  # type: ignore[assignment]
    __and__ = __rand__ = _on_bools("&", "logical_and")
    __or__ = __ror__ = _on_bools("|", "logical_or")
    __invert__ = _on_bools("~", "logical_not")
    __hash__ = object.__hash__

    def __bool__(self) -> bool:
        raise DefinitionError(f"{self} has no value until the fusion runs; choose with fd.ops.where")


class Recorder:
    """The graph that is being defined, and the Python that would define it again."""

    def __init__(self) -> None:
        self.graph = ir.Graph()
        self.lines: list[str] = []
        self.is_open = False

    def require_open(self) -> None:
        if not self.is_open:
            raise DefinitionError("a fusion is defined inside its `with FusionDefinition() as fd:` block")

    def add(self, node: ir.Node) -> ir.Node:
        self.require_open()
        try:
            return self.graph.add(node)
        except ir.ShapeMismatch as mismatch:
            raise DefinitionError(f"{node.maths()}: {mismatch}") from None

    def record(self, node: ir.Node, call: str, *args: object, **keywords: object) -> None:
        texts = [_source(arg) for arg in args] + [f"{key}={_source(value)}" for key, value in keywords.items()]
        self.lines.append(f"{node.name} = fd.{call}({', '.join(texts)})")

    def constant(self, value: object, dtype: DataType | None = None) -> ir.Node:
        if not isinstance(value, bool | int | float):
            raise DefinitionError(
                f"expected a number or a value of this definition, not {type(value).__name__};"
                " a torch tensor enters through fd.from_pytorch"
            )
        natural = (
            DataType.Bool if isinstance(value, bool) else DataType.Int if isinstance(value, int) else DataType.Double
        )
        dtype = checked_dtype(dtype or natural)
        try:
            number = dtype.rounded(value)
        except ValueError as error:
            raise DefinitionError(f"{error}; use DataType.Double") from None
        node = self.add(ir.Constant(dtype, (), number))
        self.record(node, "define_scalar", number, dtype=dtype)
        return node


def _source(value: object) -> str:
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    return value.name if isinstance(value, ir.Node) else repr(value)


def checked_dtype(dtype: object) -> DataType:
    if not isinstance(dtype, DataType):
        raise DefinitionError(f"dtype must be a DataType, such as DataType.BFloat16, not {dtype!r}")
    return dtype


def integers(name: str, values: object) -> list[int]:
    if not isinstance(values, Sequence) or not all(type(value) is int for value in values):
        raise DefinitionError(f"{name} must be a list of integers, not {values!r}")
    return list(values)


def checked_stride_order(stride_order: object, rank: int) -> list[int]:
    places = integers("stride_order", stride_order)
    if sorted(places) != list(range(rank)):
        raise DefinitionError(f"stride_order must be a permutation of {rank} axes, not {places}")
    return places


def _refuse_narrow(name: str, args: Sequence[ir.Node]) -> None:
    ir.refuse_fp4(name, args)
    for arg in args:
        if arg.dtype in FP8_TYPES:
            raise DefinitionError(f"{name} is not defined on {arg.dtype.name}; cast to DataType.Float first")


def _promoted(op: PointwiseOp, args: Sequence[ir.Node]) -> DataType:
    """Tensors with dimensions decide. Those without, and then scalars, count only if they are of a higher kind."""

    def kind(dtype: torch.dtype) -> int:
        return 2 if dtype.is_floating_point else dtype is not torch.bool

    def rank(node: ir.Node) -> int:
        return 2 if node.is_scalar else not node.shape

    _refuse_narrow(op.name, args)
    if op.result == "bool":
        return DataType.Bool
    if op.name == "where":
        condition, *args = args
        if condition.dtype is not DataType.Bool:
            raise DefinitionError(f"where's condition must be Bool, not {condition.dtype.name}; compare it, as x != 0")
    first, *rest = sorted(args, key=rank)
    dtype = first.dtype.value
    for arg in rest:
        if rank(arg) == rank(first) or kind(arg.dtype.value) > kind(dtype):
            dtype = torch.promote_types(dtype, arg.dtype.value)
    result = DataType(dtype)
    if op.result != "keep" and (result in HALF_TYPES or (op.result == "float" and not dtype.is_floating_point)):
        return DataType.Float
    if not dtype.is_floating_point:
        try:
            op.meaning(*[torch.ones(1, dtype=dtype, device="cpu")] * op.arity)
        except RuntimeError:
            raise DefinitionError(f"{op.name} is not defined on {result.name}; cast to DataType.Float first") from None
    return result


class Ops:
    """Besides these methods, each entry of `POINTWISE` is one. A Python number may stand for a scalar."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    def __getattr__(self, name: str) -> Callable[..., Value]:
        if name not in POINTWISE:
            raise _UnknownOp(f"fd.ops.{name} is not supported; the ops are {', '.join(dir(self))}")
        return functools.partial(self._pointwise, POINTWISE[name])

    def __dir__(self) -> list[str]:
        return sorted({*POINTWISE, *(name for name in vars(Ops) if not name.startswith("_"))})

    def gelu(self, arg: Value, approximate: str = "none") -> Value:
        return self._pointwise(_gelu("gelu", approximate), arg)

    def gelu_backward(self, grad: Value, arg: Value, approximate: str = "none") -> Value:
        return self._pointwise(_gelu("gelu_backward", approximate), grad, arg)

    def clamp(self, arg: Value, min_val: Value | float | None = None, max_val: Value | float | None = None) -> Value:
        bounds = {key: self._node(x) for key, x in (("min_val", min_val), ("max_val", max_val)) if x is not None}
        if not bounds:
            raise DefinitionError("clamp needs min_val, max_val or both")
        op = POINTWISE["clamp" if len(bounds) == 2 else "maximum" if max_val is None else "minimum"]
        args = self._node(arg), *bounds.values()
        return self._define(ir.Pointwise(_promoted(POINTWISE["clamp"], args), args, op), "clamp", args[0], **bounds)

    def matmul(self, a: Value, b: Value) -> Value:
        args = self._same_dtype("matmul", a, b)
        return self._define(ir.Matmul(args[0].dtype, args), "matmul", *args)

    def linear(self, input: Value, weight: Value, bias: Value | None = None) -> Value:
        args = self._same_dtype("linear", input, weight, *([] if bias is None else [bias]))
        x, w, *added = args
        if len(w.shape) not in (1, 2) or any(len(b.shape) > 1 for b in added):
            raise DefinitionError("linear takes a weight [N, K] and a bias [N]; for other ranks use matmul and add")
        if len(w.shape) == 2:
            w = self._recorder.add(ir.View(w.dtype, (w,), (1, 0), (ir.DYNAMIC,) * 2))
        result: ir.Node = ir.Matmul(x.dtype, (x, w))
        if added:
            _refuse_narrow("linear with a bias", added)
            result = ir.Pointwise(x.dtype, (self._recorder.add(result), *added), POINTWISE["add"])
        return self._define(result, "linear", *args)

    def scaled_mm(
        self, a: Value, b: Value, a_scale: Value, b_scale: Value, out_dtype: DataType = DataType.BFloat16
    ) -> Value:
        """The product of FP8 or NVFP4 operands, with their scales as `matweld.scaled_mm` takes them."""
        args = tuple(map(self._tensor, (a, b, a_scale, b_scale)))
        if problem := scaled.wrong_dtypes([arg.dtype.value for arg in args], checked_dtype(out_dtype).value):
            raise DefinitionError(f"scaled_mm's {problem}")
        return self._define(scaled.ScaledMatmul(out_dtype, args), "scaled_mm", *args, out_dtype=out_dtype)

    def quantize_activations(self, arg: Value) -> tuple[Value, Value]:
        """The tensor in e4m3, and the scale of each 128 along its last axis."""
        node = self._tensor(arg)
        if problem := scaled.unquantizable(node.dtype.value):
            raise DefinitionError(f"quantize_activations {problem}")
        scales = self._recorder.add(scaled.BlockScales(DataType.Float, (node,)))
        values = self._recorder.add(scaled.Quantize(DataType.Float8_e4m3fn, (node, scales)))
        self._recorder.lines.append(f"{values.name}, {scales.name} = fd.ops.quantize_activations({node.name})")
        return Value(self, values), Value(self, scales)

    def cast(self, arg: Value, dtype: DataType) -> Value:
        node = self._node(arg)
        if checked_dtype(dtype) is node.dtype and dtype not in HALF_TYPES:
            return Value(self, node)
        return self._define(ir.Cast(dtype, (node,)), "cast", node, dtype=dtype)

    def permute(self, arg: Value, dims: Sequence[int]) -> Value:
        node = self._tensor(arg)
        axes = _axes("permute's dims", dims, len(node.shape))
        if len(axes) != len(node.shape):
            raise DefinitionError(f"permute's dims must name each of {node.name}'s {len(node.shape)} axes, not {dims}")
        return self._define(
            ir.View(node.dtype, (node,), axes, (ir.DYNAMIC,) * len(axes)), "permute", node, dims=list(axes)
        )

    def broadcast(self, arg: Value, is_broadcast_dim: Sequence[bool]) -> Value:
        node = self._tensor(arg)
        flags = [bool(flag) for flag in is_broadcast_dim] if isinstance(is_broadcast_dim, Sequence) else None
        if flags is None or flags.count(False) != len(node.shape):
            raise DefinitionError(
                f"is_broadcast_dim needs one False for each of {node.name}'s {len(node.shape)} axes,"
                f" not {is_broadcast_dim}"
            )
        axes = tuple(None if flag else flags[:i].count(False) for i, flag in enumerate(flags))
        view = ir.View(node.dtype, (node,), axes, (ir.DYNAMIC,) * len(axes))
        return self._define(view, "broadcast", node, is_broadcast_dim=flags)

    def broadcast_in_dim(self, arg: Value, shape: Sequence[int], broadcast_dims: Sequence[int]) -> Value:
        """The operand's axes become `broadcast_dims` of `shape`, in which -1 keeps a size."""
        node, sizes = self._tensor(arg), integers("shape", shape)
        dims = list(_axes("broadcast_dims", broadcast_dims, len(sizes)))
        if len(dims) != len(node.shape) or dims != sorted(dims) or min(sizes, default=0) < ir.DYNAMIC:
            raise DefinitionError(
                f"broadcast_dims must place {node.name}'s {len(node.shape)} axes in increasing order within a shape of"
                f" sizes from -1 up, not {dims} within {sizes}"
            )
        view = ir.View(
            node.dtype, (node,), tuple(dims.index(i) if i in dims else None for i in range(len(sizes))), tuple(sizes)
        )
        return self._define(view, "broadcast_in_dim", node, shape=sizes, broadcast_dims=dims)

    def reshape(self, arg: Value, new_shape: Sequence[int]) -> Value:
        """One size may be -1, for whatever is left."""
        node, sizes = self._tensor(arg), integers("new_shape", new_shape)
        if min(sizes, default=0) < ir.DYNAMIC or sizes.count(ir.DYNAMIC) > 1:
            raise DefinitionError(f"new_shape has sizes from 0 up and at most one -1, not {sizes}")
        return self._define(ir.Reshape(node.dtype, (node,), tuple(sizes)), "reshape", node, new_shape=sizes)

    def squeeze(self, arg: Value, dims: Sequence[int]) -> Value:
        node = self._tensor(arg)
        axes = _axes("squeeze's dims", dims, len(node.shape))
        sizes = tuple(size for axis, size in enumerate(node.shape) if axis not in axes)
        return self._define(ir.Squeeze(node.dtype, (node,), sizes, axes), "squeeze", node, dims=list(axes))

    def slice(
        self, arg: Value, start_indices: Sequence[int], end_indices: Sequence[int], strides: Sequence[int] | None = None
    ) -> Value:
        """Python's `start:end:stride` on each axis, so an end past the size means the size."""
        node = self._tensor(arg)
        starts, ends = integers("start_indices", start_indices), integers("end_indices", end_indices)
        steps = [1] * len(starts) if strides is None else integers("strides", strides)
        if {len(starts), len(ends), len(steps)} != {len(node.shape)} or min(steps, default=0) < 1:
            raise DefinitionError(
                f"slice needs a start, an end and a positive stride for each of {node.name}'s {len(node.shape)} axes,"
                f" not {starts}, {ends} and {steps}"
            )
        *first, last = map(slice, starts, ends, steps)
        sliced = node
        for axis, part in enumerate(first):
            sliced = self._recorder.add(ir.Slice(node.dtype, (sliced,), axis, part))
        result = ir.Slice(node.dtype, (sliced,), len(first), last)
        return self._define(result, "slice", node, start_indices=starts, end_indices=ends, strides=steps)

    def stride_order(self, arg: Value, stride_order: Sequence[int]) -> Value:
        """The tensor, dense in memory. Each axis gets its place from the innermost, so [0, 1] is column-major."""
        node = self._tensor(arg)
        places = checked_stride_order(stride_order, len(node.shape))
        order = tuple(places.index(place) for place in reversed(range(len(places))))
        return self._define(ir.Arrange(node.dtype, (node,), order), "stride_order", node, stride_order=places)

    def max(self, arg: Value, dims: Sequence[int] | int | None = None, keepdim: bool = False) -> Value:
        return self._extreme("max", arg, dims, keepdim)

    def min(self, arg: Value, dims: Sequence[int] | int | None = None, keepdim: bool = False) -> Value:
        return self._extreme("min", arg, dims, keepdim)

    def sum(
        self, arg: Value, dims: Sequence[int] | int | None = None, keepdim: bool = False, dtype: DataType | None = None
    ) -> Value:
        """The sum of a `mul` over one axis is a matrix product."""
        node = self._tensor(arg if dtype in (None, self._tensor(arg).dtype) else self.cast(arg, checked_dtype(dtype)))
        is_product = (
            isinstance(node, ir.Pointwise) and node.op.name == "mul" and not any(a.is_scalar for a in node.args)
        )
        result_type = dtype or (node.dtype if node.dtype.value.is_floating_point else DataType.Int)
        total = ir.Sum(result_type, node.args if is_product else (node,), _reduced("sum", node, dims))
        return self._reduction(total, "sum", node, keepdim, **{"dtype": dtype} if dtype else {})

    def _extreme(self, name: str, arg: Value, dims: Sequence[int] | int | None, keepdim: bool) -> Value:
        node = self._tensor(arg)
        extreme = ir.Extreme(node.dtype, (node,), _reduced(name, node, dims), largest=name == "max")
        return self._reduction(extreme, name, node, keepdim)

    def _reduction(self, reduction: ir.Reduction, name: str, arg: ir.Node, keepdim: bool, **keywords: object) -> Value:
        _refuse_narrow(name, [arg])
        result: ir.Node = reduction
        if keepdim:
            rest = itertools.count()
            axes = tuple(None if axis in reduction.axes else next(rest) for axis in range(len(arg.shape)))
            result = ir.View(reduction.dtype, (self._recorder.add(reduction),), axes, (ir.DYNAMIC,) * len(axes))
        return self._define(result, name, arg, dims=list(reduction.axes), keepdim=bool(keepdim), **keywords)

    def _pointwise(self, op: PointwiseOp, *args: Any) -> Value:
        if len(args) != op.arity:
            raise DefinitionError(f"{op.name} takes {counted(op.arity, 'operand')}, not {len(args)}")
        nodes = tuple(map(self._node, args))
        return self._define(ir.Pointwise(_promoted(op, nodes), nodes, op), op.name, *nodes)

    def _define(self, node: ir.Node, name: str, *args: object, **keywords: object) -> Value:
        self._recorder.record(self._recorder.add(node), f"ops.{name}", *args, **keywords)
        return Value(self, node)

    def _node(self, value: object) -> ir.Node:
        if not isinstance(value, Value):
            return self._recorder.constant(value)
        if value._ops is not self:
            raise DefinitionError(f"{value} belongs to another FusionDefinition")
        return value._node

    def _tensor(self, value: object) -> ir.Node:
        node = self._node(value)
        if node.is_scalar:
            raise DefinitionError(f"a tensor is needed here, and {value} is a scalar")
        return node

    def _same_dtype(self, name: str, *values: Value) -> tuple[ir.Node, ...]:
        nodes = tuple(map(self._tensor, values))
        ir.refuse_fp4(name, nodes)
        if len({node.dtype for node in nodes}) > 1 or not nodes[0].dtype.value.is_floating_point:
            dtypes = " and ".join(node.dtype.name for node in nodes)
            raise DefinitionError(f"{name} needs operands of one floating-point dtype, not {dtypes}; cast them first")
        return nodes


class _UnknownOp(DefinitionError, AttributeError):
    pass


def _gelu(name: str, approximate: str) -> PointwiseOp:
    if approximate not in ("none", "tanh"):
        raise DefinitionError(f'{name}\'s approximate must be "none" or "tanh", not {approximate!r}')
    return POINTWISE[name if approximate == "none" else f"tanh_{name}"]


def _reduced(name: str, node: ir.Node, dims: Sequence[int] | int | None) -> tuple[int, ...]:
    rank = len(node.shape)
    return tuple(sorted(_axes(f"{name}'s dims", [dims] if isinstance(dims, int) else dims or list(range(rank)), rank)))


def _axes(name: str, dims: object, rank: int) -> tuple[int, ...]:
    given = integers(name, dims)
    axes = tuple(dim % rank for dim in given if -rank <= dim < rank)
    if len(set(axes)) != len(given):
        raise DefinitionError(f"{name} must be distinct axes from 0 to {rank - 1}, not {given}")
    return axes
