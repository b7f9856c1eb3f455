"""Fusions beyond one product and its epilogue, written as users write them."""

import pytest
import torch
import torch.nn.functional as F
from helpers import SMALL_CARD, normal

import matweld
from matweld import MatmulParams, ScheduleError

M, N, K = 136, 160, 88
GEMM, FINISH, PROLOGUE = "gemm", "finish", "pointwise"


def check(function, *inputs, kernels=(GEMM,), copies=0, tolerance=6e-3, **params):
    """Against float64, with eager's shapes, dtypes and strides. Returns the program."""
    fused = matweld.fuse(function, strict=True, tf32=True, params=MatmulParams(**params))
    program = fused.compile(list(inputs), arch=SMALL_CARD, watchdog=True)
    assert [kernel.ir.name.split("_")[1] for kernel in program.kernels] == list(kernels)
    assert program.explain().count("is copied first") == copies
    assert all(kernel.bank_conflicts().is_clean for kernel in program.kernels)
    wide = [x.double() if isinstance(x, torch.Tensor) and x.is_floating_point() else x for x in inputs]
    eager, exact = (torch.utils._pytree.tree_leaves(function(*xs)) for xs in (inputs, wide))
    for output, like, expected in zip(program(*inputs), eager, exact, strict=True):
        assert (output.shape, output.dtype) == (like.shape, like.dtype)
        assert all(a == b or size == 1 for a, b, size in zip(output.stride(), like.stride(), like.shape, strict=True))
        scale = expected.double().abs().max().item()
        torch.testing.assert_close(output.double(), expected.double(), rtol=tolerance, atol=tolerance * scale)
    return program


def linear(device, m=M, n=N, k=K, dtype=torch.bfloat16):
    return normal(device, m, k, dtype=dtype), normal(device, n, k, dtype=dtype, scale=k**-0.5)


def turned(x):
    """The same values, with the last two axes in the other order in memory."""
    return x.mT.contiguous().mT


SCHEDULES = [
    {},
    dict(cta_tile=(64, 64, 32), pingpong=True, cluster=(2, 1), stages=2),
    dict(cta_tile=(128, 192, 64), warp_tile=(64, 96, 64), cluster=(1, 2), persistent=False),
    dict(cta_tile=(128, 64, 64), warp_tile=(128, 64, 64), warp_specialized=False, cluster=(2, 2)),
]
schedules = pytest.mark.parametrize("params", SCHEDULES, ids=["usual", "pingpong", "four-groups", "one-role"])


def swiglu(x, gate, up):
    return F.silu(x @ gate.T) * (x @ up.T)


@schedules
@pytest.mark.parametrize("layout", [lambda w: w, turned], ids=["k-major", "n-major"])
def test_a_dual_gemm(device, layout, params):
    x, gate = linear(device)
    check(swiglu, x, layout(gate), layout(linear(device)[1]), **params)


def test_a_dual_gemm_with_both_epilogues_as_outputs(device):
    def geglu(x, w0, w1, c0, c1):
        d0, d1 = F.linear(x, w0, c0), 0.5 * F.linear(x, w1) + c1
        return d0, d1.float(), F.gelu(d0) * d1

    check(geglu, *linear(device), linear(device)[1], normal(device, N), normal(device, M, N))


def test_a_dual_gemm_on_halves_of_one_weight(device):
    def chunked(x, w, bias):
        gate, up = F.linear(x, w, bias).chunk(2, -1)
        return F.silu(gate) * up

    x, w = linear(device, n=2 * N)
    assert "dual GEMM" in check(chunked, x.view(2, -1, K), w, normal(device, 2 * N)).explain()
    check(lambda x, w: swiglu(x, *w.chunk(2)), x, w)


def test_dual_weights_in_two_layouts_take_one_copy(device):
    check(swiglu, *linear(device), turned(linear(device)[1]), copies=1)


@schedules
@pytest.mark.parametrize("scale", [None, "constant", "argument"])
@pytest.mark.grid
def test_a_sum_of_products(device, scale, params):
    def lora(x, w, h, b, alpha):
        return F.relu(x @ w.T + (h @ b if scale is None else (0.25 if scale == "constant" else alpha) * (h @ b)))

    check(lora, *linear(device), normal(device, M, 16), normal(device, 16, N), 0.75, **params)


def test_lora_is_two_kernels_and_four_products_are_one(device):
    x, w = linear(device)
    a, b = linear(device, n=16)[1], linear(device, k=16)[1]
    check(lambda x, w, a, b: x @ w.T + (x @ a.T) @ b.T * 2.0, x, w, a, b, kernels=(GEMM, GEMM))
    pairs = [tensor for k in (8, 72, 136, 24) for tensor in linear(device, k=k)]
    check(lambda *xs: sum(x @ w.T for x, w in zip(xs[::2], xs[1::2], strict=True)), *pairs)


@schedules
@pytest.mark.parametrize("layout", [lambda x: x, turned], ids=["k-major", "m-major"])
def test_a_prologue_in_the_main_loop(device, layout, params):
    def scaled(x, w, row, column, alpha):
        return (torch.sigmoid(x * row) * column * alpha) @ w.T

    x, w = linear(device)
    check(scaled, layout(x), w, normal(device, K), normal(device, M, 1), 1.5, fuse_prologue=True, **params)


@pytest.mark.parametrize("fuse_prologue", [True, False])
@pytest.mark.parametrize("side", ["a", "b"])
def test_a_cast_as_a_prologue(device, side, fuse_prologue):
    x, w = linear(device)
    inputs = (x.float(), w) if side == "a" else (x, w.float())
    kernels = (GEMM,) if fuse_prologue else (PROLOGUE, GEMM)
    program = check(lambda x, w: x.bfloat16() @ w.bfloat16().T, *inputs, kernels=kernels, fuse_prologue=fuse_prologue)
    assert program.kernels[-1].params.swap_ab == (fuse_prologue and side == "b")


@pytest.mark.parametrize("k", [1, 23, 88])
def test_a_prologue_that_makes_infinity_of_the_padding(device, k):
    x, w = (t.abs_().add_(0.5)[:, :k] for t in linear(device))
    check(lambda x, w: x.reciprocal() @ w.T, x, w, fuse_prologue=True)


@pytest.mark.hopper
def test_int8_weights_with_an_odd_pitch_take_a_kernel_before_the_product(device):
    def dequantised(x, w, scale):
        return x @ (w.to(x.dtype) * scale).T

    inputs = linear(device)[0], torch.randint(-128, 128, (N, K), dtype=torch.int8, device=device), normal(device, N, 1)
    assert "its pitch" in check(dequantised, *inputs, kernels=(PROLOGUE, GEMM)).explain()
    with pytest.raises(ScheduleError, match=r"fuse_prologue=True, but .* TMA cannot take its pitch"):
        check(dequantised, *inputs, fuse_prologue=True)


def test_a_prologue_on_a_dual_gemm(device):
    def normed(x, weight, gate, up):
        return swiglu(x * weight, gate, up)

    x, gate = linear(device)
    check(normed, x, normal(device, K), gate, linear(device)[1], fuse_prologue=True)


@schedules
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.grid
def test_sums_and_extremes(device, axis, params):
    def statistics(x, w):
        y = (x @ w.T).float() - 5
        return y.to(x.dtype), (y * y).mean(axis).rsqrt(), y.amax(axis), (-y).amin(axis, keepdim=True)

    check(statistics, *linear(device), kernels=(GEMM, FINISH, FINISH, FINISH), **params)


@pytest.mark.parametrize("width", [8, 24, 40, 72])
@pytest.mark.parametrize("swap_ab", [False, True])
def test_only_reductions_leave_a_kernel(device, width, swap_ab):
    params = dict(cta_tile=(64, width, 64), swap_ab=swap_ab, kernels=(GEMM, FINISH, FINISH))
    check(lambda x, w: ((y := (x @ w.T).exp()).sum(0), y.sum(1)), *linear(device, 70, 99), **params)


@pytest.mark.parametrize("axes", [(1,), (2,), (0, 1), (0, 2)])
def test_reductions_of_a_batch(device, axes):
    a, b = normal(device, 3, 72, K), normal(device, 3, K, 40)
    check(lambda a, b: (a @ b).float().abs().sum(axes), a, b, kernels=(GEMM, FINISH))


def test_a_backward_fusion(device):
    def backward(gradient, w, before):
        inner = torch.ops.aten.gelu_backward(gradient @ w.T, before)
        return inner, inner.sum((0, 1))

    x, w = linear(device)
    check(backward, x.view(2, -1, K), w, normal(device, 2, M // 2, N), kernels=(GEMM, FINISH))


@pytest.mark.parametrize("params", SCHEDULES[:2], ids=["usual", "pingpong"])
@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((3, 72, 40), (3, 40, 48)),
        ((2, 1, 72, 40), (3, 40, 48)),
        ((72, 40), (2, 40, 48)),
        ((2, 1, 2, 8, 40), (1, 3, 1, 40, 16)),
        ((40,), (2, 40, 48)),
        ((2, 72, 40), (40,)),
        ((40,), (40,)),
    ],
)
@pytest.mark.grid
def test_batches_and_vectors(device, a, b, params):
    check(lambda a, b: (a @ b).relu() + 1, normal(device, *a), normal(device, *b), **params)


def test_heads_need_no_copy(device):
    def scores(q, k, bias):
        return q.transpose(1, 2) @ k.permute(0, 2, 3, 1) * 0.125 + bias

    check(scores, normal(device, 2, 72, 3, 32), normal(device, 2, 40, 3, 32), normal(device, 3, 1, 40))


def test_a_gate_for_each_sequence_needs_no_copy(device):
    x, w = linear(device, m=256)
    program = check(lambda x, w, gate: F.linear(x, w) * gate, x.view(2, 128, K), w, normal(device, 2, 1, N))
    assert "a batch of 2" in program.explain()


@pytest.mark.parametrize(
    ("layout", "copies"),
    [(lambda w: w, 0), pytest.param(turned, 2, marks=pytest.mark.hopper)],
    ids=["k-major", "n-major"],
)
@pytest.mark.parametrize("params", SCHEDULES[:2], ids=["usual", "pingpong"])
def test_tf32(device, layout, copies, params):
    x, gate = linear(device, dtype=torch.float32)
    up = linear(device, dtype=torch.float32)[1]
    program = check(swiglu, x, layout(gate), layout(up), copies=copies, tolerance=1e-3, **params)
    assert ".tf32.tf32" in program.kernels[0].cuda


def test_tf32_operands_are_rounded_to_nearest(device):
    """The tensor cores alone would cut the last 13 bits off."""
    x = (1 + torch.tensor([0x0FFF, 0x1001, 0x1FFF, 0x2FFF], device=device) * 2.0**-23).repeat(8, 2)
    result = matweld.fuse(torch.matmul, tf32=True, strict=True)(x, torch.eye(8, device=device))
    assert result[0, :4].tolist() == [1, 1 + 2.0**-10, 1 + 2.0**-10, 1 + 2.0**-10]


@schedules
@pytest.mark.parametrize("n", [N, N + 1])
@pytest.mark.grid
def test_outputs_of_several_dtypes_and_layouts(device, n, params):
    def outputs(x, w, mask):
        y = x @ w.T
        return y.T.contiguous(), y.float(), torch.where(mask, y.clamp(-1, 1), 0).half(), mask & (y.abs() > -1)

    check(outputs, *linear(device, n=n), normal(device, M, n) > 0, **params)


@pytest.mark.parametrize("stmatrix", ["x4", "x2"])
def test_a_column_major_output_and_input_are_turned_by_stmatrix(device, stmatrix):
    def transposed(x, w, residual):
        return (x @ w.T + residual).T.contiguous()

    inputs = *linear(device), turned(normal(device, M, N))
    program = check(transposed, *inputs, stmatrix=stmatrix, smem_inputs=True, swap_ab=False)
    assert all(f"{op}matrix.sync.aligned.m8n8.{stmatrix}.trans" in program.kernels[0].cuda for op in ("ld", "st"))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("width", [16, 24, 128])
def test_an_odd_pitch_leaves_through_shared_memory(device, width, dtype):
    params = dict(cta_tile=(64, width, 64), smem_epilogue=True)
    program = check(lambda x, w: (x @ w.T).to(dtype), *linear(device, n=157), **params)
    assert "warps copy it out of shared memory" in " ".join(program.explain().split())


@pytest.mark.parametrize("params", SCHEDULES[1:3], ids=["pingpong", "four-groups"])
def test_every_new_part_passes_the_protocol_check(params):
    def everything(x, scale, w0, w1, h, b, residual):
        y = swiglu(x * scale, w0, w1) + residual
        return y, y.sum(0), (x @ w0.T + 0.5 * (h @ b)) * (w1 * 2).sum(1)

    x, w = linear("meta")
    others = normal("meta", M, 16), normal("meta", 16, N), normal("meta", M, N)
    program = matweld.fuse(everything).compile(
        [x, normal("meta", K), w, w.clone(), *others], params=MatmulParams(**params)
    )
    assert len(program.kernels) >= 3
    for kernel in program.kernels:
        kernel.check()
