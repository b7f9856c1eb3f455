"""A full set of params, checked against the hardware's rules, with the geometry that follows from it."""

import copy
import math
from collections.abc import Mapping
from typing import Any

from matweld.codegen.expr import ceil_div, round_up
from matweld.codegen.instructions.wgmma import MACRO_M, macro_k
from matweld.codegen.ir import SharedBuffer
from matweld.codegen.target import Target
from matweld.fusion.dtypes import SCALE_BLOCK
from matweld.fusion.errors import ScheduleError
from matweld.scheduler.params import MatmulParams, macro_named, macro_width
from matweld.scheduler.problem import PREFETCHED_VECTORS, Access, Signature
from matweld.scheduler.tiles import MAX_BOX, OperandTile, ScaleTile, StagedSlab

WARPGROUP = 128
MAX_WARPGROUPS = 4
MAX_CLUSTER = 8
MAX_STAGES = 32
MAX_MACROS = 128  # wgmma instructions in one step of one warpgroup, all unrolled
SM_REGISTERS = 65536
WORKING_REGISTERS = 32  # the least that a thread needs beside its accumulators
SCALE_LOADER_REGISTERS = 56  # what a producer that loads scales keeps, if the consumers can spare it


class BrokenRule(ScheduleError):
    """`progress` counts the rules that held, so a search can report the candidate that came nearest."""

    def __init__(self, message: str, progress: int = 0) -> None:
        super().__init__(message)
        self.progress = progress


class Plan:
    STORE_RULES = 6  # rules from this one on depend on how the outputs are stored

    def __init__(self, signature: Signature, choices: Mapping[str, Any], target: Target) -> None:
        """`choices` has a value for every field of MatmulParams. None for `stages` means as many as fit."""
        self.signature, self.target, self.choices = signature, target, dict(choices)
        self.macro_n = macro_width(choices["mma_macro"])
        self.tile_m, self.tile_n, self.tile_k = choices["cta_tile"]
        self.warp_m, self.warp_n, _ = choices["warp_tile"]
        self.warp_specialized: bool = choices["warp_specialized"]
        self.pingpong: bool = choices["pingpong"]
        self.persistent: bool = choices["persistent"]
        self.split_k: int = choices["split_k"]
        self._set_order(choices["cluster"], choices["tile_group"])
        self.dependent_launch: bool = choices["dependent_launch"]
        self.smem_epilogue: bool = choices["smem_epilogue"]
        self.evict_outputs: bool = choices["evict_outputs"]
        self.evict_weights: bool = choices["evict_weights"]
        self.matrices = {"x4": 4, "x2": 2, False: 0}[choices["stmatrix"]]
        self.epilogue_swizzle: int = choices["epilogue_swizzle"]
        parts = (
            self._modes,
            self._tiling,
            self._outputs,
            self._warpgroups,
            self._registers,
            self._operands,
            self._store,
            self._memory,
        )
        for progress, part in enumerate(parts):
            try:
                part()
            except BrokenRule as broken:
                broken.progress = progress
                raise

    @property
    def params(self) -> MatmulParams:
        return MatmulParams(**self.choices)

    def reordered(self, cluster: tuple[int, int], tile_group: int) -> "Plan":
        """The same plan under another legal cluster and tile order, on which no other rule depends."""
        plan = copy.copy(self)
        plan.choices = self.choices | {"cluster": cluster, "tile_group": tile_group}
        plan._set_order(cluster, tile_group)
        return plan

    def _set_order(self, cluster: tuple[int, int], tile_group: int) -> None:
        self.cluster_m, self.cluster_n = cluster
        self.sharers, self.tile_group = math.prod(cluster), tile_group  # CTAs that load the same part of K
        self.cluster = self.sharers * self.split_k

    def _modes(self) -> None:
        self.macro_k = macro_k(self.signature.dtype)
        if self.choices["mma_macro"] != (fitting := macro_named(self.macro_n, self.macro_k)):
            raise BrokenRule(
                f"a macro on {self.signature.dtype.name} operands takes {self.macro_k} of K, and mma_macro is"
                f" {self.choices['mma_macro']}; use {fitting}"
            )
        if self.cluster > MAX_CLUSTER:
            raise BrokenRule(
                f"a cluster holds at most {MAX_CLUSTER} CTAs, and cluster={self.choices['cluster']} with"
                f" split_k={self.split_k} has {self.cluster}; try cluster=(2, 1) or split_k=2"
            )
        if self.split_k > 1 and (self.persistent or self.pingpong):
            name = "persistent" if self.persistent else "pingpong"
            raise BrokenRule(f"with split_k={self.split_k} a cluster computes one tile, so {name} must be False")
        if self.signature.scale_slots and not self.warp_specialized:
            raise BrokenRule("the producer's warps load the scales of blocks, so warp_specialized must be True")
        if self.pingpong and not self.warp_specialized:
            raise BrokenRule("pingpong needs a producer warp, but warp_specialized is False; set it to True")

    def _tiling(self) -> None:
        cta, warp = self.choices["cta_tile"], self.choices["warp_tile"]
        macro = MACRO_M, self.macro_n, self.macro_k
        for name, tile, unit, unit_name in (
            ("cta_tile", cta, macro, self.choices["mma_macro"]),
            ("warp_tile", warp, macro, self.choices["mma_macro"]),
            ("cta_tile", cta, warp, f"warp_tile {warp}"),
        ):
            if any(size % step for size, step in zip(tile, unit, strict=True)):
                nearest = tuple(map(round_up, tile, unit))
                raise BrokenRule(f"{name} must be a multiple of {unit_name}, and {tile} is not; try {nearest}")
        if warp[2] != self.tile_k:
            raise BrokenRule(f"warpgroups do not divide K, so warp_tile's k must be {self.tile_k}, not {warp[2]}")
        if self.tile_k > MAX_BOX:
            raise BrokenRule(f"cta_tile's k is at most {MAX_BOX}, not {self.tile_k}; try 64")
        if self.signature.promotes and self.tile_k != SCALE_BLOCK:
            raise BrokenRule(
                f"an FP8 step sums one block of K, so cta_tile's k must be {SCALE_BLOCK}, not {self.tile_k}"
            )
        self.macros_m, self.macros_n = self.warp_m // MACRO_M, self.warp_n // self.macro_n
        self.k_steps = self.tile_k // self.macro_k
        macros = self.macros_m * self.macros_n * self.k_steps
        if macros > MAX_MACROS:
            raise BrokenRule(
                f"a warpgroup issues at most {MAX_MACROS} macros a stage, and warp_tile {warp} takes {macros};"
                " use a wider mma_macro or a smaller tile"
            )

    def _outputs(self) -> None:
        """The rows and columns of the output that a tile covers. Its features are those that come from the weights."""
        signature = self.signature
        a_parts, b_parts = signature.a_parts, signature.b_parts
        axis, size, unit = ("m", self.warp_m, MACRO_M) if signature.swapped else ("n", self.warp_n, 8)
        if size % (unit * signature.weights):
            raise BrokenRule(
                f"a dual GEMM takes half of warp_tile's {axis} from each weight, so {2 * unit} must divide it, and not"
                f" {size}"
            )
        self.tile_rows, self.warp_rows = self.tile_m // a_parts, self.warp_m // a_parts
        self.tile_columns, self.warp_columns = self.tile_n // b_parts, self.warp_n // b_parts
        self.output_macros, block = self.macros_m // a_parts, SCALE_BLOCK * signature.weights
        if signature.quantized and size % block:
            raise BrokenRule(
                f"a warpgroup quantises whole blocks, so {block} must divide warp_tile's {axis}, and not {size}"
            )
        sums_rows = any(op.name == "add" and along != signature.swapped for op, along in signature.reductions)
        if signature.batch_invariant and sums_rows and size != block:
            raise BrokenRule(
                f"batch_invariant fixes the order of a row's sum, so warp_tile's {axis} must be {block}, not {size}"
            )
        self.meets_in_warpgroup = signature.swapped and bool(signature.quantized)  # a block's rows are in four warps

    def _warpgroups(self) -> None:
        self.groups_m, self.groups_n = self.tile_m // self.warp_m, self.tile_n // self.warp_n
        self.groups_per_tile = self.groups_m * self.groups_n
        cta = self.choices["cta_tile"]
        if self.pingpong and self.groups_per_tile > 1:
            raise BrokenRule(
                f"in pingpong each warpgroup owns a whole tile, so warp_tile must equal cta_tile {cta},"
                f" not {self.choices['warp_tile']}"
            )
        if self.groups_per_tile > MAX_WARPGROUPS:
            raise BrokenRule(
                f"a CTA has at most {MAX_WARPGROUPS} MMA warpgroups, and cta_tile {cta} takes {self.groups_per_tile};"
                " use a larger warp_tile"
            )
        self.groups = 2 if self.pingpong else self.groups_per_tile
        self.threads = WARPGROUP * (self.groups + self.warp_specialized)

    def _registers(self) -> None:
        self.accumulators = self.macros_m * self.warp_n // 2
        self.held = self.accumulators + self.macro_n // 2 * self.signature.promotes  # with one macro's partial sums
        self.launch_registers = min(255, SM_REGISTERS // self.threads // 8 * 8)
        self.producer_registers, self.registers = 0, self.launch_registers
        if self.warp_specialized and self.groups > 1 and self.held + 96 > self.launch_registers:
            # The producer hands its registers over. 40 spares it spills, but 192 accumulators then spill.
            self.producer_registers = 32 if self.groups > 2 else 24 if self.accumulators > 160 else 40
            pool = self.launch_registers * (self.groups + 1)
            enough = self.held + 40 + self.macro_n // 4 * self.signature.swapped  # with each column's scale
            if self.signature.scale_slots and pool - self.groups * enough >= SCALE_LOADER_REGISTERS:
                self.producer_registers = SCALE_LOADER_REGISTERS
            self.registers = (pool - self.producer_registers) // self.groups // 8 * 8
        if self.held + WORKING_REGISTERS > self.registers:
            raise BrokenRule(
                f"warp_tile {self.choices['warp_tile']} takes {self.held} accumulator registers a thread, and"
                f" a CTA of {self.threads} threads has room for {self.registers - WORKING_REGISTERS};"
                " use a smaller tile"
            )
        # ptxas fits each instruction into the count at launch, whatever setmaxnreg grants later.
        widest = (self.launch_registers - WORKING_REGISTERS) * 2
        if self.macro_n > widest:
            raise BrokenRule(
                f"mma_macro {self.choices['mma_macro']} needs more than the {self.launch_registers} registers that"
                f" {self.threads} threads start with; use {macro_named(widest, self.macro_k)} or narrower, or fewer"
                " warpgroups"
            )
        self.clears_accumulators = self.accumulators + (96 if self.signature.is_bare else 160) > self.registers
        reads = self.signature.read_slots
        self.prefetched = [slot for slot in reads if self.signature.slots[slot].kind != "whole"][:PREFETCHED_VECTORS]

    def _operands(self) -> None:
        """`operand_swizzle` is for the last product, which is the longest."""
        signature = self.signature
        products, parts = signature.products, signature.b_parts
        a_runs = 2 * self.groups_m if signature.a_parts > 1 else 1
        b_runs = 2 * self.groups_n if parts > 1 else 1
        self.tiles = []
        for number, (a, b, *_) in enumerate(products, start=1):
            usual = widest_swizzles(a, b, self.tile_k, self.macro_n)
            a_swizzle, b_swizzle = self.choices["operand_swizzle"] if number == len(products) else usual
            self.a = OperandTile(self.tile_m, self.tile_k, MACRO_M, a.inner == 1, a_swizzle, a.dtype.itemsize, a_runs)
            self.b = OperandTile(
                self.tile_n, self.tile_k, self.macro_n, b.inner == 1, b_swizzle, b.dtype.itemsize, b_runs
            )
            self.tiles.append((self.a, self.b))
        for name, tile in (("A", self.a), ("B", self.b)):
            if tile.k_major and self.tile_k % tile.line:
                size = tile.itemsize * self.tile_k
                raise BrokenRule(
                    f"{name} is K-major, so its operand_swizzle must divide the {size} bytes of a stage's K,"
                    f" and {tile.swizzle} does not; try {math.gcd(size, 128)}"
                )
        if not self.a.k_major and MACRO_M % self.a.line:
            raise BrokenRule(f"A is M-major, so its operand_swizzle is at most {MACRO_M * self.a.itemsize} bytes")
        if parts > 1 and not self.b.k_major and math.gcd(self.warp_columns, self.macro_n) % self.b.line:
            raise BrokenRule(
                f"the weights of this dual GEMM are N-major, so the {self.b.line} elements of their operand_swizzle"
                f" must divide half of warp_tile's n, {self.warp_columns}, and the macro's N, {self.macro_n}"
            )
        self.a_stride, self.b_stride = (
            round_up(max(tile.bytes for tile in tiles), 8 * max(tile.swizzle for tile in tiles))
            for tiles in zip(*self.tiles, strict=True)
        )
        self._scales()
        self.stage_bytes = self.a_stride + self.b_stride + self.scale_stride

    def _scales(self) -> None:
        """A granule never lies in two blocks, in two warpgroups or in two macros."""
        signature = self.signature
        self.scales: dict[int, ScaleTile] = {}  # by the operand's slot
        self.scale_stride = 0
        extents = self.warp_rows, math.gcd(self.warp_columns, self.macro_n)
        for side, rows in enumerate((self.tile_rows, self.tile_columns)):
            granule = math.gcd(signature.scaled_rows(side), extents[side])
            for slot in signature.sides(0)[side]:
                if slot in signature.scale_slots:
                    self.scales[slot] = ScaleTile(side, rows, granule, self.scale_stride)
                    self.scale_stride += self.scales[slot].bytes

    def _store(self) -> None:
        """Decides which tensors pass through shared memory, and how many columns the epilogue takes at a time."""
        signature, slots = self.signature, self.signature.slots
        self.staged_inputs: list[int] = []
        self.staged_outputs: list[int] = []
        if self.smem_epilogue:
            self.staged_outputs = [slot for slot in signature.write_slots if can_stage(slots[slot], self.matrices > 0)]
            if self.choices["smem_inputs"]:
                reads = (slot for slot in signature.read_slots if slots[slot].tma)
                self.staged_inputs = [slot for slot in reads if can_stage(slots[slot], self.matrices > 0)]
                if not self.staged_inputs:
                    raise BrokenRule("smem_inputs needs a 16-byte aligned [M, N] input that can be staged; use False")
            self._check_staging()
        else:
            for name in ("stmatrix", "epilogue_swizzle", "smem_inputs"):
                if self.choices[name]:
                    raise BrokenRule(
                        f"{name}={self.choices[name]!r} needs smem_epilogue, which is False; leave one out"
                    )
        sizes = {slot: slots[slot].dtype.itemsize for slot in self.staged_inputs + self.staged_outputs}
        self.slab_columns = columns = self._slab_columns(min(sizes.values(), default=0))
        self.slabs = self.output_macros * self.warp_columns // columns
        self.staged = {
            slot: StagedSlab(columns, size, self.epilogue_swizzle)
            if slots[slot].inner
            else StagedSlab(columns, 2, 32, True)
            for slot, size in sizes.items()
        }
        self.copied = [slot for slot in self.staged_outputs if not slots[slot].tma]
        tensors = *signature.read_slots, *signature.write_slots
        self.direct = [slot for slot in tensors if slot not in self.staged and slot not in self.prefetched]
        # An output that TMA stores overwrites a staged input of its own shape in place.
        self.in_place: dict[int, int] = {}
        for slot in self.staged_outputs:
            free = (i for i in self.staged_inputs if i not in self.in_place.values())
            found = next((i for i in free if self.staged[i] == self.staged[slot]), None)
            if found is not None and slot not in self.copied:
                self.in_place[slot] = found

    def _check_staging(self) -> None:
        staged = [self.signature.slots[slot] for slot in self.staged_outputs or self.staged_inputs]
        if not self.signature.writes and not staged:
            raise BrokenRule("only reductions and FP8 leave this kernel, so nothing is staged; use smem_epilogue=False")
        if not staged:
            raise BrokenRule(
                "no output can be staged: it must be row-major and no Bool, or 16-bit and column-major with stmatrix"
                " and a pitch that is a multiple of 16 bytes; use smem_epilogue=False"
            )
        if self.matrices and all(access.dtype.itemsize != 2 for access in staged):
            raise BrokenRule("stmatrix moves 16-bit elements, and every output is Float; use stmatrix=False")
        if self.matrices == 4 and self.macro_n % 16:
            raise BrokenRule(f"stmatrix x4 needs a macro whose N is a multiple of 16, not {self.macro_n}; use 'x2'")
        if self.matrices == 4 and self.warp_columns % 16:
            raise BrokenRule(f"stmatrix x4 needs 16 to divide a warp tile's {self.warp_columns} outputs; use 'x2'")

    def _slab_columns(self, itemsize: int) -> int:
        width = self.warp_columns
        if not self.smem_epilogue:
            return math.gcd(width, 32)
        if self.epilogue_swizzle:
            if width * itemsize % self.epilogue_swizzle:
                widest = math.gcd(width * itemsize, 128)
                raise BrokenRule(
                    f"epilogue_swizzle must divide the {width * itemsize} bytes of a warp tile's row, and"
                    f" {self.epilogue_swizzle} does not; try {widest if widest > 16 else 0}"
                )
            return self.epilogue_swizzle // itemsize
        if width % 16 == 0:
            return math.gcd(width, 64)
        # A pitch of an odd number of 16-byte units spreads 8 rows over all banks with no swizzle.
        odd = [columns for columns in range(24, MAX_BOX, 16) if width % columns == 0]
        return min(odd, key=lambda columns: abs(columns - 48), default=8)

    def _memory(self) -> None:
        """Stages come first. Each output then gets as many staging slabs a warp as still fit."""
        warps = 4 * self.groups
        whole = sum(round_up(warps * self.slabs * self.staged[slot].bytes, 1024) for slot in self.staged_inputs)
        self.rotating = [slot for slot in self.staged_outputs if slot not in self.in_place]
        layer = sum(round_up(warps * self.staged[slot].bytes, 1024) for slot in self.rotating)
        whole += sum(self._exchanges.values())
        room = self.target.smem_bytes - whole - 1024  # the barriers, and padding up to B's end
        if self.choices["stages"] is None:
            most = (room - layer * min(2, self.slabs)) // self.stage_bytes
            self.choices["stages"] = max(2, min(most, 8))
        self.stages: int = self.choices["stages"]
        if not 2 <= self.stages <= MAX_STAGES:
            raise BrokenRule(f"stages must be from 2 to {MAX_STAGES}, not {self.stages}")
        spare = room - round_up(self.stages * self.stage_bytes, 1024)
        if spare < layer:
            fit = (room - layer) // 1024 * 1024 // self.stage_bytes
            raise BrokenRule(
                f"{self.stages} stages of {self.stage_bytes} bytes and {whole + layer} bytes of staging exceed the"
                f" {self.target.smem_bytes} bytes of shared memory on {self.target.arch};"
                f" use {f'stages={fit}' if fit >= 2 else 'a smaller cta_tile'}"
            )
        self.depth = min(self.slabs, spare // layer) if layer else self.slabs
        self.other_bytes = whole + layer * self.depth + 16 * self.stages + 8 * (warps + self.summing_warps)

    @property
    def summing_warps(self) -> int:
        """The most warps of one CTA that add up split K. Each CTA in turn takes a warp, or a whole warpgroup."""
        together = 4 if self.meets_in_warpgroup else 1
        return together * ceil_div(4 * self.groups // together, self.split_k)

    @property
    def _exchanges(self) -> dict[str, int]:
        """The bytes through which CTAs pass their sums, and warps the largest magnitudes of their blocks."""
        sizes = {"sums": self.summing_warps * (self.split_k - 1) * 32 * self.accumulators * 4}
        for slot in self.signature.quantized_slots if self.meets_in_warpgroup else ():
            blocks = self.warp_rows // SCALE_BLOCK * self.warp_columns
            sizes[f"{self.signature.names[slot]}_largest"] = 4 * self.groups * blocks * 4
        return {name: round_up(size, 128) for name, size in sizes.items() if size}

    def vector_registers(self, slot: int) -> int:
        """What a prefetched row, spread over the warp, or column takes."""
        width = self.tile_k if slot in self.signature.vector_slots else self.warp_columns
        return ceil_div(width, 32) if self.signature.slots[slot].kind == "row" else 2 * self.output_macros

    def totals(self, slot: int) -> int:
        """The registers in which a thread keeps a reduction."""
        if self.signature.reductions[slot - self.signature.partial_slots.start].axis:
            return 2 * self.output_macros
        return self.warp_columns // self.slab_columns * ceil_div(self.slab_columns, 32)

    def parts(self, axis: int, size: int) -> int:
        """How many warps leave a partial result when they reduce along M or N, of this size."""
        return ceil_div(size, self.warp_columns) if axis else 4 * ceil_div(size, self.warp_rows)

    def buffers(self) -> dict[str, SharedBuffer]:
        warps, names = 4 * self.groups, self.signature.names
        wanted = [("a_ring", self.stages * self.a_stride, 1024), ("b_ring", self.stages * self.b_stride, 1024)]
        for slot in self.staged_inputs + self.rotating:
            slabs = self.depth if slot in self.rotating else self.slabs
            wanted.append((f"{names[slot]}_staging", warps * slabs * self.staged[slot].bytes, 1024))
        wanted += [("scale_ring", self.stages * self.scale_stride, 16)] * bool(self.scales)
        wanted += [(name, size, 16) for name, size in self._exchanges.items()]
        wanted += [("full", 8 * self.stages, 8), ("empty", 8 * self.stages, 8)]
        wanted += [("inputs_loaded", 8 * warps, 8)] * bool(self.staged_inputs)
        wanted += [("summed", 8 * self.summing_warps, 8)] * (self.split_k > 1)
        buffers, end = {}, 0
        for name, size, alignment in wanted:
            buffers[name] = SharedBuffer(name, round_up(end, alignment), size)
            end = buffers[name].offset + size
        return buffers

    def cluster_tiles(self, m: Any, n: Any) -> tuple[Any, Any]:
        """Rows and columns in the grid of what one cluster computes at a time."""
        return ceil_div(m, self.tile_rows * self.cluster_m), ceil_div(n, self.tile_columns * self.cluster_n)

    @property
    def resident_clusters(self) -> int:
        return self.target.resident_clusters(self.cluster)


def can_stage(access: Access, stmatrix: bool) -> bool:
    """A column-major slab needs stmatrix or ldmatrix to turn it, and TMA to move it."""
    if access.inner == 0:
        return access.tma and access.dtype.itemsize == 2 and stmatrix
    return access.inner == 1 and access.dtype.itemsize > 1


def widest_swizzles(a: Access, b: Access, tile_k: int, b_rows: int) -> tuple[int, ...]:
    """Those that each operand's contiguous extent fills."""
    extents = ((tile_k if x.inner else rows) * x.dtype.itemsize for x, rows in ((a, MACRO_M), (b, b_rows)))
    return tuple(max(32, math.gcd(extent, 128)) for extent in extents)
