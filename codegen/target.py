"""What the scheduler may know about a card. It is plain data, so that everything but the launch works with no GPU."""

from collections.abc import Iterable
from dataclasses import dataclass

from matweld.fusion.errors import ScheduleError


@dataclass(frozen=True)
class Target:
    arch: str
    features: frozenset[str]
    sm_count: int
    smem_bytes: int  # the most that one CTA may use
    l2_bytes: int
    dram_gb_per_s: float
    gpc_sms: tuple[int, ...] = ()  # the SMs in each GPC that a cluster of more than two can count on, with 132 in all

    def resident_clusters(self, size: int, ctas_per_sm: int = 1) -> int:
        """A cluster lies within one GPC. Pairs use every SM, and larger clusters leave some over."""
        if size <= 2:
            return max(1, self.sm_count * ctas_per_sm // size)
        return max(1, sum(sms * ctas_per_sm // size for sms in self.gpc_sms) * self.sm_count // 132)

    def require(self, feature: str, user: str) -> None:
        if feature not in self.features:
            having = either(arch for arch, target in TARGETS.items() if feature in target.features)
            raise ScheduleError(f"{user} needs {feature}, which {self.arch} lacks; compile for {having}")


_FROM_HOPPER_ON = frozenset({"FP8", "cluster", "dependent_launch", "mbarrier", "setmaxnreg", "stmatrix", "tma"})

# A device brings its own SMs, L2 and bandwidth. These are of an A100, RTX 3090, RTX 4090, H100, B200 and RTX 5090.
SM_80 = Target("sm_80", frozenset(), 108, 166912, 40 << 20, 1800)
SM_86 = Target("sm_86", frozenset(), 82, 101376, 6 << 20, 840)
SM_89 = Target("sm_89", frozenset({"FP8"}), 128, 101376, 72 << 20, 900)
SM_90A = Target(
    "sm_90a",
    _FROM_HOPPER_ON | {"wgmma"},
    132,
    232448,
    50 << 20,
    3000,
    gpc_sms=(8, 16, 16, 16, 16, 16, 18, 18),  # reproduces cuOccupancyMaxActiveClusters on an H200 for sizes 3 to 8
)
SM_100A = Target("sm_100a", _FROM_HOPPER_ON | {"tcgen05"}, 148, 232448, 126 << 20, 7000)
SM_120A = Target("sm_120a", _FROM_HOPPER_ON | {"NVFP4"}, 170, 101376, 96 << 20, 1600)
TARGETS = {target.arch: target for target in (SM_80, SM_86, SM_89, SM_90A, SM_100A, SM_120A)}


def either(names: Iterable[str]) -> str:
    *others, last = names
    return f"{', '.join(others)} or {last}" if others else last


def target_named(arch: str) -> Target:
    """The letter at the end may be left out, as in sm_90."""
    target = TARGETS.get(arch) or TARGETS.get(f"{arch}a")
    if target is None:
        raise ScheduleError(f"there is no scheduler for arch {arch!r}; use {either(TARGETS)}")
    return target
