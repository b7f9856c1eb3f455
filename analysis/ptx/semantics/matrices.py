"""ldmatrix, stmatrix, mma and wmma: matrices that lie across the lanes of a warp."""

import functools
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from matweld.analysis.banks.rules import LANES, Integers
from matweld.analysis.ptx.cluster import Cluster
from matweld.analysis.ptx.fragments import fragment, shape_of, wmma_fragment
from matweld.analysis.ptx.operands import Operand, Unsupported, bits_of
from matweld.analysis.ptx.ordering import READ, WRITE
from matweld.analysis.ptx.semantics import accesses, floats
from matweld.analysis.ptx.semantics.decoding import Decoding, Run, assign, dtype_of, listed, means
from matweld.analysis.ptx.values import STORAGE, UNWRITTEN, Taint, Threads, larger
from matweld.analysis.simulator.faults import Fault

Matrix = tuple[Any, Taint]  # doubles, or None if none is known, and their taint
_SHAPE = r"m\d+n\d+k\d+"
_MMA_VARIANTS = r"satfinite r[nzmp] sp(::\w+)? xor and popc kind::\w+ block_scale scale_vec::\w+ ue\dm\d"


def whole_warps(x: Decoding, run: Run, size: int = 32) -> Run:
    """The instruction needs every lane, so none may have exited."""

    def checked(cluster: Cluster, threads: Threads) -> Any:
        if threads.count % size or threads.warps.count != threads.count:
            raise Fault(
                "divergence", f"must run in {size} threads together, but some of them have exited or never were"
            )
        return run(cluster, threads)

    return x.collective(checked, size)


def _together(x: Decoding, run: Run, is_load: bool) -> Run:
    """No lane goes on before the whole warp has its matrix, so the reads come before all that follows."""

    def ordered(cluster: Cluster, threads: Threads) -> None:
        run(cluster, threads)
        if is_load and cluster.shared.races and not x.program.is_strict:
            cluster.ordering.sync_warps(threads, slice(READ, WRITE))

    return whole_warps(x, ordered)


def _moving(
    x: Decoding, registers: list[Operand], size: int, is_load: bool
) -> Callable[[Cluster, str, Threads, Integers], None]:
    """Returns a function that moves each thread's registers from or to its row of elements of `size` bytes."""
    kind = f"b{max(32, 8 * size)}"
    table, word, element = x.table(registers, kind), dtype_of(kind), np.dtype(f"u{size}")

    def move(cluster: Cluster, space: str, threads: Threads, offsets: Integers) -> None:
        if not is_load:
            values, taint = table(cluster, threads)
            taint = taint if type(taint) is int else taint.repeat(word.itemsize // size, 1)
            return accesses.write(cluster, space, threads, offsets, values.view(element), taint)
        values, taint = accesses.read(cluster, space, threads, offsets, element)
        taint = taint if type(taint) is int else taint.reshape(threads.count, len(registers), -1).max(-1)
        assign(cluster, threads, registers, None if values is None else np.ascontiguousarray(values).view(word), taint)

    return move


@means("ldmatrix", "stmatrix", modifiers=r"sync aligned m8n8 x[124] trans shared(::cta)?")
def _move_matrices(x: Decoding) -> Run:
    """Lane 8i + r gives row r of matrix i. Lane l holds word l % 4 of each matrix's row, or column, l / 4."""
    is_load = x.opcode == "ldmatrix"
    registers, address = (x.results(), x.operands[1]) if is_load else (listed(x.operands[1]), x.operands[0])
    count, size, location = len(registers), 2 if x.has("trans") else 4, accesses.Location(x, address, 16)
    lane, matrix, half = np.ix_(LANES, np.arange(count), np.arange(4 // size))
    row, byte = (lane % 4 * 2 + half, lane // 4 * 2) if x.has("trans") else (lane // 4, lane % 4 * 4)
    rows, within = (np.broadcast_to(each, (32, count, 4 // size)).ravel() for each in (8 * matrix + row, byte))
    move, x.work = _moving(x, registers, size, is_load), 25
    if x.types != ["b16"] or count not in (1, 2, 4):
        raise Unsupported("only matrices of 16-bit elements are modelled")

    def run(cluster: Cluster, threads: Threads) -> None:
        givers = threads.where(np.arange(cluster.size) % 32 < 8 * count)
        for space, part, offsets in location.each(cluster, givers, by_warp=True):
            if space != "shared" or part.count * 4 != part.warps.count * count:
                raise Fault("bounds", "is out of bounds: its addresses are not all in shared memory")
            if cluster.launch.needs_result[x.position]:
                places = offsets.reshape(-1, 8 * count)[:, rows] + within
                move(cluster, space, part.warps, places.reshape(part.warps.count, -1))

    return _together(x, run, is_load)


@means("movmatrix", modifiers="sync aligned m8n8 trans")
def _transpose(x: Decoding) -> Run:
    results, table, x.is_pure = x.results(), x.table(x.operands[1:], "b32"), True

    def turned(halves: Any) -> Any:
        return np.ascontiguousarray(halves.reshape(-1, 8, 8).swapaxes(1, 2)).reshape(-1, 2)

    def run(cluster: Cluster, threads: Threads) -> None:
        values, taint = table(cluster, threads)
        taint = taint if type(taint) is int else turned(taint.repeat(2, 1)).max(1, keepdims=True)
        assign(cluster, threads, results, turned(values.view(np.uint16)).view(np.uint32), taint)

    return whole_warps(x, run)


@means("wmma.load", "wmma.store", modifiers=rf"[abcd] sync aligned row col {_SHAPE} global shared(::cta)?")
def _move_fragment(x: Decoding) -> Run:
    is_load, size = x.has("load"), bits_of(x.types[0]) // 8
    registers, address = (x.results(), x.operands[1]) if is_load else (listed(x.operands[1]), x.operands[0])
    if not size:
        raise Unsupported("fragments of less than a byte to an element are not modelled")
    lines, places = wmma_fragment(x.instruction, len(registers))
    location, move = accesses.Location(x, address, size), _moving(x, registers, size, is_load)
    stride_of, x.work = x.number(x.operands[2] if len(x.operands) > 2 else int(places.max()) + 1), 40

    def run(cluster: Cluster, threads: Threads) -> None:
        for space, part, starts in location.parts(cluster, threads, by_warp=True):
            pitches = size * stride_of(cluster, part)
            if (starts % 16 | pitches % 16).any() or part.warps.count != part.count:
                raise Fault("alignment", "is misaligned: a fragment's rows lie on multiples of 16 bytes")
            lanes = part.index % 32
            offsets = location.resolved(
                cluster, space, part, starts[:, None] + lines[lanes] * pitches[:, None] + places[lanes] * size
            )
            if space == "shared":
                cluster.count(part, starts, pitches)
            if cluster.launch.needs_result[x.position]:
                move(cluster, space, part, offsets)

    return _together(x, run, is_load)


class Operands:
    """Reads one matrix of an MMA from registers, as doubles with the warps along the first axis."""

    def __init__(self, x: Decoding, registers: list[Operand], kind: str, layout: tuple[Integers, Integers]) -> None:
        self._kind, self._registers, (self._rows, self._columns) = kind, registers, layout
        self._table = x.table(registers, "b64" if kind == "f64" else "f32" if kind == "f32" else "b32")
        self._shape = int(self._rows.max()) + 1, int(self._columns.max()) + 1
        self._per_register = max(1, 32 // bits_of(kind))
        if self._rows.shape[1] != len(registers) * self._per_register:
            raise Unsupported("its registers do not fit its shape")

    def _placed(self, elements: Any) -> Any:
        matrices = np.zeros((len(elements) // 32, *self._shape), elements.dtype)
        matrices[:, self._rows, self._columns] = elements.reshape(len(matrices), 32, -1)
        return matrices

    def read(self, cluster: Cluster, threads: Threads) -> Matrix:
        words, taint = self._table(cluster, threads)
        if type(taint) is int and taint:
            return None, taint
        taint = taint if type(taint) is int else self._placed(taint.repeat(self._per_register, 1))
        return self._placed(as_doubles(self._kind, words)), taint

    def write(self, cluster: Cluster, threads: Threads, matrices: Any, taint: Taint) -> None:
        words = None
        if matrices is not None:
            values = matrices[:, self._rows, self._columns].reshape(threads.count, -1)
            stored = (
                floats.encoded(self._kind, values)
                if floats.is_float(self._kind)
                else values.astype(np.int64).astype(np.int32)
            )
            words = stored.view(STORAGE[max(32, bits_of(self._kind))])
        if type(taint) is not int:
            whole = np.broadcast_to(taint, (threads.count // 32, *self._shape))[:, self._rows, self._columns]
            taint = whole.reshape(threads.count, len(self._registers), -1).max(-1)
        assign(cluster, threads, self._registers, words, taint)


def as_doubles(kind: str, words: Any) -> Any:
    if kind == "e2m1":  # the low nibble comes first
        pairs = words.view(np.uint8)
        return floats.decoded(kind, np.stack([pairs & 15, pairs >> 4], -1).reshape(len(words), -1))
    elements = words.view(dtype_of(kind))
    return (floats.decoded(kind, elements) if floats.is_float(kind) else elements).astype(np.float64)


def product(a: Matrix, b: Matrix, c: Matrix) -> Matrix:
    """Computes a @ b.T + c. A taint spreads along its row of a, or its row of b."""
    rows = a[1] if type(a[1]) is int else a[1].max(-1)[..., :, None]
    columns = b[1] if type(b[1]) is int else b[1].max(-1)[..., None, :]
    taints = [rows, columns, c[1]]
    if any(matrix is None for matrix, _ in (a, b, c)):
        if (worst := max(int(np.max(each)) for each in taints)) < UNWRITTEN:
            return None, worst
        return None, functools.reduce(larger, taints)
    return a[0] @ b[0].swapaxes(-1, -2) + c[0], functools.reduce(larger, taints)


def _scaled(a: Matrix, b: Matrix, words: Any, taint: Taint) -> tuple[Matrix, Matrix]:
    """NVFP4 has a scale for 16 of K. Lane 4g gives those of row or column g, and lane 4g + 1 those of row g + 8."""
    if a[0] is None or b[0] is None or np.any(taint):
        return (None, larger(a[1], int(np.max(taint)))), b
    scales = as_doubles("e4m3", words).reshape(-1, 8, 4, 2, 4).repeat(16, -1)
    return (a[0] * np.concatenate([scales[:, :, 0, 0], scales[:, :, 1, 0]], 1), a[1]), (b[0] * scales[:, :, 0, 1], b[1])


@means("mma", "wmma.mma", modifiers=rf"sync aligned row col {_SHAPE} {_MMA_VARIANTS}")
def _multiply(x: Decoding) -> Run:
    (m, n, k), types = shape_of(x.instruction), x.types
    kinds = types if len(types) == 4 else [types[0], "f16", "f16", types[1]]
    is_plain = not any(re.match("sp|kind|popc|sat", modifier) for modifier in x.instruction.modifiers)
    is_nvfp4 = x.has("kind::mxf4nvf4") and x.has("ue4m3") and x.operands[5::2] == [[0, 0], [0, 0]]
    if not is_nvfp4 and (not is_plain or bits_of(kinds[1]) < 8 or (m == n == 8 and kinds[1] == "f16")):
        return x.opaque()
    scales_of = x.table([listed(each)[0] for each in x.operands[4::2]], "b32") if is_nvfp4 else None
    sizes, matrices = {"d": (m, n), "a": (m, k), "b": (n, k), "c": (m, n)}, []
    for (role, size), operand, kind in zip(sizes.items(), x.operands[:4], kinds, strict=True):
        count = len(listed(operand)) * max(1, 32 // bits_of(kind))
        matrices.append(Operands(x, listed(operand), kind, fragment(*size, kind, role in "cd", count)))
    x.results()
    x.is_pure, x.work = True, 15

    def run(cluster: Cluster, threads: Threads) -> None:
        a, b, c = (matrix.read(cluster, threads) for matrix in matrices[1:])
        if scales_of:
            a, b = _scaled(a, b, *scales_of(cluster, threads))
        result, taint = product(a, b, c)
        matrices[0].write(cluster, threads, result, taint)
        if result is not None:
            cluster.launch.charge(cluster, 40)

    return whole_warps(x, run)
