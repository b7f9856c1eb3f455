"""`matweld.fuse`: keeps a function's traces, and on each call replays the first whose guards hold.

Guards on sizes are slow, and a `Compiler` looks at the sizes anyway. So a call first replays the latest trace without
them. That reaches a program only for a geometry that has passed them before, and otherwise starts again with them all.
"""

import contextlib
import copy
import functools
import inspect
import operator
import random
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Never, NoReturn, Self, overload

import torch
from torch.compiler import is_dynamo_compiling

from matweld.codegen.target import Target
from matweld.frontends.aten.versions import warn_if_untested
from matweld.frontends.torch.hooks import HookedCalls, HookRunner, UntraceableHook
from matweld.frontends.torch.launcher import Action, TracePrograms, Unchecked, current_action, is_watched
from matweld.frontends.torch.origin import input_names
from matweld.frontends.torch.proxy import ModuleProxy
from matweld.fusion.caller import warn
from matweld.fusion.errors import DefinitionError, InputError
from matweld.inputs import require_cpu, require_list
from matweld.precompile import Arguments, MAxes, precompile
from matweld.program import Program
from matweld.request import Request, checked_request
from matweld.runtime.kernel import Kernel
from matweld.runtime.torch_private import (
    disable_current_modes,
    has_hooks,
    is_fx_symbolic_tracing,
    tree_leaves,
    tree_map_only,
)
from matweld.scheduler.params import MatmulParams

if TYPE_CHECKING:
    from matweld.frontends.torch.capture import Trace

MAX_TRACES = 512  # kept for each function
_chance = random.Random(0)
_FX_TRACE = torch.fx.Tracer.trace.__code__

Interceptor = Callable[["Fused", tuple[Any, ...], dict[str, Any]], Any]
_handlers: list[Interceptor] = []


@contextlib.contextmanager
def intercepted(handler: Interceptor) -> Iterator[None]:
    """Gives each call of a fused function, in any thread, to `handler(fused, args, kwargs)` in place of running it.

    `fused.__wrapped__(*args, **kwargs)` computes the result, since `args` begin with a method's instance.
    """
    _handlers.append(handler)
    try:
        yield
    finally:
        _handlers.remove(handler)


@overload
def fuse(
    function: Callable[..., Any],
    /,
    *,
    params: MatmulParams | None = ...,
    strict: bool = ...,
    tf32: bool | None = ...,
    batch_invariant: bool = ...,
    autotune: bool = ...,
) -> "Fused": ...


@overload
def fuse(
    *,
    params: MatmulParams | None = ...,
    strict: bool = ...,
    tf32: bool | None = ...,
    batch_invariant: bool = ...,
    autotune: bool = ...,
) -> Callable[[Callable[..., Any]], "Fused"]: ...


def fuse(
    function: Callable[..., Any] | None = None,
    /,
    *,
    params: MatmulParams | None = None,
    strict: bool = False,
    tf32: bool | None = None,
    batch_invariant: bool = False,
    autotune: bool = False,
) -> Any:
    """Compiles a PyTorch function, method or module. Use it as `@fuse` or as `@fuse(strict=True)`.

    With `strict`, an op that would run in PyTorch is an error. `tf32` says whether fp32 products may use TF32, and None
    follows PyTorch's setting. With `batch_invariant`, a row's result does not depend on how many came with it. With
    `autotune`, each product's schedule comes from the tuning file, or else from a trial on the GPU.
    """
    request = checked_request(None, params, strict, False, tf32, batch_invariant, autotune)
    return functools.partial(_fused, request=request) if function is None else _fused(function, request)


def _fused(function: Callable[..., Any], request: Request) -> "Fused":
    return (_FusedModule if isinstance(function, torch.nn.Module) else Fused)(function, request)


class Fused:
    """The result of `fuse`. It is called as the function that it wraps is."""

    def __init__(self, function: Callable[..., Any], request: Request) -> None:
        if not callable(function) or isinstance(function, type):
            raise DefinitionError(f"fuse takes a function, a method or an instance of nn.Module, not {function!r}")
        functools.update_wrapper(self, function, updated=())
        self._function, self._request = function, request
        self._bound: tuple[Any, ...] = ()
        self._traces: list[Trace] = []  # the most recently used is the first
        self._hooked = HookedCalls()
        self._precompiled: set[object] = set()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        function, args = self._function, self._bound + args
        if is_dynamo_compiling():
            return function(*args, **kwargs)
        call = {"function": function, "args": args, "kwargs": kwargs}
        for trace in () if _handlers else self._traces:
            if trace.holds_but_for_sizes(call):
                try:
                    return trace.replay(function, args, kwargs)
                except Unchecked:
                    pass
                except (ArithmeticError, ValueError, IndexError):  # as arithmetic or a slice of the wrong sizes raises
                    if trace.holds(call):  # the program may have run, and must not write twice
                        raise
            break
        if torch.jit.is_tracing() or _is_under_fx() or self._hooked.has(args, kwargs):
            return function(*args, **kwargs)
        try:
            if _handlers:
                return _handlers[-1](self, args, kwargs)
            return function(*args, **kwargs) if is_watched() else self._replay(TracePrograms.program, args, kwargs)
        except UntraceableHook as error:
            if self._request.strict:
                raise
            warn(f"{error}\nThe call runs in PyTorch while that hook is there. Fuse the module that has it instead.")
            self._hooked.add(args, kwargs, error.modules)
        return function(*args, **kwargs)

    def compile(
        self,
        inputs: Sequence[Any],
        *others: Never,
        arch: str | Target | None = None,
        params: MatmulParams | None = None,
        strict: bool | None = None,
        watchdog: bool = False,
        tf32: bool | None = None,
        batch_invariant: bool | None = None,
        autotune: bool | None = None,
    ) -> Program:
        """Returns the program for positional arguments like these, which may be CPU or meta tensors.

        The options of `fuse` default to those given to it. The rest is as in `FusionDefinition.compile`.
        """
        require_list(inputs, others)
        own = self._request
        request = checked_request(
            arch,
            own.params if params is None else params,
            own.strict if strict is None else strict,
            watchdog,
            own.tf32 if tf32 is None else tf32,
            own.batch_invariant if batch_invariant is None else batch_invariant,
            own.tuner is not None if autotune is None else autotune,
        )
        return self._compiled(request, (*self._bound, *inputs), {})

    def precompile(
        self,
        inputs: Sequence[Any],
        sizes: Iterable[int],
        *,
        axes: MAxes | None = None,
        kwargs: Mapping[str, Any] | None = None,
        arch: str | Target | None = None,
        workers: int | None = None,
    ) -> list[Kernel]:
        """Traces, schedules and compiles for each M of `sizes`, so that no call with one of them waits for that.

        `inputs` and `kwargs` are the arguments of one call, with any M. `axes` maps the position or keyword of each
        tensor that grows with M to that axis, and is inferred if it is left out. NVRTC runs in `workers` threads, by
        default one for each CPU. Nothing is allocated or run. Returns the kernels, each once.
        """
        require_list(inputs)
        if not isinstance(kwargs, Mapping | None) or not all(isinstance(name, str) for name in kwargs or ()):
            raise InputError("kwargs must be a dict of the call's keyword arguments, by their names")
        request = replace(self._request, arch=checked_request(arch).arch)

        def lowered(given: Arguments) -> list[Program]:
            args = (*self._bound, *(x for key, x in given.items() if isinstance(key, int)))
            named = {key: x for key, x in given.items() if isinstance(key, str)}
            done = self._reached(_Compile(request, TracePrograms.lowered_ahead), args, named)
            return [done.program, done.backward] if done.backward else [done.program]

        examples: Arguments = dict([*enumerate(inputs), *(kwargs or {}).items()])
        return precompile(lowered, examples, sizes, axes, workers, self._precompiled)

    def _compiled(self, request: Request, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Program:
        """Returns the program for a call as `intercepted` gives it."""
        done = self._reached(_Compile(request, TracePrograms.program), args, kwargs)
        if done.backward is None or request == self._request:
            return _TracedProgram(self, request, (args, kwargs), done.program, done.backward)
        twin = Fused(self._function, request)  # a backward pass cannot be told its request, so its trace holds that
        twin._bound = self._bound
        return twin._compiled(request, args, kwargs)

    def _reached(self, action: "_Compile", args: tuple[Any, ...], kwargs: dict[str, Any]) -> "_Compile":
        try:
            with disable_current_modes():
                self._replay(action, args, kwargs)
        except _Compile:
            return action.with_traceback(None)  # which would hold the action itself, in a cycle
        raise DefinitionError("the function computes no tensor, so there is nothing to compile")

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        """Binds it as a method. All instances share the traces."""
        if instance is None and _is_under_fx() and inspect.isfunction(self._function):
            return self._function  # FX reads the code of the root's `forward`
        if instance is None or isinstance(self._function, torch.nn.Module) or self._bound:
            return self
        bound = object.__new__(type(self))
        bound.__dict__ = {**self.__dict__, "_bound": (instance,), "_unbound": self}
        return bound

    def __reduce__(self) -> Any:
        """A decorated function is pickled by its name, as a plain function is. No trace is copied."""
        function = self._function
        if self._bound:
            return _bound, (vars(self).get("_unbound") or _fused(function, self._request), *self._bound)
        if inspect.isfunction(function) and _is_named(self, function):
            return function.__qualname__
        return _fused, (function, self._request)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """The wrapped module may refer back to this wrapper. Copying the module has then copied the wrapper too."""
        if isinstance(recipe := self.__reduce__(), str):
            return self
        make, parts = recipe
        return memo.setdefault(id(self), make(*copy.deepcopy(parts, memo)))

    def __repr__(self) -> str:
        return f"matweld.fuse({self._function!r})"

    def _replay(self, action: Action, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        function, traces = self._function, self._traces
        call = {"function": function, "args": args, "kwargs": kwargs}
        for trace in traces:
            if trace.holds(call):
                break
        else:
            trace = self._trace(call)
        if not traces or traces[0] is not trace:
            kept = [trace, *(other for other in traces if other is not trace)]
            if len(kept) > MAX_TRACES:  # any of the older half goes, since in a cycle the very oldest is needed next
                del kept[_chance.randrange(MAX_TRACES // 2, len(kept))]
            traces[:] = kept
        token = current_action.set(action)
        try:
            return trace.replay(function, args, kwargs)
        finally:
            current_action.reset(token)

    def _trace(self, call: dict[str, Any]) -> "Trace":
        # Dynamo takes a second to import, which a user of FusionDefinition need not pay.
        from matweld.frontends.aten import graphs, rewrites
        from matweld.frontends.torch import capture, gradients, runner, writes

        warn_if_untested()
        request, traces = self._request, self._traces

        def backend(module: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
            writes.refuse_gradients(module)
            names = list(input_names(module, call["function"]))
            programs = TracePrograms(request, capture.needs_gradient(module), names)
            if programs.is_training or graphs.has_wrappers(inputs):
                return gradients.differentiated(module, inputs, programs.forward, programs.backward)

            def compiled(aten: torch.fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
                traced = graphs.functionalized(aten, examples)
                return runner.split(traced, programs.forward, is_as_traced=not rewrites.rewrite_graph(traced.graph))

            return writes.with_writes(graphs.to_aten(module, inputs), inputs, names, compiled)

        def expire(trace: "Trace | None") -> None:
            traces[:] = [other for other in traces if other is not trace]

        return capture.capture(call, backend, expire)


def _is_under_fx() -> bool:
    """Whether this thread is in a symbolic trace of `torch.fx`, whose own flag holds for every thread."""
    return is_fx_symbolic_tracing() and any(x.f_code is _FX_TRACE for x, _ in traceback.walk_stack(sys._getframe()))


def _is_named(fused: Fused, function: Callable[..., Any]) -> bool:
    try:
        return operator.attrgetter(function.__qualname__)(sys.modules.get(function.__module__)) is fused
    except AttributeError:
        return False


def _bound(fused: Fused, instance: object) -> Fused:
    return fused.__get__(instance)


class _InstanceOnly(property):
    """FX looks for the `forward` of its root in the class, which does not know the wrapped module."""

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is None and _is_under_fx():
            raise DefinitionError("torch.fx cannot take a fused module as its root; trace its __wrapped__ instead")
        return super().__get__(instance, owner)


class _FusedModule(Fused, ModuleProxy):  # type: ignore[misc]
    """A fused module, which can take the place of its original, also within another. Its own hooks run in Python."""

    def __init__(self, module: Any, request: Request) -> None:
        runner = HookRunner(module, lambda *args, **kwargs: self.forward(*args, **kwargs))
        vars(self).update(vars(Fused(module, request)), _forward=Fused(module.forward, request), _hook_runner=runner)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module = self.__wrapped__
        if is_dynamo_compiling() or not has_hooks(module) or _is_under_fx():
            return Fused.__call__(self, *args, **kwargs)
        return type(module).__call__(self._hook_runner, *args, **kwargs)

    def precompile(self, inputs: Sequence[Any], sizes: Iterable[int], **options: Any) -> list[Kernel]:
        """A module with hooks runs those in Python, and fuses its `forward`, which has traces of its own."""
        fused = self._fused_forward() if has_hooks(self.__wrapped__) else self
        return Fused.precompile(fused, inputs, sizes, **options)

    def __copy__(self) -> Fused:
        return _fused(copy.copy(self.__wrapped__), self._request)

    @_InstanceOnly
    def forward(self) -> Callable[..., Any]:
        """Skips the module's hooks, as any `forward` does. A later patch of `forward` may call the one read here."""
        plain = self.__wrapped__.forward
        if is_dynamo_compiling():
            return plain
        fused = self._fused_forward()
        return functools.wraps(plain)(lambda *args, **kwargs: fused(*args, **kwargs))  # torch.export reads its code

    def _fused_forward(self) -> Fused:
        if self._forward._function != (plain := self.__wrapped__.forward):
            vars(self)["_forward"] = Fused(plain, self._request)
        return self._forward


class _Compile(Exception):
    """The action that compiles the fusion, and ends the replay where that would run."""

    def __call__(self, programs: TracePrograms, inputs: Sequence[Any]) -> NoReturn:
        request, program_for = self.args
        self.program: Program = program_for(programs, inputs, request)
        self.inputs, self.backward = inputs, programs.backward_program(inputs, self.program._target)
        raise self


class _TracedProgram(Program):
    """Describes the program that was compiled, and is called through the function's guards."""

    def __init__(self, fused: Fused, request: Request, call: Any, program: Program, backward: Program | None) -> None:
        self.__dict__.update(vars(program))
        self._fused, self._traced_request, self.backward = fused, request, backward
        self._call = tree_map_only(torch.Tensor, _TensorSpec.of, call)

    def __reduce__(self) -> Any:
        """The copy traces its function again."""
        return _recompiled, (self._fused, self._traced_request, self._call)

    def __call__(self, *inputs: Any) -> list[torch.Tensor]:
        return self._outputs(functools.partial(TracePrograms.program, request=self._traced_request), inputs)

    def simulate(self, *inputs: Any) -> list[torch.Tensor]:
        request = replace(self._traced_request, arch=self._target)
        return self._outputs(functools.partial(_simulated, request), inputs)

    def _resolved(self, inputs: Sequence[Any]) -> tuple[Program, Sequence[Any]]:
        action = _Compile(self._traced_request, TracePrograms.program)
        done = self._fused._reached(action, (*self._fused._bound, *inputs), {})
        return done.program, done.inputs

    def _outputs(self, action: Action, inputs: Sequence[Any]) -> list[torch.Tensor]:
        result = self._fused._replay(action, (*self._fused._bound, *inputs), {})
        return [result] if isinstance(result, torch.Tensor) else tree_leaves(result)


@dataclass(frozen=True)
class _TensorSpec:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    options: dict[str, Any]

    @classmethod
    def of(cls, x: torch.Tensor) -> Self:
        return cls(tuple(x.shape), x.stride(), {"dtype": x.dtype, "device": x.device, "requires_grad": x.requires_grad})

    def empty(self) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.strides, **self.options)


def _recompiled(fused: Fused, request: Request, call: Any) -> Program:
    return fused._compiled(request, *tree_map_only(_TensorSpec, _TensorSpec.empty, call))


def _simulated(request: Request, programs: TracePrograms, inputs: Sequence[Any]) -> Program:
    require_cpu(inputs)
    return programs.program(inputs, request)
