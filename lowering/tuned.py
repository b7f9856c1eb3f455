"""Lowers a GEMM, or those that may share a launch, under a tuner's params or else the heuristic's."""

from collections.abc import Callable
from dataclasses import replace

from matweld.fusion.caller import warn
from matweld.fusion.errors import ScheduleError
from matweld.lowering.finish import Partials
from matweld.lowering.gemm import Gemm
from matweld.lowering.joined import JoinedGemm
from matweld.runtime.steps import GemmStep, Step, Tuned
from matweld.scheduler.params import MatmulParams

Tunable = Gemm | JoinedGemm
Tuner = Callable[[Tunable], Tuned | None]

APART = Tuned(0, 0, MatmulParams(), "")  # a tuner's answer for GEMMs that should each have a launch


def gemm_steps(gemm: Tunable, partials: Partials, tuner: Tuner | None) -> list[Step]:
    """Adds the reductions to `partials`."""
    tuned = tuner and tuner(gemm)
    if tuned and tuned is not APART:
        try:
            return _tuned_steps(gemm, tuned, partials)
        except ScheduleError as error:
            warn(f"the schedule from {tuned.source} is not used, because {error}")
    if isinstance(gemm, Gemm):
        variant, schedule = gemm.search().best()
        return variant.steps(schedule, partials)
    if tuned is not APART and (chosen := gemm.choice()):
        joined, schedule = chosen
        return joined.steps(schedule, partials)
    return [step for part in gemm.parts for step in gemm_steps(part, partials, tuner)]


def _tuned_steps(gemm: Tunable, tuned: Tuned, partials: Partials) -> list[Step]:
    variant, schedule = gemm.under(replace(tuned.params, **gemm.options.params.given())).search().best()
    steps = variant.steps(schedule, partials)
    last = steps[-1]
    assert isinstance(last, GemmStep)
    last.tuned = tuned
    if not last.joins:  # or else the whole launch gets the note
        last.notes.append(tuned.note)
    return steps
