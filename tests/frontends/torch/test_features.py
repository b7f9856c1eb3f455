"""Fused functions and modules among PyTorch's other features: modes, hooks, checkpoints, copies and random numbers."""

import copy
import functools
import gc
import itertools
import os
import pickle
import warnings

import pytest
import torch
import torch.nn.functional as F
from helpers import normal
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import matweld
from matweld import fuse
from matweld.frontends.aten import versions
from matweld.frontends.torch import capture, fused
from matweld.program import Program


@pytest.fixture
def runs(monkeypatch):
    """One entry for each program that runs."""
    seen, run = [], Program._run

    def counting(self, inputs):
        if not torch._C._len_torch_dispatch_stack():  # under a mode it calls itself again without it
            seen.append(None)
        return run(self, inputs)

    monkeypatch.setattr(Program, "_run", counting)
    return seen


def leaves(device, *shapes):
    return [normal(device, *shape, scale=0.5).requires_grad_() for shape in shapes]


def mlp(device="cpu"):
    return nn.Sequential(nn.Linear(16, 24), nn.GELU(), nn.Linear(24, 16)).to(device, torch.bfloat16)


def assert_near(ours, eager):
    for a, b in zip(ours, eager, strict=True):
        assert (a.dtype, a.shape) == (b.dtype, b.shape) and (a - b).float().norm() <= 0.03 * b.float().norm()


def product(x, w):
    return x @ w


# Drawn mixtures


def selective(policy):
    def choose(ctx, op, *args, **kwargs):
        return policy if op is torch.ops.aten.addmm.default else CheckpointPolicy.PREFER_SAVE

    contexts = functools.partial(create_selective_checkpoint_contexts, choose)
    return lambda call: functools.partial(checkpoint, call, use_reentrant=False, context_fn=contexts)


def within(context):
    def wrap(call):
        def run(x):
            with context():
                return call(x)

        return run

    return wrap


AROUND = {
    "nothing": lambda call: call,
    "checkpoint": lambda call: functools.partial(checkpoint, call, use_reentrant=False),
    "reentrant checkpoint": lambda call: functools.partial(checkpoint, call, use_reentrant=True),
    "products saved": selective(CheckpointPolicy.MUST_SAVE),
    "products recomputed": selective(CheckpointPolicy.MUST_RECOMPUTE),
    "flop counter": within(lambda: FlopCounterMode(display=False)),
    "autocast": within(lambda: torch.autocast("cpu", torch.half)),
    "saved on the CPU": within(torch.autograd.graph.save_on_cpu),
}
HOOKS = {
    "forward": lambda module: module.register_forward_hook(lambda _, args, y: y * 2),
    "forward pre": lambda module: module.register_forward_pre_hook(lambda _, args: args[0] + 1),
    "backward": lambda module: module.register_full_backward_hook(lambda _, ins, outs: (ins[0] * 3,)),
    "backward pre": lambda module: module.register_full_backward_pre_hook(lambda _, outs: (outs[0] * -1,)),
}
COPIES = {"none": lambda x: x, "deep": copy.deepcopy, "pickled": lambda x: pickle.loads(pickle.dumps(x))}


@pytest.mark.filterwarnings("ignore:a hook on a module")
@pytest.mark.parametrize("around", AROUND)
@settings(max_examples=2, phases=[Phase.generate])
@given(st.sampled_from([*COPIES]), st.lists(st.tuples(st.sampled_from([*HOOKS]), st.booleans()), max_size=3))
@pytest.mark.thinned
def test_a_fused_module_learns_as_its_original_does(around, copied, hooks):
    plain, (x,) = mlp(), leaves("cpu", (8, 16))

    def results(module):
        for name, is_inside in hooks:
            HOOKS[name](next(module.children()) if is_inside else module)
        x.grad = None
        y = AROUND[around](module)(x)
        y.sum().backward()
        return y, x.grad, *(p.grad for p in module.parameters())

    assert_near(results(COPIES[copied](fuse(copy.deepcopy(plain)))), results(plain))


# Dispatch modes


@pytest.mark.parametrize("is_warm", [False, True])
def test_a_dispatch_mode_sees_eagers_ops(device, is_warm):
    model, (x,) = mlp(device), leaves(device, (8, 16))
    fused = fuse(model)
    if is_warm:
        fused(x).sum().backward()

    def counts(module):
        with FlopCounterMode(display=False) as counter:
            module(x).sum().backward()
        return counter.get_total_flops()

    assert counts(fused) == counts(model) == 6 * 2 * 8 * 16 * 24
    y = fused(x)
    with FlopCounterMode(display=False) as counter:
        y.sum().backward()
    assert counter.get_total_flops() == 4 * 2 * 8 * 16 * 24


class Watcher(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.seen.append(op)
        return op(*args, **kwargs or {})


def test_a_dispatch_mode_meets_no_op_of_a_compile_or_of_the_simulator(device):
    inputs = [normal(device, 8, 16), normal(device, 16, 8)]
    with matweld.FusionDefinition() as fd:
        fd.add_output(fd.ops.matmul(*map(fd.from_pytorch, inputs)))
    with Watcher() as watcher:
        fuse(product).compile(inputs)
        results = fd.execute(inputs) + fd.execute(inputs)
    assert watcher.seen == []
    assert_near(results, [product(*inputs)] * 2)


@pytest.mark.parametrize(("learns", "writes"), [(False, False), (False, True), (True, False)])
def test_a_node_knows_the_users_line(learns, writes):
    def function(x, w):
        y = nn.functional.linear(x, w)
        return F.silu(y, inplace=writes)

    program = fuse(function).compile([normal("meta", 8, 16), normal("meta", 8, 16).requires_grad_(learns)])
    line = f"test_features.py:{function.__code__.co_firstlineno + 1}: y = nn.functional.linear(x, w)"
    for graph in (x._graph for x in (program, program.backward) if x):
        assert {node.source_line for node in graph.ops() if node.is_product} == {line}
        assert any("F.silu" in node.source_line for node in graph.ops())


# Other tracers and forward gradients


class WithFusedForward(nn.Linear):
    @fuse
    def forward(self, x):
        return F.linear(x, self.weight).relu()


def test_fx_traces_the_original():
    x, method = normal("cpu", 8, 16), WithFusedForward(16, 16).bfloat16()
    graph = torch.fx.symbolic_trace(nn.Sequential(fuse(plain := mlp()), method))
    assert torch.equal(graph(x), F.linear(plain(x), method.weight).relu())
    assert torch.equal(torch.fx.symbolic_trace(method)(x), F.linear(x, method.weight).relu())
    assert "a @ b" in torch.fx.symbolic_trace(lambda a, b: fast_product(a, b)).code
    with pytest.raises(matweld.DefinitionError, match="trace its __wrapped__"):
        torch.fx.symbolic_trace(fuse(plain))


def test_no_forward_gradient_is_lost():
    x, w = leaves("cpu", (8, 16), (16, 8))
    with pytest.raises(matweld.DefinitionError, match="cannot make a dual tensor"):
        fuse(lambda x, w: torch.func.jvp(lambda x: x @ w, (x,), (x,))[1])(x, w)
    y = fuse(product)(x, w)
    with forward_ad.dual_level():
        with pytest.raises(matweld.DefinitionError, match="cannot make a dual tensor"):
            fuse(lambda x, w: forward_ad.make_dual(x, x) @ w)(x, w)
        with pytest.raises(matweld.InputError, match="needs a forward gradient"):
            y.backward(forward_ad.make_dual(y.detach(), y.detach()))


# Hooks


def test_a_modules_own_hooks_run_in_python_around_its_kernels(device, runs):
    model, (x,), seen = mlp(device), leaves(device, (8, 16)), []
    fused = fuse(model, strict=True)
    fused.register_forward_hook(lambda module, args, y: seen.append((module, y.sum().item())))
    fused.register_full_backward_hook(lambda module, ins, outs: seen.append((module, ins[0])))
    fused(x).sum().backward()
    assert len(runs) == 2 and [module is model for module, _ in seen] == [True, True]
    assert torch.equal(seen[1][1], x.grad)


def test_an_activation_that_a_hook_keeps_has_its_gradient(device, runs):
    model, (x,), kept = mlp(device), leaves(device, (8, 16)), []
    model[1].register_forward_hook(lambda module, args, y: kept.append(y))
    for module in (fuse(model), model):
        y = module(x)
        kept[-1].retain_grad()
        y.sum().backward()
    assert runs
    assert_near([kept[0].grad], [kept[1].grad])


def test_a_backward_hook_further_inside_sends_the_call_to_pytorch_while_it_is_there(runs):
    model, (x,), seen = mlp(), leaves("cpu", (8, 16)), []
    fused = fuse(model)
    with model[0].register_full_backward_hook(lambda *_: seen.append(None)):
        with pytest.warns(UserWarning, match="runs in PyTorch") as caught:
            for _ in range(2):
                fused(x).sum().backward()
        assert (len(seen), len(runs), len(caught)) == (2, 0, 1)
        with pytest.raises(matweld.DefinitionError, match="a hook on a module"):
            fuse(model, strict=True)(x)
    fused(x)
    assert len(runs) == 1


# Python's and PyTorch's state


def absent_key(table):
    try:
        return table["GAIN"]
    except KeyError:
        return "1"


@pytest.mark.parametrize(
    "read", [lambda: os.getenv("GAIN", "1"), lambda: os.environ.get("GAIN", "1"), lambda: absent_key(os.environ)]
)
def test_the_environment_is_read_again(monkeypatch, read):
    fused, x = fuse(lambda x: x * float(read())), torch.ones(4)
    for gain in (None, "2", "3", None):
        monkeypatch.setenv("GAIN", gain) if gain else monkeypatch.delenv("GAIN", raising=False)
        assert fused(x)[0] == float(gain or 1)


@pytest.mark.parametrize("learns", [False, True])
def test_random_numbers_are_drawn_in_eagers_order_whether_used_or_not(device, learns):
    def function(x, w):
        torch.rand(3, device=x.device)
        late = torch.rand_like(x @ w)
        early = torch.rand(8, 8, device=x.device)
        torch.randn_like(x)
        return x @ w * late + early, late, early

    def results(run):
        torch.manual_seed(1)
        y, *draws = run(x, w)
        if learns:
            y.sum().backward()
        return *draws, torch.rand(5, device=device)

    x, w = normal(device, 8, 16), normal(device, 16, 8).requires_grad_(learns)
    assert all(map(torch.equal, results(fuse(function)), results(function)))


def test_a_function_that_warns_does_so_on_each_call():
    def function(x):
        warnings.warn("mind the gap", FutureWarning, stacklevel=2)
        return x * 2

    fused = fuse(function)
    for _ in range(2):
        with pytest.warns(FutureWarning, match="mind the gap"):
            assert fused(torch.ones(4))[0] == 2


def test_a_newer_torch_is_mentioned_once(monkeypatch):
    monkeypatch.setattr(versions, "NEWEST_TESTED", (2, 10))
    versions.warn_if_untested.cache_clear()
    with pytest.warns(UserWarning, match="is tested with torch") as caught:
        for _ in range(2):
            fuse(lambda x: x * 2)(torch.ones(4))
    assert len(caught) == 1


# Gradients that are no dense tensors of the usual size


def test_a_sparse_gradient(device):
    def function(ids, table, w):
        return F.embedding(ids, table, sparse=True) @ w

    ids, (table, w) = torch.arange(8, device=device) % 5, leaves(device, (8, 16), (16, 8))
    ours, eager = (torch.autograd.grad(f(ids, table, w).sum(), table)[0] for f in (fuse(function), function))
    assert ours.is_sparse and eager.is_sparse
    assert_near([ours.to_dense()], [eager.to_dense()])


def test_a_grouped_product_with_no_rows(device):
    inputs, ends = leaves(device, (0, 16), (2, 16, 16)), torch.zeros(2, dtype=torch.int32, device=device)
    y = fuse(lambda x, w: F.grouped_mm(x, w, offs=ends) * 2)(*inputs)
    assert all(map(torch.equal, torch.autograd.grad(y.sum(), inputs), map(torch.zeros_like, inputs)))


@pytest.mark.parametrize(
    "after",
    [lambda y, t: y.float(), lambda y, t: F.rms_norm(y, [24]), lambda y, t: F.cross_entropy(y.float(), t)],
    ids=["cast", "rms_norm", "cross_entropy"],
)
@pytest.mark.parametrize("place", ["cpu", "meta"])
def test_compile_gives_the_backward_program(place, after):
    inputs = [*leaves(place, (8, 16), (24, 16)), torch.zeros(8, dtype=torch.long, device=place)]
    assert len(fuse(lambda x, w, t: after(F.linear(x, w), t)).compile(inputs).backward._gemms) == 2


# Copies and caches

fast_product = fuse(product, strict=True)


class Scaled:
    def plain(self, x):
        return x * 2

    fast = fuse(plain)


def test_a_function_a_method_and_a_program_are_pickled_under_any_name(runs):
    x, w = normal("cpu", 8, 16), normal("cpu", 16, 8)
    function, method, program = pickle.loads(pickle.dumps([fast_product, Scaled().fast, fast_product.compile([x, w])]))
    assert_near([function(x, w), method(x), *program(x, w)], [x @ w, x * 2, x @ w])
    assert len(runs) == 3 and len(program.kernels) == 1


def test_a_copy_of_a_fused_module_is_as_a_copy_of_the_module():
    fused = fuse(mlp())
    fused.owners = [fused]
    shallow, deep = copy.copy(fused), copy.deepcopy(fused)
    shallow.training = False
    assert fused.training and shallow.owners is fused.owners and type(shallow) is type(fused)
    assert deep.owners[0] is deep


def test_a_cycle_longer_than_the_cache_seldom_traces_again(monkeypatch):
    made = []

    def trace(call, *_):
        made.append(key := call["args"][0])
        return capture.Trace(lambda call: call["args"][0] == key, lambda _: False, lambda *_: key, [])

    monkeypatch.setattr(capture, "capture", trace)
    function, count = fuse(repr), fused.MAX_TRACES + 8
    assert [function(key) for key in [*range(count)] * 3] == [*range(count)] * 3
    assert len(function._traces) == fused.MAX_TRACES and len(made) < 1.2 * count


@pytest.mark.parametrize("learns", [False, True])
def test_a_dropped_function_leaves_nothing_behind(learns):
    def count_after(traces):
        for rows in itertools.islice(sizes, traces):
            fuse(product).compile([normal("meta", rows, 16).requires_grad_(learns), normal("meta", 16, 8)])
        gc.collect(), gc.collect()
        kinds = "ShapeEnv", "Trace", "Program", "_DispatchCacheKey", "AllGuards", "QuickGuards"
        return sum(type(x).__name__ in kinds for x in gc.get_objects())

    gc.collect(), gc.freeze()  # only what is made from here on is walked and counted
    sizes = itertools.count(8)
    before, names = count_after(2), set(globals())
    assert count_after(3) <= before and len(globals()) <= len(names)
