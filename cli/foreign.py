"""The flags with which `banks` and `check` take a user's own kernel in the place of a fusion."""

import functools
import inspect
import json
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch

from matweld.analysis import LoadedKernel, TensorMap, load
from matweld.analysis.ptx.loading import SUFFIXES
from matweld.cli.job import flagged_target
from matweld.cli.options import flag, integers, with_parameters
from matweld.cli.output import reserved_stdout
from matweld.cli.scripts.triton_launches import analyse_launches, launches_triton
from matweld.fusion.errors import InputError

Result = TypeVar("Result")
_PANEL = "Your own kernel"
_FLAGS = [
    flag("kernel", str, "Its name, if the file has several. An instance of a template is written as in C++.", _PANEL),
    flag("grid", str, "The CTAs along x, y and z, such as 7,7.", _PANEL),
    flag("block", str, "The threads along x, y and z, such as 32,8.", _PANEL),
    flag(
        "args",
        str,
        "The arguments as JSON, such as null,null,200. null is a pointer to memory that does not matter.",
        _PANEL,
    ),
    flag("dynamic_smem", int, "The bytes of dynamic shared memory.", _PANEL),
    flag("nvcc_flags", str, "Flags for the CUDA compiler, such as '-DTILE=32 -Iinclude'.", _PANEL),
    flag("triton", bool, "Whether a script is run for its Triton kernels. By default its imports decide.", _PANEL),
]
_OF_A_FILE = ("grid", "block", "args", "dynamic_smem", "nvcc_flags", "cluster", "mnk")
_TENSOR_KEYS = {"file", "values", "shape", "dtype", "fill", "box", "swizzle", "tf32"}


class Analysed(NamedTuple, Generic[Result]):
    kernel: LoadedKernel
    options: str  # those of a Triton launch
    result: Result

    @property
    def heading(self) -> str:
        grid, block = (
            " x ".join(map(str, sizes)).removesuffix(" x 1").removesuffix(" x 1")
            for sizes in (self.kernel.grid, self.kernel.block)
        )
        options = f" ({self.options})" if self.options else ""
        return f"{self.kernel.name} for {self.kernel.arch}, grid {grid}, block {block}{options}"

    @property
    def launch(self) -> dict[str, Any]:
        """The JSON keys that name it."""
        return {"kernel": self.kernel.name} | {
            key: getattr(self.kernel, key) for key in ("grid", "block", "cluster", "dynamic_smem")
        }


@dataclass(frozen=True)
class Foreign:
    """A CUDA or PTX file with the flags of its launch, or a script that launches Triton kernels."""

    file: Path
    flags: dict[str, Any]
    arguments: tuple[str, ...]  # the script's own command line

    def analysed(self, analyse: Callable[[LoadedKernel], Result]) -> tuple[list[Analysed[Result]], list[str]]:
        """Returns each launch with its result, and the reasons why launches may have been missed."""
        found, flags = list[Analysed[Result]](), self.flags

        def add(kernel: LoadedKernel, options: str = "") -> None:
            found.append(Analysed(kernel, options, analyse(kernel)))

        if self.file.suffix.lower() == ".py":
            return found, analyse_launches(
                self.file, self.arguments, flagged_target(flags.get("arch")), flags.get("kernel"), add
            )
        sizes = {name: integers(name, flags[name]) for name in ("grid", "block", "cluster") if name in flags}
        args = _arguments(flags["args"]) if "args" in flags else None
        if "mnk" in flags:
            if len(mnk := integers("mnk", flags["mnk"])) != 3 or isinstance(args, list):
                raise InputError(
                    "--mnk takes the three sizes of a kernel that matweld printed, in the place of a list of --args"
                )
            args = dict(zip("MNK", mnk, strict=True)) | (args or {})
        others = {name: flags.get(name) for name in ("kernel", "dynamic_smem", "arch")}
        add(load(self.file, args=args, flags=flags.get("nvcc_flags", "").split(), **sizes, **others))  # type: ignore[arg-type]
        return found, []


def _arguments(text: str) -> Any:
    """The brackets around the list may be left out, and None or _ stands for null."""
    cleaned = re.sub(
        r'("[^"]*")|\b(?:none|null|_)\b', lambda found: found[1] or "null", text.strip(), flags=re.IGNORECASE
    )
    try:
        given = json.loads(f"[{cleaned}]")
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"--args takes JSON such as null,null,200, and {text!r} is not: {getattr(error, 'msg', error)}"
        ) from None
    if len(given) == 1 and isinstance(given[0], dict) and not given[0].keys() & _TENSOR_KEYS:
        return {name: _argument(value) for name, value in given[0].items()}
    return _argument(given[0] if len(given) == 1 and isinstance(given[0], list) else given)


def _argument(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_argument, value))
    if not isinstance(value, dict | str):
        return value
    fields: dict[str, Any] = {"file": value} if isinstance(value, str) else value
    if fields.keys() - _TENSOR_KEYS or len(fields.keys() & {"file", "values", "shape"}) != 1:
        raise InputError(
            f"a tensor has one of file, values and shape, and may have dtype, fill, box, swizzle and tf32; not {value}"
        )
    try:
        tensor = _tensor(fields)
    except Exception as error:  # the readers of NumPy and PyTorch raise errors of many kinds
        raise InputError(f"the tensor {json.dumps(value)} cannot be made: {error}") from None
    return (
        TensorMap(tensor, fields["box"], fields.get("swizzle", 0), bool(fields.get("tf32")))
        if "box" in fields
        else tensor
    )


def _tensor(fields: dict[str, Any]) -> torch.Tensor:
    dtype = getattr(torch, fields["dtype"]) if "dtype" in fields else None
    if "file" in fields:
        path = os.path.expanduser(fields["file"])
        tensor = (
            torch.from_numpy(np.load(path))
            if path.lower().endswith(".npy")
            else torch.load(path, "cpu", weights_only=True)
        )
        return tensor.to(dtype or tensor.dtype)
    if "values" in fields:
        tensor = torch.tensor(fields["values"], dtype=dtype)
        return tensor.int() if dtype is None and tensor.dtype == torch.int64 else tensor
    return torch.full(
        fields["shape"],
        fields.get("fill", 0),
        dtype=dtype or torch.float32,
        device="cpu" if "fill" in fields else "meta",
    )


def or_foreign(foreign_command: Callable[..., None]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Lets a command that has a job's flags take a user's own kernel too, which then goes to `foreign_command`."""
    shared = list(inspect.signature(foreign_command).parameters)[1:]

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def wrapper(**flags: Any) -> None:
            file = flags["file"] and flags["file"].expanduser()
            own = {each.name: value for each in _FLAGS if (value := flags.pop(each.name)) is not None}
            is_file = bool(file) and file.suffix.lower() in SUFFIXES
            if not is_file and not (file and own.get("triton", launches_triton(file))):
                _refuse(own.keys() - {"triton"}, "a fusion; it is for a .cu or .ptx file")
                return command(**flags)
            passed, extra = {name: flags.pop(name) for name in shared}, tuple(flags.pop("context").args)
            own |= {name: value for name, value in flags.items() if value not in (None, False) and name != "file"}
            _refuse(own.keys() - {"kernel", "arch", *(_OF_A_FILE if is_file else ["triton"])}, str(file))
            if is_file and extra:
                raise InputError(f"{extra[0]!r} is one argument too many; sizes and --args have commas and no spaces")
            with reserved_stdout():
                foreign_command(Foreign(file, own, extra), **passed)

        return with_parameters(wrapper, [*inspect.signature(command).parameters.values(), *_FLAGS])

    return decorate


def _refuse(names: set[str], subject: str) -> None:
    if names:
        raise InputError(f"--{min(names).replace('_', '-')} does not apply to {subject}")
