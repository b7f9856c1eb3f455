"""Q, K and V from three weights or from one, and a packed gate and up, under `fuse` and in the backend."""

import pytest
import torch
import torch.nn.functional as F
from compiled import compiled, fresh_backend
from helpers import assert_as_good, define, differentiate, normal, widened

import matweld
from matweld.frontends.inductor import report

B, S, K, D = 2, 8, 16, 8


def cases(names, *without_a_card):
    """Each takes seconds to trace, so most run only on a machine with a GPU."""
    return [pytest.param(name, marks=() if name in without_a_card else pytest.mark.gpu) for name in names]


def heads(x):
    return x.view(B, S, -1, D).transpose(1, 2)


def attend(q, k, v):
    return q.relu(), k * 0.5, v.contiguous()


SPELLINGS = {
    "split": lambda x, w, b: attend(*map(heads, F.linear(x, w, b).split([32, 8, 8], -1))),
    "slices": lambda x, w, b: attend(*(heads((z := x @ w.T)[..., :32]), heads(z[..., 32:40]), heads(z[..., 40:]))),
    "chunk": lambda x, w, b: attend(*map(heads, F.linear(x, w).clamp(-9, 9).chunk(3, -1))),
    "unbind": lambda x, w, b: attend(*F.linear(x, w, b).view(B, S, 3, 2, D).permute(2, 0, 3, 1, 4).unbind()),
    "heads": lambda x, w, b: attend(*F.linear(x, w).view(B, S, 6, D).split([4, 1, 1], 2)),
    "three weights": lambda x, w, b: attend(*(heads(F.linear(x, own)) for own in w.split([32, 8, 8]))),
}


def packed_inputs(device, weight=(48, K)):
    return [normal(device, *shape, scale=0.5) for shape in ((B, S, K), weight, (48,))]


def check_training(ours, function, inputs):
    inputs = [x.requires_grad_() for x in inputs]
    assert_as_good(*(differentiate(*x) for x in ((ours, inputs), (function, widened(inputs)), (function, inputs))))


def parts_of(*programs):
    return sorted(len(step.parts) or 1 for program in programs for step in program._gemms)


def backend_graph(kind):
    (graph,) = (graph for graph in report.GRAPHS if graph.kind == kind)
    return parts_of(*(call.program for call in graph.taken)), graph.others


@pytest.mark.parametrize("spelling", cases(SPELLINGS, "heads"))
def test_the_parts_of_a_projection_share_a_launch(device, spelling):
    function, inputs = SPELLINGS[spelling], packed_inputs(device)
    program = matweld.fuse(function).compile(inputs)
    assert program.explain().startswith("1 kernel, 0 copies, 0 ops") and parts_of(program) == [3]
    assert_as_good(matweld.fuse(function)(*inputs), function(*widened(inputs)), function(*inputs))


def test_a_definition_splits_a_packed_weight(device):
    def parts(ops, x, w):
        z = ops.matmul(x, w)
        q, k, v = (ops.slice(z, [0, start], [8, end]) for start, end in ((0, 32), (32, 40), (40, 48)))
        return ops.relu(q), ops.neg(k), v

    x, w = normal(device, 8, K), normal(device, K, 48)
    program = define(parts, x, w).compile([x, w])
    q, k, v = (x.double() @ w.double()).split([32, 8, 8], -1)
    assert parts_of(program) == [3] and not program.unfused
    torch.testing.assert_close([y.double() for y in program(x, w)], [q.relu(), -k, v], rtol=2**-7, atol=1e-4)


@pytest.mark.parametrize("sizes", cases([[16, 16, 16], [24, 24]], [24, 24]))
def test_slices_that_are_only_views_leave_one_plain_gemm(sizes):
    program = matweld.fuse(lambda x, w, b: [*map(heads, F.linear(x, w, b).split(sizes, -1))]).compile(
        packed_inputs("cpu")
    )
    assert parts_of(program) == [1] and not program.unfused


def conv1d(x, w):
    return attend(*map(heads, (x @ w).split(16, -1)))


TRAINED = {
    "slices": (lambda x, w: SPELLINGS["slices"](x, w, None), (48, K)),
    "weights with N contiguous": (conv1d, (K, 48)),
    "unbind": (lambda x, w: SPELLINGS["unbind"](x, w, None), (48, K)),
}


@pytest.mark.parametrize("case", cases(TRAINED))
def test_a_packed_gradient_is_never_concatenated(device, case):
    function, weight = TRAINED[case]
    fused, inputs = matweld.fuse(function), packed_inputs(device, weight)[:2]
    check_training(fused, function, inputs)
    program = fused.compile(inputs)
    assert (parts_of(program), parts_of(program.backward)) == ([3], [1, 3])
    assert (
        not [op for op in program.backward.unfused if "cat" in op] and "sums 3 products" in program.backward.explain()
    )


@pytest.mark.parametrize("case", cases(TRAINED, "weights with N contiguous"))
def test_the_backend_makes_one_op_of_a_packed_product_and_of_its_gradient(device, case):
    function, weight = TRAINED[case]
    with fresh_backend(generates=device == "cuda"):
        check_training(compiled(function, dynamic=case == "slices"), function, packed_inputs(device, weight)[:2])
        (forward, _), (backward, others) = backend_graph("forward"), backend_graph("backward")
    assert (forward, backward) == ([3], [1, 3]) and "cat" not in others


def test_the_backend_joins_no_product_with_one_that_it_needs(device):
    def dependent(x, first, second):
        return (x @ first).softmax(-1) * (x @ second)

    inputs = [normal(device, 16, 16) for _ in range(3)]
    with fresh_backend(generates=device == "cuda"):
        assert_as_good([compiled(dependent)(*inputs)], [dependent(*widened(inputs))], [dependent(*inputs)])
        assert len(report.GRAPHS[-1].taken) == 2


def gated(x, packed, down, scale=None):
    z = F.linear(x, packed)
    gate, up = (z if scale is None else z * scale).chunk(2, -1)
    return F.linear(F.silu(gate) * up, down)


@pytest.mark.parametrize("is_scaled", cases([False, True], True))
@pytest.mark.parametrize("front", cases(["fuse", "backend"], "fuse"))
def test_a_packed_gate_and_up_trains_with_no_copy(device, front, is_scaled):
    inputs = [normal(device, *shape, scale=0.5) for shape in [(B, S, K), (48, K), (K, 24), (B, S, 1)][: 3 + is_scaled]]
    with fresh_backend(generates=device == "cuda"):
        check_training(ours := matweld.fuse(gated) if front == "fuse" else compiled(gated), gated, inputs)
        if front == "fuse":
            programs = [program := ours.compile(inputs), program.backward]
        else:
            programs = matweld.backend_report().programs
            assert not [graph.others for graph in report.GRAPHS if graph.others], matweld.backend_report()
    assert all(" 0 copies, 0 ops" in program.explain() for program in programs), programs[-1].explain()
    assert parts_of(*programs) == [1] * 6 and sum(len(program.kernels) for program in programs) == 6 + is_scaled
