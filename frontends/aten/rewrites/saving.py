"""Has AOTAutograd's partitioner leave to the backward pass what a kernel there computes at no cost."""

from collections.abc import Collection

from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from matweld.frontends.aten.graphs import example
from matweld.frontends.aten.queries import (
    aten,
    dependents,
    forward_pass,
    gradients,
    is_pointwise,
    is_tensor,
    is_view,
    readers,
    same,
    shape,
    value,
    viewed,
    written,
)
from matweld.frontends.aten.rewrites import indices
from matweld.frontends.aten.rewrites.grouped import GROUPED, row_operands

_PRODUCTS = *GROUPED, aten.mm.default, aten.addmm.default


def recompute_in_kernels(joint: fx.Graph) -> None:
    """The partitioner would save every tensor that leads to a product, which it takes to read memory.

    But a grouped product gathers its operand's rows itself, and its epilogue can repeat the activation between two such
    products from what the activation's gradient reads anyway. A plain product's gathered rows stay saved, so that their
    source, such as a memory bank, may be written between the passes.
    """
    of_tangents, forward = gradients(joint), forward_pass(joint)
    needed = {
        viewed(x) for node in joint.nodes if node not in forward for x in node.all_input_nodes if not is_view(node)
    }
    # What an op reads may be computed again too, so none may follow from an input that the forward pass writes.
    stale = dependents(joint, written(joint))

    def is_operand(node: fx.Node, products: Collection[object] = _PRODUCTS) -> bool:
        return any(x in of_tangents and x.target in products for x in readers(node, is_view))

    for node in forward:
        if (gathered := indices.as_gather(node)) and node not in stale:
            is_table = viewed(gathered.source).op == "placeholder" and any(map(row_operands, _neighbours(node)))
            is_smaller = example(value(gathered.source).numel() <= value(node).numel())
            if is_smaller and (is_table or is_operand(node, GROUPED)):
                _recompute(node)
        for operand in row_operands(node):
            available = set(needed)
            for op in (x for x in _activation(operand) if x not in stale):
                if all(viewed(x) in available for x in _whole_inputs(op)) and not is_operand(op):
                    available.add(op)
                    _recompute(op)


def save_before_writes(joint: fx.Graph) -> None:
    """The partitioner would save an input that the forward pass overwrites, and compute again from its new values."""
    inputs = written(joint)
    forward = forward_pass(joint) if inputs else set()
    for old in [node for node in joint.nodes if inputs and is_tensor(node) and viewed(node) in inputs]:
        others = (x for x in readers(old, lambda _: False) if x.op != "output" and x.target is not aten.copy_.default)
        saved = [x for x in others if not is_view(x) or x.target is aten.clone.default]
        if not forward.issuperset(saved):  # the forward pass reads the copy too, or it would be made in the backward
            with joint.inserting_before(min(saved)), value(old).fake_mode:
                copy = joint.call_function(aten.clone.default, (old,))
                copy.meta["val"] = value(old).clone()
            for reader in saved:
                reader.replace_input_with(old, copy)
            saved = [copy]
        for node in saved:
            node.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def _neighbours(node: fx.Node) -> list[fx.Node]:
    """The other operands of the node's users, such as the product to which it is added."""
    return [x for user in node.users for x in user.all_input_nodes]


def _recompute(node: fx.Node) -> None:
    """The views that the node reads go with it, so that a tensor is saved whole and not in slices."""
    node.meta.setdefault("recompute", CheckpointPolicy.PREFER_RECOMPUTE)
    for x in filter(is_view, node.all_input_nodes):
        _recompute(x)


def _whole_inputs(op: fx.Node) -> list[fx.Node]:
    return [x for x in op.all_input_nodes if is_tensor(x) and same(shape(x), shape(op))]


def _activation(result: fx.Node) -> list[fx.Node]:
    """The pointwise ops that lead to the result, in order, if they follow a grouped product."""
    found: set[fx.Node] = set()
    pending, follows_product = [result], False
    while pending:
        op = viewed(pending.pop())
        follows_product |= op.target in GROUPED
        if is_pointwise(op) and op not in found and _whole_inputs(op):
            found.add(op)
            pending += _whole_inputs(op)
    return sorted(found) if follows_product else []
