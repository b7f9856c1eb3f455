"""The visitors of an epilogue that works on whole heads."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from matweld.codegen.expr import Registers
from matweld.codegen.instructions import memory
from matweld.codegen.instructions.mma import FRAGMENT_ROW
from matweld.codegen.primitives import Maths
from matweld.scheduler.arguments import Argument
from matweld.scheduler.epilogue.visitor import Visitor
from matweld.scheduler.legality import BrokenRule
from matweld.scheduler.memory.elements import words_of
from matweld.scheduler.memory.fragments import Slab

if TYPE_CHECKING:
    from matweld.scheduler.plan.kernel import Plan


@dataclass(unsafe_hash=True)
class WholeHeads(Visitor):
    """Declares what the formula's terms on heads need of a tile. It has no tensor, and takes no result."""

    head: int

    @property
    def block(self) -> int:
        return self.head

    @property
    def takes(self) -> dict[str, str]:
        return {}

    def check(self, plan: "Plan") -> None:
        if plan.warp_n % (unit := self.head * plan.signature.weight_count):
            raise BrokenRule(
                f"a {plan.group_name} holds whole heads of {self.head} columns, so {unit} must divide warp_tile's n,"
                f" and not {plan.warp_n}"
            )

    def retained_registers(self, plan: "Plan") -> int:
        return self.head // 2

    def stage(self, slab: Slab, values: Sequence[Registers]) -> dict[Argument, Registers]:
        return {}


class HeadStore(Visitor):
    """Stores a value that is the same in all columns of a head, once for each head."""

    def describe(self) -> str:
        return f"{self.name} = {{}}, once for each head"

    def global_accesses(self, plan: "Plan") -> float:
        return 2 / self.arguments[0].access.period

    def visit(self, slab: Slab, values: Registers) -> None:
        code, lane, tensor = self.code, self.context.lane, self.in_memory
        code.comment(f"Two lanes of each four store {self.name}, one for each of their rows.")
        row = code.let("row", slab.m + FRAGMENT_ROW(lane, 0) + lane % 2 * 8)
        with code.unrolled("i", values.size // 4) as i:
            is_first = ((slab.first_column + i * 8) % tensor.access.period).equals(0)
            with code.when(is_first & (lane % 4 < 2) & (row < slab.m_end) & (slab.n + i * 8 < slab.n_end)):
                value = Maths.select((lane % 2).equals(0), values[i * 4], values[i * 4 + 2])
                address = tensor.of_head(row, (slab.n + i * 8) // tensor.access.period, slab.batch)
                code.emit(memory.store("global", 8 * tensor.dtype.itemsize)(address, *words_of(tensor.dtype, value)))
