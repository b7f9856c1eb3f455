"""Makes one GEMM region of two: a sum of products in one accumulator, or a dual GEMM."""

from collections.abc import Container

from matweld.fusion.dtypes import HALF_TYPES, SCALED_TYPES, DataType
from matweld.fusion.ir import Cast, Node, Pointwise
from matweld.fusion.partition import epilogue_heads as heads
from matweld.fusion.partition.regions import MAX_SUMMED, GemmRegion
from matweld.fusion.space import RESULT_ROLES, is_transparent, size_of
from matweld.fusion.users import Users


def are_alike(*regions: GemmRegion) -> bool:
    """Whether two GEMMs have results of one size and operands of one kind, and neither is dual already."""

    def outline(region: GemmRegion) -> object:
        space = region.space
        axes = [(axis, space.sizes[axis], space.roles[axis]) for axis in space.axes_of(*RESULT_ROLES)]
        first = region.products[0]
        return axes, [(operand.use.node.dtype, operand.scale is None) for operand in (first.a, first.b)]

    return outline(regions[0]) == outline(regions[1]) and not any(x.is_dual for x in regions)


def merge(
    earlier: GemmRegion, region: GemmRegion, node: Node, users: Users, rounded: Container[Node], widest_head: int
) -> bool:
    """Adds to `region` the products and the members of a like one that it meets in `node`. Says whether it could."""
    space, first, last = region.space, earlier.products[0], region.products[0]
    if not first.is_cut_like(last) or (first.groups and first.groups.cut == "k"):
        return False
    scales = None if first.a.use.node.dtype in SCALED_TYPES else _scales(node, users, rounded, earlier, region)
    is_dual = (
        scales is None
        and len(earlier.products) == len(region.products) == 1
        and earlier.space.sizes[first.k_axis] == space.sizes[last.k_axis]
        and first.moved(last.k_axis).a.equals(last.a)
    )
    theirs = earlier.space.factors_of(*RESULT_ROLES, "group") + (earlier.space.factors_of("k") if is_dual else ())
    own = {size_of(x.space.head): x.space.head for x in (earlier, region) if x.space.head}
    if len(own) > 1 or any(heads.width_obstacle(width, is_dual, widest_head) for width in own):
        return False
    if (scales is None and not is_dual) or not space.admit(theirs):
        return False
    space.head = next(iter(own.values()), ())
    if scales is None:
        region.products, region.is_dual = [first.moved(last.k_axis), last], True
    else:
        for product in earlier.products:
            axis = space.extend(earlier.space.sizes[product.k_axis], "k")
            space.split_points[axis] = earlier.space.split_points[product.k_axis]
            region.products.append(product.moved(axis))
        # The longest goes last, where the epilogue's inputs are fetched.
        region.products.sort(key=lambda product: (product.node not in scales, space.sizes[product.k_axis]))
        region.scale, region.scaled = next(iter(scales.values()), None), len(scales)
    region.members = earlier.members | region.members
    return True


def _scales(node: Node, users: Users, rounded: Container[Node], *regions: GemmRegion) -> dict[Node, Node] | None:
    """The scalar of each scaled product, or None unless `node` only adds up the products and other tensors.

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
        if term is not node and (len(users[term]) > 1 or (term in rounded and term.dtype in HALF_TYPES)):
            return None
        if term in products:
            products.remove(term)
            if scale:
                scales[term] = scale
            continue
        if name == "mul" and scalars and not factors:
            factors, scale = 1, scalars[0]
        elif not (name == "add" or is_transparent(term) or (isinstance(term, Cast) and term.dtype is DataType.Float)):
            return None
        stack += [(arg, scale) for arg in term.args if arg in members]
    return None if products or len(scales) == sum(len(region.products) for region in regions) else scales
