"""Losses over a product's columns under `fuse`."""

import losses
import pytest
import torch
import torch.nn.functional as F
from helpers import Auxiliary, assert_as_good, differentiate, widened
from losses import assert_accurate, inputs_for, largest, logits, peak_bytes, plain, products, use_small_chunks

import matweld

fused_plain = matweld.fuse(plain, strict=True)


def by_name(functions):
    return pytest.mark.parametrize("function", functions, ids=lambda function: function.__name__)


def kinds(program):
    return [kernel.name.split("_")[1] for kernel in program.kernels]


@by_name(losses.SPELLINGS)
@pytest.mark.thinned
def test_a_loss_and_its_gradients_take_three_products(device, function):
    fused, inputs = matweld.fuse(function), inputs_for(device)
    inputs[2].requires_grad_(function in (losses.each_token, losses.capped_with_z_loss))
    first = assert_accurate(fused, function, inputs)
    program = fused.compile(inputs)
    assert len(products(program, program.backward)) == 3
    needs_a_pass = function in (losses.smoothed, losses.with_entropy, losses.entropy_by_logsumexp, losses.with_logits)
    assert ("rebase" in kinds(program)) != needs_a_pass
    size = len(inputs[0]) * len(inputs[1])
    assert all(step.node.shape.count(len(inputs[1])) == 0 or len(step.node.shape) == 1 for step in program._left)
    assert needs_a_pass or largest(program.backward) < size
    if device == "cuda":
        assert all(map(torch.equal, first, differentiate(fused, inputs)))


@by_name([x for x in losses.SPELLINGS if x is not losses.with_logits])
def test_with_no_gradient_no_logits_reach_memory(function):
    inputs = [x.detach() for x in inputs_for("meta", rows=4096, columns=50257)]
    program = matweld.fuse(function).compile(inputs)
    assert largest(program) < 4096 * 50257 / 32 and len(program._gemms) == 1


def forward(function, inputs):
    with torch.no_grad():
        return torch.utils._pytree.tree_leaves(function(*inputs))


def everything(x, w, bias, target):
    z = logits(x, w) + bias
    logp = z.log_softmax(-1)
    return F.nll_loss(logp, target, reduction="none"), z.logsumexp(-1), -(logp.exp() * logp).sum(-1)


def per_token(x, w, bias, target):
    return F.cross_entropy(logits(x, w) + bias, target, reduction="none")


fused_everything, fused_per_token = matweld.fuse(everything, strict=True), matweld.fuse(per_token, strict=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("case", ["thousands", "far below zero", "masked", "lowest", "confident"])
@pytest.mark.thinned
def test_wild_logits(device, dtype, case):
    """Under a mask only ten columns are left, and the entropy is eager's NaN if the others are -inf."""
    x, w, bias, target = inputs_for(device, dtype, columns=600, scale=1000 if case == "thousands" else 1)
    bias = bias.float() - 3000 * (case == "far below zero")
    if case in ("masked", "lowest"):
        bias[:530] = bias[540:] = -torch.inf if case == "masked" else torch.finfo(torch.float32).min
        target[1:] = 530 + target[1:] % 10
    if case == "confident":
        bias[7], target[1:] = 18, 7
    assert_accurate(fused_everything, everything, [x, w, bias, target], forward)
    assert_accurate(fused_per_token, per_token, [x, w, bias, target])


def test_rows_that_are_not_finite_stay_apart(device):
    x, w, bias, target = (x.detach() for x in inputs_for(device))
    bias = torch.zeros(len(x), len(w), device=device)
    bias[1], bias[2, 130], bias[3, 5], bias[4, target[4]], bias[0] = (
        -torch.inf,
        torch.inf,
        torch.nan,
        -torch.inf,
        torch.nan,
    )
    ours, eager = fused_everything(x, w, bias, target), everything(x, w, bias, target)
    torch.testing.assert_close(ours, eager, equal_nan=True, rtol=0.01, atol=0.05)


def test_masks_select_and_do_not_multiply(device):
    """The ignored first token has only -inf, and a mask after the softmax fills with -inf too."""

    def masked(x, w, bias, target):
        logp = logits(x, w).masked_fill((target < 0)[:, None], -torch.inf).log_softmax(-1)
        return F.nll_loss(logp.masked_fill(torch.arange(len(w), device=w.device) >= 100, -torch.inf), target)

    assert all(x.isfinite().all() for x in assert_accurate(matweld.fuse(masked), masked, inputs_for(device)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_masked_logits_weigh_nothing(device, dtype, monkeypatch):
    """They are the weights of an entropy, and of a temperature's gradient."""

    def masked(x, w, bias, target):
        z = logits(x, w).masked_fill(torch.arange(len(w), device=w.device) >= 100, torch.finfo(torch.float32).min)
        if bias.requires_grad:
            return F.cross_entropy(z * bias[0].sigmoid(), target)
        return (z.logsumexp(-1) - (z.softmax(-1) * z).sum(-1)).mean()

    inputs = inputs_for(device, dtype, rows=use_small_chunks(monkeypatch, device))
    inputs[2].requires_grad_(dtype is torch.bfloat16)
    assert all(x.isfinite().all() for x in assert_accurate(matweld.fuse(masked), masked, inputs))


def test_label_smoothing_of_rows_that_are_masked_throughout(device):
    x, w, _, target = (x.detach() for x in inputs_for(device))
    bias = torch.zeros(len(x), 1, device=device)
    bias[1], bias[2] = torch.finfo(torch.float32).min, -3e9

    def smoothed(x, w, bias, target):
        return F.cross_entropy(logits(x, w) + bias, target, reduction="none", label_smoothing=0.1)

    ours = (fused := matweld.fuse(smoothed))(x, w, bias, target)
    assert "softmax" in fused.compile([x, w, bias, target]).kernels[0].name
    torch.testing.assert_close(ours[1:3], torch.full_like(ours[1:3], len(w)).log())


def test_every_token_ignored(device):
    inputs = inputs_for(device)
    inputs[3][:] = -100
    loss, *gradients = differentiate(fused_plain, inputs)
    assert loss.isnan() and not any(x.any() for x in gradients)


def test_a_wide_vocabulary_rounds_the_targets_rows_once(device):
    """The target's column then holds nearly all of the gradient, and eager's one rounding of it is exact."""
    inputs = inputs_for(device, rows=32, columns=2000 if device == "cpu" else 100_000, scale=0.1)
    inputs[3] = torch.randint(len(inputs[1]), (32,), device=device)
    assert_accurate(fused_plain, plain, inputs, lambda f, xs: torch.autograd.grad(f(*xs), xs[:2]))


@by_name(losses.SCALAR)
@pytest.mark.thinned
def test_chunks(device, function, monkeypatch):
    fused, inputs = matweld.fuse(function), inputs_for(device, rows=use_small_chunks(monkeypatch, device))
    inputs[2].requires_grad_(function is losses.capped_with_z_loss)
    assert_accurate(fused, function, inputs)
    program = fused.compile(inputs)
    assert (len(products(program)), products(program.backward)) == (9, [])
    assert largest(program) < len(inputs[0]) * len(inputs[1]) / 2


def test_chunks_of_a_tensor_that_is_its_own_head(device, monkeypatch):
    def contrastive(x, w, bias, target):
        return F.cross_entropy(logits(x, x) / 16, target.abs() % len(x))

    inputs = inputs_for(device, rows=use_small_chunks(monkeypatch, device))
    inputs[1].requires_grad_(False)
    assert_as_good(
        *(
            differentiate(*pair)
            for pair in ((matweld.fuse(contrastive), inputs), (contrastive, widened(inputs)), (contrastive, inputs))
        )
    )


def test_chunks_of_fp16_wait_for_the_loss_scale(device, monkeypatch):
    def tiny(*inputs):
        return plain(*inputs) / 65536

    def scaled_twice(function, inputs):
        loss = function(*inputs) * 65536
        first = torch.autograd.grad(loss, inputs[:2], retain_graph=True)
        return [*first, *torch.autograd.grad(-3 * loss, inputs[:2])]

    inputs = inputs_for(device, torch.float16, use_small_chunks(monkeypatch, device))
    assert_accurate(fused := matweld.fuse(tiny, strict=True), tiny, inputs, scaled_twice)
    assert not fused.compile(inputs).backward._gemms


@pytest.mark.parametrize("is_chunked", [False, True])
def test_a_frozen_head_has_no_product_for_its_gradient(device, is_chunked, monkeypatch):
    inputs = inputs_for(device, rows=use_small_chunks(monkeypatch, device) if is_chunked else None)
    inputs[1].requires_grad_(False)
    assert_accurate(fused := matweld.fuse(plain, strict=True), plain, inputs)
    program = fused.compile(inputs)
    assert len(products(program, program.backward)) == 2 * (3 if is_chunked else 1)


def test_memory_stops_growing_and_the_sums_stay_in_place():
    program = fused_plain.compile(inputs_for("meta", rows=5 * 4096, columns=50257))
    assert largest(program) == 4096 * 50304
    assert peak_bytes(program) < 1.2 * 2 * largest(program)
    assert sum(len(step.in_place) for step in program._gemms) == 4 + 5  # the head's sums, and the chunks of dx


def test_unused_logits_cost_no_pass_and_are_stored_once(device):
    inputs, fused = inputs_for(device), matweld.fuse(losses.with_logits, strict=True)
    assert_accurate(fused, losses.with_logits, inputs, lambda f, xs: torch.autograd.grad(f(*xs)[0], xs[:2]))
    program, size = fused.compile(inputs), len(inputs[0]) * len(inputs[1])
    (stored,) = (x.base for step in program._steps for x in getattr(step, "outputs", ()) if x.layout.span >= size)
    assert not any(stored in step.takes for step in program._steps if hasattr(step, "kernel"))


def soft_targets(x, w, bias, target):
    return F.cross_entropy(logits(x, w), bias.softmax(0).expand(len(x), -1).to(losses.wide(x).dtype))


def returns_probabilities(x, w, bias, target):
    logp = logits(x, w).log_softmax(-1)
    return F.nll_loss(logp, target), logp


def own_choice(x, w, bias, target):
    z = logits(x, w)
    return z.log_softmax(-1).gather(1, (z.detach() * 0 + bias).argmax(1, True))


def temperature_after_a_shift(x, w, bias, target):
    return F.cross_entropy(logits(x, w)[:-1] / (1 + target[1:, None] / 100), target[1:])


def two_shifts(x, w, bias, target):
    z = logits(x, w)
    return F.cross_entropy(z[:-1], target[1:]) + F.cross_entropy(z[1:], target[1:])


def with_a_constant_gradient(x, w, bias, target):
    z = logits(x, w)
    return Auxiliary.apply(F.cross_entropy(z, target), z.logsumexp(-1).mean())


@by_name(
    [soft_targets, returns_probabilities, own_choice, temperature_after_a_shift, two_shifts, with_a_constant_gradient]
)
@pytest.mark.thinned
def test_other_uses_of_a_softmax_are_right(device, function, monkeypatch):
    assert_accurate(matweld.fuse(function), function, inputs_for(device, rows=use_small_chunks(monkeypatch, device)))


@by_name(losses.OF_A_WHOLE_TENSOR)
def test_a_trained_tensor_of_the_logits_shape(device, function):
    fused, inputs = matweld.fuse(function), losses.inputs_with_a_whole_tensor(device)
    assert_accurate(fused, function, inputs)
    assert any("softmax" in kernel.name for kernel in fused.compile(inputs).kernels)


@pytest.mark.skipif(not hasattr(F, "linear_cross_entropy"), reason="this torch lacks it")
def test_linear_cross_entropy():
    def loss(x, w, bias, target):
        return F.linear_cross_entropy(x, w, target, reduction="none")

    assert_accurate(fused := matweld.fuse(loss, strict=True), loss, inputs := inputs_for("cpu"))
    assert "rebase" in kinds(fused.compile(inputs))


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1000, 9000])
def test_a_captured_step_follows_new_targets(rows):
    inputs, graph = inputs_for("cuda", rows=rows, columns=20011), torch.cuda.CUDAGraph()

    def step():
        return torch.autograd.grad(fused_plain(*inputs), inputs[:2])

    with torch.cuda.stream(stream := torch.cuda.Stream()):
        torch.cuda.synchronize()
        step()
    with torch.cuda.graph(graph, stream=stream):
        captured = step()
    inputs[3].random_(20011)
    graph.replay()
    assert all(map(torch.equal, captured, step()))


def test_a_pick_of_the_heads_own_gradient(device):
    """The gradient of `scatter` is a gather, here from a product that the head's rewrite has erased."""

    def scattered(x, w, bias, target):
        return plain(torch.zeros_like(x).scatter(1, x.detach().argsort(1), x), w, bias, target)

    program = matweld.fuse(scattered).compile(inputs_for(device))
    assert any("softmax" in kernel.name for kernel in program.kernels)
