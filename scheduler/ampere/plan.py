"""The rules of a kernel on mma.sync, where a group is one warp."""

from matweld.codegen.instructions.mma_sync import A_WORDS, B_WORDS, SUMS
from matweld.scheduler.legality import BrokenRule
from matweld.scheduler.memory.tiles import MAX_BOX
from matweld.scheduler.params import NEEDS
from matweld.scheduler.plan.kernel import Plan
from matweld.scheduler.plan.registers import epilogue_registers, lone_tensors, scale_registers, working_registers

SCALE_LINE = 16  # bytes of NVFP4's scales in a row of a stage: TMA's narrowest box, which serves 256 of K


class AmperePlan(Plan):
    group_name, group_warps, max_groups = "warp", 1, 16
    max_macros, held_name = 512, "accumulator and operand"
    ordered_features = 32

    def _modes(self) -> None:
        super()._modes()
        self.uses_tma = self.warp_specialized
        for name, feature in NEEDS.items():
            if self.choices[name] and feature in ("tma", "stmatrix") and not self.uses_tma:
                raise BrokenRule(f"{name}={self.choices[name]!r} goes with TMA, so warp_specialized must be True")
        if self.signature.is_nvfp4 and not self.uses_tma:
            raise BrokenRule("TMA loads the scales of NVFP4, so warp_specialized must be True")

    def _tiling(self) -> None:
        super()._tiling()
        if self.k_steps % 2:
            raise BrokenRule(
                f"a warp holds the operands of two macros along K, so {2 * self.macro.k} must divide cta_tile's k, and"
                f" not {self.choices['cta_tile'][2]}"
            )

    def _held_registers(self) -> int:
        a_words, b_words = A_WORDS * self.macros_m, B_WORDS * self.macros_n
        if self.signature.promotes:
            return self.accumulators + self.k_steps * (a_words + 2 * B_WORDS) + SUMS
        return self.accumulators + 2 * (a_words + b_words + (self.macros_m + self.macros_n) * self.signature.is_nvfp4)

    def _operand_rows(self) -> tuple[tuple[int, int, int], ...]:
        """A warp can read any rows, so each weight of a dual GEMM is one run."""
        a_parts, b_parts = self.signature.a_parts, self.signature.b_parts
        return (self.tile_m, self.tile_rows, a_parts), (self.tile_n, self.tile_columns, b_parts)

    def _check_lines(self) -> None:
        for tiles in self.tiles:
            for name, axis, tile in zip("AB", "mn", tiles, strict=True):
                if not tile.k_major and tile.rows // tile.parts % tile.line:
                    raise BrokenRule(
                        f"{name} is {axis.upper()}-major, so the {tile.line} elements of its operand_swizzle must"
                        f" divide its share of cta_tile's {axis}, and not {tile.rows // tile.parts}"
                    )

    def _scales(self) -> None:
        super()._scales()
        if self.signature.is_nvfp4:
            if max(self.tile_rows, self.tile_columns) > MAX_BOX:
                raise BrokenRule(f"NVFP4's scales come as one box, so cta_tile has at most {MAX_BOX} rows of a matrix")
            self.scale_stride = self.boxed_scale_bytes = (self.tile_m + self.tile_n) * SCALE_LINE
        elif not self.uses_tma:
            self.scale_stride = 0

    def _useful_stages(self) -> int:
        """With no producer the pipeline empties at the end of each tile, so CTAs should share an SM where they can."""
        most = super()._useful_stages()
        return most if self.uses_tma else min(most, max(4, (64 << 10) // self.stage_bytes))

    def _may_spill(self) -> bool:
        main_loop = self.held_registers + (2 * self.macros_m + scale_registers(self)) * bool(self.scales)
        if not self.uses_tma:  # the copies' addresses, the next step's scales, and TF32 before it is rounded
            main_loop += 16 + 8 * self.macros_m * bool(self.scales) + 32 * (self.a.itemsize == 4)
        if self.signature.promotes:  # ptxas works on several macros at once
            main_loop += self.accumulators // 3
        main_loop += self.persistent * lone_tensors(self) * self.slab_columns
        boxes = sum(self.staged[x].boxes for x in self.staged_outputs if x not in self.copied) * self.slabs
        main_loop += 24 * (self.is_part and self.has_tile_loop)  # addresses that ptxas keeps for the other parts
        main_loop += 3 * max(0, boxes - 8)  # ptxas 13.0 prepares TMA's stores ahead of the tiles
        return max(main_loop, self.accumulators + epilogue_registers(self)) + working_registers(self) > self.registers
