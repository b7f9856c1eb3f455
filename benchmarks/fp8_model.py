"""A pretrained language model's loss on one sentence, with its linears in blockwise FP8. Needs no GPU."""

import argparse
import copy
import math
import time

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.pytorch_utils import Conv1D

import matweld
from matweld.analysis.simulator.launch import MAX_OUTPUTS, MAX_PRODUCTS

SENTENCE = "The old man walked down to the river every morning and watched the boats go by."
BLOCK = 128


@matweld.fuse(strict=True)
def fused(x: Tensor, x_scale: Tensor, w: Tensor, w_scale: Tensor, bias: Tensor | None) -> Tensor:
    y = matweld.scaled_mm(x, w.T, x_scale, w_scale.T)
    return y if bias is None else y + bias


class Control(nn.Module):
    """A linear layer on FP8 values, which PyTorch multiplies in fp32."""

    def __init__(self, layer: nn.Linear | Conv1D) -> None:
        super().__init__()
        weight = layer.weight.T if isinstance(layer, Conv1D) else layer.weight
        self.weight, self.scale = matweld.quantize_weights(weight.contiguous())  # [N, K], with K contiguous
        self.bias = layer.bias

    def forward(self, x: Tensor) -> Tensor:
        return self.product(*matweld.quantize_activations(x.flatten(0, -2))).bfloat16().unflatten(0, x.shape[:-1])

    def product(self, x: Tensor, x_scale: Tensor) -> Tensor:
        n, k = self.weight.shape
        x = x.float() * x_scale.repeat_interleave(BLOCK, 1)[:, :k]
        w = self.weight.float() * self.scale.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)[:n, :k]
        return F.linear(x, w, None if self.bias is None else self.bias.float())


class Kernel(Control):
    """The same values in matweld's kernel. `error` is that of the last call, against the control on the same input."""

    def product(self, x: Tensor, x_scale: Tensor) -> Tensor:
        # A whole vocabulary is over the simulator's limit, so a launch there takes as many blocks of N as fit.
        fit = min(MAX_OUTPUTS, MAX_PRODUCTS // x.shape[1]) // (64 * math.ceil(len(x) / 64) * BLOCK)
        blocks = len(self.scale) if x.is_cuda else max(fit, 1)
        weights, scales = self.weight.split(blocks * BLOCK), self.scale.split(blocks)
        biases = [None] * len(weights) if self.bias is None else self.bias.split(blocks * BLOCK)
        y = torch.cat([fused(x, x_scale, *part) for part in zip(weights, scales, biases, strict=True)], 1)
        expected = super().product(x, x_scale)
        self.error = ((y - expected).norm() / expected.norm()).item()
        return y


@torch.no_grad()
def replaced(model: nn.Module, kind: type[Control], head: bool) -> nn.Module:
    """A copy with `kind` for each linear layer, and for the output head only if `head`."""
    model = copy.deepcopy(model)
    for name, layer in list(model.named_modules()):
        if isinstance(layer, nn.Linear | Conv1D) and (head or layer is not model.get_output_embeddings()):
            model.set_submodule(name, kind(layer))
    return model


@torch.no_grad()
def logits(model: nn.Module, tokens: Tensor) -> Tensor:
    """For each token but the first, from those before it."""
    return model(tokens[None, :-1], use_cache=False).logits[0].float()


def report(fp32: nn.Module, bf16: nn.Module, tokens: Tensor) -> None:
    choices = logits(bf16, tokens).argmax(1)

    def row(name: str, model: nn.Module) -> None:
        scores, layers = logits(model, tokens), [x for x in model.modules() if isinstance(x, Control)]
        loss, same = F.cross_entropy(scores, tokens[1:]), (scores.argmax(1) == choices).sum()
        errors = [x.error for x in layers if isinstance(x, Kernel)]
        worst = f"{max(errors):.1e} " if errors else ""
        print(f"| {name} | {len(layers)} | {loss:.3f} | {same} of {len(choices)} | {worst}|", flush=True)

    print("| Linears | Layers in FP8 | Loss | Top-1 as bf16's | Worst layer's error |\n|---|--:|--:|--:|--:|")
    row("fp32, eager", fp32)
    row("bf16, eager", bf16)
    for head, name in ((False, "FP8 but the head"), (True, "FP8 with the head")):
        row(f"{name}, matweld", replaced(bf16, Kernel, head))
        row(f"{name}, control", replaced(bf16, Control, head))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a causal language model's name or folder")
    parser.add_argument("--sentence", default=SENTENCE)
    args, began = parser.parse_args(), time.perf_counter()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokens = torch.tensor(AutoTokenizer.from_pretrained(args.model)(args.sentence).input_ids, device=device)
    if len(tokens) < 2:
        parser.error("a loss needs a sentence of two tokens or more")
    fp32, bf16 = (
        AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype).to(device)
        for dtype in (torch.float32, torch.bfloat16)
    )
    where = torch.cuda.get_device_name() if device == "cuda" else "the simulator"
    print(f"{args.model} on {len(tokens)} tokens, with {where}\n")
    report(fp32, bf16, tokens)
    print(f"\n{time.perf_counter() - began:.0f} seconds")


if __name__ == "__main__":
    main()
