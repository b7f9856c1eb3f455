"""A program's steps as plain data, without PyTorch: which kernel runs on which part of which buffer.

Every size, stride and offset is an `int`, and nothing else is. So two outlines of one program differ only in those
numbers, and an expression can take the place of each.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from matweld.codegen.ir import KernelIR
from matweld.codegen.launch import TensorLayout
from matweld.fusion.dtypes import DataType
from matweld.fusion.errors import InputError
from matweld.fusion.ir import Cast, Constant, Graph, Node, Pointwise, SizeConstant, contiguous_strides
from matweld.fusion.writes import Write
from matweld.runtime.steps import (
    CheckStep,
    CopyStep,
    EmptyStep,
    KernelStep,
    Placement,
    Step,
    TorchStep,
    ViewStep,
    ZerosStep,
)
from matweld.runtime.torch_private import tree_leaves, tree_map

Size = Any  # an int, or an Expr of the exported function's sizes and strides
_ARITHMETIC = {"add": "({} + {})", "sub": "({} - {})", "mul": "({} * {})", "neg": "(-{})", "reciprocal": "(1 / {})"}
_ARITHMETIC |= dict.fromkeys(("div", "truediv"), "({} / {})")
_C_FLOATS = {DataType.Float: "float", DataType.Double: "double"}


class Buffer(NamedTuple):
    """`kind` is "in" or "out" for the caller's tensors, and "buffer" for one in the workspace."""

    kind: str
    number: str

    def __str__(self) -> str:
        return self.kind + self.number


class View(NamedTuple):
    """Elements of a buffer. The strides and the offset count elements."""

    buffer: Buffer
    dtype: DataType
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    offset: Size = 0

    @property
    def layout(self) -> TensorLayout:
        return TensorLayout(self.dtype, self.shape, self.strides, self.offset)


class Number(NamedTuple):
    """A C expression, with a `{}` for each part. A part is a number, a size or an input."""

    form: str
    parts: tuple[Any, ...] = ()


class KernelCall(NamedTuple):
    kernel: KernelIR
    tensors: tuple[View, ...]
    scalars: tuple[Number, ...]


class Copy(NamedTuple):
    """The axes go from the innermost of the target."""

    source: View
    target: View


class Clear(NamedTuple):
    target: View


class Outline(NamedTuple):
    inputs: tuple[View | None, ...]  # None stands for a number
    outputs: tuple[View, ...]
    calls: tuple[KernelCall | Copy | Clear, ...]

    @property
    def numbers(self) -> list[int]:
        return [leaf for leaf in tree_leaves(self) if type(leaf) is int]

    def with_numbers(self, numbers: Sequence[Size]) -> "Outline":
        rest = iter(numbers)
        return tree_map(lambda leaf: next(rest) if type(leaf) is int else leaf, self)

    @property
    def skeleton(self) -> list[Any]:
        """All but the numbers."""
        return [int if type(leaf) is int else leaf for leaf in tree_leaves(self)]

    @property
    def views(self) -> list[View]:
        """What the calls read or write."""
        return [x for call in self.calls for x in (call.tensors if isinstance(call, KernelCall) else call)]


def left_in_pytorch(steps: Sequence[Step]) -> list[str]:
    """The ops that keep a program from being exported."""
    left = (step.node for step in steps if isinstance(step, TorchStep))
    return [repr(node) for node in left if not (_is_known(node) or _arithmetic(node))]


def _is_known(node: Node) -> bool:
    return node.is_scalar and (isinstance(node, Constant) or (bool(node.args) and all(map(_is_known, node.args))))


def _arithmetic(node: Node) -> str | None:
    """How C spells an op on numbers, if it gives the same bits."""
    if not node.is_scalar or node.dtype not in _C_FLOATS:
        return None
    own = f"{_C_FLOATS[node.dtype]}({{}})"
    if isinstance(node, Pointwise) and node.op.name in _ARITHMETIC:
        return _ARITHMETIC[node.op.name].replace("{}", own)
    return own if isinstance(node, Cast) else None


def outline_of(graph: Graph, steps: Sequence[Step], inputs: Sequence[Any], derived: Sequence[int]) -> Outline:
    """`inputs` has a layout for each tensor. The numbers at the positions `derived` are not the caller's to give."""
    return _Outliner(graph, inputs, derived).outline(steps)


class _Outliner:
    def __init__(self, graph: Graph, inputs: Sequence[Any], derived: Sequence[int]) -> None:
        self.graph = graph
        self.buffers: dict[Node, Buffer] = {}
        self.placements: dict[Node, Placement] = {}
        self.in_place: dict[Node, Placement] = {}
        self.numbers: dict[Node, Number] = {}
        self.known: dict[Node, Any] = {}
        for position, (node, given) in enumerate(zip(graph.inputs, inputs, strict=True)):
            if not node.is_scalar:
                self.buffers[node], self.placements[node] = Buffer("in", str(position)), Placement(node, given)
            elif position in derived:
                self.numbers[node] = _of_sizes(given)
            else:
                self.numbers[node] = Number("{}", (Buffer("in", str(position)),))

    def outline(self, steps: Sequence[Step]) -> Outline:
        inputs = tuple(None if node.is_scalar else self.view(self.placements[node]) for node in self.graph.inputs)
        allocated = {x.base: x for step in steps if isinstance(step, KernelStep) for x in step.outputs}
        allocated |= {step.node: Placement.contiguous(step.node) for step in steps if isinstance(step, EmptyStep)}
        self.in_place = {x: at for step in steps if isinstance(step, KernelStep) for x, at in step.in_place.items()}
        self.placements |= allocated | self.in_place
        self.placements |= {step.node: step.placement for step in steps if isinstance(step, ViewStep)}
        outputs, copied = [], []
        for position, node in enumerate(self.graph.outputs):
            if isinstance(node, Write):  # it is an input
                continue
            own, placement = Buffer("out", str(position)), self.resolved(self.placements[node])
            if placement.base not in self.buffers and _is_whole(placement, allocated.get(placement.base)):
                self.buffers[placement.base] = own
                outputs.append(self.view(placement))
                continue
            outputs.append(View(own, node.dtype, node.shape, contiguous_strides(node.shape)))
            if 0 not in node.shape:
                copied.append((self.placements[node], outputs[-1]))
        calls = [call for step in steps if (call := self.call(step))]
        return Outline(inputs, tuple(outputs), (*calls, *(_copy(self.view(x), target) for x, target in copied)))

    def call(self, step: Step) -> KernelCall | Copy | Clear | None:
        match step:
            case KernelStep():
                tensors = map(self.view, map(Placement, step.arguments, step.kernel._layouts))
                return KernelCall(step.kernel.ir, tuple(tensors), tuple(self.numbers[node] for node in step.scalars))
            case CopyStep():
                return _copy(self.view(step.source), self.view(step.target))
            case ZerosStep():
                return Clear(self.view(step.target))
            case TorchStep(node) if _is_known(node):
                step.run(self.known, torch.device("cpu"))
                value = float(self.known[node])
                self.numbers[node] = _of_sizes(value) if isinstance(node, SizeConstant) else literal(value)
            case TorchStep(node) if form := _arithmetic(node):
                self.numbers[node] = Number(form, tuple(self.numbers[arg] for arg in node.args))
            case _ if not isinstance(step, ViewStep | EmptyStep | CheckStep):
                raise InputError(f"a step of the kind {type(step).__name__} needs PyTorch, and cannot be exported")
        return None

    def resolved(self, placement: Placement) -> Placement:
        """The same elements, in the tensor that was allocated for them."""
        base, layout = placement
        while base in self.in_place:
            base, outer = self.in_place[base]
            layout = replace(layout, offset=layout.offset + outer.offset)
        return Placement(base, layout)

    def view(self, placement: Placement) -> View:
        base, layout = self.resolved(placement)
        if base not in self.buffers:
            self.buffers[base] = Buffer("buffer", str(sum(x.kind == "buffer" for x in self.buffers.values())))
        return View(self.buffers[base], layout.dtype, tuple(layout.shape), tuple(layout.strides), layout.offset)


def _is_whole(view: Placement, allocation: Placement | None) -> bool:
    """Whether a view has each element of what a kernel allocates, and has it once."""
    count = torch.Size(view.layout.shape).numel()
    return allocation is not None and not view.layout.offset and count == view.layout.span == allocation.layout.span


def _copy(source: View, target: View) -> Copy:
    axes = sorted((axis for axis, size in enumerate(target.shape) if size > 1), key=target.strides.__getitem__)
    shape = tuple(target.shape[axis] for axis in axes) or (1,)
    return Copy(*(x._replace(shape=shape, strides=tuple(x.strides[i] for i in axes) or (0,)) for x in (source, target)))


def _of_sizes(value: float) -> Number:
    """A number that follows from the sizes. If it is neither a count nor a count's reciprocal, those cannot vary."""
    if 1 <= value < 2**53 and value == int(value):
        return Number("double({})", (int(value),))
    if 2**-53 < value < 1 and value == 1 / round(1 / value):
        return Number("(1 / double({}))", (round(1 / value),))
    return literal(float(value))


def literal(value: float) -> Number:
    return Number({"inf": "INFINITY", "-inf": "(-INFINITY)", "nan": "NAN"}.get(repr(value), f"({value!r})"))
