"""CUDA C++ to a cubin. PTX alone would skip ptxas, whose log is where spills and serialized wgmmas show."""

import re
from dataclasses import dataclass

from cuda.bindings import nvrtc

from matweld.fusion.errors import CudaError

VERSION: tuple[int, int] = nvrtc.nvrtcVersion()[1:]


@dataclass(frozen=True)
class Binary:
    cubin: bytes
    ptx: str
    log: str


@dataclass(frozen=True)
class Resources:
    registers: int  # of each thread at launch
    spill_bytes: int
    smem_bytes: int
    threads: int
    warnings: tuple[str, ...]  # ptxas's C75xx messages, each a loss of speed


def options(arch: str, contracts: bool) -> tuple[str, ...]:
    # A hit in NVRTC's own cache would come back without ptxas's log.
    usual = f"--gpu-architecture={arch}", "--std=c++17", "--ptxas-options=--verbose", "--no-cache"
    return usual if contracts else (*usual, "--fmad=false")


def compile_source(source: str, arch: str, contracts: bool = True) -> Binary:
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"matweld.cu", 0, [], [])

    def fetch(part: str) -> bytes:
        buffer = bytearray(getattr(nvrtc, f"nvrtcGet{part}Size")(program)[1])
        getattr(nvrtc, f"nvrtcGet{part}")(program, buffer)
        return bytes(buffer)

    try:
        flags = [flag.encode() for flag in options(arch, contracts)]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), flags)
        log = fetch("ProgramLog").rstrip(b"\0").decode()
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise CudaError(f"NVRTC failed with {status.name}:\n{log}")
        return Binary(fetch("CUBIN"), fetch("PTX").rstrip(b"\0").decode(), log)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def resources(log: str, smem_bytes: int, threads: int) -> Resources:
    registers, spills = re.search(r"Used (\d+) registers", log), re.search(r"(\d+) bytes spill stores", log)
    if registers is None or spills is None:
        raise CudaError(f"ptxas's log does not give the kernel's registers:\n{log}")
    warnings = tuple(line for line in log.splitlines() if re.search(r"C75\d\d", line))
    return Resources(int(registers[1]), int(spills[1]), smem_bytes, threads, warnings)
