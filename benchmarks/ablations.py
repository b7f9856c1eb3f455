"""What warp specialization and each way of storing are worth, as the Markdown tables of docs/benchmarks.md."""

import warnings
from pathlib import Path

import torch

from matweld import BankConflictWarning, MatmulParams, Program, accuracy
from matweld.bench import bare_gemm
from matweld.timer import Replay, race, rotation
from matweld.workload_csv import read_workloads
from matweld.workloads import Workload

ROWS = {row.name: row for row in read_workloads(Path(__file__).with_name("workloads.csv")) if row.group == "plain"}
TILE = dict(cta_tile=(128, 256, 64), warp_tile=(64, 256, 64), stages=4, cluster=(2, 1), tile_group=8, persistent=True)
STORES = {
    "Direct from registers": dict(smem_epilogue=False),
    "Plain shared stores": dict(smem_epilogue=True, stmatrix=False, epilogue_swizzle=128),
    "stmatrix x2": dict(stmatrix="x2", epilogue_swizzle=128),
    "stmatrix x4": dict(stmatrix="x4", epilogue_swizzle=128),
    "stmatrix x4, unswizzled": dict(stmatrix="x4", epilogue_swizzle=0),
}


def compete(work: Workload, variants: list[dict]) -> tuple[list[Program], list[float], float]:
    fd, sets = work.definition(), rotation(work.inputs("cuda"))
    programs = [fd.compile(sets[0], params=MatmulParams(**variant)) for variant in variants]
    for variant, program in zip(variants, programs, strict=True):
        (check,) = accuracy.compare(fd, sets[0], program(*sets[0]))
        if not check.ok:
            raise SystemExit(f"{work.name} with {variant} {check}")
    *times, cublas = race([Replay(function, sets) for function in (*programs, bare_gemm)])
    return programs, times, cublas


def main() -> None:
    warnings.simplefilter("ignore", BankConflictWarning)
    print(torch.cuda.get_device_name())
    print("\n| Row | With a producer warp | Without | cuBLAS |\n|---|--:|--:|--:|")
    for name in ("square-4096", "square-8192", "square-10240", "deep-14336"):
        _, times, cublas = compete(ROWS[name], [TILE | dict(warp_specialized=on) for on in (True, False)])
        print(f"| {name} | {times[0]:.1f} | {times[1]:.1f} | {cublas:.1f} |")

    programs, times, cublas = compete(ROWS["hsh-nt"], [TILE | store for store in STORES.values()])
    print(
        "\n| Store | Microseconds | Ways | The store's wavefronts | All wavefronts | Ideal |\n|---|--:|--:|--:|--:|--:|"
    )
    for name, program, time in zip(STORES, programs, times, strict=True):
        report = program.kernels[0].bank_conflicts()
        stored = sum(access.wavefronts for access in report.accesses if access.write)
        counts = f"{stored:,} | {report.wavefronts:,} | {report.ideal_wavefronts:,}"
        print(f"| {name} | {time:.1f} | {report.max_ways} | {counts} |")
    print(f"| cuBLAS | {cublas:.1f} | | | | |")


if __name__ == "__main__":
    main()
