"""The operand loader of TMA: boxes into one stage, multicast to the CTAs of the cluster that need the same tile."""

from collections.abc import Callable
from dataclasses import dataclass

from matweld.codegen.expr import Expr, Function, Value, ceil_div, lift
from matweld.codegen.instructions import sync, tma
from matweld.fusion.dtypes import DataType
from matweld.scheduler.context import Context
from matweld.scheduler.order import Share, Tile
from matweld.scheduler.tiles import OperandTile


@dataclass(frozen=True)
class _Operand:
    tile: OperandTile
    ring: Expr
    stride: int
    maps: dict[int, Expr]  # by slot; a dual GEMM's weights are two
    sharers: int
    share: Expr  # which of the sharers this CTA is
    mask: Expr
    streams: bool


class TmaLoader:
    def __init__(self, context: Context, shares: list[Share]) -> None:
        """`shares` has one for each product."""
        self.context, self.code, self.plan, self.shares = context, context.code, context.plan, shares
        plan, first = self.plan, context.k_rank * self.plan.sharers
        row, column = context.rank % plan.cluster_m, context.rank // plan.cluster_m
        same_row = sum(1 << i * plan.cluster_m for i in range(plan.cluster_n)) << row + first
        same_column = (1 << plan.cluster_m) - 1 << column * plan.cluster_m + first
        self.products = [
            (
                self._operand(product, 0, plan.a_stride, plan.cluster_n, column, same_row),
                self._operand(product, 1, plan.b_stride, plan.cluster_m, row, same_column),
            )
            for product in range(len(shares))
        ]

    def _operand(self, product: int, side: int, stride: int, sharers: int, share: Expr, mask: Expr) -> _Operand:
        signature, tile = self.plan.signature, self.plan.tiles[product][side]
        box, rounds = (tile.line, tile.lines // tile.pieces(sharers)), signature.dtype is DataType.Float
        streams = self.plan.evict_weights and side != signature.swapped
        maps = {
            x: self.context.tensor_map(x, box, tile.swizzle, rounds, streams) for x in signature.sides(product)[side]
        }
        ring = self.context.shared[f"{'ab'[side]}_ring"]
        return _Operand(tile, ring, stride, maps, sharers, share, mask, streams)

    def load(self, tile: Tile, step: Expr, stage: Expr, barrier: Expr, product: int = 0) -> None:
        """For one thread. `step` counts on through the products, from the start of `product`."""
        if product == len(self.products) - 1:
            self._load_stage(product, tile, step, stage, barrier)
            return
        with self.code.when(step < self.shares[product].steps):
            self._load_stage(product, tile, step, stage, barrier)
        with self.code.otherwise():
            self.load(tile, step - self.shares[product].steps, stage, barrier, product + 1)

    def _load_stage(self, product: int, tile: Tile, step: Expr, stage: Expr, barrier: Expr) -> None:
        """Boxes past a tensor's edge are filled with zeros, and count in full."""
        barrier = self.code.let("barrier", barrier)
        k = self.code.let("k0", (self.shares[product].first + step) * self.plan.tile_k)
        size = sum(operand.tile.bytes for operand in self.products[product]) + self.plan.boxed_scale_bytes
        self.code.emit(sync.barrier_expect(barrier, size))
        for operand, first_row in zip(self.products[product], (tile.m, tile.n), strict=True):
            self._load_operand(operand, first_row, k, tile.batch, stage, barrier)

    def _load_operand(
        self, operand: _Operand, first_row: Expr, first_k: Expr, batch: tuple[Expr, ...], stage: Expr, barrier: Expr
    ) -> None:
        code, tile, sharers = self.code, operand.tile, operand.sharers
        pieces = tile.pieces(sharers)
        boxes = tile.chunks * pieces
        with code.unrolled("i", ceil_div(boxes, sharers)) as i:
            box = i * sharers + operand.share
            with code.when(box < boxes):
                row, k = tile.origin(box // pieces, box % pieces * (tile.lines // pieces))
                to, weight = operand.ring + stage * operand.stride + box * (tile.bytes // boxes), lift(0)
                if len(operand.maps) > 1:  # a warpgroup's rows come half from each weight
                    half, row = tile.rows // tile.parts, code.let("row", row)
                    weight, row = row // half % 2, row // (2 * half) * half + row % half
                for number, (slot, tensor_map) in enumerate(operand.maps.items()):
                    at = self.context.coordinates(slot, first_row + row, first_k + k, batch)
                    load = tma.load(len(at), sharers > 1, operand.streams, self.plan.tma_scope)
                    with code.when(weight.equals(number)):
                        code.emit(load(to, tensor_map, *at, barrier, *[operand.mask] * (sharers > 1)))


def describe(
    context: Context, encoding: Callable[..., Function], product: int, side: int, stage: Expr, macro: Value = 0
) -> Expr:
    """The descriptor through which the tensor cores read a stage of A or B, from one macro on."""
    plan, name = context.plan, "ab"[side]
    tile, stride = plan.tiles[product][side], (plan.a_stride, plan.b_stride)[side]
    start = context.shared[f"{name}_ring"] + stage * stride + tile.macro_offset(macro, 0) * 16
    function = f"describe_{name}" + str(product) * (len(plan.tiles) > 1)
    encode = encoding(function, tile.chunk_bytes, 8 * tile.swizzle, tile.swizzle)
    return context.code.let(f"{name}_descriptor", encode(start))
