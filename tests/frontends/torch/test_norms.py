"""RMSNorm and LayerNorm between two products, under `fuse`."""

import math

import norms
import pytest
import torch
import torch.nn.functional as F
from helpers import assert_as_good, differentiate, widened
from norms import assert_accurate, inputs_for
from torch.utils.checkpoint import checkpoint

import matweld
from matweld.accuracy import judge
from matweld.runtime.steps import GemmStep

BOTH = norms.llama_norm, norms.layer_norm


def passes(program, elements=norms.ROWS * norms.WIDTH):
    """The kernels with no product, and the PyTorch ops, that make a tensor as large as the activations."""
    others = [step for step in program._steps if not isinstance(step, GemmStep)]
    shapes = [x.layout.shape for step in others for x in getattr(step, "outputs", ())]
    shapes += [step.shape for step in others if hasattr(step, "shape")]
    return [shape for shape in shapes if torch.Size(shape).numel() >= elements]


def has_scaled_operand(program):
    return bool(passes(program)) or any("prologue of A" in step for step in program.explain().splitlines())


@pytest.mark.thinned
@pytest.mark.parametrize("norm", norms.SPELLINGS, ids=lambda norm: norm.__name__)
def test_no_pass_reads_the_activations(device, norm):
    block, inputs = norms.gated(norm), inputs_for(device)
    fused = matweld.fuse(block)
    assert_accurate(fused, block, inputs)
    assert not has_scaled_operand(fused.compile(inputs))


@pytest.mark.parametrize(
    ("form", "norm"),
    [
        (norms.packed, norms.llama_norm),
        (norms.biased, norms.layer_norm),
        *(pytest.param(norms.gated, norm, marks=pytest.mark.gpu) for norm in norms.SPELLINGS),
    ],
    ids=lambda x: x.__name__,
)
def test_nor_in_training(device, form, norm):
    block, inputs = form(norm), [x.requires_grad_() for x in inputs_for(device, rows=128)]
    fused = matweld.fuse(block)
    assert_accurate(fused, block, inputs, trains=True)
    program = fused.compile(inputs)
    assert not passes(program, 128 * norms.WIDTH) + passes(program.backward, 128 * norms.WIDTH)


@pytest.mark.parametrize("norm", BOTH, ids=lambda norm: norm.__name__)
def test_a_real_residual_stream_keeps_the_accuracy_rule(device, norm):
    block = norms.gated(norm)
    fused = matweld.fuse(block)
    for change in (norms.with_massive_channels, norms.with_large_mean):
        assert_accurate(fused, block, change(inputs_for(device, rows=256)))
    assert_accurate(fused, block, norms.with_overflow(inputs_for(device, torch.float16, rows=256)))
    if norm is norms.layer_norm:
        assert_accurate(fused, block, norms.with_wide_mean(inputs_for(device, rows=256)))


def test_a_large_mean_cancels_against_a_computed_weight(device):
    def block(a, out, residual, g, b, gate, up, down):
        return [F.layer_norm(F.linear(a, out) + residual, g.shape) @ (down * up[:, 0] * 8)]

    assert_accurate(matweld.fuse(block), block, norms.with_large_mean(inputs_for(device)))


def test_a_dominant_channel_keeps_it_too(device):
    block = norms.projected(norms.llama_norm)
    fused = matweld.fuse(block)
    assert_accurate(fused, block, norms.with_dominant_channel(inputs_for(device)))
    for scale in (0, 1e-24, 1e25):  # the squares vanish or overflow
        a, out, residual, *others = inputs_for(device)
        assert_accurate(fused, block, [a * scale, out, residual * scale, *others])


def test_layer_norm_of_a_constant_row_is_its_bias(device):
    a, out, residual, g, b, gate, *_ = inputs_for(device, width=96)
    constant = (residual[..., :1] * 3000).repeat(1, 1, 96)
    block = norms.projected(norms.layer_norm)
    fused, exact = matweld.fuse(block), F.linear(b.double(), gate.double()).expand(*a.shape[:2], -1)
    assert judge(fused(a, out * 0, constant, g, b, gate)[0], exact, exact.bfloat16(), 96).ok
    assert not fused(a, out * 0, constant, g, b * 0, gate)[0].any()
    (one_bit := torch.full_like(residual, 1000))[..., 5] = 996
    inputs = a, out * 0, one_bit, g, b, gate
    assert (fused(*inputs)[0] - (exact := block(*widened(inputs))[0])).norm() < 0.005 * exact.norm()
    nearly = a, out * 2, torch.full_like(residual, 1000), g, b, gate  # a row's elements differ by one last bit
    (ours,), (eager,) = fused(*nearly), block(*nearly)
    assert (ours - eager).norm() < 0.1 * eager.norm()


def test_and_its_gradient_is_eagers(device):
    block, inputs = norms.biased(norms.layer_norm), inputs_for(device, rows=32, width=96)
    inputs[0][:, ::2] = 0
    inputs[2][:, ::2] = inputs[2][:, ::2, :1] * 3000
    assert_accurate(matweld.fuse(block), block, inputs, trains=True)


def test_training_rounds_a_biased_product_no_more_than_inference(device):
    def block(a, out, residual, g, b, gate, *_):
        left, right = F.linear(norms.layer_norm(F.linear(a, out) + residual, g, b), gate).chunk(2, -1)
        return [left * torch.sigmoid(left) * right]

    fused, inputs = matweld.fuse(block), inputs_for(device, rows=32)[:6]
    assert_accurate(fused, block, inputs, trains=True)
    (inferred,), (trained,) = fused(*inputs), fused(*(x.requires_grad_() for x in inputs))
    assert (trained != inferred).float().mean() < 0.02
    assert len([x for x in trained.grad_fn.saved_tensors if x.numel() == 32 * norms.HIDDEN]) == 1


def test_a_checkpointed_activation_saves_one_tensor(device):
    def block(a, out, residual, g, b, gate, _, down):
        h = F.linear(norms.layer_norm(F.linear(a, out) + residual, g, b), gate)
        return [F.linear(checkpoint(lambda x: x * torch.sigmoid(x * 1.7), h, use_reentrant=False), down)]

    inputs = [x.requires_grad_(i != 6) for i, x in enumerate(inputs_for(device, rows=32, width=16))]
    ours, eager = (differentiate(f, inputs) for f in (matweld.fuse(block), block))
    assert_as_good(ours, differentiate(block, widened(inputs)), eager)
    (result,) = matweld.fuse(block)(*inputs)
    assert [x.dtype for x in result.grad_fn.saved_tensors if x.numel() == 32 * norms.HIDDEN] == [torch.bfloat16]


def test_the_vectors_of_a_folded_layer_norm_all_wait_in_registers():
    program = matweld.fuse(norms.gated(norms.layer_norm)).compile(inputs_for("meta"))
    (dual,) = [kernel for kernel in program.kernels if "dual" in kernel.name]
    assert [len(dual._plan.signature.having(role)) for role in ("vector", "input")] == [6, 0]


def test_one_kernel_finishes_a_layer_norms_sums_and_keeps_its_terms_in_registers():
    program = matweld.fuse(norms.projected(norms.layer_norm)).compile(inputs_for("meta"))
    (finish,) = [step for step in program._steps if "finish" in getattr(getattr(step, "kernel", None), "name", "")]
    assert len(finish.outputs) <= 3


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("norm", "change"),
    [
        *((norm, change) for norm in BOTH for change in (norms.with_massive_channels, norms.with_large_mean)),
        *((norm, norms.with_dominant_channel) for norm in BOTH),
        (norms.layer_norm, norms.with_wide_mean),
    ],
)
def test_and_so_do_its_gradients(norm, change):
    """Over many draws, since a massive channel's gradient is one number, whose last rounding is a matter of chance."""
    fused = matweld.fuse(block := norms.biased(norm))
    draws = [norms.verdicts(fused, block, change(inputs_for("cuda", rows=4096, width=1024)), True) for _ in range(64)]
    for index, own in enumerate(zip(*draws, strict=True)):
        assert math.hypot(*(x.error for x in own)) <= math.hypot(*(x.bound for x in own)), index


def test_a_norm_before_a_discontinuity_stays(device):
    def block(a, out, residual, g, b, gate, *_):
        return F.linear(norms.llama_norm(F.linear(a, out) + residual, g, b), gate) > 0

    inputs = inputs_for(device)
    assert has_scaled_operand(matweld.fuse(block).compile(inputs))


def test_an_unused_product_gives_its_weight_no_gradient(device):
    @matweld.fuse
    def block(x, g, first, second):
        y = norms.llama_norm(x, g, None)
        return F.gelu(F.linear(y, first)), F.gelu(F.linear(y, second))

    inputs = [inputs_for(device)[i].requires_grad_() for i in (2, 3, 5, 6)]
    ours, eager = (
        torch.autograd.grad(f(*inputs)[0].float().square().sum(), inputs, allow_unused=True)
        for f in (block, block.__wrapped__)
    )
    assert ours[3] is None
    assert all((a - b).norm() < 0.02 * b.norm() for a, b in zip(ours[:3], eager[:3], strict=True))


def gated_by_rows(a, out, residual, g, b, gate, *_):
    y = norms.llama_norm(F.linear(a, out) + residual, g, b) * a[..., :1]
    return [F.gelu(F.linear(y, gate))]


def quantised(a, out, residual, g, b, gate, *_):
    y = norms.llama_norm(residual, g, b).to(torch.float8_e4m3fn).to(gate.dtype)
    return [F.linear(y, gate)]


def one_mean_for_two(a, out, residual, g, b, gate, up, _):
    centred = norms.wide(x := F.linear(a.flatten(0, 1), out)) - norms.wide(x).mean(-1, keepdim=True)
    normed = centred * torch.rsqrt(centred.square().mean(-1, keepdim=True) + 1e-5)
    return [F.gelu(F.linear((normed * g).to(g.dtype), gate)) + F.gelu(F.linear((normed * b).to(g.dtype), up))]


def test_an_outer_product_is_no_square(device):
    def block(a, out, residual, g, b, gate, *_):
        centred = norms.wide(x := F.linear(a[0], out)) - norms.wide(x).mean(-1, keepdim=True)
        normed = centred * torch.rsqrt(centred.square().mean(-1, keepdim=True) + 1e-5)
        return F.linear(normed.to(g.dtype), gate), (centred[:, None] * centred[None]).sum(-1).to(g.dtype)

    assert_accurate(matweld.fuse(block), block, inputs_for(device, rows=32))


def test_a_large_bias_is_added_in_float32(device):
    def block(a, out, residual, g, b, gate, up, _):
        return [F.linear(norms.layer_norm(F.linear(a, out) + residual, g, b), gate, up[:, 0] * 128)]

    assert_accurate(matweld.fuse(block), block, inputs_for(device))


def test_a_cast_to_fp8_is_kept(device):
    inputs = inputs_for(device)
    (ours,), (eager,) = matweld.fuse(quantised)(*inputs), quantised(*inputs)
    assert (ours - eager).norm() < 0.005 * eager.norm()


@pytest.mark.parametrize("function", [gated_by_rows, one_mean_for_two], ids=lambda function: function.__name__)
def test_gradients_of_unusual_norms(device, function):
    inputs = inputs_for(device)
    inputs[0][:, ::2, 0] = 0
    inputs[0].requires_grad_()
    inputs[5].requires_grad_()
    ours, eager = (differentiate(f, inputs) for f in (matweld.fuse(function), function))
    assert_as_good(ours, differentiate(function, widened(inputs)), eager)


def test_the_caller_may_write_to_the_result(device):
    def block(x, g, w):
        return F.linear(norms.llama_norm(x, g, None), w)

    inputs = [inputs_for(device)[i].requires_grad_() for i in (2, 3, 5)]
    ours, eager = (differentiate(lambda *xs, f=f: f(*xs).mul_(2), inputs) for f in (matweld.fuse(block), block))
    assert_as_good(ours, differentiate(lambda *xs: 2 * block(*xs), widened(inputs)), eager)
