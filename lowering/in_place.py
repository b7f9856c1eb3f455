"""Has kernels store results in memory that exists already: a running sum over itself, and parts in their whole."""

import math
from collections import Counter
from dataclasses import replace

from matweld.codegen.launch import ALIGNMENT
from matweld.fusion.grouped import Concat
from matweld.fusion.ir import Accumulate, Graph, Node, contiguous_strides
from matweld.lowering.geometry import Placements
from matweld.runtime.steps import EmptyStep, KernelStep, Placement, Step, TorchStep

Makers = dict[Node, tuple[KernelStep, Placement]]  # the kernel that allocates each tensor, and how


def write_in_place(steps: list[Step], placements: Placements, graph: Graph) -> list[Step]:
    makers = {x.base: (step, x) for step in steps if isinstance(step, KernelStep) for x in step.outputs}
    returned = {placements[node].base for node in graph.outputs}
    readers = Counter(node for step in steps for node in set(step.takes))
    for node, (maker, own) in makers.items():
        old = node.args[0] if isinstance(node, Accumulate) else None
        if old in makers and old not in returned and readers[old] == 1 and makers[old][1].layout == own.layout:
            _redirect(maker, own, Placement(old, own.layout))
    result: list[Step] = []
    for step in steps:
        whole = step.node if isinstance(step, TorchStep) else None
        if not isinstance(whole, Concat) or not _are_blocks(whole, placements, makers, returned):
            result.append(step)
            continue
        parts, offset = [makers.pop(placements[part].base) for part in whole.args], 0
        first = next(i for i, earlier in enumerate(result) if any(earlier is maker for maker, _ in parts))
        result.insert(first, EmptyStep(whole, whole.shape))
        for maker, own in parts:
            _redirect(maker, own, Placement(whole, replace(own.layout, offset=offset)))
            offset += math.prod(own.layout.shape)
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
