"""Loads, stores and atomics, in every state space."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from matweld.analysis.banks.rules import Integers
from matweld.analysis.ptx import dependences
from matweld.analysis.ptx.cluster import Cluster
from matweld.analysis.ptx.memory import LOCAL_WINDOW, SHARED_WINDOW, require_aligned, widened
from matweld.analysis.ptx.operands import Operand, bits_of
from matweld.analysis.ptx.semantics import floats
from matweld.analysis.ptx.semantics.barriers import groups
from matweld.analysis.ptx.semantics.decoding import Decoding, Run, assign, dtype_of, listed, means
from matweld.analysis.ptx.semantics.remote import reach
from matweld.analysis.ptx.values import Taint, Threads, larger
from matweld.analysis.simulator.faults import Fault
from matweld.analysis.simulator.tensors import window_of

SPACES = r"global const local param(::\w+)? shared(::\w+)?"
ORDERS = "weak volatile relaxed acquire release acq_rel cta cluster gpu sys"
_HINTS = r"nc ca cg cs lu cv wb wt L[12]::\w+ v[248]"


class Location:
    """The memory that one operand of an instruction points to."""

    def __init__(self, x: Decoding, operand: Operand, size: int, alignment: int | None = None) -> None:
        self._space = next(iter(x.instruction.spaces), "generic")
        if self._space == "param":  # those of calls are local, and the kernel's own are constant
            self._space = "local" if operand.base in x.program.linked.variables else "const"
        self._address, self._variable = x.address(operand, self._space == "shared"), x.program.origin(operand)
        self._size, self._alignment, self._position = size, alignment or size, x.position
        self._may_order = x.program.has_fences and dependences.is_strong(x.instruction)
        x.work = 6 if self._space in ("global", "const", "local") else 12

    def parts(
        self, cluster: Cluster, threads: Threads, by_warp: bool = False
    ) -> Iterator[tuple[str, Threads, Integers]]:
        """Yields each state space that the threads point into, with those threads and their addresses in it."""
        value, taint = self._address(cluster)
        if not (threads := cluster.taints.certain(threads, taint, by_warp)).count:
            return
        addresses = threads.pick(value)
        if self._space != "generic":
            yield self._space, threads, widened(addresses) if self._space == "const" else addresses
            return
        windows = window_of(addresses)
        is_shared, is_local = windows == window_of(SHARED_WINDOW), windows == window_of(LOCAL_WINDOW)
        for space, which, start in (
            ("shared", is_shared, SHARED_WINDOW),
            ("local", is_local, LOCAL_WINDOW),
            ("global", ~(is_shared | is_local), 0),
        ):
            if which.any():
                yield space, threads.chosen(which), addresses[which] - start

    def resolved(self, cluster: Cluster, space: str, threads: Threads, addresses: Integers) -> Integers:
        """Checks addresses, and returns them as offsets into their memory."""
        if space == "shared":
            offsets = cluster.shared.locate(addresses, self._size, self._alignment, self._variable)
            reach(cluster, threads, offsets)
            return offsets
        require_aligned(addresses, self._alignment, space)
        if space != "local":
            return addresses
        if addresses.min() < 0 or addresses.max() + self._size > cluster.launch.local_bytes:
            raise Fault("bounds", "is out of bounds: it leaves the thread's local memory")
        return addresses + (threads.index * cluster.launch.local_bytes).reshape(-1, *[1] * (addresses.ndim - 1))

    def each(
        self, cluster: Cluster, threads: Threads, by_warp: bool = False
    ) -> Iterator[tuple[str, Threads, Integers]]:
        """As `parts`, with the addresses resolved and counted."""
        for space, part, addresses in self.parts(cluster, threads, by_warp):
            offsets = self.resolved(cluster, space, part, addresses)
            if space == "shared":
                cluster.count(part, offsets)
            if self._may_order and cluster.shared.races:
                cluster.state.setdefault("strong accesses", []).append((space, part, offsets))
            yield space, part, offsets


def read(
    cluster: Cluster, space: str, threads: Threads, offsets: Integers, dtype: Any, **how: Any
) -> tuple[Any, Taint]:
    """`offsets` has a row for each thread."""
    if space == "shared":
        return cluster.shared.read(threads.index, offsets, dtype, **how)
    return (cluster.local if space == "local" else cluster.launch.memory).read(offsets, dtype, cluster.unknown)


def write(
    cluster: Cluster, space: str, threads: Threads, offsets: Integers, values: Any, taint: Taint, **how: Any
) -> None:
    if space == "shared":
        cluster.shared.write(threads.index, offsets, values, taint, **how)
    elif space == "local":
        cluster.local.write(offsets, values, taint)
    else:
        cluster.launch.memory.write(offsets, values, cluster.taints.use(taint, "stores it"))


def _synchronizing(x: Decoding, run: Run) -> Run:
    """A strong write passes what its threads have fenced to a strong read of its address that they act on."""
    if not dependences.is_strong(x.instruction):
        return run
    polls, results = x.position in x.program.polling, x.instruction.results
    acquires = not (x.program.used if x.has("acquire", "acq_rel") else x.program.deciding).isdisjoint(results)

    def pass_knowledge(cluster: Cluster) -> None:
        released, ordering = cluster.state.setdefault("released", {}), cluster.ordering
        for space, part, offsets in cluster.state.pop("strong accesses", ()):
            fenced = part if x.has("release", "acq_rel") else ordering.fenced(part)
            writes = x.opcode != "ld" and fenced.count > 0
            for group, (offset,) in groups(part, offsets) if writes or (acquires and released) else ():
                if writes and (own := group.where(fenced.flags)).count:
                    known = ordering.release(own) if x.has("release", "acq_rel") else ordering.release_fenced(own)
                    released[space, offset] = released.get((space, offset), 0) | known
                if acquires and (space, offset) in released:
                    ordering.acquire(group, released[space, offset])
                cluster.launch.charge(cluster, 10)

    def ordered(cluster: Cluster, threads: Threads) -> bool | None:
        launch, key, position = cluster.launch, ("polled", x.position, threads), x.position
        if polls and cluster.state.get(key) == (seen := launch.progress):

            def retry() -> bool:
                del cluster.state[key]
                return cluster.go(position, threads)

            cause = "another thread to change the memory that it reads", ()
            is_global = x.instruction.spaces != ["shared"]
            return cluster.wait(threads, lambda: launch.progress != seen and retry(), lambda: cause, retry, is_global)
        run(cluster, threads)
        if polls and launch.tally and x.instruction.spaces == ["shared"]:
            launch.note(position, "a loop polls with it, as often as timing has it")
        launch.progress += x.opcode == "st"
        if polls:
            cluster.state[key] = launch.progress
        pass_knowledge(cluster)
        return None

    return ordered


def _is_atomic(x: Decoding) -> bool:
    """A volatile access is no atomic, but one that a loop polls, or a store to what one may poll, is meant as one."""
    if x.has("relaxed", "acquire", "release"):
        return True
    program = x.program
    polled = {program.origin(program.code[position].address) for position in program.polling}
    is_flag = program.origin(x.instruction.address) in polled if x.opcode == "st" else x.position in program.polling
    return x.has("volatile") and is_flag


@means("ld", "ldu", modifiers=f"{SPACES} {ORDERS} {_HINTS}")
def _load(x: Decoding) -> Run:
    results, dtype, is_atomic = x.results(), dtype_of(x.types[0]), _is_atomic(x)
    location = Location(x, x.operands[1], dtype.itemsize * len(results))
    steps, is_plain = dtype.itemsize * np.arange(len(results)), not dependences.is_strong(x.instruction)

    def run(cluster: Cluster, threads: Threads) -> None:
        for space, part, offsets in location.each(cluster, threads):
            if not is_plain or cluster.launch.needs_result[x.position]:
                how = {"is_atomic": True} if is_atomic else {}
                assign(cluster, part, results, *read(cluster, space, part, offsets[:, None] + steps, dtype, **how))

    return _synchronizing(x, run)


@means("st", modifiers=f"{SPACES} {ORDERS} {_HINTS}")
def _store(x: Decoding) -> Run:
    words, size, is_atomic = listed(x.operands[1]), bits_of(x.types[0]) // 8, _is_atomic(x)
    location, table = Location(x, x.operands[0], size * len(words)), x.table(words, x.types[0])
    steps, bits = size * np.arange(len(words)), dtype_of(f"b{8 * size}")

    def run(cluster: Cluster, threads: Threads) -> None:
        for space, part, offsets in location.each(cluster, threads):
            if cluster.launch.needs_result[x.position]:
                values, taint = table(cluster, part)
                write(cluster, space, part, offsets[:, None] + steps, values.view(bits), taint, is_atomic=is_atomic)

    return _synchronizing(x, run)


COMBINERS: dict[str, np.ufunc] = {  # those that a warp's reduction has too
    "add": np.add,
    "min": np.fmin,
    "max": np.fmax,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}
_UPDATES: dict[str, Callable[..., Any]] = {
    **COMBINERS,
    "inc": lambda old, last: np.where(old >= last, 0, old + 1).astype(old.dtype),
    "dec": lambda old, last: np.where((old == 0) | (old > last), last, old - 1),
    "exch": lambda old, new: new,
    "cas": lambda old, expected, new: np.where(old == expected, new, old),
}
REDUCTIONS = " ".join(_UPDATES)


def update_of(x: Decoding, kind: str) -> Callable[..., Any]:
    update, single = _UPDATES[x.one_of(*_UPDATES)], kind.removesuffix("x2")
    if not floats.is_float(kind):
        return update

    def rounded(*operands: Any) -> Any:
        return floats.encoded(single, update(*(floats.decoded(single, each).astype(np.float64) for each in operands)))

    return floats.by_element(kind, rounded)


def updated(
    update: Callable[..., Any], offsets: Integers, old: Any, operands: list[Any], taints: Any
) -> tuple[Any, Any, Any]:
    """Applies atomics in the order of their threads. Returns what each found, the final values, and taints."""
    _, first, back, counts = np.unique(offsets.ravel(), return_index=True, return_inverse=True, return_counts=True)
    order = back.argsort(kind="stable")
    starts, current, found = counts.cumsum() - counts, old.ravel()[first], np.empty(offsets.size, old.dtype)
    for turn in range(counts.max()):
        places = np.flatnonzero(counts > turn)
        members = order[starts[places] + turn]
        found[members] = current[places]
        current[places] = update(current[places], *(operand.ravel()[members] for operand in operands))
    if type(taints) is not int:
        taints = np.maximum.reduceat(taints.ravel()[order], starts)[back].reshape(offsets.shape)
    return found.reshape(offsets.shape), current[back].reshape(offsets.shape), taints


@means("atom", "red", modifiers=rf"{SPACES} {ORDERS} {REDUCTIONS} noftz L2::\w+ v[248]")
def _atomic(x: Decoding) -> Run:
    kind, results = x.types[0], x.results() if x.opcode == "atom" else []
    address, *given = x.operands[bool(results) :][: 2 + x.has("cas")]
    dtype, update, count = dtype_of(kind), update_of(x, kind), len(listed(given[0]))
    location, tables = Location(x, address, dtype.itemsize * count), [x.table(listed(each), kind) for each in given]

    def run(cluster: Cluster, threads: Threads) -> None:
        for space, part, starts in location.each(cluster, threads):
            if not cluster.launch.needs_result[x.position]:
                continue
            offsets = starts[:, None] + dtype.itemsize * np.arange(count)
            old, taint = read(cluster, space, part, offsets, dtype, is_checked=False)  # its write is checked
            operands = [table(cluster, part) for table in tables]
            for _, own in operands:
                taint = larger(taint, own)
            found, new = None, operands[0][0]
            if old is not None and (type(taint) is not int or not taint):
                found, new, taint = updated(update, offsets, old, [values for values, _ in operands], taint)
                cluster.launch.progress += bool((new != old).any())
                cluster.launch.charge(cluster, 10 + 4 * part.count // len(set(starts.tolist())))
            write(cluster, space, part, offsets, new, taint, is_atomic=True)
            if results:
                assign(cluster, part, results, found, taint)

    return _synchronizing(x, run)
