"""`torch.compile(backend="matweld")`: what it takes, what it leaves, and PyTorch's features around it."""

import gc
import re
import weakref
from importlib.metadata import entry_points
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from compiled import compiled, fresh_backend, fused_ops
from helpers import assert_as_good, differentiate, normal, widened
from torch import nn
from torch._dynamo.utils import counters
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import matweld
from matweld.frontends.inductor import backend as inductor
from matweld.frontends.inductor import custom_op, report
from matweld.tuning.key import problem_key

M, N, K = 24, 32, 16
X, W, B, Y = (M, K), (N, K), (N,), (M, N)


@pytest.fixture
def backend(device):
    with fresh_backend(generates=device == "cuda"):
        yield


@pytest.fixture
def with_inductor():
    with fresh_backend(generates=True):
        yield


def tensors(device, *shapes, dtype=torch.bfloat16):
    return [normal(device, *shape, dtype=dtype, scale=0.5) for shape in shapes]


def check(ours, function, inputs):
    results = (tree_leaves(f(*x)) for f, x in ((ours, inputs), (function, widened(inputs)), (function, inputs)))
    ours, exact, eager = results
    assert_as_good(ours, exact, eager)
    assert [x.stride() for x in ours] == [x.stride() for x in eager]


def check_gradients(ours, function, inputs):
    inputs = [x.requires_grad_() for x in inputs]
    assert_as_good(*(differentiate(*x) for x in ((ours, inputs), (function, widened(inputs)), (function, inputs))))


def gated(x, w):
    gate, up = F.linear(x, w).chunk(2, -1)
    return F.silu(gate) * up


def block(x, up, bias, down):
    return F.layer_norm(x + F.linear(F.gelu(F.linear(F.silu(x), up, bias)), down), [K])


CASES = {
    "activation": (lambda x, w, b: F.gelu(F.linear(x, w, b)), [(2, *X), W, B], ["addmm gelu"]),
    "residual": (lambda x, w, y: F.layer_norm(F.linear(x, w) + y, [N]), [X, W, Y], ["mm add"]),
    "dual": (lambda x, g, u: F.silu(F.linear(x, g)) * F.linear(x, u), [X, W, W], ["mm mm silu mul"]),
    "dual on one weight": (gated, [X, (2 * N, K)], ["mm silu mul"]),
    "two outputs": (lambda x, w: (y := F.linear(x, w), y.relu()), [X, W], ["mm relu"]),
    "turned output": (lambda x, w: F.linear(x, w).T.sigmoid(), [X, W], ["mm sigmoid"]),
    "a view of an output": (lambda x, w: (y := F.linear(x, w).relu(), y[1:, ::2]), [X, W], ["mm relu"]),
    "batches": (lambda q, k: (q @ k.mT * 0.25).softmax(-1), [(2, 3, *X), (2, 3, *W)], None),
    "a reader before the other input": (lambda x, w: (y := F.linear(x, w)) * y.cumsum(0), [X, W], ["mm"]),
    "a chain": (block, [X, W, B, (K, N)], ["addmm gelu", "mm add"]),
    "a reduction": (lambda x, w: F.linear(x, w).square().sum(-1), [X, W], None),
}


@pytest.mark.parametrize(("function", "shapes", "kernels"), CASES.values(), ids=CASES)
def test_products_take_the_ops_after_them(backend, device, function, shapes, kernels):
    check(compiled(function), function, tensors(device, *shapes))
    found = [sorted(ops.split()) for ops in fused_ops("inference")]
    assert found == [sorted(ops.split()) for ops in kernels] if kernels else len(found) == 1


def of_halves(x, w, v):
    first, second = (y := F.linear(x, w).relu()).chunk(2, -1)
    return second * first.cumsum(0), y


def with_a_half_kept(x, w, v):
    first, second = F.linear(x, w).tanh().chunk(2, -1)
    return first * second, first


def far_apart(x, w, v):
    first, between = F.linear(x, w), [F.linear(x[k:], v) @ w for k in range(1, 4)]
    return first + F.linear(x, v), between


@pytest.mark.parametrize(
    ("function", "kernels", "reason"),
    [
        (of_halves, ["mm relu"], "mul, because it takes a slice"),
        (with_a_half_kept, ["mm tanh mul"], ""),
        (far_apart, [*["mm"] * 7, "mm add"], ""),
        (lambda x, w, v: torch.addmm(F.linear(x, w).relu(), x, v.T), ["mm relu", "addmm"], ""),
        (lambda x, w, v: F.linear(x, w).relu() * v.argmax(1), ["mm relu"], "mul, because another of its inputs would"),
        (lambda x, w, v: F.linear(x, w).relu().sum(), ["mm relu"], "sum, because it runs neither along all of M"),
    ],
)
def test_a_kernel_keeps_the_ops_before_one_that_it_cannot_take(function, kernels, reason):
    with fresh_backend(generates=False):
        check(compiled(function), function, tensors("cpu", X, W, W))
        assert fused_ops("inference") == kernels
        assert reason in " ".join(str(matweld.backend_report()).split())


@pytest.mark.parametrize("name", ["dual", "dual on one weight", "a view of an output", "batches"])
def test_gradients(backend, device, name):
    function, shapes, _ = CASES[name]
    check_gradients(compiled(function), function, tensors(device, *shapes))
    assert len(fused_ops("backward")) >= 2


def test_inductor_writes_the_rest_of_both_passes_at_any_size(with_inductor, device):
    ours = compiled(block, dynamic=True)
    counters.clear()
    for m in (M, 41):
        check_gradients(ours, block, tensors(device, (m, K), W, B, (K, N)))
    assert [graph.kind for graph in report.GRAPHS] == ["forward", "backward"]
    assert "gelu" in fused_ops("forward")[0]
    assert any("mm gelu_backward" in ops for ops in fused_ops("backward"))
    assert "silu" in report.GRAPHS[0].others
    assert not counters["inductor"]["fxgraph_cache_bypass"]


def test_inductors_code_skips_the_dispatcher_but_for_a_profiler(with_inductor, device):
    ours, inputs = compiled(lambda x, w: F.linear(x, w)), tensors(device, X, W)
    expected, dispatch = ours(*inputs), torch._ops.OpOverload.__call__
    with mock.patch.object(torch._ops.OpOverload, "__call__", autospec=True, side_effect=dispatch) as dispatched:
        assert torch.equal(ours(*inputs), expected)
    assert not [call for call in dispatched.call_args_list if call.args[0].namespace == "matweld"]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        assert torch.equal(ours(*inputs), expected)
    assert any(event.name.startswith("matweld::mm_") for event in profiler.events())


def test_lazy_zeros_and_negations(with_inductor, device):
    ours, (x, w) = compiled(lambda x, w: F.linear(x, w)), tensors(device, X, W)
    check(ours, F.linear, [torch._neg_view(x), w])
    (gradient,) = torch.autograd.grad(ours(x.requires_grad_(), w).sgn().sum(), x)
    assert not gradient.any()


@pytest.mark.parametrize(("slack", "calls"), [(1 << 20, 5), (0, 8)])
def test_a_loop_over_chunks_keeps_its_peak_of_memory(monkeypatch, slack, calls):
    def tiled(x, up, down):
        return torch.cat([F.linear(F.gelu(F.linear(rows, up)), down) for rows in x.chunk(4)])

    monkeypatch.setattr("matweld.fusion.partition.memory.SLACK_BYTES", slack)
    with fresh_backend(generates=False):
        check(compiled(tiled), tiled, tensors("cpu", (32, 8), (128, 8), (8, 128)))
        assert len(fused_ops("inference")) == calls


def test_a_new_size_makes_one_graph_for_all_later_ones(backend, device):
    function = CASES["activation"][0]
    ours, weights = compiled(function), tensors(device, W, B)
    for shape in ((2, M, K), (3, 7, K), (5, 130, K), (2, 2, K)):
        check(ours, function, [*tensors(device, shape), *weights])
    assert fused_ops("inference") == ["addmm gelu"] * 2


def test_a_fill_that_depends_on_a_size(backend, device):
    def function(x, w):
        return (y := F.linear(x, w)).masked_fill(x[:, :1] > 0, 1 / x.shape[0]) + y

    check(compiled(function, dynamic=True), function, tensors(device, X, W))


def test_sizes_that_depend_on_data():
    def function(x, w, counts):
        parts = x.split(counts.tolist())
        return torch.cat([F.linear(part * 2 + part, w).relu() for part in parts])

    with fresh_backend(generates=False), torch._dynamo.config.patch(capture_scalar_outputs=True):
        inputs = *tensors("cpu", X, W), torch.tensor([8, M - 8])
        torch.testing.assert_close(compiled(function)(*inputs), function(*inputs))
        assert fused_ops("inference") == ["mm relu mm relu cat"]


@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
def test_a_size_that_is_what_a_mask_leaves(backend, device):
    def padded(x, w, keeps):
        kept = F.linear(x, w)[keeps]
        return torch.cat([kept, kept.new_zeros(len(x) - kept.shape[0], N)])

    check(compiled(padded), padded, [*tensors(device, X, W), torch.arange(M, device=device) % 3 > 0])


def test_a_float_that_changes(backend, device):
    def function(x, w, s):
        return F.linear(x, w).relu() * s

    ours, inputs = compiled(function), tensors(device, X, W)
    for s in (0.5, 3.0, -2.0):
        check(ours, function, [*inputs, s])


def test_autocast_and_inference_mode(backend, device):
    model = nn.Sequential(nn.Linear(K, N), nn.GELU(), nn.Linear(N, K)).to(device)
    ours, (x,) = compiled(model), tensors(device, X, dtype=torch.float32)

    def results(function, enabled):
        cast = torch.autocast(device, torch.bfloat16, enabled)(function)
        with torch.inference_mode():
            inferred = cast(x)
        return [inferred, *differentiate(lambda *_: cast(x), [*model.parameters()])]

    assert_as_good(results(ours, True), results(model, False), results(model, True))
    assert [len(fused_ops(kind)) for kind in ("inference", "forward", "backward")] == [2, 2, 3]


def test_writes_keep_their_order(with_inductor, device):
    def function(x, w, cache):
        before = F.linear(x, w)
        x.mul_(2)
        cache[:M] = before + F.linear(x, w)
        return before

    inputs = tensors(device, X, W, (2 * M, N))
    copies = [widened(inputs), [x.clone() for x in inputs]]
    ours, exact, eager = (
        [f(*x), *x] for f, x in zip((compiled(function), function, function), [inputs, *copies], strict=True)
    )
    assert_as_good(ours, exact, eager)
    assert sum(ops.split().count("mm") for ops in fused_ops("inference")) == 2


def test_branches_and_checkpoints(backend, device):
    def branching(x, w):
        return torch.cond(x.sum() > 0, lambda: F.linear(x, w).relu(), lambda: F.linear(x, w).tanh())

    def recomputing(*inputs):
        return checkpoint(block, *inputs, use_reentrant=False)

    (x, w), ours = tensors(device, X, W), compiled(branching)
    for signed in (x.abs(), -x.abs()):
        check(ours, lambda x, w: F.linear(x, w).relu() if x.sum() > 0 else F.linear(x, w).tanh(), [signed, w])
    assert fused_ops("inference") == ["mm relu", "mm tanh"]
    check_gradients(compiled(recomputing), block, tensors(device, X, W, B, (K, N)))


def test_narrow_weights_stay_narrow(backend, device):
    def function(x, w, scale):
        return F.linear(x, w.to(x.dtype) * scale)

    x, scale = tensors(device, X, (N, 1))
    check(compiled(function), function, [x, torch.randint(-9, 9, W, dtype=torch.int8, device=device), scale])
    assert fused_ops("inference") == ["cast mul mm"]


def test_fp8(backend, device):
    def function(x, w, scale):
        rows, row_scales = matweld.quantize_activations(x)
        return matweld.scaled_mm(rows, w.T, row_scales, scale.T).relu()

    x, w = tensors(device, (M, 256), (128, 256))
    inputs = x, *matweld.quantize_weights(w)
    assert torch.equal(compiled(function)(*inputs), function(*inputs))
    assert fused_ops("inference") == ["scaled_mm relu"]


def test_a_fused_function_inside_a_model_is_part_of_its_graph(backend, device):
    function, shapes, _ = CASES["activation"]
    fused = matweld.fuse(function)
    check_gradients(compiled(lambda *x: fused(*x)), function, tensors(device, *shapes))
    assert len(fused_ops("backward")) == 2


@pytest.mark.parametrize(
    ("dtype", "k", "options", "reason"),
    [
        (torch.bfloat16, K, None, "on the CPU"),
        (torch.float32, K, {"simulate": True}, "set_float32_matmul_precision"),
        (torch.float64, K, {"simulate": True}, "Double"),
        (torch.bfloat16, 1, {"simulate": True}, "K under 2"),
    ],
)
def test_the_report_says_why_a_product_was_left(dtype, k, options, reason):
    model, x = nn.Sequential(nn.Linear(k, N, bias=False, dtype=dtype)), normal("cpu", M, k, dtype=dtype)
    with fresh_backend(generates=False), torch.no_grad():
        assert torch.equal(torch.compile(model, backend="matweld", options=options)(x), model(x))
        found = matweld.backend_report()
    assert found.programs == []
    assert len(found.unfused) == 1
    assert reason in " ".join(str(found).split())


def test_the_report_counts_products_of_every_kind():
    def function(x, w, ends, q):
        return x @ w[0], F.grouped_mm(x, w, offs=ends), x @ x[0], torch._int_mm(q, q), torch.addbmm(x, x[None], w[:1])

    inputs = *tensors("cpu", X, (2, K, K)), torch.tensor([8, M], dtype=torch.int32), torch.ones(N, N, dtype=torch.int8)
    with fresh_backend(generates=False):
        compiled(function)(*inputs)
        found = matweld.backend_report()
    assert found.unfused == ["mv", "_int_mm", "addbmm"]
    assert "2 of 5 products (1 grouped)" in str(found)


@pytest.mark.skipif(torch.__version__ < "2.12", reason="its Dynamo fails on this op before any backend sees it")
def test_a_product_to_float_with_a_bias_is_taken(backend, device):
    x, w, b = tensors(device, X, (K, N), B)
    ours = compiled(lambda x, w, b: torch.addmm(b, x, w, out_dtype=torch.float32).relu())(x, w, b)
    torch.testing.assert_close(ours, (x.float() @ w.float() + b).relu(), rtol=1e-4, atol=1e-4)
    assert fused_ops("inference") == ["addmm relu"]


def test_a_sparse_embedding_gets_a_sparse_gradient(backend, device):
    model = nn.Sequential(nn.Embedding(M, K, sparse=True), nn.Linear(K, N)).to(device, torch.bfloat16)
    ids, ours = torch.arange(8, device=device), torch.compile(model, backend="matweld", options={"simulate": True})
    got, wanted = (torch.autograd.grad(f(ids).sum(), model[0].weight)[0] for f in (ours, model))
    assert got.is_sparse
    torch.testing.assert_close(got.to_dense(), wanted.to_dense())


def test_dependent_launch_can_be_turned_off_beside_autotune(backend, device):
    function, inputs, gemms = CASES["activation"][0], tensors(device, X, W, B), []
    for launch in (True, False):
        options = {"simulate": True, "autotune": True, "dependent_launch": launch}
        with mock.patch("matweld.frontends.inductor.rewrite.tuned", lambda _, gemm: gemms.append(problem_key(gemm))):
            check(torch.compile(function, backend="matweld", options=options), function, inputs)
    usual, without = (program.kernels[0].cuda for program in matweld.backend_report().programs)
    assert "griddepcontrol" in usual
    assert "griddepcontrol" not in without
    assert len(gemms) == 2
    assert gemms[0] == gemms[1]


def test_on_a_card_with_no_target_it_says_once_that_it_is_inductor(monkeypatch):
    module = torch.fx.symbolic_trace(lambda x: x @ x)
    next(iter(module.graph.nodes)).meta["example_value"] = mock.Mock(torch.Tensor, is_cuda=True)
    monkeypatch.setattr(inductor, "arch_of", lambda _: "sm_75")
    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", lambda *_, config_patches, **__: config_patches)
    inductor._say_idle.cache_clear()
    with pytest.warns(UserWarning, match="does nothing on this sm_75 GPU") as said:
        patches = [inductor.compile_graph(module, [], options={"autotune": True, "max_fusion_size": 9}) for _ in "12"]
    assert len(said) == 1
    assert patches == [{"max_fusion_size": 9}] * 2


def test_programs_live_as_long_as_their_graph():
    function, inputs = (lambda x, w: (x @ w).exp()), tensors("cpu", X, (K, 40))
    with fresh_backend(generates=True):
        ours = compiled(function)
        for _ in range(2):  # the second time from Inductor's cache, and after a reset has dropped the backend
            check(ours, function, inputs)
            gc.collect()
            (taken,) = report.GRAPHS[0].taken
            compiler = weakref.ref(custom_op._COMPILERS[taken.op])
            assert compiler().programs
            torch.compiler.reset()
            gc.collect()
            assert compiler() is None
            assert not report.GRAPHS


def test_the_report_names_layers_and_what_inductor_has():
    layers = [nn.Sequential(nn.Linear(K, K), nn.ReLU(), nn.LayerNorm(K)) for _ in range(3)]
    with fresh_backend(generates=False), torch.no_grad():
        assert "No graph has been compiled" in str(matweld.backend_report())
        compiled(nn.Sequential(*layers).bfloat16())(normal("cpu", *X))
        found = matweld.backend_report()
    text = " ".join(str(found).split())
    assert "3 of 3 products run as generated kernels" in text
    assert re.search(rf" 3 \w{{12}} {M}x{K}x{K} addmm relu \S*\[0-2\]\.0 ", text)
    assert "Not fused: cast, because that would add to the traffic to memory" in text
    assert "3 var_mean" in text
    assert all("wgmma" in program.kernels[0].cuda for program in found.programs)
    assert matweld.backend_report().programs == []


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = (nn.Linear(*sizes, bias=False) for sizes in ((K, N), (K, N), (N, K)))

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x)).flip(0)


def test_the_report_is_as_short_for_many_layers_as_for_three(monkeypatch):
    monkeypatch.setattr("matweld.fusion.ir.MAX_NODES", 50)  # which bounds a custom op, and not a model

    def report_on(layers):
        model = nn.Sequential(*(Block() for _ in range(layers))).bfloat16()
        with fresh_backend(generates=False):
            compiled(model)(normal("cpu", 8, K).requires_grad_()).sum().backward()
            return matweld.backend_report()

    few, many = report_on(3), report_on(12)
    lines = str(many).splitlines()
    assert len(lines) == len(str(few).splitlines()) < 25
    assert lines[0].startswith("108 of 108 products run as generated kernels, in 2 graphs")
    assert re.search(rf" 12 +\w+ +8x{2 * N}x{K} +mm silu mm mul +\S*\[0-11\]\.{{gate, up}}\n", str(many))
    assert re.search(r"Not fused: flip, .*\n +12 flip at test_backend.py:\d+: return self.down", str(many))
    assert len(many.programs) == 4 * len(few.programs)


def test_the_report_merges_equal_graphs():
    def function(x, w):
        y = (x @ w).relu(), x.double() @ w.double()
        torch._dynamo.graph_break()
        return y, (x @ w).relu(), x.double() @ w.double()

    with fresh_backend(generates=False):
        torch.compile(function, backend="matweld", options={"simulate": True})(*tensors("cpu", X, (K, N)))
        found = matweld.backend_report()
    assert "Inference, 2 equal graphs: 2 of 4 products." in str(found)
    assert str(found).count("mm relu") == str(found).count("left to PyTorch") == 1
    assert len(re.findall(r"1 mm at test_backend.py:\d+: ", str(found))) == 2
    assert (len(found.programs), found.unfused) == (2, ["mm", "mm"])


@pytest.mark.parametrize(
    ("options", "message"), [({"simulate": "yes"}, "True or False"), ({"simulat": True}, "simulat")]
)
def test_bad_options_are_named(options, message):
    with fresh_backend(generates=False), pytest.raises(Exception, match=message):
        torch.compile(torch.mm, backend="matweld", options=options)(*tensors("cpu", X, (K, N)))


def test_the_name_is_known_without_an_import():
    (entry,) = entry_points(group="torch_dynamo_backends", name="matweld")
    assert entry.load() is torch._dynamo.lookup_backend("matweld") is inductor.compile_graph


@pytest.mark.gpu
@pytest.mark.parametrize("m", [4, 4096])  # with and without a split of K
def test_cuda_graphs_replay_both_passes(with_inductor, m):
    def function(x, w, b):
        return F.layer_norm(F.gelu(F.linear(x, w, b) / 16), [512])

    ours = torch.compile(function, backend="matweld", mode="reduce-overhead")
    counters.clear()
    for _ in range(5):
        torch.compiler.cudagraph_mark_step_begin()
        check_gradients(ours, function, tensors("cuda", (m, 4096), (512, 4096), (512,)))
    assert not counters["inductor"]["cudagraph_skips"]
    assert torch._inductor.cudagraph_trees.get_manager(0).new_graph_id().id >= 2
    assert fused_ops("backward").count("mm") == 2


def test_inductor_gets_the_activations_that_no_kernel_takes(backend, device):
    def function(x):
        return F.gelu(x) + F.gelu(x, approximate="tanh") + F.silu(x) + F.mish(x)

    check_gradients(compiled(function), function, tensors(device, X))


def test_fallback_random_gives_eagers_mask(backend, device):
    def function(x, w):
        return F.dropout(F.linear(x, w), 0.3)

    options, masks = {"simulate": True, "fallback_random": True}, []
    inputs = tensors(device, X, W)
    for each in (torch.compile(function, backend="matweld", options=options), function):
        torch.manual_seed(1)
        masks.append(each(*inputs) == 0)
    assert torch.equal(*masks)


def test_a_roll_that_no_kernel_takes_goes_to_inductor(backend, device):
    def function(x, w):
        return F.linear(x.roll(5, 0), w).flip(0)

    check(compiled(function), function, tensors(device, X, W))
