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
    launch=1.0,
    cluster_launch=0.0136,
    late_start=0.548,
    relaunch=1780.0,
    fill=1.15,
    multicast_fill=3.08,
    stage_fill=86.5,
    tile=8.17,
    step=2.2,
    lone_step=1.25,
    unspecialized_tile=51.6,
    unspecialized_step=14.5,
    power=0.00501,
    smem_power=0.00936,
    l2_power=0.0126,
    dram_power=0.0399,
    wavefront=0.159,
    macro=20.3,
    straddled=0.548,
    unaligned=0.415,
    line_issued=0.0162,
    line_contention=1.1,
    line_drift=0.00986,
    line_private=0.577,
    line_outside=0.443,
    line_received=0.716,
    line_multicast=0.0871,
    line_input=2.0,
    latency=937.0,
    multicast_latency=53.9,
    dram_latency=7.97,
    line_latency=1.21,
    dram=0.192,
    all_dram=0.973,
    store_dram=0.291,
    value=1.51,
    maths=0.343,
    store=17.0,
    slab=42.0,
    slab_wait=45.3,
    store_line=0.19,
    store_unaligned=1.17,
    direct=55.0,
    interference=0.899,
    traffic_interference=0.41,
    hidden=0.81,
    sharpness=3.38,
    dram_sharpness=2.86,
    prologue=1.62,
    crowded=0.101,
    line_repeated=0.971,
    line_apart=0.257,
    doubled=0.0865,
    own=0.658,
    wait=239.0,
    own_prologue=0.78,
    promotion=1.0,
    scale_load=6.0,
    split=75.7,
    exchange=42.8,
    tail=0.315,
)
FP8 = Rates(
    launch=1.09,
    cluster_launch=0.0293,
    late_start=0.444,
    relaunch=2320.0,
    fill=1.55,
    multicast_fill=2.01,
    stage_fill=122.0,
    tile=7.72,
    step=2.77,
    lone_step=1.31,
    unspecialized_tile=42.1,
    unspecialized_step=24.6,
    power=0.00562,
    smem_power=0.00984,
    l2_power=0.0126,
    dram_power=0.0405,
    wavefront=0.286,
    macro=21.6,
    straddled=1.19,
    unaligned=0.632,
    line_issued=0.0162,
    line_contention=0.928,
    line_drift=0.0463,
    line_private=0.35,
    line_outside=0.737,
    line_received=1.21,
    line_multicast=0.282,
    line_input=1.54,
    latency=795.0,
    multicast_latency=180.0,
    dram_latency=7.56,
    line_latency=2.67,
    dram=0.687,
    all_dram=0.913,
    store_dram=0.321,
    value=1.56,
    maths=1.18,
    store=25.7,
    slab=35.1,
    slab_wait=27.3,
    store_line=0.143,
    store_unaligned=0.744,
    direct=60.9,
    interference=0.381,
    traffic_interference=0.228,
    hidden=0.454,
    sharpness=4.6,
    dram_sharpness=3.58,
    prologue=1.0,
    crowded=0.143,
    line_repeated=0.581,
    line_apart=0.793,
    doubled=0.129,
    own=0.815,
    wait=115.0,
    own_prologue=1.0,
    promotion=0.942,
    scale_load=7.85,
    split=56.4,
    exchange=36.0,
    tail=0.804,
)
RATES = {"tiled": TILED, "thin": THIN, "fp8": FP8}
