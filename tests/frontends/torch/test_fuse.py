"""`matweld.fuse`: a traced function gives PyTorch's result, and a cached trace is never stale.

Most tests run the fusion IR in PyTorch, which is quick and blames the tracer alone. The last few run kernels.
"""

import copy
import dataclasses
import functools
import gc
import logging
import pickle
import random
import sys
import threading
import types
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import assert_right, normal
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_flatten

import matweld
from matweld import DefinitionError, InputError, MatmulParams, ScheduleError
from matweld.frontends.torch import capture, untraceable
from matweld.fusion import ir

M, N, K = 24, 32, 16
aten = torch.ops.aten


@pytest.fixture
def traces(monkeypatch):
    made, original = [], capture.capture
    monkeypatch.setattr(capture, "capture", lambda *args: made.append(None) or original(*args))
    return made


@pytest.fixture
def graphs(monkeypatch):
    """Puts `Graph.evaluate` in the place of the back end, and lists the graphs that it was given."""
    made = []

    class Evaluator:
        def __init__(self, graph_for, request, static, origin=None):
            self.graph_for, self.static, self.graphs = graph_for, static, {}

        def program(self, inputs):
            key = *((x.shape, x.stride()) for x in inputs if torch.is_tensor(x)), *(inputs[i] for i in self.static)
            if key not in self.graphs:
                made.append(self.graphs.setdefault(key, self.graph_for(inputs)))
            return types.SimpleNamespace(
                _run=torch.autocast("cpu", enabled=False)(self.graphs[key].evaluate), _target=None
            )

    monkeypatch.setattr("matweld.frontends.torch.launcher.Compiler", Evaluator)
    return made


def left_to_pytorch(graph):
    return [node.label for node in graph.ops() if isinstance(node, ir.Foreign)]


def tensors(*shapes, dtype=torch.float32, device="cpu"):
    return [normal(device, *shape, dtype=dtype, scale=0.5) for shape in shapes]


def operands(m=M, **options):
    return tensors((m, K), (K, N), (N,), **options)


def same(fused, *args, **kwargs):
    """The structure, values, dtypes and strides are eager's."""
    results, structure = tree_flatten(fused(*args, **kwargs))
    expected, eager_structure = tree_flatten(fused.__wrapped__(*args, **kwargs))
    assert structure == eager_structure
    for result, eager in zip(results, expected, strict=True):
        if not torch.is_tensor(eager):
            assert result == eager and type(result) is type(eager)
            continue
        close = 4 * torch.finfo(eager.dtype).eps + 1e-5 if eager.is_floating_point() else 0
        torch.testing.assert_close(result, eager, rtol=close, atol=close, equal_nan=True)
        assert all(a == b for a, b, n in zip(result.stride(), eager.stride(), eager.shape, strict=True) if n > 1)


# What each op means

# Functions of x [M, K], w [K, N] and b [N], of which the IR holds every op.
CONVERTED = {
    "linear": lambda x, w, b: (F.linear(x, w.T, b), F.linear(x.view(2, -1, K), w.T), F.linear(x[0], w.T, b)),
    "products": lambda x, w, b: (x.mm(w), w.mv(b), b.dot(b), x[0] @ w, torch.einsum("mk,kn->nm", x, w), x @ x.T),
    "batches": lambda x, w, b: (x.view(2, 1, -1, K) @ w.view(4, K, -1), x.view(2, -1, K).bmm(w.expand(2, K, N))),
    "long spelling": lambda x, w, b: (x[:, None] * w.T).sum(-1),
    "alpha and beta": lambda x, w, b: (
        torch.addmm(b, x, w, alpha=0.5, beta=0.25).relu(),
        torch.addmm(b * torch.nan, x, w, beta=0),
        torch.baddbmm(b, x[None], w[None], alpha=-2, beta=3),
        torch.addmv(x[0], w, b, alpha=2),
    ),
    "arithmetic": lambda x, w, b: ((p := x @ w) / 3 - b, 1 - p, 2 / p, p.add(b, alpha=3), -p * b, p**2, p**3, 2**p),
    "more arithmetic": lambda x, w, b: ((p := x @ w).addcmul(p, b, value=2), p.lerp(b, 0.7), p.lerp(b, p), p.square()),
    "activations": lambda x, w, b: [
        f(x @ w * 4)
        for f in (
            *(F.relu, F.relu6, F.gelu, F.silu, F.mish, F.hardswish, F.hardsigmoid, F.hardtanh, F.leaky_relu, F.elu),
            *(F.selu, F.celu, F.softplus, F.softsign, F.logsigmoid, F.tanhshrink, F.glu, torch.tanh, torch.sigmoid),
        )
    ],
    "options": lambda x, w, b: (
        F.gelu(p := x @ w, approximate="tanh"),
        F.softplus(p, 2, 1),
        F.threshold(p, 0.1, 3),
        F.prelu(p, b),
        F.dropout(p, 0.5, training=False),
    ),
    "gradients": lambda x, w, b: (
        aten.gelu_backward(p := x @ w, p + b),
        aten.gelu_backward(p, p + b, approximate="tanh"),
        aten.silu_backward(p, b),
        aten.sigmoid_backward(p, b),
        aten.tanh_backward(p, b),
        aten.threshold_backward(p, b, 0),
        aten.leaky_relu_backward(p, b, 0.1, False),
        aten.softplus_backward(p, b, 2, 1),
    ),
    "more gradients": lambda x, w, b: (
        aten.mish_backward(p := x @ w, y := b * 8),
        aten.hardswish_backward(p, y),
        aten.hardsigmoid_backward(p, y),
        aten.hardtanh_backward(p, y, -1, 2),
        aten.elu_backward(p, 1.5, 2, 0.5, False, y),
        aten.elu_backward(p, 1.5, 2, 0.5, True, y),
    ),
    "choices": lambda x, w, b: (
        torch.where((p := x @ w) > b, p, 0.0),
        p.masked_fill((b < 0) | ~(p >= 0.5), -torch.inf),
        torch.where(p == 0, torch.ones_like(p), b),
        (p <= 0) ^ (b != 0),
        p * (p > 0),
    ),
    "clamps": lambda x, w, b: ((p := x @ w).clamp(-0.5, 1), p.clamp(min=b), p.clamp(max=0), p.maximum(b), p.clip(1, 0)),
    "reductions": lambda x, w, b: ((p := x @ w).sum(), p.sum(0), p.mean(-1, True), p.amax(1), p.min(), p.max(0).values),
    "norms": lambda x, w, b: ((x @ w).norm(dim=1), F.normalize(x @ w), (x @ w).norm(p=1), F.rms_norm(x, [K]) @ w),
    "dtypes": lambda x, w, b: ((p := x @ w).float(), p.half() * 2, p.bool(), p.sum(1, dtype=torch.float32), p.int()),
    "column-major": lambda x, w, b: ((x @ w).T.contiguous().T, (x @ w).T * 2, (x @ w + b).T, (x @ w).T.contiguous()),
    "views": lambda x, w, b: ((p := x @ w).view(-1, 2, 4).transpose(0, 1), p.T.flatten(), p[None].squeeze(0) + p[3]),
    "chunks": lambda x, w, b: (
        [x @ part for part in w.chunk(2, 1)],
        [part * 2 for part in (x @ w).split([8, 24], -1)],
        (x @ w)[1:, ::2] + 1,
    ),
    "in place": lambda x, w, b: (F.relu((x @ w).add_(b).mul_(2), inplace=True), (x @ w).T.clamp_(min=0)),
    "sizes": lambda x, w, b: (x @ w * x.shape[-1] ** -0.5 / x.size(0), x.shape[0] * 2, (x @ w).numel()),
}


@pytest.mark.parametrize("name", CONVERTED)
def test_ops_keep_their_meaning(graphs, name):
    same(matweld.fuse(CONVERTED[name]), *operands())
    assert left_to_pytorch(*graphs) == []


@pytest.mark.parametrize("name", ["alpha and beta", "choices", "dtypes", "reductions"])
def test_ops_keep_their_meaning_in_16_bits(graphs, name):
    x, w, b = (t.mul(4).round().div(4) for t in operands(dtype=torch.bfloat16))  # so that products are exact
    same(matweld.fuse(CONVERTED[name]), x, w, b)


def write_through_a_view(x, w, b):
    p = x @ w
    p[:, :4] = 0
    p[1] += b
    return p


@pytest.mark.parametrize(
    ("function", "left"),
    [
        (lambda x, w, b: (x @ w).softmax(-1) @ w.T, "_softmax"),
        (lambda x, w, b: F.group_norm(x @ w, 2, b) + 1, "native_group_norm"),
        (lambda x, w, b: (x @ w).topk(2), "topk"),
        (lambda x, w, b: torch.cat([x @ w, w], 0)[torch.arange(x.shape[0]) // 2], "cat"),
        (lambda x, w, b: x @ w + torch.tensor([1.0, 2.0]).repeat(N // 2), "repeat"),
        (write_through_a_view, "slice_scatter"),
    ],
)
def test_other_ops_are_left_to_pytorch(graphs, function, left):
    fused = matweld.fuse(function)
    same(fused, *operands())
    same(fused, *operands(7))
    assert left in left_to_pytorch(graphs[0])


def test_random_ops_draw_anew_on_each_call(graphs):
    fused, (x, w, _) = matweld.fuse(lambda x, w: F.dropout(x @ w, 0.5)), operands()
    first, second = fused(x, w), fused(x, w)
    assert not torch.equal(first, second)
    torch.testing.assert_close(first, (x @ w * 2).where(first != 0, 0))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: (p := x @ w, p.clone(), x, x.clone(), x.clone()),
        lambda x, w: ((p := x @ w).clone(), p, p.T, p[1:]),
        lambda x, w: (x.T, x.T.clone(), x.T.contiguous().T, x.contiguous(), x.clone().view(-1), x[1:].clone()),
        lambda x, w: (x.clone(memory_format=torch.contiguous_format), x.to(x.dtype, copy=True), x.float()),
        lambda x, w: (x.expand(2, -1, -1).clone(), x.clone().diagonal(), x.diagonal().clone(), x.T.reshape(-1)),
        lambda x, w: (torch.empty_like(x).copy_(x), x.clone().detach(), x.clone().unbind()[0]),
        lambda x, w: (mask := x @ w > 0, mask.clone(), steps := x.int(), steps.T.clone()),
        lambda x, w: (s := (x @ w).softmax(1), s.clone(), total := s.sum(), total.clone(), s.max(0)[1].clone()),
    ],
)
def test_outputs_share_memory_only_where_eager_s_do(graphs, function):
    def owners(function):
        every = x, w, *function(x, w)
        addresses = [y.untyped_storage().data_ptr() for y in every]
        return list(map(addresses.index, addresses))

    fused, (x, w, _) = matweld.fuse(function), operands()
    torch.testing.assert_close(fused(x, w), function(x, w))
    assert owners(fused) == owners(function)


# Calls


@dataclasses.dataclass
class Pair:
    y: torch.Tensor
    scale: float


def test_keywords_defaults_and_nested_values(graphs):
    @matweld.fuse
    def function(x, weights, *, bias=None, pair=None, act="relu"):
        y = getattr(F, act)(F.linear(x, weights["w"][0].T, bias))
        return {"y": y, "rest": [None, act, pair and pair.y * pair.scale]}

    x, w, b = operands()
    same(function, x, {"w": [w]})
    same(function, weights={"w": [w]}, x=x, bias=b, act="gelu", pair=Pair(b, 0.5))


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.scale = nn.Linear(K, N), 0.5
        self.register_buffer("shift", torch.randn(N))

    def forward(self, x):
        return self.linear(x) * self.scale + (0 if self.training else self.shift)

    fused = matweld.fuse(forward)


@torch.no_grad()
def test_a_method_serves_each_instance_from_one_trace(graphs, traces):
    x = operands()[0]
    for layer in (first := Layer(), Layer(), copy.deepcopy(first), pickle.loads(pickle.dumps(first))):
        torch.testing.assert_close(layer.fused(x), layer(x))
    assert len(traces) == 1
    same(matweld.fuse(first.forward), x)


@torch.no_grad()
def test_a_fused_module_takes_the_place_of_its_module(graphs):
    model, x = nn.Sequential(Layer(), nn.ReLU()), operands()[0]
    plain = copy.deepcopy(model)
    model[0] = fused = matweld.fuse(model[0])
    assert isinstance(fused, matweld.Fused) and fused.double() is fused and fused.linear.weight.dtype is torch.double
    assert model.state_dict().keys() == plain.state_dict().keys() and len([*model.parameters()]) == 2
    model.float().load_state_dict(plain.eval().state_dict())
    fused.scale = plain[0].scale = 3.0
    torch.testing.assert_close(model.eval()(x), plain(x))
    assert len(graphs) == 1 and not fused.training
    for twin in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert type(twin[0]) is type(fused) and twin[0].linear is not fused.linear
    torch.testing.assert_close(torch.compile(model, backend="eager", fullgraph=True)(x), plain(x))


def test_the_forward_of_a_fused_module_skips_hooks_and_may_be_patched(graphs):
    layer, x = Layer(), operands()[0]
    fused, plain = matweld.fuse(layer), layer(x)
    layer.register_forward_hook(lambda module, args, y: y * 2)
    torch.testing.assert_close((fused.forward(x), fused.forward(x)), (plain, plain))
    assert len(graphs) == 1
    old = fused.forward
    fused.forward = lambda x: old(x) + 1
    torch.testing.assert_close((fused(x), layer(x), fused.forward(x)), (2 * plain + 2, 2 * plain + 2, plain + 1))


def test_a_fused_module_may_be_parametrized_and_exported(graphs):
    layer, x = Layer(), operands()[0]
    fused = nn.utils.parametrizations.weight_norm(matweld.fuse(layer.linear))
    assert nn.utils.parametrize.is_parametrized(layer.linear) and isinstance(fused, matweld.Fused)
    torch.testing.assert_close(fused(x), layer.linear(x))
    torch.testing.assert_close(torch.export.export(matweld.fuse(layer), (x,)).module()(x), layer(x))


def test_one_fused_function_calls_another(graphs):
    inner = matweld.fuse(functools.partial(F.gelu, approximate="tanh"))
    same(matweld.fuse(lambda x, w, b: inner(x @ w) + b), *operands())
    same(matweld.fuse(torch.matmul), *operands()[:2])


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace.*:DeprecationWarning")
def test_other_tracers_see_the_plain_function(graphs):
    fused, (x, w, _) = matweld.fuse(lambda x, w: x @ w), operands()
    fused(x, w)
    outer = lambda x, w: fused(x, w) + 1  # noqa: E731
    compiled = torch.compile(outer, backend="eager", fullgraph=True)
    for traced in (compiled, make_fx(outer)(x, w), torch.jit.trace(outer, (x, w), check_trace=False)):
        torch.testing.assert_close(traced(x * 2, w), x * 2 @ w + 1)


def test_a_cpu_tensor_of_rank_0_beside_a_device_s_is_a_scalar(graphs):
    x, w, _ = operands(device="meta")
    assert matweld.fuse(lambda x, w, s: x @ w * s)(x, w, torch.tensor(2.0)).is_meta
    assert graphs[0].inputs[-1].is_scalar and left_to_pytorch(graphs[0]) == []


def test_a_call_from_another_thread(graphs):
    fused, (x, w, _), results = matweld.fuse(lambda x, w: x @ w), operands(), []
    threads = [threading.Thread(target=lambda: results.append(fused(x, w))) for _ in range(2)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    torch.testing.assert_close(results, [x @ w] * 2)


@torch.no_grad()
def test_a_trace_keeps_no_tensor_alive(graphs):
    layer, x = Layer(), operands()[0]
    layer.fused(x)
    references = [weakref.ref(value) for value in (layer, layer.linear.weight, x)]
    del layer, x
    gc.collect()
    assert [reference() for reference in references] == [None] * 3


# What traces again, and what does not


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w, b: F.gelu(F.linear(x, w.T, b)),
        lambda x, w, b: (x[None].expand(2, -1, -1) @ w).mean(1) / x.shape[0] + b,
        lambda x, w, b: torch.mul(*(x @ w).chunk(2, -1)).reshape(x.shape[0], 2, N // 4),
    ],
)
def test_a_new_m_does_not_trace_again(graphs, traces, function):
    fused = matweld.fuse(function)
    for m in (K, N, 2, 3, 1000, *range(40, 50)):
        same(fused, *operands(m))
    assert len(traces) == 1
    for m in (1, 0, 1, 5, 0):  # PyTorch broadcasts and squeezes these by other rules
        same(fused, *operands(m))
    assert len(traces) == 3


@pytest.mark.parametrize(
    "function",
    [
        lambda p, n, other: p.relu() if p.shape[0] > 8 else -p,
        lambda p, n, other: p * (1 / (p.shape[0] - 4)) if p.shape[0] != 4 else p,
        lambda p, n, other: p.relu() if p.shape[0] > n else -p,
        lambda p, n, other: p.relu() if p.shape[0] > other.shape[0] else -p,
        lambda p, n, other: "many" if p.shape[0] > 8 else "few",
    ],
)
def test_a_branch_on_a_size(graphs, function):
    fused = matweld.fuse(lambda x, w, n, other: function(x @ w, n, other))
    for m, n in ((12, 8), (12, 8), (12, 20), (4, 8), (4, 2), (12, 8), (4, 8), (13, 8)):
        same(fused, *operands(m)[:2], n, torch.ones(n))


def test_a_new_m_does_not_repeat_python_s_random_draws(graphs):
    fused = matweld.fuse(lambda x, w: x @ w * random.uniform(1, 2))
    fused(*operands()[:2])
    x, w, _ = operands(7)
    results = [random.seed(0) or function(x, w) for function in (fused, fused.__wrapped__)]
    torch.testing.assert_close(*results)


def test_a_fused_function_within_a_custom_op_checks_its_own_guards(graphs):
    inner = matweld.fuse(lambda p: p.relu() if p.shape[0] > 8 else -p)
    op = torch.library.custom_op("matweld_tests::inner", inner, mutates_args=(), schema="(Tensor p) -> Tensor")
    op.register_fake(torch.empty_like)
    fused = matweld.fuse(lambda x, w: op(x @ w))
    for x, w, _ in (operands(12), operands(4)):
        torch.testing.assert_close(fused(x, w), inner.__wrapped__(x @ w))


def test_a_warm_call_runs_little_python(monkeypatch):
    """A count of calls stands in for a time, which a busy machine would blur."""
    fused, (x, w, b), called = matweld.fuse(lambda x, w, b: F.gelu(F.linear(x, w.T, b))), operands(), []
    program = types.SimpleNamespace(_run=list)
    compiler = types.SimpleNamespace(program=lambda _: program)
    monkeypatch.setattr("matweld.frontends.torch.launcher.Compiler", lambda *_, **__: compiler)
    fused(x, w, b)
    sys.setprofile(lambda frame, event, _: event == "call" and called.append(frame.f_code.co_name))
    try:
        fused(x, w, b)
    finally:
        sys.setprofile(None)
    assert called == ["__call__", "is_dynamo_compiling", "_call", "forward", "launch", "<lambda>"]


def with_scalar(x, w, b, s):
    p = torch.addmm(b, x, w, alpha=s, beta=10 - s)
    chosen = torch.where(p > s, p / s, s), p.masked_fill(b > 0, s), p.clamp(-s, s), p.clamp(min=s)
    power = (p.abs() + 1) ** (s + 0.125)  # PyTorch 2.11 traces the exponents 0.5, 1 and 2 apart
    return p * s + 2 * s, p.add(b, alpha=s), F.leaky_relu(p, s), power, p.lerp(b, s), *chosen


@pytest.mark.parametrize("values", [(0.5, 0.25, 2.0, 1.0, 0.0, -3.0), (2, 3, 7, -4)])
def test_a_new_number_neither_traces_nor_compiles_again(graphs, traces, values):
    fused, inputs = matweld.fuse(with_scalar), operands()
    for value in values:
        same(fused, *inputs, value)
    assert (len(traces), len(graphs)) == (1, 1)


def test_a_beta_of_zero_at_run_time_drops_nan(graphs):
    fused, (x, w, b) = matweld.fuse(lambda c, x, w, beta: torch.addmm(c, x, w, beta=beta)), operands()
    assert [fused(b * torch.nan, x, w, beta).isnan().any() for beta in (0.5, 0.0, 1.0)] == [True, False, True]


@pytest.mark.parametrize(
    ("function", "values"),
    [
        (lambda p, s: p * s, (0.0, -0.0, torch.inf, torch.nan, 1, True, 0, 2**40, torch.tensor(3.0))),
        (lambda p, s: 1 / (p.abs() * s), (0.0, -0.0)),
        (lambda p, s: p.abs() ** s, (3.0, 2.0, 0.5, 1.0, 0.0, 1.5)),
        (lambda p, s: p.relu() if s > 1 else p * s, (0.5, 2.0, 0.75)),
        (lambda p, s: p[:, :s].sum(1) * s, (4, 5, 1, 99, -1)),
        (lambda p, s: p.sum(s), (0, 1, -1)),
        (lambda p, s: F.softplus(p, s) + F.elu(p, s), (2.0, 3.0)),
        (lambda p, s: p * round(s) + int(s), (1.2, 2.7)),
        (lambda p, s: p + torch.tensor(s) + torch.full((N,), s), (1.5, 2.5)),
        (lambda p, s: p.to(s), (torch.half, torch.float64)),
    ],
)
def test_a_changed_argument(graphs, function, values):
    fused, (x, w, _) = matweld.fuse(lambda x, w, s: function(x @ w, s)), operands()
    for value in values:
        same(fused, x, w, value)


SCRIPT = """
scale, shift, act, config = 0.5, torch.ones(32), torch.relu, {"terms": [1]}
def helper(p):
    return p
def function(x, w):
    return helper(act(x @ w * scale + shift)) + sum(config["terms"])
"""


def test_a_changed_global(graphs):
    names, (x, w, _) = {"torch": torch}, operands()
    exec(SCRIPT, names)
    fused = matweld.fuse(names["function"])
    for change in (
        *("pass", "scale = 3.0", "scale = 2", "shift.mul_(2)", "shift = torch.randn(32)", "shift = 1.5"),
        *("act = torch.tanh", "config['terms'].append(4)", "helper = lambda p: -p"),
        "helper.__code__ = (lambda p: p * p).__code__",
    ):
        exec(change, names)
        same(fused, x, w)


def test_a_changed_closure(graphs):
    x, w, b = operands()
    scale = 0.5
    fused = matweld.fuse(lambda x: x @ w * scale + b)
    same(fused, x)
    scale, b = 2.0, b + 1
    same(fused, x)
    w.data = torch.randn(N, K).T
    same(fused, x)


@torch.no_grad()
def test_a_changed_module(graphs):
    layer, x = Layer(), operands()[0]
    fused = matweld.fuse(layer)
    for change in (
        lambda: None,
        lambda: layer.linear.weight.mul_(2),
        lambda: setattr(layer.linear, "weight", nn.Parameter(torch.randn(N, K))),
        lambda: setattr(layer.linear, "bias", None),
        lambda: setattr(layer, "scale", 3.0),
        layer.eval,
        lambda: layer.load_state_dict(Layer().state_dict(), strict=False, assign=True),
        lambda: layer.linear.register_forward_hook(lambda module, args, y: y.relu()),
        lambda: layer.register_forward_pre_hook(lambda module, args: args[0] * 2),
        lambda: setattr(layer, "linear", nn.Sequential(nn.Linear(K, N), nn.Tanh())),
    ):
        change()
        same(fused, x)


def test_one_tensor_as_two_arguments_and_then_two(graphs):
    fused, (a, b) = matweld.fuse(lambda a, b: a @ b.T + a), tensors((K, K), (K, K))
    for pair in ((a, a), (a, b), (b.T, a), (a.half(), b.half())):
        same(fused, *pair)


def test_autocast(graphs):
    @matweld.fuse
    def function(x, w, b):
        with torch.autocast("cpu", enabled=False):
            exact = x @ w
        return F.linear(x, w.T, b), x @ w, exact

    inputs = operands()
    for options in ({"enabled": False}, {"dtype": torch.bfloat16}, {"dtype": torch.float16}, {"enabled": False}):
        with torch.autocast("cpu", **options):
            same(function, *inputs)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_autocast_reaches_into_composite_ops(graphs, mode):
    @matweld.fuse
    def function(x, w):
        return torch.einsum("mk,kn->mn", x.bfloat16(), w), torch.linalg.matmul(x, w), torch.inner(x, w.T)

    with mode(), torch.autocast("cpu"):
        same(function, *operands()[:2])


def test_a_patched_forward_and_a_hook_on_all_modules(graphs, monkeypatch):
    fused, x, forward = matweld.fuse(nn.Sequential(nn.Linear(K, N), nn.ReLU())), operands()[0], nn.Linear.forward
    with torch.no_grad():
        same(fused, x)
        monkeypatch.setattr(nn.Linear, "forward", lambda self, x: forward(self, x) * 2)
        same(fused, x)
        with nn.modules.module.register_module_forward_hook(lambda module, args, y: y * 2):
            same(fused, x)
        same(fused, x)


def test_a_trace_goes_with_an_object_that_it_knows_by_address(graphs):
    """Another object could take that address."""
    fused = matweld.fuse(lambda x, w, options: x @ w * options.__name__.count("o"))
    same(fused, *operands()[:2], types.ModuleType("options"))
    gc.collect()
    assert not fused._traces


def test_a_numpy_array(graphs):
    fused = matweld.fuse(lambda x, w, scales: x @ w * scales[0])
    for scale in (2.0, 3.0):
        same(fused, *operands()[:2], np.array([scale, 1.0]))


def test_tf32(graphs, monkeypatch):
    """Each program is compiled under the setting that holds when it runs, and is told what was asked for."""
    evaluator, seen, inputs = matweld.frontends.torch.launcher.Compiler, [], operands()[:2]

    def compiler(graph_for, request, static, **_):
        program = evaluator(graph_for, request, static).program
        compiled_under = request.tf32, torch.backends.cuda.matmul.allow_tf32
        return types.SimpleNamespace(program=lambda inputs: seen.append(compiled_under) or program(inputs))

    monkeypatch.setattr("matweld.frontends.torch.launcher.Compiler", compiler)
    for tf32 in (None, True, False):
        fused = matweld.fuse(tf32=tf32)(torch.matmul)
        for allowed in (False, True, False):
            torch.backends.cuda.matmul.allow_tf32 = allowed
            try:
                fused(*inputs)
            finally:
                torch.backends.cuda.matmul.allow_tf32 = False
            assert seen[-1] == (tf32, allowed)
    fused.compile(inputs, tf32=True)
    assert seen[-1] == (True, False)


def test_the_default_dtype(graphs):
    fused, (x, w, _) = matweld.fuse(lambda x, w: x @ w + torch.ones(N)), operands(dtype=torch.half)
    same(fused, x, w)
    torch.set_default_dtype(torch.float64)
    try:
        same(fused, x, w)
    finally:
        torch.set_default_dtype(torch.float32)


def test_effects_in_python_happen_on_each_call(graphs):
    seen, (x, w, _) = [], operands()
    fused = matweld.fuse(lambda x, w: seen.append(x @ w))
    fused(x, w), fused(x * 2, w)
    torch.testing.assert_close(seen, [x @ w, x * 2 @ w])


# What is refused


def complain(x, w, b):
    raise ValueError("my own message")


def test_a_result_needs_a_gradient_when_eagers_does(graphs):
    layer, (x, w, _) = Layer(), operands()
    fused = matweld.fuse(lambda x, w: x @ w)
    same(fused, x, w)
    for call in (lambda: layer.fused(x), lambda: fused(x, nn.Parameter(w)), lambda: fused(x, nn.Parameter(w) * 2)):
        assert call().requires_grad
        for mode in (torch.no_grad, torch.inference_mode):
            with mode():
                assert not call().requires_grad
    same(matweld.fuse(lambda x, w: x @ w.detach()), x, nn.Parameter(w))
    same(matweld.fuse(torch.no_grad()(lambda x, w: x @ w)), x, nn.Parameter(w))


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda x, w, b: b.expand(2, -1).relu_(), DefinitionError, "relu_ writes through a view"),
        (lambda x, w, b: x.t_(), DefinitionError, "t_"),
        (lambda x, w, b: x @ w * b.sum().item(), DefinitionError, "item"),
        (lambda x, w, b: x @ w if b.sum() > 0 else b, DefinitionError, "(?s)branching.*test_fuse.py"),
        (lambda x, w, b: b[b > 0], DefinitionError, "data|[Dd]ynamic shape"),
        (lambda x, w, b: (torch._assert_async(b.isfinite().all(), "my check"), x @ w)[1], DefinitionError, "my check"),
        (lambda x, w, b: print(x @ w), DefinitionError, "print"),
        (lambda x, w, b: (x @ w).as_strided((2,), (1,)), DefinitionError, "as_strided"),
        (lambda x, w, b: (torch.set_float32_matmul_precision("high"), x @ w), DefinitionError, "matmul_precision"),
        (lambda x, w, b: (torch.set_grad_enabled(False), x @ w)[1], DefinitionError, "set_grad_enabled"),
        (lambda x, w, b: (x @ w).cfloat(), InputError, "complex64"),
        (lambda x, w, b: w @ x, InputError, "PyTorch rejects"),
        (lambda x, w, b: x.half() @ w, InputError, "float16"),
        (lambda x, w: x @ w, InputError, "argument"),
        (complain, InputError, "my own message"),
    ],
)
def test_a_refusal_names_its_cause_and_changes_nothing(graphs, function, error, message):
    inputs = operands()
    before = copy.deepcopy(inputs)
    with pytest.raises(error, match=message):
        matweld.fuse(function)(*inputs)
    assert all(map(torch.equal, inputs, before)) and torch.is_grad_enabled()
    assert torch.get_float32_matmul_precision() == "highest"


def test_a_mismatch_of_shapes_is_one_error_and_no_log(graphs, monkeypatch):
    logged, (x, w, _) = [], operands()
    monkeypatch.setattr(logging.getLogger("torch._subclasses.fake_tensor"), "callHandlers", logged.append)
    with pytest.raises(InputError, match=rf"shapes are \[{K}, {N}\], \[{M}, {K}\]"):
        matweld.fuse(lambda x, w: x @ w)(w, x)
    assert logged == []


def test_a_long_loop_is_stopped_at_the_limit(monkeypatch):
    def function(x):
        for _ in range(10**6):
            x = x + 1
        return x

    monkeypatch.setattr(untraceable, "MAX_OPS", 50)
    with pytest.raises(DefinitionError, match="at most 50 ops"):
        matweld.fuse(function)(torch.ones(4))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: matweld.fuse(nn.Linear), "instance of nn.Module"),
        (lambda: matweld.fuse(tf32="yes"), "tf32 must be"),
        (lambda: matweld.fuse(params={"stages": 2}), "MatmulParams"),
        (lambda: matweld.fuse(torch.relu).compile(torch.ones(4)), "must be a list"),
        (lambda: matweld.fuse(torch.add).compile(torch.ones(4), torch.ones(4)), "must be one list"),
        (lambda: matweld.fuse(lambda x: x.ndim).compile([torch.ones(4)]), "nothing to compile"),
    ],
)
def test_a_mistake_gets_a_clear_error(mistake, message):
    with pytest.raises(matweld.MatweldError, match=message):
        mistake()


# With kernels


def test_a_traced_function_is_one_kernel(device):
    @matweld.fuse(strict=True)
    def function(x, w, b, alpha):
        p = torch.addmm(b, x, w, alpha=alpha, beta=0.5)
        return F.gelu(p, approximate="tanh"), p.float()

    for m, alpha in ((M, 0.5), (M + 1, -2.0)):
        inputs = operands(m, dtype=torch.bfloat16, device=device)
        y, p = function(*inputs, alpha)
        x, w, b = (t.double() for t in inputs)
        assert_right(y, F.gelu(x @ w * alpha + b / 2, approximate="tanh"), K)
        assert_right(p, x @ w * alpha + b / 2, K)
        assert len(function.compile([*inputs, alpha]).kernels) == 1


def test_compile_needs_no_data():
    fused = matweld.fuse(lambda x, w, b: (x @ w + b).softmax(-1), params=MatmulParams(stages=3))
    inputs = operands(dtype=torch.half)
    program = fused.compile([x.to("meta") for x in inputs])
    assert program.kernels[0].params.stages == 3 and "wgmma" in program.kernels[0].cuda
    assert len(program.unfused) == 1 and "softmax" in program.unfused[0] and "softmax" in program.explain()
    for outputs in (program(*inputs), program.simulate(*inputs)):
        torch.testing.assert_close(outputs, [fused.__wrapped__(*inputs)], rtol=4e-3, atol=1e-4)
    with pytest.raises(ScheduleError, match="softmax"):
        fused.compile(inputs, strict=True)
