"""Dynamic tile scheduling: a cluster takes its next item of work from a counter, so no SM waits for a slower one.

A cluster's first item is its own number. One producer thread of the cluster takes a ticket for each further item, and
writes it into a queue in each CTA's shared memory. Every warp role reads the same numbers from there.

The queue needs no `empty` barriers. A reader has read an item before it frees any stage of that item, and the producer
is at most a pipeline ahead, so a queue that is a little longer than the pipeline is never overrun.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Literal

from matweld.codegen.expr import Expr, ExprLike, constant, lift, named
from matweld.codegen.instructions import counters, memory, sync
from matweld.codegen.primitives import in_cta, minimum, uniform
from matweld.scheduler.context import Context, KernelPart
from matweld.scheduler.legality import BrokenRule
from matweld.scheduler.mainloop.pipeline import Arrivals, Pipeline
from matweld.scheduler.marks import Activity
from matweld.scheduler.memory.tiles import MBARRIER_BYTES, Reservation, mbarriers

if TYPE_CHECKING:
    from matweld.scheduler.plan.kernel import Plan

Reader = Literal["warp", "thread", "producer"]
MAX_QUEUE_STAGES = 16  # the queue shares a KiB with the barriers
TICKET_STEPS = 3  # before an item's last load, which hide the ticket's trip to L2


def queue_length(plan: "Plan") -> int:
    return plan.stages + 1 + plan.consumer_lag


class TileQueue(KernelPart):
    """The `count` items are dealt out to `stride` clusters, of which this is number `own`."""

    @staticmethod
    def shared_memory(plan: "Plan") -> list[Reservation]:
        if plan.stages > MAX_QUEUE_STAGES:
            raise BrokenRule(f"dynamic_tiles takes {MAX_QUEUE_STAGES} stages at most, not {plan.stages}; use False")
        length = queue_length(plan)
        return [
            mbarriers("queue_full", length, "an mbarrier for each place in the queue: its number has landed"),
            Reservation("queue", 4 * length, "the numbers of this CTA's next items of work", MBARRIER_BYTES),
        ]

    def __init__(self, context: Context, counter: Expr, own: Expr, stride: Expr) -> None:
        super().__init__(context)
        self.counter, self.own, self.stride = counter, own, stride
        self.pipeline = Pipeline(
            context, queue_length(self.plan), Arrivals(1, "the producer's thread"), None, "queue_", "the queue of work"
        )

    @contextmanager
    def items(self, name: str, count: Expr, reader: Reader, first_turn: ExprLike, turns: int) -> Iterator[Expr]:
        """Loops over this CTA's items. Under ping-pong the body passes over the other warpgroup's, with `take`."""
        code, self.count, self.reader = self.code, count, reader
        self.state, self.next = self.pipeline.consumer_state(), code.registers(f"next_{name}", "u32", 1)[0]
        first = self.own
        if constant(lift(first_turn)) != 0:
            code.assign(self.next, first)
            with code.when(lift(first_turn).equals(1)):
                self.take()
            first = code.let(f"first_{name}", self.next, counted_as=self.own + self.stride * first_turn)
        with code.loop(name, count, first, self.stride * turns, following=self.next) as item:
            yield item
            if reader == "producer":
                self._publish(self.next + self.stride)
            if reader == "producer" and self.plan.cluster == 1:
                code.assign(self.next, self.next + self.stride)
                self.pipeline.advance(self.state)
            else:
                self.take()
        if reader == "producer" and self.plan.pingpong:
            code.comment("Each warpgroup ends on a number of its own that is past the last.")
            self._publish(count)
            if self.plan.cluster > 1:
                self.take()

    def take_ticket(self, step: Expr, steps: Expr) -> None:
        """The producer calls this after each load. Each item takes one ticket, so the last one leaves a zero."""
        early = named(
            "TICKET_STEPS", TICKET_STEPS, "before a tile's last load, which hide the next ticket's trip to L2"
        )
        is_due = step.equals(steps - minimum(steps, early))
        with self.code.when(is_due & self.context.rank.equals(0)):
            self.code.emit(counters.take_ticket_and_wrap(self.next, self.counter, self.count - 1))

    def take(self) -> Expr:
        """Waits for the next number in the queue."""
        code, context, slot = self.code, self.context, self.state.stage
        wait = context.wait_for_cluster if self.plan.cluster > 1 else context.wait
        with self.marks.waiting(Activity.WAIT_TILE):
            code.emit(wait(self.pipeline.full(slot), self.state.phase))
        code.emit(memory.load("shared", 32)(self.next, self._place))
        if self.reader == "warp":
            code.emit(sync.sync_warp())
            code.assign(self.next, uniform(self.next))
        self.pipeline.advance(self.state)
        return self.next

    @property
    def _place(self) -> Expr:
        return self.context.shared["queue"] + self.state.stage * 4

    def _publish(self, number: Expr) -> None:
        code, barrier = self.code, self.pipeline.full(self.state.stage)
        if self.plan.cluster == 1:
            code.emit(memory.store("shared", 32)(self._place, number), sync.barrier_arrive(barrier))
            return
        code.emit(sync.barrier_expect(barrier, 4))
        with code.when(self.context.rank.equals(0)), code.unrolled("cta", self.plan.cluster) as cta:
            code.emit(memory.store_in_cluster(32)(in_cta(self._place, cta), number, in_cta(barrier, cta)))
