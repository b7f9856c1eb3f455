"""Some ops of a graph as a module of their own, and that module as a `torch.library` op that runs a `Program`."""

import functools
import hashlib
import operator
import weakref
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from matweld.codegen.target import Target
from matweld.frontends.aten.builder import memory_order
from matweld.frontends.aten.convert import to_graph
from matweld.frontends.aten.graphs import relax_views
from matweld.frontends.aten.grouped_checks import grouped_mm
from matweld.frontends.aten.queries import is_tensor
from matweld.frontends.aten.rules.scaled import put_stand_in
from matweld.frontends.aten.subgraphs import subgraph_of
from matweld.frontends.inductor import nodes, rounding
from matweld.fusion import ir
from matweld.fusion.errors import InputError
from matweld.lowering.tuned import Tunable
from matweld.program import Compiler, Program
from matweld.request import Request
from matweld.runtime.steps import Tuned
from matweld.runtime.torch_private import OpOverload, len_torch_dispatch_stack, profiler_enabled
from matweld.scheduler.params import MatmulParams
from matweld.tuning import stored

aten = torch.ops.aten
NAMED_OPS = 4  # how many ops are named in a custom op's name

_LIBRARY = torch.library.Library("matweld", "FRAGMENT")
_COMPILERS: weakref.WeakValueDictionary[str, Compiler] = weakref.WeakValueDictionary()  # by the op's name


@dataclass(frozen=True)
class Settings:
    """The backend's options that reach a program."""

    autotune: bool = False
    dependent_launch: bool = True


@dataclass(frozen=True)
class Body:
    """What a custom op computes. Alike layers have equal bodies, and so share one op with its programs.

    Inductor's cache knows an op only by its name, so the name holds a digest of all that the op does.
    """

    name: str
    schema: str
    settings: Settings
    module: fx.GraphModule = field(compare=False)
    orders: tuple[tuple[int, ...], ...] = field(compare=False)  # of each output's axes in memory
    sizes: tuple[int, ...] = field(compare=False)  # the positions of the inputs that are no tensors
    rounded: tuple[int, ...] = field(compare=False)  # the positions of the outputs that lead to a discontinuity

    def compiler(self, arch: Target | None, tuner: Callable[[torch.device, Tunable], Tuned | None]) -> Compiler:
        def usual_winner(device: torch.device, gemm: Tunable) -> Tuned | None:
            """One entry of the tuning file serves with and without dependent launch."""
            return tuner(device, gemm.under(MatmulParams()))

        params = None if self.settings.dependent_launch else MatmulParams(dependent_launch=False)
        holds_subgraph = any(map(subgraph_of, self.module.graph.nodes))  # whose pointwise ops Inductor cannot have
        request = Request(
            arch, params, tuner=usual_winner if self.settings.autotune else None, is_training=holds_subgraph
        )
        return Compiler(self._graph, request, self.sizes)

    def op_compiler(self) -> Compiler:
        """The compiler that the op runs. It lives, with its programs, for as long as a compiled graph holds it.

        It reads the tuning file and times nothing, since a CUDA graph may be recording.
        """
        return _COMPILERS.get(self.name) or _COMPILERS.setdefault(self.name, self.compiler(None, stored))

    def _graph(self, inputs: Sequence[Any]) -> ir.Graph:
        return to_graph(self.module, inputs, self.sizes, self.orders, self.rounded)

    def fake(self, *inputs: Any) -> Any:
        results = zip(self.module(*inputs), self.orders, strict=True)
        empty = [torch.empty_permuted(x.shape, order, dtype=x.dtype, device=x.device) for x, order in results]
        return empty[0] if len(empty) == 1 else tuple(empty) or None


@functools.cache
def custom_op(body: Body) -> Any:
    """Registers the op without `torch.library.custom_op`, whose checks would cost each call more than its launch."""
    count = len(body.orders)  # a program also returns the inputs that it writes

    def results(program: Program, inputs: Sequence[Any]) -> Any:
        outputs = program._run(inputs)
        return outputs[0] if count == 1 else tuple(outputs[:count]) or None

    def run(*inputs: Any) -> Any:
        return results(body.op_compiler().program(inputs), inputs)

    def direct(*inputs: Any) -> Any:
        if profiler_enabled() or len_torch_dispatch_stack():
            return op(*inputs)
        try:
            program = body.op_compiler().program(inputs)
        except InputError:  # a gradient may be a lazy zero or negation, which the dispatcher writes out
            return op(*inputs)
        return results(program, inputs)

    _LIBRARY.define(body.name + body.schema, tags=[torch.Tag.needs_fixed_stride_order])
    _LIBRARY.impl(body.name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"matweld::{body.name}", body.fake, lib=_LIBRARY)
    op = getattr(torch.ops.matweld, body.name).default
    op.direct = direct
    return op


def call_directly(generate: Callable[[Any, Any], None], wrapper: Any, call: Any) -> None:
    """Has Inductor's code skip the dispatcher, which takes a fifth of an op's host time."""
    if isinstance(op := call.op_overload, OpOverload) and op.namespace == "matweld" and "direct" in vars(op):
        call.python_kernel_name = f"torch.ops.{op}.direct"
    generate(wrapper, call)


class OpCall:
    """One call of a custom op. `ops` has products and what follows them, and `feeders` what is computed for those.

    Views are copied in and stay in the graph too, so no output shares memory with another or with an input.
    """

    def __init__(self, ops: list[fx.Node], settings: Settings, feeders: Collection[fx.Node] = ()) -> None:
        self.ops, self._inside = ops, {*ops, *feeders}
        self.products = [op for op in ops if op.target in nodes.PRODUCTS]
        self.outputs = [op for op in ops if not self._inside.issuperset(nodes.readers(op))] or ops[-1:]
        self.device: torch.device = self.outputs[0].meta["val"].device
        self.inputs: list[fx.Node] = []
        self._graph, self._copies = fx.Graph(), dict[fx.Node, fx.Node]()
        for op in ops:
            self._copy(op)
        self._graph.output([self._copies[op] for op in self.outputs])
        relax_views(self._graph)
        self.computed = [op for op in self._copies if op in self._inside]
        self.originals = {self._copies[op].name: op for op in self.computed}  # by their names in the body
        self.body = self._body(settings)

    def under(self, settings: Settings) -> "OpCall":
        return OpCall(self.ops, settings, self.computed)

    def _copy(self, node: fx.Node, is_operand: bool = False) -> fx.Node:
        if node not in self._copies:
            if node in self._inside or nodes.is_view(node) or (nodes.is_fill(node) and not is_operand):
                operands = nodes.operands(node) if node.target in nodes.PRODUCTS else ()
                passes_on = is_operand and nodes.is_view(node)
                args, kwargs = fx.map_arg((node.args, node.kwargs), lambda x: self._copy(x, passes_on or x in operands))
                self._copies[node] = self._graph.call_function(node.target, args, kwargs)  # type: ignore[arg-type]
                put_stand_in(self._copies[node])
                if node.target is aten._grouped_mm.default and (offsets := nodes.offsets(node)):
                    copy = self._copies[node]  # its operands may come from other kernels, which do not pad them
                    copy.target, copy.args, copy.kwargs = grouped_mm, (*args[:2], self._copies[offsets]), {}
            else:
                last = [*self._graph.find_nodes(op="placeholder")][-1:]
                with self._graph.inserting_after(last[0]) if last else self._graph.inserting_before():
                    self._copies[node] = self._graph.placeholder(f"x{len(self.inputs)}")
                self._copies[node].meta |= {"val": None, "device": getattr(node.meta.get("val"), "device", None)}
                self.inputs.append(node)
        return self._copies[node]

    def _body(self, settings: Settings) -> Body:
        module = fx.GraphModule({}, self._graph)
        orders = tuple(memory_order(nodes.example(output)) for output in self.outputs)
        sizes = tuple(position for position, x in enumerate(self.inputs) if not is_tensor(x))
        rounded = tuple(position for position, output in enumerate(self.outputs) if rounding.is_marked(output))
        formals = (f"{'SymInt' if position in sizes else 'Tensor'} x{position}" for position in range(len(self.inputs)))
        results = "Tensor" if len(orders) == 1 else f"({', '.join(['Tensor'] * len(orders))})"
        schema = f"({', '.join(formals)}) -> {results}"
        # Weights of other sizes get another op, since an op knows only its latest few programs at a glance.
        weights = [str(nodes.operands(product)[1].meta["val"].shape) for product in self.products]
        digest = hashlib.sha256(repr((module.code, schema, orders, weights, rounded, settings)).encode()).hexdigest()
        names = [*dict.fromkeys(nodes.name(op).strip("_") for op in self.ops if op.target is not operator.getitem)][
            :NAMED_OPS
        ]
        return Body("_".join([*names, digest[:12]]), schema, settings, module, orders, sizes, rounded)

    def replace(self) -> None:
        """Puts the op into the graph, as early as it can run. That may be after a reader, until the graph is sorted."""
        graph = self.ops[0].graph
        anchor = max([*self.products, *self.inputs])
        with graph.inserting_before(anchor.next):
            call = graph.call_function(custom_op(self.body), tuple(self.inputs))
            results = [call]
            if len(self.outputs) > 1:
                call.meta["val"] = tuple(output.meta["val"] for output in self.outputs)
                results = [graph.call_function(operator.getitem, (call, i)) for i in range(len(self.outputs))]
        for output, result in zip(self.outputs, results, strict=True):
            self._stand_in(result, output)

    def _stand_in(self, result: fx.Node, output: fx.Node) -> None:
        result.meta.update(output.meta)
        result.meta.pop("eager_input_vals", None)
        rounding.unmark(result)
        output.replace_all_uses_with(result)
