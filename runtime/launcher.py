"""Launches on PyTorch's current stream. All that depends only on shapes is prepared once; a call patches addresses."""

import ctypes
import threading
from collections.abc import Sequence
from typing import Any

import torch
from cuda.bindings import driver

from matweld.codegen.launch import (
    CountersParam,
    Launch,
    LaunchAttribute,
    MapParam,
    PointerParam,
    ScalarParam,
    ScratchParam,
    TensorLayout,
    TensorMap,
)
from matweld.fusion.errors import CudaError
from matweld.runtime import functions
from matweld.runtime.counters import counters_for
from matweld.runtime.device import announce, arch_of
from matweld.runtime.driver import checked, primary_context
from matweld.runtime.torch_private import current_raw_stream, empty_strided_cuda

CELL = 128  # bytes for each parameter: a tensor map's size, and a multiple of its alignment
SMALL_MAP_BYTES = 128 << 10
_SWIZZLES = {0: 0, 32: 1, 64: 2, 128: 3}
_NO_CONTEXT = driver.CUcontext(0)


def _encode(spec: TensorMap, address: int) -> Any:
    rank = len(spec.sizes)
    return checked(
        driver.cuTensorMapEncodeTiled(
            getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{spec.data_type}"),
            rank,
            address,
            [driver.cuuint64_t(size) for size in spec.sizes],
            [driver.cuuint64_t(pitch) for pitch in spec.pitches],
            [driver.cuuint32_t(size) for size in spec.box + (1,) * (rank - 2)],
            [driver.cuuint32_t(1)] * rank,
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            driver.CUtensorMapSwizzle(_SWIZZLES[spec.swizzle]),
            getattr(driver.CUtensorMapL2promotion, f"CU_TENSOR_MAP_L2_PROMOTION_L2_{spec.l2_promotion}B"),
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    )


def _attribute(wanted: LaunchAttribute) -> Any:
    attribute = driver.CUlaunchAttribute()
    attribute.id = getattr(driver.CUlaunchAttributeID, f"CU_LAUNCH_ATTRIBUTE_{wanted.name}")
    setattr(attribute.value, wanted.member, type(getattr(attribute.value, wanted.member))(wanted.value))
    return attribute


def _mend_small_map(spec: TensorMap, cell: int) -> None:
    """Applies NVIDIA's workaround for a fault of Blackwell's TMA, from the known issues of driver 595.71.

    The driver can set bit 85 of a map over less than 128 KiB that is not dense, and loads then fault now and then.
    CUTLASS and Triton clear it up to CUDA 13.1, but later drivers have the fault too, so no version is exempt here.
    """
    last_line = sum((size - 1) * pitch for size, pitch in zip(spec.sizes[1:], spec.pitches, strict=True)) % 2**64
    if last_line + spec.sizes[0] * spec.itemsize < SMALL_MAP_BYTES:
        ctypes.c_uint64.from_address(cell + 8).value &= ~(1 << 21)


class Launcher:
    """One kernel, for one set of shapes on one device. The driver copies the parameters, so one block serves."""

    def __init__(self, name: str, launch: Launch, cubin: bytes, layouts: Sequence[TensorLayout], device: int) -> None:
        self.name, self.launch, self.cubin, self.layouts, self.device = name, launch, cubin, layouts, device
        self.lock = threading.Lock()
        self.function: Any = None
        self.config, self.stream = driver.CUlaunchConfig(), -1

    def __call__(self, tensors: Sequence[torch.Tensor], scalars: Sequence[float]) -> None:
        """There is a tensor for each layout, and their device is the current one.

        The current context stays, since it may be a green one, which has its own SMs and its own default stream.
        """
        if driver.cuCtxGetCurrent()[1] == _NO_CONTEXT:  # as in a new thread, to which CUDA's runtime would do the same
            checked(driver.cuCtxSetCurrent(primary_context(self.device)))
        with self.lock:
            if self.function is None:
                self._prepare(tensors)
            addresses = self.addresses
            for position, offset, tensor_map in self.maps:
                if (address := tensors[position].data_ptr()) != addresses[position]:
                    if (result := driver.cuTensorMapReplaceAddress(tensor_map, address + offset))[0]:
                        checked(result)
                    addresses[position] = address
            for position, offset, cell in self.pointers:
                cell.value = tensors[position].data_ptr() + offset
            for index, number in self.scalars:
                number.value = scalars[index]
            if (stream := current_raw_stream(self.device)) != self.stream:
                self.config.hStream = self.stream = stream
            is_capturing = bool(stream) and torch.cuda.is_current_stream_capturing()  # the default stream never is
            if is_capturing:
                self.function.users.add(functions.capturing_graph.get())
            scratch = self._lend(stream, is_capturing) if self.lent else None
            if (result := driver.cuLaunchKernelEx(self.config, self.function.handle, self.table_address, 0))[0]:
                self._raise(result)
            del scratch  # the allocator gives it only to later work on this stream

    def _lend(self, stream: int, is_capturing: bool) -> list[torch.Tensor]:
        """Points the kernel to its counters and its scratch memory, and returns the latter."""
        scratch = []
        for param, size, cell in self.lent:
            if isinstance(param, CountersParam):
                cell.value = counters_for(self.device, stream, is_capturing, size)
            else:
                scratch.append(empty_strided_cuda((size,), (1,), torch.uint8))
                cell.value = scratch[-1].data_ptr()
        return scratch

    def _raise(self, result: tuple[Any, ...]) -> None:
        if result[0] == driver.CUresult.CUDA_ERROR_INVALID_CLUSTER_SIZE:
            raise CudaError(
                f"the SMs of this context cannot hold a cluster of {self.launch.cluster} CTAs; give it a larger"
                " partition, or pass MatmulParams(cluster=(1, 1), split_k=1)"
            )
        checked(result)

    def _prepare(self, tensors: Sequence[torch.Tensor]) -> None:
        launch = self.launch
        announce(arch_of(self.device))
        self.block = ctypes.create_string_buffer(CELL * (len(launch.params) + 1))
        first = -(-ctypes.addressof(self.block) // CELL) * CELL
        cells = [first + CELL * i for i in range(len(launch.params))]
        self.table = (ctypes.c_void_p * len(cells))(*cells)
        self.table_address = ctypes.addressof(self.table)
        self.maps, self.pointers, self.scalars, self.lent = [], [], [], []
        self.addresses = [tensor.data_ptr() for tensor in tensors]
        integers = launch.integers(self.layouts)
        offsets = [layout.offset * layout.dtype.itemsize for layout in self.layouts]
        for param, cell in zip(launch.params, cells, strict=True):
            if isinstance(param, MapParam):
                position = param.argument
                spec = param.describe(self.layouts[position])
                encoded = _encode(spec, self.addresses[position] + offsets[position])
                ctypes.memmove(cell, encoded.getPtr(), CELL)
                if torch.cuda.get_device_capability(self.device) >= (10, 0):
                    _mend_small_map(spec, cell)
                self.maps.append((position, offsets[position], driver.CUtensorMap(_ptr=cell)))
            elif isinstance(param, PointerParam):
                self.pointers.append((param.argument, offsets[param.argument], ctypes.c_uint64.from_address(cell)))
            elif isinstance(param, ScalarParam):
                self.scalars.append((param.argument - len(tensors), ctypes.c_float.from_address(cell)))
            elif isinstance(param, ScratchParam | CountersParam):
                self.lent.append((param, int(param.bytes.evaluator(integers)), ctypes.c_uint64.from_address(cell)))
            else:
                ctypes.c_uint64.from_address(cell).value = integers[param.var]  # a u32 reads the low half

        config = self.config
        config.gridDimX, config.gridDimY, config.gridDimZ = launch.ctas(self.layouts), 1, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = launch.threads, 1, 1
        config.sharedMemBytes = launch.smem_bytes
        attributes = list(map(_attribute, launch.attributes))
        config.attrs, config.numAttrs = attributes, len(attributes)
        self.function = functions.load(self.cubin, self.name, launch.smem_bytes, self.device, self)
