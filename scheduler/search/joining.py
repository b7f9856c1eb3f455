"""Decides whether GEMMs that share an operand also share a launch."""

from collections.abc import Sequence
from typing import Any

from matweld.fusion.errors import ScheduleError
from matweld.scheduler.joined import JoinedProblem
from matweld.scheduler.search import rules
from matweld.scheduler.search.candidates import CostedSchedule
from matweld.scheduler.search.schedule import Schedule
from matweld.scheduler.search.variants import LoweredVariant, VariantSearch

CLEARLY_SLOWER = 1.1
TIMING_MICROSECONDS = 1.0  # which each prediction includes, for the small kernel that follows a timed call


def is_worth_joining(
    search: VariantSearch[Any], joined: tuple[LoweredVariant, Schedule], parts: Sequence[VariantSearch[Any]]
) -> bool:
    """Products of the same activations join unless that is clearly slower, and weight gradients if it is no slower.

    A weight gradient's activations are transposed. Other products of the same weights stay apart, since each would need
    its own buckets of M.
    """
    problem = joined[1].problem
    assert isinstance(problem, JoinedProblem)
    is_gradient = problem.signature.products[-1][1 - problem.signature.weight_side][0].values.access.inner == 0
    if not is_gradient and problem.side != problem.signature.weight_side:
        return False
    if not is_gradient and not isinstance(joined[1], CostedSchedule):
        return True
    try:
        apart = sum(_cost(part, *part.best()) for part in parts)
    except ScheduleError:  # a forced param such as `smem_inputs` may suit only some of the parts
        return True
    return _cost(search, *joined) <= apart * (1 if is_gradient else CLEARLY_SLOWER)


def predicted_microseconds(schedule: Schedule) -> float:
    """It is 0 with no cost model."""
    return schedule.best.time - TIMING_MICROSECONDS if isinstance(schedule, CostedSchedule) else 0


def _cost(search: VariantSearch[Any], variant: LoweredVariant, schedule: Schedule) -> float:
    """In microseconds, or with no cost model as the outputs that the busiest SM computes."""
    if isinstance(schedule, CostedSchedule):
        return search.microseconds(variant, schedule.best.estimate) - TIMING_MICROSECONDS
    return rules.waves(schedule.problem, schedule.plan) * schedule.plan.tile_m * schedule.plan.tile_n
