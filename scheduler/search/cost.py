"""The cost model: how long a plan takes on a problem.

`predict` turns a plan's `Counts` into time with the `Rates`. It uses only arithmetic, so a fit can run it on arrays.
"""

from typing import Any, NamedTuple, cast

from matweld.codegen.expr import ceil_div
from matweld.scheduler.context import WARPGROUP
from matweld.scheduler.hopper.plan import HopperPlan
from matweld.scheduler.joined import JoinedProblem
from matweld.scheduler.mainloop.stream_k import MAX_WAVES
from matweld.scheduler.problem import Problem
from matweld.scheduler.search.counts import CLOCKS_PER_MICROSECOND, FMAS_PER_CLOCK, Counts, count, prologue_clocks
from matweld.scheduler.search.rates import RATES, Rates
from matweld.scheduler.search.tilings import Tiling


class Estimate(NamedTuple):
    """The limits and the prologue are clocks for one step, and the two parts of a tile are clocks too."""

    microseconds: Any
    limits: dict[str, Any]
    prologue: Any
    main_loop: Any
    epilogue: Any
    counts: Counts


def rough(problem: Problem, tiling: Tiling, sms: int) -> float:
    """Clocks by a model so simple that it can screen every tiling: full waves, MMAs against loads, the epilogue."""
    (tile_m, tile_n), signature, splits = tiling.cta, problem.signature, tiling.split_k
    tiles = problem.tile_count((tile_m // signature.a_parts, tile_n // signature.b_parts)) * splits
    prologue = prologue_clocks(signature, tile_m * 64 / WARPGROUP, tiling.pingpong) / 64
    limits = tile_m * tile_n / FMAS_PER_CLOCK + prologue, (tile_m + tile_n) / 36
    main_loop = problem.k / splits * signature.dtype.itemsize / 2 * _slowest(4, *limits)
    values = tile_m * tile_n / signature.weight_count / WARPGROUP
    epilogue = values * (4 + signature.epilogue_issue_slots + 12 * (splits > 1))
    waves, exchange = ceil_div(tiles, sms), tile_m * tile_n / 10
    clocks = waves * main_loop + (1 + (waves - 1) * (0.2 if tiling.pingpong else 1)) * epilogue
    if tiling.stream_k:
        parts = [(rounds, rounds * sms // (tiles - (waves - 1) * sms)) for rounds in range(1, MAX_WAVES + 1)]
        clocks += min(rounds * (main_loop / x + exchange) + min(x, 8) * exchange for rounds, x in parts) - main_loop
    return clocks


def estimate(problem: Problem, plan: HopperPlan) -> Estimate:
    if plan.parts:
        return _of_parts(cast(JoinedProblem, problem), cast(list[HopperPlan], plan.parts))
    return predict(count(problem, plan), RATES)


def _of_parts(problem: JoinedProblem, plans: list[HopperPlan]) -> Estimate:
    """Each part's kind of tile counts by its share of the tiles. A single wave waits for the slowest kind."""
    shares: dict[Problem, int] = {}
    found: dict[Problem, Estimate] = {}
    for part, whole, plan in zip(problem.parts, problem.by_part, plans, strict=True):
        shares[whole] = shares.get(whole, 0) + part.tile_count(plan.cluster_extents)
        found[whole] = found.get(whole) or predict(count(whole, plan), RATES)
    slowest = max(found.values(), key=lambda own: own.microseconds)
    if slowest.counts.waves <= slowest.counts.ctas_per_sm:
        return slowest
    total = sum(found[whole].microseconds * tiles for whole, tiles in shares.items())
    return slowest._replace(microseconds=total / sum(shares.values()))


def _slowest(sharpness: float, *times: Any) -> Any:
    """A soft maximum: limits that are close disturb each other."""
    return sum(time**sharpness for time in times) ** (1 / sharpness)


def predict(c: Counts, r: Rates) -> Estimate:
    limits = _step_limits(c, r)
    step = _slowest(r.step_sharpness, *limits.values()) + r.unspecialized * c.no_producer
    main_loop = r.tile + c.steps * step + r.grouped_store * c.grouped * c.store_dram_clocks
    main_loop += (r.input_fetch + r.input_turn * c.pingpong + r.input_stage * c.missing_stages) * c.input_dram_clocks
    epilogue = r.value * c.values + r.maths * c.maths + r.direct * c.direct_accesses
    epilogue += r.shared_store * c.store_instructions + r.slab * c.slabs + r.input_step * c.input_steps
    epilogue += r.direct_float * c.direct_float_dram_clocks
    epilogue += r.stored_line * c.store_lines + r.unaligned_line * c.store_lines_unaligned
    # In ping-pong an epilogue runs under the other warpgroup's main loop, and otherwise under another CTA's, if any.
    in_turns = _slowest(r.step_sharpness, main_loop + r.interference * epilogue, r.turn * (main_loop + epilogue) / 2)
    wave = c.pingpong * in_turns + (1 - c.pingpong) * (main_loop + epilogue / c.ctas_per_sm)
    fill = r.stage_fill * c.stages_ahead + r.multicast_fill * c.lines_multicast + r.hot_fill * c.hot_requests
    exchange = r.exchanged * c.exchanged
    work = fill + (c.waves - 1) * wave + main_loop + epilogue + r.relaunch * c.relaunches
    work += exchange * (c.waves / c.ctas_per_sm - 1)
    # DRAM idles while the last partial sums meet.
    meeting = (
        exchange
        + (r.stream_k + r.late_input * c.input_dram_clocks) * c.stream_k
        + r.level * c.levels
        + r.scratch * c.scratch_kib
    )
    meeting += r.partial_store * c.partials_stored + r.partial_load * c.partials_loaded
    fixed = r.launch + r.warpgroup * c.warpgroups + r.staged * (c.slabs > 0) + r.tile_loop * c.looped
    clocks = fixed + _slowest(r.dram_sharpness, work, (r.dram + r.short_runs * c.short_runs) * c.dram_clocks) + meeting
    return Estimate(clocks / CLOCKS_PER_MICROSECOND, limits, r.prologue * c.prologue_clocks, main_loop, epilogue, c)


def _step_limits(c: Counts, r: Rates) -> dict[str, Any]:
    """The clocks that one step of K would take, if each of these were all that held it up."""
    requests = c.lines_issued + r.straddled * c.lines_straddled + r.unaligned * c.lines_unaligned
    mmas = c.tensor_clocks * (1 + r.lone * c.lone_warpgroup) + r.operand_power * c.smem_wavefronts * c.load
    mmas *= 1 - r.idle * c.idle_warpgroups
    scaling = r.promotion * c.promotions + r.scale * c.scale_loads * c.warpgroups
    scaling += r.staged_scale * c.staged_scales + r.handover * c.waits * c.warpgroups
    l2 = (
        r.scale_request * c.staged_scales
        + r.request * requests
        + r.private * c.lines_private
        + r.repeated * c.lines_repeated
    )
    zeros = r.outside * c.lines_outside + r.short * c.lines_short
    latency = r.latency + r.multicast_latency * c.multicast + r.request_latency * requests
    waits = r.wait * c.waits + r.wait_for_prologue * (c.prologue_clocks > 0) + r.own_mma * c.own_clocks
    own = r.prologue * c.own_prologue_clocks + r.own_promotion * c.promotions + r.scale_load * c.scale_loads
    return {
        "the tensor cores": mmas + r.prologue * c.prologue_clocks + scaling,
        "the issue of wgmmas": r.macro * c.macros,
        "TMA and L2": l2 * c.load + r.received * c.lines_received + zeros,
        "the gathering warps": r.gathered * c.lines_gathered + r.index_load * c.index_loads,
        "TMA's writes to shared memory": r.landing * c.lines_received,
        "DRAM": r.step_dram * c.stage_dram_clocks,
        "the loads' latency": (latency + r.cold_latency * c.lines_cold) / (c.in_flight * c.ctas_per_sm),
        "a warpgroup's waits for its MMAs": (waits + own) / c.ctas_per_sm,
    }
