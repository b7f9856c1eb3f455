"""What the nodes of a mixture of experts mean, and the regions that they are cut into."""

import pytest
import torch
import torch.nn.functional as F
from helpers import normal
from random_graphs import grouped_mm

import matweld
from matweld import InputError
from matweld.fusion.grouped import grouped_product, padded_product
from matweld.fusion.partition.regions import GemmRegion
from matweld.fusion.partition.segment import segment

ROWS, K, N, GROUPS = 24, 8, 16, 3


def ends(*offsets, device="cpu"):
    return torch.tensor(offsets, dtype=torch.int32, device=device)


@pytest.mark.parametrize("offsets", [(3, 3, 20), (0, 0, 23), (23, 23, 23), (0, 0, 0), (9, 18, 23)])
@pytest.mark.parametrize("shapes", [((23, 5), (3, 5, 4)), ((5, 23), (23, 4)), ((3, 4, 5), (5, 23))], ids=list("mkn"))
def test_the_references_agree(device, offsets, shapes):
    a, b = (torch.randn(shape, dtype=torch.double) for shape in shapes)
    expected, given = grouped_mm(a, b, ends(*offsets)), (a.to(device), b.to(device), ends(*offsets, device=device))
    torch.testing.assert_close(grouped_product(*given).cpu(), expected)
    if a.ndim == 2:
        torch.testing.assert_close(padded_product(*given).cpu(), expected)


@pytest.mark.parametrize("product", [grouped_product, padded_product])
def test_a_nan_stays_in_its_group(device, product):
    x, w, offsets = normal(device, 9, 4), normal(device, 3, 4, 2), ends(2, 2, 7, device=device)
    x[1] = x[8] = w[1] = torch.nan
    assert product(x, w, offsets).isnan().any(1).nonzero().tolist() == [[1]]
    assert product(x.T, x, offsets).isnan().flatten(1).any(1).tolist() == [True, False, False]


@pytest.mark.parametrize(
    ("offsets", "message"),
    [((5, 3, 9), "group 1 starts at 5 and ends at 3"), ((-1, 3, 9), "must not fall"), ((5, 9, 25), "offset 2 is 25")],
)
def test_bad_offsets_raise_on_the_cpu(offsets, message):
    with pytest.raises(InputError, match=message):
        matweld.fuse(rows)(normal("cpu", ROWS, K), normal("cpu", GROUPS, K, N), ends(*offsets))


def test_a_bad_index_raises_on_the_cpu():
    with pytest.raises(InputError, match="index -6, at position 1, is out of range for a tensor of 5 rows"):
        matweld.fuse(lambda x, i, w: x[i] @ w)(normal("cpu", 5, K), torch.tensor([-5, -6, 4]), normal("cpu", K, N))


def rows(x, w, offsets):
    return F.grouped_mm(x, w, offs=offsets)


def gemms(function):
    """The GEMM regions of a function of some of these tensors, which it takes by name."""
    tensors = {
        "x": normal("cpu", ROWS, K),
        "w": normal("cpu", GROUPS, K, N),
        "v": normal("cpu", GROUPS, K, N),
        "bias": normal("cpu", GROUPS, N),
        "token": torch.arange(ROWS) // 2,
        "expert": torch.arange(ROWS) // 8,
        "offs": ends(8, 16, 24),
        "other": ends(0, 8, 16),
    }
    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    program = matweld.fuse(function).compile([tensors[name] for name in names])
    return [step for step in segment(program._graph, False) if isinstance(step, GemmRegion)]


def gated(h):
    return h[..., ::2].relu() * h[..., 1::2]


REGIONS = {  # for each region: how many products it has, whether it is dual, and how many gathers it does
    "a sum": (lambda x, w, v, offs: rows(x, w, offs) + rows(-x, v, offs), [(2, False, 0)]),
    "other offsets": (lambda x, w, v, offs, other: rows(x, w, offs) * rows(x, v, other), [(1, False, 0)] * 2),
    "beside a plain one": (lambda x, w, v, offs: rows(x, w, offs) + x @ v[0], [(1, False, 0)] * 2),
    "packed": (
        lambda x, w, bias, token, expert, offs: gated(rows(x[token], w, offs) + bias[expert]),
        [(2, True, 3)],
    ),
    "halves apart": (lambda x, w, offs: ((y := rows(x, w, offs))[:, :8] + 1, y[:, 8:] * 2), [(1, False, 0)]),
    "gathered K": (lambda x, token, offs: rows(x.T, x[token], offs), [(1, False, 1)]),
    "gathered N": (lambda x, token: x @ x[token].T, [(1, False, 1)]),
    "a returned gather": (lambda x, w, token: ((taken := x[token]) @ w[0], taken), [(1, False, 0)]),
    "a gathered batch": (lambda x, token: x[token].view(3, 8, K) @ x.view(3, K, 8), [(1, False, 0)]),
}


@pytest.mark.parametrize("name", REGIONS)
def test_regions(name):
    function, expected = REGIONS[name]
    assert [(len(x.products), x.is_dual, len(x.gathers)) for x in gemms(function)] == expected


def test_only_a_reduction_along_n_fuses():
    (region,) = gemms(lambda x, w, offs: ((y := rows(x, w, offs)).sum(0), y.sum(1)))
    assert [reduction.roles for reduction in region.reductions] == [("n",)]


def test_a_row_scale_that_crosses_the_product_leaves_zeros_past_the_last_offset(device):
    x, w, scale = normal(device, ROWS, K), normal(device, GROUPS, K, N), torch.full((ROWS, 1), 2.0, device=device)
    scale[20:], offsets = torch.nan, ends(3, 3, 20, device=device)
    fused = matweld.fuse(lambda x, scale, w, offsets: rows(x * scale, w, offsets), strict=True)
    expected = grouped_mm(x.cpu().double() * 2, w.cpu().double(), offsets.cpu())
    torch.testing.assert_close(fused(x, scale.bfloat16(), w, offsets).cpu(), expected.bfloat16())
    assert "prologue of" not in fused.compile([x, scale.bfloat16(), w, offsets]).explain()


@pytest.mark.parametrize("shapes", [((ROWS, 1), (GROUPS, 1, N)), ((), (1, 1, 1)), ((ROWS, 2), (GROUPS, 2, 1))])
def test_every_kind_of_fp8_scale_stays_in_its_group(device, shapes):
    a, b = (torch.randint(-2, 3, shape).to(torch.float8_e4m3fn) for shape in ((ROWS, 256), (GROUPS, N, 256)))
    a_scale, b_scale = (2.0 ** torch.randint(-1, 2, shape) for shape in shapes)
    offsets = ends(5, 20, 20)

    def spread(scale, axis):
        return scale.repeat_interleave(128, axis) if scale.ndim and scale.shape[axis] == 2 else scale

    expected = grouped_mm(a.double() * spread(a_scale, 1), b.mT.double() * spread(b_scale, 1), offsets)
    if a_scale.ndim:
        a_scale[20:] = b_scale[2] = torch.nan
    *inputs, offsets = (x.to(device) for x in (a, b.mT, a_scale, b_scale, offsets))
    assert torch.equal(matweld.scaled_mm(*inputs, out_dtype=torch.float32, offs=offsets).cpu(), expected.float())


def test_a_prologue_on_rows_that_are_contiguous_along_m_takes_any_offsets(device):
    x, w, offsets = normal(device, K, ROWS).T, normal(device, GROUPS, K, N), ends(5, 11, 23, device=device)
    expected = grouped_mm(x.cpu().double().relu(), w.cpu().double(), offsets.cpu())
    fused = matweld.fuse(lambda x, w, offsets: rows(x.relu(), w, offsets))
    torch.testing.assert_close(fused(x, w, offsets).cpu(), expected.bfloat16())
