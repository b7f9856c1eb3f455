"""Atomics on counters in global memory, and the waits for them. Each lets other warps and clusters go first."""

from typing import Any

from matweld.analysis.simulator.faults import Fault
from matweld.analysis.simulator.registers import RegisterSpan
from matweld.analysis.simulator.scratch import ScratchMemory, known_to, merged
from matweld.analysis.simulator.semantics.handlers import handles
from matweld.analysis.simulator.semantics.memory import tensor_at
from matweld.analysis.simulator.state import Wait, Warp


def _counter(warp: Warp, address: Any) -> tuple[ScratchMemory, int]:
    memory, offsets = tensor_at(warp, warp.each(warp.same(address)))
    if not isinstance(memory, ScratchMemory) or not memory.is_cleared:
        raise Fault("bounds", "is out of bounds: it takes a word that is not among the launch's counters")
    return memory, int(memory.indices(offsets, 4, 4)[0, 0])


def _add(warp: Warp, address: Any, amount: int, releases: bool, last: int = 2**32 - 1) -> int:
    warp.require_one_thread()
    memory, offset = _counter(warp, address)
    memory.admit(warp, warp.each(offset), 4, write=True, is_atomic=True)
    if releases:
        memory.released[offset] = merged(memory.released[offset], known_to(warp))
    before = int(memory.words[offset // 4])
    memory.words[offset // 4] = 0 if before >= last else (before + amount) % 2**32
    return before


@handles("atom.add")
def _take_ticket(warp: Warp, before: RegisterSpan, address: Any) -> Wait:
    before.file.assign(before.indices, _add(warp, address, 1, releases=False), warp.mask)
    return Wait()


@handles("atom.inc")
def _take_ticket_and_wrap(warp: Warp, before: RegisterSpan, address: Any, last: Any) -> Wait:
    before.file.assign(before.indices, _add(warp, address, 1, False, warp.same(last)), warp.mask)
    return Wait()


@handles("red.add")
def _reduce(warp: Warp, semantics: str, address: Any, amount: int) -> Wait:
    _add(warp, address, warp.same(amount), semantics == "release")
    return Wait()


@handles("counter.wait")
def _wait(warp: Warp, semantics: str, address: Any, value: int) -> Wait:
    (memory, offset), wanted, cluster = _counter(warp, address), warp.same(value), warp.cta.cluster

    def is_over() -> bool:
        if memory.words[offset // 4] != wanted:
            return False
        memory.admit(warp, warp.each(offset), 4, write=False, is_atomic=True)
        if semantics == "acquire":
            cluster.acquired[event := cluster.history.event()] = memory.released[offset]
            warp.knowledge.learn(warp.active, 1 << event)
        return True

    def cause() -> Any:
        text = f"{wanted:#x} in {memory.name}[{offset // 4}], which holds {memory.words[offset // 4]:#x}"
        return text, tuple(filter(None, [memory.last_write(offset)]))

    return Wait(is_over, cause)
