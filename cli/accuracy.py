"""The accuracy rule, applied to a command's fusion."""

from collections.abc import Sequence
from typing import Any

import torch

from matweld.accuracy import Accuracy, WrongResult, compare_with_graph, floor, judge, same_draws
from matweld.frontends.nvfuser.definition import FusionDefinition
from matweld.program import Program
from matweld.runtime.steps import allows_tf32
from matweld.runtime.writes import with_spares

__all__ = ["Accuracy", "WrongResult", "checked", "checked_error", "compare", "floor", "judge"]


def checked(fd: FusionDefinition, inputs: Sequence[Any], program: Program) -> tuple[list[torch.Tensor], list[Accuracy]]:
    """Runs the program, and returns its outputs and their accuracy."""
    with same_draws(inputs):
        outputs = program(*with_spares(program._graph, inputs))
    return outputs, compare(fd, inputs, outputs)


def checked_error(fd: FusionDefinition, inputs: Sequence[Any], program: Program) -> float:
    """Returns the error of the worst output, or raises if one breaks the accuracy rule."""
    _, checks = checked(fd, inputs, program)
    for index, check in enumerate(checks):
        if not check.ok:
            raise WrongResult(f"output {index} {check}")
    return max(check.error for check in checks)


def compare(fd: FusionDefinition, inputs: Sequence[Any], outputs: Sequence[torch.Tensor]) -> list[Accuracy]:
    inputs = fd._inputs(inputs)
    return compare_with_graph(fd._graph_for(inputs), inputs, outputs, allows_tf32())
