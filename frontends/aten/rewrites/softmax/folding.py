"""Moves a part of a graph into a subgraph, whose op takes its place."""

import operator
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import torch
from torch import fx

from matweld.frontends.aten.graphs import relax_views
from matweld.frontends.aten.queries import Size, dependents, gradients, is_tensor, shape, value
from matweld.frontends.aten.rewrites.editor import Editor
from matweld.frontends.aten.rewrites.softmax.head import PRODUCTS, alike
from matweld.frontends.aten.rules import softmax as ops
from matweld.frontends.aten.subgraphs import Subgraph, call_subgraph


class Fold(NamedTuple):
    """The ops from the `product`, and from any function of `rules.softmax`, to the `roots`. With a product, all such
    functions of the forward pass are roots too.

    With a `width` it runs in chunks of the product's rows. Those cut each matrix among its inputs that has as many
    rows and is not `whole`, and the roots in `summed` add up over them.
    """

    label: str
    product: fx.Node | None
    roots: Sequence[fx.Node] = ()
    summed: Collection[fx.Node] = ()
    whole: Collection[fx.Node] = ()
    width: Size | None = None

    def apply(self, editor: Editor, operands_of: Callable[[fx.Node], list[fx.Node]]) -> None:
        graph, inside = editor.graph, self._inside(editor.graph)
        of_product = dependents(graph, [self.product] if self.product else [])
        outputs = [x for x in inside if not inside.keys() >= x.users.keys()]
        given = [*dict.fromkeys(x for node in inside for x in node.all_input_nodes if x not in inside)]
        tensors = list(filter(is_tensor, given))
        sizes = [
            *([] if self.width is None else [editor.size(self.width, of_product)]),
            *(x for x in given if isinstance(value(x), int | torch.SymInt)),
        ]
        numbers = [x for x in given if x not in tensors and x not in sizes]
        body = fx.Graph()
        copies = {x: body.placeholder(f"x{position}") for position, x in enumerate([*tensors, *sizes, *numbers])}
        for position, node in enumerate(inside):
            args, kwargs = fx.map_arg((node.args, node.kwargs), copies.__getitem__)
            copies[node] = body.create_node("call_function", node.target, args, kwargs, f"v{position}")
        body.output([copies[x] for x in outputs])
        relax_views(body)
        held = Subgraph(
            self.label,
            fx.GraphModule({}, body),
            products=sum(
                x.target in PRODUCTS or (x.target is ops.wide_product and not alike(shape(x)[1:], [1])) for x in inside
            ),
            is_continuous=not any(of_product.intersection(operands_of(x)) for x in inside),
            row_inputs=tuple(position for position, x in enumerate(tensors) if self._is_cut(x)),
            summed=tuple(position for position, x in enumerate(outputs) if x in self.summed),
        )
        call = editor.add(call_subgraph, held.registered(), tensors, sizes, numbers)
        for position, old in enumerate(outputs):
            editor.substitute(old, editor.add(operator.getitem, call, position))

    def _inside(self, graph: fx.Graph) -> dict[fx.Node, None]:
        functions = [x for x in graph.nodes if x.target in ops.RULES]
        late = gradients(graph)
        roots = {
            *self.roots,
            *(x for x in functions if self.product and x not in late and x.target not in ops.OF_GRADIENTS),
        }
        for node in reversed(graph.nodes):
            if node in roots:
                roots.update(node.all_input_nodes)
        starts = dependents(graph, [*(x for x in functions if x in roots), *([self.product] if self.product else [])])
        return dict.fromkeys(x for x in graph.nodes if x in roots and x in starts)

    def _is_cut(self, x: fx.Node) -> bool:
        if self.width is None or self.product is None or x in self.whole:
            return False
        return value(x).ndim == 2 and alike(shape(x)[:1], shape(self.product)[:1])
