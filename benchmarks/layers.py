"""Times the losses and expert layers of layers.csv under the backend, under plain torch.compile and as bare GEMMs.

python benchmarks/layers.py [--only qwen3-30b,mixtral] [--passes forward,training] [--models qwen3-30b] [--profile]
                            [--json results/layers.json]                                              # needs a GPU
"""

import argparse
import contextlib
import csv
import functools
import itertools
import multiprocessing
import os
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from turns import BACKENDS, COMPILE_SECONDS, Row, host_milliseconds, peak_mib, profile, race, save, take_turns

import matweld

ROUNDS, CALLS = 7, 2
DECODE_TOKENS = 64  # a row with no more is a step of decoding: it has no backward pass, and runs in a CUDA graph
EAGER_TOKENS = 8192
MAX_DIFFERENCE = 0.02  # from each of eager's results, in relative norm
LARGE_ELEMENTS = 1 << 32  # two layers with tensors of this size do not fit a card at once
ALONE = multiprocessing.Lock()
Call = Callable[[], Sequence[torch.Tensor]]


class Layer(NamedTuple):
    """A loss has no experts, and its `width` is the vocabulary."""

    group: str
    tokens: int
    hidden: int
    width: int
    experts: int
    top_k: int


def read_layers(path: Path) -> dict[str, Layer]:
    rows = csv.DictReader(path.read_text().splitlines())
    return {x["name"]: Layer(x["group"], *(int(x[size] or 0) for size in Layer._fields[1:])) for x in rows}


def loss(x: torch.Tensor, w: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(F.linear(x, w).float(), target)


def experts(
    x: torch.Tensor, gate_up: torch.Tensor, down: torch.Tensor, scores: torch.Tensor, ids: torch.Tensor
) -> torch.Tensor:
    count, (tokens, k) = len(gate_up), ids.shape
    chosen, order = ids.flatten().sort()
    ends = torch.histc(chosen.float(), count, 0, count - 1).cumsum(0, dtype=torch.int32)
    gate, up = F.grouped_mm(x[order // k], gate_up.mT, offs=ends).chunk(2, -1)
    y = F.grouped_mm(F.silu(gate) * up, down.mT, offs=ends) * scores.flatten()[order, None].to(x.dtype)
    back = torch.empty_like(order)
    back[order] = torch.arange(tokens * k, device=x.device)
    return y[back].view(tokens, k, -1).sum(1)


def normal(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def inputs_of(layer: Layer) -> list[torch.Tensor]:
    """Each expert has a bias of its own in the router's logits, so the load is uneven."""
    torch.manual_seed(0)
    if not layer.experts:
        target = torch.randint(layer.width, (layer.tokens,), device="cuda")
        return [normal(layer.tokens, layer.hidden), normal(layer.width, layer.hidden).mul_(layer.hidden**-0.5), target]
    logits = torch.randn(layer.tokens, layer.experts, device="cuda") + 0.3 * torch.randn(layer.experts, device="cuda")
    scores, ids = logits.softmax(-1).topk(layer.top_k)
    gate_up = normal(layer.experts, 2 * layer.width, layer.hidden).mul_(layer.hidden**-0.5)
    down = normal(layer.experts, layer.hidden, layer.width).mul_(layer.width**-0.5)
    return [normal(layer.tokens, layer.hidden), gate_up, down, scores, ids]


def caller(function: Any, inputs: list[torch.Tensor], gradient: torch.Tensor | None) -> Call:
    """Its results are the output and, if the output has a `gradient`, those of all inputs but the ids."""

    def call() -> Sequence[torch.Tensor]:
        y = function(*inputs)
        return [y] if gradient is None else [y.detach(), *torch.autograd.grad(y, inputs[:-1], gradient)]

    return call


def bare_gemms(layer: Layer, gate_up: torch.Tensor, down: torch.Tensor, is_training: bool) -> Call:
    """The layer's GEMMs alone in cuBLAS, with the same number of rows for each expert."""
    rows = layer.tokens * layer.top_k // layer.experts
    x, a = normal(layer.experts, rows, layer.hidden), normal(layer.experts, rows, layer.width)

    @torch.no_grad()
    def call() -> Sequence[torch.Tensor]:
        h, y = x @ gate_up.mT, a @ down.mT
        return [y @ down, y.mT @ a, h @ gate_up, h.mT @ x] if is_training else [y]

    return call


def bare_head(x: torch.Tensor, w: torch.Tensor, is_training: bool) -> Call:
    """The loss's GEMMs alone in cuBLAS. The logits stand in for their gradient."""

    @torch.no_grad()
    def call() -> Sequence[torch.Tensor]:
        logits = x @ w.T
        return [logits @ w, logits.T @ x] if is_training else [logits]

    return call


def in_parts(inputs: list[torch.Tensor], gradient: torch.Tensor | None) -> list[torch.Tensor]:
    """Eager's results of the loss, as the mean over equal parts of the tokens, since its logits may not fit."""
    (x, w, target), count = inputs, -(-len(inputs[0]) // EAGER_TOKENS)
    parts = zip(x.chunk(count), target.chunk(count), strict=True)
    results = list(zip(*(caller(loss, [own, w, targets], gradient)() for own, targets in parts), strict=True))
    joined = [torch.cat(own) if position == 1 else sum(x.float() for x in own) for position, own in enumerate(results)]
    return [x / count for x in joined]


def captured(call: Call) -> Call:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = call()

    def replay() -> Sequence[torch.Tensor]:
        graph.replay()
        return results

    return replay


def host_microseconds(call: Call) -> float:
    return 1000 * statistics.median(host_milliseconds(call) for _ in range(ROUNDS))


def difference(ours: torch.Tensor, eager: torch.Tensor) -> float:
    norm = functools.partial(torch.linalg.vector_norm, dtype=torch.float32)
    return (norm(ours - eager) / norm(eager)).item()


def prepared(name: str, layer: Layer, kind: str, profiles: bool) -> Callable[[], Row]:
    """Compiles the layer with both backends, and returns the function that checks and measures it."""
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # the other rows use the other cores
    inputs, is_training = inputs_of(layer), kind == "training"
    for x in inputs[:-1]:
        x.requires_grad_(is_training)
    gradient = normal(layer.tokens, layer.hidden) if layer.experts else torch.ones((), device="cuda")
    function, gradient = experts if layer.experts else loss, gradient if is_training else None
    compiled = {x: torch.compile(function, backend=x, fullgraph=True, dynamic=False) for x in BACKENDS}
    calls = {backend: caller(own, inputs, gradient) for backend, own in compiled.items()}
    with ALONE if layer.tokens * layer.width > LARGE_ELEMENTS else contextlib.nullcontext():
        for call in calls.values():
            call()
        torch.cuda.empty_cache()

    def measure() -> Row:
        peaks = {backend: peak_mib(call) for backend, call in calls.items()}
        bare = bare_gemms(layer, *inputs[1:3], is_training) if layer.experts else bare_head(*inputs[:2], is_training)
        contenders = calls | {"bare": bare}
        contenders["bare"]()
        if layer.tokens <= DECODE_TOKENS:
            contenders = {who: captured(call) for who, call in contenders.items()}
        eager = caller(experts, inputs, gradient)() if layer.experts else in_parts(inputs, gradient)
        differences = [difference(*pair) for pair in zip(contenders["matweld"](), eager, strict=True)]
        times = dict(zip(contenders, race(list(contenders.values()), ROUNDS, CALLS), strict=True))
        hosts = {backend: host_microseconds(contenders[backend]) for backend in BACKENDS}
        row = {"milliseconds": times, "peak_mib": peaks, "host_microseconds": hosts, "differences": differences}
        row |= {"speed": times["inductor"] / times["matweld"], "unfused": matweld.backend_report().unfused}
        if not all(x < MAX_DIFFERENCE for x in differences):
            row["error"] = f"its results differ from eager's by {differences}"
        print(f"{name} {kind}: {described(row)}", flush=True)
        if profiles:
            print(matweld.backend_report(), *(f"{who}:\n{profile(x)}" for who, x in contenders.items()), sep="\n")
            print(flush=True)
        return row

    return measure


def described(row: Row) -> str:
    times = ", ".join(f"{who} {milliseconds:.3f}" for who, milliseconds in row["milliseconds"].items())
    peaks, hosts = (" and ".join(f"{x:.0f}" for x in row[key].values()) for key in ("peak_mib", "host_microseconds"))
    checks = f"{max(row['differences']):.1e} from eager; {len(row['unfused'])} products left"
    return f"{row['speed']:.3f} times as fast; {times} ms; peak {peaks} MiB; host {hosts} us; {checks}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=Path, default=Path(__file__).with_name("layers.csv"))
    parser.add_argument("--only", help="the names of some rows")
    parser.add_argument("--passes", default="forward,training")
    parser.add_argument("--profile", action="store_true", help="print the backend's report and each kernel's time")
    parser.add_argument("--json", type=Path, help="put the rows into this file, as they come")
    parser.add_argument("--compile-seconds", type=float, default=COMPILE_SECONDS, help="drop rows that need longer")
    arguments = parser.parse_args()
    layers, kinds = read_layers(arguments.layers), arguments.passes.split(",")
    names = list(layers) if arguments.only is None else list(filter(None, arguments.only.split(",")))
    if unknown := [*(x for x in names if x not in layers), *(x for x in kinds if x not in ("forward", "training"))]:
        parser.error(f"{unknown[0]} is neither a row ({', '.join(layers)}) nor a pass (forward, training)")
    jobs = {}
    for kind in kinds:
        for name in names:
            if kind == "forward" or layers[name].tokens > DECODE_TOKENS:
                jobs[name, kind] = functools.partial(prepared, name, layers[name], kind, arguments.profile)
    rows = []
    for row in take_turns(jobs, arguments.compile_seconds):
        rows.append(row)
        if arguments.json:
            save(row, arguments.json)
    timed = [x for x in rows if "error" not in x and layers[x["name"]].tokens > DECODE_TOKENS]
    for group, kind in itertools.product(("loss", "experts"), kinds):
        if own := [x for x in timed if x["pass"] == kind and layers[x["name"]].group == group]:
            mean = statistics.geometric_mean(x["speed"] for x in own)
            print(f"{group.capitalize()}, {kind}, on {own[0]['card']}: geometric mean of {len(own)} layers {mean:.3f}")
    if any("error" in row for row in rows):
        raise SystemExit(1)


if __name__ == "__main__":
    main()
