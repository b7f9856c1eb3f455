"""A full set of params, checked against the hardware's rules, with the geometry that follows from it.

To the main loop's plan this adds the way of each tensor through the epilogue, and what room that leaves the pipeline.
"""

import math
from collections.abc import Mapping
from typing import Any, Self

from matweld.codegen.expr import ceil_div, round_up
from matweld.codegen.ir import SharedBuffer, shared_bytes
from matweld.codegen.target import Target
from matweld.scheduler.arguments import PER_SLAB, PER_WARP, Access, Argument, IndexAxis
from matweld.scheduler.legality import BrokenRule
from matweld.scheduler.mainloop.tile_queue import TileQueue
from matweld.scheduler.memory.tiles import MAX_BOX, MBARRIER_BYTES, Reservation, StagedSlab, mbarriers
from matweld.scheduler.plan import joined
from matweld.scheduler.plan.inputs import input_cells
from matweld.scheduler.plan.mainloop import MainLoopPlan
from matweld.scheduler.problem import Signature

MAX_STAGES = 32


class Plan(MainLoopPlan):
    """What the families share. A launch of several GEMMs has a plan for each of its `parts` too."""

    is_part = False
    bytes_of_others = 0  # of shared memory, which the other parts of its launch reserve

    def __init__(self, signature: Signature, choices: Mapping[str, Any], target: Target) -> None:
        super().__init__(signature, choices, target)
        self.smem_epilogue: bool = choices["smem_epilogue"]
        self.evict_outputs: bool = choices["evict_outputs"]
        self.stmatrix_count = {"x4": 4, "x2": 2, False: 0}[choices["stmatrix"]]
        self.epilogue_swizzle: int = choices["epilogue_swizzle"]
        self.slab_unit = math.lcm(*(visitor.slab_unit for visitor in signature.visitors))
        self.parts: list[Plan] = []
        self._apply_rules(*([self._join] if signature.parts else [self._store, self._memory]), depends_on_store=True)

    def _join(self) -> None:
        """For what a report says of the staging, the part that stages most stands for the launch."""
        self.parts = joined.plan_parts(self)
        heaviest = max(self.parts, key=lambda part: (len(part.staged), part.signature.epilogue_issue_slots))
        vars(self).update(vars(heaviest) | vars(self))
        self.choices["stages"] = self.stages
        self.epilogue_bytes = self.warps * joined.warp_staging_bytes(self) + sum(x.size for x in self._requests())
        if (excess := shared_bytes(self.buffers()) - self.target.smem_bytes) > 0:
            raise BrokenRule(f"the parts need {excess} bytes more than shared memory has; use fewer stages", excess)

    def reordered(self, cluster: tuple[int, int], tile_group: int) -> Self:
        plan = super().reordered(cluster, tile_group)
        plan.parts = [part.reordered(cluster, tile_group) for part in self.parts]
        return plan

    def resize(self, stages: int | None, bytes_of_others: int) -> None:
        self.choices["stages"], self.bytes_of_others = stages, bytes_of_others
        self._memory()

    def stageable(self, signature: Signature) -> tuple[list[Argument], list[Argument]]:
        """The outputs and the inputs that these params would stage."""
        return stageable(signature, self.stmatrix_count > 0, self.choices["smem_inputs"])

    def _store(self) -> None:
        """Decides which tensors pass through shared memory, and how many columns the epilogue takes at a time."""
        inputs, outputs = self.signature.having("input"), self.signature.having("output")
        self.staged_inputs: list[Argument] = []
        self.staged_outputs: list[Argument] = []
        if self.smem_epilogue:
            self.staged_outputs, self.staged_inputs = self.stageable(self.signature)
            if self.choices["smem_inputs"] and not self.staged_inputs:
                raise BrokenRule("smem_inputs needs a 16-byte aligned [M, N] input that can be staged; use False")
            self._check_staging()
        else:
            for name in ("stmatrix", "epilogue_swizzle", "smem_inputs"):
                if value := self.choices[name]:
                    raise BrokenRule(f"{name}={value!r} needs smem_epilogue, which is False; leave one out")
        staged = self.staged_inputs + self.staged_outputs
        self.slab_columns = columns = self._slab_columns(min((x.dtype.itemsize for x in staged), default=0))
        if columns % self.slab_unit:
            raise BrokenRule(
                f"the epilogue needs {self.slab_unit} columns at a time, and a staged slab has {columns}; use a wider"
                " epilogue_swizzle, or smem_epilogue=False"
            )
        self.slabs = self.strips * self.warp_columns // columns
        self.staged = {
            x: StagedSlab(columns, x.dtype.itemsize, self.epilogue_swizzle)
            if x.access.inner
            else StagedSlab(columns, 2, 32, transposed=True)
            for x in staged
        }
        self.pipelined_inputs: list[Argument] = []  # these are staged too, but have no buffers
        if self.choices["pipelined_inputs"]:
            if not self.staged_inputs:
                raise BrokenRule(
                    "pipelined_inputs needs smem_inputs, and an [M, N] input that can be staged; use False"
                )
            self.pipelined_inputs, self.staged_inputs = self.staged_inputs, []
            self.input_cells = input_cells(self)
        self.copied = [x for x in self.staged_outputs if not (x.access.tma and self.uses_tma)]  # out, by the warps
        self.direct = [x for x in inputs + outputs if x not in self.staged]
        # An output that TMA stores overwrites a staged input of its own shape in place.
        self.in_place: dict[Argument, Argument] = {}
        for output in self.staged_outputs:
            free = (x for x in self.staged_inputs if x not in self.in_place.values())
            found = next((x for x in free if self.staged[x] == self.staged[output]), None)
            if found is not None and output not in self.copied:
                self.in_place[output] = found
        for visitor in self.signature.visitors:
            visitor.check_staging(self)

    @property
    def span_columns(self) -> int:
        """The fewest slabs' columns that hold whole heads."""
        return math.lcm(self.slab_columns, self.signature.epilogue.head or 1)

    def _check_staging(self) -> None:
        staged = [x.access for x in self.staged_outputs or self.staged_inputs]
        if not self.signature.having("output") and not staged:
            raise BrokenRule("only reductions and block ops leave this kernel, so use smem_epilogue=False")
        if not staged:
            raise BrokenRule(
                "no output can be staged: it must be row-major and no Bool, or 16-bit and column-major with stmatrix"
                " and a pitch that is a multiple of 16 bytes; use smem_epilogue=False"
            )
        if self.stmatrix_count and all(access.dtype.itemsize != 2 for access in staged):
            raise BrokenRule("stmatrix moves 16-bit elements, and every output is Float; use stmatrix=False")
        if self.stmatrix_count == 4 and self.warp_columns % 16:
            raise BrokenRule(f"stmatrix x4 needs 16 to divide a warp tile's {self.warp_columns} outputs; use 'x2'")

    def _slab_columns(self, itemsize: int) -> int:
        width = self.warp_columns
        if not self.smem_epilogue:
            return math.gcd(width, math.lcm(32, self.slab_unit))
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
        warps = self.warps
        whole = sum(round_up(warps * self.slabs * self.staged[x].bytes, 1024) for x in self.staged_inputs)
        self.buffered_outputs = [x for x in self.staged_outputs if x not in self.in_place]
        layer = sum(round_up(warps * self.staged[x].bytes, 1024) for x in self.buffered_outputs)
        whole += sum(x.size for x in self._requests() if x.alignment > MBARRIER_BYTES) + self.bytes_of_others
        room = self.target.smem_bytes - whole - 1024  # the barriers, and padding up to B's end
        if self.choices["stages"] is None:
            most = (room - layer * min(1 if self.pipelined_inputs else 2, self.slabs)) // self.stage_bytes
            self.choices["stages"] = max(2, min(most, self._useful_stages()))
        self.stages: int = self.choices["stages"]
        if not 2 <= self.stages <= MAX_STAGES:
            raise BrokenRule(f"stages must be from 2 to {MAX_STAGES}, not {self.stages}")
        spare = room - round_up(self.stages * self.stage_bytes, 1024)
        if spare < layer:
            fit = (room - layer) // 1024 * 1024 // self.stage_bytes
            raise BrokenRule(
                f"{self.stages} stages of {self.stage_bytes} bytes and {whole + layer} bytes of staging exceed the"
                f" {self.target.smem_bytes} bytes of shared memory on {self.target.arch};"
                f" use {f'stages={fit}' if fit >= 2 else 'a smaller cta_tile'}",
                excess_bytes=layer - spare,
            )
        self._queue = TileQueue.shared_memory(self) if self.has_tile_queue else []
        self.staging_depth = min(self.slabs, spare // layer) if layer else self.slabs
        self.epilogue_bytes = whole + layer * self.staging_depth

    def _useful_stages(self) -> int:
        return 8

    def _requests(self) -> list[Reservation]:
        """What the tile scheduler and the visitors ask for."""
        of_epilogues = joined.own_reservations(self.parts) if self.parts else self.visitors_memory()
        return [*self.tile_scheduler.shared_memory(self), *of_epilogues]

    def visitors_memory(self) -> list[Reservation]:
        return [x for visitor in self.signature.visitors for x in visitor.shared_memory(self)]

    def staging_buffers(self) -> list[Reservation]:
        """Each has an equal share for every warp."""
        if self.parts:
            size = self.warps * joined.warp_staging_bytes(self)
            return [Reservation("staging", size, "each warp's slabs, of whichever part its tile is in", 1024)]
        wanted = []
        for x in self.staged_inputs + self.buffered_outputs:
            slabs = self.warps * (self.staging_depth if x in self.buffered_outputs else self.slabs)
            purpose = "each warp's slabs of the epilogue"
            wanted.append(Reservation(f"{x.name}_staging", slabs * self.staged[x].bytes, purpose, 1024))
        return wanted

    def overlay(self, part: "Plan") -> dict[str, tuple[int, int]]:
        """For each staging buffer of a part: where it starts in the launch's, and the gap between two warps' shares."""
        return joined.overlay(self, part)

    def input_barriers(self) -> list[Reservation]:
        if self.parts or not self.staged_inputs:
            return []
        return [mbarriers("inputs_loaded", self.warps, "an mbarrier for each warp: its inputs have landed")]

    def _reservations(self) -> list[Reservation]:
        stages = self.stages
        wanted = [
            Reservation("a_stages", stages * self.a_stride, alignment=1024),
            Reservation("b_stages", stages * self.b_stride, alignment=1024),
            Reservation("scale_stages", stages * self.scale_stride, alignment=128),
            *self.staging_buffers(),
        ]
        if self.uses_tma:
            wanted.append(mbarriers("full", stages, "an mbarrier for each stage: its loads have landed"))
            wanted.append(mbarriers("empty", stages, "and another: its consumers are done"))
        return wanted + self.input_barriers() + self._queue + self._requests()

    def buffers(self) -> tuple[SharedBuffer, ...]:
        """Lays out shared memory, from the widest alignment to the narrowest."""
        buffers, end = [], 0
        for name, size, purpose, alignment in sorted(self._reservations(), key=lambda x: -x.alignment):
            if size:
                buffers.append(SharedBuffer(name, round_up(end, alignment), size, purpose))
                end = buffers[-1].offset + size
        return tuple(buffers)

    def extent(self, axis: IndexAxis, size: int) -> int:
        """The length of an argument's axis, if what it indexes has this size."""
        if axis.block != PER_WARP:
            return ceil_div(size, self.slab_columns if axis.block == PER_SLAB else axis.block)
        if axis.of == "N":
            return ceil_div(size, self.warp_columns)
        return self.group_warps * ceil_div(size, self.warp_rows)

    def may_spill(self) -> bool:
        """Whether it is short of registers, by margins that were read off ptxas's logs."""
        return any(part._may_spill() for part in self.parts or [self])

    def _may_spill(self) -> bool:
        raise NotImplementedError


def stageable(signature: Signature, stmatrix: bool, smem_inputs: bool) -> tuple[list[Argument], list[Argument]]:
    """The outputs and the inputs that can pass through shared memory."""
    outputs = [x for x in signature.having("output") if _can_stage(x.access, stmatrix)]
    inputs = [x for x in signature.having("input") if smem_inputs and x.access.tma and _can_stage(x.access, stmatrix)]
    return outputs, inputs


def _can_stage(access: Access, stmatrix: bool) -> bool:
    """A column-major slab needs stmatrix or ldmatrix to transpose it, and TMA to move it."""
    if access.inner == 0:
        return access.tma and access.dtype.itemsize == 2 and stmatrix
    return access.inner == 1 and access.dtype.itemsize > 1
