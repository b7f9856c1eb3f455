"""Branches, exits, and the instructions that change nothing that is modelled."""

from matweld.analysis.ptx.cluster import Cluster
from matweld.analysis.ptx.flow import EXIT, targets
from matweld.analysis.ptx.operands import Unsupported
from matweld.analysis.ptx.semantics.decoding import Decoding, Run, means
from matweld.analysis.ptx.syntax import Function
from matweld.analysis.ptx.values import Threads
from matweld.analysis.simulator.faults import Fault


@means("bra", modifiers="uni")
def _branch(x: Decoding) -> Run:
    (label,) = targets(x.instruction)
    return lambda cluster, threads: cluster.go(label.position, threads)


@means("brx.idx", modifiers="uni")
def _branch_by_table(x: Decoding) -> Run:
    labels, index = targets(x.instruction), x.number(x.operands[0])
    if not labels:
        raise Unsupported("its table of labels is not known")

    def run(cluster: Cluster, threads: Threads) -> bool:
        chosen = index(cluster, threads)
        if chosen.max() >= len(labels):
            raise Fault("bounds", f"is out of bounds: it takes entry {chosen.max()} of a table of {len(labels)}")
        return all([cluster.go(labels[each].position, threads.chosen(chosen == each)) for each in set(chosen.tolist())])

    return run


@means("ret", "exit", modifiers="uni")
def _exit(x: Decoding) -> Run:
    return lambda cluster, threads: cluster.go(EXIT, threads)


@means("trap")
def _trap(x: Decoding) -> Run:
    def run(cluster: Cluster, threads: Threads) -> None:
        raise Fault("value", "stops the kernel")

    return run


@means("call", modifiers="uni")
def _call(x: Decoding) -> Run:
    """Every other call that can be followed has been inlined."""
    callee = next((operand for operand in x.operands if isinstance(operand, Function)), None)
    if callee is None or callee.name != "vprintf":
        raise Unsupported("it calls a function that is recursive, external or reached through a pointer")
    return nothing(x)


@means(
    "nanosleep",
    "pmevent",
    "brkpt",
    "griddepcontrol",
    "fence.proxy",
    "fence.mbarrier_init",
    "membar.proxy",
    modifiers=r"[\w:]+",
)
@means("prefetch", "prefetchu", "applypriority", "discard", "cp.async.bulk.prefetch", modifiers=r"[\w:]+")
@means("setmaxnreg", modifiers="inc dec sync aligned")
def nothing(x: Decoding) -> Run:
    x.is_pure = True
    return lambda cluster, threads: None
