"""A CUDA device as a Target, and the driver calls that everything else here shares."""

import dataclasses
import functools
import warnings
from typing import Any

import torch
from cuda.bindings import driver

from matweld.codegen.target import SM_90A, TARGETS, Target, either
from matweld.fusion.errors import CudaError, InputError


def checked(result: tuple[Any, ...]) -> Any:
    """The value of a driver call."""
    if result[0] != driver.CUresult.CUDA_SUCCESS:
        raise CudaError(f"the CUDA driver returned {result[0].name}")
    return result[-1]


@functools.cache
def arch_of(index: int) -> str:
    major, minor = torch.cuda.get_device_capability(index)
    return f"sm_{major}{minor}" + "a" * (major >= 9)


@functools.cache
def target_of(index: int) -> Target:
    card, arch = torch.cuda.get_device_properties(index), arch_of(index)
    if arch not in TARGETS:
        raise InputError(
            f"cuda:{index} is an {card.name} ({arch}), and kernels run on {either(TARGETS)};"
            " CPU tensors run in the simulator"
        )
    return dataclasses.replace(
        TARGETS[arch],
        sm_count=card.multi_processor_count,
        l2_bytes=card.L2_cache_size,
        dram_gb_per_s=round(0.9 * 2 * card.memory_clock_rate * card.memory_bus_width / 8e6),  # what a copy reaches
    )


def is_available() -> bool:
    """Whether the current device runs matweld's kernels."""
    return torch.cuda.is_available() and arch_of(torch.cuda.current_device()) in TARGETS


@functools.cache
def announce(arch: str) -> None:
    """Once in a process, before the first launch on a kind of card that no kernel has been run on."""
    if arch != SM_90A.arch:
        warnings.warn(
            f"matweld's kernels for {arch} are compiled and simulated, but its authors have run none on such a card;"
            " `matweld selftest` checks them against PyTorch on yours in about a minute",
            stacklevel=2,
        )


@functools.cache
def primary_context(index: int) -> Any:
    """The context that PyTorch uses."""
    return checked(driver.cuDevicePrimaryCtxRetain(checked(driver.cuDeviceGet(index))))
