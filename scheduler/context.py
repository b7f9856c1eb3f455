"""What every part of a GEMM kernel needs: the builder, the plan, the arguments and who the running thread is."""

import copy
from typing import TYPE_CHECKING

from matweld.codegen.builder import Builder
from matweld.codegen.expr import BLOCK, THREAD, Expr, Var, lift, named
from matweld.codegen.instructions import counters, sync
from matweld.codegen.launch import ScalarParam, SizeParam
from matweld.codegen.primitives import uniform
from matweld.scheduler.arguments import Argument
from matweld.scheduler.joined import JoinedSignature, prefix_of
from matweld.scheduler.marks import Marks, TimedMarks

if TYPE_CHECKING:
    from matweld.scheduler.plan.kernel import Plan

ALWAYS = lift(True)
WARPGROUP = 128  # threads
PRODUCER_WARPS = 4
# The named barriers after the CTA's own: two for ping-pong's turns, then the epilogue's, then stream-K's.
FIRST_TURN_BARRIER, FIRST_EPILOGUE_BARRIER, FIRST_FIXUP_BARRIER = 1, 3, 8


class Context:
    """A launch of several GEMMs has a context for each of its `parts`. Any other is its own only part."""

    consumer_warp: Expr  # counts the warps that run the epilogue from 0; it is set where their role begins

    def __init__(self, plan: "Plan", watchdog: bool, timed: bool = False) -> None:
        self.plan, signature = plan, plan.signature
        self.code = code = Builder(plan.target)
        self.positions = {argument: position for position, argument in enumerate(signature.arguments)}
        self.buffers = plan.buffers()
        self.wait, self.wait_for_cluster = sync.barrier_wait(watchdog), sync.barrier_wait(watchdog, for_cluster=True)
        self.wait_for_count = counters.wait(watchdog)
        numbers = signature.having("scalar")  # they follow all tensors, of which a timeline's records are the last
        self.scalars = [code.param(ScalarParam(Var(x.name, "float"), self.positions[x] + timed)).var for x in numbers]
        self.marks = TimedMarks(code, len(self.positions) - len(numbers)) if timed else Marks()
        self.shared = {buffer.name: code.shared(buffer) for buffer in self.buffers}
        self.warp = code.let("warp", uniform(THREAD // 32), "the shuffle tells ptxas that all lanes agree")
        self.lane = code.let("lane", THREAD % 32)
        rank = code.let("rank", BLOCK % plan.cluster, "in the cluster")
        self.rank = code.let("tile_rank", rank % plan.multicast_ctas, "among the CTAs that share their loads")
        self.k_rank = code.let("k_rank", rank // plan.multicast_ctas, "which split of K this CTA takes")
        self.parts = [self._part(number, part) for number, part in enumerate(plan.parts)] or [self]

    def _part(self, number: int, plan: "Plan") -> "Context":
        signature, prefix, part = self.plan.signature, prefix_of(number), copy.copy(self)
        assert isinstance(signature, JoinedSignature)
        part.plan, part.code, part.parts = plan, self.code.prefixed(prefix, signature.common), [part]
        part.positions = dict(zip(plan.signature.arguments, signature.positions[number], strict=True))
        first_scalar = len(signature.arguments) - len(self.scalars)
        part.scalars = [self.scalars[part.positions[x] - first_scalar] for x in plan.signature.having("scalar")]
        part.shared = {name.removeprefix(prefix): address for name, address in self.shared.items()}
        warp = self.warp - (PRODUCER_WARPS if plan.warp_specialized else 0)
        for name, (offset, gap) in self.plan.overlay(plan).items():
            remark = f"{gap} bytes of other slabs lie between two warps' own" if gap else ""
            part.shared[name] = self.code.let(prefix + name, self.shared["staging"] + offset + warp * gap, remark)
        return part

    def size(self, name: str, argument: Argument, axis: int) -> Var:
        return self.code.param(SizeParam(Var(name), self.positions[argument], axis)).var

    def stage(self, part: str, stage: Expr) -> Expr:
        """The address of the part `a`, `b` or `scale` of a pipeline stage."""
        plan, name = self.plan, f"{part}_stages"
        stride = {"a": plan.a_stride, "b": plan.b_stride, "scale": plan.scale_stride}[part]
        return self.shared[name] + stage * named(f"{part.upper()}_BYTES", stride, f"of one stage in {name}")


class KernelPart:
    """A part of a GEMM kernel, which writes its code with `code`."""

    def __init__(self, context: Context) -> None:
        self.context, self.code, self.plan, self.marks = context, context.code, context.plan, context.marks
