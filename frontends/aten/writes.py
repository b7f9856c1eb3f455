"""Converts a functional graph's writes to its inputs into chains of `Write` nodes.

A scatter into a view of an input's latest version becomes a write of that part, and its result the same view of the new
version. Any other scatter stays an op. The `copy_` at the end writes the whole input, unless the chain has done so.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import fx

from matweld.frontends.aten import rules
from matweld.frontends.aten.builder import IrBuilder, Traced, examples
from matweld.frontends.aten.updates import INDEX_SCATTERS, input_copies, input_scatters
from matweld.fusion import ir
from matweld.fusion.errors import DefinitionError, InputError
from matweld.fusion.grouped import INDEX_TYPES
from matweld.fusion.users import users_of
from matweld.fusion.writes import Indexing, Part, Write

aten = torch.ops.aten


class _View(NamedTuple):
    """A value that is a view of a version: the ops that take it, and the part that it is after each of them."""

    version: int
    ops: list[ir.Node]
    parts: list[Part]


@dataclass
class _Chain:
    """The versions of one input. `within` has, for each write, some parts that it is known to lie in."""

    whole: torch.Tensor  # a meta tensor with the input's strides
    versions: list[ir.Node]
    within: list[list[Part]] = field(default_factory=list)
    values: dict[ir.Node, ir.Node] = field(default_factory=dict)  # of the writes that fill their part

    def view(self, node: ir.Node) -> _View | None:
        ops: list[ir.Node] = []
        while isinstance(node, ir.Alias):
            ops.insert(0, node)
            node = node.args[0]
        if node not in self.versions:
            return None
        x, parts = self.whole, [_part(self.whole)]
        for op in ops:
            x = op.evaluate(x.dtype, x)
            parts.append(_part(x))
            if x.untyped_storage() is not self.whole.untyped_storage() or parts[-1].may_overlap:
                return None
        return _View(self.versions.index(node), ops, parts)

    def forwarded(self, node: ir.Node) -> ir.Node:
        write = ir.viewed(node)
        view = self.view(node) if write in self.values else None
        return self.values[write] if view and view.parts[-1] == self.within[view.version - 1][-1] else node

    def is_latest(self, view: _View | None) -> bool:
        return view is not None and view.version == len(self.within)


def _part(x: torch.Tensor) -> Part:
    strides = tuple(stride if size > 1 else 0 for size, stride in zip(x.shape, x.stride(), strict=True))
    return Part(tuple(x.shape), strides, int(x.storage_offset()))


class InputWrites:
    """`values` has the converted inputs. `targets` has the nodes that may be writes, each with its input."""

    def __init__(self, graph: fx.Graph, builder: IrBuilder, values: dict[fx.Node, Any]) -> None:
        self.b, self.chains = builder, dict[fx.Node, _Chain]()
        copies = input_copies(graph)
        self.targets = copies and copies | input_scatters(graph)
        for given in copies.values():
            node, x = values[given].node, values[given].example
            if not isinstance(node, ir.TensorInput):
                raise DefinitionError("a fused function cannot write to a CPU tensor while its others are on a GPU")
            whole = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")
            if _part(whole).may_overlap:
                raise InputError(
                    f"a tensor of shape {list(x.shape)} and strides {list(x.stride())} is written in place, and several"
                    " of its elements may share one address; pass a clone of it"
                )
            self.chains[given] = _Chain(whole, [node])

    def finish(self) -> None:
        """Adds each input's last version to the outputs, and joins the writes of a chain such as `mul_().add_()`.

        A pointwise op that reads the very part that was written takes the value itself, so it can follow that in a
        kernel. A write is dropped if nothing then reads it before the next one fills the same part.
        """
        graph, chains = self.b.graph, [chain for chain in self.chains.values() if chain.within]
        graph.outputs += (chain.versions[-1] for chain in chains)
        for chain in chains:
            for node in (x for x in graph.nodes if isinstance(x, ir.Pointwise | ir.Cast)):
                node.args = tuple(map(chain.forwarded, node.args))
        users = users_of(graph) if chains else {}
        for write in (x for x in graph.nodes if isinstance(x, Write) and not x.indexing):
            if isinstance(old := write.args[0], Write) and old.part == write.part and users[old] == [write]:
                write.args = old.args[0], write.args[1]

    def convert(self, node: fx.Node, args: Any, kwargs: Any) -> ir.Node | None:
        """The value of one of `targets`, or None if it is to be converted as any other op."""
        chain, b, old = self.chains[self.targets[node]], self.b, args[0].node
        if node.target is aten.copy_.default:
            place, new = chain.view(old), chain.view(value := b.expand(args[1].node, old.shape))
            if not place or not all(place.parts[-1] in parts for parts in chain.within):
                raise DefinitionError("the part of an input that is written is no view of it")
            if not (new and chain.is_latest(new) and new.parts[-1] == place.parts[-1]):
                self._write(chain, old, value)
            return chain.versions[-1]
        if chain.view(old) is None and _is_whole(node, self.targets) and old.shape == chain.whole.shape:
            self._write(chain, chain.versions[0], old)
            old = chain.versions[-1]
        if (base := chain.view(old)) is None:
            return None
        if node.target in INDEX_SCATTERS:
            done = chain.is_latest(base) and self._put(chain, old, node.target, *args[1:], **kwargs)
        else:
            done = self._scatter(chain, base, self._sliced(old, node.target, args, kwargs), args[1].node)
        if not done:
            return None
        value = chain.versions[-1]
        for op in base.ops:
            value = b.graph.add(op.with_args((value,)))
        return value

    def _sliced(self, old: ir.Node, op: Any, args: Any, kwargs: Any) -> ir.Node:
        take = aten.select.int if op is aten.select_scatter.default else aten.slice.Tensor
        return rules.STRUCTURE[take](self.b, Traced(old, args[0].example), *args[2:], **kwargs)

    def _scatter(self, chain: _Chain, base: _View, part: ir.Node, value: ir.Node) -> bool:
        """The value may be that very part of a later version, if every write since lies within the part."""
        place, new = chain.view(part), chain.view(value)
        if place is None or value.shape != part.shape:
            return False
        if new and chain.is_latest(new) and new.parts[-1] == place.parts[-1]:
            return all(place.parts[-1] in parts for parts in chain.within[base.version :])
        if chain.is_latest(base):
            self._write(chain, part, value)
            return True
        return False

    def _put(self, chain: _Chain, part: ir.Node, op: Any, *args: Any, **kwargs: Any) -> bool:
        if not part.shape:
            return False
        if op is aten.index_copy.default:
            dim, index, value = args
            how, indices = Indexing((examples(dim) % len(part.shape),), wraps=False), [index.node]
            if len(index.node.shape) != 1:
                return False
        else:
            given, value, accumulates = (*args, kwargs.get("accumulate", False))[:3]
            axes = tuple(axis for axis, index in enumerate(given) if index is not None)
            how, indices = Indexing(axes, accumulates=accumulates), [given[axis].node for axis in axes]
        if not indices or any(x.dtype not in INDEX_TYPES for x in indices) or value.node.dtype is not part.dtype:
            return False
        shape, node = how.spread(part.shape, ir.broadcast_shapes(*(x.shape for x in indices))), value.node
        sizes = zip(node.shape[::-1], shape[::-1], strict=False)
        expands = how.wraps and len(node.shape) <= len(shape) and all(own in (1, size) for own, size in sizes)
        if not (expands or node.shape == shape) or 0 in part.shape:
            return False
        self._write(chain, part, self.b.expand(node, shape), how, *indices)
        return True

    def _write(
        self, chain: _Chain, part: ir.Node, value: ir.Node, how: Indexing | None = None, *indices: ir.Node
    ) -> None:
        """`part` is a view of some version, which says only where the value goes."""
        place, graph, old = chain.view(part), self.b.graph, chain.versions[-1]
        assert place is not None
        is_cast = type(value) is ir.Cast and value.dtype is old.dtype and not value.is_scalar
        args = old, graph.add(ir.Placed(old.dtype, value.args if is_cast else (value,))), *indices
        chain.versions.append(write := graph.add(Write(old.dtype, args, chain.whole.stride(), place.parts[-1], how)))
        chain.values |= {write: value} if not how and value.dtype is old.dtype else {}
        chain.within.append(place.parts)


def _is_whole(scatter: fx.Node, targets: dict[fx.Node, fx.Node]) -> bool:
    """Whether the scatter's result is a version of the whole input, and not of a view of it."""
    later = (user for user in scatter.users if user in targets)
    return any(x.target is aten.copy_.default or (x.args[0] is scatter and _is_whole(x, targets)) for x in later)
