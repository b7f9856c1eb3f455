"""What grouped products, gathers and concatenations become in the fusion IR. The graphs are evaluated, not run."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_right, differentiate, normal
from torch.nn.functional import ScalingType

import matweld
from matweld import InputError, fuse
from matweld.fusion import ir
from matweld.fusion.grouped import Concat, Gather
from matweld.program import Program

ENDS = torch.tensor([8, 8, 32], dtype=torch.int32)


@pytest.fixture
def graphs(monkeypatch):
    """The graph of each program that is called, which PyTorch evaluates in place of the kernels."""
    seen = []

    def evaluate(program, inputs):
        seen.append(program._graph)
        return program._graph.evaluate(inputs)

    monkeypatch.setattr(Program, "_run", evaluate)
    return seen


def count(graph, kind):
    return sum(isinstance(node, kind) for node in graph.ops())


@pytest.mark.parametrize(
    ("shapes", "dtype"),
    [
        (((32, 16), (3, 16, 24)), torch.bfloat16),
        (((16, 32), (32, 24)), torch.float16),
        (((3, 24, 16), (16, 32)), torch.float32),
        (((3, 8, 16), (3, 16, 24)), torch.bfloat16),
    ],
    ids=["rows", "k", "columns", "batch"],
)
def test_every_form_is_a_product_and_so_are_its_gradients(graphs, shapes, dtype):
    def product(a, b):
        return F.grouped_mm(a, b, offs=None if a.ndim == b.ndim == 3 else ENDS)

    inputs = [normal("cpu", *shape, dtype=dtype).requires_grad_() for shape in shapes]
    torch.testing.assert_close(differentiate(fuse(product), inputs), differentiate(product, inputs))
    assert [count(graph, ir.Matmul) for graph in graphs] == [1, 2]


def test_the_padded_rows_of_one_product_suit_the_next(graphs):
    def twice(x, first, second):
        return torch._grouped_mm(torch._grouped_mm(x, first.mT, ENDS), second, ENDS)

    inputs = normal("cpu", 32, 16), normal("cpu", 3, 21, 16), normal("cpu", 3, 21, 8)
    torch.testing.assert_close(fuse(twice)(*inputs), twice(*inputs))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, w: F.grouped_mm(x, w, offs=ENDS, bias=w[:, 0]), "takes no bias"),
        (lambda x, w: F.grouped_mm(x, w, offs=ENDS, out_dtype=torch.float32), "out_dtype must be"),
        (lambda x, w: F.grouped_mm(x, w.half(), offs=ENDS), "not torch.bfloat16 and torch.float16"),
        (lambda x, w: F.grouped_mm(x, w), "needs offs"),
        (lambda x, w: F.grouped_mm(x, w, offs=ENDS.long()), "must be torch.int32"),
        (lambda x, w: F.grouped_mm(x, w, offs=ENDS[1:]), "one matrix for each group"),
        (lambda x, w: F.grouped_mm(x, w[..., :7].contiguous(), offs=ENDS), r"\]: grouped_mm: .* 16 bytes apart"),
        (lambda x, w: x.index_select(0, ENDS[None] // 9), "index"),
    ],
)
def test_what_eager_rejects_is_rejected(call, message):
    inputs = normal("cpu", 32, 16), normal("cpu", 3, 16, 24)
    with pytest.raises((RuntimeError, IndexError)):
        call(*inputs)
    with pytest.raises(InputError, match=message):
        fuse(call)(*inputs)


def test_rows_are_gathered_by_an_index_of_any_rank(graphs):
    def gathers(x, index):
        rows = x[index - 3], x[index[0, 0].int()[None]], x[index[0], None], x[:, 0][index]
        return *rows, x.index_select(0, index[1]), x.index_select(-2, index[1, 1]), F.embedding(index, x), x[:, index]

    inputs = normal("cpu", 8, 8), torch.randint(8, (2, 3))
    torch.testing.assert_close(fuse(gathers)(*inputs), gathers(*inputs))
    assert (count(graphs[0], Gather), count(graphs[0], ir.Foreign)) == (7, 2)  # the subtraction, and the columns


def test_equal_parts_are_concatenated(graphs):
    def joins(x, y):
        written = torch.empty(len(x), 16, dtype=x.dtype)
        written[:, 1::2], written[:, ::2] = x, y
        equal = torch.cat([x, y], -1), torch.stack([x, y, x], 1), torch.stack([x, y], -1).flatten(-2), written
        return *equal, torch.cat([x, y[:2]]), torch.cat([x, y.float()])

    inputs = normal("cpu", 5, 8), normal("cpu", 5, 8)
    torch.testing.assert_close(fuse(joins)(*inputs), joins(*inputs))
    concats = [(x.axis, x.interleaved) for x in graphs[0].ops() if isinstance(x, Concat)]
    assert sorted(concats) == [(1, False), (1, False), (1, True), (1, True)]


@pytest.mark.parametrize(
    ("halves", "interleaved"),
    [
        (lambda y: (y[..., ::2], y[..., 1::2]), [True]),
        (lambda y: (y[..., -y.shape[1] // 2 :], y[..., : y.shape[1] // 2]), [False]),
        (lambda y: map(y.view(len(y), -1, 2).select, (2, 2), (1, 0)), [True]),
        (lambda y: (y[..., :8], y[..., 4:12]), []),
    ],
    ids=["interleaved", "chunked", "selected", "overlapping"],
)
def test_the_gradients_of_slices_that_fill_a_tensor_are_concatenated(graphs, halves, interleaved):
    def gated(x):
        return torch.mul(*halves(x))

    fused = fuse(gated)
    for shape in (5, 16), (7, 16):
        inputs = [normal("cpu", *shape).requires_grad_()]
        torch.testing.assert_close(differentiate(fused, inputs), differentiate(gated, inputs))
        assert [x.interleaved for x in graphs[-1].ops() if isinstance(x, Concat)] == interleaved


def by_groups(a, b, ends):
    """The grouped product in float64. Each operand is a function of the group's number and its slice."""
    parts = (slice(*pair) for pair in itertools.pairwise([0, *ends.tolist()]))
    return [a(group, part) @ b(group, part) for group, part in enumerate(parts)]


def fp8(*shape):
    return normal("cpu", *shape, dtype=torch.float8_e4m3fn)


@pytest.mark.parametrize("form", ["rows", "columns", "k", "batch"])
def test_row_scales_in_every_form(graphs, form):
    a, b = fp8(*[3] * (form in ("columns", "batch")), 32, 32), fp8(*[3] * (form in ("rows", "batch")), 32, 32).mT
    sa, sb = (torch.rand(3, 32) if x.ndim == 3 else torch.rand(96 if form == "k" else 32) for x in (a, b))
    ends, x, y = None if form == "batch" else ENDS, a.double(), b.double()
    if form == "k":
        exact = torch.stack(by_groups(lambda _, s: x[:, s], lambda _, s: y[s], ends))
        exact = exact * sa.view(3, 32, 1) * sb.view(3, 1, 32)
    else:
        x, y = x * sa[..., None], y * sb[..., None, :]
        if form == "rows":
            exact = torch.cat(by_groups(lambda _, s: x[s], lambda g, _: y[g], ends))
        else:
            exact = x @ y if ends is None else torch.cat(by_groups(lambda g, _: x[g], lambda _, s: y[:, s], ends), 1)

    def both(a, b, sa, sb):
        stated = F.scaled_grouped_mm(a, b, sa, ScalingType.RowWise, sb, ScalingType.RowWise, offs=ends)
        return torch._scaled_grouped_mm(a, b, sa, sb, ends), stated

    for result in fuse(both)(a, b, sa, sb):
        assert_right(result, exact, 32)
    assert count(graphs[0], ir.Matmul) == 2


def test_block_scales_in_every_spelling(graphs):
    (a, sa), (w, sw) = (
        matweld.quantize_activations(normal("cpu", 32, 256)),
        matweld.quantize_weights(fp8(3, 144, 256).float()),
    )
    x = a.double() * sa.repeat_interleave(128, 1)
    y = w.double() * sw.repeat_interleave(128, 1).repeat_interleave(128, 2)[:, :144]
    exact = torch.cat(by_groups(lambda _, s: x[s], lambda g, _: y[g].T, ENDS))
    recipes = ScalingType.BlockWise1x128, ScalingType.BlockWise128x128

    def spellings(a, b, sa, sb):
        stated = F.scaled_grouped_mm(a, b, sa, recipes[0], F.pad(sb, (0, 0, 0, 2)), recipes[1], offs=ENDS)
        return matweld.scaled_mm(a, b, sa, sb, offs=ENDS), torch._scaled_grouped_mm(a, b, sa, sb, ENDS), stated

    for result in fuse(spellings)(a, w.mT, sa, sw.mT):
        assert_right(result, exact, 256)
    with pytest.raises(InputError, match=r"the scales must be \[32\] and \[3, 144\] for RowWise with RowWise; "):
        fuse(lambda *args: torch._scaled_grouped_mm(*args, ENDS))(a, w.mT, sa, sw[0])
