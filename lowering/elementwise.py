"""Lowers the work around a GEMM: copies, and pointwise ops that run apart from it."""

from collections.abc import Sequence
from dataclasses import replace

from matweld.codegen.expr import round_up
from matweld.codegen.launch import ALIGNMENT, TensorLayout
from matweld.fusion.dtypes import READ_TYPES, DataType
from matweld.fusion.errors import InputError
from matweld.fusion.ir import Arrange, Node, contiguous_strides, in_order
from matweld.fusion.partition.regions import Region, StoredPart
from matweld.fusion.partition.writer import Computation
from matweld.fusion.space import RESULT_ROLES, Axes, Index, Space, memory_order
from matweld.lowering.destinations import destined
from matweld.lowering.geometry import Placements, Strided, dense, padded, runs
from matweld.lowering.options import Options
from matweld.runtime.kernel import ElementwiseKernel
from matweld.runtime.steps import CopyStep, KernelCopyStep, KernelStep, Placement, Step
from matweld.scheduler.arguments import Access, Argument, IndexAxis
from matweld.scheduler.elementwise.copy import CopySignature
from matweld.scheduler.elementwise.kernels import RUN, ElementwiseSignature
from matweld.scheduler.problem import MAX_SIZE

ROW = IndexAxis("row"), IndexAxis("columns")


def allocate(region: Region, placements: Placements) -> list[Placement]:
    """Places the region's outputs."""
    space, allocations = region.space, []
    for use in region.outputs:
        if given := destined(use.node, placements):
            allocations.append(given)
            continue
        if isinstance(use.node, StoredPart):
            whole = _place_part(use.node, placements)
            if use.node.number == 0:
                allocations.append(whole)
            continue
        order = space.factors(memory_order(use)) if isinstance(use.node, Arrange) else space.factors_of(*RESULT_ROLES)
        order = tuple(filter(space.factors(use.sub_axes).__contains__, order))  # a head's sum lacks the head's factors
        allocations.append(place(use.node, tuple(map(space.factors, use.axes)), order, placements))
    return allocations


def _place_part(part: StoredPart, placements: Placements) -> Placement:
    """Places the part in its whole, which is contiguous, and returns the whole's placement."""
    whole, cut = part.whole, part.whole.part(part.number)
    strides = list(contiguous_strides(whole.shape))
    placements[whole] = Placement.contiguous(whole)
    offset = cut.start * strides[whole.axis]
    strides[whole.axis] *= cut.step or 1
    layout = TensorLayout(whole.dtype, part.shape, tuple(strides), offset, offset * whole.dtype.itemsize % ALIGNMENT)
    placements[part] = Placement(whole, layout)
    return placements[whole]


def place(node: Node, axes: Axes, order: Index, placements: Placements) -> Placement:
    """Places a node densely, with the factors of its axes in `order` from the outermost."""
    own, strides, following = dense(order), [], 1
    for factors, size in zip(axes[::-1], node.shape[::-1], strict=True):
        strides.append(own[factors[-1]] if factors else following)
        following = strides[-1] * size
    placements[node] = Placement(node, TensorLayout(node.dtype, node.shape, tuple(strides[::-1])))
    return placements[node]


def copied(
    tensor: Strided, modes: Sequence[Index], reason: str, steps: list[Step], dtype: DataType | None = None
) -> Strided:
    """Adds a step that copies the tensor, and gives the copy. `modes` go from the outermost in memory."""
    dtype = dtype or tensor.dtype
    target = Strided.fresh(tensor.name, dtype, padded(modes, dtype))
    axes = row_modes(_memory_order(target), (tensor, target))
    steps.append(CopyStep(tensor.name, tensor.placed(axes), target.placed(axes), reason))
    return target


def with_one_copy_kernel(steps: Sequence[Step], options: Options) -> list[Step]:
    """Operands' copies that only change a pitch or an address become one kernel, which comes last."""
    own = [step for step in steps if isinstance(step, CopyStep) and _only_realigns(step)]
    if not own or sum(step.bytes for step in own) > ALIGNMENT * MAX_SIZE:
        return list(steps)
    arguments, tensors = list[Argument](), list[Placement]()
    for i, step in enumerate(own):
        base, layout = step.target
        columns = round_up(layout.shape[1], ALIGNMENT // layout.dtype.itemsize)  # the kernel writes the padding too
        tensors += step.source, Placement(base, replace(layout, shape=(1, columns, *layout.shape[2:])))
        access = Access(layout.dtype, batch=tuple(range(len(layout.shape) - 2)))
        arguments.append(Argument(f"in{i}", "input", ROW, access))
        arguments.append(Argument(f"out{i}", "output", (ROW[0], IndexAxis("padded columns")), access))
    kernel = ElementwiseKernel(CopySignature(tuple(arguments)), options.elementwise_target, [x.layout for x in tensors])
    outputs = [step.target.buffer() for step in own]
    copy = KernelCopyStep(kernel, [x.base for x in tensors], outputs, [], [], [], own)
    return [*(step for step in steps if step not in own), copy]


def _memory_order(tensor: Strided) -> Index:
    return tuple(sorted(tensor.strides, key=tensor.strides.__getitem__, reverse=True))


def _only_realigns(copy: CopyStep) -> bool:
    source, target = copy.source.layout, copy.target.layout
    is_aligned = not any(stride * target.dtype.itemsize % ALIGNMENT for stride in target.strides[2:])
    is_plain = source.dtype is target.dtype and source.strides[1] == 1 == target.strides[1]
    return is_plain and is_aligned


def readable(computation: Computation, space: Space, placements: Placements, steps: list[Step]) -> list[Strided]:
    """A formula's tensors, in dtypes that a kernel reads."""
    tensors = [Strided.of(use, space, placements) for use in computation.reads]
    for i, tensor in enumerate(tensors):
        if tensor.dtype not in READ_TYPES:
            factors = tuple(
                factor
                for factor in space.factors_of("group", "gathered", *RESULT_ROLES, "k")
                if factor in tensor.strides
            )
            reason = f"a kernel reads {tensor.dtype.name} as Float"
            tensors[i] = copied(tensor, [factors], reason, steps, DataType.Float)
    return tensors


def pointwise_step(
    computation: Computation,
    reads: list[Strided],
    writes: list[Strided],
    outputs: list[Placement],
    note: str,
    options: Options,
) -> KernelStep:
    """The kernel's threads follow the layout of the first of `writes`."""
    first, tensors = writes[0], [*reads, *writes]
    if first.buffer().layout.span > RUN * MAX_SIZE:
        raise InputError(f"{first.name} has more than {RUN * MAX_SIZE:,} elements, the limit of a pointwise kernel")
    modes = row_modes(_memory_order(first), tensors)
    layouts = [tensor.matrix(modes) for tensor in tensors]
    arguments = row_arguments(layouts, len(reads), may_vectorize=True)
    signature = ElementwiseSignature(computation.maths, arguments, options.batch_invariant)
    kernel, bases = ElementwiseKernel(signature, options.elementwise_target, layouts), [x.base for x in tensors]
    return KernelStep(kernel, bases, outputs, list(computation.scalars), in_order(computation.ops), [note])


def pointwise_steps(region: Region, placements: Placements, options: Options) -> list[Step]:
    steps: list[Step] = []
    outputs, reads = allocate(region, placements), readable(region.epilogue, region.space, placements, steps)
    writes = [Strided.of(use, region.space, placements) for use in region.outputs]
    note = "It has no product: its results are needed in memory, and follow none that could compute them."
    step = pointwise_step(region.epilogue, reads, writes, outputs, note, options)
    step.fused = region.fused
    return [*steps, step]


def row_modes(factors: Index, tensors: Sequence[Strided]) -> list[Index]:
    """The axes of an elementwise kernel's matrices."""
    *outer, columns = runs(factors, tensors) or [()]
    return [(), columns, *outer]


def row_access(layout: TensorLayout, is_read: bool, may_vectorize: bool = True) -> Access:
    rows, step, *outer = layout.strides
    access = Access(layout.dtype, inner=None, batch=tuple(range(len(outer))))
    if not may_vectorize or (layout.dtype is DataType.Bool and not is_read):
        return access
    unit = min(RUN, ALIGNMENT // layout.dtype.itemsize)
    is_aligned = not layout.misalignment and not any(stride % unit for stride in (rows, *outer))
    if step == 1 and is_aligned and layout.shape[1] % RUN == 0:
        return replace(access, inner=1, tma=True)
    return access if step else replace(access, kind="column")


def row_arguments(layouts: Sequence[TensorLayout], reads: int, may_vectorize: bool) -> tuple[Argument, ...]:
    """The first so many `layouts` are those of inputs, and the rest those of outputs."""
    arguments = []
    for i, layout in enumerate(layouts):
        name, access = f"in{i}" if i < reads else f"out{i - reads}", row_access(layout, i < reads, may_vectorize)
        arguments.append(Argument(name, "input" if i < reads else "output", ROW, access))
    return tuple(arguments)
