"""The `problem` key, by which a tuning file knows a GEMM. It is a stored format, so its text must never change."""

import math
from collections import Counter

from matweld.codegen.expr import round_up
from matweld.fusion.formula import Apply, Formula
from matweld.fusion.partition.products import ProductOperand
from matweld.fusion.space import size_of
from matweld.lowering.gemm import Gemm
from matweld.lowering.geometry import Strided
from matweld.scheduler.arguments import OUTPUT_AXES, Access


def problem_key(gemm: Gemm) -> str:
    """Problems that are alike may share a key."""
    product = gemm.region.products[0]
    problem = gemm.variant(False, False, "").problem
    signature = problem.signature
    depths = "+".join(str(tuned_m(depth) if signature.has_ragged_k else depth) for depth in problem.depths)
    batches = f"{problem.batches} of " if problem.batches > 1 else ""
    head = f"{batches}{tuned_m(problem.m)}x{problem.n}x{depths} {signature.dtype.name} {signature.layout}"
    if signature.weight_count > 1:
        head += " dual"
    if signature.having("scales"):
        head += " scaled"
    if gemm.groups:
        head += f" grouped along {gemm.groups.cut.upper()}"
    if signature.interleaved:
        head += " interleaved"
    shared = (name for name, x in zip("ab", signature.products[-1].first, strict=True) if not x.access.batch)
    written = (
        x for visitor in signature.stores for x in visitor.arguments if x.axes == OUTPUT_AXES or x.access.is_unflattened
    )
    parts = {
        "shared": ", ".join(shared) if batches else "",
        "gathers": ", ".join(x.name.removesuffix("_index") for x in signature.having("index")),
        "before a": _prologue(gemm, product.a),
        "before b": _prologue(gemm, product.b),
        "maths": _ops(signature.epilogue),
        "heads of": str(signature.epilogue.head or ""),
        "reads": ", ".join(sorted(_tensor(x.access) for visitor in signature.loads for x in visitor.arguments)),
        "writes": ", ".join(sorted(_tensor(x.access) for x in written)),
        "reduces": ", ".join(sorted(x.axes[0].of for x in signature.having("partials"))),
        "forced": ", ".join(f"{name}={value}" for name, value in sorted(gemm.options.params.given().items())),
    }
    return "; ".join([head, *(f"{label} {text}" for label, text in parts.items() if text)])


def tuned_m(m: int) -> int:
    """The M that stands for all those that share a winner."""
    return max(16, 1 << (m - 1).bit_length()) if m <= 128 else round_up(m, 64 if m <= 512 else 128)


def _prologue(gemm: Gemm, operand: ProductOperand) -> str:
    if operand.prologue is None:
        return ""
    whole, reads = math.prod(operand.use.node.shape), []
    for use in operand.prologue.reads:
        size = size_of(tuple(Strided.of(use, gemm.region.space, gemm.placements).strides))
        reads.append(use.node.dtype.name + (" broadcast" if size < whole else ""))
    return f"{_ops(operand.prologue.maths) or 'cast'} of {', '.join(sorted(reads)) or 'numbers'}"


def _ops(maths: Formula) -> str:
    counts = Counter(term.op.name for term in maths.terms if isinstance(term, Apply))
    return ", ".join(f"{count} {name}" if count > 1 else name for name, count in sorted(counts.items()))


def _tensor(x: Access) -> str:
    name = x.dtype.name + (" unflattened" if x.is_unflattened else "")
    if x.kind != "whole":
        return f"{name} {x.kind}"
    return name + (" turned" if x.inner == 0 else "") + ("" if x.tma else " unaligned")
