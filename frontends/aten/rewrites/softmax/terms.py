"""A value with the product's columns, as a sum of terms that each have a coefficient for each row.

A coefficient may need the row's reductions or a gradient. The rest of a term needs neither, but for the shift of the
logits by their maximum, which an online softmax takes care of. So an epilogue can sum a term, or pick from it.
"""

from typing import NamedTuple

from torch import fx

from matweld.frontends.aten.continuity import OF_INTEGERS
from matweld.frontends.aten.queries import aten, value
from matweld.frontends.aten.rewrites.softmax.head import Unsupported
from matweld.frontends.aten.rewrites.softmax.rows import Factor, Index, Rows
from matweld.frontends.aten.rules import softmax as ops

MAX_TERMS = 16


class Term(NamedTuple):
    """The product of those that it has: `exp(z - base)` and `z - base` of some logits `z`, and a `factor`.

    It is zero where the `gate` is false, and in all columns but its `column`.
    """

    exp: fx.Node | None = None
    centred: fx.Node | None = None
    factor: Factor = 1.0
    gate: fx.Node | None = None
    column: Index | None = None


ONE = Term()
Form = dict[Term, Factor]


class Terms:
    def __init__(self, rows: Rows) -> None:
        self.rows = rows

    def add(self, *forms: Form) -> Form:
        total: Form = {}
        for term, coefficient in (pair for form in forms for pair in form.items()):
            total[term] = self.rows.plus(total[term], coefficient) if term in total else coefficient
        if len(total) > MAX_TERMS:
            raise Unsupported
        return total

    def scaled(self, form: Form, scale: Factor) -> Form:
        return {term: self.rows.times(coefficient, scale) for term, coefficient in form.items()}

    def multiply(self, left: Form, right: Form) -> Form:
        pairs = ((x, y) for x in left.items() for y in right.items())
        return self.add(*(self.scaled(self._product(x, y), self.rows.times(a, b)) for (x, a), (y, b) in pairs))

    def _product(self, x: Term, y: Term) -> Form:
        """Logits that weigh their own exponentials are centred, so that a masked one's size does not count."""
        if (x.exp and y.exp) or (x.centred and y.centred) or (x.column and y.column):
            raise Unsupported
        gate = self.rows.apply(aten.logical_and.default, x.gate, y.gate) if x.gate and y.gate else x.gate or y.gate
        factor = self.rows.times(x.factor, y.factor)
        term = Term(x.exp or y.exp, x.centred or y.centred, factor, gate, x.column or y.column)
        if term.exp and factor is term.exp and not term.centred:
            plain = term._replace(factor=1.0)
            return {plain._replace(centred=term.exp): 1.0, plain: self.rows.base(term.exp)}
        return {term: 1.0}

    def shifted(self, z: fx.Node, by: Factor) -> Form:
        """`z - by`, where `by` is close to the maximum of `z`. Nothing large is left to cancel."""
        return {Term(centred=z): 1.0, ONE: self.rows.minus(self.rows.base(z), by)}

    def as_shifted(self, form: Form) -> tuple[fx.Node, Factor]:
        """The logits `z`, and what must be added to `z - base` to give the form."""
        terms = [term for term in form if term != ONE]
        if len(terms) != 1 or form[terms[0]] != 1.0:
            raise Unsupported
        (term,), rest = terms, form.get(ONE, 0.0)
        if term.centred and term == Term(centred=term.centred):
            return term.centred, rest
        if not isinstance(term.factor, fx.Node) or term != Term(factor=term.factor):
            raise Unsupported
        z = self.rows.logits(term.factor)
        return z, self.rows.plus(self.rows.base(z), rest)

    def weights(self, term: Term) -> Factor:
        """The part of a term that needs no maximum."""
        return self.rows.gated(term.gate, term.factor)

    def where_open(self, term: Term, coefficient: Factor) -> Factor:
        """The coefficient, but zero in a row whose gate is false throughout. It may be anything there, even NaN."""
        return self.rows.gated(term.gate and self.rows.any(term.gate), coefficient)

    def sum(self, form: Form) -> Factor:
        rows = self.rows
        total: Factor = 0.0
        for term, coefficient in form.items():
            if term.column:
                total = rows.plus(total, self.pick({term: coefficient}, term.column))
            else:
                total = rows.plus(total, rows.times(self.where_open(term, coefficient), self._sum(term)))
        return total

    def _sum(self, term: Term) -> Factor:
        rows = self.rows
        if term.exp and term == Term(term.exp, term.exp):
            return rows.exp_sum(term.exp, is_moment=True)
        if z := term.centred:
            others = term._replace(centred=None)
            whole = self._sum(others._replace(factor=rows.times(term.factor, z)))
            # A row that is masked throughout would leave the rounding error of two huge sums, or their overflow.
            varies = rows.apply(aten.ne.Tensor, rows.exp_sum(z), rows.tensor(rows.sum(1.0)))
            return rows.gated(varies, rows.minus(whole, rows.times(self._sum(others), rows.base(z))))
        if self.is_late(term):
            raise Unsupported
        return rows.exp_sum(term.exp, self.weights(term)) if term.exp else rows.sum(self.weights(term))

    def is_late(self, term: Term) -> bool:
        """Whether its factor is a gradient, which the forward pass does not have."""
        return term.factor in self.rows.of_tangents or term.gate in self.rows.of_tangents

    def pick(self, form: Form, index: Index) -> Factor:
        total: Factor = 0.0
        for term, coefficient in form.items():
            if term.column not in (None, index):
                raise Unsupported
            total = self.rows.plus(total, self._picked(term, coefficient, index))
        return total

    def _picked(self, term: Term, coefficient: Factor, index: Index) -> Factor:
        rows = self.rows
        if self.is_late(term):
            raise Unsupported
        result = rows.pick(term.factor, index)
        if z := term.exp:
            result = rows.times(result, rows.exp(rows.minus(rows.pick(z, index), rows.base(z))))
        if z := term.centred:
            result = rows.times(result, rows.minus(rows.pick(z, index), rows.base(z)))
        gate = term.gate and rows.tensor(rows.pick(rows.wide(term.gate), index))
        return rows.gated(gate and rows.apply(aten.ne.Scalar, gate, 0), rows.times(coefficient, result))

    def computed(self, form: Form) -> fx.Node:
        """All of its elements, in float32, from the values that the forward pass stores."""
        rows = self.rows
        total: Factor = 0.0
        for term, coefficient in form.items():
            element = rows.times(coefficient, rows.from_memory(term.factor))
            if z := term.exp:
                element = rows.times(element, rows.exp(rows.minus(rows.from_memory(z), rows.base(z))))
            if z := term.centred:
                element = rows.times(element, rows.minus(rows.from_memory(z), rows.base(z)))
            element = rows.gated(term.gate and rows.tensor(rows.from_memory(term.gate)), element)
            total = rows.plus(total, rows.gated(term.column and self._is_picked(term.column), element))
        return rows.tensor(total)

    def _is_picked(self, index: Index) -> fx.Node:
        rows = self.rows
        numbers = rows.apply(ops.column_numbers, rows.weights, rows.columns)
        test = rows.apply(aten.eq.Tensor, numbers, rows.editor.cast(rows.safe(index), value(numbers).dtype))
        test.meta[OF_INTEGERS] = True
        return test
