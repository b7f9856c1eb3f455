"""A ring of stages, as between the loads and the MMAs. Each stage has a `full` and an `empty` mbarrier."""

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
    """The arrivals of so many `writers` fill a stage, and those of the `readers` free it."""

    def __init__(self, context: Context, stages: int, writers: int, readers: int, prefix: str = "") -> None:
        self.context, self.code, self.plan = context, context.code, context.plan
        self.stages, self.writers, self.readers, self.prefix = stages, writers, readers, prefix

    def full(self, stage: Expr) -> Expr:
        return self.context.shared[f"{self.prefix}full"] + stage * 8

    def empty(self, stage: Expr) -> Expr:
        return self.context.shared[f"{self.prefix}empty"] + stage * 8

    def initialise(self) -> None:
        with self.code.unrolled("stage", self.stages) as stage:
            self.code.emit(sync.barrier_init(self.full(stage), self.writers))
            self.code.emit(sync.barrier_init(self.empty(stage), self.readers))

    def writer(self) -> Cursor:
        """A fresh barrier passes a wait for parity 1, so the first round of writes does not wait."""
        return self._cursor(self.prefix or "load_", 1)

    def reader(self) -> Cursor:
        return self._cursor(self.prefix, 0)

    def _cursor(self, prefix: str, phase: int) -> Cursor:
        code = self.code
        return Cursor(code.variable(f"{prefix}stage", 0, self.stages), code.variable(f"{prefix}phase", phase, 2))

    def advance(self, cursor: Cursor) -> None:
        self.code.assign(cursor.stage, cursor.stage + 1)
        with self.code.when(cursor.stage.equals(self.stages)):
            self.code.assign(cursor.stage, 0)
            self.code.assign(cursor.phase, cursor.phase ^ 1)

    def skip(self, cursor: Cursor, steps: Value) -> None:
        ahead = self.code.let("ahead", cursor.stage + steps)
        self.code.assign(cursor.phase, cursor.phase ^ (ahead // self.stages % 2))
        self.code.assign(cursor.stage, ahead % self.stages)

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

    def drain(self, cursor: Cursor, readers: str = "the other CTAs'") -> None:
        self.code.comment(f"Stay until {readers} last releases have landed in this CTA's barriers.")
        with self.code.loop("i", self.stages):
            self.wait_empty(cursor)
            self.advance(cursor)
