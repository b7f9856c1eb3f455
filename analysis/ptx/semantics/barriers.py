"""Named barriers, the cluster's barrier and the proxy fence."""

from collections.abc import Iterator

import numpy as np

from matweld.analysis.banks.rules import Integers
from matweld.analysis.ptx.cluster import Cluster
from matweld.analysis.ptx.semantics.decoding import Decoding, Run, means, reader, registers_in
from matweld.analysis.ptx.values import Threads
from matweld.analysis.simulator.barriers import require_named_barrier
from matweld.analysis.simulator.faults import Fault
from matweld.analysis.simulator.ordering import Events
from matweld.fusion.errors import counted


class _Meeting:
    """One use of a barrier. With no `count` it is for all threads of `scope` that have not exited."""

    def __init__(self, cluster: Cluster, name: str, scope: Threads, count: int | None) -> None:
        self._cluster, self.name, self._scope, self.count = cluster, name, scope, count
        self.arrived, self.sites = scope - scope, dict[int, Threads]()
        self.known: Events = 0
        self.is_over, self.votes, self.taint = False, 0, 0
        self.passing: list[tuple[int, int, Threads]] = []  # threads that were past a barrier when others waited at it

    def arrive(self, threads: Threads, known: Events, is_aligned: bool) -> None:
        cluster = self._cluster
        for position, others in self.sites.items():
            if (again := others.where(threads.flags)).count:
                earlier = cluster.site(again.first, position)
                raise Fault("barrier", f"arrives at {self.name} again while {earlier} is still counted", earlier)
            if is_aligned and position != cluster.position and (apart := others.where(threads.warps.flags)).count:
                other = cluster.site(apart.first, position)
                if cluster.launch.finds_faults:
                    raise Fault("divergence", f"needs its whole warp, but a part of that is at {other}", other)
        self.arrived |= threads
        self.sites[cluster.position] = self.sites.get(cluster.position, threads) | threads
        self.known |= known
        cluster.launch.progress += 1
        self.settle()

    def _counted(self) -> int:
        """A warp counts as 32 threads, once all of its live lanes have arrived."""
        return (self.arrived.warps - (self._cluster.alive - self.arrived).warps).count

    def settle(self) -> bool:
        cluster = self._cluster
        if self.is_over:
            return True
        if self.count is not None and self._counted() > self.count:
            raise Fault("barrier", f"brings {self.name} to {self._counted()} threads, but it counts {self.count}")
        missing = (self._scope - self.arrived).where(cluster.alive.flags)
        self.is_over = not missing.count if self.count is None else self._counted() == self.count
        if self.is_over and self.count is None and cluster.launch.finds_faults:
            for barrier, position, threads in self.passing:
                if (gone := threads - self.arrived).count:
                    cluster.position, cluster.thread = barrier, self.sites[barrier].first
                    raise _gone_round(cluster, gone, position)
            for rank in set(cluster.ranks[(self._scope - cluster.alive).index].tolist()):
                self.known |= cluster.known_at_exit[rank]
        return self.is_over

    def cause(self) -> tuple[str, tuple[()]]:
        return f"{self.name}, which has {self.arrived.count} of {self.count or self._scope.count} threads", ()


def _gone_round(cluster: Cluster, threads: Threads, position: int) -> Fault:
    other = cluster.site(threads.first, position)
    return Fault(
        "divergence",
        f"is for the whole CTA, but {counted(threads.count, 'thread')} went round it, to {other.where}",
        other,
    )


def groups(threads: Threads, *columns: Integers) -> Iterator[tuple[Threads, list[int]]]:
    """Splits threads by their values in some columns."""
    if all((column == column[0]).all() for column in columns):
        yield threads, [int(column[0]) for column in columns]
    else:
        for row in sorted(set(zip(*(column.tolist() for column in columns), strict=True))):
            yield threads.chosen(np.logical_and.reduce([a == b for a, b in zip(columns, row, strict=True)])), list(row)


@means("bar", "barrier", modifiers="cta sync arrive red aligned popc and or")
def _named_barrier(x: Decoding) -> Run:
    """A thread that returns early does not count. One that goes round a barrier and on with the others' code does."""
    result, operands = (x.results()[0], x.operands[1:-1]) if x.has("red") else (None, x.operands)
    number, *count = map(x.number, operands[:2])
    vote, voters = (reader(x.operands[-1], "pred"), registers_in(x.operands[-1])) if result else (None, [])
    is_aligned, is_plain, x.work = x.opcode == "bar" or x.has("aligned"), not count and not result, 10

    def meeting_of(cluster: Cluster, rank: int, number: int, count: int | None = None) -> _Meeting:
        require_named_barrier(number, count)
        scope, meeting = cluster.of_cta(rank), cluster.state.get(("barrier", rank, number))
        if meeting is None or meeting.settle():
            meeting = cluster.state["barrier", rank, number] = _Meeting(cluster, f"barrier {number}", scope, count)
        if (count or cluster.cta_threads) != (meeting.count or cluster.cta_threads):
            position, others = next(iter(meeting.sites.items()))
            first, theirs = cluster.site(others.first, position), meeting.count or "all"
            raise Fault("barrier", f"counts {count or 'all'} threads at {meeting.name}, but {first} {theirs}", first)
        return meeting

    def wait(cluster: Cluster, threads: Threads, meeting: _Meeting) -> None:
        def resume() -> bool:
            if not meeting.settle():
                return False
            cluster.ordering.acquire(threads, meeting.known, covers=True)
            if result:
                total = meeting.arrived.count
                value = (
                    meeting.votes if x.has("popc") else meeting.votes == total if x.has("and") else meeting.votes > 0
                )
                cluster.registers.write(result, threads, np.uint32(value), meeting.taint)
            return cluster.go(x.position + 1, threads)

        cluster.wait(threads, resume, meeting.cause)

    def run(cluster: Cluster, threads: Threads) -> bool | None:
        ordering, is_everyone = cluster.ordering, threads.count == cluster.everyone.count == cluster.cta_threads
        if is_plain and is_everyone and isinstance(operands[0], int) and not x.has("arrive"):
            if cluster.shared.races:
                ordering.acquire(threads, ordering.release(threads), covers=True)
                cluster.shared.races.forget_reads()
            return None
        cluster.launch.charge(cluster, 40)
        ahead = [
            each
            for each in cluster.ready.items()
            if each[0] > x.position and each[0] in x.program.flow.after(x.position)
        ]
        columns = [cluster.ranks[threads.index], *(each(cluster, threads) for each in (number, *count))]
        for group, key in list(groups(threads, *columns)):
            meeting, cluster.thread = meeting_of(cluster, *key), group.first
            if vote:
                meeting.votes += int(group.pick(vote(cluster.registers.values)).sum())
                meeting.taint = max(meeting.taint, group.worst(cluster.registers.taint(voters)))
            for at, everyone in ahead if is_aligned and not count and cluster.launch.finds_faults else ():
                others, may_return = everyone.where(cluster.ranks == key[0]), x.position in x.program.flow.after(at)
                if others.where(group.warps.flags).count or (others.count and not may_return):
                    raise _gone_round(cluster, others, at)
                meeting.passing.append((x.position, at, others))
            meeting.arrive(group, ordering.release(group), is_aligned)
            if not x.has("arrive"):
                wait(cluster, group, meeting)
        return not x.has("arrive")

    return run


def _relaxed(cluster: Cluster, threads: Threads, known: Events) -> Events:
    """A relaxed arrival passes on the initialisations of mbarriers, and what a fence has released."""
    fenced = cluster.ordering.fenced(threads)
    return int(known) | (cluster.ordering.release_fenced(fenced) if fenced.count else 0)


@means("barrier.cluster.arrive", modifiers="release relaxed aligned")
def _cluster_arrive(x: Decoding) -> Run:
    def run(cluster: Cluster, threads: Threads) -> None:
        meeting = cluster.state.get("cluster barrier")
        if meeting is None or meeting.settle():
            meeting = cluster.state["cluster barrier"] = _Meeting(
                cluster, "the cluster's barrier", cluster.everyone, None
            )
        known = cluster.ordering.release(threads)
        meeting.arrive(threads, _relaxed(cluster, threads, known) if x.has("relaxed") else known, False)
        arrivals = [
            each for each in cluster.state.get("cluster arrivals", []) if (each.arrived - meeting.arrived).count
        ]
        cluster.state["cluster arrivals"] = [meeting, *(each for each in arrivals[:1] if each is not meeting)]

    return run


@means("barrier.cluster.wait", modifiers="acquire aligned")
def _cluster_wait(x: Decoding) -> Run:
    def wait(cluster: Cluster, threads: Threads, meeting: _Meeting) -> None:
        def resume() -> bool:
            if meeting.settle():
                cluster.ordering.acquire(threads, meeting.known)
                cluster.go(x.position + 1, threads)
            return meeting.is_over

        cluster.wait(threads, resume, meeting.cause)

    def run(cluster: Cluster, threads: Threads) -> bool:
        for meeting in cluster.state.get("cluster arrivals", []):  # the latest first
            if (own := threads.where(meeting.arrived.flags)).count:
                wait(cluster, own, meeting)
                threads -= own
        if threads.count:
            raise Fault("barrier", "waits at the cluster's barrier, but has not arrived at it")
        return True

    return run


@means("fence", "membar", modifiers=r"[\w:]+")
def _fence(x: Decoding) -> Run:
    x.is_pure = True
    return lambda cluster, threads: cluster.ordering.fence(threads)


@means("fence.proxy.async", modifiers=r"global shared::\w+")
def _proxy_fence(x: Decoding) -> Run:
    x.is_pure, x.work = True, 10
    return lambda cluster, threads: None if x.has("global") else cluster.ordering.fence_proxy(threads)
