"""Lowers GEMM regions that share an operand into one launch, of which each is a part.

Each part first becomes a step of its own, so that it can be told to store in place like any other. `merged` comes last.
"""

import itertools
from collections.abc import Sequence

from matweld.fusion.errors import InputError, ScheduleError
from matweld.fusion.ir import Node, in_order
from matweld.fusion.partition.siblings import shared_side
from matweld.lowering.finish import Partials
from matweld.lowering.gemm import Gemm
from matweld.lowering.variant import Variant
from matweld.runtime.kernel import GemmKernel
from matweld.runtime.steps import CopyStep, EmptyStep, GemmStep, KernelStep, Step
from matweld.runtime.writes import overlap
from matweld.scheduler.joined import JoinedProblem, main_loop_of
from matweld.scheduler.params import MatmulParams
from matweld.scheduler.problem import MAX_SIZE, Problem
from matweld.scheduler.search.joining import is_worth_joining
from matweld.scheduler.search.rules import RuledSchedule
from matweld.scheduler.search.schedule import Schedule, select_schedule
from matweld.scheduler.search.variants import VariantSearch


class JoinedVariant:
    """One variant of all the parts. The shared operand is copied or computed once, if it must be."""

    def __init__(self, parts: list[Variant], side: int) -> None:
        """`side` is that of the shared operand, in the products as they were written."""
        self.parts, side = parts, side ^ parts[0].swapped
        if len({main_loop_of(part.problem) for part in parts}) > 1:
            raise ScheduleError("the operands of the parts do not lie alike")
        shared = [part.problem.signature.products[-1][side][0].values for part in parts]
        for number, (part, own) in enumerate(zip(parts, shared, strict=True)):
            earlier = (x.arguments[own] for x, theirs in zip(parts[:number], shared, strict=False) if theirs == own)
            if found := next((x for x in earlier if x.layout == part.arguments[own].layout), None):
                part.arguments[own] = found
                part.operands.steps = _needed(part.operands.steps, {x.base for x in part.arguments.values()})
        self.problem: Problem = JoinedProblem.of([part.problem for part in parts], 1 - side, self._positions())
        working = [part for part in parts if part.operands.steps]
        self.passes = sum(len(part.operands.steps) for part in working)
        self.moved_bytes = sum(part.moved_bytes for part in working)
        self.buffered_elements = sum(part.buffered_elements for part in working)

    def _positions(self) -> tuple[tuple[int, ...], ...]:
        """An operand that lies where an earlier part's does is one argument. All scalars follow all tensors."""
        keys = []
        for number, part in enumerate(self.parts):
            signature = part.problem.signature
            operands = {x for product in signature.products for own in product.every for x in (own.values, own.scales)}
            keys.append([(x, part.arguments[x] if x in operands else number) for x in signature.arguments])
        order = sorted(dict.fromkeys(key for own in keys for key in own), key=lambda key: key[0].role == "scalar")
        return tuple(tuple(map(order.index, own)) for own in keys)

    def steps(self, schedule: Schedule, partials: Partials) -> list[Step]:
        if (tiles := self.problem.tile_count(schedule.plan.cluster_extents) * schedule.plan.cluster) > MAX_SIZE:
            raise InputError(f"the products have {tiles:,} tiles, and the limit is {MAX_SIZE:,}")
        before, parts = list[Step](), list[Step]()
        for part, plan in zip(self.parts, schedule.plan.parts, strict=True):
            *others, step = part.steps(RuledSchedule(part.problem, schedule.forced, plan, ()), partials)
            assert isinstance(step, GemmStep)
            step.joins = schedule
            before += others
            parts.append(step)
        return before + parts


def _needed(steps: list[Step], wanted: set[Node]) -> list[Step]:
    kept: list[Step] = []
    for step in reversed(steps):
        made = [step.target] if isinstance(step, CopyStep) else step.outputs if isinstance(step, KernelStep) else None
        if made is None or wanted.intersection(x.base for x in made):
            kept.insert(0, step)
            wanted.update(step.takes)
    return kept


class JoinedGemm:
    """To the autotuner it is one GEMM."""

    def __init__(self, parts: Sequence[Gemm]) -> None:
        self.parts, self.options, self.placements = parts, parts[0].options, parts[0].placements
        self.side = shared_side(parts[0].region, parts[1].region) or 0

    def under(self, params: MatmulParams) -> "JoinedGemm":
        return JoinedGemm([part.under(params) for part in self.parts])

    def variant(self, swapped: bool, fused: bool, why_apart: str) -> JoinedVariant:
        return JoinedVariant([part.variant(swapped, fused, why_apart) for part in self.parts], self.side)

    def search(self) -> VariantSearch[JoinedVariant]:
        searches = [part.search() for part in self.parts]
        return VariantSearch(
            self.variant,
            self.options.params,
            self.options.target,
            max(x.m for x in searches) if self.side == 0 else sum(x.m for x in searches),
            has_prologue=any(x.has_prologue for x in searches),
            fusable=(all(x.fusable[0] for x in searches), all(x.fusable[1] for x in searches)),
            batch_invariant=self.options.batch_invariant,
            keeps_sides=any(x.keeps_sides for x in searches),
        )

    def choice(self) -> tuple[JoinedVariant, Schedule] | None:
        """The heuristic's schedule for one launch, unless it gives each GEMM its own."""
        if any(part.gathers.is_in_operand for part in self.parts):
            return None
        try:
            best = (search := self.search()).best()
            return best if is_worth_joining(search, best, [part.search() for part in self.parts]) else None
        except ScheduleError:  # each GEMM alone will say what is wrong, if anything is
            return None


def merged(steps: list[Step]) -> list[Step]:
    """Puts one step in the place of the parts of each launch."""
    result: list[Step] = []
    waiting: list[Step] = []
    for step in steps:
        waiting.append(step)
        parts = [x for x in waiting if isinstance(x, GemmStep) and x.joins]
        if parts and parts[0].joins and len(parts) == len(parts[0].joins.plan.parts):
            others = [x for x in waiting if not any(x is part for part in parts)]
            if all(isinstance(x, EmptyStep) for x in others) and _may_run_at_once(parts):
                waiting = [*others, _launch(parts, parts[0].joins)]
            else:
                for part in parts:
                    _schedule_alone(part)
        elif parts:
            continue
        result += waiting
        waiting = []
    return result


def _may_run_at_once(parts: list[GemmStep]) -> bool:
    """Whether no part stores in place into a tensor that another reads, or into elements that another stores."""
    for part, other in itertools.permutations(parts, 2):
        for base, layout in part.in_place.values():
            stored = (x.layout for x in other.in_place.values() if x.base is base)
            if base in other.arguments or any(overlap(layout, x) for x in stored):
                return False
    return True


def _schedule_alone(part: GemmStep) -> None:
    """The params stay, since its buffers of partial results were sized for them."""
    kernel, part.joins = part.kernel, None
    schedule = select_schedule(kernel._schedule.problem, kernel.params, kernel._plan.target)
    part.kernel = GemmKernel(schedule, kernel._layouts, kernel._watchdog)


def _launch(parts: list[GemmStep], schedule: Schedule) -> GemmStep:
    problem = schedule.problem
    assert isinstance(problem, JoinedProblem)
    tensors = {
        position: pair
        for part, positions in zip(parts, problem.signature.positions, strict=True)
        for position, pair in zip(positions, zip(part.arguments, part.kernel._layouts, strict=True), strict=False)
    }
    nodes, layouts = zip(*(tensors[position] for position in range(len(tensors))), strict=True)
    plain, outputs = min(parts, key=lambda part: part.batches), sum(x.batches * x.m * x.n for x in parts)
    is_along_n = problem.side == problem.signature.weight_side
    return GemmStep(
        kernel=GemmKernel(schedule, layouts, plain.kernel._watchdog),
        arguments=list(nodes),
        outputs=[x for part in parts for x in part.outputs],
        scalars=[x for part in parts for x in part.scalars],
        fused=in_order({x for part in parts for x in part.fused}),
        notes=[parts[-1].tuned.note] if parts[-1].tuned else [],
        in_place={node: at for part in parts for node, at in part.in_place.items()},
        m=plain.m if is_along_n else outputs // (plain.batches * plain.n),
        n=outputs // (plain.batches * plain.m) if is_along_n else plain.n,
        k=plain.k,
        batches=plain.batches,
        tuned=parts[-1].tuned,
        parts=parts,
    )
