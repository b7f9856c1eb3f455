"""An output that the loss does not use has no gradient, which is not a gradient of zeros.

Zeros times an infinity are NaN, and an optimizer decays a weight whose gradient is zero. AOTAutograd sends zeros, so
the backward graph is pruned here, once for each set of tangents that really arrive.
"""

import contextlib
import copy
import functools
import threading
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import compress
from typing import Any, NoReturn

import torch
from torch import fx

from matweld.frontends.aten.graphs import empty_on, example, map_plain, storage
from matweld.frontends.aten.queries import is_beside, is_tensor
from matweld.frontends.torch.launcher import NO_FORWARD_GRADIENT, refuse_duals
from matweld.fusion.errors import InputError
from matweld.library import define_op
from matweld.runtime.torch_private import (
    current_graph_task_id,
    get_plain_tensors,
    is_autograd_view,
    is_traceable_wrapper_subclass,
    version_of,
    will_engine_execute_node,
)

aten = torch.ops.aten


# A copy of `x` that, in the backward graph, depends on the tangents. It is taken out before that graph runs.
define_op("after_tangents", "(Tensor x, Tensor[] tangents) -> Tensor", lambda x, _: x.clone(), lambda x, _: x.clone())
_AFTER_TANGENTS = torch.ops.matweld.after_tangents.default


class _Siblings:
    """The autograd nodes of one call that do not feed each other.

    An input that several of them share gets its gradient from the last that runs, for all of their tangents. So the
    backward pass of a shared trunk runs once, and that of a head at most twice.
    """

    def __init__(self) -> None:
        self.nodes: list[weakref.ref[Any]] = []
        self._passes: dict[int, tuple[list[Any], dict[int, Any]]] = {}  # the nodes to come, and the tangents so far

    def hand_over(self, ctx: Any, grads: list[Any]) -> frozenset[int]:
        """Adds the earlier nodes' tangents to `grads`, and gives the inputs whose gradient this node leaves out."""
        task = current_graph_task_id()
        waiting, tangents = self._passes.pop(task, (self.nodes, {}))
        later = [x for ref in waiting if (x := ref()) not in (None, ctx) and will_engine_execute_node(x)]
        for position, tangent in tangents.items():
            grads[position] = tangent if grads[position] is None else grads[position] + tangent
        if later:
            self._passes[task] = list(map(weakref.ref, later)), {i: x for i, x in enumerate(grads) if x is not None}
        needs = enumerate(ctx.needs_input_grad)
        return frozenset(i for i, need in needs if not need or any(node.needs_input_grad[i] for node in later))


class _Channel(threading.local):
    """What the caller, the autograd node and the backward graph tell each other, across AOTAutograd's code."""

    siblings: _Siblings | None = None
    absent: tuple[int, ...] = ()  # among the plain tensors of the tangents
    skipped: frozenset[int] = frozenset()  # the results that another node gives
    overwritten: Collection[object] = ()  # the storages of saved outputs that were written after the call
    blanks: Sequence[torch.Tensor] = ()  # results that stand for None


_channel = _Channel()


@contextlib.contextmanager
def sharing_backward() -> Iterator[None]:
    """Makes siblings of the autograd nodes that are made within."""
    outer, _channel.siblings = _channel.siblings, _Siblings()
    try:
        yield
    finally:
        _channel.siblings = outer


def tie_to_tangents(node: Any) -> None:
    """An `autograd.Function` gives gradients exactly if one of its tangents arrives, though they may not read it."""

    def tied(grads: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, ...]:
        parts = [part for tangent in tangents if tangent is not None for part in _plain(tangent)]
        return tuple(map_plain(lambda x: x if x.is_sparse else _AFTER_TANGENTS(x, parts), grad) for grad in grads)

    node.register_prehook(lambda tangents: tied(tangents, tangents))
    node.register_hook(tied)


def note_absent_tangents(function: Any, has_wrappers: bool) -> None:
    """Changes the `autograd.Function` that AOTAutograd has made for one trace."""
    forward, backward = function.forward, function.backward
    is_boxed = getattr(function, "boxed_grads_call", False)

    def noting_forward(ctx: Any, *inputs: Any) -> Any:
        siblings, _channel.siblings = _channel.siblings, None  # a custom op may call another fused function
        outputs = list(forward(ctx, *inputs))
        # With wrappers, the backward graph's results are not those of the node, position for position.
        _channel.siblings, ctx.siblings = siblings, None if has_wrappers else siblings
        if siblings:
            siblings.nodes.append(weakref.ref(ctx))
        ctx.set_materialize_grads(False)
        constant = set(map(id, ctx.non_differentiable or ()))
        learned = {i: y for i, y in enumerate(outputs) if isinstance(y, torch.Tensor) and id(y) not in constant}
        ctx.blanks = {i: _blank_like(y) for i, y in learned.items()} if len(learned) > 1 else {}
        ctx.versions = _unchecked_saves(ctx, learned.values()) if ctx.blanks and not has_wrappers else []
        for position, y in learned.items():
            if is_autograd_view(y):  # as of a saved tensor. Autograd would refuse a write to it.
                outputs[position] = y.detach()
        return tuple(outputs)

    def noting_backward(ctx: Any, *args: Any) -> Any:
        grads = args[0] if is_boxed else list(args)
        refuse_duals(grads)
        skipped = ctx.siblings.hand_over(ctx, grads) if ctx.siblings else frozenset()
        if all(grad is None for grad in grads) or len(skipped) == len(ctx.needs_input_grad):
            return (None,) * len(ctx.needs_input_grad)
        is_absent: list[bool] = []
        for position, blank in ctx.blanks.items():
            is_missing = grads[position] is None
            grads[position] = blank() if is_missing else grads[position]
            is_absent += [is_missing] * len(_plain(grads[position]))
        absent = tuple(position for position, is_missing in enumerate(is_absent) if is_missing)
        _channel.absent, _channel.skipped = absent, skipped
        _channel.overwritten = [memory for memory, counter, version in ctx.versions if version_of(counter) != version]
        results = backward(ctx, grads) if is_boxed else backward(ctx, *grads)
        blanks, _channel.blanks = set(map(id, _channel.blanks)), ()
        return tuple(None if blanks.intersection(map(id, _plain(x))) else x for x in results) if blanks else results

    function.forward, function.backward = staticmethod(noting_forward), staticmethod(noting_backward)
    function.jvp = staticmethod(_refuse_jvp)


def _refuse_jvp(*_: Any) -> NoReturn:
    raise InputError(NO_FORWARD_GRADIENT)


def _unchecked_saves(ctx: Any, outputs: Iterable[torch.Tensor]) -> list[tuple[Any, torch.Tensor, int]]:
    """Autograd would refuse a write to a saved output even if only an absent tangent needs it, so we check instead.

    Gives the storage of each such output, an empty tensor that shares its version counter, and its version.
    """
    returned, saved, versions = set(map(storage, outputs)), list(ctx.to_save), []
    for position, x in enumerate(saved):
        if (memory := storage(x)) in returned:
            saved[position], counter = x.data, x.detach()
            counter.data = x.new_empty(0)
            versions.append((memory, counter, version_of(x)))
    ctx.save_for_backward(*saved)
    return versions


def _plain(x: Any) -> list[torch.Tensor]:
    return [part for part in get_plain_tensors(x, out=[]) if isinstance(part, torch.Tensor)]


def _blank_like(y: torch.Tensor) -> Callable[[], torch.Tensor]:
    """Makes a tangent that AOTAutograd accepts and that nothing reads. It does not keep `y` alive."""
    device = y.device
    if is_traceable_wrapper_subclass(y):
        outline = empty_on(y, "meta")
        return lambda: empty_on(outline, device)
    return functools.partial(torch.empty_strided, y.shape, y.stride(), dtype=y.dtype, device=device)


def for_present_tangents(
    module: fx.GraphModule, compile_part: Callable[[fx.GraphModule], Callable[..., Any]], has_wrappers: bool
) -> Callable[..., Any]:
    """Returns a function like the backward graph `module`. A wrapper cannot hold None, so it gets zeros."""

    @functools.cache
    def variant(absent: tuple[int, ...], skipped: frozenset[int]) -> tuple[Callable[..., Any], list[int], list[bool]]:
        pruned, empty = _pruned(module, absent, skipped, has_wrappers)
        is_read = [is_tensor(node) and bool(node.users) for node in pruned.graph.find_nodes(op="placeholder")]
        return compile_part(pruned), empty if has_wrappers else [], is_read

    def run(*inputs: Any) -> Any:
        function, blanks, is_read = variant(_channel.absent, _channel.skipped)
        if _channel.overwritten and any(storage(x) in _channel.overwritten for x in compress(inputs, is_read)):
            raise RuntimeError("an output that this gradient needs has been modified by an inplace operation")
        results = function(*inputs)
        _channel.blanks = [results[position] for position in blanks]
        return results

    variant((), frozenset())
    return run


def _pruned(
    module: fx.GraphModule, absent: Collection[int], skipped: Collection[int], keeps_results: bool
) -> tuple[fx.GraphModule, list[int]]:
    """Returns the graph with no work on absent gradients or skipped results, and the absent results' positions."""
    graph = copy.deepcopy(module.graph)
    tangents = [node for node in graph.find_nodes(op="placeholder") if "tangents" in node.name and is_tensor(node)]
    flowing, missing = set(tangents), {tangents[position] for position in absent}

    def zeros(like: fx.Node, before: fx.Node) -> fx.Node:
        with graph.inserting_before(before):
            node = graph.call_function(aten.zeros_like.default, (like,))
        node.meta["val"] = like.meta["val"]
        return node

    for node in list(graph.find_nodes(op="placeholder")) + [x for x in graph.nodes if x.op == "call_function"]:
        gradients = flowing.intersection(node.all_input_nodes)
        if not gradients or isinstance(node.meta.get("val"), torch.SymInt | int):
            continue
        if is_beside(node):  # its value is no gradient
            if gradients <= missing:
                node.replace_all_uses_with(node.all_input_nodes[1])
            continue
        flowing.add(node)
        if gradients <= missing:
            missing.add(node)
        elif gradients & missing and _is_accumulation(node):
            node.replace_all_uses_with(*gradients - missing)
        else:
            for gradient in gradients & missing:
                node.replace_input_with(gradient, zeros(gradient, node))
    output = graph.output_node()
    given: Any = output.args[0]
    results: list[Any] = [None if position in skipped else x for position, x in enumerate(given)]
    empty = [position for position, result in enumerate(results) if result in missing]
    output.args = ([x if x not in missing else zeros(x, output) if keeps_results else None for x in results],)
    for node in graph.find_nodes(op="call_function", target=_AFTER_TANGENTS):
        node.replace_all_uses_with(node.all_input_nodes[0])
    graph.eliminate_dead_code()
    return fx.GraphModule(module, graph), empty


def _is_accumulation(node: fx.Node) -> bool:
    """Whether it is autograd's sum of two gradients of one tensor."""
    if node.target is not aten.add.Tensor or node.kwargs:
        return False
    first, second = (example(arg.meta["val"]) for arg in node.all_input_nodes)
    return (first.shape, first.dtype) == (second.shape, second.dtype)
