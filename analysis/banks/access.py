"""A user's own access: what it costs, and the changes of layout that remove its conflict."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import numpy as np

from matweld.analysis.banks.layouts import (
    padded,
    padding_text,
    paddings,
    pitches_between,
    swizzle_text,
    swizzles_within,
)
from matweld.analysis.banks.notation import CuteLayout, read_addresses, read_index, read_layout
from matweld.analysis.banks.report import AccessReport, BankReport, Fix, Sample, Skipped
from matweld.analysis.banks.rules import LANES, WAVEFRONT, WORD, BankRule, Flags, Integers, Unanalysed, cost_of, rule_of
from matweld.codegen.layout import flatten
from matweld.fusion.errors import InputError

Addresses = Iterable[int | None] | str


def wavefronts(instruction: str, addresses: Addresses, *, sources: Addresses | None = None) -> int:
    """Counts the wavefronts of one instruction, given each lane's byte address, or None for an idle lane.

    `sources` are the global addresses of a cp.async. By default they are consecutive. An access that
    `bank_conflicts` would leave unanalysed raises an InputError.
    """
    access = _WarpAccess.of(rule_of(instruction), addresses, sources)
    return int(cost_of(access.rule, access.addresses, access.active, access.sources).wavefronts)


def bank_conflicts(
    instruction: str,
    addresses: Addresses | None = None,
    *,
    index: str | None = None,
    layout: str | None = None,
    element_bytes: int | None = None,
    sources: Addresses | None = None,
) -> BankReport:
    """Reports on one warp-wide access, with fixes. docs/banks.md gives the notation.

    Give 32 byte `addresses`; or an `index` in elements, as an expression in `lane`; or a CuTe `layout`, whose
    coordinate is `index` or else `lane`. An element has the size of the instruction's type, or `element_bytes`.
    """
    rule = rule_of(instruction)
    if (addresses is None) == (index is None and layout is None):
        raise InputError("give either the addresses, or an index, a layout or both")
    if element_bytes is not None and (type(element_bytes) is not int or element_bytes not in (1, 2, 4, 8, 16)):
        raise InputError(f"element_bytes must be 1, 2, 4, 8 or 16, not {element_bytes!r}")
    cute = None if layout is None else read_layout(layout)
    if cute and cute.pointer_bytes and element_bytes not in (None, cute.pointer_bytes):
        raise InputError(f"the layout's elements have {cute.pointer_bytes} bytes, but element_bytes is {element_bytes}")
    element = element_bytes or (cute and cute.pointer_bytes) or rule.element
    located = _located(rule, index, cute, element) if addresses is None else addresses
    plain = given = _WarpAccess.of(rule, located, sources)
    if not plain.active.any():
        raise InputError("every lane is idle, so there is no access to report on")
    if cute is not None:
        given = _WarpAccess.of(rule, plain.moved(cute.swizzled(plain.addresses, element)).listed, plain.sources)
    report = given.report()
    if not report.conflicts:
        return report
    prefix = "drop the layout's swizzle, and " if cute and cute.swizzle else ""
    remedies = [(prefix, _swizzles(plain, element)), (prefix, _paddings(plain, element, cute))]
    if rule.by_lines:
        remedies[1:] = [("", _alignments(given)), (prefix, _packings(plain, element, cute))]
    found = ((start, next((fix for fix in remedy if fix.report.is_clean), None)) for start, remedy in remedies)
    return replace(
        report, fixes=tuple(replace(fix, description=start + fix.description) for start, fix in found if fix)
    )


def _located(rule: BankRule, index: str | None, cute: CuteLayout | None, element: int) -> list[int | None]:
    """Returns each lane's byte address before any swizzle."""
    places, base = read_index("lane" if index is None else index)[: rule.lanes], cute.pointer if cute else 0
    if cute is not None:
        places = [None if place is None else cute.element(place, lane) for lane, place in enumerate(places)]
    elif any(isinstance(place, tuple) for place in places):
        raise InputError("an index with commas is a coordinate, and needs a layout")
    return [None if place is None else base + place * element for place in places] + [None] * (32 - rule.lanes)


@dataclass(frozen=True)
class _WarpAccess:
    rule: BankRule
    addresses: Integers
    active: Flags
    sources: Integers | None

    @staticmethod
    def of(rule: BankRule, addresses: Addresses, sources: Addresses | None) -> "_WarpAccess":
        values, active = _lanes(rule, addresses, "address", 32)
        if rule.kind == "matrix" and not active[: rule.lanes].all():
            lane = np.flatnonzero(~active)[0]
            raise InputError(f"{rule.name} takes an address from each of lanes 0-{rule.lanes - 1}, but {lane} is idle")
        if sources is None:
            return _WarpAccess(rule, values, active, LANES * rule.width if rule.by_lines else None)
        if rule.kind != "copy":
            raise InputError(f"only cp.async has sources, and this is {rule.name}")
        origins, given = _lanes(rule, sources, "source", 63)
        if (active & ~given).any():
            raise InputError(f"lane {np.flatnonzero(active & ~given)[0]} has an address but no source")
        return _WarpAccess(rule, values, active, origins)

    @property
    def listed(self) -> list[int | None]:
        return [int(address) if active else None for address, active in zip(self.addresses, self.active, strict=True)]

    def moved(self, addresses: Integers) -> "_WarpAccess":
        return replace(self, addresses=addresses)

    def clean_at(self, moves: list[Integers]) -> list[bool]:
        """Says which of these candidate addresses may give a clean report, by pricing them all in one call.

        One unmeasured cp.async.cg would fail that call for all, so their reports alone decide.
        """
        if self.rule.by_lines or not moves:
            return [True] * len(moves)
        addresses = np.stack(moves)
        active = np.broadcast_to(self.active, addresses.shape)
        sources = None if self.sources is None else np.broadcast_to(self.sources, addresses.shape)
        return list(cost_of(self.rule, addresses, active, sources).ways == 1)

    def report(self) -> BankReport:
        rule, lanes = self.rule, (self.addresses, self.active, self.sources)
        try:
            cost = cost_of(rule, *lanes)
        except Unanalysed as error:
            return BankReport((), unanalysed=(Skipped(rule.name, None, None, rule.write, error.reason),))
        numbers = int(cost.ways), int(cost.wavefronts), int(cost.ideal)
        return BankReport((AccessReport(rule.name, None, None, rule.write, *numbers, Sample.of(rule, *lanes, cost)),))


def _lanes(rule: BankRule, given: Any, what: str, bits: int) -> tuple[Integers, Flags]:
    plural = f"{what}es" if what.endswith("s") else f"{what}s"
    if isinstance(given, str):
        given = read_addresses(given, f"the {plural}")
    if not isinstance(given := given.tolist() if hasattr(given, "tolist") else given, Iterable):
        raise InputError(f"the {plural} must be a list of 32 integers, not {type(given).__name__}")
    values = list(itertools.islice(given, 4096))
    if len(values) != 32:
        count = len(values) if len(values) < 4096 else "thousands of"
        raise InputError(f"a warp has 32 lanes, but {count} {plural} were given; an idle lane takes None, or - in text")
    values[rule.lanes :] = [None] * (32 - rule.lanes)
    for lane, value in enumerate(values):
        if value is not None and (isinstance(value, bool) or not isinstance(value, Integral) or int(value) >> bits):
            raise InputError(f"lane {lane}'s {what} is {value!r:.40}; it must be a {bits}-bit unsigned integer or None")
        if value is not None and value % rule.width:
            raise InputError(
                f"lane {lane}'s {what}, byte {value}, is not a multiple of {rule.width}, as {rule.name} needs"
            )
    return np.array([value or 0 for value in values], np.int64), np.array([value is not None for value in values])


def _swizzles(access: _WarpAccess, element: int) -> Iterator[Fix]:
    swizzles = swizzles_within(int(access.addresses.max()), max(WORD, access.rule.width, element))
    for swizzle in itertools.compress(swizzles, access.clean_at([each(access.addresses) for each in swizzles])):
        yield Fix(*swizzle_text(swizzle, element), access.moved(swizzle(access.addresses)).report())


def _pads(access: _WarpAccess, element: int, cute: CuteLayout | None) -> Iterator[tuple[int, int]]:
    """Yields pairs of a row pitch and a padding. The layout's strides come first, then the gaps between lanes."""
    unit = max(WORD, access.rule.width, element)
    strides = {stride * element for stride in flatten(cute.layout.stride)} if cute else set()
    return paddings([*sorted(strides), *pitches_between(access.addresses, access.active)], unit, 1 << 32)


def _paddings(access: _WarpAccess, element: int, cute: CuteLayout | None) -> Iterator[Fix]:
    pads, addresses = list(_pads(access, element, cute)), access.addresses
    moves = [padded(pitch, pad, addresses) for pitch, pad in pads]
    for (pitch, pad), moved in itertools.compress(zip(pads, moves, strict=True), access.clean_at(moves)):
        yield Fix(*padding_text(pitch, pad, element), access.moved(moved).report())


def _packings(access: _WarpAccess, element: int, cute: CuteLayout | None) -> Iterator[Fix]:
    """Padding splits the lines of a cp.async.cg, so this takes out bytes that the access does not write."""
    for pitch, pad in _pads(access, element, cute):
        if (access.addresses[access.active] % pitch < pitch - pad).all():
            yield Fix(
                f"remove the {pad} bytes of padding that end every {pitch} bytes, which is"
                f" address - address / {pitch} * {pad}",
                {"pitch_bytes": pitch, "padding_bytes": -pad},
                access.moved(padded(pitch, -pad, access.addresses)).report(),
            )


def _alignments(access: _WarpAccess) -> Iterator[Fix]:
    """Moves the lowest address of one side of a cp.async.cg to the start of its line, or else that of both."""
    assert access.sources is not None
    to, origin = (int(side[access.active].min()) % WAVEFRONT for side in (access.addresses, access.sources))
    for back, source_back in (to, 0), (0, origin), (to, origin):
        moves = [(side, by) for side, by in (("destination", back), ("source", source_back)) if by]
        if moves:
            yield Fix(
                f"align the {' and the '.join(side for side, _ in moves)} to {WAVEFRONT} bytes, which is "
                + " and ".join(f"{side.replace('destination', 'address')} - {by}" for side, by in moves),
                {"address_offset": -back, "source_offset": -source_back},
                replace(access, addresses=access.addresses - back, sources=access.sources - source_back).report(),
            )
