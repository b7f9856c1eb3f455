"""Sets of threads, and the registers of all threads of a cluster.

A register holds an array with an element for each thread, or one scalar if all threads agree. Beside it stands its
*taint*, in the same form. That is 0 for a known value, and otherwise a code for the instruction that could not tell the
value. A result has the largest taint of its operands, and the codes from UNWRITTEN up stand for reads of shared memory
that nothing had written.
"""

import functools
from collections.abc import Iterable
from typing import Any

import numpy as np

from matweld.analysis.banks.rules import Flags, Integers
from matweld.analysis.ptx.operands import Register

UNWRITTEN = 1 << 24
Taint = Any  # an int, or an array of them
STORAGE: dict[int, Any] = {1: np.bool_, 8: np.uint8, 16: np.uint16, 32: np.uint32, 64: np.uint64}
_ZEROS = {bits: kind(0) for bits, kind in STORAGE.items()}


class Threads:
    """An immutable set of a cluster's threads. Equal sets are usually one object, which keeps what is derived."""

    def __init__(self, flags: Flags) -> None:
        self.flags, self.count = flags, int(np.count_nonzero(flags))
        self.is_all, self._rounded = self.count == len(flags), dict[int, Threads]()

    @staticmethod
    def of(flags: Flags) -> "Threads":
        return _interned(flags.tobytes())

    @functools.cached_property
    def index(self) -> Integers:
        return np.flatnonzero(self.flags)

    @functools.cached_property
    def first(self) -> int:
        return int(self.flags.argmax())

    @functools.cached_property
    def warps(self) -> "Threads":
        return self.rounded(32)

    def rounded(self, size: int) -> "Threads":
        """Returns every thread of the groups of `size` threads that have one here."""
        if size not in self._rounded:
            self._rounded[size] = Threads.of(self.flags.reshape(-1, size).any(1).repeat(size))
        return self._rounded[size]

    def __or__(self, other: "Threads") -> "Threads":
        return Threads.of(self.flags | other.flags)

    def __sub__(self, other: "Threads") -> "Threads":
        return Threads.of(self.flags & ~other.flags)

    def where(self, condition: Any) -> "Threads":
        """`condition` has a value for every thread of the cluster, or one for all."""
        return self if not condition.ndim and condition else Threads.of(self.flags & condition)

    def chosen(self, condition: Flags) -> "Threads":
        """`condition` has a value for each of these threads."""
        return Threads.of(self.spread(condition))

    def pick(self, value: Any) -> Any:
        """Returns these threads' elements of a register's value or taint."""
        if not isinstance(value, np.ndarray) or not value.ndim:
            return np.full(self.count, value)
        return value if self.is_all else value[self.index]

    def spread(self, picked: Any) -> Any:
        """Undoes `pick` along the last axis, with zeros for the other threads."""
        if self.is_all or not isinstance(picked, np.ndarray):
            return picked
        whole = np.zeros((*picked.shape[:-1], len(self.flags)), picked.dtype)
        whole[..., self.index] = picked
        return whole

    def worst(self, taint: Taint) -> int:
        return taint if type(taint) is int else int(self.pick(taint).max())


@functools.lru_cache(maxsize=8192)
def _interned(flags: bytes) -> Threads:
    return Threads(np.frombuffer(flags, bool))


def larger(first: Taint, second: Taint) -> Taint:
    if type(first) is int and type(second) is int:
        return first if first > second else second
    return second if type(first) is int and not first else np.maximum(first, second)


def simplified(taints: Any) -> Taint:
    """An array of taints becomes one int if that loses nothing, so that later instructions need not compute."""
    if type(taints) is int or not (worst := int(taints.max())):
        return taints if type(taints) is int else 0
    return worst if worst < UNWRITTEN and taints.all() else taints


class _Values(dict[Any, Any]):
    def __missing__(self, register: Register) -> Any:
        return _ZEROS[register.bits]


class Registers:
    def __init__(self, threads: int) -> None:
        self.values = _Values()
        self.taints: dict[Register, Taint] = {}  # only those that have one
        self.alive = threads  # how many have not exited
        self._writers: dict[Register, Threads | None] = {}  # the one set that has written it, or None for several

    def taint(self, sources: Iterable[Register]) -> Taint:
        total = 0
        for source in sources:
            if (own := self.taints.get(source)) is not None:
                total = larger(total, own)
        return total

    def write(self, register: Register | None, threads: Threads, value: Any, taint: Taint = 0) -> None:
        """`value` may be None where the taint is total. Threads that have never written need not be spared."""
        if register is None:
            return
        if value is not None and value.dtype != (kind := STORAGE[register.bits]):
            if value.dtype.kind == "f":
                value = value.view(STORAGE[8 * value.dtype.itemsize])
            value = value.astype(kind)
        if threads.count == self.alive or self._writers.get(register, threads) is threads:
            self._writers[register] = threads
            self.values[register] = _ZEROS[register.bits] if value is None else value
        else:
            self._writers[register], old = None, self.taints.get(register, 0)
            if value is not None:
                self.values[register] = np.where(threads.flags, value, self.values[register])
            if type(old) is not int or type(taint) is not int or not (old == taint or 0 < old < UNWRITTEN > taint > 0):
                taint = np.where(threads.flags, taint, old)
        if type(taint) is int and not taint:
            self.taints.pop(register, None)
        else:
            self.taints[register] = taint
