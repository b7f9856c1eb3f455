"""The kernel IR: a tree of statements that the printer, the bank analyzer and the simulator all walk."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from matweld.codegen.expr import Element, Expr, Registers, Type, Value, Var, lift
from matweld.fusion.dtypes import DataType

# These name shared memory, or read it through a descriptor.
_REACHES_SHARED = re.compile(r"\.shared|wgmma\.mma_async|tcgen05\.(mma|cp)\b")


@dataclass(frozen=True)
class Touch:
    """How an operand reaches shared memory. `kind` selects the bank rule, as in `ld.b64` or `stmatrix.x4`."""

    kind: str
    write: bool = False


@dataclass(frozen=True)
class Operand:
    name: str
    type: Type = "u32"
    mode: Literal["in", "out", "inout"] = "in"
    count: int = 0  # so many registers in a row, passed as their first; 0 is one plain value
    touch: Touch | None = None


@dataclass(frozen=True)
class Instruction:
    """`ptx` names each operand as `$name`. `family` and `facts` tell the simulator what the text says."""

    name: str
    family: str
    ptx: str
    operands: tuple[Operand, ...] = ()
    feature: str | None = None  # what the target must have
    facts: tuple[object, ...] = ()

    def __post_init__(self) -> None:
        is_shared = _REACHES_SHARED.search(self.ptx) and not self.ptx.startswith("fence")
        if is_shared and not any(operand.touch for operand in self.operands):
            raise ValueError(f"{self.name} reaches shared memory, so one of its operands needs a `touch`")

    def __call__(self, *args: Value) -> "Issue":
        return Issue(self, tuple(lift(arg, operand.type) for arg, operand in zip(args, self.operands, strict=True)))


@dataclass(eq=False)
class Issue:
    instruction: Instruction
    args: tuple[Expr, ...]

    @property
    def touches(self) -> list[tuple[Touch, Expr]]:
        """Each access of shared memory, with its address or descriptor."""
        return [(o.touch, arg) for o, arg in zip(self.instruction.operands, self.args, strict=True) if o.touch]


@dataclass(eq=False)
class Let:
    var: Var
    value: Expr
    mutable: bool = False  # then the variable's bound holds throughout


@dataclass(eq=False)
class Declare:
    array: Registers


@dataclass(eq=False)
class Assign:
    target: Var | Element
    value: Expr


@dataclass(eq=False)
class For:
    var: Var
    start: Expr
    stop: Expr
    step: Expr
    unrolled: bool
    body: list["Statement"] = field(default_factory=list)


@dataclass(eq=False)
class If:
    condition: Expr
    body: list["Statement"] = field(default_factory=list)
    otherwise: list["Statement"] = field(default_factory=list)


@dataclass(eq=False)
class Comment:
    text: str


Statement = Issue | Let | Declare | Assign | For | If | Comment


def walk(body: Sequence[Statement]) -> Iterator[Statement]:
    for statement in body:
        yield statement
        if isinstance(statement, For | If):
            yield from walk(statement.body)
        if isinstance(statement, If):
            yield from walk(statement.otherwise)


@dataclass(frozen=True)
class Matrix:
    """The geometry of one kernel argument in memory, in elements: rows, columns and then the batch's axes."""

    dtype: DataType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0  # from the first element of the tensor that is passed

    @property
    def span(self) -> int:
        """Elements from the first to the last."""
        return 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))


@dataclass(frozen=True)
class Param:
    """A kernel parameter, and what to take from the launch's argument number `slot`."""

    var: Var
    slot: int


class PointerParam(Param):
    pass


class ScalarParam(Param):
    pass


@dataclass(frozen=True)
class SizeParam(Param):
    axis: int


@dataclass(frozen=True)
class StrideParam(Param):
    """In bytes."""

    axis: int


@dataclass(frozen=True)
class TensorMap:
    """The arguments of cuTensorMapEncodeTiled, less the address. The contiguous axis comes first."""

    itemsize: int
    sizes: tuple[int, ...]
    pitches: tuple[int, ...]  # in bytes, for all but the first axis
    box: tuple[int, int]  # it is one deep along any further axis
    swizzle: int
    rounds: bool  # a load rounds fp32 to TF32
    streams: bool = False  # it is read once from DRAM, which L2 then fetches 256 bytes at a time


@dataclass(frozen=True)
class MapParam(Param):
    inner_axis: int
    box: tuple[int, int]
    swizzle: int
    batch: tuple[int, ...] = ()  # the batch axes along which the tensor varies
    rounds: bool = False
    streams: bool = False

    def describe(self, matrix: Matrix) -> TensorMap:
        inner, outer, itemsize = self.inner_axis, 1 - self.inner_axis, matrix.dtype.itemsize
        sizes = matrix.shape[inner], matrix.shape[outer], *(matrix.shape[2 + axis] for axis in self.batch)
        # A single row may have any stride, but the map still needs a legal one.
        pitch = matrix.strides[outer] * itemsize if sizes[1] > 1 else -(-sizes[0] * itemsize // 16) * 16
        pitches = pitch, *(matrix.strides[2 + axis] * itemsize for axis in self.batch)
        return TensorMap(itemsize, sizes, pitches, self.box, self.swizzle, self.rounds, self.streams)


@dataclass(frozen=True)
class SharedBuffer:
    name: str
    offset: int
    size: int


@dataclass(eq=False)
class KernelIR:
    name: str
    summary: tuple[str, ...]
    params: tuple[Param, ...]
    buffers: tuple[SharedBuffer, ...]
    body: list[Statement]
    threads: int
    grid: Expr  # CTAs, in terms of the sizes
    cluster: int
    dependent_launch: bool
    launch_registers: int  # what setmaxnreg assumes that each thread starts with; 0 without it
    contracts: bool = True  # the compiler may join a multiplication and an addition, wherever it sees fit

    @property
    def smem_bytes(self) -> int:
        return max((buffer.offset + buffer.size for buffer in self.buffers), default=0)

    def integers(self, matrices: Sequence[Matrix]) -> dict[Var, int]:
        """The size and stride parameters of a launch."""
        values = {}
        for param in self.params:
            if isinstance(param, SizeParam):
                values[param.var] = matrices[param.slot].shape[param.axis]
            elif isinstance(param, StrideParam):
                values[param.var] = matrices[param.slot].strides[param.axis] * matrices[param.slot].dtype.itemsize
        return values

    def ctas(self, matrices: Sequence[Matrix]) -> int:
        return int(self.grid.evaluator(self.integers(matrices)))

    def __str__(self) -> str:
        from matweld.codegen.listing import listing  # the listing is written in terms of this module

        return listing(self)
