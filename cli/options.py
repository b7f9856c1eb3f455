"""The flags that the commands share: which fusion, and which params."""

import contextlib
import functools
import inspect
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from matweld.cli.job import Job, flagged_target
from matweld.cli.output import reserved_stdout
from matweld.cli.workloads import LAYOUTS, OPS, Workload, default_layout, default_op
from matweld.codegen.target import TARGETS, Target, either
from matweld.fusion.errors import InputError
from matweld.runtime.device import arch_of, is_available
from matweld.scheduler.params import FIELDS, MatmulParams


def gpu_target() -> Target | None:
    """Returns the current GPU's target, if it runs matweld's kernels."""
    return flagged_target(None) if is_available() else None


def require_gpu(command: str, target: Target, otherwise: str) -> None:
    own = gpu_target()
    if own is None:
        found = f"this one is {arch_of(torch.cuda.current_device())}" if torch.cuda.is_available() else "none was found"
        raise InputError(f"{command} needs a GPU of {either(TARGETS)}, and {found}; {otherwise}")
    if own != target:
        raise InputError(
            f"--arch is {target.arch}, and {command} runs on this {own.arch}; leave it out, or {otherwise}"
        )


def integers(name: str, text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"\s*\d{1,18}(\s*[,x]\s*\d{1,18})*\s*", text, re.IGNORECASE):
        raise InputError(f"--{name.replace('_', '-')} takes whole numbers separated by commas, not {text!r}")
    return tuple(map(int, re.findall(r"\d+", text)))


def param_value(name: str, given: Any) -> Any:
    if not isinstance(given, str):
        return given
    if name == "mma_macro":
        return given.capitalize()
    if name == "stmatrix":
        return False if given.lower() in ("false", "none") else given.lower()
    numbers = integers(name, given)
    return numbers * 2 if name == "operand_swizzle" and len(numbers) == 1 else numbers


_parameter = functools.partial(inspect.Parameter, kind=inspect.Parameter.KEYWORD_ONLY, default=None)


def flag(name: str, kind: Any, text: str, panel: str) -> inspect.Parameter:
    option = typer.Option(help=text, rich_help_panel=panel, show_default=False)
    return _parameter(name, annotation=Annotated[kind | None, option])


_SCRIPT = typer.Argument(help="A script with a fused function or a FusionDefinition. Its own arguments go after --.")
_FILE = _parameter("file", annotation=Annotated[Path | None, _SCRIPT])
_CONTEXT = _parameter("context", annotation=typer.Context)
_PROBLEM = [
    flag("mnk", str, "M,N,K of a fusion given by flags alone.", "Fusion"),
    flag("batch", int, "The batch size of a batched matmul.", "Fusion"),
    flag("groups", int, "The groups of a grouped matmul. They cut M, or for weight_gradient K.", "Fusion"),
    flag("routing", str, "The groups' sizes: uneven (the default), which are drawn, or equal.", "Fusion"),
    flag("dtype", str, "bf16 (the default), fp16, tf32 for fp32 operands, e4m3 or e5m2 for FP8, or nvfp4.", "Fusion"),
    flag("layout", str, f"{', '.join(LAYOUTS)}. The default, TN, is a linear layer.", "Fusion"),
    flag("epilogue", str, f"{', '.join(OPS)}. The default is matmul, or for FP8 and NVFP4 blockwise.", "Fusion"),
    flag("out_dtype", str, "bf16, fp16 or fp32. The default is the operands', or for FP8 and NVFP4 bf16.", "Fusion"),
]
_OPTIONS = [
    flag("arch", str, f"The target: {either(TARGETS)}. The default is the GPU's, or else sm_90a.", "Params"),
    flag("batch_invariant", bool, "Whether a row's result must be the same for any number of rows.", "Params"),
    flag("autotune", bool, "Whether schedules come from the tuning file, or else from timing on the GPU.", "Params"),
]
_PARAMS = [
    flag(
        name,
        bool if entry.type == bool | None else int if entry.type == int | None else str,
        entry.metadata["doc"] + ("" if entry.type == bool | None else f" Takes {entry.metadata['legal']}."),
        "Params",
    )
    for name, entry in FIELDS.items()
]


def _job(flags: dict[str, Any]) -> Job:
    file, problem = flags.pop("file"), {each.name: flags.pop(each.name) for each in _PROBLEM}
    params = MatmulParams(**{name: param_value(name, flags.pop(name)) for name in FIELDS})
    arch, extra = flags.pop("arch") or None, flags.pop("context").args
    options = arch, params, bool(flags.pop("batch_invariant")), bool(flags.pop("autotune"))
    flagged_target(arch)  # a mistake shows before a script runs
    for word in str(file), *extra[:1]:
        if word.lower() in ("true", "false"):
            raise InputError(f"a switch takes no value such as {word!r}; write --pingpong or --no-pingpong, say")
    if extra and sys.argv[-len(extra) - 1] != "--":
        raise InputError(f"{extra[0]!r} is one argument too many; give one file, and a script's own arguments after --")
    if file is not None:
        if given := [name for name, value in problem.items() if value is not None]:
            raise InputError(f"--{given[0].replace('_', '-')} describes a fusion, and so does {file}; give one of them")
        return Job(Path(os.path.expanduser(file)), None, *options, tuple(extra))
    if problem["mnk"] is None:
        raise InputError("give a file, or a size such as --mnk 4096,4096,4096")
    sizes = integers("mnk", problem["mnk"])
    if len(sizes) != 3:
        raise InputError(f"--mnk takes three sizes, such as 4096,4096,4096, not {problem['mnk']!r}")
    dtype = (problem["dtype"] or "bf16").lower()
    op = (problem["epilogue"] or default_op(dtype)).lower()
    layout, name = (problem["layout"] or default_layout(op)).upper(), "x".join(map(str, sizes))
    others = {key: problem[key] for key in ("batch", "groups")}
    others |= {key: problem[key].lower() for key in ("out_dtype", "routing") if problem[key]}
    return Job(None, Workload(name, op, dtype, layout, sizes[0], sizes[1], sizes[2], **others), *options)


def with_job(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command the shared flags, and passes them on as its first argument."""

    @functools.wraps(command)
    def wrapper(**flags: Any) -> None:
        job = _job(flags)
        is_for_a_program = flags.get("as_json", True)  # only `print`, whose result is source code, has no --json
        with reserved_stdout() if job.file and is_for_a_program else contextlib.nullcontext():
            command(job, **flags)

    own = [p.replace(kind=p.KEYWORD_ONLY) for p in list(inspect.signature(command).parameters.values())[1:]]
    return with_parameters(wrapper, [_CONTEXT, _FILE, *own, *_PROBLEM, *_OPTIONS, *_PARAMS])


def with_parameters(command: Callable[..., None], parameters: list[inspect.Parameter]) -> Callable[..., None]:
    """Typer makes a command's flags from its signature, which these replace."""
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return command
