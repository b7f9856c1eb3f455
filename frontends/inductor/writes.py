"""Extends a custom op's call to the writes that its results lead to, so that its kernel stores into the input.

The op is then called through `auto_functionalized`, so the graph stays functional, and Inductor would copy the input
if it still needed the old values. A write is taken only where it need not.
"""

import operator
from collections.abc import Callable, Collection, Container, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import fx

from matweld.frontends.aten.graphs import relax_views
from matweld.frontends.aten.updates import SCATTERS, SLICE_SCATTERS, input_copies, scattered_value
from matweld.frontends.inductor import nodes, rounding
from matweld.frontends.inductor.barriers import inserted
from matweld.frontends.inductor.custom_op import Body, OpCall, Settings, custom_op
from matweld.frontends.inductor.versions import Version, versions, without_copies
from matweld.runtime.torch_private import auto_functionalized_v2

aten = torch.ops.aten


class Update(NamedTuple):
    """One write, which makes `new` of the version `old`. The `scatters` lead from `value` to that, if it is a part."""

    old: fx.Node
    new: fx.Node
    value: fx.Node
    scatters: list[fx.Node]
    copy: fx.Node | None  # the graph's `copy_`, if that gives the input this version


def _updates(copy: fx.Node, known: dict[fx.Node, Version]) -> Iterator[Update]:
    """The writes that lead to an input's final value, from the last."""
    given, final = copy.all_input_nodes[0], copy.all_input_nodes[-1]
    whole, new = known[given].view, nodes.source(final)
    if final not in known:
        if not any(x.given is given and x.is_updated for x in known.values()):
            yield Update(given, new, new, [], copy)
        return
    last: fx.Node | None = copy if known[final].given is given and known[final].lies_like(whole) else None
    while new.target in SCATTERS and new in known and known[new].given is given:
        scatters, value, old = [], new, nodes.sources(new)[0]
        while value.target is aten.copy.default or (value.target in SCATTERS and value in known and value > old):
            scatters.append(value)
            value = nodes.source(value.args[scattered_value(value)])  # type: ignore[arg-type]
        if known[old].lies_like(whole) and not any(map(_has_varying_place, scatters)):
            yield Update(old, new, value, scatters, last)
        new, last = old, None


def _has_varying_place(scatter: fx.Node) -> bool:
    """Each new position would wait for a lowering, which takes longer than Inductor's copy."""
    return scatter.target in SLICE_SCATTERS and any(isinstance(x, fx.Node) for x in scatter.args[3:4])


class WritingCall(OpCall):
    """`updates` are in their order, and the op must run `after` some readers of what it overwrites."""

    def __init__(
        self,
        ops: list[fx.Node],
        settings: Settings,
        feeders: Collection[fx.Node],
        updates: list[Update],
        after: list[fx.Node],
    ) -> None:
        self.updates, self.after = updates, after
        self.written: dict[fx.Node, Update] = {}  # the last update of each tensor that the op is given
        for update in updates:
            given = next((x for x, last in self.written.items() if last.new is update.old), update.old)
            self.written[given] = update
        super().__init__(ops, settings, feeders)

    def under(self, settings: Settings) -> OpCall:
        return WritingCall(self.ops, settings, self.computed, self.updates, self.after)

    def _is_in_place(self, update: Update) -> bool:
        """Whether the other readers of the new version can take it from the input."""
        others = [x for x in nodes.readers(update.new) if x is not update.copy and x not in self._inside]
        if update.scatters or not others:
            return True
        new, old = nodes.example(update.new), nodes.example(update.old)
        is_alike = (new.shape, new.stride(), new.dtype) == (old.shape, old.stride(), old.dtype)
        return is_alike and update.copy in update.new.users and all(x.op != "output" for x in others)

    def _body(self, settings: Settings) -> Body:
        self.in_place = [x for x in self.written.values() if self._is_in_place(x)]
        self.outputs = [x for x in self.outputs if all(x is not update.new for update in self.in_place)]
        end = self._graph.output_node()
        end.args = ([self._copies[x] for x in self.outputs],)
        with self._graph.inserting_before(end):
            for update in self.written.values():
                part, value = (update.new.args[0], update.new) if update.scatters else update.copy.args  # type: ignore[union-attr]
                self._graph.call_function(aten.copy_.default, fx.map_arg((part, value), self._copy))
        relax_views(self._graph)
        body = super()._body(settings)
        schema, rounded = body.schema, list(body.rounded)
        for number, (given, update) in enumerate(self.written.items()):
            formal = f" x{self.inputs.index(given)}"
            for end_of_it in ",)":
                schema = schema.replace(f"Tensor{formal}{end_of_it}", f"Tensor(a{number}!){formal}{end_of_it}")
            rounded += [len(self.outputs) + number] if rounding.is_marked(update.new) else []
        name = body.name + "".join(f"r{position}" for position in rounded[len(body.rounded) :])
        return replace(body, name=name, schema=schema, rounded=tuple(rounded))

    def replace(self) -> None:
        graph, bases = self.ops[0].graph, list(self.written)
        given: dict[str, Any] = {"_all_bases": bases}
        for position, x in enumerate(self.inputs):
            given |= {f"_x{position}_base_index": bases.index(x)} if x in bases else {f"x{position}": x}
        with graph.inserting_before(anchor := max([*self.products, *self.inputs, *self.after]).next):
            call = graph.call_function(auto_functionalized_v2, (custom_op(self.body),), given)
        results = [x.meta["val"] for x in self.outputs] or [None]
        call.meta["val"] = (*results, *(_fresh(x.meta["val"]) for x in bases))

        def result(number: int) -> fx.Node:
            with graph.inserting_before(anchor):
                node = graph.call_function(operator.getitem, (call, number))
            node.meta["val"] = call.meta["val"][number]
            return node

        for number, output in enumerate(self.outputs):
            self._stand_in(result(number), output)
        for number, (base, update) in enumerate(self.written.items(), start=len(results)):
            new = result(number)
            if update.copy:
                update.copy.update_arg(1, new)
            if update in self.in_place and update.new.users:
                update.new.replace_all_uses_with(_same_view(update.new, base, new) if update.scatters else new)


def _value_readers(version: fx.Node) -> Iterator[fx.Node]:
    for x in nodes.readers(version):
        overwrites = x.target is aten.copy_.default and x.args[0] is version
        if not overwrites and not isinstance(x.meta.get("val"), torch.SymInt | int):
            yield x


def _fresh(like: Any) -> torch.Tensor:
    with like.fake_mode:
        return like.new_empty_strided(like.shape, like.stride())


def _same_view(node: fx.Node, old: fx.Node, new: fx.Node) -> fx.Node:
    """The view of `new` that the node is of `old`, or of a later version."""
    if node is old:
        return new
    base = _same_view(node.all_input_nodes[0], old, new)
    if node.target in SCATTERS:
        return base
    return inserted(max([base, *node.all_input_nodes[1:]]).next, node.target, base, *node.args[1:], **node.kwargs)


class Writes:
    """`calls` are not yet in the graph. `pointwise` has the ops that a kernel can compute."""

    def __init__(self, graph: fx.Graph, calls: Sequence[OpCall], pointwise: Container[fx.Node]) -> None:
        self.graph, self.calls, self.pointwise = graph, list(calls), pointwise
        self.home = {op: call for call in calls for op in call.computed}

    def taken(self, settings: Settings, is_flawed: Callable[[OpCall], object]) -> list[OpCall]:
        """The same calls, each with the writes that its kernels can do."""
        known = versions(self.graph)
        found = (update for copy in input_copies(self.graph) for update in _updates(copy, known))
        for update in sorted(found, key=lambda update: update.new):
            if (pair := self._extended(update, settings)) and self._is_safe(*pair) and not is_flawed(pair[1]):
                self.calls[self.calls.index(pair[0])] = call = pair[1]
                self.home |= dict.fromkeys(call.computed, call)
        return self.calls

    def _extended(self, update: Update, settings: Settings) -> tuple[OpCall, WritingCall] | None:
        """The last call from which pointwise ops lead to the value, and that call with them and the write."""
        cone, pending, calls = set[fx.Node](), [update.value], set[OpCall]()
        while pending:
            if (op := pending.pop()) in self.home:
                calls.update(x for x in [self.home[op]] if op in x.ops)
            elif op in self.pointwise and op not in cone:
                cone.add(op)
                pending += nodes.sources(op)
        if not calls:
            return None
        call = max(calls, key=self.calls.index)
        if any(self.home.get(x, call) is not call for x in update.scatters):
            return None
        ops = {*call.ops, *update.scatters}
        for op in sorted(cone):
            ops.update([op] if ops.intersection(nodes.sources(op)) else [])
        inside = {*ops, *call.computed}
        for op in sorted(cone - ops, reverse=True):
            is_own = nodes.elements(op) == nodes.elements(update.value) and inside.issuperset(nodes.readers(op))
            inside.update([op] if is_own else [])
        updates = [*call.updates, update] if isinstance(call, WritingCall) else [update]
        after = [x for own in updates for x in _value_readers(own.old) if x not in inside]
        return call, WritingCall(sorted(ops), settings, inside, updates, after)

    def _is_safe(self, old: OpCall, new: WritingCall) -> bool:
        """Whether all else that reads the old values can run before the call, and no input is another name of them."""
        if any(x.op == "output" or x.target is aten.copy_.default for x in new.after):
            return False
        if any(x not in new.written and without_copies(x) in new.written for x in new.inputs):
            return False
        # Calls are replaced from the last, and one that is not yet would keep a node that has been replaced.
        place = self.calls.index(old)
        earlier, later = self.calls[:place], self.calls[place + 1 :]
        added = {*new.inputs, *new.after} - {*old.inputs}
        if any(self.home.get(x) in later for x in added):
            return False
        if any(({*new.ops} - {*old.ops}).intersection(x.inputs) for x in earlier):
            return False
        pending, seen = list(added), set[fx.Node]()
        while pending:
            if (op := pending.pop()) in new.ops:
                return False
            if op not in seen:
                seen.add(op)
                pending += self.home[op].inputs if op in self.home else op.all_input_nodes
        return True
