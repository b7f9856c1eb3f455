"""The visitors that load an input of the epilogue or store an output, element for element."""

from typing import TYPE_CHECKING

from matweld.codegen.expr import Registers
from matweld.scheduler.arguments import Access, Argument
from matweld.scheduler.epilogue.visitor import Visitor
from matweld.scheduler.legality import BrokenRule
from matweld.scheduler.memory.fragments import Fragment, Slab
from matweld.scheduler.memory.global_memory import PrefetchedVector, vector_registers
from matweld.scheduler.work import WorkTile

if TYPE_CHECKING:
    from matweld.scheduler.plan.kernel import Plan

COPIED_ACCESSES = 0.2  # what a store of 32 neighbouring elements costs, against one that is spread over 8 rows


def accesses_of(plan: "Plan", tensor: Argument) -> float:
    """A thread's loads or stores of global memory, for each element of an input or output."""
    if tensor in plan.direct:
        return 0.5 if tensor.access.pairs else 1
    return COPIED_ACCESSES if tensor in plan.copied else 0


class VectorLoad(Visitor):
    """Loads a row or a column before the main loop, so that it has arrived by the epilogue."""

    def main_loop_registers(self, plan: "Plan") -> int:
        return vector_registers(plan, self.arguments[0])

    def before_main_loop(self, part: WorkTile) -> None:
        self.code.comment(f"Load {self.name} now, so that it arrives during the main loop.")
        self.vector = PrefetchedVector(self.context, self.arguments[0])
        self.vector.declare()
        self.vector.prefetch(part)

    def load(self, slab: Slab) -> Fragment:
        return self.vector.spread(slab.strip, slab.first_column, self.plan.slab_columns)


class _TensorVisitor(Visitor):
    """Its tensor passes through the staging buffers if the plan says so, and otherwise moves directly."""

    def check_staging(self, plan: "Plan") -> None:
        (tensor,) = self.arguments
        if tensor in plan.staged and tensor not in plan.copied:
            head, box = tensor.access.period, plan.staged[tensor].box_columns
            if head % box:
                raise BrokenRule(
                    f"a box of {tensor.name} lies in one head of {head} columns, and would have {box}; use a narrower"
                    " epilogue_swizzle, or smem_epilogue=False"
                )

    def global_accesses(self, plan: "Plan") -> float:
        return accesses_of(plan, self.arguments[0])


class TensorLoad(_TensorVisitor):
    def registers(self, plan: "Plan") -> int:
        (tensor,), values = self.arguments, plan.slab_columns // 2
        unpacked = 0 if tensor.access.pairs else values // 2
        return values + 8 + unpacked if tensor in plan.direct else 0

    def load(self, slab: Slab) -> Fragment:
        (tensor,) = self.arguments
        if tensor in self.plan.direct:
            return self.in_memory.read(slab)
        return self.staging.read(tensor)

    def may_reload(self, output: Access) -> bool:
        return self.arguments[0] in self.plan.direct and self.arguments[0].dtype is output.dtype


class TensorStore(_TensorVisitor):
    def visit(self, slab: Slab, values: Registers) -> None:
        """Staged outputs share one fence and one commit, so `Staging` has stored those already."""
        if self.arguments[0] in self.plan.direct:
            self.in_memory.write(slab, values)
