"""Reads a head's ops as sums of terms, and gives each of its reductions in terms of what an epilogue computes."""

from collections.abc import Sequence
from typing import Any

from torch import fx

from matweld.frontends.aten.queries import (
    Size,
    aten,
    first,
    is_cast,
    is_pointwise,
    is_reshape,
    is_tensor,
    is_zero,
    shape,
    value,
)
from matweld.frontends.aten.rewrites.editor import Editor
from matweld.frontends.aten.rewrites.softmax.head import (
    SOFTMAX_GRADIENTS,
    SOFTMAXES,
    SUMS,
    Head,
    Place,
    Unsupported,
    Window,
    alike,
    axes_of,
    count,
    index_of_each_row,
    moved,
    source_of,
)
from matweld.frontends.aten.rewrites.softmax.rows import Factor, Rows
from matweld.frontends.aten.rewrites.softmax.terms import ONE, Form, Term, Terms
from matweld.fusion.pointwise import overloads

_ADDS = dict.fromkeys(overloads("add.Tensor add.Scalar"), 1.0) | dict.fromkeys(overloads("sub.Tensor sub.Scalar"), -1.0)
_MULTIPLIES, _DIVIDES = overloads("mul.Tensor mul.Scalar"), overloads("div.Tensor div.Scalar")
_SCATTERS = overloads("scatter.value scatter.src scatter_add index_put")
_SPREADS = overloads("expand select_backward")
# These multiply their first operand by a function of the others.
_GRADIENTS = overloads(
    "tanh_backward sigmoid_backward gelu_backward silu_backward threshold_backward hardtanh_backward"
)


class Algebra:
    """`tangents` are the gradients in which the coefficients are linear, each with its value in the one shape. With
    `mixes_rows`, a row's coefficient may depend on the logits of other rows."""

    def __init__(self, editor: Editor, head: Head) -> None:
        self.editor, self.head, self.rows = editor, head, Rows(editor, head)
        self.terms = Terms(self.rows)
        self.tangents: dict[fx.Node, fx.Node] = {}
        self.mixes_rows = False
        self._forms: dict[fx.Node, Form] = {}
        self._row_values: dict[tuple[fx.Node, bool], Factor] = {}

    def results(self) -> dict[fx.Node, fx.Node]:
        """The new value of each reduction."""
        results = {}
        for node in self.head.reductions:
            self.editor.move_to(node)
            source, place = first(node), self.head.places[first(node)]
            new = self.rows.lowered(self._reduced(node, place), place.window)
            if node.target in SUMS and len(axes := axes_of(node)) > 1:
                sizes = [1 if axis == place.axis else size for axis, size in enumerate(shape(source))]
                op = aten.mean.dim if _is_mean(node) else aten.sum.dim_IntList
                new = self.editor.call(op, self.rows.reshape(new, sizes), axes)
            results[node] = self.rows.reshape(new, shape(node))
        return results

    def _reduced(self, node: fx.Node, place: Place) -> Factor:
        rows, terms, form = self.rows, self.terms, self.form(first(node), place, shape(first(node)))
        if node.target in SUMS:
            total = rows.tensor(terms.sum(form))
            return rows.apply(aten.div.Tensor, total, rows.columns) if _is_mean(node) else total
        if node.target is aten.gather.default:
            return terms.pick(form, rows.index(list[Any](node.args)[2], place.window))
        if index := node.target is aten.index.Tensor and index_of_each_row(node):
            return terms.pick(form, rows.index(index, place.window, wraps=True))
        z, rest = terms.as_shifted(form)
        if node.target is aten.logsumexp.default:
            return rows.plus(rest, rows.apply(aten.log.default, rows.exp_sum(z)))
        return rows.plus(self._excess(z), rest) if first(node) in self.head.normalized else rows.maximum(z)

    def _excess(self, z: fx.Node) -> fx.Node:
        """The maximum less the base, which is zero unless the maximum is not finite."""
        return self.rows.minus(self.rows.maximum(z), self.rows.base(z))

    # Values with columns

    def form(self, x: Any, place: Place, like: Sequence[Size]) -> Form:
        """An operand that broadcasts to the shape `like`, which has `place`."""
        if is_zero(x):
            return {}
        axis = place.axis - len(like)
        if not is_tensor(x) or -axis > value(x).ndim or alike([shape(x)[axis]], [1]):
            return {ONE: self._row_value(x, [*like[: place.axis], 1, *like[place.axis + 1 :]], place.window)}
        if x.target is aten.expand.default and not is_reshape(x):
            return self.form(first(x), place, like)
        if x in self._forms:
            return self._forms[x]
        is_local = x in self.head.places and x not in self.head.normalized and x not in self.head.late
        is_whole = alike(shape(x), like)
        own = self._computed(x, place, like) if not is_local and (is_whole or is_pointwise(x)) else None
        if own is None:
            return {Term(factor=self._local(x, place, like)): 1.0}
        if is_whole:
            self._forms[x] = own
        return own

    def _computed(self, node: fx.Node, place: Place, like: Sequence[Size]) -> Form | None:
        rows, terms, op, args = self.rows, self.terms, node.target, list[Any](node.args)

        def form(x: Any) -> Form:
            return self.form(x, place, like)

        if (source := source_of(node)) and (above := moved(node, place, True)):
            own = self.form(source, above, shape(source))
            inside = rows.inside(above.window) if above.window and not place.window else None
            own = {term: rows.gated(inside, coefficient) for term, coefficient in own.items()}
            # A dropped row of -inf would give zero times -inf.
            return terms.multiply(own, {Term(gate=inside): 1.0}) if inside and any(x.centred for x in own) else own
        if is_cast(node) and value(node).is_floating_point() and self._is_worked_out(args[0]):
            return form(args[0])
        if op in _SCATTERS:
            return self._scattered(node, place)
        if not self._is_worked_out(node):
            return None
        if op in _ADDS and not node.kwargs:
            left, right = form(args[0]), terms.scaled(form(args[1]), _ADDS[op])
            is_shift = args[0] not in self.head.normalized and node not in self.head.late and {*right} == {ONE}
            if is_shift and args[0] in self.head.places:
                (term,) = left
                return terms.shifted(rows.logits(rows.tensor(term.factor)), rows.times(form(args[1])[ONE], -_ADDS[op]))
            return terms.add(left, right)
        if op is aten.neg.default:
            return terms.scaled(form(args[0]), -1.0)
        if op in _MULTIPLIES:
            return terms.multiply(form(args[0]), form(args[1]))
        if str(op) == "prims.fma.default":  # which Inductor defines
            return terms.add(terms.multiply(form(args[0]), form(args[1])), form(args[2]))
        if op in _DIVIDES:
            if {*(divisor := form(args[1]))} == {ONE}:
                return {term: rows.over(coefficient, divisor[ONE]) for term, coefficient in form(args[0]).items()}
            return terms.multiply(form(args[0]), {Term(factor=rows.over(1.0, self._local(args[1], place, like))): 1.0})
        if op in _GRADIENTS:
            factor = self.editor.repeat(
                node, lambda x: rows.tensor(1.0) if x is args[0] else self._local(x, place, like)
            )
            return terms.multiply(form(args[0]), {Term(factor=rows.noted(factor)): 1.0})
        if op in (aten.where.self, aten.masked_fill.Scalar):
            mask, if_true, if_false = args if op is aten.where.self else (args[1], args[2], args[0])
            if mask in self.head.normalized:
                raise Unsupported
            gate = rows.local(mask, place, like)
            sides = (if_true, gate), (if_false, rows.apply(aten.logical_not.default, gate))
            return terms.add(*(terms.multiply(form(x), {Term(gate=own): 1.0}) for x, own in sides))
        if op is aten.exp.default:
            z, rest = terms.as_shifted(form(args[0]))
            return {Term(exp=z): rows.exp(rest)} if Term(centred=z) in form(args[0]) else None
        if op in (*SOFTMAXES, *SOFTMAX_GRADIENTS) and axes_of(node) == [place.axis]:
            return self._softmax(op, *map(form, args[: 1 + (op in SOFTMAX_GRADIENTS)]))
        return None

    def _is_worked_out(self, node: fx.Node) -> bool:
        """Whether the node's op is read. Any other node is a factor as it is."""
        while is_cast(node) or is_reshape(node):
            if node in self.head.normalized or node in self.head.late:
                return True
            node = first(node)
        return node in self.head.normalized or node in self.head.late or node.target in _SCATTERS

    def _local(self, x: fx.Node, place: Place, like: Sequence[Size]) -> fx.Node:
        if x in self.head.normalized:
            raise Unsupported
        return self.rows.wide(self.rows.local(x, place, like))

    def _scattered(self, node: fx.Node, place: Place) -> Form | None:
        """One element of each row, in zeros."""
        rows, args, is_put = self.rows, list[Any](node.args), node.target is aten.index_put.default
        sizes = [1 if axis == place.axis else size for axis, size in enumerate(shape(node))]
        if is_put:
            index, fits = index_of_each_row(node), place.axis == 1
        else:
            index, fits = args[2], axes_of(node) == [place.axis] and alike(shape(args[2]), sizes)
            fits &= not is_tensor(args[3]) or alike(shape(args[3]), sizes)
        if not (index and fits and is_zero(args[0])):
            return None
        coefficient = self._row_value(args[2 if is_put else 3], shape(index), place.window)
        return {Term(column=rows.index(index, place.window, is_put)): coefficient}

    def _softmax(self, op: Any, x: Form, result: Form | None = None) -> Form:
        """For a gradient, `x` is that of the `result`."""
        rows, terms = self.rows, self.terms
        if result is None:
            z, _ = terms.as_shifted(x)
            excess = rows.times(self._excess(z), 0.0)  # NaN where the maximum is not finite, as in eager
            if op is aten._softmax.default:
                return {Term(exp=z): rows.plus(rows.over(1.0, rows.exp_sum(z)), excess)}
            return {Term(centred=z): 1.0, ONE: rows.minus(excess, rows.apply(aten.log.default, rows.exp_sum(z)))}
        if op is aten._softmax_backward_data.default:
            weighted = terms.multiply(x, result)
            return terms.add(weighted, terms.scaled(result, rows.times(terms.sum(weighted), -1.0)))
        z, rest = terms.as_shifted(result)
        return terms.add(x, {Term(exp=z): rows.times(rows.exp(rest), rows.times(terms.sum(x), -1.0))})

    # Values of each row

    def _row_value(self, x: Any, sizes: Sequence[Size], window: Window | None) -> Factor:
        """In float32. `x` broadcasts to these `sizes`, which hold the rows of the window."""
        if not isinstance(x, fx.Node):
            return float(x)
        if not is_tensor(x):
            return self.rows.apply(aten.mul.Tensor, self.rows.tensor(1.0), x)
        return self.rows.wide(self._lifted(x, sizes, window))

    def _lifted(self, node: fx.Node, sizes: Sequence[Size], window: Window | None) -> fx.Node:
        """What follows from the reductions is computed again from their new values, with no rounding to 16 bits."""
        head, rows, elements = self.head, self.rows, count(shape(node))
        is_scalar, is_each = alike([elements], [1]), alike([elements], [count(sizes)])
        key = node, bool(window)
        if key in self._row_values:
            return rows.tensor(self._row_values[key])
        own: Factor | None = None
        if (node in head.dependent or node in head.late) and (is_scalar or is_each):
            own = self._recomputed(node, is_each, window)
        if own is None:
            own = rows.raised(node, sizes, window)
            if scalars := self._scalars_behind(node):
                self.tangents |= {x: x for x in scalars}
            elif node in head.late:
                self.tangents[node] = own
            self.mixes_rows |= node in head.dependent and node not in head.late
        if is_scalar or is_each:
            self._row_values[key] = own
        return rows.tensor(own)

    def _recomputed(self, node: fx.Node, is_each: bool, window: Window | None) -> Factor | None:
        head, rows, sizes = self.head, self.rows, shape(node) if is_each else self.rows.shape
        if node in head.reductions:
            return self._reduced(node, head.places[first(node)]) if is_each else None
        if node.target is aten.sum.dim_IntList and is_each and node in head.late and len(axes := axes_of(node)) == 1:
            is_along = alike([shape(first(node))[axes[0]]], [head.columns])
            return self._reduced(node, Place(axes[0], window)) if is_along else None
        is_float_cast = is_cast(node) and value(node).is_floating_point() and value(first(node)).is_floating_point()
        if is_reshape(node) or is_float_cast or node.target is aten.expand.default:
            is_same = is_float_cast or is_reshape(node)
            return self._lifted(first(node), shape(first(node)) if is_same and is_each else sizes, window)
        if not is_pointwise(node) or (node in head.late and not self._is_linear(node, is_each)):
            return None

        def operand(x: fx.Node) -> fx.Node:
            own = self._lifted(x, sizes, window)
            return rows.wide(own) if value(own).is_floating_point() else own

        return rows.noted(self.editor.repeat(node, operand))

    def _scalars_behind(self, node: fx.Node) -> list[fx.Node]:
        """The scalar gradients that a gradient only spreads and weighs, with no need of the product, if that is so."""
        head = self.head
        if node not in head.late or not is_tensor(node):
            return []
        is_move = source_of(node) or is_cast(node) or node.target in _SPREADS
        is_move = is_move or (node.target is aten.select_scatter.default and is_zero(node.args[0]))
        inputs = [x for x in node.all_input_nodes if is_tensor(x) and (x in head.late or x in head.dependent)]
        found = [self._scalars_behind(x) for x in inputs] if is_move or self._is_linear(node, False) else []
        if found and all(found):
            return [x for scalars in found for x in scalars]
        return [] if value(node).ndim else [node]

    def _is_linear(self, node: fx.Node, is_each: bool) -> bool:
        """Whether a gradient is linear in earlier ones. A scalar must also need nothing of the product."""
        late, args = self.head.late, list[Any](node.args)
        if not is_each and any(x in self.head.dependent and x not in late for x in node.all_input_nodes):
            return False
        if node.target in _MULTIPLIES or node.target in _DIVIDES:
            return (args[1] in late) != (args[0] in late) and (node.target in _MULTIPLIES or args[0] in late)
        if node.target is aten.masked_fill.Scalar:
            return args[1] not in late and is_zero(args[2])
        if node.target is aten.where.self:
            return args[0] not in late and all(x in late or is_zero(x) for x in args[1:])
        return node.target is aten.neg.default or (node.target in _ADDS and all(x in late for x in args))


def _is_mean(node: fx.Node) -> bool:
    return node.target in (aten.mean.dim, aten.mean.default)
