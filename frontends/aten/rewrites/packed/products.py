"""`linear(x, w).split(sizes, -1)` becomes a product for each slice of `w`, if ops follow for its epilogue."""

import itertools
from fractions import Fraction
from functools import partial

from torch import fx
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from matweld.frontends.aten.graphs import example
from matweld.frontends.aten.queries import (
    argument,
    aten,
    first,
    gradients,
    is_pointwise,
    is_view,
    readers,
    same,
    value,
    viewed,
)
from matweld.frontends.aten.rewrites.editor import Editor
from matweld.frontends.aten.rewrites.matmuls import BATCHED, MATMULS, first_operand, operands
from matweld.frontends.aten.rewrites.packed.chain import ALIGNED, Chain, Cut, is_sized, sliced
from matweld.fusion.partition.siblings import MAX_PARTS
from matweld.runtime.torch_private import enable_python_dispatcher

# With the position of their argument `dim`
_SPLITS = {aten.split.Tensor: 2, aten.split_with_sizes.default: 2, aten.unsafe_split.Tensor: 2, aten.unbind.int: 1}
_JOINS = aten.cat.default, aten.stack.default


def split_products(editor: Editor) -> set[fx.Node]:
    """Returns the weights of the products that it has split."""
    weights, of_tangents = set(), gradients(editor.graph)
    pending = [node for node in editor.graph.nodes if node.target in MATMULS and node not in of_tangents]
    pending = [x for x in pending if is_sized(x) and value(operands(x)[1]).ndim > 1]
    while pending:
        product = pending.pop()
        chain = Chain(editor, product, value(product).ndim - 1, (*_SPLITS, aten.slice.Tensor, aten.select.int))
        if (cuts := _cuts(chain)) and _pays(cuts, of_tangents):
            weights.add(viewed(operands(product)[1]))
            chain.guard()
            for bound in (value(x) for reader, _ in chain.ends for x in reader.all_input_nodes[1:]):
                same([bound], [example(bound)])
            with editor.editing(product):
                of_root = partial(_part_of_product, editor, product)
                for node, (whole, cut) in cuts.items():
                    _substitute(editor, node, chain.part(whole, cut, of_root), chain.axes[whole])
                pending += {chain.part(product, cut, of_root): None for _, cut in cuts.values()}
                chain.release_sizes()
    return weights


def _cuts(chain: Chain) -> dict[fx.Node, tuple[fx.Node, Cut]]:
    """The slices in which the chain ends, each with its operand. There are none unless nothing else reads it."""
    found, width = dict[fx.Node, tuple[fx.Node, Cut]](), chain.width(chain.root)
    for reader, whole in chain.ends:
        ranges = _ranges(reader, chain.axes[whole], size := chain.width(whole))
        if not ranges:
            return {}
        found |= {node: (whole, (Fraction(x.start, size), Fraction(x.stop, size))) for node, x in ranges.items()}
    cuts = sorted({cut for _, cut in found.values()})
    are_apart = all(earlier[1] <= later[0] for earlier, later in itertools.pairwise(cuts))
    are_aligned = all(start < end and start * width % ALIGNED == 0 for start, end in cuts)
    return found if 1 < len(cuts) <= MAX_PARTS and are_apart and are_aligned and chain.allows(cuts) else {}


def _ranges(reader: fx.Node, axis: int, size: int) -> dict[fx.Node, range]:
    """The nodes that take a run of this axis through the reader, each with its indices."""
    position = _SPLITS.get(reader.target, 1)  # type: ignore[call-overload]
    if has_free_unbacked_symbols([*map(value, reader.all_input_nodes)]):
        return {}
    if argument(reader, position, "dim", 0) % value(first(reader)).ndim != axis:
        return {}
    if reader.target in _SPLITS:
        sizes = [1 if reader.target is aten.unbind.int else example(x.shape[axis]) for x in value(reader)]
        runs = list(itertools.starmap(range, itertools.pairwise([0, *itertools.accumulate(sizes)])))
        return {x: runs[argument(x, 1, "index")] for x in reader.users if x.users}
    bounds = [example(value(argument(reader, i, name))) for i, name in enumerate(("start", "end", "step"), start=2)]
    if bounds[2] not in (None, 1):
        return {}
    if reader.target is aten.select.int:
        bounds = [bounds[0], bounds[0] + 1 or None]
    return {reader: range(size)[slice(*bounds)]}


def _pays(cuts: dict[fx.Node, tuple[fx.Node, Cut]], of_tangents: set[fx.Node]) -> bool:
    """Some op must follow a part. Parts that meet again make a dual GEMM, or need the whole product."""
    owners: dict[fx.Node, Cut] = {}
    pending = [(node, cut) for node, (_, cut) in cuts.items()]
    while pending:
        node, cut = pending.pop()
        if node.target is aten.as_strided.default or owners.get(node, cut) != cut:
            return False
        if node not in owners:
            owners[node], later = cut, (x for x in node.users if x not in of_tangents)
            pending += [(x, cut) for x in later if is_pointwise(x) or is_view(x) or x.target in _JOINS]
    direct = (x for node in cuts for x in readers(node, lambda x: is_view(x) and x.target is not aten.clone.default))
    return any(_is_epilogue_work(x) for x in direct if x not in of_tangents)


def _is_epilogue_work(node: fx.Node) -> bool:
    is_built_in = getattr(node.target, "namespace", None) in ("aten", "prims") and node.target is not aten.sym_size.int
    return is_built_in and "attention" not in str(node.target) and node.target not in (*MATMULS, *BATCHED)


def _part_of_product(editor: Editor, product: fx.Node, cut: Cut) -> fx.Node:
    args = [
        sliced(editor, x, -1, cut) if isinstance(x, fx.Node) and position != first_operand(product) else x
        for position, x in enumerate(product.args)
    ]
    part = editor.call(product.target, *args, **product.kwargs)
    part.meta |= {key: product.meta[key] for key in ("original_aten",) if key in product.meta}
    return part


def _substitute(editor: Editor, node: fx.Node, part: fx.Node, axis: int) -> None:
    """The part is dense where the slice was not, so the views that follow get their strides again."""
    editor.move_to(node)
    if value(part).ndim > value(node).ndim:
        part = editor.call(aten.squeeze.dim, part, axis)
    pending = list(node.users)
    editor.substitute(node, part)
    while pending:
        if is_view(view := pending.pop(0)) and view.target is not aten.clone.default:
            with value(part).fake_mode, enable_python_dispatcher():
                view.meta["val"] = view.target(*fx.map_arg(view.args, value), **view.kwargs)  # type: ignore[operator]
            pending += view.users
