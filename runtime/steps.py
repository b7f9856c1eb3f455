"""The steps of a program. Each `takes` some values of a call, and adds others."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from matweld.analysis.simulator.launch import check_work
from matweld.codegen.launch import ALIGNMENT, TensorLayout
from matweld.fusion.dtypes import copyable, moved
from matweld.fusion.errors import InputError
from matweld.fusion.ir import Alias, Cast, Node, Pick, Shape, as_tensor, contiguous_strides
from matweld.runtime.kernel import GemmKernel, Kernel
from matweld.runtime.tensors import is_plain
from matweld.runtime.torch_private import empty_strided_cpu, empty_strided_cuda, get_fp32_precision_getter
from matweld.scheduler.params import MatmulParams
from matweld.scheduler.search.schedule import Schedule

Values = dict[Node, Any]


class Placement(NamedTuple):
    """Elements that lie in the tensor of the value `base`."""

    base: Node
    layout: TensorLayout

    @classmethod
    def contiguous(cls, node: Node) -> "Placement":
        """A value in a row-major tensor of its own."""
        return cls(node, TensorLayout(node.dtype, node.shape, contiguous_strides(node.shape)))

    def view(self, values: Values) -> torch.Tensor:
        tensor, layout = values[self.base], self.layout
        return tensor.as_strided(layout.shape, layout.strides, tensor.storage_offset() + layout.offset)

    def buffer(self) -> "Placement":
        """The flat tensor to allocate for it."""
        return Placement(self.base, TensorLayout(self.layout.dtype, (self.layout.buffer_size,), (1,)))


def allows_tf32() -> bool:
    return get_fp32_precision_getter("cuda", "matmul") == "tf32"


class Step:
    @property
    def takes(self) -> Sequence[Node]:
        return ()

    def run(self, values: Values, device: torch.device) -> None:
        raise NotImplementedError


@dataclass
class TorchStep(Step):
    node: Node
    shape: Shape
    reason: str
    avoids_tf32: bool = False  # whatever PyTorch's setting is

    @property
    def takes(self) -> Sequence[Node]:
        return self.node.args

    @property
    def is_work(self) -> bool:
        """Whether it is work for the device, and so worth a report."""
        return not self.node.is_scalar and not isinstance(self.node, Pick)

    def run(self, values: Values, device: torch.device) -> None:
        node = self.node
        args = (as_tensor(values[arg], arg.dtype.value) if arg.is_scalar else values[arg] for arg in node.args)
        with self.rejections(), torch.autocast(device.type, enabled=False):  # a definition's dtypes are explicit
            result = node.evaluate(torch.double if self.avoids_tf32 and allows_tf32() else node.dtype.value, *args)
            values[node] = self._as_planned(result, device) if isinstance(result, torch.Tensor) else result

    @contextlib.contextmanager
    def rejections(self) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, IndexError, ValueError, ArithmeticError) as error:
            if type(error).__module__ != "builtins":  # callers catch PyTorch's own, such as OutOfMemoryError, by type
                raise
            raise InputError(f"{self.node} runs in PyTorch, which rejects these inputs: {error}") from error

    def _as_planned(self, result: torch.Tensor, device: torch.device) -> torch.Tensor:
        """Kernels get only an address, so the memory must hold the values, in the layout that they were built for."""
        node = self.node
        if result.shape != self.shape:
            raise InputError(f"{node} has shape {list(result.shape)}, but its op declared {list(self.shape)}")
        if not is_plain(result):
            result = torch.empty(self.shape, dtype=result.dtype, device=result.device).copy_(result.to_dense())
        result = result.to("cpu" if node.is_scalar else device, node.dtype.value, copy=isinstance(node, Cast))
        if not isinstance(node, Alias) or node.args[0].is_scalar:
            result = moved(result, torch.Tensor.contiguous)
        return moved(result, torch.clone) if result.data_ptr() % ALIGNMENT else result


@dataclass
class EmptyStep(Step):
    node: Node
    shape: Shape

    def run(self, values: Values, device: torch.device) -> None:
        values[self.node] = torch.empty(self.shape, dtype=self.node.dtype.value, device=device)


@dataclass
class ViewStep(Step):
    node: Node
    placement: Placement
    is_base: bool = False  # the base was allocated in this shape

    @property
    def takes(self) -> Sequence[Node]:
        return (self.placement.base,)

    def run(self, values: Values, device: torch.device) -> None:
        values[self.node] = values[self.placement.base] if self.is_base else self.placement.view(values)


@dataclass
class CheckStep(Step):
    """Checks a kernel's index or offsets against the size of their axis. It runs only on the CPU."""

    check: Callable[[torch.Tensor, int], None]
    tensor: Placement
    size: int

    @property
    def takes(self) -> Sequence[Node]:
        return (self.tensor.base,)

    def run(self, values: Values, device: torch.device) -> None:
        self.check(self.tensor.view(values), self.size)


@dataclass
class CopyStep(Step):
    """Copies a tensor that a kernel cannot read as it is, into a buffer that it can."""

    name: str
    source: Placement
    target: Placement
    reason: str

    @property
    def takes(self) -> Sequence[Node]:
        return (self.source.base,)

    @property
    def bytes(self) -> int:
        source, target = self.source.layout, self.target.layout
        return target.buffer_size * (source.dtype.itemsize + target.dtype.itemsize)

    def run(self, values: Values, device: torch.device) -> None:
        values[self.target.base] = _empty_buffer(self.target.layout, device)
        copyable(self.target.view(values)).copy_(copyable(self.source.view(values)))


@dataclass
class ZerosStep(Step):
    """Makes zeros that stand in for an operand whose K is 0, or for its scales."""

    name: str
    target: Placement

    def run(self, values: Values, device: torch.device) -> None:
        values[self.target.base] = buffer = _empty_buffer(self.target.layout, device)
        copyable(buffer).zero_()


def _empty_buffer(layout: TensorLayout, device: torch.device) -> torch.Tensor:
    return torch.empty(layout.buffer_size, dtype=layout.dtype.value, device=device)


@dataclass
class KernelStep(Step):
    """Allocates the `outputs`, and launches the kernel on the tensors `arguments` and the numbers `scalars`.

    The results in `in_place` are not allocated. Each lies in a tensor that exists already.
    """

    kernel: Kernel
    arguments: list[Node]
    outputs: list[Placement]
    scalars: list[Node]
    fused: list[Node]
    notes: list[str]  # for `explain`
    in_place: dict[Node, Placement] = field(default_factory=dict, kw_only=True)
    launch: Callable[[Sequence[torch.Tensor], Sequence[float]], None] = field(init=False)

    @property
    def takes(self) -> Sequence[Node]:
        made = {*(output.base for output in self.outputs), *self.in_place}
        return [*(x for x in self.arguments if x not in made), *(x.base for x in self.in_place.values()), *self.scalars]

    @property
    def source_line(self) -> str:
        """The user's line of its product, or else of its first op."""
        products_first = sorted(self.fused, key=lambda node: not node.is_product)
        return next((node.source_line for node in products_first if node.source_line), "")

    def prepare(self, device: torch.device) -> None:
        """Raises what running would raise."""
        on_gpu = device.type == "cuda"
        self.launch = self.kernel._launcher(device.index) if on_gpu else self.kernel._simulate
        self.allocate = empty_strided_cuda if on_gpu else empty_strided_cpu
        self.allocations = {base: (x.shape, x.strides, x.dtype.value) for base, x in self.outputs}

    def run(self, values: Values, device: torch.device) -> None:
        for node, allocation in self.allocations.items():
            values[node] = self.allocate(*allocation)
        for node, placement in self.in_place.items():
            values[node] = placement.view(values)
        self.launch([values[node] for node in self.arguments], [float(values[node]) for node in self.scalars])


@dataclass
class KernelCopyStep(KernelStep):
    """One kernel that makes all these copies."""

    copies: list[CopyStep]


@dataclass
class RowStep(KernelStep):
    """A row pass, which leaves partial results for the `sums`."""

    sums: list[Node]


class Tuned(NamedTuple):
    """The winner of a trial."""

    microseconds: float
    untuned_microseconds: float
    params: MatmulParams
    source: str  # such as a file and its line

    @property
    def note(self) -> str:
        return (
            f"The autotuner forced these params, from {self.source}: {self.microseconds} microseconds, where the"
            f" heuristic's choice took {self.untuned_microseconds}."
        )


@dataclass
class GemmStep(KernelStep):
    """`k` is the sum over its products, and `n` counts both weights of a dual GEMM.

    A launch of several GEMMs has their steps as its `parts`, and its `n` or `m` counts over all of those.
    """

    kernel: GemmKernel
    m: int
    n: int
    k: int
    batches: int
    groups: int = 0  # of a grouped product, whose `m` or `k` counts over all of them
    tuned: Tuned | None = None
    parts: Sequence["GemmStep"] = ()
    joins: Schedule | None = None  # that of the launch of which it is to become a part

    @property
    def flops(self) -> int:
        return 2 * self.batches * self.m * self.n * self.k

    def check_work(self) -> None:
        """Raises `SimulationError` if the launch is too large to simulate."""
        for part in self.parts or [self]:
            check_work(part.m, part.n, part.k, part.batches)
        if self.kernel._plan.signature.has_ragged_k:
            check_work(self.m, self.n, self.k // self.groups, self.groups)

    def prepare(self, device: torch.device) -> None:
        if device.type != "cuda":
            self.check_work()
        super().prepare(device)
