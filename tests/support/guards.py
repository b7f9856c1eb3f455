"""Guard bytes around tensors. A read of them gives NaN or an index far out of range, and a write of them is found."""

import contextlib
from unittest import mock

import torch

from matweld.runtime import launcher, steps

GUARD = 512  # bytes on each side, which keeps the allocator's alignment
NAN, FAR = 0xFF, 0x7F  # as every byte of a float, and of an integer


def bytes_of(x):
    return x.new_empty(0, dtype=torch.uint8).set_(x.untyped_storage())


class Guards:
    """With a `width` of 0, every tensor is an allocation of its own size, as compute-sanitizer needs."""

    def __init__(self, width=GUARD):
        self.width, self.memories, self.inputs = width, [], []

    def empty(self, shape, strides, dtype, device):
        """The tensor's own bytes are those of the guards too, so an element that is never written shows."""
        size = torch.empty_strided(shape, strides, dtype=dtype, device="meta").untyped_storage().nbytes()
        filling = NAN if dtype.is_floating_point or dtype is torch.uint8 else FAR
        memory = torch.full((size + 2 * self.width,), filling, dtype=torch.uint8, device=device)
        self.memories.append((memory, filling, f"{dtype} {list(shape)}"))
        inside = memory.untyped_storage()[self.width : self.width + size]
        return torch.empty(0, dtype=dtype, device=device).set_(inside, 0, shape, strides)

    def around(self, inputs, written=()):
        """Copies of the inputs. Unless its position is among `written`, a copy must stay as it is."""
        copies = []
        for position, x in enumerate(inputs):
            if torch.is_tensor(x):
                x = self.empty(x.shape, x.stride(), x.dtype, x.device).copy_(x.detach()).requires_grad_(x.requires_grad)
                self.inputs += [] if position in written else [(position, x, bytes_of(x).clone())]
            copies.append(x)
        return copies

    @contextlib.contextmanager
    def on(self, device):
        """Guards what programs that first run meanwhile allocate: outputs, buffers and scratch memory."""

        def allocate(shape, strides, dtype):
            return Guards.current.empty(shape, strides, dtype, device)

        Guards.current = self  # a program keeps its allocator, and may run again under other guards
        with (
            mock.patch.multiple(steps, empty_strided_cpu=allocate, empty_strided_cuda=allocate),
            mock.patch.object(steps, "_empty_buffer", lambda x, _: allocate((x.buffer_size,), (1,), x.dtype.value)),
            mock.patch.object(launcher, "empty_strided_cuda", allocate),
        ):
            yield self
        self.check()

    def check(self):
        for memory, filling, name in self.memories:
            guards = torch.cat([memory[: self.width], memory[len(memory) - self.width :]])
            assert (guards == filling).all(), f"a byte next to a tensor of {name} was written"
        for position, x, before in self.inputs:
            assert torch.equal(bytes_of(x), before), f"input {position} was written"
