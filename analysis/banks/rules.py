"""What one warp-wide shared-memory access costs. docs/banks.md states these rules.

Lanes lie along the last axis of every array, so one call prices any number of accesses.
"""

import re
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from matweld.fusion.errors import InputError

Integers = NDArray[np.int64]
Flags = NDArray[np.bool_]

LANES = np.arange(32)
BANKS, WORD = 32, 4
WAVEFRONT = BANKS * WORD  # bytes

_IGNORED = re.compile(r"\.(?:shared(?:::cta)?|volatile|sync|aligned|m8n8)(?=\.|$)")
_PLAIN = re.compile(r"(ld|st)(?:\.v([24]))?\.(?:[bus](8|16|32|64)|b(128)|b?f(16)|f(32|64))")
_MATRIX = re.compile(r"(ld|st)matrix\.x([124])(\.trans)?(?:\.b16)?")
_COPY = re.compile(r"cp\.async\.ca(?:\.global)?\.b(32|64|128)")
_ATOMIC = re.compile(r"(?:atom|red)(?:\.(?:add|min|max|inc|dec|and|or|xor|exch|(cas)))?\.[bus](32|64)")
_LINE_COPY = re.compile(r"cp\.async\.cg(?:\.global)?(?:\.b128)?")


class Unanalysed(InputError):
    """An access's cost cannot be told. `reason` completes the sentence "not analysed, because"."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"the access is not analysed, because {reason}")
        self.reason = reason


@dataclass(frozen=True)
class BankRule:
    """The properties of an instruction that decide its bank conflicts."""

    name: str
    kind: Literal["plain", "matrix", "copy", "atomic"]
    write: bool
    width: int  # bytes at each address
    element: int  # bytes in an element of its type
    lanes: int = 32  # how many lanes give an address
    by_lines: bool = False  # cp.async.cg, which writes what comes from L2 a line at a time
    # For a wide load, the sets of partners, as XOR masks, at which equal addresses make the phases twice as wide.
    partners: tuple[tuple[int, ...], ...] = ()
    passes: int = 1  # a compare-and-swap takes each wavefront twice


def rule_of(instruction: str) -> BankRule:
    """Takes the short names, such as `ld.b64`, and PTX's own, such as `ld.shared.v2.f32`."""
    if not isinstance(instruction, str):
        raise InputError(f"the instruction must be text such as 'ld.b32', not {type(instruction).__name__}")
    text = re.sub(r"b?f16x2$", "b32", _IGNORED.sub("", instruction.strip().lower()))
    text = re.sub(r"(\.trans)(\.x\d)", r"\2\1", text)
    if found := _PLAIN.fullmatch(text):
        element = int(next(filter(None, found.groups()[2:]))) // 8
        if (width := element * int(found[2] or 1)) <= 16:
            name, partners = f"{found[1]}.b{8 * width}", ((1,), (2,)) if found[1] == "ld" and width > WORD else ()
            return BankRule(name, "plain", found[1] == "st", width, element, partners=partners)
    if found := _ATOMIC.fullmatch(text):
        name, width = f"atom{'.cas' * bool(found[1])}.b{found[2]}", int(found[2]) // 8
        return BankRule(name, "atomic", True, width, width, passes=1 + bool(found[1]))
    if found := _MATRIX.fullmatch(text):
        return BankRule(text.removesuffix(".b16"), "matrix", found[1] == "st", 16, 2, 8 * int(found[2]))
    if found := _COPY.fullmatch(text):
        width = int(found[1]) // 8
        return BankRule(f"cp.async.ca.b{8 * width}", "copy", True, width, width)
    if _LINE_COPY.fullmatch(text):
        return BankRule("cp.async.cg.b128", "copy", True, 16, 16, by_lines=True)
    raise InputError(
        f"{instruction[:80]!r} is no known instruction; use ld or st with .b8 to .b128, ldmatrix or stmatrix with .x1,"
        " .x2 or .x4 and perhaps .trans, atom with .b32 or .b64, cp.async.ca with .b32, .b64 or .b128,"
        " or cp.async.cg.b128"
    )


CORE_MATRICES = rule_of("ldmatrix.x4")  # an MMA reads its 8x8 blocks as ldmatrix does


class Cost(NamedTuple):
    """The wavefronts of each access in an array of accesses."""

    phases: Integers  # each phase's wavefronts, along one more axis
    phase_lanes: Integers
    ideal: Integers
    by_lane: Integers | None = None  # for cp.async.cg: each lane group's wavefronts, at its first lane

    @property
    def wavefronts(self) -> Integers:
        return self.phases.sum(-1)

    @property
    def ways(self) -> Integers:
        """Returns the conflict degree. It is 1 whenever the access costs no more than its ideal."""
        worst = self.phases.max(-1) if self.by_lane is None else -(-self.wavefronts // np.maximum(1, self.ideal))
        return np.where(self.wavefronts > self.ideal, worst, 1)


def cost_of(rule: BankRule, addresses: Integers, active: Flags, sources: Integers | None = None) -> Cost:
    """Prices accesses. `sources` are a cp.async's global addresses; a few cp.async.cg patterns raise `Unanalysed`.

    A lane of a cp.async.ca that only writes zeros has a negative source.
    """
    addresses, active = addresses[..., : rule.lanes], active[..., : rule.lanes]
    lanes, by_lane = min(32, WAVEFRONT // rule.width), None
    if rule.by_lines:
        by_lane = _line_costs(addresses, active, LANES * rule.width if sources is None else sources)
        lanes, phases = 32, by_lane.sum(-1, keepdims=True)
    elif rule.kind in ("copy", "atomic"):
        phases = _copy_costs([addresses] if sources is None else [addresses, sources], active, lanes)
    else:
        phases = _phase_costs(addresses, active, lanes)
    phase_lanes = np.full(phases.shape[:-1], lanes)
    if rule.partners:
        paired, doubled = _are_paired(rule, addresses, active), _phase_costs(addresses, active, 2 * lanes)
        phases = np.where(paired[..., None], np.concatenate([doubled, 0 * doubled], -1), phases)
        phase_lanes = phase_lanes << paired
    filled = -(-active.sum(-1) * max(WORD, rule.width) // WAVEFRONT)
    return Cost(rule.passes * phases, phase_lanes, rule.passes * np.minimum(filled, phases.sum(-1)), by_lane)


def _phase_costs(addresses: Integers, active: Flags, phase_lanes: int) -> Integers:
    """Counts the most distinct words that each phase asks of one bank."""
    # An aligned access of several words covers neighbouring banks alike, so its first word stands for all.
    words = np.sort(np.where(active, addresses // WORD, -1).reshape(-1, phase_lanes))
    counted = (words >= 0) & (np.diff(words, prepend=-1) != 0)
    phases = np.arange(len(words))[:, None]
    counts = np.bincount((phases * BANKS + words % BANKS)[counted], minlength=len(words) * BANKS)
    return counts.reshape(-1, BANKS).max(-1).reshape(*addresses.shape[:-1], -1)


def _copy_costs(sides: list[Integers], active: Flags, phase_lanes: int) -> Integers:
    """Counts the most lanes of each phase that share a bank with one lane, on either side of the copy."""
    by_phase = (*active.shape[:-1], -1, phase_lanes)
    banks = [np.where(side < 0, -1 - LANES, side // WORD % BANKS).reshape(by_phase) for side in sides]
    active = active.reshape(by_phase)
    meets = np.logical_or.reduce([side[..., None] == side[..., None, :] for side in banks])
    return ((meets & active[..., None, :]).sum(-1) * active).max(-1)


def _line_costs(addresses: Integers, active: Flags, sources: Integers) -> Integers:
    """A wavefront moves one source line to one destination line, and treats their four 32-byte sectors alike.

    It takes whole sectors, or the same half of each. It swaps the halves of all or of none. And it either rotates the
    sectors or mirrors and rotates them, so that the difference or the sum of their two places is the same for all.
    """

    def equal(mine: Integers, theirs: Integers) -> Flags:
        return (mine[..., :, None] == theirs[..., None, :]) & active[..., :, None] & active[..., None, :]

    to, origin = addresses // 16, sources // 16  # in halves of a sector, eight to a line
    if (equal(to, to).sum(-1) > 1).any():
        raise Unanalysed("two of its lanes write the same address, which has not been measured")
    whole = (equal(to ^ 1, to) & equal(origin ^ 1, origin)).any(-1)
    route = to // 8 * 8 + np.where(whole, 2, origin % 2) * 2 + (to ^ origin) % 2
    together = equal(route, route) & equal(origin // 8, origin // 8)
    is_first = active & (together.argmax(-1) == LANES)
    differences, sums = (  # those that occur in each lane's group, as sets of four bits
        np.bitwise_or.reduce(together * (1 << turn % 4).astype(np.uint8)[..., None, :], -1) * is_first
        for turn in (to // 2 - origin // 2, to // 2 + origin // 2)
    )

    def fewest(among: int) -> Integers:
        return np.minimum(np.bitwise_count(differences & among), np.bitwise_count(sums & among)).astype(np.int64)

    # A sum is odd when the difference is. No measured case shows whether the odd and the even may choose apart.
    if (fewest(0b0101) + fewest(0b1010) < fewest(0b1111)).any():
        raise Unanalysed("it rotates two sectors of a line and mirrors the other two, which has not been measured")
    return fewest(0b1111)


def _are_paired(rule: BankRule, addresses: Integers, active: Flags) -> Flags:
    def agree(other: Integers) -> Flags:
        return (~active | ~active[..., other] | (addresses == addresses[..., other])).all(-1)

    return np.any([np.all([agree(LANES ^ flip) for flip in flips], 0) for flips in rule.partners], 0)
