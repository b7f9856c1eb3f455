"""Programs from a trace at fixed sizes, which takes a fraction of the time that `fuse` does."""

import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves

from matweld.frontends.aten.convert import to_graph
from matweld.frontends.aten.decompositions import NORMS
from matweld.program import Compiler
from matweld.request import Request


def graph_of(function, inputs):
    examples = [torch.empty_like(x, device="meta") for x in inputs]
    return to_graph(make_fx(lambda *args: tuple(tree_leaves(function(*args))), NORMS)(*examples), examples)


def compiled(function, inputs, **request):
    graph = graph_of(function, inputs)
    return Compiler(lambda _: graph, Request(**request)).program(inputs)
