"""Gives the products of a head's gradient their operand, in one of three ways.

- The forward pass stores exponentials, which are the dense part of the gradient but for a scale of each row. The one
  column of each row that a loss picks is added in float32, in the epilogue. No pass over the logits is left.
- Any other gradient is computed from the stored logits, in one pass.
- If the gradient is a scalar times what the forward pass knows, and the logits are large, that pass computes the
  products in either way for a scalar of 1, in chunks of rows. They wait in float32 for the real one.
"""

from typing import Any, NamedTuple

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import guard_or_false

from matweld.frontends.aten.queries import CAST, aten, is_tensor, shape, value
from matweld.frontends.aten.rewrites.softmax.algebra import Algebra
from matweld.frontends.aten.rewrites.softmax.folding import Fold
from matweld.frontends.aten.rewrites.softmax.head import (
    MATRIX_PRODUCTS,
    Place,
    Unsupported,
    alike,
    axes_of,
    count,
    source_of,
)
from matweld.frontends.aten.rewrites.softmax.rows import Factor
from matweld.frontends.aten.rewrites.softmax.terms import Form
from matweld.frontends.aten.rules import softmax as ops
from matweld.frontends.aten.rules import subgraph
from matweld.fusion.softmax import padded


class Consumer(NamedTuple):
    """An op that contracts a gradient `[rows, columns]`: with a matrix `[columns, n]`, or along its rows with one of
    `[rows, n]` or with ones. With `is_transposed`, it gives the transpose of that product."""

    node: fx.Node
    form: Form
    along_rows: bool
    other: fx.Node | None
    is_transposed: bool


class Operand(NamedTuple):
    """A gradient as `dense` times a scale, plus `picked` in the `column` of each row."""

    dense: fx.Node
    scale: fx.Node | None = None
    picked: fx.Node | None = None
    column: fx.Node | None = None


class Gradients:
    """`results` has the new values of the gradient's ops, and `folds` the subgraphs that are due once they are in."""

    def __init__(self, algebra: Algebra, pads: bool) -> None:
        self.algebra, self.pads = algebra, pads
        self.editor, self.head, self.rows, self.terms = algebra.editor, algebra.head, algebra.rows, algebra.terms
        self.results: dict[fx.Node, fx.Node] = {}
        self.folds = [Fold("softmax", self.head.product)]
        found = [self._consumer(node) for node in self.head.consumers]
        consumers = [x for x in found if x]
        self._index = next((term.column for x in consumers for term in x.form if term.column), None)
        is_plain = bool(consumers) and all(found) and not self.rows.stored
        is_plain = is_plain and not any(self.terms.is_late(term) for x in consumers for term in x.form)
        has_exponentials = is_plain and self._has_one_dense_term(consumers)
        if is_plain and self._may_chunk(consumers):
            self._in_chunks(consumers, has_exponentials)
        elif has_exponentials:
            for consumer in consumers:
                self.editor.move_to(consumer.node)
                total = self._contracted(consumer, self._stored(consumer.form))
                self.results[consumer.node] = root = self._as_it_was(consumer, total)
                self.folds.append(Fold("softmax_gradient", None, [root]))
        else:
            for node, known in zip(self.head.consumers, found, strict=True):
                self._from_logits(node, known)

    def _consumer(self, node: fx.Node) -> Consumer | None:
        head = self.head
        gradient, *others = head.gradients_of(node)
        axis, window = place = head.places[gradient]
        if others or window or not is_tensor(node) or head.product.target not in MATRIX_PRODUCTS:
            return None
        self.editor.move_to(node)
        form = self.algebra.form(gradient, place, shape(gradient))
        if node.target is aten.sum.dim_IntList and alike([count(shape(node))], [head.columns]):
            return Consumer(node, form, True, None, False) if axis not in axes_of(node) else None
        if node.target is not aten.mm.default or node.args[0] is node.args[1]:
            return None
        side = node.args.index(gradient)
        other: Any = node.args[1 - side]
        if other in head.late or other in head.dependent:
            return None
        return Consumer(node, form, side == axis, self.editor.transpose(other) if side else other, bool(side))

    # The operand

    def _has_one_dense_term(self, consumers: list[Consumer]) -> bool:
        """Only bfloat16 has the range for exponentials that are not normalized."""
        terms = {term for consumer in consumers for term in consumer.form}
        dense = [term for term in terms if not term.column]
        if len(dense) != 1 or not dense[0].exp or dense[0].centred or len({x.column for x in terms} - {None}) > 1:
            return False
        operands = self.rows.weights, *(x.other for x in consumers if x.other)
        return all(dense[0] in x.form for x in consumers) and all(value(x).dtype is torch.bfloat16 for x in operands)

    def _stored(self, form: Form) -> Operand:
        rows, terms = self.rows, self.terms
        (dense,) = (term for term in form if not term.column)
        index = self._index
        z, safe = dense.exp, index and rows.safe(index)
        assert z is not None
        stored = rows.apply(ops.exponentials, z, rows.maximum(z), terms.weights(dense), safe)
        to_base = rows.exp(rows.minus(rows.apply(ops.band, rows.maximum(z)), rows.base(z)))
        scale = rows.times(form[dense], to_base)
        if dense.gate and value(dense.gate).ndim > 1:
            scale = terms.where_open(dense, scale)
        picked = index and rows.tensor(terms.pick(form, index))
        return Operand(self.editor.add(ops.unpadded, stored, rows.columns), rows.tensor(scale), picked, safe)

    def _computed(self, form: Form, dtype: torch.dtype) -> fx.Node:
        whole = self.rows.expand(self.terms.computed(form), shape(self.head.product))
        return self.editor.cast(whole, dtype)

    def _in_range(self, form: Form) -> Operand:
        """The gradient for a scalar of 1. In float16 it is scaled, since the real scalar may be large."""
        rows, dtype = self.rows, value(self.rows.weights).dtype
        if dtype is not torch.float16:
            return Operand(self._computed(form, dtype))
        bound: Factor = 0.0
        for term, coefficient in form.items():  # the exponentials are at most 1, with or without their exponents
            bound = rows.plus(bound, rows.times(rows.magnitude(coefficient), rows.magnitude(term.factor)))
        unit = rows.apply(ops.half_unit, rows.tensor(bound))
        return Operand(self._computed({term: rows.over(x, unit) for term, x in form.items()}, dtype), unit)

    # The products

    def _contracted(self, consumer: Consumer, operand: Operand) -> fx.Node:
        """In float32. Its nodes are its own, so that it can be a subgraph."""
        add, other, (dense, scale, picked, index) = self.editor.add, consumer.other, operand
        dtype, is_of_rows = value(dense).dtype, scale is not None and value(scale).ndim > 0
        if consumer.along_rows:
            weighted = other
            if is_of_rows or not other:
                factors = other or self.rows.tensor(1.0), scale if is_of_rows else self._ones()
                weighted = add(CAST, add(ops.scaled_rows, *factors), dtype)
            total = add(ops.wide_product, add(aten.permute.default, dense, [1, 0]), weighted)
        else:
            total = add(ops.wide_product, dense, other)
        if scale and not (consumer.along_rows and is_of_rows):
            total = add(aten.mul.Tensor, total, add(ops.once, scale))
        if not picked:
            return total
        if not other:
            sparse = add(ops.sums_by_column, picked, index, self.rows.columns)
        elif consumer.along_rows:
            firsts = add(ops.first_rows, index, self.rows.columns)
            sums = add(ops.sums_by_first_row, add(ops.scaled_rows, other, picked), index, firsts)
            sparse = add(aten.index.Tensor, sums, [firsts])
        else:
            sparse = add(aten.mul.Tensor, add(ops.rows_at, other, index), add(ops.once, picked))
        return add(aten.add.Tensor, total, sparse)

    def _ones(self) -> fx.Node:
        return self.editor.full(self.rows.shape, 1.0, torch.float32)

    def _as_it_was(self, consumer: Consumer, total: fx.Node) -> fx.Node:
        """In the dtype and the layout of the consumer's own result."""
        total = self.editor.cast(total, value(consumer.node).dtype)
        if not consumer.is_transposed:
            return total
        return self.editor.add(aten.clone.default, self.editor.transpose(total), memory_format=torch.contiguous_format)

    def _from_logits(self, node: fx.Node, consumer: Consumer | None) -> None:
        columns = self.rows.columns
        if consumer and consumer.other and self.pads and isinstance(columns, int) and columns % 8:
            self.editor.move_to(node)
            self.results[node] = self._with_padded_pitch(consumer, columns)
            return
        for gradient in self.head.gradients_of(node):
            self.editor.move_to(node if is_tensor(node) else gradient)  # the graph's output has no value of its own
            while self.head.places[gradient] != Place(value(gradient).ndim - 1) or source_of(gradient):
                if (source := source_of(gradient)) not in self.head.normalized or self.head.places[source].window:
                    break
                gradient = source
            if (place := self.head.places[gradient]) != Place(value(gradient).ndim - 1):
                raise Unsupported
            form = self.algebra.form(gradient, place, shape(gradient))
            self.results[gradient] = self.rows.reshape(self._computed(form, value(gradient).dtype), shape(gradient))

    def _with_padded_pitch(self, consumer: Consumer, columns: int) -> fx.Node:
        """The consumer's product, on a gradient that a kernel can load with no copy."""
        call, transpose = self.editor.call, self.editor.transpose
        gradient = self._computed(consumer.form, value(consumer.node).dtype)
        whole = call(aten.constant_pad_nd.default, gradient, [0, padded(columns) - columns])
        gradient = call(aten.slice.Tensor, whole, 1, 0, columns)
        left, right = transpose(gradient) if consumer.along_rows else gradient, consumer.other
        assert right is not None
        return call(
            aten.mm.default, *((transpose(right), transpose(left)) if consumer.is_transposed else (left, right))
        )

    # Chunks

    def _may_chunk(self, consumers: list[Consumer]) -> bool:
        """Chunks must save more than the products take in float32."""
        tangents = list(self.algebra.tangents.values())
        if self.algebra.mixes_rows or len(tangents) != 1 or value(tangents[0]).ndim:
            return False
        terms = [pair for consumer in consumers for pair in consumer.form.items()]
        if self.rows.is_affine or any(
            x not in self.rows.of_tangents or (term.centred and not term.exp) for term, x in terms
        ):
            return False
        (tokens, columns), depth = shape(self.head.product), shape(self.rows.weights)[0]
        rows, elements = subgraph.CHUNK_ROWS, subgraph.CHUNK_ELEMENTS
        conditions = tokens > 2 * rows, tokens * columns > 2 * elements, tokens > rows + 2 * depth, columns > 2 * depth
        return all(map(guard_or_false, conditions))

    def _in_chunks(self, consumers: list[Consumer], has_exponentials: bool) -> None:
        editor, rows, (tangent,) = self.editor, self.rows, self.algebra.tangents.values()
        editor.move_to(self.head.product)
        known: dict[fx.Node, fx.Node] = {tangent: editor.full([], 1.0, value(tangent).dtype)}

        def for_one(node: fx.Node) -> fx.Node:
            if node not in known:
                is_new = node in rows.of_tangents
                known[node] = rows.noted(editor.repeat(node, for_one)) if is_new else node
            return known[node]

        totals, operands, whole = {}, {}, {rows.weights}
        for consumer in consumers:
            if consumer.other and not consumer.along_rows:  # in `x @ x.T` the same tensor is cut into chunks too
                whole.add(alias := editor.add(aten.alias.default, consumer.other))
                consumer = consumer._replace(other=alias)
            form = {term: for_one(x) if isinstance(x, fx.Node) else x for term, x in consumer.form.items()}
            key = tuple(form.items())
            if key not in operands:
                operands[key] = self._stored(form) if has_exponentials else self._in_range(form)
            totals[consumer.node] = self._contracted(consumer, operands[key])
        for consumer in consumers:
            editor.move_to(consumer.node)
            scaled = editor.call(aten.mul.Tensor, totals[consumer.node], rows.wide(tangent))
            self.results[consumer.node] = self._as_it_was(consumer, scaled)
        summed = [totals[x.node] for x in consumers if x.along_rows]
        self.folds = [
            Fold("chunked_softmax", self.head.product, list(totals.values()), summed, whole, self.head.columns)
        ]
