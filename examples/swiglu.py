"""SwiGLU as one kernel: a dual GEMM loads x once for both weights, and neither product reaches memory."""

import torch
import torch.nn.functional as F

import matweld


@matweld.fuse(strict=True)
def swiglu(x, gate, up):
    return F.silu(F.linear(x, gate)) * F.linear(x, up)


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"  # CPU tensors run in the simulator
    tokens, width, hidden = (4096, 4096, 14336) if device == "cuda" else (128, 128, 256)
    x = torch.randn(tokens, width, dtype=torch.bfloat16, device=device)
    gate, up = (torch.randn(hidden, width, dtype=torch.bfloat16, device=device) * width**-0.5 for _ in range(2))

    print(swiglu.compile([x, gate, up]).explain())
    result = swiglu(x, gate, up)

    expected = swiglu.__wrapped__(x.float(), gate.float(), up.float())
    error = (result - expected).norm() / expected.norm()
    assert error < 2**-8, error
    print(f"\nMatches PyTorch in fp32, with a relative error of {error:.1e}.")
