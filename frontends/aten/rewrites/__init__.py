"""Rewrites of an ATen graph that bring gathers, scatters, grouped products, losses and norms into kernels' forms.

`editor` changes a graph. `matmuls` knows its dense products, `indices` proves facts about integer tensors, and
`gathers` moves a gather through other ops. The rules are in `routing`, `decode`, `grouped`, `row_scale`, `offsets`,
`softmax`, `packed` and `norms`. `saving` tells AOTAutograd's partitioner what to compute again.
"""

from collections.abc import Callable

from torch import fx

from matweld.frontends.aten.continuity import discontinuous_operands
from matweld.frontends.aten.rewrites import decode, grouped, offsets, routing
from matweld.frontends.aten.rewrites.editor import Editor
from matweld.frontends.aten.rewrites.norms import fold_norms
from matweld.frontends.aten.rewrites.norms.heads import split_head_statistics
from matweld.frontends.aten.rewrites.norms.prices import UNLESS_WEIGHTS_ARE_LARGER, Prices
from matweld.frontends.aten.rewrites.packed import unpack_gradients, unpack_products
from matweld.frontends.aten.rewrites.row_scale import RowScaleMover
from matweld.frontends.aten.rewrites.softmax import fuse_softmaxes


def rewrite_graph(
    graph: fx.Graph,
    operands_of: Callable[[fx.Node], list[fx.Node]] = discontinuous_operands,
    pads: bool = False,
    prices: Prices | None = UNLESS_WEIGHTS_ARE_LARGER,
) -> bool:
    """Rewrites a graph that has no mutation, and returns whether it changed.

    `operands_of` gives the operands in which a node is discontinuous. What a rule assumes of sizes becomes a guard.
    With `pads`, a product's operand may get a padded pitch, which costs Inductor's code nothing.
    With no `prices`, no norm is folded.
    """
    editor = Editor(graph)
    editor.apply(*routing.RULES, decode.group_batches, *grouped.RULES)
    # These need the final operands and products, and the rules above need the histograms.
    editor.apply(RowScaleMover(graph, operands_of).move, routing.move_gather, offsets.search_offsets)
    fuse_softmaxes(editor, operands_of, pads)
    unpack_products(editor)
    if prices:
        fold_norms(editor, operands_of, prices)
    editor.apply(split_head_statistics)
    unpack_gradients(editor)
    return editor.has_changed
