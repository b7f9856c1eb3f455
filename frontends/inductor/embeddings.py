"""The gradient of a 16-bit embedding, without the float32 copy of its whole table that Inductor clears and reads."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F

from matweld.frontends.aten.graphs import example
from matweld.frontends.aten.rewrites.norms.prices import WHERE_IT_PAYS

Tensor = torch.Tensor
LEAST_SAVING = WHERE_IT_PAYS.kernels  # for the small ones that find the slots


def embedding_gradient(
    inductors: Callable[..., Tensor],
    devices: Sequence[str],
    grad: Tensor,
    indices: Tensor,
    rows: int,
    padding_row: int,
    by_frequency: bool,
) -> Tensor:
    """Each row that was looked up is summed in the slot of its first token. The others read a last slot of zeros.

    The sums start from the gradient. Inductor would clear a buffer of zeros early, and hold it through the whole pass.
    """
    tokens = indices.numel()
    saving = 2 * torch.float32.itemsize * example((rows - tokens) * grad.shape[-1])
    if grad.device.type not in devices or grad.dtype.itemsize > 2 or by_frequency or saving < LEAST_SAVING:
        return inductors(grad, indices, rows, padding_row, by_frequency)
    positions, taken = torch.arange(tokens, device=grad.device), indices.flatten().long()
    slots = positions.new_full([rows], tokens).scatter_reduce(0, taken, positions, "amin")
    lines, firsts = grad.reshape(tokens, grad.shape[-1]), slots[taken]
    repeats = lines.masked_fill((firsts == positions)[:, None], 0).float()
    sums = F.pad(lines, (0, 0, 0, 1)).float().index_put([firsts], repeats, accumulate=True)
    return sums[slots.masked_fill(torch.arange(rows, device=grad.device) == padding_row, tokens)].to(grad.dtype)
