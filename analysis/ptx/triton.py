"""The launch of a compiled Triton kernel. Triton itself is not imported."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from matweld.analysis.ptx.arguments import SWIZZLES, TensorMap
from matweld.analysis.ptx.program import Program
from matweld.analysis.ptx.syntax import Module, parse
from matweld.fusion.errors import InputError


def is_compiled(source: Any) -> bool:
    if hasattr(source, "warmup") and not hasattr(source, "asm"):
        raise InputError(
            "a Triton kernel must be compiled first: pass what its launch, its warmup or triton.compile returns"
        )
    return hasattr(source, "asm") and hasattr(source, "metadata")


def module_of(compiled: Any) -> Module:
    """A kernel from Triton's cache names the file that it was first compiled from, which may have moved since."""
    module = parse(compiled.asm["ptx"], f"{compiled.metadata.name}.ptx")
    if (function := getattr(getattr(compiled.src, "fn", None), "fn", None)) and 1 in module.files:
        old, module.files[1] = Path(module.files[1]).name, function.__code__.co_filename
        new = Path(module.files[1]).name
        module.comments = {line: text.replace(f" {old}:", f" {new}:") for line, text in module.comments.items()}
    return module


def _flattened(types: Any, values: Any) -> Iterator[tuple[str, Any]]:
    for kind, value in zip(types, values, strict=True):
        yield from _flattened(kind, value) if isinstance(kind, tuple) else [(kind, value)]


def _described(descriptor: Any, meta: dict[str, Any] | None) -> list[Any]:
    """A TensorDescriptor becomes a tensor map, or on a card with no TMA a pointer, and then its sizes and strides."""
    base, sizes = descriptor.base, [*descriptor.shape, *descriptor.strides]
    if meta is None:
        return [base, *sizes, getattr(descriptor, "padding", "") == "nan", *sizes]
    tensor = base.as_strided(descriptor.shape, descriptor.strides)
    return [TensorMap(tensor, meta["block_size"], SWIZZLES[meta["swizzle"]]), *sizes]


def launch_of(compiled: Any, program: Program, given: dict[str, Any], args: Any) -> tuple[dict[str, Any], Any]:
    """`args` may be those of the Python call, with or without its constants, or one for each parameter of the PTX."""
    metadata, signature = compiled.metadata, list(getattr(compiled.src, "signature", {}).values())
    own: dict[str, Any] = {"dynamic_smem": metadata.shared}
    if metadata.num_ctas > 1 and given["grid"] is not None:  # each of Triton's programs is then a cluster
        first, *others = given["grid"] if isinstance(given["grid"], tuple | list) else [given["grid"]]
        given["grid"], own["cluster"] = (first * metadata.num_ctas, *others), metadata.num_ctas
    if not isinstance(args, tuple | list):
        return own, args
    count, variable = len(program.linked.params), [kind for kind in signature if kind != "constexpr"]
    is_call = len(args) == len(signature) and (len(args) != count or any(x is not None for x in args[len(variable) :]))
    types = signature if is_call else variable if len(args) == len(variable) else None
    if types is None:
        return own, args
    metas, flat = iter(getattr(metadata, "tensordesc_meta", None) or []), list[Any]()
    for kind, value in _flattened(types, args):
        if kind.startswith("tensordesc"):
            flat += _described(value, next(metas, None))
        elif kind.startswith("fp"):
            flat.append(float(value))
        elif kind != "constexpr":
            flat.append(getattr(value, "base", value) if hasattr(value, "data_ptr") else value)
    return own, flat + [None] * (count - len(flat))  # Triton adds pointers to scratch memory
