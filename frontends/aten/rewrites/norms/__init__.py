"""Folds RMSNorm and LayerNorm into the products around them, so that no pass reads the activations.

With the rows' scale `r`, RMSNorm's `(x * r * g) @ W` is `r * ((x * g) @ W)`. With the mean `m`, and with
`V = g[:, None] * W`, LayerNorm's is `r * (x @ V - m * V.sum(0))`. `factors` reads a spelling, `finding` finds the
norms, `prices` weighs a LayerNorm, and `forward` and `backward` rewrite them. `heads` is for the norms over each head.
"""

from collections.abc import Callable

import torch
from torch import fx

from matweld.frontends.aten.queries import (
    dependents,
    exact_values,
    forward_pass,
    gradients,
    shape,
    value,
    written,
)
from matweld.frontends.aten.rewrites.editor import Editor
from matweld.frontends.aten.rewrites.norms.backward import Gradient, add_bias_again, adds_bias_later
from matweld.frontends.aten.rewrites.norms.finding import Norm, Statistics, find_norms, is_rounded_product
from matweld.frontends.aten.rewrites.norms.forward import fold, reduce_in_one_pass
from matweld.frontends.aten.rewrites.norms.prices import Prices

WHY_NORM_STAYS = "matweld_why_norm_stays"  # a key of the `meta` of the first product that reads a norm


def fold_norms(editor: Editor, operands_of: Callable[[fx.Node], list[fx.Node]], prices: Prices) -> None:
    graph = editor.graph
    statistics = Statistics(graph)
    if not statistics.squared and not statistics.centred:
        return
    forward, exact = forward_pass(graph), exact_values(graph, operands_of)
    is_training = bool(gradients(graph))
    stale = dependents(graph, written(graph)) if is_training else set()  # what could not be computed again

    def objection(norm: Norm) -> str | None:
        if any(value(product).dtype is not torch.bfloat16 for product in norm.products):
            return "in float16, values that are not normalised yet could overflow"
        if not norm.is_for_products(forward):
            return "another op reads its result, which must be stored anyway"
        if norm.is_centred and not is_rounded_product(norm.x):
            return "its input is no matmul's result in bfloat16, so a large mean would cancel digits"
        if not exact.isdisjoint([*norm.products, *statistics.of(norm.x)]):
            return "it leads to an op that is not known to be continuous, and so is rounded as in eager"
        if norm.is_centred and not prices.allow(norm, is_training):
            return "longer epilogues and a pass over the weights would cost more than its own pass"
        return None

    objections = {norm: objection(norm) for norm in find_norms(sorted(forward), statistics)}
    for norm, why in reversed(objections.items()):  # its `x` may be an earlier norm's product, still in the graph then
        if why:
            norm.products[0].meta[WHY_NORM_STAYS] = why
            continue
        gradient = Gradient(norm, statistics, forward)
        is_safe = not norm.term.may_vanish and stale.isdisjoint(norm.scaled) and exact.isdisjoint(gradient.sums)
        folds_gradient = is_safe and gradient.pays
        if gradient.weight_gradients and not folds_gradient:
            norm.products[0].meta[WHY_NORM_STAYS] = f"folding its gradient would not {'pay' if is_safe else 'be safe'}"
            continue
        with editor.editing(norm.products[0]):
            folded = fold(editor, norm)
            for product, own in folded.items():
                if folds_gradient and own.bias and adds_bias_later(norm, product):
                    add_bias_again(editor, product, own)
                editor.move_to(product)
                editor.substitute(product, editor.reshape(own.result, shape(product)))
            if folds_gradient:
                gradient.rewrite(editor, folded)
            if norm.is_centred:
                editor.move_to(norm.products[0])
                reduce_in_one_pass(editor, norm.x, statistics)
