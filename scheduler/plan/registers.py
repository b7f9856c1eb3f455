"""Estimates of a thread's registers, which each family's `may_spill` adds up. They were read off ptxas's logs."""

from matweld.fusion.formula import HeadSum
from matweld.scheduler.plan.kernel import Plan
from matweld.scheduler.plan.mainloop import WORKING_REGISTERS


def epilogue_registers(plan: Plan) -> int:
    """What the epilogue takes beside the accumulators, its vectors and the working registers."""
    signature, slab = plan.signature, plan.slab_columns // 2
    if signature.is_bare:
        return 0
    needed = 4 + sum(visitor.registers(plan) for visitor in signature.visitors) + max(0, slab - 32)
    needed += max(0, sum(visitor.retained_registers(plan) for visitor in signature.visitors) - plan.accumulators)
    needed += max(0, len(plan.staged_inputs + plan.pipelined_inputs) + len(signature.having("output")) - 2) * slab // 2
    maths = signature.epilogue
    if plan.warp_columns > maths.head and any(isinstance(term, HeadSum) for term in maths.terms):
        needed += maths.head // 4  # ptxas keeps the norm's weights for a row's next head
    if plan.copied:
        needed += slab // 2
    if signature.epilogue_issue_slots > 20:  # ptxas interleaves long maths over a whole slab
        needed += slab * min(6, int(signature.epilogue_issue_slots) // 7) + 12 * bool(plan.pipelined_inputs)
    return needed


def lone_tensors(plan: Plan) -> int:
    """Counts the tensors that move one element at a time. ptxas keeps their offsets for the next strip."""
    return sum(not x.access.tma for x in plan.copied) + sum(not x.access.pairs for x in plan.direct)


def scale_registers(plan: Plan) -> int:
    """What the factors of one run of `promoted_columns` take in a thread."""
    granules = {tile.side: tile.granule for tile in plan.scales.values()}
    columns = plan.promoted_columns // max(4, granules[1]) if 1 in granules else 1
    return columns * (1 + (granules.get(0) == 1)) if granules else 0


def working_registers(plan: Plan) -> int:
    bounds = 4 * bool(plan.signature.ragged and not plan.signature.is_bare)  # which a dense kernel has as constants
    return sum(visitor.main_loop_registers(plan) for visitor in plan.signature.visitors) + WORKING_REGISTERS + bounds
