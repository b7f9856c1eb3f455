"""Spellings of a loss, each a function of the hidden states, the head, a bias and the targets."""

import torch
import torch.nn.functional as F
from helpers import differentiate, normal, widened

from matweld.cli.accuracy import judge
from matweld.frontends.aten.rules import subgraph


def wide(z):
    return z.to(torch.promote_types(z.dtype, torch.float32))


def logits(x, w, bias=None):
    return wide(F.linear(x, w, bias))


def plain(x, w, bias, target):
    return F.cross_entropy(logits(x, w), target)


def in_16_bits(x, w, bias, target):
    return F.cross_entropy(x @ w.T, target, reduction="sum")


def each_token(x, w, bias, target):
    return F.cross_entropy(logits(x, w, bias) / 0.7, target, reduction="none")


def smoothed(x, w, bias, target):
    z = logits(x.view(2, -1, x.shape[1]), w).transpose(1, 2)
    return F.cross_entropy(z, target.view(2, -1), bias.detach().exp().to(z.dtype), label_smoothing=0.1)


def capped_with_z_loss(x, w, bias, target):
    z = wide(torch.tanh(F.linear(x, w, bias) / 3) * 3)
    return F.nll_loss(z.log_softmax(-1), target) + 1e-2 * z.logsumexp(-1).square().mean()


def shifted_and_masked(x, w, bias, target):
    columns = torch.arange(len(w), device=w.device)
    z = logits(x.view(2, -1, x.shape[1]), w).masked_fill(columns >= 100, -torch.inf)
    return F.cross_entropy(z[:, :-1].contiguous().view(-1, len(w)), target.view(2, -1)[:, 1:].flatten())


def with_entropy(x, w, bias, target):
    logp = logits(x, w).log_softmax(-1)
    return logp.gather(-1, target.abs()[:, None])[:, 0], -(logp.exp() * logp).sum(-1)


def entropy_by_logsumexp(x, w, bias, target):
    z = logits(x, w)
    return z.logsumexp(-1) - (z.softmax(-1) * z).sum(-1)


def preference(x, w, bias, target):
    """Each sequence's gradient depends on another's logits."""
    each = logits(x, w).log_softmax(-1)[torch.arange(len(x), device=x.device), target].view(2, -1).mean(1)
    return -F.logsigmoid(each[0] - each[1])


def mean_of_sequences(x, w, bias, target):
    each = logits(x, w).log_softmax(-1).gather(1, target.abs()[:, None])[:, 0].view(2, -1)[:, :-1]
    return -(each.sum(1) / (1 + bias.detach()[:2].abs())).mean()


def with_logits(x, w, bias, target):
    z = F.linear(x.view(2, -1, x.shape[1]), w)
    return F.cross_entropy(wide(z).view(-1, len(w)), target), z


SPELLINGS = [plain, in_16_bits, each_token, smoothed, capped_with_z_loss, shifted_and_masked]
SPELLINGS += [with_entropy, entropy_by_logsumexp, preference, with_logits]
SCALAR = [plain, smoothed, capped_with_z_loss, shifted_and_masked, mean_of_sequences]


def with_an_offset(x, w, whole, target):
    return F.cross_entropy(logits(x, w) + whole, target)


def with_soft_labels(x, w, whole, target):
    return F.cross_entropy(logits(x, w), whole.softmax(-1))


def with_a_normed_offset(x, w, whole, target):
    return with_an_offset(x, w, F.layer_norm(whole, whole.shape[1:]), target)


# For the bias they take a tensor of the logits' shape. Its gradient is an output, or goes to an op with several.
OF_A_WHOLE_TENSOR = [with_an_offset, with_soft_labels, with_a_normed_offset]


def inputs_with_a_whole_tensor(device):
    x, w, _, target = inputs_for(device)
    return [x, w, normal(device, len(x), len(w), dtype=torch.float32).requires_grad_(), target]


def inputs_for(device, dtype=torch.bfloat16, rows=None, columns=None, scale=1.0):
    """The first token is ignored."""
    sizes = (24, 141, 16) if device == "cpu" else (1000, 5003, 256)
    rows, columns, depth = rows or sizes[0], columns or sizes[1], sizes[2]
    x, w = (
        normal(device, rows, depth, dtype=dtype),
        normal(device, columns, depth, dtype=dtype, scale=scale * depth**-0.5),
    )
    target = torch.randint(100, (rows,), device=device)
    target[0] = -100
    return [x.requires_grad_(), w.requires_grad_(), normal(device, columns, dtype=dtype), target]


def assert_accurate(ours, function, inputs, run=differentiate):
    """The accuracy rule, for the outputs and the gradients."""
    results = [run(*pair) for pair in ((ours, inputs), (function, widened(inputs)), (function, inputs))]
    for index, (result, exact, eager) in enumerate(zip(*results, strict=True)):
        verdict = judge(result.detach(), exact.detach(), eager.detach(), max(inputs[1].shape))
        assert verdict.ok, (index, verdict)
    return results[0]


def use_small_chunks(monkeypatch, device):
    """Returns a number of rows that then makes three chunks, of which the last is short."""
    rows, unit = (32, 16) if device == "cpu" else (1024, 128)
    for name, size in (("CHUNK_ROWS", rows), ("CHUNK_ELEMENTS", 1), ("ROW_UNIT", unit)):
        monkeypatch.setattr(subgraph, name, size)
    return 3 * rows - unit // 2


def peak_bytes(program):
    """Of what the program's kernels allocate. Each tensor is freed after the last step that takes it."""
    last = {x: step for step in program._steps for x in step.takes}
    live, peak = {}, 0
    for step in program._steps:
        live |= {base: x.span * x.dtype.itemsize for base, x in getattr(step, "outputs", ())}
        peak = max(peak, sum(live.values()))
        live = {x: size for x, size in live.items() if last.get(x) is not step}
    return peak


def largest(program):
    """The elements of the largest tensor that the program makes."""
    made = [x.layout.shape for step in program._steps for x in getattr(step, "outputs", ())]
    made += [step.node.shape for step in program._steps if type(step).__name__ == "TorchStep"]
    return max(torch.Size(shape).numel() for shape in made)


def products(*programs):
    """The GEMMs, but for the thin one of a bias's gradient."""
    return [step for program in programs for step in program._gemms if step.n > 1]
