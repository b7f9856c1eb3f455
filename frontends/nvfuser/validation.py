"""nvFuser's `validate`: executes a definition, and judges its outputs."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from matweld.accuracy import WrongResult, compare_with_graph, judge_by_reference
from matweld.fusion.errors import InputError, counted

if TYPE_CHECKING:
    from matweld.frontends.nvfuser.definition import FusionDefinition


def validated(
    fd: "FusionDefinition", given: Sequence[Any], references: Sequence[torch.Tensor] | None, keywords: Mapping[str, Any]
) -> list[torch.Tensor]:
    inputs = list(fd._inputs(given))
    returned = [index for index in range(len(fd._graph.outputs)) if index not in fd._overwritten]
    is_list = isinstance(references, list | tuple) and all(isinstance(x, torch.Tensor) for x in references)
    if references is not None and (not is_list or len(references) != len(returned)):
        raise InputError(f"reference_outputs must be a list of {counted(len(returned), 'tensor')}, one for each output")
    for position in fd._overwritten.values():
        inputs[position] = inputs[position].clone()
    outputs, program = fd.execute(given, **keywords), fd._last
    assert program is not None
    with torch.no_grad():
        every = program(*inputs) if fd._overwritten else outputs  # with the values that overwrote inputs
        verdicts = compare_with_graph(fd._graph_for(inputs), inputs, every, program._tf32)
    for index, verdict in enumerate(verdicts):
        if references is None and not verdict.ok:
            raise WrongResult(f"output {index} {verdict}")
    for number, (index, output, reference) in enumerate(zip(returned, outputs, references or (), strict=False)):
        if output.shape != reference.shape:
            raise WrongResult(
                f"output {number} has shape {list(output.shape)}, and its reference {list(reference.shape)}"
            )
        if not (verdict := judge_by_reference(output, reference.detach(), verdicts[index])).ok:
            raise WrongResult(
                f"output {number} differs from its reference by {verdict.error:.2e}, and the bound is"
                f" {verdict.bound:.2e}. Against the fusion's own ops in float64, it {verdicts[index]}"
            )
    return outputs
