"""Compiles with the backend. Inductor's C++ takes seconds for each graph, so most tests leave it out on the CPU."""

import contextlib
from unittest import mock

import torch
from torch._functorch.aot_autograd import make_boxed_func
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.lowering import lowerings

import matweld
from matweld.frontends.inductor import report
from matweld.frontends.inductor.backend import _WHOLE


def _interpreted(module, inputs, **options):
    decomposed = {node.target for node in module.graph.nodes} & {*_WHOLE, *select_decomp_table().keys() - lowerings}
    assert not decomposed, "Inductor has no lowering for these"
    return make_boxed_func(module.forward)


@contextlib.contextmanager
def fresh_backend(generates):
    """Unless Inductor `generates` code, PyTorch runs the rest of each graph op by op."""
    torch.compiler.reset()
    patch = mock.patch("matweld.frontends.inductor.backend.compile_fx_inner", _interpreted)
    with contextlib.nullcontext() if generates else patch:
        yield
    torch.compiler.reset()


def compiled(function, **options):
    return torch.compile(function, backend="matweld", fullgraph=True, options={"simulate": True}, **options)


def fused_ops(kind):
    """For each kernel of the graphs of this kind, the names of its ops."""
    left = [x for graph in report.GRAPHS for x in graph.left if "K under 2" not in x.reason]  # as in rotary embeddings
    assert not left, matweld.backend_report()
    return [" ".join(taken.fused) for graph in report.GRAPHS if graph.kind == kind for taken in graph.taken]
