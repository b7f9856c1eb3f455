"""Has GEMMs store the blocks of columns of a matrix in place, as the parts of a packed weight's gradient are."""

from collections import Counter
from dataclasses import replace

from matweld.codegen.launch import ALIGNMENT, TensorLayout
from matweld.fusion.grouped import Concat
from matweld.fusion.ir import Node, contiguous_strides
from matweld.runtime.steps import EmptyStep, GemmStep, Placement, Step, TorchStep


def store_columns_in_place(steps: list[Step], outputs: list[Node]) -> list[Step]:
    """A pitch is an argument of a kernel, so one that keeps the alignment needs no other code."""
    readers = Counter([*outputs, *(node for step in steps for node in set(step.takes))])
    makers = {x: step for step in steps if isinstance(step, GemmStep) for x in step.outputs}
    result: list[Step] = []
    for step in steps:
        whole = step.node if isinstance(step, TorchStep) else None
        is_matrix = isinstance(whole, Concat) and whole.axis == 1 and len(whole.shape) == 2 and not whole.interleaved
        parts = list(dict.fromkeys(map(_dense, whole.args))) if whole and is_matrix else []
        if not whole or len(parts) < max(2, len(whole.args)) or not all(_can_move(x, makers, readers) for x in parts):
            result.append(step)
            continue
        first = next(i for i, earlier in enumerate(result) if any(earlier is makers[x] for x in parts))
        result.insert(first, EmptyStep(whole, whole.shape))
        offset = 0
        for part in parts:
            _move(
                makers[part], part, Placement(whole, replace(part.layout, strides=(whole.shape[1], 1), offset=offset))
            )
            offset += part.layout.shape[1]
    return result


def _dense(node: Node) -> Placement:
    return Placement(node, TensorLayout(node.dtype, node.shape, contiguous_strides(node.shape)))


def _can_move(part: Placement, makers: dict[Placement, GemmStep], readers: Counter[Node]) -> bool:
    """Whether a kernel stores it as one matrix with aligned rows, for the concatenation alone."""
    if part not in makers or readers[part.base] > 1 or part.layout.shape[1] * part.layout.dtype.itemsize % ALIGNMENT:
        return False
    layouts = (
        x for node, x in zip(makers[part].arguments, makers[part].kernel._layouts, strict=True) if node is part.base
    )
    return all(sorted(x.shape) == sorted(part.layout.shape) and min(x.shape) > 1 for x in layouts)


def _move(step: GemmStep, part: Placement, place: Placement) -> None:
    step.outputs.remove(part)
    step.in_place[part.base] = place
    step.kernel._layouts = tuple(
        replace(x, strides=tuple(place.layout.strides[stride == 1] for stride in x.strides)) if node is part.base else x
        for node, x in zip(step.arguments, step.kernel._layouts, strict=True)
    )
