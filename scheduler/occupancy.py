"""Estimates of what ptxas will make of a plan: whether it spills, and how many of its CTAs fit an SM."""

from matweld.codegen.expr import round_up
from matweld.scheduler.plan import SM_REGISTERS, WORKING_REGISTERS, Plan

RESERVED_BYTES = 1024  # of shared memory, which the driver adds for each CTA


def may_spill(plan: Plan) -> bool:
    """Legal, but short of registers by margins that were read off ptxas's logs."""
    signature, slab = plan.signature, plan.slab_columns // 2
    boxes = plan.a.chunks + plan.b.chunks
    if plan.producer_registers and boxes > plan.producer_registers // 3:
        return True
    needed = plan.accumulators + sum(map(plan.vector_registers, plan.prefetched)) + WORKING_REGISTERS
    if signature.promotes and needed - 4 + plan.macro_n // 2 + scale_registers(plan) > plan.registers:
        return True
    if signature.prologue:
        vectors = sum(map(plan.vector_registers, signature.vector_slots))
        words = 4 * plan.macros_m * (plan.k_steps + 2)
        if needed + vectors + words + min(40, signature.prologue_slots) > plan.registers:
            return True
    if not signature.is_bare:
        needed += sum(map(plan.totals, signature.partial_slots)) + slab // 2 * len(signature.reductions)
        needed += slab // 2 * bool(plan.copied)
        held = len(signature.quantized) * plan.accumulators // signature.weights  # as the accumulators go
        needed += max(0, held - plan.accumulators)
        reads = [signature.slots[slot] for slot in plan.direct if slot in signature.read_slots]
        direct = sum(slab + 8 + (0 if read.pairs else slab // 2) for read in reads)  # lone values load unpacked
        tensors = len(plan.staged_inputs) + len(signature.writes) - 2
        needed += 4 + direct + max(0, tensors) * slab // 2 + max(0, slab - 32)
        if signature.maths_slots > 20:  # ptxas interleaves long maths over a whole slab
            needed += slab * min(6, int(signature.maths_slots) // 7)
    return needed > plan.registers


def scale_registers(plan: Plan) -> int:
    """What one macro's factors take in a thread."""
    granules = {tile.side: tile.granule for tile in plan.scales.values()}
    columns = plan.macro_n // max(4, granules[1]) if 1 in granules else 1
    return columns * (1 + (granules.get(0) == 1)) if granules else 0


def ctas_by_registers(plan: Plan) -> int:
    """How many fit an SM at once, with the registers that ptxas usually takes."""
    if plan.producer_registers:
        return 1
    words = 8 * plan.macros_m * plan.k_steps * bool(plan.signature.prologue)
    registers = plan.held + scale_registers(plan) + words + (26 if plan.signature.is_bare else 40)
    return max(1, SM_REGISTERS // (round_up(registers, 8) * plan.threads))


def stages_for(plan: Plan, ctas: int) -> int:
    """The most with which so many fit an SM's shared memory."""
    return ((plan.target.smem_bytes + RESERVED_BYTES) // ctas - RESERVED_BYTES - plan.other_bytes) // plan.stage_bytes


def ctas_per_sm(plan: Plan) -> int:
    return next(
        ctas for ctas in range(ctas_by_registers(plan), 0, -1) if ctas == 1 or plan.stages <= stages_for(plan, ctas)
    )
