"""The rules of a kernel on wgmma."""

from collections.abc import Mapping
from typing import Any, ClassVar

from matweld.scheduler.legality import BrokenRule
from matweld.scheduler.mainloop.split_k import owner_warps
from matweld.scheduler.memory.global_memory import vector_registers
from matweld.scheduler.plan.inputs import check_modes
from matweld.scheduler.plan.kernel import Plan
from matweld.scheduler.plan.mainloop import WORKING_REGISTERS
from matweld.scheduler.plan.registers import epilogue_registers, scale_registers, working_registers

MAX_CLUSTER = 8
SCALE_LOADER_REGISTERS = 56  # what a producer that loads scales keeps, if the consumers can spare it


class HopperPlan(Plan):
    FIXED: ClassVar[Mapping[str, Any]] = {}
    groups_can_meet = False  # they could not then take turns, or leave their accumulators to another CTA

    def _modes(self) -> None:
        if self.cluster > MAX_CLUSTER:
            raise BrokenRule(
                f"a cluster holds at most {MAX_CLUSTER} CTAs, and cluster={self.choices['cluster']} with"
                f" split_k={self.split_k} has {self.cluster}; try cluster=(2, 1) or split_k=2"
            )
        super()._modes()
        if self.choices["pipelined_inputs"]:
            check_modes(self)
        if self.signature.having("scales") and not self.warp_specialized:
            raise BrokenRule("the producer's warps load the scales of blocks, so warp_specialized must be True")
        if self.gather_warps and not self.warp_specialized:
            raise BrokenRule("the producer's warps gather the operand, so warp_specialized must be True")
        if self.pingpong and not self.warp_specialized:
            raise BrokenRule("pingpong needs a producer warp, but warp_specialized is False; set it to True")

    def _groups(self) -> None:
        cta, warp = self.choices["cta_tile"], self.choices["warp_tile"]
        if self.pingpong and cta != warp:
            raise BrokenRule(
                f"in pingpong each warpgroup owns a whole tile, so warp_tile must equal cta_tile {cta}, not {warp}"
            )
        super()._groups()

    def _held_registers(self) -> int:
        return self.accumulators + (self.macro_n // 2 if self.signature.promotes else 0)  # one macro's partial sums

    def _producer_share(self, pool: int, warpgroups: int) -> int:
        """40 spares the producer spills, but 192 accumulators, or 128 and their tables, then spill."""
        column_scales = 0 if self.signature.weight_side else self.macro_n // 4
        enough = self.held_registers + 40 + column_scales
        if self.signature.has_block_scales and pool - warpgroups * enough >= SCALE_LOADER_REGISTERS:
            return SCALE_LOADER_REGISTERS
        held = self.accumulators + self.wanted_registers
        return 32 if warpgroups > 2 else 24 if held > 160 and not self.gather_warps else 40

    def _registers(self) -> None:
        super()._registers()
        # ptxas fits each instruction into the count at launch, whatever setmaxnreg grants later.
        widest = (self.launch_registers - WORKING_REGISTERS) * 2
        if self.macro_n > widest:
            raise BrokenRule(
                f"mma_macro {self.macro} needs more than the {self.launch_registers} registers that {self.threads}"
                f" threads start with; use {self.macro._replace(n=widest)} or narrower, or fewer warpgroups"
            )

    @property
    def hides_waits(self) -> bool:
        """Whether a step of another warpgroup is long enough to cover one's wait for its MMAs."""
        is_long = self.accumulators >= 64 and self.accumulators * self.k_steps >= 192
        return self.warp_specialized and self.groups_per_tile > 1 and is_long

    @property
    def skips_empty_rows(self) -> bool:
        """Whether a warpgroup whose rows all lie past their group's end leaves the tensor cores to the others."""
        return self.signature.ragged_side == 0 and self.groups_m > 1 and self.warp_specialized

    @property
    def promoted_columns(self) -> int:
        return self.macro_n

    def _check_staging(self) -> None:
        if self.stmatrix_count == 4 and self.macro_n % 16:
            raise BrokenRule(f"stmatrix x4 needs a macro whose N is a multiple of 16, not {self.macro_n}; use 'x2'")
        super()._check_staging()

    @property
    def other_bytes(self) -> int:
        """The bytes of shared memory beside the stages."""
        return self.epilogue_bytes + 16 * self.stages + 8 * (self.warps + owner_warps(self))

    def _may_spill(self) -> bool:
        signature = self.signature
        if self.producer_registers and self.a.chunks + self.b.chunks > self.producer_registers // 3:
            return True
        if (gathered := self.gathered_tile) and self.producer_registers:
            loads_indices = not gathered.k_major  # in every step
            if self.producer_registers < 40 or (loads_indices and (self.tile_k > 64 or self.accumulators > 128)):
                return True
        needed = self.accumulators + working_registers(self)
        if signature.promotes and needed - 4 + self.macro_n // 2 + scale_registers(self) > self.registers:
            return True
        if signature.prologue:
            vectors = sum(vector_registers(self, vector) for vector in signature.having("prologue vector"))
            words = 4 * self.macros_m * (self.k_steps + 2)
            if needed + vectors + words + min(40, signature.prologue_issue_slots) > self.registers:
                return True
        return needed + epilogue_registers(self) > self.registers
