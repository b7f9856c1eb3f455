"""Writes a kernel's ops as nested expressions, such as `T5 = gelu(T0 @ T1.T + T2)`."""

import copy
from collections import Counter
from collections.abc import Collection, Sequence

from matweld.fusion import ir
from matweld.fusion.dtypes import DataType
from matweld.fusion.formula import Text, applied

MAX_INLINED = 80  # characters; a longer subexpression gets a statement of its own


def formula(ops: Sequence[ir.Node], kept: Collection[ir.Node]) -> tuple[list[str], list[ir.Node], list[ir.Node]]:
    """Returns the statements that compute `ops`, their inputs, and their results: what is `kept` or has no user."""
    nodes, pending = set(ops), list(ops)
    while pending:  # A kernel reads through views and takes constants, so those are written out too.
        found = {arg for arg in pending.pop().args if isinstance(arg, ir.Alias | ir.Constant)} - nodes
        nodes |= found
        pending += found
    uses = Counter(arg for node in nodes for arg in node.args)
    inputs = ir.in_order(uses.keys() - nodes)
    results = [node for node in ops if node in kept or not uses[node]]
    terms, statements = {node: Text(node.name) for node in inputs}, []
    for node in ir.in_order(nodes):
        terms[node] = term = _text(node, [terms[arg] for arg in node.args])
        is_shared = uses[node] > 1 and not isinstance(node, ir.Constant)
        if is_shared or node in results or len(term.text) > MAX_INLINED:
            statements.append(f"{node.name} = {term.text}")
            terms[node] = Text(node.name)
    return statements, inputs, results


def typed(node: ir.Node) -> str:
    return f"{node.name}: {'scalar' if node.is_scalar else f'{_dtype(node.dtype)}{list(node.shape)}'}"


def _dtype(dtype: DataType) -> str:
    short = {DataType.BFloat16: "bf16", DataType.Half: "fp16", DataType.Float: "fp32", DataType.Double: "fp64"}
    return short.get(dtype) or str(dtype.value).removeprefix("torch.")


def _text(node: ir.Node, args: list[Text]) -> Text:
    match node:
        case ir.Matmul() if type(node) is ir.Matmul:
            return args[0].joined("@", args[1])
        case ir.Pointwise():
            return applied(node.op, args)
        case ir.Placed() if node.dtype is node.args[0].dtype:
            return args[0]
        case ir.Cast():
            return Text(f"{args[0].enclosed}.to({_dtype(node.dtype)})")
        case ir.View(axes=(1, 0), sizes=(ir.DYNAMIC, ir.DYNAMIC)):
            return Text(f"{args[0].enclosed}.T")
    twin = node.with_args(map(copy.copy, node.args))
    needs_parentheses = isinstance(node, ir.Slice) or (isinstance(node, ir.Sum) and node.is_product)
    for arg, term in zip(twin.args, args, strict=True):
        arg.name = term.enclosed if needs_parentheses else term.text
    return Text(twin.maths())
