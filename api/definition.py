"""FusionDefinition: defines a fusion in nvFuser's Python vocabulary, and compiles or executes it."""

from collections.abc import Sequence
from typing import Any, Self

import torch

from matweld.codegen.target import Target
from matweld.fusion import ir
from matweld.fusion.dtypes import DataType, data_type
from matweld.fusion.errors import DefinitionError, InputError
from matweld.ops import Ops, Recorder, Value, checked_dtype, checked_stride_order, integers
from matweld.program import Compiler, Program, Request
from matweld.scheduler.params import MatmulParams

_DEFAULT, _BATCH_INVARIANT = Request(), Request(batch_invariant=True)


def checked_request(
    arch: str | Target | None = None,
    params: MatmulParams | None = None,
    strict: bool = False,
    watchdog: bool = False,
    tf32: bool | None = None,
    batch_invariant: bool = False,
) -> Request:
    if not isinstance(arch, str | Target | None):
        raise InputError(f'arch must be a name such as "sm_90a", not {arch!r}')
    if not isinstance(params, MatmulParams | None):
        raise InputError(f"params must be a MatmulParams, not {type(params).__name__}")
    if not isinstance(tf32, bool | None):
        raise InputError(f"tf32 must be True, False, or None to follow PyTorch's setting, not {tf32!r}")
    return Request(arch, params, bool(strict), bool(watchdog), tf32, bool(batch_invariant))


class FusionDefinition:
    """`str` gives the fusion as maths, and `repr` as Python that defines it again."""

    def __init__(self) -> None:
        self._recorder = Recorder()
        self._graph = self._recorder.graph
        self._compilers: dict[Request, Compiler] = {}
        self._is_complete = False
        self.ops = Ops(self._recorder)

    def __enter__(self) -> Self:
        if self._graph.nodes:
            raise DefinitionError("this fusion is defined already; make a new FusionDefinition")
        self._recorder.is_open = True
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        self._recorder.is_open, self._is_complete = False, error is None

    def define_tensor(
        self,
        shape: Sequence[int],
        contiguity: bool | Sequence[bool | None] = False,
        dtype: DataType = DataType.Float,
        is_cpu: bool = False,
        stride_order: Sequence[int] = (),
    ) -> Value:
        """An input. A size of -1 is given at run time.

        `contiguity`, `is_cpu` and `stride_order` are taken for nvFuser's scripts. They bind nothing, since each call
        is compiled for the strides and the device that its tensors really have.
        """
        sizes = integers("shape", shape)
        if min(sizes, default=0) < ir.DYNAMIC:
            raise DefinitionError(f"a size is -1 or at least 0, but the shape is {sizes}")
        if not isinstance(contiguity, bool) and (not isinstance(contiguity, Sequence) or len(contiguity) != len(sizes)):
            raise DefinitionError(f"contiguity must be a bool or have {len(sizes)} entries, not {contiguity!r}")
        if integers("stride_order", stride_order):
            checked_stride_order(stride_order, len(sizes))
        node = self._recorder.add(ir.TensorInput(checked_dtype(dtype), (), tuple(sizes)))
        self._recorder.record(node, "define_tensor", shape=sizes, dtype=dtype)
        return Value(self.ops, node)

    def from_pytorch(self, tensor: torch.Tensor, static_sizes: bool = False) -> Value:
        """An input with the rank and dtype of `tensor`, and with `static_sizes` its sizes too."""
        if not isinstance(tensor, torch.Tensor):
            raise DefinitionError(f"from_pytorch takes a tensor, not {type(tensor).__name__}")
        shape = list(tensor.shape) if static_sizes else [ir.DYNAMIC] * tensor.ndim
        return self.define_tensor(shape, dtype=data_type(tensor.dtype))

    def define_scalar(self, value: ir.Number | DataType | None = None, dtype: DataType | None = None) -> Value:
        """A constant, or with no value an input that is given as a Python number."""
        if value is not None and not isinstance(value, DataType):
            return Value(self.ops, self._recorder.constant(value, dtype))
        node = self._recorder.add(ir.ScalarInput(checked_dtype(value or dtype or DataType.Double), ()))
        self._recorder.record(node, "define_scalar", dtype=node.dtype)
        return Value(self.ops, node)

    def add_output(self, output: Value, stride_order: Sequence[int] = ()) -> None:
        """`stride_order` gives each axis its place in memory from the innermost, so [0, 1] is column-major."""
        self._recorder.require_open()
        if integers("stride_order", stride_order):
            output = self.ops.stride_order(output, stride_order)
        self._graph.outputs.append(self.ops._tensor(output))
        self._recorder.lines.append(f"fd.add_output({output})")

    def execute(
        self,
        inputs: Sequence[Any],
        *,
        params: MatmulParams | None = None,
        tf32: bool | None = None,
        batch_invariant: bool = False,
    ) -> list[torch.Tensor]:
        """CUDA tensors run on their device, and CPU tensors in the simulator."""
        if params is None and tf32 is None:
            request = _BATCH_INVARIANT if batch_invariant else _DEFAULT
        else:
            request = checked_request(params=params, tf32=tf32, batch_invariant=batch_invariant)
        return self._program(inputs, request)._run(inputs)

    def compile(
        self,
        inputs: Sequence[Any],
        *,
        arch: str | Target | None = None,
        params: MatmulParams | None = None,
        strict: bool = False,
        watchdog: bool = False,
        tf32: bool | None = None,
        batch_invariant: bool = False,
    ) -> Program:
        """The program for inputs like these, which may be CPU or meta tensors.

        With `strict`, an op that would run in PyTorch is an error. With `watchdog`, a kernel that waits on an mbarrier
        for five seconds traps; that is for debugging, and slows it. `tf32` says whether fp32 products may use TF32, and
        None follows PyTorch's setting. With `batch_invariant`, a row's result does not depend on how many came with it.
        """
        return self._program(inputs, checked_request(arch, params, strict, watchdog, tf32, batch_invariant))

    def _program(self, inputs: Sequence[Any], request: Request) -> Program:
        if not isinstance(inputs, list | tuple):
            raise InputError(f"inputs must be a list, such as [x, w], not {type(inputs).__name__}")
        compiler = self._compilers.get(request)
        if compiler is None:
            if not self._is_complete:
                raise DefinitionError("the fusion's `with FusionDefinition() as fd:` block has not been completed")
            if not self._graph.outputs:
                raise DefinitionError("the fusion has no output; call fd.add_output")
            compiler = self._compilers[request] = Compiler(lambda _: self._graph, request)
        return compiler.program(inputs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """A definition does not change after its block, so copies of a module that holds one share its kernels."""
        return self

    def __str__(self) -> str:
        return str(self._graph)

    def __repr__(self) -> str:
        body = "\n    ".join(self._recorder.lines or ["pass"])
        return f"from matweld import DataType, FusionDefinition\n\nwith FusionDefinition() as fd:\n    {body}\n"
