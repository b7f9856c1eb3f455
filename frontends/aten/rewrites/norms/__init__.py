"""Folds RMSNorm and LayerNorm into the products around them, so that no pass reads the activations.

With the rows' scale `r`, RMSNorm's `(x * r * g) @ W` is `r * ((x * g) @ W)`. With the mean `m`, and with
`V = g[:, None] * W`, LayerNorm's is `r * (x @ V - m * V.sum(0))`. `factors` reads a spelling, `finding` finds the
norms, and `forward` and `backward` rewrite them.
"""

from collections.abc import Callable

from torch import fx

from matweld.frontends.aten.graphs import example
from matweld.frontends.aten.queries import (
    aten,
    dependents,
    exact_values,
    forward_pass,
    gradients,
    is_pointwise,
    is_view,
    readers,
    shape,
    value,
    written,
)
from matweld.frontends.aten.rewrites.editor import Editor
from matweld.frontends.aten.rewrites.matmuls import operands
from matweld.frontends.aten.rewrites.norms.backward import Gradient
from matweld.frontends.aten.rewrites.norms.finding import Norm, Statistics, find_norms
from matweld.frontends.aten.rewrites.norms.forward import Folded, fold, reduce_in_one_pass


def fold_norms(editor: Editor, operands_of: Callable[[fx.Node], list[fx.Node]], least_saving: int) -> None:
    """LayerNorm is folded if that saves `least_saving` bytes of traffic, since it needs a pass over the weights."""
    graph = editor.graph
    statistics = Statistics(graph)
    if not statistics.squared and not statistics.centred:
        return
    forward, exact = forward_pass(graph), exact_values(graph, operands_of)
    is_training = bool(gradients(graph))
    stale = dependents(graph, written(graph)) if is_training else set()  # what could not be computed again
    norms = find_norms(sorted(forward), statistics)
    for norm in reversed(norms):  # a norm's `x` may be an earlier norm's product, which is then still in the graph
        if not exact.isdisjoint([*norm.products, *statistics.of(norm.x)]):
            continue
        if norm.is_centred and _saving(norm) < least_saving:
            continue
        gradient = Gradient(norm, statistics, forward)
        is_safe = not norm.term.may_vanish and stale.isdisjoint(norm.scaled) and exact.isdisjoint(gradient.sums)
        folds_gradient = is_safe and gradient.pays
        if gradient.weight_gradients and not folds_gradient:
            continue
        with editor.editing(norm.products[0]):
            folded = fold(editor, norm)
            for product, own in folded.items():
                editor.move_to(product)
                result = _result(editor, product, own, folds_gradient)
                editor.substitute(product, editor.reshape(result, shape(product)))
            if folds_gradient:
                gradient.rewrite(editor, folded)
            if norm.is_centred:
                editor.move_to(norm.products[0])
                reduce_in_one_pass(editor, norm.x, statistics)


def _saving(norm: Norm) -> int:
    """Either pass reads its tensor and writes another of that size."""
    weights = sum(example(value(operands(product)[1]).numel()) for product in norm.products)
    return 2 * value(norm.x).dtype.itemsize * (example(value(norm.x).numel()) - weights)


def _result(editor: Editor, product: fx.Node, own: Folded, saves_unbiased: bool) -> fx.Node:
    """If pointwise ops alone read the result, they add the bias to the saved product, and so only that is saved."""
    if saves_unbiased and own.bias and all(map(is_pointwise, readers(product, is_view))):
        return editor.cast(editor.call(aten.add.Tensor, own.unbiased, own.bias), value(product).dtype)
    return own.result
