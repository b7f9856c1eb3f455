"""Writes in place under `fuse`. Inputs are small integers, so every result is exactly eager's."""

import pytest
import random_writes
import torch
import torch.nn.functional as F
from helpers import SMALL_CARD
from kinds import integers
from rotations import rotate_half
from torch.utils._pytree import tree_leaves

import matweld
from matweld import DefinitionError, InputError, MatmulParams, ScheduleError
from matweld.runtime.steps import CheckStep, CopyStep, KernelStep
from matweld.runtime.tensors import copy_of

HEADS, HEAD, SLOTS = 2, 16, 40


def memory_of(x):
    return x.new_empty(0).set_(x.untyped_storage()) if torch.is_tensor(x) else x


def agree(function, fused, *inputs):
    """Compares the results, and all the memory that holds the inputs. Returns our inputs and results."""
    theirs, ours = ([copy_of(x) if torch.is_tensor(x) else x for x in inputs] for _ in range(2))
    expected, results = function(*theirs), fused(*ours)
    every = [[tree_leaves(y), list(map(memory_of, x))] for x, y in ((ours, results), (theirs, expected))]
    torch.testing.assert_close(*every, rtol=0, atol=0)
    return ours, results


def straight(function, *inputs, allocations=0, **options):
    """Checks that kernels do all the work, and allocate nothing but the results."""
    program = matweld.fuse(function, strict=True).compile(inputs, **options)
    assert sum(len(x.outputs) for x in program._steps if isinstance(x, KernelStep)) == allocations, program.explain()
    assert not any(isinstance(step, CopyStep) for step in program._steps)
    agree(function, program, *inputs)
    return program


def accumulate(total, a, b):
    return total.add_(a.T @ b)


def heads_of(x, w):
    return F.linear(x, w).unflatten(-1, (HEADS, HEAD)).transpose(1, 2)


def at_position(cache, x, w, at):
    cache[:, :, at : at + x.shape[1]] = heads_of(x, w)


def at_positions(cache, x, w, positions):
    cache[:, :, positions] = heads_of(x, w)


def at_slots(cache, x, w, slots):
    cache[slots] = F.linear(x, w).view(*slots.shape, *cache.shape[1:])


def cache_inputs(device, batch=2, tokens=3, slots=SLOTS):
    cache = integers(device, batch, HEADS, slots, HEAD)
    return cache, integers(device, batch, tokens, 24), integers(device, HEADS * HEAD, 24)


def some_of(device, count, slots=SLOTS):
    """Distinct indices, about half of them negative."""
    return torch.randperm(slots, device=device)[:count] - slots * torch.randint(2, (count,), device=device)


def test_an_accumulator_is_returned_itself_with_a_new_version(device):
    total, a, b = integers(device, 24, 40, dtype=torch.float32), integers(device, 16, 24), integers(device, 16, 40)
    fused = matweld.fuse(accumulate, strict=True)
    expected = total + 2 * (a.T @ b)
    for _ in range(2):
        version = total._version
        assert fused(total, a, b) is total and total._version > version
    assert torch.equal(total, expected)
    assert "straight into the input T0" in fused.compile([total, a, b]).explain()
    with torch.inference_mode():
        (frozen, *_), _ = agree(accumulate, fused, total, a, b)
    with pytest.raises(InputError, match=r"total .* is an inference tensor"):
        fused(frozen, a, b)


def _plus(t, a, b):
    t[1] += a[0] @ b


SPELLINGS = {
    "a chain": lambda t, a, b: t.mul_(2).add_(a @ b, alpha=3).relu_(),
    "out, in some columns": lambda t, a, b: torch.matmul(a[0], b[:, :13], out=t[1, :, 3:16]),
    "addmm_, transposed": lambda t, a, b: t[0].T.addmm_(b.T, a[0].T, beta=2),
    "a chain on a slice": lambda t, a, b: t[1, 4:].mul_(2).add_(a[0, 4:] @ b).relu_(),
    "foreach": lambda t, a, b: torch._foreach_add_([t[0], t[1]], [a[0] @ b, a[1] @ b], alpha=2),
    "baddbmm_": lambda t, a, b: t.baddbmm_(a, b.expand(2, -1, -1)),
    "+= on a view": _plus,
    "a sum over rows": lambda t, a, b: t[0, 0].add_((a[0] @ b).sum(0)),
}


@pytest.mark.thinned
@pytest.mark.parametrize("name", SPELLINGS)
def test_a_kernel_stores_into_the_argument(device, name):
    inputs = integers(device, 2, 20, 40)[:, 1:17, 8:32], integers(device, 2, 16, 8), integers(device, 8, 24)
    straight(SPELLINGS[name], *inputs, allocations="sum" in name)


def test_a_later_product_reads_the_sum_from_the_argument(device):
    inputs = integers(device, 16, 24), integers(device, 8, 16), integers(device, 8, 24)
    straight(lambda total, a, b: accumulate(total, a, b) @ b.T, *inputs, allocations=1)


def test_a_row_pass_adds_to_the_residual_and_norms_in_place(device):
    def function(x, residual, weight):
        residual.add_(x)
        x.copy_(F.rms_norm(residual, weight.shape, weight))

    inputs = integers(device, 9, 64)[:, 8:48], integers(device, 9, 40), integers(device, 40)
    ours, eager = ([copy_of(x) for x in inputs] for _ in range(2))
    matweld.fuse(function, strict=True)(*ours), function(*eager)
    torch.testing.assert_close([*map(memory_of, ours)], [*map(memory_of, eager)])


def test_every_position_has_the_same_program(device):
    fused, inputs = matweld.fuse(at_position, strict=True), cache_inputs(device)
    for at in 5, 6, 37:
        agree(at_position, fused, *inputs, at)
    assert len({id(fused.compile([*inputs, at])._steps) for at in (5, 6, 37)}) == 1
    with pytest.raises(InputError, match="PyTorch rejects"):
        fused(*inputs, 38)


TILE = {"cta_tile": (64, 32, 16), "stages": 3}
SCHEDULES = {
    "stream-K": ("sm_90a", TILE | {"stream_k": True, "swap_ab": False}),
    "split-K, swapped": ("sm_90a", TILE | {"split_k": 2, "swap_ab": True}),
    "ping-pong in clusters": ("sm_90a", TILE | {"pingpong": True, "persistent": True, "cluster": (2, 1)}),
    "two strips, direct": ("sm_90a", {"cta_tile": (256, 64, 32), "warp_tile": (128, 64, 32), "smem_epilogue": False}),
    "mma.sync": ("sm_80", {}),
    "tcgen05": ("sm_100a", {}),
}


def _both(total, cache, x, w, slots):
    y = F.linear(x, w)
    total.add_(y)
    cache[:, slots] = y.unflatten(1, (-1, cache.shape[2])).transpose(0, 1)


BOTH = matweld.fuse(_both, strict=True)


@pytest.mark.parametrize(("arch", "params"), SCHEDULES.values(), ids=SCHEDULES)
def test_no_schedule_writes_twice_or_elsewhere(device, arch, card, params):
    rows = 136 if device == "cpu" else 9000
    inputs = [
        integers(device, rows, 40, dtype=torch.float32),
        integers(device, 5, 2 * rows, 8),
        integers(device, rows, 48),
    ]
    inputs += integers(device, 40, 48), some_of(device, rows, 2 * rows)
    target = SMALL_CARD if (device, arch) == ("cpu", "sm_90a") else card
    program = BOTH.compile(inputs, arch=target, params=MatmulParams(**params))
    agree(_both, program, *inputs)
    if params.get("smem_epilogue") is False:
        assert "store_global_b128(line" in program.kernels[0].cuda
    if not params:
        program.kernels[0].check()


def _index_copy(cache, x, w, positions):
    cache.index_copy_(2, positions % SLOTS, heads_of(x, w))


def _for_each_sequence(cache, x, w, sequences, positions):
    cache[sequences, :, positions] = heads_of(x, w).transpose(1, 2)


def test_the_forms_of_a_cache(device):
    cache, x, w = cache_inputs(device)
    straight(at_positions, cache, x, w, some_of(device, 3))
    straight(at_slots, integers(device, SLOTS, HEADS, HEAD), x, w, some_of(device, 6).view(2, 3).int())
    sequences = torch.tensor([[1], [0]], device=device)
    straight(_for_each_sequence, cache, x, w, sequences, some_of(device, 6).view(2, 3))


@pytest.mark.hopper
def test_a_long_prompt_is_stored_by_tma(device):
    program = straight(at_position, *cache_inputs(device, tokens=112, slots=120), 8)
    assert "scattered" not in program.kernels[0].name


def test_rotated_keys_are_cached_and_returned_whole(device):
    def function(cache, x, w, cos, sin, slots):
        k = F.linear(x, w).view(-1, HEADS, HEAD)
        cache[slots] = k = rotate_half(k, cos, sin)
        return k

    tables = integers(device, 2, 8, 1, HEAD)
    inputs = integers(device, SLOTS, HEADS, HEAD), integers(device, 8, 24), integers(device, HEADS * HEAD, 24), *tables
    straight(function, *inputs, some_of(device, 8), allocations=1)


def test_some_rotated_keys_are_cached_and_all_are_returned(device):
    def function(cache, x, w, cos, sin, slots):
        k = rotate_half(F.linear(x, w).view(-1, HEADS, HEAD), cos, sin)
        cache[slots] = k[: len(slots)]
        return k

    tables = integers(device, 2, 8, 1, HEAD)
    inputs = integers(device, SLOTS, HEADS, HEAD), integers(device, 8, 24), integers(device, HEADS * HEAD, 24), *tables
    agree(function, matweld.fuse(function), *inputs, some_of(device, 5))


def test_attention_reads_the_cache_between_two_writes(device):
    def function(cache, x, w, positions):
        _index_copy(cache, x, w, positions)
        y = F.scaled_dot_product_attention(heads_of(x, -w), cache, cache)
        at_position(cache, x.flip(1), w, 0)
        return y

    agree(function, matweld.fuse(function), *cache_inputs(device), some_of(device, 3))


def test_an_index_out_of_range_writes_nothing(device, monkeypatch):
    buffer, x, w = integers(device, 3, SLOTS, 32), integers(device, 5, 24), integers(device, 32, 24)
    slots, expected = torch.tensor([SLOTS, -SLOTS - 1, 2**32 + 1, -(2**40), -2], device=device), buffer.clone()
    fused = matweld.fuse(at_slots, strict=True)
    if device == "cpu":
        with pytest.raises(InputError, match="index 40, at position 0, is out of range"):
            fused(buffer[1], x, w, slots)
        monkeypatch.setattr(CheckStep, "run", lambda *_: None)  # as on a GPU
    fused(buffer[1], x, w, slots)
    expected[1, -2] = F.linear(x, w)[-1]
    assert torch.equal(buffer, expected)


def test_overlap_is_checked_on_every_call(device):
    buffer, w = integers(device, 16, 64), integers(device, 16, 16)
    fused = matweld.fuse(lambda total, x, w: total.add_(x @ w), strict=True)
    expected = buffer[:, :16] + buffer[:, 16:32] @ w
    assert torch.equal(fused(buffer[:, :16], buffer[:, 16:32], w), expected)
    before = buffer.clone()
    with pytest.raises(InputError, match=r"total .* overlaps that of x "):
        fused(buffer[:, :16], buffer[:, 8:24], w)
    with pytest.raises(InputError, match="share one address"):
        fused(buffer.as_strided((16, 16), (8, 1)), w.clone(), w)
    assert torch.equal(buffer, before)


def test_an_operand_is_not_overwritten_while_it_is_read(device):
    def function(x, w):
        return x.add_(x @ w)

    fused, inputs = matweld.fuse(function), [integers(device, 16, 16), integers(device, 16, 16)]
    agree(function, fused, *inputs)
    with pytest.raises(ScheduleError, match="reads T0, which it overwrites, at other places"):
        fused.compile(inputs, strict=True)


def test_a_copy_that_eager_refuses_is_refused():
    with pytest.raises(InputError, match="an operand overlaps a part of what it writes"):
        matweld.fuse(lambda cache: cache[1:].copy_(cache[:-1]))(torch.ones(4, 4))


def test_only_the_results_that_eager_aliases_are_arguments():
    def function(x, mean, variance, top, where):
        return F.batch_norm(x, mean, variance, training=True), torch.max(x, 0, out=(top, where))[1]

    x = torch.tensor([[1.0, 5], [3, 1]])
    (*_, where), (_, found) = agree(function, matweld.fuse(function), x, *x.clone(), x[0].clone(), x[0].long())
    assert found is where


def test_an_export_takes_a_written_tensor_in_and_out(tmp_path):
    inputs = [torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in [(64, 32), (16, 64), (16, 32)]]
    header = matweld.fuse(accumulate).compile(inputs).export("accumulate", tmp_path)[0].read_text()
    assert "    void* total," in header and "const void* a," in header and "out0" not in header


def test_a_call_with_gradients_may_write_what_needs_none(device):
    def function(scale, x, w):
        y = x @ w
        z = y * (scale + 1)
        scale.add_(y.detach())
        return z

    given, outcomes = [integers(device, 8, 16), integers(device, 8, 8), integers(device, 8, 16)], []
    for each in function, matweld.fuse(function):
        scale, x, w = (x.clone().requires_grad_(i > 0) for i, x in enumerate(given))
        each(scale, x, w).sum().backward()
        outcomes.append((scale, x.grad, w.grad))
    torch.testing.assert_close(*outcomes, rtol=0, atol=0)


def test_autograd_sees_a_write(device):
    fused, total = matweld.fuse(accumulate), integers(device, 8, 8)
    a = integers(device, 8, 8).requires_grad_()
    with pytest.raises(InputError, match="leaf Variable that requires grad"):
        fused(a, total, total)
    with pytest.raises(DefinitionError, match="then needs a gradient"):
        fused(total, a, a)
    loss = (total * a).sum()
    matweld.fuse(torch.no_grad()(lambda *args: accumulate(*args).shape))(total, a, a)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("seed", [11, 19, *(pytest.param(x, marks=pytest.mark.gpu) for x in range(20, 40))])
def test_random_programs(device, seed):
    random_writes.check(seed, device, matweld.fuse)


@pytest.mark.gpu
def test_a_cuda_graph_writes_at_the_slots_of_its_replay():
    cache, x, w = cache_inputs("cuda")
    fused, positions, graph = matweld.fuse(at_positions, strict=True), some_of("cuda", 3), torch.cuda.CUDAGraph()
    fused(cache, x, w, positions)
    with torch.cuda.graph(graph):
        fused(cache, x, w, positions)
    at_positions(expected := cache.clone(), x.neg_(), w, positions.copy_(some_of("cuda", 3)))
    graph.replay()
    assert torch.equal(cache, expected)


@pytest.mark.gpu
@pytest.mark.hopper
def test_measuring_leaves_the_arguments_alone(monkeypatch, tmp_path):
    monkeypatch.setenv("MATWELD_TUNING_FILE", str(tmp_path / "tuning.jsonl"))
    monkeypatch.setattr("matweld.tuning.trial.CANDIDATES", 3)
    inputs = [integers("cuda", 256, 40, dtype=torch.float32), integers("cuda", 5, 512, 8), integers("cuda", 256, 48)]
    inputs += integers("cuda", 40, 48), some_of("cuda", 256, 512)
    fused, before = matweld.fuse(_both, autotune=True), [x.clone() for x in inputs]
    fused.compile(inputs).profile(*inputs)
    assert all(map(torch.equal, inputs, before))
    agree(_both, fused, *inputs)
