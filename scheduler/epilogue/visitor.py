"""The visitor: one tensor's, or one op's, part of the epilogue."""

import copy
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Self

from matweld.codegen.expr import Expr, Registers
from matweld.scheduler.arguments import Access, Argument
from matweld.scheduler.context import Context
from matweld.scheduler.epilogue.staging import Staging
from matweld.scheduler.memory.fragments import Fragment, Slab
from matweld.scheduler.memory.global_memory import GlobalTensor
from matweld.scheduler.memory.tiles import Reservation
from matweld.scheduler.work import WorkTile

if TYPE_CHECKING:
    from matweld.scheduler.plan.kernel import Plan


@dataclass(unsafe_hash=True)
class Visitor:
    """Gives the epilogue's formula one of its reads, or takes one of its results.

    It declares all that it needs, and the plan, the register estimate and the cost model add up the declarations.
    Its fields are a part of the kernel's signature, so the code is written by a copy, which `bind` makes.
    """

    arguments: tuple[Argument, ...]

    feature: ClassVar[tuple[str, str] | None] = None  # what the target must have, and what to call this in an error
    issue_slots: ClassVar[float] = 0  # of arithmetic, for each element
    slab_issue_slots: ClassVar[float] = 0  # and for each slab
    cooperating_warps: ClassVar[int] = 1  # neighbouring warps that exchange values, and so must be in one CTA

    # What it declares

    @property
    def name(self) -> str:
        return self.arguments[-1].name

    @property
    def block(self) -> int:
        """The output features that must lie in one tile."""
        return 1

    @property
    def slab_unit(self) -> int:
        """The columns that `visit` must get at once. A slab can be as narrow as 8."""
        return 1

    def describe(self) -> str:
        """A line of the kernel's header, with `{}` in the place of the value that it takes."""
        return f"{self.name} = {{}}"

    @property
    def takes(self) -> dict[str, str]:
        """For each result of the formula that it takes, a name and its line of the header. Most take one."""
        return {self.name: self.describe()}

    def describe_read(self) -> str:
        """What the kernel's header calls the value that it gives."""
        return self.name

    def check(self, plan: "Plan") -> None:
        """Raises BrokenRule for a tile that it cannot serve. The plan has only divided the tile so far."""

    def check_staging(self, plan: "Plan") -> None:
        """Raises BrokenRule for slabs that it cannot serve."""

    def shared_memory(self, plan: "Plan") -> list[Reservation]:
        return []

    def main_loop_registers(self, plan: "Plan") -> int:
        """A thread's registers that it holds through the main loop."""
        return 0

    def registers(self, plan: "Plan") -> int:
        """A thread's registers that it takes in the epilogue, beside the accumulators."""
        return 0

    def retained_registers(self, plan: "Plan") -> int:
        """A thread's registers that it fills slab by slab, and for which it can reuse the accumulators."""
        return 0

    def wanted_registers(self, plan: "Plan") -> int:
        """A thread's registers with which it would load less, and without which it can do."""
        return 0

    def global_accesses(self, plan: "Plan") -> float:
        """A thread's loads and stores of global memory, for each element."""
        return 0

    # The code that it writes. For each tile, a consumer warp runs these in order, with `part` its own part of the tile.

    def bind(self, context: Context, staging: Staging) -> Self:
        bound = copy.copy(self)
        bound._attach(context, staging)
        return bound

    def _attach(self, context: Context, staging: Staging) -> None:
        self.context, self.code, self.plan, self.staging = context, context.code, context.plan, staging

    @functools.cached_property
    def in_memory(self) -> GlobalTensor:
        """Its last argument, whose pointer and strides become the kernel's parameters when it is first asked for."""
        return GlobalTensor(self.context, self.arguments[-1])

    def before_main_loop(self, part: WorkTile) -> None:
        pass

    def before_slabs(self) -> None:
        pass

    def before_strip(self, strip: Expr) -> None:
        """This and `before_load` run only in an epilogue that works on whole heads."""

    def before_load(self, slab: Slab) -> None:
        """Starts what `load` will wait for. It runs for all reads of a slab before any of them is loaded."""

    def load(self, slab: Slab) -> Fragment:
        """A thread's values of the formula's read, in one slab. Each pass over a head may ask for them."""
        raise NotImplementedError

    def may_reload(self, output: Access) -> bool:
        """Whether each pass over a head loads from global memory anew, where such an output could lie too."""
        return False

    def stage(self, slab: Slab, values: Sequence[Registers]) -> dict[Argument, Registers]:
        """Takes all of its results in one slab, before any is stored, and gives the values of its outputs."""
        return {self.arguments[0]: values[0]}

    def visit(self, slab: Slab, values: Registers) -> None:
        """Takes a thread's values of its first result, in one slab."""

    def after_slabs(self, part: WorkTile) -> None:
        pass
