"""Gives each input and result of a GEMM's epilogue the visitor that loads or stores it."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from matweld.codegen.launch import ALIGNMENT, TensorLayout
from matweld.fusion.dtypes import DataType
from matweld.fusion.partition.regions import ReductionRegion
from matweld.fusion.space import RESULT_ROLES, Index, SubAxis, size_of
from matweld.lowering.arguments import Arguments
from matweld.lowering.finish import PartialResults, Partials, reducer_of
from matweld.lowering.geometry import Strided, access_of, dense
from matweld.lowering.scatters import scattered_store
from matweld.runtime.steps import Placement
from matweld.scheduler.arguments import OUTPUT_AXES, PER_SLAB, PER_WARP, Access, Argument, IndexAxis
from matweld.scheduler.epilogue.blocks import block_visitor
from matweld.scheduler.epilogue.gather import GatheredLoad
from matweld.scheduler.epilogue.heads import HeadStore, WholeHeads
from matweld.scheduler.epilogue.reducers import FirstExtreme, OnlineSoftmax
from matweld.scheduler.epilogue.reductions import ReduceAlongM, ReduceAlongN
from matweld.scheduler.epilogue.softmax import ArgExtreme, Pick, Softmax
from matweld.scheduler.epilogue.tables import TableLoad
from matweld.scheduler.epilogue.tensors import TensorLoad, TensorStore, VectorLoad
from matweld.scheduler.epilogue.visitor import Visitor
from matweld.scheduler.plan.kernel import Plan
from matweld.scheduler.problem import (
    EPILOGUE_VECTORS,
)

if TYPE_CHECKING:
    from matweld.lowering.gemm import Gemm


class EpilogueLowering:
    """`sides` are the kernel's M and N. The visitors' tensors are added to `arguments`."""

    def __init__(self, gemm: "Gemm", sides: tuple[Index, Index], arguments: Arguments) -> None:
        self.gemm, self.sides, self.arguments, self.swapped = gemm, sides, arguments, arguments.swapped
        self.reductions: dict[ReductionRegion, Visitor] = {}

    def loads(self) -> Iterator[Visitor]:
        prefetched, heads, modes = 0, self.gemm.heads, [*self.sides, *self.gemm.batch]
        for i, (use, tensor) in enumerate(zip(self.gemm.region.epilogue.reads, self.gemm.reads, strict=True)):
            unflattened = heads.read(i, modes)
            placement = unflattened.placement if unflattened else tensor.placed(modes)
            access = unflattened.access if unflattened else access_of(placement.layout)
            own = unflattened.axes if unflattened else OUTPUT_AXES, placement, access
            name = f"in{i}" if access.kind == "whole" else f"{access.kind}{i}"
            if use.node in self.gemm.gathers.fused:
                rows = self.arguments.add(name, "gathered", *own)
                yield GatheredLoad(self.arguments.gather(rows, use.node, int(self.swapped)))
            elif access.kind != "whole" and prefetched < EPILOGUE_VECTORS and not use.columns:
                prefetched += 1
                yield VectorLoad((self.arguments.add(name, "vector", *own),))
            elif table := unflattened and heads.table(i):
                per_head = bool(placement.layout.strides[-1])
                yield TableLoad((self.arguments.add(f"table{i}", "table", *own),), table, per_head)
            else:
                yield TensorLoad((self.arguments.add(name, "input", *own),))

    def stores(self) -> tuple[Visitor, ...]:
        """In the order of the formula's results."""
        return *self._outputs(), *self._picks(), *self._reductions(), *self._block_ops(), *self._heads()

    def place_partials(self, plan: Plan, partials: Partials) -> list[Placement]:
        """Adds the reductions to `partials`, and gives the buffers to allocate for them."""
        outputs = []
        for reduction, visitor in self.reductions.items():
            buffers = [x for x in visitor.arguments if x.role != "output"]
            for argument in buffers:
                axis = "MN".index(argument.axes[0].of)
                parts = plan.extent(argument.axes[0], size_of(self.sides[axis]))
                self.arguments[argument], count = self._partials(reduction, parts, self.sides[1 - axis])
                outputs.append(self.arguments[argument].buffer())
            partials[reduction] = PartialResults([self.arguments[x] for x in buffers], count, plan.slab_columns)
        return outputs

    def _outputs(self) -> Iterator[Visitor]:
        for i, tensor in enumerate(self.gemm.writes):
            if scattered := scattered_store(self.gemm, i, [*self.sides, *self.gemm.batch], self.arguments):
                yield scattered
                continue
            if unflattened := self.gemm.heads.write(i, [self.gemm.m, self.gemm.n, *self.gemm.batch]):
                own = unflattened.axes, unflattened.placement, unflattened.access
                if self.gemm.heads.is_per_head(i):
                    yield HeadStore((self.arguments.add(f"out{i}", "result", *own),))
                else:
                    yield TensorStore((self.arguments.add(f"out{i}", "output", *own),))
                continue
            placement = self._written(tensor)
            access = access_of(placement.layout)
            if access.inner is not None and placement.layout.shape[access.inner] * tensor.dtype.itemsize % ALIGNMENT:
                access = replace(access, tma=False)  # 16 bytes at the end of a line would reach a Concat's next part
            yield TensorStore((self.arguments.add(f"out{i}", "output", OUTPUT_AXES, placement, access),))

    def _heads(self) -> Iterator[Visitor]:
        if head := self.gemm.region.epilogue.maths.head:
            yield WholeHeads((), head)

    def _reductions(self) -> Iterator[Visitor]:
        """The sizes of a reduction's buffers follow from the plan, so `place_partials` places them."""
        for i, reduction in enumerate(self.gemm.region.reductions):
            self.reductions[reduction] = self._reduction(i, reduction)
            yield self.reductions[reduction]

    def _reduction(self, number: int, reduction: ReductionRegion) -> Visitor:
        access, reducer = Access(DataType.Float, batch=tuple(range(len(self.gemm.batch)))), reducer_of(reduction)
        kind = ReduceAlongN if ("n" in reduction.roles) != self.swapped else ReduceAlongM
        axes = IndexAxis("MN"[kind.axis], PER_WARP), OUTPUT_AXES[1 - kind.axis]
        partials = tuple(Argument(f"{name}{number}", "partials", axes, access) for name in reducer.names)
        if isinstance(reducer, FirstExtreme):
            return ArgExtreme(partials, reducer)
        if not isinstance(reducer, OnlineSoftmax):
            return kind(partials, reduction.op)
        if stored := self.gemm.exponentials.get(reduction):
            bands = Argument(f"bands{number}", "result", (IndexAxis("N", PER_SLAB), OUTPUT_AXES[0]), access)
            own = access_of((placement := self._written(stored)).layout)
            if not self.gemm.options.uses_tma and size_of(self.gemm.n) * own.dtype.itemsize % ALIGNMENT:
                own = replace(own, tma=False)  # the warps would copy 16 bytes at the end of a line
            partials = self.arguments.add(f"exps{number}", "output", OUTPUT_AXES, placement, own), bands, *partials
        return Softmax(partials, reducer, bool(stored))

    def _picks(self) -> Iterator[Visitor]:
        axes, modes = (IndexAxis("row"), OUTPUT_AXES[0]), [(), self.gemm.m, *self.gemm.batch]
        for i, (node, tensors) in enumerate(zip(self.gemm.region.picks, self.gemm.picks, strict=True)):
            index, result = (x.placed(modes) for x in tensors)
            along = [Access(x.layout.dtype, "row", None, batch=access_of(x.layout).batch) for x in (index, result)]
            target = self.arguments.add(f"target{i}", "index", axes, index, along[0])
            yield Pick((target, self.arguments.add(f"picked{i}", "result", axes, result, along[1])), node.rule)

    def _block_ops(self) -> Iterator[Visitor]:
        gemm, along = self.gemm, 0 if self.swapped else 1
        for i, fused in enumerate(gemm.region.block_ops):
            arguments = []
            for node in fused.results:
                name, block, (tensor, columns) = f"{node.result.name}{i}", node.result.block, gemm.block_results[node]
                if block == 1:
                    arguments.append(self.arguments.add(name, "result", OUTPUT_AXES, self._written(tensor)))
                    continue
                axes = OUTPUT_AXES[1 - along], IndexAxis("MN"[along], block)
                access = Access(node.dtype, inner=None, batch=tuple(range(len(gemm.batch))))
                placement = tensor.placed([gemm.m, columns, *gemm.batch])
                arguments.append(self.arguments.add(name, "result", axes, placement, access))
            yield block_visitor(fused.results[0].op, along)(tuple(arguments))

    def _written(self, tensor: Strided) -> Placement:
        layout = _without_zero_strides(tensor.matrix([self.gemm.m, self.gemm.n, *self.gemm.batch]))
        if self.swapped:
            (m, n, *batch), (down, across, *others) = layout.shape, layout.strides
            layout = replace(layout, shape=(n, m, *batch), strides=(across, down, *others))
        return Placement(tensor.base, layout)

    def _partials(self, reduction: ReductionRegion, parts: int, kept: Index) -> tuple[Placement, int]:
        """The buffer of a reduction's partial results, and their count for each element over the whole batch."""
        space, batch = self.gemm.region.space, self.gemm.batch
        reduced = tuple(factor for factor in itertools.chain(*batch) if space.roles[factor.axis] in reduction.roles)
        part, results = SubAxis(-1, 1, parts), space.factors_of(*(x for x in RESULT_ROLES if x not in reduction.roles))
        tensor = Strided.fresh("partial", DataType.Float, dense((*reduced, part, *results)))
        layout = _without_zero_strides(tensor.matrix([(part,), kept, *batch]))
        return Placement(tensor.base, layout), parts * size_of(reduced)


def _without_zero_strides(layout: TensorLayout) -> TensorLayout:
    """Gives an axis of one element the stride that it would have in a row-major matrix."""
    row_stride, column_stride, *batch = layout.strides
    if row_stride and column_stride:
        return layout
    column_stride = column_stride or 1
    return replace(layout, strides=(row_stride or column_stride * layout.shape[1], column_stride, *batch))
