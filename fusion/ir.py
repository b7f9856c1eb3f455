"""The fusion graph. Every node is a value with an explicit dtype; nothing here promotes.

One `infer` per node serves twice: on the defined shapes, where -1 is a size known only at run time, and on the
shapes of a call.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import count, zip_longest
from typing import Any, ClassVar, Self, dataclass_transform

import torch

from matweld.fusion.dtypes import FP4, FP8_TYPES, HALF_TYPES, DataType, moved
from matweld.fusion.errors import DefinitionError
from matweld.fusion.pointwise import PointwiseOp

Shape = tuple[int, ...]
Number = bool | int | float
DYNAMIC = -1
MAX_NODES = 10_000


class ShapeMismatch(Exception):
    """Raised by `infer`. The caller knows whether the definition or the inputs are to blame."""


@functools.lru_cache(maxsize=256)
def broadcast_shapes(*shapes: Shape) -> Shape:
    if len(shapes) == 1:
        return tuple(shapes[0])
    result = []
    for sizes in zip_longest(*(reversed(shape) for shape in shapes), fillvalue=1):
        fixed = set(sizes) - {1, DYNAMIC}
        if len(fixed) > 1:
            raise ShapeMismatch(f"shapes {' and '.join(str(list(shape)) for shape in shapes)} do not broadcast")
        result.append(fixed.pop() if fixed else min(sizes))
    return tuple(reversed(result))


def as_tensor(value: torch.Tensor | Number, dtype: torch.dtype) -> torch.Tensor:
    """A tensor stays on its device and a number goes to the CPU, whatever PyTorch's default device is."""
    return value.to(dtype) if isinstance(value, torch.Tensor) else torch.tensor(value, dtype=dtype, device="cpu")


def refuse_fp4(name: str, nodes: Iterable["Node"]) -> None:
    if any(node.dtype is FP4 for node in nodes):
        raise DefinitionError(
            f"{name} is not defined on {FP4.name}, which packs two values in an element; only views and scaled_mm's"
            " operands take it, and matweld.quantize_nvfp4 makes it"
        )


@functools.lru_cache(maxsize=256)
def contiguous_strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


@dataclass_transform(eq_default=False, field_specifiers=(field,))
@dataclass(eq=False, repr=False)
class Node:
    """A value of the graph. Every subclass is a dataclass too, and compares by identity."""

    dtype: DataType
    args: tuple["Node", ...]
    shape: Shape = field(init=False)
    name: str = field(init=False)
    position: int = field(init=False)  # its index in the graph's nodes
    is_scalar: bool = field(init=False)  # a number, as against a tensor
    is_inner: bool = field(init=False, default=False)  # a part of a continuous op, within which eager rounds nothing
    source_line: str = field(init=False, default="")  # the user's, as "file.py:12: code", where a front end knows it
    origin: str = field(init=False, default="")  # the name of the FX node that it was converted from, if any
    takes_fp4: ClassVar[bool] = False  # whether an operand or the result may be FP4

    def __init_subclass__(cls) -> None:
        dataclass(cls, eq=False, repr=False)

    def __post_init__(self) -> None:
        of_scalars = isinstance(self, Pointwise | Cast) and all(arg.is_scalar for arg in self.args)
        self.is_scalar = of_scalars or isinstance(self, ScalarInput | Constant)

    @property
    def is_product(self) -> bool:
        """Whether the node is a matmul, however that is spelled."""
        return isinstance(self, Matmul) or (isinstance(self, Sum) and len(self.args) == 2)

    @property
    def is_helper(self) -> bool:
        """Whether a rewrite added the node, for PyTorch to prepare a kernel's input. It is no op of the fusion."""
        return isinstance(self, Foreign) and self.is_inner

    def with_args(self, args: Iterable["Node"]) -> Self:
        """Returns a copy of the node that has other operands."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), args=tuple(args))
        return twin

    def infer(self, *shapes: Shape) -> Shape:
        return broadcast_shapes(*shapes)

    def evaluate(self, dtype: torch.dtype, *args: torch.Tensor) -> torch.Tensor:
        """What the op means in PyTorch, with a result of `dtype`."""
        raise TypeError(f"{self.name} is an input and has no meaning of its own")

    def maths(self) -> str:
        return "input"

    def __repr__(self) -> str:
        return f"{self.name} = {self.maths()}"

    def _names(self) -> str:
        return ", ".join(arg.name for arg in self.args)


class TensorInput(Node):
    declared: Shape
    takes_fp4 = True

    def infer(self, *shapes: Shape) -> Shape:
        return self.declared


class ScalarInput(Node):
    """A number given at run time."""


class Constant(Node):
    value: Number

    def evaluate(self, dtype: torch.dtype, *args: torch.Tensor) -> torch.Tensor:
        return as_tensor(self.value, dtype)

    def maths(self) -> str:
        return repr(self.value)


class SizeConstant(Constant):
    """A number that follows from the inputs' sizes. A kernel takes it as an argument, and so serves other sizes too."""


class Pointwise(Node):
    op: PointwiseOp

    def evaluate(self, dtype: torch.dtype, *args: torch.Tensor) -> torch.Tensor:
        return self.op.evaluate(dtype, *args)

    def maths(self) -> str:
        return f"{self.op.name}({self._names()})"


class Accumulate(Pointwise):
    """Adds to a running sum, its first operand, which a kernel has finished before and may now overwrite."""


class Stored(Pointwise):
    """A value that is computed once, into memory, and not again in each formula that reads it."""


class Cast(Node):
    """A cast that the user wrote. It rounds inside a kernel too, where other nodes do only as `rounding` says."""

    @property
    def is_exact(self) -> bool:
        """Whether the cast changes no value of a tensor in memory."""
        return self.args[0].dtype in HALF_TYPES and self.dtype in (DataType.Float, self.args[0].dtype)

    def evaluate(self, dtype: torch.dtype, *args: torch.Tensor) -> torch.Tensor:
        return args[0].to(dtype)

    def maths(self) -> str:
        return f"cast({self._names()})"


class Placed(Cast):
    """The value of one write to an input. It is stored apart from its operand, so a kernel can put it in the input."""

    takes_fp4 = True


class Alias(Node):
    """A node that gives all or some of its operand's elements under other indices, and computes nothing."""

    takes_fp4 = True


class View(Alias):
    """A permute or broadcast. Axis `i` is the operand's axis `axes[i]`, or new; `sizes[i]` expands it, -1 keeps it."""

    axes: tuple[int | None, ...]
    sizes: Shape

    def infer(self, *shapes: Shape) -> Shape:
        kept = [1 if axis is None else shapes[0][axis] for axis in self.axes]
        if any(new != DYNAMIC and old not in (1, DYNAMIC, new) for old, new in zip(kept, self.sizes, strict=True)):
            raise ShapeMismatch(f"shape {kept} does not expand to {list(self.sizes)}")
        return tuple(old if new == DYNAMIC else new for old, new in zip(kept, self.sizes, strict=True))

    def evaluate(self, dtype: torch.dtype, *args: torch.Tensor) -> torch.Tensor:
        permuted = args[0].permute([axis for axis in self.axes if axis is not None])
        return permuted[tuple(None if axis is None else slice(None) for axis in self.axes)].expand(self.sizes)

    def maths(self) -> str:
        axes = ", ".join("new" if axis is None else str(axis) for axis in self.axes)
        grows = None in self.axes or any(size != DYNAMIC for size in self.sizes)
        return f"{'broadcast' if grows else 'permute'}({self._names()}, axes=[{axes}])"


class Reshape(Alias):
    """`torch.reshape`. One of `sizes` may be -1, for whatever is left."""

    sizes: Shape

    def infer(self, *shapes: Shape) -> Shape:
        if DYNAMIC in shapes[0]:
            return self.sizes
        total, given = math.prod(shapes[0]), math.prod(size for size in self.sizes if size != DYNAMIC)
        if (not given or total % given) if DYNAMIC in self.sizes else total != given:
            raise ShapeMismatch(f"shape {list(shapes[0])} does not reshape to {list(self.sizes)}")
        return tuple(total // given if size == DYNAMIC else size for size in self.sizes)

    def evaluate(self, dtype: torch.dtype, *args: torch.Tensor) -> torch.Tensor:
        return moved(args[0], lambda x: x.reshape(self.sizes))

    def maths(self) -> str:
        return f"reshape({self._names()}, {list(self.sizes)})"


class Squeeze(Reshape):
    """The reshape that drops `axes`, which have size 1. Any of `sizes` may be -1."""

    axes: tuple[int, ...]

    def infer(self, *shapes: Shape) -> Shape:
        if any(shapes[0][axis] not in (1, DYNAMIC) for axis in self.axes):
            raise ShapeMismatch(f"axes {list(self.axes)} of shape {list(shapes[0])} must have size 1")
        return tuple(size for axis, size in enumerate(shapes[0]) if axis not in self.axes)

    def evaluate(self, dtype: torch.dtype, *args: torch.Tensor) -> torch.Tensor:
        return args[0].squeeze(self.axes)

    def maths(self) -> str:
        return f"squeeze({self._names()}, axes={list(self.axes)})"


class Slice(Alias):
    """Python's slice of one axis, with a positive step."""

    axis: int
    part: slice

    def infer(self, *shapes: Shape) -> Shape:
        return tuple(
            len(range(size)[self.part]) if axis == self.axis and size != DYNAMIC else size
            for axis, size in enumerate(shapes[0])
        )

    def evaluate(self, dtype: torch.dtype, *args: torch.Tensor) -> torch.Tensor:
        return args[0][(slice(None),) * self.axis + (self.part,)]

    def maths(self) -> str:
        bounds = self.part.start, self.part.stop, *([] if self.part.step in (None, 1) else [self.part.step])
        return f"{self._names()}[{':, ' * self.axis}{':'.join('' if x is None else str(x) for x in bounds)}]"


class Arrange(Alias):
    """A dense layout of the operand, with the axes in `order` from the outermost. Row-major is the order 0, 1."""

    order: tuple[int, ...]

    def evaluate(self, dtype: torch.dtype, *args: torch.Tensor) -> torch.Tensor:
        dense = moved(args[0].permute(self.order), torch.Tensor.contiguous)
        return dense.permute([self.order.index(i) for i in range(len(self.order))])

    def maths(self) -> str:
        return f"arrange({self._names()}, order={list(self.order)})"


class Foreign(Node):
    """An op that only PyTorch runs. `function` takes a tensor for each of `args`, and a scalar as one of rank 0.

    `result` is None for a function that returns several tensors; a `Pick` then takes one.
    """

    label: str
    function: Callable[..., Any]
    result: Shape | None
    is_continuous: bool = field(default=False, kw_only=True)  # false if it may have a discontinuity, as `argmax` does
    is_view: bool = field(default=False, kw_only=True)  # its result may lie in the memory of its first operand
    takes_fp4 = True

    def infer(self, *shapes: Shape) -> Shape:
        return self.result or ()

    def evaluate(self, dtype: torch.dtype, *args: torch.Tensor) -> torch.Tensor:
        return self.function(*args)

    def maths(self) -> str:
        return f"{self.label}({self._names()})"


class Pick(Node):
    index: int
    result: Shape
    takes_fp4 = True

    def infer(self, *shapes: Shape) -> Shape:
        return self.result

    def evaluate(self, dtype: torch.dtype, *args: torch.Tensor) -> torch.Tensor:
        return args[0][self.index]

    def maths(self) -> str:
        return f"{self._names()}[{self.index}]"


class Matmul(Node):
    """`torch.matmul`."""

    @property
    def offsets(self) -> Node | None:
        """The ends of the groups, if the product is grouped."""
        return None

    def infer(self, *shapes: Shape) -> Shape:
        a, b = shapes
        if not a or not b:
            raise ShapeMismatch("a product needs operands with at least one dimension")
        depths = a[-1], b[-2:][0]
        if DYNAMIC not in depths and depths[0] != depths[1]:
            raise ShapeMismatch(f"K is {depths[0]} in the first operand {list(a)} but {depths[1]} in the second")
        return broadcast_shapes(a[:-2], b[:-2]) + a[-2:-1] + b[1:][-1:]

    def evaluate(self, dtype: torch.dtype, *args: torch.Tensor) -> torch.Tensor:
        working = torch.float32 if DataType(dtype) in FP8_TYPES else dtype  # PyTorch has no such kernel for a GPU
        return torch.matmul(args[0].to(working), args[1].to(working)).to(dtype)

    def maths(self) -> str:
        return f"matmul({self._names()})"


class Reduction(Node):
    axes: tuple[int, ...]  # in rising order; none only for an operand of rank 0

    def infer(self, *shapes: Shape) -> Shape:
        return tuple(size for axis, size in enumerate(broadcast_shapes(*shapes)) if axis not in self.axes)


class Extreme(Reduction):
    largest: bool

    def infer(self, *shapes: Shape) -> Shape:
        if any(shapes[0][axis] == 0 for axis in self.axes):
            raise ShapeMismatch(f"shape {list(shapes[0])} has no element along axes {list(self.axes)}")
        return super().infer(*shapes)

    def evaluate(self, dtype: torch.dtype, *args: torch.Tensor) -> torch.Tensor:
        return (torch.amax if self.largest else torch.amin)(args[0], self.axes)

    def maths(self) -> str:
        return f"{'max' if self.largest else 'min'}({self._names()}, axes={list(self.axes)})"


class Sum(Reduction):
    """The sum over `axes` of its one operand, or of the broadcast product of its two: the long spelling of a matmul."""

    def evaluate(self, dtype: torch.dtype, *args: torch.Tensor) -> torch.Tensor:
        if len(args) == 1 and dtype.is_floating_point:
            return args[0].sum(self.axes, dtype=torch.promote_types(args[0].dtype, dtype)).to(dtype)
        if not dtype.is_floating_point:
            return math.prod(args[1:], start=args[0]).sum(self.axes, dtype=dtype)
        # Expanded axes are narrowed again, so that nothing of size M x N x K is ever built.
        space = broadcast_shapes(*(tuple(arg.shape) for arg in args))
        every = range(len(space))
        operands: list[object] = []
        for arg in args:
            arg = arg.expand(space)
            kept = tuple(slice(1 if arg.stride(i) == 0 and i not in self.axes else None) for i in every)
            operands += [arg[kept].to(dtype), list(every)]
        result = torch.einsum(*operands, [axis for axis in every if axis not in self.axes])
        return result.expand(self.infer(space))

    def maths(self) -> str:
        return f"sum({' * '.join(arg.name for arg in self.args)}, axes={list(self.axes)})"


def unsqueezed(node: Node, axes: tuple[int, ...]) -> View:
    """A view of the node with a new axis of size 1 at each of `axes`, as `keepdim` asks for."""
    rank, rest = len(node.shape) + len(axes), count()
    return View(node.dtype, (node,), tuple(None if i in axes else next(rest) for i in range(rank)), (DYNAMIC,) * rank)


def inner(node: Node) -> Node:
    node.is_inner = True
    return node


def is_copy(node: Node) -> bool:
    """Whether the node is a cast that changes no value. A cast to 16 bits always rounds."""
    is_cast = isinstance(node, Cast) and not isinstance(node, Placed)
    return is_cast and node.dtype is node.args[0].dtype and node.dtype not in HALF_TYPES


def original(node: Node) -> Node:
    """The node that this one is a copy of, or else the node itself."""
    while is_copy(node):
        node = node.args[0]
    return node


def viewed(node: Node) -> Node:
    """The node that this one is a view of, or else the node itself."""
    while isinstance(node, Alias):
        node = node.args[0]
    return node


def in_order(nodes: Iterable[Node]) -> list[Node]:
    return sorted(nodes, key=lambda node: node.position)


class Graph:
    """Nodes in the order of their definition, which is also an order of evaluation."""

    def __init__(self, is_bounded: bool = True) -> None:
        self.is_bounded = is_bounded  # whether `MAX_NODES` applies
        self.origin = ""  # the `origin` that `add` gives to nodes
        self.nodes: list[Node] = []
        self.inputs: list[Node] = []
        self.outputs: list[Node] = []
        self.effects: list[Node] = []  # these run even if no output depends on them, as a random draw must
        self.rounded_outputs: Sequence[int] = ()  # the positions of outputs that lead to a discontinuity elsewhere
        self.batch_invariant = False  # if one op asks for it, the whole program is

    def add(self, node: Node) -> Node:
        if self.is_bounded and len(self.nodes) == MAX_NODES:
            raise DefinitionError(f"a fusion has at most {MAX_NODES:,} values; cut this one into several")
        if not node.takes_fp4:
            refuse_fp4(node.maths(), (node, *node.args))
        node.name = f"{'S' if node.is_scalar else 'T'}{len(self.nodes)}"
        node.position, node.origin = len(self.nodes), self.origin
        node.shape = node.infer(*(arg.shape for arg in node.args))
        self.nodes.append(node)
        if isinstance(node, TensorInput | ScalarInput):
            self.inputs.append(node)
        return node

    def ops(self) -> list[Node]:
        """The nodes that an output or an effect depends on, less the inputs."""
        live = {*self.outputs, *self.effects}
        for node in reversed(self.nodes):
            if node in live:
                live.update(node.args)
        live.difference_update(self.inputs)
        return [node for node in self.nodes if node in live]

    def evaluate(self, inputs: Sequence[torch.Tensor | Number], exact: bool = False) -> list[torch.Tensor]:
        """The outputs by eager PyTorch: in the graph's dtypes, or with every float but FP4 widened to float64."""

        def dtype(node: Node) -> torch.dtype:
            widens = exact and node.dtype.value.is_floating_point and node.dtype is not FP4
            return torch.float64 if widens else node.dtype.value

        values = {node: as_tensor(x, dtype(node)) for node, x in zip(self.inputs, inputs, strict=True)}
        for node in self.ops():
            values[node] = node.evaluate(dtype(node), *(values[arg] for arg in node.args))
        return [values[node] for node in self.outputs]

    def __str__(self) -> str:
        def typed(node: Node) -> str:
            sizes = ", ".join("?" if size == DYNAMIC else str(size) for size in node.shape)
            return f"{node.name}: {node.dtype.name}" + ("" if node.is_scalar else f"[{sizes}]")

        lines = [f"fusion({', '.join(typed(node) for node in self.inputs)}):"]
        lines += [f"    {typed(node)} = {node.maths()}" for node in self.ops()]
        return "\n".join([*lines, f"    return {', '.join(node.name for node in self.outputs)}"])
