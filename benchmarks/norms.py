"""Times an MLP and the projection before it under the backend, with its norm folded and as a pass. Needs a GPU.

python benchmarks/norms.py [--profile]
"""

import argparse
import functools
from collections.abc import Callable
from unittest import mock

import torch
import torch.nn.functional as F
from turns import Row, profile, race, take_turns

from matweld.frontends.aten.rewrites.norms.prices import UNLESS_WEIGHTS_ARE_LARGER
from matweld.frontends.inductor import backend

TOKENS, ROUNDS, CALLS = 32768, 7, 3
BLOCKS = [  # the norm, its width, and that of the activation
    ("RMSNorm", 1024, 3072),
    ("RMSNorm", 2048, 8192),
    ("LayerNorm", 1024, 4096),
    ("LayerNorm", 2048, 8192),
    ("LayerNorm", 2048, 512),
]
FORMS = UNLESS_WEIGHTS_ARE_LARGER, None  # folded, and as a pass


def block(norm: str, *tensors: torch.Tensor) -> torch.Tensor:
    attended, residual, out, g, b, gate, up, bias, down = tensors
    x = F.linear(attended, out) + residual
    if norm == "LayerNorm":
        return x + F.linear(F.gelu(F.linear(F.layer_norm(x, g.shape, g, b), up, bias)), down)
    y = F.rms_norm(x, g.shape, g)
    return x + F.linear(F.silu(F.linear(y, gate)) * F.linear(y, up), down)


def prepared(norm: str, width: int, hidden: int, trains: bool, profiles: bool) -> Callable[[], Row]:
    def normal(*shape: int, scale: float = 1.0) -> torch.Tensor:
        return (torch.randn(shape, device="cuda") * scale).bfloat16().requires_grad_(trains)

    def weight(rows: int, columns: int) -> torch.Tensor:
        return normal(rows, columns, scale=columns**-0.5)

    tensors = [normal(TOKENS, width), normal(TOKENS, width), weight(width, width), normal(width), normal(width)]
    tensors += [weight(hidden, width), weight(hidden, width), normal(hidden), weight(width, hidden)]

    def call(compiled: Callable[..., torch.Tensor]) -> None:
        result = compiled(norm, *tensors)
        if trains:
            torch.autograd.grad(result, tensors, tensors[0].detach(), allow_unused=True)

    calls = []
    for prices in FORMS:  # a backend of its own for each, or Dynamo would reuse the first one's code
        compiled = torch.compile(block, backend=lambda *graph: backend.compile_graph(*graph), dynamic=False)
        calls.append(functools.partial(call, compiled))
        with mock.patch.object(backend, "WHERE_IT_PAYS", prices):
            calls[-1]()

    def measure() -> Row:
        times = race(calls, ROUNDS, CALLS)
        if profiles:
            print(*map(profile, calls), sep="\n", flush=True)
        return {"milliseconds": times}

    return measure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--profile", action="store_true", help="print each kernel's time")
    profiles = parser.parse_args().profile
    jobs = {
        (" ".join(map(str, case)), kind): functools.partial(prepared, *case, kind == "training", profiles)
        for case in BLOCKS
        for kind in ("forward", "training")
    }
    for row in take_turns(jobs):
        if "error" in row:
            raise SystemExit(1)
        folded, apart = row["milliseconds"]
        figures = f"folded {folded:.3f} ms, with a pass {apart:.3f}, speed {apart / folded:.3f}"
        print(f"{row['name']} {row['pass']} on {row['card']}: {figures}", flush=True)


if __name__ == "__main__":
    main()
