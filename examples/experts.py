"""A mixture-of-experts layer in plain PyTorch, as two grouped GEMMs and a combine after the routing.

The first GEMM gathers each expert's tokens and computes SwiGLU. The second projects down and applies the scores.
In the combine each token gathers and sums its rows. The offsets and indices never leave the device.
"""

import torch
import torch.nn.functional as F

import matweld


@matweld.fuse
def layer(x, ids, scores, gate_up, down):
    (tokens, k), experts = ids.shape, len(down)
    chosen, order = ids.flatten().sort()
    ends = torch.histc(chosen.float(), experts, 0, experts - 1).cumsum(0, dtype=torch.int32)
    gate, up = F.grouped_mm(x[order // k], gate_up.mT, offs=ends).chunk(2, -1)
    y = F.grouped_mm(F.silu(gate) * up, down.mT, offs=ends) * scores.flatten()[order, None].to(x.dtype)
    back = torch.empty_like(order)
    back[order] = torch.arange(tokens * k, device=x.device)
    return y[back].view(tokens, k, -1).sum(1)


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"  # CPU tensors run in the simulator
    tokens, hidden, width, experts, k = (8192, 2048, 768, 128, 8) if device == "cuda" else (24, 64, 32, 4, 2)
    x = torch.randn(tokens, hidden, dtype=torch.bfloat16, device=device)
    gate_up = torch.randn(experts, 2 * width, hidden, dtype=torch.bfloat16, device=device) * hidden**-0.5
    down = torch.randn(experts, hidden, width, dtype=torch.bfloat16, device=device) * width**-0.5
    scores, ids = torch.randn(tokens, experts, device=device).softmax(-1).topk(k)

    print(layer.compile([x, ids, scores, gate_up, down]).explain())
    result = layer(x, ids, scores, gate_up, down)

    expected = layer.__wrapped__(x.float(), ids, scores, gate_up.float(), down.float())
    error = (result - expected).norm() / expected.norm()
    assert error < 2**-7, error
    print(f"\nMatches PyTorch in fp32, with a relative error of {error:.1e}.")
