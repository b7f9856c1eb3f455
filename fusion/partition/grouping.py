"""Decides which region each op of a graph joins, and which regions merge."""

import contextlib
import itertools
import math

from matweld.fusion.block_ops import BlockResult
from matweld.fusion.dtypes import FLOAT_TYPES, KERNEL_TYPES
from matweld.fusion.grouped import Concat, Gather
from matweld.fusion.heads import Choose, Shuffle
from matweld.fusion.ir import (
    Accumulate,
    Arrange,
    Cast,
    Extreme,
    Graph,
    Matmul,
    Node,
    Pointwise,
    Reduction,
    Reshape,
    Slice,
    Stored,
    Sum,
    View,
    viewed,
)
from matweld.fusion.partition import epilogue_heads as heads
from matweld.fusion.partition.merging import are_alike, merge
from matweld.fusion.partition.products import Unfusable, place_product
from matweld.fusion.partition.regions import (
    MAX_TENSORS,
    FusedBlockOp,
    GemmRegion,
    ReductionRegion,
    Region,
)
from matweld.fusion.partition.writer import MAX_FUSED, obstacle
from matweld.fusion.softmax import ArgExtreme, ColumnPick, Exponentials, ExpSum
from matweld.fusion.space import (
    Axes,
    Index,
    Role,
    Space,
    SubAxis,
    Use,
    aligned,
    arguments,
    memory_order,
    regrouped,
    size_of,
)
from matweld.fusion.users import followers, readers, users_of

MAX_REDUCTIONS = 4
MAX_BLOCK_OPS = 2
MAX_TOTALLED = 1 << 20  # elements that one CTA reduces
REDUCIBLE: tuple[tuple[Role, ...], ...] = (("n",), ("m",), ("batch", "n"), ("batch", "m"))


def _line_up(operands: list[Use], region: Region) -> bool:
    """Whether each operand that the region computes is needed at the index where the region computes it."""
    return all(region.members.get(operand.node, operand.axes) == operand.axes for operand in operands)


class Grouping:
    """Places a graph's ops. Each gets a region as its `home`, is among the `side_results`, or has one of `reasons`."""

    def __init__(
        self,
        graph: Graph,
        rounded: set[Node],
        tf32: bool,
        is_training: bool = False,
        max_fused: int = MAX_FUSED,
        swaps: bool = False,
        widest_head: int = heads.WIDEST_HEAD,
    ) -> None:
        self.widest_head = 0 if swaps else widest_head
        self.graph, self.tf32, self.max_fused, self.swaps = graph, tf32, max_fused, swaps
        # Around a loss, as in training, pointwise values that follow no product get kernels too.
        self.has_loss = any(isinstance(node, ExpSum | ColumnPick) for node in graph.nodes)
        self.users, self.is_training = users_of(graph), is_training or self.has_loss
        self.regions: list[Region] = []
        self.home: dict[Node, Region] = {}
        self.reasons: dict[Node, str] = {}
        self.side_results: set[Node] = set()  # the picks and the results of block ops that kernels compute
        # The last region that a node depends on. A node may join only that one, so regions never form a cycle.
        self.latest: dict[Node, int] = dict.fromkeys(graph.inputs, -1)
        self.ops, self.rounded = graph.ops(), rounded
        self.shared = {node for node in self.ops if self._is_shared(node)} if self.is_training else set()
        for node in self.ops:
            self.latest[node] = max((self.latest[arg] for arg in node.args), default=-1)
            try:
                self._place(node)
            except Unfusable as reason:
                self.reasons[node] = str(reason)

    def _is_shared(self, node: Node) -> bool:
        """Whether the node is a product's operand and has another reader."""
        if not isinstance(node, Pointwise | Cast) or not self.is_pointwise(node):
            return False
        found = list(readers(node, self.users))
        return len(found) > 1 and any(isinstance(reader, Matmul) for reader in found)

    def is_pointwise(self, node: Node) -> bool:
        """Whether a region with no product may store the node."""
        if isinstance(node, Arrange) and not self.is_stored(node.args[0]):
            node = node.args[0]
        is_work = isinstance(node, Pointwise | Cast) and not node.is_scalar and 0 not in node.shape
        return self.is_training and is_work and not obstacle(node)

    def is_stored(self, node: Node) -> bool:
        return node in self.home or node in self.shared or None in self.users[node] or isinstance(node, Stored)

    def objection(self, node: Node, region: Region) -> str | None:
        """A subclass's reason to keep an op out of a region whose kernel could compute it."""
        return None

    def may_merge(self, earlier: GemmRegion, region: GemmRegion, node: Node) -> bool:
        """Whether a subclass lets two regions that meet in `node` become one kernel."""
        return True

    def as_combine(self, node: Node) -> Region | None:
        """A subclass's region for a sum of gathered rows."""
        return None

    def _place(self, node: Node) -> None:
        if 0 in node.shape:
            raise Unfusable("its result is empty")
        if combine := self.as_combine(node):
            self._open(combine, node)
        elif self._works_on_heads(node):
            self.home[node] = self._join(node)
        elif node.is_product and not (isinstance(node, Sum) and len(node.axes) != 1):
            space, product, axes = place_product(node, self.is_stored, self.tf32, self.rounded)
            self._open(GemmRegion(space, {node: axes}, [product]), node)
        elif isinstance(node, ExpSum | Exponentials):
            self.home[node] = self._join_softmax(node)
        elif isinstance(node, ColumnPick):
            self._pick(node)
        elif isinstance(node, Reduction):
            self._open(self._reduce(node), node)
        elif isinstance(node, BlockResult):
            self._fuse_block_op(node)
        elif isinstance(node, Concat):
            self.home[node] = self._concatenate(node)
        elif isinstance(node, Gather):
            raise Unfusable("a kernel gathers only rows of a matrix that no other step needs, or those of a combine")
        elif node.is_helper:
            raise Unfusable("it prepares a small tensor that a kernel reads")
        elif reason := obstacle(node):
            raise Unfusable(reason)
        elif self.latest[node] < 0:
            raise Unfusable("no product comes before it, and none takes it as its prologue")
        else:
            self.home[node] = self._join(node)

    def _open(self, region: Region, node: Node) -> None:
        """Adds a region that begins with the node."""
        self.latest[node], self.home[node] = len(self.regions), region
        self.regions.append(region)

    def _gemm_of(self, node: Node, per_head: bool = False) -> GemmRegion | None:
        """The GEMM whose epilogue computes the node: for each element, or with `per_head` also for each head."""
        region = self.home.get(node)
        if not isinstance(region, GemmRegion) or node not in region.members:
            return None
        return region if per_head or not self._is_per_head(node, region) else None

    def _is_per_head(self, member: Node, region: Region) -> bool:
        return heads.is_per_head(Use(member, region.members[member]).sub_axes, region.space)

    def _works_on_heads(self, node: Node) -> bool:
        """Whether the node moves or sums values along the last axis of what a GEMM's epilogue computes."""
        if not isinstance(node, Shuffle | Choose | Sum) or node.dtype not in KERNEL_TYPES:
            return False
        source = max(node.args, key=self.latest.__getitem__)
        if not (gemm := self._gemm_of(source, per_head=isinstance(node, Choose))):
            return False
        if not isinstance(node, Sum):
            return True
        if node.dtype not in FLOAT_TYPES or node.axes != (len(source.shape) - 1,) or node.shape != source.shape[:-1]:
            return False
        space, n = gemm.space, gemm.space.factors_of("n")
        summed = space.factors(gemm.members[source][-1])
        if summed != n:
            return bool(summed) and n[-len(summed) :] == summed
        return heads.is_lone_head(node, self.users) and not heads.head_obstacle(node, summed, gemm, self.widest_head)

    def _concatenate(self, node: Concat) -> GemmRegion:
        """Has one kernel store each part in its place. The parts of two products make those a dual GEMM."""
        if not node.has_equal_parts:
            raise Unfusable("its parts differ in size")
        gemms = [gemm for part in node.args if (gemm := self._gemm_of(part))]
        if len(gemms) < len(node.args) or len(set(gemms)) > 2:
            raise Unfusable("its parts are not values that one product's epilogue computes")
        places = {gemm.members[part] for gemm, part in zip(gemms, node.args, strict=True)}
        region = max(gemms, key=self.regions.index)
        if len(places) > 1:
            raise Unfusable("its parts are different elements of the product")
        (axes,), space = places, region.space
        inner = node.axis + node.interleaved
        outside, inside = (space.factors(itertools.chain(*own)) for own in (axes[:inner], axes[inner:]))
        if not self._can_store((*outside, SubAxis(-1, 1, len(node.args)), *inside), space):
            raise Unfusable("its layout parts the product's rows or its columns")
        if reason := self.objection(node, region):
            raise Unfusable(reason)
        for other in set(gemms) - {region}:
            self._merge(other, region, node)
        if not all(part in region.members for part in node.args):
            raise Unfusable("its parts come from two products that make no dual GEMM")
        region.concats.append(node)
        return region

    def _reduce(self, node: Reduction) -> ReductionRegion:
        gemm = self._gemm_of(node.args[0])
        is_arg, is_total = isinstance(node, ArgExtreme), len(node.args) == 1 and not node.shape
        is_small = node.args[0].dtype in FLOAT_TYPES and 0 < math.prod(node.args[0].shape) <= MAX_TOTALLED
        if self.has_loss and is_total and is_small and not gemm and not is_arg and node.dtype in FLOAT_TYPES:
            return ReductionRegion(Space((), ()), {node: ()}, node, ())
        if not gemm and self._gemm_of(node.args[0], per_head=True):
            raise Unfusable("it reduces a value that the epilogue has once for each head")
        if len(node.args) > 1 or not gemm:
            raise Unfusable("it reduces a value that no product's epilogue computes")
        if node.dtype not in FLOAT_TYPES and not is_arg:
            raise Unfusable(f"its result is {node.dtype.name}, and a kernel reduces in Float")
        if len(gemm.reductions) == MAX_REDUCTIONS:
            raise Unfusable(f"a kernel takes at most {MAX_REDUCTIONS} reductions")
        if reason := self.objection(node, gemm):
            raise Unfusable(reason)
        if is_arg:
            self._require_columns(node, gemm, node.axes[0])
        space, axes = gemm.space, gemm.members[node.args[0]]
        reduced = set(space.factors(sub_axis for axis in node.axes for sub_axis in axes[axis]))
        roles = next((roles for roles in REDUCIBLE if reduced == set(space.factors_of(*roles))), None)
        if roles is None:
            raise Unfusable("it runs neither along all of M nor along all of N")
        if "m" in roles and space.axes_of("group"):
            raise Unfusable("it runs along the rows of a grouped product, whose tiles are known only on the device")
        kept = tuple(index for axis, index in enumerate(axes) if axis not in node.axes)
        gemm.reductions.append(ReductionRegion(space.without(roles), {node: kept}, node, roles))
        return gemm.reductions[-1]

    def _require_columns(self, node: Node, gemm: GemmRegion, axis: int = -1) -> None:
        """The node must run along the product's N with this axis of its first operand."""
        if gemm.space.factors(gemm.members[node.args[0]][axis]) != gemm.space.factors_of("n"):
            raise Unfusable("it does not run along the product's N")
        if self.swaps:
            raise Unfusable("it runs along N, and swap_ab=True puts that along the kernel's M")

    def _join_softmax(self, node: ExpSum | Exponentials) -> ReductionRegion:
        """Makes an online softmax of the maximum that the node is relative to."""
        logits, maximum, *others = node.args
        gemm, region = self._gemm_of(logits), self.home.get(maximum)
        if not gemm or not isinstance(region, ReductionRegion) or region.node is not maximum:
            raise Unfusable("it takes a value that no product's epilogue computes, or a maximum that is not fused")
        assert isinstance(maximum, Extreme) and maximum.largest and maximum.args == (logits,)
        self._require_columns(node, gemm)
        uses = [aligned(x, gemm.members[logits]) for x in others[:1]]
        is_late = any(x not in gemm.members and self.latest[x] >= self.latest[logits] for x in others)
        if is_late or not _line_up(uses, gemm):
            raise Unfusable("it takes a value that the product's epilogue does not have")
        if isinstance(node, ExpSum):
            region.sums.append(node)
            region.members[node] = region.members[maximum]
        elif region.exponentials or gemm.space.factors_of("batch", "group"):
            raise Unfusable("a kernel stores the exponentials of one matrix, once")
        else:
            region.exponentials = node
        return region

    def _pick(self, node: ColumnPick) -> None:
        source, index = node.args
        if not (gemm := self._gemm_of(source)):
            raise Unfusable("it picks from a value that no product's epilogue computes")
        self._require_columns(node, gemm)
        if self.latest[index] >= self.latest[source]:
            raise Unfusable("its index is not known before the product")
        if len(gemm.picks) == MAX_REDUCTIONS:
            raise Unfusable(f"a kernel takes at most {MAX_REDUCTIONS} picks")
        gemm.picks.append(node)
        self.side_results.add(node)

    def _fuse_block_op(self, node: BlockResult) -> None:
        """Puts a block op into the epilogue that computes its operand. Its first result decides for the others."""
        if len(node.args) > 1:
            if node not in self.side_results:
                raise Unfusable(self.reasons[node.args[1]])
            return
        (source,), name = node.args, node.op.name
        later = (x for x in self.users[node] if isinstance(x, BlockResult) and x.args[1:2] == (node,))
        gemm, results = self._gemm_of(source), (node, *later)
        if not gemm:
            raise Unfusable(f"{name} takes a value that no product's epilogue computes")
        if len(results) < len(node.op.results):
            raise Unfusable(f"a result of {name} is not used, and a kernel makes all of them or none")
        if gemm.space.factors(gemm.members[source][-1]) != gemm.space.factors_of("n"):
            raise Unfusable(f"the last axis of what {name} takes is not the product's N")
        if len(gemm.block_ops) == MAX_BLOCK_OPS:
            raise Unfusable(f"a kernel takes at most {MAX_BLOCK_OPS} ops such as {name}")
        columns = math.lcm(size_of(gemm.space.head), *(x.result.block for x in results))
        if gemm.space.head and (reason := heads.width_obstacle(columns, gemm.is_dual, self.widest_head)):
            raise Unfusable(reason)
        gemm.block_ops.append(FusedBlockOp(Use(source, gemm.members[source]), results))
        self.side_results.update(results)

    def _join(self, node: Node) -> Region:
        region = self.regions[self.latest[node]]
        inside = [arg for arg in node.args if self.latest[arg] == self.latest[node]]
        if any(isinstance(arg, ArgExtreme) for arg in inside):
            raise Unfusable("it takes positions, and a kernel computes in Float")
        if any(arg not in region.members for arg in inside):
            is_part = any(isinstance(arg, Slice) for arg in inside)
            raise Unfusable(
                "it takes a slice of a kernel's result" if is_part else "it follows an op that is not fused"
            )
        if len(region.members) > self.max_fused:
            cause = "" if self.max_fused == MAX_FUSED else f", to stay within {MAX_TENSORS} tensors"
            raise Unfusable(f"a kernel takes at most {self.max_fused} ops after its product{cause}")
        first = region.members[min(inside, key=lambda arg: self._is_per_head(arg, region))]
        use = Use(node, first[:-1] if isinstance(node, Sum) else self._axes(node, region, first))
        if reason := self.objection(node, region):
            raise Unfusable(reason)
        if isinstance(node, Shuffle | Choose | Sum):
            self._take_head(node, region, first if isinstance(node, Sum) else use.axes)
        elif isinstance(node, Pointwise):
            if self._waits_for_shuffle(node, region):
                raise Unfusable("all that takes it follows a move within heads, which the epilogue cannot do")
            operands = arguments(use, region.space) or []
            if not _line_up(operands, region):
                raise Unfusable("it combines different elements of the product")
            others = () if isinstance(node, Accumulate) else (self.home.get(arg, region) for arg in node.args)
            for other in dict.fromkeys(others):
                if other is not region and _line_up(operands, other):
                    self._merge(other, region, node)
        elif isinstance(node, Arrange) and not self._can_store(region.space.factors(memory_order(use)), region.space):
            raise Unfusable("its layout parts the product's rows or its columns")
        region.members[node] = use.axes
        if isinstance(node, Pointwise) and any(isinstance(viewed(arg), Shuffle | Choose) for arg in node.args):
            with contextlib.suppress(Unfusable):  # without a head, the kernel reads that operand from memory
                self._take_head(node, region, use.axes)
        return region

    def _waits_for_shuffle(self, node: Node, region: Region) -> bool:
        """Whether the op is half of a rotation that runs apart. The kernel would store it beside its operand."""
        shuffles = (x for arg in node.args if arg in region.members for x in self.users[arg] if isinstance(x, Shuffle))
        return isinstance(region, GemmRegion) and any(
            heads.head_obstacle(x, region.members[x.args[0]][-1], region, self.widest_head)
            and followers(x, self.users, heads.keeps_column).issuperset(self.users[node])
            for x in shuffles
        )

    def _take_head(self, node: Node, region: Region, axes: Axes) -> None:
        """Makes the last of `axes`, along which the node's operands lie, the head of the region."""
        if not isinstance(region, GemmRegion) or not axes:
            raise Unfusable("it takes no value that a product's epilogue computes")
        if reason := heads.head_obstacle(node, axes[-1], region, self.widest_head):
            if not isinstance(node, Pointwise):
                region.left_heads[node] = reason
            raise Unfusable(reason)
        if not _line_up([aligned(arg, axes) for arg in node.args], region):
            raise Unfusable("it combines different elements of the product")
        region.space.head = axes[-1]

    def _axes(self, node: Node, region: Region, first: Axes) -> Axes:
        """Where a node lies, given where its first operand from the region does."""
        shape, space = node.shape, region.space
        if isinstance(node, Shuffle):
            return first
        if isinstance(node, Reshape):
            axes = regrouped(first, shape)
            if axes is None or not all(map(space.is_run, axes)) or not space.admit(itertools.chain(*axes)):
                raise Unfusable("it is no view of the product")
            return axes
        if isinstance(node, View):
            axes = tuple(() if axis is None else first[axis] for axis in node.axes)
        else:
            axes = ((),) * (len(shape) - len(first)) + first
        is_per_head = heads.is_per_head(tuple(itertools.chain(*axes)), space)
        if is_per_head and axes and not axes[-1] and shape[-1] == size_of(space.head):
            axes = (*axes[:-1], space.head)  # a head's value goes to all its columns
        if any(size > 1 and not index for index, size in zip(axes, shape, strict=True)):
            source = "reduction that it needs" if isinstance(region, ReductionRegion) else "product"
            raise Unfusable(f"its result is larger than the {source}")
        return aligned(node, axes).axes

    def _can_store(self, order: Index, space: Space) -> bool:
        return heads.can_store(order, space, takes_heads=not self.swaps)

    def _merge(self, earlier: Region, region: Region, node: Node) -> None:
        """Makes one kernel of two whose values meet in `node`, if they are a sum of products or a dual GEMM."""
        if not isinstance(earlier, GemmRegion) or not isinstance(region, GemmRegion):
            return
        if not are_alike(earlier, region) or len(earlier.members) + len(region.members) > self.max_fused:
            return
        placed = (user for member in earlier.members for user in self.users[member] if user in self.latest)
        if any(user is not node and user not in earlier.members for user in placed):
            return
        if not self.may_merge(earlier, region, node):
            return
        if not merge(earlier, region, node, self.users, self.rounded, self.widest_head):
            return
        for member in earlier.members:
            self.home[member], self.latest[member] = region, self.latest[node]
