"""Outputs that lie in a part of an input."""

from dataclasses import dataclass

from matweld.codegen.launch import TensorLayout
from matweld.fusion.ir import Node
from matweld.fusion.space import Space, Use, aligned
from matweld.fusion.writes import Write
from matweld.lowering.geometry import Placements, Strided
from matweld.runtime.steps import Placement
from matweld.scheduler.problem import SMALL_M


@dataclass(frozen=True, kw_only=True)
class Destination(TensorLayout):
    """The layout of a value in the `part` that `write` stores it in. It has no stride along the axes of indices.

    While its region is lowered, the part is an output like any other, so the autotuner's trials allocate their own.
    """

    write: Write
    part: TensorLayout
    is_read: bool = False  # by the same kernel


def destined(node: Node, placements: Placements) -> Placement | None:
    """The part to list among a kernel's outputs, if the node is to be stored in one."""
    own = placements[node].layout if node in placements else None
    return Placement(node, own.part) if isinstance(own, Destination) else None


def index_strides(write: Write, use: Use, space: Space, placements: Placements) -> list[Strided]:
    """The write's indices, in the space in which `use` is its value."""
    if write.indexing is None:
        return []
    indices = write.args[2:]
    axes = use.axes[write.indexing.first :][: max(len(x.shape) for x in indices)]
    return [Strided.of(aligned(x, axes), space, placements) for x in indices]


def is_scattered(use: Use, space: Space, placements: Placements) -> bool:
    """Whether an output is no reason to unflatten a GEMM's tensors. That forbids swap-AB, which a small M needs."""
    own = placements[use.node].layout
    if not isinstance(own, Destination) or own.is_read:
        return False
    return bool(own.write.indexing) or space.size_of("m") <= SMALL_M
