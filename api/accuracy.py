"""The accuracy rule: outputs against float64, judged beside eager PyTorch. docs/fusions.md states it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from matweld.definition import FusionDefinition
from matweld.fusion.dtypes import DataType

EAGER_MARGIN = 1.1
TINY = 1024  # below this many elements a norm is too noisy to compare


@dataclass(frozen=True)
class Accuracy:
    """Relative errors against float64: of the norm, or for a tiny output of the worst element."""

    error: float
    eager_error: float
    bound: float

    @property
    def ok(self) -> bool:
        return self.error <= self.bound

    def __str__(self) -> str:
        verdict = "matches" if self.ok else "DIFFERS FROM"
        return f"{verdict} PyTorch: error {self.error:.2e}, eager's {self.eager_error:.2e}, bound {self.bound:.2e}"


def floor(dtype: torch.dtype, k: int, tf32: bool = False) -> float:
    """One rounding of the output, an fp32 accumulator that truncates once for every 16 of K, and TF32's roundings."""
    rounding = torch.finfo(dtype).eps / 4 if dtype.is_floating_point else 0.0
    return rounding + torch.finfo(DataType.Float.value).eps * (16 + k / 32) + 2**-10 * tf32


def compare(fd: FusionDefinition, inputs: Sequence[Any], outputs: Sequence[torch.Tensor]) -> list[Accuracy]:
    gemms = fd.compile(list(inputs))._gemms
    k = max((step.k for step in gemms), default=0)
    tf32 = any(step.kernel._plan.signature.dtype is DataType.Float for step in gemms)
    references = zip(fd._graph.evaluate(inputs, exact=True), fd._graph.evaluate(inputs), strict=True)
    return [judge(output, exact, eager, k, tf32) for output, (exact, eager) in zip(outputs, references, strict=True)]


def judge(output: torch.Tensor, exact: torch.Tensor, eager: torch.Tensor, k: int, tf32: bool = False) -> Accuracy:
    if output.shape != eager.shape or output.dtype != eager.dtype:
        return Accuracy(math.inf, 0.0, 0.0)
    exact = exact.double()
    finite = exact.to(output.dtype).isfinite()
    tiny = output.numel() < TINY

    def error(result: torch.Tensor, where: torch.Tensor) -> float:
        if not where.any():
            return 0.0
        size = (lambda x: x.abs().max()) if tiny else torch.linalg.vector_norm
        distance, scale = size((result.double() - exact).where(where, 0)).item(), size(exact.where(where, 0)).item()
        return distance / scale if scale else distance

    eager_error = error(eager, finite & eager.isfinite())
    bound = max(EAGER_MARGIN * eager_error, floor(output.dtype, k, tf32)) * (4 if tiny else 1)
    # Where the result is not finite it must be float64's or eager's, and the same kind of value.
    same = [(output == other) | (output.isnan() & other.isnan()) for other in (exact.to(output.dtype), eager)]
    special = ~(finite & output.isfinite())
    agrees = bool((same[0] | same[1] | ~special).all())
    return Accuracy(error(output, ~special) if agrees else math.inf, eager_error, bound)
