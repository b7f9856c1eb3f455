"""What a plan does on a problem, in exact numbers. The cost model turns them into time."""

import math
from typing import NamedTuple

from matweld.codegen.expr import ceil_div, round_up
from matweld.codegen.instructions.wgmma import MACRO_M
from matweld.scheduler.context import WARPGROUP
from matweld.scheduler.hopper.plan import HopperPlan
from matweld.scheduler.mainloop.split_k import owner_warps
from matweld.scheduler.mainloop.stream_k import cuts, fan_in
from matweld.scheduler.memory.tiles import WARP_ROWS
from matweld.scheduler.plan.registers import scale_registers
from matweld.scheduler.problem import Problem, Signature
from matweld.scheduler.search import occupancy

FMAS_PER_CLOCK = 2048  # of one SM's tensor cores, on 16 bits
PROLOGUE_CLOCKS = 0.68  # for each issue slot
PROLOGUE_LATENCY = 200  # clocks from a warpgroup's last MMA to its first maths
INPUT_STAGES = 4  # with fewer, a pipeline runs dry while the epilogue's inputs are fetched; ping-pong needs one more
COLD_TOKENS = 512  # beyond this M, more and more CTAs find the weights in L2
CLOCKS_PER_MICROSECOND = 1755  # under tensor-core load, until the power limit lowers it


class Counts(NamedTuple):
    # The launch
    tiles: float  # or their parts, where K is divided
    waves: float
    load: float  # the share of the SMs that is busy, over all waves
    ctas_per_sm: float  # CTAs that share an SM at a time
    relaunches: float  # further CTAs that an SM starts
    looped: float  # a CTA has a loop over tiles, for one tile
    dram_clocks: float
    short_runs: float  # the weights come from DRAM in runs of at most 128 bytes a step
    # A tile
    steps: float
    pingpong: float
    warpgroups: float
    lone_warpgroup: float  # no other issues MMAs on its SM
    idle_warpgroups: float  # the share that has no rows, at the ends of a grouped product's groups
    no_producer: float
    stages_ahead: float
    in_flight: float  # stages that are loading, which a short K limits
    # One step's arithmetic, in one CTA
    tensor_clocks: float
    smem_wavefronts: float
    macros: float
    prologue_clocks: float
    promotions: float  # values that a thread adds to its accumulators
    scale_loads: float  # by a consumer thread
    staged_scales: float  # by the producer's warps
    waits: float  # of one warpgroup for its MMAs
    own_clocks: float  # of those MMAs
    own_prologue_clocks: float
    # One step's loads, in one CTA
    multicast: float  # log2 of the CTAs that share a load
    stage_dram_clocks: float
    lines_issued: float  # by this CTA's TMA
    lines_straddled: float  # further cache lines that those reach into
    lines_unaligned: float  # of those issued, the ones that start inside a 32-byte sector
    lines_outside: float  # the ones that TMA fills with zeros
    lines_short: float  # the ones that reach past the end of K
    lines_cold: float  # the ones that no earlier wave has brought into L2
    lines_private: float  # the ones that neighbouring CTAs do not ask for too
    lines_repeated: float  # the weights' lines that others ask for while they still come from DRAM
    lines_gathered: float
    index_loads: float  # 1 where each step needs other indices
    lines_received: float
    lines_multicast: float  # of those received, the ones that other CTAs receive too
    hot_requests: float  # for one cache line of each operand, by all CTAs of a wave
    # A tile's epilogue. Values and instructions are those of one thread in each warpgroup.
    values: float
    maths: float
    store_instructions: float
    direct_accesses: float
    direct_float_dram_clocks: float  # of the fp32 matrices that threads load themselves
    slabs: float
    store_lines: float
    store_lines_unaligned: float
    store_dram_clocks: float
    input_dram_clocks: float  # of the staged inputs
    missing_stages: float  # of 128 bytes of K, among those that hide the fetch of staged inputs
    input_steps: float  # of the pipeline, which carry those
    grouped: float  # under grouped rasterization, a wave covers no whole rows of the output
    # Dividing K
    exchanged: float  # values that split-K takes from other CTAs
    stream_k: float
    levels: float  # of stream-K's tree
    partials_stored: float
    partials_loaded: float  # on the longest way through the tree
    scratch_kib: float


def count(problem: Problem, plan: HopperPlan) -> Counts:
    signature, (rows, columns) = plan.signature, problem.tiles(plan.cluster_extents)
    items, resident = problem.tile_count(plan.cluster_extents), plan.resident_clusters  # each is the work of a cluster
    steps: float = sum(ceil_div(k, plan.tile_k * plan.split_k) for k in problem.depths)
    waves: float
    all_steps, cut_tiles, parts, rounds = items * steps, 0, 1, 0
    if plan.stream_k:
        cut_tiles, parts = cuts(plan, items, [ceil_div(k, plan.tile_k) for k in problem.depths])
        whole, rounds = (items - cut_tiles) // resident, ceil_div(cut_tiles * parts, resident)
        items, waves, ctas_per_sm = items + cut_tiles * (parts - 1), whole + rounds, 1
        steps = (whole * steps + rounds * ceil_div(steps, parts)) / waves
    else:
        waves, ctas_per_sm = _waves(plan, items, 1 if plan.persistent else occupancy.ctas_per_sm(plan))
    if signature.ragged:  # the count of tiles or their lengths vary, so the last wave is half full on average
        waves = max(ctas_per_sm, items / resident + 0.5)
    elif plan.pingpong and not plan.persistent:  # each CTA takes two tiles
        waves += waves % 2
    nodes, accumulators = _nodes(parts, fan_in(plan)), plan.accumulators * plan.groups_per_tile
    waits = plan.macros_m * plan.macros_n if signature.promotes else signature.prologue is not None
    macros = plan.tile_m // MACRO_M * (plan.tile_n // plan.macro_n) * plan.k_steps
    operand_bytes, weights = _operand_dram_bytes(problem, plan, rows, columns), (plan.a, plan.b)[signature.weight_side]
    read, written = problem.bytes_of("input"), problem.bytes_of("output")
    clocks_per_byte = CLOCKS_PER_MICROSECOND / (1000 * plan.target.dram_gb_per_s)
    # The few CTAs of such a last wave cannot keep DRAM busy.
    tail = 1 + 0.25 * min(1, plan.target.sm_count / (items * plan.cluster)) if signature.ragged else 1
    a_values = plan.tile_m * plan.groups_n * plan.tile_k / WARPGROUP  # warpgroups side by side repeat a prologue
    own_slots = signature.prologue_issue_slots * plan.warp_m * plan.tile_k / WARPGROUP
    return Counts(
        tiles=items * plan.cluster,
        waves=waves,
        load=all_steps * plan.cluster / (waves * steps * plan.target.sm_count),
        ctas_per_sm=ctas_per_sm,
        relaunches=0 if plan.persistent else max(0.01, (waves / ctas_per_sm - 1) / ctas_per_sm / (1 + plan.pingpong)),
        looped=plan.has_tile_loop and waves == 1,
        dram_clocks=(operand_bytes + read + written) * clocks_per_byte * tail,
        short_runs=weights.itemsize * (plan.tile_k if weights.k_major else weights.rows // weights.parts) <= 128,
        steps=steps,
        pingpong=plan.pingpong,
        warpgroups=plan.groups_per_tile,
        lone_warpgroup=plan.groups == ctas_per_sm == 1,
        idle_warpgroups=plan.skips_empty_rows
        * max(1 / 2 / rows * (1 - 1 / plan.groups_m), 1 - ceil_div(problem.m, plan.warp_rows) / plan.groups_m),
        no_producer=not plan.warp_specialized,
        stages_ahead=plan.stages - 1,
        in_flight=min(plan.stages - 1, steps * (waves if plan.persistent else 1)),
        tensor_clocks=plan.tile_m * plan.tile_n * plan.k_steps * 16 / FMAS_PER_CLOCK,
        smem_wavefronts=macros * (MACRO_M + plan.macro_n) / 4,
        macros=macros,
        prologue_clocks=prologue_clocks(signature, a_values, plan.groups_per_tile == ctas_per_sm == 1),
        promotions=plan.accumulators * signature.promotes,
        scale_loads=scale_registers(plan) * plan.macros_m * plan.macros_n,
        staged_scales=sum(tile.count for tile in plan.scales.values()),
        waits=waits,
        own_clocks=plan.warp_m * plan.warp_n * plan.k_steps * 16 / FMAS_PER_CLOCK * bool(waits),
        own_prologue_clocks=2 * PROLOGUE_CLOCKS * own_slots,
        multicast=math.log2(plan.multicast_ctas),
        stage_dram_clocks=operand_bytes * clocks_per_byte / (waves * steps),
        **_load_counts(problem, plan, rows, columns, waves),
        **_epilogue_counts(problem, plan),
        direct_float_dram_clocks=_direct_float_bytes(problem, plan) * clocks_per_byte / waves,
        store_dram_clocks=written * clocks_per_byte / waves,
        input_dram_clocks=read * clocks_per_byte / waves * bool(plan.staged_inputs or plan.pipelined_inputs),
        missing_stages=max(0, INPUT_STAGES + plan.pingpong - plan.stages * plan.k_steps / 4),
        input_steps=plan.input_cells.steps if plan.pipelined_inputs else 0,
        grouped=min(plan.tile_group, rows) > 1 and waves > 1,
        exchanged=plan.accumulators * (plan.split_k - 1) * owner_warps(plan) / 4,
        stream_k=plan.stream_k,
        levels=len(nodes),
        partials_stored=accumulators * (rounds + len(nodes) - 1) if nodes else 0,
        partials_loaded=accumulators * sum(count - 1 for count in nodes),
        scratch_kib=cut_tiles * (parts - 1) * plan.cluster * accumulators * 4 * WARPGROUP / 1024,
    )


def _nodes(parts: int, radix: int) -> list[int]:
    """The parts that meet at the first node of each level of stream-K's tree."""
    return [min(parts, radix), *_nodes(ceil_div(parts, radix), radix)] if parts > 1 else []


def _waves(plan: HopperPlan, clusters: int, room: int) -> tuple[int, int]:
    """The tiles of the busiest SM, and how many of them it holds at a time."""
    for ctas_per_sm in range(1, room + 1):
        if clusters <= plan.target.resident_clusters(plan.cluster, ctas_per_sm):
            return ctas_per_sm, ctas_per_sm
    return ceil_div(clusters * room, plan.target.resident_clusters(plan.cluster, room)), room


def prologue_clocks(signature: Signature, values: float, is_alone: bool) -> float:
    """The clocks that a prologue adds to a step. Another warpgroup's MMAs hide only half of its maths."""
    slots = signature.prologue_issue_slots * values
    return slots and (PROLOGUE_LATENCY + 2 * PROLOGUE_CLOCKS * slots if is_alone else PROLOGUE_CLOCKS * slots)


def _load_counts(problem: Problem, plan: HopperPlan, rows: float, columns: float, waves: float) -> dict[str, float]:
    issued = straddled = unaligned = outside = received = shared = private = repeated = hot = new = 0.0
    wave_rows, wave_columns = _wave(plan, rows, columns)
    down_first = min(plan.tile_group, rows) > 1  # then neighbouring clusters load the same B, and otherwise the same A
    gathered = plan.gathered_tile
    a_rows, b_rows = problem.m * plan.signature.a_parts, problem.n * plan.signature.b_parts
    for tile, multicast_ctas, size, tiles, alignment in (
        (plan.a, plan.cluster_n, a_rows, rows * plan.cluster_m, problem.pitch_alignments[0]),
        (plan.b, plan.cluster_m, b_rows, columns * plan.cluster_n, problem.pitch_alignments[1]),
    ):
        lines = tile.bytes / tile.swizzle
        if tile is gathered:
            multicast_ctas = 1
        own, overhang = lines / multicast_ctas, tiles - size / tile.rows
        inside = 1 - overhang / tiles
        issued += own
        received += tile.bytes / 128
        shared += lines * (multicast_ctas > 1)
        straddled += own * inside * max(0, tile.swizzle - alignment) / 128
        unaligned += own * inside * (alignment < 32)
        new += own * inside * (wave_columns / columns if tile is plan.a else wave_rows / rows)
        pitch = tile.itemsize * (problem.k if tile.k_major else size)
        hot += min(columns if tile is plan.a else rows, plan.resident_clusters) * 128 / min(128, pitch, tile.swizzle)
        private += own * inside * (down_first == (tile is plan.a))
        if tile is (plan.a, plan.b)[plan.signature.weight_side]:
            repeated = own * (1 - 1 / (columns if tile is plan.a else rows)) * min(1, COLD_TOKENS / problem.tokens)
        # In a single wave everything waits for the edge tile; over many it is only one of many.
        outside += own * (1 - inside + (min(1, overhang) - 1 + inside) / waves)
    return dict(
        lines_issued=issued,
        lines_straddled=straddled,
        lines_unaligned=unaligned,
        lines_outside=outside,
        lines_short=issued * (1 - problem.k / sum(round_up(k, plan.tile_k) for k in problem.depths)),
        lines_cold=new,
        lines_private=private,
        lines_repeated=repeated,
        hot_requests=hot,
        lines_gathered=gathered.bytes / 128 / plan.gather_warps if gathered else 0,
        index_loads=gathered is not None and not gathered.k_major,
        lines_received=received,
        lines_multicast=shared,
    )


def _wave(plan: HopperPlan, rows: float, columns: float) -> tuple[float, float]:
    """The rows and columns of clusters' tiles that a wave covers: whole groups of rows, or part of one."""
    group, resident = min(plan.tile_group, rows), plan.resident_clusters
    return min(rows, max(group, resident / columns)), min(columns, resident / group)


def _operand_dram_bytes(problem: Problem, plan: HopperPlan, rows: float, columns: float) -> float:
    """What a wave read stays in L2 for the next wave if it fits."""
    a_bytes, l2 = plan.a.itemsize * problem.m * plan.signature.a_parts * problem.k, plan.target.l2_bytes
    b_bytes = plan.b.itemsize * problem.n * plan.signature.b_parts * problem.k
    wave_rows, wave_columns = _wave(plan, rows, columns)
    overflow = ((a_bytes * wave_rows / rows + b_bytes * wave_columns / columns) / (0.6 * l2)) ** 4
    a_kept = 1.0 if problem.has_small_m else 1 / (1 + overflow)
    b_kept = a_kept * min(1.0, 0.4 * l2 / b_bytes)
    a_again, b_again = (columns / wave_columns - 1) * (1 - a_kept), (rows / wave_rows - 1) * (1 - b_kept)
    a, b = (operand.access for operand in plan.signature.products[-1].first)
    a_count, b_count = (
        1 + (problem.batches - 1) * (1 if x.batch or plan.signature.ragged else 1 - kept)
        for x, kept in ((a, a_kept), (b, b_kept))
    )
    return a_bytes * a_count * (1 + a_again) + b_bytes * b_count * (1 + b_again)


def _direct_float_bytes(problem: Problem, plan: HopperPlan) -> int:
    inputs = (x for x in plan.direct if x.role == "input" and x.access.tma and x.access.inner == 1)
    return problem.batches * problem.m * problem.n * sum(4 for x in inputs if x.dtype.itemsize == 4)


def _epilogue_counts(problem: Problem, plan: HopperPlan) -> dict[str, float]:
    signature = plan.signature
    # A warp scheduler serves one warp of each warpgroup.
    values = plan.accumulators // signature.weight_count * plan.groups_per_tile
    moves = sum(
        1 / (2 * plan.stmatrix_count) if plan.stmatrix_count and slab.itemsize == 2 else slab.itemsize / 4
        for slab in plan.staged.values()
    )
    direct = sum(visitor.global_accesses(plan) for visitor in signature.visitors)
    slabs = plan.tile_rows // WARP_ROWS * plan.tile_columns / plan.slab_columns
    lines = {x: slabs * slab.boxes * slab.box[1] for x, slab in plan.staged.items() if x not in plan.copied}
    store_lines = sum(lines.get(x, 0) for x in plan.staged_outputs)
    return dict(
        values=values,
        maths=values * (signature.epilogue_issue_slots + len(signature.having("vector")) / 2)
        + plan.slabs * plan.groups_per_tile * sum(visitor.slab_issue_slots for visitor in signature.visitors),
        store_instructions=values * moves,
        direct_accesses=values * direct,
        slabs=plan.slabs * plan.smem_epilogue,
        store_lines=store_lines,
        store_lines_unaligned=store_lines * (problem.n % 16 > 0 or plan.slab_columns % 16 > 0),
    )
