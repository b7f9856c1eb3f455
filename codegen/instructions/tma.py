"""The tensor memory accelerator. `x` is the coordinate along the contiguous axis."""

from matweld.codegen.instructions.sync import BARRIER
from matweld.codegen.ir import Instruction, Operand, Touch

_MAP = Operand("map", "TensorMap")
_AXES = ("x", "y", "z0", "z1", "z2")

prefetch_map = Instruction("prefetch_map", "hint", "prefetch.tensormap [$map];", (_MAP,), "tma")


def _box(rank: int) -> tuple[tuple[Operand, ...], str, str]:
    """A box's operands, its PTX, and the end of the instruction's name."""
    axes = _AXES[:rank]
    return (_MAP, *map(Operand, axes)), f"[$map, {{${', $'.join(axes)}}}]", f"_{rank}d" * (rank > 2)


def load(rank: int, multicast: bool = False) -> Instruction:
    box, text, suffix = _box(rank)
    operands = (Operand("to", touch=Touch("tma", write=True)), *box, BARRIER)
    ptx = f"cp.async.bulk.tensor.{rank}d.shared::cluster.global.mbarrier::complete_tx::bytes"
    if multicast:
        ptx += f".multicast::cluster\n[$to], {text}, [$barrier], $ctas;"
        operands += (Operand("ctas", "u16"),)
        return Instruction(f"tma_multicast{suffix}", "tma.load", ptx, operands, "cluster")
    return Instruction(f"tma_load{suffix}", "tma.load", f"{ptx}\n[$to], {text}, [$barrier];", operands, "tma")


def store(rank: int, evict_first: bool = False) -> Instruction:
    box, text, suffix = _box(rank)
    ptx = f"cp.async.bulk.tensor.{rank}d.global.shared::cta.bulk_group"
    if evict_first:
        policy = "{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0;"
        ptx = f"{policy}\n{ptx}.L2::cache_hint {text}, [$from], policy; }}"
    else:
        ptx += f" {text}, [$from];"
    return Instruction(f"tma_store{suffix}", "tma.store", ptx, (*box, Operand("from", touch=Touch("tma"))), "tma")


commit = Instruction("tma_commit", "tma.commit", "cp.async.bulk.commit_group;", feature="tma")


def wait_until_read(pending: int) -> Instruction:
    """Waits until all but `pending` groups of stores have read their shared memory."""
    ptx = f"cp.async.bulk.wait_group.read {pending};"
    return Instruction(f"tma_wait_read_{pending}", "tma.wait", ptx, feature="tma", facts=(pending,))
