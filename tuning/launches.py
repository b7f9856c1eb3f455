"""What the autotuner takes as one problem: a GEMM, or the GEMMs that share a launch."""

from collections import deque
from collections.abc import Callable, Sequence

import torch

from matweld.lowering.gemm import Gemm
from matweld.lowering.joined import JoinedGemm
from matweld.lowering.tuned import APART, Tunable
from matweld.runtime.steps import GemmStep, Tuned
from matweld.tuning.key import problem_key


def gemms_of(gemm: Tunable) -> Sequence[Gemm]:
    return gemm.parts if isinstance(gemm, JoinedGemm) else [gemm]


def launch_key(gemm: Tunable) -> str:
    """It is a stored format, as the keys that it is made of are."""
    return " | ".join(map(problem_key, gemms_of(gemm)))


def replayed(steps: Sequence[GemmStep], source: str) -> Callable[[torch.device, Tunable], Tuned | None]:
    """A tuner for one lowering of the same fusion, which then gets the launches and the params of these steps."""
    left = deque(steps)

    def tuner(device: torch.device, gemm: Tunable) -> Tuned | None:
        if isinstance(gemm, JoinedGemm) and not (left and left[0].parts):
            return APART
        return Tuned(0, 0, left.popleft().kernel.params, source) if left else None

    return tuner
