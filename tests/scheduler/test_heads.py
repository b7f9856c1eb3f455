"""Epilogues that work on whole heads: rotary positions, head norms, periodic inputs and attention's layout."""

import random

import pytest
import torch
import torch.nn.functional as F
from fixed_traces import compiled, graph_of
from helpers import SMALL_CARD, normal, widened
from kinds import integers
from rotations import TABLE_WIDTHS, every_two, halves, pairs, partial, rotate_half
from torch.utils._pytree import tree_leaves

import matweld
from matweld import MatmulParams, ScheduleError
from matweld.cli.accuracy import judge
from matweld.fusion.heads import Choose, Shuffle
from matweld.program import Compiler
from matweld.request import Request

K = 32


def fused(function, inputs, **options):
    return matweld.fuse(function, strict=options.pop("strict")).compile(inputs, **options)


def check(function, *inputs, kernels=1, by=compiled, **options):
    """It is one kernel with no copy, which keeps the accuracy rule, eager's strides, and has no bank conflict."""
    program = by(function, inputs, strict=True, watchdog=True, **options)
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


@pytest.mark.thinned
@pytest.mark.parametrize("rotation", TABLE_WIDTHS)
def test_every_spelling_of_a_rotation_is_an_epilogue(device, rotation):
    x, w = operands(device, length=8, heads=2, width=64)
    angles = tables(device, 1, 8, int(64 * TABLE_WIDTHS[rotation]))
    check(lambda x, w, cos, sin: rotation(project(x, w, 64), cos, sin), x, w, *angles)


@pytest.mark.grid
@pytest.mark.parametrize("arch", ["sm_90a", "sm_80", "sm_100a", "sm_120a"])
@pytest.mark.parametrize("length", [16, 13])
def test_every_family_norms_rotates_and_stores_for_attention(device, card, length):
    """Sequences of 13 have positions of their own."""
    check(qwen, *inputs_of_qwen(device, length=length, positions=1 + length % 2), arch=card)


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


def test_a_partial_rotation_is_right_in_every_head_and_with_each_sequences_own_positions(device):
    def function(x, w, gain, cos, sin):
        return partial(rms_norm(project(x, w, 128), gain), cos, sin)

    inputs = *operands(device, length=9, width=128), normal(device, 128), *tables(device, 2, 9, 64)
    check(function, *inputs, by=fused, params=MatmulParams(warp_tile=(64, 256, 32)))


@pytest.mark.thinned
@pytest.mark.parametrize(
    ("rotation", "width", "table", "dtype", "tile"),
    [
        (rotate_half, 256, 256, torch.bfloat16, None),  # the tables do not fit in registers
        (halves, 96, 48, torch.float16, (64, 192, 32)),
        (pairs, 80, 40, torch.float32, (64, 160, 32)),  # a slab lies in two heads
        (rotate_half, 128, 128, torch.float32, (128, 128, 32)),
        (lambda x, *angles: torch.cat([pairs(x[..., :20], *angles), x[..., 20:]], -1), 40, 10, torch.half, None),
    ],
)
def test_heads_and_tables_of_other_widths(device, rotation, width, table, dtype, tile):
    def function(x, w, cos, sin):
        return rotation(project(x, w, width), cos, sin).to(x.dtype)

    inputs = *operands(device, length=11, width=width), *tables(device, 1, 11, table, dtype)
    check(function, *inputs, params=MatmulParams(warp_tile=tile))


@pytest.mark.parametrize("seed", range(2))
def test_any_map_of_columns_that_stays_within_a_thread(device, seed):
    chance, inputs = random.Random(seed), (*operands(device, length=3), normal(device, 3, 7))
    graph = graph_of(lambda x, w, table: (project(x, w, 24), table), inputs)
    heads, table = graph.outputs[0], graph.inputs[2]
    moves = tuple(8 * chance.randrange(3) + (c % 8 ^ chance.randrange(2)) for c in range(24))
    moved = graph.add(Shuffle(heads.dtype, (heads,), moves))
    picked = graph.add(Shuffle(table.dtype, (table,), tuple(chance.choices(range(7), k=24))))
    graph.outputs = [graph.add(Choose(heads.dtype, (heads, moved, picked), tuple(chance.choices(range(3), k=24))))]
    program = Compiler(lambda _: graph, Request(strict=True)).program(inputs)
    assert len(program.kernels) == 1
    torch.testing.assert_close(program(*inputs)[0], graph.evaluate(inputs)[0])


def test_a_discontinuity_after_a_rotation_sees_eagers_bits(device):
    def function(x, w, cos, sin):
        return (rotate_half(project(x, w, 16), cos, sin) * 8).floor()

    inputs = *(x.mul(8).round() for x in operands(device)), *tables(device, 1, 24, 16)
    assert torch.equal(compiled(function, inputs, strict=True)(*inputs)[0], function(*inputs))


TILE = {"cta_tile": (64, 64, 16), "stages": 2}
SCHEDULES = {
    "ping-pong in two strips": {"cta_tile": (128, 64, 16), "pingpong": True},
    "direct": TILE | {"smem_epilogue": False},
    "stream-K": TILE | {"stream_k": True},
    "no producer": TILE | {"warp_specialized": False},
    "split-K": TILE | {"split_k": 2},
    "clusters": TILE | {"cluster": (2, 1), "epilogue_swizzle": 32},
}


@pytest.mark.hopper
@pytest.mark.thinned
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_heads_under_every_tile_scheduler(device, schedule):
    inputs = inputs_of_qwen(device, batch=3, length=48 if device == "cpu" else 3008)
    check(qwen, *inputs, arch=SMALL_CARD if device == "cpu" else None, params=MatmulParams(**SCHEDULES[schedule]))


@pytest.mark.parametrize("length", [16, 5])
def test_periodic_inputs_and_those_in_attentions_layout_need_no_copy(device, length):
    def function(x, w, gain, table, gate, residual):
        return (project(x, w, 24) * gain * table + residual) * gate

    shapes = (24,), (length, 24), (2, 3, length, 1), (2, 3, length, 24)
    check(function, *operands(device, length=length, width=24), *(normal(device, *shape) for shape in shapes))


def test_the_gradient_of_a_norm_reads_a_value_for_each_head_and_overwrites_its_input(device):
    def function(x, w, saved, rstd):
        gradient, unit = F.linear(x, w).unflatten(-1, (-1, 16)).to(rstd.dtype), saved * rstd
        return (rstd * (gradient - unit * (gradient * unit).mean(-1, keepdim=True))).to(x.dtype), gradient.to(x.dtype)

    others = normal(device, 2, 24, 3, 16), normal(device, 2, 24, 3, 1, dtype=torch.float32)
    check(function, *operands(device), *others, params=MatmulParams(smem_inputs=True))


@pytest.mark.hopper
@pytest.mark.parametrize(("heads", "width"), [(2, 16), (1, 256)], ids=["input", "table"])
def test_a_write_in_place_waits_for_the_last_pass_that_reads_the_old_values(device, heads, width):
    def function(cache, x, w):
        y, total = F.linear(x, w).float().unflatten(-1, (heads, width)), cache[:, 3:8]
        centred = (y - y.sum(-1, keepdim=True)).flatten(-2) * total
        total.add_(y.flatten(-2))
        return centred

    cache = integers(device, 3, 24, heads * width, dtype=torch.float32)
    others, expected = (integers(device, 3, 5, 16), integers(device, heads * width, 16)), cache.clone()
    program = fused(function, [cache, *others], strict=True, params=MatmulParams(smem_inputs=False))
    assert torch.equal(program(cache, *others)[0], function(expected, *others)) and torch.equal(cache, expected)


def test_only_the_statistics_of_blocks_leave_the_kernel(device):
    def function(x, w):
        blocks = F.linear(x, w).to(torch.promote_types(x.dtype, torch.float32)).unflatten(-1, (-1, 16))
        mean = blocks.mean(-1, keepdim=True)
        return mean, (blocks - mean).square().sum(-1).transpose(1, 2).contiguous()

    check(function, *operands(device))


@pytest.mark.parametrize(("batch", "heads"), [(1, 2), (5, 1)])
def test_a_step_of_decoding(device, batch, heads):
    check(qwen, *inputs_of_qwen(device, batch, 1, heads, positions=batch))


def test_a_dual_gemm_takes_heads(device):
    def gated(x, w, other, gain):
        return rms_norm(F.silu(project(x, w, 16)) * project(x, other, 16), gain)

    check(gated, *operands(device), operands(device)[1], normal(device, 16))


def test_a_quantiser_follows_a_norm():
    def function(x, w, gain):
        return matweld.quantize_activations(rms_norm(F.linear(x, w).unflatten(-1, (-1, 64)), gain).flatten(2))

    inputs = *operands("cpu", heads=4, width=64), normal("cpu", 64)
    program = compiled(function, inputs, strict=True)
    (values, scales), (eager, eager_scales) = program(*inputs), function(*inputs)
    assert len(program.kernels) == 1 and (values.float() - eager.float()).norm() < 0.04 * eager.float().norm()
    torch.testing.assert_close(scales, eager_scales, rtol=0.02, atol=0)


def test_the_protocol_is_checked_with_unflattened_tensors():
    params = MatmulParams(**SCHEDULES["ping-pong in two strips"])
    compiled(qwen, inputs_of_qwen("meta"), params=params).kernels[0].check()


@pytest.mark.parametrize(
    ("width", "options", "reason"),
    [
        (24, {}, "column 12 of a head to column 0, which another thread holds"),
        (20, {}, "heads have 20 columns, and an epilogue takes multiples of 8"),
        (256, {"arch": "sm_80"}, "hold 256 columns of a row, and holds at most 128"),
        (16, {"params": MatmulParams(swap_ab=True)}, "swap_ab=True puts those along"),
    ],
)
def test_a_rotation_that_no_epilogue_takes_says_why_and_stays_right(width, options, reason):
    def function(x, w, cos, sin):
        return rotate_half(project(x, w, width), cos, sin).contiguous()

    inputs = *operands("cpu", length=4, heads=2, width=width), *tables("cpu", 1, 4, width)
    program = compiled(function, inputs, **options)
    assert reason in " ".join(program.explain().split()) and len(program._gemms[0].outputs) == 1
    assert_right(program, function, inputs)


def test_a_tile_that_cuts_a_head_is_refused():
    with pytest.raises(ScheduleError, match="whole heads of 32 columns, so 32 must divide warp_tile's n, and not 48"):
        compiled(qwen, inputs_of_qwen("meta"), params=MatmulParams(warp_tile=(64, 48, 32)))


@pytest.mark.parametrize("arch", ["sm_90a", "sm_80", "sm_100a", "sm_120a"])
def test_the_heuristic_finds_whole_heads_at_any_size(arch):
    for batch, width in (1, 80), (512, 96):
        inputs = inputs_of_qwen("meta", batch, 16, 12, width)
        (kernel,) = compiled(qwen, inputs, strict=True, arch=arch).kernels
        assert kernel.params.warp_tile[1] % width == 0


@pytest.mark.gpu
@pytest.mark.parametrize(("width", "length"), [(64, 2048), (128, 2048), (128, 1001), (256, 512)])
def test_at_the_sizes_of_models(width, length):
    check(qwen, *inputs_of_qwen("cuda", 4, length, 8, width, positions=4), by=fused)


def test_the_heuristic_leaves_registers_for_a_head_norm():
    shapes = (4, 2048, 1024), (4096, 1024), (128,), (1, 1, 2048, 128), (1, 1, 2048, 128)
    inputs = [torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in shapes]
    (kernel,) = compiled(qwen, inputs, strict=True).kernels
    assert not kernel.resources.spill_bytes
