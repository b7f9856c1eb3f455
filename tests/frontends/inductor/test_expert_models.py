"""transformers' mixtures of experts, unpatched, under the backend: in training and in `generate`."""

import pytest
import torch
import transformers
from compiled import compiled, fresh_backend
from helpers import differentiate, normal

from matweld.frontends.inductor import report

EXPERTS, WORDS = 4, 96
SMALL = {
    "hidden_size": 64,
    "intermediate_size": 16,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "vocab_size": WORDS,
    "initializer_range": 0.1,
    "bos_token_id": 0,
    "eos_token_id": None,
    "pad_token_id": None,
}
MODELS = {
    "GptOss": {"num_local_experts": EXPERTS, "head_dim": 32},
    "Qwen3Moe": {"num_experts": EXPERTS, "moe_intermediate_size": 16},
    "Mixtral": {"num_local_experts": EXPERTS},
    "DeepseekV3": {
        "n_routed_experts": EXPERTS,
        "moe_intermediate_size": 16,
        "first_k_dense_replace": 0,
        "n_group": 1,
        "topk_group": 1,
        **dict.fromkeys(("q_lora_rank", "kv_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"), 16),
    },
}
ON_A_GPU = [pytest.param("cuda", name, marks=pytest.mark.gpu) for name in MODELS]
BLOCKS = [("cpu", "GptOss"), *ON_A_GPU]


@pytest.fixture(autouse=True)
def backend(device):
    with fresh_backend(generates=device == "cuda"):
        yield


def build(name, device, layers, top_k, **settings):
    architecture = getattr(transformers, f"{name}ForCausalLM")
    settings |= {"num_hidden_layers": layers, "num_experts_per_tok": top_k}
    model = architecture(architecture.config_class(**SMALL, **MODELS[name], **settings)).to(device, torch.bfloat16)
    for label, parameter in model.named_parameters():
        if label.endswith("bias"):
            parameter.data.normal_(0, 0.1)
    return model


def assert_close(ours, eager, tolerance):
    floor = 1e-2 * torch.stack([x.float().norm() for x in eager]).median()
    for index, (a, b) in enumerate(zip(ours, eager, strict=True)):
        assert (a - b).float().norm() <= tolerance * b.float().norm() + floor, index


def grouped_kernels(kind):
    """Other products may be left, such as DeepSeek's router in float32."""
    assert not [x for graph in report.GRAPHS for x in graph.left if "grouped" in x.op]
    return [x.fused for graph in report.GRAPHS if graph.kind == kind for x in graph.taken if "_grouped_mm" in x.fused]


def assert_two_kernels_a_layer(kind):
    """The first gathers its rows and computes the activation."""
    found = grouped_kernels(kind)
    assert found and len(found) % 2 == 0
    assert all(ops[0] == "index" and {"silu", "sigmoid"} & {*ops} for ops in found[::2])


def assert_one_epilogue_a_layer(layers):
    """It gives the activation's gradient and the score's."""
    assert sum({"index", "sum", "cat"} <= {*ops} for ops in grouped_kernels("backward")) == layers


@pytest.mark.parametrize(("device", "name"), BLOCKS)
def test_a_block_of_experts_trains(device, name):
    block = build(name, device, 1, 2).model.layers[0].mlp
    x = normal(device, 1, 9, 64).requires_grad_()

    def results(function):
        return differentiate(lambda x, *_: y[0] if isinstance(y := function(x), tuple) else y, [x, *block.parameters()])

    assert_close(results(compiled(block)), results(block), 0.02)
    assert_two_kernels_a_layer("forward")
    assert_one_epilogue_a_layer(1)
    assert not {"index_put", "index_add", "slice_scatter"} & {*report.GRAPHS[-1].others}


@pytest.mark.parametrize(("device", "name"), BLOCKS)
def test_a_block_decodes_with_no_copy_of_its_weights(device, name):
    block = build(name, device, 1, 2, experts_implementation="batched_mm").model.layers[0].mlp
    x = normal(device, 3, 1, 64)
    with torch.no_grad():
        assert_close(compiled(block)(x)[:1], block(x)[:1], 0.02)
    assert_two_kernels_a_layer("inference")


# In a whole model a rounding could change a token's experts, so there every token takes all of them.


@pytest.mark.parametrize(("device", "name"), ON_A_GPU)
def test_a_model_trains(device, name):
    model, ids = build(name, device, 2, EXPERTS, use_cache=False), torch.randint(WORDS, (2, 12), device=device)

    def results(function):
        return differentiate(lambda *_: function(ids).logits, [*model.parameters()])

    assert_close(results(compiled(model)), results(model), 0.06)
    assert_two_kernels_a_layer("forward")
    assert_one_epilogue_a_layer(2)


@pytest.mark.parametrize(("device", "name"), ON_A_GPU)
def test_a_model_generates(device, name):
    """On a GPU, transformers 5.17 decodes through `bmm`."""
    model, ids = build(name, device, 2, EXPERTS).eval(), torch.randint(WORDS, (2, 5), device=device)

    def logits():
        options = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
        return model.generate(ids, prefix_allowed_tokens_fn=lambda row, so_far: [len(so_far)], **options).logits

    eager = logits()
    model.forward = torch.compile(model.forward, backend="matweld", options={"simulate": True})
    assert_close(logits(), eager, 0.04)
    assert_two_kernels_a_layer("inference")
