"""Mixtures of experts as a user writes them, with the routings that have broken other libraries."""

import functools
import itertools

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_as_good, assert_right, define, differentiate, normal, widened

import matweld
from matweld import InputError, MatmulParams, fuse

K, N = 32, 24


def grouped(a, b, offs):
    """`F.grouped_mm` with cut rows or cut K, as a loop that takes any dtype. It is zero past the last offset."""
    parts = [slice(*pair) for pair in itertools.pairwise([0, *offs.tolist()])]
    if b.ndim == 2:
        return torch.stack([a[:, part] @ b[part] for part in parts])
    rows = torch.cat([a[part] @ matrix for part, matrix in zip(parts, b, strict=True)])
    return F.pad(rows, (0, 0, 0, len(a) - len(rows)))


def ends_of(sizes, device):
    return torch.tensor(sizes, device=device).cumsum(0, dtype=torch.int32)


def leaves(device, *shapes):
    return [normal(device, *shape, scale=0.5).requires_grad_() for shape in shapes]


def fused(function, **options):
    """`function` takes the grouped product as its first argument."""
    return fuse(lambda *inputs: function(F.grouped_mm, *inputs), **options)


def check_both_passes(function, inputs, ours=None):
    """Returns the outputs and the gradients."""
    plain = functools.partial(function, grouped)
    results = differentiate(ours or fused(function), inputs)
    assert_as_good(results, differentiate(plain, widened(inputs)), differentiate(plain, inputs))
    return results


@pytest.fixture
def stale_memory(monkeypatch):
    """Every tensor that a kernel is to write starts as NaNs."""

    def poisoned(allocate, *args):
        x = allocate(*args)
        x.new_empty(0, dtype=torch.uint8).set_(x.untyped_storage()).fill_(0xFF)
        return x

    for name in ("empty_strided_cpu", "empty_strided_cuda"):
        real = getattr(matweld.runtime.steps, name)
        monkeypatch.setattr(matweld.runtime.steps, name, functools.partial(poisoned, real))


def gated(mm, x, token, ends, w, bias, experts, scores):
    return F.silu(mm(x[token], w.mT, offs=ends) + bias[experts]) * scores[:, None]


@pytest.mark.usefixtures("stale_memory")
def test_one_program_serves_every_routing(device):
    x, w, bias, scores = leaves(device, (20, K), (5, N, K), (5, N), (48,))
    ours, token = fused(gated), torch.randint(-20, 20, (48,), device=device)
    for sizes in [0, 23, 0, 17, 0], [9, 0, 20, 0, 0], [0, 0, 48, 0, 0], [0] * 5:
        ends = ends_of(sizes, device)
        experts = torch.searchsorted(ends, torch.arange(48, device=device), right=True).clamp_max(4)
        inputs = x, token, ends, w, bias, experts, scores
        y, _, w_gradient, *_ = check_both_passes(gated, inputs, ours)
        assert not w_gradient[torch.tensor(sizes) == 0].any()
        past = (F.silu(bias[4].double()) * scores.double()[:, None])[sum(sizes) :]
        assert_right(y[sum(sizes) :].detach(), past.detach(), K)
    program = ours.compile(inputs)
    assert not [op for op in program.unfused + program.backward.unfused if "grouped" in op]


def test_a_nan_stays_in_its_group(device):
    x, w = leaves(device, (48, K), (4, K, N))
    gradient, ends = normal(device, 48, N), ends_of([7, 13, 5, 18], device)
    with torch.no_grad():
        x[7:20] = x[43:] = w[1] = gradient[7:20] = gradient[43:] = torch.nan

    def results(function, x, w):
        y = function(x, w, ends)
        return y, *torch.autograd.grad(y, (x, w), gradient.to(y))

    ours = results(fuse(lambda x, w, ends: F.grouped_mm(x, w, offs=ends), strict=True), x, w)
    for result, exact in zip(ours, results(grouped, *widened([x, w])), strict=True):
        assert_right(result.detach(), exact.detach(), 48)
    assert ours[0][:7].isfinite().all() and ours[2][[0, 2, 3]].isfinite().all()


def layer(mm, x, ids, scores, gate_up, down, interleaved=False):
    """A slot whose id is -1 has no expert. It sorts past the last offset, and is masked."""
    (tokens, k), experts = ids.shape, len(down)
    chosen, order = ids.where(ids >= 0, experts).flatten().sort()
    ends = torch.histc(chosen.float(), experts, 0, experts - 1).cumsum(0, dtype=torch.int32)
    both = mm(x[order // k], gate_up.mT, offs=ends)
    gate, up = (both[..., ::2], both[..., 1::2]) if interleaved else both.chunk(2, -1)
    y = mm(F.silu(gate) * up, down.mT, offs=ends) * scores.flatten()[order, None].to(x.dtype)
    back = torch.empty_like(order)
    back[order] = torch.arange(tokens * k, device=x.device)
    return y.masked_fill((chosen == experts)[:, None], 0)[back].view(tokens, k, -1).sum(1)


@pytest.mark.usefixtures("stale_memory")
@pytest.mark.parametrize("interleaved", [False, True])
def test_the_layer_with_slots_that_have_no_expert(device, interleaved):
    x, scores, gate_up, down = leaves(device, (21, K), (21, 2), (4, 2 * N, K), (4, K, N))
    ids = torch.randint(-1, 4, (21, 2), device=device)
    ids[3] = -1
    function, inputs = functools.partial(layer, interleaved=interleaved), [x, ids, scores, gate_up, down]
    y, _, score_gradient, *_ = check_both_passes(function, inputs, ours := fused(function))
    assert not y[3].any() and not score_gradient[ids < 0].any()
    program = ours.compile(inputs)
    assert not [op for op in program.unfused + program.backward.unfused if "grouped" in op or "scatter" in op]
    assert program.explain().count("a grouped product, 4 groups along M") == 2 and not program.copy_kernels
    assert program.backward.explain().count("a grouped product, 4 groups along K") == 2
    assert "in the load of an operand" in program.explain() and "dual GEMM" in program.explain()


@pytest.mark.parametrize("tile_group", [2, 3])
def test_groups_of_tiles_that_straddle_the_experts(device, tile_group):
    inputs = normal(device, 898, 16), normal(device, 3, 16, 136), ends_of([384, 1, 513], device)
    fd = define(lambda ops, *values: ops.grouped_mm(*values), *inputs)
    (y,) = fd.execute(inputs, strict=True, params=MatmulParams(tile_group=tile_group, cta_tile=(128, 64, 64)))
    assert_right(y, grouped(*widened(inputs)), 16)


def test_a_definition_takes_every_form(device):
    def products(ops, x, w, dy, token, ends):
        rows = ops.index_select(x, token, 0)
        columns = ops.grouped_mm(ops.permute(w, [0, 2, 1]), ops.permute(rows, [1, 0]), ends)
        return ops.relu(ops.grouped_mm(rows, w, ends)), ops.grouped_mm(ops.permute(dy, [1, 0]), rows, ends), columns

    tensors = [normal(device, *shape) for shape in [(10, K), (3, K, N), (40, N)]]
    inputs = *tensors, torch.randint(10, (40,), device=device), ends_of([11, 0, 26], device)
    (x, w, dy, token, ends), fd = widened(inputs), define(products, *inputs)
    exact = grouped(x[token], w, ends)
    wanted = exact.relu(), grouped(dy.T, x[token], ends), exact.T
    for output, expected in zip(fd.execute(inputs, strict=True), wanted, strict=True):
        assert_right(output, expected, 40)
    scope = {}
    exec(fd.repro_script_for(inputs), scope)
    assert repr(scope["fd"]) == repr(fd) and torch.equal(scope["inputs"][-1], ends)


def dequantized(values, scales):
    rows = scales if values.ndim == 2 else scales.repeat_interleave(128, 1)[:, : values.shape[1]]
    return values.double() * rows.repeat_interleave(128, -1)[..., : values.shape[-1]]


def test_fp8_experts_and_a_dead_one_among_them(device):
    def swiglu(x, x_scale, token, ends, w, w_scale):
        both = matweld.scaled_mm(x[token], w.mT, x_scale[token], w_scale.mT, offs=ends, out_dtype=torch.float32)
        gate, up = both.chunk(2, -1)
        return matweld.quantize_activations(F.silu(gate) * up)

    x, x_scale = matweld.quantize_activations(normal(device, 12, 256))
    w, w_scale = matweld.quantize_weights(normal(device, 3, 256, 256, scale=1 / 16))
    token, ends = torch.randint(12, (40,), device=device), ends_of([9, 14, 12], device)
    w_scale[1] = 1e-23
    exact = grouped(dequantized(x, x_scale)[token], dequantized(w, w_scale).mT, ends)
    y = matweld.scaled_mm(x[token], w.mT, x_scale[token], w_scale.mT, offs=ends, out_dtype=torch.float32)
    for rows in slice(9), slice(9, 23), slice(23, None):
        assert (y[rows] - exact[rows]).norm() <= 2**-10 * exact[rows].norm()
    program = fuse(swiglu).compile(inputs := [x, x_scale, token, ends, w, w_scale])
    assert all("gather" in op for op in program.unfused) and "dual GEMM" in program.explain()
    hidden = dequantized(*program(*inputs))
    wanted = F.silu(exact[:, :128]) * exact[:, 128:]
    assert (hidden - wanted).norm() < 0.04 * wanted.norm() and not hidden[35:].any()


def rows_and_k(x, token, ends, w, dy):
    return F.grouped_mm(x[token], w, offs=ends), F.grouped_mm(dy.T, x[token], offs=ends)


def routed_inputs(device, ends, token=0):
    x, w, dy = (normal(device, *shape) for shape in [(10, K), (3, K, N), (200, N)])
    index = torch.randint(10, (200,), device=device)
    index[5] = token
    return x, index, torch.tensor(ends, dtype=torch.int32, device=device), w, dy


def test_bad_offsets_and_indices_are_errors_on_the_cpu():
    ours = fuse(rows_and_k, strict=True)
    for ends, token, message in [
        ([50, 20, 200], 0, "must not fall, but group 1 starts at 50 and ends at 20"),
        ([-1, 20, 200], 0, "must not fall, but group 0"),
        ([50, 100, 201], 0, "must not overrun the axis of 200"),
        ([50, 100, 200], 10, "index 10, at position 5, is out of range for a tensor of 10 rows"),
        ([50, 100, 200], -11, "index -11, at position 5"),
    ]:
        with pytest.raises(InputError, match=message):
            ours(*routed_inputs("cpu", ends, token))
    x, index, _, w, _ = routed_inputs("cpu", [], -1)
    with pytest.raises(InputError, match="an index must be at least 0"):
        fuse(lambda x, index, w: F.embedding(index, x) @ w[0])(x, index, w)


@pytest.mark.gpu
def test_a_captured_graph_follows_new_offsets_and_indices():
    ours, inputs, graph = fuse(rows_and_k, strict=True), routed_inputs("cuda", [50, 100, 200]), torch.cuda.CUDAGraph()
    ours(*inputs)
    with torch.cuda.graph(graph):
        outputs = ours(*inputs)
    for ends in [0, 200, 200], [131, 131, 140], [0, 0, 0], [1, 2, 199]:
        for old, new in zip(inputs, routed_inputs("cuda", ends, -1), strict=True):
            old.copy_(new)
        graph.replay()
        x, token, ends, w, dy = widened(inputs)
        assert_right(outputs[0], grouped(x[token], w, ends), K)
        assert_right(outputs[1], grouped(dy.T, x[token], ends), 200)


GUARD = 1 << 16  # bytes before and after a tensor


def test_bad_offsets_and_indices_touch_nothing_outside_a_tensor(device, monkeypatch):
    """The guards are NaNs, so a stray read shows in a result, and a stray write in a guard.

    The CPU's checks are switched off, so that the simulator gets what a card does.
    """
    buffers = []

    def guarded(shape, strides, dtype):
        span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        buffers.append(torch.full((2 * GUARD + span * dtype.itemsize,), 0xFF, dtype=torch.uint8, device=device))
        return buffers[-1][GUARD:-GUARD].view(dtype).zero_().as_strided(shape, strides)

    def run(ends, token):
        inputs = [guarded(x.shape, x.stride(), x.dtype).copy_(x) for x in routed_inputs(device, ends, token)]
        outputs = ours(*inputs)
        assert all(y.isfinite().all() for y in outputs)
        assert all((x[:GUARD] == 0xFF).all() and (x[-GUARD:] == 0xFF).all() for x in buffers)
        return widened(inputs), outputs

    monkeypatch.setattr(matweld.runtime.steps, f"empty_strided_{device}", guarded)
    monkeypatch.setattr(matweld.runtime.steps.CheckStep, "run", lambda *_: None)
    ours = fuse(rows_and_k, strict=True)
    for ends in [150, 20, 200], [200, 0, 200], [2**31 - 1, -(2**31), 5]:
        run(ends, 0)
    for token in 10, -11, 2**32 + 1, -(2**62):
        (x, index, ends, w, dy), outputs = run([-7, 100, 1000], token)
        rows, ends = x[index.clamp(0, 9)], ends.clamp(0, 200)
        rows[5] = 0
        assert_right(outputs[0], grouped(rows, w, ends), K)
        assert_right(outputs[1], grouped(dy.T, rows, ends), 200)
