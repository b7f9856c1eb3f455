"""Which tensors a kernel may read. It gets an address and strides, and sees nothing else that PyTorch keeps."""

import functools
import operator
from collections.abc import Sequence

import torch

from matweld.codegen.launch import ALIGNMENT, TensorLayout
from matweld.fusion.dtypes import data_type
from matweld.runtime.torch_private import DispatchKey, DispatchKeySet, dispatch_keys, reinterpret_tensor

# These choose a device, autograd or autocast. Any other key may change what the memory means, as a lazy negation does.
_PLAIN_NAMES = "CPU CUDA Meta AutogradCPU AutogradCUDA AutogradMeta ADInplaceOrView AutocastCPU AutocastCUDA"
_PLAIN_KEYS = functools.reduce(operator.or_, (DispatchKeySet(getattr(DispatchKey, x)) for x in _PLAIN_NAMES.split()))
_OTHER_BITS = ~_PLAIN_KEYS.raw_repr()


def is_plain(x: torch.Tensor) -> bool:
    """Whether its memory holds its values at its strides."""
    return not dispatch_keys(x).raw_repr() & _OTHER_BITS


def layout_of(x: torch.Tensor) -> TensorLayout:
    return TensorLayout(data_type(x.dtype), tuple(x.shape), x.stride(), 0, x.data_ptr() % ALIGNMENT)


def meta_tensor(layout: TensorLayout) -> torch.Tensor:
    """A meta tensor for which `layout_of` gives this layout."""
    offset = layout.misalignment // layout.dtype.itemsize
    storage = torch.empty(offset + layout.span, dtype=layout.dtype.value, device="meta")
    return storage.as_strided(layout.shape, layout.strides, offset)


def unallocated_like(x: torch.Tensor, shape: Sequence[int], strides: Sequence[int]) -> torch.Tensor:
    """A tensor that guards take for one like `x` in this shape. Its storage is empty, so nothing may read it."""
    with torch.inference_mode(x.is_inference()):
        offset = x.data_ptr() % ALIGNMENT // x.itemsize
        tensor = reinterpret_tensor(x.detach().new_empty(0), tuple(shape), tuple(strides), offset)
        return tensor.requires_grad_(x.requires_grad)


def copy_of(x: torch.Tensor) -> torch.Tensor:
    """A copy with the same strides and alignment, so that the same kernel runs."""
    return x.new_empty(0).set_(x.untyped_storage().clone(), x.storage_offset(), x.shape, x.stride())
