"""The kernel IR: a tree of statements that the printer, the bank analyzer and the simulator all walk."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from matweld.codegen.expr import Element, Expr, ExprLike, Registers, Type, Var, lift
from matweld.codegen.launch import Launch

# PTX that matches this either names shared memory, or reads it through a matrix descriptor.
_REACHES_SHARED = re.compile(r"\.shared|wgmma\.mma_async|tcgen05\.(mma|cp)\b")


@dataclass(frozen=True)
class SmemAccess:
    """How an operand reaches shared memory. `kind` selects the bank rule, as in `ld.b64` or `stmatrix.x4`."""

    kind: str
    write: bool = False


@dataclass(frozen=True)
class Operand:
    name: str
    type: Type = "u32"
    mode: Literal["in", "out", "inout"] = "in"
    count: int = 0  # the length of a register vector, passed as its first element; 0 means one plain value
    smem_access: SmemAccess | None = None


@dataclass(frozen=True)
class Instruction:
    """A PTX instruction. `ptx` names each operand as `$name`; `family` and `facts` describe it to the simulator."""

    name: str
    family: str
    ptx: str
    operands: tuple[Operand, ...] = ()
    feature: str | None = None  # the feature that the target must have
    facts: tuple[object, ...] = ()

    def __post_init__(self) -> None:
        is_shared = _REACHES_SHARED.search(self.ptx) and not self.ptx.startswith("fence")
        if is_shared and not any(operand.smem_access for operand in self.operands):
            raise ValueError(f"{self.name} reaches shared memory, so one of its operands needs a `smem_access`")

    def __call__(self, *args: ExprLike) -> "InstructionCall":
        return InstructionCall(
            self, tuple(lift(arg, operand.type) for arg, operand in zip(args, self.operands, strict=True))
        )


@dataclass(eq=False)
class InstructionCall:
    instruction: Instruction
    args: tuple[Expr, ...]

    @property
    def smem_accesses(self) -> list[tuple[SmemAccess, Expr]]:
        """Lists each shared-memory access with its address or descriptor."""
        return [
            (o.smem_access, arg) for o, arg in zip(self.instruction.operands, self.args, strict=True) if o.smem_access
        ]


@dataclass(eq=False)
class Let:
    var: Var
    value: Expr
    mutable: bool = False  # if so, the variable's bound holds for every value that it is assigned
    counted_as: Expr | None = None  # a simpler value, with which a launch makes the same accesses of shared memory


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
    # The variable's next value, if it is found at run time. Over a launch, the trips are still those that `step` gives.
    following: Expr | None = None


@dataclass(eq=False)
class If:
    condition: Expr
    body: list["Statement"] = field(default_factory=list)
    otherwise: list["Statement"] = field(default_factory=list)


@dataclass(eq=False)
class Comment:
    text: str


class Remark(Comment):
    """A comment on the next statement alone, printed on that statement's line if there is room."""


Statement = InstructionCall | Let | Declare | Assign | For | If | Comment


def walk(body: Sequence[Statement]) -> Iterator[Statement]:
    for statement in body:
        yield statement
        if isinstance(statement, For | If):
            yield from walk(statement.body)
        if isinstance(statement, If):
            yield from walk(statement.otherwise)


def own_expressions(statement: Statement) -> list[Expr]:
    """Those that a statement holds itself, without the statements of its body."""
    parts = statement.args if isinstance(statement, InstructionCall) else vars(statement).values()
    return [part for part in parts if isinstance(part, Expr)]


def expressions(body: Sequence[Statement]) -> Iterator[Expr]:
    """Yields every node of every statement's expressions."""
    return (node for statement in walk(body) for expr in own_expressions(statement) for node in expr.walk())


@dataclass(frozen=True)
class SharedBuffer:
    name: str
    offset: int
    size: int
    purpose: str = ""  # a comment in the printed kernel


def shared_bytes(buffers: Iterable[SharedBuffer]) -> int:
    return max((buffer.offset + buffer.size for buffer in buffers), default=0)


@dataclass(eq=False)
class KernelIR:
    name: str
    summary: tuple[str, ...]
    launch: Launch
    buffers: tuple[SharedBuffer, ...]
    body: list[Statement]
    fmad: bool = True  # whether the compiler may contract a multiplication and an addition into an FMA

    def __str__(self) -> str:
        from matweld.codegen.listing import listing  # the listing is written in terms of this module

        return listing(self)
