"""The epilogue's inputs as further steps of the pipeline."""

import pytest
import torch
from helpers import SMALL_CARD
from kinds import integers

import matweld
from matweld import MatmulParams, ScheduleError

pytestmark = pytest.mark.hopper


def updated(x, w, residual, wide):
    y = x @ w.mT + residual
    return y, y * wide, y.float().sum(-2)


fused = matweld.fuse(updated)


def inputs_of(device, m, n, k, batch=()):
    x, w, residual, wide = (
        integers(device, *shape) for shape in ((*batch, m, k), (*batch, n, k), *[(*batch, m, n)] * 2)
    )
    return x.sign(), w.sign(), residual, wide.float()


SCHEDULES = {
    "more steps than stages": dict(cta_tile=(64, 64, 32), stages=2, epilogue_swizzle=32, dynamic_tiles=False),
    "queue in clusters": dict(cta_tile=(128, 64, 32), warp_tile=(64, 64, 32), epilogue_swizzle=64, cluster=(1, 2)),
    "two strips, side by side": dict(cta_tile=(128, 64, 64), warp_tile=(128, 32, 64), persistent=False),
}


@pytest.mark.thinned
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_inputs_of_two_widths_pass_through_the_stages(device, schedule):
    is_small, params = device == "cpu", MatmulParams(pipelined_inputs=True, **SCHEDULES[schedule])
    inputs = inputs_of(device, *((136, 72, 40) if is_small else (5000, 1096, 200)), batch=(2,) * ("two" in schedule))
    program = fused.compile(inputs, arch=SMALL_CARD if is_small else None, params=params, watchdog=True)
    torch.testing.assert_close(program(*inputs), list(updated(*inputs)), rtol=0, atol=0)
    assert program.kernels[0].bank_conflicts().is_clean and "in0_staging" not in program.kernels[0].cuda


def test_only_some_parts_of_a_launch_have_inputs(device):
    def two(x, w, residual, wide):
        return x @ w[:16].T, x @ w.T + residual

    inputs, params = inputs_of(device, 136, 72, 40), MatmulParams(cta_tile=(64, 32, 32), pipelined_inputs=True)
    program = matweld.fuse(two).compile(inputs, arch=SMALL_CARD if device == "cpu" else None, params=params)
    assert len(program.kernels) == 1 and "pipelined inputs" in program.explain()
    torch.testing.assert_close(program(*inputs), list(two(*inputs)), rtol=0, atol=0)


def test_the_largest_tile_keeps_its_stages_and_its_registers():
    def twice(x, w, first, second):
        return (y := x @ w.T + first), y * second

    inputs = [torch.empty(8192, 4096, dtype=torch.bfloat16, device="meta")[:n] for n in (8192, 4096, 8192, 8192)]
    params = MatmulParams(cta_tile=(128, 256, 64), pipelined_inputs=True)
    (kernel,) = matweld.fuse(twice).compile(inputs, params=params).kernels
    assert kernel.params.stages == 4 and not kernel.resources.spill_bytes and not kernel.resources.warnings


@pytest.mark.parametrize(
    ("params", "message"),
    [
        (dict(pingpong=True), "needs pingpong=False"),
        (dict(stream_k=True, pingpong=False), "needs split_k=1 and stream_k=False"),
        (dict(smem_inputs=False), "needs smem_inputs"),
        (dict(mma_macro="Ampere_16_8_16"), "needs a Hopper macro"),
    ],
)
def test_what_it_cannot_serve_is_refused(params, message):
    with pytest.raises(ScheduleError, match=f"pipelined_inputs.* {message}"):
        fused.compile(
            inputs_of("meta", 512, 512, 512),
            params=MatmulParams(pipelined_inputs=True, cta_tile=(64, 64, 64), **params),
        )
