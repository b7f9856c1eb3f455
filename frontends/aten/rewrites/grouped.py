"""Rules for grouped products: they leave a plain gather as an operand, and sum each group's rows in a fixed order."""

from typing import Any

from torch import fx

from matweld.frontends.aten.graphs import example
from matweld.frontends.aten.grouped_checks import grouped_mm
from matweld.frontends.aten.queries import (
    HALVES,
    argument,
    aten,
    first,
    is_one,
    is_pointwise,
    is_tensor,
    is_view,
    is_zero,
    readers,
    same,
    shape,
    untransposed,
    value,
)
from matweld.frontends.aten.rewrites import indices
from matweld.frontends.aten.rewrites.editor import Editor
from matweld.frontends.aten.rewrites.gathers import gather
from matweld.frontends.aten.rewrites.offsets import MAX_GROUPS, is_past_offsets, order_and_offsets

GROUPED = aten._grouped_mm.default, grouped_mm
ONES = 8  # the columns of ones that add up a group's rows: the 16 bytes that TMA needs of a pitch


def offsets_of(node: fx.Node) -> fx.Node | None:
    """The offsets of a grouped product whose first operand is one matrix."""
    is_grouped = node.target in GROUPED and value(first(node)).ndim == 2
    return argument(node, 2, "offs") if is_grouped and value(node).dtype is value(first(node)).dtype else None


def row_operands(product: fx.Node) -> list[fx.Node]:
    """The matrices whose rows a grouped product cuts into groups, behind their transposes."""
    if offsets_of(product) is None:
        return []
    (a, a_is_transposed), (b, b_is_transposed) = map(untransposed, list[Any](product.args[:2]))
    if value(b).ndim == 3:
        return [] if a_is_transposed else [a]
    return [a, b] if a_is_transposed and not b_is_transposed else []


def with_row_operands(editor: Editor, product: fx.Node, operands: list[fx.Node]) -> fx.Node:
    pair = (operands[0], product.args[1]) if len(operands) == 1 else (editor.transpose(operands[0]), operands[1])
    return editor.call(grouped_mm, *pair, offsets_of(product))


def sum_by_groups(editor: Editor, node: fx.Node) -> fx.Node | None:
    """A scatter-add by sorted ids, such as the gradient of `bias[expert_of_row]`, is ones times each group's rows."""
    scattered = indices.as_scatter(node)
    if not scattered or not scattered.adds or not is_zero(scattered.base) or value(scattered.values).ndim != 2:
        return None
    ids = unclamped = scattered.rows
    while unclamped.target in indices.CLAMPS:
        unclamped = first(unclamped)
    if value(node).ndim != 2 or not indices.ascending_sort(unclamped):
        return None
    if value(node).dtype not in HALVES or example(shape(node)[0]) > MAX_GROUPS:
        return None
    order, offsets = order_and_offsets(editor, ids, shape(node)[0])
    rows, ones = gather(editor, scattered.values, order), editor.full([shape(ids)[0], ONES], 1, value(node).dtype)
    return editor.call(aten.select.int, editor.call(grouped_mm, editor.transpose(ones), rows, offsets), 1, 0)


def as_row_mask(node: fx.Node) -> tuple[fx.Node, fx.Node] | None:
    """For a matrix some of whose rows are set to zero: the column that is true for those, and the matrix before."""
    parts: Any
    if node.target is aten.where.self:
        parts = node.args
    elif node.target is aten.masked_fill.Scalar:
        parts = node.args[1], node.args[2], node.args[0]
    else:
        return None
    mask, fill, matrix = parts
    is_of_rows = value(node).ndim == 2 and same(shape(mask), (shape(node)[0], 1)) and same(shape(matrix), shape(node))
    return (mask, matrix) if is_of_rows and is_zero(fill) and value(matrix).dtype is value(node).dtype else None


def unmask_operands(editor: Editor, node: fx.Node) -> fx.Node | None:
    """A grouped product reads no row past its last offset, so a mask of those rows does nothing."""
    operands, offsets = row_operands(node), offsets_of(node)
    masks = map(as_row_mask, operands)
    plain = [
        mask[1] if offsets and mask and is_past_offsets(mask[0], offsets) else operand
        for operand, mask in zip(operands, masks, strict=True)
    ]
    return None if plain == operands else with_row_operands(editor, node, plain)


def gather_last(editor: Editor, node: fx.Node) -> fx.Node | None:
    """A pointwise op between a gather and a grouped product goes before the gather, if that has fewer rows."""
    if not is_pointwise(node) or not any(node in row_operands(reader) for reader in readers(node, is_view)):
        return None
    varying = [x for x in node.all_input_nodes if is_tensor(x) and value(x).ndim == 2 and not is_one(shape(x)[0])]
    found = {x: gathered for x in varying if (gathered := indices.as_gather(x))}
    if not varying or len(found) < len(varying):
        return None
    source, index = found[varying[0]]
    if value(index).ndim != 1 or example(shape(source)[0] > shape(index)[0]):
        return None
    if any(x.rows is not index or not same(shape(x.source)[:1], shape(source)[:1]) for x in found.values()):
        return None
    return gather(editor, editor.repeat(node, lambda x: found[x].source if x in found else x), index)


RULES = sum_by_groups, unmask_operands, gather_last
