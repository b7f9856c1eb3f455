"""Cuts a graph into regions, each the work of one kernel, and the ops that are left over."""

import itertools
from dataclasses import dataclass, field

from matweld.fusion import formula
from matweld.fusion.dtypes import FLOAT_TYPES, FP4, HALF_TYPES, SCALED_TYPES, DataType
from matweld.fusion.ir import (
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
    Sum,
    View,
    in_order,
)
from matweld.fusion.pointwise import POINTWISE, PointwiseOp
from matweld.fusion.products import Product, Unfusable, place_product
from matweld.fusion.rewrite import users_of
from matweld.fusion.scaled import BlockScales, Quantize
from matweld.fusion.space import (
    RESULT_ROLES,
    Axes,
    Role,
    Shapes,
    Space,
    Use,
    aligned,
    arguments,
    is_transparent,
    memory_order,
    regrouped,
)
from matweld.fusion.writer import MAX_FUSED, NOTHING, Computation, Writer, obstacle

MAX_SUMMED = 4  # products in one accumulator
MAX_REDUCTIONS = 4
MAX_QUANTIZED = 2
MAX_TENSORS = 192  # of an epilogue: each may need a tensor map of 128 bytes, and a launch takes 32 KB of arguments
MAX_BATCH_AXES = 3  # a tensor map has five dimensions
REDUCIBLE: tuple[tuple[Role, ...], ...] = (("n",), ("m",), ("batch", "n"), ("batch", "m"))


@dataclass(eq=False)
class Region:
    """As itself, and as neither subclass, it has only pointwise ops."""

    space: Space
    members: dict[Node, Axes]  # the kernel's totals and the values computed from them
    outputs: list[Use] = field(default_factory=list, init=False)
    fused: list[Node] = field(default_factory=list, init=False)  # every op that the kernel computes
    epilogue: Computation = field(init=False)


@dataclass(frozen=True)
class Quantization:
    """The member `source`, whose last axis is all of N, leaves the kernel as e4m3 `values` with their `scales`."""

    source: Use
    values: Node
    scales: Node


@dataclass(eq=False)
class GemmRegion(Region):
    """The products add up in one accumulator. If `is_dual` there are two, which share A and stay apart.

    The first `scaled` products are multiplied by the scalar `scale` before the others are added. The epilogue has a
    result for each output, then for each reduction and then for each of `quantized`.
    """

    products: list[Product]
    is_dual: bool = False
    scale: Node | None = None
    scaled: int = 0
    reductions: list["ReductionRegion"] = field(default_factory=list)
    quantized: list[Quantization] = field(default_factory=list)

    @property
    def depth(self) -> int:
        """The K of one accumulator in values, where the space counts FP4's bytes."""
        stored = sum(self.space.sizes[axis] for axis in {product.k_axis for product in self.products})
        return stored * (2 if self.products[0].a.use.node.dtype is FP4 else 1)


@dataclass(eq=False)
class ReductionRegion(Region):
    """Combines the partial results that a GEMM's warps leave, and computes what follows from the total."""

    node: Reduction
    roles: tuple[Role, ...]

    @property
    def op(self) -> PointwiseOp:
        return POINTWISE[("maximum" if self.node.largest else "minimum") if isinstance(self.node, Extreme) else "add"]


@dataclass(frozen=True)
class Leftover:
    node: Node
    reason: str


def segment(graph: Graph, shapes: Shapes, tf32: bool, is_training: bool = False) -> list[Region | Leftover]:
    """The graph's work in an order of execution.

    In training a pointwise value often follows no product and has several readers, as an activation's gradient does.
    There each such value gets a region with no product, and is computed once.
    """
    max_fused = MAX_FUSED
    while True:
        steps = _Segmenter(graph, shapes, tf32, is_training, max_fused).steps()
        if all(len(x.epilogue.reads) + len(x.outputs) <= MAX_TENSORS for x in steps if isinstance(x, Region)):
            return steps
        max_fused //= 2  # which tensors a kernel moves is known only once every region is cut


def _line_up(operands: list[Use], region: Region) -> bool:
    """Whether all that come from the region are wanted where it computes them."""
    return all(region.members.get(operand.node, operand.axes) == operand.axes for operand in operands)


class _Segmenter:
    def __init__(self, graph: Graph, shapes: Shapes, tf32: bool, is_training: bool, max_fused: int) -> None:
        self.graph, self.shapes, self.tf32, self.max_fused = graph, shapes, tf32, max_fused
        self.users, self.is_training = users_of(graph), is_training
        self.regions: list[Region] = []
        self.home: dict[Node, Region] = {}
        self.reasons: dict[Node, str] = {}
        self.quantized: set[Node] = set()  # the values and scales that kernels make
        # The last region that a node depends on. A node may join only that one, so regions never form a cycle.
        self.latest: dict[Node, int] = dict.fromkeys(graph.inputs, -1)
        self.ops = graph.ops()
        self.shared = {node for node in self.ops if self._is_shared(node)} if is_training else set()
        for node in self.ops:
            self.latest[node] = max((self.latest[arg] for arg in node.args), default=-1)
            try:
                self._place(node)
            except Unfusable as reason:
                self.reasons[node] = str(reason)

    def steps(self) -> list[Region | Leftover]:
        needed, written = set(self.graph.outputs), set()
        read: set[Node] = set()  # from memory, by the steps so far and by the backward pass
        for node in self.graph.outputs if self.is_training else ():
            read.add(node)
            while is_transparent(node):
                read.add(node := node.args[0])
        steps: list[Region | Leftover] = []
        for node in sorted(self.ops, key=self._turn, reverse=True):
            region = self.home.get(node)
            if region is None and node in needed and self._is_pointwise(node):
                steps.append(region := self._pointwise(node, steps))
                needed.update(region.epilogue.inputs)
                read.update(region.epilogue.inputs)
            elif region is None and node in needed and node not in self.quantized:
                steps.append(Leftover(node, self.reasons[node]))
                needed.update(node.args if 0 not in self.shapes[node] else ())
                read.update(node.args)
            elif region is not None and region not in written:
                written.add(region)
                for member in reversed(region.members):
                    read.update(member.args if member in read and is_transparent(member) else ())
                    if member in needed and self._is_view(member, region):
                        steps.append(Leftover(member, "it is a view"))
                        needed.update(member.args)
                    elif member in needed:
                        region.outputs.insert(0, Use(member, region.members[member]))
                if isinstance(region, GemmRegion):
                    region.reductions = [reduction for reduction in region.reductions if reduction.outputs]
                    region.quantized = [x for x in region.quantized if needed & {x.values, x.scales}]
                if region.outputs or (isinstance(region, GemmRegion) and (region.reductions or region.quantized)):
                    needed.update(taken := self._write(region, read))
                    read.update(taken)
                    steps.append(region)
        return steps[::-1]

    def _turn(self, node: Node) -> tuple[int, bool, int]:
        """When it is computed."""
        return self.latest[node], node not in self.home, node.position

    def _is_shared(self, node: Node) -> bool:
        """Whether it is a product's operand and has another reader."""

        def readers(value: Node) -> list[Node | None]:
            return [
                x for user in self.users[value] for x in (readers(user) if user and is_transparent(user) else [user])
            ]

        found = readers(node) if isinstance(node, Pointwise | Cast) and self._is_pointwise(node) else []
        return len(found) > 1 and any(isinstance(reader, Matmul) for reader in found)

    def _is_pointwise(self, node: Node) -> bool:
        """Whether a region with no product may store it."""
        if isinstance(node, Arrange) and not self._is_stored(node.args[0]):
            node = node.args[0]
        is_work = isinstance(node, Pointwise | Cast) and not node.is_scalar and 0 not in self.shapes[node]
        return self.is_training and is_work and not obstacle(node)

    def _pointwise(self, node: Node, later: list[Region | Leftover]) -> Region:
        """Takes over one of the `later` steps that reads the same tensor, as the two gradients of a gate do."""

        def written(*outputs: Node) -> Region:
            space = Space(self.shapes[node], ["m"] * len(self.shapes[node]))
            region = Region(space, dict.fromkeys(outputs, tuple(map(space.whole, range(len(space.sizes))))))
            region.outputs = [Use(*member) for member in region.members.items()]
            self._write(region, set())
            return region

        own = written(node)
        for other in later:
            if type(other) is Region and other.space.sizes == own.space.sizes:
                is_ready = all(self._turn(x) < self._turn(node) for x in other.epilogue.inputs)
                if is_ready and {*other.epilogue.reads} & {*own.epilogue.reads}:
                    later.remove(other)
                    return written(node, *other.members)
        return own

    def _is_view(self, member: Node, region: Region) -> bool:
        """Whether it is its operand's memory, once that is stored in the natural layout."""
        if isinstance(member, Arrange):
            return region.space.is_run(memory_order(Use(member, region.members[member])))
        return is_transparent(member)

    def _write(self, region: Region, read: set[Node]) -> list[Node]:
        """Fills in the epilogue. Returns what the kernel takes from memory or from the host.

        A value that later steps `read` in 16 bits is rounded for the epilogue too, or `y - y.max()` would miss zero.
        """
        halves = (x for x in region.members if x.dtype in HALF_TYPES and not isinstance(x, Cast))
        rounded = {x for x in halves if x in read and len(self.users[x]) > 1}
        given: dict[Node, formula.Term] = {}
        reduced: list[Use] = []
        products, quantized = (region.products, region.quantized) if isinstance(region, GemmRegion) else ([], [])
        if isinstance(region, GemmRegion):
            reduced = [Use(arg, region.members[arg]) for other in region.reductions for arg in other.node.args]
            given = {p.node: formula.Total(i) if region.is_dual else NOTHING for i, p in enumerate(products)}
            if not region.is_dual:
                given[products[-1].node] = formula.Total()
        elif isinstance(region, ReductionRegion):
            given[region.node] = formula.Total()
        writer = Writer(region.space, self.shapes, given, region.members, self._is_stored, self.max_fused, rounded)
        region.epilogue = writer.write(region.outputs, reduced + [x.source for x in quantized])
        operands = [operand for product in products for operand in (product.a, product.b)]
        region.fused = in_order(region.epilogue.ops.union(given, *((x.values, x.scales) for x in quantized)))
        needed = [use.node for operand in operands for use in operand.uses]
        needed += [operand.scale.node for operand in operands if operand.scale]
        needed += [scalar for operand in operands if operand.prologue for scalar in operand.prologue.scalars]
        needed += [region.scale] if isinstance(region, GemmRegion) and region.scale else []
        return needed + region.epilogue.inputs

    def _is_stored(self, node: Node) -> bool:
        return node in self.home or node in self.shared or None in self.users[node]

    def _place(self, node: Node) -> None:
        region: Region
        if 0 in self.shapes[node]:
            raise Unfusable("its result is empty")
        if node.is_product and not (isinstance(node, Sum) and len(node.axes) != 1):
            space, product, axes = place_product(node, self.shapes, self._is_stored, self.tf32)
            region = GemmRegion(space, {node: axes}, [product])
        elif isinstance(node, Reduction):
            region = self._reduce(node)
        elif isinstance(node, BlockScales | Quantize):
            return self._quantize(node)
        elif reason := obstacle(node):
            raise Unfusable(reason)
        elif self.latest[node] < 0:
            raise Unfusable("no product comes before it, and none takes it as its prologue")
        else:
            self.home[node] = region = self._join(node)
            return
        self.latest[node], self.home[node] = len(self.regions), region
        self.regions.append(region)

    def _reduce(self, node: Reduction) -> ReductionRegion:
        gemm = self.home.get(node.args[0])
        if len(node.args) > 1 or not isinstance(gemm, GemmRegion):
            raise Unfusable("it reduces a value that no product's epilogue computes")
        if node.dtype not in FLOAT_TYPES:
            raise Unfusable(f"its result is {node.dtype.name}, and a kernel reduces in Float")
        if len(gemm.reductions) == MAX_REDUCTIONS:
            raise Unfusable(f"a kernel takes at most {MAX_REDUCTIONS} reductions")
        space, axes = gemm.space, gemm.members[node.args[0]]
        reduced = set(space.atoms(digit for axis in node.axes for digit in axes[axis]))
        roles = next((roles for roles in REDUCIBLE if reduced == set(space.atoms_of(*roles))), None)
        if roles is None:
            raise Unfusable("it runs neither along all of M nor along all of N")
        kept = tuple(index for axis, index in enumerate(axes) if axis not in node.axes)
        gemm.reductions.append(ReductionRegion(space.without(roles), {node: kept}, node, roles))
        return gemm.reductions[-1]

    def _quantize(self, node: Node) -> None:
        """The scales come first, and decide for the values too."""
        if isinstance(node, Quantize):
            if node not in self.quantized:
                raise Unfusable(self.reasons[node.args[1]])
            return
        (source,) = node.args
        gemm, values = self.home.get(source), next((x for x in self.users[node] if isinstance(x, Quantize)), None)
        if not isinstance(gemm, GemmRegion):
            raise Unfusable("it quantises a value that no product's epilogue computes")
        if values is None:
            raise Unfusable("the quantised values are not used, and a kernel makes scales only with them")
        if gemm.space.atoms(gemm.members[source][-1]) != gemm.space.atoms_of("n"):
            raise Unfusable("the last axis of what it quantises is not the product's N")
        if len(gemm.quantized) == MAX_QUANTIZED:
            raise Unfusable(f"a kernel takes at most {MAX_QUANTIZED} quantised outputs")
        gemm.quantized.append(Quantization(Use(source, gemm.members[source]), values, node))
        self.quantized |= {values, node}

    def _join(self, node: Node) -> Region:
        region = self.regions[self.latest[node]]
        inside = [arg for arg in node.args if self.latest[arg] == self.latest[node]]
        if any(arg not in region.members for arg in inside):
            is_part = any(isinstance(arg, Slice) for arg in inside)
            raise Unfusable(
                "it takes a slice of a kernel's result" if is_part else "it follows an op that is not fused"
            )
        if len(region.members) > self.max_fused:
            cause = "" if self.max_fused == MAX_FUSED else f", to stay within {MAX_TENSORS} tensors"
            raise Unfusable(f"a kernel takes at most {self.max_fused} ops after its product{cause}")
        use = Use(node, self._axes(node, region, region.members[inside[0]]))
        if isinstance(node, Pointwise):
            operands = arguments(use, region.space, self.shapes) or []
            if not _line_up(operands, region):
                raise Unfusable("it combines different elements of the product")
            for other in dict.fromkeys(self.home.get(arg, region) for arg in node.args):
                if other is not region and _line_up(operands, other):
                    self._merge(other, region, node)
        elif isinstance(node, Arrange) and not self._can_store(use, region.space):
            raise Unfusable("its layout parts the product's rows or its columns")
        region.members[node] = use.axes
        return region

    def _axes(self, node: Node, region: Region, first: Axes) -> Axes:
        """Where a node lies, given where its first operand from the region does."""
        shape, space = self.shapes[node], region.space
        if isinstance(node, Reshape):
            axes = regrouped(first, shape)
            if axes is None or not all(map(space.is_run, axes)) or not space.admit(itertools.chain(*axes)):
                raise Unfusable("it is no view of the product")
            return axes
        if isinstance(node, View):
            axes = tuple(() if axis is None else first[axis] for axis in node.axes)
        else:
            axes = ((),) * (len(shape) - len(first)) + first
        if any(size > 1 and not index for index, size in zip(axes, shape, strict=True)):
            source = "reduction that it needs" if isinstance(region, ReductionRegion) else "product"
            raise Unfusable(f"its result is larger than the {source}")
        return aligned(node, axes, self.shapes).axes

    def _can_store(self, arranged: Use, space: Space) -> bool:
        """Whether each of M and N stays one run in memory, and the batch a few."""
        order = space.atoms(memory_order(arranged))

        def is_together(role: Role) -> bool:
            atoms = space.atoms_of(role)
            return not atoms or order[order.index(atoms[0]) :][: len(atoms)] == atoms

        few = len(space.atoms_of("batch")) <= MAX_BATCH_AXES
        return is_together("m") and is_together("n") and (few or is_together("batch"))

    def _merge(self, earlier: Region, region: Region, node: Node) -> None:
        """Makes one kernel of two whose values meet in `node`, if they are a sum of products or a dual GEMM."""
        if not isinstance(earlier, GemmRegion) or not isinstance(region, GemmRegion):
            return
        if earlier.is_dual or region.is_dual or not self._are_alike(earlier, region):
            return
        placed = (user for member in earlier.members for user in self.users[member] if user in self.latest)
        if any(user is not node and user not in earlier.members for user in placed):
            return
        space, first, last = region.space, earlier.products[0], region.products[0]
        scales = None if first.a.use.node.dtype in SCALED_TYPES else self._scales(node, earlier, region)
        is_dual = (
            scales is None
            and len(earlier.products) == len(region.products) == 1
            and earlier.space.sizes[first.k_axis] == space.sizes[last.k_axis]
            and first.moved(last.k_axis).a.equals(last.a)
        )
        theirs = earlier.space.atoms_of(*RESULT_ROLES, *(["k"] * is_dual))  # type: ignore[arg-type]
        if (scales is None and not is_dual) or not space.admit(theirs):
            return
        if scales is None:
            region.products, region.is_dual = [first.moved(last.k_axis), last], True
        else:
            for product in earlier.products:
                axis = space.extend(earlier.space.sizes[product.k_axis], "k")
                space.cuts[axis] = earlier.space.cuts[product.k_axis]
                region.products.append(product.moved(axis))
            # The longest goes last, where the epilogue's inputs are fetched.
            region.products.sort(key=lambda product: (product.node not in scales, space.sizes[product.k_axis]))
            region.scale, region.scaled = next(iter(scales.values()), None), len(scales)
        region.members = earlier.members | region.members
        for member in earlier.members:
            self.home[member], self.latest[member] = region, self.latest[node]

    def _are_alike(self, *regions: GemmRegion) -> bool:
        def outline(region: GemmRegion) -> object:
            space = region.space
            axes = [(axis, space.sizes[axis], space.roles[axis]) for axis in space.axes_of(*RESULT_ROLES)]
            first = region.products[0]
            return axes, [(operand.use.node.dtype, operand.scale is None) for operand in (first.a, first.b)]

        return outline(regions[0]) == outline(regions[1]) and sum(len(x.members) for x in regions) <= self.max_fused

    def _scales(self, node: Node, *regions: GemmRegion) -> dict[Node, Node] | None:
        """If `node` only adds up the regions' products and other tensors: the scalar, for the products that have one.

        There may be one multiplication by a scalar, and it may not cover every product.
        """
        members = regions[0].members | regions[1].members
        products = {product.node for region in regions for product in region.products}
        if len(products) > MAX_SUMMED or any(region.reductions for region in regions):
            return None
        scales: dict[Node, Node] = {}
        stack: list[tuple[Node, Node | None]] = [(node, None)]
        factors = 0
        while stack:
            term, scale = stack.pop()
            name = term.op.name if isinstance(term, Pointwise) else None
            scalars = [arg for arg in term.args if arg.is_scalar]
            if term is not node and len(self.users[term]) > 1:
                return None
            if term in products:
                products.remove(term)
                scales |= {term: scale} if scale else {}
                continue
            if name == "mul" and scalars and not factors:
                factors, scale = 1, scalars[0]
            elif not (
                name == "add" or is_transparent(term) or (isinstance(term, Cast) and term.dtype is DataType.Float)
            ):
                return None
            stack += [(arg, scale) for arg in term.args if arg in members]
        return None if products or len(scales) == sum(len(region.products) for region in regions) else scales
