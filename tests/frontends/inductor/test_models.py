"""Hugging Face models under the backend, in bf16: eager's logits and gradients, with every linear generated."""

import copy

import pytest
import torch
import transformers
from compiled import compiled, fresh_backend, fused_ops
from helpers import differentiate

SMALL = {"hidden_size": 64, "num_attention_heads": 2, "vocab_size": 101, "max_position_embeddings": 32}
TELLING = "mm", "addmm", "gelu", "silu", "cat", "mean"
# With the telling ops of each kernel of the first layer's forward pass.
MODELS = {
    "GPT2LMHeadModel": (
        {"bos_token_id": 0, "eos_token_id": 0},
        ["addmm", "addmm", "addmm gelu", "addmm"],
    ),
    "BertForMaskedLM": (
        {"intermediate_size": 128},
        ["addmm addmm addmm", "addmm", "addmm gelu", "addmm"],
    ),
    "LlamaForCausalLM": (
        {"intermediate_size": 96, "num_key_value_heads": 1},
        ["mm mm mm cat cat", "mm mean", "mm silu mm", "mm mean"],
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_logits_and_gradients_are_eagers(device, name):
    architecture, (settings, kernels) = getattr(transformers, name), MODELS[name]
    layers = 1 if device == "cpu" else 2
    config = architecture.config_class(**SMALL, **settings, num_hidden_layers=layers, use_cache=False)
    config.initializer_range = 0.1  # so that activations bend, and attention is not uniform
    model, ids = architecture(config).eval().to(device, torch.bfloat16), torch.randint(101, (2, 12), device=device)
    wide, mask = copy.deepcopy(model).float(), torch.ones_like(ids)
    mask[1, 9:] = 0

    def results(function, owner):
        with torch.no_grad():
            logits = function(ids, attention_mask=mask).logits
        return [logits, *differentiate(lambda *_: function(ids, attention_mask=mask).logits, [*owner.parameters()])]

    with fresh_backend(generates=device == "cuda"):
        ours, exact, eager = results(compiled(model), model), results(wide, wide), results(model, model)
        inference, forward, backward = map(fused_ops, ("inference", "forward", "backward"))

    floor = 1e-3 * torch.stack([x.norm() for x in exact]).median()  # a key's bias has a gradient of zero
    labels = ["inferred logits", "logits", *dict(model.named_parameters())]
    for label, a, b, c in zip(labels, ours, exact, eager, strict=True):
        assert a.dtype is torch.bfloat16
        assert (a - b).norm() <= 1.5 * (c - b).norm() + floor, label
    assert (eager[0] - exact[0]).norm() < 0.03 * exact[0].norm()

    telling = [" ".join(op for op in ops.split() if op in TELLING) for ops in inference if "mm" in ops]
    assert telling[: len(kernels)] == kernels
    linears = sum(isinstance(x, torch.nn.Linear | transformers.Conv1D) for x in model.modules())
    products = [sum(op.endswith("mm") for ops in part for op in ops.split()) for part in (inference, forward, backward)]
    packed = layers * (name == "GPT2LMHeadModel")  # each of its two gradients has a product for Q, K and V
    assert products == [linears, linears, 2 * linears + 4 * packed]
    assert any("mm" in ops and ("gelu_backward" in ops or "sigmoid" in ops or "silu" in ops) for ops in backward)
