"""The threads of one cluster, which run together for as long as they are at the same instruction."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from matweld.analysis.banks.rules import Integers
from matweld.analysis.ptx.flow import EXIT
from matweld.analysis.ptx.memory import Buffer
from matweld.analysis.ptx.ordering import Ordering, Unordered
from matweld.analysis.ptx.places import SourceLine
from matweld.analysis.ptx.shared import SharedMemory
from matweld.analysis.ptx.special import special_register
from matweld.analysis.ptx.taints import Taints
from matweld.analysis.ptx.values import Registers, Threads
from matweld.analysis.simulator.barriers import MBarrier
from matweld.analysis.simulator.faults import Fault, Site
from matweld.analysis.simulator.ordering import Events
from matweld.codegen.expr import round_up
from matweld.fusion.errors import counted

if TYPE_CHECKING:
    from matweld.analysis.ptx.launch import Launch

MAX_TIMEOUTS = 64  # in a row with nothing else happening, after which a wait counts as endless


class ThreadSite(NamedTuple):
    name: str
    place: SourceLine
    where: str  # the line, with its file if that is another
    thread: int
    cta: int

    @property
    def line(self) -> int:
        return self.place.line

    def __str__(self) -> str:
        return f"{self.name} at {self.where} (thread {self.thread} of CTA {self.cta})"


class Waiting(NamedTuple):
    position: int
    threads: Threads
    resume: Callable[[], bool]  # lets the threads go on if they may, and says whether it has
    cause: Callable[[], tuple[str, tuple[Site, ...]]]
    time_out: Callable[[], object] | None = None
    is_global: bool = False  # another cluster may end the wait


class Cluster:
    def __init__(self, launch: "Launch", index: tuple[int, ...]) -> None:
        self.launch, self.program, self.code, self.index = launch, launch.program, launch.program.code, index
        self.ctas, self.cta_threads = math.prod(launch.shape.cluster), round_up(math.prod(launch.shape.block), 32)
        self.size, self.cta_numbers = self.ctas * self.cta_threads, launch.shape.cta_numbers(index)
        self.ranks, threads = np.divmod(np.arange(self.size), self.cta_threads)
        self.alive = self.everyone = self.active = Threads.of(threads < math.prod(launch.shape.block))
        self.registers = Registers(self.alive.count)
        for name, register in self.program.linked.specials.items():
            self.registers.write(register, self.alive, special_register(name, launch.shape, index, launch.workspace))
        self.registers.values.update(launch.addresses(self.ranks))
        self.ordering = Ordering(self.size) if launch.finds_faults else Unordered()
        self.shared, self.taints = SharedMemory(self), Taints(self)
        self.local = Buffer("local memory", None, np.zeros(self.size * launch.local_bytes, np.uint8), in_place=True)
        self.mbarriers: dict[int, MBarrier] = {}
        self.state: dict[Any, Any] = {}  # what families of instructions keep, each under a key of its own
        self.at_exit: list[Callable[[Threads], None]] = []  # called with the threads that have just exited
        self.known_at_exit: list[Events] = [0] * self.ctas
        self.position = self.thread = self.work = 0  # the running instruction, and a thread to name in its fault
        self.ready, self.waiting, self.parked = {0: self.alive}, list[Waiting](), dict[int, Threads]()
        self.stratum, self.last_jump = launch.stratum(index), -1
        self._timeouts, self._progress_at_timeout = 0, -1

    @property
    def unknown(self) -> int:
        """The taint of a value that the running instruction cannot tell."""
        return self.position + 1

    def site(self, thread: int | None = None, position: int | None = None) -> ThreadSite:
        position = self.position if position is None else position
        rank, own = divmod(self.thread if thread is None else thread, self.cta_threads)
        name, place = self.code[position].brief, self.program.place(position)
        return ThreadSite(name, place, self.launch.where(position), own, self.cta_numbers[rank])

    def of_cta(self, rank: int) -> Threads:
        return self.everyone.where(self.ranks == rank)

    def count(self, threads: Threads, offsets: Integers, sources: Any = None, part: Any = None) -> None:
        """Records an access for the count of wavefronts."""
        if self.launch.tally:
            self.launch.tally.add(self, threads, offsets, sources, part)

    def go(self, position: int, threads: Threads) -> bool:
        """Returns True, as a step does that has decided where its threads go on."""
        if not threads.count:
            return True
        if position == EXIT or (self.code[position].opcode in ("ret", "exit") and not self.code[position].guard):
            self._exit(threads)
        else:
            self.ready[position] = self.ready[position] | threads if position in self.ready else threads
        return True

    def wait(self, threads: Threads, *how: Any, **more: Any) -> bool:
        """Takes the fields of a `Waiting`."""
        waiting = Waiting(self.position, threads, *how, **more)
        if not waiting.resume():
            self.waiting.append(waiting)
        return True

    def gather(
        self, threads: Threads, run: Callable[["Cluster", Threads], Any], needs: Callable[[Threads], Any]
    ) -> Any:
        """Runs an instruction for the threads that have company enough, and parks the others until more arrive.

        `needs` flags the threads that must wait, given all that are here.
        """
        here = threads | self.parked.pop(self.position) if self.position in self.parked else threads
        lacking = here.where(needs(here))
        if here is threads and not lacking.count:
            return run(self, threads)
        if lacking.count:
            self.parked[self.position] = lacking
        if (complete := here - lacking).count and not run(self, complete):
            self.go(self.position + 1, complete)
        return True

    def _exit(self, threads: Threads) -> None:
        self.alive -= threads
        self.registers.alive = self.alive.count
        self.launch.progress += 1
        if self.shared.races:
            for rank in set(self.ranks[threads.index[[0, -1]]].tolist()) if self.ctas < 3 else range(self.ctas):
                if (own := threads.where(self.ranks == rank)).count:
                    self.known_at_exit[rank] |= self.ordering.release(own)
        for position in list(self.parked):
            self.go(position, self.parked.pop(position))
        for action in self.at_exit:
            action(threads)

    def _next(self) -> tuple[int, Threads] | None:
        """Threads do not overtake others of their warp that wait further up."""
        for position in sorted(self.ready):
            threads = free = self.ready[position]
            for other, behind in [*self.parked.items(), *(each[:2] for each in self.waiting)]:
                if other < position and behind.warps is not behind:
                    free -= behind.warps
            if free.count:
                del self.ready[position]
                if free.count < threads.count:
                    self.ready[position] = threads - free
                return position, free
        return None

    def advance(self) -> bool:
        """Runs until no thread can go on, and says whether any has."""
        before = self.work
        while True:
            if found := self._next():
                self._run(*found)
            elif not self._wake():
                if not self.ready:
                    return self.work > before
                position = min(self.ready)
                self._run(position, self.ready.pop(position))

    def _wake(self) -> bool:
        waiting, self.waiting = self.waiting, []
        for each in waiting:
            self.position, self.thread = each.position, each.threads.first
            if not each.resume():
                self.waiting.append(each)
        return len(self.waiting) < len(waiting)

    def time_out(self) -> bool:
        """Ends the waits that may fail, unless that has long led nowhere."""
        self._timeouts = self._timeouts + 1 if self.launch.progress == self._progress_at_timeout else 0
        self._progress_at_timeout, ended = self.launch.progress, [each for each in self.waiting if each.time_out]
        if self._timeouts > MAX_TIMEOUTS or not ended:
            return False
        self.waiting = [each for each in self.waiting if not each.time_out]
        for each in ended:
            each.time_out()  # type: ignore[misc]
        return True

    def _run(self, position: int, threads: Threads) -> None:
        steps, registers, work = self.launch.steps, self.registers, 6
        horizon = min((other for other in self.ready if other > position), default=len(steps))
        self.thread = threads.first
        while position < horizon:
            if step := steps[position]:
                self.position, active, work = position, threads, work + step.work
                if step.guard:
                    holds = registers.values[step.guard] != step.is_negated
                    if step.guard in registers.taints:
                        threads, active = self.taints.guarded(threads, registers.taints[step.guard])
                    active = active.where(holds)
                    self.thread = active.first
                self.active = active
                if (active.count and step.run(self, active)) or not threads.count:
                    if active is not threads:
                        self.go(position + 1, threads - active)
                    self.last_jump = position
                    break
            position += 1
        else:
            self.go(position, threads)
        self.launch.charge(self, work)

    def blamed(self, fault: Fault) -> Fault:
        """Finds the thread that made a stray access, by letting each make it alone."""
        instruction = self.code[self.position]
        is_plain = instruction.opcode in ("ld", "st", "atom", "red") or instruction.has("ca", "cg")
        for thread in self.active.index if is_plain and fault.kind in ("bounds", "alignment") else ():
            try:
                self.program.steps[self.position].run(self, self.active.chosen(self.active.index == thread))
            except Fault as own:
                if own.kind == fault.kind:
                    self.thread = int(thread)
                    return own
        return fault

    def deadlock(self) -> Fault:
        for position, threads in self.parked.items():
            site = self.site(threads.first, position)
            text = f"{site} needs more threads of its warp or warpgroup than the {threads.count} that reach it"
            others = [self.site(each.threads.first, each.position) for each in self.waiting[:1]]
            return Fault("divergence", text + "".join(f"; others wait in {x}" for x in others), site, *others)
        rows, sites = [], list[Site]()
        for each in self.waiting:
            (text, causes), site = each.cause(), self.site(each.threads.first, each.position)
            who = f"{counted(each.threads.count, 'thread')} from thread {site.thread} of CTA {site.cta}"
            rows.append(f"\n  {who}: {site.where} waits for {text}")
            sites += site, *causes
        return Fault("deadlock", "no thread can go on." + "".join(rows), *sites)

    def require_no_mbarrier(self, offsets: Integers, size: int) -> None:
        """Memory may be used again once its mbarrier is done with. Only a later use of the barrier is a fault."""
        if self.mbarriers and (last := int(offsets.max()) + size) > min(self.mbarriers):
            first = int(offsets.min())
            for offset in [offset for offset in self.mbarriers if first < offset + 8 and offset < last]:
                if ((offsets < offset + 8) & (offsets + size > offset)).any():
                    self.state["overwritten", offset] = self.site()
                    del self.mbarriers[offset]
