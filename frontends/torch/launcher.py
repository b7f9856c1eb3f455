"""Finds the program for the inputs that a trace's replay has reached, and runs it."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from matweld.codegen.target import Target
from matweld.frontends.torch.origin import Names, TracedOrigin
from matweld.fusion.errors import InputError
from matweld.fusion.ir import Graph
from matweld.program import Compiler, Program
from matweld.request import Request
from matweld.runtime.torch_private import dual_level, len_torch_dispatch_stack

if TYPE_CHECKING:
    from matweld.frontends.torch.runner import GraphCall, TensorGraph

NO_FORWARD_GRADIENT = "this call needs a forward gradient, and a fusion computes none; pass x.detach()"

# How a trace that has passed all of its guards finds the program to run. It is None in every other replay.
Action = Callable[["TracePrograms", Sequence[Any]], Program]
current_action: ContextVar[Action | None] = ContextVar("matweld_action", default=None)


def is_watched() -> bool:
    """Whether a dispatch mode is active. It must see PyTorch's own ops, and none that a launch or a compile makes."""
    return len_torch_dispatch_stack() > 0 or get_proxy_mode() is not None


class Unchecked(Exception):
    """Ends a replay that cannot go on without the guards on sizes. Nothing has run yet."""


class TracePrograms:
    """The programs of one trace. `forward` and `backward` take a fusion, and give what runs it."""

    def __init__(self, request: Request, is_training: bool, names: Names = ()) -> None:
        self._request, self.is_training, self._names = request, is_training, names
        self._compilers: dict[Request, Compiler] = {}
        self._backward: tuple[TensorGraph, Compiler] | None = None

    def forward(self, fusion: "TensorGraph") -> "GraphCall":
        self._fusion = fusion
        own = self._compiler(self._request)

        def launch(inputs: Sequence[Any]) -> Sequence[torch.Tensor]:
            if dual_level() >= 0:
                refuse_duals(inputs)
            if (action := current_action.get()) is None:
                return own.program(inputs)._run(inputs)
            program = action(self, inputs)
            current_action.set(None)  # a custom op in the program may call another fused function
            return program._run(inputs)

        return launch

    def backward(self, fusion: "TensorGraph") -> "GraphCall":
        """The backward pass's products have other shapes and layouts than those that params were chosen for."""
        request = replace(self._request, params=None, strict=False, batch_invariant=False, is_training=True)
        own = Compiler(fusion.graph, request, fusion.static)
        self._backward = self._backward or (fusion, own)  # the first has a tangent for every output

        def launch(inputs: Sequence[Any]) -> Sequence[torch.Tensor]:
            # AOTAutograd refuses a second backward pass only if a saved tensor shows the need.
            if torch.is_grad_enabled():
                raise InputError("a fused function has no second derivative, which create_graph=True asks for")
            return own.program(inputs)._run(inputs)

        return launch

    def program(self, inputs: Sequence[Any], request: Request | None = None) -> Program:
        return self._compiler(request or self._request).program(inputs)

    def lowered_ahead(self, inputs: Sequence[Any], request: Request) -> Program:
        return self._compiler(request).lowered_ahead(inputs)

    def backward_program(self, inputs: Sequence[Any], target: Target) -> Program | None:
        """Returns the backward program of the call whose forward pass has these inputs."""
        from matweld.frontends.torch.gradients import backward_inputs

        if self._backward is None:
            return None
        fusion, own = self._backward
        compiler = Compiler(fusion.graph, replace(own.request, arch=target), fusion.static, origin=TracedOrigin(fusion))
        return compiler.program(backward_inputs(self._fusion, inputs, fusion))

    def _compiler(self, request: Request) -> Compiler:
        if request not in self._compilers:
            whole = replace(request, is_training=self.is_training)
            origin = TracedOrigin(self._fusion, self._names)
            self._compilers[request] = Compiler(self._graph, whole, self._fusion.static, origin=origin)
        return self._compilers[request]

    def _graph(self, inputs: Sequence[Any]) -> Graph:
        if current_action.get() is None:
            raise Unchecked
        return self._fusion.graph(inputs)


def refuse_duals(values: Sequence[Any]) -> None:
    tensors = (x for x in values if isinstance(x, torch.Tensor))
    if dual_level() >= 0 and any(forward_ad.unpack_dual(x).tangent is not None for x in tensors):
        raise InputError(NO_FORWARD_GRADIENT)
