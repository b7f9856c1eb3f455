"""Replaces the products of one graph, with the ops that they take in, by custom ops."""

from dataclasses import replace

import torch
from torch import fx

from matweld.frontends.aten.rewrites.norms import WHY_NORM_STAYS
from matweld.frontends.aten.subgraphs import subgraph_of
from matweld.frontends.inductor import nodes
from matweld.frontends.inductor.custom_op import Body, OpCall, Settings
from matweld.frontends.inductor.cut import Cutter
from matweld.frontends.inductor.groups import Group, Partition
from matweld.frontends.inductor.report import FusedCall, GraphReport, UnfusedOp
from matweld.frontends.inductor.row_passes import row_passes
from matweld.frontends.inductor.siblings import Siblings
from matweld.frontends.inductor.versions import hold_values
from matweld.frontends.inductor.writes import Writes
from matweld.fusion.caller import traced_line
from matweld.fusion.errors import MatweldError
from matweld.program import Compiler, Program
from matweld.request import chosen_target
from matweld.runtime.kernel import compile_ahead
from matweld.runtime.steps import CopyStep, GemmStep, allows_tf32
from matweld.runtime.torch_private import OperatorBase, stable_topological_sort
from matweld.scheduler.search.joining import predicted_microseconds
from matweld.tuning import tuned

Reasons = dict[fx.Node, str]  # for ops that stay out of a kernel
PASS_MICROSECONDS = 2  # of a further kernel, beside its traffic


class GraphRewriter:
    def __init__(self, report: GraphReport, simulate: bool, settings: Settings) -> None:
        self.report, self.simulates, self.settings = report, simulate, settings
        self.untuned = replace(settings, autotune=False)
        self.bodies: set[Body] = set()  # of the custom ops that were put into graphs
        self.pointwise: set[fx.Node] = set()  # of the graph in hand
        self.compilers: dict[tuple[Body, torch.device], Compiler] = {}

    def rewrite(self, graph: fx.Graph) -> None:
        ours = {self._take_subgraph(node) for node in list(graph.nodes) if subgraph_of(node)}
        if ours:
            stable_topological_sort(graph)
            graph.eliminate_dead_code()
        refusals = {node: self._refusal(node) for node in graph.nodes if nodes.product_name(node)}
        self.report.products += len(refusals)
        self.report.grouped += sum(bool(nodes.offsets(product)) for product in refusals)
        calls = self._calls(graph, refusals) if not all(refusals.values()) else []
        self.report.left += [_unfused(product, why) for product, why in refusals.items() if why]
        self.bodies.update(call.body for call in calls)
        for call in reversed(calls):  # so that each finds the ops that read its outputs in place
            call.replace()
        if calls:
            stable_topological_sort(graph)
            graph.eliminate_dead_code()
            calls += self._take_passes(graph)
        hold_values(graph)
        rest = (x for x in graph.nodes if isinstance(x.target, OperatorBase) and x not in refusals)
        ours |= {call.body.name for call in calls}
        self.report.others.update(nodes.name(x) for x in rest if not nodes.is_view(x) and nodes.name(x) not in ours)

    def _take_subgraph(self, node: fx.Node) -> str:
        """Replaces the call of a subgraph, which a rewrite has made for one program, and returns the new op's name."""
        call, held = OpCall([node, *node.users], self.settings), subgraph_of(node)
        assert held is not None
        self.report.products += held.products
        self.report.taken.append(
            FusedCall(call.body.name, (nodes.layer(node),), (held.label,), (), self._program(call))
        )
        self.bodies.add(call.body)
        call.replace()
        return call.body.name

    def _take_passes(self, graph: fx.Graph) -> list[OpCall]:
        """A pass is taken if all of it becomes generated kernels, on the device of the products."""
        calls = []
        for ops, feeders in list(row_passes(graph, self.pointwise)):
            call = OpCall(ops, self.untuned, feeders)
            if (call.device.type == "cuda" or self.simulates) and self._is_one_pass(call):
                self._note(call, ops[:1], ())
                self.bodies.add(call.body)
                calls.append(call)
        for call in sorted(calls, key=lambda call: call.ops[-1], reverse=True):
            call.replace()
        if calls:
            stable_topological_sort(graph)
            graph.eliminate_dead_code()
        return calls

    def _is_one_pass(self, call: OpCall) -> bool:
        try:
            program = self._program(call)
        except MatweldError:
            return False
        return not program._left and not any(isinstance(step, CopyStep) for step in program._steps)

    def _note(self, call: OpCall, named: list[fx.Node], left: tuple[UnfusedOp, ...]) -> None:
        """Reports the call under the layers of the `named` ops, and starts to compile its kernels."""
        layers, fused = tuple(map(nodes.layer, named)), tuple(map(nodes.name, call.computed))
        self.report.taken.append(FusedCall(call.body.name, layers, fused, left, program := self._program(call)))
        if call.device.type == "cuda":
            compile_ahead([*program.copy_kernels, *program.kernels])

    def _refusal(self, product: fx.Node) -> str | None:
        """Why a product is not even shown to the partitioner."""
        if product.target in nodes.SUMS:
            return "Inductor has turned it into a multiplication and a sum"
        if product.target not in nodes.PRODUCTS:
            return "no kernel computes a product of this kind"
        a = nodes.operands(product)[0]
        device, dtype = a.meta["val"].device, a.meta["val"].dtype
        if device.type == "cpu" and not self.simulates:
            return 'its tensors are on the CPU; options={"simulate": True} sends them to the simulator'
        if device.type not in ("cpu", "cuda"):
            return f"its tensors are on {device}"
        if nodes.shape(a)[-1] < 2 and not nodes.offsets(product):
            return "with K under 2 it sums nothing"  # as in rotary embeddings
        if dtype is torch.float32 and not allows_tf32():
            return 'its operands are float32, and TF32 is off; torch.set_float32_matmul_precision("high") allows it'
        return None

    def _calls(self, graph: fx.Graph, refusals: dict[fx.Node, str | None]) -> list[OpCall]:
        """A call for each group. The products that get none gain their reasons in `refusals`."""
        products = {product for product, why in refusals.items() if not why}
        partition = Partition(graph, products)
        self.pointwise = partition.pointwise
        homes = {op for group in partition.groups for op in group.ops}
        refusals.update({x: partition.reason(x) for x in products if x not in homes})
        after, joined = self._families(graph, partition, refusals, {})
        if slow := {op: why for _, call in joined for op, why in self._too_slow(call).items()}:
            after, joined = self._families(graph, partition, refusals, slow)
        calls = []
        writes = Writes(graph, [call for _, call in joined], partition.pointwise)
        for (family, _), call in zip(joined, writes.taken(self.untuned, self._flaws), strict=True):
            if self.settings.autotune:  # it lowered untuned, so an error now is the tuning file's, for the user to see
                call = call.under(self.settings)
            left = tuple(_unfused(x, why) for own in family for x, why in after[own].items() if x not in call.ops)
            self._note(call, call.products, (*left, *_norms_before(call)))
            calls.append(call)
        return calls

    def _families(
        self, graph: fx.Graph, partition: Partition, refusals: dict[fx.Node, str | None], slow: Reasons
    ) -> tuple[dict[OpCall, Reasons], list[tuple[list[OpCall], OpCall]]]:
        """Each group's call with the ops that it leaves, and the calls that siblings become, with no `slow` op."""
        cutter, after = Cutter(partition, slow), dict[OpCall, Reasons]()
        for group in partition.groups:
            call, refused = self._confirmed(group, cutter)
            if call is None:
                refusals.update(dict.fromkeys(group.products, refused[group.products[0]]))
                continue
            cutter.made.update(call.ops)
            reasons = dict.fromkeys(cutter.gathers, "it gathers rows that other CTAs compute")
            reasons |= dict.fromkeys(group.ops, "that would add to the traffic to memory") | refused | slow
            readers = dict.fromkeys(x for output in call.outputs for x in nodes.readers(output) if x not in call.ops)
            after[call] = {x: reasons.get(x) or partition.reason(x) for x in readers if cutter.is_inductors(x, group)}
        return after, list(Siblings(graph, list(after)).joined(self._joined))

    def _joined(self, family: list[OpCall], joins: list[fx.Node]) -> OpCall | None:
        """One call for these, if it saves a launch and the cost model agrees, or if it stores the `joins` in place."""
        ops = sorted([*(op for call in family for op in call.ops), *joins])
        one = OpCall(ops, self.untuned, [op for call in family for op in call.computed])
        if self._flaws(one):
            return self._joined(family, []) if joins else None
        apart, together = [x for call in family for x in self._program(call)._gemms], self._program(one)._gemms
        return one if joins or (len(together) < len(apart) and _time(together) <= _time(apart)) else None

    def _confirmed(self, group: Group, cutter: Cutter) -> tuple[OpCall | None, Reasons]:
        """The call for the group's best cut, and the ops that its lowering refused.

        The partitioner sees neither strides nor the cut, so lowering may still object to some ops. The cut is then
        made without them, and as a last resort it has the products alone.
        """
        ops = cutter.followers(group, ())
        feeders = cutter.feeders(ops, group)
        refused = self._flaws(call := OpCall(ops, self.untuned, feeders))
        if unfused_gathers := cutter.gathers.intersection(refused):
            refused = self._flaws(call := OpCall(ops, self.untuned, feeders - unfused_gathers))
        if not refused:
            return call, {}
        ops = cutter.followers(group, refused.keys() - group.products)
        if not (flaws := self._flaws(call := OpCall(ops, self.untuned))):
            return call, refused
        refused = dict.fromkeys(ops, next(iter(flaws.values()))) | refused
        if not (flaws := self._flaws(call := OpCall(group.products, self.untuned))):
            return call, refused
        return None, dict.fromkeys(group.products, next(iter(flaws.values())))

    def _too_slow(self, call: OpCall) -> Reasons:
        """The call's ops on heads, if the tiles that they need cost the GEMM more than a pass of their own would."""
        gemms = self._program(call)._gemms
        signatures = (gemm.kernel._schedule.problem.signature for gemm in gemms)
        if not any(part.epilogue.head for own in signatures for part in own.parts or [own]):
            return {}
        bare, target = OpCall(call.products, self.untuned), gemms[0].kernel._schedule.plan.target
        traffic = sum(map(nodes.nbytes, (*bare.outputs, *call.outputs)))
        in_a_pass = PASS_MICROSECONDS + traffic / (1000 * target.dram_gb_per_s)
        if self._flaws(bare) or _time(gemms) <= _time(self._program(bare)._gemms) + in_a_pass:
            return {}
        on_heads = (op for op in call.ops if op not in self.pointwise and op not in call.products)
        return dict.fromkeys(on_heads, "its tiles would slow the GEMM by more than a pass takes")

    def _flaws(self, call: OpCall) -> Reasons:
        """The ops that keep the call's program from being all generated code, each with its reason."""
        try:
            program = self._program(call)
        except MatweldError as error:
            return dict.fromkeys(call.products, str(error))
        flaws = {call.originals.get(step.node.origin, call.products[0]): step.reason for step in program._left[::-1]}
        of_products = {x for product in call.products for x in nodes.sources(product)}
        inputs = dict(zip(program._graph.inputs, call.inputs, strict=True))
        for step in program._steps:
            if isinstance(step, CopyStep) and (given := inputs.get(step.source.base)) and given not in of_products:
                readers = (op for op in call.computed if given in nodes.sources(op))
                flaws |= dict.fromkeys(readers, f"another of its inputs would need a copy: {step.reason}")
        return flaws

    def _program(self, call: OpCall) -> Program:
        """The call's program at the example sizes."""
        inputs, device = list(map(nodes.example, call.inputs)), call.device
        if (key := (call.body, device)) not in self.compilers:
            self.compilers[key] = call.body.compiler(chosen_target(None, device), lambda _, gemm: tuned(device, gemm))
        return self.compilers[key].program(inputs)


def _time(steps: list[GemmStep]) -> float:
    return sum(predicted_microseconds(step.kernel._schedule) for step in steps)


def _norms_before(call: OpCall) -> list[UnfusedOp]:
    products = (x for x in call.products if WHY_NORM_STAYS in x.meta)
    return [replace(_unfused(x, x.meta[WHY_NORM_STAYS]), op="norm") for x in products]


def _unfused(op: fx.Node, reason: str) -> UnfusedOp:
    name = nodes.product_name(op) or nodes.name(op)
    return UnfusedOp(name, nodes.layer(op), traced_line(op.meta.get("stack_trace")), reason)
