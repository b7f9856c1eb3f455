"""Makes Inductor's code round the values that `rounding` has marked. Left alone, it keeps them in fp32.

Its own `emulate_precision_casts` would not do: that also rounds the 0.3 of `x * 0.3`, which eager does not, and
leaves the result of a reduction unrounded.
"""

from typing import Any

import torch
from torch import fx
from torch.types import py_sym_types

from matweld.frontends.aten.queries import CAST, HALVES
from matweld.frontends.inductor import nodes, rounding
from matweld.fusion.dtypes import data_type
from matweld.runtime.torch_private import inductor_ops, make_pointwise, register_lowering, tree_leaves

aten = torch.ops.aten

_COMPARISONS = aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge
# These only move values. A barrier after one would keep Inductor from writing it in place.
_MOVES = aten.index_put, aten.scatter, aten.slice_scatter, aten.select_scatter, aten.copy_

torch.library.define("matweld::rounded", "(Tensor x) -> Tensor", tags=[torch.Tag.pointwise])
torch.library.impl("matweld::rounded", "CompositeExplicitAutograd", lambda x: x.clone())
_ROUNDED = torch.ops.matweld.rounded.default


@register_lowering(_ROUNDED, type_promotion_kind=None)
def _lower(x: Any) -> Any:
    """Rounds by a bitcast, since Inductor's C++ cancels a cast down with the next cast up."""
    dtype = x.get_dtype()

    def rounded(value: Any) -> Any:
        narrow = inductor_ops.to_dtype(value, dtype, use_compute_types=False)
        bits = inductor_ops.to_dtype_bitcast(narrow, torch.int16, dtype)
        return inductor_ops.to_dtype_bitcast(bits, dtype, torch.int16)

    return make_pointwise(rounded)(x)


def insert(graph: fx.Graph) -> None:
    """Adds a barrier where Inductor's code reads a marked value that it may have computed and never stored."""
    for reader in list(graph.nodes):
        if rounding.is_marked(reader):
            reader.meta.pop("low_precision_pointwise_barrier", None)
        if not nodes.is_generated(reader) or nodes.is_view(reader) or isinstance(reader.meta.get("val"), py_sym_types):
            continue
        if _packet(reader) in _COMPARISONS:
            _promote(reader)
        for arg in reader.all_input_nodes:
            source = nodes.source(arg)
            if rounding.is_rounded(source) and nodes.is_half(arg) and _packet(source) not in _MOVES:
                reader.replace_input_with(arg, inserted(reader, _ROUNDED, arg))


def _promote(comparison: fx.Node) -> None:
    """Rounds a number, or a wider tensor of rank 0, to the operands' common dtype, in which eager compares them."""
    values: Any = fx.map_arg(comparison.args, lambda x: x.meta["val"])
    if any(isinstance(x, py_sym_types) for x in values) or (dtype := torch.result_type(*values)) not in HALVES:
        return
    for position, arg in enumerate(comparison.args):
        if not isinstance(arg, fx.Node):
            comparison.update_arg(position, data_type(dtype).rounded(values[position]))
        elif values[position].dtype is not dtype:
            comparison.update_arg(position, inserted(comparison, _ROUNDED, inserted(comparison, CAST, arg, dtype)))


def inserted(before: fx.Node, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
    """Adds a call of the op, with its fake value."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(op, args, kwargs)
    values, named = fx.map_arg((args, kwargs), lambda x: x.meta["val"])
    with tree_leaves(values)[0].fake_mode:
        node.meta["val"] = op(*values, **named)
    return node


def _packet(node: fx.Node) -> Any:
    return getattr(node.target, "overloadpacket", None)
