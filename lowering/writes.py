"""Lowers the writes to a graph's inputs, so that every step reads the version that it read in eager.

A kernel stores straight into the input if nothing still needs what that overwrites. Otherwise PyTorch copies the value
there, once the last reader of the old values has run. If the new values are needed before that, the old are copied.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from matweld.fusion.formula import Permute
from matweld.fusion.ir import Alias, Foreign, Graph, Node, Placed, broadcast_shapes, viewed
from matweld.fusion.partition.regions import CombineRegion, GemmRegion, Leftover, Region, RowPass, RowRegion, Work
from matweld.fusion.space import RESULT_ROLES, Use
from matweld.fusion.writes import Write
from matweld.lowering.checks import write_checks
from matweld.lowering.destinations import Destination, index_strides
from matweld.lowering.geometry import Placements, Strided
from matweld.runtime.steps import KernelStep, Placement, Step, TorchStep, ViewStep
from matweld.runtime.writes import SnapshotStep, UnsharedStep, WriteStep, overlap, part_layout


def with_writes(
    runs: list[list[Work]], graph: Graph, placements: Placements, steps: list[Step]
) -> Iterator[list[Work]]:
    """Yields the runs of work for the caller to lower into `steps`, and lowers the writes around them."""
    if not any(isinstance(node, Write) for node in graph.outputs):
        return iter(runs)
    return _Writes(runs, graph, placements, steps).lowered()


def _reads(work: Work) -> Sequence[Node]:
    """A write does not read the version before it."""
    if isinstance(work, Region):
        return work.inputs
    return work.node.args[isinstance(work.node, Write) :] if 0 not in work.node.shape else ()


def _outputs(run: list[Work]) -> Iterator[tuple[Region, Region, Use]]:
    """Each output, after its work and its region. Those two differ for a section of a row pass."""
    for work in (x for x in run if isinstance(x, Region)):
        for region in work.sections if isinstance(work, RowPass) else [work]:
            yield from ((work, region, use) for use in region.outputs)


class _Writes:
    def __init__(self, runs: list[list[Work]], graph: Graph, placements: Placements, steps: list[Step]) -> None:
        self.runs, self.placements, self.steps = runs, placements, steps
        self.returned = set(map(viewed, graph.outputs))
        self.writes = {node.args[1]: node for node in graph.ops() if isinstance(node, Write)}  # by their values
        self.memories = {x.target: placements[x.target] for x in self.writes.values()}
        self.readers: dict[Node, set[Work | None]] = defaultdict(set)  # those that have not run; None is the caller
        for work in (work for run in runs for work in run):
            for node in _reads(work):
                self.readers[node].add(work)
        for node in graph.outputs:
            self.readers[node].add(None)
        self.waiting: dict[Node, Leftover] = {}  # writes that must not happen yet, and the views of them
        self.stored: set[Write] = set()  # by a kernel
        self.reasons: dict[Write, str] = {}

    def lowered(self) -> Iterator[list[Work]]:
        for run in self.runs:
            first = run[0]
            if isinstance(first, Leftover) and isinstance(first.node, Write | Alias | Placed):
                self.waiting[first.node] = first
            else:
                for node in (node for work in run for node in _reads(work)):
                    yield from self._required(node)
                yield from self._lower(run)
            for node in list(self.waiting):
                if self._is_ready(node):
                    yield from self._required(node)
        for node in list(self.waiting):
            yield from self._required(node)

    def _is_ready(self, node: Node) -> bool:
        if any(arg in self.waiting for arg in node.args):
            return False
        return not isinstance(node, Write) or node in self.stored or not self._stale(node, self.waiting[node])

    def _required(self, node: Node) -> Iterator[list[Work]]:
        """Lowers a node that waits, after those that it needs."""
        if (work := self.waiting.pop(node, None)) is None:
            return
        for arg in node.args:
            yield from self._required(arg)
        if isinstance(node, Write):
            self._write(node, work)
        elif not isinstance(node, Placed):
            yield [work]
        elif 0 not in node.shape:  # the write casts
            self.placements[node] = self.placements[node.args[0]]
        self._have_run([work])

    def _have_run(self, run: list[Work]) -> None:
        for work in run:
            for node in _reads(work):
                self.readers[node].discard(work)

    def _part(self, write: Write) -> Placement:
        base, layout = self.memories[write.target]
        return Placement(base, part_layout(layout, write.part))

    def _stale(self, write: Write, *others: Work) -> list[Node]:
        """The values that the write would change, and that some work besides `others` has yet to read."""
        base, part = self._part(write)
        live = (node for node, own in self.readers.items() if own.difference(others) and node in self.placements)
        return [x for x in live if self.placements[x].base is base and overlap(part, self.placements[x].layout)]

    # Writes by PyTorch

    def _write(self, write: Write, work: Leftover) -> None:
        if write not in self.stored and 0 not in write.part.shape and 0 not in write.args[1].shape:
            for node in self._stale(write, work):
                self._snapshot(node, write)
            operands = [self._part(write), *(self.placements[x] for x in write.args[1:])]
            reason = self.reasons.get(write, "no kernel computes the value that it writes")
            self.steps += [
                *write_checks(write, self.placements),
                WriteStep(write, write.shape, reason, operands=operands),
            ]
        self.placements[write] = self.memories[write.target]
        self.steps.append(ViewStep(write, self.placements[write], is_base=True))

    def _snapshot(self, node: Node, write: Write) -> None:
        source, memory = self.placements[node], self.memories[write.target].base
        if node is memory:
            memory = Node(node.dtype, ())
            for table in self.placements, self.memories:
                table.update({x: own._replace(base=memory) for x, own in table.items() if own.base is node})
        copy = Foreign(node.dtype, (node,), "clone", torch.clone, node.shape)
        copy.name, copy.shape, copy.source_line = f"{node.name}_old", node.shape, write.source_line
        reason = f"{write.name} overwrites it, and a later step needs both the old values and the new"
        self.steps.append(SnapshotStep(copy, node.shape, reason, source=source, memory=memory))
        self.placements[node] = Placement.contiguous(node)

    # Writes by kernels

    def _lower(self, run: list[Work]) -> Iterator[list[Work]]:
        taken: dict[Write, list[Node]] = {}  # with the values that are then in the part
        for work, region, use in sorted(_outputs(run), key=lambda output: output[2].node.position):
            if (write := self.writes.get(use.node)) is None:
                continue
            if reason := self._store_obstacle(write, use, region) or self._hazard(write, use, region, work):
                self.reasons[write] = reason
                continue
            self.steps += write_checks(write, self.placements)
            is_read = not set(self._stale(write)).isdisjoint(region.inputs)
            self.placements[use.node] = Placement(use.node, replace(self._destination(write), is_read=is_read))
            taken[write] = [use.node, *self._without_twin(write, use, region)]
        first = len(self.steps)
        yield run
        self._have_run(run)
        for write, (value, *twins) in taken.items():
            step = next(x for x in self.steps[first:] if isinstance(x, KernelStep) and value in dict(x.outputs))
            step.outputs = [x for x in step.outputs if x.base is not value]
            step.in_place[value] = part = self._part(write)
            step.notes.append(f"It stores {value.name} straight into the input {write.target.name}: {write}.")
            self.placements.update(dict.fromkeys(twins, part))
            self.steps += [ViewStep(twin, part) for twin in twins]
            self.stored.add(write)
        last = self.steps[-1]
        if isinstance(last, TorchStep) and isinstance(last.node, Foreign) and last.node.is_view:
            base = self.placements[last.node.args[0]].base
            if any(base is memory.base for memory in self.memories.values()):
                self.steps[-1] = UnsharedStep(last.node, last.shape, last.reason)

    def _destination(self, write: Write) -> Destination:
        part, value, indices = replace(self._part(write).layout, offset=0), write.args[1], write.args[2:]
        strides = part.strides
        if write.indexing:
            strides = write.indexing.spread(strides, (0,) * len(broadcast_shapes(*(x.shape for x in indices))))
        return Destination(part.dtype, value.shape, strides, 0, part.misalignment, write=write, part=part)

    def _without_twin(self, write: Write, use: Use, region: Region) -> list[Node]:
        """If the kernel would store the same value for later steps too, those read it from the input instead."""
        twin = Use(use.node.args[0], use.axes)
        if write.indexing or twin not in region.outputs or twin.node in self.returned:
            return []
        if twin.node.dtype is not write.dtype or viewed(twin.node) is not twin.node:
            return []
        number, maths = region.outputs.index(twin), region.epilogue.maths
        del region.outputs[number]
        if isinstance(region, RowRegion):
            del region.orders[number]
        results = maths.results[:number] + maths.results[number + 1 :]
        region.epilogue = replace(region.epilogue, maths=replace(maths, results=results))
        return [twin.node]

    def _store_obstacle(self, write: Write, use: Use, region: Region) -> str | None:
        """Why the region's kernel cannot store the write's value in its place."""
        space = region.space
        if isinstance(region, CombineRegion):
            return "a combine stores only tensors of its own"
        if set(space.factors(use.sub_axes)) != set(space.factors_of(*RESULT_ROLES)):
            return "several of the kernel's threads compute each of its elements"
        if isinstance(region, RowRegion) and not self._strided(write, use, region).fits([space.factors(space.head)]):
            return "the columns of its heads are not evenly spaced"
        return self._index_obstacle(write, use, region) if write.indexing else None

    def _strided(self, write: Write, use: Use, region: Region) -> Strided:
        return Strided.of(use, region.space, {use.node: Placement(use.node, self._destination(write))})

    def _hazard(self, write: Write, use: Use, region: Region, work: Region) -> str | None:
        """What would go wrong if the write happened now."""
        part = self._part(write).layout
        earlier = write.args[0]
        while isinstance(earlier, Write) and earlier not in self.placements:
            if self.readers[earlier] or (earlier not in self.stored and overlap(part, self._part(earlier).layout)):
                return f"it must follow {earlier.name}, which has not happened when its value is computed"
            earlier = earlier.args[0]
        if stale := self._stale(write, work):
            return f"{stale[0].name}, which it overwrites, is still needed when its value is computed"
        own = self._strided(write, use, region)
        moves = write.indexing or any(isinstance(term, Permute) for term in region.epilogue.maths.terms)
        for node in set(self._stale(write)).intersection(work.inputs):
            uses = (x for x in region.epilogue.reads if x.node is node and not x.columns)
            reads = [Strided.of(x, region.space, self.placements) for x in uses]
            is_same = all((x.strides, x.offset) == (own.strides, part.offset) for x in reads)
            if moves or not is_same or len(reads) < work.inputs.count(node):
                return f"the kernel that computes its value reads {node.name}, which it overwrites, at other places"
        return None

    def _index_obstacle(self, write: Write, use: Use, region: Region) -> str | None:
        assert write.indexing is not None
        if not isinstance(region, GemmRegion) or write.indexing.accumulates:
            return "only a product's epilogue scatters, and it does not accumulate"
        for index in write.args[2:]:
            if index not in self.placements:
                return f"its index {index.name} is not known before the product"
        for own in index_strides(write, use, region.space, self.placements):
            if own.varies(region.space.factors_of("m")) and own.varies(region.space.factors_of("n")):
                return f"its index {own.name} varies along both M and N"
        return None
