"""Makes the offsets of a grouped product by binary search in sorted keys, and recognises a histogram that does so."""

import operator

import torch
from torch import fx

from matweld.frontends.aten.queries import Size, argument, aten, first, is_cast, shape, unreshaped, value
from matweld.frontends.aten.rewrites import indices
from matweld.frontends.aten.rewrites.editor import Editor
from matweld.frontends.aten.rewrites.gathers import gather

MAX_GROUPS = 1024  # a larger table has more rows than a batch reads, and a grouped product visits every group


def order_and_offsets(editor: Editor, ids: fx.Node, groups: Size) -> tuple[fx.Node, fx.Node]:
    """The order that sorts the rows by their ids, and the groups' offsets. A negative id counts from the end."""
    if not indices.is_within(ids, groups):
        ids = gather(editor, editor.arange(groups), ids)  # which also checks them
    if indices.ascending_sort(ids):
        keys, order = ids, editor.arange(shape(ids)[0])
    else:
        sort = editor.call(aten.sort.stable, editor.cast(ids, torch.int32), stable=True)
        keys, order = (editor.call(operator.getitem, sort, position) for position in (0, 1))
    return order, _at_most(editor, keys, groups)


def _at_most(editor: Editor, keys: fx.Node, count: Size) -> fx.Node:
    """For each number from 0 below `count`, how many of the sorted keys are no greater."""
    keys = indices.original(keys)
    numbers = editor.arange(count, value(keys).dtype)
    return editor.call(aten.searchsorted.Tensor, keys, numbers, out_int32=True, right=True)


def _as_running_count(offsets: fx.Node) -> tuple[fx.Node, int] | None:
    """For the cumulative sum of a histogram of sorted integers, with a bin for each from 0: those, and the bins."""
    if offsets.target is not aten.cumsum.default or (histogram := first(offsets)).target is not aten.histc.default:
        return None
    keys, bins = first(histogram), argument(histogram, 1, "bins")
    limits = argument(histogram, 2, "min"), argument(histogram, 3, "max")
    if is_cast(keys) and value(keys).dtype in (torch.float32, torch.float64):
        keys = first(keys)
    # With no more bins than this, the histogram's arithmetic in float32 puts every integer into its own.
    is_exact = isinstance(bins, int) and 1 < bins <= MAX_GROUPS and limits == (0, bins - 1)
    return (keys, bins) if is_exact and indices.is_integer(keys) and indices.ascending_sort(keys) else None


def search_offsets(editor: Editor, node: fx.Node) -> fx.Node | None:
    """Sorted keys are counted by binary search. In a histogram, all threads of a CTA would contend for one bin."""
    if not (counted := _as_running_count(node)) or value(node).dtype not in indices.INDEX_TYPES:
        return None
    keys, bins = indices.original(counted[0]), counted[1]
    ends = _at_most(editor, keys, bins)
    if indices.bounds(keys)[0] >= 0:
        return ends
    negative = editor.call(aten.searchsorted.Tensor, keys, editor.full([bins], 0, value(keys).dtype), out_int32=True)
    return editor.call(aten.sub.Tensor, ends, negative)


def is_past_offsets(mask: fx.Node, offsets: fx.Node) -> bool:
    """Whether the mask is `keys >= n` of sorted keys, and the offsets add up a histogram of only smaller keys."""
    test, counted = unreshaped(mask), _as_running_count(first(offsets) if is_cast(offsets) else offsets)
    if test.target is not aten.ge.Scalar or not counted:
        return False
    (keys, bins), limit = counted, test.args[1]
    is_beyond = isinstance(limit, int) and bins <= limit <= torch.iinfo(value(keys).dtype).max
    return is_beyond and indices.original(first(test)) is indices.original(keys)
