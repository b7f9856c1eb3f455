"""What the scheduler is told about a GEMM region."""

import math
from dataclasses import dataclass, fields, replace
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, NamedTuple

from matweld.codegen.expr import ceil_div
from matweld.codegen.primitives import issue_slots
from matweld.fusion import formula
from matweld.fusion.dtypes import FP4, FP8_TYPES, DataType
from matweld.fusion.formula import Apply, Formula, HeadSum, Round
from matweld.scheduler.arguments import Argument, ArgumentRole, scalars

if TYPE_CHECKING:
    from matweld.scheduler.epilogue.visitor import Visitor

MAX_SIZE = 2**31 - 2**16  # coordinates are 32-bit, and a tile may overhang the edge
MAX_SCALE_STRIDE = 2**30 - 1  # in bytes it fits 32 bits
SMALL_M = 192  # up to this M, a GEMM's time goes into reading its weights once
PROLOGUE_VECTORS = 3  # row and column inputs that wait in registers
EPILOGUE_VECTORS = 6  # likewise; a folded LayerNorm has two, and two more for each of a dual GEMM's weights


class MmaOperand(NamedTuple):
    """A as [M, K] or B as [N, K], with its block scales and with the vectors that its prologue reads.

    With `indices`, the lines of `values` are gathered: its rows if K is contiguous, and otherwise its K.
    """

    values: Argument
    scales: Argument | None = None
    vectors: tuple[Argument, ...] = ()
    indices: Argument | None = None

    @property
    def depth_name(self) -> str:
        argument, axis = self.extent(1)
        return argument.axes[axis].of

    @property
    def line_axis(self) -> int:
        """The axis that is not contiguous, and so the one that a gather indexes."""
        return 0 if self.values.access.inner else 1

    def extent(self, axis: int) -> tuple[Argument, int]:
        """The argument and the axis whose size is that of the operand's rows, or with 1 of its K."""
        return (self.indices, 0) if self.indices and axis == self.line_axis else (self.values, axis)


class MmaOperands(NamedTuple):
    """The operands of one product. In a dual GEMM, the side of the weights has two, which lie alike."""

    a: tuple[MmaOperand, ...]
    b: tuple[MmaOperand, ...]

    @property
    def every(self) -> tuple[MmaOperand, ...]:
        """A, B, and then a dual GEMM's second weight."""
        return self.a[0], self.b[0], *self.a[1:], *self.b[1:]

    @property
    def first(self) -> tuple[Argument, Argument]:
        return self.a[0].values, self.b[0].values


class PrologueMaths(NamedTuple):
    """What A passes through on its way to the MMA. The read at `position` is A, and the others are its vectors."""

    formula: Formula
    position: int


class Rescale(NamedTuple):
    """The accumulators are multiplied after so many `products`, by a constant or else by the last scalar."""

    products: int
    constant: formula.Literal | None


class Ragged(NamedTuple):
    """A grouped product cuts the activations' rows, with the groups as the weights' only batch axis, or else K, with
    the groups as the batch. `bounds` is the table of tiles for the first, and the offsets for the second."""

    cuts_k: bool
    bounds: Argument


@dataclass(frozen=True)
class Signature:
    """All that a kernel is specialised on besides its params. It holds no size.

    The `products` add up. `loads` has a visitor for each read of the `epilogue`, and `stores` one for each result.
    """

    dtype: DataType  # of the MMA's A
    products: tuple[MmaOperands, ...]
    epilogue: Formula
    loads: tuple["Visitor", ...]
    stores: tuple["Visitor", ...]
    prologue: PrologueMaths | None = None
    rescale: Rescale | None = None
    batch_rank: int = 0
    batch_invariant: bool = False
    ragged: Ragged | None = None
    interleaved: tuple[int, ...] = ()  # if a dual GEMM's weights are every other row of B, the first row of each
    parts: tuple["Signature", ...] = ()  # of a launch of several GEMMs: see `JoinedSignature`
    positions: tuple[tuple[int, ...], ...] = ()  # of each part's arguments, among those of that launch

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash(tuple(getattr(self, field.name) for field in fields(self)))

    @lru_cache(maxsize=1024)  # noqa: B019
    def interned(self) -> "Signature":
        """Returns the first of the signatures that equal this one. It has its derived values, and compares at once."""
        return self

    @cached_property
    def arguments(self) -> tuple[Argument, ...]:
        """A launch's arguments, in their order. The scalars are the epilogue's, the prologue's and the rescale's."""
        operands = (x for product in self.products for x in product.every)
        tensors = [tensor for x in operands for tensor in (x.values, x.scales, *x.vectors, x.indices) if tensor]
        tensors += [self.ragged.bounds] if self.ragged else []
        tensors += [argument for visitor in self.visitors for argument in visitor.arguments]
        count = self.epilogue.arguments + (self.prologue.formula.arguments if self.prologue else 0)
        if self.rescale and self.rescale.constant is None:
            count += 1
        return *tensors, *scalars(count)

    def having(self, role: ArgumentRole) -> list[Argument]:
        return self._by_role.get(role, [])

    @cached_property
    def _by_role(self) -> dict[ArgumentRole, list[Argument]]:
        return {x.role: [other for other in self.arguments if other.role == x.role] for x in self.arguments}

    @cached_property
    def visitors(self) -> tuple["Visitor", ...]:
        return self.loads + self.stores

    @property
    def layout(self) -> str:
        pairs = (product.first for product in self.products)
        return " + ".join("NT"[a.access.inner == 1] + "TN"[b.access.inner == 1] for a, b in pairs)

    @cached_property
    def weight_side(self) -> int:
        """1 if the weights are B, and lie along N. With swap_ab it is 0, and the kernel computes the transpose."""
        return 0 if self.products[0].a[0].values.role == "weights" else 1

    @cached_property
    def a_parts(self) -> int:
        return len(self.products[0].a)

    @cached_property
    def b_parts(self) -> int:
        return 2 if self.interleaved else len(self.products[0].b)

    @cached_property
    def gathered_side(self) -> int | None:
        return next((side for side in (0, 1) if self.products[0][side][0].indices), None)

    @cached_property
    def ragged_side(self) -> int | None:
        """Whether groups cut the kernel's M or its N."""
        return 1 - self.weight_side if self.ragged and not self.ragged.cuts_k else None

    @property
    def has_ragged_k(self) -> bool:
        return bool(self.ragged and self.ragged.cuts_k)

    @cached_property
    def weight_count(self) -> int:
        return self.a_parts * self.b_parts

    @cached_property
    def promotes(self) -> bool:
        """The tensor cores sum FP8 in about 14 bits, so each step's sum is promoted to an fp32 accumulator."""
        return self.dtype in FP8_TYPES

    @property
    def has_block_scales(self) -> bool:
        """Whether FP8 operands have block scales. NVFP4's scales are operands of its MMA."""
        return self.promotes and bool(self.having("scales"))

    @property
    def is_nvfp4(self) -> bool:
        """Under NVFP4, K counts bytes, of two values each."""
        return self.dtype is FP4

    @cached_property
    def is_bare(self) -> bool:
        """Whether the kernel only stores the product."""
        stores_one = len(self.epilogue.terms) == len(self.stores) == len(self.having("output")) == 1
        return stores_one and not self.prologue

    @cached_property
    def epilogue_issue_slots(self) -> float:
        """What the epilogue's arithmetic takes for one element."""
        return _issue_slots(self.epilogue) + sum(visitor.issue_slots for visitor in self.visitors)

    @cached_property
    def prologue_issue_slots(self) -> float:
        """What the prologue takes for one element of A, with its way in and out of registers."""
        return 3 + _issue_slots(self.prologue.formula) + len(self.products[0].a[0].vectors) if self.prologue else 0


def _issue_slots(maths: Formula) -> float:
    """In a formula on heads, a term counts for the share of a thread's elements for which it is computed."""
    slots = [issue_slots(x.op) if isinstance(x, Apply) else 2 * isinstance(x, Round) for x in maths.terms]
    if not maths.head:
        return sum(slots)
    per_head = maths.per_head(())
    shares = ((4 if i in per_head else len(live)) / maths.head for i, live in enumerate(maths.live_columns()))
    sums = sum(isinstance(term, HeadSum) for term in maths.terms) * (0.6 + 16 / maths.head)
    return sums + sum(own * share for own, share in zip(slots, shares, strict=True))


@dataclass(frozen=True)
class Problem:
    """A grouped product counts as a batch of its mean group."""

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
        """The rows of the activations, which is the M of the fusion as it was written."""
        return self.m if self.signature.weight_side else self.n

    def with_tokens(self, tokens: int) -> "Problem":
        return replace(self, m=tokens) if self.signature.weight_side else replace(self, n=tokens)

    @property
    def weight_reuse(self) -> int:
        """The rows that each weight is multiplied with."""
        return self.tokens * (1 if self.signature.having("weights")[-1].access.batch else self.batches)

    @property
    def has_small_m(self) -> bool:
        return self.weight_reuse <= SMALL_M

    def tiles(self, extents: tuple[int, int]) -> tuple[float, float]:
        """The rows and columns of tiles that cover one matrix. Uneven groups leave half a tile empty on average."""
        rows, columns = (
            max(1, size / extent + 0.5) if side == self.signature.ragged_side else ceil_div(size, extent)
            for side, (size, extent) in enumerate(zip((self.m, self.n), extents, strict=True))
        )
        return rows, columns

    def tile_count(self, extents: tuple[int, int]) -> int:
        return math.ceil(self.batches * math.prod(self.tiles(extents)))

    def bytes_of(self, role: ArgumentRole) -> int:
        """The bytes of the epilogue's whole tensors that have this role."""
        itemsizes = (x.dtype.itemsize for x in self.signature.having(role) if x.access.kind == "whole")
        return self.batches * self.m * self.n * sum(itemsizes)
