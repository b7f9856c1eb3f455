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
    # And these are for launches of a few microseconds, and for a short K.
    line_short: float = 0.0
    hot: float = 0.0
    box: float = 0.0
    outside_fill: float = 0.0
    short_fill: float = 0.0
    late_input: float = 0.0
    looped: float = 0.0  # microseconds
    staged: float = 0.0  # microseconds
    roomy: float = 0.0  # a share of a tile


TILED = Rates(
    launch=0.178,
    cluster_launch=0.00548,
    late_start=0.748,
    relaunch=2840.0,
    fill=1.44,
    multicast_fill=0.714,
    stage_fill=10.4,
    tile=3.4,
    step=0.677,
    lone_step=0.694,
    unspecialized_tile=71.6,
    unspecialized_step=23.2,
    power=0.00195,
    smem_power=0.108,
    l2_power=0.0044,
    dram_power=0.00645,
    wavefront=0.224,
    macro=21.0,
    straddled=0.859,
    unaligned=0.718,
    line_issued=0.00743,
    line_contention=0.998,
    line_drift=0.00844,
    line_private=0.378,
    line_outside=0.708,
    line_received=1.05,
    line_multicast=0.0398,
    line_input=1.89,
    latency=1220.0,
    multicast_latency=89.1,
    dram_latency=32.6,
    line_latency=1.82,
    dram=0.252,
    all_dram=1.06,
    store_dram=0.382,
    value=6.61,
    maths=0.627,
    store=11.3,
    slab=61.3,
    slab_wait=2.83,
    store_line=0.106,
    store_unaligned=2.16,
    direct=81.7,
    interference=0.0787,
    traffic_interference=0.0741,
    hidden=1.55,
    sharpness=6.52,
    dram_sharpness=2.85,
    prologue=1.0,
    line_short=1.73,
    hot=0.325,
    box=1.03,
    outside_fill=2.39,
    short_fill=0.509,
    late_input=148.0,
    looped=0.00812,
    staged=0.0161,
    roomy=0.0191,
)
THIN = Rates(
    launch=0.783,
    cluster_launch=0.00689,
    late_start=0.456,
    relaunch=2710.0,
    fill=6.86,
    multicast_fill=1.48,
    stage_fill=41.6,
    tile=9.14,
    step=2.77,
    lone_step=2.49,
    unspecialized_tile=46.3,
    unspecialized_step=24.4,
    power=0.00159,
    smem_power=0.00723,
    l2_power=0.00985,
    dram_power=0.0686,
    wavefront=0.0811,
    macro=22.8,
    straddled=0.915,
    unaligned=0.203,
    line_issued=0.0171,
    line_contention=1.24,
    line_drift=0.0029,
    line_private=0.222,
    line_outside=0.47,
    line_received=0.849,
    line_multicast=0.0356,
    line_input=0.785,
    latency=919.0,
    multicast_latency=342.0,
    dram_latency=4.75,
    line_latency=2.07,
    dram=0.163,
    all_dram=0.977,
    store_dram=0.0892,
    value=2.02,
    maths=0.722,
    store=6.6,
    slab=35.9,
    slab_wait=8.8,
    store_line=0.713,
    store_unaligned=0.0893,
    direct=26.6,
    interference=2.06,
    traffic_interference=0.845,
    hidden=0.514,
    sharpness=9.42,
    dram_sharpness=3.21,
    prologue=1.23,
    crowded=0.346,
    line_repeated=1.36,
    line_apart=0.321,
    doubled=0.0336,
    short_runs=0.0129,
    idle=0.0909,
    own=1.12,
    wait=377.0,
    own_prologue=1.01,
    promotion=1.0,
    scale_load=6.0,
    split=488.0,
    exchange=25.1,
    tail=0.577,
    line_short=11.7,
    hot=0.769,
    box=0.473,
    outside_fill=0.258,
    short_fill=0.503,
    late_input=304.0,
    looped=0.17,
    staged=0.0197,
    roomy=0.0568,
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
SMALL = Rates(
    launch=0.85,
    cluster_launch=0.0187,
    late_start=0.516,
    relaunch=1760.0,
    fill=0.747,
    multicast_fill=1.35,
    stage_fill=23.5,
    tile=84.8,
    step=2.0,
    lone_step=23.7,
    unspecialized_tile=92.8,
    unspecialized_step=18.5,
    power=0.00127,
    smem_power=0.00499,
    l2_power=0.00309,
    dram_power=0.0315,
    wavefront=0.0148,
    macro=22.9,
    straddled=1.92,
    unaligned=0.198,
    line_issued=0.0045,
    line_contention=1.12,
    line_drift=0.00836,
    line_private=1.03,
    line_outside=0.204,
    line_received=0.0449,
    line_multicast=0.364,
    line_input=1.31,
    latency=777.0,
    multicast_latency=50.9,
    dram_latency=5.77,
    line_latency=0.427,
    dram=0.975,
    all_dram=0.395,
    store_dram=0.627,
    value=0.391,
    maths=0.605,
    store=10.0,
    slab=2.33,
    slab_wait=22.9,
    store_line=0.455,
    store_unaligned=0.132,
    direct=41.4,
    interference=1.91,
    traffic_interference=0.36,
    hidden=0.185,
    sharpness=2.29,
    dram_sharpness=8.8,
    prologue=2.8,
    crowded=0.0156,
    line_repeated=0.287,
    line_apart=0.0488,
    doubled=0.0274,
    short_runs=0.449,
    idle=0.453,
    own=0.127,
    wait=216.0,
    own_prologue=0.0829,
    promotion=3.53,
    scale_load=2.72,
    split=189.0,
    exchange=34.0,
    tail=0.609,
    line_short=1.12,
    hot=1.23,
    box=4.54,
    outside_fill=0.0875,
    short_fill=0.0884,
    late_input=727.0,
    looped=0.0618,
    staged=0.0881,
    roomy=0.0124,
)
RATES = {"tiled": TILED, "thin": THIN, "fp8": FP8, "small": SMALL}
