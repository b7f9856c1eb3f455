"""The cost model's constants. benchmarks/fit.py prints their values; cost.predict shows how each is used."""

from typing import NamedTuple


class Rates(NamedTuple):
    """Clocks for each unit of the matching count, unless marked."""

    launch: float  # microseconds
    cluster_launch: float  # microseconds
    late_start: float  # microseconds
    relaunch: float
    fill: float
    multicast_fill: float
    stage_fill: float
    tile: float
    step: float
    lone_step: float  # a share of `step`
    unspecialized_tile: float
    unspecialized_step: float
    power: float  # shares of the time, at full load
    smem_power: float
    l2_power: float
    dram_power: float
    wavefront: float
    macro: float
    straddled: float  # requests
    unaligned: float  # requests
    line_issued: float
    line_contention: float
    line_drift: float
    line_private: float
    line_outside: float
    line_received: float
    line_multicast: float
    line_input: float
    latency: float
    multicast_latency: float
    dram_latency: float
    line_latency: float
    dram: float  # factors on the time at the target's bandwidth
    all_dram: float
    store_dram: float
    value: float
    maths: float
    store: float
    slab: float
    slab_wait: float
    store_line: float
    store_unaligned: float
    direct: float
    interference: float  # the share of a hidden epilogue that still shows
    traffic_interference: float
    hidden: float  # a factor on a ping-pong warpgroup's own time
    sharpness: float  # the exponent of the soft maximum
    dram_sharpness: float  # the same, between the whole launch and its DRAM traffic
    prologue: float = 1.0  # a factor on its clocks
    # The rest are for small CTAs, split K, and steps that wait for their MMAs.
    crowded: float = 0.0  # microseconds
    line_repeated: float = 0.0
    line_apart: float = 0.0
    doubled: float = 0.0  # a share of a tile
    short_runs: float = 0.0  # adds to `all_dram`
    idle: float = 0.0  # and so does this
    own: float = 0.0
    wait: float = 0.0
    own_prologue: float = 0.0
    promotion: float = 0.0
    scale_load: float = 0.0
    split: float = 0.0
    exchange: float = 0.0
    tail: float = 0.0  # the share of an epilogue that follows the last load from DRAM


TILED = Rates(
    launch=0.821,
    cluster_launch=0.0269,
    late_start=0.727,
    relaunch=3670.0,
    fill=3.27,
    multicast_fill=3.18,
    stage_fill=103.0,
    tile=7.41,
    step=3.32,
    lone_step=1.28,
    unspecialized_tile=42.1,
    unspecialized_step=24.6,
    power=0.00645,
    smem_power=0.0112,
    l2_power=0.013,
    dram_power=0.136,
    wavefront=0.209,
    macro=19.4,
    straddled=1.19,
    unaligned=0.632,
    line_issued=0.016,
    line_contention=0.851,
    line_drift=0.0246,
    line_private=0.764,
    line_outside=0.714,
    line_received=0.57,
    line_multicast=0.31,
    line_input=1.54,
    latency=1090.0,
    multicast_latency=73.7,
    dram_latency=72.8,
    line_latency=1.57,
    dram=0.382,
    all_dram=1.03,
    store_dram=0.545,
    value=1.01,
    maths=0.798,
    store=12.6,
    slab=58.5,
    slab_wait=45.6,
    store_line=0.189,
    store_unaligned=2.08,
    direct=88.2,
    interference=0.602,
    traffic_interference=0.351,
    hidden=0.503,
    sharpness=4.41,
    dram_sharpness=4.41,
)
THIN = Rates(
    launch=1.15,
    cluster_launch=0.0112,
    late_start=0.61,
    relaunch=2170.0,
    fill=0.685,
    multicast_fill=2.63,
    stage_fill=71.1,
    tile=8.66,
    step=2.26,
    lone_step=1.73,
    unspecialized_tile=50.9,
    unspecialized_step=17.3,
    power=0.00387,
    smem_power=0.00726,
    l2_power=0.0114,
    dram_power=0.0311,
    wavefront=0.144,
    macro=21.5,
    straddled=0.406,
    unaligned=0.298,
    line_issued=0.0164,
    line_contention=1.23,
    line_drift=0.00708,
    line_private=0.77,
    line_outside=0.431,
    line_received=0.693,
    line_multicast=0.185,
    line_input=0.711,
    latency=930.0,
    multicast_latency=130.0,
    dram_latency=8.33,
    line_latency=1.7,
    dram=0.273,
    all_dram=0.959,
    store_dram=0.261,
    value=0.957,
    maths=0.407,
    store=29.4,
    slab=30.8,
    slab_wait=58.5,
    store_line=0.0838,
    store_unaligned=0.503,
    direct=61.5,
    interference=0.852,
    traffic_interference=0.364,
    hidden=0.559,
    sharpness=4.28,
    dram_sharpness=3.04,
    prologue=1.88,
    crowded=0.139,
    line_repeated=0.852,
    line_apart=0.186,
    doubled=0.0701,
    short_runs=0.00836,
    idle=0.107,
    own=1.31,
    wait=248.0,
    own_prologue=0.967,
    promotion=1.0,
    scale_load=6.0,
    split=70.6,
    exchange=45.2,
    tail=0.104,
)
FP8 = Rates(
    launch=1.15,
    cluster_launch=0.0241,
    late_start=0.44,
    relaunch=2550.0,
    fill=1.09,
    multicast_fill=1.77,
    stage_fill=122.0,
    tile=8.03,
    step=2.84,
    lone_step=1.34,
    unspecialized_tile=42.1,
    unspecialized_step=24.6,
    power=0.00569,
    smem_power=0.0101,
    l2_power=0.0124,
    dram_power=0.0418,
    wavefront=0.348,
    macro=19.6,
    straddled=1.19,
    unaligned=0.632,
    line_issued=0.0161,
    line_contention=0.945,
    line_drift=0.0434,
    line_private=0.362,
    line_outside=0.719,
    line_received=1.22,
    line_multicast=0.294,
    line_input=1.54,
    latency=740.0,
    multicast_latency=200.0,
    dram_latency=7.25,
    line_latency=2.86,
    dram=0.599,
    all_dram=0.911,
    store_dram=0.336,
    value=1.19,
    maths=1.31,
    store=25.8,
    slab=40.1,
    slab_wait=27.3,
    store_line=0.148,
    store_unaligned=0.831,
    direct=65.1,
    interference=0.481,
    traffic_interference=0.257,
    hidden=0.475,
    sharpness=4.65,
    dram_sharpness=3.71,
    prologue=1.0,
    crowded=0.193,
    line_repeated=0.576,
    line_apart=0.783,
    doubled=0.172,
    short_runs=0.0299,
    idle=0.125,
    own=0.894,
    wait=80.8,
    own_prologue=1.0,
    promotion=0.97,
    scale_load=8.36,
    split=58.1,
    exchange=34.4,
    tail=0.693,
)
RATES = {"tiled": TILED, "thin": THIN, "fp8": FP8}
