"""Why a GEMM kernel has its params: what each does to the problem, and what the cost model or the rules made of it."""

import functools
from typing import NamedTuple

from matweld.codegen.expr import ceil_div
from matweld.fusion.errors import counted
from matweld.scheduler.blackwell.plan import BlackwellPlan
from matweld.scheduler.memory.tiles import WARP_ROWS
from matweld.scheduler.plan.kernel import Plan
from matweld.scheduler.problem import SMALL_M
from matweld.scheduler.search import rules
from matweld.scheduler.search.candidates import ALTERNATIVES, Candidate, CostedSchedule
from matweld.scheduler.search.schedule import Schedule

RUNNERS_UP = 3


class Account(NamedTuple):
    microseconds: float | None
    summary: str
    reasons: dict[str, str]  # by param
    runners_up: list[str]
    passed_over: list[str]


def account_of(schedule: Schedule, m: int) -> Account:
    bucket = schedule.problem.tokens
    planned = f" for M = {bucket}, the bucket whose kernel this is" if bucket != m else ""
    return _by_cost(schedule, planned) if isinstance(schedule, CostedSchedule) else _by_rules(schedule, planned)


def _by_cost(schedule: CostedSchedule, planned: str) -> Account:
    best, plan = schedule.best, schedule.plan
    estimate, counts = best.estimate, best.estimate.counts
    limit, second = sorted(estimate.limits, key=estimate.limits.__getitem__, reverse=True)[:2]
    summary = (
        f"The cost model predicts {estimate.microseconds:.1f} microseconds{planned}. A step of K is limited by {limit}"
        f" ({estimate.limits[limit]:.0f} clocks) and then by {second} ({estimate.limits[second]:.0f}). A tile's main"
        f" loop takes {estimate.main_loop:,.0f} clocks, and its epilogue {estimate.epilogue:,.0f}."
    )
    unit = "part" if plan.split_k > 1 else "tile"
    reasons = _effects(plan) | {
        "cta_tile": _work(counts.tiles, unit, counts.steps, counts.waves, counts.load),
        "cluster": f"a CTA fetches {counts.lines_issued:g} of a stage's lines itself.",
    }
    if counts.ctas_per_sm > 1:
        reasons["stages"] += f" {counts.ctas_per_sm} CTAs share an SM."
    if plan.stmatrix_count and plan.macro_n % 16:
        reasons["stmatrix"] += f" x4 needs 16 to divide the macro's N, {plan.macro_n}."
    if plan.signature.prologue:
        reasons["fuse_prologue"] = f"its maths adds about {estimate.prologue:.0f} clocks to a step."
    reasons = {name: reason + _comparison(schedule, name) for name, reason in reasons.items()}
    others = [f"{_tiling(other.plan)} {_margin(other, best)}" for other in schedule.runners_up[:RUNNERS_UP]]
    return Account(round(best.time, 2), summary, reasons, others, [])


def _by_rules(schedule: rules.RuledSchedule, planned: str) -> Account:
    problem, plan = schedule.problem, schedule.plan
    names = ", ".join(f'"{rule.name}"' for rule in rules.RULES)
    summary = f"Rules chose the tile{planned}. It is the largest that keeps these, in order of rank: {names}."
    if broken := schedule.broken(plan):
        summary += f" None keeps them all, and this one breaks {'; '.join(broken)}."
    steps = sum(ceil_div(k, plan.tile_k) for k in problem.depths)
    work = rules.tiles(problem, plan), "tile", steps, rules.waves(problem, plan), rules.load(problem, plan)
    reasons = _effects(plan) | {
        "cta_tile": _work(*work),
        "cluster": "a CTA fetches all of a stage itself.",
        "pingpong": "only Hopper's warpgroups take turns.",
        "fuse_prologue": "only Hopper's main loop takes a prologue.",
    }
    if isinstance(plan, BlackwellPlan):
        along_m, along_n = plan.tile_m // plan.macro_m, plan.tile_n // plan.macro_n
        reasons["mma_macro"] = (
            f"one thread issues {along_m} x {along_n} of them for each {plan.macro.k} of K, into"
            f" {counted(plan.tmem_stages, 'stage')} of {plan.tmem_stage_columns} columns of tensor memory."
        )
        reasons["warp_tile"] = (
            f"{counted(plan.groups, 'warpgroup')} for the epilogue, with {plan.held_registers} accumulators among"
            f" a thread's {plan.registers} registers.{_spill_note(plan)}"
        )
        reasons["swap_ab"] += f' The rule "small M" swaps up to an M of {SMALL_M}, which the MMA\'s N fits closely.'
    else:
        reasons["warp_tile"] += f" With the operands, the main loop holds {plan.held_registers}."
    if not plan.uses_tma:
        reasons["warp_specialized"] = "every thread copies a part of each stage, by cp.async."
    reasons = {name: f"{text} Forced." if name in schedule.forced.given() else text for name, text in reasons.items()}
    passed_over = [
        f"The tile {other.choices['cta_tile']}, with {other.stages} stages and {other.held_registers} of"
        f" {other.registers} registers held, breaks {schedule.broken(other)[0]}."
        for other in schedule.passed_over[-RUNNERS_UP:]
    ]
    return Account(None, summary, reasons, [], passed_over)


def _work(count: float, unit: str, steps: float, waves: float, load: float) -> str:
    return (
        f"{counted(count, unit)} of {counted(steps, 'step')} run in {counted(waves, 'wave')}, which keeps {load:.0%} of"
        " the SMs busy."
    )


def _effects(plan: Plan) -> dict[str, str]:
    """What each param's value does, as far as the plan alone tells."""
    group, inputs = plan.group_name, plan.staged_inputs + plan.pipelined_inputs
    return {
        "mma_macro": f"a {group} issues {plan.macros_m} x {plan.macros_n} of them for each {plan.macro.k} of K.",
        "warp_tile": (
            f"{counted(plan.groups_per_tile, group)} a tile, with {plan.accumulators} accumulators among a"
            f" thread's {plan.registers} registers.{_spill_note(plan)}"
        ),
        "stages": f"{round(plan.stage_bytes / 1024, 1):g} KiB each, out of {plan.target.smem_bytes // 1024} KiB.",
        "operand_swizzle": f"a stage arrives as {sum(tile.chunks * tile.lines for tile in (plan.a, plan.b))} lines.",
        "warp_specialized": "a producer warp loads ahead across tiles."
        if plan.warp_specialized
        else "warp 0 loads between its own MMAs.",
        "pingpong": "one warpgroup's epilogue runs under the other's MMAs."
        if plan.pingpong
        else "the tensor cores wait during the epilogue, and all warpgroups' registers serve one tile.",
        "persistent": "the set-up is paid once an SM." if plan.persistent else "each tile pays for a CTA's set-up.",
        "dynamic_tiles": "an SM that another kernel holds leaves its tiles to the others."
        if plan.has_tile_queue
        else "each CTA's tiles are fixed.",
        "tile_group": f"the tiles of a wave come from groups of {counted(plan.tile_group, 'row')}, and meet in L2.",
        "dependent_launch": "programmatic dependent launch overlaps the set-up with the previous kernel."
        if plan.dependent_launch
        else "the kernel starts after the previous one has ended.",
        "smem_epilogue": f"each warp stages slabs of {WARP_ROWS} x {plan.slab_columns}, {plan.staging_depth} at a time."
        if plan.smem_epilogue
        else "threads store straight from registers.",
        "stmatrix": f"one instruction writes {WARP_ROWS} x {4 * plan.stmatrix_count} values."
        if plan.stmatrix_count
        else "plain stores fill the slabs."
        if plan.smem_epilogue
        else "nothing is staged.",
        "epilogue_swizzle": _swizzle_reason(plan),
        "smem_inputs": f"TMA fetches {counted(len(inputs), 'input')} during the main loop."
        if inputs
        else "no input of the epilogue passes through shared memory.",
        "pipelined_inputs": f"they follow a tile's K as {counted(plan.input_cells.steps, 'step')} of the pipeline."
        if plan.pipelined_inputs
        else "the pipeline carries only the operands.",
        "evict_outputs": "what TMA stores leaves L2 first, and the operands stay."
        if plan.evict_outputs
        else "the outputs may stay in L2 for the next kernel.",
        "evict_weights": "the weights pass through L2 once, and leave it first."
        if plan.evict_weights
        else "the weights stay in L2 as long as anything else.",
        "split_k": f"{plan.split_k} CTAs share a tile's K, and add up in order through shared memory."
        if plan.split_k > 1
        else "one CTA sums all of K.",
        "stream_k": "the tiles of the last wave are cut along K, and their parts add up in order through global memory."
        if plan.stream_k
        else "no partial sum passes through global memory.",
        "swap_ab": f"{'BA'[plan.signature.weight_side]} lies along the MMA's M.",
        "fuse_prologue": "the MMA reads both operands from shared memory.",
    }


def _spill_note(plan: Plan) -> str:
    return " That may spill." if plan.may_spill() else ""


def _swizzle_reason(plan: Plan) -> str:
    if not plan.smem_epilogue:
        return "nothing is staged."
    if plan.epilogue_swizzle:
        return "a slab's rows fall on different banks."
    spreads = "different banks with no swizzle" if plan.slab_columns % 16 else "the same banks"
    return f"rows of {plan.slab_columns} columns fall on {spreads}."


@functools.lru_cache(maxsize=1024)
def _comparison(schedule: CostedSchedule, name: str) -> str:
    if name in schedule.forced.given():
        return " Forced."
    if name in ("pingpong", "split_k"):
        rival = next((c for c in schedule.runners_up if c.plan.choices[name] != schedule.best.plan.choices[name]), None)
    else:
        rival = schedule.rival(name) if name in ALTERNATIVES else None
    return "" if rival is None else f" {rival.plan.choices[name]!r} would be {_margin(rival, schedule.best)}."


def _margin(other: Candidate, best: Candidate) -> str:
    change = other.time / best.time - 1
    return "as fast" if abs(change) < 0.0005 else f"{abs(change):.1%} {'slower' if change > 0 else 'faster'}"


def _tiling(plan: Plan) -> str:
    how = "ping-pong" if plan.pingpong else f"on {counted(plan.groups, 'warpgroup')}"
    if plan.groups_per_tile > 1:
        how += f" of {plan.warp_m}x{plan.warp_n}"
    if plan.split_k > 1:
        how += f", split-K {plan.split_k},"
    return f"{plan.tile_m}x{plan.tile_n} {how} in clusters of {plan.cluster_m}x{plan.cluster_n},"
