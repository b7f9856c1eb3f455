"""Times Hugging Face models under torch.compile(backend="matweld") beside plain torch.compile. Needs transformers.

python benchmarks/models.py [--models gpt2,llama-1b] [--passes forward,training,short] [--profile] [--json FILE]

Each backend first compiles each model in a process of its own, with empty caches. That is timed, and fills the caches
for the process in which the two take turns.
"""

import argparse
import copy
import functools
import importlib
import json
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from turns import BACKENDS, COMPILE_SECONDS, Row, peak_mib, profile, race, take_turns

import matweld

TOKENS, SHORT, ROUNDS, CALLS = 8192, 16, 15, 5
PASSES = "forward", "training", "short"


def decoder(layers: int, hidden: int, heads: int, kv_heads: int, **others: Any) -> dict[str, Any]:
    sizes = {"num_hidden_layers": layers, "hidden_size": hidden, "num_attention_heads": heads}
    return {**sizes, "num_key_value_heads": kv_heads, "attn_implementation": "causal", **others}


LLAMA = {"vocab_size": 128256, "max_position_embeddings": 8192}
EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}
MODELS = {  # the class, what differs from its default configuration, and the length of a sequence
    "gpt2": ("GPT2LMHeadModel", {}, 1024),
    "bert": ("BertModel", {}, 512),
    "llama-1b": (
        "LlamaForCausalLM",
        decoder(16, 2048, 32, 8, intermediate_size=8192, tie_word_embeddings=True, **LLAMA),
        2048,
    ),
    "llama-8b": ("LlamaModel", decoder(4, 4096, 32, 8, intermediate_size=14336, **LLAMA), 2048),
    "qwen3-0.6b": ("Qwen3Model", decoder(4, 1024, 16, 8, intermediate_size=3072, head_dim=128), 2048),
    "qwen3-30b": ("Qwen3MoeModel", decoder(2, 2048, 32, 4, head_dim=128, **EXPERTS), 2048),
}
Call, Batch = Callable[[], torch.Tensor], dict[str, Any]


def causal(module: Any, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *_: Any, scaling: float, **__: Any) -> Any:
    """Under torch.compile the default attention builds a mask, which more than doubles its time for every backend."""
    result = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scaling, enable_gqa=True)
    return result.transpose(1, 2).contiguous(), None


transformers.AttentionInterface.register("causal", causal)


def build(name: str, kind: str) -> tuple[torch.nn.Module, Batch]:
    """With a mask, as a tokenizer gives. Without one, either backend runs BERT's attention unfused and in float32."""
    class_name, settings, length = MODELS[name]
    architecture = getattr(transformers, class_name)
    config = architecture.config_class(use_cache=False, **settings)
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = architecture(config).bfloat16().train(kind == "training")
        ids = torch.randint(config.vocab_size, (1, SHORT) if kind == "short" else (TOKENS // length, length))
    batch: Batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if class_name.endswith("ForCausalLM") and kind != "training":
        batch["logits_to_keep"] = 1
    return model, batch


def caller(model: Any, batch: Batch, kind: str, backend: str) -> Call:
    compiled = torch.compile(model, backend=backend, mode="reduce-overhead" if kind == "short" else None, dynamic=False)

    def step() -> torch.Tensor:
        """Without an optimizer, whose work is the same under either backend."""
        has_head = hasattr(model, "lm_head")
        loss = compiled(**batch, labels=batch["input_ids"]).loss if has_head else compiled(**batch)[0].square().mean()
        loss.backward()
        model.zero_grad()
        return loss.detach()

    return step if kind == "training" else torch.no_grad()(lambda: compiled(**batch)[0])


@torch.no_grad()
def errors(model: torch.nn.Module, batch: Batch, calls: list[Call]) -> list[float]:
    """Of each call and then of eager, relative to the norm of what the same weights give in float32."""
    exact = copy.deepcopy(model).float()(**batch)[0]
    return [((call() - exact).norm() / exact.norm()).item() for call in (*calls, lambda: model(**batch)[0])]


def use_cache(root: Path, *key: str) -> None:
    """Inductor compiles in this process alone, since the other rows use the other cores."""
    names = "MATWELD_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"
    os.environ.update(dict.fromkeys(names, str(root.joinpath(*key))))
    importlib.import_module("torch._inductor.config").compile_threads = 1  # not before the fork, which it could spoil


def prepared(name: str, kind: str, profiles: bool, caches: Path) -> Callable[[], Row]:
    """Compiles the model with both backends, and returns the function that measures it."""
    model, batch = build(name, kind)
    calls = []
    for backend in BACKENDS:
        use_cache(caches, name, kind, backend)
        calls.append(caller(model, batch, kind, backend))
        for _ in range(3):
            calls[-1]()
        torch.cuda.empty_cache()

    def measure() -> Row:
        (ours, theirs), report = race(calls, ROUNDS, CALLS), matweld.backend_report()
        row: Row = {"milliseconds": {"matweld": ours, "inductor": theirs}, "speed": theirs / ours}
        line = f"{name} {kind}: matweld {ours:.3f} ms, Inductor {theirs:.3f} ms, {theirs / ours:.3f} times as fast"
        line += f"; {len(report.programs)} ops, {len(report.unfused)} products left"
        if kind != "short":
            row["peak_mib"] = dict(zip(BACKENDS, map(peak_mib, calls), strict=True))
            line += "; peak {:.1f} and {:.1f} MiB above the weights".format(*row["peak_mib"].values())
        if kind != "training":
            own, other, eager = errors(model, batch, calls)
            line += f"; errors {own:.2e} and {other:.2e}, and eager's {eager:.2e}"
            if not own < 1.2 * eager:
                raise ArithmeticError(f"{line}: the result is wrong")
        print(line, *([report, *map(profile, calls)] if profiles else []), sep="\n", flush=True)
        return row

    return measure


def cold(name: str, kind: str, backend: str, caches: Path) -> float:
    """The seconds of a new process's first call."""
    use_cache(caches, name, kind, backend)
    model, batch = build(name, kind)
    began = time.perf_counter()
    caller(model, batch, kind, backend)()
    torch.cuda.synchronize()
    return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", default=",".join(MODELS))
    parser.add_argument("--passes", default="training,forward")
    parser.add_argument("--profile", action="store_true", help="print the backend's report and each kernel's time")
    parser.add_argument("--json", type=Path, help="write the rows to this file, as they come")
    arguments, rows = parser.parse_args(), []
    pairs = [(name, kind) for kind in arguments.passes.split(",") for name in arguments.models.split(",")]
    for name, kind in pairs:
        if name not in MODELS or kind not in PASSES:
            parser.error(f"the models are {', '.join(MODELS)}, and the passes {', '.join(PASSES)}")
    print(f"torch {torch.__version__}, transformers {transformers.__version__}", flush=True)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        caches, keys = Path(folder), [(*pair, backend) for pair in pairs for backend in BACKENDS]
        with multiprocessing.get_context("fork").Pool(maxtasksperchild=1) as pool:
            starts = {key: pool.apply_async(cold, (*key, caches)) for key in keys}
            seconds = {pair: {x: starts[*pair, x].get(COMPILE_SECONDS) for x in BACKENDS} for pair in pairs}
        for pair, own in seconds.items():
            print(*pair, "cold: matweld {matweld:.1f} s, Inductor {inductor:.1f} s".format(**own), flush=True)
        for row in take_turns({pair: functools.partial(prepared, *pair, arguments.profile, caches) for pair in pairs}):
            rows.append(row | {"cold_seconds": seconds[row["name"], row["pass"]]})
            if arguments.json:
                arguments.json.write_text("[\n" + ",\n".join(map(json.dumps, rows)) + "\n]\n")
    print("On", *{row["card"] for row in rows if "card" in row})
    if any("error" in row for row in rows):
        raise SystemExit(1)


if __name__ == "__main__":
    main()
