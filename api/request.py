"""The options and the target that a program is compiled with."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from matweld import tuning
from matweld.codegen.target import SM_90A, Target, target_named
from matweld.codegen.toolchain import nvrtc
from matweld.fusion.errors import InputError
from matweld.lowering.tuned import Tunable
from matweld.runtime.device import arch_of, target_of
from matweld.runtime.steps import Tuned
from matweld.scheduler.params import MatmulParams


@dataclass(frozen=True)
class Request:
    """The arguments of `compile`, less the inputs."""

    arch: str | Target | None = None
    params: MatmulParams | None = None
    strict: bool = False
    watchdog: bool = False
    tf32: bool | None = None  # None follows PyTorch's setting at each call
    batch_invariant: bool = False
    is_training: bool = False  # true for the forward and the backward pass of a call that needs a gradient
    tuner: Callable[[torch.device, Tunable], Tuned | None] | None = None


def checked_request(
    arch: str | Target | None = None,
    params: MatmulParams | None = None,
    strict: bool = False,
    watchdog: bool = False,
    tf32: bool | None = None,
    batch_invariant: bool = False,
    autotune: bool = False,
) -> Request:
    if not isinstance(arch, str | Target | None):
        raise InputError(f'arch must be a name such as "sm_90a", not {arch!r}')
    if not isinstance(params, MatmulParams | None):
        raise InputError(f"params must be a MatmulParams, not {type(params).__name__}")
    if not isinstance(tf32, bool | None):
        raise InputError(f"tf32 must be True, False, or None to follow PyTorch's setting, not {tf32!r}")
    if not isinstance(autotune, bool):
        raise InputError(f"autotune must be True or False, not {autotune!r}; MATWELD_TUNING_FILE names the file")
    tuner = tuning.tuned if autotune else None
    return Request(arch, params, bool(strict), bool(watchdog), tf32, bool(batch_invariant), tuner=tuner)


def chosen_target(arch: str | Target | None, device: torch.device) -> Target:
    """Resolves `arch` for tensors on `device` and this process's NVRTC. A GPU's own target has its SM count."""
    target = arch if isinstance(arch, Target) else _card(arch, device)
    return _for_nvrtc(target, nvrtc.VERSION)


@functools.cache
def _for_nvrtc(target: Target, version: tuple[int, int]) -> Target:
    """Programs share the one object, which the scheduler's caches then find without comparing its fields."""
    return replace(target, nvrtc=max(version, target.oldest_nvrtc))


def _card(arch: str | None, device: torch.device) -> Target:
    named = None if arch is None else target_named(arch)
    if device.type == "cuda" and (named is None or named.arch == arch_of(device.index)):
        return target_of(device.index)
    return named or SM_90A
