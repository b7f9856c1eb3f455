"""Which tensors of an ATen graph share their memory, and the writes to it that are refused."""

import operator
from typing import Any

import torch
from torch import fx

from matweld.frontends.aten.graphs import example, written
from matweld.fusion.errors import DefinitionError, InputError
from matweld.runtime.torch_private import OpOverload, is_non_overlapping_and_dense_or_false, schema_of

aten = torch.ops.aten


def aliased(node: fx.Node) -> fx.Node | None:
    """The operand that the node is a view of, or that it writes and returns."""
    op: Any
    op, number = node.args if node.target is operator.getitem else (node, 0)
    results = schema_of(op.target).returns if isinstance(op.target, OpOverload) else ()
    if not results or not (alias := results[min(number, len(results) - 1)].alias_info):  # type: ignore[type-var]
        return None
    if alias.is_write:
        return list(written(op))[number]  # type: ignore[index]
    return node.all_input_nodes[0]


def root(node: fx.Node) -> fx.Node:
    """The node that made this one's memory."""
    while base := aliased(node):
        node = base
    return node


def _writes_through_repeats(node: fx.Node) -> bool:
    """Whether the node writes an input through a view that may repeat its elements."""
    for target in written(node):
        found = False
        while base := aliased(target):
            found, target = found or target.target in (aten.expand.default, aten.unfold.default), base
        if found and target.op == "placeholder":
            return True
    return False


def _reads_what_it_writes(node: fx.Node) -> bool:
    """Eager refuses a copy or a pointwise op in place between dense views that overlap, unless they are the same."""

    def place(x: fx.Node) -> tuple[range, tuple[int, ...]]:
        own, start = example(x.meta["val"]), example(x.meta["val"].storage_offset())
        return range(start, start + own.numel() * is_non_overlapping_and_dense_or_false(own)), own.stride()

    if node.target is not aten.copy_.default and torch.Tag.pointwise not in node.target.tags:  # type: ignore[union-attr]
        return False
    for target in written(node):
        for operand in (x for x in node.all_input_nodes if x is not target and root(x) is root(target)):
            first, second = place(target), place(operand)
            if first != second and max(first[0].start, second[0].start) < min(first[0].stop, second[0].stop):
                return True
    return False


def refuse_writes(graph: fx.Graph) -> None:
    for node in (node for node in graph.nodes if any(written(node))):
        name = node.target.overloadpacket
        if torch.Tag.inplace_view in node.target.tags and node.all_input_nodes[0].op == "placeholder":
            raise DefinitionError(
                f"{name} changes the shape or the strides of an argument or a captured tensor; take a view instead"
            )
        if _writes_through_repeats(node):
            raise DefinitionError(
                f"{name} writes through a view whose elements may share their memory; write to the tensor itself"
            )
        if _reads_what_it_writes(node):
            raise InputError(f"PyTorch rejects {name}, since an operand overlaps a part of what it writes; clone that")
