"""What a warm call runs on the host: a check that its inputs fit a program, and then the program's steps."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from matweld.codegen.launch import ALIGNMENT
from matweld.fusion.dtypes import DataType
from matweld.fusion.errors import InputError
from matweld.fusion.ir import Constant, Graph, Node
from matweld.runtime.steps import CheckStep, KernelStep, Step, TorchStep, ViewStep, allows_tf32
from matweld.runtime.tensors import is_plain
from matweld.runtime.torch_private import TensorGuards

Inputs = Sequence[Any]
Runner = Callable[[Inputs], list[torch.Tensor]]


def geometry(inputs: Inputs, static: tuple[int, ...]) -> tuple[Any, ...]:
    """All that a program depends on, as a key. That includes the values of the numbers at the positions `static`."""

    def of(x: Any) -> Any:
        if not isinstance(x, torch.Tensor):
            return type(x)
        return type(x), x.shape, x.stride(), x.dtype, x.device, x.data_ptr() % ALIGNMENT, is_plain(x), x.requires_grad

    try:
        return allows_tf32(), *map(of, inputs), *(inputs[i] for i in static if isinstance(inputs[i], Hashable))
    except RuntimeError as error:
        raise InputError(f"inputs must be dense tensors with storage of their own: {error}") from None


def recogniser(examples: Inputs, static: tuple[int, ...], follows_tf32: bool) -> Callable[[Inputs], bool]:
    """Passes inputs of the same `geometry` as these, faster than that key can be built. It keeps no tensor alive."""
    count, tf32 = len(examples), allows_tf32()
    positions = [position for position, x in enumerate(examples) if isinstance(x, torch.Tensor)]
    check = TensorGuards(*(examples[i] for i in positions), dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    misalignments = [(position, examples[position].data_ptr() % ALIGNMENT) for position in positions]
    numbers = [(i, type(x), x if i in static else None) for i, x in enumerate(examples) if i not in positions]

    def recognises(inputs: Inputs) -> bool:
        if len(inputs) != count or not check(*([inputs[i] for i in positions] if numbers else inputs)):
            return False
        for position, misalignment in misalignments:
            if inputs[position].data_ptr() % ALIGNMENT != misalignment:
                return False
        for position, kind, value in numbers:
            if type(inputs[position]) is not kind or (value is not None and inputs[position] != value):
                return False
        return not follows_tf32 or allows_tf32() == tf32

    return recognises


def runner(graph: Graph, steps: list[Step], device: torch.device) -> Runner:
    """Raises what running would raise, before any step has run."""
    constants: dict[Node, Any] = {}
    work: list[tuple[Step, set[Node]]] = []  # each step with the values that are not needed after it
    needed = {*graph.inputs, *graph.outputs}
    for step in reversed(steps):
        if isinstance(step, TorchStep) and isinstance(step.node, Constant) and step.node not in graph.outputs:
            constants[step.node] = step.node.value
            continue
        if isinstance(step, CheckStep) and device.type != "cpu":
            continue
        if isinstance(step, KernelStep):
            step.prepare(device)
        work.insert(0, (step, set(step.takes) - needed))
        needed.update(step.takes)
    scalars = [node for node in graph.inputs if node.is_scalar]

    def run(inputs: Inputs) -> list[torch.Tensor]:
        values = constants.copy()
        values.update(zip(graph.inputs, inputs, strict=False))
        for node in scalars:
            if type(values[node]) is not float or node.dtype is not DataType.Double:
                values[node] = _rounded(node, values[node])
        for step, dead in work:
            step.run(values, device)
            for node in dead:
                del values[node]
        return [values[node] for node in graph.outputs]

    return _lone_kernel(graph, [step for step, _ in work]) or run


def _lone_kernel(graph: Graph, steps: list[Step]) -> Runner | None:
    """The usual program needs no table of values: one kernel takes tensors that were passed, and gives the outputs."""
    views = {step.node: step.placement.base for step in steps if isinstance(step, ViewStep) and step.is_base}
    step = steps[0] if len(steps) == 1 + len(views) else None
    if not isinstance(step, KernelStep) or any(node.is_scalar for node in (*graph.inputs, *step.takes)):
        return None
    made, wanted = list(step.allocations), [views.get(node, node) for node in graph.outputs]
    if made != wanted:
        return None
    positions, allocate, launch = list(map([*graph.inputs, *made].index, step.arguments)), step.allocate, step.launch
    allocations = list(step.allocations.values())

    def run(inputs: Inputs) -> list[torch.Tensor]:
        outputs = [allocate(*allocation) for allocation in allocations]
        tensors = *inputs, *outputs
        launch([tensors[position] for position in positions], ())
        return outputs

    return run


def _rounded(node: Node, number: float) -> float:
    try:
        return node.dtype.rounded(number)
    except ValueError as error:
        raise InputError(f"the input {node.name} is out of range: {error}") from None
