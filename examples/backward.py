"""The backward pass of `linear(gelu(before + bias), weight)`, as far as `before` and `bias`.

One kernel computes the data gradient, applies GELU's gradient and sums parts of each column. A small second kernel
adds those parts up into the bias gradient.
"""

import torch
import torch.nn.functional as F

import matweld


@matweld.fuse(strict=True)
def backward(gradient, weight, before, bias):
    inner = torch.ops.aten.gelu_backward(gradient @ weight, before + bias)
    return inner, inner.sum(0)


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"  # CPU tensors run in the simulator
    tokens, width, hidden = (8192, 1024, 4096) if device == "cuda" else (128, 128, 256)
    gradient, weight, before, bias = (
        torch.randn(shape, dtype=torch.bfloat16, device=device)
        for shape in [(tokens, width), (width, hidden), (tokens, hidden), (hidden,)]
    )

    print(backward.compile([gradient, weight, before, bias]).explain())
    results = backward(gradient, weight, before, bias)

    before, bias = before.float().requires_grad_(), bias.float().requires_grad_()
    F.linear(F.gelu(before + bias), weight.float()).backward(gradient.float())
    errors = [(result - x.grad).norm() / x.grad.norm() for result, x in zip(results, (before, bias), strict=True)]
    assert all(error < 2**-8 for error in errors), errors
    print(f"\nMatches PyTorch's autograd in fp32, with a relative error of at most {max(errors):.1e}.")
