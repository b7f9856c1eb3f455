"""The row pass: norms, rotary positions and sums that no GEMM takes."""

import dataclasses
import os
import random

import pytest
import torch
import torch.nn.functional as F
from compiled import fresh_backend
from fixed_traces import compiled
from helpers import assert_as_good, differentiate, normal, widened
from rotations import TABLE_WIDTHS, halves, rotate_half
from torch.utils._pytree import tree_leaves

import matweld
from matweld.codegen.target import SM_90A


def kinds(program):
    return [kernel.name.split("_")[1] for kernel in program.kernels]


def check(function, *inputs):
    """Compares with float64, and returns the program."""
    program = compiled(function, inputs, strict=True)
    eager = tree_leaves(function(*inputs))
    ours = program(*inputs)
    assert_as_good(ours, tree_leaves(function(*widened(inputs))), eager)
    assert all(x.stride() == y.stride() for x, y in zip(ours, eager, strict=True) if 1 not in x.shape)
    assert all(kernel.bank_conflicts().is_clean for kernel in program.kernels)
    return program


def check_gradients(function, *inputs):
    fused = matweld.fuse(function, strict=True)
    exact = differentiate(function, widened(inputs))
    assert_as_good(differentiate(fused, inputs), exact, differentiate(function, inputs))
    return fused.compile(inputs)


def wide(x):
    return x if x.dtype is torch.double else x.float()


def rms_norm(x, weight):
    y = wide(x)
    return weight * (y * torch.rsqrt(y.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


@pytest.mark.parametrize(
    ("rotation", "width"), list(zip(TABLE_WIDTHS, [128, 20, 64, 96, 32, 80, 16, 128, 64, 40], strict=True))
)
def test_a_rotation_is_one_pass(device, rotation, width):
    x = normal(device, 2, 5, 3, width).transpose(1, 2)
    tables = (normal(device, 2, 1, 5, int(width * TABLE_WIDTHS[rotation])) for _ in "cs")
    program = check(lambda *args: rotation(*args).contiguous(), x, *tables)
    assert kinds(program) == ["rows"] and " 0 copies" in program.explain()


@pytest.mark.thinned
@pytest.mark.parametrize(("rows", "width"), [(70, 72), (37, 5), (11, 1030), (9, 768)])
def test_layer_norm_and_its_gradient_are_a_pass_each(device, rows, width):
    inputs = [normal(device, *shape).requires_grad_() for shape in ((rows, width), (width,), (width,))]
    program = check_gradients(lambda x, g, b: F.layer_norm(x, x.shape[-1:], g, b), *inputs)
    assert kinds(program) == ["rows"] and kinds(program.backward) == ["rows", "finish"]
    assert all(kernel.bank_conflicts().is_clean for kernel in program.backward.kernels)
    program.backward.kernels[0].check()


@pytest.mark.parametrize("shape", [(41, 1024), (600, 3, 16)])
def test_threads_go_round_when_the_rows_outnumber_them(device, shape):
    def sums(x):
        centred = x - x.sum(-1, keepdim=True)
        return centred, centred.sum(0)

    x = torch.randint(-2, 3, shape, device=device).float()
    arch = dataclasses.replace(SM_90A, sm_count=1) if device == "cpu" else None
    assert all(map(torch.equal, compiled(sums, [x], strict=True, arch=arch)(x), sums(x)))


def test_a_large_mean_does_not_cancel_the_variance(device):
    x = normal(device, 6, 256, dtype=torch.float32) + 3000
    ours = matweld.fuse(lambda x: F.layer_norm(x, [256]), strict=True)(x)
    torch.testing.assert_close(ours.double(), F.layer_norm(x.double(), [256]), rtol=0, atol=2e-3)


def test_a_long_norm_between_products_is_a_pass_that_stores_the_operand(device):
    def layer(x, w, g, v):
        return F.relu(rms_norm(x @ w, g)) @ v

    program = check(layer, *(normal(device, *shape) for shape in ((8, 16), (16, 640), (640,), (640, 8))))
    assert kinds(program)[1] == "rows" and len(program.kernels) == 3
    assert "fp32[" not in program.explain() and "prologue" not in program.kernels[2].name


def test_the_pass_for_a_norms_statistics_stores_the_scaled_input(device):
    def layer(x, g, w):
        scale = torch.rsqrt(wide(x).square().mean(-1, keepdim=True) + 1e-6)
        return (((x * g) @ w) * scale).to(x.dtype)

    program = check(layer, normal(device, 2, 7, 64), normal(device, 64), normal(device, 64, 16))
    assert kinds(program)[0] == "rows" and len(program.kernels) == 2 and "prologue" not in program.kernels[1].name


@pytest.mark.parametrize("rotation", [rotate_half, halves])
def test_the_work_after_attentions_gradient_is_one_launch(device, rotation):
    def gradients(dq, dk, dv, q, k, v, gq, gk, cos, sin, r, w):
        operands, weights, total = [], [], 0
        for grad, z, g in ((dq, q, gq), (dk, k, gk), (dv, v, None)):
            if g is not None:
                grad, head = wide(rotation(grad, cos, -sin)), wide(z.view(2, 9, -1, 32).transpose(1, 2))
                scale = torch.rsqrt(head.square().mean(-1, keepdim=True) + 1e-6)
                weights.append((grad * head * scale).sum((0, 1, 2)).to(g.dtype))
                grad = scale * (grad * g - head * scale * (grad * g * head * scale).mean(-1, keepdim=True))
            grad = wide(grad).transpose(1, 2).reshape(18, -1)
            total = total + (grad * z).sum(-1, keepdim=True)
            operands.append((grad * r).to(z.dtype))
        return sum(x @ w[: x.shape[1]] for x in operands), total * r, *weights

    grads = [normal(device, 2, heads, 9, 32) for heads in (4, 2, 2)]
    values = [normal(device, 18, heads * 32) for heads in (4, 2, 2)]
    tables = [normal(device, 2, 1, 9, int(32 * TABLE_WIDTHS[rotation])) for _ in "cs"]
    others = normal(device, 18, 1, dtype=torch.float32), normal(device, 128, 16)
    program = check(gradients, *grads, *values, normal(device, 32), normal(device, 32), *tables, *others)
    assert sorted(kinds(program)) == ["finish", "finish", "gemm", "rows"] and " 0 copies" in program.explain()


def test_the_gradients_of_a_bias_and_of_a_head_norm_share_a_pass(device):
    def heads(x, bias, g, cos, sin):
        return rotate_half(rms_norm((x + bias).view(3, 7, 5, 16), g).transpose(1, 2), cos, sin)

    learned = [normal(device, *shape).requires_grad_() for shape in ((3, 7, 80), (80,), (16,))]
    program = check_gradients(heads, *learned, normal(device, 7, 16), normal(device, 7, 16))
    assert kinds(program) == ["rows"] and kinds(program.backward) == ["rows", "finish", "finish"]


def test_sums_over_pieces_of_a_row_and_over_all_of_it_share_a_pass(device):
    def layer(w, g, b, x):
        pieces, whole = (wide(w) * g).view(16, 3, 64).sum(-1), (wide(w) * b).sum(-1)
        return (x @ pieces.to(x.dtype).T + whole).to(x.dtype)

    inputs = (normal(device, *shape) for shape in ((16, 192), (192,), (192,), (8, 3)))
    assert kinds(check(layer, *inputs))[:2] == ["rows", "finish"]


def test_a_rows_sum_is_not_taken_for_that_of_a_column(device):
    def crossed(x):
        sums = x.sum(-1, keepdim=True)
        return (x - sums) * sums.T

    check(crossed, normal(device, 16, 16, dtype=torch.float32))


def drawn(draw, device):
    """A function of sums, rotations and views, whose results are exact for its inputs of small integers."""
    shape = (*draw.choices([1, 2, 3, 6], k=draw.randint(1, 3)), draw.choice([2, 6, 8, 24, 64, 136, 520]))

    def integers(*sizes):
        order = draw.sample(range(len(sizes)), len(sizes)) if draw.random() < 0.3 else list(range(len(sizes)))
        x = torch.randint(-2, 3, [sizes[axis] for axis in order], device=device)
        return x.to(draw.choice([torch.bfloat16, torch.half, torch.float32])).permute(*map(order.index, sorted(order)))

    inputs = integers(*shape), integers(*shape), integers(*(draw.choice([1, size]) for size in shape))
    seed = draw.random()

    def function(x, y, z):
        own, values, results = random.Random(seed), [x.float(), y * z.float()], []
        for _ in range(own.randint(2, 5)):
            a, b = own.choices(values, k=2)
            half, axes = a.shape[-1] // 2, own.sample(range(a.ndim), own.randint(1, a.ndim - 1))
            match own.randrange(7):
                case 0:
                    values.append(b + torch.cat([-a[..., half:], a[..., :half]], -1))
                case 1:
                    values.append(torch.stack([a[..., 1::2], a[..., ::2] * 2], -1).flatten(-2) - b)
                case 2:
                    values.append(a - b.sum(-1, keepdim=True).clamp(-2, 2))
                case 3:
                    values.append(a + b.sum(axes, keepdim=True).clamp(-2, 2))
                case 4:
                    results.append((a * b).sum(axes) + a.sum(axes))
                case 5:
                    results.append(a.unflatten(-1, (2, half)).sum(own.choice([-1, -2])))
                case 6:
                    results.append(a.transpose(0, own.randrange(a.ndim)).reshape(-1, half).sum(own.randrange(2)))
        return values[-1].transpose(0, own.randrange(x.ndim)).contiguous(), *results

    return function, inputs


@pytest.mark.parametrize("seed", range(int(os.environ.get("MATWELD_GRAPHS", 8))))
def test_drawn_functions_are_exact(device, seed):
    function, inputs = drawn(random.Random(seed), device)
    program = compiled(function, inputs, is_training=seed % 2 == 0)
    for ours, eager in zip(program(*inputs), function(*inputs), strict=True):
        assert torch.equal(ours, eager), program.explain()


def test_two_sums_of_one_product_share_the_kernel_that_finishes_them(device):
    def moments(x, w):
        mean = (y := wide(x @ w)).mean(-1, keepdim=True)
        return mean, y.square().mean(-1, keepdim=True) + mean * mean

    assert kinds(check(moments, normal(device, 2, 9, 16), normal(device, 16, 520))) == ["gemm", "finish"]


def test_a_complex_product_keeps_the_layout_that_a_view_needs(device):
    def rotated(x, table):
        pairs = torch.view_as_complex(x.transpose(1, 2).unflatten(-1, (-1, 2))) * (2 * torch.view_as_complex(table))
        return torch.view_as_real(pairs).flatten(3).transpose(1, 2).view(2, 5, -1)

    inputs = [torch.randint(-2, 3, shape, device=device).float() for shape in ((2, 5, 3, 16), (5, 8, 2))]
    assert torch.equal(matweld.fuse(rotated, strict=True)(*inputs), rotated(*inputs))


def test_a_complex_number_is_no_real_scale(device):
    def turned(x, w):
        return torch.view_as_real(torch.view_as_complex((x @ w).float().unflatten(-1, (-1, 2))) * 1j)

    inputs = [torch.randint(-2, 3, (16, 16), device=device).bfloat16() for _ in "xw"]
    with fresh_backend(generates=False):
        assert torch.equal(torch.compile(turned, backend="matweld")(*inputs), turned(*inputs))


def test_a_product_with_a_complex_table_is_a_rotation(device):
    def rotated(x, table):
        pairs = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
        return torch.view_as_real(pairs * table[: x.shape[1]].view(1, x.shape[1], 1, -1)).flatten(3).type_as(x)

    fused, table = matweld.fuse(rotated, strict=True), torch.randn(9, 8, dtype=torch.complex64, device=device)
    for length in 5, 7:
        inputs = normal(device, 2, length, 3, 16).requires_grad_(), table
        torch.testing.assert_close(differentiate(fused, inputs), differentiate(rotated, inputs))
    program = fused.compile(inputs)
    assert kinds(program) == ["rows"] == kinds(program.backward)
