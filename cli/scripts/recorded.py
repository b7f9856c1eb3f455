"""A program that a script made, kept so that a command can compile it again and run it on another device."""

import contextlib
import copy
import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from matweld.frontends.nvfuser.definition import FusionDefinition
from matweld.fusion import ir
from matweld.fusion.dtypes import FP4, copyable
from matweld.fusion.grouped import CUTS
from matweld.inputs import checked_shapes
from matweld.request import Request
from matweld.runtime.torch_private import tree_map


class Recorded:
    """A graph for one geometry, with the inputs and the options that it was compiled for."""

    def __init__(self, name: str, graph: ir.Graph, inputs: Sequence[Any], request: Request) -> None:
        self.name, self.request, self._graph = name, request, graph
        self._inputs = [x.detach() if isinstance(x, torch.Tensor) else x for x in inputs]
        self.device = next(x.device for x in inputs if isinstance(x, torch.Tensor))

    def load(self, device: str) -> tuple[FusionDefinition, list[Any]]:
        inputs = moved(self._inputs, device, self._graph)
        if self.device.type == "meta":
            _fill_integers(self._graph, inputs)
        with FusionDefinition() as fd:
            vars(fd._graph).update(vars(_retargeted(self._graph, torch.device(device), self.device)))
        return fd, inputs


def _fill_integers(graph: ir.Graph, inputs: Sequence[Any]) -> None:
    """A meta tensor of integers may stand for indices, so it becomes zeros. Offsets get equal groups."""
    for x in inputs:
        if isinstance(x, torch.Tensor) and x.dtype in (torch.int32, torch.int64):
            x.zero_()
    for node, size in _offset_inputs(graph, inputs).items():
        ends = inputs[graph.inputs.index(node)]
        ends.copy_(torch.arange(1, len(ends) + 1) * size // max(len(ends), 1))


def _offset_inputs(graph: ir.Graph, inputs: Sequence[Any]) -> dict[ir.Node, int]:
    """Returns the inputs that are the offsets of a grouped product, each with the least size that it cuts."""
    shapes, sizes = checked_shapes(graph, inputs), dict[ir.Node, int]()
    for node in graph.ops():
        if isinstance(node, ir.Matmul) and node.offsets and node.offsets in graph.inputs:
            a, b = (shapes[arg] for arg in node.args[:2])
            size = {"m": a[0], "n": b[-1], "k": a[-1]}[CUTS[len(a), len(b)]]
            sizes[node.offsets] = min(size, sizes.get(node.offsets, size))
    return sizes


def moved(inputs: Sequence[Any], device: str, graph: ir.Graph) -> list[Any]:
    has_fp4 = any(node.dtype is FP4 for node in graph.inputs)
    return [_moved(x, device, has_fp4) for x in inputs]


def _moved(x: Any, device: str, has_fp4: bool) -> Any:
    """Keeps strides and alignment, which `Tensor.to` does not. A meta tensor becomes random values.

    Beside FP4 an e4m3 tensor may hold scales, so its values are not negative.
    """
    if not isinstance(x, torch.Tensor) or x.layout is not torch.strided:
        return x
    storage = copyable(x.detach()).as_strided((x.untyped_storage().nbytes() // x.itemsize,), (1,), 0)
    if x.is_meta and device != "meta" and x.dtype is FP4.value:
        storage = torch.randint(256, storage.shape, dtype=torch.uint8, device=device)
    elif x.is_meta and device != "meta":
        values = torch.randn(storage.shape, device=device)
        storage = (values.abs() if has_fp4 and x.dtype is torch.float8_e4m3fn else values).to(x.dtype)
    return storage.to(device).view(x.dtype).as_strided(x.shape, x.stride(), x.storage_offset())


def _retargeted(graph: ir.Graph, device: torch.device, origin: torch.device) -> ir.Graph:
    """Returns a copy whose PyTorch ops, which may name a device and dtypes, run on `device` and in float64 too."""
    twins, draws = dict[ir.Node, ir.Node](), _draws(graph)
    for node in graph.nodes:
        twins[node] = twin = copy.copy(node)
        twin.args = tuple(twins[arg] for arg in node.args)
        if type(node) is ir.Foreign:
            vars(twin)["function"] = functools.partial(_evaluated, node, node in draws, _Moving(device, origin))
    result = copy.copy(graph)
    result.nodes, result.inputs, result.outputs, result.effects = (
        [twins[node] for node in nodes] for nodes in (graph.nodes, graph.inputs, graph.outputs, graph.effects)
    )
    return result


def _draws(graph: ir.Graph) -> set[ir.Node]:
    """Returns the random draws. Each has the one before it as its last operand."""
    draws = set(graph.effects)
    for node in reversed(graph.nodes):
        if node in draws and node.args and isinstance(node.args[-1], ir.Foreign):
            draws.add(node.args[-1])
    return draws


def _evaluated(node: ir.Foreign, is_random: bool, moving: "_Moving", *args: Any) -> Any:
    """The float64 reference rounds its operands only for an op that needs their own dtypes, as a draw or a bit cast."""
    rounded = [x.to(arg.dtype.value) if torch.is_tensor(x) else x for x, arg in zip(args, node.args, strict=True)]
    if not is_random and any(map(operator.is_not, args, rounded)):
        with contextlib.suppress(RuntimeError, ValueError), moving:
            result = node.function(*args)
            if node.result is None or result.shape == node.result:
                return result
    with moving:
        return node.function(*rounded)


class _Moving(TorchFunctionMode):
    """Away from `origin`, this mode puts `device` in the arguments of ops and moves the constants that they hold."""

    def __init__(self, device: torch.device, origin: torch.device) -> None:
        super().__init__()
        self._device, self._origin = device, origin
        self._constants: dict[torch.Tensor, torch.Tensor] = {}  # a CUDA graph cannot capture their copies

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._device.type != self._origin.type:
            args, kwargs = tree_map(self._replaced, (args, kwargs))
        return function(*args, **(kwargs or {}))

    def _replaced(self, x: Any) -> Any:
        if isinstance(x, torch.device):
            return self._device
        if not isinstance(x, torch.Tensor) or x.device.type == self._device.type or not x.ndim:
            return x
        if x not in self._constants:
            self._constants[x] = x.to(self._device)
        return self._constants[x]
