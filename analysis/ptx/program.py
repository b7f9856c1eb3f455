"""A kernel that is ready to run: a step for each instruction, and what is known of it beforehand."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from matweld.analysis.ptx import dependences
from matweld.analysis.ptx.flow import Flow
from matweld.analysis.ptx.linking import Instruction, link
from matweld.analysis.ptx.operands import Register, Unsupported, Variable, bits_of, named_in
from matweld.analysis.ptx.places import Places, SourceLine
from matweld.analysis.ptx.semantics.decoding import Decoding, Run, decode
from matweld.analysis.ptx.syntax import Function, Module


@dataclass(slots=True)
class Step:
    run: Run
    guard: Register | None
    is_negated: bool
    is_pure: bool  # it only computes registers from registers
    work: int


class Program:
    def __init__(self, module: Module, function: Function, places: Places, is_strict: bool = False) -> None:
        """`is_strict` holds the kernel to the rules of generated kernels."""
        self.module, self.function, self.places, self.is_strict = module, function, places, is_strict
        self.linked = link(module, function)
        self.flow = Flow(self.linked.instructions)
        self.code = self.flow.code
        self._origins = dependences.origins(self.code)
        self.polling = dependences.polling(self.flow)
        self.deciding, self.used = dependences.deciding(self.code), {x for each in self.code for x in each.sources}
        self.smallest_access = min([4, *map(_smallest_access, self.code)])
        # A strong write passes knowledge on to a strong read, in a kernel that has anything to order them by.
        self.has_fences = any(
            x.opcode == "membar"
            or (x.opcode == "fence" and not x.has("proxy", "mbarrier_init"))
            or (x.opcode in ("ld", "st", "atom", "red") and x.has("acquire", "release", "acq_rel"))
            for x in self.code
        )
        self.steps = [self._step(position, instruction) for position, instruction in enumerate(self.code)]
        self.place = functools.cache(self._place)

    def _place(self, position: int) -> SourceLine:
        return self.places.of(self.code[position], outermost=self.is_strict)

    def origin(self, operand: Any) -> Variable | None:
        """Returns the shared variable that an address points into, if it can only be one."""
        variables = {variable for name in named_in(operand) for variable in self._origins.get(name, ())}
        variables = {variable for variable in variables if variable.space == "shared"}
        return variables.pop() if len(variables) == 1 else None

    def params_behind(self, instruction: Instruction) -> set[Variable]:
        """Returns the parameters that an instruction's address may have been computed from."""
        return {variable for name in named_in(instruction.address) for variable in self._origins.get(name, ())}

    def _step(self, position: int, instruction: Instruction) -> Step:
        decoding = Decoding(self, position, instruction)
        try:
            run = decode(decoding)
        except Unsupported as error:
            run, decoding.is_pure = functools.partial(_not_modelled, str(error)), False
        guard = next(named_in(instruction.guard), None)
        return Step(run, guard, guard is not instruction.guard, decoding.is_pure, decoding.work)

    def needed_for_counts(self, watched: Iterable[int]) -> tuple[list[bool], list[bool]]:
        return dependences.needed_for_counts(self.code, [step.is_pure for step in self.steps], watched)


def _not_modelled(reason: str, cluster: Any, threads: Any) -> None:
    cluster.launch.note(cluster.position, reason)
    cluster.taints.skip([cluster.position], threads, cluster.unknown)


def _smallest_access(instruction: Instruction) -> int:
    if instruction.opcode in ("ldmatrix", "stmatrix"):
        return 2 if instruction.has("trans") else 4
    may_be_shared = instruction.opcode in ("ld", "st", "atom", "red", "wmma") and instruction.spaces in ([], ["shared"])
    is_access = may_be_shared and instruction.types and instruction.address
    return max(1, bits_of(instruction.types[-1]) // 8) if is_access else 4
