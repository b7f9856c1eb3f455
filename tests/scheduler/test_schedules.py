"""Every way to schedule a kernel gives PyTorch's result, in the simulator and on the GPU."""

import math

import pytest
from helpers import REFERENCES, SMALL_CARD, check_workload, workload
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from matweld import MatmulParams, ScheduleError
from matweld.cli.workloads import LAYOUTS

forced_conflicts = pytest.mark.filterwarnings("ignore::matweld.BankConflictWarning")


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("width", range(8, 257, 8))
@pytest.mark.hopper
@pytest.mark.grid
def test_every_macro_in_every_layout(device, width, layout):
    work = workload(72, width + 8, 88, layout=layout, dtype="fp16" if width % 24 else "bf16")
    tile = (64, width, 64)
    kernel = check_workload(work, device, mma_macro=f"Hopper_64_{width}_16", cta_tile=tile, smem_epilogue=True)
    assert kernel.params.stmatrix == ("x2" if width % 16 else "x4")
    assert f"m64n{width}k16" in kernel.cuda


SCHEDULES = {
    "warpgroups along m": dict(cta_tile=(256, 64, 64), warp_tile=(64, 64, 64)),
    "warpgroups along n": dict(cta_tile=(128, 192, 64), warp_tile=(128, 96, 64)),
    "warpgroups along both": dict(cta_tile=(128, 80, 32), warp_tile=(64, 40, 32)),
    "three warpgroups": dict(cta_tile=(192, 192, 64), warp_tile=(64, 192, 64)),
    "macros along both": dict(mma_macro="Hopper_64_24_16", cta_tile=(128, 72, 48), warp_tile=(128, 72, 48)),
    "wide macros along n": dict(mma_macro="Hopper_64_72_16", warp_tile=(64, 144, 64), operand_swizzle=(128, 128)),
    "swizzle 32": dict(cta_tile=(64, 64, 64), operand_swizzle=(32, 32)),
    "swizzle 64": dict(cta_tile=(64, 64, 128), operand_swizzle=(64, 64)),
    "k of 16": dict(cta_tile=(64, 128, 16), stages=9),
    "no producer": dict(cta_tile=(128, 64, 32), warp_specialized=False, stages=2, persistent=True),
    "no producer, cluster": dict(cta_tile=(64, 64, 64), warp_specialized=False, cluster=(2, 1), persistent=True),
    "pingpong": dict(cta_tile=(64, 64, 64), pingpong=True, stages=2, persistent=True),
    "pingpong, cluster": dict(cta_tile=(128, 48, 32), pingpong=True, cluster=(1, 2), stages=3, persistent=True),
    "pingpong, not persistent": dict(cta_tile=(64, 80, 64), pingpong=True, persistent=False),
    "cluster 2x2": dict(cta_tile=(64, 64, 64), cluster=(2, 2), persistent=False, dependent_launch=False),
    "cluster 3x1": dict(cta_tile=(64, 40, 64), cluster=(3, 1), tile_group=1),
    "groups of 3": dict(cta_tile=(64, 64, 64), tile_group=3, persistent=True),
}


@pytest.mark.parametrize("layout", ["TN", "NT"])
@pytest.mark.parametrize("name", SCHEDULES)
@pytest.mark.hopper
@pytest.mark.grid
def test_schedule(device, name, layout):
    check_workload(workload(264, 152, 168, "bias_residual", layout), device, SMALL_CARD, True, **SCHEDULES[name])


@forced_conflicts
@pytest.mark.parametrize("out_dtype", ["fp16", pytest.param("fp32", marks=pytest.mark.hopper)])
@pytest.mark.parametrize("swizzle", [0, 32, 64, 128])
@pytest.mark.parametrize("stmatrix", ["x4", "x2", False])
def test_staged_stores(device, stmatrix, swizzle, out_dtype):
    work = workload(100, 136, 40, "bias_residual", dtype="fp16", out_dtype=out_dtype)
    params = dict(cta_tile=(64, 128, 64), stmatrix=stmatrix, epilogue_swizzle=swizzle, smem_epilogue=True)
    if stmatrix and out_dtype == "fp32":
        with pytest.raises(ScheduleError, match="stmatrix moves 16-bit elements"):
            check_workload(work, device, **params)
    else:
        kernel = check_workload(work, device, **params)
        assert (kernel.bank_conflicts().max_ways == 1) == (swizzle > 0)


@pytest.mark.parametrize("out_dtype", ["bf16", "fp32"])
@pytest.mark.parametrize("n", [72, 70, 71])
def test_direct_stores(device, n, out_dtype):
    check_workload(workload(70, n, 40, "bias_residual", out_dtype=out_dtype), device, smem_epilogue=False)


@pytest.mark.hopper
def test_staging_slabs_are_reused_within_a_tile(device):
    params = dict(cta_tile=(128, 256, 64), stages=4, smem_epilogue=True, persistent=True)
    kernel = check_workload(workload(384, 512, 64, "bias_gelu_tanh_aux"), device, SMALL_CARD, **params)
    assert "slab > 0" in kernel.cuda


@st.composite
def problems(draw, aligned):
    unit = 8 if aligned else draw(st.sampled_from([8, 8, 8, 1]))
    m, n, k = (unit * draw(st.integers(1, limit // unit)) for limit in (280, 280, 200))
    op, layout = draw(st.sampled_from(sorted(REFERENCES))), draw(st.sampled_from(LAYOUTS))
    return workload(
        m, n, k, op, layout, draw(st.sampled_from(["bf16", "fp16"])), draw(st.sampled_from([None, None, "fp32"]))
    )


@st.composite
def params(draw):
    """Tiles that mostly fit together, and every other field drawn alone."""

    def pick(*values):
        return draw(st.sampled_from(values))

    width, k = 8 * draw(st.integers(1, 32)), pick(64, 64, 32, 16, 48, 128)
    warp = pick(64, 64, 128), width * (pick(1, 2, 3) if width <= 64 else 1), k
    along_m, along_n = pick((1, 1), (1, 1), (2, 1), (2, 1), (1, 2), (2, 2), (3, 1))
    values = dict(
        mma_macro=f"Hopper_64_{width}_16",
        warp_tile=warp,
        cta_tile=(warp[0] * along_m, warp[1] * along_n, k),
        stages=draw(st.integers(2, 6)),
        operand_swizzle=(pick(32, 64, 128), pick(32, 64, 128)),
        cluster=pick((1, 1), (1, 2), (2, 1), (2, 2), (1, 3), (4, 1)),
        tile_group=draw(st.integers(1, 5)),
        stmatrix=pick("x4", "x2", False),
        epilogue_swizzle=pick(0, 32, 64, 128),
    )
    for name in ("warp_specialized", "pingpong", "persistent", "dependent_launch", "smem_epilogue"):
        values[name] = draw(st.booleans())
    values |= dict(smem_inputs=pick(False, False, True), swap_ab=pick(False, True), split_k=pick(1, 2, 3, 5))
    groups = [("mma_macro", "warp_tile", "cta_tile"), *((name,) for name in values)]
    forced = draw(st.lists(st.sampled_from(groups[:1] * 3 + groups), min_size=2, max_size=6))
    return {name: values[name] for group in forced for name in group}


@forced_conflicts
@pytest.mark.parametrize("series", range(4))
@pytest.mark.hopper
def test_any_params_give_the_result_or_name_a_rule(device, series):
    outcomes = []

    @seed(series)
    @settings(max_examples=8 if device == "cpu" else 60)
    @given(problems(aligned=False), params(), st.sampled_from([SMALL_CARD, None]))
    def draw(work, forced, arch):
        try:
            kernel = check_workload(work, device, arch, True, **forced)
        except ScheduleError as error:
            names = [*vars(MatmulParams()), "shared memory"]
            assert any(name in str(error) for name in names), error
            outcomes.append(False)
        else:
            assert "epilogue_swizzle" in forced or kernel.bank_conflicts().max_ways == 1
            outcomes.append(True)

    draw()
    assert sum(outcomes) >= math.ceil(len(outcomes) / 2)


@settings(max_examples=15)
@given(problems(aligned=True), st.sampled_from([SMALL_CARD, None]))
def test_an_aligned_problem_never_raises(device, work, arch):
    assert check_workload(work, device, arch).bank_conflicts().max_ways == 1
