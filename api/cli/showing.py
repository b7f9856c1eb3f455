"""The commands that show a fusion and its schedule."""

import enum
from typing import Annotated

import typer

from matweld.cli.options import Job, with_job
from matweld.cli.output import Json, kernels_of, print_json, stderr
from matweld.explain import describe


class Form(enum.StrEnum):
    maths = "maths"
    ir = "ir"
    cuda = "cuda"
    ptx = "ptx"


@with_job
def print_(
    job: Job, form: Annotated[Form, typer.Option(case_sensitive=False, help="What to print.")] = Form.cuda
) -> None:
    """Print a fusion as maths, or its kernels as IR, CUDA or PTX."""
    fd, program = job.compile()
    if form is Form.maths:
        print(fd)
        return
    with stderr.status("Compiling"):
        texts = [str(getattr(kernel, form.value)) for kernel in kernels_of(program)]
    print("\n".join(texts))


@with_job
def explain(job: Job, as_json: Json = False) -> None:
    """Say what fused and what did not, and why each param has its value."""
    _, program = job.compile()
    if as_json:
        print_json(True, arch=job.target.arch, steps=describe(program._steps))
    else:
        print(program.explain())
