"""Lowers a GEMM region: places its outputs, and finds the axes along which its tensors form matrices."""

from dataclasses import replace

from matweld.codegen.expr import ceil_div, round_up
from matweld.codegen.launch import RAGGED_WINDOW, TensorLayout
from matweld.fusion.block_ops import BlockResult
from matweld.fusion.errors import InputError
from matweld.fusion.partition.regions import MAX_BATCH_AXES, GemmRegion
from matweld.fusion.softmax import ArgExtreme, ColumnPick, Exponentials
from matweld.fusion.space import RESULT_ROLES, Index, SubAxis, Use, aligned, size_of
from matweld.lowering.elementwise import allocate, copied, place, readable
from matweld.lowering.gathers import Gathers
from matweld.lowering.geometry import Placements, Strided, dense, runs
from matweld.lowering.heads import Heads
from matweld.lowering.options import Options
from matweld.lowering.variant import Variant
from matweld.runtime.steps import Placement
from matweld.scheduler.params import MatmulParams
from matweld.scheduler.problem import MAX_SIZE
from matweld.scheduler.search.variants import VariantSearch

MAX_PADDING = 1.25  # of M to whole tiles, if its outer part is to become a batch axis


class Gemm:
    """Adds the region's outputs to `placements`. The autotuner lowers it again `under` other params."""

    def __init__(self, region: GemmRegion, placements: Placements, options: Options) -> None:
        self.region, self.placements, self.options = region, placements, options
        space = region.space
        sizes = space.size_of("m"), space.size_of("n"), max(space.sizes[x.k_axis] for x in region.products)
        if max(sizes) > MAX_SIZE:
            raise InputError(f"M, N, K = {', '.join(map(str, sizes))}, and the limit for each is {MAX_SIZE:,}")
        self.gathers, self.groups = Gathers(region, placements, options), region.products[0].groups
        self.cut = self.groups and self.groups.cut  # what a grouped product's offsets cut
        if self.groups and self.cut_size > RAGGED_WINDOW:
            raise InputError(f"the offsets cut an axis of {self.cut_size:,}, and the limit is {RAGGED_WINDOW:,}")
        self.before = self.gathers.steps
        self.outputs = allocate(region, placements)
        self.writes = [Strided.of(use, space, placements) for use in region.outputs]
        reads = readable(region.epilogue, space, self.gathers.placements, self.before)
        self.heads = Heads(region, reads, self.writes, self.gathers.placements, options)
        self.m, self.n, *self.batch = modes = self._modes(self.heads.reads)
        self.reads = self.heads.reads
        for i, read in enumerate(self.reads):
            if not self.heads.can_read(i, modes):
                order = [mode for mode in (*self.batch, self.m, self.heads.columns(i)) if read.varies(mode)]
                self.reads[i] = copied(read, order, "its strides do not form a matrix", self.before)
        self.block_results = {node: self._block_result(x.source, node) for x in region.block_ops for node in x.results}
        self.picks = [self._pick(node) for node in region.picks]
        self.exponentials = {x: self._exponentials(x.exponentials) for x in region.reductions if x.exponentials}

    def under(self, params: MatmulParams) -> "Gemm":
        return Gemm(self.region, self.placements, replace(self.options, params=params))

    def variant(self, swapped: bool, fused: bool, why_apart: str) -> Variant:
        return Variant(self, swapped, fused, why_apart)

    def search(self) -> VariantSearch[Variant]:
        region, options = self.region, self.options
        first, is_single = region.products[0], region.is_dual or len(region.products) == 1
        may_fuse = is_single and not self.gathers.is_in_operand and self.cut != "k"
        sums_rows = any(x.op.name == "add" and "n" in x.roles for x in region.reductions)
        runs_along_n = bool(region.picks) or any(
            x.is_softmax or isinstance(x.node, ArgExtreme) for x in region.reductions
        )
        return VariantSearch(
            self.variant,
            options.params,
            options.target,
            self.mean_group[1] if self.cut == "m" else size_of(self.m),
            has_prologue=any(x.a.prologue or x.b.prologue for x in region.products),
            fusable=(bool(first.a.prologue), bool(first.b.prologue)) if may_fuse else (False, False),
            batch_invariant=options.batch_invariant,
            keeps_sides=runs_along_n or self.heads.are_used or (options.batch_invariant and sums_rows),
        )

    @property
    def mean_group(self) -> tuple[int, int]:
        """How many groups the heuristic plans for, and their size. Few rows leave most groups empty."""
        assert self.groups is not None
        count, size = self.region.space.sizes[self.groups.axis], self.cut_size
        if self.cut == "m":
            count = min(count, 1 << (size - 1).bit_length())
        return count, ceil_div(size, count)

    @property
    def cut_size(self) -> int:
        """The rows or the K that a grouped product's offsets cut."""
        return self.region.space.size_of("m") if self.cut == "m" else self.region.depth

    def _block_result(self, source: Use, node: BlockResult) -> tuple[Strided, Index]:
        """Allocates it, and gives its columns too. One with blocks has M contiguous, as a GEMM loads scales best."""
        space, block = self.region.space, node.result.block
        axes, columns, order = tuple(map(space.factors, source.axes)), self.n, space.factors_of(*RESULT_ROLES)
        if block > 1:
            columns = (SubAxis(-1, 1, ceil_div(size_of(self.n), block)),)
            order = *columns, *space.factors_of("batch", "m")
        self.outputs.append(place(node, (*axes[:-1], columns), order, self.placements))
        return Strided(node.name, node, dense(order)), columns

    def _pick(self, node: ColumnPick) -> tuple[Strided, Strided]:
        """Gives its index, and allocates its result."""
        space, rows = self.region.space, self.region.members[node.args[0]][:-1]
        index = Strided.of(aligned(node.args[1], rows), space, self.placements)
        if not index.fits([self.m, *self.batch]):
            index = copied(index, [*self.batch, self.m], "its strides do not form a vector", self.before)
        order = space.factors_of("batch", "m")
        self.outputs.append(place(node, tuple(map(space.factors, rows)), order, self.placements))
        return index, Strided(node.name, node, dense(order))

    def _exponentials(self, node: Exponentials) -> Strided:
        space, pitch = self.region.space, node.shape[1]
        self.placements[node] = Placement(node, TensorLayout(node.dtype, node.shape, (pitch, 1)))
        self.outputs.append(self.placements[node])
        return Strided(node.name, node, dense(space.factors_of("m"), pitch) | dense(self.n))

    def _modes(self, reads: list[Strided]) -> list[Index]:
        """The factors of M, of N and of each batch axis, chosen so that few tensors need a copy."""
        space = self.region.space
        batch, m, n = (space.factors_of(role) for role in RESULT_ROLES)
        if self.cut == "m":
            return [m, n, space.factors_of("group")]
        operands = (x for product in self.region.products for x in (product.a, product.b))
        uses = (use for x in operands for use in (*x.uses, x.scale) if use and 0 not in use.node.shape)
        every = [*self.writes, *reads, *(Strided.of(use, space, self.gathers.placements) for use in uses)]
        *outer, inner = runs(m, [x for x in every if not self.heads.unflattens_rows(x)]) or [()]
        axes = runs(batch, every)
        may_split = len(axes + outer) <= MAX_BATCH_AXES and not self.groups and not self.gathers.fused
        may_split &= not any(x.exponentials for x in self.region.reductions)
        if may_split and round_up(size_of(inner), 128) <= MAX_PADDING * size_of(inner):
            return [inner, n, *axes, *outer]
        return [m, n, *(axes if len(axes) <= MAX_BATCH_AXES else runs(batch, self.writes))]
