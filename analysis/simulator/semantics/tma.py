"""The tensor memory accelerator."""

import functools

import numpy as np

from matweld.analysis.banks.rules import Integers
from matweld.analysis.descriptors import swizzle
from matweld.analysis.simulator.barriers import MBarrier
from matweld.analysis.simulator.faults import Fault
from matweld.analysis.simulator.semantics.handlers import handles
from matweld.analysis.simulator.semantics.sync import mbarrier_at
from matweld.analysis.simulator.shared import OFFSET_MASK, RANK_SHIFT, Footprint
from matweld.analysis.simulator.state import Cta, Warp
from matweld.analysis.simulator.tensors import BoundMap, Bytes
from matweld.codegen.launch import TensorMap


def _require_issuer(warp: Warp) -> None:
    warp.require_global()
    warp.require_one_thread()


@functools.lru_cache(maxsize=4096)
def _box(offset: int, spec: TensorMap) -> tuple[Integers, Footprint]:
    """Returns the 16-byte units that a box at `offset` fills, in row order."""
    if offset % 128:
        raise Fault("alignment", "is misaligned: a box lies on a multiple of 128 bytes of shared memory")
    starts = swizzle(offset + np.arange(0, spec.box[0] * spec.box[1] * spec.itemsize, 16), spec.swizzle or 16)
    return starts // 16, Footprint.of(starts, 16)


def _round_to_tf32(box: Bytes) -> None:
    """Rounds to nearest, with ties to even."""
    bits = box.view(np.uint32)
    rounded = bits + 0xFFF + (bits >> 13 & 1) & 0xFFFFE000
    bits[...] = np.where(np.isnan(box.view(np.float32)), 0x7FFFE000, rounded)


@handles("tma.load")
def _load(warp: Warp, to: int, bound: BoundMap, *operands: int) -> None:
    """`operands` are the coordinates, the barrier and, for a multicast, the CTAs."""
    _require_issuer(warp)
    to, spec, numbers = warp.same(to), bound.map, list(map(warp.same, operands))
    (units, footprint), window = _box(to & OFFSET_MASK, spec), bound.window(*numbers[: len(spec.sizes)])
    barrier, mask, *_ = *numbers[len(spec.sizes) :], 1 << (to >> RANK_SHIFT)

    def land(cta: Cta, state: MBarrier, event: int) -> None:
        box = np.zeros((spec.box[1], spec.box[0] * spec.itemsize), np.uint8)
        box[: window.shape[0], : window.shape[1]] = window
        if spec.rounds_to_tf32:
            _round_to_tf32(box)
        cta.smem.bytes.reshape(-1, 16)[units] = box.reshape(-1, 16)
        state.land(box.size, event)

    for rank in range(mask.bit_length()):
        if mask >> rank & 1:
            cta, state = mbarrier_at(warp, rank << RANK_SHIFT | barrier & OFFSET_MASK, by_tma=True)
            event = cta.cluster.history.event()
            warp.access(cta, footprint, True, event, is_async=True)
            cta.needs[event] = warp.site
            state.in_flight.append((warp.site, functools.partial(land, cta, state, event)))


@handles("tma.store")
def _store(warp: Warp, bound: BoundMap, *operands: int) -> None:
    _require_issuer(warp)
    *coordinates, source = map(warp.same, operands)
    cta, offset = warp.locate(source)
    (units, footprint), window = _box(offset, bound.map), bound.window(*coordinates)

    def leave() -> None:
        box = cta.smem.bytes.reshape(-1, 16)[units].reshape(bound.map.box[1], -1)
        window[...] = box[: window.shape[0], : window.shape[1]]

    warp.access(cta, footprint, False, warp.stores[warp.active].add(leave, warp), is_async=True)


@handles("tma.commit")
def _commit(warp: Warp) -> None:
    warp.stores[warp.active].commit()


@handles("tma.wait")
def _wait(warp: Warp, pending: int) -> None:
    warp.knowledge.learn(warp.active, warp.stores[warp.active].wait(pending))
