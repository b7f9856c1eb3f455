"""The tensor memory accelerator. `x` is the coordinate along the contiguous axis."""

from matweld.codegen.instructions.sync import BARRIER
from matweld.codegen.ir import Instruction, Operand, SmemAccess

_MAP = Operand("map", "TensorMap")
_AXES = ("x", "y", "z0", "z1", "z2")

prefetch_map = Instruction("prefetch_map", "hint", "prefetch.tensormap [$map];", (_MAP,), "tma")


def _box(rank: int) -> tuple[tuple[Operand, ...], str, str]:
    """Returns a box's operands, its PTX, and the suffix of the instruction's name."""
    axes = _AXES[:rank]
    return (_MAP, *map(Operand, axes)), f"[$map, {{${', $'.join(axes)}}}]", f"_{rank}d" if rank > 2 else ""


def _hinted(opcode: str, operands: str, evict_first: bool) -> str:
    if not evict_first:
        return f"{opcode}{operands};"
    policy = "{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0;"
    return f"{policy}\n{opcode}.L2::cache_hint{operands}, policy; }}"


def load(rank: int, multicast: bool = False, evict_first: bool = False, scope: str = "cluster") -> Instruction:
    """Loads a box. On sm_120a, ptxas turns a load with cluster `scope` into a call, and then ignores setmaxnreg."""
    box, text, suffix = _box(rank)
    suffix += "_once" if evict_first else ""
    operands = (Operand("to", smem_access=SmemAccess("tma", write=True)), *box, BARRIER)
    ptx = f"cp.async.bulk.tensor.{rank}d.shared::{scope}.global.mbarrier::complete_tx::bytes"
    if multicast:
        ptx = _hinted(f"{ptx}.multicast::cluster", f"\n[$to], {text}, [$barrier], $ctas", evict_first)
        operands += (Operand("ctas", "u16"),)
        return Instruction(f"tma_multicast{suffix}", "tma.load", ptx, operands, "cluster")
    ptx = _hinted(ptx, f"\n[$to], {text}, [$barrier]", evict_first)
    return Instruction(f"tma_load{suffix}", "tma.load", ptx, operands, "tma")


def prefetch(rank: int) -> Instruction:
    """Has L2 fetch a box."""
    box, text, suffix = _box(rank)
    return Instruction(
        f"tma_prefetch{suffix}", "hint", f"cp.async.bulk.prefetch.tensor.{rank}d.L2.global {text};", box, "tma"
    )


def store(rank: int, evict_first: bool = False) -> Instruction:
    box, text, suffix = _box(rank)
    ptx = _hinted(f"cp.async.bulk.tensor.{rank}d.global.shared::cta.bulk_group", f" {text}, [$from]", evict_first)
    return Instruction(
        f"tma_store{suffix}", "tma.store", ptx, (*box, Operand("from", smem_access=SmemAccess("tma"))), "tma"
    )


commit = Instruction("tma_commit", "tma.commit", "cp.async.bulk.commit_group;", feature="tma")


def wait_until_read(pending: int) -> Instruction:
    """Waits until all but `pending` groups of stores have read their shared memory."""
    ptx = f"cp.async.bulk.wait_group.read {pending};"
    return Instruction(f"tma_wait_read_{pending}", "tma.wait", ptx, feature="tma", facts=(pending,))
