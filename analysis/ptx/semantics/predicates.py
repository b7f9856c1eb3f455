"""Comparisons, logic and selection."""

import functools
import operator
from typing import Any

import numpy as np

from matweld.analysis.ptx.cluster import Cluster
from matweld.analysis.ptx.operands import Operand, bits_of
from matweld.analysis.ptx.semantics import floats
from matweld.analysis.ptx.semantics.decoding import Decoding, Run, means, reader, registers_in
from matweld.analysis.ptx.values import STORAGE, Threads, larger

_LOGIC = {"and": operator.and_, "or": operator.or_, "xor": operator.xor}
_TESTS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_UNSIGNED = {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}
_COMPARISONS = [*_TESTS, *_UNSIGNED, *(f"{name}u" for name in _TESTS), "num", "nan"]


def _decided(x: Decoding, name: str, run: Run, predicates: list[Operand]) -> Run:
    """A known false predicate decides an `and`, and a known true one an `or`, whatever the other operand may be."""
    result, *others = x.results()
    if name not in ("and", "or") or others or result is None:
        return run
    sides, wanted = [(reader(each, "pred"), registers_in(each)) for each in predicates], np.bool_(name == "or")
    sources = registers_in(x.operands[1:])

    def deciding(cluster: Cluster, threads: Threads) -> None:
        registers, decides = cluster.registers, np.False_
        for read, own in sides if any(source in registers.taints for source in sources) else ():
            decides = decides | (read(registers.values) == wanted) & (registers.taint(own) == 0)
        run(cluster, threads)
        if (decided := threads.where(decides)).count:
            taint = 0 if decided.count == threads.count else np.where(decides, 0, registers.taints.get(result, 0))
            registers.write(result, threads, np.where(decides, wanted, registers.values[result]), taint)

    return deciding


@means(*_LOGIC)
def _logic(x: Decoding) -> Run:
    run = x.pure(_LOGIC[x.opcode], *x.types * 2)
    return _decided(x, x.opcode, run, x.operands[1:]) if x.types == ["pred"] else run


def _float_test(name: str, kind: str, a: Any, b: Any) -> Any:
    a, b = floats.decoded(kind, a), floats.decoded(kind, b)
    is_unordered = (a != a) | (b != b)
    if name in ("num", "nan"):
        return is_unordered == (name == "nan")
    return _TESTS[name[:2]](a, b) | is_unordered if name.endswith("u") else _TESTS[name](a, b) & ~is_unordered


@means("setp", modifiers=f"{' '.join(_COMPARISONS)} and or xor ftz")
def _compare(x: Decoding) -> Run:
    (kind,), name, logic = x.types, x.one_of(*_COMPARISONS), x.one_of(*_LOGIC)
    if "x" in kind:
        return x.opaque()
    test = functools.partial(_float_test, name, kind) if floats.is_float(kind) else _TESTS[_UNSIGNED.get(name, name)]
    if not logic:
        return x.pure(test if len(x.results()) == 1 else lambda a, b: (test(a, b), ~test(a, b)), kind, kind)
    run = x.pure(lambda a, b, c: (_LOGIC[logic](test(a, b), c), _LOGIC[logic](~test(a, b), c)), kind, kind, "pred")
    return _decided(x, logic, run, x.operands[3:])


@means("selp")
def _select(x: Decoding) -> Run:
    """Only the chosen operand's taint counts."""
    (kind,), (result,), x.is_pure = x.types, x.results(), True
    first, second, choice = (reader(*each) for each in zip(x.operands[1:], (kind, kind, "pred"), strict=True))
    sources, bits = list(map(registers_in, x.operands[1:])), STORAGE[bits_of(kind)]

    def run(cluster: Cluster, threads: Threads) -> None:
        registers, values, holds = cluster.registers, cluster.registers.values, choice(cluster.registers.values)
        a, b, c = map(registers.taint, sources)
        if type(c) is int and (c or (type(a) is type(b) is int and bool(a) == bool(b))):
            taint = larger(c, larger(a, b))
        else:
            taint = np.where(c, larger(c, larger(a, b)), np.where(holds, a, b))
            taint = taint if taint.ndim else int(taint)
        is_unknown = type(taint) is int and taint
        value = None if is_unknown else np.where(holds, first(values).view(bits), second(values).view(bits))[()]
        registers.write(result, threads, value, taint)

    return run
