"""Slices and concatenations within a head become ops on whole heads."""

import math

import pytest
import torch
from rotations import OTHER_WIDTHS, TABLE_WIDTHS
from torch._inductor.decomposition import select_decomp_table
from torch.fx.experimental.proxy_tensor import make_fx

from matweld.frontends.aten.convert import to_graph
from matweld.frontends.aten.scatters import merge_scatters
from matweld.fusion.grouped import Concat
from matweld.fusion.heads import Choose, Shuffle, SliceScatter
from matweld.fusion.ir import Foreign, Pointwise, Slice
from matweld.fusion.rewrite import rewritten

WIDTH = 16


def integers(*shape):
    return torch.randint(-3, 4, shape).float()


def rewritten_ops(function, *inputs, decompositions=None, merges=False):
    """Checks that the rewritten graph gives eager's results, and returns its ops."""
    module = make_fx(function, decompositions)(*inputs)
    module = make_fx(torch.func.functionalize(module), decompositions, "fake")(*inputs)
    module.graph.eliminate_dead_code()
    if merges:
        merge_scatters(module.graph)
    graph = to_graph(module, inputs)
    graph = rewritten(graph, {node: node.shape for node in graph.inputs})
    assert torch.equal(graph.evaluate(inputs)[0], function(*inputs))
    return graph.ops()


def assert_on_whole_heads(ops):
    assert not [x for x in ops if isinstance(x, Slice | Concat | SliceScatter | Foreign)]
    assert all(math.prod(x.shape[3:]) == WIDTH for x in ops if isinstance(x, Pointwise))
    assert any(isinstance(x, Choose) for x in ops)


def inputs_of(rotation):
    return integers(2, 3, 5, WIDTH), *(
        integers(2, 1, 5, int(WIDTH * (TABLE_WIDTHS | OTHER_WIDTHS)[rotation])) for _ in "cs"
    )


@pytest.mark.parametrize("rotation", TABLE_WIDTHS)
def test_a_rotation_shuffles_its_head_once(rotation):
    ops = rewritten_ops(rotation, *inputs_of(rotation))
    assert_on_whole_heads(ops)
    (shuffle,) = (x for x in ops if isinstance(x, Shuffle) and x.shape[1] == 3)
    assert [shuffle.columns[c] for c in shuffle.columns] == list(range(WIDTH))


@pytest.mark.parametrize("rotation", TABLE_WIDTHS)
@pytest.mark.parametrize("as_inductor", [False, True])
def test_a_rotations_gradient_is_on_whole_heads(rotation, as_inductor):
    def gradient(grad, cos, sin):
        with torch.enable_grad():
            x = grad.detach().requires_grad_()
            return torch.autograd.grad(rotation(x, cos, sin), x, grad)[0]

    table = select_decomp_table() if as_inductor else None
    assert_on_whole_heads(rewritten_ops(gradient, *inputs_of(rotation), decompositions=table, merges=not as_inductor))


@pytest.mark.parametrize("rotation", OTHER_WIDTHS)
def test_other_moves_within_a_head_become_shuffles(rotation):
    ops = rewritten_ops(rotation, *inputs_of(rotation))
    assert not [x for x in ops if isinstance(x, Slice | Concat | Foreign)]
    assert {x.shape for x in ops if isinstance(x, Shuffle) and x.shape[1] == 3} == {(2, 3, 5, WIDTH)}


def test_a_concatenation_of_other_tensors_stays():
    ops = rewritten_ops(lambda x, y: torch.cat([x + 1, y * 2], -1), integers(3, 4), integers(3, 8))
    assert [type(x) for x in ops if isinstance(x, Concat | Choose)] == [Concat]
