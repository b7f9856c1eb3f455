"""Brings a product's operands into matrices that a kernel can load: as they are, by a copy, or by a prologue."""

from dataclasses import replace
from typing import NamedTuple

from matweld.codegen.expr import round_up
from matweld.codegen.launch import ALIGNMENT
from matweld.fusion.dtypes import FP4, FP8_TYPES, HALF_TYPES, NVFP4_BLOCK_BYTES, DataType
from matweld.fusion.errors import ScheduleError
from matweld.fusion.partition.products import ProductOperand
from matweld.fusion.scaled import K_AXES
from matweld.fusion.space import Index, Space, SubAxis, Use, size_of
from matweld.lowering.elementwise import copied, pointwise_step, readable
from matweld.lowering.geometry import Placements, Strided, access_of, padded, tma_obstacle
from matweld.lowering.options import Options
from matweld.runtime.steps import Placement, Step, ZerosStep
from matweld.scheduler.families import uses_tma
from matweld.scheduler.problem import MAX_SCALE_STRIDE, PREFETCHED_VECTORS, PrologueMaths


class Demand(NamedTuple):
    """The axis of an operand that must be contiguous, and why."""

    inner: int | None
    reason: str


class OperandLowering:
    """`groups` are an operand's rows, its K and the batch's axes. What must run first is added to `steps`."""

    def __init__(self, space: Space, placements: Placements, options: Options) -> None:
        self.space, self.placements, self.options = space, placements, options
        self.uses_tma = uses_tma(options.params, options.target)
        self.steps: list[Step] = []
        self.moved_bytes = self.buffered_elements = 0  # by the kernels of prologues

    def load(self, operand: ProductOperand, groups: list[Index], demand: Demand | None, why_apart: str) -> Placement:
        """The operand as a matrix in memory."""
        name, dtype = operand.use.node.name, operand.use.node.dtype
        inner, need = demand or (None, "")
        if dtype.itemsize == 1 or (dtype is DataType.Float and self.uses_tma):
            kind = "FP8" if dtype in FP8_TYPES else "NVFP4" if dtype is FP4 else "TF32"
            inner, need = 1, f"the tensor cores take {kind} only with K contiguous"
        if operand.prologue:
            reads = readable(operand.prologue, self.space, self.placements, self.steps)
            if inner is None:
                inner = _inner(max(reads, key=_elements), groups) != 0 if reads else 1
            tensor = Strided.fresh(name, dtype, padded(_order(reads, groups, inner), dtype))
            note = f"It computes the operand {name} ahead of its product, because {why_apart}."
            step = pointwise_step(operand.prologue, reads, [tensor], [tensor.buffer()], note, self.options)
            self.steps.append(step)
            self.moved_bytes += sum(_elements(x) * x.dtype.itemsize for x in (*reads, tensor))
            self.buffered_elements += _elements(tensor)
            return _loadable(tensor, groups, inner)
        tensor = Strided.of(operand.use, self.space, self.placements)
        own = _inner(tensor, groups)
        inner = int(own != 0) if inner is None else inner
        ends_early = size_of(groups[1 - inner]) == 1 and size_of(groups[inner]) * dtype.itemsize % ALIGNMENT
        overrun = "cp.async would take 16 bytes at the end of its one line" if ends_early and not self.uses_tma else ""
        if reason := _obstacle(tensor, groups) or (own != inner and need) or overrun:
            tensor = copied(tensor, _order([tensor], groups, inner), reason, self.steps)
        return _loadable(tensor, groups, inner)

    def interleaved(
        self, weights: list[ProductOperand], groups: list[Index]
    ) -> tuple[Placement, tuple[int, ...]] | None:
        """The matrix of which a dual GEMM's weights are every other row, and the first row of each, if there is one."""
        if any(x.prologue or x.use.node.dtype not in HALF_TYPES for x in weights):
            return None
        tensors = [Strided.of(x.use, self.space, self.placements) for x in weights]
        even, odd = sorted(tensors, key=lambda x: x.offset)
        if (even.base, even.strides, even.offset + 1) != (odd.base, odd.strides, odd.offset) or not even.fits(groups):
            return None
        half = even.matrix(groups)
        whole = replace(half, shape=(2 * half.shape[0], *half.shape[1:]), strides=(1, *half.strides[1:]))
        if half.strides[0] != 2 or tma_obstacle(whole, 0):
            return None
        return Placement(even.base, whole), tuple(x.offset - even.offset for x in tensors)

    def scales(self, operand: ProductOperand, groups: list[Index], is_weights: bool) -> Placement | None:
        """The operand's scales, as a matrix of its rows, or of the weights' blocks of rows, by blocks of K."""
        if operand.scale is None:
            return None
        if operand.use.node.dtype is FP4:
            return self._nvfp4_scales(operand.scale, groups, K_AXES[is_weights])
        tensor, node = Strided.of(operand.scale, self.space, self.placements), operand.scale.node
        counted = zip(node.shape[::-1], self.placements[node].layout.strides[::-1], strict=True)
        blocks = {SubAxis(-1 - i, 1, size): stride for i, (size, stride) in enumerate(list(counted)[: 1 + is_weights])}
        tensor, (*rows, k) = replace(tensor, strides=tensor.strides | blocks), blocks
        groups = [tuple(rows) or groups[0], (k,), *groups[2:]]
        if not tensor.fits(groups) or max(tensor.matrix(groups).strides[:2]) > MAX_SCALE_STRIDE:
            reason = f"its strides do not form a matrix, or pass {MAX_SCALE_STRIDE:,}"
            tensor = copied(tensor, _order([tensor], groups, 0), reason, self.steps)
        return tensor.placed(groups)

    def _nvfp4_scales(self, scale: Use, groups: list[Index], k_axis: int) -> Placement:
        """TMA loads NVFP4's scales as it does their operand, with a row for each of its rows."""
        count, stride = scale.node.shape[k_axis], self.placements[scale.node].layout.strides[k_axis]
        blocks = (SubAxis(-1, 1, count),) if count > 1 else ()
        tensor = Strided.of(scale, self.space, self.placements)
        tensor = replace(tensor, strides=tensor.strides | dict.fromkeys(blocks, stride))
        groups = [groups[0], blocks, *groups[2:]]
        need = "TMA loads NVFP4's scales in rows of contiguous blocks, a multiple of 16 bytes apart"
        if reason := need if _inner(tensor, groups) != 1 else _obstacle(tensor, groups):
            tensor = copied(tensor, _order([tensor], groups, 1), reason, self.steps)
        return _loadable(tensor, groups, 1)

    def zeros(self, operand: ProductOperand, rows: Index, batch: list[Index]) -> tuple[Placement, Placement | None]:
        """Stands in for a K of 0, with the operand and the scales that FP4 cannot do without.

        An operand that is broadcast along K still has elements, which must not count.
        """
        node = operand.use.node
        values = self._zeros(node.name, node.dtype, ALIGNMENT, rows, batch)
        if node.dtype is not FP4:
            return values, None
        count = ALIGNMENT // NVFP4_BLOCK_BYTES
        return values, self._zeros(f"{node.name}_scales", DataType.Float8_e4m3fn, count, rows, batch)

    def _zeros(self, name: str, dtype: DataType, depth: int, rows: Index, batch: list[Index]) -> Placement:
        groups = [rows, (SubAxis(-1, 1, depth),), *batch]
        tensor = Strided.fresh(name, dtype, padded(groups[:2], dtype))
        self.steps.append(ZerosStep(name, tensor.buffer()))
        return _loadable(tensor, groups, 1)

    def fuse(self, operand: ProductOperand, groups: list[Index]) -> tuple[Placement, PrologueMaths, list[Placement]]:
        """For a prologue in the main loop, gives the matrix that TMA loads, the maths, and the vectors."""
        assert operand.prologue is not None
        if operand.use.node.dtype is DataType.Float:
            raise ScheduleError("the main loop takes a prologue only for 16-bit operands")
        reads = readable(operand.prologue, self.space, self.placements, self.steps)
        if not reads:
            raise ScheduleError("it reads no tensor")
        position = max(range(len(reads)), key=lambda i: _elements(reads[i]))
        whole = reads.pop(position)
        inner = _inner(whole, groups) or 0
        if whole.dtype is DataType.Float and not inner:
            raise ScheduleError(f"the main loop reads Float only with K contiguous, and {whole.name} has not")
        if reason := _obstacle(whole, groups):
            raise ScheduleError(f"{whole.name} cannot be loaded as it is: {reason}")
        vectors = [tensor.placed(groups) for tensor in reads if tensor.fits(groups)]
        if len(reads) > PREFETCHED_VECTORS or sum(access_of(x.layout).kind != "whole" for x in vectors) < len(reads):
            raise ScheduleError(f"the main loop takes one matrix and at most {PREFETCHED_VECTORS} vectors")
        return _loadable(whole, groups, inner), PrologueMaths(operand.prologue.maths, position), vectors


def _elements(tensor: Strided) -> int:
    return size_of(tuple(tensor.strides))


def _inner(tensor: Strided, groups: list[Index]) -> int | None:
    """The contiguous axis of the two."""
    row_stride, k_stride = (tensor.folded(group[-1:]) for group in groups[:2])
    return 1 if k_stride == 1 or (not groups[1] and row_stride != 1) else 0 if row_stride == 1 else None


def _order(sources: list[Strided], groups: list[Index], inner: int) -> list[Index]:
    """The groups of a new operand, from the outermost. Matrices that are all the same are stored once."""
    return [*(group for group in groups[2:] if any(x.varies(group) for x in sources)), groups[1 - inner], groups[inner]]


def _obstacle(tensor: Strided, groups: list[Index]) -> str | None:
    inner = _inner(tensor, groups)
    if inner is None or not tensor.fits(groups):
        return "its strides do not form a matrix with a contiguous axis"
    return tma_obstacle(_loadable(tensor, groups, inner).layout, inner)


def _loadable(tensor: Strided, groups: list[Index], inner: int) -> Placement:
    """An axis of one element takes the stride that suits TMA."""
    matrix = tensor.matrix(groups)
    lines, pitch = matrix.shape[1 - inner], matrix.strides[1 - inner]
    pitch = pitch if lines > 1 else round_up(matrix.shape[inner], ALIGNMENT)
    strides = *((pitch, 1) if inner else (1, pitch)), *matrix.strides[2:]
    return Placement(tensor.base, matrix if strides == matrix.strides else replace(matrix, strides=strides))
