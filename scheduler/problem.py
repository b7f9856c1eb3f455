"""What the scheduler is told about a GEMM region."""

import bisect
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple

from matweld.codegen.expr import round_up
from matweld.codegen.primitives import issue_slots
from matweld.fusion import formula
from matweld.fusion.dtypes import FP4, FP8_TYPES, SCALE_BLOCK, DataType
from matweld.fusion.formula import Apply, Formula, Round
from matweld.fusion.pointwise import PointwiseOp

MAX_SIZE = 2**31 - 2**16  # coordinates are 32-bit, and a tile may overhang the edge
MAX_SCALE_STRIDE = 2**30 - 1  # in bytes it fits 32 bits
M_BUCKETS = (16, 32, 64, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096)
FEW_ROWS = 192
FEW_BUCKETS = (128, 1024, 4096)
PREFETCHED_VECTORS = 3  # row and column inputs that wait in registers, for the epilogue and again for a prologue


@dataclass(frozen=True)
class Access:
    """How a matrix lies in memory. A `row` is the same in every row, and a `column` in every column."""

    dtype: DataType
    kind: Literal["row", "column", "whole"] = "whole"
    inner: int | None = 1  # the axis along which elements are neighbours
    pairs: bool = False  # neighbouring columns can move as one aligned unit
    tma: bool = False
    batch: tuple[int, ...] = ()  # the batch axes along which it varies
    # Of an operand that cp.async loads: 16 bytes divide its contiguous extent, and beyond that 128 its pitches.
    whole_units: bool = False
    whole_lines: bool = False


@dataclass(frozen=True)
class Prologue:
    """Maths between shared memory and the MMA. Its read number `whole` is A, and the others are `vectors`.

    Where A is both weights of a dual GEMM, each has vectors of its own, which lie alike.
    """

    maths: Formula
    whole: int
    vectors: tuple[Access, ...]


class Rescale(NamedTuple):
    """The accumulator is multiplied after so many `products`, by a constant or else by the last scalar."""

    products: int
    constant: formula.Literal | None


class Reduce(NamedTuple):
    """Over M if `axis` is 0, and over N if it is 1."""

    op: PointwiseOp
    axis: int


@dataclass(frozen=True)
class Signature:
    """All that a kernel is specialised on besides its params. It holds no size.

    Each of `products` is an A and a B, and they add up. A dual GEMM is one product with a second weight, which is
    another B or, if `swapped`, another A.

    A launch's arguments, by slot, are each A as [M, K] with its B as [N, K], the prologue's vectors as [M, K], the
    operands' scales as [rows or their blocks, blocks of K], the reads and the writes as [M, N], each reduction's
    partial results as [parts, N or M], each quantised output as [M, N] with its scales as [rows, blocks], and then
    the scalars. Every matrix has `batch_rank` more axes.
    """

    dtype: DataType  # of the MMA's A
    products: tuple[tuple[Access, ...], ...]
    epilogue: Formula  # with a result for each write, each reduction and each quantised output
    reads: tuple[Access, ...]
    writes: tuple[Access, ...]
    reductions: tuple[Reduce, ...] = ()
    prologue: Prologue | None = None
    rescale: Rescale | None = None
    batch_rank: int = 0
    swapped: bool = False  # it computes the transpose of the graph's product, whose B is its A
    scales: tuple[Access | None, ...] = ()  # of each FP8 operand's blocks
    quantized: tuple[Access, ...] = ()
    batch_invariant: bool = False

    @property
    def layout(self) -> str:
        return " + ".join("NT"[a.inner == 1] + "TN"[b.inner == 1] for a, b, *_ in self.products)

    @property
    def weights(self) -> int:
        """2 for a dual GEMM."""
        return len(self.products[0]) - 1

    @property
    def a_parts(self) -> int:
        return self.weights if self.swapped else 1

    @property
    def b_parts(self) -> int:
        return 1 if self.swapped else self.weights

    @property
    def promotes(self) -> bool:
        """The tensor cores sum FP8 in about 14 bits, so each step's sum moves on to an fp32 accumulator."""
        return self.dtype in FP8_TYPES

    @property
    def has_block_scales(self) -> bool:
        """Those of FP8."""
        return self.promotes and bool(self.scales)

    @property
    def is_nvfp4(self) -> bool:
        """Then K counts bytes, and each operand's scales are [rows, K / 8]."""
        return self.dtype is FP4

    def sides(self, product: int) -> tuple[list[int], list[int]]:
        """The slots of a product's A, and of its B."""
        a, b, *second = self.product_slots[product]
        return ([a, *second], [b]) if self.swapped else ([a], [b, *second])

    def scaled_rows(self, side: int) -> int:
        """The rows of A or B that share a scale: one, or a block of FP8 weights."""
        return 1 if side == self.swapped or self.is_nvfp4 else SCALE_BLOCK

    @property
    def is_bare(self) -> bool:
        """The kernel only stores the product."""
        return len(self.epilogue.terms) == len(self.epilogue.results) == len(self.writes) == 1 and not self.prologue

    @cached_property
    def slots(self) -> tuple[Access, ...]:
        batch = tuple(range(self.batch_rank))
        partials = [Access(DataType.Float, batch=batch)] * len(self.reductions)
        quantized = itertools.chain(*((x, Access(DataType.Float, inner=None, batch=batch)) for x in self.quantized))
        inputs = *itertools.chain(*self.products), *self._vectors, *filter(None, self.scales), *self.reads
        return *inputs, *self.writes, *partials, *quantized

    @property
    def _vectors(self) -> tuple[Access, ...]:
        return self.prologue.vectors * self.a_parts if self.prologue else ()

    @cached_property
    def product_slots(self) -> list[range]:
        size = 1 + self.weights
        return [range(i * size, (i + 1) * size) for i in range(len(self.products))]

    @cached_property
    def vector_slots(self) -> range:
        return _after(self.product_slots[-1], len(self._vectors))

    @cached_property
    def scale_slots(self) -> dict[int, int]:
        """By the slot of the operand."""
        scaled = (slot for slot, access in enumerate(self.scales) if access)
        return {operand: slot for slot, operand in enumerate(scaled, start=self.vector_slots.stop)}

    @cached_property
    def read_slots(self) -> range:
        return _after(_after(self.vector_slots, len(self.scale_slots)), len(self.reads))

    @cached_property
    def write_slots(self) -> range:
        return _after(self.read_slots, len(self.writes))

    @cached_property
    def partial_slots(self) -> range:
        return _after(self.write_slots, len(self.reductions))

    @cached_property
    def quantized_slots(self) -> range:
        """Of the values. Their scales are in the next slot."""
        return _after(self.partial_slots, 2 * len(self.quantized))[::2]

    @cached_property
    def scalar_slots(self) -> range:
        """The epilogue's, the prologue's, and the rescaling factor."""
        factors = self.rescale is not None and self.rescale.constant is None
        before = self.prologue.maths.arguments if self.prologue else 0
        return _after(range(len(self.slots)), self.epilogue.arguments + before + factors)

    @cached_property
    def maths_slots(self) -> float:
        """Issue slots that the epilogue's maths takes for one element."""
        reductions = sum(2 if reduce.axis else 3.5 for reduce in self.reductions)
        return maths_slots(self.epilogue) + reductions + 4 * len(self.quantized)

    @cached_property
    def prologue_slots(self) -> float:
        """The same for an element of A, with its way in and out of registers."""
        return 3 + maths_slots(self.prologue.maths) + len(self.prologue.vectors) if self.prologue else 0

    @cached_property
    def names(self) -> dict[int, str]:
        """Of a launch's arguments in the printed kernel."""
        operands = ["a", "b"] if self.weights == 1 else ["a0", "b", "a1"] if self.swapped else ["a", "b0", "b1"]
        if len(self.products) > 1:
            operands = [f"{name}{i}" for i in range(len(self.products)) for name in operands]
        names = dict(enumerate(operands))
        names |= {slot: f"{operands[operand]}_scales" for operand, slot in self.scale_slots.items()}
        for i, slot in enumerate(self.quantized_slots):
            names |= {slot: f"quantized{i}", slot + 1: f"quantized{i}_scales"}
        names |= {slot: f"a_{self.slots[slot].kind}{i}" for i, slot in enumerate(self.vector_slots)}
        names |= {slot: f"{self.slots[slot].kind}{i}".replace("whole", "in") for i, slot in enumerate(self.read_slots)}
        for name, slots in (("out", self.write_slots), ("partial", self.partial_slots), ("scalar", self.scalar_slots)):
            names |= {slot: f"{name}{i}" for i, slot in enumerate(slots)}
        return names


def _after(slots: range, count: int) -> range:
    return range(slots.stop, slots.stop + count)


def maths_slots(maths: Formula) -> float:
    return sum(issue_slots(term.op) if isinstance(term, Apply) else 2 * isinstance(term, Round) for term in maths.terms)


@dataclass(frozen=True)
class Problem:
    signature: Signature
    m: int
    n: int
    depths: tuple[int, ...]  # each product's K
    pitch_alignments: tuple[int, int]  # the largest power of two, up to 128, that divides A's and B's pitch in bytes
    batches: int = 1

    @property
    def k(self) -> int:
        return sum(self.depths)

    @property
    def tokens(self) -> int:
        """The fusion's own M."""
        return self.n if self.signature.swapped else self.m

    def with_tokens(self, tokens: int) -> "Problem":
        return replace(self, n=tokens) if self.signature.swapped else replace(self, m=tokens)

    @property
    def uses(self) -> int:
        """The rows that each weight meets."""
        weights = self.signature.products[-1][not self.signature.swapped]
        return self.tokens * (1 if weights.batch else self.batches)

    @property
    def has_few_rows(self) -> bool:
        """Then the time goes into reading the weights, once."""
        return self.uses <= FEW_ROWS

    def bytes_of(self, tensors: tuple[Access, ...]) -> int:
        """Of those that have the output's shape."""
        return self.batches * self.m * self.n * sum(x.dtype.itemsize for x in tensors if x.kind == "whole")


def bucket(m: int, pitched: Sequence[Access], step: int = 0) -> int:
    """The M that the heuristic plans for, so that a changing batch size meets few kernels.

    `pitched` are the outputs whose pitch is M. Those that TMA cannot take need kernels of their own, so both kinds get
    fewer buckets. `step` leads to a neighbouring bucket, unless M is the one that its own is planned for.
    """
    sizes = M_BUCKETS if not pitched else M_BUCKETS[2:] if all(x.tma for x in pitched) else FEW_BUCKETS
    if m > sizes[-1]:
        return round_up(m, 128)
    return m if m in sizes else sizes[min(max(bisect.bisect(sizes, m) + step, 0), len(sizes) - 1)]
