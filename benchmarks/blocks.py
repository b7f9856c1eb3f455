"""Times what inputs through the pipeline and shared launches are worth to a transformer's block, and what groups cost.

It prints two tables of docs/scheduling.md, and that of grouped FP8 in docs/benchmarks.md.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from measuring import Contender, check, checked, table, times

import matweld
from matweld import MatmulParams
from matweld.cli.workloads import Workload

TOKENS = 8192
Tensor, Rows = torch.Tensor, Iterator[list[object]]


def residual(x: Tensor, w: Tensor, stream: Tensor, g: Tensor) -> Sequence[Tensor]:
    y = F.linear(x, w) + stream
    return y, y * g, (y * y).sum(1)


def norm_gradient(dz: Tensor, w: Tensor, x: Tensor, dx: Tensor) -> Sequence[Tensor]:
    dy = F.linear(dz, w)
    return dy + dx, dy - x, (dy * x).sum(0)


def swiglu_gradient(dy: Tensor, w: Tensor, gate: Tensor, up: Tensor) -> Sequence[Tensor]:
    dh = F.linear(dy, w)
    dgate, dup = torch.ops.aten.silu_backward(dh * up, gate), dh * F.silu(gate)
    return dgate, dup, (dgate * gate + dup * up).sum(1)


EPILOGUES = (
    ("A residual, a scaled copy and the rows' sums of squares", residual, 2048, 2048),
    ("", residual, 2048, 8192),
    ("A norm's gradient: two inputs, two outputs and the columns' sums", norm_gradient, 1024, 4096),
    ("", norm_gradient, 4096, 6144),
    ("SwiGLU's gradient: two inputs, two outputs and the rows' sums", swiglu_gradient, 8192, 2048),
)


def normal(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def fused(function: Callable[..., Sequence[Tensor]], inputs: list[Tensor], k: int, **params: Any) -> Contender:
    """Its results have met the accuracy rule."""
    program = matweld.fuse(function, strict=True).compile(inputs, params=MatmulParams(**params))
    check(function.__name__, program, function, inputs, k)
    return Contender(program, inputs)


def pipelined_inputs() -> Rows:
    for name, function, n, k in EPILOGUES:
        last = normal(n) if function is residual else normal(TOKENS, n)
        inputs = [normal(TOKENS, k), normal(n, k) * k**-0.5, normal(TOKENS, n), last]
        both = (fused(function, inputs, k, pipelined_inputs=on) for on in (False, True))
        yield [name, f"{n}, {k}", *times(Contender(F.linear, inputs[:2]), *both)]


def projections(x: Tensor, *weights: Tensor) -> Sequence[Tensor]:
    return [F.linear(x, w) for w in weights]


def weight_gradients(x: Tensor, *gradients: Tensor) -> Sequence[Tensor]:
    return [dy.T @ x for dy in gradients]


def one_and_three(function: Callable[..., Sequence[Tensor]], x: Tensor, others: list[Tensor], k: int) -> str:
    programs = [fused(function, [x, other], k).function for other in others]

    def apart(x: Tensor, *others: Tensor) -> list[Any]:
        return [program(x, other) for program, other in zip(programs, others, strict=True)]

    together = fused(function, [x, *others], k)
    if len(together.function.kernels) > 1:
        return "Three launches"
    return " and ".join(f"{time:.1f}" for time in times(together, Contender(apart, together.inputs)))


def shared_launches() -> Rows:
    for k, q, kv in (1024, 2048, 1024), (2048, 2048, 512), (4096, 4096, 1024):
        forward = (
            one_and_three(projections, normal(m, k), [normal(n, k) for n in (q, kv, kv)], k) for m in (16, TOKENS)
        )
        backward = one_and_three(weight_gradients, normal(TOKENS, k), [normal(TOKENS, n) for n in (q, kv, kv)], TOKENS)
        yield [f"{k}; {q}, {kv}", *forward, backward]


def grouped_fp8() -> Rows:
    for groups, *sizes in (
        (8, 32768, 4096, 7168),
        (32, 32768, 4096, 7168),
        (8, 32768, 7168, 2048),
        (128, 65536, 1536, 2048),
    ):
        work = Workload("groups", "blockwise", "e4m3", "TN", *sizes)
        dense, grouped = times(checked(work), checked(replace(work, groups=groups, routing="equal")))
        yield [groups, "x".join(map(str, sizes)), f"{dense / grouped:.2f}"]


def main() -> None:
    torch.manual_seed(0)
    print(torch.cuda.get_device_name(), end="\n\n")
    print(table(["Epilogue", "N, K", "Bare GEMM", "`pipelined_inputs=False`", "`True`"], pipelined_inputs(), 2))
    headings = ["K; N of Q, and of K and V", "M = 16", f"M = {TOKENS}", f"Weight gradients of {TOKENS} rows"]
    print(table(headings, shared_launches()))
    print(table(["Groups", "M x N x K", "Share"], grouped_fp8(), 2))


if __name__ == "__main__":
    main()
