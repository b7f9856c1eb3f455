"""Losses over a product's columns under the backend, whose graphs have Inductor's decompositions."""

import losses
import pytest
import torch
import torch.nn.functional as F
import transformers
from compiled import compiled, fresh_backend, fused_ops
from losses import assert_accurate, inputs_for, products, use_small_chunks
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import matweld


@pytest.fixture(autouse=True)
def backend(device):
    with fresh_backend(generates=device == "cuda"):
        yield


@pytest.mark.parametrize("function", losses.SPELLINGS[1:], ids=lambda function: function.__name__)
@pytest.mark.thinned
def test_a_loss_and_its_gradients_take_three_products(device, function):
    inputs = inputs_for(device)
    inputs[2].requires_grad_(function in (losses.each_token, losses.capped_with_z_loss))
    assert_accurate(compiled(function), function, inputs)
    assert fused_ops("forward") == ["softmax"]
    builds = 1 + (function is losses.with_logits)  # of the backward graph
    assert len(products(*matweld.backend_report().programs)) == 1 + 2 * builds


def test_a_trained_tensor_of_the_logits_shape(device):
    function = losses.with_an_offset
    assert_accurate(compiled(function), function, losses.inputs_with_a_whole_tensor(device))
    assert fused_ops("forward") == ["softmax"]


def test_one_graph_serves_any_number_of_chunks(device, monkeypatch):
    rows, function = use_small_chunks(monkeypatch, device), losses.capped_with_z_loss
    ours = compiled(function, dynamic=True)
    for count in (rows, rows + rows // 2):
        assert_accurate(ours, function, inputs_for(device, rows=count))
    assert (fused_ops("forward"), fused_ops("backward")) == (["chunked_softmax"], [])


def test_a_checkpoint_and_autocast(device):
    def loss(*inputs):
        with torch.autocast(device, torch.bfloat16, inputs[0].dtype is torch.float32):
            return checkpoint(losses.plain, *inputs, use_reentrant=False)

    ours, exact = (
        torch.autograd.grad(f(*xs), xs[:2])
        for inputs in [inputs_for(device, torch.float32)]
        for f, xs in ((compiled(loss), inputs), (losses.plain, inputs))
    )
    assert all((a - b).norm() < 0.01 * b.norm() for a, b in zip(ours, exact, strict=True))
    assert sorted(fused_ops("backward")) == ["softmax", "softmax_gradient", "softmax_gradient"]


def test_a_search_joins_its_product(device):
    def nearest(x, w):
        return (F.linear(x, w) - 3).min(-1)

    x, w = (torch.randint(-2, 3, (rows, 32), device=device).bfloat16() for rows in (100, 301))
    torch.testing.assert_close(tuple(compiled(nearest)(x, w)), tuple(nearest(x, w)), rtol=0, atol=0)
    assert fused_ops("inference") == ["mm sub amin argmin"]


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
def test_a_target_out_of_range_gives_nan_with_class_weights_too(device):
    inputs = inputs_for(device)
    inputs[3][5] = 10**6
    assert compiled(losses.smoothed)(*inputs).isnan()


class LargestFill(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if "zero" in op.__name__:
            self.elements = max(self.elements, result.numel())
        return result


@pytest.mark.parametrize("name", ["Gemma2"] + [pytest.param(x, marks=pytest.mark.gpu) for x in ("Llama", "GPT2")])
def test_a_causal_model_with_its_own_loss(device, name):
    """It returns its logits. First the loss alone has a gradient, and then the logits have one too."""
    if device == "cpu" and name != "Gemma2":
        pytest.skip("one model is enough for the simulator")
    sizes = {"hidden_size": 32, "num_attention_heads": 1, "vocab_size": 203, "use_cache": False}
    sizes |= {"num_hidden_layers": int(device == "cuda"), "bos_token_id": 0, "eos_token_id": 0}
    if name != "GPT2":
        sizes |= {"intermediate_size": 32, "num_key_value_heads": 1, "head_dim": 32}
    config = getattr(transformers, f"{name}Config")(**sizes, initializer_range=0.1)
    model = transformers.AutoModelForCausalLM.from_config(config).to(device, torch.bfloat16).eval()
    model.loss_type = "ForCausalLM"  # or GPT-2 logs a warning, which breaks the graph
    ids, ours = torch.randint(203, (2, 12), device=device), compiled(model)

    def gradients(module, uses_logits):
        result = module(ids, labels=ids)
        loss = result.loss + (result.logits.float().square().mean() if uses_logits else 0)
        return torch.cat([x.float().flatten() for x in (loss, *torch.autograd.grad(loss, [*model.parameters()]))])

    for uses_logits in (False, True):
        a, b = gradients(ours, uses_logits), gradients(model, uses_logits)
        assert (a - b)[1:].norm() < 0.03 * b[1:].norm() and abs(a[0] - b[0]) < 0.01
    assert fused_ops("forward").count("softmax") == 1
    loss = ours(ids, labels=ids).loss
    with LargestFill() as fills:
        torch.autograd.grad(loss, [model.get_output_embeddings().weight])
    assert fills.elements < ids.numel() * 203
