"""Ordinary loads and stores, st.async, cp.async, ldmatrix and stmatrix."""

from collections.abc import Callable
from typing import Any

import numpy as np

from matweld.analysis.rules import LANES, Integers
from matweld.analysis.simulator.faults import Fault
from matweld.analysis.simulator.registers import Span
from matweld.analysis.simulator.semantics.sync import mbarrier_at
from matweld.analysis.simulator.shared import Footprint
from matweld.analysis.simulator.state import Warp
from matweld.analysis.simulator.tensors import POINTER_SHIFT, Bytes


def _global(warp: Warp, addresses: Integers, size: int) -> tuple[Bytes, Integers]:
    """A memory, and the indices in it of `size` bytes at each address."""
    warp.require_global()
    slot = int(addresses[0]) + (1 << POINTER_SHIFT - 1) >> POINTER_SHIFT  # the nearest, since offsets may be negative
    memory = warp.cta.cluster.memories[slot]
    return memory.bytes, memory.indices(addresses - (slot << POINTER_SHIFT), size)


def _shared_offsets(warp: Warp, addresses: Integers, size: int) -> Integers:
    offsets = addresses - (warp.cta.index % len(warp.cta.cluster.ctas) << 24)
    if (offsets % size).any():
        raise Fault("alignment", f"is misaligned: it moves {size} bytes of shared memory")
    return offsets[:, None] + np.arange(size)


def _shared(warp: Warp, indices: Integers, lanes: Integers, write: bool) -> tuple[Bytes, Integers]:
    """An ordinary access, in which `lanes` move the bytes at `indices`."""
    event = warp.cta.cluster.history.event(is_ordinary=True)
    warp.access(warp.cta, Footprint.of(indices, 1), write, event, is_async=False, owners=indices * 32 + lanes[:, None])
    warp.knowledge.do(warp.active, 1 << event)
    return warp.cta.smem.bytes, indices


def _bytes_at(warp: Warp, space: str, address: Any, size: int, write: bool) -> tuple[Bytes, Integers]:
    if space == "global":
        return _global(warp, warp.each(address), size)
    return _shared(warp, _shared_offsets(warp, warp.each(address), size), warp.lanes, write)


def _load(warp: Warp, space: str, bits: int, words: Span, address: Any) -> None:
    memory, indices = _bytes_at(warp, space, address, bits // 8, write=False)
    words.file[words.indices][:, warp.lanes] = memory[indices].view(f"u{min(4, bits // 8)}").T


def _store(warp: Warp, space: str, bits: int, address: Any, *words: Any) -> None:
    memory, indices = _bytes_at(warp, space, address, bits // 8, write=True)
    values = np.stack([warp.each(word) for word in words], -1)
    memory[indices] = values.astype(f"u{min(4, bits // 8)}").view(np.uint8)


def _store_in_cluster(warp: Warp, address: Any, *operands: Any) -> None:
    """The data lands when a warp waits on the barrier."""
    *words, barrier = operands
    (cta, state), addresses = mbarrier_at(warp, warp.same(barrier)), warp.each(address)
    if (addresses >> 24 != warp.same(barrier) >> 24).any():
        raise Fault("bounds", f"is out of bounds: it must write to CTA {cta.index}, which has its barrier")
    if (addresses % 16).any():
        raise Fault("alignment", "is misaligned: it moves 16 bytes of shared memory")
    indices, event = (addresses & 0xFFFFFF)[:, None] + np.arange(16), cta.cluster.history.event(is_ordinary=True)
    values = np.stack([warp.each(word) for word in words], -1).astype("u4").view(np.uint8)

    def land() -> None:
        cta.smem.bytes[indices] = values
        state.land(indices.size, event)

    access = warp.access(cta, Footprint.of(indices, 1), True, event, False, indices * 32 + warp.lanes[:, None])
    access.owners = None  # program order does not cover it
    cta.needs[event] = state.remote_store = warp.site
    state.in_flight.append((warp.site, land))


def _copy(warp: Warp, bits: int, to: Any, source: Any) -> None:
    indices = _shared_offsets(warp, warp.each(to), bits // 8)
    memory, sources = _global(warp, warp.each(source), bits // 8)
    owners = indices * 32 + warp.lanes[:, None]

    def land() -> None:
        warp.cta.smem.bytes[indices], access.owners = memory[sources], owners

    event = warp.copies.add(land, warp, is_ordinary=True)
    access = warp.access(warp.cta, Footprint.of(indices, 1), True, event, is_async=False, owners=owners)
    access.owners = None  # program order does not cover it until it has landed


def _wait_for_copies(warp: Warp, pending: int) -> None:
    """Each lane waits only for its own."""
    warp.require_converged()
    warp.knowledge.do(warp.active, warp.copies.wait(pending))


def _commit_copies(warp: Warp) -> None:
    warp.require_converged()
    warp.copies.commit()


def _matrices(warp: Warp, count: int, transposed: bool, address: Any, write: bool) -> tuple[Bytes, Integers]:
    """Lane 8i + r gives row r of matrix i. Lane l holds word l % 4 of each matrix's row, or column, l / 4."""
    warp.require_converged()
    elements = _shared_offsets(warp, warp.each(address)[: 8 * count], 16).reshape(count, 8, 8, 2)
    return _shared(warp, (elements.swapaxes(1, 2) if transposed else elements).reshape(count, 32, 4), LANES, write)


def _ldmatrix(warp: Warp, count: int, transposed: bool, words: Span, address: Any) -> None:
    memory, indices = _matrices(warp, count, transposed, address, write=False)
    words.file[words.indices][...] = memory[indices].view(np.uint32)[..., 0]


def _stmatrix(warp: Warp, count: int, transposed: bool, address: Any, *words: Any) -> None:
    memory, indices = _matrices(warp, count, transposed, address, write=True)
    memory[indices] = np.stack([warp.each(word) for word in words]).astype(np.uint32)[..., None].view(np.uint8)


HANDLERS: dict[str, Callable[..., None]] = {
    "ld": _load,
    "st": _store,
    "st.async": _store_in_cluster,
    "cp.async": _copy,
    "cp.async.commit": _commit_copies,
    "cp.async.wait": _wait_for_copies,
    "ldmatrix": _ldmatrix,
    "stmatrix": _stmatrix,
}
