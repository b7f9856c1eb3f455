"""How the partial results of a reduction combine, among a warp's lanes and in the kernel that finishes it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from matweld.codegen.builder import Builder
from matweld.codegen.expr import Expr, ExprLike, Registers
from matweld.codegen.primitives import Maths, apply, as_bits, shuffle
from matweld.fusion.pointwise import LOG2_E, POINTWISE, PointwiseOp
from matweld.fusion.softmax import FLOAT_MAX

NEUTRAL = {"add": 0.0, "maximum": -math.inf, "minimum": math.inf}


class Reducer:
    """A partial result is a few floats, with these `names`. `neutral` is that of no elements."""

    @property
    def names(self) -> tuple[str, ...]:
        raise NotImplementedError

    @property
    def neutral(self) -> tuple[float, ...]:
        raise NotImplementedError

    @property
    def totals(self) -> list[str]:
        """What a kernel's header calls the floats of the final result."""
        return [f"reduce({name})" for name in self.names]

    @property
    def independent(self) -> list[tuple[int, "Reducer"]]:
        """The reductions in it that have nothing to do with each other, each with the place of its first float."""
        return [(0, self)]

    def merged(self, code: Builder, a: Sequence[Expr], b: Sequence[Expr]) -> list[Expr]:
        """No result reads a float of `a` that comes before its own, so they can be assigned to `a` in order."""
        raise NotImplementedError

    def merge(self, code: Builder, totals: Sequence[Registers], i: ExprLike, other: Sequence[Expr]) -> None:
        for total, value in zip(totals, self.merged(code, [x[i] for x in totals], other), strict=True):
            code.assign(total[i], value)

    def merge_lanes(self, code: Builder, totals: Sequence[Registers], i: ExprLike, lane: Expr, count: int) -> None:
        """Leaves in the first of each `count` neighbouring lanes what they all hold."""
        for step in range(count.bit_length() - 1):
            self.merge(code, totals, i, [code.let("other", shuffle(x[i], lane ^ 1 << step)) for x in totals])


@dataclass(frozen=True)
class Plain(Reducer):
    op: PointwiseOp

    @property
    def names(self) -> tuple[str, ...]:
        return ("partial",)

    @property
    def neutral(self) -> tuple[float, ...]:
        return (NEUTRAL[self.op.name],)

    @property
    def totals(self) -> list[str]:
        return [f"reduce({self.op.name}, partial)"]

    def merged(self, code: Builder, a: Sequence[Expr], b: Sequence[Expr]) -> list[Expr]:
        return [apply(self.op, a[0], b[0])]


def exp(x: Expr) -> Expr:
    return Maths.ex2(x * LOG2_E)


def finite(maximum: Expr) -> Expr:
    return Maths.min(Maths.max(maximum, -FLOAT_MAX), FLOAT_MAX)


@dataclass(frozen=True)
class OnlineSoftmax(Reducer):
    """A maximum, and sums of exponentials relative to it: the plain sum, the moment if wanted, and `weighted` ones."""

    has_moment: bool
    weighted: int

    @property
    def names(self) -> tuple[str, ...]:
        moment = ["exp_moment"] if self.has_moment else []
        return "maximum", "exp_sum", *moment, *(f"weighted_sum{i}" for i in range(self.weighted))

    @property
    def neutral(self) -> tuple[float, ...]:
        return -math.inf, *(0.0 for _ in self.names[1:])

    def rebased(self, code: Builder, own: Sequence[Expr], base: Expr) -> list[Expr]:
        """The sums of a partial result, relative to a `base` that is at least its maximum."""
        shift = code.let("shift", finite(own[0]) - base)
        scale = code.let("scale", exp(shift))
        sums = [x * scale for x in own[1 : 2 + self.has_moment]]
        # The weights of masked columns may add up to an infinity, which a scale of zero must still cancel.
        sums += [Maths.select(scale > 0.0, x, finite(x)) * scale for x in own[2 + self.has_moment :]]
        if self.has_moment:  # a shift near -FLOAT_MAX must meet its scale of zero first
            sums[1] = code.let("moment", sums[1] + Maths.mul_rn(Maths.max(shift, -FLOAT_MAX), scale) * own[1])
        return sums

    def merged(self, code: Builder, a: Sequence[Expr], b: Sequence[Expr]) -> list[Expr]:
        maximum = code.let("maximum", Maths.max(a[0], b[0]))
        base = code.let("base", finite(maximum))
        return [
            maximum,
            *(x + y for x, y in zip(self.rebased(code, a, base), self.rebased(code, b, base), strict=True)),
        ]

    def merge_lanes(self, code: Builder, totals: Sequence[Registers], i: ExprLike, lane: Expr, count: int) -> None:
        """The lanes agree on the maximum first, so that each scales its sums once."""
        maximum, *sums = (x[i] for x in totals)
        own = code.let("own_maximum", maximum)
        Plain(POINTWISE["maximum"]).merge_lanes(code, totals[:1], i, lane, count)
        for total, value in zip(sums, self.rebased(code, [own, *sums], code.let("base", finite(maximum))), strict=True):
            code.assign(total, value)
        for each in totals[1:]:
            Plain(POINTWISE["add"]).merge_lanes(code, [each], i, lane, count)


@dataclass(frozen=True)
class FirstExtreme(Reducer):
    """An extreme, and the first position that has it. The position is an integer, held in a float's bits."""

    largest: bool

    @property
    def names(self) -> tuple[str, ...]:
        return "maximum" if self.largest else "minimum", "position"

    @property
    def neutral(self) -> tuple[float, ...]:
        return -math.inf if self.largest else math.inf, FLOAT_MAX

    def beats(self, new: Expr, old: Expr) -> Expr:
        return (new > old if self.largest else new < old) | (new.differs(new) & old.equals(old))

    def merged(self, code: Builder, a: Sequence[Expr], b: Sequence[Expr]) -> list[Expr]:
        is_tie = a[0].equals(b[0]) | (a[0].differs(a[0]) & b[0].differs(b[0]))
        wins = code.let("wins", self.beats(b[0], a[0]) | (is_tie & (as_bits(b[1]) < as_bits(a[1]))))
        return [Maths.select(wins, new, old) for old, new in zip(a, b, strict=True)]
