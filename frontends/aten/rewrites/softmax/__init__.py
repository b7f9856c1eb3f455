"""Rewrites a softmax over a product's columns, with all that is made of it, so that no pass reads the logits.

`spellings` brings losses into a few ops. `head` finds the values that have the product's columns, and the ops that
consume them. `algebra` writes each such value as a sum of terms that an epilogue can reduce, with `rows` for the values
of each row and `terms` for the sums. `gradients` gives the gradient's products their operand, and `folding` wraps the
result in subgraphs.
"""

from collections.abc import Callable

from torch import fx

from matweld.frontends.aten.rewrites.editor import Editor
from matweld.frontends.aten.rewrites.softmax import spellings
from matweld.frontends.aten.rewrites.softmax.algebra import Algebra
from matweld.frontends.aten.rewrites.softmax.folding import Fold
from matweld.frontends.aten.rewrites.softmax.gradients import Gradients
from matweld.frontends.aten.rewrites.softmax.head import Head, Unsupported, candidates


def fuse_softmaxes(editor: Editor, operands_of: Callable[[fx.Node], list[fx.Node]], pads: bool) -> None:
    if not candidates(editor.graph, *spellings.SPELLED):
        return
    editor.apply(*spellings.RULES)
    for product in (x for x in candidates(editor.graph) if x.users):  # a head's fold erases its gradient's products
        with editor.editing(product):
            spellings.detach_sizes(editor, product)
        with editor.editing(product):
            folds = _rewrite(editor, product, operands_of, pads)
        for fold in folds:
            with editor.editing(fold.product or fold.roots[0]):
                fold.apply(editor, operands_of)


def _rewrite(
    editor: Editor, product: fx.Node, operands_of: Callable[[fx.Node], list[fx.Node]], pads: bool
) -> list[Fold]:
    """Either every op that needs a row's maximum or sum is replaced, or none is."""
    try:
        algebra = Algebra(editor, Head(product, operands_of))
        results = algebra.results()
        gradients = Gradients(algebra, pads)
    except Unsupported:
        return []
    if not algebra.rows.has_softmax_or_pick:
        return []
    algebra.rows.share_stored_values()
    for old, new in (results | gradients.results).items():
        editor.move_to(old)
        editor.replace(old, new)
    spellings.guard_lookups(editor, algebra.rows.targets, algebra.head)
    return gradients.folds
