"""A linear layer with a LoRA adapter, as two kernels.

The first projects x down to the adapter's rank. The second sums the layer's product and the adapter's in one
accumulator. The scale is an argument of that kernel, so another value compiles nothing.
"""

import torch
import torch.nn.functional as F

import matweld


@matweld.fuse(strict=True)
def lora(x, weight, down, up, scale):
    return F.linear(x, weight) + scale * F.linear(F.linear(x, down), up)


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"  # CPU tensors run in the simulator
    tokens, width, rank = (4096, 4096, 16) if device == "cuda" else (128, 128, 16)
    x = torch.randn(tokens, width, dtype=torch.bfloat16, device=device)
    weight, down, up = (
        torch.randn(n, k, dtype=torch.bfloat16, device=device) * k**-0.5
        for n, k in [(width, width), (rank, width), (width, rank)]
    )

    print(lora.compile([x, weight, down, up, 0.5]).explain())
    result = lora(x, weight, down, up, 0.5)

    expected = lora.__wrapped__(x.float(), weight.float(), down.float(), up.float(), 0.5)
    error = (result - expected).norm() / expected.norm()
    assert error < 2**-8, error
    print(f"\nMatches PyTorch in fp32, with a relative error of {error:.1e}.")
