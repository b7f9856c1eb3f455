"""Distributes products, sums and pointwise ops over a gradient that is a concatenation, so that it is never made.

`cat(parts) @ w` is a sum of products with slices of `w`, and `cat(parts).T @ x` has a product for each block of rows.
Two equal parts that one epilogue computes, as a gate's are, stay one operand, which that epilogue stores in place.
"""

import itertools
import operator
from collections.abc import Container
from fractions import Fraction
from typing import Any

import torch
from torch import fx

from matweld.frontends.aten.graphs import example
from matweld.frontends.aten.queries import (
    argument,
    aten,
    first,
    gradients,
    is_pointwise,
    is_tensor,
    is_view,
    same,
    shape,
    value,
    viewed,
)
from matweld.frontends.aten.rewrites.editor import Editor
from matweld.frontends.aten.rewrites.packed.chain import ALIGNED, Chain, Cut, is_sized, sizes_of, sliced
from matweld.frontends.aten.scatters import last_writes
from matweld.fusion.partition.regions import MAX_SUMMED

_MMS = aten.mm.default, aten.mm.dtype
_JOINS = aten.cat.default, aten.stack.default, aten.add.Tensor, aten.slice_scatter.default


def distribute_gradients(editor: Editor, weights: Container[fx.Node] | None = None) -> bool:
    """Returns whether it changed anything. With `weights`, it takes only gradients that are multiplied by one."""
    has_changed, of_tangents = False, gradients(editor.graph)
    for node in sorted(of_tangents, reverse=True):
        found = _parts(node) if node.users and node.target in _JOINS and is_sized(node) else None
        if not found or not 1 < len(found[1]) <= MAX_SUMMED:
            continue
        is_legal = all(is_sized(x) and value(x).dtype is value(node).dtype for x in found[1])
        if is_legal and (whole := _Concatenation(editor, node, *found)).can_go():
            operands = (viewed(x) for reader, _ in whole.chain.ends for x in reader.all_input_nodes)
            if (weights is None or any(x in weights for x in operands)) and whole.should_go(of_tangents):
                with editor.editing(node):
                    whole.distribute()
                has_changed = True
    return has_changed


def _parts(node: fx.Node) -> tuple[int, list[fx.Node]] | None:
    """The axis along which the node is a concatenation, and the parts. Slices leave a sum of writes into zeros."""
    if node.target in (aten.cat.default, aten.stack.default):
        return argument(node, 1, "dim", 0) % value(node).ndim, argument(node, 0, "tensors")
    writes = last_writes(node)
    if len({x.axis for x in writes}) != 1 or any(example(x.step) != 1 or not is_sized(x.source) for x in writes):
        return None
    axis, writes = writes[0].axis, sorted(writes, key=lambda x: example(x.start))
    sizes = (shape(x.source)[axis] if value(x.source).ndim == value(node).ndim else 1 for x in writes)
    is_filled = same([*(x.start for x in writes), shape(node)[axis]], [0, *itertools.accumulate(sizes)])
    return (axis, [x.source for x in writes]) if is_filled else None


class _Concatenation:
    def __init__(self, editor: Editor, node: fx.Node, axis: int, parts: list[fx.Node]) -> None:
        self.editor, self.node, self.axis = editor, node, axis
        widths = [sizes_of(x)[axis] if value(x).ndim == value(node).ndim else 1 for x in parts]
        ends = [0, *itertools.accumulate(widths)]
        self.parts = dict(zip(itertools.pairwise(Fraction(x, ends[-1]) for x in ends), parts, strict=True))
        self.chain = Chain(editor, node, axis, (*_MMS, aten.sum.dim_IntList))
        is_in_memory = any(viewed(x).op == "placeholder" or viewed(x).target is operator.getitem for x in parts)
        self.is_gate = len(parts) == 2 and widths[0] == widths[1] and not is_in_memory

    def can_go(self) -> bool:
        """Whether only products and sums read it, and at least one product."""
        if not self.chain.allows(list(self.parts)):
            return False
        readers = [reader for reader, _ in self.chain.ends]
        operands = [x for reader, x in self.chain.ends if reader.target in _MMS]
        if len({*readers}) < len(readers) or any(x.args[0] is x.args[1] for x in readers if x.target in _MMS):
            return False
        widths = (self.chain.width(x) * start for x in operands for start, _ in self.parts)
        return bool(operands) and (self.is_gate or all(x % ALIGNED == 0 for x in widths))

    def should_go(self, of_tangents: set[fx.Node]) -> bool:
        """A lone head's gradient is a concatenation too, after a rotation. It stays whole for the pass that makes it.

        A gate's gradients gain only where vectors scale them, or where rows are summed.
        """
        ends, axes = self.chain.ends, self.chain.axes
        path = {x for reader, operand in ends if reader.target in _MMS for x in self._path(operand) if is_pointwise(x)}
        others = {x for node in path for x in node.all_input_nodes if x not in axes and is_tensor(x)}
        if not self.is_gate:
            sources = set.intersection(*(_sources(part, of_tangents) for part in self.parts.values()))
            is_one_head = any(is_sized(x) and sizes_of(x) == sizes_of(self.node) for x in sources)
            return not is_one_head and others.isdisjoint(of_tangents)
        if any(sum(size != 1 for size in sizes_of(x)[-2:]) > 1 for x in others):
            return False
        sums_rows = any(x.target is aten.sum.dim_IntList and axes[operand] in _summed(x) for x, operand in ends)
        return sums_rows or any(is_pointwise(x) for x in axes if x is not self.node)

    def _path(self, node: fx.Node) -> set[fx.Node]:
        """The ops of the chain that lead to the node."""
        found, pending = set(), [node]
        while pending:
            if (x := pending.pop()) in self.chain.axes and x is not self.node and x not in found:
                found.add(x)
                pending += x.all_input_nodes
        return found

    def distribute(self) -> None:
        editor = self.editor
        self.chain.guard()
        for part in (x for x in self.parts.values() if value(x).ndim == value(self.node).ndim):
            same([shape(part)[self.axis]], [sizes_of(part)[self.axis]])
        for reader, operand in self.chain.ends:
            if reader.target in _MMS and self.is_gate:
                self._join_again(operand)
                continue
            parts, axis = self._of(operand), self.chain.axes[operand]
            editor.move_to(reader)
            if reader.target in _MMS:
                editor.replace(reader, self._product(reader, reader.args.index(operand), axis, parts))
            else:
                editor.replace(reader, self._sum(reader, axis, parts))
        if not self.is_gate:
            self.chain.release_sizes()

    def _of(self, node: fx.Node) -> list[fx.Node]:
        return [self.chain.part(node, cut, self._part_of_root) for cut in self.parts]

    def _part_of_root(self, cut: Cut) -> fx.Node:
        part = self.parts[cut]
        is_stacked = value(part).ndim < value(self.node).ndim
        return self.editor.call(aten.unsqueeze.default, part, self.axis) if is_stacked else part

    def _join_again(self, operand: fx.Node) -> None:
        """Moves the concatenation past the last pointwise op before a product."""
        while operand is not self.node and operand in self.chain.axes and is_view(operand):
            operand = first(operand)
        if operand is not self.node and operand in self.chain.axes:
            parts = self._of(operand)
            self.editor.move_to(operand)
            self.editor.replace(operand, self.editor.call(aten.cat.default, parts, self.chain.axes[operand]))

    def _product(self, product: fx.Node, side: int, axis: int, parts: list[fx.Node]) -> fx.Node:
        editor, is_summed, terms = self.editor, axis != side, []
        other: Any = product.args[1 - side]
        for cut, part in zip(self.parts, parts, strict=True):
            own = sliced(editor, other, side - 2, cut) if is_summed else other
            terms.append(editor.call(product.target, *((own, part) if side else (part, own)), *product.args[2:]))
        return self.editor.total(terms) if is_summed else editor.call(aten.cat.default, terms, side)

    def _sum(self, node: fx.Node, axis: int, parts: list[fx.Node]) -> fx.Node:
        summed, keeps = _summed(node), argument(node, 2, "keepdim", False)
        if axis not in summed:
            sums = [self.editor.repeat(node, lambda _, part=part: part) for part in parts]  # type: ignore[misc]
            return self.editor.call(aten.cat.default, sums, axis - (0 if keeps else sum(x < axis for x in summed)))
        wide = torch.promote_types(value(node).dtype, torch.float32)
        terms = [self.editor.cast(part, wide) for part in parts]
        if self.is_gate:  # one epilogue has both, so it reduces once
            return self.editor.call(aten.sum.dim_IntList, self.editor.total(terms), summed, keeps)
        return self.editor.total([self.editor.call(aten.sum.dim_IntList, term, summed, keeps) for term in terms])


def _sources(node: fx.Node, of_tangents: set[fx.Node]) -> set[fx.Node]:
    """The gradients of which the node is made by views, pointwise ops and concatenations."""
    found, pending = set[fx.Node](), [node]
    while pending:
        if (x := pending.pop()) in of_tangents and x not in found:
            found.add(x)
            pending += x.all_input_nodes if is_pointwise(x) or is_view(x) or x.target in _JOINS else []
    return found


def _summed(node: fx.Node) -> list[int]:
    rank = value(first(node)).ndim
    return [axis % rank for axis in argument(node, 1, "dim") or range(rank)]
