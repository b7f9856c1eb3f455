"""The cost model's constants. `python benchmarks/fit.py` fits them to timings, and rewrites this file."""

from typing import NamedTuple


class Rates(NamedTuple):
    """Each comment gives the unit. A line is one row of a TMA box, and a value is one accumulator of a thread."""

    # A step of K on the tensor cores
    macro: float = 26.0  # clocks to issue one wgmma
    operand_power: float = 0.00196  # clocks that the lower frequency costs, for each wavefront of the MMAs' operands
    prologue: float = 1.16  # a factor on the clocks that a prologue adds
    promotion: float = 0.309  # clocks for each FP8 value that is promoted to fp32
    scale: float = 1.86  # clocks for each scale that the threads of one warp scheduler read
    staged_scale: float = 0.355  # clocks for each scale that the producer's warps copy
    handover: float = 16.0  # clocks for each time that one warpgroup's MMAs follow another's wait
    lone: float = 0.0355  # the share of the MMAs' time that is lost where one warpgroup has the SM to itself
    idle: float = 0.352  # the share of a warpgroup's MMAs' time that is saved where it has no rows
    unspecialized: float = 32.0  # clocks, where a consumer warp issues the loads

    # A step of K, for a warpgroup that waits for its MMAs
    wait: float = 169.0  # clocks for each wait
    wait_for_prologue: float = 347.0  # further clocks, before a prologue
    own_mma: float = 0.0539  # the share of its own MMAs' clocks
    own_promotion: float = 2.97  # clocks for each value that it promotes
    scale_load: float = 5.01  # clocks for each scale that a thread reads

    # A step's loads
    request: float = 1.3  # clocks of L2 for each request, with all SMs busy
    scale_request: float = 0.924  # the same for each scale
    private: float = 0.246  # clocks more, for a line that no neighbouring CTA asks for
    repeated: float = 0.442  # clocks more, for a line of weights that is asked for again on its way from DRAM
    straddled: float = 1.09  # requests, for a line that reaches into a further cache line
    unaligned: float = 0.684  # requests, for a line that starts inside a sector
    received: float = 0.648  # clocks for each 128 bytes that land in shared memory
    landing: float = 1.22  # the same, where nothing else holds up the loads
    outside: float = 0.707  # clocks for each line past the edge of M or N
    short: float = 5.48  # clocks for each line past the end of K
    step_dram: float = 0.641  # a factor on the step's time at DRAM's bandwidth
    latency: float = 757.0  # clocks from a stage's release to its next data
    multicast_latency: float = 122.0  # clocks more, for each doubling of the CTAs that share a load
    request_latency: float = 0.847  # clocks more, for each request
    cold_latency: float = 0.955  # clocks more, for each line that comes from DRAM
    gathered: float = 8.11  # clocks for each 128 bytes that one warp gathers
    index_load: float = 655.0  # clocks more, where each step needs other indices

    # A tile's epilogue
    value: float = 5.23  # clocks for each value
    maths: float = 0.766  # clocks for each issue slot of its arithmetic
    shared_store: float = 33.8  # clocks for each instruction that moves values through shared memory
    slab: float = 82.0  # clocks for each staged slab
    stored_line: float = 0.0764  # clocks for each line that TMA stores
    unaligned_line: float = 0.23  # clocks more, if it starts inside a sector
    direct: float = 71.3  # clocks for each load or store of global memory by a thread
    direct_float: float = 15.0  # times its time in DRAM, for an fp32 input that threads load; from one timing
    interference: float = 0.0468  # the share of a ping-pong epilogue that slows the other warpgroup
    turn: float = 1.47  # a factor on a ping-pong warpgroup's own main loop and epilogue
    input_fetch: float = 0.0289  # the share of the staged inputs' time in DRAM by which they hold up the main loop
    input_turn: float = 0.1  # a further share under ping-pong
    input_stage: float = 0.2  # and a further share for each stage that the pipeline lacks to hide them
    input_step: float = 100.0  # clocks for each step of the pipeline that carries the epilogue's inputs
    grouped_store: float = 0.0573  # the share of the stores' time in DRAM that is lost when a wave covers no whole rows

    # Dividing K
    exchanged: float = 42.9  # clocks for each value that split-K takes from another CTA
    stream_k: float = 680.0  # clocks to find the parts
    late_input: float = 0.335  # the share of the staged inputs' time in DRAM that follows the last sum
    level: float = 1690.0  # clocks for each level of stream-K's tree
    partial_store: float = 3.67  # clocks for each value that a CTA stores to scratch memory
    partial_load: float = 5.19  # clocks for each value that the last CTA loads from it
    scratch: float = 1.08  # clocks for each KiB of it that all CTAs store

    # The whole launch
    launch: float = 4720.0  # clocks, with those of the small kernel that follows each timed call
    warpgroup: float = 62.2  # clocks more, for each consumer warpgroup of a tile
    staged: float = 189.0  # clocks more, if the outputs pass through shared memory
    tile_loop: float = 129.0  # clocks more, for a loop over tiles that has one trip
    tile: float = 82.6  # clocks to begin a tile
    relaunch: float = 1130.0  # clocks for each further CTA that an SM starts
    stage_fill: float = 50.5  # clocks for each stage of the first fill of the pipeline
    multicast_fill: float = 1.54  # clocks for each line of the first stage that is multicast
    hot_fill: float = 3.12  # clocks for each request of that stage that goes to the same cache line
    dram: float = 0.788  # a factor on the launch's time at DRAM's bandwidth
    short_runs: float = 0.0181  # adds to that factor, where the weights come in runs of at most 128 bytes

    # Limits that are close disturb each other. A higher exponent brings their soft maximum nearer to the true one.
    step_sharpness: float = 5.17  # the exponent among a step's limits
    dram_sharpness: float = 2.61  # the exponent between a launch and its traffic in DRAM


RATES = Rates()
