"""The rewrites of ATen graphs: each keeps the graph's values, and applies only where that is proven."""

from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.decomposition import select_decomp_table
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves

from matweld.frontends.aten.rewrites import rewrite_graph

TOKENS, TOP_K, EXPERTS, WIDTH = 6, 2, 4, 8
ROWS = TOKENS * TOP_K
SCATTERS = "index_put", "index_add", "index_copy", "scatter", "scatter_add"


def integers(*shape, dtype=torch.float32):
    """Sums and products of these are exact, in any order."""
    return torch.randint(-3, 4, shape).to(dtype)


def rewritten(function, *inputs, mode="fake", decompositions=None):
    """Checks the rewritten graph's results and their strides, and returns the graph."""
    module = make_fx(torch.func.functionalize(function), decompositions, tracing_mode=mode)(*inputs)
    module.graph.eliminate_dead_code()
    rewrite_graph(module.graph)
    module.graph.lint()
    module.recompile()
    for ours, eager in zip(tree_leaves(module(*inputs)), tree_leaves(function(*inputs)), strict=True):
        torch.testing.assert_close(ours, eager, rtol=0, atol=0, equal_nan=True, check_stride=True)
        assert all(ours.untyped_storage().data_ptr() != x.untyped_storage().data_ptr() for x in inputs)
    return module


def ops(module, rank=None):
    """Counts the graph's ops by name: all, or those whose result has this rank."""
    calls = (x for x in module.graph.nodes if hasattr(x.target, "overloadpacket"))
    kept = (x for x in calls if rank is None or getattr(x.meta["val"], "ndim", None) == rank)
    return Counter(x.target.overloadpacket.__name__ for x in kept)


def scatters(module):
    return sum(ops(module, rank=2)[name] for name in SCATTERS)


def inverted(p):
    back = torch.empty_like(p)
    back[p] = torch.arange(len(p))
    return back


def along_rows(index, y):
    return index[:, None].expand(-1, y.shape[1])


def zeros(x):
    return torch.zeros_like(x)


INVERSES = {
    "indexing": inverted,
    "argsort": torch.argsort,
    "scatter": lambda p: torch.empty_like(p).scatter_(0, p, torch.arange(len(p))),
    "index_copy": lambda p: torch.empty_like(p).index_copy_(0, p, torch.arange(len(p))),
    "int32": lambda p: torch.zeros(len(p), dtype=torch.int32).index_add_(0, p.int(), torch.arange(len(p)).int()),
}


@pytest.mark.parametrize("inverse", INVERSES.values(), ids=INVERSES)
def test_a_permutation_and_its_inverse_cancel(inverse):
    def function(y, keys):
        p = keys.argsort()
        return y[p].relu()[inverse(p)], y[inverse(p)][p]

    found = ops(rewritten(function, integers(ROWS, WIDTH), torch.randn(ROWS)))
    assert not found["index"] and not found["sort"]


def test_a_part_of_a_cancelled_gather_has_memory_of_its_own():
    def function(y):
        made, every = y.neg(), torch.arange(len(y))
        return made, made[every].split(TOKENS)[1], y[every].split(TOKENS)[1]

    y = integers(ROWS, WIDTH)
    assert len({x.untyped_storage().data_ptr() for x in rewritten(function, y)(y)}) == 3


TO_GATHERS = {
    "set": lambda x, y, p: torch.empty_like(y).index_copy_(0, p, y),
    "set over other values": lambda x, y, p: (y + 1).index_put([p], y),
    "add to other values": lambda x, y, p: (y + 1).index_put([p], y, True),
    "an index of rank 2": lambda x, y, p: zeros(y).index_put([p.view(len(x), -1)], y.view(len(x), TOP_K, -1), True),
    "counted elements": lambda x, y, p: zeros(y).long().index_put([p], torch.arange(y.numel()).view(y.shape)),
    "combine": lambda x, y, p: zeros(x).index_put([p // TOP_K], y, True),
    "combine into a residual": lambda x, y, p: x.index_add(0, p // TOP_K, y),
    "slot after slot": lambda x, y, p: x.index_add(0, p % TOKENS, y),
    "repeated tokens": lambda x, y, p: x.index_add(0, torch.arange(len(x)).repeat_interleave(TOP_K)[p], y),
    "divided rows": lambda x, y, p: x.index_add(0, (torch.arange(len(y)) // TOP_K)[p], y),
    "scatter_add": lambda x, y, p: x.scatter_add(0, along_rows(p // TOP_K, y), y),
    "a column-major result": lambda x, y, p: x.T.contiguous().T.index_put([p // TOP_K], y, True),
    "two permutations": lambda x, y, p: x.index_add(0, p[inverted(y[:, 0].argsort(stable=True))] // TOP_K, y),
}


@pytest.mark.parametrize("trace", [{}, {"mode": "symbolic"}, {"decompositions": select_decomp_table()}], ids=range(3))
@pytest.mark.parametrize("function", TO_GATHERS.values(), ids=TO_GATHERS)
def test_a_scatter_by_a_permutation_becomes_a_gather(function, trace):
    x, y, keys = integers(TOKENS, WIDTH), integers(ROWS, WIDTH), torch.randn(ROWS)
    assert not scatters(rewritten(lambda x, y, keys: function(x, y, keys.argsort()), x, y, keys, **trace))


STAY_SCATTERS = {
    "any index": lambda x, y, keys: y.index_add(0, (keys > 0).long(), y),
    "a sort of each row": lambda x, y, keys: y.index_add(0, keys.view(TOKENS, -1).argsort().flatten(), y),
    "a part of a permutation": lambda x, y, keys: y.index_add(0, keys.argsort()[:TOKENS], x),
    "more rows than the permutation": lambda x, y, keys: y.index_add(0, keys[:TOKENS].argsort(), x),
    "unequal runs": lambda x, y, keys: x[:3].index_add(0, keys.argsort() // 5, y),
    "more rows than runs": lambda x, y, keys: y.index_add(0, keys.argsort() // TOP_K, y),
    "a factor": lambda x, y, keys: y.index_add(0, keys.argsort(), y, alpha=2),
    "one row for all": lambda x, y, keys: y.index_put([keys.argsort()], x[0], True),
    "some columns": lambda x, y, keys: y.scatter_add(0, keys.argsort()[:, None].expand(-1, 3), y),
    "columns": lambda x, y, keys: y.index_add(1, keys[:WIDTH].argsort(), y),
}


@pytest.mark.parametrize("function", STAY_SCATTERS.values(), ids=STAY_SCATTERS)
def test_other_scatters_stay(function):
    assert scatters(rewritten(function, integers(TOKENS, WIDTH), integers(ROWS, WIDTH), torch.randn(ROWS))) == 1


def test_a_gather_of_repeated_rows_reads_them_before_they_are_repeated():
    def function(x, scale, index):
        return x.repeat_interleave(TOP_K, 0)[index], (x[:, None] * scale[..., None]).flatten(0, 1)[index]

    index = torch.randint(-ROWS, ROWS, (ROWS,))
    module = rewritten(function, integers(TOKENS, WIDTH), integers(TOKENS, TOP_K), index)
    assert not ops(module)["expand"] and not ops(module, rank=3)["mul"]
    with pytest.raises(IndexError):
        module(integers(TOKENS, WIDTH), integers(TOKENS, TOP_K), index + 2 * ROWS)


def test_a_gather_passes_no_op_whose_result_is_needed_anyway():
    def function(y, keys):
        p = keys.argsort()
        shared = y[p].square()
        return shared[inverted(p)], shared

    assert ops(rewritten(function, integers(ROWS, WIDTH), torch.randn(ROWS)))["pow"] == 1


@pytest.mark.parametrize(("limit", "stays"), [(EXPERTS, 0), (EXPERTS - 1, 1)])
def test_masks_and_clamps_go_only_if_no_id_can_reach_them(limit, stays):
    def function(y, logits):
        ids = logits.topk(TOP_K).indices.flatten().sort().values
        return y.masked_fill((ids >= limit)[:, None], 0), ids.clamp(0, limit - 1)

    found = ops(rewritten(function, integers(ROWS, WIDTH), torch.randn(TOKENS, EXPERTS)))
    assert (found["masked_fill"], found["clamp"]) == (stays, stays)


@pytest.mark.parametrize(("experts", "dtype"), [(EXPERTS, torch.int16), (2**15 + 1, torch.int64)])
def test_many_small_keys_are_sorted_as_int16(experts, dtype):
    module = rewritten(lambda ids: ids.clamp(0, experts - 1).sort(stable=True), torch.randint(2**15 + 1, (5000,)))
    (sort,) = module.graph.find_nodes(op="call_function", target=torch.ops.aten.sort.stable)
    assert sort.args[0].meta["val"].dtype is dtype


def decoded(x, up, bias, down, ids):
    hidden = torch.bmm(up[ids], x.repeat_interleave(TOP_K, 0)[..., None])
    gate, linear = (hidden.squeeze(2) + bias[ids]).chunk(2, -1)
    return torch.bmm((gate.relu() * linear.sign())[:, None], down[ids].mT)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_products_of_single_rows_become_grouped_with_no_permutation_between_them(dtype):
    shapes = (TOKENS, 5), (EXPERTS, 6, 5), (EXPERTS, 6), (EXPERTS, 7, 3)
    inputs, ids = [integers(*shape, dtype=dtype).sign() for shape in shapes], torch.randint(-EXPERTS, EXPERTS, (ROWS,))
    module = rewritten(decoded, *inputs, ids)
    found = ops(module)
    assert (found["grouped_mm"], found["bmm"], found["sort"], ops(module, rank=3)["index"]) == (2, 0, 1, 0)
    assert ops(module, rank=2)["index"] == 3  # of x, of the bias and of the result
    with pytest.raises(IndexError):
        module(*inputs, ids + 2 * EXPERTS)


BATCHED = {  # with whether each becomes grouped
    "einsum": (lambda x, w, ids: torch.einsum("sk,snk->sn", x, w[ids[:, 0]]), 1),
    "einsum, turned": (lambda x, w, ids: torch.einsum("sk,skn->sn", x, w[ids[:, 0]]), 1),
    "several experts for a row": (lambda x, w, ids: torch.einsum("tk,tank->tan", x, w[ids]), 1),
    "a broadcast row": (lambda x, w, ids: w[ids] @ x[:, None, :, None], 1),
    "a transposed table": (lambda x, w, ids: x[:, None] @ w.mT[ids[:, 0]], 1),
    "slots before tokens": (lambda x, w, ids: w[ids].transpose(0, 1) @ x[..., None], 0),
    "a sum over experts": (lambda x, w, ids: x.repeat(1, TOP_K)[:, None] @ w[ids].flatten(1, 2), 0),
    "halves of a matrix": (lambda x, w, ids: w[ids[:3, 0]].view(TOKENS, -1, WIDTH) @ x[..., None], 0),
    "bits of another dtype": (lambda x, w, ids: x[:, None] @ w.view(torch.int16)[ids[:, 0]].view(w.dtype), 0),
    "two rows": (lambda x, w, ids: x.view(3, 2, WIDTH) @ w[ids[:3, 0]], 0),
}


@pytest.mark.parametrize(("function", "grouped"), BATCHED.values(), ids=BATCHED)
def test_chosen_weights_are_recognised_by_their_strides(function, grouped):
    x, w = integers(TOKENS, WIDTH, dtype=torch.bfloat16), integers(EXPERTS, WIDTH, WIDTH, dtype=torch.bfloat16)
    assert ops(rewritten(function, x, w, torch.randint(EXPERTS, (TOKENS, TOP_K))))["grouped_mm"] == grouped


def test_weights_that_are_copied_anyway_keep_their_bmm():
    def function(x, weights, ids):
        return torch.bmm(x[:, None], chosen := weights[ids]), chosen

    x, weights = integers(ROWS, WIDTH, dtype=torch.bfloat16), integers(EXPERTS, WIDTH, 3, dtype=torch.bfloat16)
    assert ops(rewritten(function, x, weights, torch.randint(EXPERTS, (ROWS,))))["bmm"] == 1


def test_a_sum_by_sorted_ids_is_a_grouped_product_that_keeps_a_nan_in_its_group():
    y = integers(ROWS, WIDTH, dtype=torch.bfloat16)
    y[5, 2] = torch.nan
    ids = torch.tensor([3, 0, 0, -1, 3, 0, 2, 0, -4, 2, 2, 3])
    module = rewritten(lambda y, ids: y.new_zeros(EXPERTS, WIDTH).index_put([ids.sort().values], y, True), y, ids)
    assert not scatters(module) and ops(module)["grouped_mm"] == 1


@pytest.mark.parametrize(("masked_from", "stays"), [(EXPERTS, 0), (EXPERTS - 1, 1)])
def test_an_operand_loses_its_mask_only_of_rows_past_the_last_offset(masked_from, stays):
    def function(x, weights, ids):
        chosen, order = ids.sort(stable=True)
        ends = torch.histc(chosen.float(), EXPERTS, 0, EXPERTS - 1).cumsum(0, dtype=torch.int32)
        rows = x[order // TOP_K].masked_fill((chosen >= masked_from)[:, None], 0)
        return F.grouped_mm(rows, weights, offs=ends)[:9]

    x, weights = integers(TOKENS, WIDTH, dtype=torch.bfloat16), integers(EXPERTS, WIDTH, WIDTH, dtype=torch.bfloat16)
    ids = torch.tensor([4, 0, 3, 1, 4, 3, 0, 0, 4, 1, 3, 3])
    assert ops(rewritten(function, x, weights, ids))["masked_fill"] == stays


@pytest.mark.parametrize(("bins", "high", "stays"), [(1024, 1023, 0), (EXPERTS, EXPERTS - 1, 0), (EXPERTS, 9, 1)])
def test_sorted_keys_are_counted_by_a_search_if_each_has_its_own_bin(bins, high, stays):
    def function(ids):
        return torch.histc(ids.sort().values.float(), bins, 0, high).cumsum(0, dtype=torch.int32)

    ids = torch.cat([torch.arange(-3, 1030), torch.randint(-3, 9, (40,)), torch.tensor([2**32 + 1])])
    assert ops(rewritten(function, ids))["histc"] == stays


def test_a_cast_goes_before_the_gather_of_an_operand():
    def function(x, weights, index, ends):
        return F.grouped_mm(x[index].bfloat16(), weights, offs=ends)

    weights, ends = integers(2, WIDTH, WIDTH, dtype=torch.bfloat16), torch.tensor([5, ROWS], dtype=torch.int32)
    module = rewritten(function, integers(TOKENS, WIDTH), weights, torch.randint(TOKENS, (ROWS,)), ends)
    (product,) = module.graph.find_nodes(op="call_function", target=torch.ops.aten._grouped_mm.default)
    assert product.args[0].target is torch.ops.aten.index.Tensor


@pytest.mark.parametrize(("after", "products"), [(torch.neg, 2), (torch.floor, 3)], ids=["continuous", "discontinuous"])
def test_a_row_scale_crosses_the_gradients_unless_a_discontinuity_follows(after, products):
    def function(tangents, index, a, w, scale, ends):
        g = tangents[index]
        y, scaled = F.grouped_mm(a, w, offs=ends), g * scale
        return after(F.grouped_mm(scaled, w.mT, offs=ends)), F.grouped_mm(a.T, scaled, offs=ends), (g * y).sum(1)

    shapes = (TOKENS, WIDTH), (ROWS, WIDTH), (2, WIDTH, WIDTH), (ROWS, 1)
    g, *others = (integers(*shape, dtype=torch.bfloat16).sign() for shape in shapes)
    ends = torch.tensor([5, ROWS], dtype=torch.int32)
    found = ops(rewritten(function, g, torch.randint(TOKENS, (ROWS,)), *others, ends))
    assert found["grouped_mm"] + found["_grouped_mm"] == products
