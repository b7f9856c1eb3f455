"""The operand loader of cp.async: every thread copies 16 bytes at a time into a pipeline of the whole CTA."""

from matweld.codegen.expr import THREAD, Expr, ExprLike, named
from matweld.codegen.instructions import memory, sync
from matweld.codegen.primitives import choose
from matweld.scheduler.ampere.mma import Feed
from matweld.scheduler.context import Context, KernelPart
from matweld.scheduler.mainloop.copier import GatheredLines, TileCopier
from matweld.scheduler.marks import Activity
from matweld.scheduler.memory.global_memory import GlobalTensor
from matweld.scheduler.memory.indices import RowIndex
from matweld.scheduler.work import WorkTile


class CopyPipeline(KernelPart, Feed):
    """The copies of a step are one group. Its barrier also shows that every warp has read the stage before."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        operands = (operand for product in self.plan.signature.products for operand in product.every)
        self.tensors = {operand: GlobalTensor(context, operand.values) for operand in operands}
        self.indices = {x: RowIndex(context, x.indices, x.values, x.line_axis) for x in self.tensors if x.indices}
        self.stages = named("STAGES", self.plan.stages, "in the pipeline")
        self.copier = TileCopier(context, self.plan.threads, THREAD)

    def begin(self, product: int, tile: WorkTile) -> None:
        code, stages = self.code, self.plan.stages
        self.product, self.tile, self.k_range = product, tile, tile.k_ranges[product]
        code.comment("Fill the pipeline. A step past the end of K commits an empty group, which keeps the count.")
        with code.loop("step", self.stages) as step:
            self._load(step, step)
        self.stage = code.variable("stage", 0, stages)
        self._wait(stages - 1)

    def advance(self, step: Expr) -> None:
        code = self.code
        self._wait(self.plan.stages - 2)
        self.freed = code.let("freed", self.stage, "every warp has read it, so the next copies go there", always=True)
        code.assign(self.stage, choose(self.stage.equals(self.plan.stages - 1), 0, self.stage + 1))

    def refill(self, step: Expr) -> None:
        self._load(step + self.stages, self.freed)

    def _wait(self, pending: int) -> None:
        with self.marks.waiting(Activity.WAIT_FULL, is_bar_sync=True):
            self.code.emit(memory.wait_for_copies(pending)(), sync.sync_cta())

    def _load(self, step: Expr, stage: Expr) -> None:
        code, plan = self.code, self.plan
        with code.when(step < self.k_range.steps):
            k = code.let("k0", self.k_range.at(step, plan.tile_k))
            for side, operands in enumerate(plan.signature.products[self.product]):
                tile = plan.tiles[self.product][side]
                for weight, operand in enumerate(operands):
                    start = tile.offset(weight * tile.rows // tile.parts, 0)
                    to = self.context.stage("ab"[side], stage) + start
                    span = (self.tile.origin[side], self.tile.end[side]) if tile.k_major else (k, self.k_range.end)
                    lines = self._lines(self.indices[operand], *span) if operand.indices else None
                    self.copier.copy(self.tensors[operand], tile, self.tile, side, (k, self.k_range.end), to, lines)
        code.emit(memory.commit_copies())

    def _lines(self, index: RowIndex, first_line: Expr, end: Expr) -> GatheredLines:
        """No registers are left to hold the index, so each copy loads its own, from L1."""

        def row(first: ExprLike, own: Expr) -> Expr:
            words = index.declare(1)
            index.fetch(words, 0, first_line + first + own)
            return choose(first_line + first + own < end, index.row(words, 0), index.rows)

        return GatheredLines(row, index.rows)
