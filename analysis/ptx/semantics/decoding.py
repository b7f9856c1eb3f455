"""Turns an instruction into a function of a cluster and the threads that execute it."""

import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from matweld.analysis.banks.rules import Integers
from matweld.analysis.ptx.cluster import Cluster
from matweld.analysis.ptx.linking import Instruction
from matweld.analysis.ptx.operands import (
    TYPE,
    Address,
    Negated,
    Operand,
    Register,
    Unsupported,
    Variable,
    bits_of,
    named_in,
)
from matweld.analysis.ptx.values import STORAGE, Taint, Threads

if TYPE_CHECKING:
    from matweld.analysis.ptx.program import Program

# It returns True if it has decided where its threads go on. Otherwise they go to the next instruction.
Run = Callable[[Cluster, Threads], bool | None]
Reader = Callable[[dict[Any, Any]], Any]
Decoder = Callable[["Decoding"], Run]
_DECODERS: dict[str, tuple[Decoder, re.Pattern[str]]] = {}


def means(*names: str, modifiers: str = "") -> Callable[[Decoder], Decoder]:
    """Registers the instructions that start with these names. Any modifier but a type must match `modifiers`."""

    def register(decoder: Decoder) -> Decoder:
        _DECODERS.update(dict.fromkeys(names, (decoder, re.compile("|".join(modifiers.split())))))
        return decoder

    return register


def decode(x: "Decoding") -> Run:
    if x.instruction.problem:
        raise Unsupported(x.instruction.problem)
    parts = [x.opcode, *x.instruction.modifiers]
    for count in range(min(4, len(parts)), 0, -1):
        if found := _DECODERS.get(".".join(parts[:count])):
            for modifier in parts[count:]:
                if not TYPE.fullmatch(modifier) and not found[1].fullmatch(modifier):
                    raise Unsupported(f"its modifier .{modifier} is not known")
            try:
                return found[0](x)
            except (ValueError, LookupError, TypeError, AttributeError, OverflowError):
                raise Unsupported("this form of the instruction is not known") from None
    raise Unsupported("the instruction is not known")


def dtype_of(kind: str) -> Any:
    """Floats that NumPy lacks, and packed pairs, are their bits."""
    if kind in ("f16", "f32", "f64") or (kind[0] == "s" and "x" not in kind):
        return np.dtype(f"{kind[0].replace('s', 'i')}{bits_of(kind) // 8}")
    return np.dtype(STORAGE[bits_of(kind)])


def reader(operand: Operand, kind: str) -> Reader:
    """Returns a function of the registers' values that gives the operand, as this type."""
    dtype = dtype_of(kind)
    bits = np.dtype(STORAGE[1 if kind == "pred" else 8 * dtype.itemsize])
    if isinstance(operand, Negated):
        return lambda values: ~values[operand.register]
    if isinstance(operand, Address) and not operand.coordinates:  # as in `mov.u32 r, variable + 4`
        base, offset = reader(operand.base or 0, kind), reader(operand.offset, kind)
        return lambda values: base(values) + offset(values)
    if isinstance(operand, Register | Variable):
        if isinstance(operand, Variable) or operand.bits != bits_of(kind):
            return lambda values: values[operand].astype(bits).view(dtype)
        return (lambda values: values[operand]) if dtype == bits else lambda values: values[operand].view(dtype)
    if isinstance(operand, np.floating) or (isinstance(operand, int) and dtype.kind == "f"):
        constant = np.array(operand, f"f{dtype.itemsize}").view(dtype)[()]
    else:
        constant = np.array(operand % 2**64, np.uint64).astype(bits).view(dtype)[()]
    return lambda values: constant


def registers_in(operands: Any) -> list[Register]:
    return [name for name in named_in(operands) if isinstance(name, Register)]


def listed(operand: Operand) -> list[Operand]:
    return operand if isinstance(operand, list) else [operand]


class Decoding:
    """An instruction, with the helpers that its decoder builds on."""

    def __init__(self, program: "Program", position: int, instruction: Instruction) -> None:
        self.program, self.position, self.instruction = program, position, instruction
        self.opcode, self.operands = instruction.opcode, instruction.operands
        self.types, self.has = instruction.types, instruction.has
        # The decoder may set these: whether it only computes registers, and its cost towards the launch's limit.
        self.is_pure, self.work = False, 1

    def one_of(self, *modifiers: str) -> str:
        return next((modifier for modifier in self.instruction.modifiers if modifier in modifiers), "")

    def results(self) -> list[Register | None]:
        results = listed(self.operands[0])
        if not all(result is None or isinstance(result, Register) for result in results):
            raise Unsupported("its result is not a register")
        return results

    def pure(self, function: Callable[..., Any], *kinds: str, operands: Sequence[Operand] | None = None) -> Run:
        """The results are a function of the other operands, which have these types. It is skipped if none is known."""
        operands = self.operands[1:] if operands is None else operands
        readers = [reader(operand, kind) for operand, kind in zip(operands, kinds, strict=True)]
        sources, results, self.is_pure = registers_in(operands), self.results(), True
        with np.errstate(all="ignore"):
            trial = function(*(dtype_of(kind).type(1) for kind in kinds))
        if (len(trial) if isinstance(trial, tuple) else 1) < len(results):
            raise Unsupported("it has too many results")

        def run(cluster: Cluster, threads: Threads) -> None:
            registers = cluster.registers
            taint = registers.taint(sources) if registers.taints else 0
            if type(taint) is int and taint:
                for result in results:
                    registers.write(result, threads, None, taint)
                return
            values = function(*[read(registers.values) for read in readers])
            for result, value in zip(results, values if type(values) is tuple else (values,), strict=False):
                registers.write(result, threads, value, taint)

        return run

    def opaque(self) -> Run:
        """The instruction only computes registers, but how it does is not modelled."""
        results, sources, self.is_pure = self.results(), registers_in(self.operands[1:]), True

        def run(cluster: Cluster, threads: Threads) -> None:
            taint = max(cluster.unknown, threads.worst(cluster.registers.taint(sources)))
            for result in results:
                cluster.registers.write(result, threads, None, taint)

        return run

    def number(self, operand: Operand, kind: str = "u32") -> Callable[[Cluster, Threads], Integers]:
        """Returns a function for each thread's value of an operand that the run cannot go on without."""
        read, sources = reader(operand, kind), registers_in(operand)

        def number(cluster: Cluster, threads: Threads) -> Integers:
            registers = cluster.registers
            return cluster.taints.uniform(threads, read(registers.values), registers.taint(sources)).astype(np.int64)

        return number

    def address(self, operand: Operand, is_shared: bool) -> Callable[[Cluster], tuple[Any, Taint]]:
        """Returns a function for an address, in the form of a register's value, and its taint."""
        if not isinstance(operand, Address) or not -(2**63) <= operand.offset < 2**63:
            raise Unsupported("its address is in a form that is not known")
        base, offset, sources = operand.base, np.int64(operand.offset), registers_in(operand.base)
        is_short = is_shared or (isinstance(base, Register) and base.bits < 64)

        def address(cluster: Cluster) -> tuple[Any, Taint]:
            value = offset if base is None else cluster.registers.values[base].astype(np.int64) + offset
            return value & 0xFFFFFFFF if is_short else value, cluster.registers.taint(sources)

        return address

    def table(self, operands: Sequence[Operand], kind: str) -> Callable[[Cluster, Threads], tuple[Any, Taint]]:
        """Returns a function for a row of these operands for each thread, with the taints in the same form."""
        readers, dtype = [reader(operand, kind) for operand in operands], dtype_of(kind)
        sources = [operand if isinstance(operand, Register) else None for operand in operands]

        def table(cluster: Cluster, threads: Threads) -> tuple[Any, Taint]:
            registers = cluster.registers
            taints = [registers.taints.get(source, 0) for source in sources]  # type: ignore[arg-type]
            if (is_uniform := all(type(taint) is int for taint in taints)) and min(taints):
                return np.zeros((threads.count, len(readers)), dtype), max(taints)
            values = _rows([read(registers.values) for read in readers], dtype, threads)
            return values, 0 if is_uniform and not max(taints) else _rows(taints, np.int32, threads)

        return table

    def collective(self, run: Run, size: int = 32) -> Run:
        """The instruction waits for all live threads of a warp, or of a warpgroup."""

        def lacking(cluster: Cluster, here: Threads) -> Any:
            groups = cluster.ranks * 1024 + np.arange(cluster.size) % cluster.cta_threads // size
            return np.isin(groups, groups[(cluster.alive - here).index])

        def gathered(cluster: Cluster, threads: Threads) -> Any:
            if threads.count == cluster.alive.count or (
                not cluster.cta_threads % size and threads.rounded(size) is threads
            ):
                return run(cluster, threads)
            return cluster.gather(threads, run, lambda here: lacking(cluster, here))

        return gathered


def _rows(columns: list[Any], dtype: Any, threads: Threads) -> Any:
    rows = np.empty((len(columns), len(threads.flags)), dtype)
    for row, column in zip(rows, columns, strict=True):
        row[...] = column
    return np.ascontiguousarray((rows if threads.is_all else rows[:, threads.index]).T)


def assign(cluster: Cluster, threads: Threads, results: Sequence[Register | None], values: Any, taint: Taint) -> None:
    """Writes a row of values for each thread, as `Decoding.table` gives them."""
    columns = [None] * len(results) if values is None else threads.spread(np.ascontiguousarray(values.T))
    taints = [taint] * len(results) if type(taint) is int else threads.spread(np.ascontiguousarray(taint.T))
    for result, column, own in zip(results, columns, taints, strict=True):
        cluster.registers.write(result, threads, column, own)
