"""Epilogues that work on whole heads: rotary positions, head norms, periodic inputs and attention's layout."""

import pytest
import torch
import torch.nn.functional as F
from helpers import normal, widened
from rotations import TABLE_WIDTHS, every_two, rotate_half
from torch.utils._pytree import tree_leaves

import matweld
from matweld.cli.accuracy import judge

K = 32


def check(function, *inputs, kernels=1, **options):
    """It is one kernel with no copy, which keeps the accuracy rule, eager's strides, and has no bank conflict."""
    program = matweld.fuse(function, strict=True).compile(inputs, watchdog=True, **options)
    assert ", 0 copies, 0 ops in PyTorch" in program.explain()
    assert len(program.kernels) == kernels, program.explain()
    assert_right(program, function, inputs)
    assert all(kernel.bank_conflicts().is_clean for kernel in program.kernels)
    return program


def assert_right(program, function, inputs):
    results = program(*inputs), function(*widened(inputs)), function(*inputs)
    for ours, exact, eager in zip(*map(tree_leaves, results), strict=True):
        assert (ours.shape, ours.dtype, ours.is_contiguous()) == (eager.shape, eager.dtype, eager.is_contiguous())
        assert (verdict := judge(ours, exact, eager, K)).ok, verdict
        assert (ours - exact).abs().max() <= 2 * (eager - exact).abs().max() + 1e-5 * exact.abs().max()


def project(x, w, width):
    """Heads as [B, H, S, D]."""
    return F.linear(x, w).unflatten(-1, (-1, width)).transpose(1, 2)


def rms_norm(x, weight):
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def operands(device, batch=2, length=24, heads=3, width=16, dtype=torch.bfloat16):
    return normal(device, batch, length, K, dtype=dtype), normal(device, heads * width, K, dtype=dtype, scale=K**-0.5)


def tables(device, batch, length, width, dtype=torch.bfloat16):
    return [normal(device, batch, 1, length, width, dtype=dtype) for _ in range(2)]


def qwen(x, w, gain, cos, sin):
    return rotate_half(rms_norm(project(x, w, len(gain)), gain), cos, sin).contiguous()


def inputs_of_qwen(device, batch=2, length=32, heads=3, width=32, positions=1):
    x, w = operands(device, batch, length, heads, width)
    return x, w, normal(device, width), *tables(device, positions, length, width)


@pytest.mark.parametrize("rotation", TABLE_WIDTHS)
def test_every_spelling_of_a_rotation_is_an_epilogue(device, rotation):
    x, w = operands(device, length=8, heads=2, width=64)
    angles = tables(device, 1, 8, int(64 * TABLE_WIDTHS[rotation]))
    check(lambda x, w, cos, sin: rotation(project(x, w, 64), cos, sin), x, w, *angles)


@pytest.mark.parametrize("arch", ["sm_90a", "sm_80", "sm_100a", "sm_120a"])
@pytest.mark.parametrize(("length", "positions"), [(16, 1), (13, 2)])
def test_every_family_norms_rotates_and_stores_for_attention(device, card, length, positions):
    check(qwen, *inputs_of_qwen(device, length=length, positions=positions), arch=card)


def test_a_norm_saves_its_input_and_its_scale_beside_a_reduction(device):
    def function(x, w, scale, gain, cos, sin):
        heads = (F.linear(x, w) * scale).to(x.dtype).unflatten(-1, (-1, 16))
        rstd = torch.rsqrt(heads.to(scale.dtype).square().mean(-1, keepdim=True) + 1e-6)
        rotated = every_two((heads * rstd).to(x.dtype).transpose(1, 2) * gain, cos, sin)
        return heads, rstd, rotated.contiguous(), rotated.to(scale.dtype).square().sum((1, 3))

    x, w, gain, cos, sin = inputs_of_qwen(device, length=48, heads=5, width=16)
    check(function, x, w, normal(device, 2, 48, 1, dtype=torch.float32), gain, cos, sin, kernels=2)


def test_a_layer_norm_over_each_head_does_not_cancel(device):
    def function(x, w, residual, gain, bias):
        heads = (F.linear(x, w) + residual).unflatten(-1, (-1, 24))
        return F.layer_norm(heads, (24,), gain, bias)

    floats = [normal(device, *shape, dtype=torch.float32) for shape in ((2, 24, 72), (24,), (24,))]
    check(function, *operands(device, width=24), floats[0] + 3000, *floats[1:])
