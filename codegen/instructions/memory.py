"""Ordinary loads and stores, cp.async, ldmatrix and stmatrix. Data moves as 32-bit words."""

from dataclasses import replace

from matweld.codegen.instructions.sync import BARRIER
from matweld.codegen.ir import Instruction, Operand, SmemAccess


def _words(bits: int) -> tuple[str, int]:
    return (f"v{bits // 32}.b32", bits // 32) if bits > 32 else (f"b{bits}", 1)


def _address(space: str, smem_access: SmemAccess) -> Operand:
    return Operand("address", smem_access=smem_access) if space == "shared" else Operand("address", "char*")


def _values(count: int) -> tuple[tuple[Operand, ...], str]:
    operands = tuple(Operand(f"word{i}") for i in range(count))
    return operands, "{" + ", ".join(f"${operand.name}" for operand in operands) + "}"


def load(space: str, bits: int) -> Instruction:
    """Loads 8 to 128 bits from `shared` or `global` memory.

    A shared load is volatile. Otherwise ptxas may move it under the guard of its use, and the bank report is wrong.
    """
    suffix, count = _words(bits)
    operands = (Operand("words", mode="out", count=count), _address(space, SmemAccess(f"ld.b{bits}")))
    ptx = f"ld{'.volatile' if space == 'shared' else ''}.{space}.{suffix} $words, [$address];"
    return Instruction(f"load_{space}_b{bits}", "ld", ptx, operands, facts=(space, bits))


def store(space: str, bits: int) -> Instruction:
    suffix, count = _words(bits)
    values, vector = _values(count)
    operands = (_address(space, SmemAccess(f"st.b{bits}", write=True)), *values)
    ptx = f"st.{space}.{suffix} [$address], {vector};"
    return Instruction(f"store_{space}_b{bits}", "st", ptx, operands, facts=(space, bits))


def store_in_cluster(bits: int) -> Instruction:
    """Stores 32 to 128 bits to any CTA of the cluster, and completes that many bytes on an mbarrier of that CTA."""
    suffix, count = _words(bits)
    values, vector = _values(count)
    operands = (_address("shared", SmemAccess(f"st.b{bits}", write=True)), *values, BARRIER)
    ptx = f"st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.{suffix}\n[$address], {vector}, [$barrier];"
    return Instruction(f"store_in_cluster_b{bits}", "st.async", ptx, operands, "cluster")


def copy_async(cache: str, bits: int) -> Instruction:
    """Copies from global to shared memory: 32 to 128 bits through L1 with `ca`, or 128 bits past it with `cg`."""
    operands = Operand("to", smem_access=SmemAccess(f"cp.async.{cache}.b{bits}", write=True)), Operand("from", "char*")
    ptx = f"cp.async.{cache}.shared.global [$to], [$from], {bits // 8};"
    return Instruction(f"copy_async_{cache}_b{bits}", "cp.async", ptx, operands, facts=(bits, bits // 8))


def copy_or_clear(cache: str) -> Instruction:
    """Writes 16 bytes, which are zeros unless the source `exists`."""
    whole = copy_async(cache, 128)
    ptx = f"{{ .reg .pred no; setp.eq.u32 no, $exists, 0;\ncp.async.{cache}.shared.global [$to], [$from], 16, no; }}"
    operands = *whole.operands, Operand("exists")
    return replace(whole, name=f"copy_async_{cache}", ptx=ptx, operands=operands, facts=(128, 16))


def copy_part() -> Instruction:
    """Writes 16 bytes, with zeros after the first `size`. With `.cg` this form would take twice the wavefronts."""
    whole = copy_async("ca", 128)
    ptx, operands = "cp.async.ca.shared.global [$to], [$from], 16, $size;", (*whole.operands, Operand("size"))
    return replace(whole, name="copy_async_part", ptx=ptx, operands=operands, facts=(128, 1))


prefetch = Instruction("prefetch_to_l1", "hint", "prefetch.global.L1 [$address];", (Operand("address", "char*"),))
prefetch_to_l2 = replace(prefetch, name="prefetch_to_l2", ptx="prefetch.global.L2 [$address];")
commit_copies = Instruction("commit_copies", "cp.async.commit", "cp.async.commit_group;")
arrive_after_copies = Instruction(
    "arrive_after_copies",
    "cp.async.arrive",
    "cp.async.mbarrier.arrive.noinc.shared::cta.b64 [$barrier];",
    (BARRIER,),
    "mbarrier",
)


def wait_for_copies(pending: int) -> Instruction:
    ptx = f"cp.async.wait_group {pending};"
    return Instruction(f"wait_for_copies_{pending}", "cp.async.wait", ptx, facts=(pending,))


def ldmatrix(count: int, transposed: bool = False) -> Instruction:
    form = f"x{count}.trans" if transposed else f"x{count}"
    operands = (Operand("words", mode="out", count=count), _address("shared", SmemAccess(f"ldmatrix.{form}")))
    ptx = f"ldmatrix.sync.aligned.m8n8.{form}.shared.b16 $words, [$address];"
    return Instruction(f"ldmatrix_{form.replace('.', '_')}", "ldmatrix", ptx, operands, facts=(count, transposed))


def stmatrix(count: int, transposed: bool = False) -> Instruction:
    form, (values, vector) = f"x{count}.trans" if transposed else f"x{count}", _values(count)
    operands = (_address("shared", SmemAccess(f"stmatrix.{form}", write=True)), *values)
    ptx = f"stmatrix.sync.aligned.m8n8.{form}.shared.b16 [$address], {vector};"
    return Instruction(f"stmatrix_{form.replace('.', '_')}", "stmatrix", ptx, operands, "stmatrix", (count, transposed))
