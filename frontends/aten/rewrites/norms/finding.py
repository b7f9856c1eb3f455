"""Finds the norms whose results are operands of products."""

import operator
from dataclasses import dataclass, field

import torch
from torch import fx

from matweld.frontends.aten.graphs import example
from matweld.frontends.aten.queries import (
    HALVES,
    aten,
    first,
    is_pointwise,
    is_reshape,
    is_tensor,
    readers,
    same,
    shape,
    value,
)
from matweld.frontends.aten.rewrites.matmuls import MATMULS, bias_of, operands
from matweld.frontends.aten.rewrites.norms.factors import Term, bare, is_row_reduction, keeps_values, squared, terms

_SUMS = aten.sum.dim_IntList, aten.mean.dim
VARIANCES = aten.var.correction, aten.var_mean.correction


@dataclass(eq=False)
class Norm:
    """The `products` multiply `term + shift` by a weight each. The term's one matrix is `x`, or `x` less its mean."""

    x: fx.Node
    term: Term
    shift: list[Term]
    products: list[fx.Node] = field(default_factory=list)
    scaled: set[fx.Node] = field(default_factory=set)  # the nodes from the rows' scale on to the products

    @property
    def is_centred(self) -> bool:
        return self.term.matrices[0] is not self.x

    def is_for_products(self, forward: set[fx.Node]) -> bool:
        """Whether only its products read its result in the forward pass, and only as their left operand."""

        def is_allowed(x: fx.Node, node: fx.Node) -> bool:
            is_operand = x in self.products and x.args.count(node) == 1 and operands(x)[0] is node
            return is_operand or x in self.scaled or (x not in forward and x.op != "output")

        return all(is_allowed(x, node) for node in self.scaled for x in readers(node, lambda _: False))


class Statistics:
    """The reductions of rows that a graph has, by the tensor `x` that they describe."""

    def __init__(self, graph: fx.Graph) -> None:
        self.means: dict[fx.Node, fx.Node] = {}  # for each mean, its `x`
        self.centred: dict[fx.Node, fx.Node] = {}  # for each `x - mean`, its `x`
        self.first_centred: dict[fx.Node, fx.Node] = {}  # for each `x`
        self.spreads: dict[fx.Node, list[fx.Node]] = {}  # for each `x`, its variances and sums of centred squares
        self.squared: set[fx.Node] = set()
        for node in graph.nodes:
            self._note(node)

    def _note(self, node: fx.Node) -> None:
        if is_row_reduction(node, *_SUMS) and (x := squared(first(node))):
            if x in self.centred:
                self.spreads.setdefault(self.centred[x], []).append(node)
            else:
                self.squared.add(x)
        elif is_row_reduction(node, aten.mean.dim):
            self.means[node] = bare(first(node))
        elif is_row_reduction(node, *VARIANCES) and node.kwargs.get("correction") in (None, 0, 1):
            self.spreads.setdefault(bare(first(node)), []).append(node)
        elif node.target is operator.getitem and node.args[1] == 1 and is_row_reduction(first(node), *VARIANCES):
            self.means[node] = bare(first(first(node)))
        elif node.target is aten.sub.Tensor and not node.kwargs and len(node.all_input_nodes) == 2:
            whole, mean = node.all_input_nodes
            is_row = is_tensor(mean) and same(shape(mean), (*shape(node)[:-1], 1)) and same(shape(whole), shape(node))
            while is_row and (is_reshape(mean) or keeps_values(mean)):
                mean = first(mean)
            if is_row and self.means.get(mean) is bare(whole):
                self.centred[node] = bare(whole)
                self.first_centred.setdefault(bare(whole), node)

    def of(self, x: fx.Node) -> list[fx.Node]:
        return [*(node for node, source in self.means.items() if source is x), *self.spreads.get(x, ())]

    def name(self, node: fx.Node) -> fx.Node | None:
        """One node for all the spellings of a tensor that a norm scales."""
        if node in self.centred:
            return self.first_centred[self.centred[node]]
        return node if node in self.squared else None


def find_norms(forward: list[fx.Node], statistics: Statistics) -> list[Norm]:
    """`forward` has the nodes of the forward pass."""
    norms: dict[object, Norm] = {}
    for product in filter(_is_plain, forward):
        term, *shift = sorted(terms(operands(product)[0], statistics.name), key=lambda x: -len(x.matrices))
        if len(term.matrices) != 1 or not statistics.name(matrix := term.matrices[0]):
            continue
        x, has_rows = statistics.centred.get(matrix, matrix), any(is_tensor(row) for row, _ in term.rows)
        if not has_rows or any(other.matrices or other.rows for other in shift) or (shift and x is matrix):
            continue
        key = matrix, (*term.columns,), (*term.rows,), *((*other.columns,) for other in shift)
        norm = norms.setdefault(key, Norm(x, term, shift))
        norm.products.append(product)
        norm.scaled.update(term.scaled)
    return list(norms.values())


def _is_plain(node: fx.Node) -> bool:
    if node.target not in MATMULS or node.kwargs or value(node).dtype not in HALVES:
        return False
    (a, b), bias = map(value, operands(node)), bias_of(node)
    is_whole = all(x.dtype is value(node).dtype and example(x.numel()) > 0 for x in (a, b))
    return is_whole and a.ndim > 1 and b.ndim == 2 and (bias is None or value(bias).ndim == 1)


def is_rounded_product(x: fx.Node) -> bool:
    """Whether `x` is a product's result in 16 bits, whose rounding has already lost the digits that a mean cancels."""
    pending, seen = [x], {x}
    while value(x).dtype is torch.bfloat16 and pending:
        if (node := pending.pop()).target in MATMULS and value(node).dtype in HALVES:
            return True
        if is_pointwise(node) or keeps_values(node):
            found = {arg for arg in node.all_input_nodes if is_tensor(arg)} - seen
            seen |= found
            pending += found
    return False
