"""Each barrier, wait and fence of a right kernel is removed or altered in turn, and the simulator must object."""

import collections
import dataclasses
import functools
import re

import pytest
import torch
from helpers import Handmade, rewritten, workload

from matweld import DataType, MatmulParams, SimulationError
from matweld.analysis.simulator.launch import simulate
from matweld.analysis.simulator.semantics.handlers import HANDLERS
from matweld.codegen.cuda import print_cuda
from matweld.codegen.expr import BLOCK, Var, lift
from matweld.codegen.instructions import counters, memory, sync, tma, wgmma
from matweld.codegen.ir import Comment, For, InstructionCall, walk
from matweld.codegen.launch import CountersParam, TensorLayout
from matweld.runtime.protocol import check_protocol
from matweld.scheduler.mainloop.stream_k import STORED
from matweld.scheduler.params import DIRECT_STORE

STAGED = dict(smem_epilogue=True, stream_k=False, persistent=True, dependent_launch=True, warp_specialized=True)
STAGED |= dict(dynamic_tiles=False)
KERNELS = {
    # The pipeline leaves room for two of a warp's four slabs, so staging buffers are reused within a tile.
    "cooperative": ("matmul", dict(cta_tile=(128, 256, 64), warp_tile=(64, 256, 64), stages=4, cluster=(2, 1))),
    "pingpong": (
        "bias_residual",
        dict(cta_tile=(64, 64, 32), pingpong=True, stages=2, cluster=(1, 1), smem_inputs=True),
    ),
    "pingpong-cluster": ("matmul", dict(cta_tile=(64, 64, 32), pingpong=True, stages=3, cluster=(1, 2))),
    "one-role": ("bias_residual", dict(cta_tile=(64, 64, 32), stages=2, cluster=(2, 1), warp_specialized=False)),
    # Its N is odd, so warps copy the output out of shared memory.
    "prologue": ("scale_a", dict(cta_tile=(64, 32, 32), stages=2, cluster=(1, 1), pingpong=False, fuse_prologue=True)),
    "split": (
        "blockwise",
        dict(cta_tile=(64, 8, 128), swap_ab=True, split_k=2, stages=2, cluster=(1, 1), persistent=False),
    ),
    # Of these two, only the loop in which a tile's parts meet is mutated.
    "stream-k": ("matmul", dict(cta_tile=(64, 8, 16), stages=2, cluster=(1, 1), pingpong=False, stream_k=True)),
    "stream-k-quantised": (
        "blockwise_swiglu_quantized",
        dict(cta_tile=(256, 8, 128), warp_tile=(256, 8, 128), stages=2, cluster=(1, 1), pingpong=False)
        | dict(swap_ab=True, stream_k=True, **DIRECT_STORE),
    ),
    # Of these two, only the tile queue is mutated.
    "queue": ("matmul", dict(cta_tile=(64, 8, 16), stages=2, cluster=(1, 1), pingpong=False, dynamic_tiles=True)),
    "queue-cluster": (
        "matmul",
        dict(cta_tile=(64, 8, 16), stages=2, cluster=(1, 2), pingpong=True, dynamic_tiles=True),
    ),
    # Of this one, only the pipeline's `full` barriers and the fence after them.
    "gather": ("gather", dict(cta_tile=(64, 8, 64), stages=2, cluster=(1, 1), pingpong=False, **DIRECT_STORE)),
    # Of this one, only the loops over slabs.
    "pipelined": (
        "bias_residual",
        dict(cta_tile=(64, 48, 16), stages=2, cluster=(1, 1), pipelined_inputs=True, epilogue_swizzle=32),
    ),
    "cp.async": (
        "bias_residual",
        dict(cta_tile=(32, 32, 64), stages=3, warp_specialized=False, mma_macro="Ampere_16_8_16"),
    ),
    "mma.sync": ("matmul", dict(cta_tile=(32, 16, 32), stages=2, mma_macro="Ampere_16_8_16")),
    "tcgen05": ("matmul", dict(cta_tile=(64, 16, 32), stages=2, mma_macro="Blackwell_64_16_16")),
    "tcgen05-fp8": ("blockwise", dict(cta_tile=(64, 8, 128), stages=5, mma_macro="Blackwell_64_8_32", **DIRECT_STORE)),
}
ONLY = {"queue": ("queue_full", "counters"), "gather": ("full", "fence_async_proxy")}
LOOPS = {"pipelined": "slab"}
# All else synchronizes.
WORK = ("clock", "ld", "st", "st.async", "ldmatrix", "stmatrix", "wgmma", "tma.load", "tma.store", "hint")
WORK += ("griddepcontrol.launch_dependents", "cp.async", "mma.sync", "mma.sync.nvfp4", "tcgen05.mma", "tcgen05.ld")

_FETCH = (
    "Every lane later waits for the inputs, whose barrier the elected lane arrives on after its wait for the stores."
)
_DRAINED = "Each step has waited for its own MMAs."
_ONE_SCALE = "The tile has one scale of the weights, and the lane that stores it also arrives."
_DRAIN = "The simulator takes one thread's commits to arrive in order. The kernel does not count on that."
_CONVERGED = "Only instructions of the whole warp came before it, or a branch after which the simulator reconverges."
_ALLOCATED = "No MMA or load of tensor memory has run yet, and each later one follows a fence of its own."
HARMLESS = {
    "cooperative grow_registers_to_232 1 removed": "It orders nothing: it only gives ptxas more registers to use.",
    "cooperative wgmma_wait_0 2 removed": _DRAINED,
    "cooperative wgmma_wait_0 2 pending+1": _DRAINED,
    "pingpong sync_warp 1 removed": _FETCH,
    "pingpong barrier_expect 2 neighbour": "Two warps expect the same bytes, each for the other, within one turn.",
    "one-role sync_warp 1 removed": _FETCH,
    "prologue wgmma_wait_0 2 removed": _DRAINED,
    "prologue wgmma_wait_0 2 pending+1": _DRAINED,
    "prologue sync_warp 3 removed": "The tile has one slab, and the lanes meet again in the next tile's main loop.",
    "split sync_warp 1 removed": _ONE_SCALE,
    "split barrier_expect 2 neighbour": "The CTA's two summing warps expect the same bytes, each for the other.",
    "split barrier_wait_for_cluster 1 parity=0": "That is its parity: the barrier has one phase.",
    "queue-cluster barrier_wait_for_cluster 3 parity=0": "That is its parity: it waits for the queue's first number.",
    "stream-k-quantised named_barrier_sync 1 other-id": "No other warps use that barrier meanwhile.",
    "cp.async sync_warp 2 removed": "The tile has one slab, and the CTA meets again in the next tile's main loop.",
    "tcgen05 barrier_wait 2 removed": _DRAIN,
    "tcgen05-fp8 barrier_wait 4 removed": _DRAIN,
    "tcgen05 sync_warp 4 removed": _CONVERGED,
    "tcgen05 sync_warp 5 removed": _CONVERGED,
    "tcgen05-fp8 sync_warp 3 removed": _ONE_SCALE,
    "tcgen05-fp8 sync_warp 6 removed": _CONVERGED,
}
for _name in ("tcgen05", "tcgen05-fp8"):
    HARMLESS |= {
        f"{_name} tcgen05_relinquish 1 removed": "It orders nothing: it only lets other CTAs allocate sooner.",
        f"{_name} sync_warp 1 removed": _CONVERGED,
        f"{_name} tcgen05_fence_before_sync 1 removed": _ALLOCATED,
        f"{_name} tcgen05_fence_after_sync 1 removed": _ALLOCATED,
        f"{_name} tcgen05_fence_before_sync 3 removed": "Each warp has fenced its last load already.",
    }


@functools.cache
def kernel_of(name):
    op, params = KERNELS[name]
    work = workload(4096, 4096 + (name == "prologue"), 4096, op, dtype="e4m3" if "blockwise" in op else "bf16")
    arch = "sm_100a" if name.startswith("tcgen05") else None
    return work.definition().compile(work.inputs("meta"), arch=arch, params=MatmulParams(**STAGED | params)).kernels[0]


def alterations(issue):
    def argument(index, change):
        args = list(issue.args)
        args[index] = lift(change(args[index]))
        return [InstructionCall(issue.instruction, tuple(args))]

    family = issue.instruction.family
    yield "removed", [Comment("removed")]
    if family == "mbarrier.init":
        yield "count+1", argument(1, lambda count: count + 1)
        yield "count-1", argument(1, lambda count: count - 1)
    if family == "mbarrier.arrive":
        yield "twice", [issue, dataclasses.replace(issue)]
    if family == "mbarrier.arrive" and len(issue.args) == 2:
        yield "bytes+16", argument(1, lambda size: size + 16)
        yield "bytes-16", argument(1, lambda size: size - 16)
        yield "bytes/2", argument(1, lambda size: size // 2)
    if family == "mbarrier.wait":
        yield "parity^1", argument(1, lambda parity: parity ^ 1)
        yield "parity=0", argument(1, lambda parity: 0)
        yield "parity=1", argument(1, lambda parity: 1)
    if family == "mbarrier.wait" and issue.instruction.facts[0]:
        yield "cta-scope", [sync.barrier_wait(False)(*issue.args)]
    if family == "cp.async.arrive":
        yield "at-once", [sync.barrier_arrive(*issue.args)]
    if family in ("mbarrier.wait", "mbarrier.arrive", "cp.async.arrive"):
        yield "neighbour", argument(0, lambda address: address ^ 8)
    if family in ("bar.sync", "bar.arrive") and issue.args:
        yield "other-id", argument(0, lambda number: 3 - number)
        yield "threads-32", argument(1, lambda threads: threads - 32)
        yield "threads+32", argument(1, lambda threads: threads + 32)
    if family == "atom.add":
        yield "twice", [issue, dataclasses.replace(issue)]
        yield "neighbour", argument(1, lambda address: address + 4)
    if family == "atom.inc":
        yield "twice", [issue, dataclasses.replace(issue)]
        yield "last+1", argument(2, lambda last: last + 1)
    if family == "red.add":
        yield "relaxed", [counters.add("relaxed")(*issue.args)]
        yield "twice", [issue, dataclasses.replace(issue)]
    if family == "counter.wait":
        yield "relaxed", [counters.wait(False, "relaxed")(*issue.args)]
        yield "one-store-fewer", argument(1, lambda value: value - STORED)
        yield "one-store-more", argument(1, lambda value: value + STORED)
    if wait := {"wgmma.wait": wgmma.wait, "tma.wait": tma.wait_until_read, "cp.async.wait": memory.wait_for_copies}.get(
        family
    ):
        yield "pending+1", [wait(issue.instruction.facts[0] + 1)()]


def mutants():
    for name in KERNELS:
        seen, body = collections.Counter(), kernel_of(name).ir.body
        fixup = [x for x in walk(body) if isinstance(x, For) and x.var.name == LOOPS.get(name, "level")]
        for issue in (x for x in walk(fixup or body) if isinstance(x, InstructionCall)):
            names = {getattr(node, "name", "") for arg in issue.args for node in arg.walk()} | {issue.instruction.name}
            if names.isdisjoint(ONLY.get(name.split("-")[0], names)):
                continue
            if issue.instruction.family not in WORK or (fixup and issue.instruction.family == "st"):
                seen[issue.instruction.name] += 1
                for how, replacement in alterations(issue):
                    label = f"{name} {issue.instruction.name} {seen[issue.instruction.name]} {how}"
                    yield label, (name, issue, replacement)


MUTANTS = dict(mutants())


def fault_of(name, old, new):
    kernel = kernel_of(name)
    ir = dataclasses.replace(kernel.ir, body=rewritten(kernel.ir.body, old, new))
    source = print_cuda(ir)
    try:
        check_protocol(kernel._plan, ir, source)
    except SimulationError as error:
        printed = source.text.splitlines()
        assert error.lines and all(printed[line - 1].strip() in str(error) for line in error.lines)
        return error
    return None


@pytest.mark.parametrize("name", KERNELS)
def test_the_unchanged_kernel_passes(name):
    assert fault_of(name, None, None) is None


@pytest.mark.parametrize("label", MUTANTS)
def test_a_mutant_is_caught_or_harmless(label):
    assert (fault_of(*MUTANTS[label]) is None) == (label in HARMLESS)


def test_a_wait_for_a_cta_that_has_not_started_ends_only_if_there_is_room_for_it():
    k = Handmade()
    counter = k.code.param(CountersParam(Var("counters", "char*"), lift(4))).var
    with k.code.when(BLOCK.equals(0) & k.lane.equals(0)):
        k.code.emit(counters.wait(False)(counter, 1), memory.store("global", 32)(counter, 0))
    with k.code.when(BLOCK.equals(1) & k.lane.equals(0)):
        k.code.emit(counters.add()(counter, 1))
    ir, words = k.ir(1, 2), torch.zeros(1)
    arguments = ir, print_cuda(ir), [TensorLayout(DataType.Float, (1, 1), (1, 1))] * 2, [words, words]
    simulate(*arguments, resident=2)
    simulate(*arguments, resident=1, backwards=True)
    with pytest.raises(SimulationError, match=r"deadlock(.|\n)*CTA 0, warp 0: .* waits for 0x1 in counters\[0\]"):
        simulate(*arguments, resident=1)


def test_every_kind_of_synchronization_is_mutated():
    families = {issue.instruction.family for _, issue, _ in MUTANTS.values()}
    assert set(HANDLERS) - families == set(WORK) - {"st"}
    assert set(HARMLESS) <= set(MUTANTS)


@pytest.mark.parametrize(
    ("label", "kind", "message", "quoted"),
    [
        (
            "pingpong named_barrier_arrive 1 removed",
            "deadlock",
            "warps 4, 5, 6, 7: .* barrier 1, which has 128 of 256",
            "named_barrier_sync(",
        ),
        (
            "pingpong barrier_init 2 count+1",
            "deadlock",
            r"warp 0: .* empty\[0\] .* 5 arrivals .* has 4",
            "barrier_init(empty",
        ),
        (
            "pingpong barrier_expect 1 bytes+16",
            "deadlock",
            "expects 8,208 bytes .* 8,192 have landed",
            "barrier_expect(",
        ),
        ("pingpong barrier_expect 1 bytes/2", "barrier", "too few bytes were expected", "barrier_expect("),
        ("pingpong barrier_wait 2 parity=0", "race", r"passed on full\[0\] after 1 phase", "barrier_wait(full"),
        (
            "cooperative barrier_wait 3 removed",
            "unwritten",
            "of a_stages, which nothing has written",
            "wgmma_m64n256k16(",
        ),
        ("pingpong barrier_wait 3 removed", "race", "tma_load .* may still be writing", "ldmatrix_x4("),
        ("pingpong wgmma_wait_1 1 removed", "race", "wgmma_m64n64k16 .* may still be reading", "tma_load("),
        ("cooperative fence_async_proxy 2 removed", "fence", "no fence.proxy.async between", "stmatrix_x4("),
        ("pingpong wgmma_wait_0 1 pending+1", "accumulator", "touches acc .* in flight", "wgmma_m64n64k16("),
        ("cooperative barrier_wait 2 removed", "exit", "CTA . exits while", "barrier_arrive_in_cluster("),
        ("stream-k add_release 1 removed", "deadlock", r"0x\w+ in counters\[\d+\], which holds", "wait_for_count("),
        (
            "stream-k add_release 1 relaxed",
            "race",
            "of counters while .* may still be writing",
            "store_global_b32(",
        ),
        ("stream-k sync_warp 2 removed", "race", "of scratch while store_global_b128 .* writing", "load_global_b128("),
        ("stream-k store_global_b32 1 removed", "exit", r"ends with counters\[\d+\] at", "counter"),
        ("cooperative tma_wait_read_0 2 removed", "exit", "CTA . exits while", "tma_store("),
    ],
)
def test_a_fault_is_described_and_its_line_quoted(label, kind, message, quoted):
    error = fault_of(*MUTANTS[label])
    assert error.kind == kind and re.search(message, str(error)) and quoted in str(error)
