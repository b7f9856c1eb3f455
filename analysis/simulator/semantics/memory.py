"""Ordinary loads and stores, st.async, cp.async, ldmatrix and stmatrix."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from matweld.analysis.banks.rules import LANES, Integers
from matweld.analysis.simulator.faults import Fault
from matweld.analysis.simulator.ordering import Lanes
from matweld.analysis.simulator.registers import RegisterSpan
from matweld.analysis.simulator.scratch import ScratchMemory
from matweld.analysis.simulator.semantics.handlers import handles
from matweld.analysis.simulator.semantics.sync import mbarrier_at
from matweld.analysis.simulator.shared import OFFSET_MASK, RANK_SHIFT, Footprint
from matweld.analysis.simulator.state import Warp
from matweld.analysis.simulator.tensors import POINTER_SHIFT, Bytes, GlobalMemory, window_of

_WORDS = {bits: np.dtype(f"u{min(4, bits // 8)}") for bits in (8, 16, 32, 64, 128)}  # by the width of the access


def tensor_at(warp: Warp, addresses: Integers) -> tuple[GlobalMemory, Integers]:
    """Splits global addresses into their tensor and their offsets."""
    warp.require_global()
    position = window_of(int(addresses[0]))
    return warp.cta.cluster.memories[position], addresses - (position << POINTER_SHIFT)


def _global(warp: Warp, addresses: Integers, size: int, alignment: int, write: bool = False) -> tuple[Bytes, Integers]:
    """Returns a tensor's memory, and the indices in it of `size` bytes at each address."""
    memory, offsets = tensor_at(warp, addresses)
    indices = memory.indices(offsets, size, alignment)
    if isinstance(memory, ScratchMemory):
        memory.admit(warp, offsets, size, write)
    return memory.bytes, indices


class _Pattern(NamedTuple):
    """The bytes of shared memory that a warp moves at once. Warps and CTAs repeat a few, so they are cached."""

    indices: Integers
    footprint: Footprint
    owners: Integers

    @staticmethod
    def of(indices: Integers, lanes: Integers) -> "_Pattern":
        return _Pattern(indices, Footprint.of(indices, 1), indices * 32 + lanes[:, None])


def _offsets(warp: Warp, address: Any) -> bytes:
    """Returns the active lanes' offsets into their own CTA's shared memory, as a cache key."""
    addresses, rank = warp.each(address).astype(np.int64, copy=False), warp.cta.index % len(warp.cta.cluster.ctas)
    return (addresses - (rank << RANK_SHIFT) if rank else addresses).tobytes()


def _indices(offsets: bytes, size: int) -> Integers:
    starts = np.frombuffer(offsets, np.int64)
    if (starts % size).any():
        raise Fault("alignment", f"is misaligned: it moves {size} bytes of shared memory")
    return starts[:, None] + np.arange(size)


@functools.lru_cache(maxsize=4096)
def _plain_pattern(offsets: bytes, size: int, active: Lanes) -> _Pattern:
    return _Pattern.of(_indices(offsets, size), np.flatnonzero(active >> LANES & 1))


@functools.lru_cache(maxsize=4096)
def _matrix_pattern(offsets: bytes, count: int, transposed: bool) -> _Pattern:
    """Lane 8i + r gives row r of matrix i. Lane l holds word l % 4 of each matrix's row, or column, l / 4."""
    elements = _indices(offsets[: len(offsets) // 4 * count], 16).reshape(count, 8, 8, 2)
    return _Pattern.of((elements.swapaxes(1, 2) if transposed else elements).reshape(count, 32, 4), LANES)


def _shared(warp: Warp, pattern: _Pattern, write: bool) -> tuple[Bytes, Integers]:
    """Makes a generic-proxy access of shared memory."""
    event = warp.cta.cluster.history.event(is_generic=True)
    warp.access(warp.cta, pattern.footprint, write, event, is_async=False, owners=pattern.owners)
    warp.knowledge.perform(warp.active, 1 << event)
    return warp.cta.smem.bytes, pattern.indices


def _bytes_at(warp: Warp, space: str, address: Any, size: int, write: bool) -> tuple[Bytes, Integers]:
    if space == "global":
        return _global(warp, warp.each(address), size, size, write)
    return _shared(warp, _plain_pattern(_offsets(warp, address), size, warp.active), write)


def _by_word(warp: Warp, words: Sequence[Any]) -> Any:
    """Returns a row of the active lanes' values for each word."""
    return np.array([warp.each(word) for word in words])


@handles("ld")
def _load(warp: Warp, space: str, bits: int, words: RegisterSpan, address: Any) -> None:
    memory, indices = _bytes_at(warp, space, address, bits // 8, write=False)
    lanes = slice(None) if warp.mask is None else warp.lanes
    words.file[words.indices][:, lanes] = memory.take(indices).view(_WORDS[bits]).T


@handles("st")
def _store(warp: Warp, space: str, bits: int, address: Any, *words: Any) -> None:
    memory, indices = _bytes_at(warp, space, address, bits // 8, write=True)
    memory[indices] = _by_word(warp, words).T.astype(_WORDS[bits], order="C").view(np.uint8)


@handles("st.async")
def _store_in_cluster(warp: Warp, address: Any, *operands: Any) -> None:
    """The data lands when a warp waits on the barrier."""
    *words, barrier = operands
    (cta, state), addresses = mbarrier_at(warp, warp.same(barrier)), warp.each(address)
    if (addresses >> RANK_SHIFT != warp.same(barrier) >> RANK_SHIFT).any():
        raise Fault("bounds", f"is out of bounds: it must write to CTA {cta.index}, which has its barrier")
    offsets = (addresses.astype(np.int64) & OFFSET_MASK).tobytes()
    indices, footprint, owners = _plain_pattern(offsets, 4 * len(words), warp.active)
    event = cta.cluster.history.event(is_generic=True)
    values = _by_word(warp, words).T.astype(np.uint32, order="C").view(np.uint8)

    def land() -> None:
        cta.smem.bytes[indices] = values
        state.land(indices.size, event)

    access = warp.access(cta, footprint, True, event, False, owners)
    access.owners = None  # program order does not cover it
    cta.needs[event] = state.remote_store = warp.site
    state.in_flight.append((warp.site, land))


@handles("cp.async")
def _copy(warp: Warp, bits: int, unit: int, to: Any, source: Any, units: Any = 1) -> None:
    """Each lane reads `units` times `unit` bytes, and fills the rest with zeros."""
    indices, footprint, owners = _plain_pattern(_offsets(warp, to), bits // 8, warp.active)
    sizes, sources = warp.each(units) * unit, warp.each(source)
    if sizes.max() > bits // 8:
        raise Fault("bounds", f"is out of bounds: it reads {sizes.max()} bytes for a copy of {bits // 8}")
    values = np.zeros(indices.shape, np.uint8)
    for count in set(sizes.tolist()) - {0}:
        memory, read = _global(warp, sources[sizes == count], count, bits // 8)
        values[sizes == count, :count] = memory[read]

    def land() -> None:
        warp.cta.smem.bytes[indices], access.owners = values, owners

    event = warp.copies.add(land, warp, is_generic=True)
    access = warp.access(warp.cta, footprint, True, event, is_async=False, owners=owners)
    access.owners = None  # program order does not cover it until it has landed


@handles("cp.async.wait")
def _wait_for_copies(warp: Warp, pending: int) -> None:
    """Each lane waits only for its own copies."""
    warp.require_converged()
    warp.knowledge.perform(warp.active, warp.copies.wait(pending))


@handles("cp.async.commit")
def _commit_copies(warp: Warp) -> None:
    warp.require_converged()
    warp.copies.commit()


@handles("cp.async.arrive")
def _arrive_after_copies(warp: Warp, address: Any) -> None:
    """The copies land, and each lane arrives, when a warp waits on the barrier."""
    warp.require_converged()
    (_, barrier), site = mbarrier_at(warp, warp.same(address)), warp.site
    known, finish = warp.knowledge.of_all(warp.active), warp.copies.detach()

    def land() -> None:
        landed = finish()
        for _ in LANES:
            barrier.arrive(known | landed, site, 0)

    barrier.in_flight.append((site, land))


@handles("ldmatrix")
def _ldmatrix(warp: Warp, count: int, transposed: bool, words: RegisterSpan, address: Any) -> None:
    memory, indices = _shared(warp, _matrix_pattern(_offsets(warp, address), count, transposed), write=False)
    words.file[words.indices][...] = memory.take(indices).view(np.uint32)[..., 0]


@handles("stmatrix")
def _stmatrix(warp: Warp, count: int, transposed: bool, address: Any, *words: Any) -> None:
    memory, indices = _shared(warp, _matrix_pattern(_offsets(warp, address), count, transposed), write=True)
    memory[indices] = _by_word(warp, words).astype(np.uint32)[..., None].view(np.uint8)
