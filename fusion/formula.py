"""Straight-line maths on one element: an epilogue or a prologue. It names no tensor or size, so it can key a kernel."""

from dataclasses import dataclass

from matweld.fusion.dtypes import DataType
from matweld.fusion.pointwise import PointwiseOp


@dataclass(frozen=True)
class Total:
    """What the kernel has summed in fp32: a product, the second of a dual GEMM with `index` 1, or a reduction."""

    index: int = 0


@dataclass(frozen=True)
class Read:
    """The element of the formula's tensor input `index`."""

    index: int


@dataclass(frozen=True)
class Argument:
    """The run-time scalar `index`."""

    index: int


@dataclass(frozen=True)
class Literal:
    text: str  # `float.hex`: as floats, 0.0 would equal -0.0 and NaN would not equal itself

    @property
    def value(self) -> float:
        return float.fromhex(self.text)


@dataclass(frozen=True)
class Apply:
    op: PointwiseOp
    args: tuple[int, ...]


@dataclass(frozen=True)
class Round:
    dtype: DataType
    arg: int


Term = Total | Read | Argument | Literal | Apply | Round


@dataclass(frozen=True)
class Formula:
    """Terms refer to earlier terms by position. Each result is the term that one output takes."""

    terms: tuple[Term, ...]
    results: tuple[int, ...]

    @property
    def arguments(self) -> int:
        return sum(isinstance(term, Argument) for term in self.terms)
