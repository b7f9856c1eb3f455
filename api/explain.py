"""Puts a program into words: what fused, what did not, and what the cost model made of each choice."""

import functools
import textwrap
from collections.abc import Sequence
from typing import Any

from matweld.codegen.target import Target
from matweld.fusion.errors import counted
from matweld.lowering.steps import CopyStep, EmptyStep, GemmStep, KernelStep, Step, TorchStep, ZerosStep
from matweld.scheduler import occupancy
from matweld.scheduler.heuristic import ALTERNATIVES, Candidate, Decision
from matweld.scheduler.plan import Plan

WIDTH = 116
RUNNERS_UP = 3


def describe(steps: Sequence[Step]) -> list[dict[str, Any]]:
    """The report as plain data. Views and arithmetic on numbers cost the GPU nothing, and are left out."""
    return [report for report in map(_step, steps) if report]


def explain(steps: Sequence[Step], target: Target) -> str:
    lines = [f"Target: {target.arch} with {target.sm_count} SMs."]
    for number, step in enumerate(describe(steps), start=1):
        heading, notes = _words(step)
        lines += ["", f"Step {number}{heading}"]
        lines += [textwrap.fill(note, WIDTH, initial_indent="  ", subsequent_indent="      ") for note in notes]
    return "\n".join(lines)


def _words(step: dict[str, Any]) -> tuple[str, list[str]]:
    match step["kind"]:
        case "pytorch":
            return f", in PyTorch: {step['op']}", [f"Not fused, because {step['reason']}."]
        case "empty":
            return f": {step['op']}", ["Here nothing runs, because the result is empty."]
        case "copy":
            return f": {step['tensor']} is copied first, by PyTorch: {step['reason']}.", []
    notes = [f"Fused: {'; '.join(step['fused'])}.", *step["notes"]]
    if step["kind"] == "plain":
        return f", the kernel {step['kernel']}.", notes
    sizes = f"a batch of {step['batches']} with " * (step["batches"] > 1) + "M, N, K = {m}, {n}, {k}".format(**step)
    notes += [step["estimate"], *(f"{x['param']}={x['value']!r}: {x['reason']}" for x in step["choices"])]
    notes += [f"Next best: {'; '.join(step['runners_up'])}."] * bool(step["runners_up"])
    return f", the kernel {step['kernel']}: {sizes}, layout {step['layout']}.", notes


def _step(step: Step) -> dict[str, Any] | None:
    match step:
        case TorchStep() if step.is_work:
            return {"kind": "pytorch", "op": repr(step.node), "reason": step.reason}
        case EmptyStep():
            return {"kind": "empty", "op": repr(step.node)}
        case CopyStep():
            return {"kind": "copy", "tensor": step.source.name, "reason": step.reason}
        case ZerosStep():
            return {"kind": "copy", "tensor": step.name, "reason": "K is 0, so zeros stand in for it"}
        case KernelStep():
            report = {"kernel": step.kernel.ir.name, "fused": list(map(repr, step.fused)), "notes": step.notes}
            return (_gemm(step) if isinstance(step, GemmStep) else {"kind": "plain"}) | report
    return None


def _gemm(step: GemmStep) -> dict[str, Any]:
    decision = step.kernel._decision
    best, reasons = decision.best, _reasons(decision)
    return {
        "kind": "gemm",
        **{size: getattr(step, size) for size in ("m", "n", "k", "batches")},
        "layout": best.plan.signature.layout,
        "predicted_microseconds": round(best.time, 2),
        "estimate": _estimate(decision, step.m),
        "choices": [
            {
                "param": name,
                "value": value,
                "forced": name in decision.forced.given(),
                "reason": reasons[name] + _comparison(decision, name),
            }
            for name, value in step.kernel.params.given().items()
        ],
        "runners_up": [f"{_tiling(other.plan)} {_margin(other, best)}" for other in decision.runners_up[:RUNNERS_UP]],
    }


def _estimate(decision: Decision, m: int) -> str:
    estimate = decision.best.estimate
    limit, second = sorted(estimate.limits, key=estimate.limits.__getitem__, reverse=True)[:2]
    bucket = decision.problem.tokens
    planned = f" for M's bucket, {bucket}" * (bucket != m)
    return (
        f"The cost model predicts {estimate.microseconds:.1f} microseconds{planned}. A step of K is limited by {limit}"
        f" ({estimate.limits[limit]:.0f} clocks) and then by {second} ({estimate.limits[second]:.0f}). A tile's main"
        f" loop takes {estimate.main_loop:,.0f} clocks, and its epilogue {estimate.epilogue:,.0f}."
    )


def _reasons(decision: Decision) -> dict[str, str]:
    """What each param's value does to this problem."""
    plan, counts = decision.best.plan, decision.best.estimate.counts
    return {
        "mma_macro": f"a warpgroup issues {plan.macros_m} x {plan.macros_n} of them for each {plan.macro_k} of K.",
        "cta_tile": (
            f"{counted(counts.tiles, 'part' if plan.split_k > 1 else 'tile')} of {counted(counts.steps, 'step')} run in"
            f" {counted(counts.waves, 'wave')}, which keeps {counts.load:.0%} of the SMs busy."
        ),
        "warp_tile": (
            f"{counted(plan.groups_per_tile, 'warpgroup')} a tile, with {plan.accumulators} accumulators among a"
            f" thread's {plan.registers} registers." + " That may spill." * occupancy.may_spill(plan)
        ),
        "stages": f"{plan.stage_bytes / 1024:g} KiB each, out of {plan.target.smem_bytes // 1024} KiB."
        + f" {counts.together} CTAs share an SM." * (counts.together > 1),
        "operand_swizzle": f"a stage arrives as {sum(tile.chunks * tile.lines for tile in (plan.a, plan.b))} lines.",
        "warp_specialized": "a producer warp loads ahead across tiles."
        if plan.warp_specialized
        else "warp 0 loads between its own MMAs.",
        "pingpong": "one warpgroup's epilogue runs under the other's MMAs."
        if plan.pingpong
        else "the tensor cores wait during the epilogue, and all warpgroups' registers serve one tile.",
        "persistent": "the set-up is paid once an SM." if plan.persistent else "each tile pays for a CTA's set-up.",
        "cluster": f"a CTA fetches {counts.lines_issued:g} of a stage's lines itself.",
        "tile_group": f"the tiles of a wave come from bands of {counted(plan.tile_group, 'row')}, and meet in L2.",
        "dependent_launch": "the set-up overlaps the previous kernel."
        if plan.dependent_launch
        else "the kernel starts after the previous one has ended.",
        "smem_epilogue": f"each warp stages slabs of 16 x {plan.slab_columns}, {plan.depth} at a time."
        if plan.smem_epilogue
        else "threads store straight from registers.",
        "stmatrix": f"one instruction writes 16 x {4 * plan.matrices} values."
        + f" x4 needs 16 to divide the macro's N, {plan.macro_n}." * (plan.macro_n % 16 > 0)
        if plan.matrices
        else "plain stores fill the slabs."
        if plan.smem_epilogue
        else "nothing is staged.",
        "epilogue_swizzle": _swizzle_reason(plan),
        "smem_inputs": f"TMA fetches {counted(len(plan.staged_inputs), 'input')} during the main loop."
        if plan.staged_inputs
        else "no input of the epilogue passes through shared memory.",
        "evict_outputs": "what TMA stores leaves L2 first, and the operands stay."
        if plan.evict_outputs
        else "the outputs may stay in L2 for the next kernel.",
        "evict_weights": "the weights pass through L2 once, and leave it first."
        if plan.evict_weights
        else "the weights stay in L2 as long as anything else.",
        "split_k": f"{plan.split_k} CTAs share a tile's K, and add up in order through shared memory."
        if plan.split_k > 1
        else "one CTA sums all of K.",
        "swap_ab": f"{'AB'[plan.signature.swapped]} lies along the MMA's M.",
        "fuse_prologue": f"its maths adds about {counts.prologue_clocks:.0f} clocks to a step."
        if plan.signature.prologue
        else "the MMA reads both operands from shared memory.",
    }


def _swizzle_reason(plan: Plan) -> str:
    if not plan.smem_epilogue:
        return "nothing is staged."
    if plan.epilogue_swizzle:
        return "a slab's rows fall on different banks."
    spreads = "different banks with no swizzle" if plan.slab_columns % 16 else "the same banks"
    return f"rows of {plan.slab_columns} columns fall on {spreads}."


@functools.lru_cache(maxsize=1024)
def _comparison(decision: Decision, name: str) -> str:
    if name in decision.forced.given():
        return " Forced."
    if name in ("pingpong", "split_k"):
        rival = next((c for c in decision.runners_up if c.plan.choices[name] != decision.best.plan.choices[name]), None)
    else:
        rival = decision.rival(name) if name in ALTERNATIVES else None
    return "" if rival is None else f" {rival.plan.choices[name]!r} would be {_margin(rival, decision.best)}."


def _margin(other: Candidate, best: Candidate) -> str:
    change = other.time / best.time - 1
    return "as fast" if abs(change) < 0.0005 else f"{abs(change):.1%} {'slower' if change > 0 else 'faster'}"


def _tiling(plan: Plan) -> str:
    how = "ping-pong" if plan.pingpong else f"on {counted(plan.groups, 'warpgroup')}"
    how += f" of {plan.warp_m}x{plan.warp_n}" * (plan.groups_per_tile > 1) + f", K in {plan.split_k}," * (
        plan.split_k > 1
    )
    return f"{plan.tile_m}x{plan.tile_n} {how} in clusters of {plan.cluster_m}x{plan.cluster_n},"
