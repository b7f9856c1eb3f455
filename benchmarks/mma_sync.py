"""The schedules of sm_80 and sm_120a, compiled for the card that is here, as the tables of docs/targets.md."""

import dataclasses
from collections.abc import Callable

import torch

from matweld import DataType, Program, accuracy
from matweld.bench import bare_gemm
from matweld.codegen.builder import Builder
from matweld.codegen.cuda import print_cuda
from matweld.codegen.expr import BLOCK, THREAD, Var, lift
from matweld.codegen.instructions import memory, mma_sync
from matweld.codegen.ir import KernelIR, Matrix, PointerParam
from matweld.codegen.primitives import as_bits
from matweld.codegen.target import TARGETS, Target
from matweld.runtime import nvrtc
from matweld.runtime.device import target_of
from matweld.runtime.launch import Launcher
from matweld.timer import Replay, race, rotation
from matweld.workloads import Workload

RACES = 3
SIDE = 4096
WARPS = 8


def here(arch: str) -> Target:
    own = target_of(0)
    return dataclasses.replace(TARGETS[arch], arch=own.arch, sm_count=own.sm_count)


def bare_loop() -> tuple[Callable[..., None], float]:
    """Each warp multiplies a 64x64 tile's operands, which stay in registers. Also gives its share of a GEMM's MMAs."""
    card, code = target_of(0), Builder(target_of(0))
    trips = SIDE**3 // (card.sm_count * WARPS * 64 * 64 * 16)
    source, sink = (code.param(PointerParam(Var(name, "char*"), slot)).var for slot, name in enumerate("xy"))
    thread = code.let("thread", BLOCK * 32 * WARPS + THREAD)
    words, sums = code.registers("words", "u32", 32), code.registers("sums", "float", 128)
    with code.unrolled("i", 8) as i:
        code.emit(memory.load("global", 128)(words[i * 4], source + (thread * 8 + i) * 16))
    with code.unrolled("i", 128) as i:
        code.assign(sums[i], 0.0)
    mma = mma_sync.mma(DataType.BFloat16, DataType.BFloat16)
    with code.loop("trip", trips), code.unrolled("i", 4) as i, code.unrolled("j", 8) as j:
        code.emit(mma(sums[i * 32 + j * 4], words[i * 4], words[16 + j * 2]))
    code.emit(memory.store("global", 32)(sink + thread * 4, as_bits(sum((sums[i] for i in range(1, 128)), sums[0]))))
    ir = KernelIR("bare", (), tuple(code.params), (), code.body, 32 * WARPS, lift(card.sm_count), 1, False, 0)
    cubin = nvrtc.compile_source(print_cuda(ir).text, card.arch).cubin
    launch = Launcher(ir, cubin, [Matrix(DataType.BFloat16, (1, 1), (1, 1))] * 2, 0)
    return lambda a, b: launch([a, torch.empty_like(a)], ()), trips * card.sm_count * WARPS * 64 * 64 * 16 / SIDE**3


def checked(work: Workload, arch: str, inputs: list[torch.Tensor]) -> Program:
    fd = work.definition()
    program = fd.compile(inputs, arch=here(arch))
    if not all(check.ok for check in accuracy.compare(fd, inputs, program(*inputs))):
        raise SystemExit(f"{work} is wrong under the schedule of {arch}")
    print(f"{arch} {work.op}: {program.kernels[0].params}")
    return program


def medians(functions: list[Callable[..., object]], inputs: list[torch.Tensor]) -> list[float]:
    sets = rotation(inputs)
    replays = [Replay(function, sets) for function in functions]
    return torch.tensor([race(replays) for _ in range(RACES)]).median(0).values.tolist()


def main() -> None:
    print(torch.cuda.get_device_name())
    work = Workload("square", "matmul", "bf16", "TN", SIDE, SIDE, SIDE)
    inputs, (loop, share) = work.inputs("cuda"), bare_loop()
    programs = {f"The schedule of {arch}": checked(work, arch, inputs) for arch in ("sm_80", "sm_86", "sm_120a")}
    *times, ceiling, cublas = medians([*programs.values(), loop, bare_gemm], inputs)
    ceiling /= share
    print("\n| Kernel | Microseconds | TFLOP/s | Of cuBLAS's speed | Of the bare loop's |\n|---|--:|--:|--:|--:|")
    for name, time in zip([*programs, "A bare loop of mma.sync", "cuBLAS"], [*times, ceiling, cublas], strict=True):
        print(f"| {name} | {time:.1f} | {2 * SIDE**3 / time / 1e6:.0f} | {cublas / time:.2f} | {ceiling / time:.2f} |")

    work = Workload("dual", "swiglu", "bf16", "TN", 2048, 2048, 2048)
    inputs = work.inputs("cuda")
    dual, single = (
        checked(work, "sm_120a", inputs),
        checked(dataclasses.replace(work, op="matmul"), "sm_120a", inputs[:2]),
    )
    both, apart = medians([dual, lambda x, gate, up: (single(x, gate), single(x, up))], inputs)
    print(f"\nThe dual GEMM takes {both:.1f} microseconds, and two single ones {apart:.1f}.")


if __name__ == "__main__":
    main()
