"""mbarriers. Their state and its rules are the simulator's."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from matweld.analysis.ptx.cluster import Cluster
from matweld.analysis.ptx.operands import Address, Operand
from matweld.analysis.ptx.semantics.barriers import groups
from matweld.analysis.ptx.semantics.decoding import Decoding, Run, means
from matweld.analysis.ptx.shared import source_name
from matweld.analysis.ptx.values import Threads
from matweld.analysis.simulator.barriers import MBarrier
from matweld.analysis.simulator.faults import Fault
from matweld.analysis.simulator.ordering import contains

MODIFIERS = r"shared(::\w+)? release acquire relaxed cta cluster"


def shared_offsets(x: Decoding, operand: Operand, size: int, alignment: int) -> Callable[[Cluster, Threads], Any]:
    """Returns a function for the offsets of an operand in shared memory, which the run cannot go on without."""
    address, variable = x.address(operand, is_shared=True), x.program.origin(Address(operand.base, 0, []))
    return lambda cluster, threads: cluster.shared.locate(
        cluster.taints.uniform(threads, *address(cluster)), size, alignment, variable
    )


def _name(cluster: Cluster, offset: int) -> str:
    layout, own = cluster.shared.layout, offset % cluster.shared.pitch
    variable = layout.holding(own)
    start = (layout.spans[variable] if variable else layout.whole).start
    return f"the mbarrier at byte {own - start:,} of {source_name(variable)}"


def mbarrier_at(cluster: Cluster, threads: Threads, offset: int) -> MBarrier:
    if (barrier := cluster.mbarriers.get(offset)) is None:
        if writer := cluster.state.get(("overwritten", offset)):
            raise Fault("barrier", f"uses {_name(cluster, offset)}, which {writer} has overwritten", writer)
        raise Fault("barrier", f"uses {_name(cluster, offset)} before it is initialised")
    if not contains(cluster.ordering.known(threads), barrier.initialisation):
        raise Fault("race", f"uses {barrier.name}, and nothing orders {barrier.site} before it", barrier.site)
    cluster.launch.progress += cluster.code[cluster.position].name.count("_wait") == 0
    return barrier


def _each(x: Decoding, address: Operand, *numbers: Operand) -> Callable[[Cluster, Threads], Iterator[Any]]:
    """Returns a function that yields the threads that agree in the barrier and the numbers, with those."""
    columns = [shared_offsets(x, address, 8, 8)]
    columns += (x.number(each, "u64" if getattr(each, "bits", 0) == 64 else "u32") for each in numbers)
    x.work = 30

    def each(cluster: Cluster, threads: Threads) -> Iterator[Any]:
        for group, row in list(groups(threads, *(column(cluster, threads) for column in columns))):
            cluster.thread = group.first
            yield group, *row

    return each


@means("mbarrier.init", modifiers=MODIFIERS)
def _initialise(x: Decoding) -> Run:
    each = _each(x, *x.operands)

    def run(cluster: Cluster, threads: Threads) -> None:
        history = cluster.ordering.history
        for group, offset, count in each(cluster, threads):
            event = history.event()
            cluster.mbarriers[offset] = MBarrier(_name(cluster, offset), count, cluster.site(), event, history)
            cluster.ordering.acquire(group, 1 << event)

    return run


@means("mbarrier.inval", modifiers=MODIFIERS)
def _invalidate(x: Decoding) -> Run:
    each = _each(x, *x.operands)

    def run(cluster: Cluster, threads: Threads) -> None:
        for _, offset in each(cluster, threads):
            cluster.mbarriers.pop(offset, None)

    return run


def arrive(cluster: Cluster, barrier: MBarrier, known: int, count: int, bytes_expected: int = 0) -> None:
    site = cluster.site()
    for arrival in range(min(count, 1 << 20)):
        barrier.arrive(known if not arrival or not barrier.arrivals else 0, site, bytes_expected)


@means("mbarrier.arrive", "mbarrier.arrive_drop", modifiers=f"{MODIFIERS} expect_tx noComplete")
def _arrive(x: Decoding) -> Run:
    """The token that it returns is the number of the phase."""
    (token,), each = x.results(), _each(x, x.operands[1], *x.operands[2:3] or [1])

    def run(cluster: Cluster, threads: Threads) -> None:
        for group, offset, number in each(cluster, threads):
            barrier = mbarrier_at(cluster, group, offset)
            cluster.registers.write(token, group, np.uint64(barrier.phases))
            count, size = (group.count, number) if x.has("expect_tx") else (group.count * number, 0)
            known = cluster.ordering.release(group)
            if x.has("arrive_drop"):
                barrier.count, barrier.arrivals = barrier.count - count, barrier.arrivals - count
            arrive(cluster, barrier, known, count, size)

    return run


@means("mbarrier.expect_tx", "mbarrier.complete_tx", modifiers=MODIFIERS)
def _count_bytes(x: Decoding) -> Run:
    each = _each(x, *x.operands)

    def run(cluster: Cluster, threads: Threads) -> None:
        for group, offset, size in each(cluster, threads):
            barrier = mbarrier_at(cluster, group, offset)
            if x.has("expect_tx"):
                barrier.bytes_expected += size * group.count
                barrier.expected_at += (cluster.site(),)
            else:
                barrier.land(size * group.count, cluster.ordering.history.event())

    return run


@means("cp.async.mbarrier.arrive", modifiers=f"{MODIFIERS} noinc")
def _arrive_after_copies(x: Decoding) -> Run:
    each = _each(x, *x.operands)

    def run(cluster: Cluster, threads: Threads) -> None:
        for group, offset in each(cluster, threads):
            barrier, known = mbarrier_at(cluster, group, offset), cluster.ordering.release(group, with_copies=True)
            barrier.gathered |= known
            arrive(cluster, barrier, known, group.count * x.has("noinc"))

    return run


@means("mbarrier.try_wait", "mbarrier.test_wait", modifiers=f"{MODIFIERS} parity")
def _wait(x: Decoding) -> Run:
    """It blocks, and fails only when no other thread can go on either."""
    (result,), each = x.results(), _each(x, *x.operands[1:3])

    def wait(cluster: Cluster, threads: Threads, barrier: MBarrier, parity: int) -> None:
        def leave(has_passed: bool) -> bool:
            cluster.registers.write(result, threads, np.bool_(has_passed))
            return cluster.go(x.position + 1, threads)

        def resume() -> bool:
            if not barrier.passes(parity):
                return False
            cluster.ordering.acquire(threads, barrier.acquire(cluster.ordering.known(threads), cluster.site()))
            if not x.program.is_strict or not cluster.shared.races:
                barrier.passed_waits.clear()  # one thread may answer for those that waited
            return leave(True)

        def cause() -> Any:
            text, sites = barrier.shortfall()
            return f"parity {parity} of {text}", sites

        cluster.wait(threads, resume, cause, lambda: leave(False))

    def run(cluster: Cluster, threads: Threads) -> bool:
        for group, offset, phase in each(cluster, threads):
            wait(cluster, group, mbarrier_at(cluster, group, offset), phase % 2)
        return True

    return run
