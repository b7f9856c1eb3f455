"""Chooses the ops of a group that its kernel takes: those that leave the least traffic to memory.

Taking every op would not do. The first op of a norm is a cast to fp32, which Inductor does for nothing and a kernel
would have to store. The choice is a minimum cut, and of equal ones the cut that takes the most.
"""

from collections.abc import Collection, Iterable

import networkx
from torch import fx

from matweld.frontends.aten.queries import CAST
from matweld.frontends.inductor import nodes
from matweld.frontends.inductor.groups import Group, Partition

KERNEL, REST = "kernel", "rest"
# A GEMM that gathers runs about 5% slower. Where each element meets more outputs than this, a copy costs less.
MAX_GATHERED_REUSE = 12288
ELEMENTS_PER_BYTE = 2  # a reduction's second kernel is taken to cost a byte of traffic for so many of its terms


class Cutter:
    """Cuts the groups of one graph, in order. `made` has the ops that kernels took. None takes the `barred`."""

    def __init__(self, partition: Partition, barred: Collection[fx.Node] = ()) -> None:
        self.barred = barred
        self.pointwise, self.gathers = partition.pointwise, partition.gathers
        self.home = {node: group for group in partition.groups for node in group.ops}
        self.made: set[fx.Node] = set()

    def followers(self, group: Group, refused: Collection[fx.Node]) -> list[fx.Node]:
        """The group's products, and the ops after them that pay. An edge with no capacity cannot be cut."""
        ops = group.ops
        unpaid = self._unpaid(ops, self._side(ops, group))
        flow = networkx.DiGraph([(KERNEL, product) for product in group.products])
        flow.add_node(REST)
        for op in ops:
            flow.add_edges_from((op, arg) for arg in nodes.sources(op) if arg in ops)
            # Unless all of them are taken, the value is written for its readers and read again.
            readers = [x for x in nodes.readers(op) if x in ops or self.is_inductors(x, group)]
            flow.add_edge(op, (op, "read"), capacity=nodes.nbytes(op) * (1 if self._is_stored(op, group) else 2))
            flow.add_edges_from(((op, "read"), reader if reader in ops else REST) for reader in readers)
            if op in refused or op in self.barred:
                flow.add_edge(op, REST)
            elif op in group.reductions and op not in self.pointwise:
                flow.add_edge(op, REST, capacity=nodes.elements(op.all_input_nodes[0]) // ELEMENTS_PER_BYTE)
            elif op not in group.products:
                flow.add_edge(op, REST, capacity=2 * sum(nodes.nbytes(x) for x in unpaid[op]))
        _, (taken, _) = networkx.minimum_cut(flow, KERNEL, REST)
        return [op for op in ops if op in taken]

    def feeders(self, ops: list[fx.Node], group: Group) -> set[fx.Node]:
        """The ops before these that the kernel computes too, since nothing else needs them, and its gathers."""
        found = self._side(ops, group)
        whole = [op for op in found if nodes.elements(op) >= _size(ops, group)]
        found |= {x for op in (*ops, *whole) for x in nodes.sources(op) if self._is_gathered_in_kernel(x, op)}
        for operand in _operands(ops):
            prologue = self._upstream([operand], {*ops})
            read = {x for op in prologue for x in nodes.sources(op)} - prologue
            if sum(map(nodes.nbytes, read)) < nodes.nbytes(operand):  # as in weights of int8
                found |= prologue
        return found

    def _is_gathered_in_kernel(self, x: fx.Node, reader: fx.Node) -> bool:
        """Whether `x` is a gather of rows that the reader's kernel should do, so that `x` need not be in memory.

        Each kernel that reads `x` does so, and Inductor's code gathers for itself. An epilogue gathers whole rows from
        a table that is no larger than they are, such as the experts' biases.
        """
        others = (other for other in nodes.readers(x) if other.target not in nodes.PRODUCTS)
        if x not in self.gathers or not all(map(nodes.is_generated, others)):
            return False
        source = nodes.sources(x)[0]
        is_smaller = nodes.nbytes(source) <= nodes.nbytes(x)
        if reader.target in nodes.PRODUCTS and x in _operands([reader]):
            is_in_memory = is_smaller or source in self.made or not nodes.is_generated(source)
            is_first = x is nodes.source(nodes.operands(reader)[0])
            return is_in_memory and nodes.shape(reader)[-1 if is_first else -2] <= MAX_GATHERED_REUSE
        return is_smaller and nodes.elements(x) >= nodes.elements(reader)

    def _side(self, ops: list[fx.Node], group: Group) -> set[fx.Node]:
        """The ops that make the epilogue's other inputs out of tensors that are in memory anyway."""
        operands, size = _operands(ops), _size(ops, group)
        roots = (x for op in ops for x in nodes.sources(op) if x not in operands)
        side: set[fx.Node] = set()
        finishing = {op for op in ops if op in group.reductions and op in self.pointwise}
        for_finish = self._upstream((x for op in finishing for x in nodes.sources(op)), finishing)
        for op in sorted(self._upstream(roots, {*ops}) - operands):
            is_worth = nodes.elements(op) >= size or op.target is CAST or op in for_finish
            if is_worth and not self._unpaid([op], side, ops)[op]:
                side.add(op)
        return side

    def _upstream(self, roots: Iterable[fx.Node], inside: set[fx.Node]) -> set[fx.Node]:
        return nodes.feeders(roots, inside, lambda op: op in self.pointwise and op not in self.made)

    def _unpaid(
        self, ops: list[fx.Node], side: set[fx.Node], others: Iterable[fx.Node] = ()
    ) -> dict[fx.Node, list[fx.Node]]:
        """For each op, the whole tensors that Inductor would have to store for the kernel's sake alone."""
        inside = {*ops, *side, *others}

        def is_unpaid(x: fx.Node, op: fx.Node) -> bool:
            is_computed = x not in inside and x not in self.made and nodes.is_generated(x) and not nodes.is_fill(x)
            if not is_computed or self._is_gathered_in_kernel(x, op):
                return False
            return nodes.elements(x) >= nodes.elements(op) and inside.issuperset(nodes.readers(x))

        return {op: [x for x in nodes.sources(op) if is_unpaid(x, op)] for op in ops}

    def is_inductors(self, reader: fx.Node, group: Group) -> bool:
        """Whether the reader will be in code that Inductor writes, unless this group's kernel takes it."""
        return nodes.is_generated(reader) and self.home.get(reader, group) is group

    def _is_stored(self, op: fx.Node, group: Group) -> bool:
        """Whether the op's result goes to memory whatever the cut is."""
        return not all(self.is_inductors(reader, group) for reader in nodes.readers(op))


def _size(ops: list[fx.Node], group: Group) -> int:
    """The elements of one value of the epilogue."""
    return min(nodes.elements(op) for op in ops if op not in group.reductions)


def _operands(ops: list[fx.Node]) -> set[fx.Node]:
    return {nodes.source(x) for op in ops if op.target in nodes.PRODUCTS for x in nodes.operands(op)}
