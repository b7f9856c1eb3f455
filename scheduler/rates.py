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
    launch=0.735,
    cluster_launch=0.0273,
    late_start=0.727,
    relaunch=2520.0,
    fill=2.48,
    multicast_fill=3.3,
    stage_fill=316.0,
    tile=7.41,
    step=3.27,
    lone_step=1.28,
    unspecialized_tile=42.1,
    unspecialized_step=24.6,
    power=0.00641,
    smem_power=0.0109,
    l2_power=0.0128,
    dram_power=0.0865,
    wavefront=0.176,
    macro=27.7,
    straddled=1.19,
    unaligned=0.632,
    line_issued=0.0159,
    line_contention=0.626,
    line_drift=0.0225,
    line_private=0.683,
    line_outside=0.744,
    line_received=0.466,
    line_multicast=0.314,
    line_input=1.54,
    latency=1250.0,
    multicast_latency=77.9,
    dram_latency=11.5,
    line_latency=1.14,
    dram=0.391,
    all_dram=0.984,
    store_dram=0.528,
    value=1.04,
    maths=0.803,
    store=13.2,
    slab=59.0,
    slab_wait=45.6,
    store_line=0.196,
    store_unaligned=2.07,
    direct=88.0,
    interference=0.602,
    traffic_interference=0.351,
    hidden=0.503,
    sharpness=10.8,
    dram_sharpness=2.85,
    prologue=0.337,
    crowded=0.512,
    own=1.11,
    wait=156.0,
    own_prologue=0.857,
    promotion=1.0,
    scale_load=4.0,
    split=239.0,
    exchange=36.1,
    tail=0.213,
)
FP8 = Rates(
    launch=0.858,
    cluster_launch=0.029,
    late_start=0.727,
    relaunch=2520.0,
    fill=4.67,
    multicast_fill=5.71,
    stage_fill=31.5,
    tile=7.14,
    step=3.14,
    lone_step=1.26,
    unspecialized_tile=42.1,
    unspecialized_step=24.6,
    power=0.00568,
    smem_power=0.00949,
    l2_power=0.0117,
    dram_power=0.0718,
    wavefront=0.115,
    macro=48.2,
    straddled=1.19,
    unaligned=0.632,
    line_issued=0.0163,
    line_contention=0.783,
    line_drift=0.0278,
    line_private=0.584,
    line_outside=1.14,
    line_received=1.51,
    line_multicast=0.241,
    line_input=1.54,
    latency=769.0,
    multicast_latency=74.2,
    dram_latency=18.5,
    line_latency=0.787,
    dram=1.04,
    all_dram=0.567,
    store_dram=0.292,
    value=1.08,
    maths=0.798,
    store=16.0,
    slab=36.3,
    slab_wait=62.0,
    store_line=0.357,
    store_unaligned=0.631,
    direct=59.7,
    interference=0.665,
    traffic_interference=0.365,
    hidden=0.51,
    sharpness=4.37,
    dram_sharpness=5.51,
    prologue=1.0,
    crowded=0.104,
    own=0.668,
    wait=102.0,
    own_prologue=0.5,
    promotion=0.876,
    scale_load=9.24,
    split=247.0,
    exchange=14.1,
    tail=0.101,
)
RATES = {"tiled": TILED, "thin": THIN, "fp8": FP8}
