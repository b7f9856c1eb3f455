"""Chooses params on cards that no cost model was fitted to: the largest tile that keeps a few named rules.

The rules are in order of rank. Where no tile keeps them all, the one that comes nearest to the first of them wins.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from matweld.codegen.expr import ceil_div, round_up
from matweld.codegen.target import Target
from matweld.fusion.errors import ScheduleError, counted
from matweld.scheduler.families import FAMILIES, family_of, uses_tma
from matweld.scheduler.legality import BrokenRule, NearestMiss
from matweld.scheduler.params import MatmulParams
from matweld.scheduler.plan.kernel import Plan
from matweld.scheduler.problem import Problem
from matweld.scheduler.search.defaults import LINE_BYTES, stores, usual, with_dynamic_tiles
from matweld.scheduler.search.tilings import Tiling, ampere_tilings, blackwell_tilings

LEAST_STAGES = 3
MOST_PADDING = 1.25
LEAST_LOAD = 0.7


def tiles(problem: Problem, plan: Plan) -> int:
    return problem.tile_count(plan.cluster_extents)


def waves(problem: Problem, plan: Plan) -> int:
    return ceil_div(tiles(problem, plan), plan.target.sm_count)


def load(problem: Problem, plan: Plan) -> float:
    return tiles(problem, plan) / (waves(problem, plan) * plan.target.sm_count)


def _padding(problem: Problem, plan: Plan) -> float:
    sides = (problem.m, plan.tile_rows), (problem.n, plan.tile_columns)
    return max(round_up(size, tile) / round_up(size, 16) for size, tile in sides)


class TileRule(NamedTuple):
    name: str
    miss: Callable[[Problem, Plan], float]  # positive where the rule is broken, and more where it is broken further
    words: Callable[[Problem, Plan], str]  # how it is broken


RULES = (
    TileRule(
        "whole lines",
        lambda problem, plan: plan.narrow_copies,
        lambda problem, plan: "cp.async would copy lines of less than 128 bytes",
    ),
    TileRule(
        "no spills",
        lambda problem, plan: plan.may_spill() * (1 + plan.accumulators),
        lambda problem, plan: (
            f"{plan.accumulators} accumulators leave too few of a thread's {plan.registers} registers"
        ),
    ),
    TileRule(
        "three stages",
        lambda problem, plan: LEAST_STAGES - plan.stages,
        lambda problem, plan: f"it has {plan.stages} of {plan.stage_bytes / 1024:.0f} KiB",
    ),
    TileRule(
        "little padding",
        lambda problem, plan: _padding(problem, plan) - MOST_PADDING,
        lambda problem, plan: f"whole tiles take {_padding(problem, plan):.1f} times the length of a side",
    ),
    TileRule(
        "busy SMs",
        lambda problem, plan: LEAST_LOAD - load(problem, plan),
        lambda problem, plan: f"{counted(tiles(problem, plan), 'tile')} keep {load(problem, plan):.0%} of them busy",
    ),
)


@dataclass(frozen=True, eq=False)
class RuledSchedule:
    problem: Problem
    forced: MatmulParams
    plan: Plan
    passed_over: tuple[Plan, ...]  # the best with each tile that was tried before

    def broken(self, plan: Plan) -> list[str]:
        problem = self.problem
        return [f'"{x.name}": {x.words(problem, plan)}' for x in RULES if x.miss(problem, plan) > 0]


def select_by_rules(problem: Problem, forced: MatmulParams, target: Target) -> RuledSchedule:
    misses = functools.partial(_misses, problem)
    search, found = _RuleSearch(problem, forced, target), dict[tuple[int, int], Plan]()
    for tiling in search.tilings():
        for plan in search.plans(tiling):
            found[tiling.cta] = min(found.get(tiling.cta, plan), plan, key=misses)
        if tiling.cta in found and not any(misses(found[tiling.cta])):
            break
    if not found:
        raise ScheduleError(search.nearest.message)
    plans = list(found.values())
    best = min(plans, key=misses)
    return RuledSchedule(problem, forced, best, tuple(plans[: plans.index(best)]))


def ranked(schedule: RuledSchedule) -> list[Plan]:
    """The best plan of each tiling, in the order of the rules."""
    search = _RuleSearch(schedule.problem, schedule.forced, schedule.plan.target)
    misses = functools.partial(_misses, schedule.problem)
    best = (min(search.plans(tiling), key=misses, default=None) for tiling in search.tilings())
    return sorted(filter(None, best), key=misses)


def _misses(problem: Problem, plan: Plan) -> list[float]:
    return [max(0, rule.miss(problem, plan)) for rule in RULES]


class _RuleSearch:
    def __init__(self, problem: Problem, forced: MatmulParams, target: Target) -> None:
        given, by_tma, self.family = forced.given(), uses_tma(forced, target), family_of(forced, target)
        self.signature, self.given, self.target, self.by_tma = problem.signature, given, target, by_tma
        self.problem, self.nearest = problem, NearestMiss()
        self.usual = {**usual(problem, target), "pingpong": False, "split_k": 1}
        self.usual |= {"warp_specialized": by_tma, "persistent": by_tma}
        self.usual |= {} if by_tma else {"evict_outputs": False, "evict_weights": False}
        if self.family == "Ampere":  # the queue takes a few registers, and its large tiles would then spill
            self.usual["dynamic_tiles"] = False
        line = LINE_BYTES * (1 + self.signature.is_nvfp4) // self.signature.dtype.itemsize
        tile = given.get("cta_tile") or given.get("warp_tile")
        self.depths = [tile[2]] if tile else [line, line // 2]

    def tilings(self) -> Iterator[Tiling]:
        """The largest come first."""
        return (ampere_tilings if self.family == "Ampere" else blackwell_tilings)(self.signature, self.given)

    def plans(self, tiling: Tiling) -> Iterator[Plan]:
        """Stages get shallower before the staging of the outputs gets narrower."""
        width = tiling.warp[1] // self.signature.b_parts
        ways, depths = stores(self.signature, width, width, self.given, self.by_tma), list(self.depths)
        for store in ways:
            for k in list(depths):
                tiled = {"mma_macro": str(tiling.macro), "cta_tile": (*tiling.cta, k), "warp_tile": (*tiling.warp, k)}
                try:
                    choices = with_dynamic_tiles(
                        self.problem, {**self.usual, **tiled, **store, **self.given}, self.target
                    )
                    yield FAMILIES[self.family].plan(self.signature, choices, self.target)
                except BrokenRule as broken:
                    self.nearest.note(broken)
                    if not broken.depends_on_store:
                        depths.remove(k)
