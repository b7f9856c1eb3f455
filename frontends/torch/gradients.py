"""Compiles the trace of a call that needs a gradient, or that has tensors such as DTensor, which wrap plain ones.

AOTAutograd derives the backward graph, chooses what to save for it, and ties both graphs into autograd. Each is then a
fusion like any other.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import guard_scalar
from torch.types import py_sym_types

from matweld.frontends.aten import graphs, rules
from matweld.frontends.aten.recompute import save_for_discontinuities
from matweld.frontends.aten.rewrites import rewrite_graph
from matweld.frontends.aten.rewrites.saving import recompute_in_kernels
from matweld.frontends.aten.scatters import merge_scatters
from matweld.frontends.torch.chaining import Chain
from matweld.frontends.torch.launcher import is_watched
from matweld.frontends.torch.runner import GraphCall, TensorGraph, split
from matweld.frontends.torch.tangents import for_present_tangents, note_absent_tangents
from matweld.fusion.errors import DefinitionError
from matweld.runtime.torch_private import (
    TracingContext,
    aot_config,
    aot_module_simplified,
    fx_graph_cse,
    inductor_config,
    make_boxed_func,
    min_cut_rematerialization_partition,
    overridden,
)

_AOT = {
    "enable_autograd_cache": False,
    "enable_remote_autograd_cache": False,
    "force_non_lazy_backward_lowering": True,  # so that `compile` can show it, and a refusal comes before any work
    "backward_pass_autocast": "off",  # as PyTorch advises for a call of backward()
    "check_custom_op_aliasing": False,
}


def differentiated(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    forward: Callable[[TensorGraph], GraphCall],
    backward: Callable[[TensorGraph], GraphCall],
) -> Callable[..., Any]:
    """Returns a function like `module`, which is Dynamo's graph with these fake inputs."""

    _fix_powers(module)
    chain = Chain(module)

    def compile_forward(gm: fx.GraphModule, example_inputs: object) -> Callable[..., Any]:
        graphs.refuse_unsupported(gm.graph)
        graphs.relax_views(gm.graph)
        return make_boxed_func(chain.forward(gm, functools.partial(split, launcher=forward)))

    def compile_backward(gm: fx.GraphModule, example_inputs: object) -> Callable[..., Any]:
        graphs.refuse_unsupported(gm.graph, is_backward=True)
        graphs.relax_views(gm.graph)
        gm.graph.eliminate_dead_code(lambda node: node.is_impure(impure_random=False))  # the forward pass drew them
        gm.recompile()
        return make_boxed_func(for_present_tangents(gm, compile_variant, wrapped))

    def compile_variant(part: fx.GraphModule) -> Callable[..., Any]:
        fused = split(part, backward)
        return lambda *args: (part if is_watched() else fused)(*args)

    wrapped, known = graphs.has_wrappers(inputs), torch.autograd.Function.__subclasses__()
    # Floats stay numbers, which a kernel takes as arguments.
    with (
        aot_config.patch(_AOT),
        inductor_config.patch(fallback_random=True),  # or an unused draw would be dropped
        overridden("apply_tensorify_python_scalars", lambda *_: None),
        graphs.composites_on_meta(inputs),
    ):
        function = aot_module_simplified(
            module,
            [*inputs, *chain.sinks],
            compile_forward,
            compile_backward,
            _partition,
            rules.IN_TRAINING,
            keep_inference_input_mutations=True,
        )
    for made in set(torch.autograd.Function.__subclasses__()).difference(known):
        if made.__name__ == "CompiledFunction":
            note_absent_tangents(made, wrapped)
    metadata = TracingContext.get().fw_metadata
    assert metadata is not None
    if metadata.mutated_inp_runtime_indices or (wrapped and any(x.mutates_data for x in metadata.input_info)):
        raise DefinitionError(
            "in a call that needs a gradient, or that has a tensor subclass, the function writes in place to an"
            " argument or a captured tensor in a way that a fusion cannot hold; return the new value instead"
        )
    metadata.bw_donated_idxs = []  # no saved tensor is overwritten, so retain_graph=True is safe
    return chain.applied(function)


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
    joint.graph = fx_graph_cse(joint.graph)  # a gradient's formula may spell a value of the forward pass again
    merge_scatters(joint.graph)
    rewrite_graph(joint.graph)
    recompute_in_kernels(joint.graph)
    save_for_discontinuities(joint.graph)
    _wrap_floats(joint, torch.SymInt)  # the partitioner saves an int for the backward pass, but never a float
    parts = min_cut_rematerialization_partition(joint, *args, **kwargs)
    for module in (joint, *parts):
        _wrap_floats(module, torch.SymFloat)
    return parts


def _wrap_floats(module: fx.GraphModule, wrapper: type) -> None:
    for node in module.graph.nodes:
        if isinstance(value := node.meta.get("val"), py_sym_types) and value.node.pytype is float:
            node.meta["val"] = wrapper(value.node)


def backward_inputs(forward: TensorGraph, inputs: Sequence[Any], backward: TensorGraph) -> list[Any]:
    """Returns meta tensors and numbers like those that `backward` gets after `forward` has had `inputs`."""
    symbols = graphs.symbol_values(forward.traced_inputs, inputs)
    return [graphs.example(traced, symbols) for traced in backward.traced_inputs]
