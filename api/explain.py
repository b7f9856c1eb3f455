"""Describes a program: what each kernel computes, what stayed in PyTorch, and why."""

import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

from matweld.codegen.target import Target
from matweld.formula import formula, typed
from matweld.fusion.errors import counted
from matweld.fusion.grouped import Gather
from matweld.fusion.ir import Matmul, Node, Reduction, viewed
from matweld.runtime.steps import (
    CopyStep,
    EmptyStep,
    GemmStep,
    KernelCopyStep,
    KernelStep,
    RowStep,
    Step,
    TorchStep,
    ZerosStep,
)
from matweld.scheduler.params import MatmulParams
from matweld.scheduler.search.reasons import account_of

WIDTH = 116
SIZES = "m", "n", "k", "batches"
Report = dict[str, Any]
_NO_BREAK = "\N{NO-BREAK SPACE}"


def describe(steps: Sequence[Step]) -> list[Report]:
    """Returns the steps as `matweld explain --json` prints them."""
    return [report for step in steps for report in _reports(step)]


def explain(steps: Sequence[Step], target: Target, verbose: bool) -> str:
    reported = [(step, report) for step in steps for report in _reports(step)]
    kinds = [report["kind"] for _, report in reported]
    kernels = counted(kinds.count("gemm") + kinds.count("plain"), "kernel")
    copies = "1 copy" if kinds.count("copy") == 1 else f"{kinds.count('copy')} copies"
    ops = counted(kinds.count("pytorch"), "op")
    lines = [f"{kernels}, {copies}, {ops} in PyTorch. Target: {target.arch} with {target.sm_count} SMs."]
    fused = ((node, step.fused) for step in steps if isinstance(step, KernelStep) for node in step.fused)
    finished = (node for node, own in fused if isinstance(node, Reduction) and node.args[0] not in own)
    partial = (x for node in finished if not node.is_product for x in (node.args[0], *node.args[2:]))
    in_gemms = {node for step in steps if isinstance(step, GemmStep) for node in step.fused}
    reduced = {viewed(x) for x in partial} & in_gemms
    reduced |= {viewed(x.args[0]) for step in steps if isinstance(step, RowStep) for x in step.sums}
    for number, (step, report) in enumerate(reported, start=1):
        lines += ["", f"Step {number}{_heading(report)}"]
        lines += map(_wrapped, _details(step, report, reduced))
        if report.get("source_line"):
            lines.append(f"  Source: {report['source_line']}")
        if verbose and report["kind"] == "gemm":
            lines += map(_wrapped, _reasons(report))
    return "\n".join(lines)


def _wrapped(text: str) -> str:
    filled = textwrap.fill(text, WIDTH, initial_indent="  ", subsequent_indent="      ", break_on_hyphens=False)
    return filled.replace(_NO_BREAK, " ")


def _heading(report: Report) -> str:
    match report["kind"]:
        case "pytorch":
            return f", in PyTorch: {report['op']}"
        case "empty":
            return f": {report['op']} is empty, so nothing runs."
        case "copy":
            maker = f"the kernel {report['kernel']}" if report["kernel"] else "PyTorch"
            return f": {report['tensor']} is copied first, by {maker}: {report['reason']}."
        case "plain":
            return f", the kernel {report['kernel']}."
    return f", the kernel {report['kernel']}: {_sizes(report)}, layout {report['layout']}."


def _sizes(report: Report) -> str:
    batch = f"a batch of {report['batches']} with " if report["batches"] > 1 else ""
    if report.get("groups") is not None:
        batch = f"a grouped product, {counted(report['groups'], 'group')} along {report['cut']}, with "
    return f"{batch}M, N, K = {report['m']}, {report['n']}, {report['k']}"


def _details(step: Step, report: Report, reduced: set[Node]) -> Iterator[str]:
    """`reduced` holds the values that an epilogue or a row pass reduces in part, for a second kernel to finish."""

    def tensors(nodes: Sequence[Node], partial: Sequence[Node] = ()) -> str:
        whole = [typed(node).replace(" ", _NO_BREAK) for node in nodes]
        return ", ".join([*whole, *(f"partial reductions of {node.name}" for node in partial)]) or "no tensor"

    if isinstance(step, TorchStep):
        yield f"Not fused, because {step.reason}."
        yield f"Reads {tensors([arg for arg in step.node.args if not arg.is_scalar])}. Writes {tensors([step.node])}."
    elif isinstance(step, KernelStep) and report["kind"] != "copy" and not step.fused:
        yield from step.notes
    elif isinstance(step, GemmStep) and step.parts:
        along = "M" if step.m > max(part.m * part.batches for part in step.parts) else "N"
        yield f"Its parts are {len(step.parts)} GEMMs that share an operand, and {along} counts over all of them."
        for number, (part, own) in enumerate(zip(step.parts, report["parts"], strict=True)):
            yield f"Part {number}: {_sizes(own)}."
            yield from (f"  {line}" for line in _details(part, report, reduced))
        yield _schedule(step.kernel.params, report["predicted_microseconds"])
        yield from step.notes
    elif isinstance(step, KernelStep) and report["kind"] != "copy":
        stored = {*(output.base for output in step.outputs), *step.in_place}
        statements, inputs, results = formula(step.fused, stored | reduced)
        yield f"Fused: {'; '.join(statements)}"
        finishes = not isinstance(step, GemmStep | RowStep) and any(isinstance(op, Reduction) for op in step.fused)
        finished = [x for x in inputs if finishes and x in reduced]
        reads = tensors([x for x in inputs if x not in finished], finished)
        writes = tensors([x for x in results if x in stored or x not in reduced], [x for x in results if x in reduced])
        yield f"Reads {reads}. Writes {writes}."
        yield from _gathers(step)
        if isinstance(step, GemmStep) and not step.joins:
            yield _schedule(step.kernel.params, report["predicted_microseconds"])
        yield from step.notes


def _gathers(step: KernelStep) -> Iterator[str]:
    operands = {viewed(arg) for node in step.fused if isinstance(node, Matmul) for arg in node.args}
    for node in (node for node in step.fused if isinstance(node, Gather)):
        source, index = (viewed(arg).name for arg in node.args)
        place = "in the load of an operand" if node in operands else "in the epilogue"
        where = place if isinstance(step, GemmStep) else "as it sums them"
        yield f"It gathers the rows of {source} by {index} {where}, so {node.name} is never in memory."


def _schedule(params: MatmulParams, microseconds: float | None) -> str:
    assert params.cta_tile and params.warp_tile
    parts = [f"tile {'x'.join(map(str, params.cta_tile))}", f"{params.stages} stages"]
    if params.pingpong:
        parts.append("ping-pong")
    elif str(params.mma_macro).startswith("Hopper") and params.warp_tile != params.cta_tile:
        parts.append("cooperative")
    if params.persistent:
        parts.append("persistent")
    if params.split_k != 1:
        parts.append(f"split-K {params.split_k}")
    if params.stream_k:
        parts.append("stream-K")
    if params.cluster and params.cluster != (1, 1):
        parts.append(f"cluster {params.cluster[0]}x{params.cluster[1]}")
    if params.pipelined_inputs:
        parts.append("pipelined inputs")
    if params.swap_ab:
        parts.append("swap-AB")
    predicted = "" if microseconds is None else f"; predicted {microseconds:.1f} microseconds"
    return f"Schedule: {', '.join(parts)}{predicted}."


def _reasons(report: Report) -> Iterator[str]:
    yield report["estimate"]
    for choice in report["choices"]:
        yield f"{choice['param']}={choice['value']!r}: {choice['reason']}"
    if report["runners_up"]:
        yield f"Next best: {'; '.join(report['runners_up'])}."
    yield from report["passed_over"]


def _reports(step: Step) -> list[Report]:
    """Views and scalar arithmetic cost the GPU nothing, so they get no report."""
    match step:
        case TorchStep(node) if step.is_work:
            return [{"kind": "pytorch", "op": repr(node), "reason": step.reason, "source_line": node.source_line}]
        case EmptyStep() if 0 in step.shape:  # any other is memory for kernels to fill
            return [{"kind": "empty", "op": repr(step.node)}]
        case CopyStep():
            return [_copy(step.name, step.reason)]
        case ZerosStep():
            return [_copy(step.name, "K is 0, so zeros stand in for it")]
        case KernelCopyStep():
            return [_copy(copy.name, copy.reason, step.kernel.ir.name) for copy in step.copies]
        case KernelStep():
            report = _gemm(step) if isinstance(step, GemmStep) else {"kind": "plain"}
            fused, line = list(map(repr, step.fused)), step.source_line
            return [report | {"kernel": step.kernel.ir.name, "fused": fused, "notes": step.notes, "source_line": line}]
    return []


def _copy(tensor: str, reason: str, kernel: str | None = None) -> Report:
    return {"kind": "copy", "tensor": tensor, "reason": reason, "kernel": kernel}


def _gemm(step: GemmStep) -> Report:
    chosen = step.kernel._schedule
    account = account_of(chosen, step.m)
    product = next(node for node in step.fused if node.is_product)
    offsets = product.offsets if isinstance(product, Matmul) else None
    return {
        "kind": "gemm",
        "groups": offsets.shape[0] if offsets else None,
        "cut": ("M" if len(product.args[1].shape) == 3 else "K") if offsets else None,
        **{size: getattr(step, size) for size in SIZES},
        "parts": [{size: getattr(x, size) for size in SIZES} | {"fused": [*map(repr, x.fused)]} for x in step.parts],
        "layout": chosen.plan.signature.layout,
        "predicted_microseconds": account.microseconds,
        "estimate": account.summary,
        "choices": [
            {"param": name, "value": value, "forced": name in chosen.forced.given(), "reason": account.reasons[name]}
            for name, value in step.kernel.params.given().items()
        ],
        "runners_up": account.runners_up,
        "passed_over": account.passed_over,
    }
