"""Moves a gather of rows up through the ops that make its source, to where it cancels or reads less."""

import math
import operator

from torch import fx

from matweld.frontends.aten.queries import (
    Size,
    argument,
    aten,
    first,
    is_cast,
    is_one,
    is_pointwise,
    is_reshape,
    is_tensor,
    is_widening,
    readers,
    same,
    shape,
    unreshaped,
    value,
)
from matweld.frontends.aten.rewrites import indices
from matweld.frontends.aten.rewrites.editor import Editor

MAX_DEPTH = 32  # the pointwise ops in a row that a gather passes
_SPLITS = aten.split.Tensor, aten.split_with_sizes.default


class RowGather:
    """Gathers rows by one index. A row is a tensor's last `rank` axes, and the other axes together count the rows."""

    def __init__(self, editor: Editor, index: fx.Node, rank: int) -> None:
        self.editor, self.index, self.rank = editor, editor.reshape(index, [-1]), rank
        self._moved: dict[fx.Node, fx.Node | None] = {}

    def of(self, x: fx.Node) -> fx.Node:
        """The rows of `x`, by a gather that has moved if it could."""
        if moved := self.moved(x):
            return moved
        if is_widening(x := unreshaped(x, self.rank)):
            return self.editor.cast(self.of(first(x)), value(x).dtype)
        return self.editor.call(aten.index.Tensor, self._as_rows(x), [self.index])

    def moved(self, x: fx.Node, depth: int = MAX_DEPTH) -> fx.Node | None:
        """The rows of `x`, if they can be had without a gather from any new tensor that is as large as `x`."""
        x = unreshaped(x, self.rank)
        if x not in self._moved:
            self._moved[x] = self._move(x, depth) if depth else None
        return self._moved[x]

    def repeats_work(self, reader: fx.Node) -> bool:
        """Whether an op that the gather has passed must still be computed, for a node other than `reader`."""
        passed = {x for x, moved in self._moved.items() if moved}
        computed = (x for x in passed if is_pointwise(x) and not is_cast(x) and value(x).is_floating_point())
        found = (x for op in computed for x in readers(op, lambda user: is_reshape(user) or user.target in _SPLITS))
        return any(x is not reader and x not in passed for x in found)

    def _move(self, x: fx.Node, depth: int) -> fx.Node | None:
        editor, index, count = self.editor, self.index, math.prod(self._leading(x))
        if indices.is_arange(index) and same(shape(index), [count]):
            return self._as_rows(x)
        if not self.rank and indices.is_arange(x) and indices.is_within(index, count):
            return editor.cast(index, value(x).dtype)
        if not self.rank and indices.are_inverses(x, index):
            return editor.arange(shape(index)[0], value(x).dtype)
        if (gathered := indices.as_gather(x)) and value(gathered.source).ndim == self.rank + 1:
            composed = RowGather(editor, index, 0).of(gathered.rows)
            return RowGather(editor, composed, self.rank).of(gathered.source)
        if x.target is aten.expand.default and same(self._row(first(x)), self._row(x)):
            return self._of_broadcast(first(x), x) if self._repeats(first(x), x) else None
        if is_widening(x):
            moved = self.moved(first(x), depth - 1)
            return moved and editor.cast(moved, value(x).dtype)
        if not same(shape(index), [count]):  # the ops below would be computed for more rows, or check no index
            return None
        return self._of_pointwise(x, depth - 1) if is_pointwise(x) else self._of_columns(x, depth - 1)

    def _of_pointwise(self, x: fx.Node, depth: int) -> fx.Node | None:
        taken: dict[fx.Node, fx.Node] = {}
        operands = [arg for arg in x.all_input_nodes if is_tensor(arg)]
        varying = [arg for arg in operands if not all(map(is_one, self._leading(arg)))]
        for arg in varying:
            if not same(self._leading(arg), self._leading(x)):
                rows = self._of_broadcast(arg, x) if self._repeats(arg, x) else None
            elif same(self._row(arg), self._row(x)):
                rows = self.moved(arg, depth)
            else:
                rows = RowGather(self.editor, self.index, self.rank).of(arg)
            if rows is None:
                return None
            taken[arg] = rows
        if not varying:
            return None
        # An operand that is the same for all rows keeps an axis if it had one, since that counts in type promotion.
        taken |= {arg: self._as_rows(arg) for arg in operands if arg not in varying and value(arg).ndim > self.rank}
        return self.editor.repeat(x, lambda arg: taken.get(arg, arg))

    def _of_columns(self, x: fx.Node, depth: int) -> fx.Node | None:
        """Passes a slice, or a part of a split, of the last axis."""
        cut = first(x) if x.target is operator.getitem else x
        if cut.target not in (aten.slice.Tensor, *_SPLITS) or not self.rank:
            return None
        is_slice, rank = cut.target is aten.slice.Tensor, value(x).ndim
        if argument(cut, 1 if is_slice else 2, "dim", 0) % rank != rank - 1 or cut.kwargs:
            return None
        if not (rows := self.moved(first(cut), depth)):
            return None
        if is_slice:
            return self.editor.call(cut.target, rows, -1, *cut.args[2:])
        return self.editor.call(operator.getitem, self.editor.call(cut.target, rows, cut.args[1], -1), x.args[1])

    def _repeats(self, x: fx.Node, whole: fx.Node) -> bool:
        """Whether a broadcast to `whole` repeats each row of `x` several times on end, along one axis."""
        own, every = self._leading(x), self._leading(whole)
        return len(own) == len(every) > 0 and is_one(own[-1]) and same(own[:-1], every[:-1])

    def _of_broadcast(self, x: fx.Node, whole: fx.Node) -> fx.Node:
        index = indices.quotient(self.editor, self.index, self._leading(whole)[-1])
        return RowGather(self.editor, index, self.rank).of(x)

    def _as_rows(self, x: fx.Node) -> fx.Node:
        return self.editor.reshape(x, [-1, *self._row(x)])

    def _leading(self, x: fx.Node) -> tuple[Size, ...]:
        return shape(x)[: max(value(x).ndim - self.rank, 0)]

    def _row(self, x: fx.Node) -> tuple[Size, ...]:
        return shape(x)[len(self._leading(x)) :]


def gather(editor: Editor, source: fx.Node, index: fx.Node) -> fx.Node:
    """`source[index.flatten()]`, unmoved."""
    return editor.call(aten.index.Tensor, source, [editor.reshape(index, [-1])])
