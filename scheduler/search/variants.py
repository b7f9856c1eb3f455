"""Chooses among the variants of one GEMM: whether A and B swap, and whether a prologue runs in the main loop.

Schedules are made for buckets of M, so that a changing batch size meets few kernels.
"""

import bisect
import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from matweld.codegen.expr import round_up
from matweld.codegen.target import Target
from matweld.fusion.errors import ScheduleError
from matweld.scheduler.families import family_of
from matweld.scheduler.params import MatmulParams
from matweld.scheduler.plan.kernel import Plan
from matweld.scheduler.problem import SMALL_M, Problem
from matweld.scheduler.search import cost, rules
from matweld.scheduler.search.candidates import CostedSchedule
from matweld.scheduler.search.rules import RuledSchedule
from matweld.scheduler.search.schedule import Schedule, select_schedule

M_BUCKETS = (16, 32, 64, 128, 192, 256, 384, 512, 640, 768, 1024, 1536, 2048, 3072, 4096)
FEW_BUCKETS = (128, 1024, 4096)
MAX_SWAPPED_M = 512  # above this a swap gains nothing, unless it brings the weights' prologue into the main loop
CLOSE_M = 128  # up to this M, a bucket's own kernel is taken without asking its neighbours
DEEP_K = 16384  # from here, K is likely the number of tokens
ROUND_WIDTH = 64
PASS_MICROSECONDS = 2.0  # of a copy or a prologue's kernel, before it moves anything
APART_MARGIN = 1.1  # a prologue leaves the main loop only for a clear gain, since it then needs a buffer
LARGE_BUFFER_MARGIN = 1.25  # in its place, for a buffer of the product's size or more
# The params that a shortlist varies in its first tiling, in its second and in its third.
VARIED = (
    ("cluster", "tile_k", "persistent", "smem_epilogue", "tile_group", "stages", "evict_outputs", "pipelined_inputs"),
    ("cluster", "tile_k"),
    ("cluster",),
)
ONE_PROLOGUE = "the main loop takes the prologue of one operand, and none in a sum of products"


class LoweredVariant(Protocol):
    """What lowering says of one variant: its problem, and the passes over memory that must run before its kernel."""

    problem: Problem
    passes: int
    moved_bytes: int
    buffered_elements: int  # of operands that a prologue's own kernel writes


V = TypeVar("V", bound=LoweredVariant)


def _is_batch_size(problem: Problem) -> bool:
    """Whether M may count tokens, and so change from call to call. It does not in a weight gradient, where the
    activations are transposed or K is deep, and a layer of a model has a round width on at least one side."""
    features = problem.n if problem.signature.weight_side else problem.m
    is_transposed = problem.signature.having("activations")[-1].access.inner == 0
    is_deep = problem.k >= max(DEEP_K, 8 * problem.m, 8 * problem.n)
    is_round = any(size % ROUND_WIDTH == 0 for size in (features, *problem.depths))
    return is_round and not is_transposed and not is_deep


def bucket(problem: Problem, step: int = 0) -> int:
    """The M to plan for. `step` leads to a neighbouring bucket, unless M is the one that its own is planned for.

    An output whose pitch is M needs a kernel of its own where TMA cannot take that pitch, so it gets fewer buckets.
    """
    m, signature = problem.tokens, problem.signature
    pitched = [x.access for x in signature.having("output") if x.access.inner == 1 - signature.weight_side]
    sizes = M_BUCKETS if not pitched else M_BUCKETS[2:] if all(x.tma for x in pitched) else FEW_BUCKETS
    if m > CLOSE_M and not _is_batch_size(problem):
        return round_up(m, 32)
    if signature.ragged_side is not None and m < sizes[0]:  # a group may have several times the mean's rows
        return sizes[0] // 4 if m <= sizes[0] // 4 else sizes[0]
    if m > sizes[-1]:
        return round_up(m, 128)
    return m if m in sizes else sizes[min(max(bisect.bisect(sizes, m) + step, 0), len(sizes) - 1)]


@dataclass(frozen=True)
class VariantSearch(Generic[V]):
    """`lower` takes whether A and B swap, whether A's prologue is in the main loop, and why any other one is not."""

    lower: Callable[[bool, bool, str], V]
    params: MatmulParams
    target: Target
    m: int
    has_prologue: bool
    fusable: tuple[bool, bool]  # whether the main loop could take a prologue of A, and of B
    batch_invariant: bool
    keeps_sides: bool  # the heuristic may not swap A and B

    def best(self) -> tuple[V, Schedule]:
        """An M between two buckets takes the kernel of whichever bucket nearby suits it best, and so adds no kernel."""
        if (family := family_of(self.params, self.target)) != "Hopper":
            return self._by_rule(family)
        lower = functools.cache(self.lower)  # a variant is the same for every bucket
        own = self._by_cost(bucket, lower)[0]
        if own[1].problem.tokens == self.m or not CLOSE_M < self.m < M_BUCKETS[-1]:
            return own
        nearby = {own[1].plan.params: own}
        for step in (-1, 1):
            other = self._by_cost(functools.partial(bucket, step=step), lower)[0]
            nearby.setdefault(other[1].plan.params, other)
        if len(nearby) == 1:
            return own
        return min(nearby.values(), key=lambda x: self.microseconds(x[0], cost.estimate(x[0].problem, x[1].plan)))

    def shortlist(self, count: int, m: int) -> list[MatmulParams]:
        """The best schedule, and then others by their rank at this M. The first few tilings come in variations too."""
        plans: list[Plan]
        if isinstance(first := self.best()[1], RuledSchedule):
            plans = rules.ranked(first)
        else:
            tilings = [(x, own, tiling) for x, own in self._by_cost(lambda _: m, self.lower) for tiling in own.tilings]
            tilings.sort(key=lambda entry: self.microseconds(entry[0], entry[2].estimate))
            varied = (own.variations(tiling, names) for (_, own, tiling), names in zip(tilings, VARIED, strict=False))
            transposed = (own.transposed_order(tiling) for _, own, tiling in tilings[:2])
            others = [other.plan for other in itertools.chain(*transposed, *varied)]
            plans = [tiling.plan for *_, tiling in tilings]
            place = max(count - len(others) - 1, count // 2)
            plans[place:place] = others
        return [*dict.fromkeys(plan.params for plan in (first.plan, *plans))][:count]

    @property
    def _is_tiled(self) -> bool:
        """A tile that the user chose is meant for the product as written."""
        return bool(self.params.mma_macro or self.params.cta_tile or self.params.warp_tile)

    def _scheduled(self, variant: V, planned: Callable[[Problem], int] = bucket) -> tuple[V, Schedule]:
        return variant, select_schedule(variant.problem.with_tokens(planned(variant.problem)), self.params, self.target)

    def _by_rule(self, family: str) -> tuple[V, Schedule]:
        """The rule "small M" swaps on tcgen05, whose M is 64 or more. That of mma.sync is 16."""
        params, why_apart = self.params, "only the main loop of a Hopper macro, on sm_90a, takes a prologue"
        if params.fuse_prologue and self.has_prologue:
            raise ScheduleError(f"fuse_prologue=True, but {why_apart}")
        is_free = params.swap_ab is None and not (self._is_tiled or self.batch_invariant or self.keeps_sides)
        if is_free and family == "Blackwell" and self.m <= SMALL_M:
            with contextlib.suppress(ScheduleError):  # other forced params may not suit the transposed product
                return self._scheduled(self.lower(True, False, why_apart))
        return self._scheduled(self.lower(bool(params.swap_ab), False, why_apart))

    def _by_cost(
        self, planned: Callable[[Problem], int], lower: Callable[[bool, bool, str], V]
    ) -> list[tuple[V, CostedSchedule]]:
        """The fastest comes first."""
        found: list[tuple[V, CostedSchedule]] = []
        refusals: dict[bool, str] = {}
        why_apart = "fuse_prologue is False" if self.params.fuse_prologue is False else ONE_PROLOGUE
        for swapped, fused in self._choices():
            try:
                variant, schedule = self._scheduled(lower(swapped, fused, why_apart), planned)
            except ScheduleError as refusal:
                refusals.setdefault(fused, str(refusal))
                why_apart = str(refusal) if fused else why_apart
            else:
                assert isinstance(schedule, CostedSchedule)
                found.append((variant, schedule))
                why_apart = "the cost model finds that faster" if fused else why_apart
        if not found:
            raise ScheduleError(refusals.get(False) or f"fuse_prologue=True, but {refusals[True]}")
        return sorted(found, key=lambda x: self.microseconds(x[0], x[1].best.estimate))

    def _choices(self) -> Iterator[tuple[bool, bool]]:
        """Whether A and B swap, and whether the prologue of what is then A runs in the main loop."""
        params = self.params
        is_fixed = params.swap_ab is not None or self.keeps_sides
        swaps = [bool(params.swap_ab)] if is_fixed else [False, True]
        fusable = [bool(side) for side, has_prologue in enumerate(self.fusable) if has_prologue and side in swaps]
        if params.fuse_prologue is not False:
            yield from ((swapped, True) for swapped in fusable)
        if not params.fuse_prologue or not self.has_prologue:
            is_as_written = self._is_tiled or self.m > MAX_SWAPPED_M
            yield from ((swapped, False) for swapped in swaps[: 1 if is_as_written else 2])
        elif not fusable:
            wrong_side = f"the prologue's operand must lie along the MMA's M, and swap_ab={swaps[0]} puts it along N"
            raise ScheduleError(f"fuse_prologue=True, but {wrong_side if any(self.fusable) else ONE_PROLOGUE}")

    def microseconds(self, variant: V, estimate: cost.Estimate) -> float:
        """What variants are compared by: the kernel, the passes before it, and a margin."""
        problem, total = variant.problem, estimate.microseconds + PASS_MICROSECONDS * variant.passes
        total += variant.moved_bytes / (1000 * self.target.dram_gb_per_s)
        if problem.signature.prologue:
            return total
        is_large = variant.buffered_elements >= problem.batches * problem.m * problem.n
        return total * (LARGE_BUFFER_MARGIN if is_large else APART_MARGIN)
