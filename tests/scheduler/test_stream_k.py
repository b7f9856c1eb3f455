"""Stream-K gives PyTorch's result in every family and under every epilogue, with the same bits in any order."""

import dataclasses
import functools

import pytest
import torch
from guards import Guards
from helpers import assert_right, normal, workload
from kinds import KINDS
from other_cards import card_for

import matweld
from matweld import MatmulParams, ScheduleError
from matweld.analysis.simulator import launch
from matweld.cli import accuracy
from matweld.runtime import kernel as kernels

families = pytest.mark.parametrize("arch", ["sm_90a", "sm_80", "sm_120a", "sm_100a"])
SMALL = dict(cta_tile=(64, 32, 32), stream_k=True)


@pytest.fixture
def few_sms(arch, card, device):
    return card_for(arch, device, sm_count=6)


def cuts_of(program):
    kernel = program._gemms[-1].kernel
    values = {var.name: value for var, value in kernel.ir.launch.integers(kernel._layouts).items()}
    return values["whole_tiles"], values["cut_tiles"], values["parts"]


def check(work, device, card, **params):
    fd, inputs = work.definition(), work.inputs(device)
    params = MatmulParams(**dict(stream_k=True, cluster=(1, 1)) | params)
    program = fd.compile(inputs, arch=card, params=params, strict=True, watchdog=True)
    for _ in range(1 + (device == "cuda")):  # the second launch finds the counters as the first left them
        for verdict in accuracy.compare(fd, inputs, program(*inputs)):
            assert verdict.ok, (verdict, program.kernels)
    assert cuts_of(program)[2] > 1
    assert all(kernel.bank_conflicts().is_clean for kernel in program.kernels)
    return program


@families
@pytest.mark.parametrize("name", KINDS)
@pytest.mark.grid
def test_every_kind_is_exact(device, arch, few_sms, name):
    if name == "prologue" and arch != "sm_90a":
        pytest.skip("only Hopper's main loop takes a prologue")
    kind = dataclasses.replace(KINDS[name], shapes=KINDS[name].shapes.replace("r", "k"))
    inputs = kind.inputs(device, 40, 24, 392)
    tile = 64, 64, 32 if name == "tf32" else 64
    program = kind.fused(stream_k=True, cluster=(1, 1), cta_tile=tile).compile(inputs, arch=few_sms)
    kind.check(program, inputs)
    assert cuts_of(program)[2] > 1


@pytest.mark.parametrize("arch", ["sm_90a", "sm_89", "sm_120a", "sm_100a"])
@pytest.mark.parametrize("op", ["blockwise", "rowwise", "blockwise_swiglu_quantized"])
@pytest.mark.grid
def test_fp8(device, card, op):
    check(workload(24, 128, 528, op, dtype="e4m3"), device, card)


@pytest.mark.parametrize("arch", ["sm_90a", "sm_100a"])
def test_four_warps_that_quantise_one_block_share_a_ticket(device, few_sms):
    program = check(workload(8, 200, 640, "blockwise_swiglu_quantized", dtype="e4m3"), device, few_sms, swap_ab=True)
    assert "named_barrier_any(" in program.kernels[0].cuda and program.kernels[0].cubin


@pytest.mark.parametrize("arch", ["sm_120a"])
def test_a_part_of_nvfp4_may_start_inside_a_line_of_scales(device, few_sms):
    check(workload(24, 48, 896, "blockwise", dtype="nvfp4"), device, few_sms, cta_tile=(32, 64, 128))


@pytest.mark.parametrize("arch", ["sm_90a"])
@pytest.mark.parametrize(
    "params",
    [
        dict(pingpong=True, smem_inputs=True),
        dict(pingpong=True, persistent=False),
        dict(pingpong=False, persistent=False),
        dict(pingpong=False, warp_specialized=False, cluster=(2, 1)),
        dict(pingpong=False, swap_ab=True),
    ],
    ids=str,
)
def test_a_ragged_last_wave(device, few_sms, params):
    params = dict(cta_tile=(64, 32, 32)) | params
    sizes = (32, 440) if params.get("swap_ab") else (440, 32)
    whole, cut, _ = cuts_of(check(workload(*sizes, 1000, "bias_residual"), device, few_sms, **params))
    assert whole > 0 and cut == 1


def test_partial_sums_stay_in_fp32(device):
    a, b = torch.ones(8, 2048, dtype=torch.half, device=device), torch.full((2048, 8), 256.0, device=device).half()
    b[1024:] = -256
    program = matweld.fuse(torch.matmul, params=MatmulParams(**SMALL)).compile([a, b])
    assert cuts_of(program)[2] > 2 and not program(a, b)[0].any()


@pytest.mark.parametrize("k", [8, 40, 72])
def test_no_part_is_empty(device, k):
    """A bias that each part added, or an activation of a part, would show. Scratch memory starts as NaN."""

    def function(a, b, bias):
        return torch.nn.functional.gelu(a @ b + bias)

    inputs = normal(device, 8, k), normal(device, k, 8), normal(device, 8)
    with Guards().on(device):
        result = matweld.fuse(function, params=MatmulParams(**SMALL))(*inputs)
    assert_right(result, function(*(x.double() for x in inputs)), k)


def test_the_bits_do_not_depend_on_which_ctas_run_first_or_together(monkeypatch):
    a, b = normal("cpu", 8, 7000), normal("cpu", 7000, 8)
    b[:, 0], a[0] = 0, -a[0].abs()  # a sum of negative zeros
    fused = matweld.fuse(lambda a, b: torch.mm(a, b, out_dtype=torch.float32), params=MatmulParams(**SMALL))
    results = []
    for order in (dict(resident=1), dict(resident=1, backwards=True), dict(resident=5)):
        monkeypatch.setattr(kernels, "simulate", functools.partial(launch.simulate, **order))
        results.append(fused(a, b).view(torch.int32))
    assert cuts_of(fused.compile([a, b]))[2] > 12, "the tree has two levels"
    assert all(torch.equal(results[0], other) for other in results[1:])
    assert_right(results[0].view(torch.float32), a.double() @ b.double(), 7000)


@families
@pytest.mark.thinned
def test_the_bank_report_counts_what_whole_tiles_would(arch):
    work, reports = workload(3000, 5000, 9000, "bias_residual"), []
    tile = work.definition().compile(work.inputs("meta"), arch=arch, params=MatmulParams(stream_k=True)).kernels[0]
    for params in (tile.params, dataclasses.replace(tile.params, stream_k=False)):
        (kernel,) = work.definition().compile(work.inputs("meta"), arch=arch, params=params).kernels
        assert not kernel.bank_conflicts().unanalysed and not kernel.resources.warnings
        reports.append(kernel.bank_conflicts().wavefronts)
    assert reports[0] == reports[1] > 0


@pytest.mark.parametrize(
    ("options", "message"),
    [(dict(batch_invariant=True), "batch_invariant forbids"), (dict(split_k=2), "both divide K")],
)
def test_what_cannot_go_with_it(options, message):
    params = MatmulParams(stream_k=True, split_k=options.get("split_k"))
    fused = matweld.fuse(torch.matmul, params=params, batch_invariant=options.get("batch_invariant", False))
    with pytest.raises(ScheduleError, match=message):
        fused.compile([normal("meta", 64, 4096), normal("meta", 4096, 64)])
