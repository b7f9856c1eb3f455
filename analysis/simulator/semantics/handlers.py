"""The meaning of each family of instructions, by the family's name."""

from collections.abc import Callable

from matweld.analysis.simulator.state import Wait
from matweld.codegen.ir import Instruction

Handler = Callable[..., Wait | None]
HANDLERS: dict[str, Handler] = {}


def handles(family: str) -> Callable[[Handler], Handler]:
    """The handler takes the warp, the instruction's facts and its operands. With a `Wait`, other warps get a turn."""

    def register(handler: Handler) -> Handler:
        if family in HANDLERS:
            raise ValueError(f"the family {family!r} has a meaning already, in {HANDLERS[family].__module__}")
        HANDLERS[family] = handler
        return handler

    return register


def handler_of(instruction: Instruction) -> Handler:
    if instruction.family not in HANDLERS:
        raise NotImplementedError(
            f"the simulator has no meaning for {instruction.name}; write a function with"
            f' @handles("{instruction.family}") in analysis/simulator/semantics/'
        )
    return HANDLERS[instruction.family]
