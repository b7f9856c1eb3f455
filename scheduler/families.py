"""The way into the scheduler. The macro, or else the target, selects a family, which has its own plan and kernel."""

import functools

from matweld.codegen.ir import KernelIR
from matweld.codegen.target import Target
from matweld.fusion.dtypes import FP8_TYPES
from matweld.scheduler import ladder
from matweld.scheduler.ampere.kernel import CopyingKernel, SpecializedKernel
from matweld.scheduler.ampere.plan import AmperePlan
from matweld.scheduler.blackwell.kernel import BlackwellKernel
from matweld.scheduler.blackwell.plan import BlackwellPlan
from matweld.scheduler.context import Context
from matweld.scheduler.hopper import heuristic
from matweld.scheduler.hopper.kernel import HopperKernel
from matweld.scheduler.hopper.plan import HopperPlan
from matweld.scheduler.params import Macro, MatmulParams
from matweld.scheduler.plan import Plan
from matweld.scheduler.problem import FEW_ROWS, Problem, Signature

Decision = heuristic.Decision | ladder.Ruling

MMAS = {"Hopper": "wgmma", "Blackwell": "tcgen05"}  # every target has Ampere's
NEEDS = {
    "warp_specialized": "tma",
    "smem_inputs": "tma",
    "evict_outputs": "tma",
    "evict_weights": "tma",
    "stmatrix": "stmatrix",
    "dependent_launch": "dependent_launch",
}


def family_of(params: MatmulParams, target: Target) -> str:
    if params.mma_macro:
        return Macro.named(params.mma_macro).family
    return next((family for family, mma in MMAS.items() if mma in target.features), "Ampere")


def uses_tma(params: MatmulParams, target: Target) -> bool:
    """Otherwise cp.async loads the operands."""
    return "tma" in target.features and (params.warp_specialized is not False or family_of(params, target) != "Ampere")


def swaps(family: str, m: int, batch_invariant: bool) -> bool:
    """The rule "few rows", for families with no cost model. tcgen05 has an M of 64 or more, and mma.sync of 16."""
    return family == "Blackwell" and m <= FEW_ROWS and not batch_invariant


@functools.lru_cache(maxsize=1024)
def decide(problem: Problem, forced: MatmulParams, target: Target) -> Decision:
    """Fills the params that the user left out: a pure function of the problem and the target."""
    _require_features(problem.signature, forced, target)
    family = family_of(forced, target)
    if family == "Hopper":
        return heuristic.decide(problem, forced, target)
    kind = AmperePlan if family == "Ampere" else BlackwellPlan
    tilings = kind.tilings(problem.signature, forced.given())
    return ladder.climb(problem, forced, target, kind, tilings, uses_tma(forced, target))


def ranked_by_rules(ruling: ladder.Ruling) -> list[Plan]:
    kind = AmperePlan if isinstance(ruling.plan, AmperePlan) else BlackwellPlan
    return ladder.ranked(ruling, kind.tilings(ruling.problem.signature, ruling.forced.given()))


def build_kernel(signature: Signature, params: MatmulParams, target: Target, watchdog: bool) -> KernelIR:
    """`params` has every field."""
    plan, kernel = {
        "Hopper": (HopperPlan, HopperKernel),
        "Ampere": (AmperePlan, SpecializedKernel if params.warp_specialized else CopyingKernel),
        "Blackwell": (BlackwellPlan, BlackwellKernel),
    }[family_of(params, target)]
    return kernel(Context(plan(signature, vars(params), target), watchdog)).build()


def _require_features(signature: Signature, forced: MatmulParams, target: Target) -> None:
    if signature.is_nvfp4:
        target.require("NVFP4", "scaled_mm on 4-bit operands")
    if signature.dtype in FP8_TYPES:
        target.require("FP8", "scaled_mm on 8-bit operands")
    if signature.quantized:
        target.require("FP8", "an output that is quantised in the epilogue")
    if mma := MMAS.get(family_of(forced, target)):
        target.require(mma, f"mma_macro={forced.mma_macro!r}")
    for name, value in forced.given().items():
        if value and name in NEEDS:
            target.require(NEEDS[name], f"{name}={value!r}")
