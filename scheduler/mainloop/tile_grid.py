"""The grid of output tiles of one GEMM. A tile is what one cluster computes at a time."""

import math

from matweld.codegen.expr import Expr, named
from matweld.scheduler.context import Context, KernelPart


class TileGrid(KernelPart):
    """Makes the GEMM's sizes the kernel's parameters. The parts of one launch share K, so only the first `has_k`."""

    def __init__(self, context: Context, has_k: bool) -> None:
        super().__init__(context)
        code, plan, signature = self.code, self.plan, self.plan.signature
        (a, *_), (b, *_) = signature.products[0]
        self.m, self.n = context.size("M", *a.extent(0)), context.size("N", *b.extent(0))
        if signature.interleaved:
            self.n = code.from_host(code.on_host("features", self.n // 2))
        firsts = (product.a[0] for product in signature.products if has_k)
        self.depths = [context.size(x.depth_name, *x.extent(1)) for x in firsts]
        self.batch_sizes = [context.size(f"Z{axis}", a.values, 2 + axis) for axis in range(signature.batch_rank)]
        self.shape_on_host = rows, columns = plan.cluster_tiles(self.m, self.n)
        outputs = "x".join(map(str, plan.cluster_extents))
        remark = f"a {'cluster' if plan.cluster > 1 else 'CTA'} computes {outputs} outputs at a time"
        self.rows = code.let(f"{code.prefix}tile_rows", rows)
        self.columns = code.let(f"{code.prefix}tile_columns", columns, remark)
        count = math.prod(self.batch_sizes, start=self.rows * self.columns)
        self.count = code.let(f"{code.prefix}tiles", count) if plan.is_part else count

    def extent(self, side: int) -> Expr:
        """A tile's rows, or with 1 its columns."""
        whose = "a cluster's" if self.plan.multicast_ctas > 1 else "a"
        note = f"{('rows', 'columns')[side]} of {whose} tile of outputs"
        return named(f"TILE_{'MN'[side]}", self.plan.cluster_extents[side], note)

    def origin(self, m: Expr, n: Expr) -> tuple[Expr, Expr]:
        """Where this CTA starts, in a cluster that starts at this row and column."""
        code, plan, rank = self.code, self.plan, self.context.rank
        down, right = rank % plan.cluster_m * plan.tile_rows, rank // plan.cluster_m * plan.tile_columns
        return code.let("m0", m + down), code.let("n0", n + right)
