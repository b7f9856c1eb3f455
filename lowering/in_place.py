"""Has kernels store results where they are needed: a running sum over itself, parts in their whole, or as a view."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from matweld.codegen.launch import ALIGNMENT
from matweld.fusion.grouped import Concat
from matweld.fusion.ir import Accumulate, Foreign, Graph, Node, contiguous_strides
from matweld.lowering.geometry import Placements
from matweld.runtime.steps import EmptyStep, GemmStep, KernelStep, Placement, Step, TorchStep, ViewStep

Makers = dict[Node, tuple[KernelStep, Placement]]  # the kernel that allocates each tensor, and how


def store_in_place(steps: list[Step], placements: Placements, graph: Graph) -> list[Step]:
    makers = {x.base: (step, x) for step in steps if isinstance(step, KernelStep) for x in step.outputs}
    # A view that PyTorch takes has no placement in its operand, and the caller may get it.
    viewed = (node.args[0] for node in graph.ops() if isinstance(node, Foreign) and node.is_view)
    returned = {placements[node].base for node in (*graph.outputs, *viewed) if node in placements}
    readers = Counter(node for step in steps for node in set(step.takes))
    for node, (maker, own) in makers.items():
        old = node.args[0] if isinstance(node, Accumulate) else None
        if old in makers and old not in returned and readers[old] == 1 and makers[old][1].layout == own.layout:
            _redirect(maker, own, Placement(old, own.layout))

    def store_blocks(whole: Concat) -> list[KernelStep]:
        if not _are_blocks(whole, placements, makers, returned):
            return []
        parts, offset = [makers.pop(placements[part].base) for part in whole.args], 0
        for maker, own in parts:
            _redirect(maker, own, Placement(whole, replace(own.layout, offset=offset)))
            offset += math.prod(own.layout.shape)
        return [maker for maker, _ in parts]

    return _without_concats(steps, store_blocks)


def store_columns_in_place(steps: list[Step], outputs: list[Node]) -> list[Step]:
    """Has GEMMs store the blocks of columns of a matrix, as the parts of a packed weight's gradient are.

    A pitch is an argument of a kernel, so one that keeps the alignment needs no other code.
    """
    readers = Counter([*outputs, *(node for step in steps for node in set(step.takes))])
    makers = {x: step for step in steps if isinstance(step, GemmStep) for x in step.outputs}

    def store_columns(whole: Concat) -> list[KernelStep]:
        is_matrix = whole.axis == 1 and len(whole.shape) == 2 and not whole.interleaved
        parts, offset = list(dict.fromkeys(map(Placement.contiguous, whole.args))) if is_matrix else [], 0
        if len(parts) < max(2, len(whole.args)) or not all(_can_move(x, makers, readers) for x in parts):
            return []
        for part in parts:
            layout = replace(part.layout, strides=(whole.shape[1], 1), offset=offset)
            _move(makers[part], part, Placement(whole, layout))
            offset += part.layout.shape[1]
        return [makers[part] for part in parts]

    return _without_concats(steps, store_columns)


def without_idle_views(steps: list[Step], outputs: list[Node]) -> list[Step]:
    """Kernels read a view's base. A result that is needed only as a view of all of it is allocated in that shape."""
    needed = set(outputs).union(*(step.takes for step in steps if isinstance(step, TorchStep)))
    steps = [step for step in steps if not isinstance(step, ViewStep) or step.node in needed]
    views = {step.placement.base: step for step in steps if isinstance(step, ViewStep)}
    for allocations in (step.outputs for step in steps if isinstance(step, KernelStep)):
        for i, output in enumerate(allocations):
            view = views.get(output.base)
            if view and output.base not in needed and view.placement.layout.span == math.prod(output.layout.shape):
                allocations[i] = view.placement
                view.is_base = True
    return steps


def _without_concats(steps: list[Step], store: Callable[[Concat], list[KernelStep]]) -> list[Step]:
    """`store` gives the kernels that now store a concatenation's parts, if it can. Its memory comes before those."""
    result: list[Step] = []
    for step in steps:
        if isinstance(step, TorchStep) and isinstance(step.node, Concat) and (makers := store(step.node)):
            first = next(i for i, earlier in enumerate(result) if any(earlier is maker for maker in makers))
            result.insert(first, EmptyStep(step.node, step.node.shape))
        else:
            result.append(step)
    return result


def _redirect(step: KernelStep, output: Placement, place: Placement) -> None:
    step.outputs.remove(output)
    step.in_place[output.base] = place


def _are_blocks(whole: Concat, placements: Placements, makers: Makers, returned: set[Node]) -> bool:
    """Whether each part is all of a kernel's output, and would lie at an aligned address in the same order."""
    parts = [placements[part] for part in whole.args]
    if math.prod(whole.shape[: whole.axis]) > 1 or whole.interleaved or len({x.base for x in parts}) < len(parts):
        return False
    for position, (base, layout) in enumerate(parts, start=1):
        if base in returned or base not in makers or makers[base][1] not in makers[base][0].outputs:
            return False
        size = math.prod(layout.shape)
        is_all = layout.strides == contiguous_strides(layout.shape) and size == math.prod(makers[base][1].layout.shape)
        if not is_all or (position < len(parts) and size * whole.dtype.itemsize % ALIGNMENT):
            return False
    return True


def _can_move(part: Placement, makers: dict[Placement, GemmStep], readers: Counter[Node]) -> bool:
    """Whether a kernel stores it as one matrix with aligned rows, for the concatenation alone."""
    if part not in makers or readers[part.base] > 1 or part.layout.shape[1] * part.layout.dtype.itemsize % ALIGNMENT:
        return False
    layouts = (
        x for node, x in zip(makers[part].arguments, makers[part].kernel._layouts, strict=True) if node is part.base
    )
    return all(sorted(x.shape) == sorted(part.layout.shape) and min(x.shape) > 1 for x in layouts)


def _move(step: GemmStep, part: Placement, place: Placement) -> None:
    _redirect(step, part, place)
    step.kernel._layouts = tuple(
        replace(x, strides=tuple(place.layout.strides[stride == 1] for stride in x.strides)) if node is part.base else x
        for node, x in zip(step.arguments, step.kernel._layouts, strict=True)
    )
