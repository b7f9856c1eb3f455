"""A GEMM kernel's arguments, each with the tensor behind it."""

from dataclasses import replace
from typing import TYPE_CHECKING

from matweld.fusion.ir import Node
from matweld.lowering.geometry import access_of
from matweld.runtime.steps import Placement
from matweld.scheduler.arguments import Access, Argument, ArgumentRole, IndexAxis

if TYPE_CHECKING:
    from matweld.lowering.gemm import Gemm


class Arguments(dict[Argument, Placement]):
    """With `swapped`, the kernel's M is the product's N."""

    def __init__(self, gemm: "Gemm", swapped: bool) -> None:
        self.gemm, self.swapped = gemm, swapped

    def add(
        self,
        name: str,
        role: ArgumentRole,
        axes: tuple[IndexAxis, ...],
        placement: Placement,
        access: Access | None = None,
    ) -> Argument:
        access = access or access_of(placement.layout)
        is_ragged = role == "gathered" or (self.gemm.cut == "m" and role in ("input", "output", "result"))
        if is_ragged and access.inner == int(self.swapped):  # a group may start at any element of such a line
            access = replace(access, pairs=False, tma=False)
        argument = Argument(name, role, axes, access)
        self[argument] = placement
        return argument

    def gather(self, rows: Argument, gather: Node, axis: int) -> tuple[Argument, Argument]:
        """Puts an index and a source in the place of `rows`, which are gathered along `axis`."""
        gathers, axes = self.gemm.gathers, [*rows.axes]
        column, along = Access(gather.args[1].dtype, "column", None), axes[axis]
        index = self.add(f"{rows.name}_index", "index", (along, along), gathers.index(gather), column)
        axes[axis] = IndexAxis("source rows")
        source = replace(rows, axes=tuple(axes))
        self[source] = gathers.source(gather, self.pop(rows), axis)
        return index, source
