"""The backend's entry point: Inductor's own pipeline, with matweld's pass before its code generator.

So AOTAutograd's partitioner, attention's patterns, CUDA graphs and Inductor's options work as without matweld.
"""

import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import fx

from matweld.codegen.target import TARGETS, either
from matweld.frontends.aten.idioms import restore_ops
from matweld.frontends.aten.recompute import save_for_discontinuities
from matweld.frontends.aten.rewrites import rewrite_graph
from matweld.frontends.aten.rewrites.norms.prices import WHERE_IT_PAYS
from matweld.frontends.aten.rewrites.saving import recompute_in_kernels, save_before_writes
from matweld.frontends.aten.scatters import merge_scatters
from matweld.frontends.aten.versions import warn_if_untested
from matweld.frontends.inductor import barriers, nodes, rounding
from matweld.frontends.inductor.custom_op import Settings, call_directly
from matweld.frontends.inductor.embeddings import embedding_gradient
from matweld.frontends.inductor.report import GRAPHS, GraphReport
from matweld.frontends.inductor.rewrite import GraphRewriter
from matweld.frontends.inductor.unused_logits import UnusedLogits
from matweld.fusion.caller import warn
from matweld.fusion.errors import InputError
from matweld.fusion.pointwise import POINTWISE, overloads
from matweld.runtime.device import arch_of
from matweld.runtime.torch_private import (
    CallFunctionVarArgs,
    CustomPartitionerFn,
    Match,
    PatternMatcherPass,
    TorchCompileInductorWrapper,
    aot_config,
    cached_backends,
    compile_fx,
    compile_fx_inner,
    fx_graph_cse,
    inductor_config,
    min_cut_rematerialization_partition,
    overridden,
    pw_cast_for_opmath,
    register_graph_pattern,
    reset_cudagraph_trees,
    select_decomp_table,
    tree_leaves,
    unset_fake_temporarily,
)

_DEFAULTS = {"simulate": False, "autotune": False, "dependent_launch": True}
# Inductor's options for a graph with grouped products. The sum of a token's top-k rows is then unrolled into a
# pointwise kernel, which has all k loads in flight and fuses with the residual.
_FOR_EXPERTS = {"unroll_reductions_threshold": 17}
# Inductor would take these apart, with casts between the parts. A kernel has a faster form of each as a whole.
_WHOLE = [overload for op in POINTWISE.values() if op.whole for overload in op.overloads]
_WHOLE += nodes.MOVES
# Eager computes these in fp32. Inductor decomposes them in 16 bits, which would be rounded before a discontinuity.
_WIDENED = overloads("lerp.Scalar lerp.Tensor")
_EMBEDDING_GRADIENT = torch.ops.aten.embedding_dense_backward.default
_take_apart = PatternMatcherPass()
# `F.scaled_mm` and `F.scaled_grouped_mm` call these, and Dynamo 2.11 would break the graph.
torch.compiler.allow_in_graph([torch._scaled_mm_v2, torch._scaled_grouped_mm_v2])


@register_graph_pattern(CallFunctionVarArgs(_WHOLE), pass_dict=_take_apart)
def _decompose(match: Match, *args: Any, **kwargs: Any) -> None:
    node = match.output_node()

    def call(*values: Any) -> Any:
        given, named = fx.map_arg((args, kwargs), dict(zip(node.all_input_nodes, values, strict=True)).__getitem__)
        return node.target(*given, **named)

    with node.meta["val"].fake_mode:  # a decomposition may make a tensor of its own
        match.replace_by_example(call, node.all_input_nodes, run_functional_passes=False)


def compile_graph(
    module: fx.GraphModule, inputs: Sequence[Any], *, mode: str | None = None, options: dict[str, Any] | None = None
) -> Callable[..., Any]:
    """The backend. `mode`, and every option but `simulate`, `autotune` and `dependent_launch`, are Inductor's."""
    warn_if_untested()
    options = dict(options or {})
    own = {name: options.pop(name, default) for name, default in _DEFAULTS.items()}
    for name, value in own.items():
        if not isinstance(value, bool):
            raise InputError(f"the option {name} must be True or False, not {value!r}")
    if any(isinstance(x, torch.Tensor) and x.is_neg() for x in inputs):  # Inductor's code would lose the sign
        return module.forward
    cached_backends.setdefault(id(compile_graph), compile_graph)  # a reset forgets whom to tell of the next one
    plain = TorchCompileInductorWrapper(mode, options, None)
    if (archs := _archs(module)) and archs.isdisjoint(TARGETS):
        _say_idle(min(archs))
        return plain(module, inputs)
    with inductor_config.patch(plain.config):
        hooks = {name: getattr(inductor_config, name) for name in ("joint_custom_pre_pass", "custom_partitioner_fn")}
        table = {op: decomposition for op, decomposition in select_decomp_table().items() if op not in _WHOLE}
    devices = ("cuda", "cpu") if own["simulate"] else ("cuda",)  # whose products become kernels
    # The kernels take any size, so padding a product would only add copies.
    settings = {"shape_padding": False, **plain.config}
    logits = UnusedLogits()
    settings["joint_custom_pre_pass"] = functools.partial(
        _before_joint_passes, hooks["joint_custom_pre_pass"], devices, logits
    )
    settings["custom_partitioner_fn"] = _JointGraphPartitioner(hooks["custom_partitioner_fn"], devices)
    table |= {op: pw_cast_for_opmath(table[op]) for op in _WIDENED}
    table[_EMBEDDING_GRADIENT] = functools.partial(embedding_gradient, table[_EMBEDDING_GRADIENT], devices)
    restore_ops(module)
    for_experts = {name: x for name, x in _FOR_EXPERTS.items() if name not in plain.config}
    compile_part = functools.partial(_compile_part, own.pop("simulate"), Settings(**own), hooks, for_experts)

    def compile_any(part: fx.GraphModule, examples: Sequence[Any], **own: Any) -> Any:
        compile_it = functools.partial(compile_part, **own)
        return logits.backward(compile_it, part, examples) if own.get("is_backward") else compile_it(part, examples)

    # This cache is keyed ahead of our pass. A hit would skip it, or give plain Inductor a graph with our ops.
    with aot_config.patch(enable_autograd_cache=False, enable_remote_autograd_cache=False):
        compiled = compile_fx(module, inputs, compile_any, settings, table)
    logits.send_blanks()
    return compiled


def _archs(module: fx.GraphModule) -> set[str]:
    """The architectures of the GPUs that hold the tensors of Dynamo's graph."""
    values = tree_leaves([node.meta.get("example_value") for node in module.graph.nodes])
    return {arch_of(x.device.index) for x in values if isinstance(x, torch.Tensor) and x.is_cuda}


@functools.cache
def _say_idle(arch: str) -> None:
    warn(f'backend="matweld" does nothing on this {arch} GPU and runs as Inductor; kernels run on {either(TARGETS)}')


def _has_products(graph: fx.Graph, devices: Sequence[str]) -> bool:
    """Whether the graph has products, all on these devices. Any other graph is not rewritten for our kernels."""
    found = {node.meta["val"].device.type for node in graph.nodes if node.target in nodes.PRODUCTS}
    return bool(found) and found.issubset(devices)


def _before_joint_passes(users_passes: Any, devices: Sequence[str], logits: UnusedLogits, graph: fx.Graph) -> None:
    for users_pass in filter(None, tree_leaves(users_passes)):
        users_pass(graph)
    if _has_products(graph, devices):
        merge_scatters(graph)
        prices = None if inductor_config.emulate_precision_casts else WHERE_IT_PAYS
        rewrite_graph(graph, rounding.operands, pads=True, prices=prices)
        logits.find(graph)
    rounding.mark(graph, inductor_config.emulate_precision_casts)


class _JointGraphPartitioner(CustomPartitionerFn):
    def __init__(self, users: CustomPartitionerFn | None, devices: Sequence[str]) -> None:
        self.partition, self.devices = users or min_cut_rematerialization_partition, devices

    def __call__(self, gm: fx.GraphModule, joint_inputs: Sequence[object], **options: Any) -> Any:
        gm.graph = fx_graph_cse(gm.graph)  # a gradient may spell a value of the forward pass again
        if _has_products(gm.graph, self.devices):
            recompute_in_kernels(gm.graph)
        save_before_writes(gm.graph)
        save_for_discontinuities(gm.graph, rounding.operands)
        return self.partition(gm, joint_inputs, **options)

    def uuid(self) -> None:
        """No cache sees this partitioner."""


def _compile_part(
    simulate: bool,
    settings: Settings,
    hooks: dict[str, Any],
    for_experts: dict[str, Any],
    module: fx.GraphModule,
    inputs: Sequence[Any],
    **options: Any,
) -> Any:
    kind = "backward" if options.get("is_backward") else "inference" if options.get("is_inference") else "forward"
    rewriter = GraphRewriter(GraphReport(kind), simulate, settings)
    for graph in dict.fromkeys(_graphs(module.graph)):
        rounding.restore_casts(graph)
        with unset_fake_temporarily():
            rewriter.rewrite(graph)
        barriers.insert(graph)
    for part in [part for part in module.modules() if isinstance(part, fx.GraphModule)]:
        rounding.restore_casts(part.graph)
        _take_apart.apply(part.graph)
        part.recompile()
    GRAPHS.append(rewriter.report)
    # Our table and our hooks have done their work, and would keep the graph out of the cache.
    options.pop("get_decomp_fn", None)
    with (
        inductor_config.patch(hooks | (for_experts if rewriter.report.grouped else {})),
        overridden("extern_str", _by_name),
        overridden("extern_repr", _by_name),
        overridden("generate_fallback_kernel", call_directly),
    ):
        compiled = compile_fx_inner(module, inputs, **options)
    weakref.finalize(compiled, list.clear, [body.op_compiler() for body in rewriter.bodies])
    return compiled


def _by_name(_: object, kernel: Any) -> str:
    """Inductor describes the arguments of each op that is new to it, for its log.

    An extern kernel's own text holds that of its inputs, so it grows exponentially along a model that is all kernels.
    """
    return f"{type(kernel).__name__}({kernel.name})"


def _graphs(graph: fx.Graph) -> Iterator[fx.Graph]:
    yield graph
    for node in graph.nodes:
        for part in nodes.subgraphs(node):
            yield from _graphs(part)


def _reset() -> None:
    GRAPHS.clear()
    reset_cudagraph_trees()


compile_graph.reset = _reset  # type: ignore[attr-defined]
