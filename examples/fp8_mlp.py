"""An FP8 MLP as two kernels: a dual GEMM whose epilogue quantises the SwiGLU, and the product that takes it."""

import torch
import torch.nn.functional as F

import matweld


def linear(x, weight):
    """Each is a pair of e4m3 values and their scales."""
    return matweld.scaled_mm(x[0], weight[0].T, x[1], weight[1].T)


@matweld.fuse(strict=True)
def mlp(x, gate, up, down):
    return linear(matweld.quantize_activations(F.silu(linear(x, gate)) * linear(x, up)), down)


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"  # CPU tensors run in the simulator
    tokens, width, hidden = (8, 4096, 14336) if device == "cuda" else (8, 128, 256)
    x = torch.randn(tokens, width, device=device)
    gate, up = (torch.randn(hidden, width, device=device) * width**-0.5 for _ in range(2))
    down = torch.randn(width, hidden, device=device) * hidden**-0.5
    inputs = [matweld.quantize_activations(x), *map(matweld.quantize_weights, (gate, up, down))]

    print(mlp.compile(inputs).explain())
    result = mlp(*inputs)

    expected = F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)
    error = (result - expected).norm() / expected.norm()
    assert error < 0.1, error
    print(f"\nMatches the unquantised MLP in fp32, with a relative error of {error:.1e}.")
