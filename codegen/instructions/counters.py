"""Counters in global memory, through which the CTAs of a launch hand each other data."""

from matweld.codegen.instructions.sync import spin
from matweld.codegen.ir import Instruction, Operand

_COUNTER = Operand("counter", "char*")

take_ticket = Instruction(
    "take_ticket",
    "atom.add",
    "atom.relaxed.gpu.global.add.u32 $before, [$counter], 1;",
    (Operand("before", mode="out"), _COUNTER),
)
take_ticket_and_wrap = Instruction(
    "take_ticket_and_wrap",
    "atom.inc",
    "atom.relaxed.gpu.global.inc.u32 $before, [$counter], $last;",
    (*take_ticket.operands, Operand("last")),
)


def add(semantics: str = "release") -> Instruction:
    """With `release`, a thread that acquires the sum may read all that this one has seen."""
    ptx = f"red.{semantics}.gpu.global.add.u32 [$counter], $amount;"
    return Instruction(f"add_{semantics}", "red.add", ptx, (_COUNTER, Operand("amount")), facts=(semantics,))


def wait(watchdog: bool, semantics: str = "acquire") -> Instruction:
    """Spins until the counter has a value."""
    attempt = f"ld.{semantics}.gpu.global.u32 seen, [$counter]; setp.eq.u32 done, seen, $value;"
    ptx = spin(attempt, watchdog, " .reg .u32 seen;")
    return Instruction("wait_for_count", "counter.wait", ptx, (_COUNTER, Operand("value")), facts=(semantics,))
