"""Finds the calls whose products share an operand, and so may become one op with one launch."""

from collections.abc import Callable, Iterator

import torch
from torch import fx

from matweld.frontends.inductor import nodes
from matweld.frontends.inductor.custom_op import OpCall
from matweld.frontends.inductor.groups import MAX_DISTANCE
from matweld.fusion.partition.siblings import MAX_PARTS


class Siblings:
    """`calls` are in an order of execution, and not yet in the graph."""

    def __init__(self, graph: fx.Graph, calls: list[OpCall]) -> None:
        self.calls, self.home = calls, {op: call for call in calls for op in call.ops}
        self.writes_before = nodes.counts_before(graph, nodes.is_write)
        self.products_before = nodes.counts_before(graph, lambda op: op.target in nodes.PRODUCTS)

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
            if len(family) > 1 and (one := join(family, _concatenations(family))):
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
