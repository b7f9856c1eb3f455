"""cp.async, bulk copies, TMA and st.async.

Data moves at once. Only the knowledge that it has moved waits for the group or the barrier, and that finds every race.
"""

import functools
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any

import numpy as np

from matweld.analysis.banks.rules import Integers
from matweld.analysis.ptx.cluster import Cluster
from matweld.analysis.ptx.memory import require_aligned
from matweld.analysis.ptx.operands import Unsupported, bits_of
from matweld.analysis.ptx.ordering import COPY
from matweld.analysis.ptx.semantics import accesses
from matweld.analysis.ptx.semantics.barriers import groups
from matweld.analysis.ptx.semantics.decoding import Decoding, Run, dtype_of, listed, means, reader, registers_in
from matweld.analysis.ptx.semantics.mbarriers import mbarrier_at, shared_offsets
from matweld.analysis.ptx.semantics.remote import outlive
from matweld.analysis.ptx.tally import line_relative
from matweld.analysis.ptx.values import Taint, Threads, larger
from matweld.analysis.simulator.faults import Fault

WORD, BYTE = np.dtype(np.uint32), np.dtype(np.uint8)
BULK = r"shared(::\w+)? global mbarrier::complete_tx::bytes bulk_group multicast::cluster L2::cache_hint"


class Groups:
    """Commit groups of asynchronous work, each of which is one event."""

    def __init__(self) -> None:
        self._open, self._committed = 0, deque[int]()

    @staticmethod
    def of(cluster: Cluster, family: str) -> "dict[int, Groups]":
        """By the thread or the warp that issues the work."""
        return cluster.state.setdefault(family, defaultdict(Groups))

    def add(self, cluster: Cluster) -> int:
        self._open = self._open or cluster.ordering.history.event()
        return self._open

    def commit(self) -> None:
        self._committed.append(self._open)
        self._open = 0

    def wait(self, pending: int) -> int:
        """Returns the events that are then complete."""
        done = [self._committed.popleft() for _ in range(len(self._committed) - pending)]
        return sum(1 << event for event in done if event)


def fetched(cluster: Cluster, addresses: Integers, is_read: Any, dtype: Any) -> tuple[Any, Any]:
    """Reads global memory where `is_read`, and gives zeros elsewhere."""
    values, taints = np.zeros(addresses.shape, dtype), np.zeros(addresses.shape, np.int32)
    if (is_all := is_read.all()) or is_read.any():
        found, taint = cluster.launch.memory.read(addresses if is_all else addresses[is_read], dtype, cluster.unknown)
        if is_all:
            return values if found is None else found, taint
        values[is_read], taints[is_read] = 0 if found is None else found, taint
    return values, taints


def as_words(values: Any, taint: Taint) -> tuple[Any, Taint]:
    """Regroups rows of smaller elements."""
    if values.itemsize >= 4:
        return values, taint
    words = values.view(WORD)
    return words, taint if type(taint) is int else taint.reshape(*words.shape, -1).max(-1)


@means("cp.async.ca", "cp.async.cg", modifiers=r"shared(::cta)? global L2::\w+")
def _copy(x: Decoding) -> Run:
    to, origin, size, *rest = x.operands[: -1 if x.has("L2::cache_hint") else None]
    location, source = accesses.Location(x, to, size), x.address(origin, is_shared=False)
    is_flag = bool(rest) and getattr(next(iter(registers_in(rest[0])), None), "bits", 32) == 1
    limit, limiters = reader(rest[0] if rest else size, "pred" if is_flag else "u32"), registers_in(rest)
    if size not in (4, 8, 16):
        raise Unsupported("it copies 4, 8 or 16 bytes")
    x.work = 30

    def run(cluster: Cluster, threads: Threads) -> None:
        origins, taint = source(cluster)
        taint, counts = larger(taint, cluster.registers.taint(limiters)), limit(cluster.registers.values)
        for _, part, addresses in location.parts(cluster, threads):
            offsets = location.resolved(cluster, "shared", part, addresses)
            sizes, sources = part.pick(size * ~counts if is_flag else counts).astype(np.int64), part.pick(origins)
            if worst := part.worst(taint):
                cluster.taints.use(worst, "takes an address from it")
                if cluster.launch.tally or cluster.launch.checks_bounds:
                    cluster.launch.note(x.position, f"its source {cluster.launch.dependence(worst)}")
                values, taints = np.zeros((part.count, size // 4), WORD), worst
            elif sizes.max() > size:
                raise Fault("bounds", f"is out of bounds: it reads {sizes.max()} bytes for a copy of {size}")
            else:
                if cluster.launch.tally:
                    cluster.count(part, offsets, line_relative(part, sources, sizes > 0))
                if not cluster.launch.needs_result[x.position]:
                    continue
                require_aligned(sources * (sizes > 0), size, "global")
                dtype = BYTE if (sizes % 4).any() else WORD
                steps = np.arange(0, size, dtype.itemsize)
                values, taints = as_words(*fetched(cluster, sources[:, None] + steps, steps < sizes[:, None], dtype))
            cluster.shared.write(part.index, offsets[:, None] + np.arange(0, size, 4), values, taints, COPY)

    return run


@means("cp.async.commit_group", "cp.async.wait_group", "cp.async.wait_all")
def _copy_groups(x: Decoding) -> Run:
    pending, x.is_pure, x.work = int(x.operands[0]) if x.has("wait_group") else 0, True, 5

    def run(cluster: Cluster, threads: Threads) -> None:
        if not x.has("wait_group"):
            cluster.ordering.commit_copies(threads)
        if not x.has("commit_group"):
            cluster.ordering.wait_for_copies(threads, pending)

    return run


def alone(threads: Threads) -> list[Threads]:
    return [threads] if threads.count == 1 else [threads.chosen(threads.index == thread) for thread in threads.index]


def _signal(cluster: Cluster, issuer: Threads, offset: int, size: int) -> int:
    """Returns the event of a transfer whose bytes an mbarrier counts."""
    barrier, event = mbarrier_at(cluster, issuer, offset), cluster.ordering.history.event()
    barrier.in_flight.append((cluster.site(), functools.partial(barrier.land, size, event)))
    outlive(cluster, offset // cluster.shared.pitch, event)
    return event


def delivery(x: Decoding, after: int) -> Callable[[Cluster, Threads, Integers, Any, Taint], int]:
    """Returns a function that writes a row of words, in each CTA of a multicast. The barrier is operand `after`."""
    barrier_of = shared_offsets(x, x.operands[after], 8, 8)
    mask_of = x.number(x.operands[after + 1], "u16") if x.has("multicast::cluster") else None

    def deliver(cluster: Cluster, issuer: Threads, offsets: Integers, values: Any, taint: Taint) -> int:
        pitch, barrier, event = cluster.shared.pitch, int(barrier_of(cluster, issuer)[0]), 0
        own = int(offsets.flat[0]) // pitch
        mask = int(mask_of(cluster, issuer)[0]) if mask_of else 1 << own
        if mask >> cluster.ctas:
            raise Fault("bounds", f"is out of bounds: it names the CTAs {mask:#b} in a cluster of {cluster.ctas}")
        for rank in (rank for rank in range(cluster.ctas) if mask >> rank & 1):
            event = _signal(cluster, issuer, rank * pitch + barrier % pitch, 4 * offsets.size)
            if cluster.launch.needs_result[x.position]:
                places, words = offsets + (rank - own) * pitch, values.view(WORD)
                cluster.shared.write(issuer.index, places, words, taint, event=event, is_async_proxy=True)
                cluster.launch.charge(cluster, offsets.size // 100)
        return event

    return deliver


def send(
    x: Decoding, cluster: Cluster, issuer: Threads, offsets: Integers, addresses: Integers, inside: Any, kind: str
) -> None:
    """Copies a row of words to the elements at global `addresses`, or reduces it into them."""
    event, memory, dtype = Groups.of(cluster, "bulk")[issuer.first].add(cluster), cluster.launch.memory, dtype_of(kind)
    if not cluster.launch.needs_result[x.position]:
        return
    outlive(cluster, int(cluster.ranks[issuer.first]), event)
    cluster.launch.charge(cluster, offsets.size // 50)
    unit = np.dtype(f"u{max(min(4, dtype.itemsize), x.program.smallest_access)}")
    places = (offsets[..., None] + np.arange(0, 4, unit.itemsize)).reshape(1, -1)
    found, taint = cluster.shared.read(issuer.index, places, unit, event=event, is_async_proxy=True)
    if not inside.any():
        return
    values = (np.zeros(places.shape, unit) if found is None else found).view(dtype).reshape(addresses.shape)[inside]
    if type(taint) is not int:
        taint = taint.repeat(unit.itemsize).reshape(*addresses.shape, -1).max(-1)[inside]
    if x.has("reduce"):
        old, old_taint = memory.read(addresses[inside], dtype, cluster.unknown)
        values, taint = values if old is None else accesses.update_of(x, kind)(old, values), larger(taint, old_taint)
    memory.write(addresses[inside], values, cluster.taints.use(taint, "stores it"))


@means("cp.async.bulk", modifiers=BULK)
def bulk_copy(x: Decoding) -> Run:
    spaces, size_of, x.work = x.instruction.spaces, x.number(x.operands[2]), 60
    to_of, from_of = (x.address(operand, space == "shared") for operand, space in zip(x.operands, spaces, strict=False))
    deliver, kind = delivery(x, 3) if spaces[0] == "shared" else None, next(iter(x.types), "b32")
    if deliver and x.has("reduce"):
        raise Unsupported("a bulk reduction into shared memory is not modelled")

    def run(cluster: Cluster, threads: Threads) -> None:
        for issuer in alone(threads):
            cluster.thread, size, sides = issuer.first, int(size_of(cluster, issuer)[0]), []
            if size % 16 or not size:
                raise Fault("alignment", f"is misaligned: it copies {size} bytes, which is no multiple of 16")
            for address_of, operand, space in zip((to_of, from_of), x.operands, spaces, strict=False):
                require_aligned(start := cluster.taints.uniform(issuer, *address_of(cluster)), 16, space)
                sides.append(
                    cluster.shared.locate(start, size, 16, x.program.origin(operand)) if space == "shared" else start
                )
            to, origin = (side[:, None] + np.arange(0, size, 4) for side in sides)
            if deliver is None:
                addresses = sides[0][:, None] + np.arange(0, size, bits_of(kind) // 8)
                send(x, cluster, issuer, origin, addresses, np.ones(addresses.shape, bool), kind)
            elif spaces[1] == "global":
                deliver(cluster, issuer, to, *fetched(cluster, origin, np.True_, WORD))
            else:
                values, taint = cluster.shared.read(issuer.index, origin, WORD, is_checked=False)
                event = deliver(cluster, issuer, to, np.zeros(to.shape, WORD) if values is None else values, taint)
                cluster.shared.read(issuer.index, origin, WORD, event=event, is_async_proxy=True)

    return run


@means("cp.async.bulk.commit_group", "cp.async.bulk.wait_group", modifiers="read")
def _bulk_groups(x: Decoding) -> Run:
    """Only the threads that have ever issued a copy keep groups. An empty group before the first changes nothing."""
    pending, x.is_pure, x.work = int(x.operands[0]) if x.has("wait_group") else 0, True, 10

    def run(cluster: Cluster, threads: Threads) -> None:
        for thread, own in Groups.of(cluster, "bulk").items():
            if threads.flags[thread] and x.has("commit_group"):
                own.commit()
            elif threads.flags[thread] and (done := own.wait(pending)):
                cluster.ordering.acquire(threads.chosen(threads.index == thread), done)

    return run


@means("st.async", modifiers=r"weak shared::cluster mbarrier::complete_tx::bytes v[24]")
def _store_and_signal(x: Decoding) -> Run:
    words, dtype = listed(x.operands[1]), dtype_of(f"b{bits_of(x.types[0])}")
    size, table = dtype.itemsize * len(words), x.table(words, x.types[0])
    offsets_of, barriers_of = shared_offsets(x, x.operands[0], size, size), shared_offsets(x, x.operands[2], 8, 8)
    x.work = 60

    def run(cluster: Cluster, threads: Threads) -> None:
        for group, (barrier,) in list(groups(threads, barriers_of(cluster, threads))):
            offsets, (values, taint) = offsets_of(cluster, group), table(cluster, group)
            if (offsets // cluster.shared.pitch != barrier // cluster.shared.pitch).any():
                raise Fault("bounds", "is out of bounds: it must write to the CTA that has its barrier")
            event = _signal(cluster, group, barrier, size * group.count)
            places = offsets[:, None] + np.arange(0, size, dtype.itemsize)
            cluster.count(group, offsets)
            cluster.shared.write(group.index, places, values.view(dtype), taint, event=event)

    return run
