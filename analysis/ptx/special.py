"""The shape of a launch, and the special registers that follow from it."""

import functools
import itertools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from matweld.analysis.simulator.shared import RANK_SHIFT
from matweld.codegen.expr import round_up

Triple = tuple[int, ...]


@dataclass(frozen=True)
class Shape:
    grid: Triple  # in CTAs
    block: Triple
    cluster: Triple
    dynamic_smem: int

    @property
    def clusters(self) -> Triple:
        return tuple(ctas // size for ctas, size in zip(self.grid, self.cluster, strict=True))

    def cta_numbers(self, index: Triple) -> list[int]:
        """Numbers a cluster's CTAs within the grid, with x varying fastest."""
        axes = (range(at * size, (at + 1) * size) for at, size in zip(index[::-1], self.cluster[::-1], strict=True))
        return [(z * self.grid[1] + y) * self.grid[0] + x for z, y, x in itertools.product(*axes)]


def _coordinate(numbers: Any, sizes: Triple, axis: int) -> Any:
    return numbers // math.prod(sizes[:axis]) % sizes[axis]


def special_register(name: str, shape: Shape, index: Triple, workspace: int) -> Any:
    """Returns each thread's value in the cluster with this index. A clock is set when it is read."""
    base, _, letter = name[1:].partition(".")
    if base.startswith("envreg"):
        return np.uint32(workspace >> 32 if base == "envreg1" else workspace % 2**32)
    if base in ("ctaid", "clusterid"):
        axis = "xyz".index(letter)
        within = _in_any_cluster(f"cluster_ctaid.{letter}", shape)
        return np.uint32(index[axis]) if base == "clusterid" else np.uint32(index[axis] * shape.cluster[axis]) + within
    return np.uint32(shape.cta_numbers(index)[0] % 132) if base == "smid" else _in_any_cluster(name[1:], shape)


@functools.lru_cache(maxsize=256)
def _in_any_cluster(name: str, shape: Shape) -> Any:
    base, _, letter = name.partition(".")
    axis, ctas, size = "xyz".find(letter), math.prod(shape.cluster), round_up(math.prod(shape.block), 32)
    rank, thread = np.divmod(np.arange(ctas * size), size)
    bit = 1 << thread % 32
    values = {
        "tid": _coordinate(thread, shape.block, axis),
        "ntid": shape.block[axis],
        "nctaid": shape.grid[axis],
        "nclusterid": shape.clusters[axis],
        "cluster_ctaid": _coordinate(rank, shape.cluster, axis),
        "cluster_nctaid": shape.cluster[axis],
        "cluster_ctarank": rank,
        "cluster_nctarank": ctas,
        "is_explicit_cluster": ctas > 1,
        "laneid": thread % 32,
        "warpid": thread // 32,
        "lanemask_eq": bit,
        "lanemask_lt": bit - 1,
        "lanemask_le": 2 * bit - 1,
        "lanemask_ge": -bit,
        "lanemask_gt": -2 * bit,
        "reserved_smem_offset_1": rank << RANK_SHIFT | 64,  # where cooperative groups keep the scratch of wide tiles
        "dynamic_smem_size": shape.dynamic_smem,
    }
    value = np.asarray(values.get(base, 0)).astype(np.uint32)
    return value.flat[0] if (value == value.flat[0]).all() else value
