"""Says which gathers a GEMM can do in its own loads."""

from matweld.fusion.dtypes import FLOAT_TYPES, FP4
from matweld.fusion.grouped import Gather
from matweld.fusion.partition.products import are_same
from matweld.fusion.partition.regions import GemmRegion
from matweld.fusion.space import Index, Use


def fused_gathers(region: GemmRegion) -> list[Gather]:
    """The gathers of a matrix's rows that the region takes only as an operand, as its scale, or in the epilogue."""
    space, m = region.space, region.space.factors_of("m")
    fuses: dict[Gather, bool] = {}

    def judge(use: Use, *choices: Index) -> bool:
        """`choices` are the factors along which the gathered rows may lie."""
        node = use.node
        if not isinstance(node, Gather):
            return False
        is_matrix = len(node.shape) == 2 and min(node.shape) > 1 and node.dtype is not FP4
        fuses[node] = fuses.get(node, True) and is_matrix and space.factors(use.axes[0]) in choices
        return fuses[node]

    for product in region.products:
        k = space.factors(space.whole(product.k_axis))
        for operand, rows in ((product.a, m), (product.b, space.factors_of("n"))):
            if operand.prologue:
                for use in operand.prologue.reads:
                    judge(use)
            is_gathered = not operand.prologue and judge(operand.use, rows, k)
            if (scale := operand.scale) and isinstance(scale.node, Gather):
                is_alike = is_gathered and are_same(scale.node.args[1], operand.use.node.args[1])
                judge(scale, *([m] if is_alike and space.factors(operand.use.axes[0]) == m else []))
    for use in region.epilogue.reads:
        judge(use, *([m] if use.node.dtype in FLOAT_TYPES and not use.columns else []))
    return [node for node, fused in fuses.items() if fused]
