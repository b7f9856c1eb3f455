"""The values that every heuristic starts from."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from matweld.codegen.expr import ceil_div
from matweld.codegen.target import Target
from matweld.scheduler.mainloop.tile_queue import MAX_QUEUE_STAGES
from matweld.scheduler.params import DIRECT_STORE, SWIZZLES
from matweld.scheduler.plan.kernel import stageable
from matweld.scheduler.problem import Problem, Signature

Choices = Mapping[str, Any]

LINE_BYTES = 128  # of K, in the usual stage


def usual(problem: Problem, target: Target) -> Choices:
    signature = problem.signature
    return {
        "stages": None,
        "operand_swizzle": None,
        "warp_specialized": True,
        "cluster": (1, 1),
        "tile_group": 8 if signature.ragged_side is None else 16,  # which takes in a group above the mean
        "stream_k": False,
        "dependent_launch": "dependent_launch" in target.features,
        "evict_outputs": problem.bytes_of("output") > target.l2_bytes,
        "evict_weights": problem.has_small_m,
        "swap_ab": signature.weight_side == 0,
        "fuse_prologue": signature.prologue is not None,
    }


def with_dynamic_tiles(problem: Problem, choices: Choices, target: Target) -> Choices:
    """Adds `dynamic_tiles`, unless it is forced. It serves a persistent kernel whose CTAs take several tiles."""
    (tile_m, tile_n, _), signature = choices["cta_tile"], problem.signature
    tiles = problem.tile_count((ceil_div(tile_m, signature.a_parts), ceil_div(tile_n, signature.b_parts)))
    is_possible = choices["persistent"] and choices["warp_specialized"] and (choices["stages"] or 0) <= MAX_QUEUE_STAGES
    return {"dynamic_tiles": is_possible and tiles > target.sm_count, **choices}


def stores(signature: Signature, width: int, unit: int, fixed: Choices, by_tma: bool = True) -> Iterator[Choices]:
    """Ways to store a warp tile of this `width`, the usually fastest first. Unless forced, none has a bank conflict.

    A stmatrix covers at most `unit` columns.
    """
    outputs, inputs = stageable(signature, stmatrix=by_tma, smem_inputs=by_tma)
    has_halves = by_tma and any(x.dtype.itemsize == 2 for x in outputs or inputs)
    swizzles = [size for size in SWIZZLES[::-1] if 4 * width % size == 0]
    staged: dict[str, Sequence[Any]] = {
        "smem_epilogue": [True],
        "smem_inputs": [True, False] if inputs else [False],
        "pipelined_inputs": [False],
        "epilogue_swizzle": [*swizzles, 0] if width % 16 else swizzles,
        "stmatrix": [has_halves and ("x2" if math.gcd(unit, width) % 16 else "x4")],
    }
    wanted = fixed.get("smem_epilogue", any(fixed.get(name) for name in staged) or None)
    if wanted or (wanted is None and (outputs or inputs)):
        for values in itertools.product(*([fixed[name]] if name in fixed else staged[name] for name in staged)):
            yield dict(zip(staged, values, strict=True))
    if not wanted:
        yield DIRECT_STORE
