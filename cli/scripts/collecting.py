"""Finds the fusions of a script: by its `inputs`, or else by the calls that it makes."""

import contextlib
import inspect
import sys
import threading
import traceback
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

from matweld.cli.scripts.recorded import Recorded
from matweld.cli.scripts.script import Names, run_script
from matweld.codegen.launch import TensorLayout
from matweld.frontends.nvfuser.definition import FusionDefinition
from matweld.frontends.torch.fused import Fused, intercepted
from matweld.frontends.torch.launcher import TracePrograms
from matweld.fusion.errors import BankConflictWarning, InputError
from matweld.fusion.ir import Graph
from matweld.inputs import Inputs, checked_shapes
from matweld.program import Program, observed
from matweld.request import Request

Keywords = dict[str, Any]


class Defined(NamedTuple):
    """A script's `fd` and `inputs`."""

    fd: FusionDefinition
    inputs: Sequence[Any]


def fusions_of(file: Path, arguments: Sequence[str], flagged: Callable[[Request], Request]) -> Defined | list[Recorded]:
    """`flagged` puts the command's flags over the script's own options."""
    collector, ran_main = _Collector(file, flagged), False

    def runs_main(names: Names) -> bool:
        nonlocal ran_main
        ran_main = ran_main or not collector.by_inputs(names)
        return ran_main

    with collector.listening():
        names = run_script(file, arguments, runs_main)
        called = list(collector.called.values())
        found = (ran_main and called) or collector.by_inputs(names) or called
    if not found:
        misfits = "".join(f"\n`inputs` do not fit {name}: {error}" for name, error in collector.misfits.items())
        raise InputError(
            f"{file} calls no fusion, so there is nothing to check; it must define `fd`, a FusionDefinition, or a"
            f" matweld.fuse function, and either call that or define `inputs`, a list of its arguments{misfits}"
        )
    if isinstance(found, Defined):
        return found
    if found is not called:
        for name, error in collector.misfits.items():
            print(f"Left out {name}, which `inputs` do not fit: {error}", file=sys.stderr)
    return _named_apart(found)


def _named_apart(found: list[Recorded]) -> list[Recorded]:
    seen = Counter[str]()
    for each in found:
        seen[each.name] += 1
        if seen[each.name] > 1:
            each.name += f" #{seen[each.name]}"
    return found


class _Thread(threading.local):
    is_busy = False  # with a fused call, whose own programs and calls are not the script's


class _Collector:
    def __init__(self, file: Path, flagged: Callable[[Request], Request]) -> None:
        self._path, self._flagged, self._thread = str(file.absolute()), flagged, _Thread()
        self._twins: dict[tuple[int, Request], Fused] = {}
        self._origins: dict[Any, tuple[Graph, Inputs]] = {}  # of the programs that fused calls have made
        self.called: dict[Any, Recorded] = {}
        self.misfits: dict[str, InputError] = {}

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        real = Fused._compiled

        def compiled(fused: Fused, request: Request, args: tuple[Any, ...], kwargs: Keywords) -> Program:
            if not self._thread.is_busy:
                self.called.update(self._programs(fused, request, args, kwargs))
            with self._busy():
                return real(fused, request, args, kwargs)

        with intercepted(self._on_call), observed(self._on_program), mock.patch.object(Fused, "_compiled", compiled):
            yield

    def by_inputs(self, names: Names) -> Defined | list[Recorded]:
        """Returns `fd`, or else each fused function and definition that takes the script's `inputs`."""
        inputs, found = names.get("inputs"), dict[Any, Recorded]()
        self.misfits.clear()
        if not isinstance(inputs, list | tuple):
            return []
        if isinstance(names.get("fd"), FusionDefinition):
            return Defined(names["fd"], inputs)
        for name, value in list(names.items()):
            try:
                if isinstance(value, Fused):
                    args = (*value._bound, *inputs)
                    _require_arity(value, args)
                    found |= self._programs(value, value._request, args, {})
                elif isinstance(value, FusionDefinition):
                    given, request = value._inputs(inputs), self._flagged(Request())
                    checked_shapes(value._graph, given)
                    found[value] = Recorded(name, value._graph_for(given), given, request)
            except InputError as error:
                self.misfits[name] = error
        return list(found.values())

    def _on_call(self, fused: Fused, args: tuple[Any, ...], kwargs: Keywords) -> Any:
        """The script goes on with eager's result, which is far quicker to get than the simulator's."""
        if self._thread.is_busy:
            return fused.__wrapped__(*args, **kwargs)  # type: ignore[attr-defined]
        self.called.update(self._programs(fused, fused._request, args, kwargs))
        with self._busy():
            try:
                return fused.__wrapped__(*args, **kwargs)  # type: ignore[attr-defined]
            except (RuntimeError, ValueError):  # PyTorch has some products, such as mm(out_dtype=), only for a GPU
                return fused._replay(TracePrograms.program, args, kwargs)

    def _on_program(self, program: Program, graph: Graph, inputs: Inputs) -> None:
        if self._thread.is_busy:
            self._origins.setdefault(_key(program), (graph, inputs))
        elif program._compiler.is_defined:
            lines = (line for frame, line in traceback.walk_stack(None) if frame.f_code.co_filename == self._path)
            name = next((f"line {line}" for line in lines), "fusion")
            request = replace(self._flagged(program._compiler.request), tf32=program._tf32)
            self.called.setdefault((_key(program), request), Recorded(name, graph, inputs, request))

    def _programs(self, fused: Fused, own: Request, args: tuple[Any, ...], kwargs: Keywords) -> dict[Any, Recorded]:
        """Returns the programs of one call. A twin of the function keeps its traces under the flags, with no tuning."""
        function, request = fused.__wrapped__, self._flagged(own)  # type: ignore[attr-defined]
        untuned = replace(request, tuner=None)
        twin = self._twins.setdefault((id(function), untuned), Fused(function, untuned))
        with self._busy(), warnings.catch_warnings(action="ignore", category=BankConflictWarning):
            forward = twin._compiled(untuned, args, kwargs)
        name, found = getattr(function, "__qualname__", type(function).__name__).rpartition("<locals>.")[2], {}
        for label, program in (name, forward), (f"{name} backward", forward.backward):
            if program is None:
                continue
            options = replace(program._compiler.request, arch=request.arch, tf32=program._tf32, tuner=request.tuner)
            key = _key(program)
            found[key, options] = self.called.get((key, options)) or Recorded(label, *self._origins[key], options)
        return found

    @contextlib.contextmanager
    def _busy(self) -> Iterator[None]:
        before, self._thread.is_busy = self._thread.is_busy, True
        try:
            yield
        finally:
            self._thread.is_busy = before


def _key(program: Program) -> Any:
    """Returns a key that is equal for programs that do the same, as those of a model's layers do."""
    return str(program._graph), program._device, *(x for x in program._specs if isinstance(x, TensorLayout))


def _require_arity(fused: Fused, args: tuple[Any, ...]) -> None:
    function = fused.__wrapped__  # type: ignore[attr-defined]
    try:
        inspect.signature(getattr(function, "forward", function)).bind(*args)
    except TypeError as error:
        raise InputError(str(error)) from None
    except ValueError:  # a builtin, such as torch.mm, has no signature
        pass
