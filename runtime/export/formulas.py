"""Finds the formula of a size or a stride from the values that it has in several lowerings of one program.

Lowering makes such a number by multiplying sizes, adding them and rounding them up, so only those forms are tried.
A formula is taken only if it gives the very integer in every sample.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from matweld.codegen.expr import Expr, Var, ceil_div
from matweld.codegen.launch import padded_pitch
from matweld.codegen.primitives import minimum
from matweld.runtime.export.outline import Size

Samples = tuple[int, ...]  # one number's value in each lowering
DIVISORS = (2, 4, *range(8, 1025, 8), *range(1040, 4097, 16))  # a block of scales, or a warp's or a cluster's tile


def formulas(
    sizes: Mapping[Var, Samples], strides: Mapping[Var, Samples], numbers: Sequence[Samples]
) -> list[Size] | None:
    """Returns an integer or an expression of these symbols for each number, or None if one has no formula."""
    fitter = _Fitter(sizes, strides)
    missing = list(dict.fromkeys(numbers))
    while missing:  # one number may be made from another that comes after it
        left = [number for number in missing if not fitter.fit(number)]
        if len(left) == len(missing):
            return None
        missing = left
    return [fitter.known[number] for number in numbers]


class _Fitter:
    def __init__(self, sizes: Mapping[Var, Samples], strides: Mapping[Var, Samples]) -> None:
        self.strides = set(strides)
        self.factors: dict[Samples, Expr] = {samples: var for var, samples in (*sizes.items(), *strides.items())}
        self.known: dict[Samples, Size] = dict(self.factors)

    def fit(self, number: Samples) -> bool:
        if number in self.known:
            return True
        if len(set(number)) == 1:
            self.known[number] = number[0]
        elif min(number) > 0:
            for form in self._plain_product, self._rounded_product, self._new_sum, self._table_length:
                if (found := form(number)) is not None:
                    self.known[number] = found
                    break
        return number in self.known

    def _plain_product(self, number: Samples) -> Expr | None:
        return self._product(number, self.factors)

    def _rounded_product(self, number: Samples) -> Expr | None:
        """A product with one rounded number, which is a factor from then on."""
        for extra, expression in self._rounded(number):
            if (found := self._product(number, self.factors | {extra: expression})) is not None:
                self.factors[extra] = expression
                return found
        return None

    def _new_sum(self, number: Samples) -> Expr | None:
        """A sum, which is a factor from then on."""
        if (found := self._sum(number)) is not None:
            self.factors[number] = found
        return found

    @staticmethod
    def _product(number: Samples, factors: Mapping[Samples, Expr]) -> Expr | None:
        """A whole multiple of a product of the factors. Only one that divides the number can be among them."""
        dividing = [x for x in factors if not any(value % part for value, part in zip(number, x, strict=True))]
        logarithms = np.log(np.array([*dividing, [2] * len(number), number], dtype=float))
        *powers, _ = np.linalg.lstsq(logarithms[:-1].T, logarithms[-1])[0].round().astype(int)
        parts = [x for x, power in zip(dividing, powers, strict=True) for _ in range(min(power, 4))]
        ratios = {divmod(value, math.prod(x[i] for x in parts)) for i, value in enumerate(number)}
        multiple, rest = ratios.pop()
        if ratios or rest or not parts:
            return None
        return math.prod((factors[x] for x in parts[1:]), start=factors[parts[0]]) * multiple

    def _rounded(self, number: Samples) -> Iterator[tuple[Samples, Expr]]:
        """Yields the known numbers, divided and rounded up or else padded as a pitch, that divide this one."""
        for (samples, expression), divisor in itertools.product(self._of_sizes(), DIVISORS):
            if not any(value % ceil_div(x, divisor) for value, x in zip(number, samples, strict=True)):
                yield tuple(ceil_div(x, divisor) for x in samples), ceil_div(expression, divisor)
        for (samples, expression), itemsize in itertools.product(self._of_sizes(), (1, 2, 4, 8)):
            pitches = tuple(padded_pitch(x, itemsize) for x in samples)
            if not any(value % pitch for value, pitch in zip(number, pitches, strict=True)):
                yield pitches, padded_pitch(expression, itemsize)

    def _sum(self, number: Samples) -> Expr | None:
        """A known number plus another or a constant, as for a concatenation or what a slice leaves."""
        for samples, expression in self._of_sizes():
            rest = tuple(value - part for value, part in zip(number, samples, strict=True))
            if len(set(rest)) == 1:
                return expression + rest[0] if rest[0] > 0 else expression - -rest[0]
            if rest in self.known:
                return expression + self.known[rest]
        return None

    def _table_length(self, number: Samples) -> Expr | None:
        """A grouped product's table has a first row, and one for each tile, of which each group may add one."""
        pairs = itertools.permutations(self.known.items(), 2)
        for ((rows, of_rows), (groups, of_groups)), unit in itertools.product(pairs, DIVISORS):
            if all(n == 1 + min(m, ceil_div(m, unit) + g) for n, m, g in zip(number, rows, groups, strict=True)):
                return minimum(of_rows, ceil_div(of_rows, unit) + of_groups) + 1
        return None

    def _of_sizes(self) -> list[tuple[Samples, Expr]]:
        """A stride is never rounded, and one that is a little above a size would pass for it."""
        varying = ((samples, x) for samples, x in self.known.items() if isinstance(x, Expr))
        return [(samples, x) for samples, x in varying if self.strides.isdisjoint(x.walk())]
