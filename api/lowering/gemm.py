"""Lowers a GEMM region: chooses its batch axes and where its prologues run, and schedules its kernel."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Self

from matweld.codegen.expr import ceil_div, round_up
from matweld.codegen.ir import Matrix
from matweld.fusion.dtypes import SCALE_BLOCK, DataType
from matweld.fusion.errors import InputError, ScheduleError
from matweld.fusion.ir import Node, in_order
from matweld.fusion.products import Operand
from matweld.fusion.regions import MAX_BATCH_AXES, GemmRegion, Quantization, ReductionRegion
from matweld.fusion.space import RESULT_ROLES, Digit, Index, Shapes, Use
from matweld.fusion.writer import literal_of
from matweld.kernel import GemmKernel
from matweld.lowering.geometry import CACHE_LINE, Placements, Strided, access_of, dense, runs, size_of
from matweld.lowering.operands import Argument, Operands
from matweld.lowering.plain import Partials, allocate, copied, place, readable, with_one_copy_kernel
from matweld.lowering.steps import Allocation, CopyStep, GemmStep, Options, Step
from matweld.scheduler import families
from matweld.scheduler.hopper import cost
from matweld.scheduler.hopper.heuristic import Decision
from matweld.scheduler.problem import M_BUCKETS, MAX_SIZE, Access, Problem, Prologue, Reduce, Rescale, Signature, bucket

PASS_MICROSECONDS = 2.0  # of a copy or a prologue's kernel, before it moves anything
APART_MARGIN = 1.1  # a prologue leaves the main loop only for a clear gain, since it then needs a buffer
LARGE_BUFFER_MARGIN = 1.25  # in its place, for a buffer of the product's size or more
MAX_SWAPPED_M = 512  # above this a swap gains nothing, unless it brings the weights' prologue into the main loop
CLOSE_M = 128  # up to this M, a bucket's own kernel is taken without asking its neighbours
MAX_PADDING = 1.25  # of M to whole tiles, if its outer part is to become a batch axis

Planned = Callable[[int, Sequence[Access]], int]  # the M that the heuristic plans for, as `bucket` gives it


class Gemm:
    """Adds the region's outputs to `placements`."""

    def __init__(self, region: GemmRegion, shapes: Shapes, placements: Placements, options: Options) -> None:
        self.region, self.shapes, self.placements, self.options = region, shapes, placements, options
        space = region.space
        sizes = space.size_of("m"), space.size_of("n"), max(space.sizes[x.k_axis] for x in region.products)
        if max(sizes) > MAX_SIZE:
            raise InputError(f"M, N, K = {', '.join(map(str, sizes))}, and the limit for each is {MAX_SIZE:,}")
        self.before: list[Step] = []
        self.outputs = allocate(region, shapes, placements)
        self.writes = [Strided.of(use, space, placements) for use in region.outputs]
        reads = readable(region.epilogue, space, placements, self.before)
        self.m, self.n, *self.batch = groups = self._groups(reads)
        for i, read in enumerate(reads):
            if not read.fits(groups):
                order = [group for group in (*self.batch, self.m, self.n) if read.varies(group)]
                reads[i] = copied(read, order, "its strides do not form a matrix", self.before)
        self.reads = reads
        self.quantized = [self._quantized(output) for output in region.quantized]

    def _quantized(self, output: Quantization) -> tuple[list[Allocation], Strided, Matrix]:
        """The allocations, the values, and the matrix of the scales. These have M contiguous, as a GEMM loads best."""
        space, placed = self.region.space, (self.shapes, self.placements)
        axes, block = tuple(map(space.atoms, output.source.axes)), Digit(-1, 1, ceil_div(size_of(self.n), SCALE_BLOCK))
        order = (block, *space.atoms_of("batch", "m"))
        allocations = [
            place(output.values, axes, space.atoms_of(*RESULT_ROLES), *placed),
            place(output.scales, (*axes[:-1], (block,)), order, *placed),
        ]
        scales = Strided(output.scales.name, output.scales, dense(order)).matrix([self.m, (block,), *self.batch])
        return allocations, Strided.of(Use(output.values, output.source.axes), space, self.placements), scales

    def _groups(self, reads: list[Strided]) -> list[Index]:
        """The atoms of M, of N and of each batch axis, chosen so that few tensors need a copy."""
        space = self.region.space
        batch, m, n = (space.atoms_of(role) for role in RESULT_ROLES)
        operands = (x for product in self.region.products for x in (product.a, product.b))
        uses = (use for x in operands for use in (*x.uses, x.scale) if use and 0 not in self.shapes[use.node])
        every = [*self.writes, *reads, *(Strided.of(use, space, self.placements) for use in uses)]
        *outer, inner = runs(m, every) or [()]
        axes = runs(batch, every)
        if len(axes + outer) <= MAX_BATCH_AXES and round_up(size_of(inner), 128) <= MAX_PADDING * size_of(inner):
            return [inner, n, *axes, *outer]
        return [m, n, *(axes if len(axes) <= MAX_BATCH_AXES else runs(batch, self.writes))]

    @property
    def _is_tiled(self) -> bool:
        """A tile that the user chose is meant for the product as written."""
        params = self.options.params
        return bool(params.mma_macro or params.cta_tile or params.warp_tile)

    def chosen(self) -> "Variant":
        """An M between two buckets takes the kernel of whichever bucket nearby suits it best, and so adds no kernel."""
        family = families.family_of(self.options.params, self.options.target)
        if family != "Hopper":
            return self._by_rule(family)
        own, m = self.by_cost()[0], size_of(self.m)
        if own.problem.tokens == m or not CLOSE_M < m < M_BUCKETS[-1]:
            return own
        nearby = own, *(self.by_cost(functools.partial(bucket, step=step))[0] for step in (-1, 1))
        return min(nearby, key=lambda x: x.microseconds(cost.estimate(x.problem.with_tokens(m), x.costed.plan)))

    def _by_rule(self, family: str) -> "Variant":
        params, why_apart = self.options.params, "only the main loop of a Hopper macro, on sm_90a, takes a prologue"
        if params.fuse_prologue and any(x.a.prologue or x.b.prologue for x in self.region.products):
            raise ScheduleError(f"fuse_prologue=True, but {why_apart}")
        is_free = params.swap_ab is None and not self._is_tiled
        if is_free and families.swaps(family, size_of(self.m), self.options.batch_invariant):
            with contextlib.suppress(ScheduleError):  # other forced params may not suit the transposed product
                return Variant(self, True, False, why_apart).scheduled()
        return Variant(self, bool(params.swap_ab), False, why_apart).scheduled()

    def by_cost(self, planned: Planned = bucket) -> list["Variant"]:
        """The fastest first."""
        variants: list[Variant] = []
        refusals: dict[bool, str] = {}
        why_apart = self._why_apart()
        for swapped, fused in self._choices():
            try:
                variants.append(Variant(self, swapped, fused, why_apart, planned).scheduled())
                why_apart = "the cost model finds that faster" if fused else why_apart
            except ScheduleError as refusal:
                refusals.setdefault(fused, str(refusal))
                why_apart = str(refusal) if fused else why_apart
        if not variants:
            raise ScheduleError(refusals.get(False) or f"fuse_prologue=True, but {refusals[True]}")
        return sorted(variants, key=lambda variant: variant.microseconds(variant.costed.best.estimate))

    def _why_apart(self) -> str:
        if self.options.params.fuse_prologue is False:
            return "fuse_prologue is False"
        return "the main loop takes the prologue of one operand, and none in a sum of products"

    def _choices(self) -> Iterator[tuple[bool, bool]]:
        """Whether A and B swap, and whether the prologue of what is then A runs in the main loop."""
        region, params, first = self.region, self.options.params, self.region.products[0]
        sums_rows = any(x.op.name == "add" and "n" in x.roles for x in region.reductions)
        is_fixed = params.swap_ab is not None or (self.options.batch_invariant and sums_rows)
        swaps = [bool(params.swap_ab)] if is_fixed else [False, True]
        sides = (first.a, first.b) if region.is_dual or len(region.products) == 1 else ()
        fusable = [bool(side) for side, x in enumerate(sides) if x.prologue and side in swaps]
        if params.fuse_prologue is not False:
            yield from ((swapped, True) for swapped in fusable)
        if not params.fuse_prologue or not any(x.a.prologue or x.b.prologue for x in region.products):
            is_as_written = self._is_tiled or size_of(self.m) > MAX_SWAPPED_M
            yield from ((swapped, False) for swapped in swaps[: 1 if is_as_written else 2])
        elif not fusable:
            wrong_side = f"the prologue's operand must lie along the MMA's M, and swap_ab={swaps[0]} puts it along N"
            raise ScheduleError(
                f"fuse_prologue=True, but {wrong_side if any(x.prologue for x in sides) else self._why_apart()}"
            )


class Variant:
    """One way to run the region, with no kernel built."""

    def __init__(self, gemm: Gemm, swapped: bool, fused: bool, why_apart: str, planned: Planned = bucket) -> None:
        self.gemm, self.swapped, region, options = gemm, swapped, gemm.region, gemm.options
        self.rows, self.columns = (gemm.n, gemm.m) if swapped else (gemm.m, gemm.n)
        self.operands = Operands(region.space, gemm.shapes, gemm.placements, options)
        self.prologue: Prologue | None = None
        self.vectors: list[Argument] = []
        self.scales: list[Argument | None] = []
        self.scalars, self.fused = list(region.epilogue.scalars), frozenset(region.fused)
        products = list(self._products(fused, why_apart))
        groups = [self.rows, self.columns, *gemm.batch]
        reads = [Argument.of(tensor, groups) for tensor in gemm.reads]
        self.inputs = [*itertools.chain(*products), *self.vectors, *filter(None, self.scales), *reads]
        self.writes = list(map(self._written, gemm.writes))
        self.quantized = [self._written(values) for _, values, _ in gemm.quantized]
        signature = Signature(
            dtype=(region.products[0].b if swapped else region.products[0].a).use.node.dtype,
            products=tuple(map(self.operands.accesses, products)),
            epilogue=region.epilogue.maths,
            reads=tuple(read.access for read in reads),
            writes=tuple(map(access_of, self.writes)),
            reductions=tuple(Reduce(x.op, int(("n" in x.roles) != swapped)) for x in region.reductions),
            prologue=self.prologue,
            rescale=self._rescale(),
            batch_rank=len(gemm.batch),
            swapped=swapped,
            scales=tuple(x and x.access for x in self.scales) if any(self.scales) else (),
            quantized=tuple(map(access_of, self.quantized)),
            batch_invariant=options.batch_invariant,
        )
        pitched = [x for x in signature.writes if x.inner == swapped]
        sizes = planned(size_of(gemm.m), pitched), size_of(gemm.n)
        a, b = (math.gcd(max(x.matrix.strides[:2]) * x.matrix.dtype.itemsize, CACHE_LINE) for x in products[-1][:2])
        depths, batches = tuple(x[0].matrix.shape[1] for x in products), math.prod(map(size_of, gemm.batch))
        self.problem = Problem(signature, sizes[swapped], sizes[not swapped], depths, (a, b), batches)

    def scheduled(self) -> Self:
        self.decision = families.decide(self.problem, self.gemm.options.params, self.gemm.options.target)
        return self

    def _written(self, tensor: Strided) -> Matrix:
        matrix = _whole(tensor.matrix([self.gemm.m, self.gemm.n, *self.gemm.batch]))
        (m, n, *batch), (down, across, *others) = matrix.shape, matrix.strides
        return replace(matrix, shape=(n, m, *batch), strides=(across, down, *others)) if self.swapped else matrix

    def _products(self, fused: bool, why_apart: str) -> Iterator[list[Argument]]:
        region, batch = self.gemm.region, self.gemm.batch
        for product in region.products[: 1 if region.is_dual else None]:
            k = region.space.atoms(region.space.whole(product.k_axis))
            sides = [(product.a, self.gemm.m), (product.b, self.gemm.n)][:: -1 if self.swapped else 1]
            sides += [(region.products[-1].b, self.gemm.n)] * region.is_dual
            if not region.space.sizes[product.k_axis]:
                zeros = [self.operands.zeros(operand, rows, batch) for operand, rows in sides]
                self.scales += [scales for _, scales in zeros]
                yield [values for values, _ in zeros]
                continue
            arguments: list[Argument] = []
            for number, (operand, rows) in enumerate(sides):
                groups, is_second = [rows, k, *batch], number == 2
                if fused and (number == 0 or (is_second and self.swapped)):
                    arguments.append(self._fuse(operand, groups, arguments[0] if is_second else None))
                    why_apart = "the main loop takes the prologue of one operand"
                else:
                    inner = arguments[not self.swapped].access.inner if is_second else None
                    arguments.append(self.operands.load(operand, groups, inner, why_apart))
                self.scales.append(self.operands.scales(operand, groups, number != self.swapped))
            yield arguments

    def _fuse(self, operand: Operand, groups: list[Index], first: Argument | None) -> Argument:
        """The second weight of a dual GEMM passes through the same code as the `first`."""
        unlike = "the main loop takes the prologues of two weights only if they do the same, on tensors that lie alike"
        if operand.prologue is None:
            raise ScheduleError(unlike)
        argument, prologue, vectors = self.operands.fuse(operand, groups)
        scalars = [*self.gemm.region.epilogue.scalars, *operand.prologue.scalars]
        if first and (prologue, argument.access, scalars) != (self.prologue, first.access, self.scalars):
            raise ScheduleError(unlike)
        self.prologue, self.scalars = prologue, scalars
        self.vectors += vectors
        self.fused |= operand.prologue.ops
        return argument

    def _rescale(self) -> Rescale | None:
        scale, count = self.gemm.region.scale, self.gemm.region.scaled
        if scale is None:
            return None
        if (literal := literal_of(scale)) is None:
            self.scalars.append(scale)
        return Rescale(count, literal)

    @property
    def costed(self) -> Decision:
        assert isinstance(self.decision, Decision)
        return self.decision

    def microseconds(self, estimate: cost.Estimate) -> float:
        steps, target = self.operands.steps, self.gemm.options.target
        moved = self.operands.moved_bytes + sum(step.bytes for step in steps if isinstance(step, CopyStep))
        total = estimate.microseconds + PASS_MICROSECONDS * len(steps) + moved / (1000 * target.dram_gb_per_s)
        is_large = self.operands.buffered >= math.prod(map(size_of, (self.rows, self.columns, *self.gemm.batch)))
        return total * (1 if self.prologue else LARGE_BUFFER_MARGIN if is_large else APART_MARGIN)

    def steps(self, partials: Partials) -> list[Step]:
        """Adds the region's reductions to `partials`."""
        gemm, plan, problem = self.gemm, self.decision.plan, self.decision.problem
        m, n = size_of(self.rows), size_of(self.columns)
        if (tiles := math.prod(plan.cluster_tiles(m, n)) * problem.batches * plan.cluster) > MAX_SIZE:
            raise InputError(f"the product has {tiles:,} tiles, and the limit is {MAX_SIZE:,}")
        matrices, outputs = [*(x.matrix for x in self.inputs), *self.writes], list(gemm.outputs)
        for reduction, reduce in zip(gemm.region.reductions, plan.signature.reductions, strict=True):
            partial, matrix, parts = self._partial(reduction, reduce.axis, plan.parts(reduce.axis, (m, n)[reduce.axis]))
            matrices.append(matrix)
            outputs.append(Allocation.of(partial))
            partials[reduction] = partial.base, parts
        for values, (allocations, _, scales) in zip(self.quantized, gemm.quantized, strict=True):
            matrices += values, scales
            outputs += allocations
        step = GemmStep(
            kernel=GemmKernel(self.decision, matrices, gemm.options.watchdog),
            inputs=[x.tensor.base for x in self.inputs],
            outputs=outputs,
            scalars=self.scalars,
            fused=in_order(self.fused),
            notes=list(self._notes()),
            m=size_of(gemm.m),
            n=size_of(gemm.n) * plan.signature.weights,
            k=gemm.region.depth,
            batches=problem.batches,
        )
        return [*gemm.before, *with_one_copy_kernel(self.operands.steps, gemm.options), step]

    def _partial(self, reduction: ReductionRegion, axis: int, parts: int) -> tuple[Strided, Matrix, int]:
        """The buffer of a reduction's partial results, its matrix, and the count of parts over the whole batch."""
        space, batch, kept = self.gemm.region.space, self.gemm.batch, (self.columns, self.rows)[axis]
        reduced = tuple(atom for atom in itertools.chain(*batch) if space.roles[atom.axis] in reduction.roles)
        part, results = Digit(-1, 1, parts), space.atoms_of(*(x for x in RESULT_ROLES if x not in reduction.roles))
        partial = Strided.fresh("partial", DataType.Float, dense((*reduced, part, *results)))
        return partial, _whole(partial.matrix([(part,), kept, *batch])), parts * size_of(reduced)

    def _notes(self) -> Iterator[str]:
        region, plan = self.gemm.region, self.decision.plan
        if region.is_dual:
            yield "It is a dual GEMM: N counts both weights, which share each load of the other operand."
        elif len(region.products) > 1:
            depths = " + ".join(str(region.space.sizes[product.k_axis]) for product in region.products)
            yield f"It sums {len(region.products)} products in one accumulator, with K = {depths}."
        if self.prologue:
            yield f"The prologue of {'AB'[self.swapped]} runs in the main loop, between shared memory and the MMA."
        nodes: list[Node] = [use.node for use in (*region.epilogue.reads, *region.outputs)]
        for node, slot in zip(nodes, (*plan.signature.read_slots, *plan.signature.write_slots), strict=True):
            if slot in plan.copied and not plan.signature.slots[slot].tma:
                mover = "TMA" if plan.uses_tma else "A 16-byte store"
                yield f"{mover} cannot take the pitch of {node.name}, so warps copy it out of shared memory."
            elif slot in plan.direct:
                cause = "" if plan.signature.slots[slot].tma or not plan.uses_tma else ", since TMA cannot take it"
                yield f"{node.name} moves straight between registers and global memory{cause}."


def _whole(matrix: Matrix) -> Matrix:
    """An axis of one element takes the stride that it would have in a row-major matrix."""
    row_stride, column_stride, *batch = matrix.strides
    column_stride = column_stride or 1
    return replace(matrix, strides=(row_stride or column_stride * matrix.shape[1], column_stride, *batch))
