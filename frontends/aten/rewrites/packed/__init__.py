"""Takes a product with a packed weight apart, so that each part has its own epilogue and no gradient is concatenated.

`chain` follows an axis through views and pointwise ops. `products` splits a product that is read in slices, and
`gradients` distributes over the concatenation of their gradients.
"""

from matweld.frontends.aten.rewrites.editor import Editor
from matweld.frontends.aten.rewrites.packed.gradients import distribute_gradients
from matweld.frontends.aten.rewrites.packed.products import split_products


def unpack_products(editor: Editor) -> None:
    """After this, a packed weight with ops on its parts looks like several weights to the other rewrites."""
    if weights := split_products(editor):
        distribute_gradients(editor, weights)


def unpack_gradients(editor: Editor) -> None:
    """It follows the rewrites that scale a gradient or sum its rows. A product that those read whole splits now."""
    if distribute_gradients(editor):
        split_products(editor)
