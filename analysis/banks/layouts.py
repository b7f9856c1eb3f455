"""The swizzles and paddings that are tried against a conflict, and how a fix words them."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from matweld.analysis.banks.rules import LANES, WAVEFRONT, Flags, Integers
from matweld.codegen.layout import Swizzle
from matweld.fusion.errors import counted

MAX_PITCHES = 12  # that are tried with every padding
_TMA_SWIZZLES = {Swizzle(1, 4, 3): 32, Swizzle(2, 4, 3): 64, Swizzle(3, 4, 3): 128}


def swizzles_within(last: int, unit: int) -> list[Swizzle]:
    """Lists swizzles that keep `unit` bytes together: TMA's first, then those that change the fewest bits."""
    others = (
        Swizzle(bits, base, shift)
        for bits in range(1, 6)
        for base in range(7 - bits, unit.bit_length() - 2, -1)
        for shift in range(bits, last.bit_length() - base)
    )
    return [*_TMA_SWIZZLES, *others]


def swizzle_text(swizzle: Swizzle, element: int) -> tuple[str, dict[str, int]]:
    """Returns a fix's description and its changes."""
    in_elements = replace(swizzle, base=swizzle.base - element.bit_length() + 1)
    known = f" (TMA's {_TMA_SWIZZLES[swizzle]}-byte swizzle)" if swizzle in _TMA_SWIZZLES else ""
    return (
        f"use {in_elements} on {element}-byte elements{known}, which in bytes is"
        f" address ^ (address >> {swizzle.shift} & {swizzle.mask:#x})",
        {"swizzle_bits": swizzle.bits, "swizzle_base": swizzle.base, "swizzle_shift": swizzle.shift},
    )


def pitches_between(addresses: Integers, active: Flags) -> list[int]:
    """Lists the gaps between lanes that may be the length of a row."""
    partners = (LANES ^ 1 << bit for bit in range(5))
    gaps = {int(gap) for other in partners for gap in (addresses[other] - addresses)[active & active[other]]}
    return sorted(gap for gap in gaps if gap >= WAVEFRONT // 4)


def paddings(pitches: Iterable[int], unit: int, size: int) -> Iterator[tuple[int, int]]:
    """Yields pairs of a pitch below `size` and a padding, which both keep `unit` bytes together."""
    fitting = [pitch for pitch in dict.fromkeys(pitches) if unit < pitch < size and pitch % unit == 0]
    for pitch in fitting[:MAX_PITCHES]:
        yield from ((pitch, pad) for pad in range(unit, min(WAVEFRONT, pitch), unit))


def padded(pitch: int, pad: int, addresses: Integers) -> Integers:
    return addresses + addresses // pitch * pad


def padding_text(pitch: int, pad: int, element: int) -> tuple[str, dict[str, int]]:
    """Returns a fix's description and its changes."""
    elements = f"{counted(pad // element, 'element')} of {element}"
    return (
        f"pad by {pad} bytes ({elements}) after every {pitch} bytes, which is address + address / {pitch} * {pad}",
        {"pitch_bytes": pitch, "padding_bytes": pad},
    )
