"""Fusions given by name and size, for the command line and the benchmark."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from matweld.frontends.nvfuser.definition import FusionDefinition
from matweld.frontends.nvfuser.ops.values import Value
from matweld.fusion.dtypes import E4M3_MAX, FP8_TYPES, NVFP4_BLOCK, SCALE_BLOCK, DataType, data_type
from matweld.fusion.errors import InputError, shortened
from matweld.fusion.scaled import BLOCKED_AXES, block_scales, quantized, scale_shapes
from matweld.quantize import quantize_nvfp4
from matweld.scheduler.problem import MAX_SIZE

HALVES = {"bf16": torch.bfloat16, "bfloat16": torch.bfloat16, "fp16": torch.float16, "float16": torch.float16}
DTYPES = HALVES | {"tf32": torch.float32}
OUTPUT_DTYPES = DTYPES | {"fp32": torch.float32, "float32": torch.float32}
FP8 = {"e4m3": torch.float8_e4m3fn, "float8_e4m3fn": torch.float8_e4m3fn}
FP8 |= {"e5m2": torch.float8_e5m2, "float8_e5m2": torch.float8_e5m2}
SCALED_DTYPES = FP8 | {"nvfp4": torch.float4_e2m1fn_x2}
LORA_RANK = 16
LAYOUTS = ("TN", "TT", "NT", "NN")
ROUTINGS = ("uneven", "equal")
TOP_K = 8  # how often a gather takes each row of its source
IMBALANCE = 0.5  # under uneven routing, the standard deviation of the logarithm of a group's size


class _Grouped(Value):
    """A second operand that makes `a @ b` a grouped product."""

    def __init__(self, b: Value, offsets: Value) -> None:
        super().__init__(b._ops, b._node)
        self.offsets = offsets

    def __rmatmul__(self, a: Value) -> Value:
        return self._ops.grouped_mm(a, self, self.offsets)


def _with_preactivation(ops: Any, a: Any, b: Any, bias: Any) -> Any:
    biased = a @ b + bias
    return ops.tanh_gelu(biased), biased


def _with_bias_gradient(ops: Any, a: Any, b: Any, r: Any) -> Any:
    gradient = ops.tanh_gelu_backward(a @ b, r)
    return gradient, ops.sum(gradient, -2)


def _with_squares(ops: Any, a: Any, b: Any, r: Any) -> Any:
    total = a @ b + r
    return total, ops.sum(total * total, -1)


def _lora(ops: Any, a: Any, b: Any, down: Any, up: Any) -> Any:
    return a @ b + 2.0 * ops.linear(ops.linear(a, down), up)


def _int8(ops: Any, a: Any, b: Any, scale: Any) -> Any:
    return a @ ops.cast(ops.cast(b, a.dtype) * scale, a.dtype)


def _int8_swiglu(ops: Any, a: Any, b: Any, scale: Any, b1: Any, scale1: Any) -> Any:
    return ops.silu(_int8(ops, a, b, scale)) * _int8(ops, a, b1, scale1)


def _gather_swiglu(ops: Any, a: Any, b: Any, b1: Any, index: Any) -> Any:
    rows = ops.index_select(a, index, 0)
    return ops.silu(rows @ b) * (rows @ b1)


def _gathered_k(ops: Any, a: Any, b: Any, index: Any) -> Any:
    return ops.grouped_mm(a, ops.index_select(b, index, 0), b.offsets)


def _scaled(ops: Any, a: Any, b: Any, a_scale: Any, b_scale: Any) -> Any:
    return ops.scaled_mm(a, b, a_scale, b_scale, DataType.Float, offs=b.offsets if isinstance(b, _Grouped) else None)


def _scaled_swiglu(ops: Any, a: Any, b: Any, a_scale: Any, b_scale: Any, b1: Any, b1_scale: Any) -> Any:
    return ops.silu(_scaled(ops, a, b, a_scale, b_scale)) * _scaled(ops, a, b1, a_scale, b1_scale)


# Each entry has the shapes of the further inputs, and a function from `fd.ops`, a, b and those inputs to the outputs.
# The shape "b" is that of b, in its layout, and "targets" has one of the N columns for each row.
EPILOGUES: dict[str, tuple[tuple[str, ...], Callable[..., Any]]] = {
    "matmul": ((), lambda ops, a, b: a @ b),
    "bias": (("n",), lambda ops, a, b, bias: a @ b + bias),
    "bias_relu": (("n",), lambda ops, a, b, bias: ops.relu(a @ b + bias)),
    "bias_gelu": (("n",), lambda ops, a, b, bias: ops.gelu(a @ b + bias)),
    "bias_gelu_tanh": (("n",), lambda ops, a, b, bias: ops.tanh_gelu(a @ b + bias)),
    "bias_gelu_tanh_aux": (("n",), _with_preactivation),
    "dgelu_tanh": (("mn",), lambda ops, a, b, r: ops.tanh_gelu_backward(a @ b, r)),
    "dgelu_tanh_dbias": (("mn",), _with_bias_gradient),
    "bias_residual": (("n", "mn"), lambda ops, a, b, bias, r: a @ b + bias + r),
    "bias_gate_residual": (("n", "n", "mn"), lambda ops, a, b, bias, gate, r: (a @ b + bias) * gate + r),
    "residual_squares": (("mn",), _with_squares),
    "relu_squared": ((), lambda ops, a, b: ops.relu(a @ b) ** 2),
    "swiglu": (("b",), lambda ops, a, b, b1: ops.silu(a @ b) * (a @ b1)),
    "scale_a": (("k", "m1"), lambda ops, a, b, weight, scale: ops.cast(a * scale * weight, a.dtype) @ b),
    "gelu_a": ((), lambda ops, a, b: ops.cast(ops.gelu(a), a.dtype) @ b),
    "lora": (("rk", "nr"), _lora),
    "int8_weights": (("n",), _int8),
    "int8_swiglu": (("n", "b", "n"), _int8_swiglu),
    "cross_entropy": (("targets",), lambda ops, a, b, targets: ops.cross_entropy(a @ b, targets)),
}
# Those of a mixture of experts. The input "index" picks M rows of a, and "experts" has the group of each row.
ROUTED: dict[str, tuple[tuple[str, ...], Callable[..., Any]]] = {
    "gather": (("index",), lambda ops, a, b, index: ops.index_select(a, index, 0) @ b),
    "gather_swiglu": (("b", "index"), _gather_swiglu),
    "expert_bias": (("gn", "experts"), lambda ops, a, b, bias, experts: a @ b + ops.index_select(bias, experts, 0)),
    "weight_gradient": ((), lambda ops, a, b: a @ b),  # its groups cut K, and those of the others cut M
    "gather_weight_gradient": (("index",), _gathered_k),  # here the index picks K rows of b
}
NEED_GROUPS = ("expert_bias", "weight_gradient", "gather_weight_gradient")
# These take FP8. Their inputs are a, b, a's scale and b's, and then a second weight with its own.
SCALED: dict[str, tuple[tuple[str, ...], Callable[..., Any]]] = {
    "blockwise": ((), _scaled),
    "rowwise": ((), _scaled),
    "blockwise_swiglu": (("b",), _scaled_swiglu),
    "blockwise_swiglu_quantized": (("b",), lambda ops, *inputs: ops.quantize_activations(_scaled_swiglu(ops, *inputs))),
}
NVFP4_OPS = ("blockwise", "blockwise_swiglu")  # those of SCALED that take NVFP4 too
OPS = EPILOGUES | ROUTED | SCALED


def default_op(dtype: str) -> str:
    return "blockwise" if dtype in SCALED_DTYPES else "matmul"


def default_layout(op: str) -> str:
    return "NT" if op.endswith("weight_gradient") else "TN"


@dataclass(frozen=True)
class Workload:
    """`a [M, K] @ b [K, N]`. The layout's first letter is T where a has K contiguous, its second N where b has."""

    name: str
    op: str
    dtype: str
    layout: str
    m: int
    n: int
    k: int
    group: str = ""
    out_dtype: str | None = None
    batch: int | None = None  # the batch size of a, b and any input with the output's shape
    groups: int | None = None  # of a grouped product, whose M and K are the totals over all groups
    routing: str | None = None  # how the groups' sizes are chosen; uneven by default

    def __post_init__(self) -> None:
        if not all(0 < size <= MAX_SIZE for size in (self.m, self.n, self.k)):
            raise InputError(f"M, N and K must be from 1 to {MAX_SIZE:,}, not {self.m}, {self.n}, {self.k}")
        if self.batch is not None and not 0 < self.batch <= MAX_SIZE:
            raise InputError(f"the batch must be from 1 to {MAX_SIZE:,}, not {self.batch}")
        if self.layout not in LAYOUTS:
            raise InputError(f"the layout must be one of {', '.join(LAYOUTS)}, not {shortened(self.layout)!r}")
        if self.groups is not None and not 0 < self.groups <= MAX_SIZE:
            raise InputError(f"the number of groups must be from 1 to {MAX_SIZE:,}, not {self.groups}")
        if self.routing not in (None, *ROUTINGS):
            raise InputError(f"the routing must be {' or '.join(ROUTINGS)}, not {shortened(str(self.routing))!r}")

    @property
    def label(self) -> str:
        return f"{self.group}/{self.name}".lstrip("/")

    @property
    def result_dtype(self) -> str:
        return self.out_dtype or ("bf16" if self.dtype in SCALED_DTYPES else self.dtype)

    @property
    def unsupported(self) -> str | None:
        if self.dtype in OUTPUT_DTYPES.keys() - DTYPES.keys():
            return f"kernels multiply {self.dtype} operands as TF32, so give the dtype 'tf32'"
        for what, value, known in (
            ("epilogue", self.op, OPS),
            ("dtype", self.dtype, DTYPES | SCALED_DTYPES),
            ("output dtype", self.result_dtype, OUTPUT_DTYPES),
        ):
            if value not in known:
                return f"the {what} {shortened(value)!r} is not one of {', '.join(known)}"
        if problem := self._unsupported_routing:
            return problem
        if self.dtype == "nvfp4":
            return self._unsupported_in_nvfp4
        if self.op in SCALED and self.dtype not in FP8:
            also = "; nvfp4 serves too" if self.op in NVFP4_OPS else ""
            return f"the epilogue {self.op!r} takes the dtype e4m3 or e5m2, not {self.dtype!r}{also}"
        if self.dtype in FP8 and self.op not in SCALED:
            return (
                f"the dtype {self.dtype!r} needs scales, so its epilogue is one of {', '.join(SCALED)}, not {self.op!r}"
            )
        return None

    @property
    def _unsupported_routing(self) -> str | None:
        if self.batch and (self.groups or "index" in OPS[self.op][0]):
            return "a grouped product or a gather takes no batch"
        if self.groups and self.op.startswith("int8"):
            return f"the epilogue {self.op!r} takes no groups"
        if not self.groups and (self.routing or self.op in NEED_GROUPS):
            return f"{'a routing' if self.routing else f'the epilogue {self.op!r}'} needs a number of groups"
        return None

    @property
    def _unsupported_in_nvfp4(self) -> str | None:
        if self.op not in NVFP4_OPS:
            return f"the dtype 'nvfp4' takes the epilogue {' or '.join(NVFP4_OPS)}, not {self.op!r}"
        if self.layout != "TN":
            return f"the dtype 'nvfp4' packs its values along K, so its layout is TN, not {self.layout}"
        if self.k % NVFP4_BLOCK:
            return f"the dtype 'nvfp4' takes a K that is a multiple of {NVFP4_BLOCK}, not {self.k}"
        return None

    def definition(self) -> FusionDefinition:
        inputs, result_type = self.inputs("meta"), data_type(OUTPUT_DTYPES[self.result_dtype])
        with FusionDefinition() as fd:
            values = list(map(fd.from_pytorch, inputs))
            if self.groups:
                offsets = values.pop()
                values = [_Grouped(x, offsets) if x is values[1] or x.ndim == 3 else x for x in values]
            results = OPS[self.op][1](fd.ops, *values)
            results = results if isinstance(results, tuple) else [results]
            is_quantized = results[0].dtype in FP8_TYPES
            for result in results:
                is_final = is_quantized or result.dtype is result_type
                fd.add_output(result if is_final else fd.ops.cast(result, result_type))
        return fd

    def inputs(self, device: str) -> list[torch.Tensor]:
        """Draws standard normal inputs, quantised if scaled. Int8 weights are uniform, and scaled to about 1.

        The offsets of a grouped product come last.
        """
        if self.unsupported:
            raise InputError(self.unsupported)
        dtype = DTYPES.get(self.dtype, torch.float32)
        sizes = {"m": self.m, "n": self.n, "k": self.k, "r": LORA_RANK, "1": 1, "g": self.groups or 1}
        gathered = ("k" if self._cuts_k else "m") if "index" in OPS[self.op][0] else None
        sizes["t"] = -(-sizes[gathered or "m"] // TOP_K)  # the rows of a gather's source
        rows, depth = ("t" if axis == gathered else axis for axis in "mk")
        stack = "g" if self.groups and not self._cuts_k else ""
        offsets = [self._offsets().to(device)] if self.groups else []

        def normal(shape: str) -> torch.Tensor:
            if shape == "a":
                return normal(f"{rows}k") if self.layout[0] == "T" else normal(f"k{rows}").mT
            if shape == "b":
                return normal(f"{stack}n{depth}").mT if self.layout[1] == "N" else normal(f"{stack}{depth}n")
            if shape == "index":
                return torch.randperm(sizes[gathered or "m"], device=device) // TOP_K
            if shape == "targets":
                return torch.randint(self.n, [*([self.batch] if self.batch else []), self.m], device=device)
            if shape == "experts":
                return torch.searchsorted(offsets[0], torch.arange(self.m, device=device), right=True)
            batch = [self.batch] if self.batch and len(set(shape) & set("mnk")) == 2 else []
            make = torch.empty if device == "meta" else torch.randn
            return make([*batch, *map(sizes.__getitem__, shape)], dtype=dtype, device=device)

        shapes = "a", "b", *OPS[self.op][0]
        if self.op in SCALED:
            (a, a_scale), (b, b_scale), *more = (self._quantized(normal(x), int(x == "b")) for x in shapes)
            return [a, b, a_scale, b_scale, *itertools.chain(*more), *offsets]
        inputs = list(map(normal, shapes))
        if self.op.startswith("int8"):
            for i in range(1, len(inputs), 2):
                inputs[i] = torch.empty_like(inputs[i], dtype=torch.int8).random_(-127, 128)
                inputs[i + 1].uniform_(1 / 128, 1 / 64)
        return inputs + offsets

    @property
    def _cuts_k(self) -> bool:
        return self.op.endswith("weight_gradient")

    def _offsets(self) -> torch.Tensor:
        """The groups' ends. Uneven ones are drawn from a fixed seed, so that every run times the same routing."""
        assert self.groups
        spread = 0.0 if self.routing == "equal" else IMBALANCE
        drawn = torch.randn(self.groups, dtype=torch.float64, generator=torch.Generator().manual_seed(0), device="cpu")
        ends = (spread * drawn).exp().cumsum(0)
        return (ends / ends[-1] * (self.k if self._cuts_k else self.m)).round().int()

    def _quantized(self, x: torch.Tensor, side: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Quantises `x` in its layout. In FP8, A's scales have M contiguous, and B's block scales have K."""
        if self.dtype == "nvfp4":
            values, scales = quantize_nvfp4(x.mT if side else x)
            return (values.mT, scales.mT) if side else (values, scales)
        is_blockwise = self.op != "rowwise"
        *batch, rows, columns = scale_shapes(side, x.shape)[is_blockwise]
        values, scales = torch.empty_like(x, dtype=FP8[self.dtype]), x.new_empty(*batch, columns, rows).mT
        if not x.is_meta:
            axes = BLOCKED_AXES[side] if is_blockwise else ()
            scales.copy_(block_scales(x, axes) if axes else x.abs().amax(-1 - side, keepdim=True) / E4M3_MAX)
            values.copy_(quantized(x, scales, axes, values.dtype))
        return values, scales

    def bare(self, device: str = "cuda") -> tuple[Callable[..., Any], list[torch.Tensor]]:
        """Returns PyTorch's GEMM without the epilogue, and its inputs. A dual GEMM becomes one over both weights.

        In FP8 the inputs are as cuBLASLt demands: e4m3 and TN, with M padded to 4, N to 16, and K to 16 or to 4 blocks.
        For NVFP4 they are bf16. A grouped product becomes a batch of equal groups.
        """
        if self.groups:
            batch = min(self.groups, self.k if self._cuts_k else self.m)
            m, k = (self.m, -(-self.k // batch)) if self._cuts_k else (-(-self.m // batch), self.k)
            return replace(self, groups=None, routing=None, batch=batch, m=m, k=k).bare(device)
        n = self.n * (1 + OPS[self.op][0].count("b"))
        if self.dtype not in FP8:
            dtype = "bf16" if self.dtype == "nvfp4" else self.dtype
            return torch.matmul, replace(self, op="matmul", dtype=dtype, n=n).inputs(device)
        op, unit = ("rowwise", 16) if self.op == "rowwise" else ("blockwise", 4 * SCALE_BLOCK)
        m, n, k = (size + -size % step for size, step in ((self.m, 4), (n, 16), (self.k, unit)))
        return _bare_scaled_mm, replace(self, op=op, dtype="e4m3", layout="TN", m=m, n=n, k=k).inputs(device)


def _bare_scaled_mm(*inputs: torch.Tensor) -> Any:
    if inputs[0].ndim > 2:
        return [_bare_scaled_mm(*each) for each in zip(*inputs, strict=True)]
    a, b, a_scale, b_scale = inputs
    return torch._scaled_mm(a, b, a_scale, b_scale, out_dtype=torch.bfloat16)
