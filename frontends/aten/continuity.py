"""Says in which operands an ATen op is discontinuous. An op that is not listed here is discontinuous in all."""

import re
from typing import Any

import torch
from torch import fx

from matweld.frontends.aten.graphs import biased_matmul, matmul
from matweld.frontends.aten.grouped_checks import grouped_mm
from matweld.frontends.aten.subgraphs import subgraph_of
from matweld.fusion.pointwise import POINTWISE, overloads
from matweld.runtime.torch_private import OperatorBase, tree_leaves

_CONTINUOUS = {
    *(overload for op in POINTWISE.values() if op.continuous == op.arity for overload in op.overloads),
    *overloads(
        # Arithmetic and activations
        "add.Tensor add.Scalar sub.Tensor sub.Scalar rsub.Tensor rsub.Scalar div.Tensor div.Scalar pow.Tensor_Scalar"
        " addcmul addcdiv lerp.Scalar lerp.Tensor clamp clamp.Tensor where.self masked_fill.Scalar masked_fill.Tensor"
        " leaky_relu _prelu_kernel hardtanh hardsigmoid softplus softplus_backward elu celu glu glu_backward"
        " log_sigmoid_forward log_sigmoid_backward native_dropout native_dropout_backward"
        " deg2rad rad2deg ldexp.Tensor softshrink"
        # Products, reductions and norms
        " mm mm.dtype bmm bmm.dtype mv dot addmm addmm.dtype baddbmm baddbmm.dtype addmv _grouped_mm _scaled_mm"
        " _scaled_grouped_mm _scaled_grouped_mm_v2"
        " _scaled_mm_v2 convolution convolution_backward sum sum.dim_IntList mean mean.dim amax amin max min cumsum"
        " var.correction var_mean.correction logsumexp _softmax _safe_softmax _log_softmax _softmax_backward_data"
        " _log_softmax_backward_data native_layer_norm native_layer_norm_backward native_group_norm"
        " native_group_norm_backward _fused_rms_norm _fused_rms_norm_backward avg_pool2d avg_pool2d_backward"
        # Losses
        " nll_loss_forward nll_loss_backward mse_loss mse_loss_backward"
        # Copies, and ops that read no more than a shape
        " clone _to_copy copy _unsafe_view unsafe_split.Tensor cat stack constant_pad_nd flip roll repeat tril triu"
        " embedding embedding_dense_backward index.Tensor index_select gather index_put index_add scatter.src"
        " scatter.value scatter_add slice_scatter select_scatter slice_backward select_backward fill.Scalar"
        " zeros_like ones_like full_like empty_like rand_like randn_like new_zeros new_ones new_full new_empty"
        " new_empty_strided index_copy as_strided_scatter"
    ),
    torch.ops.prims.convert_element_type.default,
    *(grouped_mm, matmul, biased_matmul),
}
# Attention is continuous whoever implements it: PyTorch's own ops, FlexAttention, or a library's such as flash_attn.
_ATTENTION = re.compile("attention|attn")
OF_INTEGERS = "matweld_of_integers"  # a key of a node's `meta`: its operands are floats that hold exact integers
# These pass a gradient on or not, by a test of their other operands.
_GATES = overloads(
    "threshold_backward leaky_relu_backward hardtanh_backward hardswish_backward hardsigmoid_backward"
    " hardshrink_backward softshrink_backward logit_backward"
)


def is_continuous(op: Any, result: Any) -> bool:
    """Whether the op is continuous in all of its floating-point operands."""
    first = next(iter(tree_leaves(result)), None)
    if isinstance(first, torch.Tensor) and not _is_inexact(first):
        return False
    is_attention = isinstance(op, OperatorBase) and _ATTENTION.search(op.name()) is not None
    return op in _CONTINUOUS or getattr(op, "is_view", False) or is_attention


def _is_inexact(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and (x.is_floating_point() or x.is_complex())


def discontinuous_operands(node: fx.Node) -> list[fx.Node]:
    """Returns the floating-point tensors whose last bit may change the node's result by more than a rounding."""
    op, result = node.target, node.meta.get("val")
    is_op = isinstance(op, OperatorBase) and not isinstance(result, torch.SymInt | int)
    is_exact = not is_op or OF_INTEGERS in node.meta
    if is_exact or is_continuous(op, result) or ((held := subgraph_of(node)) and held.is_continuous):
        return []
    operands: list[fx.Node] = []
    fx.map_arg((node.args[1:] if op in _GATES else node.args, node.kwargs), operands.append)
    return [x for x in operands if _is_inexact(x.meta.get("val"))]
