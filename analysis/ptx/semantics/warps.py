"""The instructions through which the lanes of a warp exchange values."""

from collections.abc import Callable
from typing import Any

import numpy as np

from matweld.analysis.banks.rules import LANES
from matweld.analysis.ptx.cluster import Cluster
from matweld.analysis.ptx.operands import Operand
from matweld.analysis.ptx.ordering import READ, WRITE
from matweld.analysis.ptx.semantics.accesses import COMBINERS
from matweld.analysis.ptx.semantics.decoding import Decoding, Run, dtype_of, means, reader, registers_in
from matweld.analysis.ptx.values import Taint, Threads, larger
from matweld.analysis.simulator.faults import Fault

_FULL = 0xFFFFFFFF
# It takes each thread's members as a mask, and returns the results' values and their taint.
Exchange = Callable[[Cluster, Threads, Any], tuple[tuple[Any, ...], Taint]]


def _ballot(flags: Any) -> Any:
    """Gives each thread a bit for each lane of its warp."""
    return np.packbits(flags, bitorder="little").view(np.uint32).repeat(32)


def _whole(cluster: Cluster, value: Any) -> Any:
    return value if isinstance(value, np.ndarray) and value.ndim else np.full(cluster.size, value)


def _members_of(x: Decoding, operand: Operand) -> Callable[[Cluster, Threads], Any]:
    if isinstance(operand, int) and operand & _FULL == _FULL:
        return lambda cluster, threads: np.uint32(_FULL)
    number = x.number(operand)

    def members(cluster: Cluster, threads: Threads) -> Any:
        masks = number(cluster, threads)
        if not (is_member := masks >> threads.index % 32 & 1).all():
            cluster.thread = int(threads.index[is_member.argmin()])
            raise Fault("divergence", f"runs in a lane that its mask {masks[is_member.argmin()]:#010x} leaves out")
        return threads.spread(masks.astype(np.uint32))

    return members


def _among_members(x: Decoding, exchange: Exchange) -> Run:
    """The last operand names the lanes to wait for. What they have read before has then been read."""
    members, results, x.work = _members_of(x, x.operands[-1]), x.results(), 8

    def run(cluster: Cluster, threads: Threads) -> None:
        masks = members(cluster, threads)
        values, taint = exchange(cluster, threads, masks & _ballot(threads.flags) if x.opcode != "shfl" else masks)
        for result, value in zip(results, values, strict=False):
            cluster.registers.write(result, threads, value, taint if result is results[0] or x.opcode != "shfl" else 0)
        if cluster.shared.races and not x.program.is_strict and (threads.pick(masks) == _FULL).all():
            cluster.ordering.sync_warps(threads, slice(READ, WRITE))

    def gathered(cluster: Cluster, threads: Threads) -> Any:
        if threads.count == cluster.alive.count or (threads.warps is threads and x.position not in cluster.parked):
            return run(cluster, threads)
        return cluster.gather(
            threads, run, lambda here: members(cluster, here) & _ballot((cluster.alive - here).flags) != 0
        )

    return gathered


def _operand(operand: Operand, kind: str) -> Callable[[Cluster], tuple[Any, Taint]]:
    read, sources = reader(operand, kind), registers_in(operand)
    return lambda cluster: (read(cluster.registers.values), cluster.registers.taint(sources))


def _by_member(cluster: Cluster, value: Any, masks: Any) -> tuple[Any, Any]:
    """Returns, for each thread, the values of its warp's lanes, and which of those are its members."""
    return _whole(cluster, value).reshape(-1, 32).repeat(32, 0), masks[:, None] >> LANES & 1 == 1


def _worst_of_members(cluster: Cluster, taint: Taint, masks: Any) -> Taint:
    return taint if type(taint) is int else np.multiply(*_by_member(cluster, taint, masks)).max(1)


@means("shfl.sync", modifiers="up down bfly idx")
def _shuffle(x: Decoding) -> Run:
    value, offset, limits = map(_operand, x.operands[1:], ("b32", "s32", "s32"))
    mode = x.one_of("up", "down", "bfly") or "idx"

    def exchange(cluster: Cluster, threads: Threads, masks: Any) -> tuple[tuple[Any, ...], Taint]:
        (own, taint), (b, b_taint), (c, c_taint) = value(cluster), offset(cluster), limits(cluster)
        thread = np.arange(cluster.size)
        lane, b, segment = thread & 31, b & 31, c >> 8 & 31
        first = lane & segment
        last = first | c & 31 & ~segment
        other = {"up": lane - b, "down": lane + b, "bfly": lane ^ b, "idx": first | b & ~segment}[mode]
        is_inside = other >= last if mode == "up" else other <= last
        source = np.where(is_inside, thread - lane + other, thread)
        taint = taint if type(taint) is int else _whole(cluster, taint)[source]
        if threads.warps is not threads and not (is_there := threads.flags[source] | ~threads.flags).all():
            taint = np.where(is_there, taint, cluster.unknown)
        return (own[source] if own.ndim else own, is_inside), larger(taint, larger(b_taint, c_taint))

    return _among_members(x, exchange)


@means("vote.sync", modifiers="all any uni ballot")
def _vote(x: Decoding) -> Run:
    vote, mode = _operand(x.operands[1], "pred"), x.one_of("all", "any", "uni", "ballot")

    def exchange(cluster: Cluster, threads: Threads, masks: Any) -> tuple[tuple[Any, ...], Taint]:
        holds, taint = vote(cluster)
        votes = _ballot(_whole(cluster, holds)) & masks
        results = {"ballot": votes, "all": votes == masks, "any": votes != 0, "uni": (votes == masks) | (votes == 0)}
        return (results[mode],), _worst_of_members(cluster, taint, masks)

    return _among_members(x, exchange)


@means("match", modifiers="sync any all")
def _match(x: Decoding) -> Run:
    value = _operand(x.operands[1], x.types[0])

    def exchange(cluster: Cluster, threads: Threads, masks: Any) -> tuple[tuple[Any, ...], Taint]:
        own, taint = value(cluster)
        others, is_member = _by_member(cluster, own, masks)
        equal = _ballot((others == _whole(cluster, own)[:, None]) & is_member)[::32]
        results = equal if x.has("any") else equal * (equal == masks), equal == masks
        return results, _worst_of_members(cluster, taint, masks)

    return _among_members(x, exchange)


@means("redux.sync", modifiers=" ".join(COMBINERS))
def _reduce(x: Decoding) -> Run:
    name, value, dtype = x.one_of(*COMBINERS), _operand(x.operands[1], x.types[0]), dtype_of(x.types[0])
    function = COMBINERS[name]

    def exchange(cluster: Cluster, threads: Threads, masks: Any) -> tuple[tuple[Any, ...], Taint]:
        own, taint = value(cluster)
        others, is_member = _by_member(cluster, own, masks)
        neutral = dtype.type(0) if name in ("add", "xor") else _whole(cluster, own)[:, None]
        total = function.reduce(np.where(is_member, others, neutral), 1, dtype)
        return (total,), _worst_of_members(cluster, taint, masks)

    return _among_members(x, exchange)


@means("elect.sync")
def _elect(x: Decoding) -> Run:
    def exchange(cluster: Cluster, threads: Threads, masks: Any) -> tuple[tuple[Any, ...], Taint]:
        lowest = np.bitwise_count((masks & -masks) - 1)
        return (lowest, lowest == np.arange(cluster.size) % 32), 0

    return _among_members(x, exchange)


@means("activemask")
def _active_lanes(x: Decoding) -> Run:
    (result,), x.is_pure = x.results(), True
    return lambda cluster, threads: cluster.registers.write(result, threads, _ballot(threads.flags))


@means("bar.warp.sync")
def _sync_warp(x: Decoding) -> Run:
    """Lanes may meet from different instructions, so each waits until all of its members have arrived at one."""
    members, x.work = _members_of(x, x.operands[0]), 4

    def synchronize(cluster: Cluster, threads: Threads, masks: Any) -> None:
        if not cluster.shared.races:
            return
        absent = ~masks & _ballot(cluster.alive.flags)
        if (whole := threads.where(absent == 0)).count:
            cluster.ordering.sync_warps(whole)
        keys = np.arange(cluster.size) // 32 << 32 | masks
        for key in set((threads - whole).pick(keys).tolist()):
            group = threads.where(keys == key)
            cluster.ordering.acquire(group, cluster.ordering.release(group), covers=True)

    def settle(cluster: Cluster, arrived: Any) -> None:
        """`arrived` has each waiting thread's members, or 0."""
        here = Threads.of(arrived != 0)
        if (met := here.where(arrived & _ballot((cluster.alive - here).flags) == 0)).count:
            synchronize(cluster, met, arrived)
            arrived[met.index] = 0

    def run(cluster: Cluster, threads: Threads) -> bool | None:
        masks = members(cluster, threads)
        if threads.warps is threads or threads.count == cluster.alive.count:
            return synchronize(cluster, threads, masks)  # type: ignore[func-returns-value]
        arrived = cluster.state.setdefault("bar.warp.sync", np.zeros(cluster.size, np.uint32))
        arrived[threads.index] = threads.pick(masks)
        return wait(cluster, threads, arrived)

    def wait(cluster: Cluster, threads: Threads, arrived: Any) -> bool:
        def resume() -> bool:
            settle(cluster, arrived)
            if not (free := threads.where(arrived == 0)).count:
                return False
            cluster.go(x.position + 1, free)
            return free.count == threads.count or wait(cluster, threads - free, arrived)

        return cluster.wait(threads, resume, lambda: ("the other lanes of its mask", ()))

    return run
