"""The exported function's parameters, and what it demands of them. The header states this, and the source checks it."""

import ctypes
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from matweld.codegen.expr import Binary, Expr, Var, lift
from matweld.codegen.launch import ALIGNMENT, CACHE_LINE, TensorLayout
from matweld.codegen.target import Target
from matweld.codegen.text import c_text
from matweld.fusion.dtypes import DataType
from matweld.fusion.errors import InputError, shortened
from matweld.fusion.ir import Graph
from matweld.fusion.writes import written_inputs
from matweld.runtime.export.domain import Domain, Symbol, inner_axes
from matweld.runtime.export.origin import Origin
from matweld.runtime.export.outline import Buffer, KernelCall, Outline, Size, View, literal
from matweld.runtime.torch_private import tree_map

WORKSPACE_ALIGNMENT = 256  # as cudaMalloc gives
_KEYWORDS = (
    "alignas alignof and and_eq asm auto bitand bitor bool break case catch char class compl concept const const_cast"
    " consteval constexpr constinit continue decltype default delete do double dynamic_cast else enum explicit export"
    " extern false float for friend goto if inline int long mutable namespace new noexcept not not_eq nullptr operator"
    " or or_eq private protected public register reinterpret_cast requires restrict return short signed sizeof static"
    " static_assert static_cast struct switch template this thread_local throw true try typedef typeid typename typeof"
    " union unsigned using virtual void volatile while xor xor_eq"
)
_DEFINED = "main min max abs linux unix errno stdin stdout stderr assert size_t int64_t complex norm rsqrt"
_OWN = (
    "stream workspace workspace_bytes plan maps run copy encode prepare check_sizes check_device fail error status"
    " u16 u32 u64"
)
_VECTORS = r"(u?(char|short|int|long|longlong)|float|double|half|dim)[1-4]"
_RESERVED = frozenset(f"{_KEYWORDS} {_DEFINED}".split())


def checked_name(name: str) -> str:
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,199}", name):
        raise InputError(
            "the name of an export is that of a C function: a letter, and then up to 199 letters, digits and"
            f" underscores, not {shortened(str(name))!r}"
        )
    if name in _RESERVED or re.fullmatch(_VECTORS, name) or hasattr(ctypes.CDLL("libm.so.6"), name):
        raise InputError(f"C or C++ has a meaning for {name!r} already; choose another name, such as fused_{name}")
    return name


def text(size: Size) -> str:
    return c_text(size) if isinstance(size, Expr) else str(size)


class Parameter(NamedTuple):
    declared: str  # its type in C
    name: str


class Demand(NamedTuple):
    """A condition in C, and the status that the function returns if that is false."""

    condition: str
    status: str


@dataclass
class Interface:
    """`letters` has the name that the largest product gives a size, if it gives one."""

    name: str
    target: Target
    domain: Domain
    origin: Origin
    specs: Sequence[Any]
    graph: Graph
    letters: Mapping[Var, str | None]
    maths: Sequence[str]
    source_lines: Sequence[str]
    is_training: bool

    def __post_init__(self) -> None:
        self._taken = {*_RESERVED, *_OWN.split(), *filter(None, self.letters.values()), self.name}
        self.inputs = self.origin.parameters(self.specs)
        self.names = {Buffer("in", str(i)): self._identifier(name) for i, (name, _) in self.inputs.items()}
        self.outline: Outline = self.domain.outline
        self.names |= {x.buffer: self._identifier(str(x.buffer)) for x in self.outline.outputs}
        self.sizes = [x for x in self.domain.symbols if not x.is_stride]
        for symbol in self.domain.symbols:
            (position, axis), _ = min(symbol.axes.items(), key=lambda pair: pair[1])
            own = f"{self.names[Buffer('in', str(position))]}_{'stride' if symbol.is_stride else 'size'}{axis}"
            symbol.var.name = self.letters.get(symbol.var) or self._identifier(own)
        order = ["groups", "batch", None, "M", "N", "K"]
        self.sizes.sort(key=lambda x: order.index(self.letters[x.var]))
        self.strides: dict[Buffer, list[tuple[Var, int, Size]]] = {buffer: [] for buffer in self.names}
        for symbol in (x for x in self.domain.symbols if x.is_stride):
            self._add_stride(symbol)
        for output in self.outline.outputs:
            self._free_strides(output)

    def _identifier(self, wanted: str) -> str:
        """Makes a user's name safe in C. One in capitals might be a macro's."""
        name = re.sub(r"[\W_]+", "_", wanted, flags=re.ASCII).strip("_")[:60]
        name = name.lower() if len(name) > 1 and name[0].isupper() else name
        name = name if name[:1].isalpha() and not re.match(r"(kernel|cuda|matweld)(\d|[A-Z_])", name) else f"in_{name}"
        while name in self._taken:
            name += "_" if not name.endswith("_") else "x"
        self._taken.add(name)
        return name

    def _add_stride(self, symbol: Symbol) -> None:
        ((position, axis),) = symbol.axes
        view, inner = self.outline.inputs[position], inner_axes(self.specs[position])[axis]
        assert view is not None and inner is not None
        self.strides[view.buffer].append((symbol.var, symbol.multiple, view.strides[inner] * view.shape[inner]))

    def _free_strides(self, output: View) -> None:
        """Lowering lays an output densely. Its strides can vary if every call takes its axes one by one."""
        axes = {(text(n), text(step)): i for i, (n, step) in enumerate(zip(output.shape, output.strides, strict=True))}
        views = [x for x in self.outline.views if x.buffer == output.buffer]
        pairs = {(text(n), text(step)) for x in views for n, step in zip(x.shape, x.strides, strict=True)}
        is_plain = all(pair in axes or pair[0] == "1" or pair[1] == "0" for pair in pairs)
        if not views or not is_plain or any(text(x.offset) != "0" for x in views):
            return
        shape, dense = (tuple(self._values(x)[0] for x in own) for own in (output.shape, output.strides))
        most = (ALIGNMENT if len(views) == 1 else CACHE_LINE) // output.dtype.itemsize
        strides = list(output.strides)
        for axis, inner in inner_axes(TensorLayout(output.dtype, shape, dense)).items():
            if inner is not None:
                strides[axis] = Var(self._identifier(f"{self.names[output.buffer]}_stride{axis}"))
                multiple = math.gcd(most, *self._values(output.strides[axis]))
                self.strides[output.buffer].append((strides[axis], multiple, strides[inner] * output.shape[inner]))

        def freed(x: Any) -> Any:
            if not isinstance(x, View) or x.buffer != output.buffer:
                return x
            own = (axes.get((text(n), text(step))) for n, step in zip(x.shape, x.strides, strict=True))
            return x._replace(
                strides=tuple(old if i is None else strides[i] for i, old in zip(own, x.strides, strict=True))
            )

        self.outline = tree_map(freed, self.outline, is_leaf=lambda x: isinstance(x, View))

    def _values(self, size: Size) -> list[int]:
        """Its value in the example, and then at some of the least aligned sizes."""
        points = [
            {x.var: x.above(x.example + 74 * i * x.multiple) if i else x.example for x in self.sizes} for i in range(9)
        ]
        return [int(lift(size).evaluator(point)) for point in points]

    @property
    def tensors(self) -> list[View]:
        """The caller's, in the order of the parameters."""
        return [*filter(None, (self.outline.inputs[i] for i in self.inputs)), *self.outline.outputs]

    @property
    def kernel_calls(self) -> list[KernelCall]:
        return [call for call in self.outline.calls if isinstance(call, KernelCall)]

    @property
    def needs_no_fmad(self) -> bool:
        return not all(call.kernel.fmad for call in self.kernel_calls)

    def is_written(self, buffer: Buffer) -> bool:
        return buffer.kind == "out" or int(buffer.number) in written_inputs(self.graph)

    def misalignment(self, buffer: Buffer) -> int:
        return self.specs[int(buffer.number)].misalignment if buffer.kind == "in" else 0

    @property
    def size_parameters(self) -> list[Parameter]:
        return [Parameter("int64_t", x.var.name) for x in self.sizes]

    @property
    def parameters(self) -> list[list[Parameter]]:
        """A group for each tensor or number, one for the sizes, and one for the workspace and the stream."""
        groups = []
        for buffer, name in self.names.items():
            if buffer.kind == "in" and not isinstance(self.specs[int(buffer.number)], TensorLayout):
                dtype = self.graph.inputs[int(buffer.number)].dtype
                groups.append([Parameter(_number_type(dtype), name)])
                continue
            strides = sorted(Parameter("int64_t", var.name) for var, _, _ in self.strides[buffer])
            groups.append([Parameter("void*" if self.is_written(buffer) else "const void*", name), *strides])
        last = ("void*", "workspace"), ("size_t", "workspace_bytes"), ("struct CUstream_st*", "stream")
        return [*groups, *filter(None, [self.size_parameters]), [Parameter(*pair) for pair in last]]

    def size_demands(self) -> Iterator[Demand]:
        for x in self.sizes:
            name = x.var.name
            multiple = f" && {name} % {x.multiple} == 0" if x.multiple > 1 else ""
            yield Demand(f"{name} >= {x.least} && {name} <= {x.most}{multiple}", "BAD_SIZE")
        views = ((i, x) for i, x in enumerate(self.outline.inputs) if x)
        sizes = {(i, axis): _enclosed(size) for i, x in views for axis, size in enumerate(x.shape)}
        yield from (Demand(condition, "BAD_SIZE") for condition in self.origin.conditions(sizes))

    def number_demands(self) -> Iterator[Demand]:
        for position in (x for x in self.origin.fixed_numbers() if x in self.inputs):
            declared, value = _number_type(self.graph.inputs[position].dtype), self.specs[position]
            example = literal(float(value)).form if isinstance(value, float) else int(value)
            yield Demand(f"{self.names[Buffer('in', str(position))]} == ({declared}){example}", "BAD_NUMBER")

    def stride_demands(self) -> Iterator[Demand]:
        for var, multiple, least in (stride for strides in self.strides.values() for stride in strides):
            aligned = f" && {var.name} % {multiple} == 0" if multiple > 1 else ""
            yield Demand(f"{var.name} >= {text(least)}{aligned}", "BAD_STRIDE")


def _enclosed(size: Size) -> str:
    return f"({text(size)})" if isinstance(size, Binary) else text(size)


def _number_type(dtype: DataType) -> str:
    if dtype.value.is_floating_point:
        return "double" if dtype is DataType.Double else "float"
    return "int" if dtype is DataType.Bool else "int64_t"
