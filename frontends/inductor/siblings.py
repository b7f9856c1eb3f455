"""Finds the calls whose products share an operand, and so may become one op with one launch."""

from collections.abc import Callable, Hashable, Iterator

import torch
from torch import fx

from matweld.frontends.aten.queries import is_tensor
from matweld.frontends.inductor import nodes
from matweld.frontends.inductor.custom_op import OpCall
from matweld.frontends.inductor.groups import MAX_DISTANCE
from matweld.fusion.partition.memory import Footprint, allowed_bytes, peak_bytes
from matweld.fusion.partition.siblings import MAX_PARTS


class Siblings:
    """`calls` are in an order of execution, and not yet in the graph."""

    def __init__(self, graph: fx.Graph, calls: list[OpCall]) -> None:
        self.calls, self.home = calls, {op: call for call in calls for op in call.ops}
        self.writes_before = nodes.counts_before(graph, nodes.is_write)
        self.products_before = nodes.counts_before(graph, lambda op: op.target in nodes.PRODUCTS)
        self.steps: dict[fx.Node, Footprint] = {}  # a call's stands at its last product
        for node in graph.nodes:
            if (call := self.home.get(node)) is None:
                self.steps[node] = _footprint([node], node.all_input_nodes)
            elif node is max(call.products):
                self.steps[node] = _footprint(call.outputs, call.inputs)
        self.most_bytes = allowed_bytes(list(self.steps.values()))

    def joined(
        self, join: Callable[[list[OpCall], list[fx.Node]], OpCall | None]
    ) -> Iterator[tuple[list[OpCall], OpCall]]:
        """Yields siblings with the call that `join` makes of them and their `cat`s, and any other call with itself."""
        waiting = list(self.calls)
        while waiting:
            family = [waiting.pop(0)]
            for call in waiting:
                if len(family) < MAX_PARTS and self._may_join(family, call):
                    family.append(call)
            if len(family) > 1 and self._fits(family) and (one := join(family, _concatenations(family))):
                waiting = [call for call in waiting if call not in family]
                self.home |= dict.fromkeys(one.ops, one)
                yield family, one
            else:
                yield family[:1], family[0]

    def _may_join(self, family: list[OpCall], call: OpCall) -> bool:
        """The op runs where the last product did, so no write may lie between, and the others must not wait long."""
        if not set.intersection(*map(_operands, (*family, call))):
            return False
        last, own = (max(x.products) for x in (family[-1], call))
        if abs(self.products_before[own] - self.products_before[last]) > MAX_DISTANCE:
            return False
        if len({self.writes_before[op] for x in (*family, call) for op in x.ops}) > 1:
            return False
        return not self._needs([call], family) and not self._needs(family, [call])

    def _fits(self, family: list[OpCall]) -> bool:
        """Whether the peak of memory stays, if these calls and all that follows from them wait for the last."""
        places = {max(call.products) for call in family}
        last, delayed = max(places), set[Hashable]()
        before, after = list[Footprint](), list[Footprint]()
        for node, step in self.steps.items():
            if node in places:
                delayed.update(step.makes)
            elif node < last and delayed.isdisjoint(step.reads):
                before.append(step)
            else:
                delayed.update(step.makes)
                after.append(step)
        one = _footprint([x for call in family for x in call.outputs], [x for call in family for x in call.inputs])
        return peak_bytes([*before, one, *after]) <= self.most_bytes

    def _needs(self, calls: list[OpCall], others: list[OpCall]) -> bool:
        """Whether an input of these calls follows from one of the others. A call waits for all its inputs."""
        wanted = {op for call in others for op in call.ops}
        # Before this no op can depend on them, not even as an output of a call.
        first = min(wanted)
        start = min(min(call.ops) for call in set(self.home.values()) if max(call.ops) >= first)
        pending, seen = [x for call in calls for x in call.inputs], set[fx.Node]()
        while pending:
            if (op := pending.pop()) in wanted:
                return True
            if op not in seen and op >= start:
                seen.add(op)
                pending += self.home[op].inputs if op in self.home else op.all_input_nodes
        return False


def _footprint(outputs: list[fx.Node], inputs: list[fx.Node]) -> Footprint:
    """Inductor may fuse its own ops, but their results count as stored."""
    made = (x for x in outputs if x.op == "call_function" and not nodes.is_view(x))
    return Footprint({x: nodes.nbytes(x) if is_tensor(x) else 0 for x in made}, list(map(nodes.source, inputs)))


def _operands(call: OpCall) -> set[tuple[int, fx.Node]]:
    """The tensors that its products read, each with its side."""
    products = (product for product in call.products if not nodes.offsets(product))
    return {(side, nodes.source(x)) for product in products for side, x in enumerate(nodes.operands(product))}


def _concatenations(family: list[OpCall]) -> list[fx.Node]:
    """The `cat`s of results that nothing else reads, which the kernel can therefore store in place."""
    outputs = {output for call in family for output in call.outputs}
    readers = dict.fromkeys(
        x for output in sorted(outputs) for x in output.users if x.target is torch.ops.aten.cat.default
    )
    return [x for x in readers if all(part in outputs and len(part.users) == 1 for part in x.all_input_nodes)]
