"""Spells the statistics of a LayerNorm over each head as two means, which the backend can give to an epilogue."""

import operator

from torch import fx

from matweld.frontends.aten.graphs import example
from matweld.frontends.aten.queries import aten, first, is_view, readers, shape, value
from matweld.frontends.aten.rewrites.editor import Editor
from matweld.frontends.aten.rewrites.norms.factors import is_row_reduction
from matweld.frontends.aten.rewrites.norms.forward import WIDE
from matweld.frontends.aten.rewrites.softmax.head import product_before
from matweld.fusion.heads import MAX_HEAD


def split_head_statistics(editor: Editor, node: fx.Node) -> fx.Node | None:
    """A rule for either result of `var_mean`."""
    if node.target is not operator.getitem or not is_row_reduction(both := first(node), aten.var_mean.correction):
        return None
    x = first(both)
    width = shape(x)[-1]
    if both.kwargs.get("correction") != 0 or value(x).dtype is not WIDE or not isinstance(width, int):
        return None
    if any(reader.op == "output" for reader in readers(node, is_view)):  # it is no norm's, and needs memory of its own
        return None
    if width > MAX_HEAD or not (product := product_before(x)) or example(shape(product)[-1]) <= width:
        return None
    mean = editor.call(aten.mean.dim, x, [-1], True)
    if node.args[1] == 1:
        return mean
    centred = editor.call(aten.sub.Tensor, x, mean)
    return editor.call(aten.mean.dim, editor.call(aten.mul.Tensor, centred, centred), [-1], True)
