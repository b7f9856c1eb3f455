"""A program is a fusion lowered for inputs of given shapes and strides. Other inputs get another program."""

import contextlib
import functools
import itertools
import os
import random
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch

from matweld.codegen.launch import TensorLayout
from matweld.explain import explain
from matweld.export import interface, write
from matweld.fusion.caller import warn
from matweld.fusion.dtypes import DataType
from matweld.fusion.errors import DefinitionError, InputError, ScheduleError
from matweld.fusion.ir import Foreign, Graph, Matmul, Reduction
from matweld.fusion.partition.products import TF32_IS_OFF
from matweld.fusion.rewrite import rewritten
from matweld.inputs import checked_shapes, common_device, require_cpu
from matweld.lowering import lower
from matweld.lowering.options import Options
from matweld.profile import Profile, profile
from matweld.request import Request, chosen_target
from matweld.runtime.device import arch_of
from matweld.runtime.display import preformatted
from matweld.runtime.executor import Inputs, Runner, geometry, recogniser, runner
from matweld.runtime.export.origin import Origin
from matweld.runtime.kernel import Kernel
from matweld.runtime.steps import GemmStep, KernelCopyStep, KernelStep, Placement, TorchStep, allows_tf32
from matweld.runtime.tensors import layout_of, meta_tensor
from matweld.runtime.torch_private import current_gpu, disable_current_modes, len_torch_dispatch_stack
from matweld.runtime.writes import guarded
from matweld.scheduler.params import MatmulParams
from matweld.tuning.launches import replayed

MAX_PROGRAMS = 4096  # per fusion and set of options; their kernels are cached separately
RECENT = 8  # programs whose inputs are recognised without building a key

_bookkeeping = threading.Lock()  # guards every compiler's table; never held while a program is made
_chance = random.Random(0)

Observer = Callable[["Program", Graph, Inputs], None]
_observers: list[Observer] = []


@contextlib.contextmanager
def observed(observer: Observer) -> Iterator[None]:
    """Shows each new program, in any thread, to `observer`, with the graph and the inputs that it was made from."""
    _observers.append(observer)
    try:
        yield
    finally:
        _observers.remove(observer)


@dataclass(eq=False)
class Compiler:
    """All programs of one fusion under one request, by the guard that they pass.

    `graph_for` gives the graph for inputs of a new geometry. The values of the numbers at the positions `static` count
    as geometry. With `is_defined`, `graph_for` is a FusionDefinition's, and so can be pickled. With no `origin`, an
    export has fixed sizes.
    """

    graph_for: Callable[[Sequence[Any]], Graph]
    request: Request
    static: tuple[int, ...] = ()
    is_defined: bool = False
    origin: Origin | None = None

    def __post_init__(self) -> None:
        self.programs: OrderedDict[tuple[Any, ...], Program] = OrderedDict()  # the most recently used is the last
        self.recent: list[tuple[Callable[[Inputs], bool], Program]] = []

    def program(self, inputs: Sequence[Any]) -> "Program":
        for recognises, program in self.recent:
            if recognises(inputs):
                return program
        program = self._look_up(inputs)
        self.recent = [(recogniser(inputs, self.static, program._follows_tf32), program), *self.recent[: RECENT - 1]]
        return program

    def lowered_ahead(self, inputs: Sequence[Any]) -> "Program":
        """The program for inputs that need not hold data. It is kept if that evicts none, and no observer misses it."""
        guard = geometry(inputs, self.static)
        with disable_current_modes():
            program = Program(self, inputs, True)
        with _bookkeeping:
            if len(self.programs) < MAX_PROGRAMS and not _observers:
                self.programs.setdefault(guard, program)
        return program

    def _look_up(self, inputs: Sequence[Any]) -> "Program":
        guard = geometry(inputs, self.static)
        if (program := self.programs.get(guard)) is None:
            with disable_current_modes() if len_torch_dispatch_stack() else contextlib.nullcontext():
                program = Program(self, inputs)
        with _bookkeeping:
            self.programs[guard] = program
            self.programs.move_to_end(guard)
            if len(self.programs) > MAX_PROGRAMS:
                # Evict at random from the older half, since strict LRU misses every time on a cycle of shapes.
                victim = _chance.randrange(len(self.programs) // 2)
                del self.programs[next(itertools.islice(self.programs, victim, None))]
        return program

    def __reduce__(self) -> Any:
        if not self.is_defined:
            raise DefinitionError(
                "this program is a part of a traced graph, which cannot be pickled; pickle the function or module"
                " that it came from"
            )
        return Compiler, (self.graph_for, self.request, self.static, True, self.origin)


class Program:
    """Made by `compile`. If a fused function's call needs a gradient, `backward` is the program that computes it."""

    backward: "Program | None" = None

    def __init__(self, compiler: Compiler, inputs: Sequence[Any], is_ahead: bool = False) -> None:
        """With `is_ahead` no call waits for it, so NVRTC does not run yet, and the inputs need not hold data."""
        self._compiler, request = compiler, compiler.request
        defined = compiler.graph_for(inputs)
        self._graph = graph = rewritten(defined, checked_shapes(defined, inputs))
        tensors = {node: x for node, x in zip(graph.inputs, inputs, strict=True) if not node.is_scalar}
        self._wants_gradient = any(x.requires_grad for x in tensors.values())
        self._device = common_device(tensors)
        self._target = chosen_target(request.arch, self._device)
        self._specs = tuple(layout_of(x) if isinstance(x, torch.Tensor) else x for x in inputs)
        specs = dict(zip(graph.inputs, self._specs, strict=True))
        placements = {node: Placement(node, specs[node]) for node in tensors}
        operands = (arg for node in defined.ops() if node.is_product for arg in node.args[:2])
        self._follows_tf32 = request.tf32 is None and any(arg.dtype is DataType.Float for arg in operands)
        self._tf32 = tf32 = allows_tf32() if request.tf32 is None else request.tf32
        invariant = request.batch_invariant or defined.batch_invariant
        params = request.params or MatmulParams()
        options = Options(params, self._target, request.watchdog, tf32, invariant, request.is_training)
        tuner = request.tuner and functools.partial(request.tuner, self._device)
        self._steps = lower(graph, placements, options, tuner)
        self._gemms = [step for step in self._steps if isinstance(step, GemmStep)]
        self._left = [x for x in self._steps if isinstance(x, TorchStep) and x.is_work and not x.node.is_helper]
        self._gpu = self._device.index if self._device.type == "cuda" else None
        self._runner: Runner | None = None
        if request.strict and self._left:
            # Name an unfused matmul if there is one, since the ops around it are unfused because of it.
            step = next((step for step in self._left if step.node.is_product), self._left[0])
            raise ScheduleError(f"strict=True, but {step.node} would run in PyTorch: {step.reason}")
        reductions = (step for step in self._left if isinstance(step.node, Matmul | Reduction | Foreign))
        if options.batch_invariant and (first := next(reductions, None)):
            warn(f"batch_invariant=True does not cover {first.node}, which runs in PyTorch: {first.reason}")
        if is_ahead:
            return
        if self._gpu is not None and self._target.arch == arch_of(self._gpu):
            self._prepare()
        for observer in _observers:
            observer(self, defined, inputs)

    @property
    def kernels(self) -> list[Kernel]:
        """The kernels that compute the fusion, in launch order."""
        return [x.kernel for x in self._steps if isinstance(x, KernelStep) and not isinstance(x, KernelCopyStep)]

    @property
    def copy_kernels(self) -> list[Kernel]:
        """The kernels that copy a matmul's operands to an aligned address and pitch."""
        return [step.kernel for step in self._steps if isinstance(step, KernelCopyStep)]

    @property
    def unfused(self) -> list[str]:
        """The ops that are left to PyTorch. A product that lacks only TF32 says so."""
        return [f"{x.node} (needs tf32=True)" if x.reason == TF32_IS_OFF else repr(x.node) for x in self._left]

    def explain(self, verbose: bool = False) -> str:
        """Says what each kernel computes, and what stayed in PyTorch and why. `verbose` adds each param's reason."""
        return explain(self._steps, self._target, verbose)

    def export(self, name: str, out: str | os.PathLike[str] = ".") -> list[Path]:
        """Writes `name`.h and `name`.cu into the folder `out`, and returns their paths.

        They define a C function `name` that runs this program, and that builds with nvcc alone.
        """
        return write(interface(self, name, self._compiler.origin or Origin(lambda _: self._graph)), out)

    def profile(self, *inputs: Any) -> Profile:
        """Runs on these CUDA tensors with clock reads in each GEMM kernel, and returns where the time went."""
        return profile(*self._resolved(inputs))

    def _resolved(self, inputs: Inputs) -> tuple["Program", Inputs]:
        """The program that a call would run, and the inputs that its steps would get."""
        return self._compiler.program(inputs), inputs

    def _like(self, graph_for: Callable[[Sequence[Any]], Graph], inputs: Sequence[Any]) -> "Program":
        """The program with the same schedules for other meta tensors."""
        tuner = replayed(self._gemms, "an export")
        request = replace(self._compiler.request, arch=self._target, tf32=self._tf32, tuner=tuner)
        return Program(Compiler(graph_for, request), inputs, is_ahead=True)

    def __call__(self, *inputs: Any) -> list[torch.Tensor]:
        """CUDA tensors run on their device, and CPU tensors in the simulator."""
        return self._compiler.program(inputs)._run(inputs)

    def simulate(self, *inputs: Any) -> list[torch.Tensor]:
        """Runs the kernels for this program's target in the simulator, on CPU tensors."""
        require_cpu(inputs)
        request = replace(self._compiler.request, arch=self._target)
        return Program(replace(self._compiler, request=request), inputs)._run(inputs)

    def _repr_html_(self) -> str:
        kernels = {kernel.name: kernel for kernel in (*self.copy_kernels, *self.kernels)}.values()
        return preformatted(self.explain()) + "".join(kernel._repr_html_(is_open=False) for kernel in kernels)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __reduce__(self) -> Any:
        """The copy is lowered again, for this target and on meta tensors, so loading it needs no GPU."""
        own = self._compiler.request
        tuner = None if self._device.type == "cpu" else own.tuner
        return _restored, (self._compiler, replace(own, arch=self._target, tf32=self._tf32, tuner=tuner), self._specs)

    def _run(self, inputs: Sequence[Any]) -> list[torch.Tensor]:
        if self._wants_gradient and torch.is_grad_enabled():
            raise InputError(
                "an input requires a gradient, which only matweld.fuse and torch.compile compute; use one of those, or"
                " call this under torch.no_grad()"
            )
        if len_torch_dispatch_stack():  # a mode that replays ops would corrupt the program's own tensors
            with disable_current_modes():
                return self._run(inputs)
        if self._gpu is not None and self._gpu != current_gpu():
            with torch.cuda.device(self._gpu):  # outputs are allocated on the current one
                return self._run(inputs)
        return (self._runner or self._prepare())(inputs)

    def _input_name(self, position: int) -> str:
        names = self._compiler.origin.parameters(self._specs) if self._compiler.origin else {}
        own = f"the input {self._graph.inputs[position].name}"
        return f"{names[position][0]} ({own})" if position in names else own

    def _prepare(self) -> Runner:
        if self._device.type == "meta":
            raise InputError(
                "meta tensors hold no data: they serve for compiling, and running needs CPU or CUDA tensors"
            )
        if self._gpu is not None and (own := arch_of(self._gpu)) != self._target.arch:
            raise InputError(
                f"this program is for {self._target.arch}, and {self._device} is an {own}; leave arch out, or run it"
                " in the simulator on CPU tensors"
            )
        run = runner(self._graph, self._steps, self._device)
        self._runner = guarded(run, self._graph, self._specs, self._input_name)
        return self._runner


def _restored(compiler: Compiler, request: Request, specs: Sequence[Any]) -> Program:
    inputs = [meta_tensor(x) if isinstance(x, TensorLayout) else x for x in specs]
    program = Program(replace(compiler, request=request), inputs)
    program._compiler = compiler  # its calls are under the options that the user gave
    return program
