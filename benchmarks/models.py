"""Times Hugging Face models under torch.compile(backend="matweld") beside plain torch.compile. Needs transformers.

python benchmarks/models.py [--models gpt2,llama-1b] [--passes forward,training,short] [--profile] [--json FILE]

Each backend compiles each model in a process of its own, with empty caches, which is timed. The two then take turns.
"""

import argparse
import contextlib
import copy
import functools
import importlib
import os
import re
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from turns import BACKENDS, COMPILE_SECONDS, Row, Workers, host_milliseconds, peak_mib, profile, race, save

import matweld

TOKENS, SHORT, TURNS, ROUNDS, CALLS = 8192, 16, 3, 3, 5
HOST_TURNS = 9  # for a call that the host takes over half as long to queue, since a host's speed drifts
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


def caller(model: Any, batch: Batch, kind: str, backend: str | None) -> Call:
    mode = "reduce-overhead" if kind == "short" else None
    compiled = torch.compile(model, backend=backend, mode=mode, dynamic=False) if backend else model

    def step() -> torch.Tensor:
        """Without an optimizer, whose work is the same under either backend."""
        has_head = hasattr(model, "lm_head")
        loss = compiled(**batch, labels=batch["input_ids"]).loss if has_head else compiled(**batch)[0].square().mean()
        loss.backward()
        model.zero_grad()
        return loss.detach()

    return step if kind == "training" else torch.no_grad()(lambda: compiled(**batch)[0])


class Bare(TorchDispatchMode):
    """Calls the GEMMs and the attention of an eager call again, and nothing else. Alike layers share their operands."""

    def __init__(self, eager: Call) -> None:
        super().__init__()
        self.calls: list[Callable[[], object]] = []
        self.first: dict[str, Callable[[], object]] = {}
        with self:
            eager()

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if re.search("mm$|scaled_dot_product", op.overloadpacket.__name__):
            layouts = [(x.shape, x.stride()) if torch.is_tensor(x) else x for x in args]
            again = functools.partial(op, *(x.detach() if torch.is_tensor(x) else x for x in args), **kwargs or {})
            self.calls.append(self.first.setdefault(repr((op, layouts)), again))
        return op(*args, **kwargs or {})

    @torch.no_grad()
    def __call__(self) -> None:
        for call in self.calls:
            call()


@torch.no_grad()
def errors(model: torch.nn.Module, batch: Batch, call: Call) -> Row:
    """Of the call and of eager, relative to the norm of what the same weights give in float32."""
    exact = copy.deepcopy(model).float()(**batch)[0]
    ours, eager = (((y - exact).norm() / exact.norm()).item() for y in (call(), model(**batch)[0]))
    return {"relative_error": ours, "eager_error": eager} | ({} if ours < 1.2 * eager else {"error": "it is wrong"})


def prepared(name: str, kind: str, backend: str, caches: str) -> Callable[[str], Row]:
    """Compiles the model, and returns the function that measures it."""
    names = "MATWELD_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"
    os.environ.update(dict.fromkeys(names, tempfile.mkdtemp(dir=caches)))
    importlib.import_module("torch._inductor.config").compile_threads = 1  # not before the fork, which it could spoil
    model, batch = build(name, kind)
    began, call, times = time.perf_counter(), caller(model, batch, kind, backend), defaultdict[str, list[float]](list)
    bare = functools.cache(lambda: Bare(caller(model, batch, kind, None)))
    call()
    torch.cuda.synchronize()
    cold = time.perf_counter() - began
    print(f"{name} {kind}: {backend} compiled it in {cold:.1f} s", flush=True)

    def measure(what: str) -> Row:
        if what == "profile":
            print(f"{name} {kind}, {backend}:", matweld.backend_report(), profile(call), sep="\n", flush=True)
        elif what == "time":
            call()
            times["milliseconds"] += race([call], ROUNDS, CALLS)
            times["host_milliseconds"].append(host_milliseconds(call))
            if backend != "matweld":
                times["bare_milliseconds"] += race([bare()], ROUNDS, CALLS)
            medians = {key: statistics.median(own) for key, own in times.items()}
            return medians | {"cold_seconds": cold, "peak_mib": peak_mib(call)}
        bare.cache_clear()
        return errors(model, batch, call) if what == "errors" and kind != "training" else {}

    return measure


def compared(workers: Workers, name: str, kind: str, profiles: bool) -> Row:
    def turn(what: str) -> list[Row]:
        return [workers.measure((name, kind, backend), what) for backend in BACKENDS]

    ours, _ = turn("time")
    waits = "error" not in ours and 2 * ours["host_milliseconds"] > ours["milliseconds"]
    for what in ["time"] * ((HOST_TURNS if waits else TURNS) - 1) + ["profile"] * profiles + ["errors"]:
        ours, theirs = turn(what)
    row = {"name": name, "pass": kind, "matweld": ours, "inductor": theirs}
    if error := ours.get("error") or theirs.get("error"):
        print(f"{name} {kind} FAILED: {error}", flush=True)
        return row | {"error": error}
    speed = theirs["milliseconds"] / ours["milliseconds"]
    pairs = (f"{key} {ours[key]:.5g} and {theirs[key]:.5g}" for key in ours if key not in ("card", "compile_seconds"))
    figures = "; ".join([*pairs, f"bare {theirs['bare_milliseconds']:.5g}"])
    print(f"{name} {kind}: {speed:.3f} times as fast on {ours['card']}; {figures}", flush=True)
    return row | {"speed": speed}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", default=",".join(MODELS))
    parser.add_argument("--passes", default="training,forward")
    parser.add_argument("--profile", action="store_true", help="print the backend's report and each kernel's time")
    parser.add_argument("--json", type=Path, help="put the rows into this file, as they come")
    parser.add_argument("--compile-seconds", type=float, default=COMPILE_SECONDS, help="drop rows that need longer")
    arguments, rows = parser.parse_args(), []
    pairs = [(name, kind) for kind in arguments.passes.split(",") for name in arguments.models.split(",")]
    if any(name not in MODELS or kind not in PASSES for name, kind in pairs):
        parser.error(f"the models are {', '.join(MODELS)}, and the passes {', '.join(PASSES)}")
    print(f"torch {torch.__version__}, transformers {transformers.__version__}", flush=True)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as caches:
        jobs = {(*pair, x): functools.partial(prepared, *pair, x, caches) for pair in pairs for x in BACKENDS}
        with contextlib.closing(Workers(jobs, arguments.compile_seconds)) as workers:
            for pair in pairs:
                rows.append(compared(workers, *pair, arguments.profile))
                if arguments.json:
                    save(rows[-1], arguments.json)
    if any("error" in row for row in rows):
        raise SystemExit(1)


if __name__ == "__main__":
    main()
