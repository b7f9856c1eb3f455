"""Checks a pretrained language model's loss and gradients, in bfloat16, against a run in float32. Needs transformers.

python benchmarks/pretrained.py [--model HuggingFaceTB/SmolLM2-135M-Instruct] [--tokens 64]

With no GPU the kernels run in the simulator, which takes a quarter of an hour for each text.
It fails if an error is more than the accuracy rule allows beside eager's.
"""

import argparse
import copy
from pathlib import Path

import torch
import transformers

import matweld
from matweld.accuracy import EAGER_MARGIN

TEXT = Path(__file__).parents[1] / "docs/accuracy.md"


def step(model: torch.nn.Module, ids: torch.Tensor, **compiled: object) -> dict[str, torch.Tensor]:
    """Each token's loss, and the gradients of their mean: those of the matrices, and those of the norms and biases."""
    model.zero_grad()
    body = torch.compile(model.base_model, **compiled) if compiled else model.base_model
    logits = model.get_output_embeddings()(body(ids, use_cache=False)[0])  # the head is too wide for the simulator
    losses = torch.nn.functional.cross_entropy(logits[0, :-1].float(), ids[0, 1:], reduction="none")
    losses.mean().backward()
    grads = {rank: torch.cat([x.grad.flatten() for x in model.parameters() if x.ndim == rank]) for rank in (1, 2)}
    return {"losses": losses.detach(), "matrices' gradients": grads[2], "vectors' gradients": grads[1]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub, or a folder")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--texts", type=int, default=8, help="the errors are taken over this many texts")
    arguments = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.bfloat16).to(device).eval()
    tokens = transformers.AutoTokenizer.from_pretrained(arguments.model)(TEXT.read_text(), return_tensors="pt")
    texts = tokens.input_ids.to(device).split(arguments.tokens, 1)[:-1][: arguments.texts]
    wide, squares = copy.deepcopy(model).float(), {}
    with torch.no_grad():
        largest = max(x.abs().max().item() for x in wide(texts[0], output_hidden_states=True).hidden_states)
    for ids in (text.clone(memory_format=torch.contiguous_format) for text in texts):
        exact, eager = step(wide, ids), step(model, ids)
        for name, ours in step(model, ids, backend="matweld", options={"simulate": True}).items():
            parts = ours - exact[name], eager[name] - exact[name], exact[name]
            squares[name] = squares.get(name, 0) + torch.stack([x.double().square().sum() for x in parts])
    print(matweld.backend_report())
    print(f"{len(texts)} texts of {arguments.tokens} tokens. The residual stream reaches {largest:,.0f}.")
    for name, (ours, eager, exact) in squares.items():
        print(f"Error of the {name}: {(ours / exact).sqrt():.2e}, and eager's {(eager / exact).sqrt():.2e}")
    if not all(ours <= EAGER_MARGIN**2 * eager for ours, eager, _ in squares.values()):
        raise SystemExit(1)


if __name__ == "__main__":
    main()
