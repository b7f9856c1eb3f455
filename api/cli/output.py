"""What the commands share in printing. Results go to stdout, and progress and messages to stderr."""

import json
from typing import Annotated, Any

import typer

from matweld.fusion.errors import InputError
from matweld.kernel import Kernel
from matweld.program import Program
from matweld.tuning.trial import stderr as stderr

Json = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]
Simulate = Annotated[bool, typer.Option("--simulate", help="Use the simulator even if there is a GPU.")]


def kernels_of(program: Program) -> list[Kernel]:
    if not program.kernels:
        raise InputError("this fusion has no generated kernel; `matweld explain` says why")
    return program.kernels + program.copy_kernels


def print_json(ok: bool, **fields: Any) -> None:
    """`ok` says whether the command exits with 0. JSON has no infinity and no NaN, so they become null."""
    finite = json.loads(json.dumps({"ok": ok} | fields), parse_constant=lambda _: None)
    print(json.dumps(finite, indent=2))
