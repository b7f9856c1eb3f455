"""The rules of a kernel on tcgen05, where a group only runs the epilogue."""

import math

from matweld.codegen.instructions.tcgen05 import COLUMNS
from matweld.scheduler.legality import BrokenRule
from matweld.scheduler.memory.tiles import Reservation, mbarriers
from matweld.scheduler.plan.kernel import Plan
from matweld.scheduler.plan.registers import epilogue_registers, lone_tensors, scale_registers, working_registers


class BlackwellPlan(Plan):
    """Tensor memory is a pipeline too. A stage holds a tile's accumulators, or for FP8 those of one step."""

    spare_warps = 2  # the last issues the MMAs

    def _modes(self) -> None:
        super()._modes()
        if not self.warp_specialized:
            raise BrokenRule("one thread loads and another issues tcgen05, so warp_specialized must be True")

    def _warp_unit(self) -> tuple[tuple[int, ...], str]:
        """Groups may share a macro's columns."""
        unit = self.macro_m, 8, self.macro.k
        return unit, str(unit)

    def _tiling(self) -> None:
        super()._tiling()
        self.accumulator_columns = self.tile_m // self.macro_m * self.tile_n
        sums = 2 if self.signature.rescale else 1  # the scaled products sum apart
        self.tmem_stage_columns = self.accumulator_columns * sums
        if self.tmem_stage_columns > COLUMNS:
            raise BrokenRule(
                f"cta_tile {self.choices['cta_tile']} takes {self.tmem_stage_columns} columns of tensor memory,"
                f" which has {COLUMNS}; use a smaller tile"
            )
        wanted = 4 if self.signature.promotes else 1 + self.has_tile_loop
        self.tmem_stages = min(wanted, COLUMNS // self.tmem_stage_columns)
        self.allocated_columns = max(32, 1 << (self.tmem_stages * self.tmem_stage_columns - 1).bit_length())

    def _held_registers(self) -> int:
        signature = self.signature
        if signature.promotes:
            return self.accumulators + self.promoted_columns // 2
        if self.tile_scheduler.shares_tiles:
            return self.accumulators
        return sum(visitor.retained_registers(self) for visitor in signature.visitors)

    @property
    def consumer_lag(self) -> int:
        return self.tmem_stages

    def _uses_setmaxnreg(self) -> bool:
        return False

    @property
    def promoted_columns(self) -> int:
        return math.gcd(self.warp_columns, 64)

    def _reservations(self) -> list[Reservation]:
        return [
            *super()._reservations(),
            mbarriers("acc_full", self.tmem_stages, "an mbarrier for each stage of tensor memory: its MMAs are done"),
            mbarriers("acc_empty", self.tmem_stages, "and another: the epilogue has read it"),
            Reservation("tmem_address", 8, alignment=8),
        ]

    def _may_spill(self) -> bool:
        signature = self.signature
        loaded = self.slab_columns // 2 * signature.weight_count * (1 + bool(signature.rescale))
        scales = scale_registers(self) * self.warp_n // self.promoted_columns
        epilogue = self.accumulators if signature.promotes else self.held_registers + loaded
        epilogue += epilogue_registers(self) + lone_tensors(self) * self.warp_columns * 5 // 8
        return max(self.held_registers + scales, epilogue) + working_registers(self) > self.registers
