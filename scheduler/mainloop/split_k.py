"""Split-K within a cluster: each CTA takes a range of K, and their accumulators meet in distributed shared memory."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from matweld.codegen.expr import Expr, Registers, Var, ceil_div, named
from matweld.codegen.instructions import memory, sync
from matweld.codegen.primitives import as_bits, as_float, choose, elect_one, in_cta
from matweld.scheduler.legality import BrokenRule
from matweld.scheduler.mainloop.tile_scheduler import TileScheduler
from matweld.scheduler.memory.tiles import Reservation, mbarriers
from matweld.scheduler.work import KRange

if TYPE_CHECKING:
    from matweld.scheduler.plan.kernel import Plan
    from matweld.scheduler.plan.mainloop import MainLoopPlan

CHUNK = 4  # accumulators that a thread moves at once


def owner_warps(plan: "Plan") -> int:
    """The most warps of one CTA that own their rows. The CTAs take turns, by warps or by groups that cooperate."""
    return plan.cooperating_warps * ceil_div(plan.warps // plan.cooperating_warps, plan.split_k)


class SplitKScheduler(TileScheduler):
    """Each warp's rows have one CTA as their owner. That warp of every other CTA sends its accumulators there, and the
    owner adds them in the order of K and runs the epilogue."""

    splits_k = has_empty_ranges = True

    @staticmethod
    def applies(plan: "MainLoopPlan") -> bool:
        return plan.split_k > 1 and not plan.signature.ragged

    @staticmethod
    def check(plan: "Plan") -> None:
        for name in ("persistent", "pingpong"):
            if plan.choices[name]:
                raise BrokenRule(f"with split_k={plan.split_k} a cluster computes one tile, so {name} must be False")

    @staticmethod
    def shared_memory(plan: "Plan") -> list[Reservation]:
        owners = owner_warps(plan)
        size = owners * (plan.split_k - 1) * _warp_bytes(plan)
        landed = mbarriers("partials_full", owners, "an mbarrier for each warp that adds those: they have landed")
        return [Reservation("partials", size, "split-K: the other CTAs' accumulators"), landed]

    def k_range(self, k: Var, prefix: str) -> KRange:
        code, rank, splits = self.code, self.context.k_rank, self.plan.split_k
        every = code.let(f"{prefix}all_steps", ceil_div(k, self.plan.tile_k))
        first = code.let(f"{prefix}first_step", every * rank // splits)
        return KRange(first, code.let(f"{prefix}steps", every * (rank + 1) // splits - first), k)

    def initialise(self) -> None:
        with self.code.unrolled("i", owner_warps(self.plan)) as i:
            self.code.emit(sync.barrier_init(self.context.shared["partials_full"] + i * 8, 1))

    def enter(self) -> Expr:
        code, context, warp = self.code, self.context, self.context.consumer_warp
        splits, unit = self.plan.split_k, self.plan.cooperating_warps
        self.owner = code.let("owner", warp // unit % splits)
        place = code.let("place", warp // unit // splits * unit + warp % unit)
        self.barrier = code.let("warp_partials_full", context.shared["partials_full"] + place * 8)
        self.landing = named(
            "PARTIALS_BYTES", (splits - 1) * _warp_bytes(self.plan), "that the other CTAs send to one warp"
        )
        first = place * self.landing + context.lane * (4 * CHUNK)
        self.partials = code.let("warp_partials", context.shared["partials"] + first)
        self.is_owner = code.let("is_owner", self.owner.equals(context.k_rank))
        return self.is_owner

    @contextmanager
    def fixup(self, accumulators: Registers) -> Iterator[None]:
        self._send(accumulators)
        with self.code.when(self.is_owner):
            self._add_up(accumulators)
            yield

    def _send(self, accumulators: Registers) -> None:
        code, context = self.code, self.context
        code.comment("Split-K: the other CTAs send their accumulators to the one that owns this warp's rows.")
        with code.when(self.owner.differs(context.k_rank)):
            rank = code.let("owner_rank", self.owner * self.plan.multicast_ctas + context.rank)
            to = code.let("to", in_cta(self._address(context.k_rank), rank))
            barrier = code.let("barrier", in_cta(self.barrier, rank))
            with code.unrolled("i", accumulators.size // CHUNK) as i:
                words = (as_bits(accumulators[i * CHUNK + j]) for j in range(CHUNK))
                code.emit(memory.store_in_cluster(128)(to + i * (32 * 4 * CHUNK), *words, barrier))

    def _add_up(self, accumulators: Registers) -> None:
        code, splits = self.code, self.plan.split_k
        code.comment("The owner adds them up, always in the order of K.")
        with code.when(elect_one()):
            code.emit(sync.barrier_expect(self.barrier, self.landing))
        code.emit(self.context.wait_for_cluster(self.barrier, 0))
        with code.unrolled("i", accumulators.size // CHUNK) as i:
            totals = code.registers("totals", "float", CHUNK)
            code.fill(totals, 0.0, "j")
            with code.unrolled("split", splits) as split:
                words = code.registers("words", "u32", CHUNK)
                with code.unrolled("j", CHUNK) as j:
                    code.assign(words[j], as_bits(accumulators[i * CHUNK + j]))
                with code.when(self.owner.differs(split)):
                    code.emit(memory.load("shared", 128)(words[0], self._address(split) + i * (32 * 4 * CHUNK)))
                with code.unrolled("j", CHUNK) as j:
                    code.assign(totals[j], totals[j] + as_float(words[j]))
            with code.unrolled("j", CHUNK) as j:
                code.assign(accumulators[i * CHUNK + j], totals[j])

    def _address(self, split: Expr) -> Expr:
        """Where a thread's first chunk from that split lies. The owner's own split has no place."""
        each = named("SPLIT_BYTES", _warp_bytes(self.plan), "of one warp's accumulators")
        return self.partials + (split - choose(split > self.owner, 1, 0)) * each


def _warp_bytes(plan: "Plan") -> int:
    return 32 * 4 * plan.accumulators
