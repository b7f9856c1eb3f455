"""The simulated machine: clusters, CTAs and warps, and the work that they have in flight."""

import functools
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from matweld.analysis.banks.rules import LANES, Integers
from matweld.analysis.simulator.barriers import MBarrier, ThreadBarrier
from matweld.analysis.simulator.faults import Fault, Site, WarpSite
from matweld.analysis.simulator.ordering import ALL_LANES, EventCounter, Events, KnownEvents, Lanes
from matweld.analysis.simulator.scratch import LaunchEvents
from matweld.analysis.simulator.shared import OFFSET_MASK, RANK_SHIFT, Footprint, SharedMemory, SmemRecord
from matweld.analysis.simulator.tensor_memory import TensorMemory
from matweld.analysis.simulator.tensors import GlobalMemory
from matweld.codegen.expr import Var
from matweld.codegen.ir import KernelIR, SharedBuffer, Statement

Work = Callable[[], None]


class Wait(NamedTuple):
    """A warp yields to the others, and resumes once `is_over`. `cause` describes the wait in a deadlock."""

    is_over: Callable[[], bool] = lambda: True
    cause: Callable[[], tuple[str, tuple[Site, ...]]] = lambda: ("", ())


class CommitGroups:
    """Asynchronous work in commit groups. It runs as late as it may, which is when a wait forces it."""

    def __init__(self) -> None:
        self._open: list[Work] = []
        self._event = 0
        self._committed: deque[tuple[list[Work], Events]] = deque()

    def add(self, work: Work, warp: "Warp", is_generic: bool = False) -> int:
        """Returns the event of the open group's completion."""
        if not self._open:
            self._event = warp.cta.cluster.history.event(is_generic)
            warp.cta.needs[self._event] = warp.site
        self._open.append(work)
        return self._event

    def commit(self) -> None:
        self._committed.append((self._open, bool(self._open) << self._event))
        self._open = []

    def detach(self) -> Callable[[], Events]:
        """Takes out the open group, and returns a function that forces it to run."""
        apart = CommitGroups()
        apart._open, apart._event, self._open = self._open, self._event, []
        apart.commit()
        return lambda: apart.wait(0)

    def wait(self, pending: int) -> Events:
        done = 0
        while len(self._committed) > pending:
            group, event = self._committed.popleft()
            for work in group:
                work()
            done |= event
        return done


@dataclass
class Issuer:
    """One thread's tcgen05 MMAs."""

    mmas: CommitGroups = field(default_factory=CommitGroups)
    commits: int = 0
    issued: Events = 0  # what its next commit shows to be complete

    def commit(self) -> Callable[[], Events]:
        """Commits the MMAs so far, and returns a function that forces them to run."""
        self.mmas.commit()
        number = self.commits = self.commits + 1
        return lambda: self.mmas.wait(self.commits - number)


@dataclass
class Cluster:
    kernel: KernelIR
    lines: dict[Statement, int]
    base_buffers: dict[Statement, list[list[SharedBuffer]]]  # the buffers that each address derives from
    memories: dict[int, GlobalMemory]
    number: int
    acquired: dict[int, LaunchEvents] = field(default_factory=dict)  # what each acquire of a counter has learnt
    ctas: list["Cta"] = field(default_factory=list)
    history: EventCounter = field(default_factory=EventCounter)
    barrier: ThreadBarrier = field(default_factory=lambda: ThreadBarrier("the cluster's barrier"))


@dataclass
class Cta:
    cluster: Cluster
    index: int
    smem: SharedMemory
    running: int  # the count of warps that have not exited
    mbarriers: dict[int, MBarrier] = field(default_factory=dict)
    named: dict[int, ThreadBarrier] = field(default_factory=dict)
    needs: dict[int, WarpSite] = field(default_factory=dict)  # events that must be complete before it exits
    wgmmas: dict[tuple[Statement, int], tuple[WarpSite, list[int]]] = field(default_factory=dict)  # counts by warp
    tmem: TensorMemory = field(default_factory=TensorMemory)
    known_at_exit: Events = 0
    spare_registers: int = 0  # per thread, released by setmaxnreg


@functools.lru_cache(maxsize=1024)
def _lanes_of(mask: bytes) -> tuple[Integers, Lanes]:
    lanes = np.flatnonzero(np.frombuffer(mask, bool))
    return lanes, int((1 << lanes).sum())


@dataclass(slots=True)
class Warp:
    cta: Cta
    index: int
    values: dict[Var, Any]
    statement: Statement
    registers: int
    may_touch_global: Lanes
    mask: NDArray[np.bool_] | None = None  # None when all lanes are active
    lanes: Integers = field(default_factory=lambda: LANES)
    active: Lanes = ALL_LANES
    knowledge: KnownEvents = field(default_factory=KnownEvents)
    initialised: Events = 0  # the initialisations of mbarriers
    released: Events = 0  # the initialisations that a fence has released to the cluster
    last_wait: tuple[WarpSite, MBarrier, int] | None = None  # with the phases that were complete then
    mmas: CommitGroups = field(default_factory=CommitGroups)
    copies: CommitGroups = field(default_factory=CommitGroups)
    stores: dict[Lanes, CommitGroups] = field(default_factory=lambda: defaultdict(CommitGroups))  # TMA's, by thread
    issuers: dict[Lanes, Issuer] = field(default_factory=lambda: defaultdict(Issuer))
    loads: CommitGroups = field(default_factory=CommitGroups)  # from tensor memory
    loaded: Events = 0  # the loads from tensor memory that the warp has waited for
    acquired: KnownEvents = field(default_factory=KnownEvents)  # as of the last fence::after_thread_sync

    @property
    def site(self) -> WarpSite:
        return WarpSite(self.cta.index, self.index, self.statement, self.cta.cluster.lines[self.statement])

    @property
    def known(self) -> Events:
        return self.knowledge.of_each(self.active)

    def activate(self, mask: NDArray[np.bool_] | None) -> Lanes:
        self.lanes, self.active = (LANES, ALL_LANES) if mask is None else _lanes_of(mask.tobytes())
        self.mask = None if self.active == ALL_LANES else mask
        return self.active

    def each(self, value: Any) -> Any:
        """Returns the values of the active lanes."""
        if isinstance(value, np.ndarray) and value.size > 1:
            return value if self.mask is None else value[self.lanes]
        return np.full(len(self.lanes), value)

    def same(self, value: Any) -> Any:
        """Returns a value that must be uniform over the active lanes."""
        if not isinstance(value, np.ndarray):
            return value.item() if isinstance(value, np.integer) else value
        values = self.each(value)
        if (values != values[0]).any():
            raise Fault("divergence", "needs one value in all active lanes, but they disagree")
        return values[0].item()

    def require_converged(self) -> None:
        if self.mask is not None:
            raise Fault("divergence", f"must run in every lane of the warp, but only {len(self.lanes)} are active")

    def require_one_thread(self) -> None:
        if len(self.lanes) != 1:
            raise Fault("divergence", f"is for one thread to issue, but {len(self.lanes)} do")

    def require_global(self) -> None:
        if self.active & ~self.may_touch_global:
            raise Fault(
                "race", "touches global memory before griddepcontrol.wait, while the last kernel may be running"
            )

    def locate(self, address: int) -> tuple[Cta, int]:
        """Splits a shared address into its CTA and its offset."""
        ctas, rank = self.cta.cluster.ctas, address >> RANK_SHIFT
        if not 0 <= rank < len(ctas):
            raise Fault("bounds", f"is out of bounds: it names rank {rank} in a cluster of {len(ctas)}")
        if not ctas[rank].running:
            raise Fault("exit", f"reaches into CTA {ctas[rank].index}, which has exited")
        return ctas[rank], address & OFFSET_MASK

    def base_buffers(self, operand: int) -> list[SharedBuffer]:
        """Returns the buffers that the running instruction's shared-memory operand of this index derives from."""
        return self.cta.cluster.base_buffers[self.statement][operand]

    def access(
        self,
        cta: Cta,
        footprint: Footprint,
        write: bool,
        event: int,
        is_async: bool,
        owners: Integers | None = None,
        operand: int = 0,
    ) -> SmemRecord:
        access = SmemRecord(self.site, *footprint, write, is_async, event, owners)
        buffer = cta.smem.buffer_at(footprint.first, footprint.end, self.base_buffers(operand))
        if write and owners is not None and footprint.bits.bit_count() < owners.size:
            raise Fault("race", f"writes the same bytes of {buffer.name} from several of its lanes")
        for offset, barrier in cta.mbarriers.items() if write else ():
            if footprint.first < offset + 8 and offset < footprint.end and access.bits_from(offset) & 0xFF:
                raise Fault("barrier", f"overwrites the mbarrier {barrier.name}", barrier.site)
        try:
            cta.smem.admit(access, buffer, self.known)
        except Fault as fault:
            if fault.kind in ("race", "unwritten") and self.last_wait:
                site, barrier, phases = self.last_wait
                fault.text += f". Its last mbarrier wait, at line {site.line}, passed on {barrier.after(phases)}"
                fault.sites += site, barrier.site
            raise
        return access
