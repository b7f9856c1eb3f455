"""Restores ops that well-known models spell out, in Dynamo's graph and before a gradient is derived from it."""

import itertools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx
from torch.fx.passes.utils.matcher_utils import SubgraphMatcher

from matweld.frontends.aten.complex_products import write_as_real


def _gpt2_gelu(x: torch.Tensor) -> torch.Tensor:
    return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0))))


def restore_ops(module: fx.GraphModule) -> None:
    write_as_real(module)
    if not module.graph.find_nodes(op="call_function", target=torch.tanh):
        return
    matcher = SubgraphMatcher(fx.Tracer().trace(_gpt2_gelu))
    for match in matcher.match(module.graph):
        (x,), (result,) = match.placeholder_nodes, match.returning_nodes
        inner: list[Any] = [node for node in module.graph.nodes if node is not x and node in match.nodes_map.values()]
        is_unbroken = all(node.next is following for node, following in itertools.pairwise(inner))
        # An op between its parts might write to x, and under autocast the spelled form is wider.
        if is_unbroken and x.meta["example_value"].dtype == result.meta["example_value"].dtype:
            result.target, result.args, result.kwargs = F.gelu, (x,), {"approximate": "tanh"}
            for node in reversed(inner[:-1]):
                module.graph.erase_node(node)
    module.recompile()
