"""What the backend asks of the nodes of Inductor's ATen graphs. Nothing here adds a guard on a size."""

import itertools
import math
import operator
import re
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any

import torch
from torch import fx
from torch.fx.node import map_aggregate

from matweld.frontends.aten import graphs as tracing
from matweld.frontends.aten import rules
from matweld.frontends.aten.grouped_checks import grouped_mm
from matweld.frontends.aten.queries import CAST, HALVES, aten, is_tensor
from matweld.frontends.aten.subgraphs import subgraph_of
from matweld.fusion.dtypes import KERNEL_TYPES
from matweld.runtime.torch_private import HigherOrderOperator, OpOverload, fallbacks, lowerings, overload_name_of

GROUPED = (
    aten._grouped_mm.default,
    aten._scaled_grouped_mm.default,
    aten._scaled_grouped_mm_v2.default,
    grouped_mm,
)
PRODUCTS: dict[Any, int] = {  # with the position of the first of their two operands
    **dict.fromkeys((aten.mm.default, aten.mm.dtype, aten.bmm.default, aten.bmm.dtype), 0),
    **dict.fromkeys((aten._scaled_mm.default, aten._scaled_mm_v2.default, torch.ops.matweld.scaled_mm.default), 0),
    **dict.fromkeys(GROUPED, 0),
    **dict.fromkeys((aten.addmm.default, aten.addmm.dtype, aten.baddbmm.default, aten.baddbmm.dtype), 1),
}
SUMS = aten.sum.default, aten.sum.dim_IntList
# A word of an op's name that makes it a product, as in `_weight_int4pack_mm` or `sparse_sampled_addmm`.
_PRODUCT_WORD = re.compile(r"(b?add|sspadd|h?sp?|ge)?b?m[mv]|v?dot|matmul|(q|tri)?linear")
MOVES = aten.roll.default, aten.flip.default  # an epilogue does these within a head, where Inductor would gather
_ELEMENTWISE = {*rules.ARITHMETIC, *rules.LOGIC, *MOVES}  # some reach Inductor's lowerings only once decomposed
_WRITTEN = {kind.value for kind in KERNEL_TYPES}


def example(node: fx.Node) -> Any:
    """The node's value as meta tensors or an int, at the sizes of the call that is being compiled."""
    return map_aggregate(node.meta["val"], tracing.example)


def is_half(node: fx.Node) -> bool:
    return is_tensor(node) and node.meta["val"].dtype in HALVES


def shape(node: fx.Node) -> list[int]:
    return list(map(tracing.example, node.meta["val"].shape))


def elements(node: fx.Node) -> int:
    return math.prod(shape(node))


def nbytes(node: fx.Node) -> int:
    return elements(node) * node.meta["val"].dtype.itemsize


def name(node: fx.Node) -> str:
    """The name of the node's op."""
    if node.target is CAST:
        return "cast"
    if node.target is grouped_mm:
        return "_grouped_mm"
    if held := subgraph_of(node):
        return held.label
    return getattr(node.target, "overloadpacket", node.target).__name__  # type: ignore[union-attr]


def layer(node: fx.Node) -> str:
    """The path of the module that the node came from, or an empty string."""
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {"": ("",)}
    return [*stack.values()][-1][0]


def operands(product: fx.Node) -> tuple[Any, ...]:
    return product.args[PRODUCTS[product.target] :][:2]


def offsets(product: fx.Node) -> fx.Node | None:
    """The offsets of a grouped product, and None for any other op."""
    given = tracing.arguments(product) if product_name(product) else ()
    return next((x for formal, x in given if formal.name == "offs"), None)


def original(node: fx.Node) -> Any:
    """The op that eager runs, of which the node is the whole or a part. Its `meta` holds a copy that equals no op."""
    op = node.meta.get("original_aten")
    return getattr(op.overloadpacket, overload_name_of(op)) if isinstance(op, OpOverload) else node.target


def product_name(node: fx.Node) -> str | None:
    """The op's name if the node is a product of any kind, or the sum into which Inductor has turned one."""
    op: Any = node.target
    if isinstance(op, HigherOrderOperator) and node.args:
        op = node.args[0]  # as in `out_dtype`, and in the wrapper of an op that writes in place
    elif op in SUMS:
        op = original(node)
    own = op.overloadpacket.__name__ if isinstance(op, OpOverload) else ""
    return own if any(map(_PRODUCT_WORD.fullmatch, own.replace("dot_product", "").split("_"))) else None


def subgraphs(node: fx.Node) -> list[fx.Graph]:
    """The graphs that the node runs, such as a cond's branches. FlexAttention's are part of its kernel, and omitted."""
    if not isinstance(node.target, HigherOrderOperator) or name(node).startswith("flex_attention"):
        return []
    held = (
        operator.attrgetter(str(x.target))(x.graph.owning_module) for x in node.all_input_nodes if x.op == "get_attr"
    )
    return [part.graph for part in held if isinstance(part, fx.GraphModule)]


def is_view(node: fx.Node) -> bool:
    """Whether the node is a view of a kind that the fusion IR has."""
    if node.target is operator.getitem:
        return is_view(node.all_input_nodes[0])
    return node.target in rules.STRUCTURE and getattr(node.target, "is_view", False)


def is_fill(node: fx.Node) -> bool:
    """Whether the node is a constant tensor that a custom op can make itself, from no number but ints."""
    if node.target not in (aten.full.default, aten.scalar_tensor.default) or node.meta["val"].dtype not in _WRITTEN:
        return False
    return all(type(arg.meta.get("val")) in (int, torch.SymInt) for arg in node.all_input_nodes)


def is_write(node: fx.Node) -> bool:
    return node.op == "call_function" and node.is_impure(impure_random=False)


def counts_before(graph: fx.Graph, is_counted: Callable[[fx.Node], bool]) -> dict[fx.Node, int]:
    """For each node, how many of those before it are counted."""
    return dict(zip(graph.nodes, itertools.accumulate(map(is_counted, graph.nodes), initial=0), strict=False))


def feeders(roots: Iterable[fx.Node], inside: Container[fx.Node], may_move: Callable[[fx.Node], bool]) -> set[fx.Node]:
    """The ops from `roots` upstream that may move, and that only those `inside` and each other read."""
    found, pending = set[fx.Node](), set(roots)
    while pending:
        pending.remove(op := max(pending))  # FX nodes compare by their order in the graph
        if op not in inside and all(x in inside or x in found for x in readers(op)) and may_move(op):
            found.add(op)
            pending.update(sources(op))
    return found


def is_generated(node: fx.Node) -> bool:
    """Whether Inductor generates code for the node, and so can fuse it with its neighbours."""
    if node.target in PRODUCTS or node.target in (aten.convolution.default, aten.convolution_backward.default):
        return False
    return node.target in _ELEMENTWISE or (node.target in lowerings and node.target not in fallbacks)


def source(node: fx.Node) -> fx.Node:
    """The node that this one is a view of, or else the node itself."""
    while is_view(node):
        node = node.all_input_nodes[0]
    return node


def sources(node: fx.Node) -> list[fx.Node]:
    """The tensors that the node reads, behind their views."""
    return [source(arg) for arg in node.all_input_nodes if is_tensor(arg)]


def readers(node: fx.Node) -> Iterator[fx.Node]:
    """The ops that read the node or a view of it, and the graph's output if that holds one."""
    for user in node.users:
        yield from readers(user) if is_view(user) else (user,)
