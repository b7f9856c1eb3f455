"""A CTA's shared memory, which checks each access against the earlier ones that it overlaps."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from matweld.analysis.banks.rules import Integers
from matweld.analysis.simulator.faults import Fault, WarpSite
from matweld.analysis.simulator.ordering import Events, contains
from matweld.codegen.expr import round_up
from matweld.codegen.ir import KernelIR, SharedBuffer

SMEM_START = 1024  # the driver keeps the first KiB
RANK_SHIFT = 24  # a shared address has its CTA's rank from this bit up
OFFSET_MASK = (1 << RANK_SHIFT) - 1


class Footprint(NamedTuple):
    """A set of bytes from `first` up to `end`, in which bit `i` stands for byte `first + i`."""

    first: int
    end: int
    bits: int

    @staticmethod
    def of(starts: Integers, size: int) -> "Footprint":
        first, end = int(starts.min()), int(starts.max()) + size
        if first < 0 or end > 1 << RANK_SHIFT:
            return Footprint(first, end, 0)  # in no buffer
        flags = np.zeros(end - first, bool)
        flags[starts.reshape(-1, 1) - first + np.arange(size)] = True
        return Footprint(first, end, int.from_bytes(np.packbits(flags, bitorder="little").tobytes(), "little"))


@dataclass(slots=True)
class SmemRecord:
    site: WarpSite
    first: int
    end: int
    bits: int  # the bytes that no later write has covered
    write: bool
    is_async: bool  # TMA and the MMAs, which go through the async proxy
    event: int  # the event of its completion
    owners: Integers | None = None  # for a generic-proxy access, 32 times each byte's offset plus its lane

    def bits_from(self, first: int) -> int:
        return self.bits >> first - self.first if first > self.first else self.bits << self.first - first


class SharedMemory:
    def __init__(self, kernel: KernelIR) -> None:
        self.bytes: NDArray[np.uint8] = np.zeros(SMEM_START + round_up(kernel.launch.smem_bytes, 16), np.uint8)
        self.halves = self.bytes.view(np.uint16)
        self._buffers = kernel.buffers
        self._writes: dict[str, list[SmemRecord]] = {buffer.name: [] for buffer in kernel.buffers}
        self._reads: dict[str, list[SmemRecord]] = {buffer.name: [] for buffer in kernel.buffers}

    def buffer_at(self, first: int, end: int, base_buffers: list[SharedBuffer]) -> SharedBuffer:
        """An address that is computed from a buffer's start must stay in that buffer."""
        candidates = base_buffers or self._buffers
        for buffer in candidates:
            if buffer.offset <= first - SMEM_START and end - SMEM_START <= buffer.offset + buffer.size:
                return buffer
        start, last = SMEM_START + (candidates[0].offset if base_buffers else 0), end - 1
        whole = (
            f"{candidates[0].name}, which has {candidates[0].size:,}"
            if base_buffers
            else "shared memory, in no one buffer"
        )
        raise Fault("bounds", f"is out of bounds: it takes bytes {first - start:,} to {last - start:,} of {whole}")

    def admit(self, new: SmemRecord, buffer: SharedBuffer, known: Events) -> None:
        """Checks an access and records it. `known` is what the threads that make it know to be complete."""
        writes, reads = self._writes[buffer.name], self._reads[buffer.name]
        unwritten = new.bits
        for old in writes + reads if new.write else writes:
            if old.first < new.end and new.first < old.end and (shared := old.bits_from(new.first) & new.bits):
                if not contains(known, old.event + (new.is_async and not old.is_async)) and not _same_lanes(old, new):
                    raise _conflict(old, new, known, _place(buffer, new.first, shared))
                unwritten &= ~shared
                if new.write:
                    old.bits &= ~new.bits_from(old.first)
        if new.write:
            writes[:], reads[:] = [old for old in writes if old.bits] + [new], [old for old in reads if old.bits]
        elif unwritten:
            raise Fault("unwritten", f"reads {_place(buffer, new.first, unwritten)}, which nothing has written")
        else:
            reads.append(new)


def _same_lanes(old: SmemRecord, new: SmemRecord) -> bool:
    """Says whether one thread makes both accesses of each byte that they share, so that program order holds."""
    if old.owners is None or new.owners is None or old.site.warp != new.site.warp:
        return False
    if old.owners is new.owners:
        return True
    before, after = set(old.owners.ravel().tolist()), set(new.owners.ravel().tolist())
    both = {owner >> 5 for owner in before} & {owner >> 5 for owner in after}
    return not any(owner >> 5 in both for owner in before ^ after)


def _place(buffer: SharedBuffer, first: int, bits: int) -> str:
    start = first - SMEM_START - buffer.offset
    return f"bytes {start + (bits & -bits).bit_length() - 1:,} to {start + bits.bit_length() - 1:,} of {buffer.name}"


def _conflict(old: SmemRecord, new: SmemRecord, known: Events, place: str) -> Fault:
    does = f"{'writes' if new.write else 'reads'} {place}"
    if contains(known, old.event):
        did = "wrote" if old.write else "read"
        return Fault("fence", f"{does}, which {old.site} {did}, with no fence.proxy.async between them", old.site)
    state = "writing" if old.write else "reading"
    return Fault("race", f"{does} while {old.site} may still be {state} them", old.site)
