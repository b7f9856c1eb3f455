"""Blackwell's MMA and its tensor memory, for one CTA.

Its reads of shared memory are checked. Tensor memory holds values, but races in it are not looked for.
"""

from typing import Any

import numpy as np

from matweld.analysis.banks.rules import LANES
from matweld.analysis.ptx.cluster import Cluster
from matweld.analysis.ptx.fragments import fragment
from matweld.analysis.ptx.operands import Address, Unsupported
from matweld.analysis.ptx.semantics.control import nothing
from matweld.analysis.ptx.semantics.copies import alone
from matweld.analysis.ptx.semantics.decoding import Decoding, Run, assign, listed, means
from matweld.analysis.ptx.semantics.matrices import product, whole_warps
from matweld.analysis.ptx.semantics.mbarriers import arrive, mbarrier_at, shared_offsets
from matweld.analysis.ptx.semantics.warpgroups import shared_operand
from matweld.analysis.ptx.taints import Abandoned
from matweld.analysis.ptx.values import Threads, simplified
from matweld.analysis.simulator.faults import Fault
from matweld.analysis.simulator.semantics.tcgen05 import decoded_descriptor
from matweld.analysis.simulator.tensor_memory import TMEM_COLUMNS, TMEM_LANES

_ONE_CTA = "cta_group::1 sync aligned"


def _memory(cluster: Cluster) -> tuple[Any, Any]:
    """Returns the words of each CTA's tensor memory, and their taints."""
    if "tensor memory" not in cluster.state:
        shape = cluster.ctas, TMEM_LANES, TMEM_COLUMNS
        cluster.state["tensor memory"] = np.zeros(shape, np.uint32), np.zeros(shape, np.int32)
    return cluster.state["tensor memory"]


def _require_inside(lanes: Any, columns: Any) -> None:
    if np.max(lanes) >= TMEM_LANES or np.max(columns) >= TMEM_COLUMNS:
        raise Fault("bounds", "is out of bounds: it leaves tensor memory")


@means("tcgen05.alloc", modifiers=f"{_ONE_CTA} shared::cta")
def _allocate(x: Decoding) -> Run:
    offsets_of, columns_of = shared_offsets(x, x.operands[0], 4, 4), x.number(x.operands[1])

    def run(cluster: Cluster, threads: Threads) -> None:
        for leader in alone(threads.chosen(threads.index % 32 == 0)):
            key, columns = ("allocated columns", int(cluster.ranks[leader.first])), int(columns_of(cluster, leader)[0])
            first = cluster.state.get(key, 0)
            cluster.state[key] = (first + columns) % TMEM_COLUMNS
            cluster.shared.write(leader.index, offsets_of(cluster, leader)[:, None], np.array([[first]], np.uint32), 0)

    return whole_warps(x, run)


means("tcgen05.dealloc", "tcgen05.relinquish_alloc_permit", modifiers=_ONE_CTA)(nothing)
means("tcgen05.wait::ld", "tcgen05.wait::st", modifiers=_ONE_CTA)(nothing)
means("tcgen05.fence::before_thread_sync", "tcgen05.fence::after_thread_sync")(nothing)


@means("tcgen05.mma", modifiers="cta_group::1 kind::f16 kind::tf32 kind::f8f6f4")
def _multiply(x: Decoding) -> Run:
    d, a, b, form, adds = x.operands
    if isinstance(a, Address):
        raise Unsupported("an operand in tensor memory is not modelled")
    kind, d_of = x.one_of("kind::f16", "kind::tf32", "kind::f8f6f4")[6:], x.address(d, is_shared=True)
    numbers, x.work = [x.number(a, "u64"), x.number(b, "u64"), x.number(form), x.number(adds, "pred")], 100

    def run(cluster: Cluster, threads: Threads) -> None:
        for issuer in alone(threads):
            cluster.thread = issuer.first
            *descriptors, bits, is_adding = (int(each(cluster, issuer)[0]) for each in numbers)
            try:
                m, n, types, k_major = decoded_descriptor(kind, bits)
            except Fault as fault:
                cluster.launch.note(x.position, f"it {fault.text}")
                raise Abandoned from None
            event = cluster.ordering.history.event()
            cluster.state["issued", issuer.first] = cluster.state.get(("issued", issuer.first), 0) | 1 << event
            sides = zip(descriptors, (m, n), k_major, types, strict=True)
            left, right = (shared_operand(cluster, issuer, *side, [(issuer.first, event)]) for side in sides)
            if cluster.launch.needs_result[x.position]:
                lane, column = divmod(int(cluster.taints.uniform(issuer, *d_of(cluster))[0]), 1 << 16)
                lanes = lane + np.arange(m) // (m // 4) * 32 + np.arange(m) % (m // 4)
                _require_inside(lanes, column + n - 1)
                words, taints = _memory(cluster)
                cells = cluster.ranks[issuer.first], lanes, slice(column, column + n)
                before = (words[cells].view(np.float32), simplified(taints[cells])) if is_adding else (0.0, 0)
                total, taints[cells] = product(left, right, before)
                words[cells] = 0 if total is None else total.astype(np.float32).view(np.uint32)

    return run


@means("tcgen05.commit", modifiers="cta_group::1 mbarrier::arrive::one shared::cluster")
def _commit(x: Decoding) -> Run:
    offsets_of, x.work = shared_offsets(x, x.operands[0], 8, 8), 30

    def run(cluster: Cluster, threads: Threads) -> None:
        for issuer in alone(threads):
            barrier = mbarrier_at(cluster, issuer, int(offsets_of(cluster, issuer)[0]))
            issued = cluster.state.get(("issued", issuer.first), 0)
            arrive(cluster, barrier, cluster.ordering.release(issuer) | issued, 1)

    return run


@means("tcgen05.ld", "tcgen05.st", modifiers=r"sync aligned 16x256b 32x32b x\d+")
def _move(x: Decoding) -> Run:
    is_load = x.has("ld")
    registers, address = (x.results(), x.operands[1]) if is_load else (listed(x.operands[1]), x.operands[0])
    address_of, table, count = x.address(address, is_shared=True), x.table(registers, "b32"), len(registers)
    x.work = 20 + count
    rows, columns = (
        fragment(16, 2 * count, "f32", True, count)
        if x.has("16x256b")
        else np.broadcast_arrays(LANES[:, None], np.arange(count))
    )

    def run(cluster: Cluster, threads: Threads) -> None:
        lane, column = np.divmod(cluster.taints.uniform(threads, *address_of(cluster))[:, None], 1 << 16)
        (words, taints), own = _memory(cluster), threads.index % 32
        cells = cluster.ranks[threads.index][:, None], lane + rows[own], column + columns[own]
        _require_inside(*cells[1:])
        if is_load:
            assign(cluster, threads, registers, words[cells], simplified(taints[cells]))
        else:
            words[cells], taints[cells] = table(cluster, threads)

    return whole_warps(x, run)
