"""Moves, and conversions of addresses."""

from typing import Any

import numpy as np

from matweld.analysis.ptx.memory import LOCAL_WINDOW, SHARED_WINDOW, narrowed, widened
from matweld.analysis.ptx.operands import Register, bits_of
from matweld.analysis.ptx.semantics.decoding import Decoding, Run, means
from matweld.analysis.ptx.values import STORAGE
from matweld.analysis.simulator.shared import RANK_SHIFT
from matweld.analysis.simulator.tensors import window_of

_CLOCKS = {"%clock", "%clock64", "%globaltimer", "%globaltimer_lo"}


@means("mov")
def _move(x: Decoding) -> Run:
    (kind,), (to, source) = x.types, x.operands
    if isinstance(source, list):
        part, whole = bits_of(kind) // len(source), STORAGE[bits_of(kind)]
        kinds = [f"b{part}"] * len(source)
        return x.pure(lambda *parts: sum(whole(a) << part * i for i, a in enumerate(parts)), *kinds, operands=source)
    if isinstance(to, list):
        part = bits_of(kind) // len(to)
        return x.pure(lambda a: tuple(a >> part * i for i in range(len(to))), f"b{bits_of(kind)}")
    if isinstance(source, Register) and source.name in _CLOCKS:
        (result,), x.is_pure = x.results(), True
        return lambda cluster, threads: cluster.registers.write(result, threads, np.uint64(cluster.launch.work))
    if bits_of(kind) == 32 and (source in x.program.linked.params or getattr(source, "space", "") == "const"):
        return x.pure(narrowed, "u64")
    return x.pure(lambda a: a, kind)


def _window(x: Decoding) -> int:
    (space,) = x.instruction.spaces
    return {"shared": SHARED_WINDOW, "local": LOCAL_WINDOW}.get(space, 0)


@means("cvta", modifiers=r"to global const local param(::\w+)? shared(::\w+)?")
def _convert_address(x: Decoding) -> Run:
    if x.instruction.spaces[0] in ("const", "param"):
        return x.pure(widened, "u64")
    window = np.uint64(_window(x))
    return x.pure((lambda a: a - window) if x.has("to") else lambda a: a + window, "u64")


@means("isspacep", modifiers=r"global local shared(::\w+)?")
def _is_in_space(x: Decoding) -> Run:
    number = window_of(_window(x))
    return x.pure(lambda a: window_of(a) == number if number else window_of(a) > window_of(LOCAL_WINDOW), "u64")


@means("mapa", modifiers="shared::cluster")
def _in_other_cta(x: Decoding) -> Run:
    def function(address: Any, rank: Any) -> Any:
        return address & ~address.dtype.type(255 << RANK_SHIFT) | rank << RANK_SHIFT

    return x.pure(function, x.types[0], "u32")


@means("getctarank", modifiers="shared::cluster")
def _rank_of(x: Decoding) -> Run:
    return x.pure(lambda address: address >> RANK_SHIFT & 255, *x.types)
