"""The first half of a plan: how a tile is divided among warps, their registers, and the operands in a stage."""

import copy
import functools
import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Self, cast

from matweld.codegen.expr import ceil_div, round_up
from matweld.codegen.instructions.mma import macro_k
from matweld.codegen.target import Target
from matweld.fusion.dtypes import SCALE_BLOCK
from matweld.scheduler.arguments import Access, Argument
from matweld.scheduler.context import WARPGROUP
from matweld.scheduler.legality import BrokenRule
from matweld.scheduler.mainloop.tile_scheduler import tile_scheduler_for
from matweld.scheduler.memory.tiles import MAX_BOX, WARP_ROWS, OperandTile, ScaleTile
from matweld.scheduler.params import Macro, MatmulParams
from matweld.scheduler.problem import Signature

if TYPE_CHECKING:
    from matweld.scheduler.plan.kernel import Plan


MAX_WARPGROUPS = 4
SM_REGISTERS = 65536
WORKING_REGISTERS = 32  # the least that a thread needs beside its accumulators
_checked_params = functools.lru_cache(maxsize=1024, typed=True)(MatmulParams)


class MainLoopPlan:
    """A group is the warps that compute one `warp_tile`, each in strips of 16 rows."""

    FIXED: ClassVar[Mapping[str, Any]] = {"pingpong": False, "cluster": (1, 1), "split_k": 1, "pipelined_inputs": False}
    group_name, group_warps, max_groups = "warpgroup", 4, MAX_WARPGROUPS
    max_macros = 128  # in one step of one group, all unrolled
    held_name = "accumulator"
    ordered_features = SCALE_BLOCK  # of a row, which one group sums under batch_invariant
    spare_warps = 3  # of the producer's four, which may load scales
    uses_tma = True
    boxed_scale_bytes = 0  # of a stage, which TMA loads
    groups_can_meet = True  # in the epilogue, at a barrier
    _progress = 0

    def __init__(self, signature: Signature, choices: Mapping[str, Any], target: Target) -> None:
        """`choices` has every field of MatmulParams. None leaves `stages` or `operand_swizzle` to the plan."""
        self.signature, self.target, self.choices = signature, target, dict(choices)
        self.macro = Macro.named(choices["mma_macro"])
        self.macro_m, self.macro_n, self.macro_k = self.macro.m, self.macro.n, macro_k(signature.dtype)
        self.tile_m, self.tile_n, depth = choices["cta_tile"]
        self.tile_k = depth // 2 if signature.is_nvfp4 else depth  # in elements of the operand's tensor
        self.warp_m, self.warp_n, _ = choices["warp_tile"]
        self.warp_specialized: bool = choices["warp_specialized"]
        self.pingpong: bool = choices["pingpong"]
        self.persistent: bool = choices["persistent"]
        self.split_k: int = choices["split_k"]
        self.stream_k: bool = choices["stream_k"]
        self._set_order(choices["cluster"], choices["tile_group"])
        self.dependent_launch: bool = choices["dependent_launch"]
        self.evict_weights: bool = choices["evict_weights"]
        self.tile_scheduler = tile_scheduler_for(self)
        self.has_tile_loop = self.tile_scheduler.loops_over_tiles or self.pingpong
        self.has_tile_queue: bool = choices["dynamic_tiles"] and self.persistent
        self.groups_can_meet &= not self.tile_scheduler.shares_tiles
        self.cooperating_warps = max(visitor.cooperating_warps for visitor in signature.visitors)
        self._apply_rules(self._modes, self._tiling, self._outputs, self._groups, self._registers, self._operands)

    @property
    def _whole(self) -> "Plan":
        """The checks of the kernel's parts take the plan that this is the first half of."""
        return cast("Plan", self)

    @property
    def tma_scope(self) -> str:
        """How a TMA load names shared memory. NVRTC before 12.8 knows only the cluster's."""
        return "cluster" if self.macro.family == "Hopper" or self.target.nvrtc < (12, 8) else "cta"

    def _apply_rules(self, *groups: Callable[[], None], depends_on_store: bool = False) -> None:
        """Each function checks a group of rules, and sets what follows from them."""
        for rules in groups:
            try:
                rules()
            except BrokenRule as broken:
                broken.progress, broken.depends_on_store = self._progress, depends_on_store
                raise
            self._progress += 1

    @property
    def params(self) -> MatmulParams:
        return _checked_params(**self.choices)

    def reordered(self, cluster: tuple[int, int], tile_group: int) -> Self:
        """The same plan under another legal cluster and tile order, on which no other rule depends."""
        plan = copy.copy(self)
        plan.choices = self.choices | {"cluster": cluster, "tile_group": tile_group}
        plan._set_order(cluster, tile_group)
        return plan

    def _set_order(self, cluster: tuple[int, int], tile_group: int) -> None:
        self.cluster_m, self.cluster_n = cluster
        self.multicast_ctas, self.tile_group = math.prod(cluster), tile_group  # CTAs that load the same part of K
        self.cluster = self.multicast_ctas * self.split_k

    def _modes(self) -> None:
        if self.macro != (fitting := self.macro._replace(k=macro_depth(self.signature))):
            raise BrokenRule(
                f"a macro on {self.signature.dtype.name} operands takes {fitting.k} of K, and mma_macro is"
                f" {self.macro}; use {fitting}"
            )
        for name, value in self.FIXED.items():
            if self.choices[name] != value:
                raise BrokenRule(
                    f"{name}={self.choices[name]} needs a Hopper macro, which only sm_90a has; use {name}={value}"
                )
        if self.has_tile_queue and not self.warp_specialized:
            raise BrokenRule("under dynamic_tiles the producer finds the tiles, so warp_specialized must be True")
        self.tile_scheduler.check(self._whole)

    def _tiling(self) -> None:
        cta, warp, macro = self.choices["cta_tile"], self.choices["warp_tile"], self.macro[1:]
        for name, tile, unit, unit_name in (
            ("cta_tile", cta, macro, self.macro),
            ("warp_tile", warp, *self._warp_unit()),
            ("cta_tile", cta, warp, f"warp_tile {warp}"),
        ):
            if any(size % step for size, step in zip(tile, unit, strict=True)):
                nearest = tuple(map(round_up, tile, unit))
                raise BrokenRule(f"{name} must be a multiple of {unit_name}, and {tile} is not; try {nearest}")
        if warp[2] != cta[2]:
            raise BrokenRule(f"{self.group_name}s do not divide K, so warp_tile's k must be {cta[2]}, not {warp[2]}")
        if cta[2] > MAX_BOX:
            raise BrokenRule(f"cta_tile's k is at most {MAX_BOX}, not {cta[2]}; try 64")
        if self.signature.promotes and self.tile_k != SCALE_BLOCK:
            raise BrokenRule(
                f"an FP8 step sums one block of K, so cta_tile's k must be {SCALE_BLOCK}, not {self.tile_k}"
            )
        self.macros_m, self.macros_n = self.warp_m // self.macro_m, self.warp_n // self.macro_n
        self.k_steps = self.tile_k // self.macro_k
        self.macro_share = self.macro_m // self.group_warps  # a warp's rows of each macro
        self.accumulators = self.warp_m * self.warp_n // (32 * self.group_warps)
        macros = self.macros_m * self.macros_n * self.k_steps
        if macros > self.max_macros:
            raise BrokenRule(
                f"a {self.group_name} issues at most {self.max_macros} macros a stage, and warp_tile {warp} takes"
                f" {macros}; use a wider mma_macro or a smaller tile"
            )

    def _warp_unit(self) -> tuple[tuple[int, ...], str]:
        """What `warp_tile` is a multiple of, and its name."""
        return self.macro[1:], str(self.macro)

    def _outputs(self) -> None:
        """Finds the rows and columns of the output that a tile covers, and lets the visitors check them."""
        signature = self.signature
        a_parts, b_parts = signature.a_parts, signature.b_parts
        axis, size, unit = ("n", self.warp_n, 8) if signature.weight_side else ("m", self.warp_m, self.macro_m)
        if size % (unit * signature.weight_count):
            raise BrokenRule(
                f"a dual GEMM takes half of warp_tile's {axis} from each weight, so {2 * unit} must divide it, and not"
                f" {size}"
            )
        self.tile_rows, self.warp_rows = self.tile_m // a_parts, self.warp_m // a_parts
        self.tile_columns, self.warp_columns = self.tile_n // b_parts, self.warp_n // b_parts
        self.strips = self.warp_rows // (WARP_ROWS * self.group_warps)
        for visitor in signature.visitors:
            visitor.check(self._whole)

    def _groups(self) -> None:
        self.groups_m, self.groups_n = self.tile_m // self.warp_m, self.tile_n // self.warp_n
        self.groups_per_tile = self.groups_m * self.groups_n
        cta = self.choices["cta_tile"]
        if self.groups_per_tile > self.max_groups:
            raise BrokenRule(
                f"a CTA has at most {self.max_groups} MMA {self.group_name}s, and cta_tile {cta} takes"
                f" {self.groups_per_tile}; use a larger warp_tile"
            )
        self.groups = 2 if self.pingpong else self.groups_per_tile
        self.warps = self.groups * self.group_warps  # that run the epilogue
        self.threads = 32 * self.warps + (WARPGROUP if self.warp_specialized else 0)

    def _held_registers(self) -> int:
        """The registers that a thread's accumulators and operands take through the main loop."""
        raise NotImplementedError

    def _registers(self) -> None:
        self.held_registers, warpgroups = self._held_registers(), self.warps // 4
        self.launch_registers = min(255, SM_REGISTERS // round_up(self.threads, WARPGROUP) // 8 * 8)
        self.producer_registers, self.registers = 0, self.launch_registers
        if self._uses_setmaxnreg() and warpgroups > 1 and self.held_registers + 96 > self.launch_registers:
            pool = self.launch_registers * (warpgroups + 1)
            self.producer_registers = self._producer_share(pool, warpgroups)
            self.registers = (pool - self.producer_registers) // warpgroups // 8 * 8
        if self.held_registers + WORKING_REGISTERS > self.registers:
            raise BrokenRule(
                f"warp_tile {self.choices['warp_tile']} takes {self.held_registers} {self.held_name} registers a"
                f" thread, and a CTA of {self.threads} threads has room for {self.registers - WORKING_REGISTERS};"
                " use a smaller tile"
            )

    @property
    def wanted_registers(self) -> int:
        """What the epilogue's visitors would like to have, in the part of the launch that wants most."""
        parts = self.signature.parts or [self.signature]
        return max(sum(visitor.wanted_registers(self._whole) for visitor in part.visitors) for part in parts)

    def _uses_setmaxnreg(self) -> bool:
        """Whether the producer may give registers to the consumers. setmaxnreg acts on whole warpgroups."""
        return self.warp_specialized and self.warps % 4 == 0

    def _producer_share(self, pool: int, warpgroups: int) -> int:
        """What the producer keeps of the registers that it and so many warpgroups have."""
        return 40 if self.signature.has_block_scales or self.gather_warps or self.signature.ragged else 24

    def _operand_rows(self) -> tuple[tuple[int, int, int], ...]:
        """Gives for A and for B: the rows that start a chunk, the rows that a line should fill, and the runs."""
        signature, columns = self.signature, math.gcd(self.macro_n, self.warp_columns)
        return (
            (self.macro_m, self.macro_m, 2 * self.groups_m if signature.a_parts > 1 else 1),
            (self.macro_n, columns, 2 * self.groups_n)
            if signature.products[0].b[1:]
            else (self.macro_n, self.macro_n, 1),
        )

    def _operands(self) -> None:
        """`operand_swizzle` is for the last product, which is the longest."""
        products, (a_rows, b_rows) = self.signature.products, self._operand_rows()
        self.tiles = []
        for number, product in enumerate(products, start=1):
            a, b = (operand.access for operand in product.first)
            swizzles = widest_swizzle(a, self.tile_k, a_rows[1]), widest_swizzle(b, self.tile_k, b_rows[1])
            if number == len(products):
                swizzles = self.choices["operand_swizzle"] = self.choices["operand_swizzle"] or swizzles
            self.a, self.b = (
                OperandTile(rows, self.tile_k, macro_rows, x.inner == 1, swizzle, x.dtype.itemsize, runs)
                for x, rows, (macro_rows, _, runs), swizzle in zip(
                    (a, b), (self.tile_m, self.tile_n), (a_rows, b_rows), swizzles, strict=True
                )
            )
            self.tiles.append((self.a, self.b))
        for name, tile in (("A", self.a), ("B", self.b)):
            if tile.k_major and self.tile_k % tile.line:
                size = tile.itemsize * self.tile_k
                raise BrokenRule(
                    f"{name} is K-major, so its operand_swizzle must divide the {size} bytes of a stage's K,"
                    f" and {tile.swizzle} does not; try {math.gcd(size, 128)}"
                )
        self._check_lines()
        self.a_stride, self.b_stride = (
            round_up(max(tile.bytes for tile in tiles), 8 * max(tile.swizzle for tile in tiles))
            for tiles in zip(*self.tiles, strict=True)
        )
        self._scales()
        self.stage_bytes = self.a_stride + self.b_stride + self.scale_stride

    def _check_lines(self) -> None:
        """Checks the swizzles of the operands that have M or N contiguous."""
        if not self.a.k_major and self.macro_m % self.a.line:
            raise BrokenRule(f"A is M-major, so its operand_swizzle is at most {self.macro_m * self.a.itemsize} bytes")
        columns = math.gcd(self.warp_columns, self.macro_n)
        if self.signature.products[0].b[1:] and not self.b.k_major and columns % self.b.line:
            raise BrokenRule(
                f"the weights of this dual GEMM are N-major, so the {self.b.line} elements of their operand_swizzle"
                f" must divide half of warp_tile's n, {self.warp_columns}, and the macro's N, {self.macro_n}"
            )

    def _scales(self) -> None:
        """A granule never lies in two blocks, in two groups or in two runs of `promoted_columns`."""
        self.scales: dict[Argument, ScaleTile] = {}
        self.scale_stride = 0
        if not self.signature.has_block_scales:
            return
        extents = self.warp_rows, math.gcd(self.warp_columns, self.promoted_columns)
        for side, rows in enumerate((self.tile_rows, self.tile_columns)):
            for scales in filter(None, (operand.scales for operand in self.signature.products[0][side])):
                granule = math.gcd(scales.axes[0].block, extents[side])
                self.scales[scales] = ScaleTile(side, rows, granule, self.scale_stride)
                self.scale_stride += self.scales[scales].bytes

    @property
    def promoted_columns(self) -> int:
        """The accumulator columns that are promoted to fp32 at once, under FP8."""
        return self.warp_columns

    def first_row(self, warp: Any) -> Any:
        """A warp's first row within its group's rows."""
        return warp % self.group_warps * self.macro_share

    def strip_row(self, strip: Any) -> Any:
        """A strip's first row, counted from the warp's first row."""
        each = self.macro_share // WARP_ROWS
        return strip // each * self.macro_m + strip % each * WARP_ROWS

    def warp_at(self, row: Any) -> Any:
        """The index along M of the warp that starts at this row."""
        within = row % self.macro_m // self.macro_share if self.group_warps > 1 else 0
        return row // self.warp_rows * self.group_warps + within

    def cluster_tiles(self, m: Any, n: Any) -> tuple[Any, Any]:
        """The rows and columns of the grid of tiles, where a tile is what one cluster computes at a time."""
        return ceil_div(m, self.cluster_extents[0]), ceil_div(n, self.cluster_extents[1])

    @property
    def cluster_extents(self) -> tuple[int, int]:
        return self.tile_rows * self.cluster_m, self.tile_columns * self.cluster_n

    @property
    def narrow_copies(self) -> int:
        """Counts the operands that cp.async copies in lines of less than 128 bytes, which have bank conflicts."""
        copied = [side for side in (0, 1) if not self.uses_tma or side == self.signature.gathered_side]
        return sum(tiles[side].swizzle < 128 for tiles in self.tiles for side in copied)

    @property
    def gathered_tile(self) -> OperandTile | None:
        side = self.signature.gathered_side
        return None if side is None else (self.a, self.b)[side]

    @property
    def gather_warps(self) -> int:
        """The producer's warps that gather an operand. FP8's scales need two others."""
        if self.signature.gathered_side is None:
            return 0
        return min(2, self.spare_warps - 2 * self.signature.has_block_scales)

    @property
    def consumer_lag(self) -> int:
        """The tiles by which a warp may be behind the one that frees a stage."""
        return 2 if self.pingpong else 0

    @property
    def resident_clusters(self) -> int:
        return self.target.resident_clusters(self.cluster)


def widest_swizzle(operand: Access, tile_k: int, rows: int) -> int:
    """The widest swizzle that the operand's contiguous extent fills."""
    return max(32, math.gcd((tile_k if operand.inner else rows) * operand.dtype.itemsize, 128))


def macro_depth(signature: Signature) -> int:
    """The K in a macro's name, which counts values."""
    return macro_k(signature.dtype) * (2 if signature.is_nvfp4 else 1)
