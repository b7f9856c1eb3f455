"""How a row pass lays its threads over heads, and what its kernel is specialised on."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from matweld.codegen.expr import Expr, ceil_div
from matweld.codegen.primitives import maximum, minimum
from matweld.codegen.target import Target
from matweld.fusion.formula import Formula
from matweld.scheduler.arguments import Argument
from matweld.scheduler.elementwise.kernels import RUN, THREADS, WORDS_IN_FLIGHT, words_in_run

MAX_LANES = 512
MAX_ROWS_IN_FLIGHT = 4
LEAST_ROWS = 8  # in each partial result of a sum down the rows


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
    time. If it varies along no outer axis, each CTA leaves one part of it, and otherwise each team.
    """

    maths: Formula
    tensors: tuple[Argument, ...]
    team: Team
    is_padded: bool  # whether the head is narrower than the team
    rank: int  # of the outer axes
    walked: int
    rows: int
    summed: int = 0  # the fewest heads that a team adds up, if a result is summed down the rows
    most_teams: int = 0  # that it then starts

    @property
    def resident(self) -> int:
        """The CTAs that share an SM's registers, of which ptxas would take more than a thread of two runs needs."""
        return MAX_LANES // self.team.threads if self.team.runs <= 2 else 1

    @property
    def prefetches(self) -> bool:
        """Warps that meet at barriers all wait for memory at once, so they ask for their next heads ahead."""
        return bool(self.summed) and self.team.lanes > 32

    def grid(self, outer: list[Any]) -> tuple[list[Any], Any]:
        """The teams along each outer axis of these sizes, and the CTAs that they fill. Sizes may be expressions."""
        teams, size = list(outer), outer[self.walked]
        least, most = (minimum, maximum) if isinstance(size, Expr) else (min, max)
        teams[self.walked] = ceil_div(size, max(self.rows, self.summed))
        if self.summed:
            others = math.prod(outer[: self.walked] + outer[self.walked + 1 :])
            teams[self.walked] = least(teams[self.walked], most(self.most_teams // others, 1))
        return teams, ceil_div(math.prod(teams), self.team.per_cta)

    def summing(self, is_per_cta: bool, target: Target) -> "Section":
        """The same section with sums down the rows. Its teams fill the card once, and so leave few partial results."""
        summed = max(1, LEAST_ROWS // self.team.per_cta) if is_per_cta else LEAST_ROWS
        teams = target.sm_count * self.resident * self.team.per_cta
        return replace(self, summed=summed, most_teams=teams)


def rows_in_flight(team: Team, reads: list[Argument], walked: int) -> int:
    own = (x.access for x in reads if walked in x.access.batch)
    words = sum(words_in_run(x, RUN) * (1 if x.kind == "column" else team.runs) for x in own)
    return 1 << min(MAX_ROWS_IN_FLIGHT, max(1, WORDS_IN_FLIGHT // max(words, 1))).bit_length() - 1
