"""Several GEMMs in one launch: the protocol in each family, the parts' staging, and what the tools say of them."""

import functools
import json

import pytest
import torch
import torch.nn.functional as F
from helpers import SMALL_CARD, define
from kinds import integers
from torch.utils._pytree import tree_leaves

import matweld
from matweld import MatmulParams

fused = functools.cache(matweld.fuse)


def on_meta(*shapes):
    return [torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in shapes]


def check(function, *inputs, parts=(3,), **options):
    """Inputs are small integers, so results are exact. `parts` counts those of each GEMM kernel."""
    program = fused(function).compile(inputs, watchdog=True, **options)
    assert tuple(len(step.parts) or 1 for step in program._gemms) == parts, program.explain()
    for ours, eager in zip(program(*inputs), tree_leaves(function(*inputs)), strict=True):
        torch.testing.assert_close(ours, eager, rtol=0, atol=0)
    return program


def three(x, wq, wk, wv, bias, residual):
    """The first part stages an input, the second an output that TMA cannot store, and the third one in fp32."""
    return F.linear(x, wq) + residual, F.linear(x, wk, bias).relu(), F.linear(x, wv).float() * 2


def linears(ops, x, *weights):
    return tuple(ops.linear(x, w) for w in weights)


def inputs_of_three(device, m=136, k=32, widths=(72, 13, 40)):
    weights = [integers(device, n, k) for n in widths]
    return integers(device, m, k), *weights, integers(device, widths[1]), integers(device, m, widths[0])


TILE = {"cta_tile": (64, 32, 16), "stages": 3}
SCHEDULES = {
    "ping-pong": TILE | {"pingpong": True, "persistent": True, "dynamic_tiles": False},
    "ping-pong, two tiles": TILE | {"pingpong": True, "persistent": False},
    "queue in clusters": TILE | {"pingpong": True, "dynamic_tiles": True, "cluster": (1, 2)},
    "one tile": TILE | {"pingpong": False, "persistent": False, "cluster": (2, 1)},
    "stream-K": TILE | {"stream_k": True},
    "no producer": TILE | {"warp_specialized": False, "persistent": True},
    "split-K, swapped": TILE | {"split_k": 2, "swap_ab": True},
    "direct": TILE | {"smem_epilogue": False},
}


@pytest.mark.hopper
@pytest.mark.thinned
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_parts_take_turns_under_every_tile_scheduler(device, schedule):
    inputs = inputs_of_three(device, m=136 if device == "cpu" else 9000)
    arch = SMALL_CARD if device == "cpu" else None
    (kernel,) = check(three, *inputs, arch=arch, params=MatmulParams(**SCHEDULES[schedule])).kernels
    assert kernel.bank_conflicts().is_clean and SCHEDULES[schedule].items() <= vars(kernel.params).items()


@pytest.mark.parametrize("arch", ["sm_80", "sm_100a", "sm_120a"])
def test_every_family_joins_products(device, card):
    check(three, *inputs_of_three(device, m=72), arch=card)


def test_the_protocol_is_checked_with_every_part():
    params = MatmulParams(**SCHEDULES["ping-pong"])
    fused(three).compile(inputs_of_three("meta"), params=params).kernels[0].check()


@pytest.mark.parametrize("params", [{"stream_k": True}, {"persistent": False, "pingpong": False}])
def test_the_bank_analyzer_counts_each_tile_once(params):
    params = MatmulParams(cta_tile=(128, 128, 64), cluster=(2, 1), stages=4, epilogue_swizzle=128, **params)
    x, *weights = on_meta((8192, 512), (4096, 512), (1024, 512), (384, 512))

    def wavefronts(*weights):
        (kernel,) = define(linears, x, *weights).compile([x, *weights], params=params).kernels
        report = kernel.bank_conflicts()
        assert not report.unanalysed
        return sum(access.wavefronts for access in report.accesses if "queue" not in access.buffer)

    assert wavefronts(*weights) == sum(map(wavefronts, weights))


def test_parts_may_differ_in_their_batch_axes_scalars_and_reductions(device):
    def heads(x, wq, wk, wv, table):
        return (x @ wq * table).view(2, 128, 2, 8).transpose(1, 2).contiguous(), (x @ wk).amax(-1), x @ wv * 0.5

    weights = (integers(device, 8, n) for n in (16, 8, 8))
    check(heads, integers(device, 2, 128, 8), *weights, integers(device, 128, 16))


@pytest.mark.parametrize("is_fused", [False, True])
def test_a_shared_prologue_runs_once_or_in_every_main_loop(device, is_fused):
    def scaled(x, g, *weights):
        return [(x * g) @ w for w in weights]

    inputs = integers(device, 24, 16), integers(device, 16), *(integers(device, 16, n) for n in (16, 8))
    program = check(scaled, *inputs, parts=(2,), params=MatmulParams(fuse_prologue=is_fused))
    assert len(program.kernels) == 2 - is_fused


def test_sums_of_products_join_too(device):
    def lora(x, *weights):
        return [x @ w + 2 * (x @ a @ b) for w, a, b in (weights[:3], weights[3:])]

    shapes = (9, 16), (16, 24), (16, 8), (8, 24), (16, 8), (16, 8), (8, 8)
    check(lora, *(integers(device, *shape).sign() for shape in shapes), parts=(2, 2))


def test_a_product_that_needs_another_waits_for_it(device):
    def chained(x, first, second, third):
        return (x @ first).flip(0) + x @ second, x @ third

    program = check(chained, *(integers(device, 8, 8) for _ in range(4)), parts=(1, 2))
    assert len(program.unfused) == 1


@pytest.mark.parametrize(("rows", "parts"), [(16, [4]), (8192, [1] * 4)])
def test_a_loop_over_chunks_keeps_its_peak_of_memory(rows, parts):
    def nearest(x, *chunks):
        return [F.linear(x, w).sort().values[:, :8].contiguous() for w in chunks]

    program = fused(nearest).compile(on_meta((rows, 256), *[(8192, 256)] * 4))
    assert [len(step.parts) or 1 for step in program._gemms] == parts


def test_random_ops_keep_their_order():
    def noisy(x, first, second):
        return (x @ first).flip(0) + torch.rand_like(x), torch.rand_like(x).flip(1) + x @ second

    inputs, results = [integers("cpu", 8, 8) for _ in range(3)], []
    for function in (matweld.fuse(noisy), matweld.fuse(noisy), noisy):
        torch.manual_seed(1)
        results.append(function(*inputs))
    torch.testing.assert_close(results[1], results[2])


def test_the_gradients_are_one_sum_and_one_launch_of_three():
    inputs = [x.requires_grad_() for x in on_meta((8192, 1024), (2048, 1024), (1024, 1024), (1024, 1024))]
    program = matweld.fuse(lambda x, *weights: [F.linear(x, w) for w in weights]).compile(inputs)
    assert len(program.kernels) == 1 and not program.backward.unfused
    assert sorted((len(x.parts), x.m, x.n, x.k) for x in program.backward._gemms) == [
        (0, 8192, 1024, 4096),
        (3, 4096, 1024, 8192),
    ]


@pytest.mark.parametrize("m", [16, *(pytest.param(m, marks=pytest.mark.gpu) for m in (700, 8192))])
def test_projections_share_a_launch_at_any_size(m):
    program = fused(three).compile(inputs_of_three("meta", m, 2048, (2048, 512, 512)))
    text = program.explain(verbose=True)
    assert len(program.kernels) == 1 and f"Part 2: M, N, K = {m}, 512, 2048." in text
    assert "Part 1, whose own parameters begin with p1_:" in program.kernels[0].cuda
    if m == 8192:
        assert not program.kernels[0].resources.spill_bytes and not program.kernels[0].resources.warnings


def test_scales_of_blocks_follow_their_part(device):
    x, scale = matweld.quantize_activations(integers(device, 8, 256))
    (w0, scale0), (w1, scale1) = (matweld.quantize_weights(integers(device, n, 256) * n) for n in (16, 8))
    inputs = x, scale, w0.T, scale0.T, w1.T, scale1.T

    def both(ops, x, scale, w0, scale0, w1, scale1):
        return ops.scaled_mm(x, w0, scale, scale0), ops.scaled_mm(x, w1, scale, scale1)

    program = define(both, *inputs).compile(inputs, batch_invariant=True)
    alone = [matweld.scaled_mm(x, w.T, scale, own.T, batch_invariant=True) for w, own in ((w0, scale0), (w1, scale1))]
    assert len(program._gemms) == 1 and all(map(torch.equal, program(*inputs), alone))


@pytest.mark.parametrize(
    ("second", "copies"), [(slice(8, 16), 0), pytest.param(slice(4, 12), 1, marks=pytest.mark.gpu)]
)
def test_parts_write_into_one_cache_unless_they_would_overlap(device, second, copies):
    def cached(x, wk, wv, cache):
        cache[:8] = x @ wk
        cache[second] = x @ wv

    *inputs, cache = (integers(device, *shape) for shape in ((8, 8), (8, 8), (8, 8), (16, 8)))
    function, expected = matweld.fuse(cached), cache.clone()
    function(*inputs, cache), cached(*inputs, expected)
    program = function.compile([*inputs, cache])
    assert torch.equal(cache, expected) and (len(program.kernels), len(program.unfused)) == (1, copies)


def test_a_launch_is_tuned_as_one_unless_a_part_has_a_line(races, file):
    x, first, second = (integers("cpu", n, 16) for n in (8, 16, 8))

    def tuned(*inputs):
        return define(linears, *inputs).compile(inputs, autotune=True, params=MatmulParams(swap_ab=False))

    assert [kernel.params for kernel in tuned(x, first, second).kernels] == [races[0][2]]
    assert json.loads(file.read_text())["problem"].count(" | ") == 1
    file.unlink()
    alone = tuned(x, second)._gemms[0].tuned
    assert [step.tuned for step in tuned(x, first, second)._gemms][1:] == [alone]


def test_an_export_keeps_the_launch_at_other_sizes(tmp_path):
    inputs = on_meta((64, 32), (48, 32), (16, 32))
    header, source = define(linears, *inputs).compile(inputs).export("projections", tmp_path)
    assert source.read_text().count("Part 1, whose") == 1 and "M >= 1" in source.read_text() + header.read_text()
