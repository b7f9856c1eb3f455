"""What eager on CUDA requires of a grouped product's arguments, and the fake result that it then has."""

import torch

from matweld.fusion.dtypes import FLOAT_TYPES
from matweld.fusion.errors import InputError
from matweld.fusion.grouped import grouped_product
from matweld.library import define_op
from matweld.runtime.torch_private import current_graph_task_id

PITCH_BYTES = 16


def fake_grouped_mm(
    a: torch.Tensor,
    b: torch.Tensor,
    offs: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> torch.Tensor:
    """Only the user's own call has its pitches checked. In a backward pass the layouts are of our choosing."""
    if a.dtype is not b.dtype or a.dtype not in [dtype.value for dtype in FLOAT_TYPES]:
        raise InputError(f"grouped_mm takes two operands of bfloat16, float16 or float32, not {a.dtype} and {b.dtype}")
    if out_dtype not in (None, a.dtype):
        raise InputError(f"grouped_mm: out_dtype must be the operands' {a.dtype}, not {out_dtype}; cast the result")
    result = empty_grouped(a, b, offs, bias, a.dtype)
    if result.fake_mode.shape_env is not None and current_graph_task_id() < 0:  # type: ignore[attr-defined]
        _check_pitch("first", a)
        _check_pitch("second", b)
    return result


def empty_grouped(
    a: torch.Tensor, b: torch.Tensor, offs: torch.Tensor | None, bias: torch.Tensor | None, dtype: torch.dtype
) -> torch.Tensor:
    """Returns a tensor like the product, whose rows eager pads to a multiple of 16 bytes."""
    if problem := _wrong_arguments(a, b, offs, bias):
        raise InputError(f"grouped_mm: {problem}")
    m, n, unit = a.shape[-2], b.shape[-1], PITCH_BYTES // dtype.itemsize
    pitch = n if n % unit == 0 else (n + unit - 1) // unit * unit
    if a.ndim != b.ndim:
        return a.new_empty_strided((m, n), (pitch, 1), dtype=dtype)
    return a.new_empty_strided(((a if offs is None else offs).shape[0], m, n), (m * pitch, pitch, 1), dtype=dtype)


def _wrong_arguments(
    a: torch.Tensor, b: torch.Tensor, offs: torch.Tensor | None, bias: torch.Tensor | None
) -> str | None:
    if not {a.ndim, b.ndim} <= {2, 3}:
        return f"the operands must have rank 2 or 3, not {a.ndim} and {b.ndim}"
    if bias is not None:
        return "PyTorch takes no bias; add bias[expert_of_row] to the result, which fuses"
    if a.shape[-1] != b.shape[-2]:
        return "K differs between the first operand's last axis and the second operand's rows"
    if (offs is None) != (a.ndim == b.ndim == 3):
        return "an operand of rank 2 needs offs, and two operands of rank 3 take none"
    if offs is not None and (offs.ndim, offs.dtype) != (1, torch.int32):
        return f"offs must be torch.int32 of rank 1, not {offs.dtype} of rank {offs.ndim}"
    if len(devices := dict.fromkeys(str(x.device) for x in (a, b, offs) if x is not None)) > 1:
        return f"the operands and offs must be on one device, not on {' and '.join(devices)}"
    counts = [x.shape[0] for x in (a, b, offs) if x is not None and x.ndim != 2]
    if counts[0] != counts[-1]:
        return "an operand of rank 3 must have one matrix for each group"
    return None


def _check_pitch(which: str, x: torch.Tensor) -> None:
    """A fake tensor with no element does not keep its pitch."""
    (rows, columns), (down, across), unit = x.shape[-2:], x.stride()[-2:], PITCH_BYTES // x.itemsize
    is_row_major = across == 1 and down >= columns and down % unit == 0
    if not (is_row_major or (down == 1 and across >= rows and across % unit == 0) or x.numel() == 0):
        raise InputError(
            f"grouped_mm: the {which} operand must have contiguous rows or columns, a multiple of {PITCH_BYTES} bytes"
            " apart; pad it, and pass a slice"
        )


# The grouped product that rewrites and the backend's ops hold. It takes any pitch, and is zero past the last offset.
define_op(
    "grouped_mm",
    "(Tensor a, Tensor b, Tensor offs) -> Tensor",
    lambda a, b, offs: grouped_product(a, b, offs).contiguous(),
    lambda a, b, offs: a.new_empty(empty_grouped(a, b, offs, None, a.dtype).shape),
)
grouped_mm = torch.ops.matweld.grouped_mm.default
