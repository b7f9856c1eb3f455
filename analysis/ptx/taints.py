"""Taint tracking: a cluster never guesses a value that is not known. It leaves out what that decides, and says so."""

import bisect
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from matweld.analysis.banks.rules import Integers
from matweld.analysis.ptx.dependences import read_spaces, written_spaces
from matweld.analysis.ptx.flow import ends, targets
from matweld.analysis.ptx.values import UNWRITTEN, Taint, Threads
from matweld.analysis.simulator.faults import Fault

if TYPE_CHECKING:
    from matweld.analysis.ptx.cluster import Cluster

_SYNCHRONIZES = {"bar", "barrier", "mbarrier", "wgmma", "tcgen05"}


class Abandoned(Exception):
    """The rest of a cluster's run cannot be told. The launch has a note of why."""


class _Unwritten(NamedTuple):
    """One instruction's reads of unwritten cells, which have the codes from `first` on."""

    first: int
    position: int
    threads: Integers
    cells: Integers


class Taints:
    def __init__(self, cluster: "Cluster") -> None:
        self._cluster, self._launch = cluster, cluster.launch
        self._unwritten: list[_Unwritten] = []
        self._next_code = UNWRITTEN

    def unwritten(self, threads: Integers, cells: Integers) -> Taint:
        """Returns a taint for each of these reads of unwritten cells. It is a fault only to use the value."""
        if not self._launch.finds_faults:
            return self._cluster.unknown
        if (first := self._next_code) > 2 * UNWRITTEN:
            return first - 1
        self._unwritten.append(_Unwritten(first, self._cluster.position, threads, cells))
        self._next_code += len(cells)
        return np.arange(first, self._next_code)

    def use(self, taint: Taint, purpose: str) -> Taint:
        """Notes any use of an unwritten value, and returns a taint that may outlive the cluster.

        A race would explain an unwritten read better, so the launch reports this only if it finds nothing else.
        """
        if (code := taint if type(taint) is int else int(taint.max())) < UNWRITTEN:
            return taint
        if not self._launch.unwritten:
            read = self._unwritten[bisect.bisect(self._unwritten, code, key=lambda each: each.first) - 1]
            reader, user = self._cluster.site(int(read.threads[code - read.first]), read.position), self._cluster.site()
            place = self._cluster.shared.describe(int(read.cells[code - read.first]))
            text = f"{reader} reads {place}, which nothing has written, and {user.name} at {user.where} {purpose}"
            self._launch.unwritten = Fault("unwritten", text, reader, user)
        return UNWRITTEN - 1

    def certain(self, threads: Threads, taint: Taint, by_warp: bool = False) -> Threads:
        """Returns the threads that know the running access's address. The others skip it, or their warps do."""
        if not (worst := threads.worst(taint)):
            return threads
        tainted = threads.where(np.asarray(taint) != 0)
        tainted = tainted.warps if by_warp else tainted
        self.use(worst, "takes an address from it")
        self.skip([self._cluster.position], tainted, worst, "its address")
        return threads - tainted

    def uniform(self, threads: Threads, value: Any, taint: Taint) -> Any:
        """Returns the threads' values of an operand that the run cannot go on without."""
        if worst := threads.worst(taint):
            self.use(worst, "takes an operand from it")
            self._launch.note(self._cluster.position, f"an operand {self._launch.dependence(worst)}")
            raise Abandoned
        return threads.pick(value)

    def guarded(self, threads: Threads, taint: Taint) -> tuple[Threads, Threads]:
        """Threads that do not know a guard skip what it decides. Returns those left here, and those that know it."""
        if not (worst := threads.worst(taint)):
            return threads, threads
        cluster, launch, position = self._cluster, self._launch, self._cluster.position
        tainted, instruction = threads.where(np.asarray(taint) != 0), cluster.code[position]
        if not targets(instruction) and not ends(instruction):
            self.skip([position], tainted, taint, "its guard")
            return threads, threads - tainted
        self.use(worst, "branches on it")
        skipped, meeting = ([], position + 1) if instruction.opcode == "trap" else cluster.program.flow.detour(position)
        self.skip(skipped, tainted, worst, f"it is behind the branch at {launch.where(position)}, which")
        cluster.go(meeting, tainted)
        return threads - tainted, threads - tainted

    def skip(self, positions: Sequence[int], threads: Threads, taint: Taint, subject: str = "") -> None:
        """Forgets all that some instructions may have written, and notes those that the analysis then misses."""
        cluster, launch, worst = self._cluster, self._launch, threads.worst(taint)
        reason, lasting, is_lost = f"{subject} {launch.dependence(worst)}", min(worst, UNWRITTEN - 1), False
        launch.charge(cluster, 10 + 3 * len(positions))
        for position in filter(launch.steps.__getitem__, positions):
            instruction = cluster.code[position]
            written, spaces = written_spaces(instruction), written_spaces(instruction) + read_spaces(instruction)
            is_partial = instruction.has("sync") and threads.warps.where(cluster.alive.flags).count > threads.count
            synchronizes = instruction.opcode in _SYNCHRONIZES or instruction.has("bulk") or is_partial
            matters = "shared" in spaces or ("global" in spaces and launch.checks_bounds)
            loads = launch.tally.waiting_for.get(position, []) if launch.tally else []
            for missed in [position] * (synchronizes or matters) + loads if subject else ():
                launch.note(missed, reason)
                if missed != cluster.position and targets(cluster.code[cluster.position]):
                    launch.note(cluster.position, f"the branch {launch.dependence(worst)}")
            is_lost |= synchronizes
            for register in instruction.results:
                cluster.registers.write(register, threads, None, taint)
            if "shared" in written:
                cluster.shared.forget(cluster.program.origin(instruction.address), lasting)
            if "local" in written:
                cluster.local.forget(lasting)
            if "global" in written:
                launch.forget_global(instruction, self.use(worst, "decides a store by it"))
        if is_lost:
            launch.notes[cluster.position] = (
                f"{launch.notes.get(cluster.position, reason).partition(';')[0]}; nor is what follows"
            )
            raise Abandoned
