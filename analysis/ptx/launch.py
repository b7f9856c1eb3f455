"""One run of a kernel over its grid, or over a sample of a large one."""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from matweld.analysis.ptx.arguments import bind
from matweld.analysis.ptx.cluster import Cluster, ThreadSite
from matweld.analysis.ptx.linking import Instruction
from matweld.analysis.ptx.memory import Buffer, GlobalMemory
from matweld.analysis.ptx.program import Program
from matweld.analysis.ptx.shared import SharedLayout
from matweld.analysis.ptx.special import Shape, Triple
from matweld.analysis.ptx.taints import Abandoned
from matweld.analysis.ptx.tally import Tally
from matweld.analysis.ptx.values import UNWRITTEN
from matweld.analysis.simulator.faults import Fault
from matweld.analysis.simulator.shared import RANK_SHIFT
from matweld.codegen.expr import round_up
from matweld.fusion.errors import SimulationError

# Work is counted in simple instructions, of which about half a million take a second.
MAX_WORK = 4_000_000  # of one cluster, and of a launch that must run whole
SAMPLE_WORK = {"count": 2_000_000, "check": 1_200_000, "run": math.inf}  # no cluster starts that would exceed it
MAX_RESIDENT = 264  # clusters that wait for each other
_START_WORK = 100

Purpose = Literal["count", "check", "run"]


class Launch:
    def __init__(
        self, program: Program, shape: Shape, arguments: list[Any], purpose: Purpose, tally: Tally | None = None
    ) -> None:
        self.program, self.shape, self.purpose, self.finds_faults = program, shape, purpose, purpose == "check"
        self.tally = tally
        # A count leaves out the steps that no wavefront depends on, and the data that an access moves if none does.
        runs, self.needs_result = (
            program.needed_for_counts(tally.waiting_for) if tally else ([True] * len(program.steps),) * 2
        )
        self.steps = [step if is_run else None for step, is_run in zip(program.steps, runs, strict=True)]
        for store in tally.waiting_for if tally else ():
            run = functools.partial(tally.before, store, program.steps[store].run if runs[store] else None)  # type: ignore[union-attr]
            self.steps[store] = replace(program.steps[store], run=run)
        variables = program.linked.variables
        uses_reserved = "%reserved_smem_offset_1" in program.linked.specials
        self.layout = SharedLayout([x for x in variables if x.space == "shared"], shape.dynamic_smem, uses_reserved)
        self.memory, self.local_bytes = GlobalMemory(), 0
        self._addresses, self.tensors = bind(program, arguments, self.memory, in_place=purpose == "run")
        self.workspace = self.memory.add(Buffer("the grid's barrier", 8, np.zeros(8, np.uint8)))  # for grid.sync()
        for variable in variables:
            if variable.space in ("local", "param"):
                self._addresses[variable] = start = round_up(self.local_bytes, max(16, variable.alignment))
                self.local_bytes = round_up(start + variable.size, 16)
        self.checks_bounds = self.finds_faults and any(buffer.size is not None for _, buffer in self.tensors)
        self.notes: dict[int, str] = {}  # why instructions were not analysed, by their position
        self.assumed_equal: set[int] = set()  # stores of unknown values to one address from several threads
        self.unwritten: Fault | None = None
        self.progress = 0  # counts all that may end a wait
        self.work, self.ran = 0, Counter[Triple]()  # the clusters that ran, by their stratum
        self._latest: Cluster | None = None

    def addresses(self, ranks: Any) -> dict[Any, Any]:
        """A variable's name stands for its address in its own state space."""
        own = np.uint64(0) if not ranks[-1] else ranks.astype(np.uint64) << np.uint64(RANK_SHIFT)
        shared = {variable: own + np.uint64(span.start) for variable, span in self.layout.spans.items()}
        return shared | {variable: np.uint64(address) for variable, address in self._addresses.items()}

    def where(self, position: int) -> str:
        place = self.program.place(position)
        other = "" if place.file == self.program.places.main else f" of {place.file.rpartition('/')[2]}"
        return f"line {place.line}{other}{f', {place.remark}' if place.remark else ''}"

    def note(self, position: int, reason: str) -> None:
        self.notes.setdefault(position, reason)

    def dependence(self, taint: int) -> str:
        if taint >= UNWRITTEN - 1:
            return "depends on shared memory that nothing has written"
        origin, where = self.program.code[taint - 1], self.where(taint - 1)
        if origin.address is None or taint - 1 in self.notes:
            return f"depends on the result of {origin.name} at {where}, which is not known"
        if origin.spaces == ["shared"]:
            return f"depends on shared memory that nothing has written, read at {where}"
        return f"depends on memory that was not given, read at {where}"

    def forget_global(self, instruction: Instruction, taint: int) -> None:
        """A store that was skipped may have written any tensor whose pointer its address comes from."""
        params = self.program.params_behind(instruction)
        for buffer in [buffer for param, buffer in self.tensors if param in params] or dict(self.tensors).values():
            buffer.forget(taint)

    def charge(self, cluster: Cluster, work: int) -> None:
        work += work * cluster.size // 2048
        cluster.work += work
        self.work += work
        if cluster.work > MAX_WORK or (self.purpose == "run" and self.work > MAX_WORK):
            whose = "one CTA or cluster" if cluster.work > MAX_WORK else "a launch that runs whole"
            site, advice = cluster.site(), "a loop may be endless, or else use smaller sizes"
            self._refuse(f"{site} is still running at", f"{whose}; {advice}", site)

    def _refuse(self, what: str, whose: str, *sites: ThreadSite) -> None:
        raise self.error(Fault("limit", f"{what} the limit of {MAX_WORK:,} steps for {whose}", *sites))

    def error(self, fault: Fault, running: ThreadSite | None = None) -> SimulationError:
        places = dict.fromkeys(site.place for site in (running, *fault.sites) if isinstance(site, ThreadSite))
        quoted = "".join(f"\n  {place.line:5} | {place.text[:200]}" for place in places)
        message = f"{fault.kind}: {f'{running} ' if running else ''}{fault.text}{quoted}"
        return SimulationError(message, fault.kind, tuple(place.line for place in places))

    # The grid

    def stratum(self, index: Triple) -> Triple:
        """Clusters at the edges of a grid often do other work, so each axis has a first, a middle and a last part."""
        return tuple(
            0 if not at else 2 if at == size - 1 else 1 for at, size in zip(index, self.shape.clusters, strict=True)
        )

    @functools.cached_property
    def strata(self) -> dict[Triple, list[range]]:
        parts = [{0: range(1), 1: range(1, size - 1), 2: range(max(1, size - 1), size)} for size in self.shape.clusters]
        every = {
            key: [part[at] for part, at in zip(parts, key, strict=True)]
            for key in itertools.product(range(3), repeat=3)
        }
        return {key: axes for key, axes in every.items() if all(axes)}

    def _sampled(self) -> Iterator[Triple]:
        """Yields every cluster, taking the strata in turn and spreading out within each."""

        def scattered(axes: list[range]) -> Iterator[Triple]:
            count = math.prod(map(len, axes))
            stride = next(x for x in itertools.count(int(count * 0.618) or 1) if math.gcd(x, count) == 1)
            for number in range(count // 2, count // 2 + count * stride, stride):
                yield tuple(axis[number // math.prod(map(len, axes[:i])) % len(axis)] for i, axis in enumerate(axes))

        by_size = sorted(self.strata.values(), key=lambda axes: -math.prod(map(len, axes)))
        return filter(None, itertools.chain.from_iterable(itertools.zip_longest(*map(scattered, by_size))))

    def _in_order(self) -> Iterator[Triple]:
        width, height, depth = self.shape.clusters
        return ((x, y, z) for z in range(depth) for y in range(height) for x in range(width))

    def run(self) -> None:
        """A cluster that waits for global memory lets the next in order start, as it would on a GPU."""
        started: set[Triple] = set()
        fresh, in_order = (
            (index for index in order if index not in started) for order in (self._sampled(), self._in_order())
        )
        resident: list[Cluster] = []
        with np.errstate(all="ignore"):
            while True:
                moved = [self._advance(cluster) for cluster in resident]
                resident = [cluster for cluster in resident if cluster.alive.count]
                if any(moved):
                    continue
                waits = [each.position for cluster in resident for each in cluster.waiting if each.is_global]
                has_room = not resident or (waits and len(resident) < MAX_RESIDENT)
                if has_room and (index := next(in_order if resident or self.purpose == "run" else fresh, None)):
                    if not self._may_start():
                        self._end_sample(waits)
                        break
                    started.add(index)
                    resident.append(self._start(index))
                elif not resident:
                    break
                elif not any([cluster.time_out() for cluster in resident]):
                    self._fail(resident[0], resident[0].deadlock(), None)
                    break
        if self.unwritten:
            raise self.error(self.unwritten)

    def _start(self, index: Triple) -> Cluster:
        self._latest = cluster = Cluster(self, index)
        self.ran[cluster.stratum] += 1
        self.charge(cluster, _START_WORK)
        return cluster

    def _may_start(self) -> bool:
        """The next cluster is taken to cost what the last did. A sample that lacks a stratum may take longer."""
        latest, left = self._latest.work if self._latest else 0, math.prod(self.shape.clusters) - self.clusters_run
        if self.purpose == "run" and self.clusters_run > 1 and self.work + latest * left > 2 * MAX_WORK:
            self._refuse("the launch would run past", "a launch that runs whole; use smaller sizes")
        return self.work + latest <= SAMPLE_WORK[self.purpose] * (1.5 if len(self.ran) < len(self.strata) else 1)

    def _end_sample(self, waits: list[int]) -> None:
        for position in waits:
            self.note(position, "it waits for CTAs that the sample leaves out; nor is what follows")
        for position, each in enumerate(self.program.code) if self.tally else ():
            if each.opcode == "atom" and each.spaces == ["global"] and self.needs_result[position]:
                self.note(position, "CTAs may share out their work with it, so a sample gives no totals")

    def _advance(self, cluster: Cluster) -> bool:
        try:
            return cluster.advance()
        except Fault as fault:
            self._fail(cluster, cluster.blamed(fault), None if fault.kind == "exit" else cluster.site())
        except Abandoned:
            pass
        cluster.alive -= cluster.alive
        return True

    def _fail(self, cluster: Cluster, fault: Fault, running: ThreadSite | None) -> None:
        """A fault only cuts a count short. So does a deadlock that may come from what was not analysed."""
        if self.purpose != "count" and not (self.notes and fault.kind in ("deadlock", "divergence")):
            raise self.error(fault, running) from None
        text = " ".join(fault.text.split())
        self.note(cluster.position, f"the run ends at a fault ({fault.kind}): {'it ' if running else ''}{text}")

    @property
    def clusters_run(self) -> int:
        return self.ran.total()

    def weights(self) -> dict[Triple, float]:
        """Says how many clusters each one of a stratum stands for."""
        sizes = {key: math.prod(map(len, self.strata[key])) for key in self.ran}
        scale = math.prod(self.shape.clusters) / sum(sizes.values())
        return {key: scale * sizes[key] / count for key, count in self.ran.items()}
