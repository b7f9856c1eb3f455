"""What lowering is told beside the graph."""

from dataclasses import dataclass

from matweld.codegen.target import Target
from matweld.scheduler.families import family_of, uses_tma
from matweld.scheduler.params import MatmulParams


@dataclass(frozen=True)
class Options:
    params: MatmulParams
    target: Target
    watchdog: bool
    tf32: bool
    batch_invariant: bool
    is_training: bool

    @property
    def family(self) -> str:
        return family_of(self.params, self.target)

    @property
    def uses_tma(self) -> bool:
        return uses_tma(self.params, self.target)

    @property
    def elementwise_target(self) -> Target:
        """The target of the kernels with no MMA, which have no params but obey `dependent_launch=False`."""
        return self.target.without("dependent_launch") if self.params.dependent_launch is False else self.target
