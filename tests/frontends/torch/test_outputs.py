"""Several outputs under autograd: which get a gradient, and what their hooks see, is as in eager."""

import pytest
import torch
import torch.nn.functional as F
from helpers import Auxiliary, normal
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

from matweld import fuse
from matweld.program import observed


def leaves(device, *shapes):
    return [normal(device, *shape, scale=0.5).requires_grad_() for shape in shapes]


def gradients(function, inputs, used):
    """Of the inputs and of every output, for a loss on the outputs at the positions `used`."""
    inputs = [x.detach().requires_grad_(x.requires_grad) for x in inputs]
    outputs, random = function(*inputs), torch.Generator().manual_seed(1)
    learned = [y for y in outputs if y.requires_grad]
    seeds = [torch.randint(-2, 3, y.shape, generator=random).to(y) for y in outputs]
    for y in learned:
        y.retain_grad()
    used = [i for i in used if outputs[i].requires_grad]
    torch.autograd.backward([outputs[i] for i in used], [seeds[i] for i in used])
    return [*(y.detach() for y in outputs), *(x.grad for x in (*inputs, *learned))]


def assert_same_gradients(fused, inputs, used):
    ours, eager = (gradients(f, inputs, used) for f in (fused, fused.__wrapped__))
    assert [x is None for x in ours] == [x is None for x in eager]
    for index, (a, b) in enumerate(zip(ours, eager, strict=True)):
        assert b is None or (a.float() - b.float()).norm() <= 0.03 * b.float().norm() + 1e-3, index


def written(x, a, b):
    y = x @ a
    early = y * 2
    y += b[0]
    z = x @ b
    z[:4] += y[4:]
    return y, early, z, F.relu(y * z, inplace=True)


def checkpointed_chain(x, a, b):
    return checkpoint(lambda x: ((y := x @ a), (y @ b).tanh()), x, use_reentrant=False)


CASES = {
    "a chain in a checkpoint": checkpointed_chain,
    "a view of an argument": lambda x, a, b: ((t := a.t()), x @ t),
    "a transposed argument": lambda x, a, b: ((t := a.T), x @ t),
    "an auxiliary loss": lambda x, a, b: (Auxiliary.apply(x @ a, (x @ b).sum()), x @ a + x @ b, x * 2),
    "two heads": lambda x, a, b: (x @ a, x @ b),
    "a shared trunk": lambda x, a, b: ((h := (x @ a).tanh()) @ b, h.sum(1), h @ a),
    "halves": lambda x, a, b: (*(x @ a).chunk(2, 1), x @ b),
    "a chain": lambda x, a, b: ((y := x @ a), (z := y.sigmoid() @ b), z * y),
    "through views": lambda x, a, b: ((y := x @ a), y.T, y.view(2, 4, 16)[0] @ b),
    "a view that feeds": lambda x, a, b: ((q := (y := x @ a)[:4]), y[4:], q @ b),
    "writes in place": written,
    "constants too": lambda x, a, b: (x.argmax(1), (y := x @ a), x.T, y.detach() * 2, y @ b),
    "a checkpoint": lambda x, a, b: ((y := x @ a), checkpoint(lambda y: y.tanh() @ b, y, use_reentrant=False)),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.thinned
def test_any_output_may_be_the_only_one_that_is_used(device, name):
    fused, inputs = fuse(CASES[name]), leaves(device, (8, 16), (16, 16), (16, 16))
    every = range(len(CASES[name](*inputs)))
    for used in [*([i] for i in every), every]:
        assert_same_gradients(fused, inputs, used)


def test_an_output_that_is_only_logged_brings_no_nan(device):
    def logits_and_entropy(x, w):
        p = (x @ w).softmax(-1)
        return x @ w, -(p * p.log()).sum(-1)

    x, w = leaves(device, (8, 16), (16, 8))
    logits, entropy = fuse(logits_and_entropy)(x * 200, w)
    logits.sum().backward()
    assert entropy.isnan().any()
    torch.testing.assert_close(w.grad, (x * 200).T @ torch.ones_like(logits))


def test_no_gradient_passes_through_an_earlier_call(device):
    x, a, b = leaves(device, (8, 16), (16, 16), (16, 16))
    first, _ = fuse(CASES["two heads"])(x, a, fuse(lambda b: b @ b)(b))
    first.sum().backward()
    assert a.grad is not None and b.grad is None


@pytest.mark.parametrize("function", [CASES["two heads"], lambda x, a, b: (x @ a * b[0].detach(),)])
def test_what_only_an_unused_output_reads_is_not_visited(device, function):
    (x, a, b), fused = leaves(device, (8, 16), (16, 16), (16, 16)), fuse(function)
    (freed := b.exp()).sum().backward()
    b.grad = None
    for unused in (b, freed, checkpoint(lambda b: b * 2, b, use_reentrant=True)):
        first = fused(x, a, unused)[0]
        with b.register_hook(pytest.fail):
            first.sum().backward()
    assert a.grad is not None and b.grad is None


def test_the_backward_pass_of_a_shared_trunk_runs_once(device):
    inputs, programs = leaves(device, (8, 16), (16, 16), (16, 16), (16, 16)), []
    fused = fuse(lambda x, w, a, b: ((h := (x @ w).tanh()) @ a, h @ b))
    loss = sum(y.sum() for y in fused(*inputs))
    with observed(lambda program, *_: programs.append(program)):
        loss.backward()
    ran, whole = ([x for own in y for x in own._gemms] for y in (programs, [fused.compile(inputs).backward]))
    assert sum(len(x.parts) or 1 for x in ran) == sum(len(x.parts) or 1 for x in whole)
    assert_same_gradients(fused, inputs, [0, 1])


def test_an_output_that_is_saved_can_be_written_after_the_backward_pass(device):
    x, w = leaves(device, (8, 16), (16, 8))
    fused = fuse(lambda x, w: (x @ w).relu())
    (y := fused(x, w)).sum().backward()
    torch.testing.assert_close(y.mul_(2), (x @ w).relu() * 2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        fused(x, w).mul_(2).sum().backward()


def test_an_output_can_be_written_unless_a_gradient_needs_it(device):
    (x, a, b), fused = leaves(device, (8, 16), (16, 16), (16, 16)), fuse(lambda x, a, b: (h := x @ a, h @ b))
    first, second = fused(x, a, b)
    first.mul_(2).sum().backward(retain_graph=True)
    torch.testing.assert_close(a.grad, x.T @ torch.full_like(first, 2))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        second.sum().backward()


def test_a_mean_over_sizes_that_two_arguments_share(device):
    inputs = [normal(device, 8, 16), *leaves(device, (16, 24)), normal(device, 8, 24)]
    assert_same_gradients(fuse(lambda x, w, t: [(x @ w - t).pow(2).mean()]), inputs, [0])


def test_a_hook_on_an_output_changes_what_flows_on(device):
    def results(function):
        y, z = function(*inputs)
        y.register_hook(lambda grad: grad * 3)
        return *torch.autograd.grad(z.sum(), [y], retain_graph=True), *torch.autograd.grad(z.sum(), inputs)

    fused, inputs = fuse(lambda x, w: (y := x @ w, y.relu() * 2), strict=True), leaves(device, (8, 16), (16, 8))
    for run in (fused, lambda *args: checkpoint(fused, *args, use_reentrant=False)):
        torch.testing.assert_close(results(run), results(fused.__wrapped__))
    assert len(fused.compile(inputs).kernels) == 1


UNARY = [
    *(torch.floor, torch.sign, torch.round, torch.relu, torch.abs, torch.detach),
    lambda y: y * 0.3,
    lambda y: y.clamp(-100, 200),
    lambda y: y.amax(1, keepdim=True).expand_as(y) - y,
    lambda y: y.max(0).values + y,
]
BINARY = [torch.add, torch.sub, torch.maximum, lambda y, z: y * (y >= z), lambda y, z: torch.where(y < z, z, y * 0.5)]
INDEX = st.integers(0, 99)


@settings(max_examples=6, phases=[Phase.generate])
@given(st.lists(st.tuples(st.sampled_from(UNARY + BINARY), INDEX, INDEX), min_size=2, max_size=5), st.data())
def test_drawn_functions_with_steps_and_unused_outputs(ops, data):
    """The operands are whole numbers, so that a product is exact before it is rounded."""
    plan = [(op, [j % (2 + i) for j in picks][: 1 + (op in BINARY)]) for i, (op, *picks) in enumerate(ops)]
    returned = data.draw(st.lists(st.integers(0, len(ops) + 1), min_size=2, max_size=3, unique=True))

    def function(x, a, b):
        values = [x @ a, x @ b]
        for op, picks in plan:
            values.append(op(*[values[j] for j in picks]))
        return [values[j] for j in returned]

    inputs = [torch.randint(-15, 16, shape).bfloat16().requires_grad_() for shape in [(8, 32), (32, 16), (32, 16)]]
    used = data.draw(st.lists(st.integers(0, len(returned) - 1), min_size=1, unique=True))
    assert_same_gradients(fuse(function), inputs, used)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: (y := (x @ w).view(4, 32), y[:2]),
        lambda x, w: (y := (x @ w).T, z := y.T, z[1:], y.relu()),
        lambda x, w: (y := (x @ w)[:4], *y.chunk(2, -1), x * 2),
        lambda x, w: (y := x.T, y[3], x @ w),
    ],
    ids=["reshaped", "a chain", "chunks", "of an input"],
)
def test_a_hook_on_a_view_sees_the_gradient_of_its_own_views(function):
    def results(function):
        torch.manual_seed(0)
        x, w = (torch.randint(-2, 3, shape).bfloat16() for shape in [(8, 16), (16, 16)])
        outputs = function(x.requires_grad_(), w)
        outputs[0].retain_grad()
        outputs[0].register_hook(lambda gradient: 2 * gradient)
        sum(y.float().sum() for y in outputs).backward()
        return [*outputs, outputs[0].grad, x.grad]

    torch.testing.assert_close(results(fuse(function)), results(function))
