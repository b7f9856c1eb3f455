"""Norms between products, as people spell them, and inputs like a real residual stream's."""

import torch
import torch.nn.functional as F
from helpers import differentiate, widened

from matweld.accuracy import judge

ROWS, WIDTH, HIDDEN = 96, 64, 48


def wide(x):
    return x.to(torch.promote_types(x.dtype, torch.float32))


def llama_norm(x, g, _):
    return g * (wide(x) * torch.rsqrt(wide(x).pow(2).mean(-1, keepdim=True) + 1e-6)).to(g.dtype)


def gemma_norm(x, g, _):
    return (wide(x) / (wide(x) * wide(x)).mean(-1, keepdim=True).add(1e-6).sqrt() * (1.0 + wide(g))).to(g.dtype)


def rms_norm(x, g, _):
    return F.rms_norm(x, x.shape[-1:], g.to(x.dtype), 1e-6).to(g.dtype)


def bare_rms_norm(x, g, _):
    return F.rms_norm(x, x.shape[-1:], None, 1e-6).to(g.dtype)


def layer_norm(x, g, b):
    return F.layer_norm(x, x.shape[-1:], g.to(x.dtype), b.to(x.dtype)).to(g.dtype)


def spelled_layer_norm(x, g, b):
    centred = wide(x) - wide(x).mean(-1, keepdim=True)
    return (centred * torch.rsqrt(centred.square().mean(-1, keepdim=True) + 1e-5) * g + b).to(g.dtype)


def unbiased_layer_norm(x, g, _):
    mean, variance = wide(x).mean(-1, keepdim=True), wide(x).var(-1, keepdim=True)
    return ((wide(x) - mean) / (variance + 1e-5).sqrt() * g).to(g.dtype)


SPELLINGS = llama_norm, layer_norm, rms_norm, spelled_layer_norm, gemma_norm, unbiased_layer_norm, bare_rms_norm


def gated(norm):
    def block(a, out, residual, g, b, gate, up, down):
        x = F.linear(a, out) + residual
        y = norm(x, g, b)
        return x, F.linear(F.silu(F.linear(y, gate)) * F.linear(y, up), down)

    return block


def projected(norm):
    def block(a, out, residual, g, b, gate, *_):
        return [F.linear(norm(F.linear(a, out) + residual, g, b), gate)]

    return block


def biased(norm):
    def block(a, out, residual, g, b, gate, up, down):
        x = F.linear(a, out) + residual
        return x, F.linear(F.gelu(F.linear(norm(x, g, b), gate, up[:, 0] * 8)), down)

    return block


def packed(norm):
    def block(a, out, residual, g, b, gate, up, down):
        x = F.linear(a, out) + residual
        left, right = F.linear(norm(x, g, b), torch.cat([gate, up])).chunk(2, -1)
        return x, F.linear(F.silu(left) * right, down)

    return block


def inputs_for(device, dtype=torch.bfloat16, rows=ROWS, width=WIDTH):
    def normal(*shape, scale=1.0):
        return torch.randn(shape, device=device) * scale

    a, out, residual = normal(2, rows // 2, 32), normal(width, 32, scale=0.2), normal(2, rows // 2, width)
    weights = [normal(*shape, scale=0.125) for shape in ((HIDDEN, width), (HIDDEN, width), (width, HIDDEN))]
    return [x.to(dtype) for x in (a, out, residual, 1 + normal(width, scale=0.3), normal(width, scale=0.3), *weights)]


def with_massive_channels(inputs):
    """Two channels in the tens of thousands. Their weights are small, as in pretrained models."""
    inputs[2][..., 5:7] *= 20_000
    inputs[3][5], inputs[3][6], inputs[3][9] = 0.002, 0.003, 6
    return inputs


def with_dominant_channel(inputs):
    """Eager normalises this channel to the root of the width, with no error."""
    inputs[2][..., 5] = inputs[2][..., 5] * 3000 + 30_000
    inputs[3][5] = 1.3
    return inputs


def with_overflow(inputs):
    inputs[2][..., 5] += 30_000
    inputs[3][5] = 4
    return inputs


def with_large_mean(inputs):
    inputs[2] += 45
    return inputs


def with_wide_mean(inputs):
    inputs[2] = inputs[2].float() + 3000
    return inputs


def verdicts(ours, function, inputs, trains):
    """Of the accuracy rule, for the results and for the gradients that the function has."""

    def results(f, xs):
        if not trains:
            return f(*xs)
        # Some norms have no weight or no bias, whose gradients are then zero.
        return differentiate(lambda *own: [*f(*own), 0 * (own[3] + own[4])], [x.requires_grad_() for x in xs])

    inputs = [x.detach() for x in inputs]
    every = (results(f, xs) for f, xs in ((ours, inputs), (function, widened(inputs)), (function, inputs)))
    return [judge(*(x.detach() for x in own), 128) for own in zip(*every, strict=True)]


def assert_accurate(ours, function, inputs, trains=False):
    for index, verdict in enumerate(verdicts(ours, function, inputs, trains)):
        assert verdict.ok, (index, verdict)
