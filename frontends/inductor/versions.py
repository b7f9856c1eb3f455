"""Follows the inputs that a graph writes through its scatters, and keeps Inductor from reordering reads past writes.

Inductor turns a scatter into a write in place, and may then fuse a later read of other elements into the next write
to that memory. It also drops a copy whose source is written. Either gives wrong values in silence.
"""

import operator
from typing import Any, NamedTuple

import torch
from torch import fx

from matweld.frontends.aten.queries import CAST, is_tensor
from matweld.frontends.aten.updates import (
    INDEX_SCATTERS,
    SCATTERS,
    SLICE_SCATTERS,
    input_copies,
    input_scatters,
    scattered_value,
)
from matweld.frontends.inductor import nodes
from matweld.frontends.inductor.barriers import inserted
from matweld.runtime.torch_private import TracingContext, auto_functionalized_v2

aten = torch.ops.aten
_SLICE_OF = dict(zip(SLICE_SCATTERS, (aten.slice.Tensor, aten.select.int), strict=True))
_DROPPED = aten.clone.default, aten.copy.default, CAST  # by Inductor, if they change nothing

torch.library.define("matweld::held", "(Tensor x) -> Tensor", tags=[torch.Tag.needs_fixed_stride_order])
torch.library.impl("matweld::held", "CompositeExplicitAutograd", lambda x: x.clone())
_HELD = torch.ops.matweld.held.default


class Version(NamedTuple):
    """A value that may come to lie in the input `given`, as the meta tensor `view` does in one like that input."""

    given: fx.Node
    view: Any
    is_updated: bool

    def lies_like(self, other: torch.Tensor) -> bool:
        return isinstance(self.view, torch.Tensor) and _place(self.view) == _place(other)


def _place(x: torch.Tensor) -> object:
    return x.shape, x.storage_offset(), [stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1]


def _applied(op: Any, x: Any, args: Any, kwargs: Any) -> Any:
    """A view that the input's strides do not allow, or one that is unknown here, lies nowhere in particular."""
    try:
        return op(x, *fx.map_arg(args, nodes.example), **fx.map_arg(kwargs, nodes.example))
    except (RuntimeError, TypeError):
        return None


def versions(graph: fx.Graph) -> dict[fx.Node, Version]:
    found = {given: Version(given, nodes.example(given), False) for given in input_copies(graph).values()}
    for node in graph.nodes if found else ():
        first: Any = node.args[0] if node.op == "call_function" and node.args else None
        if not isinstance(first, fx.Node):
            continue
        if first.target is auto_functionalized_v2:
            bases: Any = first.kwargs["_all_bases"]
            number = node.args[1] - len(first.meta["val"])
            if number >= -len(bases) and bases[number] in found:
                found[node] = found[bases[number]]._replace(is_updated=True)
        elif first in found and node.target in SCATTERS:
            found[node] = found[first]._replace(is_updated=True)
        elif first in found and (node.target is operator.getitem or getattr(node.target, "is_view", False)):
            found[node] = found[first]._replace(
                view=_applied(node.target, found[first].view, node.args[1:], node.kwargs)
            )
    return found


def without_copies(node: fx.Node) -> fx.Node:
    """The value that Inductor may put in the node's place, behind its views."""
    while node.target in _DROPPED or node.target is operator.getitem or getattr(node.target, "is_view", False):
        source = node.args[node.target is aten.copy.default]
        if not isinstance(source, fx.Node) or (node.target is CAST and not _is_alike(node, source)):
            break
        node = source
    return node


def _is_alike(node: fx.Node, other: fx.Node) -> bool:
    return node.meta["val"].dtype is other.meta["val"].dtype


def hold_values(graph: fx.Graph) -> None:
    """Gives a written value memory of its own, by a copy that Inductor cannot drop, wherever it could go wrong."""
    known, copies = versions(graph), input_copies(graph)
    for write in [*(x for x in known if x.target in SCATTERS), *copies]:
        value, target = write.args[position := scattered_value(write)], known[write.all_input_nodes[0]]
        assert isinstance(value, fx.Node)
        place = target.view if write in copies else None
        if write.target in _SLICE_OF:
            place = _applied(_SLICE_OF[write.target], target.view, write.args[2:], write.kwargs)
        own = known.get(value)
        if own and own.given is target.given and place is not None and own.lies_like(place):
            continue
        source = known.get(without_copies(value))
        if (source and (write in copies or source.given is target.given)) or _reads_update(value, target.given, known):
            before = max(min(write, *copies), value.next)
            write.update_arg(position, inserted(before, _HELD, value))
    for scatter in [x for x in graph.nodes if x.target in SCATTERS and x not in known]:
        # A kernel's result is in memory as an input is, so a shift within it would run in place too.
        base, value = scatter.all_input_nodes[0], scatter.args[position := scattered_value(scatter)]
        if isinstance(value, fx.Node) and without_copies(value) is without_copies(base):
            scatter.update_arg(position, inserted(scatter, _HELD, value))
    for put in (x for x in input_scatters(graph) if x.target in INDEX_SCATTERS):
        part = put.all_input_nodes[0]  # Inductor may take some columns of a matrix to lie apart from that matrix
        if len(nodes.shape(part)) == 2 and nodes.elements(part) < nodes.elements(nodes.source(part)):
            put.update_arg(0, inserted(put, _HELD, part))
    if any(x.is_updated for x in known.values()):
        _hold_outputs(graph, known, min(copies))


def _hold_outputs(graph: fx.Graph, known: dict[fx.Node, Version], first_copy: fx.Node) -> None:
    """A result must not come to lie in an input, unless it does in eager. AOTAutograd makes those views anew."""
    end, metadata = graph.output_node(), TracingContext.get().fw_metadata
    is_backward = any(x.name.startswith("tangents") for x in graph.find_nodes(op="placeholder"))
    kinds = () if is_backward else enumerate(metadata.output_info, metadata.num_mutated_inp_runtime_indices)
    views = {position for position, x in kinds if x.output_type.name in ("is_input", "alias_of_input")}
    outputs: list[Any] = list(end.args[0])  # type: ignore[arg-type]
    for position, x in enumerate(outputs):
        if x in known and known[x].is_updated and position not in views:
            outputs[position] = inserted(max(first_copy, x.next), _HELD, x)
    end.update_arg(0, tuple(outputs))


def _reads_update(value: fx.Node, given: fx.Node, known: dict[fx.Node, Version]) -> bool:
    """Whether the code that Inductor writes for the value may read the input after a scatter has changed it."""
    pending, seen = [value], set[fx.Node]()
    while pending:
        node = pending.pop()
        if node in known and known[node].given is given and known[node].is_updated:
            return True
        if node not in seen and (nodes.is_view(node) or nodes.is_generated(node)):
            seen.add(node)
            pending += filter(is_tensor, node.all_input_nodes)
    return False
