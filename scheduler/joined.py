"""Several GEMMs in one launch. They are its parts: one main loop suits them all, and each has its own epilogue."""

import statistics
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from matweld.codegen.expr import ceil_div
from matweld.scheduler.arguments import Argument, ArgumentRole
from matweld.scheduler.problem import Problem, Signature


def prefix_of(number: int) -> str:
    """What the names that belong to one part begin with, in the CUDA."""
    return f"p{number}_"


def main_loop_of(problem: Problem) -> Hashable:
    """What the parts of one launch must have in common."""
    signature = problem.signature
    operands = (x for product in signature.products for x in product.every)
    layouts = tuple((x.values.dtype, x.values.access.inner, x.scales and x.scales.axes) for x in operands)
    return layouts, problem.depths, signature.prologue is None, signature.rescale and signature.rescale.products


class JoinedSignature(Signature):
    """It has the visitors of all its `parts`, so whatever they demand of a tile holds for the launch."""

    @cached_property
    def common(self) -> frozenset[int]:
        """The positions of the first part's tensors that another part takes too."""
        return frozenset(self.positions[0]).intersection(x for others in self.positions[1:] for x in others)

    @cached_property
    def arguments(self) -> tuple[Argument, ...]:
        found: dict[int, Argument] = {}
        for number, (part, positions) in enumerate(zip(self.parts, self.positions, strict=True)):
            for argument, position in zip(part.arguments, positions, strict=True):
                prefix = "" if position in self.common else prefix_of(number)
                found.setdefault(position, replace(argument, name=prefix + argument.name))
        return tuple(found[position] for position in range(len(found)))

    @cached_property
    def is_bare(self) -> bool:
        return all(part.is_bare for part in self.parts)

    @cached_property
    def epilogue_issue_slots(self) -> float:
        return statistics.fmean(part.epilogue_issue_slots for part in self.parts)


@dataclass(frozen=True)
class JoinedProblem(Problem):
    """Its sizes are those of one part, widened along M or N, its `side`, to as many outputs as all `parts`."""

    parts: tuple[Problem, ...] = ()
    side: int = 1

    @staticmethod
    def of(parts: Sequence[Problem], side: int, positions: tuple[tuple[int, ...], ...]) -> "JoinedProblem":
        plain, own = _plainest(parts), [part.signature for part in parts]
        signature = JoinedSignature(
            plain.signature.dtype,
            plain.signature.products,
            max(own, key=lambda x: x.epilogue_issue_slots).epilogue,
            tuple(visitor for x in own for visitor in x.loads),
            tuple(visitor for x in own for visitor in x.stores),
            plain.signature.prologue,
            plain.signature.rescale,
            batch_rank=max(x.batch_rank for x in own),
            batch_invariant=plain.signature.batch_invariant,
            parts=tuple(own),
            positions=positions,
        )
        return _widened(plain, signature.interned(), tuple(parts), side)

    @cached_property
    def by_part(self) -> list["JoinedProblem"]:
        """For each part, the whole launch as if all its tiles were like that part's."""
        return [_widened(part, part.signature, self.parts, self.side) for part in self.parts]

    def with_tokens(self, tokens: int) -> "JoinedProblem":
        """If the parts lie side by side along M, as weight gradients do, M counts no tokens and has no buckets."""
        if self.side != self.signature.weight_side:
            return self
        parts = tuple(part.with_tokens(ceil_div(tokens * part.tokens, self.tokens)) for part in self.parts)
        return _widened(_plainest(parts), self.signature, parts, self.side)

    @property
    def weight_reuse(self) -> int:
        return max(part.weight_reuse for part in self.parts)

    def tile_count(self, extents: tuple[int, int]) -> int:
        return sum(part.tile_count(extents) for part in self.parts)

    def bytes_of(self, role: ArgumentRole) -> int:
        return sum(part.bytes_of(role) for part in self.parts)


def _plainest(parts: Sequence[Problem]) -> Problem:
    return min(parts, key=lambda part: part.batches)


def _widened(one: Problem, signature: Signature, parts: tuple[Problem, ...], side: int) -> JoinedProblem:
    sizes = [one.m, one.n]
    sizes[side] = ceil_div(sum(x.batches * x.m * x.n for x in parts), one.batches * sizes[1 - side])
    return JoinedProblem(signature, sizes[0], sizes[1], one.depths, one.pitch_alignments, one.batches, parts, side)
