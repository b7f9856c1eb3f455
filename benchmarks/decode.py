"""Few rows and FP8 beside cuBLAS, cuBLASLt and DeepGEMM, as the Markdown tables of docs/decode.md and docs/fp8.md.

DeepGEMM runs if it is installed. Otherwise its times are those that peers.csv states for this card.
"""

import csv
import importlib.util
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from matweld import MatmulParams, accuracy
from matweld.timer import Replay, race, rotation
from matweld.workload_csv import read_workloads
from matweld.workloads import Workload

HERE = Path(__file__).parent
ROWS = read_workloads(HERE / "workloads.csv")
DECODE = [row for row in ROWS if "decode" in row.group + row.name]
FP8 = [row for row in ROWS if row.group == "fp8"]
GROWING = [Workload("", "matmul", "bf16", "TN", m, 4096, 4096) for m in (1, 8, 16, 32, 64, 128, 256, 512)]
FUSIONS = [
    Workload("", op, dtype, "TN", m, 14336, 4096)
    for op, dtype, sizes in (
        ("int8_weights", "bf16", [16]),
        ("int8_swiglu", "bf16", [16]),
        ("blockwise_swiglu", "e4m3", [16, 4096]),
        ("blockwise_swiglu_quantized", "e4m3", [16, 4096]),
    )
    for m in sizes
]
RACES = 3
Contender = tuple[Callable[..., Any], Sequence[torch.Tensor]]


def ours(work: Workload, inputs: list[torch.Tensor] | None = None, **options: Any) -> Contender:
    fd, inputs = work.definition(), inputs or work.inputs("cuda")
    program = fd.compile(inputs, strict=True, **options)
    for check in accuracy.compare(fd, inputs, program(*inputs)):
        if not check.ok:
            raise SystemExit(f"{work} {check}")
    return program, inputs


def times(*contenders: Contender) -> list[float]:
    replays, races = [Replay(function, rotation(inputs)) for function, inputs in contenders], []
    for _ in range(RACES):
        time.sleep(0.1)
        races.append(race(replays))
    return list(map(statistics.median, zip(*races, strict=True)))


def schedule(contender: Contender) -> str:
    params = contender[0].kernels[0].params
    tile = "x".join(map(str, params.cta_tile[:2]))
    return tile + ", swapped" * params.swap_ab + f", K in {params.split_k}" * (params.split_k > 1)


def line(*cells: object) -> None:
    print("|", " | ".join(f"{x:.2f}" if isinstance(x, float) else str(x) for x in cells), "|", flush=True)


def table(*headings: str) -> None:
    print()
    line(*headings)
    print("|---" * len(headings) + "|")


def bandwidth() -> float:
    """Bytes a microsecond: the better of a sum over 2 GiB and a copy of it."""
    x = torch.randn(1 << 29, device="cuda")
    summed, copied = times((torch.sum, [x]), (torch.clone, [x]))
    return x.nbytes / min(summed, copied / 2)


def deepgemm(a: torch.Tensor, b: torch.Tensor, a_scale: torch.Tensor, b_scale: torch.Tensor) -> torch.Tensor:
    out = a.new_empty(len(a), b.shape[1], dtype=torch.bfloat16)
    importlib.import_module("deep_gemm").fp8_gemm_nt((a, a_scale), (b.T, b_scale.T), out)
    return out


def decode_rows(peak: float) -> None:
    table("Row", "M x N x K", "Schedule", "matweld", "cuBLAS", "Speed over cuBLAS's", "Share of the bandwidth")
    speeds = []
    for work in DECODE:
        program, inputs = ours(work)
        mine, theirs = times((program, inputs), work.bare())
        share = sum(x.nbytes for x in (*inputs, *program(*inputs))) / mine / peak
        speeds.append(theirs / mine)
        sizes = f"{work.m}x{work.n}x{work.k}"
        line(work.name, sizes, schedule((program, inputs)), mine, theirs, f"{speeds[-1]:.3f}", f"{share:.0%}")
    line("Geometric mean", *[""] * 4, f"{statistics.geometric_mean(speeds):.3f}", "")


def fp8_rows() -> None:
    card, is_live = torch.cuda.get_device_name().split()[1], importlib.util.find_spec("deep_gemm") is not None
    rows = csv.DictReader((HERE / "peers.csv").read_text().splitlines())
    stated = {row["name"]: float(row["deepgemm"]) for row in rows if (row["card"], row["group"]) == (card, "fp8")}
    peer = f"DeepGEMM{'' if is_live else ', stated'}"
    table("M", "N x K", "Schedule", "matweld", "cuBLASLt", peer, "Speed over cuBLASLt's", "Over DeepGEMM's")
    speeds: dict[str, list[tuple[float, float]]] = {}
    for work in sorted(FP8, key=lambda work: work.m):
        contender = ours(work)
        mine, lt, *live = times(contender, work.bare(), *[(deepgemm, contender[1])] * is_live)
        deep = live[0] if live else stated[work.name]
        line(work.m, f"{work.n}x{work.k}", schedule(contender), mine, lt, deep, lt / mine, deep / mine)
        group = "Up to 64" if work.m <= 64 else "172 and 448" if work.m < 4096 else "4096"
        speeds.setdefault(group, []).append((lt / mine, deep / mine))
    table("M", "Speed over cuBLASLt's", "Its worst row", "Over DeepGEMM's", "Its worst row")
    for group, pairs in speeds.items():
        figures = (measure(own) for own in zip(*pairs, strict=True) for measure in (statistics.geometric_mean, min))
        line(group, *(f"{figure:.3f}" for figure in figures))


def growing_m() -> None:
    table("M", "Swapped", "Not swapped", "The heuristic swaps", "Batch-invariant", "cuBLAS")
    for work in GROWING:
        forced = [ours(work, params=MatmulParams(swap_ab=swap)) for swap in (True, False)]
        swapped, plain, invariant, cublas = times(*forced, ours(work, batch_invariant=True), work.bare())
        swaps = work.definition().compile(forced[0][1]).kernels[0].params.swap_ab
        line(work.m, swapped, plain, "Yes" if swaps else "No", invariant, cublas)


def fusions() -> None:
    table("Fusion", "M", "Schedule", "matweld", "The bare GEMM")
    for work in FUSIONS:
        contender = ours(work)
        line(f"`{work.op}`", work.m, schedule(contender), *times(contender, work.bare()))
    table("M", "a_scale with M contiguous", "With K contiguous")
    for m in (15, 448, 4096):
        work = replace(FP8[0], m=m, n=7168, k=2048)
        a, b, a_scale, b_scale = work.inputs("cuda")
        line(m, *times(*(ours(work, [a, b, scale, b_scale]) for scale in (a_scale, a_scale.contiguous()))))


def main() -> None:
    torch.manual_seed(0)
    peak = bandwidth()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}; microseconds; {peak / 1e6:.2f} TB/s")
    decode_rows(peak)
    fp8_rows()
    growing_m()
    fusions()


if __name__ == "__main__":
    main()
