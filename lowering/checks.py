"""The steps that check a kernel's indices and offsets ahead of it. They run only on the CPU."""

from collections.abc import Iterable
from functools import partial

from matweld.fusion.grouped import Gather, check_index, check_offsets
from matweld.fusion.partition.regions import GemmRegion
from matweld.fusion.writes import Write
from matweld.lowering.geometry import Placements
from matweld.runtime.steps import CheckStep, Step


def gemm_checks(region: GemmRegion, placements: Placements) -> list[Step]:
    steps: list[Step] = []
    if groups := region.products[0].groups:
        steps.append(CheckStep(check_offsets, placements[groups.offsets], region.space.size_of(groups.cut)))
    steps += gather_checks(region.gathers, placements)
    return steps + [CheckStep(x.rule.check, placements[x.args[1]], x.args[0].shape[-1]) for x in region.picks]


def gather_checks(gathers: Iterable[Gather], placements: Placements) -> list[Step]:
    return [CheckStep(partial(check_index, wraps=x.wraps), placements[x.args[1]], x.args[0].shape[0]) for x in gathers]


def write_checks(write: Write, placements: Placements) -> list[Step]:
    if not write.indexing:
        return []
    check = partial(check_index, wraps=write.indexing.wraps)
    return [CheckStep(check, placements[index], rows) for index, rows in write.indices]
