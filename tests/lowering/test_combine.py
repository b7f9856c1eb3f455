"""The sum of gathered rows, as one kernel."""

import pytest
import torch
from helpers import assert_as_good, normal, widened

import matweld
from matweld import InputError
from matweld.codegen.builder import Builder
from matweld.codegen.target import SM_90A
from matweld.runtime import steps

TOKENS, ROWS = 5, 11


def layer_inputs(device, slots, width, dtype=torch.bfloat16, index_dtype=torch.int64):
    index = torch.randint(-ROWS, ROWS, (TOKENS * slots,), device=device, dtype=index_dtype)
    return normal(device, ROWS, width, dtype=dtype), index, normal(device, TOKENS, slots, dtype=dtype)


def weighted(y, index, w):
    return (y[index].view(*w.shape, -1) * w[..., None]).sum(1)


def check(function, *inputs):
    """Returns the function's program, which must be the combine kernel alone."""
    fused = matweld.fuse(function)
    assert_as_good([fused(*inputs)], [function(*widened(inputs))], [function(*inputs)])
    program = fused.compile(inputs)
    assert [kernel.name.split("_")[1] for kernel in program.kernels] == ["combine"]
    assert program.unfused == [] and "partial" not in program.explain()
    return program


SPELLINGS = {
    "flat weights": lambda y, i, w: (y[i] * w.view(-1, 1)).view(TOKENS, 3, -1).sum(1),
    "an index of rank 2": lambda y, i, w: (y[i.view(TOKENS, 3)] * w[..., None]).sum(1),
    "weights before": lambda y, i, w: (y * w.view(-1, 1)[:ROWS])[i].view(TOKENS, 3, -1).sum(1),
    "gathered weights": lambda y, i, w: (y[i] * w.view(-1)[i][:, None]).view(TOKENS, 3, -1).sum(1),
    "in fp32": lambda y, i, w: weighted(y.float(), i, w.float()).to(y.dtype),
    "slots first": lambda y, i, w: y[i].view(3, TOKENS, -1).sum(0, dtype=torch.float32),
    "a residual": lambda y, i, w: (weighted(y, i, w) * 2.5 + y[:TOKENS]).view(1, TOKENS, -1),
    "a mean": lambda y, i, w: y[i].view(TOKENS, 3, -1).mean(1),
    "bmm": lambda y, i, w: torch.bmm(w[:, None], y[i].view(TOKENS, 3, -1)),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_spellings(device, spelling):
    check(SPELLINGS[spelling], *layer_inputs(device, 3, 16))


@pytest.mark.parametrize(
    ("slots", "width", "dtype", "index_dtype"),
    [(1, 8, torch.half, torch.int64), (11, 24, torch.float, torch.int32), (8, 13, torch.bfloat16, torch.int64)],
)
def test_sizes_and_dtypes(device, slots, width, dtype, index_dtype):
    check(weighted, *layer_inputs(device, slots, width, dtype, index_dtype))


def test_strided_tensors(device):
    y, index, w = layer_inputs(device, 4, 19)
    check(weighted, y[:, 3:], index.repeat_interleave(2)[::2], w.T.contiguous().T)


def test_a_masked_slot_adds_no_nan(device):
    def masked(y, index, w):
        return y[index].view(*w.shape, -1).where(w[..., None] > 0, 0).sum(1)

    y, index, w = layer_inputs(device, 4, 16)
    y[-1] = torch.nan
    check(masked, y, (index % (ROWS - 1)).where(w.flatten() > 0, -1), w)


def test_slots_are_added_in_their_order(device):
    y = torch.tensor([2.0**30, 1, -(2.0**30)], device=device)[:, None].repeat(1, 8)
    index, w = torch.tensor([0, 1, 2, 0, 2, 1], device=device), torch.ones(2, 3, device=device)
    assert matweld.fuse(weighted)(y, index, w)[:, 0].tolist() == [0, 1]


@pytest.mark.parametrize("wrong", [ROWS, -ROWS - 1, 2**32, -(2**40)])
def test_an_index_out_of_range_raises_on_the_cpu_and_reads_zeros_in_the_kernel(device, wrong, monkeypatch):
    y, index, w = layer_inputs(device, 2, 16)
    expected = weighted(y.double(), index, w.double() * (torch.arange(w.numel(), device=device) != 3).view_as(w))
    index[3] = wrong
    if device == "cpu":
        with pytest.raises(InputError, match=f"index {wrong}, at position 3, is out of range for a tensor of {ROWS}"):
            matweld.fuse(weighted)(y, index, w)
        monkeypatch.setattr(steps.CheckStep, "run", lambda *_: None)
    torch.testing.assert_close(matweld.fuse(weighted)(y, index, w), expected.bfloat16())


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
def test_the_kernel_compiles_to_wide_loads(arch):
    (kernel,) = matweld.fuse(weighted).compile(layer_inputs("cpu", 8, 64), arch=arch).kernels
    kernel.check()
    assert kernel.ptx.count("ld.global.v4.b32") == 8 and "term0[index0]" in kernel.cuda
    assert kernel.resources.registers <= 80 and not kernel.resources.spill_bytes


def test_no_variable_hides_the_function_of_an_op():
    program = check(lambda y, i, w: y[i].view(TOKENS, 1, -1).sign().sum(1), *layer_inputs("cpu", 1, 16))
    assert program.kernels[0].cubin
    assert Builder(SM_90A).registers("sign", "u32", 1).name != "sign"
