"""`matweld.fuse`: keeps a function's traces, and on each call replays the first whose guards hold."""

import functools
import inspect
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NoReturn, Self, overload

import torch
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils._pytree import tree_leaves

from matweld.codegen.target import Target
from matweld.definition import checked_request
from matweld.fusion.errors import DefinitionError, InputError
from matweld.program import Program, Request
from matweld.scheduler.params import MatmulParams

if TYPE_CHECKING:
    from matweld.tracing.capture import Trace
    from matweld.tracing.runner import Fusion

MAX_TRACES = 64  # kept for each function; the one unused for longest goes first

# What a trace does with its fusion and that fusion's inputs, when it is not simply to run them.
Action = Callable[["Fusion", Sequence[Any]], Sequence[torch.Tensor]]
_action: ContextVar[Action | None] = ContextVar("matweld_action", default=None)


@overload
def fuse(
    function: Callable[..., Any], /, *, params: MatmulParams | None = ..., strict: bool = ..., tf32: bool | None = ...
) -> "Fused": ...


@overload
def fuse(
    *, params: MatmulParams | None = ..., strict: bool = ..., tf32: bool | None = ...
) -> Callable[[Callable[..., Any]], "Fused"]: ...


def fuse(
    function: Callable[..., Any] | None = None,
    /,
    *,
    params: MatmulParams | None = None,
    strict: bool = False,
    tf32: bool | None = None,
) -> Any:
    """Compiles a PyTorch function, method or module. Use it as `@fuse` or as `@fuse(strict=True)`.

    With `strict`, an op that would run in PyTorch is an error. `tf32` says whether fp32 products may use TF32, and None
    follows PyTorch's setting.
    """
    request = checked_request(params=params, strict=strict, tf32=tf32)
    return functools.partial(Fused, request=request) if function is None else Fused(function, request)


class Fused:
    """Called as the function that it wraps."""

    def __init__(self, function: Callable[..., Any], request: Request) -> None:
        if not callable(function) or isinstance(function, type):
            raise DefinitionError(f"fuse takes a function, a method or an instance of nn.Module, not {function!r}")
        functools.update_wrapper(self, function, updated=())
        self._function, self._request = function, request
        self._bound: tuple[Any, ...] = ()
        self._traces: list[Trace] = []

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        function, args = self._function, self._bound + args
        if is_dynamo_compiling():
            return function(*args, **kwargs)
        call, traces = {"function": function, "args": args, "kwargs": kwargs}, self._traces
        for trace in traces:
            if trace.holds(call):
                break
        else:
            if get_proxy_mode() or torch.jit.is_tracing():  # another tracer is at work, and would not see a launch
                return function(*args, **kwargs)
            trace = self._trace(call)
        if not traces or traces[0] is not trace:
            traces[:] = [trace, *(other for other in traces if other is not trace)][:MAX_TRACES]
        return trace.replay(function, args, kwargs)

    def compile(
        self,
        inputs: Sequence[Any],
        *,
        arch: str | Target | None = None,
        params: MatmulParams | None = None,
        strict: bool | None = None,
        watchdog: bool = False,
        tf32: bool | None = None,
    ) -> Program:
        """The program for positional arguments like these, which may be CPU or meta tensors.

        `params`, `strict` and `tf32` default to those given to `fuse`. The rest is as in `FusionDefinition.compile`.
        """
        if not isinstance(inputs, list | tuple):
            raise InputError(f"inputs must be a list, such as [x, w], not {type(inputs).__name__}")
        own = self._request
        request = checked_request(
            arch,
            own.params if params is None else params,
            own.strict if strict is None else strict,
            watchdog,
            own.tf32 if tf32 is None else tf32,
        )
        try:
            self._with(_Compile(request), inputs)
        except _Compile as done:
            return _TracedProgram(self, request, done.program)
        raise DefinitionError("the function computes no tensor, so there is nothing to compile")

    def __get__(self, instance: object, owner: type | None = None) -> Self:
        """As a method. All instances share the traces."""
        if instance is None or isinstance(self._function, torch.nn.Module) or self._bound:
            return self
        bound = object.__new__(type(self))
        bound.__dict__ = {**self.__dict__, "_bound": (instance,)}
        return bound

    def __reduce__(self) -> Any:
        """A decorated function is pickled and copied by its name, as any function is. Traces are never copied."""
        if self._bound:
            return getattr, (*self._bound, self.__name__)  # type: ignore[attr-defined]
        return self.__qualname__ if inspect.isfunction(self._function) else (Fused, (self._function, self._request))  # type: ignore[attr-defined]

    def __repr__(self) -> str:
        return f"matweld.fuse({self._function!r})"

    def _with(self, action: Action, inputs: Sequence[Any]) -> Any:
        token = _action.set(action)
        try:
            return self(*inputs)
        finally:
            _action.reset(token)

    def _trace(self, call: dict[str, Any]) -> "Trace":
        # Dynamo takes a second to import, which a user of FusionDefinition need not pay.
        from matweld.tracing import aten, capture, runner

        request, traces = self._request, self._traces

        def backend(module: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
            launcher = functools.partial(_launcher, request, capture.needs_gradient(module))
            return runner.split(aten.to_aten(module, inputs), launcher)

        def expire(trace: "Trace") -> None:
            traces[:] = [other for other in traces if other is not trace]

        return capture.capture(call, backend, expire)


def _launcher(request: Request, needs_gradient: bool, fusion: "Fusion") -> Callable[..., Sequence[torch.Tensor]]:
    program_for = fusion.compiler(request).program

    def launch(inputs: Sequence[Any]) -> Sequence[torch.Tensor]:
        if forward_ad._current_level >= 0 and any(map(_has_tangent, inputs)):
            raise InputError("this call needs a forward gradient, and a fusion computes none; pass x.detach()")
        action = _action.get()
        return program_for(inputs)._run(inputs) if action is None else action(fusion, inputs)

    def refuse(inputs: Sequence[Any]) -> Sequence[torch.Tensor]:
        if isinstance(action := _action.get(), _Compile):
            action(fusion, inputs)
        raise InputError("this call needs a gradient, and a fusion computes none; call it under torch.no_grad()")

    return refuse if needs_gradient else launch


def _has_tangent(x: object) -> bool:
    return isinstance(x, torch.Tensor) and forward_ad.unpack_dual(x).tangent is not None


class _Compile(Exception):
    """The action that compiles the fusion, and ends the replay where that would run."""

    def __call__(self, fusion: "Fusion", inputs: Sequence[Any]) -> NoReturn:
        self.program = fusion.compiler(self.args[0]).program(inputs)
        raise self


class _TracedProgram(Program):
    """Describes the program that was compiled, and is called through the function's guards."""

    def __init__(self, fused: Fused, request: Request, program: Program) -> None:
        self.__dict__.update(vars(program))
        self._fused, self._traced_request = fused, request

    def __call__(self, *inputs: Any) -> list[torch.Tensor]:
        return self._outputs(functools.partial(_run, self._traced_request), inputs)

    def simulate(self, *inputs: Any) -> list[torch.Tensor]:
        request = replace(self._traced_request, arch=self._target)
        return self._outputs(functools.partial(_simulate, request), inputs)

    def _outputs(self, action: Action, inputs: Sequence[Any]) -> list[torch.Tensor]:
        result = self._fused._with(action, inputs)
        return [result] if isinstance(result, torch.Tensor) else tree_leaves(result)


def _run(request: Request, fusion: "Fusion", inputs: Sequence[Any]) -> Sequence[torch.Tensor]:
    return fusion.compiler(request).program(inputs)._run(inputs)


def _simulate(request: Request, fusion: "Fusion", inputs: Sequence[Any]) -> Sequence[torch.Tensor]:
    if any(isinstance(x, torch.Tensor) and not x.is_cpu for x in inputs):
        raise InputError("the simulator takes CPU tensors; pass x.cpu()")
    return _run(request, fusion, inputs)
