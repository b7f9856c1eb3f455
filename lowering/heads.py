"""Tensors that are no matrix, because they cut the rows into sequences or the columns into heads.

A table of angles repeats for every head and sequence, and attention takes [B, H, S, D]. Such a tensor is unflattened:
its layout is [S, D, the batch's axes, B, H], and a kernel divides a row into B and S, and a column into H and D.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from matweld.codegen.launch import ALIGNMENT
from matweld.fusion.errors import ScheduleError
from matweld.fusion.formula import Read
from matweld.fusion.partition.epilogue_heads import HEAD_UNIT, WIDEST_HEAD, is_per_head
from matweld.fusion.partition.regions import MAX_BATCH_AXES, GemmRegion
from matweld.fusion.space import Index, SubAxis, size_of
from matweld.lowering.destinations import is_scattered
from matweld.lowering.geometry import Placements, Strided, access_of, runs
from matweld.lowering.options import Options
from matweld.runtime.steps import Placement
from matweld.scheduler.arguments import Access, IndexAxis
from matweld.scheduler.memory.tiles import WARP_ROWS


@dataclass(frozen=True)
class Unflattened:
    placement: Placement
    axes: tuple[IndexAxis, IndexAxis]
    access: Access


def period_of(tensor: Strided, n: Index) -> Index | None:
    """The inner one of two runs in which the tensor has N, if a kernel takes that as a head."""
    *outer, inner = runs(n, [tensor]) or [()]
    return inner if len(outer) == 1 and size_of(inner) % HEAD_UNIT == 0 and size_of(inner) <= WIDEST_HEAD else None


def unflattened(
    tensor: Strided, modes: Sequence[Index], by_tma: bool, head: Index = (), columns: Index | None = None
) -> Unflattened | None:
    """The tensor as an unflattened argument, if it has at most two runs of M and of N.

    With `head`, N is cut there. `columns` then stand in for the head in a tensor that is read through a map.
    """
    m, n, *batch = modes
    *sequences, rows = runs(m, [tensor]) or [()]
    head = head or period_of(tensor, n) or ()
    own = columns if columns is not None else head or n
    cut = [rows, own, *batch, sequences[0] if sequences else (), n[: -len(head)]]
    if len(sequences) > 1 or not tensor.fits(cut):
        return None
    placement = tensor.placed(cut)
    access, strides = access_of(placement.layout), placement.layout.strides
    varies = bool(strides[0] or strides[-2]), bool(strides[1] or strides[-1])
    is_aligned = access.tma and access.inner == 1 and size_of(own) * tensor.dtype.itemsize % ALIGNMENT == 0
    has_boxes = len(access.batch) <= MAX_BATCH_AXES and not (sequences and size_of(rows) % WARP_ROWS)
    access = replace(
        access,
        kind="whole" if all(varies) else "row" if varies[1] else "column",
        inner=access.inner or None,
        tma=is_aligned and has_boxes and by_tma,
        whole_units=is_aligned,
        period=size_of(head) if head else 0,
        has_sequences=bool(sequences),
    )
    axes = IndexAxis("S" if sequences else "M"), IndexAxis(str(size_of(own)) if head else "N")
    return Unflattened(placement, axes, access)


class Heads:
    """Says which of a GEMM's reads and outputs are unflattened. Unless the region has to do with heads, none is.

    In `reads`, a tensor that is read through a map has a factor of its own in the place of the head's.
    """

    def __init__(
        self, region: GemmRegion, reads: list[Strided], writes: list[Strided], placements: Placements, options: Options
    ) -> None:
        space, self.region, self.reads, self.writes = region.space, region, list(reads), writes
        self.m, self.n = space.factors_of("m"), space.factors_of("n")
        self.by_tma = options.uses_tma
        self.head = space.factors(space.head) if region.epilogue.maths.head else ()
        self.mapped: dict[int, Index] = {}
        for i, use in enumerate(region.epilogue.reads):
            if use.columns:
                own, stride = SubAxis(-1, 1, use.node.shape[-1]), placements[use.node].layout.strides[-1]
                strides = {factor: x for factor, x in reads[i].strides.items() if factor not in self.head}
                self.reads[i] = replace(reads[i], strides=strides | ({own: stride} if stride else {}))
                self.mapped[i] = (own,)
        may_unflatten = not options.params.swap_ab and not space.axes_of("group")
        has_periods = any(period_of(x, self.n) for x in reads)
        kept = (x for x, use in zip(writes, region.outputs, strict=True) if not is_scattered(use, space, placements))
        parts_output = not all(x.fits([self.m, self.n]) for x in kept)
        self.are_used = may_unflatten and bool(self.head or has_periods or parts_output)

    def unflattens_rows(self, tensor: Strided) -> bool:
        """Whether the tensor is the epilogue's, and leaves M whole."""
        is_own = any(tensor is x for x in (*self.reads, *self.writes))
        return self.are_used and is_own and len(runs(self.m, [tensor])) <= 2

    def columns(self, read: int) -> Index:
        return (*self.n[: -len(self.head)], *self.mapped[read]) if read in self.mapped else self.n

    def can_read(self, read: int, modes: Sequence[Index]) -> bool:
        return (read not in self.mapped and self.reads[read].fits(modes)) or bool(self.read(read, modes))

    def read(self, read: int, modes: Sequence[Index]) -> Unflattened | None:
        """None for a read that is a matrix, or that is neither that nor unflattened."""
        tensor = self.reads[read]
        if not self.are_used or (read not in self.mapped and tensor.fits(modes)):
            return None
        head = self.head if self.table(read) else ()
        return unflattened(tensor, modes, self.by_tma, head, self.mapped.get(read))

    def table(self, read: int) -> tuple[int, ...]:
        """The column that each of a head's takes, if the read is a table, which a thread loads for all its heads."""
        tensor, maths, width = self.reads[read], self.region.epilogue.maths, size_of(self.head)
        columns = self.region.epilogue.reads[read].columns
        repeats = tensor.varies(self.head) != tensor.varies(self.n[: -len(self.head)])
        if not self.head or not (columns or (repeats and tensor.fits([self.head]))):
            return ()
        if not columns:
            columns = tuple(range(width)) if tensor.varies(self.head) else (0,) * width
        # Groups of columns that no result depends on repeat the others, so that they take no loads of their own.
        live = maths.live_columns()[maths.terms.index(Read(read, self.region.epilogue.reads[read].columns))]
        groups = sorted({c // HEAD_UNIT for c in live}) or [0]
        taken = (g if g in groups else groups[(g - groups[0]) % len(groups)] for g in range(width // HEAD_UNIT))
        return tuple(c for g in taken for c in columns[g * HEAD_UNIT :][:HEAD_UNIT])

    def write(self, output: int, modes: Sequence[Index]) -> Unflattened | None:
        """None for an output that is a matrix."""
        tensor, is_per_head = self.writes[output], self.is_per_head(output)
        if tensor.fits(modes) and not is_per_head:
            return None
        head, columns = (self.head, ()) if is_per_head else ((), None)
        found = unflattened(tensor, modes, self.by_tma, head, columns) if self.are_used else None
        if found is None:
            raise ScheduleError(f"{tensor.name} is no matrix, and with swap_ab=True a kernel stores only those")
        return found

    def is_per_head(self, output: int) -> bool:
        return is_per_head(self.region.outputs[output].sub_axes, self.region.space)
