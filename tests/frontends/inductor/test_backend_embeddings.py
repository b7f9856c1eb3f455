"""The gradient of an embedding under the backend."""

import pytest
import torch
import torch.nn.functional as F
from compiled import compiled, fresh_backend
from kinds import integers
from torch.utils._python_dispatch import TorchDispatchMode

from matweld.frontends.inductor import embeddings

ROWS, WIDTH = 301, 16


@pytest.fixture(autouse=True)
def any_saving_pays(monkeypatch):
    monkeypatch.setattr(embeddings, "LEAST_SAVING", 1)


def assert_eagers_gradient(ours, function, table, ids):
    seed = integers(table.device, *ids.shape, WIDTH) * 12
    exact = table.detach().double().requires_grad_()
    (expected,) = torch.autograd.grad(function(exact, ids), exact, seed.double())
    (found,) = torch.autograd.grad(ours(table, ids), table, seed)
    torch.testing.assert_close(found, expected.bfloat16(), rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    "options", [{}, {"padding_idx": 7}, {"padding_idx": -1}, {"scale_grad_by_freq": True}], ids=str
)
def test_repeated_rows_are_summed_and_the_others_are_zero(device, options):
    def lookup(table, ids):
        return F.embedding(ids, table, **options)

    table, ours = integers(device, ROWS, WIDTH).requires_grad_(), compiled(lookup, dynamic=True)
    single = [5] if "scale_grad_by_freq" in options else 5  # torch 2.11 cannot compile that option at rank 0
    with fresh_backend(generates=device == "cuda" or options == {"padding_idx": -1}):
        for ids in ([[0, 7, 300], [7, 0, 5]], [[300, 9, 9, 9, 7]] * 4, single):
            assert_eagers_gradient(ours, lookup, table, torch.tensor(ids, device=device, dtype=torch.int32))


@pytest.mark.parametrize(("tokens", "wide_rows", "clears"), [(20, 21, False), (400, ROWS, True)])
def test_float32_holds_the_tokens_or_the_table_whichever_is_smaller(tokens, wide_rows, clears):
    """The tokens' rows are never cleared, which Inductor would do at the peak of memory."""
    seen = {}

    class Wide(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **kwargs or {})
            if result.dtype is torch.float32 and result.ndim == 2:
                seen[op] = len(result)
            return result

    table = integers("cpu", ROWS, WIDTH).requires_grad_()
    with fresh_backend(generates=False), torch._functorch.config.patch(force_non_lazy_backward_lowering=True):
        total = compiled(lambda ids: F.embedding(ids, table))(torch.randint(ROWS, (tokens,))).sum()
        with Wide():
            total.backward()
    assert [rows for op, rows in seen.items() if "index_put" in str(op)] == [wide_rows]
    assert (torch.ops.aten.full.default in seen) == clears
