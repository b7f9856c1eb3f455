"""Dynamic tile scheduling changes which CTA computes a tile, and never a bit of the result."""

import dataclasses
import functools

import pytest
import torch
from helpers import workload
from other_cards import card_for

from matweld import MatmulParams, ScheduleError
from matweld.analysis.simulator import launch
from matweld.runtime import kernel as kernels


@pytest.mark.parametrize(
    ("arch", "op", "params"),
    [
        ("sm_90a", "bias_residual", dict(pingpong=False)),
        ("sm_90a", "bias_residual", dict(pingpong=True, cluster=(2, 1))),
        ("sm_90a", "matmul", dict(pingpong=True, stream_k=True)),
        ("sm_90a", "blockwise", dict(pingpong=False, cluster=(1, 2))),
        ("sm_120a", "blockwise", {}),
        ("sm_100a", "blockwise", {}),
        ("sm_100a", "bias_residual", {}),
    ],
    ids=str,
)
def test_the_bits_and_the_bank_report_are_those_of_a_fixed_order(device, arch, card, op, params, monkeypatch):
    is_fp8 = op == "blockwise"
    work = workload(64 * 13 - 8, 16, 256 if is_fp8 else 96, op, dtype="e4m3" if is_fp8 else "bf16")
    inputs, card = work.inputs(device), card_for(arch, device, sm_count=4)
    params = dict(cta_tile=(64, 16, 128 if is_fp8 else 32), stages=2, cluster=(1, 1), persistent=True) | params
    fixed, dynamic = (
        work.definition().compile(inputs, arch=card, params=MatmulParams(**params, dynamic_tiles=x), watchdog=True)
        for x in (False, True)
    )
    expected = fixed(*inputs)[0]
    for order in (dict(resident=1, backwards=True), dict(resident=3)):  # on a card, the second finds the counter at 0
        monkeypatch.setattr(kernels, "simulate", functools.partial(launch.simulate, **order))
        assert torch.equal(dynamic(*inputs)[0], expected)
    before, after = (
        [x.wavefronts for x in program.kernels[0].bank_conflicts().accesses if x.buffer != "queue"]
        for program in (fixed, dynamic)
    )
    assert before == after and dynamic.kernels[0].bank_conflicts().is_clean


@pytest.mark.parametrize("arch", ["sm_90a", "sm_100a"])
def test_it_is_the_default_where_a_cta_has_several_tiles(arch):
    def params(size, **forced):
        work = workload(size, size, 1024)
        return (
            work.definition().compile(work.inputs("meta"), arch=arch, params=MatmulParams(**forced)).kernels[0].params
        )

    assert params(8192).dynamic_tiles and not params(256).dynamic_tiles
    assert not params(8192, cta_tile=(64, 16, 32), stages=17).dynamic_tiles
    assert params(8192, **dataclasses.asdict(params(8192)) | dict(persistent=False)).dynamic_tiles


@pytest.mark.parametrize(
    ("params", "message"),
    [(dict(warp_specialized=False), "the producer finds"), (dict(stages=17), "16 stages at most")],
)
def test_what_cannot_go_with_it(params, message):
    work, params = workload(4096, 4096, 512), dict(cta_tile=(64, 64, 32), persistent=True, dynamic_tiles=True) | params
    with pytest.raises(ScheduleError, match=message):
        work.definition().compile(work.inputs("meta"), params=MatmulParams(**params))
