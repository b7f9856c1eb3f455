"""Bank conflicts of a whole kernel, from its IR."""

from collections.abc import Iterator, Sequence

import numpy as np

from matweld.analysis.banks.report import AccessReport, BankReport, Place, Sample, Skipped
from matweld.analysis.banks.rules import CORE_MATRICES, Flags, Integers, Unanalysed, cost_of, rule_of
from matweld.analysis.descriptors import unit_addresses
from matweld.analysis.executions import Executions, LaunchValues, Scope
from matweld.codegen.instructions.mma import OperandRead
from matweld.codegen.ir import For, If, InstructionCall, KernelIR, SmemAccess, Statement
from matweld.codegen.launch import TensorLayout
from matweld.fusion.errors import InputError

EXEMPT = {
    "tma": "TMA is not subject to conflicts",
    "mbarrier": "mbarriers are not subject to conflicts",
    "tcgen05.alloc": "tcgen05.alloc writes only one word",
}


def kernel_report(kernel: KernelIR, layouts: Sequence[TensorLayout], lines: dict[Statement, int]) -> BankReport:
    launch = LaunchValues(kernel, layouts)
    accesses, exempt, unanalysed = [], [], []
    for call, scope in _calls(kernel.body, ()):
        for smem_access, address in call.smem_accesses:
            is_named = isinstance(smem_access, OperandRead) or smem_access.kind in EXEMPT
            name = call.instruction.name.replace("_", ".", 1) if is_named else smem_access.kind
            name = name.replace("st.", "st.async.") if call.instruction.family == "st.async" else name
            buffers = " or ".join(sorted(buffer.name for buffer in launch.buffers_of(address)))
            place = Place(name, buffers or "smem", lines[call], smem_access.write)
            if smem_access.kind in EXEMPT:
                exempt.append(Skipped(**vars(place), reason=EXEMPT[smem_access.kind]))
                continue
            exprs = [address]
            if name.startswith("cp.async"):  # only the source's offset in a line counts; for .ca, its alignment
                exprs.append(launch.without_shifts(call.args[1], 128 if ".cg" in smem_access.kind else 16))
            try:
                accesses.append(_access(place, smem_access, Executions(launch, scope, exprs)))
            except Unanalysed as error:
                unanalysed.append(Skipped(**vars(place), reason=error.reason))
    return BankReport(tuple(accesses), tuple(exempt), tuple(unanalysed))


def _calls(body: Sequence[Statement], scope: Scope) -> Iterator[tuple[InstructionCall, Scope]]:
    for statement in body:
        if isinstance(statement, For):
            yield from _calls(statement.body, (*scope, statement))
        elif isinstance(statement, If):
            yield from _calls(statement.body, (*scope, (statement.condition, True)))
            yield from _calls(statement.otherwise, (*scope, (statement.condition, False)))
        elif isinstance(statement, InstructionCall):
            yield statement, scope


def _access(place: Place, smem_access: SmemAccess, executions: Executions) -> AccessReport:
    (addresses, *sources), active = executions.results, executions.active
    if isinstance(smem_access, OperandRead):
        rule, (wavefronts, ideal, ways, addresses, active) = CORE_MATRICES, _operand(smem_access, addresses, active)
    else:
        try:
            rule = rule_of(smem_access.kind)
        except InputError:
            raise Unanalysed(f"no rule for {smem_access.kind} has been measured") from None
        if (addresses % rule.width)[..., : rule.lanes][active[..., : rule.lanes]].any():
            raise Unanalysed(f"an address is not a multiple of {rule.width}")
        if rule.by_lines and (sources[0] % rule.width)[active].any():
            raise Unanalysed(f"a source is not a multiple of {rule.width}")
        cost = cost_of(rule, addresses, active, *sources)
        wavefronts, ideal, ways = cost.wavefronts, cost.ideal, cost.ways
    worst = np.unravel_index(np.argmax(ways << 16 | wavefronts), ways.shape)
    one = addresses[worst], active[worst], sources[0][worst] if sources else None
    sample = Sample.of(rule, *one, cost_of(rule, *one))
    is_remote = place.instruction.startswith("st.async")  # it conflicts as a store does, but ncu counts no wavefronts
    totals = (0, 0) if is_remote else (executions.total(wavefronts), executions.total(ideal))
    return AccessReport(*vars(place).values(), int(ways.max()), *totals, sample)  # type: ignore[call-arg]


def _operand(
    smem_access: OperandRead, descriptors: Integers, active: Flags
) -> tuple[Integers, Integers, Integers, Integers, Flags]:
    """Prices an MMA's operand read, once per issuer. Returns wavefronts, ideal, ways and the worst four blocks."""
    leads_warpgroup = np.arange(active.shape[-2]) % 4 == 0  # a warpgroup issues a wgmma, and a thread a tcgen05.mma
    times = active.sum(-1) if smem_access.kind == "tcgen05.mma" else leads_warpgroup & active[..., 0]
    reads, of_first_lane = times > 0, np.take_along_axis(descriptors, active.argmax(-1)[..., None], -1)[..., 0]
    distinct, back = np.unique(of_first_lane, return_inverse=True)
    units = unit_addresses(distinct, smem_access.rows, smem_access.k_major).reshape(len(distinct), -1)
    padded = np.pad(units, ((0, 0), (0, -units.shape[1] % 32)), constant_values=-1).reshape(len(units), -1, 32)
    cost = cost_of(CORE_MATRICES, padded, padded >= 0)
    worst = padded[np.arange(len(units)), cost.ways.argmax(-1)][back.reshape(reads.shape)]
    wavefronts, ideal, ways = (
        each[back.reshape(reads.shape)] for each in (cost.wavefronts.sum(-1), cost.ideal.sum(-1), cost.ways.max(-1))
    )
    return wavefronts * times, ideal * times, np.where(reads, ways, 1), worst, (worst >= 0) & reads[..., None]
