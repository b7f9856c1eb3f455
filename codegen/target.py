"""What the scheduler may know about a card. It is plain data, so that everything but the launch works with no GPU."""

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
    gpc_sms: tuple[int, ...]  # the SMs in each GPC that a cluster of more than two can count on, with 132 in all

    def resident_clusters(self, size: int, ctas_per_sm: int = 1) -> int:
        """A cluster lies within one GPC. Pairs use every SM, and larger clusters leave some over."""
        if size <= 2:
            return max(1, self.sm_count * ctas_per_sm // size)
        return max(1, sum(sms * ctas_per_sm // size for sms in self.gpc_sms) * self.sm_count // 132)


SM_90A = Target(
    arch="sm_90a",
    features=frozenset({"cluster", "dependent_launch", "mbarrier", "setmaxnreg", "stmatrix", "tma", "wgmma"}),
    sm_count=132,
    smem_bytes=232448,
    l2_bytes=50 << 20,
    dram_gb_per_s=3000,
    gpc_sms=(8, 16, 16, 16, 16, 16, 18, 18),  # reproduces cuOccupancyMaxActiveClusters on an H200 for sizes 3 to 8
)
TARGETS = {SM_90A.arch: SM_90A}


def target_named(arch: str) -> Target:
    if arch not in TARGETS:
        raise ScheduleError(f"there is no scheduler for arch {arch!r}; use {' or '.join(TARGETS)}")
    return TARGETS[arch]
