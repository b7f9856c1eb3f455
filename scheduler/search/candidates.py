"""Chooses the params of a Hopper kernel by the cost model.

The search first ranks tilings and splits of K, each completed with the usual value of every other param. It
then tries the other values of those params, one at a time, on the best few. The cost model decides throughout.
"""

import itertools
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from matweld.codegen.expr import ceil_div
from matweld.codegen.target import Target
from matweld.fusion.errors import ScheduleError
from matweld.scheduler.hopper.plan import MAX_CLUSTER, HopperPlan
from matweld.scheduler.legality import BrokenRule, NearestMiss
from matweld.scheduler.params import SWIZZLES, MatmulParams
from matweld.scheduler.problem import Problem
from matweld.scheduler.search import cost, occupancy
from matweld.scheduler.search.defaults import LINE_BYTES, Choices, stores, usual, with_dynamic_tiles
from matweld.scheduler.search.tilings import Tiling, hopper_tilings

CLUSTERS = ((1, 1), (1, 2), (2, 1), (2, 2), (1, 4), (4, 1))
ALTERNATIVES: Mapping[str, Sequence[Any]] = {
    "tile_k": (16, 32, 64, 128),
    "cluster": CLUSTERS,
    "tile_group": (1, 4, 8, 16),
    "smem_epilogue": (True, False),
    "smem_inputs": (True, False),
    "pipelined_inputs": (True, False),
    "epilogue_swizzle": SWIZZLES[::-1],
    "stmatrix": ("x4", "x2", False),
    "operand_swizzle": tuple((width, width) for width in SWIZZLES),
    "stages": (2, 3, 4, 5, 6, 8),
    "warp_specialized": (True, False),
    "persistent": (True, False),
    "evict_outputs": (True, False),
}
SPLITS = (2, 3, 4, 6, 8)
STREAM_K_STEPS = 16  # the fewest steps of K for which stream-K is tried
FEW_WAVES = 6  # up to these, CTAs may gain from sharing an SM
REGROUPED = 6  # tilings that are tried in every tile order
FINALISTS = 2  # and with every other param changed
SHALLOW_MARGIN = 1.01  # shallower stages mean more barriers and requests, so they need a clear gain
BY_TIME = operator.attrgetter("time")


@dataclass(frozen=True)
class Candidate:
    tiling: Tiling
    plan: HopperPlan
    estimate: cost.Estimate

    @property
    def time(self) -> float:
        return self.estimate.microseconds


@dataclass(frozen=True, eq=False)
class CostedSchedule:
    problem: Problem
    forced: MatmulParams
    best: Candidate
    runners_up: tuple[Candidate, ...]

    @property
    def plan(self) -> HopperPlan:
        return self.best.plan

    @property
    def tilings(self) -> tuple[Candidate, ...]:
        return self.best, *self.runners_up

    def rival(self, name: str) -> Candidate | None:
        """The fastest legal schedule with this tiling and another value of one param."""
        plan = self.best.plan
        search = _CostSearch(self.problem, self.forced.given(), plan.target)
        search.accepts_spills = plan.may_spill() or plan.narrow_copies > 0
        kept = _order(plan) | _residence(plan) | {"tile_k": plan.tile_k}
        found = (search.complete(self.best.tiling, kept | {name: value}) for value in ALTERNATIVES[name])
        others = [other for other in found if other and _value(other.plan, name) != _value(plan, name)]
        return min(others, key=BY_TIME, default=None)

    def variations(self, tiling: Candidate, names: Sequence[str]) -> Iterator[Candidate]:
        """The rivals of one of this schedule's tilings, in those of these params that are not forced."""
        is_tiled = self.forced.cta_tile or self.forced.warp_tile
        free = (name for name in names if name not in self.forced.given() and not (name == "tile_k" and is_tiled))
        return filter(None, map(replace(self, best=tiling).rival, free))

    def transposed_order(self, tiling: Candidate) -> list[Candidate]:
        return _CostSearch(self.problem, self.forced.given(), tiling.plan.target).transposed_order(tiling)


def select_by_cost(problem: Problem, forced: MatmulParams, target: Target) -> CostedSchedule:
    search = _CostSearch(problem, forced.given(), target)
    # Only forced params lead past the first round: to shallower stages, and then to plans that may spill.
    depths = [search.tile_k] if search.tile_k else [search.usual_k >> x for x in range(1 if search.keeps_k else 3)]
    for search.accepts_spills, search.usual_k in itertools.product((False, True), depths):
        if ranked := search.rank():
            break
    else:
        raise ScheduleError(search.nearest.message)
    refined = [*map(search.refine, ranked[:FINALISTS]), *ranked[FINALISTS:]]
    best, *rest = sorted(refined, key=BY_TIME)
    return CostedSchedule(problem, forced, best, tuple(rest))


def _value(plan: HopperPlan, name: str) -> Any:
    return plan.tile_k if name == "tile_k" else plan.choices[name]


def _order(plan: HopperPlan) -> dict[str, Any]:
    return {name: plan.choices[name] for name in ("cluster", "tile_group")}


def _residence(plan: HopperPlan) -> dict[str, Any]:
    """Where the inputs lie, and the params that let CTAs share an SM, if they do."""
    is_alone = plan.persistent or occupancy.ctas_per_sm(plan) == 1
    kept = {} if is_alone else {"stages": plan.stages, "persistent": False}
    return kept | ({"pipelined_inputs": True} if plan.choices["pipelined_inputs"] else {})


class _CostSearch:
    def __init__(self, problem: Problem, given: Choices, target: Target) -> None:
        self.problem, self.given, self.target = problem, given, target
        self.nearest = NearestMiss()
        signature = problem.signature
        # The steps of K mark where it is split, and so decide the order of a sum.
        is_ordered = signature.batch_invariant and given.get("split_k", 1) > 1
        narrowest = min(signature.dtype.itemsize, signature.arguments[0].dtype.itemsize)
        self.accepts_spills, self.usual_k = False, LINE_BYTES // (signature.dtype.itemsize if is_ordered else narrowest)
        # A short K needs no whole line.
        if not signature.promotes and not is_ordered and signature.gathered_side is None:
            self.usual_k = min(self.usual_k, max(SWIZZLES[0] // narrowest, 1 << (max(problem.depths) - 1).bit_length()))
        self.usual = usual(problem, target)
        tile = given.get("cta_tile") or given.get("warp_tile")
        self.tile_k = tile[2] if tile else None
        self.keeps_k = bool(tile) or is_ordered

    def rank(self) -> list[Candidate]:
        """The most promising legal tilings, each in its best cluster, fastest first."""
        tilings = list(hopper_tilings(self.problem, self.given))
        found: list[Candidate] = []
        tried: set[Tiling] = set()
        for sms, unit, places, split_k, stream_k in self._shortlists():
            pool = [x._replace(split_k=split_k, stream_k=stream_k) for x in tilings if x.warp[1] % unit == 0]
            pool = sorted((x for x in pool if x not in tried), key=lambda x: cost.rough(self.problem, x, sms))
            full = len(found) + places
            for tiling in pool:
                if len(found) == full:
                    break
                tried.add(tiling)
                ways = [self._sharing_sms(x) for x in [self.complete(tiling, {})] if x]
                if self._may_pipeline_inputs and not (tiling.pingpong or tiling.stream_k or tiling.split_k > 1):
                    piped = self.complete(tiling, {"pipelined_inputs": True})
                    # Boxes of 32 bytes a line load much more slowly than the cost model knows.
                    ways += [piped] if piped and piped.plan.epilogue_swizzle > 32 else []
                if ways:
                    found.append(min((self._reordered(x, "cluster") for x in ways), key=BY_TIME))
        ranked = sorted(found, key=BY_TIME)
        return sorted([*map(self._regrouped, ranked[:REGROUPED]), *ranked[REGROUPED:]], key=BY_TIME)

    @property
    def _may_pipeline_inputs(self) -> bool:
        """A user who sets `stages` or `smem_inputs` has divided shared memory already."""
        is_free = self.given.keys().isdisjoint(("stages", "smem_inputs", "pipelined_inputs"))
        return is_free and bool(self.problem.signature.having("input"))

    @property
    def _may_divide_k(self) -> bool:
        return not self.problem.signature.batch_invariant and not self.problem.signature.ragged

    def _splits(self) -> tuple[int, ...]:
        """K is split only where tiles of 128 x 128 would leave SMs idle, or where M is small."""
        problem = self.problem
        if "split_k" in self.given or self.given.get("stream_k") or not self._may_divide_k:
            return (self.given.get("split_k", 1),)
        tiles = problem.batches * ceil_div(problem.m, 128) * ceil_div(problem.n, 128)
        is_small = problem.has_small_m or 2 * tiles <= self.target.sm_count * (1 + problem.signature.promotes)
        return 1, *(count for count in SPLITS if is_small and 2 * count * self.usual_k <= problem.k)

    def _shortlists(self) -> Iterator[tuple[int, int, int, int, bool]]:
        """The SMs to count on, a divisor of the warp tile's n, the places, `split_k` and `stream_k`.

        Round widths store and load best, and clusters of four leave SMs idle, so each case has its own places.
        """
        problem, given, (usual, *splits) = self.problem, self.given, self._splits()
        every, in_fours = self.target.sm_count, 4 * self.target.resident_clusters(4)
        for sms, unit, places in (every, 64, 7), (every, 32, 3), (every, 1, 4), (in_fours, 16, 3):
            yield sms, unit, places, usual, given.get("stream_k", False)
        for count in splits:
            yield count * self.target.resident_clusters(count), 16, 4 if count == 2 else 2, count, False
        is_free = given.keys().isdisjoint(("split_k", "stream_k")) and self._may_divide_k
        if is_free and min(problem.depths) >= STREAM_K_STEPS * self.usual_k:
            yield from ((every, unit, places, 1, True) for unit, places in ((64, 4), (16, 3), (1, 2)))

    def _sharing_sms(self, first: Candidate) -> Candidate:
        """The best of this plan and those whose shorter pipelines let CTAs share an SM."""
        plan, found = first.plan, [first]
        if first.estimate.counts.waves <= FEW_WAVES and not first.tiling.stream_k and "stages" not in self.given:
            for ctas in range(2, 5):
                stages = min(plan.stages, occupancy.stages_for(plan, ctas))
                if stages > 2 and ctas <= occupancy.ctas_by_registers(plan):
                    found += filter(None, [self.complete(first.tiling, {"stages": stages, "persistent": False})])
        return min(found, key=BY_TIME)

    def _reordered(self, first: Candidate, name: str) -> Candidate:
        """The best value of `cluster` or `tile_group`, which need no new plan."""
        order = _order(first.plan)
        values = [] if name in self.given else [value for value in ALTERNATIVES[name] if value != order[name]]
        plans = (first.plan.reordered(**order | {name: value}) for value in values)
        legal = (plan for plan in plans if plan.cluster <= MAX_CLUSTER)
        others = (Candidate(first.tiling, plan, cost.estimate(self.problem, plan)) for plan in legal)
        return min([first, *others], key=BY_TIME)

    def _regrouped(self, first: Candidate) -> Candidate:
        """The best cluster depends on the tile order, so it is chosen again if that changes."""
        grouped = self._reordered(first, "tile_group")
        best = min([grouped, *self.transposed_order(grouped)], key=BY_TIME)
        return best if best is first else self._reordered(best, "cluster")

    def transposed_order(self, first: Candidate) -> list[Candidate]:
        """Transposes the cluster and the rasterization together, since either change alone often loses."""
        if "cluster" in self.given or "tile_group" in self.given:
            return []
        plan = first.plan.reordered(first.plan.choices["cluster"][::-1], 16 if first.plan.tile_group == 1 else 1)
        return [Candidate(first.tiling, plan, cost.estimate(self.problem, plan))]

    def refine(self, best: Candidate) -> Candidate:
        order = _order(best.plan)
        kept = order | _residence(best.plan)
        for name, values in ALTERNATIVES.items():
            if name in self.given or name in order or (name == "tile_k" and self.keeps_k):
                continue
            if name == "pipelined_inputs":  # the ranking has compared both
                continue
            for value in values:
                if value == _value(best.plan, name):
                    continue
                tried = kept | {name: value}
                if name == "tile_k" and "stages" in kept:  # the pipeline keeps its size
                    tried["stages"] = kept["stages"] * best.plan.tile_k // value
                other = self.complete(best.tiling, tried)
                margin = SHALLOW_MARGIN if name == "tile_k" and value < best.plan.tile_k else 1
                if other is not None and margin * other.time < best.time:
                    best, kept = other, tried
        return best

    def complete(self, tiling: Tiling, tried: Choices) -> Candidate | None:
        """The first legal plan with this tiling, the user's params and `tried`."""
        fixed, signature = {**tried, **self.given}, self.problem.signature
        k = self.tile_k or fixed.get("tile_k", self.usual_k)
        fixed.pop("tile_k", None)
        tiled = {
            "mma_macro": str(tiling.macro),
            "cta_tile": (*tiling.cta, k),
            "warp_tile": (*tiling.warp, k),
            "pingpong": tiling.pingpong,
            "split_k": tiling.split_k,
            "stream_k": tiling.stream_k,
            "persistent": tiling.split_k == 1,
        }
        for store in stores(signature, tiling.warp[1] // signature.b_parts, tiling.macro.n, fixed):
            try:
                choices = with_dynamic_tiles(self.problem, {**self.usual, **tiled, **store, **fixed}, self.target)
                plan = HopperPlan(signature, choices, self.target)
            except BrokenRule as broken:
                self.nearest.note(broken)
                if not broken.depends_on_store:
                    return None
            else:
                if self.accepts_spills or not (plan.may_spill() or plan.narrow_copies):
                    return Candidate(tiling, plan, cost.estimate(self.problem, plan))
        return None
