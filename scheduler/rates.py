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
    launch=0.999,
    cluster_launch=0.0523,
    late_start=0.54,
    relaunch=1760.0,
    fill=1.78,
    multicast_fill=1.79,
    stage_fill=65.1,
    tile=7.49,
    step=2.21,
    lone_step=1.06,
    unspecialized_tile=44.8,
    unspecialized_step=22.1,
    power=0.00561,
    smem_power=0.00971,
    l2_power=0.011,
    dram_power=0.0346,
    wavefront=0.286,
    macro=17.8,
    straddled=1.39,
    unaligned=1.01,
    line_issued=0.016,
    line_contention=1.29,
    line_drift=0.0307,
    line_private=0.778,
    line_outside=0.401,
    line_received=0.237,
    line_multicast=0.388,
    line_input=4.26,
    latency=1120.0,
    multicast_latency=108.0,
    dram_latency=8.38,
    line_latency=1.07,
    dram=0.309,
    all_dram=0.953,
    store_dram=0.358,
    value=1.03,
    maths=0.521,
    store=17.4,
    slab=50.2,
    slab_wait=49.9,
    store_line=0.153,
    store_unaligned=0.947,
    direct=60.1,
    interference=1.51,
    traffic_interference=0.425,
    hidden=0.523,
    sharpness=4.75,
    dram_sharpness=2.44,
    prologue=1.68,
    crowded=0.42,
    line_repeated=0.57,
    own=1.17,
    wait=291.0,
    own_prologue=0.951,
    promotion=1.0,
    scale_load=6.0,
    split=184.0,
    exchange=29.7,
    tail=0.21,
)
FP8 = Rates(
    launch=0.967,
    cluster_launch=0.032,
    late_start=0.485,
    relaunch=2020.0,
    fill=1.9,
    multicast_fill=3.43,
    stage_fill=125.0,
    tile=6.82,
    step=2.97,
    lone_step=1.3,
    unspecialized_tile=42.1,
    unspecialized_step=24.6,
    power=0.00588,
    smem_power=0.0102,
    l2_power=0.0129,
    dram_power=0.0623,
    wavefront=0.305,
    macro=29.5,
    straddled=1.19,
    unaligned=0.632,
    line_issued=0.0161,
    line_contention=1.0,
    line_drift=0.0598,
    line_private=0.465,
    line_outside=0.75,
    line_received=0.957,
    line_multicast=0.268,
    line_input=1.54,
    latency=895.0,
    multicast_latency=148.0,
    dram_latency=10.9,
    line_latency=2.53,
    dram=0.783,
    all_dram=0.875,
    store_dram=0.288,
    value=0.866,
    maths=0.913,
    store=26.8,
    slab=35.1,
    slab_wait=121.0,
    store_line=0.144,
    store_unaligned=0.881,
    direct=43.8,
    interference=0.391,
    traffic_interference=0.238,
    hidden=0.448,
    sharpness=4.41,
    dram_sharpness=3.67,
    prologue=1.0,
    crowded=0.157,
    line_repeated=0.751,
    own=0.852,
    wait=105.0,
    own_prologue=1.0,
    promotion=0.956,
    scale_load=7.61,
    split=78.3,
    exchange=36.5,
    tail=0.952,
)
RATES = {"tiled": TILED, "thin": THIN, "fp8": FP8}
