"""Stream-K: the tiles of the last wave are cut along K, so that every SM has a part of one.

All those tiles are cut at the same steps. The CTAs of a wave then read the same range of K and meet in L2, which they
would not if the steps of all tiles were dealt out end to end.

The parts add up in a tree, warp by warp. At each node a warp takes a ticket. All but the last store their accumulators
to scratch memory and go on, and the last adds them in the order of K. It waits only for warps that hold a ticket, which
are running and wait for nothing, so the launch ends however few of its CTAs are resident.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from matweld.codegen.expr import Expr, ExprLike, Named, Registers, Var, ceil_div, lift, named
from matweld.codegen.instructions import counters, memory, sync
from matweld.codegen.launch import ScratchParam
from matweld.codegen.primitives import Maths, as_bits, as_float, choose, least, minimum, select, uniform, widen
from matweld.scheduler.context import FIRST_FIXUP_BARRIER, Context
from matweld.scheduler.legality import BrokenRule
from matweld.scheduler.mainloop.tile_queue import Reader
from matweld.scheduler.mainloop.tile_scheduler import TileScheduler
from matweld.scheduler.work import KRange, WorkTile

if TYPE_CHECKING:
    from matweld.scheduler.plan.kernel import Plan
    from matweld.scheduler.plan.mainloop import MainLoopPlan

MAX_WAVES = 3  # that the parts may take
STORED = named("STORED", 1 << 16, "a counter has the tickets in its low half, and the warps that have stored above")
WORDS = 4  # that a thread moves at once
BYTES_PER_CLOCK, ROUND_TRIP_CLOCKS = 40, 1200  # between an SM and L2, while all SMs are at work


class Cuts(NamedTuple):
    """The last so many `tiles` are each cut into so many `parts`."""

    tiles: Any
    parts: Any


def fan_in(plan: "Plan") -> int:
    """The parts at one node of the tree. A level costs a round trip, and each part its bytes."""
    return max(4, min(12, 768 // plan.accumulators))


def cuts(plan: "Plan", tiles: Any, steps: list[Any], let: Callable[[str, Any], Any] = lambda _, x: x) -> Cuts:
    """Takes the count of parts that ends soonest, on numbers or on expressions. `steps` has each product's.

    Every part has a step of each product. Tiles that fill more than half of the SMs may stay whole.
    """
    slots = plan.resident_clusters
    step_clocks = max(plan.tile_m * plan.tile_n * plan.k_steps // 128, plan.stage_bytes // BYTES_PER_CLOCK)
    fixup_steps = ceil_div(4 * plan.tile_m * plan.tile_n // BYTES_PER_CLOCK + ROUND_TRIP_CLOCKS, step_clocks)
    last, every = let("cut_tiles", (tiles - 1) % slots + 1), sum(steps[1:], steps[0])
    most = select(every < 2 * fixup_steps, 2, every // fixup_steps)
    for own in steps:
        most = least(most, own)
    most = let("most_parts", most)
    best, shortest = 1, select(tiles > slots // 2, every, 2**31)
    for waves in range(1, MAX_WAVES + 1):
        parts = let(f"parts_in_{waves}", least(waves * slots // last, most))
        time = let(f"steps_in_{waves}", ceil_div(last * parts, slots) * (every // parts + 2 * fixup_steps))
        best = let(f"best_of_{waves}", select(time < shortest, parts, best))
        shortest = least(time, shortest)
    return Cuts(last, best)


class StreamKScheduler(TileScheduler):
    """An item of work is a whole tile or one part. The whole tiles come first, and then the parts in the order of K."""

    loops_over_tiles = splits_k = shares_tiles = True

    @staticmethod
    def applies(plan: "MainLoopPlan") -> bool:
        return plan.stream_k and not plan.signature.ragged

    @staticmethod
    def check(plan: "Plan") -> None:
        if plan.split_k > 1:
            raise BrokenRule(f"stream_k and split_k={plan.split_k} both divide K; use stream_k=False or split_k=1")
        if plan.signature.batch_invariant:
            raise BrokenRule("stream_k cuts K by the size of M, which batch_invariant forbids; use stream_k=False")

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        code, plan = self.code, self.plan
        slots = self.cut_tiles * self.parts * (plan.cluster * self.tile_warps)
        size = choose(self.parts > 1, slots * self._slot_bytes.value, 0)
        self.scratch = code.param(ScratchParam(Var("scratch", "char*"), size)).var
        self.items = code.let("items", self.whole_tiles + self.cut_tiles * self.parts, counted_as=self.tile_count)

    @property
    def tile_warps(self) -> int:
        return self.plan.groups_per_tile * self.plan.group_warps

    def counter_count(self) -> int:
        """Each slot has one. That of the first slot is never a node's, which leaves it to the tile queue."""
        return MAX_WAVES * self.plan.resident_clusters * self.plan.cluster * self.tile_warps

    def clusters(self, tiles: Expr) -> Expr:
        code, plan = self.code, self.plan
        tiles = code.on_host("tiles", tiles)
        steps = [code.on_host(f"steps_of_{k.name}", ceil_div(k, plan.tile_k)) for k in self.depths]
        cut_tiles, parts = cuts(plan, tiles, steps, code.on_host)
        self.cut_tiles, self.parts = code.from_host(cut_tiles), code.from_host(code.on_host("parts", parts))
        self.whole_tiles = code.from_host(code.on_host("whole_tiles", tiles - cut_tiles))
        items = self.whole_tiles + self.cut_tiles * self.parts
        return minimum(items, plan.resident_clusters) if plan.persistent else super().clusters(items)

    @contextmanager
    def work_tiles(self, reader: Reader = "warp", first_turn: ExprLike = 0, turns: int = 1) -> Iterator[WorkTile]:
        code = self.code
        with self.turns("item", self.items, reader, first_turn, turns) as item:
            self.part, self.sharers, k_ranges = self._part_of(item)
            self.tile = code.let("tile", item - self.part * self.cut_tiles, counted_as=item)
            steps = code.let("part_steps", sum((k_range.steps for k_range in k_ranges), lift(0)))
            is_whole = self.sharers.equals(1)
            yield replace(self.tile_at(self.tile), k_ranges=k_ranges, steps=steps, index=item, is_whole=is_whole)

    def steps_at(self, number: Expr) -> Expr:
        return sum((k_range.steps for k_range in self._part_of(number)[2]), lift(0))

    def _part_of(self, item: Expr) -> tuple[Expr, Expr, tuple[KRange, ...]]:
        """Which part of its tile an item is, of how many, and its steps. The first parts have one step more."""
        code, k_ranges = self.code, []
        part = code.let("part", (item - minimum(item, self.whole_tiles)) // self.cut_tiles)
        sharers = code.let("sharers", choose(item < self.whole_tiles, 1, self.parts), counted_as=lift(1))
        for _, every, k, _ in self.k_ranges:
            each = code.let("each", every // sharers)
            longer = code.let("longer", every - each * sharers)
            first = code.let("first_step", part * each + minimum(part, longer), counted_as=lift(0))
            steps = code.let("own_steps", each + choose(part < longer, 1, 0), counted_as=every)
            k_ranges.append(KRange(first, steps, k))
        return part, sharers, tuple(k_ranges)

    @contextmanager
    def fixup(self, accumulators: Registers) -> Iterator[None]:
        code, plan, radix = self.code, self.plan, fan_in(self.plan)
        most, warp = MAX_WAVES * plan.resident_clusters + 1, self.context.consumer_warp % self.tile_warps
        code.comment(
            f"Stream-K: a tile's parts add up {radix} at a time, and the last warp to come carries the sum on."
        )
        node = code.variable("node", self.part, most)
        nodes = code.variable("nodes", self.sharers, most, "of this level, or 0 once another warp has the sum")
        stride = code.variable(
            "stride", self.cut_tiles * (plan.cluster * self.tile_warps), 2**32, "between their slots"
        )
        with code.loop("level", math.ceil(math.log(most, radix))), code.when(nodes > 1):
            own, tile = code.let("own", node % radix, always=True), self.tile - self.whole_tiles
            count = code.let("count", minimum(nodes - (node - own), radix))
            first = code.let(
                "first_slot", (node - own) * stride + (tile * plan.cluster + self.context.rank) * self.tile_warps
            )
            code.assign(node, node // radix)
            code.assign(nodes, ceil_div(nodes, radix))
            with code.when(count > 1):
                self._meet(accumulators, first + warp, stride, own, count, nodes)
            code.assign(stride, stride * radix)
        with code.when(code.let("has_sum", nodes > 0, counted_as=lift(True))):
            yield

    def _meet(self, accumulators: Registers, first: Expr, stride: Expr, own: Expr, count: Expr, nodes: Var) -> None:
        """The `count` warps of one node have their slots from `first` on, and the counter of the second slot."""
        code, lane, together = self.code, self.context.lane, self.plan.cooperating_warps
        place = self.context.consumer_warp % together  # warps that cooperate in the epilogue share one ticket
        is_first = lane.equals(0) & place.equals(0)
        counter = code.let("counter", self.counters + (first - place + stride) * 4)
        slots = code.let("slots", self.scratch + widen(first) * self._slot_bytes + lane * (4 * WORDS))
        ticket = code.registers("ticket", "u32", 1)[0]
        code.assign(ticket, 0)
        with code.when(is_first):
            code.emit(counters.take_ticket(ticket, counter))
        is_last = (uniform(ticket) % STORED).equals(count - 1)
        barrier = FIRST_FIXUP_BARRIER + self.context.consumer_warp // together
        if together > 1:
            code.emit(sync.named_barrier_any(ticket, barrier, 32 * together, is_last))
            is_last = uniform(ticket) > 0
        is_last = code.let("is_last", is_last)
        code.remark("the first two may swap in a sum, so only those can stay in registers")
        with code.when(is_last.equals(False) | (own > 1)), code.unrolled("i", accumulators.size // WORDS) as i:
            words = (as_bits(accumulators[i * WORDS + j]) for j in range(WORDS))
            at = slots + widen(own * stride) * self._slot_bytes + i * (32 * 4 * WORDS)
            code.emit(memory.store("global", 32 * WORDS)(at, *words))
        with code.when(is_last):
            stored = STORED * together if together > 1 else STORED
            code.emit(self.context.wait_for_count(counter, (count - 1) * stored + count))
            code.emit(sync.named_barrier_sync(barrier, 32 * together) if together > 1 else sync.sync_warp())
            code.remark("for the next launch")
            with code.when(is_first):
                code.emit(memory.store("global", 32)(counter, 0))
            self._add_up(accumulators, slots, stride, own, count)
        with code.otherwise():
            code.emit(sync.sync_warp())
            with code.when(lane.equals(0)):
                code.emit(counters.add()(counter, STORED))
            code.assign(nodes, 0)

    def _add_up(self, accumulators: Registers, slots: Expr, stride: Expr, own: Expr, count: Expr) -> None:
        """Adding -0 changes no bit. As many loads are in flight as there are registers to spare."""
        code, plan, loads = self.code, self.plan, accumulators.size // WORDS
        spare = max(2, min(16, (plan.registers - accumulators.size - 28) // WORDS))
        batch = max(size for size in range(1, spare + 1) if loads % size == 0)
        abreast = spare // batch if batch == loads else 1
        held = code.let("held", choose(own > 1, 0, 1), "the slots that need no load")
        with code.loop("other", count, held, abreast) as other, code.unrolled("b", loads // batch) as b:
            words = code.registers("words", "u32", abreast * batch * WORDS)
            with code.unrolled("next", abreast) as following:
                slot = code.let("slot", choose((other + following).equals(own) & (own < 2), 0, other + following))
                at = code.let("at", slots + widen(slot * stride) * self._slot_bytes)
                if abreast > 1:
                    with code.unrolled("i", batch * WORDS) as i:
                        code.assign(words[following * (batch * WORDS) + i], as_bits(-0.0))
                exists = other + following < count if abreast > 1 else lift(True)
                with code.when(exists), code.unrolled("i", batch) as i:
                    load = memory.load("global", 32 * WORDS)
                    code.emit(load(words[(following * batch + i) * WORDS], at + (b * batch + i) * (32 * 4 * WORDS)))
            with code.unrolled("next", abreast) as following, code.unrolled("i", batch * WORDS) as i:
                total = accumulators[b * (batch * WORDS) + i]
                so_far = Maths.select(other + following > 0, total, -0.0)  # a branch would make ptxas spill
                code.assign(total, so_far + as_float(words[following * (batch * WORDS) + i]))

    @property
    def _slot_bytes(self) -> Named:
        return named("SLOT_BYTES", 32 * 4 * self.plan.accumulators, "of one warp's accumulators in scratch memory")
