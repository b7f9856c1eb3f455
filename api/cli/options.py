"""The flags that the commands share: which fusion, and which params."""

import functools
import inspect
import re
import runpy
import sys
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from matweld.codegen.target import TARGETS, Target, either
from matweld.definition import FusionDefinition
from matweld.fusion.dtypes import FP4, copyable
from matweld.fusion.errors import InputError, MatweldError
from matweld.program import Program
from matweld.request import chosen_target
from matweld.runtime.device import arch_of, is_available, target_of
from matweld.scheduler.params import FIELDS, MatmulParams
from matweld.workloads import LAYOUTS, OPS, SCALED_DTYPES, Workload


def gpu_target() -> Target | None:
    """That of the current GPU, if it runs matweld's kernels."""
    return target_of(torch.cuda.current_device()) if is_available() else None


def flagged_target(arch: str | None) -> Target:
    """What `--arch` means. All commands see the kernel that the GPU would run, even those that launch nothing."""
    device = torch.device("cuda", torch.cuda.current_device()) if is_available() else torch.device("cpu")
    return chosen_target(arch and arch.lower(), device)


def require_gpu(command: str, target: Target, otherwise: str) -> None:
    own = gpu_target()
    if own is None:
        found = f"this one is {arch_of(torch.cuda.current_device())}" if torch.cuda.is_available() else "none was found"
        raise InputError(f"{command} needs a GPU of {either(TARGETS)}, and {found}; {otherwise}")
    if own != target:
        raise InputError(
            f"--arch is {target.arch}, and {command} runs on this {own.arch}; leave it out, or {otherwise}"
        )


@dataclass(frozen=True)
class Job:
    file: Path | None
    workload: Workload | None
    target: Target
    params: MatmulParams
    batch_invariant: bool
    autotune: bool

    @property
    def label(self) -> str:
        return self.workload.label if self.workload else str(self.file)

    def load(self, device: str) -> tuple[FusionDefinition, list[Any]]:
        """The fusion, and its inputs on `device`."""
        if self.workload is not None:
            torch.backends.cuda.matmul.allow_tf32 = self.workload.dtype == "tf32"  # for the reference too
            return self.workload.definition(), self.workload.inputs(device)
        fd, inputs = self._defined
        has_fp4 = any(node.dtype is FP4 for node in fd._graph.inputs)
        return fd, [_moved(x, device, has_fp4) for x in inputs]

    @functools.cached_property
    def _defined(self) -> tuple[FusionDefinition, Sequence[Any]]:
        """The file runs once, however often its fusion is loaded."""
        assert self.file is not None
        if not self.file.exists():
            raise InputError(f"{self.file} does not exist")
        if not self.file.is_file() or self.file.suffix.lower() != ".py":
            raise InputError(f"{self.file} is not a Python file; give a .py file that defines `fd` and `inputs`")
        sys.path.insert(0, str(self.file.resolve().parent))  # as for `python FILE`
        try:
            names = runpy.run_path(str(self.file))
        except MatweldError:
            raise
        except Exception:  # Python would exit with 1, which stands for a wrong result
            raise InputError(f"{self.file} failed:\n{traceback.format_exc().rstrip()}") from None
        if not isinstance(names.get("fd"), FusionDefinition) or not isinstance(names.get("inputs"), list | tuple):
            raise InputError(
                f"{self.file} must define `fd`, a FusionDefinition, and `inputs`, a list of example inputs"
            )
        return names["fd"], names["inputs"]

    def compile(self) -> tuple[FusionDefinition, Program]:
        fd, inputs = self.load("meta")
        return fd, self.program(fd, inputs)

    def program(self, fd: FusionDefinition, inputs: Sequence[Any]) -> Program:
        return fd.compile(
            inputs, arch=self.target, params=self.params, batch_invariant=self.batch_invariant, autotune=self.autotune
        )


def _moved(x: Any, device: str, has_fp4: bool) -> Any:
    """Keeps strides and alignment, which `Tensor.to` does not. A meta tensor becomes random values.

    Beside FP4 an e4m3 tensor may hold scales, so its values are not negative.
    """
    if not isinstance(x, torch.Tensor) or x.layout is not torch.strided:
        return x
    storage = copyable(x.detach()).as_strided((x.untyped_storage().nbytes() // x.itemsize,), (1,), 0)
    if x.is_meta and device != "meta" and x.dtype is FP4.value:
        storage = torch.randint(256, storage.shape, dtype=torch.uint8, device=device)
    elif x.is_meta and device != "meta":
        values = torch.randn(storage.shape, device=device)
        storage = (values.abs() if has_fp4 and x.dtype is torch.float8_e4m3fn else values).to(x.dtype)
    return storage.to(device).view(x.dtype).as_strided(x.shape, x.stride(), x.storage_offset())


def _integers(flag: str, text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"\s*\d{1,12}(\s*[,x]\s*\d{1,12})*\s*", text, re.IGNORECASE):
        raise InputError(f"--{flag.replace('_', '-')} takes whole numbers separated by commas, not {text!r}")
    return tuple(map(int, re.findall(r"\d+", text)))


def _param_value(name: str, given: Any) -> Any:
    if not isinstance(given, str):
        return given
    if name == "mma_macro":
        return given.capitalize()
    if name == "stmatrix":
        return False if given.lower() in ("false", "none") else given.lower()
    numbers = _integers(name, given)
    return numbers * 2 if name == "operand_swizzle" and len(numbers) == 1 else numbers


def _flag(name: str, kind: Any, text: str, panel: str) -> inspect.Parameter:
    option = typer.Option(help=text, rich_help_panel=panel, show_default=False)
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind | None, option]
    )


_FILE = inspect.Parameter(
    "file",
    inspect.Parameter.KEYWORD_ONLY,
    default=None,
    annotation=Annotated[Path | None, typer.Argument(help="A Python file that defines `fd` and `inputs`.")],
)
_PROBLEM = [
    _flag("mnk", str, "M,N,K of a fusion given by flags alone.", "Fusion"),
    _flag("batch", int, "The number of products, if there is a batch axis.", "Fusion"),
    _flag("dtype", str, "bf16 (the default), fp16, tf32 for fp32 operands, e4m3 or e5m2 for FP8, or nvfp4.", "Fusion"),
    _flag("layout", str, f"{', '.join(LAYOUTS)}. The default, TN, is a linear layer.", "Fusion"),
    _flag("epilogue", str, f"{', '.join(OPS)}. The default is matmul, or for FP8 and NVFP4 blockwise.", "Fusion"),
    _flag("out_dtype", str, "bf16, fp16 or fp32. The default is the operands', or for FP8 and NVFP4 bf16.", "Fusion"),
]
_OPTIONS = [
    _flag("arch", str, f"The target: {either(TARGETS)}. The default is the GPU's, or else sm_90a.", "Params"),
    _flag("batch_invariant", bool, "Whether a row's result must not depend on how many rows came with it.", "Params"),
    _flag("autotune", bool, "Whether schedules come from the tuning file, or else from a trial on the GPU.", "Params"),
]
_PARAMS = [
    _flag(
        name,
        bool if entry.type == bool | None else int if entry.type == int | None else str,
        entry.metadata["doc"] + f" Takes {entry.metadata['legal']}." * (entry.type != bool | None),
        "Params",
    )
    for name, entry in FIELDS.items()
]


def _job(flags: dict[str, Any]) -> Job:
    file, problem = flags.pop("file"), {flag.name: flags.pop(flag.name) for flag in _PROBLEM}
    params = MatmulParams(**{name: _param_value(name, flags.pop(name)) for name in FIELDS})
    options = flagged_target(flags.pop("arch")), params, bool(flags.pop("batch_invariant")), bool(flags.pop("autotune"))
    if file is not None:
        if str(file).lower() in ("true", "false"):
            raise InputError(f"a switch takes no value such as {str(file)!r}; write --pingpong or --no-pingpong, say")
        if given := [name for name, value in problem.items() if value is not None]:
            raise InputError(f"--{given[0].replace('_', '-')} describes a fusion, and so does {file}; give one of them")
        return Job(file, None, *options)
    if problem["mnk"] is None:
        raise InputError("give a file, or a size such as --mnk 4096,4096,4096")
    sizes = _integers("mnk", problem["mnk"])
    if len(sizes) != 3:
        raise InputError(f"--mnk takes three sizes, such as 4096,4096,4096, not {problem['mnk']!r}")
    dtype, layout = (problem["dtype"] or "bf16").lower(), problem["layout"] or "TN"
    op = problem["epilogue"] or ("blockwise" if dtype in SCALED_DTYPES else "matmul")
    out_dtype = problem["out_dtype"] and problem["out_dtype"].lower()
    workload = Workload(
        "x".join(map(str, sizes)),
        op.lower(),
        dtype,
        layout.upper(),
        *sizes,
        out_dtype=out_dtype,
        batch=problem["batch"],
    )
    return Job(None, workload, *options)


def with_job(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command the shared flags, and passes them on as its first argument."""

    @functools.wraps(command)
    def wrapper(**flags: Any) -> None:
        command(_job(flags), **flags)

    own = [p.replace(kind=p.KEYWORD_ONLY) for p in list(inspect.signature(command).parameters.values())[1:]]
    parameters = [_FILE, *own, *_PROBLEM, *_OPTIONS, *_PARAMS]
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper
