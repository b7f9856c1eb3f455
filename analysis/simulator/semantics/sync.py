"""Barriers, fences, setmaxnreg and programmatic dependent launch."""

from typing import Any

from matweld.analysis.simulator.barriers import Generation, MBarrier, ThreadBarrier, require_named_barrier
from matweld.analysis.simulator.faults import Fault
from matweld.analysis.simulator.ordering import ALL_LANES, contains
from matweld.analysis.simulator.registers import RegisterSpan
from matweld.analysis.simulator.semantics.handlers import handles
from matweld.analysis.simulator.shared import SMEM_START
from matweld.analysis.simulator.state import Cta, Wait, Warp
from matweld.codegen.ir import SharedBuffer


@handles("hint")
def _hint(warp: Warp, *operands: Any) -> None:
    """A hint changes only the speed."""


def _barrier_buffer(warp: Warp, cta: Cta, offset: int) -> SharedBuffer:
    if offset % 8:
        raise Fault("alignment", "is misaligned: an mbarrier lies on a multiple of 8 bytes")
    return cta.smem.buffer_at(offset, offset + 8, warp.base_buffers(-1))


def _barrier_name(buffer: SharedBuffer, offset: int) -> str:
    return f"{buffer.name}[{(offset - SMEM_START - buffer.offset) // 8}]"


def mbarrier_at(warp: Warp, address: int, by_tma: bool = False) -> tuple[Cta, MBarrier]:
    cta, offset = warp.locate(address)
    buffer, barrier = _barrier_buffer(warp, cta, offset), cta.mbarriers.get(offset)
    if barrier is None:
        raise Fault("barrier", f"uses {_barrier_name(buffer, offset)} of CTA {cta.index} before it is initialised")
    known, site = warp.known, barrier.site
    if not contains(known, barrier.initialisation):
        raise Fault("race", f"uses {barrier.name}, and nothing orders {site} before it", site)
    if by_tma and not contains(known, barrier.initialisation + 1):
        raise Fault("fence", f"signals {barrier.name} with no fence.proxy.async after {site}", site)
    return cta, barrier


@handles("mbarrier.init")
def _initialise(warp: Warp, address: int, count: int) -> None:
    (cta, offset), history = warp.locate(warp.same(address)), warp.cta.cluster.history
    event = history.event(is_generic=True)
    name = _barrier_name(_barrier_buffer(warp, cta, offset), offset)
    cta.mbarriers[offset] = MBarrier(name, count, warp.site, event, history)
    warp.knowledge.perform(warp.active, 1 << event)
    warp.initialised |= 1 << event


@handles("mbarrier.arrive")
def _arrive(warp: Warp, address: Any, bytes_expected: int = 0) -> Wait:
    site, lanes_at = warp.site, dict[int, list[int]]()
    addresses = [address] * len(warp.lanes) if isinstance(address, int) else warp.each(address).tolist()
    for lane, at in zip(warp.lanes.tolist(), addresses, strict=True):
        lanes_at.setdefault(at, []).append(1 << lane)
    for at, lanes in lanes_at.items():
        (cta, barrier), known = mbarrier_at(warp, at), warp.knowledge.of_all(sum(lanes))
        if cta is not warp.cta:
            event = cta.cluster.history.event()
            cta.needs[event], known = site, known | 1 << event
        for _ in lanes:
            barrier.arrive(known, site, warp.same(bytes_expected))
    return Wait()


@handles("mbarrier.wait")
def _wait(warp: Warp, for_cluster: bool, address: int, parity: int) -> Wait:
    (_, barrier), wanted = mbarrier_at(warp, warp.same(address)), warp.same(parity)

    def is_over() -> bool:
        if not barrier.passes(wanted):
            return False
        if (store := barrier.remote_store) and not for_cluster:
            raise Fault("fence", f"acquires only within its CTA, and {store} releases to the cluster", store)
        warp.knowledge.learn(warp.active, barrier.acquire(warp.known, warp.site))
        warp.last_wait = warp.site, barrier, barrier.phases
        return True

    def cause() -> Any:
        text, sites = barrier.shortfall()
        return f"parity {wanted} of {text}", sites

    return Wait(is_over, cause)


def _until(warp: Warp, generation: Generation, name: str) -> Wait:
    def is_over() -> bool:
        if generation.is_over:
            warp.knowledge.learn(ALL_LANES, generation.gathered)
        return generation.is_over

    arrived = generation.sites
    return Wait(is_over, lambda: (f"{name}, which has {32 * len(arrived)} of {generation.threads} threads", ()))


@handles("bar.sync")
def _bar_sync(warp: Warp, number: int = 0, threads: int | None = None) -> Wait:
    warp.require_converged()
    number, threads = warp.same(number), warp.cta.cluster.kernel.launch.threads if threads is None else threads
    require_named_barrier(number, threads)
    barrier = warp.cta.named.setdefault(number, ThreadBarrier(f"barrier {number}"))
    known, earlier = warp.knowledge.of_all(ALL_LANES), barrier.generation
    generation = barrier.arrive(threads, known, warp.site)
    if generation is not earlier:
        barrier.ends = barrier.ends[1], warp.cta.cluster.history.event()
        generation.gathered |= 1 << barrier.ends[1]
    if barrier.ends[0] and not contains(known, barrier.ends[0]):
        text = f"could as well be among the {threads} threads that met at {barrier.name} before: the count is too small"
        raise Fault("barrier", text)
    return _until(warp, generation, barrier.name)


@handles("bar.arrive")
def _bar_arrive(warp: Warp, number: int, threads: int) -> None:
    _bar_sync(warp, number, threads)


@handles("bar.red")
def _bar_any(warp: Warp, result: RegisterSpan, number: int, threads: int, vote: Any) -> Wait:
    wait, generation = _bar_sync(warp, number, threads), warp.cta.named[warp.same(number)].generation
    assert wait and generation
    generation.any_vote |= bool(warp.each(vote).any())

    def is_over() -> bool:
        result.file.assign(result.indices, int(generation.any_vote), None)
        return wait.is_over()

    return wait._replace(is_over=is_over)


@handles("cluster.sync")
def _cluster_sync(warp: Warp) -> Wait:
    """The arrival is relaxed: it passes on only what a fence has released."""
    warp.require_converged()
    cluster = warp.cta.cluster
    generation = cluster.barrier.arrive(cluster.kernel.launch.threads * len(cluster.ctas), warp.released, warp.site)
    return _until(warp, generation, cluster.barrier.name)


@handles("fence.mbarrier_init")
def _release_initialisations(warp: Warp) -> None:
    warp.released |= warp.knowledge.of_all(warp.active) & (warp.initialised | warp.initialised << 1)


@handles("bar.warp.sync")
def _warp_sync(warp: Warp) -> None:
    warp.require_converged()
    warp.knowledge.share()


@handles("fence.proxy.async")
def _proxy_fence(warp: Warp) -> None:
    warp.knowledge.fence(warp.active, warp.cta.cluster.history.fenced)


@handles("griddepcontrol.wait")
def _wait_for_previous_kernel(warp: Warp) -> None:
    warp.may_touch_global |= warp.active


@handles("griddepcontrol.launch_dependents")
def _allow_next_kernel(warp: Warp) -> None:
    """No allocation may follow: the next kernel could take the columns, then wait for this one."""
    warp.cta.tmem.close(warp.site, warp.known)


@handles("setmaxnreg")
def _set_registers(warp: Warp, count: int) -> Wait:
    cta, wanted = warp.cta, count - warp.registers

    def is_over() -> bool:
        if wanted > cta.spare_registers:
            return False
        cta.spare_registers, warp.registers = cta.spare_registers - wanted, count
        return True

    return Wait(is_over, lambda: (f"{wanted} more registers a thread, of which {cta.spare_registers} are spare", ()))
