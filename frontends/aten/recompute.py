"""Keeps AOTAutograd's partitioner from recomputing what a discontinuous op reads in the backward pass.

A maximum's gradient looks for it by comparing. A value that is computed again, by another kernel or compiler, may
differ in its last bit, and then no element is the maximum and the gradient is 0 / 0.
"""

import operator
from collections.abc import Callable

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from matweld.frontends.aten.continuity import discontinuous_operands
from matweld.frontends.aten.queries import gradients
from matweld.runtime.torch_private import must_recompute


def save_for_discontinuities(
    joint: fx.Graph, operands_of: Callable[[fx.Node], list[fx.Node]] = discontinuous_operands
) -> None:
    """A discontinuous op of the forward pass is never repeated, and one of the backward pass reads saved values.

    A checkpoint still recomputes a pointwise one of a single tensor, such as ReLU's mask, which is compared with no
    saved value.
    """
    from_tangents = gradients(joint)
    forward = {node for node in joint.output_node().all_input_nodes if node not in from_tangents}
    exact: dict[fx.Node, bool] = {}  # the values that must keep their bits, and whether that overrides a checkpoint

    def need(operands: list[fx.Node], overrides: bool) -> None:
        exact.update({x: overrides or exact.get(x, False) for x in operands})

    for node in reversed(joint.nodes):
        if operands := operands_of(node):
            is_gate = len(operands) == 1 and torch.Tag.pointwise in getattr(node.target, "tags", ())
            need([node] if node in forward else operands, not is_gate)
        if node in forward:
            forward.update(node.all_input_nodes)
        if node not in exact or node in from_tangents or node.op != "call_function":
            continue
        # That partitioner saves what a view is of, whatever the view's policy.
        if node not in forward or node.target is operator.getitem or getattr(node.target, "is_view", False):
            need(node.all_input_nodes, exact[node])
        elif exact[node] or not must_recompute(node):
            node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
