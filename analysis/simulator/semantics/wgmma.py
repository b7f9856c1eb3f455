"""The warpgroup MMA, as each of its four warps takes part."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from matweld.analysis.descriptors import unit_addresses
from matweld.analysis.rules import LANES, Integers
from matweld.analysis.simulator.faults import Fault
from matweld.analysis.simulator.registers import RegisterFile, Span
from matweld.analysis.simulator.shared import Footprint
from matweld.analysis.simulator.state import Warp

# Each FP8 kind with the exponent of its subnormals.
FP8 = {"e4m3": (torch.float8_e4m3fn, -6), "e5m2": (torch.float8_e5m2, -14)}
FP8_SUM_BITS = 13  # below the leading one


@functools.lru_cache(maxsize=2048)
def _operand(descriptor: int, first_row: int, end_row: int, k_major: bool) -> tuple[Integers, Footprint]:
    """Those rows by 16 of K, as indices of 16-bit elements in shared memory."""
    units = unit_addresses(descriptor, end_row, k_major)[first_row // 8 :]
    elements = (units[..., None] // 2 + np.arange(8)).transpose((0, 2, 1, 3) if k_major else (0, 3, 1, 2))
    return elements.reshape(-1, 16), Footprint.of(units, 16)


@functools.cache
def _fragment(n: int) -> Integers:
    """Where each (register, lane) lies within a warp's row-major 16 x `n`."""
    register = np.arange(n // 2)[:, None]
    row, column = LANES // 4 + 8 * (register // 2 % 2), 8 * (register // 4) + 2 * (LANES % 4) + register % 2
    return row * n + column


@functools.cache
def _floats(kind: str) -> Any:
    """The value of each pattern of 16 bits, or of 8."""
    if kind in FP8:
        return torch.arange(256, device="cpu").byte().view(FP8[kind][0]).float().numpy()
    bits = np.arange(1 << 16, dtype=np.uint32)
    return bits.astype(np.uint16).view(np.float16).astype(np.float32) if kind == "f16" else (bits << 16).view("f4")


def _values(kind: str, halves: Any) -> Any:
    """Rows of 16 halves as floats. TF32 takes two for a value, and ignores its last 13 bits."""
    if kind in FP8:
        return _floats(kind).take(halves.view(np.uint8))
    return (halves.view(np.uint32) & 0xFFFFE000).view(np.float32) if kind == "tf32" else _floats(kind).take(halves)


def _narrow_sum(kinds: tuple[str, str], a: Any, b: Any, before: Any) -> Any:
    """FP8's products and the accumulator are each cut off 13 bits below the largest exponent, and so is their sum."""

    def exponents(x: Any, least: int) -> Any:
        return np.where(x == 0, -300, np.maximum(np.frexp(x)[1] - 1, least)).astype(np.int16)

    of_a, of_b = (exponents(x, FP8[kind][1]) for x, kind in zip((a, b), kinds, strict=True))
    largest = np.maximum((of_a[:, None] + of_b).max(-1), exponents(before, -126)).clip(-100)
    per_unit = np.ldexp(np.float32(1), FP8_SUM_BITS - largest)
    total = (np.trunc(a[:, None] * b * per_unit[..., None]).sum(-1) + np.trunc(before * per_unit)) / per_unit
    return (total.view(np.int32) & -1 << 23 - FP8_SUM_BITS).view(np.float32)


def _take(warp: Warp, registers: Span) -> None:
    file, own = registers
    if not file.is_fenced:
        raise Fault("fence", f"has no wgmma.fence between it and the last ordinary access of {file.name}")
    file.in_flight[own] += 1
    file.unpinned[own], file.wgmma = True, warp.site


def _halves_in(registers: Span) -> Any:
    """Gives A's registers back. Their halves lie as an accumulator's 16 columns do."""
    file, own = registers
    file.in_flight[own] -= 1
    file.unpinned[own] = file.in_flight[own] > 0
    halves = np.empty(16 * 16, np.uint16)
    words = file.values[own].astype(np.int64)
    halves[_fragment(16)] = np.stack([words & 0xFFFF, words >> 16], 1).reshape(8, 32)
    return halves.reshape(16, 16)


def _mma(
    warp: Warp, n: int, kinds: tuple[str, str], a_k_major: bool, b_k_major: bool, d: Span, a: Any, b: int, add: Any
) -> None:
    warp.require_converged()
    (file, own), first_row, add, halves = d, warp.index % 4 * 16, warp.same(add), warp.cta.smem.halves
    shared = [_operand(warp.same(b), 0, n, b_k_major)]
    _take(warp, d)
    if isinstance(a, Span):
        _take(warp, a)
    else:
        shared.insert(0, _operand(warp.same(a), first_row, first_row + 16, a_k_major))

    def multiply() -> None:
        rows = _halves_in(a) if isinstance(a, Span) else halves.take(shared[0][0])
        left, right = _values(kinds[0], rows), _values(kinds[1], halves.take(shared[-1][0]))
        before = np.zeros((16, n), np.float32)
        if add:
            before.put(_fragment(n), file.values[own])
        # In float64 the order of a sum hardly ever shows, and so neither does the macro's shape.
        total = (
            _narrow_sum(kinds, left, right, before) if kinds[0] in FP8 else np.dot(left.astype("f8"), right.T) + before
        )
        file.values[own] = total.take(_fragment(n))
        file.in_flight[own] -= 1

    event = warp.mmas.add(multiply, warp)
    for operand, (_, footprint) in enumerate(shared):
        warp.access(warp.cta, footprint, False, event, is_async=True, operand=operand)
    warp.cta.wgmmas.setdefault((warp.statement, warp.index // 4), (warp.site, [0] * 4))[1][warp.index % 4] += 1


def _fence(warp: Warp) -> None:
    warp.require_converged()
    for value in warp.values.values():
        if isinstance(value, RegisterFile):
            value.is_fenced = True


def _commit(warp: Warp) -> None:
    warp.require_converged()
    warp.mmas.commit()


def _wait(warp: Warp, pending: int) -> None:
    warp.require_converged()
    warp.knowledge.learn(warp.active, warp.mmas.wait(pending))


def _pin(warp: Warp, register: Span) -> None:
    register.file.require_idle(register.indices)
    register.file.unpinned[register.indices] = False


HANDLERS: dict[str, Callable[..., None]] = {
    "wgmma": _mma,
    "wgmma.fence": _fence,
    "wgmma.commit": _commit,
    "wgmma.wait": _wait,
    "pin": _pin,
}
