"""Cuts the work that no GEMM takes into row passes, and into the kernels that finish their sums.

Each value that is needed is a task, which computes again whatever it can. The tasks that are ready at the same time
then share a kernel.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from matweld.fusion import formula
from matweld.fusion.dtypes import HALF_TYPES
from matweld.fusion.ir import MAX_NODES, Alias, Arrange, Cast, Node, Reshape, Shape, Sum, View, in_order
from matweld.fusion.partition.grouping import Grouping
from matweld.fusion.partition.regions import Leftover, PartialSum, Region, RowPass, RowRegion, SumsRegion, Work
from matweld.fusion.partition.row_frames import (
    Frame,
    frame_of,
    is_along_rows,
    is_elementwise,
    is_move,
    is_transposing_copy,
    keeps_columns,
    size,
)
from matweld.fusion.partition.row_ops import RowOps
from matweld.fusion.partition.writer import Computation, Writer
from matweld.fusion.space import Index, Space, Use, is_transparent, memory_order


@dataclass(frozen=True, eq=False)
class Task:
    """A value for a row pass to store, or with no `frame` for the kernel that finishes sums.

    With `is_partial` the value is a sum, and the pass leaves its partial results.
    """

    node: Node
    frame: Frame | None
    is_partial: bool = False


class _FrameWriter(Writer):
    def _operands(self, use: Use) -> list[Use]:
        """A sum or a move that is wanted along another axis than the head is read from memory."""
        is_along_head = isinstance(use.node, Sum) or is_move(use.node)
        if is_along_head and self.members.get(use.node, use.axes) != use.axes:
            self.operands[use] = []
        return super()._operands(use)


class RowPasses:
    """The row passes of a graph whose other regions are placed."""

    def __init__(self, grouping: Grouping, ops: RowOps) -> None:
        self.grouping, self.latest = grouping, grouping.latest
        self.frames: dict[Node, Frame] = {}  # of their members and their sums
        self.finished: set[Node] = set()  # the sums of partial results, and the values of their size that follow
        self.partials: set[Node] = set()  # the sums that a task finishes
        self.spaces: dict[Shape, Space] = {}
        self.regions: dict[Task, RowRegion | SumsRegion] = {}  # what each task would be alone

        def is_free(node: Node) -> bool:
            return node in grouping.reasons and node not in self.frames

        def precedence(seed: Node) -> tuple[bool, bool, bool, int]:
            width = seed.args[0].shape[-1] if isinstance(seed, Sum) else -size(seed)
            return not is_move(seed), seed not in ops.norms, not is_along_rows(seed), width

        for seed in sorted(ops.seeds, key=precedence):
            if is_free(seed) and (frame := frame_of(seed, grouping.users, is_free, seed in ops.norms)):
                frame.sums = {node: use for node, use in frame.sums.items() if node not in frame.members}
                self.frames |= dict.fromkeys([*frame.members, *frame.sums], frame)
                self.finished.update(frame.sums)
        if not self.finished:
            return
        for node in grouping.ops:
            follows = any(x in self.finished and size(x) == size(node) and not self._is_rounded(x) for x in node.args)
            if follows and node in grouping.reasons and is_elementwise(node):
                self.finished.add(node)
                if frame := self.frames.pop(node, None):
                    del frame.members[node]

    def tasks(self, node: Node, is_needed: bool) -> Iterator[Task]:
        """The node's tasks, the last first. It is asked of each node in turn, from the outputs back."""
        frame = self.frames.get(node)
        if is_needed and node in self.finished and (isinstance(node, Arrange) or not is_transparent(node)):
            yield self._task(node, None)
        elif is_needed and frame and node not in self.finished and not self._is_view(node, frame):
            yield self._task(node, frame)
        if node in self.partials:
            yield self._task(node, frame, is_partial=True)

    def _task(self, node: Node, frame: Frame | None, is_partial: bool = False) -> Task:
        task = Task(node, frame, is_partial)
        self.regions[task] = region = self._region([task])
        if isinstance(region, SumsRegion):
            self.partials.update(use.node for use in region.sums)
        return task

    def inputs(self, task: Task) -> list[Node]:
        return self.regions[task].inputs

    def merged(self, steps: Sequence[Work | Task]) -> list[Work]:
        """The steps with regions in the place of tasks. A task moves past no product and no reduction."""

        def is_movable(step: Work | Task) -> bool:
            return isinstance(step, Task | Leftover) or type(step) is Region

        runs = itertools.groupby(steps, is_movable)
        return [work for _, run in runs for work in self._scheduled(list(run))]

    def _scheduled(self, steps: list[Work | Task]) -> Iterator[Work]:
        """The other steps keep their order, and go first whenever they can, so that the most tasks are ready."""
        while any(isinstance(step, Task) for step in steps):
            missing, waiting, is_held = set[object](), list[Work | Task](), False
            ready: list[Task] = []
            for step in steps:
                takes, makes = self._takes_and_makes(step)
                is_view = isinstance(step, Leftover) and (isinstance(step.node, Alias) or step.node.is_scalar)
                if isinstance(step, Task):
                    if missing.isdisjoint(takes):
                        ready.append(step)
                elif missing.isdisjoint(takes) and (is_view or not is_held):
                    yield step
                    continue
                else:
                    is_held |= not is_view
                missing.update(makes)
                waiting.append(step)
            batch = [task for task in ready if task.frame] or ready
            yield from self._batch(batch)
            steps = [step for step in waiting if not (isinstance(step, Task) and step in batch)]
        yield from (step for step in steps if not isinstance(step, Task))

    def _takes_and_makes(self, step: Work | Task) -> tuple[list[object], list[object]]:
        if isinstance(step, Leftover):
            return [*step.node.args], [step.node]
        if isinstance(step, Region):
            return [*step.inputs], [*(use.node for use in step.outputs), *step.concats]
        assert isinstance(step, Task)
        region = self.regions[step]
        partials = [("partial", use.node) for use in region.sums] if isinstance(region, SumsRegion) else []
        return [*self.inputs(step), *partials], [("partial", step.node) if step.is_partial else step.node]

    def _batch(self, tasks: list[Task]) -> Iterator[Work]:
        groups: dict[object, list[Task]] = {}
        for task in tasks:
            groups.setdefault((task.frame or self._space(task.node), self.latest[task.node]), []).append(task)
        regions = [self._region(own) if len(own) > 1 else self.regions[own[0]] for own in groups.values()]
        if sections := [region for region in regions if isinstance(region, RowRegion)]:
            made = ((*x.fused, *(y.node for y in x.outputs), *(y.result.node for y in x.sums)) for x in sections)
            whole = RowPass(sections[0].space, dict.fromkeys(itertools.chain(*made), ()), sections)
            whole.inputs = [node for section in sections for node in section.inputs]
            whole.outputs = [use for section in sections for use in section.outputs]
            yield whole
        yield from (region for region in regions if isinstance(region, SumsRegion))

    def _region(self, tasks: list[Task]) -> RowRegion | SumsRegion:
        frame, turn = tasks[0].frame, self.latest[tasks[0].node]
        outputs = [task.node for task in tasks if not task.is_partial]
        if not frame:
            return self._finish(outputs, turn)
        members = {node: axes for node, axes in frame.members.items() if not self._is_there(node, turn)}
        region = RowRegion(frame.space, members, [], [self._order(node, frame) for node in outputs])
        region.outputs = [Use(node, members[node]) for node in outputs]
        for node in (task.node for task in tasks if task.is_partial):
            assert isinstance(node, Sum)
            operand = frame.sums[node]
            kept = tuple(index for axis, index in enumerate(operand.axes) if axis not in node.axes)
            region.sums.append(PartialSum(Use(node, kept), operand, keeps_columns(frame, node, operand)))
        # What is stored in 16 bits is rounded for the formula too, as in an epilogue.
        halves = (x for x in outputs if x.dtype in HALF_TYPES and not isinstance(x, Cast))
        rounded = self.grouping.rounded | {x for x in halves if len(self.grouping.users[x]) > 1}

        def is_stored(node: Node) -> bool:
            return node in self.finished or self.grouping.is_stored(node)

        writer = _FrameWriter(frame.space, {}, members, is_stored, MAX_NODES, rounded)
        region.epilogue = writer.write(region.outputs, [own.operand for own in region.sums])
        region.fused, region.inputs = in_order(region.epilogue.ops), region.epilogue.inputs
        return region

    def _finish(self, outputs: list[Node], turn: int) -> SumsRegion:
        space = self._space(outputs[0])
        axes = space.axes

        def is_stored(node: Node) -> bool:
            return self._is_there(node, turn) if node in self.finished else self.grouping.is_stored(node)

        def is_partial(use: Use) -> bool:
            is_sum = use.node in self.finished and isinstance(use.node, Sum) and size(use.node) == size(outputs[0])
            return is_sum and (use.node in outputs or not self._is_rounded(use.node))

        members = dict.fromkeys(outputs, axes)
        computed = {node: axes for node in outputs if not isinstance(node, Sum)}
        uses = [Use(node, axes) for node in outputs]
        written = Writer(space, {}, computed, is_stored, MAX_NODES, self.grouping.rounded).write(uses)
        region = SumsRegion(space, members, list(filter(is_partial, written.reads)))
        region.outputs, region.epilogue = uses, _with_accumulators(written, region.sums)
        region.inputs = region.epilogue.inputs
        region.fused = in_order(written.ops.union(use.node for use in region.sums))
        return region

    def _space(self, node: Node) -> Space:
        return self.spaces.setdefault(node.shape, Space.elementwise(node.shape))

    def _is_there(self, node: Node, turn: int) -> bool:
        """Whether the node is in memory since before the region whose number is `turn`."""
        return self.latest[node] < turn and self.grouping.is_stored(node)

    def _is_rounded(self, node: Node) -> bool:
        return isinstance(node, Sum) and node.dtype in HALF_TYPES and node in self.grouping.rounded

    def _order(self, node: Node, frame: Frame) -> Index:
        """The layout of an output, from the outermost: the one in which the first reshape that follows is a view."""
        pending = [node]
        for alias in pending:
            use = Use(alias, frame.members[alias])
            if isinstance(alias, Arrange | Reshape):
                return memory_order(use) if isinstance(alias, Arrange) else use.sub_axes
            views = (x for x in self.grouping.users[alias] if isinstance(x, View | Reshape | Arrange))
            pending += (x for x in views if x in frame.members and size(x) == size(node))
        return Use(node, frame.members[node]).sub_axes

    def _is_view(self, node: Node, frame: Frame) -> bool:
        """Whether the member is the memory of another value, as far as the graph tells."""
        if not isinstance(node, Arrange):
            return is_transparent(node)
        base = node.args[0]
        while isinstance(base, View | Reshape):
            base = base.args[0]
        if base not in frame.members:
            return not is_transposing_copy(node)
        return frame.space.factors(self._order(base, frame)) == frame.space.factors(self._order(node, frame))


def _with_accumulators(written: Computation, sums: list[Use]) -> Computation:
    """The same formula, with an accumulator in the place of its read of each of the sums."""
    reads = [use for use in written.reads if use not in sums]

    def replaced(term: formula.Term) -> formula.Term:
        if not isinstance(term, formula.Read):
            return term
        use = written.reads[term.index]
        return formula.Accumulator(sums.index(use)) if use in sums else formula.Read(reads.index(use))

    maths = replace(written.maths, terms=tuple(map(replaced, written.maths.terms)))
    return replace(written, maths=maths, reads=tuple(reads))
