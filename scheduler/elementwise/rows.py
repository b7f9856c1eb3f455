"""The row pass: one pass over heads or rows that shuffles, sums and scales them, and leaves partial sums of several."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace

import numpy as np

from matweld.codegen.expr import BLOCK, THREAD, Expr, Registers, Var, lift, product
from matweld.codegen.instructions import memory, sync
from matweld.codegen.ir import KernelIR, SharedBuffer
from matweld.codegen.primitives import Maths, as_bits, as_float, minimum, shuffle
from matweld.codegen.target import Target
from matweld.fusion.formula import HeadSum
from matweld.scheduler.arguments import Argument, scalars
from matweld.scheduler.context import ALWAYS
from matweld.scheduler.elementwise.kernels import RUN, ElementwiseBuilder, ElementwiseSignature, RowTensor
from matweld.scheduler.elementwise.row_formula import Columns, HeadValues, RowFormula
from matweld.scheduler.elementwise.row_loads import HeadLoads, own_axes
from matweld.scheduler.elementwise.row_shape import Section
from matweld.scheduler.memory.indices import unravel


@dataclass(frozen=True)
class RowSignature(ElementwiseSignature):
    """Each CTA works on one of the `sections`. The `tensors` are those of all, and `maths` is the first one's."""

    sections: tuple[Section, ...]

    @property
    def arguments(self) -> tuple[Argument, ...]:
        return *self.tensors, *scalars(sum(section.maths.arguments for section in self.sections))

    def build(self, target: Target) -> KernelIR:
        kernel = ElementwiseBuilder(target, not self.batch_invariant)
        code, (tensors, numbers) = kernel.code, kernel.declare(self.arguments)
        builders = []
        for number, section in enumerate(self.sections):
            own = [tensors.pop(0) for _ in section.tensors], [numbers.pop(0) for _ in range(section.maths.arguments)]
            builders.append(_SectionBuilder(kernel, section, *own, f"_of_{number}" if len(self.sections) > 1 else ""))
        size = max(builder.shared_bytes for builder in builders)
        buffers = [SharedBuffer("sums", 0, size)] if size else []
        shared, grid, end = code.shared(*buffers) if buffers else lift(0), lift(0), lift(0)
        for number, builder in enumerate(builders):
            start, grid = end, grid + builder.ctas
            end = code.let("end", start + builder.ctas) if builder is not builders[-1] else start
            is_own = (start < BLOCK + 1 if number else ALWAYS) & (ALWAYS if end is start else end > BLOCK)
            with code.when(is_own):
                builder.write(code.let("block", BLOCK - start), shared)
        summary = ["a row pass", "", *(line for builder in builders for line in builder.summary())]
        ir = kernel.kernel("rows", summary, self.sections[0].team.threads, grid, *buffers)
        return replace(ir, launch=replace(ir.launch, least_resident=min(x.resident for x in self.sections)))


class _SectionBuilder:
    """A thread past the last head or column computes that one again and stores nothing, so warps stay whole."""

    def __init__(
        self, kernel: ElementwiseBuilder, section: Section, tensors: list[RowTensor], numbers: list[Var], suffix: str
    ) -> None:
        self.code, self.section, self.team, self.scalars = kernel.code, section, section.team, numbers
        maths, team = section.maths, section.team
        self.inputs = [x for x in tensors if x.role == "input"]
        self.results = list(zip(tensors[len(self.inputs) :], maths.results, strict=True))
        self.partials = [tensor for tensor, _ in self.results if tensor.role == "partials"]
        self.formula = RowFormula(maths, [i for i, x in enumerate(self.inputs) if x.access.kind == "column"])
        self.sums = {i: term.arg for i, term in enumerate(maths.terms) if isinstance(term, HeadSum)}
        position = tensors[-1].position
        self.width = kernel.size(f"columns{suffix}", position, 1) if section.is_padded else lift(team.columns)
        self.sizes = [kernel.size(f"Z{axis}{suffix}", position, 2 + axis) for axis in range(section.rank)]
        self.part_strides = {tensor: tensor.stride(0, "part") for tensor in self.partials}
        self.teams, self.ctas = section.grid(self.sizes)
        table = np.arange(team.columns).reshape(team.runs, team.lanes, RUN)
        if maths.head:  # a map of columns has none past the head
            last = np.minimum(max(maths.head - RUN, 0) + table % RUN, maths.head - 1)
            table = np.where(table < maths.head, table, last)
        self.runs = list(map(Columns.of, table))
        self.warps = team.lanes // 32  # of a team

    @property
    def shared_bytes(self) -> int:
        """The sums of a team's warps come first, and then there is room to add up the columns of all teams."""
        has_columns = self.team.per_cta > 1 and any(not x.access.batch for x in self.partials)
        return self._sum_bytes + has_columns * self.team.threads * self.team.runs * RUN * 4

    @property
    def _sum_bytes(self) -> int:
        return (self.warps > 1) * len(self.sums) * self.section.rows * self.team.threads // 32 * 4

    def summary(self) -> list[str]:
        results = [f"{x.name} {'+=' if x in self.partials else '='} {{}}" for x, _ in self.results]
        lines = self.section.maths.written(results, (), [x.name for x in self.inputs], [x.name for x in self.scalars])
        team, heads = self.team, self.section.rows
        title = f"Threads per head: {team.lanes}. Columns per thread: {team.runs * RUN}. Heads at a time: {heads}."
        return [title, *(f"  {line}" for line in lines), ""]

    def write(self, block: Expr, shared: Expr) -> None:
        code, section, team, walked = self.code, self.section, self.team, self.section.walked
        self.shared, self.lane = shared, code.let("lane", THREAD % team.lanes)
        teams = [code.let("teams", x) for x in self.teams]
        count = code.let("count", product(teams))
        number = code.let("team", block * team.per_cta + THREAD // team.lanes)
        exists = code.let("exists", number < count) if team.per_cta > 1 else ALWAYS
        outer = unravel(code, code.let("index", minimum(number, count - 1)), teams)
        self.firsts = [code.let("column", (self.lane + run * team.lanes) * RUN) for run in range(team.runs)]
        width = self.width if section.is_padded else None
        loads = HeadLoads(code, section, self.formula, self.inputs, self.runs, self.lane, width)
        self.totals = {x: [code.registers(f"{x.name}_total", "float", RUN) for _ in self.runs] for x in self.partials}
        for total in (total for own in self.totals.values() for total in own):
            code.fill(total, 0.0)
        loads.start(outer, varies=False)

        def place(row: Expr) -> list[Expr]:
            return [row if axis == walked else index for axis, index in enumerate(outer)]

        stride = code.let("stride", teams[walked] * section.rows if section.summed else 1)
        # All the threads of a CTA go round equally often, since they meet in shuffles and barriers.
        with code.loop("step", self.sizes[walked], 0, stride) if section.summed else nullcontext(lift(0)) as step:
            first = code.let("first_row", outer[walked] * section.rows + step)
            loads.declare(varies=True)
            with code.unrolled("u", section.rows) as u:
                loads.load(place(code.let("row", minimum(first + u, self.sizes[walked] - 1))), u, varies=True)
            if section.prefetches:
                with code.unrolled("u", section.rows) as u:
                    later = code.let("later", first + stride + u)
                    with code.when(later < self.sizes[walked]):
                        loads.prefetch(place(later))
            with code.unrolled("u", section.rows) as u:
                values = HeadValues(code, self.formula, self.lane, self.scalars, loads.unpacked(u))
                for stage in range(max(self.formula.stages) + 1):
                    self._sum_over_head([x for x in self.sums if self.formula.stages[x] == stage], values, u)
                    values.reach_stage(stage)
                with code.when(exists & (first + u < self.sizes[walked])):
                    self._store(values, place(code.let("row", first + u)))
            if section.summed and self._sum_bytes:
                code.emit(sync.sync_cta())
        for tensor, totals in self.totals.items():
            if not tensor.access.batch:
                self._add_teams(totals)
            part, is_mine = (outer[walked], exists) if tensor.access.batch else (block, team.lanes > THREAD)
            with code.when(is_mine):
                for run, total in enumerate(totals):
                    self._write(tensor, total, run, outer, self.part_strides[tensor] * part)

    def _sum_over_head(self, sums: Sequence[int], values: HeadValues, u: Expr) -> None:
        """Every lane ends with the same bits, since each pair of lanes adds the same two numbers."""
        if not sums:
            return
        code, totals = self.code, self.code.registers("head_sums", "float", len(sums))
        code.fill(totals, 0.0)
        for columns, first in zip(self.runs, self.firsts, strict=True):
            with code.unrolled("i", RUN) as i:
                for number, term in enumerate(values.of_element([self.sums[x] for x in sums], columns, i)):
                    term = Maths.select(first + i < self.width, term, 0.0) if self.section.is_padded else term
                    code.assign(totals[number], totals[number] + term)
        self._add_lanes(totals, 1, min(self.team.lanes, 32))
        if self.warps > 1:
            warps, words = self.team.threads // 32, code.registers("words", "u32", len(sums))
            slots = [self.shared + (u * len(self.sums) + list(self.sums).index(x)) * warps * 4 for x in sums]
            with code.when((THREAD % 32).equals(0)):
                for number, slot in enumerate(slots):
                    code.emit(memory.store("shared", 32)(slot + THREAD // 32 * 4, as_bits(totals[number])))
            code.emit(sync.sync_cta())
            warp = code.let("warp", THREAD // self.team.lanes * self.warps + THREAD % self.warps)
            code.emit(*(memory.load("shared", 32)(words[number], slot + warp * 4) for number, slot in enumerate(slots)))
            with code.unrolled("i", len(sums)) as i:
                code.assign(totals[i], as_float(words[i]))
            self._add_lanes(totals, 1, self.warps)
        values.per_head |= {position: totals[number] for number, position in enumerate(sums)}

    def _add_lanes(self, totals: Registers, nearest: int, count: int) -> None:
        """Adds up each `count` neighbouring lanes of a warp, or those that lie a multiple of `nearest` apart."""
        if steps := (count // nearest).bit_length() - 1:
            with self.code.unrolled("s", steps) as step, self.code.unrolled("i", totals.size) as i:
                self.code.assign(totals[i], totals[i] + shuffle(totals[i], THREAD % 32 ^ nearest << step))

    def _store(self, values: HeadValues, outer: list[Expr]) -> None:
        code = self.code
        wide = [(tensor, result) for tensor, result in self.results if tensor.access.kind != "column"]
        for run, columns in enumerate(self.runs if wide else ()):
            arrays = {x: code.registers(f"{x.name}_values", "float", RUN) for x, _ in wide if x not in self.partials}
            with code.unrolled("i", RUN) as i:
                for (tensor, _), value in zip(wide, values.of_element([x for _, x in wide], columns, i), strict=True):
                    if tensor in arrays:
                        code.assign(arrays[tensor][i], value)
                    else:
                        code.assign(self.totals[tensor][run][i], self.totals[tensor][run][i] + value)
            for tensor, array in arrays.items():
                self._write(tensor, array, run, outer, lift(0))
        for tensor, result in self.results:
            if tensor.access.kind == "column":
                with code.when(self.lane.equals(0)):
                    array = code.registers(f"{tensor.name}_value", "float", 1)
                    code.assign(array[0], values.of_element([result], self.runs[0], lift(0))[0])
                    tensor.write(array, lift(0), own_axes(tensor, outer), lift(1))

    def _write(self, tensor: RowTensor, values: Registers, run: int, outer: Sequence[Expr], offset: Expr) -> None:
        column = self.firsts[run]
        with self.code.when(column < self.width if self.section.is_padded else ALWAYS):
            tensor.write(values, column, own_axes(tensor, outer), self.width, offset)

    def _add_teams(self, totals: list[Registers]) -> None:
        """Leaves in the CTA's first team the sums of all its teams: first within each warp, then in their order."""
        code, team = self.code, self.team
        if team.per_cta == 1:
            return
        group, own = max(team.lanes, 32), code.let("own", self.shared + self._sum_bytes + THREAD * 4)
        for run, total in enumerate(totals):
            self._add_lanes(total, min(team.lanes, 32), 32)
            with code.unrolled("i", RUN) as i:
                code.emit(memory.store("shared", 32)(own + (i + run * RUN) * team.threads * 4, as_bits(total[i])))
        code.emit(sync.sync_cta())
        with code.when(group > THREAD), code.unrolled("g", team.threads // group - 1) as other:
            for run, total in enumerate(totals):
                words = code.registers("words", "u32", RUN)
                with code.unrolled("i", RUN) as i:
                    address = own + ((i + run * RUN) * team.threads + (other + 1) * group) * 4
                    code.emit(memory.load("shared", 32)(words[i], address))
                with code.unrolled("i", RUN) as i:
                    code.assign(total[i], total[i] + as_float(words[i]))
        code.emit(sync.sync_cta())
