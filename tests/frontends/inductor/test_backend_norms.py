"""A decoder's blocks under the backend: what is left to Inductor, and how accurate the result is."""

import copy
import functools
import statistics
from unittest import mock

import norms
import pytest
import rotations
import torch
import torch.nn.functional as F
import transformers
from compiled import compiled, fresh_backend, fused_ops
from helpers import differentiate, widened
from kinds import integers
from norms import assert_accurate, inputs_for, wide
from torch._functorch.aot_autograd import make_boxed_func
from torch._inductor.compile_fx import compile_fx_inner
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import matweld
from matweld.accuracy import EAGER_MARGIN
from matweld.frontends.aten.queries import viewed
from matweld.frontends.aten.rewrites.norms.prices import UNLESS_WEIGHTS_ARE_LARGER
from matweld.frontends.inductor import backend as entry
from matweld.frontends.inductor import report

SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}
ON_A_CARD = ("Llama", "Qwen2", "Phi3", "Gemma3Text", "Glm", "Olmo2", "StableLm", "Cohere", "GPTNeoX")


@pytest.fixture(autouse=True)
def backend(device):
    with fresh_backend(generates=device == "cuda"):
        yield


def left_to_inductor(*names):
    return sum(graph.others[name] for graph in report.GRAPHS for name in names)


@pytest.mark.parametrize("family", ["Qwen3", *(pytest.param(x, marks=pytest.mark.gpu) for x in ON_A_CARD)])
def test_a_decoder_is_as_accurate_as_eager(device, family):
    tokens = {"vocab_size": 50, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = getattr(transformers, f"{family}Config")(num_hidden_layers=1, use_cache=False, **SIZES, **tokens)
    model = getattr(transformers, f"{family}Model")(config).to(device)
    for x in model.parameters():
        x.data.add_(torch.randn_like(x) * (0.3 if x.ndim == 1 else 0.05))
    shape = (2, 200 if family in ON_A_CARD or device == "cuda" else 24, SIZES["hidden_size"])
    x, seed = (torch.randn(shape, device=device).bfloat16() for _ in range(2))

    def results(function, owner):
        y = function(inputs_embeds=(own := x.to(owner.dtype).requires_grad_()))[0]
        grads = torch.autograd.grad(y, [own, *owner.layers.parameters()], seed.to(y))
        return y, *grads

    wide = copy.deepcopy(model.bfloat16()).float()
    every = results(compiled(model), model), results(model, model), results(wide, wide)
    ratios = [(x.ndim, ((ours - x).norm() / (eager - x).norm()).item()) for ours, eager, x in zip(*every, strict=True)]
    assert all(ratio <= EAGER_MARGIN for rank, ratio in ratios if rank > 1), ratios
    # A few roundings make up the error of so short a vector.
    assert statistics.mean([ratio for rank, ratio in ratios if rank == 1] or [0]) <= EAGER_MARGIN, ratios
    if family in ("Qwen3", "Llama", "Qwen2", "Phi3"):  # it keeps the norms of the model's input and output alone
        assert (left_to_inductor("rsqrt"), left_to_inductor("neg")) == (2, 0)


def test_layer_norm_is_folded_only_where_that_pays(device, monkeypatch):
    block, inputs = norms.biased(norms.layer_norm), inputs_for(device)
    assert_accurate(compiled(block), block, inputs)
    assert left_to_inductor("var_mean") == 1
    assert "Not fused: norm, because longer epilogues and a pass over the weights" in str(matweld.backend_report())
    torch.compiler.reset()
    monkeypatch.setattr(entry, "WHERE_IT_PAYS", UNLESS_WEIGHTS_ARE_LARGER)
    assert_accurate(compiled(block), block, norms.with_large_mean(inputs), trains=True)
    assert left_to_inductor("var_mean", "rsqrt") == 0


def test_inductors_code_sees_the_rounding_of_a_dominant_channel(device):
    """No product makes the stream, so Inductor takes the sums, and would compute them from unrounded values."""

    def block(a, out, x, g, b, gate, *_):
        return [F.linear(norms.llama_norm(x, g, b), gate)]

    with mock.patch.object(entry, "compile_fx_inner", compile_fx_inner):
        assert_accurate(compiled(block), block, norms.with_dominant_channel(inputs_for(device)))


def test_and_that_of_a_layer_norms_weights(device, monkeypatch):
    """A large mean cancels only against the sums of the rounded weights."""
    monkeypatch.setattr(entry, "WHERE_IT_PAYS", UNLESS_WEIGHTS_ARE_LARGER)

    def block(a, out, residual, g, b, gate, up, _):
        x, other = (F.linear(a, weight) + residual for weight in (out, -out))
        sliced = (wide(up) * 0.3).to(up.dtype)[:32]
        return F.linear(norms.layer_norm(x, g, b), gate), F.linear(F.layer_norm(other, x.shape[-1:]), sliced)

    with mock.patch.object(entry, "compile_fx_inner", compile_fx_inner):
        assert_accurate(compiled(block), block, norms.with_large_mean(inputs_for(device)))
    assert left_to_inductor("var_mean") == 0


def test_a_checkpoint_and_any_number_of_rows(device):
    block = norms.gated(norms.rms_norm)
    ours = compiled(lambda *inputs: checkpoint(block, *inputs, use_reentrant=False), dynamic=True)
    for rows in (24, 40):
        assert_accurate(ours, block, inputs_for(device, rows=rows), trains=True)
    assert "rsqrt" in fused_ops("forward")[0]


@pytest.mark.parametrize("read", [lambda x, state: x + state, lambda x, state: x * state.clone()], ids=["sum", "copy"])
def test_a_gradient_sees_an_input_as_it_was_before_a_write(device, read):
    def step(x, g, w, state):
        y = F.linear(norms.rms_norm(read(x, state), g, None), w).tanh()
        state.add_(1)
        return y

    inputs = [inputs_for(device, rows=16)[i].requires_grad_() for i in (2, 3, 5)]
    ours, eager = (differentiate(f, [*inputs, inputs[1].detach().clone()]) for f in (compiled(step), step))
    assert all((a - b).norm() < 0.03 * b.norm() for a, b in zip(ours, eager, strict=True))


def forward_results(function, *shapes, trains=False):
    """The fake tensors that the forward graph makes and returns. Nothing runs."""
    results = []

    def compile_part(module, *_, **__):
        outputs = module.graph.output_node().args[0]
        results.extend({viewed(x): viewed(x).meta["val"] for x in outputs if viewed(x).op != "placeholder"}.values())
        values = [x.meta["val"] for x in outputs]
        return make_boxed_func(lambda *_: [torch.empty_strided(x.shape, x.stride(), dtype=x.dtype) for x in values])

    with mock.patch.object(entry, "compile_fx_inner", compile_part):
        compiled(function)(*(torch.empty(shape, dtype=torch.bfloat16, requires_grad=trains) for shape in shapes))
    return results


@pytest.mark.parametrize(
    ("width", "hidden", "trains", "passes"),
    [(1024, 4096, False, 1), (2048, 512, False, 0), (2048, 512, True, 1)],
)
def test_a_layer_norm_pays_only_before_few_columns(width, hidden, trains, passes):
    def block(x, w, g, b, up):
        return F.gelu(norms.layer_norm(x @ w, g, b) @ up)

    forward_results(block, (32768, 8), (8, width), (width,), (width,), (width, hidden), trains=trains)
    assert left_to_inductor("var_mean") == passes


def test_a_recurrence_after_a_norm_is_not_followed_along_every_path():
    def recurrence(x, g, w):
        h = norms.rms_norm(x, g, None)
        for _ in range(40):
            h = h + g * (x - h)
        return h @ w

    forward_results(recurrence, (16, 32), (32,), (32, 32))
    assert left_to_inductor("rsqrt") == 1


@pytest.mark.parametrize(("name", "norms_left"), [("flash_attn", 0), ("choose", 1)])
def test_a_librarys_attention_is_known_to_be_continuous(name, norms_left):
    torch.library.define(f"matweld_tests::{name}", "(Tensor x) -> Tensor")
    torch.library.impl(f"matweld_tests::{name}", "CompositeExplicitAutograd", lambda x: x.clone())
    op = getattr(torch.ops.matweld_tests, name)
    forward_results(lambda x, g, w: op(norms.rms_norm(x @ w, g, None) @ w), (16, 32), (32,), (32, 32))
    assert left_to_inductor("rsqrt") == norms_left


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_no_product_is_saved_both_with_its_bias_and_without(monkeypatch, is_checkpointed):
    def block(x, w, g, b, qkv, up):
        x = x @ w
        q, k, v = (norms.layer_norm(x, g, b) @ qkv).view(1, 1, 64, 96).chunk(3, -1)
        x = x + F.scaled_dot_product_attention(q, k, v).view(64, 32) @ w
        return F.gelu(norms.layer_norm(x, g, b) @ up)

    products = [torch.ops.aten.mm.default, torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default]
    saves_products = functools.partial(create_selective_checkpoint_contexts, products)
    function = functools.partial(checkpoint, block, use_reentrant=False, context_fn=saves_products)
    monkeypatch.setattr(entry, "WHERE_IT_PAYS", UNLESS_WEIGHTS_ARE_LARGER)
    shapes = (64, 32), (32, 32), (32,), (32,), (32, 96), (32, 128)
    results = forward_results(function if is_checkpointed else block, *shapes, trains=True)
    assert sorted(x.nbytes // (2 * 64) for x in results if x.numel() > 64 * 32 and 64 in x.shape) == [96, 128, 128]
    assert left_to_inductor("var_mean") == (2 if is_checkpointed else 1)


@pytest.mark.parametrize(
    ("rotation", "width"),
    [(rotations.rolled, 32), (rotations.flipped, 32), (rotations.assigned, 16), (rotations.assigned_pairs, 16)],
)
def test_other_spellings_of_a_rotation_are_fused(device, rotation, width):
    def rotated(x, w, cos, sin):
        return rotation((x @ w).unflatten(-1, (-1, 32)).transpose(1, 2), cos, sin)

    inputs = [integers(device, *shape) for shape in ((2, 8, 16), (16, 64), (8, width), (8, width))]
    assert torch.equal(compiled(rotated)(*inputs), rotated(*widened(inputs)).bfloat16())
    assert left_to_inductor("mul", "add", "slice_scatter") == 0


def test_a_layer_norm_over_each_head_is_in_the_epilogue(device):
    def block(a, out, residual, g, b):
        heads = (F.linear(a, out) + residual).unflatten(-1, (-1, 32))
        return [norms.layer_norm(heads, g[:32], b[:32])]

    assert_accurate(compiled(block), block, norms.with_large_mean(inputs_for(device))[:5], trains=True)
    assert left_to_inductor("var_mean", "mean", "rsqrt") == 0


@pytest.mark.parametrize(("rows", "is_fused"), [(8192, True), (16, False)])
def test_a_rotation_stays_out_where_it_costs_more_than_its_pass(rows, is_fused):
    """With few rows, only tiles narrower than a head would give most SMs some of the weight to read."""

    def rotated(x, w, sin):
        q = (x @ w.T).unflatten(-1, (-1, 256))
        return q + torch.cat([-q[..., 128:], q[..., :128]], -1) * sin

    inputs = [torch.empty(shape, dtype=torch.bfloat16) for shape in ((rows, 16384), (512, 16384), (rows, 1, 256))]
    with mock.patch.object(entry, "compile_fx_inner", lambda *_, **__: make_boxed_func(lambda *_: inputs[:1])):
        compiled(rotated)(*inputs)
    assert ("cat" in fused_ops("inference")[0]) == is_fused


torch.library.define("matweld_tests::described", "(Tensor x) -> Tensor")
torch.library.impl("matweld_tests::described", "CompositeExplicitAutograd", lambda x: x.clone())


def test_inductor_describes_a_chain_of_kernels_in_few_words(device):
    """It does so for a log whenever it meets a new op, and would print every path through the chain."""
    described, lengths = torch.ops.matweld_tests.described.default, []
    torch._inductor.lowering.register_lowering(described)(lambda x: lengths.append(len(str(x))) or x)

    def chain(x, y, w):
        for _ in range(12):
            x, y = y, x @ w + y
        return described(y)

    with (
        mock.patch.object(entry, "compile_fx_inner", compile_fx_inner),
        torch._inductor.config.patch(fx_graph_cache=False),
    ):
        compiled(chain)(*(torch.zeros(16, 16, device=device).bfloat16() for _ in range(3)))
    assert 0 < max(lengths) < 1000
