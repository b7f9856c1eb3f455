"""A simulated launch: binds the arguments, then runs its clusters, a few at a time, until it ends or deadlocks."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from matweld.analysis.banks.rules import LANES
from matweld.analysis.executions import LaunchValues
from matweld.analysis.simulator.faults import Fault, Site
from matweld.analysis.simulator.interpreter import prepare
from matweld.analysis.simulator.ordering import ALL_LANES, contains
from matweld.analysis.simulator.scratch import ScratchMemory
from matweld.analysis.simulator.shared import RANK_SHIFT, SMEM_START, SharedMemory
from matweld.analysis.simulator.state import Cluster, Cta, Wait, Warp
from matweld.analysis.simulator.tensors import POINTER_SHIFT, BoundMap, GlobalMemory
from matweld.codegen.cuda import Source
from matweld.codegen.expr import BLOCK, GRID, SMEM, THREAD, Var, round_up
from matweld.codegen.ir import InstructionCall, KernelIR, SharedBuffer, Statement, walk
from matweld.codegen.launch import CountersParam, MapParam, PointerParam, ScalarParam, ScratchParam, TensorLayout
from matweld.fusion.errors import SimulationError

MAX_OUTPUTS = 2**21
MAX_PRODUCTS = 2**30
_Running = tuple[Warp, Iterator[Wait], Wait]


def check_work(m: int, n: int, k: int, batches: int = 1) -> None:
    """Refuses a problem that is too large to simulate. M and N count as whole MMA tiles, since those are what runs."""
    outputs = batches * round_up(m, 64) * round_up(n, 64)
    if outputs > MAX_OUTPUTS or outputs * k > MAX_PRODUCTS:
        batch = f"a batch of {batches:,} with " if batches > 1 else ""
        raise SimulationError(
            f"{batch}M, N, K = {m}, {n}, {k} is too much for the simulator,"
            f" whose limits are, over a whole batch, M x N <= {MAX_OUTPUTS:,} and"
            f" M x N x K <= {MAX_PRODUCTS:,} with M and N rounded up to 64; use smaller inputs or CUDA tensors, or"
            " check the kernel's protocol alone with kernel.check() or `matweld check --protocol`",
            "limit",
        )


def simulate(
    kernel: KernelIR,
    source: Source,
    layouts: Sequence[TensorLayout],
    arguments: Sequence[torch.Tensor | float],
    resident: int = 2,
    backwards: bool = False,
) -> None:
    """Writes the outputs into `arguments`. `source` places a fault in the printed CUDA.

    Clusters that share counters run `resident` at a time, from the first on or `backwards`. Others cannot tell.
    """
    memories: dict[int, GlobalMemory] = {
        position: GlobalMemory(tensor, layouts[position])
        for position, tensor in enumerate(arguments)
        if isinstance(tensor, torch.Tensor)
    }
    values: dict[Var, Any] = {GRID: kernel.launch.ctas(layouts), **kernel.launch.integers(layouts)}
    scratch: list[ScratchMemory] = []
    with np.errstate(all="ignore"):
        for param in kernel.launch.params:
            if isinstance(param, MapParam):
                values[param.var] = BoundMap(param.describe(layouts[param.argument]), memories[param.argument])
            elif isinstance(param, PointerParam):
                values[param.var] = param.argument << POINTER_SHIFT
            elif isinstance(param, ScalarParam):
                values[param.var] = np.float32(arguments[param.argument])
            elif isinstance(param, ScratchParam | CountersParam):
                position, size = len(arguments) + len(scratch), int(param.bytes.evaluator(values))
                scratch.append(ScratchMemory(param.var.name, size, is_cleared=isinstance(param, CountersParam)))
                memories[position], values[param.var] = scratch[-1], position << POINTER_SHIFT
        body, base_buffers = prepare(kernel.body), _base_buffers(kernel, layouts)
        numbers = range(values[GRID] // kernel.launch.cluster)[:: -1 if backwards else 1]
        clusters = (Cluster(kernel, source.lines, base_buffers, memories, number) for number in numbers)
        queue = ([(warp, body(warp), Wait()) for warp in _warps(cluster, values)] for cluster in clusters)
        _run(queue, resident if scratch else 1, source)
    for fault in filter(None, (memory.left_over() for memory in scratch)):
        raise fault.error(source)


def _base_buffers(kernel: KernelIR, layouts: Sequence[TensorLayout]) -> dict[Statement, list[list[SharedBuffer]]]:
    launch = LaunchValues(kernel, layouts)
    return {
        call: [launch.buffers_of(address) for _, address in call.smem_accesses]
        for call in walk(kernel.body)
        if isinstance(call, InstructionCall)
    }


def _warps(cluster: Cluster, values: dict[Var, Any]) -> Iterator[Warp]:
    kernel, first = cluster.kernel, cluster.number * cluster.kernel.launch.cluster
    may_touch_global = 0 if kernel.launch.dependent_launch else ALL_LANES
    for rank in range(kernel.launch.cluster):
        cta = Cta(cluster, first + rank, SharedMemory(kernel), kernel.launch.threads // 32)
        cluster.ctas.append(cta)
        for index in range(kernel.launch.threads // 32):
            own = values | {BLOCK: cta.index, THREAD: 32 * index + LANES, SMEM: rank << RANK_SHIFT | SMEM_START}
            yield Warp(cta, index, own, kernel.body[0], kernel.launch.registers, may_touch_global)


def _run(queue: Iterator[list[_Running]], resident: int, source: Source) -> None:
    """A cluster starts when there is room for it."""
    clusters: list[list[_Running]] = []
    while clusters := [*clusters, *itertools.islice(queue, resident - len(clusters))]:
        if not any([_advance(warps, source) for warps in clusters]):
            raise _deadlock([(warp, wait) for warps in clusters for warp, _, wait in warps]).error(source)
        clusters = [warps for warps in clusters if warps]


def _advance(warps: list[_Running], source: Source) -> bool:
    """Runs each warp to its next wait, drops those that exit, and says whether any moved."""
    blocked, moved = [], False
    for warp, program, wait in warps:
        try:
            following: Wait | None = wait
            if wait.is_over():
                moved, following = True, next(program, None)
        except Fault as fault:
            raise fault.error(source, warp.site) from None
        if following is not None:
            blocked.append((warp, program, following))
        elif early := _exit(warp):
            raise early.error(source)
    warps[:] = blocked
    return moved


def _exit(warp: Warp) -> Fault | None:
    cta = warp.cta
    cta.running -= 1
    cta.known_at_exit |= warp.knowledge.of_all(ALL_LANES)
    if cta.running:
        return None
    for event, site in cta.needs.items():
        if not contains(cta.known_at_exit, event):
            return Fault("exit", f"CTA {cta.index} exits while {site} may still need its shared memory", site)
    for held in cta.tmem.allocations:
        return Fault("exit", f"CTA {cta.index} exits with {held} of tensor memory, from {held.site}", held.site)
    for site, counts in cta.wgmmas.values():
        if len(set(counts)) > 1:
            return Fault("divergence", f"{site} needs its whole warpgroup, whose warps ran it {counts} times", site)
    return None


def _deadlock(waiting: Sequence[tuple[Warp, Wait]]) -> Fault:
    """Describes a deadlock. Warps that wait at one line for the same thing share a row."""
    rows: dict[tuple[int, int, str], list[int]] = {}
    causes: list[Site] = []
    for warp, wait in waiting:
        text, sites = wait.cause()
        rows.setdefault((warp.cta.index, warp.site.line, text), []).append(warp.index)
        causes += sites
    lines = [
        f"\n  CTA {cta}, {'warps' if len(warps) > 1 else 'warp'} {', '.join(map(str, warps))}:"
        f" line {line} waits for {text}"
        for (cta, line, text), warps in rows.items()
    ]
    return Fault("deadlock", "no warp can go on." + "".join(lines), *(warp.site for warp, _ in waiting), *causes)
