"""Times Hugging Face models under torch.compile(backend="matweld") beside plain torch.compile. Needs transformers.

python benchmarks/models.py [--models gpt2,bert,llama] [--passes forward,training,short,cold] [--profile]
"""

import argparse
import copy
import itertools
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
import transformers

import matweld

TOKENS, SHORT, ROUNDS, CALLS = 8192, 16, 15, 5
BACKENDS = "matweld", "inductor"
LLAMA_3_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
}
MODELS = {  # the class, what differs from its default configuration, and the length of a sequence
    "gpt2": ("GPT2LMHeadModel", {}, 1024),
    "bert": ("BertModel", {}, 512),
    "llama": ("LlamaModel", {**LLAMA_3_8B, "num_hidden_layers": 4}, 2048),
}
Call, Batch = Callable[[], torch.Tensor], dict[str, torch.Tensor]


def build(name: str, kind: str) -> tuple[torch.nn.Module, Batch]:
    """With a mask, as a tokenizer gives. Without one, either backend runs BERT's attention unfused and in float32."""
    class_name, settings, length = MODELS[name]
    architecture = getattr(transformers, class_name)
    config = architecture.config_class(use_cache=False, **settings)
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = architecture(config).bfloat16().train(kind == "training")
        ids = torch.randint(config.vocab_size, (1, SHORT) if kind == "short" else (TOKENS // length, length))
    return model, {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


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


def race(calls: list[Call]) -> list[float]:
    """Median milliseconds. The first call of each turn is not counted, and fills the queue."""
    times: list[list[float]] = [[] for _ in calls]
    for first, step in itertools.product(range(ROUNDS), range(len(calls))):
        turn, (began, ended) = (first + step) % len(calls), (torch.cuda.Event(enable_timing=True) for _ in range(2))
        calls[turn]()
        began.record()
        for _ in range(CALLS):
            calls[turn]()
        ended.record()
        ended.synchronize()
        times[turn].append(began.elapsed_time(ended) / CALLS)
    return list(map(statistics.median, times))


def peak_mib(call: Call) -> float:
    torch.cuda.reset_peak_memory_stats()
    call()
    return torch.cuda.max_memory_allocated() / 2**20


@torch.no_grad()
def errors(model: torch.nn.Module, batch: Batch, calls: list[Call]) -> list[float]:
    """Of each call and then of eager, relative to the norm of what the same weights give in float32."""
    exact = copy.deepcopy(model).float()(**batch)[0]
    return [((call() - exact).norm() / exact.norm()).item() for call in (*calls, lambda: model(**batch)[0])]


def profile(call: Call) -> str:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        call()
        torch.cuda.synchronize()
    kernels = sorted(profiler.key_averages(), key=lambda x: -x.device_time_total)
    lines = [f"{x.device_time_total:9.0f} us {x.count:4} x {x.key[:100]}" for x in kernels if x.device_time_total]
    return "\n".join([*lines, f"{sum(x.device_time_total for x in kernels):9.0f} us in all"])


def measure(name: str, kind: str, compiled: Any, turn: Any, profiles: bool) -> float:
    """Prints a row, and returns Inductor's time over ours. Processes compile together, and then take turns."""
    try:
        model, batch = build(name, kind)
        calls = [caller(model, batch, kind, backend) for backend in BACKENDS]
        for call in calls * 3:
            call()
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
    finally:
        compiled.wait()
    with turn:
        (ours, theirs), report = race(calls), matweld.backend_report()
        row = f"{name} {kind}: matweld {ours:.3f} ms, Inductor {theirs:.3f} ms, {theirs / ours:.3f} times as fast"
        row += f"; {len(report.programs)} ops, {len(report.unfused)} products left"
        if kind != "short":
            row += "; peak {:.1f} and {:.1f} MiB".format(*map(peak_mib, calls))
        if kind != "training":
            own, other, eager = errors(model, batch, calls)
            row += f"; errors {own:.2e} and {other:.2e}, and eager's {eager:.2e}"
            if not own < 1.2 * eager:
                raise SystemExit(f"{row}: the result is wrong")
        print(row, *([report, *map(profile, calls)] if profiles else []), sep="\n", flush=True)
        torch.cuda.empty_cache()
    return theirs / ours


def cold(name: str, backend: str) -> float:
    """The seconds of a new process's first forward call, with every cache empty."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
        os.environ.update(dict.fromkeys(("MATWELD_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"), cache))
        model, batch = build(name, "forward")
        began = time.perf_counter()
        caller(model, batch, "forward", backend)()
        torch.cuda.synchronize()
        return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", default=",".join(MODELS))
    parser.add_argument("--passes", default="forward,training,short,cold")
    parser.add_argument("--profile", action="store_true", help="print the backend's report and each kernel's time")
    arguments = parser.parse_args()
    names, kinds = arguments.models.split(","), arguments.passes.split(",")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, transformers {transformers.__version__}")
    rows = [(name, kind) for kind in kinds if kind != "cold" for name in names]
    context = multiprocessing.get_context("spawn")
    with (
        context.Manager() as manager,
        ProcessPoolExecutor(len(rows) + 2 * len(names), context, max_tasks_per_child=1) as pool,
    ):
        shared = manager.Barrier(len(rows)), manager.Lock(), arguments.profile
        jobs = {row: pool.submit(measure, *row, *shared) for row in rows}
        speeds = {row: job.result() for row, job in jobs.items()}
        if "forward" in kinds:
            print(
                f"Forward, geometric mean: {statistics.geometric_mean(speeds[name, 'forward'] for name in names):.3f}"
            )
        if "cold" in kinds:
            starts = {name: [pool.submit(cold, name, backend) for backend in BACKENDS] for name in names}
            for name, (ours, theirs) in starts.items():
                print(f"{name} cold: matweld {ours.result():.1f} s, Inductor {theirs.result():.1f} s")


if __name__ == "__main__":
    main()
