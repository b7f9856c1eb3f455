"""Hopper's warpgroup MMA, its shared-memory descriptors and its accumulator's layout."""

from dataclasses import dataclass

from matweld.codegen.expr import Expr, Function, Var
from matweld.codegen.ir import Instruction, Operand, Touch
from matweld.codegen.layout import Layout
from matweld.codegen.primitives import widen
from matweld.fusion.dtypes import DataType

MACRO_M, MACRO_K_BYTES = 64, 32
KINDS = {
    DataType.Half: "f16",
    DataType.BFloat16: "bf16",
    DataType.Float: "tf32",
    DataType.Float8_e4m3fn: "e4m3",
    DataType.Float8_e5m2: "e5m2",
}

# (lane, register) to the row within a warp's 16, and to the column.
FRAGMENT_ROW = Layout(((4, 8), (2, 2, 32)), ((0, 1), (0, 8, 0)))
FRAGMENT_COLUMN = Layout(((4, 8), (2, 2, 32)), ((2, 0), (1, 0, 8)))


@dataclass(frozen=True)
class OperandRead(Touch):
    """A read through a descriptor, of `rows` (M or N) by 32 bytes of K."""

    rows: int = 0
    k_major: bool = True


def macro_k(dtype: DataType) -> int:
    return MACRO_K_BYTES // dtype.itemsize


def mma(n: int, a: DataType, b: DataType, a_k_major: bool | None, b_k_major: bool) -> Instruction:
    """With None for `a_k_major`, A comes from registers, laid out as 16 columns of an accumulator are."""
    kinds, shape = (KINDS[a], KINDS[b]), f"m64n{n}k{macro_k(a)}"
    turned = [int(not k_major) for k_major in (a_k_major, b_k_major) if k_major is not None and a.itemsize == 2]
    ptx = (
        "{ .reg .pred add; setp.ne.b32 add, $accumulate, 0;\n"
        f"wgmma.mma_async.sync.aligned.{shape}.f32.{'.'.join(kinds)}\n"
        f"$d,\n$a, $b, add, {', '.join(map(str, [1, 1, *turned]))}; }}"
    )
    operands = (
        Operand("d", "float", "inout", n // 2),
        Operand("a", count=4)
        if a_k_major is None
        else Operand("a", "u64", touch=OperandRead("wgmma", rows=MACRO_M, k_major=a_k_major)),
        Operand("b", "u64", touch=OperandRead("wgmma", rows=n, k_major=b_k_major)),
        Operand("accumulate"),
    )
    # A sum of products may need several layouts in one kernel. R stands for registers.
    layout = f"_{'r' if a_k_major is None else 'nt'[a_k_major]}{'tn'[b_k_major]}"
    name = f"wgmma_{shape}" + layout * (any(turned) or a_k_major is None)
    return Instruction(name, "wgmma", ptx, operands, "wgmma", (n, kinds, a_k_major, b_k_major))


fence = Instruction("wgmma_fence", "wgmma.fence", "wgmma.fence.sync.aligned;", feature="wgmma")
commit = Instruction("wgmma_commit", "wgmma.commit", "wgmma.commit_group.sync.aligned;", feature="wgmma")

# No PTX at all: it keeps the compiler from moving a register's use above the wait that came before.
pin = Instruction("pin", "pin", "", (Operand("value", "float", "inout"),))


def wait(pending: int) -> Instruction:
    ptx = f"wgmma.wait_group.sync.aligned {pending};"
    return Instruction(f"wgmma_wait_{pending}", "wgmma.wait", ptx, feature="wgmma", facts=(pending,))


def descriptor(name: str, leading_bytes: int, stride_bytes: int, swizzle: int) -> Function:
    """The function from a shared address to a descriptor. Adding `n` to its result moves it on by `16 n` bytes."""
    fields = leading_bytes >> 4 << 16 | stride_bytes >> 4 << 32 | {128: 1, 64: 2, 32: 3}[swizzle] << 62
    address = Var("address")
    result: Expr = widen((address & 0x3FFFF) >> 4) | fields
    return Function(name, (address,), "u64", (), result)
