"""Converts a graph of ATen ops to the fusion IR, for inputs of one geometry. Nothing here knows of Dynamo."""

import functools
import operator
import threading
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import starmap, zip_longest
from typing import Any

import torch
from torch import fx

from matweld.frontends.aten import rules
from matweld.frontends.aten.builder import Derived, IrBuilder, Traced, examples
from matweld.frontends.aten.decompositions import mended_dispatch
from matweld.frontends.aten.graphs import quiet_logs, storage
from matweld.frontends.aten.layouts import CallLayouts, KeptExamples, ResultLayout, SymbolicLayouts
from matweld.frontends.aten.writes import InputWrites
from matweld.fusion import ir
from matweld.fusion.caller import traced_line
from matweld.fusion.dtypes import SCALED_TYPES, DataType, data_type, number_type
from matweld.fusion.errors import DefinitionError, InputError
from matweld.runtime.torch_private import (
    DisableAutocast,
    DisableTorchFunction,
    FakeTensor,
    FakeTensorMode,
    schema_of,
)

aten = torch.ops.aten
_KEEP_FILL = aten.clone.default, aten.detach.default, aten.lift_fresh_copy.default, aten._to_copy.default


def to_graph(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    static: Collection[int] = (),
    orders: Sequence[tuple[int, ...]] = (),
    rounded: Sequence[int] = (),
    traced_layouts: SymbolicLayouts | None = None,
) -> ir.Graph:
    """`module` is functional and returns tensors. Its numbers are scalar inputs, unless at the positions `static`.

    It may end in copies to its inputs. Each input that is written so then follows the outputs, as one more.
    A number may also stand for a CPU tensor of rank 0. The outputs have eager's layouts, or their axes in `orders`.
    Those at the positions `rounded` lead to a discontinuous op outside the module. `traced_layouts` save time, and are
    only for inputs that have passed the guards of the module's trace.
    """
    placeholders = module.graph.find_nodes(op="placeholder")
    traced, first = next(pair for pair in zip(placeholders, inputs, strict=True) if isinstance(pair[1], torch.Tensor))
    converter = Converter(first.device, traced.meta.get("device") or traced.meta["val"].device)
    if traced_layouts:
        converter.examples = traced_layouts.examples
    converter.graph.rounded_outputs = rounded
    values: dict[fx.Node, Any] = {}
    layouts = traced_layouts and CallLayouts(traced_layouts, inputs)
    with torch.no_grad(), DisableAutocast(), DisableTorchFunction():
        for position, (node, given) in enumerate(zip(placeholders, inputs, strict=True)):
            values[node] = converter.input(node, given, position in static)
        writes = InputWrites(module.graph, converter, values)
        for node in (node for node in module.graph.nodes if node not in values):
            converter.graph.origin, count = node.name, len(converter.graph.nodes)
            args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
            if node.op == "get_attr":
                values[node] = converter.constant(getattr(module, node.target))
            elif node in writes.targets and (written := writes.convert(node, args, kwargs)):
                values[node] = converter.written(written, node.target, args, kwargs)
            elif node.op == "call_function":
                layout = layouts and layouts.result(node, values)
                known = converter.example_of(node, layout, values) if layout else None
                values[node] = converter.call(node.target, args, kwargs, known)
            elif node.op == "output":
                converter.graph.outputs += starmap(converter.output, zip_longest(_flat(args), orders))
                writes.finish()
            for added in converter.graph.nodes[count:]:
                added.source_line = traced_line(node.meta.get("stack_trace"))
    return converter.graph


class _MendedFakeMode(FakeTensorMode):
    def dispatch(self, *args: Any) -> Any:
        return mended_dispatch(FakeTensorMode.dispatch, self, *args)


class _ThreadState(threading.local):
    """A fake mode is slow to make, and holds the state of the op that it is running. So each thread has one."""

    @functools.cached_property
    def fake_mode(self) -> _MendedFakeMode:
        mode = _MendedFakeMode()
        mode.cache_enabled = False  # that cache is global, and would grow with every new shape
        return mode


_thread = _ThreadState()


class Converter(IrBuilder):
    def __init__(self, device: torch.device, traced_device: torch.device) -> None:
        """The devices differ when meta tensors stand for those of the trace."""
        super().__init__()
        self.device, self.traced_device, self.mode = device, traced_device, _thread.fake_mode
        self.owners: dict[ir.Node, object] = {}  # eager's storage, for the roots of inputs and outputs
        self.copies: dict[tuple[ir.Node, object], ir.Node] = {}  # by their original and eager's storage
        self.examples: KeptExamples = {}

    def input(self, placeholder: fx.Node, given: Any, is_static: bool) -> Traced | Derived:
        if isinstance(given, torch.Tensor):
            node = self.graph.add(ir.TensorInput(data_type(given.dtype), (), tuple(given.shape)))
            layout = ResultLayout(given.dtype, given.device, node.shape, given.stride(), None)
            value = Traced(node, self.example_of(placeholder, layout, {}))
            self.owners[node] = storage(value.example)
            return value
        node = self.graph.add(ir.ScalarInput(number_type(given), ()))
        if isinstance(traced := placeholder.meta["val"], torch.Tensor):
            self.result = self._fake(traced)
            tensor = self.foreign(torch.tensor, Traced(node, given), dtype=traced.dtype, device="cpu")
            return Traced(tensor, self.result, node)
        return Derived(given) if is_static else Traced(node, given)

    def constant(self, tensor: torch.Tensor) -> Traced:
        self.result = self._fake(tensor)
        fill = self.node(tensor.item()) if tensor.is_cpu and not tensor.ndim else None
        return Traced(self.foreign(torch.clone, tensor), self.result, fill)

    def example_of(self, node: fx.Node, layout: ResultLayout, values: dict[fx.Node, Any]) -> torch.Tensor:
        """A fake tensor is slow to make, so a node keeps its last one while that fits, as a weight's does."""
        base = None if layout.base is None else values[layout.base].example
        key = layout, self.mode, self.device
        if (kept := self.examples.get(node)) and kept[0] == key and kept[1] is base:
            return kept[2]
        meta = torch.empty_strided(layout.shape, layout.strides, dtype=layout.dtype, device="meta")
        if base is not None:
            meta.set_(base.untyped_storage(), 0, layout.shape, layout.strides)
        example = FakeTensor(self.mode, meta, self._placed(layout.device))
        self.examples[node] = key, base, example
        return example

    def call(self, op: Any, args: Any, kwargs: Any, known: Any = None) -> Any:
        """`known` is an example of the result, if the caller has one. The op is then not run to make one."""
        if op is operator.getitem:
            return args[0][args[1]]
        kwargs = {name: self._placed(x) if isinstance(x, torch.device) else x for name, x in kwargs.items()}
        self.result = result = self._example(op, examples(args), examples(kwargs)) if known is None else known
        if isinstance(result, bool | int | float):
            return Derived(result)
        if isinstance(result, torch.Tensor):
            return self._tensor(op, args, kwargs)
        nodes = self._structure(op, args, kwargs) or self._in_pytorch(op, args, kwargs)
        return [Traced(node, part) if node else _Unusable(op) for node, part in zip(nodes, result, strict=True)]

    def written(self, node: ir.Node, op: Any, args: Any, kwargs: Any) -> Traced:
        """The result of a scatter that became a write. In eager it has memory of its own, so an output is a copy."""
        example = args[0].example
        self.owners.setdefault(self.root(node), storage(self._fake(example)))
        if op is not aten.copy_.default:
            self._example(op, examples(args), examples(kwargs))  # for its checks
        return Traced(node, self._fake(example))

    def _in_pytorch(self, op: Any, args: Any, kwargs: Any) -> Any:
        """A random op runs after the one before it, used or not, so that the generator moves as it does in eager."""
        first = len(self.graph.nodes)
        result = self.foreign(op, *args, **kwargs)
        if _draws(op, args, kwargs):
            draw = next(node for node in self.graph.nodes[first:] if isinstance(node, ir.Foreign))
            draw.args += tuple(self.graph.effects)
            self.graph.effects = [draw]
        return result

    def output(self, value: Traced, order: tuple[int, ...] | None) -> ir.Node:
        if value.example.device != self.device:
            places = f"a result is on {value.example.device} and the inputs on {self.device}"
            raise DefinitionError(f"{places}; move it outside the fused function")
        own = storage(value.example)
        if self.owners.setdefault(self.root(value.node), own) != own:  # eager made a copy that the IR does not hold
            self.result = value.example
            node = self._duplicate(value.node, own) if self._is_float else self.foreign(torch.clone, value)
            value = Traced(node, self.result)
        return self.arrange(value.node, order) if order else self.as_in_eager(value)

    @property
    def _is_float(self) -> bool:
        """Whether the result is of a floating-point type that has arithmetic."""
        return self.result.is_floating_point() and self.dtype not in SCALED_TYPES

    def _duplicate(self, node: ir.Node, own: object) -> ir.Node:
        """Returns the same values from a node of their own, so that a kernel stores them a second time."""
        if isinstance(node, ir.Alias):
            return self.graph.add(replace(node, args=(self._duplicate(node.args[0], own),)))
        if (node, own) not in self.copies:
            self.copies[node, own] = self.op("mul", node, 1.0)
        return self.copies[node, own]

    def _tensor(self, op: Any, args: Any, kwargs: Any) -> Traced:
        result, fill, is_float = self.result, None, self._is_float
        if op in rules.FILLS and (is_float or result.dtype is torch.bool):
            number = rules.FILLS[op](*args, **kwargs)  # only a CPU tensor of one element takes one that overflows
            fill = self.rounded(number, self.dtype) if result.is_cpu and result.numel() == 1 else self.fitted(number)
        elif op in _KEEP_FILL and args[0].fill and is_float:
            fill = args[0].fill if args[0].node.dtype is self.dtype else self.rounded(args[0], self.dtype)
        elif node := self._pointwise(op, args, kwargs):
            if node.is_scalar:
                fill = self.rounded(node, self.dtype)
            elif node.shape == result.shape:
                return Traced(node, result)
        elif node := self._structure(op, args, kwargs):
            return Traced(node, result)
        return Traced(self._in_pytorch(op, args, kwargs), result, fill)

    def _pointwise(self, op: Any, args: Any, kwargs: Any) -> ir.Node | None:
        is_float = self._is_float
        rule = rules.ARITHMETIC.get(op) if is_float else None
        rule = rule or (rules.LOGIC.get(op) if is_float or self.dtype is DataType.Bool else None)
        if not rule:
            return None
        tensors = _tensors(args, kwargs)
        if all((x.fill or x.example.device == self.device) and x.node.dtype not in SCALED_TYPES for x in tensors):
            return rule(self, *args, **kwargs)
        return None

    def _structure(self, op: Any, args: Any, kwargs: Any) -> Any:
        if op not in rules.STRUCTURE:
            return None
        touched = [*_flat([self.result]), *(x.example for x in _tensors(args, kwargs))]
        is_here = all(x.device == self.device for x in touched)
        return rules.STRUCTURE[op](self, *args, **kwargs) if is_here else None

    def _fake(self, like: torch.Tensor) -> torch.Tensor:
        meta = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device="meta")
        return FakeTensor(self.mode, meta, self._placed(like.device))

    def _placed(self, device: torch.device) -> torch.device:
        return self.device if device == self.traced_device else device

    def _example(self, op: Any, args: Any, kwargs: Any) -> Any:
        try:
            with quiet_logs(), self.mode:
                return op(*args, **kwargs)
        except (RuntimeError, IndexError, ValueError, ArithmeticError) as error:
            raise InputError(f"PyTorch rejects the arguments of {op.__name__}: {error}") from error


class _Unusable(Traced):
    def __init__(self, op: Any) -> None:
        self.op = op

    def __getattr__(self, name: str) -> Any:
        raise DefinitionError(f"a result of {self.op} is not a tensor of a supported dtype; call that op outside")


def _draws(op: Any, args: Any, kwargs: Any) -> bool:
    """Attention is tagged as random, and draws only with dropout."""
    if torch.Tag.nondeterministic_seeded not in getattr(op, "tags", ()):
        return False
    formals = schema_of(op).arguments
    given = (
        {x.name: x.default_value for x in formals} | dict(zip((x.name for x in formals), args, strict=False)) | kwargs
    )
    return given.get("dropout_p") != 0


def _tensors(args: Any, kwargs: Any) -> list[Traced]:
    given = _flat((*args, *kwargs.values()))
    return [x for x in given if isinstance(x, Traced) and isinstance(x.example, torch.Tensor)]


def _flat(args: Sequence[Any]) -> list[Any]:
    """An op's arguments and results are values, or lists of values."""
    return [x for arg in args for x in (arg if isinstance(arg, (list, tuple)) else [arg])]
