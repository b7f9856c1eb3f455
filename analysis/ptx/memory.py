"""Global, constant and local memory, whose contents may not have been given."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from matweld.analysis.banks.rules import Integers
from matweld.analysis.ptx.values import Taint, larger, simplified
from matweld.analysis.simulator.faults import Fault
from matweld.analysis.simulator.tensors import POINTER_SHIFT, window_of

# A generic address is a buffer's number above POINTER_SHIFT and an offset below. The first numbers are windows.
SHARED_WINDOW, LOCAL_WINDOW = 1 << POINTER_SHIFT, 2 << POINTER_SHIFT
_FIRST_BUFFER = 3
_NARROW_SHIFT = 18  # constant memory has 64 KiB


def narrowed(addresses: Any) -> Any:
    """The address of a parameter or a constant in 32 bits, as PTX allows it to be held."""
    return addresses >> POINTER_SHIFT << _NARROW_SHIFT | addresses & (1 << _NARROW_SHIFT) - 1


def widened(addresses: Any) -> Any:
    whole = addresses >> _NARROW_SHIFT << POINTER_SHIFT | addresses & (1 << _NARROW_SHIFT) - 1
    return np.where(addresses >> 32, addresses, whole)


def require_aligned(addresses: Integers, size: int, space: str) -> None:
    if int(np.bitwise_or.reduce(addresses, None)) & size - 1:
        raise Fault("alignment", f"is misaligned: it moves {size} bytes of {space} memory")


class Buffer:
    """`contents` are None if they were not given, and so is `size` if any offset will do."""

    def __init__(self, name: str, size: int | None, contents: Any = None, in_place: bool = False) -> None:
        self.name, self.size, self.contents, self._is_own = name, size, contents, in_place
        self.taints: Any = None  # for each byte, once any has one

    def require_inside(self, offsets: Integers, size: int) -> None:
        if self.size is not None and ((first := int(offsets.min())) < 0 or int(offsets.max()) + size > self.size):
            first = first if first < 0 else int(offsets.max())
            text = f"bytes {first:,} to {first + size - 1:,} of {self.name}, which has {self.size:,}"
            raise Fault("bounds", f"is out of bounds: it takes {text}")

    def _as(self, dtype: Any) -> Any:
        return self.contents[: len(self.contents) // dtype.itemsize * dtype.itemsize].view(dtype)

    def read(self, offsets: Integers, dtype: Any, unknown: int) -> tuple[Any, Taint]:
        """Returns an element and its taint for each offset. `unknown` is the taint of what was not given."""
        self.require_inside(offsets, dtype.itemsize)
        if self.contents is None:
            return None, unknown
        values = self._as(dtype).take(offsets // dtype.itemsize)
        if self.taints is None:
            return values, 0
        return values, simplified(self.taints.take(offsets[..., None] + np.arange(dtype.itemsize)).max(-1))

    def write(self, offsets: Integers, values: Any, taint: Taint) -> None:
        self.require_inside(offsets, size := values.dtype.itemsize)
        if self.contents is None:
            return
        if not self._is_own:
            self.contents, self._is_own = self.contents.copy(), True
        self._as(values.dtype)[offsets // size] = values
        if self.taints is not None or np.any(taint):
            self._taints()[offsets[..., None] + np.arange(size)] = np.asarray(taint)[..., None]

    def _taints(self) -> Any:
        if self.taints is None:
            self.taints = np.zeros(len(self.contents), np.int32)
        return self.taints

    def forget(self, taint: int) -> None:
        """Follows a write to an address that is not known."""
        if self.contents is not None:
            np.maximum(self._taints(), taint, out=self.taints)


class GlobalMemory:
    def __init__(self) -> None:
        self.buffers: list[Buffer] = []
        self.tensor_maps: dict[int, Any] = {}  # those that the kernel has made or used, by their address

    def add(self, buffer: Buffer) -> int:
        """Returns the buffer's address."""
        self.buffers.append(buffer)
        return len(self.buffers) - 1 + _FIRST_BUFFER << POINTER_SHIFT

    def _parts(self, addresses: Integers) -> Iterator[tuple[Buffer, Any, Integers]]:
        """Yields each buffer that some addresses point into, with which of them do and their offsets."""
        first, last = window_of(int(addresses.min())), window_of(int(addresses.max()))
        for number in [first] if first == last else np.unique(window_of(addresses)).tolist():
            which = ... if first == last else window_of(addresses) == number
            if not 0 <= number - _FIRST_BUFFER < len(self.buffers):
                address = int(addresses[which].flat[0]) % 2**64
                raise Fault(
                    "bounds", f"is out of bounds: the address {address:#x} is in none of the kernel's arguments"
                )
            yield self.buffers[number - _FIRST_BUFFER], which, addresses[which] - (number << POINTER_SHIFT)

    def read(self, addresses: Integers, dtype: Any, unknown: int) -> tuple[Any, Taint]:
        values, taints = np.zeros(addresses.shape, dtype), 0
        for buffer, which, offsets in self._parts(addresses):
            found, taint = buffer.read(offsets, dtype, unknown)
            if which is ...:
                return found, taint
            own = np.zeros(addresses.shape, np.int32)
            values[which], own[which] = 0 if found is None else found, taint
            taints = larger(taints, own)
        return values, taints

    def write(self, addresses: Integers, values: Any, taint: Taint) -> None:
        for buffer, which, offsets in self._parts(addresses):
            buffer.write(offsets, values[which], taint if type(taint) is int else taint[which])
