"""Writes in place under the backend. Inputs are small integers, so every result is exactly eager's."""

import re

import pytest
import random_writes
import torch
import torch.nn.functional as F
from compiled import compiled, fresh_backend, fused_ops
from kinds import integers
from torch._inductor.utils import run_and_get_code


def agree(function, fused, *inputs):
    theirs, ours = ([x.clone() for x in inputs] for _ in range(2))
    torch.testing.assert_close((fused(*ours), ours), (function(*theirs), theirs), rtol=0, atol=0)


def test_kernels_write_the_inputs_and_inductor_copies_nothing(device):
    def function(total, keys, values, x, wk, wv, positions):
        k, v = (F.linear(x, w).unflatten(-1, (2, 16)) for w in (wk, wv))
        keys.index_copy_(2, positions, k.transpose(1, 2))
        values.view(-1, 2, 16)[4:10] = v.flatten(0, 1)
        total.mul_(2).add_(wk.T @ wv)
        return F.scaled_dot_product_attention(k.transpose(1, 2), keys, keys), total

    inputs = [integers(device, 24, 24, dtype=torch.float32), integers(device, 2, 2, 9, 16), integers(device, 3, 4, 32)]
    inputs += integers(device, 2, 3, 24), *integers(device, 2, 32, 24), torch.tensor([7, 0, 3], device=device)
    with fresh_backend(generates=True), torch._inductor.config.patch(fx_graph_cache=False):
        _, (code,) = run_and_get_code(agree, function, fused := compiled(function), *inputs)
        assert not re.search(r"cpp_fused|triton_\w+_fused|copy_\(", code.partition("def call")[2]), code
        version = inputs[0]._version
        assert fused(*inputs)[1] is inputs[0] and inputs[0]._version > version


def test_reads_keep_their_order_where_inductor_alone_loses_it(device):
    def function(total, before, cache, x, w, slots):
        old = total.clone()
        total.add_(x @ w)
        before.copy_(old)
        cache[slots] = x @ w
        between = cache.clone()
        cache.copy_(cache.roll(1, 0))
        return between

    inputs = [integers(device, *shape) for shape in [(3, 32), (3, 32), (20, 32), (3, 8), (8, 32)]]
    with fresh_backend(generates=True):
        agree(function, compiled(function), *inputs, torch.tensor([4, -1, 0], device=device))


def test_a_shift_within_a_kernels_result_reads_the_old_values(device):
    def function(x, w):
        z = x @ w
        z[1:] = z[:-1].clone()
        return z

    for _ in range(2):  # Inductor writes in place only once it knows the op
        with fresh_backend(generates=True), torch._inductor.config.patch(fx_graph_cache=False):
            agree(function, compiled(function), integers(device, 16, 8), integers(device, 8, 32))


def test_a_write_stays_out_of_a_kernel_that_reads_its_tensor_as_an_operand(device):
    def function(x, total, w):
        total.add_(w.T @ w)
        return x.add_(x @ w)

    with fresh_backend(generates=device == "cuda"):
        agree(function, compiled(function), *integers(device, 3, 16, 16).unbind())
        assert fused_ops("inference") == ["mm add", "mm add"]


@pytest.mark.parametrize("seed", [17, *(pytest.param(x, marks=pytest.mark.gpu) for x in (11, 19, 25, *range(6, 11)))])
def test_random_programs_under_the_backend(device, seed):
    with fresh_backend(generates=device == "cuda"):
        random_writes.check(seed, device, torch.compile(backend="matweld", options={"simulate": True}))
