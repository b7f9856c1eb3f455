"""Where the epilogue's inputs lie in the pipeline's stages, under `pipelined_inputs`."""

from typing import TYPE_CHECKING, NamedTuple

from matweld.codegen.expr import ceil_div
from matweld.scheduler.legality import BrokenRule
from matweld.scheduler.memory.tiles import WARP_ROWS

if TYPE_CHECKING:
    from matweld.scheduler.plan.kernel import Plan


class InputCells(NamedTuple):
    """A cell is one box of an input's slab, for each warp of the tile. Cells fill the A and then the B of a stage."""

    bytes: int
    in_a: int
    per_stage: int
    per_slab: int
    per_tile: int

    @property
    def steps(self) -> int:
        return ceil_div(self.per_tile, self.per_stage)


def check_modes(plan: "Plan") -> None:
    signature = plan.signature
    needs = {
        "warp_specialized=True": not plan.warp_specialized,
        "pingpong=False, since one warpgroup's inputs would hold up the other's stages": plan.pingpong,
        "split_k=1 and stream_k=False": plan.split_k > 1 or plan.stream_k,
        "a product with no groups, gather or block scales": signature.ragged
        or signature.having("scales")
        or plan.gather_warps,
    }
    for need, is_missing in needs.items():
        if is_missing:
            raise BrokenRule(f"pipelined_inputs needs {need}; or use pipelined_inputs=False")


def input_cells(plan: "Plan") -> InputCells:
    if plan.signature.epilogue.head or any(
        not x.access.inner or x.access.is_unflattened for x in plan.pipelined_inputs
    ):
        raise BrokenRule("pipelined_inputs takes row-major matrices, in an epilogue with no heads; use False")
    if not plan.epilogue_swizzle:
        raise BrokenRule("pipelined_inputs needs an epilogue_swizzle; use 32, or pipelined_inputs=False")
    size, repeat = plan.warps * WARP_ROWS * plan.epilogue_swizzle, 8 * plan.epilogue_swizzle
    in_a, in_b = (0 if stride % repeat else stride // size for stride in (plan.a_stride, plan.b_stride))
    if not in_a + in_b:
        raise BrokenRule(
            f"pipelined_inputs moves {size} bytes at a time, which neither operand has in a stage; use a deeper"
            " cta_tile, a narrower epilogue_swizzle, or pipelined_inputs=False"
        )
    per_slab = sum(plan.staged[x].boxes for x in plan.pipelined_inputs)
    return InputCells(size, in_a, in_a + in_b, per_slab, per_slab * plan.slabs)
