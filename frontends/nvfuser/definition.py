"""FusionDefinition: defines a fusion in nvFuser's Python vocabulary, and compiles or executes it."""

import copy
import threading
from collections.abc import Iterable, Sequence
from typing import Any, Never, Self

import torch

from matweld.codegen.target import Target
from matweld.frontends.nvfuser.execution import AdaptedProgram, check_keywords, program_inputs, write_back
from matweld.frontends.nvfuser.ops import Ops
from matweld.frontends.nvfuser.ops.arguments import checked_dtype, checked_stride_order, described_strides, integers
from matweld.frontends.nvfuser.ops.sizes import bound, needs_binding, size_inputs
from matweld.frontends.nvfuser.ops.values import Recorder, Sizes, Value, Vector, source
from matweld.frontends.nvfuser.printing import Printing
from matweld.frontends.nvfuser.repro import definition_source
from matweld.frontends.nvfuser.validation import validated
from matweld.fusion import ir
from matweld.fusion.dtypes import DataType, data_type
from matweld.fusion.errors import DefinitionError
from matweld.inputs import checked_shapes, require_list
from matweld.precompile import Arguments, MAxes, precompile
from matweld.program import Compiler, Program
from matweld.request import Request, checked_request
from matweld.runtime.export.origin import DefinedOrigin
from matweld.runtime.kernel import Kernel
from matweld.scheduler.params import MatmulParams

_DEFAULT, _BATCH_INVARIANT = Request(), Request(batch_invariant=True)
_LISTS = list, tuple  # a union would be built anew on each call
_DEFINING = threading.RLock()  # held while a subclass's `definition` runs


class FusionDefinition(Printing):
    """A fusion is defined in a `with` block, or by a subclass's `definition` method, which runs when first needed.

    `str` gives the fusion as maths, and `repr` as Python that defines it again, by a function `nvfuser_fusion`.
    """

    def __init__(self) -> None:
        self._clear()

    def _clear(self) -> None:
        self._recorder = Recorder()
        self._graph = self._recorder.graph
        self._compilers: dict[Request, Compiler] = {}
        self._precompiled: set[object] = set()
        self._is_complete = False
        self._is_plain = False  # whether `execute` hands its inputs to a program, and returns what that gives
        self._takes_lists = self._overrides_schedule = False
        self._on_cpu: set[ir.Node] = set()
        self._overwritten: dict[int, int] = {}  # maps an output's position to that of the input it overwrites
        self.ops = Ops(self._recorder)

    def __enter__(self) -> Self:
        if self._graph.nodes:
            raise DefinitionError("this fusion is defined already; make a new FusionDefinition")
        self._recorder.is_open = True
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        self._takes_lists = self._takes_lists or bool(size_inputs(self._graph))
        self._is_plain = error is None and not (self._takes_lists or self._on_cpu or self._overwritten)
        self._recorder.is_open, self._is_complete = False, error is None

    def define_tensor(
        self,
        shape: Sequence[int] | None = None,
        contiguity: bool | Sequence[bool | None] = False,
        dtype: DataType = DataType.Float,
        is_cpu: bool = False,
        stride_order: Sequence[int] = (),
        *,
        sizes: Sequence[int] | None = None,
        strides: Sequence[int] | None = None,
        static_sizes: bool = False,
    ) -> Value:
        """Defines an input. A size of -1 is given at run time. With `is_cpu`, one of rank 0 may stay on the CPU.

        `contiguity`, `stride_order` and `strides` bind nothing, since each call is compiled for the strides that its
        tensors really have. `sizes` are those of an example: unless they are static, only a size of 1 is kept.
        """
        if (shape is None) == (sizes is None) or (sizes is None and (strides is not None or static_sizes)):
            raise DefinitionError("define_tensor takes either shape, or sizes with strides and static_sizes")
        if sizes is None:
            declared = integers("shape", shape)
        else:
            declared = [size if static_sizes or size == 1 else ir.DYNAMIC for size in integers("sizes", sizes)]
        rank = len(declared)
        if min(declared, default=0) < ir.DYNAMIC:
            raise DefinitionError(f"a size is -1 or at least 0, but the shape is {declared}")
        if sizes is not None and len(integers("strides", strides)) != rank:
            raise DefinitionError(f"strides must have {rank} entries, not {strides!r}")
        if sizes is not None and strides is not None:
            contiguity, stride_order = described_strides(sizes, strides)
        flags = [None if size == 1 else contiguity for size in declared] if isinstance(contiguity, bool) else contiguity
        if not isinstance(flags, Sequence) or len(flags) != rank or not all(isinstance(x, bool | None) for x in flags):
            raise DefinitionError(
                f"contiguity must be a bool or have {rank} entries, bools or None, not {contiguity!r}"
            )
        if integers("stride_order", stride_order):
            checked_stride_order(stride_order, rank)
        node = self._recorder.add(ir.TensorInput(checked_dtype(dtype), (), tuple(declared)))
        if is_cpu and not rank:
            self._on_cpu.add(node)
        given = {"shape": declared, "contiguity": flags, "dtype": dtype, "is_cpu": node in self._on_cpu}
        is_row_major = list(stride_order) == sorted(stride_order, reverse=True)
        self._recorder.record(
            node, "define_tensor", **given, **({} if is_row_major else {"stride_order": stride_order})
        )
        return Value(self.ops, node)

    def from_pytorch(self, tensor: torch.Tensor, static_sizes: bool = False) -> Value:
        """Defines an input with the rank and dtype of `tensor`, and with `static_sizes` its sizes too."""
        if not isinstance(tensor, torch.Tensor):
            raise DefinitionError(f"from_pytorch takes a tensor, not {type(tensor).__name__}")
        shape = list(tensor.shape) if static_sizes else [ir.DYNAMIC] * tensor.ndim
        is_strided = tensor.layout is torch.strided
        contiguity, order = described_strides(tensor.shape, tensor.stride()) if is_strided else (False, [])
        return self.define_tensor(shape, contiguity, data_type(tensor.dtype), tensor.is_cpu, order)

    def define_scalar(self, value: ir.Number | DataType | None = None, dtype: DataType | None = None) -> Value:
        """Defines a constant or, with no value, an input that is given as a Python number."""
        if value is not None and not isinstance(value, DataType):
            return Value(self.ops, self._recorder.constant(value, dtype))
        node = self._recorder.add(ir.ScalarInput(checked_dtype(value or dtype or DataType.Double), ()))
        self._recorder.record(node, "define_scalar", dtype=node.dtype)
        return Value(self.ops, node)

    def define_vector(
        self, values: Sizes | int | None = None, dtype: DataType = DataType.Int, *, size: int | None = None
    ) -> Vector:
        """Defines a vector of integers and integer scalars or, with `size`, of inputs that are given as one list."""
        if dtype is not DataType.Int:
            raise DefinitionError(f"a vector holds sizes, so its dtype is DataType.Int, not {dtype!r}")
        if (values is None) == (size is None):
            raise DefinitionError("define_vector takes either a list of values or a size")
        given = size if values is None else values
        if type(given) is int and given >= 0:
            self._takes_lists = True
            nodes = [self._recorder.add(ir.ScalarInput(DataType.Int, ())) for _ in range(given)]
            self._recorder.lines.append(f"{source(nodes)} = fd.define_vector({given})")
            return Vector(Value(self.ops, node) for node in nodes)
        self.ops._sizes("a vector's values", given)
        assert isinstance(given, Sequence)
        return Vector(x if isinstance(x, Value) else self.define_scalar(x) for x in given)

    def add_output(
        self, output: Value, stride_order: Sequence[int] | Value | None = None, alias_input: Value | None = None
    ) -> None:
        """`stride_order` gives each axis its place in memory from the innermost, so [0, 1] is column-major.

        `alias_input`, which may come second, is an input that `execute` overwrites with the output in place of
        returning it.
        """
        self._recorder.require_open()
        if isinstance(stride_order, Value) and alias_input is None:
            stride_order, alias_input = None, stride_order
        if alias_input is not None:
            self._overwrite(self.ops._tensor(alias_input), self.ops._tensor(output), stride_order)
        elif stride_order is not None and (places := integers("stride_order", stride_order)):
            output = self.ops.stride_order(output, places)
        self._graph.outputs.append(self.ops._tensor(output))
        self._recorder.lines.append(f"fd.add_output({output}{'' if alias_input is None else f', {alias_input}'})")

    def execute(
        self,
        inputs: Sequence[Any],
        *others: Never,
        params: MatmulParams | None = None,
        strict: bool = False,
        tf32: bool | None = None,
        batch_invariant: bool = False,
        autotune: bool = False,
        **keywords: Any,
    ) -> list[torch.Tensor]:
        """CUDA tensors run on their device, and CPU tensors in the simulator.

        The options are those of `compile`, and `keywords` are nvFuser's.
        """
        if params is None and tf32 is None and autotune is False and not strict:
            request = _BATCH_INVARIANT if batch_invariant else _DEFAULT
        else:
            request = checked_request(None, params, strict, False, tf32, batch_invariant, autotune)
        if keywords or others or not self._is_plain or not isinstance(inputs, _LISTS):
            require_list(inputs, others)
            return self._execute(inputs, request, keywords)
        self._last = program = self._program(inputs, request)
        return program._run(inputs)

    def validate(
        self,
        inputs: Sequence[Any],
        reference_outputs: Sequence[torch.Tensor] | None = None,
        device: Any = None,
        **keywords: Any,
    ) -> list[torch.Tensor]:
        """Executes, and raises unless the outputs match `reference_outputs`, or else keep the accuracy rule."""
        require_list(inputs)
        return validated(self, inputs, reference_outputs, keywords | {"device": device})

    def compile(
        self,
        inputs: Sequence[Any],
        *others: Never,
        arch: str | Target | None = None,
        params: MatmulParams | None = None,
        strict: bool = False,
        watchdog: bool = False,
        tf32: bool | None = None,
        batch_invariant: bool = False,
        autotune: bool = False,
    ) -> Program:
        """Returns the program for inputs like these, which may be CPU or meta tensors.

        With `strict`, an op that would run in PyTorch is an error. With `watchdog`, a kernel that waits on an mbarrier
        for five seconds traps; that is for debugging, and slows it. `tf32` says whether fp32 products may use TF32, and
        None follows PyTorch's setting. With `batch_invariant`, a row's result does not depend on how many came with it.
        With `autotune`, each product's schedule comes from the tuning file, or else from a trial on the GPU.
        """
        require_list(inputs, others)
        request = checked_request(arch, params, strict, watchdog, tf32, batch_invariant, autotune)
        inputs = self._inputs(inputs)
        if self._overwritten:
            raise DefinitionError(
                "an output overwrites an input, which only fd.execute does; call that, or leave alias_input out"
            )
        program = self._program(inputs, request)
        return program if self._is_plain else AdaptedProgram(program, self._inputs)

    def precompile(
        self,
        inputs: Sequence[Any],
        sizes: Iterable[int],
        *,
        axes: MAxes | None = None,
        arch: str | Target | None = None,
        workers: int | None = None,
        params: MatmulParams | None = None,
        strict: bool = False,
        tf32: bool | None = None,
        batch_invariant: bool = False,
        autotune: bool = False,
    ) -> list[Kernel]:
        """Schedules and compiles for each M of `sizes`, so that no `execute` with these options waits for that.

        `inputs` are those of one call, with any M. `axes` maps the position of each tensor that grows with M to that
        axis, and is inferred if it is left out. NVRTC runs in `workers` threads, by default one for each CPU. Nothing
        is allocated or run. Returns the kernels, each once.
        """
        require_list(inputs)
        request = checked_request(arch, params, strict, False, tf32, batch_invariant, autotune)

        def lowered(given: Arguments) -> list[Program]:
            converted = self._inputs(list(given.values()))
            return [self._compiler(request).lowered_ahead(converted)]

        return precompile(lowered, dict(enumerate(inputs)), sizes, axes, workers, self._precompiled)

    def _overwrite(self, target: ir.Node, output: ir.Node, stride_order: object) -> None:
        inputs = self._graph.inputs
        if stride_order is not None:
            raise DefinitionError("an output with alias_input has that input's strides; leave stride_order out")
        if target not in inputs or target in self._on_cpu or inputs.index(target) in self._overwritten.values():
            raise DefinitionError(
                f"alias_input must be an input on the device that no other output overwrites, not {target.name}"
            )
        if (output.dtype, len(output.shape)) != (target.dtype, len(target.shape)):
            raise DefinitionError(
                f"{output.name} overwrites {target.name}, so it must be {target.dtype.name} of rank"
                f" {len(target.shape)}, not {output.dtype.name} of rank {len(output.shape)}"
            )
        self._overwritten[len(self._graph.outputs)] = inputs.index(target)

    def _execute(self, given: Sequence[Any], request: Request, keywords: dict[str, Any]) -> list[torch.Tensor]:
        self._overrides_schedule |= bool(keywords.get("override_user_schedule"))
        inputs = self._inputs(given)
        check_keywords(keywords, inputs)
        if keywords.get("print_repro"):
            print(self._script(given, request))
        if keywords.get("save_repro_inputs"):
            self._saved_script = self._script(given, request)
        self._last = program = self._program(inputs, request)
        results = program._run(inputs)
        return write_back(program._graph, results, inputs, self._overwritten) if self._overwritten else results

    def _define_lazily(self) -> None:
        """Runs a subclass's `definition`. One that fails leaves nothing behind, and so fails alike at the next use."""
        if self._is_complete or not hasattr(self, "definition"):
            return
        with _DEFINING:
            if self._graph.nodes or self._recorder.is_open:
                return
            try:
                with self:
                    self.definition()
            except BaseException:
                self._clear()
                raise

    def _defined(self) -> ir.Graph:
        self._define_lazily()
        if not self._is_complete:
            raise DefinitionError("the fusion's `with FusionDefinition() as fd:` block has not been completed")
        return self._graph

    def _inputs(self, given: Sequence[Any]) -> Sequence[Any]:
        """Converts the inputs of `execute` into those of a program."""
        defined = self._defined().inputs
        return program_inputs(defined, given, self._on_cpu) if self._takes_lists or self._on_cpu else given

    def _program_for(self, inputs: Sequence[Any]) -> Program:
        require_list(inputs)
        return self._program(self._inputs(inputs), _DEFAULT)

    def _program(self, inputs: Sequence[Any], request: Request) -> Program:
        return (self._compilers.get(request) or self._compiler(request)).program(inputs)

    def _compiler(self, request: Request) -> Compiler:
        compiler = self._compilers.get(request)
        if compiler is None:
            self._check_runs()
            static = size_inputs(self._graph)
            origin = DefinedOrigin(self._graph_for, static, self._defined)
            compiler = self._compilers[request] = Compiler(self._graph_for, request, static, True, origin)
        return compiler

    def _check_runs(self) -> None:
        if not self._graph.outputs:
            raise DefinitionError("the fusion has no output; call fd.add_output")
        if hasattr(self, "multidevice_schedule"):
            raise DefinitionError("multidevice_schedule is not supported, since a fusion runs on one device")
        if hasattr(self, "schedule") and not self._overrides_schedule:
            raise DefinitionError(
                "a subclass's schedule is not supported; pass override_user_schedule=True, with any params of your own"
            )

    def _graph_for(self, inputs: Sequence[Any]) -> ir.Graph:
        if not needs_binding(self._graph):
            return self._graph
        checked_shapes(self._graph, inputs)
        return bound(self._graph, inputs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """A definition does not change after its block, so copies of a module that holds one share its kernels."""
        if self._is_complete:
            return self
        rebuild, arguments, state = self.__reduce__()
        twin = memo[id(self)] = rebuild(*arguments)
        vars(twin).update(copy.deepcopy(state, memo))
        return twin

    def __reduce__(self) -> Any:
        """A definition is pickled as the Python that defines it, with a subclass's attributes and without programs."""
        if not self._is_complete and (self._graph.nodes or self._recorder.is_open):
            raise DefinitionError("a fusion cannot be pickled or copied before its `with` block has been completed")
        rebuilt = {*vars(FusionDefinition()), "_last"} - {"_overrides_schedule"}
        state = {name: value for name, value in vars(self).items() if name not in rebuilt}
        lines = self._recorder.lines if self._is_complete else None
        return _redefined, (type(self), lines, [node.source_line for node in self._graph.nodes]), state

    def __str__(self) -> str:
        self._define_lazily()
        return str(self._graph)

    def __repr__(self) -> str:
        self._define_lazily()
        return definition_source(self._recorder.lines)


def _redefined(kind: type[FusionDefinition], lines: list[str] | None, sources: Sequence[str] = ()) -> FusionDefinition:
    """A subclass's own methods have done their work already, so none of them runs."""
    fd = FusionDefinition()
    if lines is not None:
        with fd:
            exec("\n".join(lines), {"fd": fd, "DataType": DataType})
    for node, source_line in zip(fd._graph.nodes, sources, strict=False):
        node.source_line = source_line
    twin = object.__new__(kind)
    vars(twin).update(vars(fd))
    return twin
