"""Spares the zeros that AOTAutograd sends for the logits of a model that also returns its loss.

It would fill a tensor of their size, and the backward graph would read it. A blank with no memory goes in its place,
and a second build of that graph takes one zero with strides of 0 for it.
"""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_symbols

from matweld.frontends.aten.queries import is_tangent, is_tensor, value
from matweld.frontends.aten.subgraphs import subgraph_of
from matweld.runtime.tensors import unallocated_like
from matweld.runtime.torch_private import (
    CompileContext,
    TracingContext,
    compile_context,
    compile_lock,
    dynamo_config,
    get_metrics_context,
    inductor_config,
    mark_boxed,
    tracing,
)

Compile = Callable[[fx.GraphModule, Sequence[Any]], Any]


class UnusedLogits:
    """Serves one graph of Dynamo's. It does nothing unless `find` has met a fused softmax and a gradient like its
    logits beside another."""

    def __init__(self) -> None:
        self._tangents: list[bool] = []  # whether each is that of logits
        self._known = set(torch.autograd.Function.__subclasses__())

    def find(self, joint: fx.Graph) -> None:
        tangents = [value(x) for x in joint.find_nodes(op="placeholder") if is_tangent(x) and is_tensor(x)]
        stored = [x for node in joint.nodes if subgraph_of(node) for x in value(node) if x.ndim > 1]
        widths = {str(x.shape[-1]) for x in stored} - {"1"}
        found = [x.ndim > 1 and str(x.shape[-1]) in widths for x in tangents]
        if any(found) and not all(found) and not dynamo_config.compiled_autograd:
            self._tangents = found

    def send_blanks(self) -> None:
        """Changes the `autograd.Function` that AOTAutograd has just made."""
        for made in set(torch.autograd.Function.__subclasses__()) - self._known if self._tangents else ():
            if made.__name__ == "CompiledFunction":
                _send_blanks(made, self._tangents)
        self._known = set()

    def backward(self, compile_graph: Compile, module: fx.GraphModule, inputs: Sequence[Any]) -> Any:
        """Compiles the backward graph. With fixed sizes, the build that reads the logits' gradient waits for a need."""
        placeholders = module.graph.find_nodes(op="placeholder")
        tangents = [position for position, x in enumerate(placeholders) if is_tangent(x) and is_tensor(x)]
        if not self._tangents:
            return compile_graph(module, inputs)
        positions = [position for position, is_logits in zip(tangents, self._tangents, strict=True) if is_logits]
        whole = functools.cache(_later(functools.partial(compile_graph, copy.deepcopy(module), list(inputs))))
        if any(free_symbols(value(x)) for x in placeholders if is_tensor(x)):
            whole()  # its guards must be in before Dynamo's are made
        examples = list(inputs)
        for position in positions:
            with value(placeholders[position]).fake_mode:
                examples[position] = placeholders[position].meta["val"] = _zeros(value(placeholders[position]))
        without = compile_graph(module, examples)

        def run(args: list[Any]) -> Any:
            if args[positions[0]].untyped_storage().nbytes() or not args[positions[0]].numel():
                return whole()(args)
            for position in positions:
                args[position] = _zeros(args[position])
            return without(args)

        return mark_boxed(run)


def _zeros(like: torch.Tensor) -> torch.Tensor:
    return like.new_zeros(()).expand(like.shape)


def _later(work: Callable[[], Any]) -> Callable[[], Any]:
    """The work in the contexts of the compile that is now under way."""
    traced, compiling, config = TracingContext.try_get(), CompileContext.try_get(), inductor_config.get_config_copy()

    def run() -> Any:
        if TracingContext.try_get() is traced:
            return work()
        with (
            compile_lock,
            tracing(traced),
            compile_context(compiling),
            get_metrics_context(),
            inductor_config.patch(config),
        ):
            return work()

    return run


def _send_blanks(function: Any, tangents: Sequence[bool]) -> None:
    forward, backward = function.forward, function.backward
    is_boxed = getattr(function, "boxed_grads_call", False)

    def noting_forward(ctx: Any, *inputs: Any) -> Any:
        outputs = forward(ctx, *inputs)
        constant = set(map(id, ctx.non_differentiable or ()))
        learned = {i: y for i, y in enumerate(outputs) if isinstance(y, torch.Tensor) and id(y) not in constant}
        ctx.blanks, ctx.logits = {}, []
        if len(learned) == len(tangents) and all(
            type(y) is torch.Tensor and y.is_contiguous() for y in learned.values()
        ):
            ctx.set_materialize_grads(False)
            ctx.blanks = {i: unallocated_like(y.detach(), y.shape, y.stride()) for i, y in learned.items()}
            ctx.logits = [i for i, is_logits in zip(learned, tangents, strict=True) if is_logits]
        return outputs

    def noting_backward(ctx: Any, *args: Any) -> Any:
        grads = args[0] if is_boxed else list(args)
        unused = ctx.logits if all(grads[i] is None for i in ctx.logits) else ()
        for position, blank in ctx.blanks.items():
            if grads[position] is None:
                grads[position] = blank if position in unused else blank.new_zeros(blank.shape)
        return backward(ctx, grads) if is_boxed else backward(ctx, *grads)

    function.forward, function.backward = staticmethod(noting_forward), staticmethod(noting_backward)
