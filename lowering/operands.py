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
from matweld.scheduler.problem import MAX_SCALE_STRIDE, PROLOGUE_VECTORS, PrologueMaths


class Demand(NamedTuple):
    """The axis of an operand that must be contiguous, and why."""

    inner: int | None
    reason: str


class OperandLowering:
    """`modes` are an operand's rows, its K and the batch's axes. What must run first is added to `steps`."""

    def __init__(self, space: Space, placements: Placements, options: Options) -> None:
        self.space, self.placements, self.options = space, placements, options
        self.steps: list[Step] = []
        self.moved_bytes = self.buffered_elements = 0  # by the kernels of prologues

    def load(self, operand: ProductOperand, modes: list[Index], demand: Demand | None, why_apart: str) -> Placement:
        """The operand as a matrix in memory."""
        name, dtype = operand.use.node.name, operand.use.node.dtype
        inner, need = demand or (None, "")
        if dtype.itemsize == 1 or (dtype is DataType.Float and self.options.uses_tma):
            kind = "FP8" if dtype in FP8_TYPES else "NVFP4" if dtype is FP4 else "TF32"
            inner, need = 1, f"the tensor cores take {kind} only with K contiguous"
        if operand.prologue:
            reads = readable(operand.prologue, self.space, self.placements, self.steps)
            if inner is None:
                inner = _inner(max(reads, key=_elements), modes) != 0 if reads else 1
            tensor = Strided.fresh(name, dtype, padded(_order(reads, modes, inner), dtype))
            note = f"It computes the operand {name} ahead of its product, because {why_apart}."
            step = pointwise_step(operand.prologue, reads, [tensor], [tensor.buffer()], note, self.options)
            self.steps.append(step)
            self.moved_bytes += sum(_elements(x) * x.dtype.itemsize for x in (*reads, tensor))
            self.buffered_elements += _elements(tensor)
            return _loadable(tensor, modes, inner)
        tensor = Strided.of(operand.use, self.space, self.placements)
        own = _inner(tensor, modes)
        inner = int(own != 0) if inner is None else inner
        ends_early = size_of(modes[1 - inner]) == 1 and size_of(modes[inner]) * dtype.itemsize % ALIGNMENT
        overrun = ends_early and not self.options.uses_tma and "cp.async would take 16 bytes at the end of its one line"
        if reason := _obstacle(tensor, modes) or (own != inner and need) or overrun:
            tensor = copied(tensor, _order([tensor], modes, inner), reason, self.steps)
        return _loadable(tensor, modes, inner)

    def interleaved(
        self, weights: list[ProductOperand], modes: list[Index]
    ) -> tuple[Placement, tuple[int, ...]] | None:
        """The matrix of which a dual GEMM's weights are every other row, and the first row of each, if there is one."""
        if any(x.prologue or x.use.node.dtype not in HALF_TYPES for x in weights):
            return None
        tensors = [Strided.of(x.use, self.space, self.placements) for x in weights]
        even, odd = sorted(tensors, key=lambda x: x.offset)
        if (even.base, even.strides, even.offset + 1) != (odd.base, odd.strides, odd.offset) or not even.fits(modes):
            return None
        half = even.matrix(modes)
        whole = replace(half, shape=(2 * half.shape[0], *half.shape[1:]), strides=(1, *half.strides[1:]))
        if half.strides[0] != 2 or tma_obstacle(whole, 0):
            return None
        return Placement(even.base, whole), tuple(x.offset - even.offset for x in tensors)

    def scales(self, operand: ProductOperand, modes: list[Index], is_weights: bool) -> Placement | None:
        """The operand's scales, as a matrix of its rows, or of the weights' blocks of rows, by blocks of K."""
        if operand.scale is None:
            return None
        if operand.use.node.dtype is FP4:
            return self._nvfp4_scales(operand.scale, modes, K_AXES[is_weights])
        tensor, node = Strided.of(operand.scale, self.space, self.placements), operand.scale.node
        counted = zip(node.shape[::-1], self.placements[node].layout.strides[::-1], strict=True)
        blocks = {SubAxis(-1 - i, 1, size): stride for i, (size, stride) in enumerate(list(counted)[: 1 + is_weights])}
        tensor, (*rows, k) = replace(tensor, strides=tensor.strides | blocks), blocks
        modes = [tuple(rows) or modes[0], (k,), *modes[2:]]
        if not tensor.fits(modes) or max(tensor.matrix(modes).strides[:2]) > MAX_SCALE_STRIDE:
            reason = f"its strides do not form a matrix, or pass {MAX_SCALE_STRIDE:,}"
            tensor = copied(tensor, _order([tensor], modes, 0), reason, self.steps)
        return tensor.placed(modes)

    def _nvfp4_scales(self, scale: Use, modes: list[Index], k_axis: int) -> Placement:
        """TMA loads NVFP4's scales as it does their operand, with a row for each of its rows."""
        count, stride = scale.node.shape[k_axis], self.placements[scale.node].layout.strides[k_axis]
        blocks = (SubAxis(-1, 1, count),) if count > 1 else ()
        tensor = Strided.of(scale, self.space, self.placements)
        tensor = replace(tensor, strides=tensor.strides | dict.fromkeys(blocks, stride))
        modes = [modes[0], blocks, *modes[2:]]
        need = "TMA loads NVFP4's scales in rows of contiguous blocks, a multiple of 16 bytes apart"
        if reason := need if _inner(tensor, modes) != 1 else _obstacle(tensor, modes):
            tensor = copied(tensor, _order([tensor], modes, 1), reason, self.steps)
        return _loadable(tensor, modes, 1)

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
        modes = [rows, (SubAxis(-1, 1, depth),), *batch]
        tensor = Strided.fresh(name, dtype, padded(modes[:2], dtype))
        self.steps.append(ZerosStep(name, tensor.buffer()))
        return _loadable(tensor, modes, 1)

    def fuse(self, operand: ProductOperand, modes: list[Index]) -> tuple[Placement, PrologueMaths, list[Placement]]:
        """For a prologue in the main loop, gives the matrix that TMA loads, the maths, and the vectors."""
        assert operand.prologue is not None
        if operand.use.node.dtype is DataType.Float:
            raise ScheduleError("the main loop takes a prologue only for 16-bit operands")
        reads = readable(operand.prologue, self.space, self.placements, self.steps)
        if not reads:
            raise ScheduleError("it reads no tensor")
        position = max(range(len(reads)), key=lambda i: _elements(reads[i]))
        whole = reads.pop(position)
        inner = _inner(whole, modes) or 0
        if whole.dtype is DataType.Float and not inner:
            raise ScheduleError(f"the main loop reads Float only with K contiguous, and {whole.name} has not")
        if reason := _obstacle(whole, modes):
            raise ScheduleError(f"{whole.name} cannot be loaded as it is: {reason}")
        vectors = [tensor.placed(modes) for tensor in reads if tensor.fits(modes)]
        if len(reads) > PROLOGUE_VECTORS or sum(access_of(x.layout).kind != "whole" for x in vectors) < len(reads):
            raise ScheduleError(f"the main loop takes one matrix and at most {PROLOGUE_VECTORS} vectors")
        return _loadable(whole, modes, inner), PrologueMaths(operand.prologue.maths, position), vectors


def _elements(tensor: Strided) -> int:
    return size_of(tuple(tensor.strides))


def _inner(tensor: Strided, modes: list[Index]) -> int | None:
    """The contiguous axis of the two."""
    row_stride, k_stride = (tensor.folded(mode[-1:]) for mode in modes[:2])
    return 1 if k_stride == 1 or (not modes[1] and row_stride != 1) else 0 if row_stride == 1 else None


def _order(sources: list[Strided], modes: list[Index], inner: int) -> list[Index]:
    """The modes of a new operand, from the outermost. Matrices that are all the same are stored once."""
    return [*(mode for mode in modes[2:] if any(x.varies(mode) for x in sources)), modes[1 - inner], modes[inner]]


def _obstacle(tensor: Strided, modes: list[Index]) -> str | None:
    inner = _inner(tensor, modes)
    if inner is None or not tensor.fits(modes):
        return "its strides do not form a matrix with a contiguous axis"
    return tma_obstacle(_loadable(tensor, modes, inner).layout, inner)


def _loadable(tensor: Strided, modes: list[Index], inner: int) -> Placement:
    """An axis of one element takes the stride that suits TMA."""
    matrix = tensor.matrix(modes)
    lines, pitch = matrix.shape[1 - inner], matrix.strides[1 - inner]
    pitch = pitch if lines > 1 else round_up(matrix.shape[inner], ALIGNMENT)
    strides = *((pitch, 1) if inner else (1, pitch)), *matrix.strides[2:]
    return Placement(tensor.base, matrix if strides == matrix.strides else replace(matrix, strides=strides))
