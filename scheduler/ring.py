"""The ring of stages between the loads and the MMAs. Each stage has a `full` and an `empty` mbarrier."""

from dataclasses import dataclass

from matweld.codegen.expr import Expr, Value, Var
from matweld.codegen.instructions import sync
from matweld.codegen.primitives import in_cta
from matweld.scheduler.context import Context


@dataclass(frozen=True)
class Cursor:
    """One side's place in the ring, and the parity that it waits for."""

    stage: Var
    phase: Var


class Ring:
    def __init__(self, context: Context, writers: int) -> None:
        self.context, self.code, self.plan, self.writers = context, context.code, context.plan, writers

    def full(self, stage: Expr) -> Expr:
        return self.context.shared["full"] + stage * 8

    def empty(self, stage: Expr) -> Expr:
        return self.context.shared["empty"] + stage * 8

    def initialise(self) -> None:
        readers = 4 * self.plan.groups_per_tile * self.plan.sharers
        with self.code.unrolled("stage", self.plan.stages) as stage:
            self.code.emit(sync.barrier_init(self.full(stage), self.writers))
            self.code.emit(sync.barrier_init(self.empty(stage), readers))

    def writer(self) -> Cursor:
        """A fresh barrier passes a wait for parity 1, so the first round of loads does not wait."""
        return Cursor(self.code.variable("load_stage", 0, self.plan.stages), self.code.variable("load_phase", 1, 2))

    def reader(self) -> Cursor:
        return Cursor(self.code.variable("stage", 0, self.plan.stages), self.code.variable("phase", 0, 2))

    def advance(self, cursor: Cursor) -> None:
        self.code.assign(cursor.stage, cursor.stage + 1)
        with self.code.when(cursor.stage.equals(self.plan.stages)):
            self.code.assign(cursor.stage, 0)
            self.code.assign(cursor.phase, cursor.phase ^ 1)

    def skip(self, cursor: Cursor, steps: Value) -> None:
        ahead = self.code.let("ahead", cursor.stage + steps)
        self.code.assign(cursor.phase, cursor.phase ^ (ahead // self.plan.stages % 2))
        self.code.assign(cursor.stage, ahead % self.plan.stages)

    def wait_empty(self, cursor: Cursor) -> None:
        self.code.emit(self.context.wait(self.empty(cursor.stage), cursor.phase))

    def wait_full(self, cursor: Cursor) -> None:
        self.code.emit(self.context.wait(self.full(cursor.stage), cursor.phase))

    def release(self, stage: Expr, condition: Expr) -> None:
        """Each warp releases for itself, since wgmma's wait covers one warp, and in every CTA that may write here."""
        lane, sharers = self.context.lane, self.plan.sharers
        if sharers == 1:
            with self.code.when(condition & lane.equals(0)):
                self.code.emit(sync.barrier_arrive(self.empty(stage)))
        else:
            with self.code.when(condition & (lane < sharers)):
                barrier = in_cta(self.empty(stage), self.context.k_rank * sharers + lane)
                self.code.emit(sync.barrier_arrive_in_cluster(barrier))

    def drain(self, cursor: Cursor) -> None:
        self.code.comment("Stay until the other CTAs' last releases have landed in this CTA's barriers.")
        with self.code.loop("i", self.plan.stages):
            self.wait_empty(cursor)
            self.advance(cursor)
