"""A kernel's name: its kind, what it computes, its tile, and a digest of its code."""

import hashlib
import re
from collections.abc import Iterator, Sequence

from matweld.codegen.instructions.mma import KINDS
from matweld.codegen.ir import KernelIR
from matweld.fusion.formula import Apply, Formula, Read
from matweld.scheduler.elementwise.finish import FinishSignature
from matweld.scheduler.epilogue.reducers import Plain
from matweld.scheduler.epilogue.tensors import TensorStore
from matweld.scheduler.problem import Signature

MAX_WORDS = 8


def kernel_name(kernel: KernelIR, text: str, signature: object) -> str:
    """The scheduler's own name has the kind and any tile. A comment in `text`, which is the CUDA, changes no name."""
    kind, tile = re.fullmatch(r"(.*?)(_\d+x\d+x\d+)?", kernel.name).groups("")  # type: ignore[union-attr]
    words = list(dict.fromkeys(_of_gemm(signature) if isinstance(signature, Signature) else _of_other(signature)))
    code = " ".join(re.sub(r"(?m)(^|\s)// .*", "", text).split())
    digest = hashlib.sha256(f"{kernel.fmad} {code}".encode()).hexdigest()[:6]
    return "_".join([kind, *words[:MAX_WORDS]]) + f"{tile}_{digest}"


def _of_gemm(signature: Signature) -> Iterator[str]:
    yield "nvfp4" if signature.is_nvfp4 else KINDS[signature.dtype]
    forms = {
        "grouped": signature.ragged,
        "gather": signature.gathered_side is not None,
        "dual": signature.weight_count > 1,
        f"sum{len(signature.products)}": len(signature.products) > 1,
        "prologue": signature.prologue,
        f"heads{signature.epilogue.head}": signature.epilogue.head,
    }
    yield from (word for word, applies in forms.items() if applies)
    if signature.parts:
        yield f"parts{len(signature.parts)}"
        yield from (word for part in signature.parts for word in _of_gemm(part))
        return
    along_n = "row" if signature.weight_side else "column"
    yield from _ops(signature.epilogue, [load.arguments[-1].access.kind == along_n for load in signature.loads])
    for store in (x for x in signature.stores if x.takes):  # as in "partial0 = reduce(add, {})"
        if call := re.search(r"= (\w+)\((\w*)", store.describe()):
            yield "_".join(filter(None, call.groups()))
        elif not isinstance(store, TensorStore):
            yield _class_word(store)


def _of_other(signature: object) -> Iterator[str]:
    if isinstance(signature, FinishSignature):
        reducer = signature.reducer
        yield f"reduce_{reducer.op.name}" if isinstance(reducer, Plain) else _class_word(reducer)
    for part in getattr(signature, "__dict__", {}).values():
        if isinstance(part, Formula):
            yield from _ops(part, ())


def _class_word(instance: object) -> str:
    return "_".join(re.findall("[A-Z][a-z0-9]*", type(instance).__name__)).lower()


def _ops(maths: Formula, is_bias: Sequence[bool]) -> Iterator[str]:
    """`is_bias` says which of the formula's reads are vectors along N."""
    biases = [Read(index) for index, own in enumerate(is_bias) if own]
    for term in maths.terms:
        if isinstance(term, Apply):
            yield "bias" if term.op.name == "add" and any(maths.terms[x] in biases for x in term.args) else term.op.name
