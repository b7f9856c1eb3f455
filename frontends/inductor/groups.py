"""Asks the partitioner which ops of an Inductor graph could share each product's kernel."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field

from torch import fx

from matweld.frontends.inductor import nodes, rounding
from matweld.frontends.inductor.conversion import Conversion
from matweld.fusion import ir
from matweld.fusion.grouped import Concat
from matweld.fusion.partition.grouping import Grouping
from matweld.fusion.partition.regions import GemmRegion, ReductionRegion, Region
from matweld.fusion.rewrite import rewritten
from matweld.fusion.rounding import is_roundable

# Products that merge wait for the last of them, and keep their operands alive until then. The three data gradients of
# attention's projections lie this many products apart.
MAX_DISTANCE = 4


@dataclass(eq=False)
class Group:
    """The FX ops of one GEMM region and its reductions, in the graph's order and without views."""

    ops: list[fx.Node] = field(default_factory=list)
    products: list[fx.Node] = field(default_factory=list)
    reductions: list[fx.Node] = field(default_factory=list)  # with the ops that follow them


class Partition:
    """The partitioner's answer in terms of FX nodes. `groups` are in an order of execution."""

    def __init__(self, graph: fx.Graph, products: Collection[fx.Node]) -> None:
        self._conversion = conversion = Conversion(graph, products)
        self.pointwise, self.gathers = conversion.pointwise, conversion.gathers
        grouping = _GraphGrouping(graph, conversion.graph, products)
        unsliced: set[str] = set()
        while parted := {x.name for x in products if len(grouping.homes[x.name]) > 1} - unsliced:
            # The slices of these products make no dual GEMM, and one FX node cannot be in two kernels.
            unsliced |= parted
            grouping = _GraphGrouping(graph, conversion.graph, products, unsliced)
        self._grouping = grouping
        groups: dict[Region, Group] = defaultdict(Group)
        for op in graph.nodes:
            region = grouping.home.get(grouping.last[op.name]) if op.name in grouping.last else None
            if region is None or nodes.is_view(op):
                continue
            if isinstance(region, ReductionRegion):
                region = grouping.home[region.node.args[0]]
                groups[region].reductions.append(op)
            elif op in products:
                groups[region].products.append(op)
            groups[region].ops.append(op)
        self.groups = [groups[region] for region in grouping.regions if region in groups and groups[region].products]

    def reason(self, op: fx.Node) -> str:
        """Why an op is in no group."""
        if op in self._conversion.errors:
            return self._conversion.errors[op]
        grouping = self._grouping
        if op.name not in grouping.last or grouping.last[op.name] not in grouping.reasons:
            return "no result depends on it"
        node = grouping.last[op.name]

        def is_cause(arg: ir.Node) -> bool:
            """Whether it is an earlier part of the op, or a view on the way to it, that was refused first."""
            if arg.origin == op.name and arg.is_product:
                return arg in grouping.reasons
            is_own = arg.origin == op.name or isinstance(arg, ir.View | ir.Reshape)
            return is_own and arg in grouping.reasons and grouping.latest[arg] == grouping.latest[node] >= 0

        while not (node.is_product or isinstance(node, ir.Foreign)) and any(map(is_cause, node.args)):
            node = next(filter(is_cause, node.args))
        return grouping.reasons[node]


class _GraphGrouping(Grouping):
    """Adds what only a whole graph has: writes to its inputs, and products that lie far apart."""

    def __init__(
        self, source: fx.Graph, graph: ir.Graph, products: Collection[fx.Node], unsliced: Collection[str] = ()
    ) -> None:
        self.writes_before = {op.name: count for op, count in nodes.counts_before(source, nodes.is_write).items()}
        self.products_before = {
            op.name: count for op, count in nodes.counts_before(source, products.__contains__).items()
        }
        graph = rewritten(graph, {node: node.shape for node in graph.inputs}, unsliced)
        marked = {op.name for op in source.nodes if rounding.is_marked(op)}
        rounded = {node for node in graph.nodes if node.origin in marked and is_roundable(node)}
        super().__init__(graph, rounded, tf32=True)
        self.last = {node.origin: node for node in self.ops}  # the result of each FX op
        self.homes: dict[str, set[Region | None]] = defaultdict(set)  # of the IR products of each FX product
        for node in self.ops:
            if node.is_product:
                self.homes[node.origin].add(self.home.get(node))

    def is_stored(self, node: ir.Node) -> bool:
        """What comes before a product is the minimum cut's to choose."""
        return True

    def objection(self, node: ir.Node, region: Region) -> str | None:
        if isinstance(region, ReductionRegion):
            return None
        assert isinstance(region, GemmRegion)
        if self.writes_before[node.origin] > self.writes_before[region.products[0].node.origin]:
            return "a write in place lies between the product and it"
        return None

    def may_merge(self, earlier: GemmRegion, region: GemmRegion, node: ir.Node) -> bool:
        if node.origin == region.products[-1].node.origin and not isinstance(node, Concat):
            return False  # `earlier` makes the bias of an addmm, which the cut could not leave out
        first, last = (max(self.products_before[x.node.origin] for x in own.products) for own in (earlier, region))
        return last - first <= MAX_DISTANCE and not self.objection(node, earlier)
