"""How a row pass lays its threads over heads, and what its kernel is specialised on."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from matweld.codegen.expr import ceil_div
from matweld.codegen.target import Target
from matweld.fusion.formula import Formula
from matweld.scheduler.arguments import Argument
from matweld.scheduler.elementwise.kernels import RUN, THREADS, words_in_run

MAX_LANES = 512
WORDS_IN_FLIGHT = 48  # registers that a thread loads before it computes
MAX_ROWS_IN_FLIGHT = 4
THREADS_PER_SM = 512  # that a pass with sums down the rows starts; more would leave more partial results
STEPS_AHEAD = 1
LEAST_ROWS = 8  # in each of those partial results


class Team(NamedTuple):
    """The threads that hold one head. Run `r` of a lane starts at column `(r * lanes + lane) * RUN`.

    Two runs put both halves of a head into one thread.
    """

    lanes: int
    runs: int

    @classmethod
    def of(cls, width: int) -> "Team":
        teams = (cls(1 << (ceil_div(width, runs * RUN) - 1).bit_length(), runs) for runs in (2, 3, 4, 1))
        return min((team for team in teams if team.lanes <= MAX_LANES), key=lambda team: team.columns)

    @property
    def columns(self) -> int:
        return self.lanes * self.runs * RUN

    @property
    def threads(self) -> int:
        """Those of a CTA."""
        return max(THREADS, self.lanes)

    @property
    def per_cta(self) -> int:
        return self.threads // self.lanes


@dataclass(frozen=True)
class Section:
    """One formula of a row pass. Its tensors are [1 or parts, columns, outer axes]: its reads, and then its results.

    A result with the role "partials" is summed down the outer axis `walked`, along which a team takes `rows` heads at a
    time, `steps` times. If it varies along no outer axis, each CTA leaves one part of it, and otherwise each team.
    """

    maths: Formula
    tensors: tuple[Argument, ...]
    team: Team
    is_ragged: bool  # whether the head is narrower than the team
    rank: int  # of the outer axes
    walked: int
    rows: int
    steps: int
    ahead: int = 0  # it prefetches the heads of the step that comes so many later

    @property
    def resident(self) -> int:
        """The CTAs that share an SM's registers, of which ptxas would take more than a thread of two runs needs."""
        return MAX_LANES // self.team.threads if self.team.runs <= 2 else 1

    def grid(self, outer: list[Any]) -> tuple[list[Any], Any]:
        """The teams along each outer axis of these sizes, and the CTAs that they fill."""
        teams = [ceil_div(x, self.rows * self.steps) if axis == self.walked else x for axis, x in enumerate(outer)]
        return teams, ceil_div(math.prod(teams[1:], start=teams[0]), self.team.per_cta)


def rows_in_flight(team: Team, reads: list[Argument], walked: int) -> int:
    own = (x.access for x in reads if walked in x.access.batch)
    words = sum(words_in_run(x, RUN) * (1 if x.kind == "column" else team.runs) for x in own)
    return 1 << min(MAX_ROWS_IN_FLIGHT, max(1, WORDS_IN_FLIGHT // max(words, 1))).bit_length() - 1


def steps_ahead(steps: int) -> int:
    return min(STEPS_AHEAD, steps - 1)


def summed_rows(team: Team, heads: int, is_per_cta: bool, target: Target) -> int:
    """The heads that a team adds up: a power of two, so that few kernels serve all sizes."""
    rows = 1 << round(math.log2(max(1, heads * team.lanes / (target.sm_count * THREADS_PER_SM))))
    return max(rows, LEAST_ROWS // team.per_cta if is_per_cta else LEAST_ROWS)
