"""The operand loader of TMA: boxes into one stage, multicast to the CTAs of the cluster that need the same tile."""

from dataclasses import dataclass

from matweld.codegen.expr import Expr, ceil_div, constant, lift, named
from matweld.codegen.instructions import sync, tma
from matweld.fusion.dtypes import DataType
from matweld.scheduler.arguments import Argument
from matweld.scheduler.context import Context, KernelPart
from matweld.scheduler.memory.tensor_maps import map_coordinates, ragged_coordinates, tensor_map
from matweld.scheduler.memory.tiles import OperandTile
from matweld.scheduler.work import KRange, WorkTile


@dataclass(frozen=True)
class _Side:
    """A or B of one product."""

    tile: OperandTile
    number: int
    maps: dict[Argument, Expr]  # a dual GEMM's weights are two
    multicast_ctas: int
    share: Expr  # which of those CTAs this one is
    mask: Expr
    is_streamed: bool


class TmaLoader(KernelPart):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        plan, first = self.plan, context.k_rank * self.plan.multicast_ctas
        row, column = context.rank % plan.cluster_m, context.rank // plan.cluster_m
        same_row = sum(1 << i * plan.cluster_m for i in range(plan.cluster_n)) << row + first
        same_column = (1 << plan.cluster_m) - 1 << column * plan.cluster_m + first
        sharing = (plan.cluster_n, column, same_row), (plan.cluster_m, row, same_column)
        sides = [side for side in range(2) if side != plan.signature.gathered_side]
        self.products = [[self._side(x, side, *sharing[side]) for side in sides] for x in range(len(plan.tiles))]

    def _side(self, product: int, side: int, multicast_ctas: int, share: Expr, mask: Expr) -> _Side:
        signature, tile, name = self.plan.signature, self.plan.tiles[product][side], "ab"[side]
        box, to_tf32 = (tile.line, tile.lines // tile.pieces(multicast_ctas)), signature.dtype is DataType.Float
        operands = [operand.values for operand in signature.products[product][side]]
        is_streamed = self.plan.evict_weights and operands[0].role == "weights"
        options = dict(rounds_to_tf32=to_tf32, is_streamed=is_streamed, is_ragged=signature.has_ragged_k)
        maps = {x: tensor_map(self.context, x, box, tile.swizzle, **options) for x in operands}
        if (bits := constant(mask)) is not None:
            mask = named(f"{name.upper()}_CTAS", bits, "a bit for each CTA that a multicast reaches")
        return _Side(tile, side, maps, multicast_ctas, share, mask, is_streamed)

    def load(self, tile: WorkTile, step: Expr, stage: Expr, barrier: Expr, product: int = 0) -> None:
        """One thread loads a stage. `step` counts on through the products, from the start of `product`."""
        if product == len(self.products) - 1:
            self._load_stage(product, tile, step, stage, barrier)
            return
        steps = tile.k_ranges[product].steps
        with self.code.when(step < steps):
            self._load_stage(product, tile, step, stage, barrier)
        with self.code.otherwise():
            self.load(tile, step - steps, stage, barrier, product + 1)

    def _load_stage(self, product: int, tile: WorkTile, step: Expr, stage: Expr, barrier: Expr) -> None:
        """Boxes past a tensor's edge are filled with zeros, and count in full."""
        barrier = self.code.let("barrier", barrier)
        k = self.code.let("k0", tile.k_ranges[product].at(step, self.plan.tile_k))
        size = sum(side.tile.bytes for side in self.products[product]) + self.plan.boxed_scale_bytes
        name = f"TMA_BYTES_{product}" if len(self.products) > 1 else "TMA_BYTES"
        self.code.emit(sync.barrier_expect(barrier, named(name, size, "that land in a CTA for one step of K")))
        for side in self.products[product]:
            self._load_operand(product, side, tile, tile.k_ranges[product], k, stage, barrier)

    def _load_operand(
        self, product: int, side: _Side, work: WorkTile, k_range: KRange, first_k: Expr, stage: Expr, barrier: Expr
    ) -> None:
        code, tile, multicast_ctas, signature = self.code, side.tile, side.multicast_ctas, self.plan.signature
        first_row = work.origin[side.number] * (2 if side.number and signature.interleaved else 1)
        pieces = tile.pieces(multicast_ctas)
        boxes, masks = tile.chunks * pieces, [side.mask] if multicast_ctas > 1 else []
        name = "AB"[side.number] + (str(product) if len(self.products) > 1 else "")
        box_bytes = named(f"{name}_BOX_BYTES", tile.bytes // boxes, "that one load by TMA brings")
        with code.unrolled("i", ceil_div(boxes, multicast_ctas)) as i:
            box = i * multicast_ctas + side.share
            with code.when(box < boxes):
                row, k = tile.origin(box // pieces, box % pieces * (tile.lines // pieces))
                to, weight = self.context.stage("ab"[side.number], stage) + box * box_bytes, lift(0)
                if len(side.maps) > 1:
                    half = tile.rows // tile.parts
                    row = code.let("row", row, f"the stage takes {half} rows from each weight in turn")
                    weight, row = row // half % 2, row // (2 * half) * half + row % half
                for number, (argument, own_map) in enumerate(side.maps.items()):
                    at = map_coordinates(argument, first_row + row, first_k + k, work.batch)
                    if signature.has_ragged_k:
                        at = ragged_coordinates(at, k_range.end)
                    load = tma.load(len(at), multicast_ctas > 1, side.is_streamed, self.plan.tma_scope)
                    with code.when(weight.equals(number)):
                        code.emit(load(to, own_map, *at, barrier, *masks))
