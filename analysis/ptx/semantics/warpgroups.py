"""wgmma. It computes at once, and its reads of shared memory last until a wait."""

import functools
from typing import Any

import numpy as np

from matweld.analysis.banks.rules import Integers
from matweld.analysis.ptx.cluster import Cluster
from matweld.analysis.ptx.fragments import fragment, shape_of
from matweld.analysis.ptx.operands import Unsupported, bits_of
from matweld.analysis.ptx.semantics.copies import Groups
from matweld.analysis.ptx.semantics.decoding import Decoding, Run, means
from matweld.analysis.ptx.semantics.floats import encoded
from matweld.analysis.ptx.semantics.matrices import Operands, as_doubles, product, whole_warps
from matweld.analysis.ptx.semantics.remote import outlive
from matweld.analysis.ptx.values import Taint, Threads
from matweld.analysis.simulator.faults import Fault
from matweld.analysis.simulator.semantics.operands import FP8, operand_at
from matweld.analysis.simulator.semantics.wgmma import fp8_accumulate

WARPGROUP = 128


@functools.lru_cache(maxsize=2048)
def _offsets(descriptor: int, rows: int, k_major: bool) -> tuple[Integers, Any, int]:
    """Returns the offsets of an operand's words, or halves if it is not K-major, and the bytes that they span."""
    halves, footprint = operand_at(descriptor, 0, rows, k_major)
    return 2 * halves[:, :: 1 + k_major], np.array([footprint.first]), footprint.end - footprint.first


def shared_operand(
    cluster: Cluster,
    issuer: Threads,
    descriptor: int,
    rows: int,
    k_major: bool,
    kind: str,
    readers: list[tuple[int, int]],
) -> tuple[Any, Taint]:
    """Reads `rows` by 32 bytes. Each of `readers` is a thread and its event, and reads all of it."""
    if descriptor >> 49 & 7:
        raise Fault("descriptor", "has a base offset in a descriptor, which is not modelled")
    offsets, first, size = _offsets(descriptor, rows, k_major)
    cluster.shared.locate(first, size, 16)
    cluster.count(
        issuer, np.array([cluster.ranks[issuer.first] * cluster.shared.pitch]), np.array([descriptor]), (rows, k_major)
    )
    if not cluster.launch.needs_result[cluster.position]:
        return None, cluster.unknown
    offsets = offsets.reshape(1, -1) + int(cluster.ranks[issuer.first]) * cluster.shared.pitch
    for thread, event in readers:
        how = {"event": event, "is_async_proxy": True}
        values, taint = cluster.shared.read(np.array([thread]), offsets, np.dtype("u4" if k_major else "u2"), **how)
    cluster.launch.charge(cluster, len(readers) * (30 + rows // 4))
    taint = taint if type(taint) is int else taint.reshape(rows, -1)
    return None if values is None else as_doubles(kind, values.reshape(rows, -1)), taint


def _warpgroups(threads: Threads) -> list[Threads]:
    if threads.count == WARPGROUP:
        return [threads]
    return [threads.chosen(np.arange(threads.count) // WARPGROUP == each) for each in range(threads.count // WARPGROUP)]


def _leaders(x: Decoding, threads: Threads) -> list[int]:
    """In a generated kernel each warp waits for its own part. CUTLASS lets one thread answer for a warpgroup."""
    return threads.index[:: 32 if x.program.is_strict else WARPGROUP].tolist()


def _fp8_product(kinds: tuple[str, str], a: Any, b: Any, before: Any) -> Any:
    """FP8 keeps fewer bits as it accumulates, which the simulator models for each warp."""
    rows, columns = encoded(kinds[0], a), encoded(kinds[1], b)
    return np.array(
        [fp8_accumulate(kinds, own, columns, x.astype(np.float32)) for own, x in zip(rows, before, strict=True)]
    )


@means("wgmma.mma_async", modifiers=r"sync aligned m64n\d+k\d+")
def _multiply(x: Decoding) -> Run:
    (_, n, k), (d_kind, a_kind, b_kind), (_, a, b, adds, *rest) = shape_of(x.instruction), x.types, x.operands
    in_registers = isinstance(a, list)
    a_sign, b_sign, *transposed = rest or [1, 1]
    a_k_major, b_k_major = (not flag for flag in [0, 0, *transposed][-2:])
    if k * bits_of(a_kind) != 256 or n % 8 or a_sign * b_sign not in (1, -1):
        raise Unsupported("this form of wgmma is not modelled")
    accumulators = Operands(x, x.results(), d_kind, fragment(16, n, d_kind, True, n // 2))
    left = Operands(x, a, a_kind, fragment(16, k, a_kind, False, k // 2)) if in_registers else None
    descriptors = [x.number(each, "u64") for each in ([b] if in_registers else [a, b])]
    adds_of, x.work = x.number(adds, "pred" if getattr(adds, "bits", 32) == 1 else "u32"), 40

    def run(cluster: Cluster, threads: Threads) -> None:
        groups, matrices = Groups.of(cluster, "wgmma"), []
        given = [each(cluster, threads)[::WARPGROUP].tolist() for each in descriptors]
        for own, *addresses in zip(_warpgroups(threads), *given, strict=True):
            cluster.thread, issuer = own.first, own.chosen(own.index == own.first)
            readers = [(leader, groups[leader].add(cluster)) for leader in _leaders(x, own)]
            outlive(cluster, int(cluster.ranks[own.first]), readers[0][1])
            columns = shared_operand(cluster, issuer, addresses[-1], n, b_k_major, b_kind, readers)
            if left:
                rows = left.read(cluster, own)
            else:
                rows = shared_operand(cluster, issuer, addresses[0], 64, a_k_major, a_kind, readers)
                rows = tuple(each.reshape(4, 16, -1) if isinstance(each, np.ndarray) else each for each in rows)  # type: ignore[assignment]
            matrices.append((own, rows, columns))
        if not cluster.launch.needs_result[x.position]:
            return
        for own, (values, taint), columns in matrices:
            before = accumulators.read(cluster, own) if adds_of(cluster, own)[0] else (0.0, 0)
            signed = None if values is None else a_sign * b_sign * values
            total, taint = product((signed, taint), columns, before)
            if total is not None and a_kind in FP8:
                total = _fp8_product((a_kind, b_kind), signed, columns[0], np.broadcast_to(before[0], total.shape))
            accumulators.write(cluster, own, total, taint)
            cluster.launch.charge(cluster, n * (1 if values is None else 2))

    return whole_warps(x, run, WARPGROUP)


@means("wgmma.fence", "wgmma.commit_group", "wgmma.wait_group", modifiers="sync aligned")
def _groups(x: Decoding) -> Run:
    pending, x.is_pure, x.work = int(x.operands[0]) if x.has("wait_group") else 0, True, 8

    def run(cluster: Cluster, threads: Threads) -> None:
        groups = Groups.of(cluster, "wgmma")
        for leader in [] if x.has("fence") else _leaders(x, threads):
            if x.has("commit_group"):
                groups[leader].commit()
            elif done := groups[leader].wait(pending):
                size = 32 if x.program.is_strict else WARPGROUP
                cluster.ordering.acquire(
                    threads.chosen((threads.index >= leader) & (threads.index < leader + size)), done
                )

    return whole_warps(x, run, WARPGROUP)
