"""The distinct patterns of addresses that a launch's shared-memory instructions have had, and how often."""

from collections import Counter, defaultdict
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from matweld.analysis.banks.rules import WAVEFRONT, BankRule, Cost, Flags, Integers, cost_of
from matweld.analysis.ptx.special import Triple
from matweld.analysis.ptx.values import Threads

if TYPE_CHECKING:
    from matweld.analysis.ptx.cluster import Cluster


class Executions(NamedTuple):
    """Executions of an instruction by a warp, with lanes along the last axis."""

    addresses: Integers
    active: Flags
    sources: Integers | None  # a copy's, the pitch of a wmma or the descriptor of a wgmma
    weights: Any

    def only(self, rows: Any) -> "Executions":
        sources = None if self.sources is None else self.sources[rows]
        return Executions(self.addresses[rows], self.active[rows], sources, self.weights[rows])

    def cost(self, rule: BankRule) -> Cost:
        return cost_of(rule, self.addresses, self.active, self.sources)

    def moved(self, addresses: Integers) -> "Executions":
        return self._replace(addresses=addresses)


Key = tuple[int, Any]  # an instruction's position, and which of its operands or iterations this is


class Tally:
    def __init__(self, unrolled: dict[int, tuple[int, int]], sunk: dict[int, int]) -> None:
        """Both are fields of `MachineCode`."""
        self._unrolled, self._sunk = unrolled, sunk
        self.waiting_for: dict[int, list[int]] = {store: [] for store in sunk.values()}  # the loads of each store
        for load, store in sunk.items():
            self.waiting_for[store].append(load)
        self._counts: dict[Triple, Counter[tuple[Key, Threads, bytes, bytes]]] = defaultdict(Counter)

    def add(self, cluster: "Cluster", threads: Threads, offsets: Integers, sources: Any, part: Any) -> None:
        """ncu counts no wavefronts for an ordinary access of another CTA."""
        if cluster.ctas > 1:
            ranks, offsets = np.divmod(offsets, cluster.shared.pitch)
            is_own = ranks == cluster.ranks[threads.index]
            if not is_own.all() and not cluster.code[cluster.position].has("async"):
                threads, offsets = threads.chosen(is_own), offsets[is_own]
                sources = None if sources is None else sources[is_own]
        if cluster.position in self._unrolled:
            part = self._iteration(cluster, threads, offsets)
        if cluster.position in self._sunk:
            earlier = cluster.state.get(("sunk", cluster.position), (0, -1))[1]
            cluster.state["sunk", cluster.position] = part, np.where(threads.flags, threads.spread(offsets), earlier)
        else:
            self._record(cluster, (cluster.position, part), threads, offsets, sources)

    def _record(self, cluster: "Cluster", key: Key, threads: Threads, offsets: Integers, sources: Any = None) -> None:
        if threads.count:
            second = b"" if sources is None else sources.tobytes()
            self._counts[cluster.stratum][key, threads, offsets.astype(np.int32).tobytes(), second] += 1

    def before(self, store: int, run: Any, cluster: "Cluster", threads: Threads) -> Any:
        """Counts the loads that wait for a store, in the threads that reach it. Then it runs the store, if need be."""
        for load in self.waiting_for[store]:
            if found := cluster.state.get(("sunk", load)):
                own = threads.where(found[1] >= 0)
                self._record(cluster, (load, found[0]), own, own.pick(found[1]))
        return run and run(cluster, threads)

    def _iteration(self, cluster: "Cluster", threads: Threads, offsets: Integers) -> int:
        """One iteration's addresses will stand for another's, so each warp must move through the loop as one."""
        (latch, period), whole, iteration = self._unrolled[cluster.position], threads.spread(offsets), 0
        if cluster.last_jump == latch and (last := cluster.state.get(("iteration", cluster.position))):
            iteration, moves = last[0] + 1, (whole - last[2]).reshape(-1, 32)
            flags = threads.flags.reshape(-1, 32)
            is_even = (~flags | (moves == np.take_along_axis(moves, flags.argmax(1)[:, None], 1))).all()
            if not is_even or last[1].where(threads.warps.flags).count != threads.count:
                cluster.launch.note(cluster.position, "ptxas has merged it across iterations that differ between lanes")
        cluster.state["iteration", cluster.position] = iteration, threads, whole
        return iteration % period

    def executions(self, weights: dict[Triple, float]) -> dict[Key, Executions]:
        totals: dict[Key, Counter[tuple[Threads, bytes, bytes]]] = defaultdict(Counter)
        for stratum, counts in self._counts.items():
            for (key, *pattern), count in counts.items():
                totals[key][tuple(pattern)] += count * weights[stratum]  # type: ignore[index, assignment]
        return {key: _by_warp(patterns) for key, patterns in totals.items()}


def line_relative(threads: Threads, sources: Integers, is_read: Flags) -> Integers:
    """Moves each warp's sources by whole lines, so that the steps of a loop look alike. One that is not read is -1."""
    lowest = np.where(threads.spread(is_read), threads.spread(sources), 1 << 62).reshape(-1, 32).min(1)
    return np.where(is_read, sources - lowest[threads.index >> 5] // WAVEFRONT * WAVEFRONT, -1)


def _by_warp(patterns: Counter[tuple[Threads, bytes, bytes]]) -> Executions:
    warps = Counter[bytes]()
    for (threads, addresses, sources), weight in patterns.items():
        rows = np.zeros((3, len(threads.flags)), np.int64)
        rows[0, threads.index], rows[1] = np.frombuffer(addresses, np.int32), threads.flags
        rows[2, threads.index] = np.frombuffer(sources, np.int64) if sources else 0
        for row in rows.reshape(3, -1, 32).swapaxes(0, 1)[threads.warps.flags[::32]]:
            warps[row.tobytes()] += weight
    table = np.frombuffer(b"".join(warps), np.int64).reshape(-1, 3, 32)
    return Executions(table[:, 0], table[:, 1] > 0, table[:, 2] if sources else None, np.array(list(warps.values())))
