"""Times large GEMMs beside cuBLAS while another kernel holds 16 SMs, as NCCL does in distributed training.

python benchmarks/shared_card.py     # needs a GPU
"""

import torch
from cuda.bindings import driver
from measuring import Contender, checked, schedule, table

from matweld import MatmulParams
from matweld.cli.workloads import Workload
from matweld.codegen.toolchain import cache
from matweld.runtime import device
from matweld.runtime.driver import checked as called
from matweld.runtime.functions import LoadedKernel
from matweld.tuning.timer import Replay, race, rotation

HELD_SMS = 16
# Each CTA takes all of an SM's shared memory, and stays until the word is set, or for two seconds.
HOLDER = """extern "C" __global__ void hold(volatile int* done) {
  for (const long long began = clock64(); !*done && clock64() - began < 4000000000;) __nanosleep(20000);
}"""
SIZES = (4096, 4096, 4096), (8192, 8192, 8192), (4096, 14336, 4096), (8192, 4096, 14336), (16384, 3072, 1024)


def main() -> None:
    done, side, target = torch.zeros(1, dtype=torch.int32, device="cuda"), torch.cuda.Stream(), device.target_of(0)
    holder = LoadedKernel(cache.compiled(HOLDER, target.arch).cubin, "hold", target.smem_bytes, 0)
    done.fill_(0)  # loading that kernel later would wait for the holder
    address, rows = torch.tensor([done.data_ptr()]), []
    arguments = torch.tensor([address.data_ptr()])
    for m, n, k in SIZES:
        work = Workload("", "matmul", "bf16", "TN", m, n, k)
        ours = checked(work)
        other = checked(work, ours.inputs, params=MatmulParams(dynamic_tiles=False))
        sets = rotation(ours.inputs)
        replays = [Replay(x.function, sets) for x in (Contender(torch.matmul, ours.inputs), ours, other)]
        free = race(replays)
        done.zero_()
        torch.cuda.synchronize()
        shape = HELD_SMS, 1, 1, 32, 1, 1, target.smem_bytes
        called(driver.cuLaunchKernel(holder.handle, *shape, side.cuda_stream, arguments.data_ptr(), 0))
        held = race(replays)
        assert not side.query(), "the SMs were held throughout"
        done.fill_(1)
        torch.cuda.synchronize()
        rows.append([f"{m}, {n}, {k}", schedule(ours.function.kernels[0].params.given()), *free, *held])
    headings = [
        f"{state}: {who}" for state in ("Free", "Held") for who in ("cuBLAS", "matweld", "`dynamic_tiles=False`")
    ]
    print(torch.cuda.get_device_name(), table(["M, N, K", "Schedule", *headings], rows, 2), sep="\n")


if __name__ == "__main__":
    main()
