"""The trace of a call that needs a gradient, or that has tensors such as DTensor, which wrap plain ones.

AOTAutograd derives the backward graph, chooses what to save for it, and ties both graphs into autograd. Each is then a
fusion like any other.
"""

from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import torch
import torch._functorch.config
from torch import fx
from torch._functorch._aot_autograd import graph_compile
from torch._functorch.aot_autograd import aot_module_simplified, make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._guards import TracingContext
from torch.fx.experimental.symbolic_shapes import guard_scalar
from torch.types import py_sym_types
from torch.utils.checkpoint import CheckpointPolicy

from matweld.fusion.errors import DefinitionError
from matweld.tracing import aten
from matweld.tracing.runner import Fusion, Launch, split

_AOT = {
    "enable_autograd_cache": False,
    "enable_remote_autograd_cache": False,
    "force_non_lazy_backward_lowering": True,  # so that `compile` can show it, and a refusal comes before any work
    "backward_pass_autocast": "off",  # as PyTorch advises for a call of backward()
}


def differentiated(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    forward: Callable[[Fusion], Launch],
    backward: Callable[[Fusion], Launch],
) -> Callable[..., Any]:
    """A function like `module`, which is Dynamo's graph with these fake inputs."""

    def compiler(launcher: Callable[[Fusion], Launch]) -> Any:
        def compile_part(part: fx.GraphModule, _: object) -> Callable[..., Any]:
            aten.refuse_unsupported(part.graph)
            aten.relax_views(part.graph)
            return make_boxed_func(split(part, launcher))

        return compile_part

    _fix_powers(module)
    # Floats stay numbers, which a kernel takes as arguments.
    with torch._functorch.config.patch(_AOT), mock.patch.object(graph_compile, "_apply_tensorify_python_scalars"):
        function = aot_module_simplified(module, inputs, compiler(forward), compiler(backward), _partition)
    metadata = TracingContext.get().fw_metadata
    assert metadata is not None
    if any(x.mutates_data or x.mutates_metadata for x in metadata.input_info):
        raise DefinitionError(f"the function {aten.WRITES_IN_PLACE}")
    metadata.bw_donated_idxs = []  # no saved tensor is overwritten, so retain_graph=True is safe
    return function


def _fix_powers(module: fx.GraphModule) -> None:
    """PyTorch derives the gradient of a power only for a known base or exponent, so each value gets a trace."""

    def known(arg: fx.Node) -> Any:
        return guard_scalar(value) if isinstance(value := arg.meta.get("example_value"), py_sym_types) else arg

    for node in module.graph.nodes:
        is_power = getattr(node.target, "__name__", str(node.target)).strip("_") in ("pow", "ipow", "rpow")
        if is_power and node.op.startswith("call") and torch.is_tensor(node.meta.get("example_value")):
            node.args, node.kwargs = fx.map_arg((node.args, node.kwargs), known)
    module.recompile()


def _partition(joint: fx.GraphModule, *args: Any, **kwargs: Any) -> tuple[fx.GraphModule, fx.GraphModule]:
    for node in joint.graph.nodes:
        if getattr(node.target, "overloadpacket", None) in aten.EXTREMES:
            node.all_input_nodes[0].meta["recompute"] = CheckpointPolicy.MUST_SAVE
    _wrap_floats(joint, torch.SymInt)  # the partitioner saves an int for the backward pass, but never a float
    parts = min_cut_rematerialization_partition(joint, *args, **kwargs)
    for module in (joint, *parts):
        _wrap_floats(module, torch.SymFloat)
    return parts


def _wrap_floats(module: fx.GraphModule, wrapper: type) -> None:
    for node in module.graph.nodes:
        if isinstance(value := node.meta.get("val"), py_sym_types) and value.node.pytype is float:
            node.meta["val"] = wrapper(value.node)


def backward_inputs(forward: Fusion, inputs: Sequence[Any], backward: Fusion) -> list[Any]:
    """Meta tensors and numbers like those that `backward` gets after `forward` has had `inputs`."""
    pairs: list[tuple[Any, Any]] = []
    for traced, x in zip(forward.traced_inputs, inputs, strict=True):
        is_tensor = isinstance(x, torch.Tensor)
        pairs += (
            zip((*traced.shape, *traced.stride()), (*x.shape, *x.stride()), strict=True) if is_tensor else [(traced, x)]
        )
    symbols = {size.node.expr: value for size, value in pairs if isinstance(size, py_sym_types)}
    return [aten.example(traced, symbols) for traced in backward.traced_inputs]
