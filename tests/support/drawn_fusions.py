"""Seeded fusions of every kind, each of which runs and checks itself. `tests/fuzz.py` runs many.

A kind is a function of a `Draw`. Forced params that the scheduler refuses are dropped, so that every case runs.
"""

import functools
import math
from random import Random

import losses
import norms
import random_graphs
import random_writes
import torch
import torch.nn.functional as F
from fixed_traces import compiled
from helpers import differentiate, normal, widened
from other_cards import card_for, runs_here
from rotations import TABLE_WIDTHS
from torch.utils._pytree import tree_leaves

import matweld
from matweld import MatmulParams, ScheduleError
from matweld.accuracy import judge
from matweld.cli.accuracy import checked_error
from matweld.cli.workloads import EPILOGUES, LAYOUTS, NEED_GROUPS, NVFP4_OPS, ROUTED, SCALED, Workload, default_layout
from matweld.codegen.target import TARGETS
from matweld.runtime.device import arch_of

ARCHS = "sm_90a", "sm_90a", "sm_90a", "sm_80", "sm_120a", "sm_100a"
SCHEDULES = (
    {},
    {},
    {"stream_k": True},
    {"split_k": 2},
    {"pingpong": True},
    {"pingpong": False, "persistent": True},
    {"cluster": (2, 1)},
    {"cluster": (1, 2), "tile_group": 2},
    {"persistent": False},
    {"dynamic_tiles": False},
    {"warp_specialized": False},
    {"swap_ab": True},
    {"smem_epilogue": False},
    {"stages": 2},
)


class Draw(Random):
    """The choices of one case. `story` says what they were, for the report of a failure.

    Another `trial` has the same choices, and other values in its tensors.
    """

    def __init__(self, seed, device, guards, is_small, trial=0):
        super().__init__(seed)
        torch.manual_seed(2 * seed + trial)
        self.number, self.device, self.guards, self.is_small, self.story = seed, device, guards, is_small, []
        arch, sms, self.params = self.choice(ARCHS), self.choice([4, None]), dict(self.choice(SCHEDULES))
        if device == "cuda" and not runs_here(arch):
            arch = arch_of(0)
        self.target = card_for(arch, device, **({"sm_count": sms} if sms else {}))  # with few SMs, CTAs take many tiles
        self.dtype = self.choice([torch.bfloat16, torch.half])
        self.note(f"{arch}'s schedules on {self.target.sm_count} SMs")

    def note(self, *facts):
        self.story += facts
        return facts[0]

    def size(self, small, large, unit=1):
        """Every order of magnitude is as likely. The first bound is for the simulator and the sanitizer."""
        most = (small if self.is_small else large) / unit
        return unit * round(math.exp(self.uniform(math.log(max(1, most / 32)), math.log(most))))

    def normal(self, *shape, scale=1.0, dtype=None):
        return normal(self.device, *shape, dtype=dtype or self.dtype, scale=scale)

    def scheduled(self, compile_it):
        options = dict(arch=self.target, watchdog=True)
        try:
            return compile_it(params=self.note(MatmulParams(**self.params)), **options)
        except ScheduleError:
            self.note("which are refused")
            return compile_it(**options)


def assert_accurate(results, exact, eager, k):
    for index, three in enumerate(zip(*map(tree_leaves, (results, exact, eager)), strict=True)):
        assert (verdict := judge(*(x.detach() for x in three), k)).ok, (index, verdict)


@functools.cache
def fused(function):
    """One trace serves all the sizes that a process draws."""
    return matweld.fuse(function)


def graph(draw):
    case = random_graphs.Case(draw, **({} if draw.is_small else dict(sizes=random_graphs.LARGE, elements=150_000)))
    case.params = case.params or draw.params
    draw.note(case).check(draw.device)


def _workload(draw, op, k, groups=None):
    """FP8 needs its target's features, and without them becomes a plain product."""
    op = "matmul" if op in SCALED and "FP8" not in draw.target.features else op
    unit = draw.choice([1, 8, 8, 64])
    m, n = draw.size(200, 6000), draw.size(200, 3000, 128 if op.endswith("quantized") else unit)
    dtype = draw.choice(["e4m3", "e5m2"] if op in SCALED else ["bf16", "fp16"])
    layout = draw.choice([default_layout(op), *LAYOUTS])
    if op in NVFP4_OPS and "NVFP4" in TARGETS[draw.target.arch].features and not groups and draw.random() < 0.7:
        dtype, layout, unit = "nvfp4", "TN", 16
    work = draw.note(Workload("", op, dtype, layout, m, n, k + -k % unit, groups=groups))
    fd, inputs = work.definition(), work.inputs(draw.device)
    if op not in SCALED:
        inputs[0].mul_(work.k**-0.5)  # keeps the product where activations bend
    inputs = draw.guards.around(inputs)
    checked_error(fd, inputs, draw.scheduled(functools.partial(fd.compile, inputs)))


def dense(draw):
    _workload(draw, draw.choice([*EPILOGUES, *SCALED, "gather", "gather_swiglu"]), draw.size(200, 3000))


def stream_k(draw):
    draw.params = {"stream_k": True}
    _workload(draw, draw.choice([*EPILOGUES, *SCALED]), draw.size(1500, 16000))


def groups(draw):
    op = draw.choice([*ROUTED, *NEED_GROUPS, "matmul", "swiglu", "dgelu_tanh", "blockwise"])
    _workload(draw, op, draw.size(200, 2000), draw.size(8, 64))


def _looped_mm(a, b, offs):
    parts = a.tensor_split(offs.tolist())
    rows = torch.cat([part @ matrix for part, matrix in zip(parts, b, strict=False)])
    return F.pad(rows, (0, 0, 0, len(a) - len(rows)))


def _expert_layer(mm, x, ids, scores, gate_up, down):
    """A slot whose id is -1 has no expert."""
    (tokens, k), count = ids.shape, len(down)
    chosen, order = ids.where(ids >= 0, count).flatten().sort(stable=True)
    ends = torch.histc(chosen.float(), count, -0.5, count - 0.5).cumsum(0, dtype=torch.int32)
    gate, up = mm(x[order // k], gate_up.mT, offs=ends).chunk(2, -1)
    y = mm(F.silu(gate) * up, down.mT, offs=ends) * scores.flatten()[order, None]
    return y.masked_fill((chosen == count)[:, None], 0)[order.argsort()].view(tokens, k, -1).sum(1)


def _grouped_layer(*inputs):
    return _expert_layer(F.grouped_mm, *inputs)


def experts(draw):
    """A layer and its gradients. Some experts have no token. With few tokens, errors are too noisy to compare."""
    tokens, count, k = 24 + draw.size(40, 2000), 1 + draw.size(5, 32), draw.choice([2, 3])
    width, hidden = draw.note((draw.size(48, 768, 8), draw.size(48, 512, 8)), (tokens, count, k))
    ids = torch.tensor(draw.choices([-1, *draw.choices(range(count), k=count)], k=tokens * k), device=draw.device)
    shapes = (tokens, width), (tokens, k), (count, 2 * hidden, width), (count, width, hidden)
    x, *others = (draw.normal(*x, scale=x[-1] ** -0.5 if x[2:] else 1, dtype=torch.bfloat16) for x in shapes)
    inputs = draw.guards.around([x.requires_grad_(), ids.view(tokens, k), *(x.requires_grad_() for x in others)])
    plain = functools.partial(_expert_layer, _looped_mm)
    results = differentiate(fused(_grouped_layer), inputs)
    assert_accurate(results, differentiate(plain, widened(inputs)), differentiate(plain, inputs), max(tokens, width))


def loss(draw):
    function, rows, columns = draw.choice(losses.SPELLINGS), 24 + draw.size(40, 2000, 2), 100 + draw.size(300, 9000)
    draw.note(function.__name__, draw.dtype, (rows, columns))
    inputs = losses.inputs_for(draw.device, draw.dtype, rows, columns, scale=draw.note(draw.choice([1, 1, 10])))
    losses.assert_accurate(fused(function), function, draw.guards.around(inputs))


@functools.cache
def _block(form, norm):
    return form(norm)


def norm(draw):
    form, spelling = draw.choice([norms.gated, norms.biased, norms.packed]), draw.choice(norms.SPELLINGS)
    rows, width, trains = 64 + draw.size(64, 4096, 2), 56 + draw.size(64, 2048, 8), draw.random() < 0.5
    changes = [list, list, norms.with_large_mean, *[norms.with_massive_channels] * (draw.dtype is torch.bfloat16)]
    change, block = draw.choice(changes), _block(form, spelling)
    draw.note(form.__name__, spelling.__name__, change.__name__, draw.dtype, (rows, width), f"{trains=}")
    inputs = draw.guards.around(change(norms.inputs_for(draw.device, draw.dtype, rows, width)))
    verdicts = norms.verdicts(fused(block), block, inputs, trains)
    if trains and change is norms.with_massive_channels:
        del verdicts[3 - len(inputs)]  # the weight's gradient is two numbers then, which test_norms.py judges in bulk
    for index, verdict in enumerate(verdicts):
        assert verdict.ok, (index, verdict)


def _projection(draw, x, width):
    """A function of `x` and of further inputs, which are given too: a projection to heads, and what may follow it."""
    (batch, length, k), heads = x.shape, draw.size(4, 16)
    rotation = draw.choice([None, *(each for each, share in TABLE_WIDTHS.items() if width * share % 2 == 0)])
    adds, is_normed, saves, is_dense = (draw.random() < 0.5 for _ in range(4))
    table = draw.choice([1, batch]), 1, length, int(width * TABLE_WIDTHS.get(rotation, 1))
    draw.note(f"{heads} heads of {width}, {rotation and rotation.__name__} by {table}, {adds=}, {is_normed=}, {saves=}")

    def function(x, w, residual, gain, cos, sin):
        y = F.linear(x, w) + residual if adds else F.linear(x, w)
        y = product = y.unflatten(-1, (-1, width)).transpose(1, 2)
        y = norms.llama_norm(y, gain, None) if is_normed else y
        y = rotation(y, cos, sin) if rotation else y
        return y.contiguous() if is_dense else y, *[product, norms.wide(product).square().sum(-1)] * saves

    weight = draw.normal(heads * width, k, scale=k**-0.5)
    shapes = (batch, length, heads * width), (width,), table, table
    return function, [weight, *(draw.normal(*shape) for shape in shapes)]


def heads(draw, count=1):
    width = draw.choice([16, 24, 32, 64, 64, 80, 96, 128, 128, 256])
    x = draw.normal(draw.size(3, 8), draw.size(48, 1024, draw.choice([1, 16])), draw.size(64, 2048, 8))
    draw.note(x.shape, x.dtype)
    parts = [_projection(draw, x, width) for _ in range(count)]

    def function(x, *others):
        return [own(x, *others[5 * i : 5 * i + 5]) for i, (own, _) in enumerate(parts)]

    inputs = draw.guards.around([x, *(tensor for _, own in parts for tensor in own)])
    program = draw.scheduled(functools.partial(compiled, function, inputs))
    assert_accurate(program(*inputs), function(*widened(inputs)), function(*inputs), x.shape[-1])


def shared_launch(draw):
    heads(draw, count=draw.choice([2, 3]))


def _accumulate(total, x, w, slots):
    return total.add_(F.linear(x, w).unflatten(-1, (-1, total.shape[-1])).transpose(1, 2))


def _cache_at_slots(cache, x, w, slots):
    cache[:, :, slots] = y = F.linear(x, w).unflatten(-1, (-1, cache.shape[-1])).transpose(1, 2)
    return y


def _cache_a_prompt(cache, x, w, slots):
    cache[:, :, 3 : 3 + x.shape[1]] = F.linear(x, w).unflatten(-1, (-1, cache.shape[-1])).transpose(1, 2)
    return cache


def cache(draw):
    """A product that is written into attention's layout."""
    function = draw.choice([_accumulate, _cache_at_slots, _cache_a_prompt])
    batch, count, width = draw.size(3, 8), draw.size(3, 16), draw.size(64, 128, 8)
    length, k = draw.size(48, 1024, draw.choice([1, 16])), draw.size(64, 2048, 8)
    slots = length + 7 * (function is not _accumulate)
    draw.note(function.__name__, draw.dtype, (batch, count, slots, width), k)
    given = [draw.normal(batch, count, slots, width), draw.normal(batch, length, k)]
    given += draw.normal(count * width, k, scale=k**-0.5), torch.randperm(slots, device=draw.device)[:length]
    inputs, wide = draw.guards.around(given, written=[0]), widened(given)
    results = draw.scheduled(functools.partial(fused(function).compile, inputs))(*inputs)
    assert_accurate([results, inputs[0]], [function(*wide), wide[0]], [function(*given), given[0]], k)


def writes(draw):
    """The memory around what it writes is compared with eager's."""
    random_writes.check(draw.number, draw.device, matweld.fuse)


# Those that need no trace come more often.
KINDS = [graph, dense, stream_k, groups, heads, shared_launch, loss, graph, norm, stream_k, groups, cache]
KINDS += [graph, dense, heads, experts, writes]
