"""Traces Dynamo's graph of Python calls into ATen ops, with symbolic sizes and autocast applied."""

import contextlib
import logging
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import make_fx
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.types import py_sym_types

from matweld.frontends.aten.decompositions import NORMS
from matweld.frontends.aten.scatters import merge_scatters
from matweld.fusion.errors import DefinitionError, InputError
from matweld.runtime.torch_private import (
    AutoDispatchBelowAutograd,
    DisableAutocast,
    DispatchKey,
    FakeTensor,
    HigherOrderOperator,
    OpOverload,
    TracingContext,
    clear_dispatch_cache,
    enable_python_dispatcher,
    global_decomposition_table,
    is_traceable_wrapper_subclass,
    schema_of,
    tracing,
    transform_subclass,
    tree_leaves,
)

UNKNOWN_SIZE = 1024  # stands in for a size that depends on data, where a choice needs an example

aten = torch.ops.aten
_ADDRESSING = aten.as_strided.default, aten.as_strided_.default, aten.sym_storage_offset.default, aten.resize_.default

# make_fx takes `matmul` apart into copies, expands and `bmm`, as cuBLAS needs it. These stand-ins stay whole.
torch.library.define("matweld::matmul", "(Tensor self, Tensor other) -> Tensor")
torch.library.register_fake("matweld::matmul", lambda a, b: torch.matmul(a, b))
matmul = torch.ops.matweld.matmul.default
torch.library.define("matweld::biased_matmul", "(Tensor self, Tensor other, Tensor bias) -> Tensor")
torch.library.register_fake("matweld::biased_matmul", lambda a, b, bias: torch.matmul(a, b))
biased_matmul = torch.ops.matweld.biased_matmul.default


def _linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    return matmul(x, weight.t()) if bias is None else biased_matmul(x, weight.t(), bias)


def _into(op: Any) -> Callable[..., torch.Tensor]:
    """The form of a product that takes `out`."""

    def write(*args: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
        if (result := op(*args)).dtype is not out.dtype:
            raise InputError(f"out must have the product's dtype, {result.dtype}, and has {out.dtype}")
        return out.copy_(result)

    return write


def _each(op: Any) -> Callable[..., None]:
    """A `_foreach` op in place, as one op for each tensor."""

    def apply(tensors: list[torch.Tensor], others: Any, *args: Any, **kwargs: Any) -> None:
        for x, other in zip(tensors, others if isinstance(others, list) else [others] * len(tensors), strict=True):
            op(x, other, *args, **kwargs)

    return apply


_FOREACH = {
    getattr(getattr(aten, f"_foreach_{name}"), overload): _each(getattr(aten, name))
    for name in ("add_", "sub_", "mul_", "div_")
    for overload in ("List", "Scalar")
} | {aten._foreach_copy_.default: _each(aten.copy_)}
_REWRITES: dict[Any, Any] = (
    NORMS
    | _FOREACH
    | {
        aten.matmul.out: _into(matmul),
        aten.linear.out: _into(_linear),
        aten.matmul.default: matmul,
        aten.linear.default: _linear,
        aten.log_sigmoid.default: lambda x: -aten.softplus(-x),  # ATen's own also returns a buffer for its gradient
    }
)


class _KeepWhole(TorchFunctionMode):
    """Autograd takes composite ops apart, so those that have a rewrite skip it.

    The others must not, since autocast would then miss their parts.
    """

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "overloadpacket", function).__name__
        is_whole = name.strip("_") in ("matmul", "rmatmul", "linear", "log_sigmoid")
        with AutoDispatchBelowAutograd() if is_whole else contextlib.nullcontext():
            return function(*args, **kwargs or {})


@contextlib.contextmanager
def quiet_logs() -> Iterator[None]:
    """A fake tensor logs the traceback of an op that fails, before it raises the error that we report. And the log of
    TORCH_TRACE is for `torch.compile`'s traces, so it gets none of ours."""
    fakes, traces = logging.getLogger(FakeTensor.__module__), logging.getLogger("torch.__trace")
    thread = threading.get_ident()

    def passes(record: logging.LogRecord) -> bool:
        return threading.get_ident() != thread or not (record.exc_info or record.name == traces.name)

    fakes.addFilter(passes)
    traces.addFilter(passes)
    try:
        yield
    finally:
        fakes.removeFilter(passes)
        traces.removeFilter(passes)


@contextlib.contextmanager
def composites_on_meta(inputs: Sequence[Any]) -> Iterator[None]:
    """A composite op such as `nll_loss` that has a meta function would stay whole on meta tensors, with no gradient.

    Only the Python dispatcher reads these kernels. Eager code does not use it, and `torch.compile` waits for Dynamo's
    lock, which the caller holds.
    """
    key, composite = DispatchKey.AutogradMeta, DispatchKey.CompositeImplicitAutograd
    is_meta = any(isinstance(x, torch.Tensor) and x.is_meta for x in inputs)
    tables = global_decomposition_table.values() if is_meta else ()
    every = {op for table in tables for op in table if isinstance(op, OpOverload)}
    ops = [op for op in every if key not in op.py_kernels and op.has_kernel_for_dispatch_key(composite)]
    for op in ops:
        op.py_impl(key)(op.decompose)
    try:
        yield
    finally:
        for op in ops:
            del op.py_kernels[key]
            clear_dispatch_cache(op)


def has_wrappers(inputs: Sequence[Any]) -> bool:
    """Whether a tensor holds others and computes through them, as a DTensor does."""
    return any(map(is_traceable_wrapper_subclass, inputs))


def map_plain(function: Callable[[torch.Tensor], torch.Tensor], x: Any) -> Any:
    """Applies the function to a tensor, or to those that a wrapper holds, and so runs none of the wrapper's ops."""
    if is_traceable_wrapper_subclass(x):
        return transform_subclass(x, lambda _, part: map_plain(function, part))
    return function(x) if isinstance(x, torch.Tensor) else x


def empty_on(x: Any, device: torch.device | str) -> Any:
    return map_plain(lambda part: torch.empty_like(part, device=device), x)


def is_sparse(node: fx.Node) -> bool:
    return getattr(node.meta.get("val"), "layout", torch.strided) is not torch.strided


def storage(tensor: torch.Tensor) -> StorageWeakRef:
    """Returns a key that is equal for tensors that share their memory."""
    return StorageWeakRef(tensor.untyped_storage())


def example_tensors(node: fx.Node) -> list[torch.Tensor]:
    """Returns the fake tensors that a node of Dynamo's graph gives."""
    return [x for x in tree_leaves(node.meta.get("example_value")) if isinstance(x, torch.Tensor)]


def storages(node: fx.Node) -> set[object]:
    return {storage(x) for x in example_tensors(node) if x.layout is torch.strided}


def example(traced: Any, symbols: Mapping[Any, Any] | None = None) -> Any:
    """Returns a meta tensor or a number in the place of a symbolic one. It adds no guard.

    A symbol has its value from `symbols`, or else from the call that was traced.
    """
    if isinstance(traced, torch.Tensor):
        shape, strides = ([max(example(n, symbols), 0) for n in own] for own in (traced.shape, traced.stride()))
        return torch.empty_strided(shape, strides, dtype=traced.dtype, device="meta")
    if not isinstance(traced, py_sym_types):
        return traced
    expr, known = traced.node.expr.subs(symbols or {}), traced.node.shape_env
    try:
        return traced.node.pytype(expr.subs({symbol: _stand_in(known, symbol) for symbol in expr.free_symbols}))
    except ZeroDivisionError:  # by a difference of stand-ins
        return traced.node.pytype(UNKNOWN_SIZE)


def _stand_in(known: Any, symbol: Any) -> Any:
    """A size that depends on data stays well within its range, so that the rest of that range is a size too."""
    if symbol in known.backed_var_to_val:
        return known.backed_var_to_val[symbol]
    bounds = known.var_to_range[symbol]
    if symbol.is_integer and 0 <= bounds.upper < 2 * UNKNOWN_SIZE:
        return (max(bounds.lower, 0) + bounds.upper + 1) // 2
    return UNKNOWN_SIZE


def symbol_values(traced: Sequence[Any], given: Sequence[Any]) -> dict[Any, Any]:
    """Returns the value, in one call, of each symbol among the sizes, strides and numbers of a trace's inputs."""
    pairs: list[tuple[Any, Any]] = []
    for old, new in zip(traced, given, strict=True):
        is_tensor = isinstance(old, torch.Tensor)
        pairs += (
            zip((*old.shape, *old.stride()), (*new.shape, *new.stride()), strict=True) if is_tensor else [(old, new)]
        )
    return {
        old.node.expr: new for old, new in pairs if isinstance(old, py_sym_types) and not isinstance(new, py_sym_types)
    }


@contextlib.contextmanager
def _tracing(inputs: Sequence[Any]) -> Iterator[None]:
    """`inputs` are fake. What the ops assume of their sizes joins the guards of the trace in progress."""
    mode = next((x.fake_mode for x in inputs if isinstance(x, FakeTensor)), None)
    if mode is None:
        raise DefinitionError("a fused function must read at least one tensor")
    with tracing(TracingContext(mode)), mode, enable_python_dispatcher(), torch.inference_mode(False), torch.no_grad():
        yield


def to_aten(module: fx.GraphModule, inputs: Sequence[Any]) -> fx.GraphModule:
    with _tracing(inputs), _KeepWhole():
        traced = _retraced(module, inputs, decompositions=_REWRITES)
    refuse_unsupported(traced.graph)
    return traced


def functionalized(traced: fx.GraphModule, inputs: Sequence[Any]) -> fx.GraphModule:
    """The same ATen graph with no mutation, but for a `copy_` at the end to each input that it writes."""
    with _tracing(inputs):
        if any(True for node in traced.graph.nodes for _ in written(node)):
            with DisableAutocast():
                traced = _retraced(traced, inputs, torch.func.functionalize)
        merge_scatters(traced.graph)
    return traced


def _retraced(
    module: fx.GraphModule, inputs: Sequence[Any], transform: Any = lambda run: run, decompositions: Any = None
) -> fx.GraphModule:
    """Runs `make_fx`. Through an interpreter, each new node gets the stack trace of the one that it came from."""
    with fx.traceback.preserve_node_meta():
        traced = make_fx(transform(lambda *args: fx.Interpreter(module).run(*args)), decompositions)(*inputs)
    for node, x in zip(traced.graph.find_nodes(op="placeholder"), inputs, strict=True):
        node.meta["requires_grad"] = getattr(x, "requires_grad", False)  # its fake value is detached
    return traced


def relax_views(graph: fx.Graph) -> None:
    """A `view` was legal for the strides that were traced. The graph may meet others, with which it needs a copy."""
    for op in (aten.view.default, aten._unsafe_view.default):
        for node in graph.find_nodes(op="call_function", target=op):
            node.target = aten.reshape.default


def arguments(node: fx.Node) -> Iterator[tuple[torch.Argument, Any]]:
    """Yields each argument in the schema of the node's op, with what was given for it."""
    if isinstance(node.target, OpOverload):
        for position, formal in enumerate(schema_of(node.target).arguments):
            yield formal, node.args[position] if position < len(node.args) else node.kwargs.get(formal.name)


def written(node: fx.Node) -> Iterator[fx.Node]:
    for formal, given in arguments(node):
        if formal.alias_info and formal.alias_info.is_write:
            yield from filter(None, tree_leaves(given))


def refuse_unsupported(graph: fx.Graph, is_backward: bool = False) -> None:
    for node in graph.nodes:
        op, problem = node.target, None
        if isinstance(op, HigherOrderOperator):
            problem = "holds a graph of its own; call it outside the fused function"
        elif not isinstance(op, OpOverload):
            continue
        elif node.meta.get("unbacked_bindings") or op is aten._local_scalar_dense.default:
            problem = "makes a number or a size depend on a tensor's data; keep it a tensor, as torch.where does"
        elif is_sparse(node) and not is_backward:
            problem = "makes a sparse tensor; call it outside the fused function"
        elif op in _ADDRESSING:
            problem = "depends on where a tensor lies in memory; use permute, reshape or a slice"
        elif op is aten._assert_async.msg:
            problem = f"checks a tensor's data ({node.args[1]!r}); move the op that needs it out of the fused function"
        elif not schema_of(op).returns or (schema_of(op).is_mutable and op.namespace != "aten"):
            problem = "is called for its effect, which a fusion cannot keep; call it outside the fused function"
        if problem:
            name = "item()" if op is aten._local_scalar_dense.default else getattr(op, "overloadpacket", op)
            raise DefinitionError(f"{name} {problem}")
